"""The links with a shape parameter, which is estimated unless it is given.

They are NumPy formulas, without kernels of their own. A tail probability may cost 100 ns, so long
arrays take it from a table, and integrate the density from the nearest entry by Hermite's two-point
rule. That rule needs f, f′ and f″ at both ends, which the row kernel needs anyway.
"""

import functools
import math
from abc import abstractmethod
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.polynomial.polynomial import polyval

from clmpy.errors import ClmError
from clmpy.links.base import NO_LIFT, Link
from clmpy.links.standard import LOG_ROOT_TWO_PI, Cauchit, CLogLog, Logit, LogLog, Probit
from clmpy.numerics.arrays import Floats
from clmpy.numerics.compiled import MATRIX, OUT_MATRIX, VECTOR, kernel

_PER_UNIT, _SIDE = 64, 640
# The lower side first. It starts just below zero, where the tail is still F.
_GRID = np.concatenate([-np.arange(_SIDE) / _PER_UNIT - 1e-300, np.arange(_SIDE) / _PER_UNIT])


class TabulatedLink(Link):
    """A link from its log-density, two derivatives of that, its tail and its quantile."""

    def tails(self, t: Floats, lift: Floats) -> Floats:
        """See `Link.tails`."""
        if t.size <= _GRID.size or lift.size:
            return self._direct(t, lift)
        rows = np.empty((4, t.size))
        rows[1], (rows[2], rows[3]) = np.exp(self.log_pdf(t)), self._log_pdf_derivatives(t)
        rows[3] += rows[2] * rows[2]
        _fill_tails(t, _table(self), rows)
        if (rest := np.flatnonzero(np.isnan(rows[0]))).size:
            rows[:, rest] = self._direct(t[rest], lift)
        return rows

    def _direct(self, t: Floats, lift: Floats) -> Floats:
        out, finite = np.zeros((4, t.size)), np.flatnonzero(np.isfinite(t))
        t, log_scale = t[finite], lift[finite] if lift.size else 0.0
        log_pdf, (slope, curvature) = self.log_pdf(t), self._log_pdf_derivatives(t)
        tail, density = self._tail(t), np.exp(log_pdf + log_scale)
        if (far := tail < 1e-290).any():  # two terms of the expansion of tail / density
            ratio = 1 / np.abs(slope - curvature / slope)
            tail = np.where(far, density * ratio, tail * np.exp(log_scale))
        elif lift.size:
            tail = tail * np.exp(log_scale)
        rows = np.array([tail, density, slope, slope * slope + curvature])
        rows[2:, density == 0] = 0
        rows[0, np.isnan(tail) & (density == 0)] = 0
        out[:, finite] = rows
        return out

    @abstractmethod
    def _tail(self, t: Floats) -> Floats:
        """Return F below zero, and 1 - F from zero up."""

    @abstractmethod
    def _log_pdf_derivatives(self, t: Floats) -> tuple[Floats, Floats]:
        """Return the first and second derivatives of log f."""


@functools.lru_cache(maxsize=16)
def _table(link: TabulatedLink) -> Floats:
    return link.tails(_GRID, NO_LIFT)


@kernel(VECTOR, MATRIX, OUT_MATRIX)
def _fill_tails(t: Floats, table: Floats, rows: Floats) -> None:
    """Fill in the first of the four rows of `Link.tails`; NaN where the table is inaccurate."""
    for i in range(t.size):
        rows[0, i] = np.nan
        if np.isinf(t[i]):
            rows[0, i] = rows[1, i] = rows[2, i] = rows[3, i] = 0
        elif abs(t[i]) * _PER_UNIT < _SIDE - 1:
            steps = int(abs(t[i]) * _PER_UNIT + 0.5)
            k, side = (steps, -1.0) if t[i] < 0 else (steps + _SIDE, 1.0)
            h = t[i] - side * steps / _PER_UNIT
            f0, f1 = table[1, k], rows[1, i]
            if f0 > 1e-200 and h * h * (table[2, k] ** 2 + abs(table[3, k])) < 0.004:
                slopes = f0 * table[2, k] - f1 * rows[2, i]
                curvatures = f0 * table[3, k] + f1 * rows[3, i]
                rows[0, i] = table[0, k] - side * h * (
                    (f0 + f1) / 2 + h * (slopes + h * curvatures / 12) / 10
                )


