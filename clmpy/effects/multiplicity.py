"""Adjusting a family of two-sided z tests, and summarising pairwise ones by letters."""

import string
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from clmpy.numerics.arrays import Floats
from clmpy.numerics.normal import critical_value, two_sided

ADJUSTMENTS = ("tukey", "sidak", "holm", "bonferroni", "none")


def adjusted(z: Floats, method: str, alpha: float) -> tuple[Floats, float]:
    """Give the p-values, and the multiplier for simultaneous intervals. NaNs do not count."""
    p, count = two_sided(z), int(np.isfinite(z).sum())
    if method == "none" or count <= 1:
        return p, critical_value(alpha)
    bonferroni = critical_value(alpha / count)
    if method == "tukey":
        means = (1 + (1 + 8 * count) ** 0.5) / 2  # whose pairs these are
        return _range_tail(np.abs(z), means), _range_limit(means, alpha, bonferroni + 1)
    if method == "sidak":
        with np.errstate(divide="ignore"):
            return -np.expm1(count * np.log1p(-p)), critical_value(1 - (1 - alpha) ** (1 / count))
    if method == "bonferroni":
        return np.minimum(count * p, 1), bonferroni
    order = np.argsort(p)[:count]
    p[order] = np.minimum(np.maximum.accumulate(np.arange(count, 0, -1) * p[order]), 1)
    return p, bonferroni


@lru_cache(maxsize=16)  # a table has a family of the same size for each level of the response
def _range_limit(means: float, alpha: float, most: float) -> float:
    from scipy.optimize import brentq  # on use: importing it slows every start

    return brentq(lambda c: _range_tail(np.array([c]), means)[0] - alpha, 0, most)


def _range_tail(z: Floats, means: float) -> Floats:
    """Give P(the range of so many standard normals > z√2), by the trapezoid rule on their top.

    scipy.stats has this too, but takes a millisecond for each value and stops at 1e-16.
    """
    from scipy.special import log_ndtr

    width, step = z[:, None] * 2**0.5, 0.125
    top = np.arange(-8, 8, step) + width / 2
    below = log_ndtr(top)
    density = means * np.exp((means - 1) * below - top**2 / 2) / (2 * np.pi) ** 0.5
    with np.errstate(divide="ignore"):
        some_outside = -np.expm1((means - 1) * np.log1p(-np.exp(log_ndtr(top - width) - below)))
    return np.minimum(step * (density * some_outside).sum(axis=1), 1)


def letter_groups(ranking: list[int], different: Iterable[tuple[int, int]]) -> dict[int, str]:
    """Give letters that two cells share unless they differ, by Piepho's insert and absorb."""
    groups = [frozenset(ranking)]
    for pair in different:
        whole = [group for group in groups if not group.issuperset(pair)]
        split = {group - {cell} for group in groups if group.issuperset(pair) for cell in pair}
        groups = whole + [new for new in split if not any(new < old for old in (*whole, *split))]
    groups.sort(key=lambda group: [cell not in group for cell in ranking])
    alphabet = string.ascii_letters
    names = [alphabet[k % len(alphabet)] + "'" * (k // len(alphabet)) for k in range(len(groups))]
    return {
        cell: "".join(name for name, group in zip(names, groups, strict=True) if cell in group)
        for cell in ranking
    }
