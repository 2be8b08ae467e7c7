"""Contrast matrices, adjustments for multiple comparisons, and compact letter displays."""

import string
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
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

ADJUSTMENTS = {
    **{name: name.capitalize() for name in ("tukey", "dunnett", "sidak", "holm", "bonferroni")},
    "fdr": "false discovery rate",
    "none": "None",
}
MAX_CONTRASTED = 200
MAX_DUNNETT = 1_000  # contrasts in a table; a family has at most MAX_CONTRASTED
_NODES = 20  # at which a quantile is found, where there are more distinct df
_LARGEST_Z = 35.0  # a normal tail beyond it is near underflow
_POINTS, _FAMILY_POINTS = 2**15, 2**20  # the most quasi-random draws for a contrast, and for all

Tail = Callable[[Floats], Floats]  # z ↦ P(max |Z| > z), over a family of normal statistics


def contrast_matrix(
    cells: pd.DataFrame, method: Any, control: Any = None, sign: str = "-", reverse: bool = False
) -> tuple[list[str], Floats]:
    """Return each contrast's name and its coefficients on the cells."""
    labels = [" ".join(map(label, cell)) for cell in cells.itertuples(index=False)]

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
        lines = unit[[place(cell) for cell in dict(line)]] if by_label else unit
        try:
            given = np.array([*dict(line).values()] if by_label else line, dtype=float)
        except (TypeError, ValueError):
            given = np.empty(0)
        if given.shape != (len(lines),) or not (np.isfinite(given).all() and given.any()):
            raise ClmError(
                f"The contrast {name!r} needs a number for each of {quote(labels)}, not all zero."
            )
        return given @ lines

    if control is not None and not (isinstance(method, str) and method == "control"):
        raise ClmError("control= goes with method='control'.")
    if reverse and (not isinstance(method, str) or method == "effect"):
        raise ClmError("reverse= goes with method='pairwise', 'control' or 'interaction'.")
    if isinstance(method, Mapping) and method:
        return [*map(str, method)], np.array([coefficients(*item) for item in method.items()])
    if not isinstance(method, str):
        raise ClmError("Give your own contrasts by name, as in {'trend': [-1, 0, 1]}.")
    check_choice("method", method, ["pairwise", "control", "effect", "interaction"])
    if method == "effect":
        average = "average" if sign == "-" else "geometric mean"
        return [f"{name} {sign} {average}" for name in labels], unit - 1 / len(labels)
    named, step = [*zip(labels, unit, strict=True)], -1 if reverse else 1

    def difference(*pair: tuple[str, Floats], form: str = "{} {} {}") -> tuple[str, Floats]:
        (a, first), (b, second) = pair[::step]
        return form.format(a, sign, b), first - second

    if method == "pairwise":
        found = [difference(*pair) for pair in combinations(named, 2)]
    elif method == "control":
        base = named.pop(0 if control is None else place(control))
        found = [difference(cell, base) for cell in named]
    else:
        sizes, found = cells.nunique().tolist(), named
        if len(sizes) < 2 or min(sizes) < 2:
            raise ClmError(
                "Interaction contrasts need two or more factors, each with several levels, as in "
                "marginal_means(['a', 'b']). Columns in by= do not count."
            )
        for k, size in enumerate(sizes):  # the factor that is differenced runs fastest
            runs = [found[start : start + size] for start in range(0, len(found), size)]
            form, pairs = "({}) {} ({})" if k else "{} {} {}", combinations(range(size), 2)
            found = [difference(run[a], run[b], form=form) for a, b in pairs for run in runs]
    return [name for name, _ in found], np.array([line for _, line in found])


def check_dunnett(z: Floats) -> None:
    """Refuse families of statistics that Dunnett's method would take too long to adjust."""
    if z.shape[-1] > MAX_CONTRASTED or np.isfinite(z).sum() > MAX_DUNNETT:
        raise ClmError(
            f"Dunnett's method takes at most {MAX_CONTRASTED} contrasts in a family and "
            f"{MAX_DUNNETT:,} in a table. Ask for fewer, or use adjust='sidak'."
        )


