"""Contrast matrices, adjustments for multiple comparisons, and compact letter displays."""

import string
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from clmpy.design.columns import label
from clmpy.errors import ClmError, check_choice, quote, suggest
from clmpy.numerics.arrays import Floats
from clmpy.numerics.normal import critical_value, two_sided
from clmpy.numerics.threads import even_slices

ADJUSTMENTS = ("tukey", "sidak", "holm", "bonferroni", "none")
MAX_CONTRASTED = 200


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


def adjusted(z: Floats, method: str, alpha: float) -> tuple[Floats, Floats]:
    """Return adjusted p-values, and the multipliers for simultaneous intervals.

    Each family of two-sided z tests is on the last axis. NaNs do not count as tests.
    """
    p = two_sided(z.ravel()).reshape(z.shape)
    counts = np.isfinite(z).sum(axis=-1, keepdims=True).clip(1)
    sizes, index = np.unique(counts, return_inverse=True)
    multiplier = np.array([_multiplier(n, method, alpha) for n in sizes.tolist()])[index]
    if method == "tukey":
        several = np.broadcast_to(counts > 1, z.shape)
        means = np.broadcast_to(_means_compared(counts), z.shape)[several]
        parts = even_slices(means.size, 2_000)
        size = np.abs(z[several])
        p[several] = np.concatenate([_range_tail(size[s], means[s, None]) for s in parts])
    elif method == "sidak":
        with np.errstate(divide="ignore"):
            p = -np.expm1(counts * np.log1p(-p))
    elif method == "bonferroni":
        p = np.minimum(counts * p, 1)
    elif method == "holm":
        order = np.argsort(p)  # NaNs come last
        steps = (counts - np.arange(z.shape[-1])) * np.take_along_axis(p, order, -1)
        np.put_along_axis(p, order, np.minimum(np.maximum.accumulate(steps, -1), 1), -1)
    return p, multiplier.reshape(counts.shape)


@lru_cache(maxsize=16)
def _multiplier(count: int, method: str, alpha: float) -> float:
    if method == "none" or count == 1:
        return critical_value(alpha)
    if method == "sidak":
        return critical_value(1 - (1 - alpha) ** (1 / count))
    bonferroni = critical_value(alpha / count)
    if method != "tukey":
        return bonferroni
    from scipy.optimize import brentq  # on use: importing it slows every start

    means = _means_compared(count)
    return brentq(lambda c: _range_tail(np.array([c]), means)[0] - alpha, 0, bonferroni + 1)


def _means_compared(pairs: Any) -> Any:
    return (1 + (1 + 8 * pairs) ** 0.5) / 2


def _range_tail(z: Floats, means: Floats | float) -> Floats:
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
