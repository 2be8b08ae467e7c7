"""The latent distributions, and the cut-points that divide them into levels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clmpy.analysis import Analysis
from clmpy.design.columns import Column, Factor
from clmpy.effects.grid import Grid, reference_grid
from clmpy.effects.inputs import (
    chosen_values,
    column_names,
    derived_factors,
    input_columns,
    sample_weights,
)
from clmpy.errors import ClmError
from clmpy.numerics.arrays import Floats
from clmpy.plots.columns import analysis_of, is_continuous, level_ranges, quartiles
from clmpy.prediction.predictor import Linearised, LinearPredictor, RandomMode
from clmpy.prediction.probabilities import inverse_scale
from clmpy.report import drawing
from clmpy.report.drawing import MOST_LEVELS, MUTED, short, text
from clmpy.results.results import Result

_MOST_CELLS, _DEFAULT_CELLS = 40, 12
_PEAK = 0.88  # of the distance between rows


def latent(
    fit: Result,
    by: str | Sequence[str] | None = None,
    at: Mapping[str, Any] | None = None,
    *,
    ax: Any = None,
) -> Any:
    """Draw the latent density of each cell, cut into the levels of the response.

    Location effects move a density, scale effects widen it, and nominal effects move its
    cut-points. Other predictors' effects are averaged, random effects are zero, and guessing is
    left out. With more than 12 levels, only some cut-points are drawn.

    Parameters
    ----------
    fit : CLMResult or CLMMResult
    by : str or list of str, optional
        The predictors that make the cells; a continuous one has its quartiles. By default, the
        first factors, up to 12 cells.
    at : dict, optional
        Values for some columns, as in `marginal_means`.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    analysis = analysis_of(fit)
    grid = _grid(analysis, by, at)
    means, scales, cuts = _distributions(analysis, grid)
    response, placed = analysis.design.observations.response, analysis.fit.placed_levels
    ends = np.unique(np.linspace(0, placed.size, MOST_LEVELS + 1).round().astype(int))
    cuts, colours = cuts[:, ends[1:-1] - 1], drawing.ordered_colours(ends.size - 1)
    # Heavy tails are cut short, or they would leave nothing else to see.
    low, first, third, high = fit.link.ppf([0.002, 0.25, 0.75, 0.998])
    low, high = max(low, first - 3 * (third - first)), min(high, third + 3 * (third - first))
    extent = np.concatenate([means + low * scales, means + high * scales, cuts.ravel()])
    left, right = np.nanmin(extent), np.nanmax(extent)
    unit = _PEAK * np.nanmin(scales) / fit.link.pdf(np.linspace(low, high, 200)).max()

    (axis,) = axes = drawing.panels(1, ax)
    for row, (mean, scale, own) in enumerate(zip(means, scales, cuts, strict=True)):
        if np.isnan(mean):
            axis.text((left + right) / 2, 0.3 - row, "not estimable", ha="center", color=MUTED)
            continue
        near = (mean + scale * np.linspace(low, high, 200)).clip(left, right)
        x = np.unique([*np.linspace(left, right, 200), *near, *own])
        y = unit * fit.link.pdf((x - mean) / scale) / scale - row
        artists = [
            axis.fill_between(x, -row, y, where=(x >= a) & (x <= b), color=colour, lw=0)
            for a, b, colour in zip([left, *own], [*own, right], colours, strict=True)
        ]
        axis.plot(x, y, color="0.15", lw=0.8)
        axis.vlines(own, -row, 1 - row, color=MUTED, lw=0.7, ls=":")
    names = [", ".join(map(short, cell)) for cell in grid.cells().astype(object).to_numpy()]
    axis.set_yticks(_PEAK / 3 - np.arange(len(names)), names)
    axis.tick_params(axis="y", length=0)
    axis.spines["left"].set_visible(False)
    axis.set(xlim=(left, right), ylim=(0.95 - len(names), 1))
    axis.set(
        xlabel=text(f"Latent {response.name}"), ylabel=text(", ".join(grid.shown) or "Density")
    )
    if ax is None:
        axis.figure.set_size_inches(6, float(np.clip(1 + 0.75 * len(names), 3.2, 11)))
    labels = level_ranges([response.levels[k] for k in placed], ends)
    drawing.legend(axes, dict(zip(labels, artists, strict=True)), response.name, ax is None)
    random = [RandomMode().note] if analysis.fit.model.blocks else []
    drawing.caption(axes, grid.describe() + random, ax is None)
    return axis


def _grid(analysis: Analysis, by: Any, at: Any) -> Grid:
    design = analysis.design
    inputs, weights = input_columns(design, slopes=False), sample_weights(design)
    inputs |= derived_factors(design, inputs, slopes=False)
    shown = _first_factors(inputs) if by is None else column_names(design, by, inputs)
    values = {
        name: quartiles(inputs[name], weights) for name in shown if is_continuous(inputs[name])
    }
    grid = reference_grid(analysis, shown, values | chosen_values(design, at, inputs))
    if grid.n_cells > _MOST_CELLS:
        raise ClmError(
            f"That is {grid.n_cells:,} densities; the limit is {_MOST_CELLS}. Choose some with at=."
        )
    return grid


def _first_factors(inputs: dict[str, Column]) -> list[str]:
    names, cells = [], 1
    for name, column in inputs.items():
        if isinstance(column, Factor) and cells * len(column.levels) <= _DEFAULT_CELLS:
            names.append(name)
            cells *= len(column.levels)
    return names


def _distributions(analysis: Analysis, grid: Grid) -> tuple[Floats, Floats, Floats]:
    """Return each cell's location, scale and cut-points, or NaN where they are not estimable."""
    at = Linearised.of(analysis.fit, tangents=False)
    found = np.full((grid.n_cells, 2 + at.cuts.value.shape[1]), np.nan)
    for cell, line in enumerate(found):
        rows, (weights,) = grid.rows(cell, cell + 1), grid.cell_weights(cell, cell + 1)
        cuts, precision = rows.nominal @ weights @ at.cuts.value, inverse_scale(at, rows)
        if at.estimable(rows)[weights > 0].all() and (np.diff(cuts) > -1e-6).all():
            scale = 1 if precision is None else np.exp(-np.log(precision) @ weights)
            line[:] = LinearPredictor(at, RandomMode())(rows).mean @ weights, scale, *cuts
    if np.isnan(found).all():
        raise ClmError("None of these cells is estimable. Choose others, with by= or at=.")
    return found[:, 0], found[:, 1], found[:, 2:]