def adjusted(
    z: Floats,
    method: str,
    alpha: float,
    null: NullDistribution = ASYMPTOTIC,
    covariance: Floats | None = None,
) -> tuple[Floats, Floats]:
    """Return adjusted p-values, and the multipliers for simultaneous intervals.

    Each family of two-sided tests is on the last axis; Dunnett's method needs its `covariance`, on
    the last two. NaNs do not count as tests. Each test keeps its own df.
    """
    p, multiplier = null.two_sided(z), np.empty(z.shape)
    counts = np.isfinite(p).sum(axis=-1, keepdims=True).clip(1)
    for count in np.unique(counts).tolist():
        own = np.broadcast_to(counts == count, z.shape)
        own_null = null.map(itemgetter(own))
        if method == "tukey" and count > 1:
            tail = _tukey_tail((1 + (1 + 8 * count) ** 0.5) / 2)
            p[own], multiplier[own] = _single_step(z[own], tail, alpha, own_null)
        elif method == "sidak":
            multiplier[own] = own_null.critical(1 - (1 - alpha) ** (1 / count))
        else:
            multiplier[own] = own_null.critical(alpha if method == "none" else alpha / count)
    if method == "dunnett":
        assert covariance is not None
        for family in map(tuple, np.argwhere(counts[..., 0] > 1)):
            tests = np.flatnonzero(np.isfinite(p[family]))
            tail, at = _dunnett_tail(covariance[family][np.ix_(tests, tests)]), (*family, tests)
            p[at], multiplier[at] = _single_step(z[at], tail, alpha, null.map(itemgetter(at)))
    elif method == "sidak":
        with np.errstate(divide="ignore"):
            p = -np.expm1(counts * np.log1p(-p))
    elif method == "bonferroni":
        p = np.minimum(counts * p, 1)
    elif method in ("holm", "fdr"):
        order, rank = np.argsort(p), np.arange(z.shape[-1])  # NaNs come last
        ranked = np.take_along_axis(p, order, -1)
        if method == "holm":
            steps = np.maximum.accumulate((counts - rank) * ranked, -1)
        else:  # Benjamini and Hochberg (1995)
            steps = np.fmin.accumulate((counts / (rank + 1) * ranked)[..., ::-1], -1)[..., ::-1]
        np.put_along_axis(p, order, np.minimum(steps, 1), -1)
    return p, multiplier


def _single_step(
    z: Floats, tail: Tail, alpha: float, null: NullDistribution
) -> tuple[Floats, Floats]:
    """Return p-values and multipliers from the distribution of a family's largest |t|."""
    t, df = np.broadcast_arrays(np.abs(z) / null.inflation, np.minimum(null.den_df, LARGE_DF))
    p = np.concatenate([_studentized_tail(t[s], tail, df[s]) for s in even_slices(t.size, 2_000)])

    def log_quantiles(inverse_df: Floats) -> Floats:
        return np.log([_studentized_quantile(alpha, tail, 1 / v) for v in inverse_df.tolist()])

    distinct, index = np.unique(1 / df, return_inverse=True)
    known, logs = distinct[np.isfinite(distinct)], np.full(distinct.size, np.nan)
    if known.size > _NODES and np.ptp(known) > 1e-9:  # the log is smooth in 1 / df
        logs = Chebyshev.interpolate(log_quantiles, _NODES - 1, known[[0, -1]])(distinct)
    else:
        logs[: known.size] = log_quantiles(known)
    return p, null.inflation * np.exp(logs)[index]


