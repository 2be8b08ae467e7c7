"""Rubin's rules for separate estimates, and the D1 test for several together.

A fit's own small-sample correction says that its variance is inflation² × std_error², on den_df
degrees of freedom. Those are the within-imputation variance and the complete-data df here. As in a
single fit, `std_error` and `statistic` are reported without the inflation.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from clmpy.numerics.arrays import Floats
from clmpy.significance import NullDistribution

NO_TEST = "no test in some imputation"


@dataclass(frozen=True)
class PooledNull(NullDistribution):
    """The t distributions of pooled estimates, with their fractions of missing information."""

    fmi: Any = np.nan

    def map(self, function: Callable[[Any], Any]) -> NullDistribution:
        """Index or reshape the arrays, as the statistics are."""
        mapped: Any = super().map(function)
        return replace(mapped, fmi=function(self.fmi))

    def columns(self) -> dict[str, Floats]:
        """Return the columns that pooling adds to a table."""
        return super().columns() | {"fmi": np.where(self.adjusted, self.fmi, np.nan)}


@dataclass(frozen=True)
class Range:
    """The ends of each quantity's range, which set the scale on which it is pooled.

    That is the logit of a finite range (twice atanh, for a correlation), the log of a half-line,
    and otherwise the quantity itself.
    """

    low: Any = -np.inf
    high: Any = np.inf

    def forward(self, value: Floats) -> Floats:
        """Map onto the whole line."""
        above = np.where(np.isfinite(self.high), self.high - value, 1)
        return np.where(np.isfinite(self.low), np.log((value - self.low) / above), value)

    def slope(self, value: Floats) -> Floats:
        """Return the derivative of `forward`."""
        return np.where(np.isfinite(self.low), 1 / (value - self.low) + 1 / (self.high - value), 1)

    def backward(self, t: Floats) -> Floats:
        """Invert `forward`."""
        finite = (self.high - self.low) / (1 + np.exp(-t))
        above_low = np.where(np.isfinite(self.high), finite, np.exp(t))
        return np.where(np.isfinite(self.low), self.low + above_low, t)


WHOLE_LINE = Range()


@dataclass(frozen=True)
class Pooled:
    """Pooled estimates, with standard errors by the delta method from the pooling scale."""

    estimate: Floats
    std_error: Floats
    null: PooledNull
    range: Range
    scale: Range  # `range`, but the whole line for what some imputation has at an end of it

    def limits(self, alpha: float) -> dict[str, Floats]:
        """Return `lower` and `upper`, which are symmetric on the pooling scale."""
        with np.errstate(all="ignore"):
            centre = self.scale.forward(self.estimate)
            width = self.null.critical(alpha) * self.std_error * self.scale.slope(self.estimate)
            ends = self.scale.backward(np.array([centre - width, centre + width]))
        lower, upper = ends.clip(self.range.low, self.range.high)
        return {"lower": lower, "upper": upper}

    def figures(self) -> dict[str, Floats]:
        """Return the columns of a table without tests or limits."""
        return {"estimate": self.estimate, "std_error": self.std_error, **self.null.columns()}

    def test(self, null: Any = 0.0) -> dict[str, Floats]:
        """Return the columns of a table of two-sided tests."""
        t = (self.estimate - null) / np.where(self.std_error > 0, self.std_error, np.nan)
        figures = {"estimate": self.estimate, "std_error": self.std_error, "statistic": t}
        return figures | self.null.columns() | {"p_value": self.null.two_sided(t)}


def rubin(
    imputations: Sequence[Mapping[str, Any]], residual_df: float, ends: Range = WHOLE_LINE
) -> Pooled:
    """Pool each imputation's `estimate` and `std_error`, with any `den_df` and `inflation`.

    The df are those of Barnard and Rubin (1999). `residual_df` serves where there is no `den_df`.
    """
    m = len(imputations)
    value, error = (np.array([i[name] for i in imputations]) for name in ("estimate", "std_error"))
    den_df, inflation = (
        np.array([np.broadcast_to(i.get(name, default), value.shape[1:]) for i in imputations])
        for name, default in (("den_df", np.inf), ("inflation", 1.0))
    )
    with np.errstate(all="ignore"):
        inside = np.isfinite(ends.forward(value)).all(axis=0)
        scale = Range(np.where(inside, ends.low, -np.inf), np.where(inside, ends.high, np.inf))
        q, u = scale.forward(value), (error * scale.slope(value)) ** 2
        between = (1 + 1 / m) * (q - q[0]).var(axis=0, ddof=1)  # exactly zero if all are equal
        plain = u.mean(axis=0) + between
        total = (u * inflation**2).mean(axis=0) + between
        share, varies = between / total, (u > 0).any(axis=0) & (plain > 0)
        observed_df = _observed_df(_complete_df(den_df, residual_df)) * (1 - share)
        df = 1 / (share**2 / (m - 1) + 1 / observed_df)
        null = PooledNull(
            np.where(varies, np.sqrt(total / plain), 1),
            np.where(varies, df, np.inf),
            varies,
            NO_TEST,
            share + (1 - share) * 2 / (df + 3),
        )
        estimate = scale.backward(q.mean(axis=0))
        return Pooled(estimate, np.sqrt(plain) / scale.slope(estimate), null, ends, scale)


def total_covariance(estimates: Floats, within: Floats) -> Floats:
    """Return Rubin's total covariance, from (m, p) estimates and their mean (p, p) covariance."""
    return within + _between(estimates)