@dataclass(frozen=True)
class ShapedLink(TabulatedLink):
    """A family of links, whose one field is the shape.

    The optimizer moves an unconstrained parameter, `free`, and the shape is a power of it. With the
    power 1 it may be any number. With 2 it has a boundary at 0, and with -2 at infinity, and either
    is then an interior point, where `free` is zero.
    """

    parameter: ClassVar[str]  # the shape's name
    power: ClassVar[int]
    named_members: ClassVar[dict[float, Link]]  # by `free`; the first is the starting value
    bound: ClassVar[float] = 10.0  # on `free`; beyond it the link hardly differs from its limit
    regular_boundary: ClassVar[bool] = False  # its test is a 50:50 mixture of chi-squares
    prior_mean: ClassVar[float] = 0.0  # of the shape, or of its log if it has a boundary
    _valid: ClassVar[str]  # the valid shapes, for messages

    def __post_init__(self) -> None:
        shape = self.shape
        if shape is not None and not (isinstance(shape, Real) and self._allows(float(shape))):
            raise ClmError(
                f"The {self.name} link's {self.parameter} must be {self._valid}, not {shape!r}."
            )

    @property
    @abstractmethod
    def shape(self) -> float | None:
        """The shape, or None if it is to be estimated."""

    @property
    def has_boundary(self) -> bool:
        """Whether the shape is never negative."""
        return self.power != 1

    def shape_at(self, free: Any) -> Any:
        """Map unconstrained parameters, real or complex, to shapes."""
        return free**self.power

    def free_at(self, shape: float) -> float:
        """Map a shape to the unconstrained parameter."""
        return shape ** (1 / self.power)

    def at(self, free: float) -> Self:
        """Return the member of the family at a value of the unconstrained parameter."""
        with np.errstate(divide="ignore", over="ignore"):
            return type(self)(float(self.shape_at(np.float64(free))))  # type: ignore[call-arg]

    @abstractmethod
    def _allows(self, shape: float) -> bool: ...

    @property
    def _known(self) -> float:
        if self.shape is None:
            raise ClmError(
                f"This {self.name} link has no {self.parameter} yet. Give it one, or take the "
                "fitted link from `fit.link`."
            )
        return self.shape

    def __str__(self) -> str:
        return self.name + ("" if self.shape is None else f" ({self.parameter} {self.shape:.4g})")


def scipy_special() -> Any:
    """Import `scipy.special` on use, since it would slow every start."""
    from scipy import special

    return special