@lru_cache(maxsize=16)
def _studentized_quantile(alpha: float, tail: Tail, df: float) -> float:
    from scipy.optimize import brentq  # on use: importing it slows every start

    def excess(t: float) -> float:
        return _studentized_tail(np.array([t]), tail, np.array([df]))[0] - alpha

    above = 8.0
    while excess(above) > 0:
        above *= 4
    return brentq(excess, 0, above)


def _studentized_tail(t: Floats, tail: Tail, df: Floats) -> Floats:
    """Return the mean of tail(t s), where df s² is χ²(df).

    The trapezoid rule in u = log s is centred where the integrand peaks for a single test.
    """
    from scipy.special import gammaln

    p, normal = np.empty(t.size), df >= LARGE_DF * (1 - 1e-9)
    p[normal] = tail(t[normal])
    if normal.all():
        return p
    t, df = t[~normal, None], df[~normal, None]
    left, right = 25 / df + 6 / df**0.5, np.minimum(6 / df**0.5, 3.5)
    step = (left + right) / 300
    u = step * np.arange(301) - left - np.log1p(t**2 / df) / 2
    log_density = np.log(2) + df / 2 * (np.log(df / 2) + 2 * u - np.exp(2 * u)) - gammaln(df / 2)
    p[~normal] = np.minimum((step * np.exp(log_density) * tail(t * np.exp(u))).sum(axis=1), 1)
    return p


def _interpolated(tail: Tail) -> Tail:
    """Replace a tail by a cubic spline of its logarithm."""
    from scipy.interpolate import CubicSpline

    knots = np.linspace(0, _LARGEST_Z, 2_800)
    spline = CubicSpline(knots, np.log(tail(knots)))
    return lambda z: np.exp(spline(z.clip(max=_LARGEST_Z))).clip(max=1) * (z < _LARGEST_Z)


def _dunnett_tail(covariance: Floats) -> Tail:
    """Return the tail of max |Z| under any covariance, singular or not, by quasi-Monte Carlo.

    Write Zⱼ = ρᵢⱼ Zᵢ + Wⱼ, with W independent of Zᵢ. Then |Zᵢ| is the largest when Zᵢ exceeds
    cᵢ = maxⱼ |Wⱼ| / (1 - ρᵢⱼ sign Wⱼ), or in the mirror image of that. So the tail is
    2 Σᵢ E Φ(-max(z, cᵢ)): one sample serves every z, and small p-values keep their digits.
    """
    from scipy.special import ndtr, ndtri
    from scipy.stats import qmc

    sd = np.sqrt(covariance.diagonal())
    correlation = covariance / sd / sd[:, None]
    distinct = ~np.tril(np.abs(correlation) > 1 - 1e-9, -1).any(axis=1)
    correlation, size = correlation[np.ix_(distinct, distinct)], int(distinct.sum())
    values, vectors = np.linalg.eigh(correlation)
    root = vectors * np.sqrt(values.clip(0)) @ vectors.T  # symmetric, and so unique
    count = min(_POINTS, 2 ** int(np.log2(_FAMILY_POINTS / size)))
    sequence, bounds = qmc.Sobol(size, seed=0), []
    np.fill_diagonal(correlation, 0)
    for i, rho in enumerate(correlation[..., None]):
        draws = root @ ndtri(sequence.random(count).T.clip(1e-12))
        w = draws - rho * draws[i]
        w[i] = 0
        bounds.append(np.maximum(w / (1 - rho), -w / (1 + rho)).max(axis=0))
    c = np.sort(bounds, axis=None)
    above = np.append(ndtr(-c[::-1]).cumsum()[::-1], 0)

    def tail(z: Floats) -> Floats:
        below = c.searchsorted(z)
        p = 2 * (below * ndtr(-z) + above[below]) / count
        return p / (1 + p * (1 - count / (2 * above[0])))  # exactly 1 at z = 0

    return _interpolated(tail)


@lru_cache(maxsize=16)
def _tukey_tail(means: float) -> Tail:
    return _interpolated(partial(_range_tail, means=means))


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
