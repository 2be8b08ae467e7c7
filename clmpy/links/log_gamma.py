"""The log-gamma links, which pass through loglog, probit and cloglog."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.polynomial.polynomial import polyval

from clmpy.links.base import Link
from clmpy.links.shaped import ShapedLink, scipy_special
from clmpy.links.standard import LOG_ROOT_TWO_PI, CLogLog, LogLog, Probit
from clmpy.numerics.arrays import Floats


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
