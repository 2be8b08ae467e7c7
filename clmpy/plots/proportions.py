"""Observed against fitted proportions."""

from itertools import pairwise
from typing import Any

import numpy as np

from clmpy.analysis import Analysis
from clmpy.design.columns import Column, Factor, as_factor
from clmpy.design.observations import distinct_rows
from clmpy.effects.grid import sample_weights
from clmpy.numerics.arrays import Floats, Indices
from clmpy.numerics.threads import even_slices
from clmpy.plots.columns import (
    analysis_of,
    is_continuous,
    level_ranges,
    quantile_levels,
    quartiles,
    row_columns,
)
from clmpy.prediction.predictor import Linearised, LinearPredictor, RandomMode
from clmpy.prediction.probabilities import Distribution
from clmpy.report import drawing
from clmpy.report.drawing import MUTED, text
from clmpy.results.results import Result

_MOST_PANELS, _MERGED_LEVELS = 16, 8
_BATCH_CELLS = 200_000  # rows × levels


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
    design, response = analysis.design, analysis.design.observations.response
    weights, ends = (
        sample_weights(design),
        np.append(0, quantile_levels(design, _MERGED_LEVELS) + 1),
    )
    splits = {name: _binned(column, weights) for name, column in row_columns(design, by).items()}
    group, examples = distinct_rows([np.zeros(weights.size), *splits.values()], sort=True)
    sizes = np.bincount(group, weights)
    counts = np.bincount(group, weights > 0) if analysis.survey else sizes
    used, rows = sizes > 0, design.observations.row_of

    def shares(by_level: Any) -> Floats:
        lines = (line if rows is None else line[rows] for line in by_level)
        return (np.array([np.bincount(group, weights * v)[used] for v in lines]) / sizes[used]).T

    merged = np.searchsorted(ends, design.rows.level, side="right") - 1
    seen = shares(merged == k for k in range(ends.size - 1))
    fitted = shares(_fitted(analysis, ends))
    levels, colours = level_ranges(response.levels, ends), drawing.ordered_colours(ends.size - 1)
    notes = ["Fitted probabilities are averaged over each group's rows."]
    notes += ["Both are weighted by the sampling weights."] * bool(analysis.survey)
    notes += [RandomMode("conditional").note] if analysis.fit.model.blocks else []
    if len(seen) > _MOST_PANELS or (len(seen) > 1 and ax is not None and np.size(ax) == 1):
        axes = drawing.panels(1, ax)
        artists = _scatter(axes[0], fitted, seen, colours)
        axes[0].set_title(text(f"By {', '.join(splits)}"), fontsize="medium")
        drawing.legend(axes, dict(zip(levels, artists, strict=True)), response.name, ax is None)
        drawing.caption(axes, notes, ax is None)
        return axes[0]
    height = 2.5 if len(levels) == len(response.levels) else 3.1  # room for slanted ranges
    axes, x = drawing.panels(len(seen), ax, (2.9, height), sharey=True), np.arange(len(levels))
    for axis, row, size, own, model in zip(
        axes, examples[used], counts[used], seen, fitted, strict=True
    ):
        bars = axis.bar(x, own, 0.8, color=colours)
        (line,) = axis.plot(x, model, "o-", color="0.15", mfc="white", lw=1, ms=5.5)
        cell = drawing.heading([*splits], [s.levels[s.codes[row]] for s in splits.values()])
        axis.set_title(f"{cell}\nn = {size:,.10g}".strip(), fontsize="medium")
        axis.set_xlabel(text(response.name))
        drawing.name_ticks(axis, levels)
    drawing.label_left(axes, "Proportion")
    drawing.legend(axes, {"Observed": bars[len(bars) // 2], "Fitted": line}, "", ax is None)
    drawing.caption(axes, notes, ax is None)
    return drawing.drawn(axes)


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
