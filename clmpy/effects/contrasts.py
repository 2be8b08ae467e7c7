"""Contrast matrices, adjustments for multiple comparisons, and compact letter displays."""

import string
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import combinations
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
from numpy.polynomial import Chebyshev

from clmpy.design.columns import label
from clmpy.errors import ClmError, check_choice, quote, suggest
from clmpy.numerics.arrays import Floats
from clmpy.numerics.threads import even_slices
from clmpy.significance import ASYMPTOTIC, LARGE_DF, NullDistribution

ADJUSTMENTS = ("tukey", "sidak", "holm", "bonferroni", "none")
MAX_CONTRASTED = 200
_NODES = 20  # at which Tukey's quantile is found, where there are more distinct df
_LARGEST_Z = 35.0  # a normal tail beyond it is near underflow


def contrast_matrix(
    labels: list[str], method: Any, control: Any = None, sign: str = "-"
) -> tuple[list[str], Floats]:
    """Return each contrast's name and its coefficients on the cells."""

    def place(cell: Any) -> int:
        text = " ".join(map(label, cell)) if isinstance(cell, tuple) else label(cell)
        if text not in labels:
            raise ClmError(f"There is no cell {text!r}. {suggest(text, labels)}")
        return labels.index(text)

    if not 2 <= len(labels) <= MAX_CONTRASTED:
        raise ClmError(
            f"Contrasts need from 2 to {MAX_CONTRASTED} cells, and there are {len(labels)}."
        )
    unit = np.eye(len(labels))

    def coefficients(name: Any, line: Any) -> Floats:
        by_label = isinstance(line, Mapping | pd.Series)
        cells = unit[[place(cell) for cell in dict(line)]] if by_label else unit
        try:
            given = np.array([*dict(line).values()] if by_label else line, dtype=float)
        except (TypeError, ValueError):
            given = np.empty(0)
        if given.shape != (len(cells),) or not (np.isfinite(given).all() and given.any()):
            raise ClmError(
                f"The contrast {name!r} needs a number for each of {quote(labels)}, not all zero."
            )
        return given @ cells

    if control is not None and not (isinstance(method, str) and method == "control"):
        raise ClmError("control= goes with method='control'.")
    if isinstance(method, Mapping) and method:
        return [*map(str, method)], np.array([coefficients(*item) for item in method.items()])
    if not isinstance(method, str):
        raise ClmError("Give your own contrasts by name, as in {'trend': [-1, 0, 1]}.")
    check_choice("method", method, ["pairwise", "control"])
    base = 0 if control is None else place(control)
    against = [(cell, base) for cell in range(len(labels)) if cell != base]
    pairs = list(combinations(range(len(labels)), 2)) if method == "pairwise" else against
    names = [f"{labels[a]} {sign} {labels[b]}" for a, b in pairs]
    return names, np.array([unit[a] - unit[b] for a, b in pairs])


def adjusted(
    z: Floats, method: str, alpha: float, null: NullDistribution = ASYMPTOTIC
) -> tuple[Floats, Floats]:
    """Return adjusted p-values, and the multipliers for simultaneous intervals.

    Each family of two-sided tests is on the last axis. NaNs do not count as tests. Each test keeps
    its own df, also in Tukey's method.
    """
    p, multiplier = null.two_sided(z), np.empty(z.shape)
    counts = np.isfinite(p).sum(axis=-1, keepdims=True).clip(1)
    for count in np.unique(counts).tolist():
        own = np.broadcast_to(counts == count, z.shape)
        own_null = null.map(itemgetter(own))
        if method == "tukey" and count > 1:
            p[own], multiplier[own] = _tukey(z[own], count, alpha, own_null)
        elif method == "sidak":
            multiplier[own] = own_null.critical(1 - (1 - alpha) ** (1 / count))
        else:
            multiplier[own] = own_null.critical(alpha if method == "none" else alpha / count)
    if method == "sidak":
        with np.errstate(divide="ignore"):
            p = -np.expm1(counts * np.log1p(-p))
    elif method == "bonferroni":
        p = np.minimum(counts * p, 1)
    elif method == "holm":
        order = np.argsort(p)  # NaNs come last
        steps = (counts - np.arange(z.shape[-1])) * np.take_along_axis(p, order, -1)
        np.put_along_axis(p, order, np.minimum(np.maximum.accumulate(steps, -1), 1), -1)
    return p, multiplier


def _tukey(z: Floats, pairs: int, alpha: float, null: NullDistribution) -> tuple[Floats, Floats]:
    """Return Tukey's p-values and multipliers, for statistics from families of `pairs` tests."""
    means = (1 + (1 + 8 * pairs) ** 0.5) / 2
    t, df = np.broadcast_arrays(np.abs(z) / null.inflation, np.minimum(null.den_df, LARGE_DF))
    p = np.concatenate([_studentized_tail(t[s], means, df[s]) for s in even_slices(t.size, 2_000)])

    def log_quantiles(inverse_df: Floats) -> Floats:
        return np.log([_studentized_quantile(alpha, means, 1 / v) for v in inverse_df.tolist()])

    distinct, index = np.unique(1 / df, return_inverse=True)
    known, logs = distinct[np.isfinite(distinct)], np.full(distinct.size, np.nan)
    if known.size > _NODES and np.ptp(known) > 1e-9:  # the log is smooth in 1 / df
        logs = Chebyshev.interpolate(log_quantiles, _NODES - 1, known[[0, -1]])(distinct)
    else:
        logs[: known.size] = log_quantiles(known)
    return p, null.inflation * np.exp(logs)[index]


@lru_cache(maxsize=16)
def _studentized_quantile(alpha: float, means: float, df: float) -> float:
    from scipy.optimize import brentq  # on use: importing it slows every start

    def excess(t: float) -> float:
        return _studentized_tail(np.array([t]), means, np.array([df]))[0] - alpha

    above = 8.0
    while excess(above) > 0:
        above *= 4
    return brentq(excess, 0, above)


def _studentized_tail(t: Floats, means: float, df: Floats) -> Floats:
    """Return P(range of `means` standard normals > t s √2), where df s² is χ²(df).

    The trapezoid rule in u = log s is centred where the integrand peaks for two means.
    """
    from scipy.special import gammaln

    p, normal = np.empty(t.size), df >= LARGE_DF * (1 - 1e-9)
    p[normal] = _range_tail(t[normal], means)
    if normal.all():
        return p
    t, df = t[~normal, None], df[~normal, None]
    left, right = 25 / df + 6 / df**0.5, np.minimum(6 / df**0.5, 3.5)
    step = (left + right) / 300
    u = step * np.arange(301) - left - np.log1p(t**2 / df) / 2
    log_density = np.log(2) + df / 2 * (np.log(df / 2) + 2 * u - np.exp(2 * u)) - gammaln(df / 2)
    log_tail = _log_range_tail(means)(np.minimum(t * np.exp(u), _LARGEST_Z))
    p[~normal] = np.minimum((step * np.exp(log_density + log_tail)).sum(axis=1), 1)
    return p


@lru_cache(maxsize=16)
def _log_range_tail(means: float) -> Callable[[Floats], Floats]:
    from scipy.interpolate import CubicSpline

    z = np.linspace(0, _LARGEST_Z, 1_400)
    return CubicSpline(z, np.log(_range_tail(z, means)))


def _range_tail(z: Floats, means: float) -> Floats:
    """Return P(range of `means` standard normals > z√2), integrating over their maximum.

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
    """Return a compact letter display, by insert and absorb (Piepho 2004)."""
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
