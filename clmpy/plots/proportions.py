"""The observed and the fitted shares of the levels, by group."""

import re
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from clmpy.analysis import Analysis
from clmpy.design.columns import Column, Factor, as_factor, label
from clmpy.design.observations import distinct_rows
from clmpy.effects.inputs import sample_weights
from clmpy.errors import ClmError
from clmpy.numerics.arrays import Floats, Indices
from clmpy.numerics.threads import even_slices
from clmpy.plots.columns import (
    analyses_of,
    analysis_of,
    is_continuous,
    level_ranges,
    quantile_levels,
    quartiles,
    row_columns,
)
from clmpy.pooling.results import PooledResult
from clmpy.prediction.predictor import Linearised, LinearPredictor, RandomMode
from clmpy.prediction.probabilities import Distribution
from clmpy.report import drawing
from clmpy.report.drawing import MUTED, text
from clmpy.report.stacked import draw_stacked
from clmpy.results.results import Result

_MOST_PANELS, _MERGED_LEVELS = 16, 8
_MOST_BARS, _MOST_COUNTED = 200, 6
_VAGUE = re.compile(r"(up to |over )?-?[\d.]+( to .*)?$|(yes|no|true|false)$", re.IGNORECASE)
_BATCH_CELLS = 200_000  # rows × levels


class _Shares(NamedTuple):
    """Each group's values of the columns, its size, and its (groups, levels) shares."""

    columns: list[str]
    groups: list[list[Any]]
    counts: Floats
    levels: list[Any]
    shares: Floats


def stacked(
    fit: Result | PooledResult,
    by: Any,
    *,
    diverging: bool = False,
    observed: bool = False,
    ax: Any = None,
) -> Any:
    """Draw a horizontal bar of the levels' shares for each group, with percentages where they fit.

    More than 12 levels are merged into 8 of about equal frequency. A pooled fit's shares are the
    means over its imputations.

    Parameters
    ----------
    fit : CLMResult, CLMMResult or PooledResult
    by : str, Series, or list of them
        Predictors or grouping factors by name, or other columns as Series on the data's index.
        A continuous one is cut at its quartiles.
    diverging : bool
        Centre each bar on the middle of the scale, as for a Likert item.
    observed : bool
        Draw the observed shares. By default they are the mean fitted probabilities of each group's
        own rows, with random effects at their modes.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    analyses = analyses_of(fit)
    first, ends = analyses[0], _level_ends(analyses[0])
    parts = [_shares(analysis, by, ends, fitted=not observed) for analysis in analyses]
    columns, groups, _, levels, _ = parts[0]
    if any(part.groups != groups for part in parts):
        raise ClmError("The groups differ between the imputations. Give by= as a complete Series.")
    if len(groups) > _MOST_BARS:
        raise ClmError(
            f"That plot would have {len(groups):,} bars; the limit is {_MOST_BARS}. Choose a "
            "column with fewer values for by=."
        )
    names = [_group_name(columns, values) for values in groups]
    if len(groups) <= _MOST_COUNTED:
        counts = np.mean([part.counts for part in parts], axis=0)
        names = [f"{name}\n(n = {n:,.0f})" for name, n in zip(names, counts, strict=True)]
    shares = np.mean([part.shares for part in parts], axis=0)
    response = first.design.observations.response.name
    axes = draw_stacked(shares[None], names, levels, response, [""], diverging, ax)
    axes[0].set_xlabel("Observed percent" if observed else "Fitted percent")
    notes = _notes(first, fitted=not observed)
    notes += [f"Means over {len(parts)} imputations."] * (len(parts) > 1)
    drawing.caption(axes, notes, ax is None)
    return axes[0]


def observed(fit: Result, by: Any, *, ax: Any = None) -> Any:
    """Compare each group's observed proportions with the mean fitted probabilities of its rows.

    Each group has a panel, with the observed as bars and the fitted as points. More than 16
    groups, or a single `ax`, give one scatter of observed against fitted. Random effects are at
    their modes. More than 12 levels are merged into 8 of about equal frequency.

    Parameters
    ----------
    fit : CLMResult or CLMMResult
    by : str, Series, or list of them
        Predictors or grouping factors by name, or other columns as Series on the data's index.
        A continuous one is cut at its quartiles.
    ax : Axes or array of Axes, optional

    Returns
    -------
    Axes or Figure
    """
    analysis = analysis_of(fit)
    response, ends = analysis.design.observations.response, _level_ends(analysis)
    columns, groups, counts, levels, seen = _shares(analysis, by, ends, fitted=False)
    fitted = _shares(analysis, by, ends, fitted=True).shares
    colours, notes = drawing.ordered_colours(len(levels)), _notes(analysis, fitted=True)
    if len(seen) > _MOST_PANELS or (len(seen) > 1 and ax is not None and np.size(ax) == 1):
        axes = drawing.panels(1, ax)
        artists = _scatter(axes[0], fitted, seen, colours)
        axes[0].set_title(text(f"By {', '.join(columns)}"), fontsize="medium")
        drawing.legend(axes, dict(zip(levels, artists, strict=True)), response.name, ax is None)
        drawing.caption(axes, notes, ax is None)
        return axes[0]
    height = 2.5 if len(levels) == len(response.levels) else 3.1  # room for slanted ranges
    axes, x = drawing.panels(len(seen), ax, (2.9, height), sharey=True), np.arange(len(levels))
    for axis, values, size, own, model in zip(axes, groups, counts, seen, fitted, strict=True):
        bars = axis.bar(x, own, 0.8, color=colours)
        (line,) = axis.plot(x, model, "o-", color="0.15", mfc="white", lw=1, ms=5.5)
        cell = drawing.heading(columns, values)
        axis.set_title(f"{cell}\nn = {size:,.10g}".strip(), fontsize="medium")
        axis.set_xlabel(text(response.name))
        drawing.name_ticks(axis, levels)
    drawing.label_left(axes, "Proportion")
    drawing.legend(axes, {"Observed": bars[len(bars) // 2], "Fitted": line}, "", ax is None)
    drawing.caption(axes, notes, ax is None)
    return drawing.drawn(axes)


def _level_ends(analysis: Analysis) -> Indices:
    return np.append(0, quantile_levels(analysis.design, _MERGED_LEVELS) + 1)


def _shares(analysis: Analysis, by: Any, ends: Indices, fitted: bool) -> _Shares:
    """Average over each group's rows, for the runs of levels between `ends`."""
    design, weights = analysis.design, sample_weights(analysis.design)
    splits = {name: _binned(column, weights) for name, column in row_columns(design, by).items()}
    group, examples = distinct_rows([np.zeros(weights.size), *splits.values()], sort=True)
    sizes = np.bincount(group, weights)
    counts = np.bincount(group, weights > 0) if analysis.survey else sizes
    used, rows = sizes > 0, design.observations.row_of
    merged = np.searchsorted(ends, design.rows.level, side="right") - 1
    by_level = _fitted(analysis, ends) if fitted else (merged == k for k in range(ends.size - 1))
    totals = [np.bincount(group, weights * (v if rows is None else v[rows])) for v in by_level]
    return _Shares(
        [*splits],
        [[split.levels[split.codes[row]] for split in splits.values()] for row in examples[used]],
        counts[used],
        level_ranges(design.observations.response.levels, ends),
        np.transpose(totals)[used] / sizes[used, None],
    )


