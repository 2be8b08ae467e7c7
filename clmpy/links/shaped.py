"""The links with a shape parameter, which is estimated unless it is given."""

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
from clmpy.links.tabulated import GRID, fill_tails
from clmpy.numerics.arrays import Floats


@dataclass(frozen=True)
class ShapedLink(Link):
    """A family of links. The optimiser moves a free number, and the shape is a function of it.

    A shape with a boundary depends on the free number's square, so the boundary is an ordinary
    point at zero.
    """

    parameter: ClassVar[str]
    has_boundary: ClassVar[bool]
    named_members: ClassVar[dict[float, Link]]  # by free number
    _valid: ClassVar[str]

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

    @staticmethod
    @abstractmethod
    def shape_at(free: Any) -> Any:
        """Map free numbers, real or complex, to shapes."""

    @staticmethod
    @abstractmethod
    def free_at(shape: float) -> float:
        """Map a shape to a free number."""

    def at(self, free: float) -> Self:
        """Give the member of the family at a free number."""
        with np.errstate(divide="ignore", over="ignore"):
            return type(self)(float(self.shape_at(np.float64(free))))  # type: ignore[call-arg]

    def tails(self, t: Floats, lift: Floats) -> Floats:
        """See `Link.tails`."""
        if t.size <= GRID.size or lift.size:
            return self._direct(t, lift)
        rows = np.empty((4, t.size))
        rows[1], (rows[2], rows[3]) = np.exp(self.log_pdf(t)), self._log_pdf_derivatives(t)
        rows[3] += rows[2] * rows[2]
        fill_tails(t, _table(self), rows)
        if (rest := np.flatnonzero(np.isnan(rows[0]))).size:
            rows[:, rest] = self._direct(t[rest], lift)
        return rows

    def _direct(self, t: Floats, lift: Floats) -> Floats:
        out, finite = np.zeros((4, t.size)), np.flatnonzero(np.isfinite(t))
        t, raised = t[finite], lift[finite] if lift.size else 0.0
        log_pdf, (slope, bend) = self.log_pdf(t), self._log_pdf_derivatives(t)
        tail, density = self._tail(t), np.exp(log_pdf + raised)
        if (far := tail < 1e-290).any():  # two terms of the expansion of tail / density
            ratio = 1 / np.abs(slope - bend / slope)
            tail = np.where(far, density * ratio, tail * np.exp(raised))
        elif lift.size:
            tail = tail * np.exp(raised)
        rows = np.array([tail, density, slope, slope * slope + bend])
        rows[2:, density == 0] = 0
        rows[0, np.isnan(tail) & (density == 0)] = 0
        out[:, finite] = rows
        return out

    @abstractmethod
    def _allows(self, shape: float) -> bool: ...

    @abstractmethod
    def _tail(self, t: Floats) -> Floats: ...

    @abstractmethod
    def _log_pdf_derivatives(self, t: Floats) -> tuple[Floats, Floats]: ...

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


@dataclass(frozen=True)
class ArandaOrdaz(ShapedLink):
    """F(t) = 1 - (1 + λeᵗ)^(-1/λ): logit at λ = 1 and cloglog at λ = 0.

    Parameters
    ----------
    lam : float, optional
        λ ≥ 0. Estimated if not given.
    """

    lam: float | None = None
    name: ClassVar[str] = "aranda-ordaz"
    parameter, has_boundary = "lambda", True
    named_members: ClassVar[dict[float, Link]] = {1: Logit(), 0: CLogLog()}
    _valid = "finite and at least 0"

    @property
    def shape(self) -> float | None:
        """See `ShapedLink.shape`."""
        return self.lam

    @property
    def variance(self) -> float:
        """See `Link.variance`."""
        return math.pi**2 / 6 + (_special().polygamma(1, 1 / self._known) if self._known else 0)

    @staticmethod
    def shape_at(free: Any) -> Any:
        """See `ShapedLink.shape_at`."""
        return free * free

    @staticmethod
    def free_at(shape: float) -> float:
        """See `ShapedLink.free_at`."""
        return math.sqrt(shape)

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
    parameter, has_boundary = "lambda", False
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
        return _special().polygamma(1, 1 / square) / square if square > 1e-12 else 1.0

    @staticmethod
    def shape_at(free: Any) -> Any:
        """See `ShapedLink.shape_at`."""
        return free

    @staticmethod
    def free_at(shape: float) -> float:
        """See `ShapedLink.free_at`."""
        return shape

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
        lam, special = self._known, _special()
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
        lam, special = self._known, _special()
        if abs(lam) < 1e-6:
            normal = special.ndtri(p)
            return np.where(np.isinf(normal), normal, normal - lam * (normal * normal + 2) / 6)
        inverse = special.gammaincinv if lam > 0 else special.gammainccinv
        x = inverse(lam**-2, p)
        # Where x underflows, P(a, x) is xᵃ / Γ(a + 1).
        small = lam**2 * ((np.log(p) if lam > 0 else np.log1p(-p)) + math.lgamma(lam**-2 + 1))
        return (np.where(x < 1e-300, small, np.log(x)) + math.log(lam**2)) / lam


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
    parameter, has_boundary = "df", True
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

    @staticmethod
    def shape_at(free: Any) -> Any:
        """See `ShapedLink.shape_at`."""
        return 1 / (free * free)

    @staticmethod
    def free_at(shape: float) -> float:
        """See `ShapedLink.free_at`."""
        return shape**-0.5

    def log_pdf(self, t: Floats) -> Floats:
        """See `Link.log_pdf`."""
        df = self._known
        if df > 1e17:
            return Probit().log_pdf(t)
        peak = math.log(_special().poch(df / 2, 0.5) / math.sqrt(df * math.pi))
        return peak - (df + 1) / 2 * np.log1p(t * t / df)

    def _allows(self, shape: float) -> bool:
        return shape > 0

    def _tail(self, t: Floats) -> Floats:
        df, special = self._known, _special()
        return special.ndtr(-np.abs(t)) if df > 1e17 else special.stdtr(df, -np.abs(t))

    def _log_pdf_derivatives(self, t: Floats) -> tuple[Floats, Floats]:
        inverse = 1 / (1 + t * t / self._known)
        factor = (1 + 1 / self._known) * inverse
        return -t * factor, factor * (1 - 2 * inverse)

    def _quantile(self, p: Floats) -> Floats:
        df, special = self._known, _special()
        if df > 1e17:
            return special.ndtri(p)
        return np.select([p == 0, p == 1], [-np.inf, np.inf], special.stdtrit(df, p))


@functools.lru_cache(maxsize=16)
def _table(link: ShapedLink) -> Floats:
    return link.tails(GRID, NO_LIFT)


def _special() -> Any:
    from scipy import special  # on use: importing it slows every start

    return special