def d1(
    estimates: Floats, within: Floats, den_df: Floats, inflation: Floats, residual_df: float
) -> tuple[float, NullDistribution]:
    """Test that k quantities are zero (Li, Raghunathan and Rubin 1991).

    `estimates` is (m, k), `within` their mean covariance, and `den_df` and `inflation` those of
    each imputation's own test. Return k × D1, which is on the scale of a Wald χ², and its null.
    """
    (m, k), mean = estimates.shape, estimates.mean(axis=0)
    increase = np.trace(np.linalg.solve(within, _between(estimates))) / k
    statistic = mean @ np.linalg.solve(within, mean) / (1 + increase)
    square = np.mean(inflation**2)
    df = _d1_df(increase / square, k, m, float(_complete_df(den_df, residual_df)))
    factor = np.sqrt((square + increase) / (1 + increase))
    return float(statistic), NullDistribution(factor, df, True, NO_TEST)


def _between(estimates: Floats) -> Floats:
    m, deviations = len(estimates), estimates - estimates.mean(axis=0)
    return (1 + 1 / m) * deviations.T @ deviations / (m - 1)


def _complete_df(den_df: Floats, residual_df: float) -> Floats:
    """Return the harmonic mean of the imputations' df."""
    return 1 / np.mean(1 / np.where(np.isinf(den_df), residual_df, den_df), axis=0)


def _observed_df(complete_df: Any) -> Any:
    """Return Barnard and Rubin's df when no information is missing."""
    return complete_df * (complete_df + 1) / (complete_df + 3)


def _d1_df(r: float, k: int, m: int, complete_df: float) -> float:
    """Return D1's denominator df, given the average relative increase in variance, r.

    Reiter's (2007) formula matches moments that exist only with enough imputations and df.
    Otherwise the large-sample df is combined with the observed-data df, as Barnard and Rubin do.
    """
    t, v = k * (m - 1), _observed_df(complete_df)
    if t <= 4:
        return 1 / (2 * (r / (1 + r)) ** 2 / (t * (1 + 1 / k)) + (1 + r) / v)
    a = r * t / (t - 2)
    c1, c2 = v - 2 * (1 + a), v - 4 * (1 + a)
    if c2 <= 0:
        return 1 / (a**2 / (4 * a**2 + (t - 4) * (1 + a) ** 2) + (1 + r) / v)
    terms = c1 / ((1 + a) ** 2 * c2) + 8 * c1 / ((1 + a) * c2**2) + 4 / ((1 + a) * c2)
    terms += 4 / (c1 * c2) + 16 * c1 / c2**3 + 8 / c2**2
    return 4 + 1 / (1 / c2 + a**2 * terms / (t - 4))
