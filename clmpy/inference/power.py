"""Power and sample size of a two-arm trial under proportional odds (Whitehead 1993)."""

import math
from collections.abc import Mapping
from numbers import Real
from statistics import NormalDist
from typing import Any

import numpy as np

from clmpy.errors import ClmError
from clmpy.numerics.arrays import Floats
from clmpy.numerics.normal import critical_value

_ROUNDING = 0.025  # published shares may miss a sum of 1 by this much


def power(
    probabilities: Any,
    odds_ratio: float,
    *,
    n: float | None = None,
    power: float | None = None,
    alpha: float = 0.05,
    allocation: float = 0.5,
) -> float:
    """Return the power of a two-arm trial, or the sample size that reaches a given power.

    The test is the two-sided score test of proportional odds, which is Wilcoxon's. The formulas
    are Whitehead's (1993), and suit odds ratios from about 1/3 to 3. His sample size drops a
    factor of (1 + 1/n)², so it is about two observations short of the exact inverse of his power.

    Parameters
    ----------
    probabilities : array_like
        The expected share of each level, in both arms together. Counts and percentages serve too.
    odds_ratio : float
        The effect to detect. Its reciprocal gives the same result.
    n : float, optional
        The number of observations in both arms together. Give either this or `power`.
    power : float, optional
        The chance of detecting the effect, such as 0.9.
    alpha : float
        The two-sided significance level.
    allocation : float
        The share of the observations in one of the arms.

    Returns
    -------
    float
        The power, or the total sample size, which is not rounded.

    Examples
    --------
    >>> round(power([18, 12, 17, 5, 23, 32], 2, power=0.9), 1)
    275.4
    >>> round(power([18, 12, 17, 5, 23, 32], 2, n=200), 2)
    0.78
    """
    z = critical_value(alpha)
    _check_between("odds_ratio", odds_ratio, 0, math.inf)
    _check_between("allocation", allocation, 0, 1)
    # The information on the log odds ratio, per observation.
    information = allocation * (1 - allocation) * (1 - np.sum(_shares(probabilities) ** 3)) / 3
    effect = abs(math.log(odds_ratio)) * math.sqrt(information)
    if n is not None and power is None:
        _check_between("n", n, 1, math.inf)
        return NormalDist().cdf(effect * math.sqrt(n) * n / (n + 1) - z)
    if power is None or n is not None:
        raise ClmError("Give either n=, to find the power, or power=, to find the sample size.")
    _check_between("power", power, alpha, 1)
    if not effect:
        raise ClmError("No sample size detects odds_ratio=1. Give the smallest effect of interest.")
    return ((z + NormalDist().inv_cdf(power)) / effect) ** 2


def _check_between(argument: str, value: Any, low: float, high: float) -> None:
    if not (isinstance(value, Real) and low < float(value) < high):
        below = f" and below {high:g}" * math.isfinite(high)
        raise ClmError(f"{argument}= must be a number above {low:g}{below}, not {value!r}.")


def _shares(probabilities: Any) -> Floats:
    given = [*probabilities.values()] if isinstance(probabilities, Mapping) else probabilities
    try:
        values = np.asarray(given, dtype=float).squeeze()
    except (TypeError, ValueError):
        values = np.empty(0)
    valid = values.ndim == 1 and np.isfinite(values).all() and (values >= 0).all()
    if not valid or np.count_nonzero(values) < 2:
        raise ClmError(
            "probabilities must be one list of the levels' shares or counts, for both arms "
            "together. None may be missing or negative, and at least two must be positive."
        )
    total = values.sum()
    if values.max() <= 1 and (values % 1).any() and abs(total - 1) > _ROUNDING:
        raise ClmError(
            f"probabilities sum to {total:.3g}, not 1. Give the share of every level, and not "
            "cumulative shares."
        )
    return values / total
