"""Estimating marginal means on a reference grid."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clmpy.analysis.analysis import Analysis
from clmpy.design.new_rows import encode_columns
from clmpy.design.reading import source_columns
from clmpy.effects.averages import Averages, average, caveats
from clmpy.effects.grid import Grid, reference_grid
from clmpy.effects.inputs import chosen_values, column_names, input_columns, sample_weights
from clmpy.effects.means import SCALES, MarginalMeans
from clmpy.errors import ClmError, check_choice, quote
from clmpy.likelihood.rows import Rows
from clmpy.numerics.normal import critical_value
from clmpy.prediction.shifts import Locator, Treatment
from clmpy.prediction.tangents import Linearised

MAX_CELLS = 100_000


def marginal_means(
    analysis: Analysis,
    factors: Any,
    by: Any,
    at: Mapping[str, Any] | None,
    which: str,
    weights: str,
    random: str,
    alpha: float,
) -> MarginalMeans:
    """Average the predictions over a reference grid."""
    check_choice("which", which, SCALES)
    check_choice("weights", weights, ["equal", "proportional"])
    check_choice("random", random, ["zero", "marginal"])
    critical_value(alpha)
    design, treatment = analysis.design, Treatment(random)
    inputs = input_columns(design, treatment.needs_slopes)
    by = column_names(design, by, inputs)
    factors = [name for name in column_names(design, factors, inputs) if name not in by]
    fixed = chosen_values(design, at, inputs)
    if which == "latent":
        _require_location(analysis, factors)
    proportional = weights == "proportional"
    population = analysis.population(inputs, sample_weights(design), jointly=proportional)
    grid = reference_grid(*population, factors + by, fixed, proportional)
    if grid.n_cells > MAX_CELLS:
        raise ClmError(
            f"That is {grid.n_cells:,} cells; the limit is {MAX_CELLS:,}. Ask for fewer."
        )
    locate, size = Locator(Linearised.of(analysis.fit), treatment), grid.weights.size

    def rows_between(start: int, stop: int) -> Rows:
        columns = grid.columns(np.arange(start, stop))
        return encode_columns(design, columns, stop - start, treatment.needs_slopes, False)[0]

    cells, step = [], max(1, 10_000 // size)
    for first in range(0, grid.n_cells, step):  # small cells are encoded many at a time
        rows = rows_between(first * size, min(first + step, grid.n_cells) * size)
        for start in range(0, len(rows), size):
            own = rows.take(slice(start, start + size))
            cells.append(average(locate, own.take, grid.weights, which == "latent"))
    notes = _described(grid, weights)
    if analysis.fit.model.blocks:
        notes.append(f"With {treatment}.")
    notes += caveats(analysis.fit)
    averages = Averages.stacked(cells)
    return MarginalMeans(
        factors, by, which, analysis, locate.at, grid.cells(), averages, alpha, notes
    )


def _require_location(analysis: Analysis, factors: Sequence[str]) -> None:
    formulas, expressions = analysis.formulas, analysis.design.observations.expressions
    location, nominal = (
        source_columns([*side.offsets, *(v for t in side.terms for v in t.variables)], expressions)
        for side in (formulas.location, formulas.nominal)
    )
    if hidden := [name for name in factors if name in nominal or name not in location]:
        raise ClmError(
            f"The effect of {quote(hidden)} is not a shift in location, so the latent scale would "
            "hide it. Use which='prob', 'cumprob' or 'mean'."
        )


def _described(grid: Grid, weights: str) -> list[str]:
    averaged = [name for name in grid.others if len(grid.values[name]) > 1]
    constant = [name for name in grid.others if name not in averaged]
    single = Grid(grid.values, constant, [], grid.weights).cells()
    held = [
        f"{name} = {v:.6g}" if isinstance(v := single.at[0, name], float) else f"{name} = {v}"
        for name in single
    ]
    notes = []
    if averaged:
        notes.append(f"Averaged over {', '.join(averaged)} with {weights} weights.")
    if held:
        shown = held if len(held) <= 8 else [*held[:8], "..."]
        notes.append(f"At {', '.join(shown)}.")
    return notes