def _notes(analysis: Analysis, fitted: bool) -> list[str]:
    notes = ["Fitted probabilities are averaged over each group's rows."] * fitted
    notes += ["Rows count by their sampling weights."] * bool(analysis.survey)
    return notes + [RandomMode("conditional").note] * bool(fitted and analysis.fit.model.blocks)


def _group_name(columns: list[str], values: list[Any]) -> str:
    """Join a group's values. One that says little alone, such as 2 or "yes", gets its column."""
    pairs = zip(columns, map(label, values), strict=True)
    return ", ".join(f"{c}: {v}" if _VAGUE.match(v) else v for c, v in pairs) or "All"


def _binned(column: Column, weights: Floats) -> Factor:
    if isinstance(column, Factor) or not is_continuous(column):
        return as_factor(column)
    edges = quartiles(column, weights)
    inner = (f"{a:.10g} to {b:.10g}" for a, b in pairwise(edges))
    names = [f"up to {edges[0]:.10g}", *inner, f"over {edges[-1]:.10g}"]
    return Factor(np.searchsorted(edges, column).astype(np.int32), names)


def _fitted(analysis: Analysis, ends: Indices) -> Floats:
    """Return the (runs, rows) probabilities of the runs of levels."""
    at, rows = Linearised.of(analysis.fit, tangents=False), analysis.design.rows
    predictor = LinearPredictor(at, RandomMode("conditional"))
    batches = map(
        rows.take,
        even_slices(
            len(rows),
            max(2, _BATCH_CELLS // (int(ends[-1]) if len(rows.nominal) > 1 else ends.size)),
        ),
    )
    below = [Distribution(at, own, predictor(own), ends[1:] - 1).below for own in batches]
    return np.diff(np.concatenate(below).T, axis=0, prepend=0)


def _scatter(axis: Any, fitted: Floats, seen: Floats, colours: list[Any]) -> list[Any]:
    size = float(np.clip(120 / fitted.size**0.5, 1.5, 6))
    style = {"ms": size, "mew": 0, "alpha": 0.8, "rasterized": fitted.size > 5000}
    artists = []
    for x, y, colour in zip(fitted.T, seen.T, colours, strict=True):
        axis.plot(x, y, "o", color=colour, **style)
        artists += axis.plot([], [], "o", color=colour)  # of a size that a legend can show
    axis.axline((0, 0), slope=1, color=MUTED, lw=0.8)
    axis.set(xlabel="Fitted proportion", ylabel="Observed proportion")
    return artists