@dataclass(frozen=True)
class ArandaOrdaz(ShapedLink):
    """F(t) = 1 - (1 + λeᵗ)^(-1/λ): logit at λ = 1 and cloglog at λ = 0 (Aranda-Ordaz 1981).

    Parameters
    ----------
    lam : float, optional
        λ ≥ 0. Estimated if not given.
    """

    lam: float | None = None
    name: ClassVar[str] = "aranda-ordaz"
    parameter, power = "lambda", 2
    log_concave = True
    named_members: ClassVar[dict[float, Link]] = {1: Logit(), 0: CLogLog()}
    _valid = "finite and at least 0"

    @property
    def shape(self) -> float | None:
        """See `ShapedLink.shape`."""
        return self.lam

    @property
    def variance(self) -> float:
        """See `Link.variance`."""
        return math.pi**2 / 6 + (
            scipy_special().polygamma(1, 1 / self._known) if self._known else 0
        )

    def log_pdf(self, t: Floats) -> Floats:
        """See `Link.log_pdf`."""
        return t - (1 + self._known) * self._cumulative_hazard(t)

    def _allows(self, shape: float) -> bool:
        return 0 <= shape < math.inf

    def _cumulative_hazard(self, t: Floats) -> Floats:
        lam = self._known
        return np.logaddexp(0, t + math.log(lam)) / lam if lam else np.exp(t)

    def _tail(self, t: Floats) -> Floats:
        log_survival = -self._cumulative_hazard(t)
        return np.where(t < 0, -np.expm1(log_survival), np.exp(log_survival))

    def _log_pdf_derivatives(self, t: Floats) -> tuple[Floats, Floats]:
        lam = self._known
        hazard = 1 / (np.exp(-t) + lam)
        return 1 - (1 + lam) * hazard, -(1 + lam) * hazard * (1 - lam * hazard)

    def _quantile(self, p: Floats) -> Floats:
        lam = self._known
        if not lam:
            return CLogLog().ppf(p)
        exponent = -lam * np.log1p(-p)
        return exponent + np.log(-np.expm1(-exponent) / lam)


@dataclass(frozen=True)
class LogGamma(ShapedLink):
    """The log-gamma family: loglog at λ = -1, probit at λ = 0 and cloglog at λ = 1.

    Parameters
    ----------
    lam : float, optional
        λ, any real number. Estimated if not given.
    """

    lam: float | None = None
    name: ClassVar[str] = "log-gamma"
    parameter, power = "lambda", 1
    log_concave = True
    named_members: ClassVar[dict[float, Link]] = {0: Probit(), 1: CLogLog(), -1: LogLog()}
    _valid = "finite"
    _NEARLY_NORMAL = 0.02  # below it the incomplete gamma function loses digits in its tails

    @property
    def shape(self) -> float | None:
        """See `ShapedLink.shape`."""
        return self.lam

    @property
    def variance(self) -> float:
        """See `Link.variance`."""
        square = self._known**2
        return scipy_special().polygamma(1, 1 / square) / square if square > 1e-12 else 1.0

    def log_pdf(self, t: Floats) -> Floats:
        """See `Link.log_pdf`."""
        square = self._known**2
        if square < 1 / 30:  # the error of Stirling's formula for Γ(1 / λ²)
            stirling = square * polyval(square**2, (1 / 12, -1 / 360, 1 / 1260, -1 / 1680))
        else:
            a = 1 / square
            stirling = math.lgamma(a) - (a - 0.5) * math.log(a) + a - LOG_ROOT_TWO_PI
        return -self._half_deviance(t) - LOG_ROOT_TWO_PI - stirling

    def _allows(self, shape: float) -> bool:
        return math.isfinite(shape)

    def _half_deviance(self, t: Floats) -> Floats:
        """(eˣ - 1 - x) / λ² at x = λt, which tends to t² / 2."""
        x = self._known * t
        series = polyval(x, [1 / math.factorial(k + 2) for k in range(9)])
        return t * t * np.where(np.abs(x) < 0.1, series, (np.expm1(x) - x) / (x * x))

    def _tail(self, t: Floats) -> Floats:
        lam, special = self._known, scipy_special()
        if abs(lam) < self._NEARLY_NORMAL:  # Temme's uniform expansion about the normal
            root = np.sign(t) * np.sqrt(2 * self._half_deviance(t))
            eta = lam * root
            near = polyval(eta, (-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600))
            first = np.where(np.abs(eta) < 0.05, near, 1 / np.expm1(lam * t) - 1 / eta)
            second = polyval(np.clip(eta, -1, 1), (-1 / 540, -1 / 288, 1 / 378, -77 / 77760))
            excess = lam * (first + lam**2 * (second + lam**2 * 25 / 6048)) * Probit().pdf(root)
            return special.ndtr(-np.abs(root)) + np.where(t < 0, -excess, excess)
        x = np.exp(lam * t) / lam**2
        lower = (t < 0) == (lam > 0)
        tail = np.empty(t.size)
        tail[lower] = special.gammainc(lam**-2, np.where(x < 1e-300, 0, x)[lower])
        tail[~lower] = special.gammaincc(lam**-2, x[~lower])
        return tail

    def _log_pdf_derivatives(self, t: Floats) -> tuple[Floats, Floats]:
        lam = self._known
        return (-np.expm1(lam * t) / lam if lam else -t), -np.exp(lam * t)

    def _quantile(self, p: Floats) -> Floats:
        lam, special = self._known, scipy_special()
        if abs(lam) < self._NEARLY_NORMAL:
            return self._nearly_normal_quantile(p)
        inverse = special.gammaincinv if lam > 0 else special.gammainccinv
        x = inverse(lam**-2, p)
        # Where x underflows, P(a, x) is xᵃ / Γ(a + 1).
        small = lam**2 * ((np.log(p) if lam > 0 else np.log1p(-p)) + math.lgamma(lam**-2 + 1))
        return (np.where(x < 1e-300, small, np.log(x)) + math.log(lam**2)) / lam

    def _nearly_normal_quantile(self, p: Floats) -> Floats:
        """Expand about the normal quantile, and finish by Newton's method on the tail's log."""
        lam, z = self._known, Probit().ppf(p)
        t = np.where(np.isinf(z), z, z - lam * (z * z + 2) / 6 + lam**2 * z * (z * z + 5) / 36)
        for _ in range(3):
            tail = np.where(p < 0.5, self.cdf(t), self.sf(t))
            step = np.log(tail / np.minimum(p, 1 - p)) * tail / self.pdf(t)
            t += np.where(np.isfinite(step), np.where(p < 0.5, -step, step), 0)
        return t


