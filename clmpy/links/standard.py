"""The links without a shape parameter, compiled so that their loops vectorise."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from clmpy.links.base import Link
from clmpy.numerics.arrays import Floats
from clmpy.numerics.compiled import BOOL, OUT_MATRIX, VECTOR, kernel, polynomial
from clmpy.numerics.elementary import exp, mills_ratio

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_EXPM1_SERIES = tuple((-1) ** k / math.factorial(k + 1) for k in range(18))  # (1 - e⁻ᶻ) / z
# Beyond these the densities are zero on any scale; they keep f′/f and f″/f finite.
_MAX_T, _MAX_EXPONENT = 1e40, 90.0


@kernel(VECTOR, VECTOR, OUT_MATRIX)
def _logistic(t: Floats, lift: Floats, out: Floats) -> None:
    for i in range(t.size):
        scaled = exp((lift[i] if lift.size else 0.0) - abs(t[i]))
        odds = 0.0 if abs(t[i]) > 100 else scaled  # `lift` is 0 unless |t| is far above 100
        larger = 1 / (1 + odds)
        out[0, i] = scaled * larger
        out[1, i] = scaled * larger * larger
        out[2, i] = (1 - odds) * (larger if t[i] < 0 else -larger)
        out[3, i] = 1 - 6 * odds * larger * larger


@kernel(VECTOR, VECTOR, OUT_MATRIX)
def _normal(t: Floats, lift: Floats, out: Floats) -> None:
    for i in range(t.size):
        distance = _MAX_T if abs(t[i]) > _MAX_T else abs(t[i])
        density = exp((lift[i] if lift.size else 0.0) - distance * distance / 2 - LOG_ROOT_TWO_PI)
        out[0, i] = density * mills_ratio(distance)
        out[1, i] = density
        out[2, i] = distance if t[i] < 0 else -distance
        out[3, i] = distance * distance - 1


@kernel(VECTOR, VECTOR, BOOL, OUT_MATRIX)
def _gumbel(t: Floats, lift: Floats, mirrored: bool, out: Floats) -> None:
    sign = -1.0 if mirrored else 1.0
    for i in range(t.size):
        x = _MAX_EXPONENT if sign * t[i] > _MAX_EXPONENT else sign * t[i]
        log_scale = lift[i] if lift.size else 0.0
        long_tail = (t[i] < 0) != mirrored
        scaled = exp(x + (log_scale if long_tail else 0.0))
        z = 0.0 if x < -100 else scaled
        survival = exp((0.0 if long_tail else log_scale) - z)
        out[0, i] = scaled * polynomial(z, _EXPM1_SERIES) if long_tail else survival
        out[1, i] = scaled * survival
        out[2, i] = sign * (1 - z)
        out[3, i] = (1 - z) * (1 - z) - z


@kernel(VECTOR, VECTOR, VECTOR, OUT_MATRIX)
def _cauchy(t: Floats, lift: Floats, angle: Floats, out: Floats) -> None:
    for i in range(t.size):
        multiplier = exp(lift[i] if lift.size else 0.0) / math.pi
        clipped = _MAX_T if t[i] > _MAX_T else -_MAX_T if t[i] < -_MAX_T else t[i]
        inverse = 1 / (1 + clipped * clipped)
        out[0, i] = multiplier * angle[i]
        out[1, i] = multiplier / (1 + t[i] * t[i])
        out[2, i] = -2 * clipped * inverse
        out[3, i] = (6 - 8 * inverse) * inverse


class _CompiledLink(Link):
    """A link whose kernel writes straight into the caller's array."""

    def tails(self, t: Floats, lift: Floats) -> Floats:
        """See `Link.tails`."""
        self.write_tails(t, lift, out := np.empty((4, t.size)))
        return out


@dataclass(frozen=True)
class Logit(_CompiledLink):
    """The logistic distribution: coefficients are log odds ratios."""

    name: ClassVar[str] = "logit"
    log_concave = True
    variance = math.pi**2 / 3

    def write_tails(self, t: Floats, lift: Floats, out: Floats) -> None:
        """See `Link.write_tails`."""
        _logistic(t, lift, out)

    def log_pdf(self, t: Floats) -> Floats:
        """See `Link.log_pdf`."""
        return -np.abs(t) - 2 * np.log1p(np.exp(-np.abs(t)))

    def _quantile(self, p: Floats) -> Floats:
        return np.log(p / (1 - p))


@dataclass(frozen=True)
class Probit(_CompiledLink):
    """The standard normal distribution."""

    name: ClassVar[str] = "probit"
    log_concave = True
    variance = 1.0

    def write_tails(self, t: Floats, lift: Floats, out: Floats) -> None:
        """See `Link.write_tails`."""
        _normal(t, lift, out)

    def log_pdf(self, t: Floats) -> Floats:
        """See `Link.log_pdf`."""
        return -t * t / 2 - LOG_ROOT_TWO_PI

    def _quantile(self, p: Floats) -> Floats:
        from scipy.special import ndtri  # on use: importing it slows every start

        return ndtri(p)


@dataclass(frozen=True)
class CLogLog(_CompiledLink):
    """F(t) = 1 - exp(-eᵗ): proportional hazards."""

    name: ClassVar[str] = "cloglog"
    log_concave = True
    variance = math.pi**2 / 6

    def write_tails(self, t: Floats, lift: Floats, out: Floats) -> None:
        """See `Link.write_tails`."""
        _gumbel(t, lift, False, out)

    def log_pdf(self, t: Floats) -> Floats:
        """See `Link.log_pdf`."""
        return t - np.exp(t)

    def _quantile(self, p: Floats) -> Floats:
        return np.log(-np.log1p(-p))


@dataclass(frozen=True)
class LogLog(_CompiledLink):
    """F(t) = exp(-e⁻ᵗ), the mirror image of `CLogLog`."""

    name: ClassVar[str] = "loglog"
    log_concave = True
    variance = math.pi**2 / 6

    def write_tails(self, t: Floats, lift: Floats, out: Floats) -> None:
        """See `Link.write_tails`."""
        _gumbel(t, lift, True, out)

    def log_pdf(self, t: Floats) -> Floats:
        """See `Link.log_pdf`."""
        return CLogLog().log_pdf(-t)

    def _quantile(self, p: Floats) -> Floats:
        return -np.log(-np.log(p))


@dataclass(frozen=True)
class Cauchit(_CompiledLink):
    """F(t) = ½ + arctan(t) / π, whose heavy tails tolerate outliers."""

    name: ClassVar[str] = "cauchit"
    variance = math.inf
    log_concave = False

    def write_tails(self, t: Floats, lift: Floats, out: Floats) -> None:
        """See `Link.write_tails`."""
        _cauchy(t, lift, np.arctan2(1, np.abs(t)), out)

    def log_pdf(self, t: Floats) -> Floats:
        """See `Link.log_pdf`."""
        return -np.log1p(t * t) - math.log(math.pi)

    def _quantile(self, p: Floats) -> Floats:
        smaller_tail = np.where((p >= 0) & (p <= 1), np.minimum(p, 1 - p), np.nan)
        return np.sign(p - 0.5) / np.tan(math.pi * smaller_tail)