@dataclass(frozen=True)
class StudentT(ShapedLink):
    """Student's t: cauchit at one degree of freedom and probit at infinitely many.

    Parameters
    ----------
    df : float, optional
        The degrees of freedom, above 0. Estimated if not given.
    """

    df: float | None = None
    name: ClassVar[str] = "t"
    parameter, power = "df", -2
    bound = 0.1**-0.5  # with fewer df than 0.1, the outer quantiles are beyond floating point
    regular_boundary, prior_mean = True, math.log(10)
    named_members: ClassVar[dict[float, Link]] = {0: Probit(), 1: Cauchit()}
    _valid = "above 0"
    log_concave = False

    @property
    def shape(self) -> float | None:
        """See `ShapedLink.shape`."""
        return self.df

    @property
    def variance(self) -> float:
        """See `Link.variance`."""
        return 1 / (1 - 2 / self._known) if self._known > 2 else math.inf

    def log_pdf(self, t: Floats) -> Floats:
        """See `Link.log_pdf`."""
        df = self._known
        if df > 1e17:
            return Probit().log_pdf(t)
        log_constant = math.log(scipy_special().poch(df / 2, 0.5) / math.sqrt(df * math.pi))
        return log_constant - (df + 1) / 2 * np.log1p(t * t / df)

    def _allows(self, shape: float) -> bool:
        return shape > 0

    def _tail(self, t: Floats) -> Floats:
        df, special = self._known, scipy_special()
        return special.ndtr(-np.abs(t)) if df > 1e17 else special.stdtr(df, -np.abs(t))

    def _log_pdf_derivatives(self, t: Floats) -> tuple[Floats, Floats]:
        inverse = 1 / (1 + t * t / self._known)
        multiplier = (1 + 1 / self._known) * inverse
        return -t * multiplier, multiplier * (1 - 2 * inverse)

    def _quantile(self, p: Floats) -> Floats:
        df, special = self._known, scipy_special()
        if df > 1e17:
            return special.ndtri(p)
        # At the ends, and where it overflows, SciPy gives NaN or +∞ on either side.
        return np.copysign(np.where((p == 0) | (p == 1), np.inf, special.stdtrit(df, p)), p - 0.5)
