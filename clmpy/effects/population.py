"""Standardisation: predictions averaged over the fit's own rows, with some columns set."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from clmpy.analysis import Analysis
from clmpy.design.columns import Column, take
from clmpy.design.design import Design
from clmpy.design.observations import distinct_rows
from clmpy.effects.averages import Averages, average, average_for, spline_levels
from clmpy.effects.grid import Grid, named_grid
from clmpy.effects.inputs import derived_factors, encode, input_columns, sample_weights
from clmpy.errors import ClmError
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats, Indices
from clmpy.prediction.outcomes import Outcomes
from clmpy.prediction.predict import check_cost
from clmpy.prediction.predictor import LinearPredictor

MAX_ROWS = 50_000_000  # rows × the values of at= that are averaged over


@dataclass(frozen=True)
class Population:
    """Weighted rows to average over. Rows that the fit merged are merged here too."""

    design: Design
    predictor: LinearPredictor
    slopes: bool  # whether the variables of random slopes are included
    inputs: dict[str, Column]  # the data columns, and any derived factor that has been set
    derived: dict[str, Column]  # as observed
    weights: Floats  # they sum to one
    rows: Rows | None  # the design rows, while they are the fit's own

    @classmethod
    def of(cls, design: Design, predictor: LinearPredictor, slopes: bool) -> "Population":
        """Take all of the fit's rows."""
        inputs, weights = input_columns(design, slopes), sample_weights(design)
        derived = derived_factors(design, inputs, slopes)
        whole = cls(design, predictor, slopes, inputs, derived, weights / weights.sum(), None)
        if design.observations.row_of is None or not inputs:
            return replace(whole, rows=design.rows)
        row_of, examples = distinct_rows(inputs.values())
        return whole._take(examples, np.bincount(row_of, weights))

    @property
    def columns(self) -> dict[str, Column]:
        """The data columns and the derived factors."""
        return self.inputs | {k: v for k, v in self.derived.items() if k not in self.inputs}

    def grid(self, shown: list[str], at: Mapping[str, Any]) -> Grid:
        """Return the combinations of some columns' values: as in `at`, or else as observed."""
        return named_grid(self.design, self.slopes, self.columns, self.weights, shown, at)

    def in_cell(self, grid: Grid, cell: int) -> "Population":
        """Give every row a cell's values. It is repeated for each combination of the others."""
        values, n, copies = grid.cell_values(cell), self.weights.size, grid.weights.size
        if copies == 1:
            return self.with_columns(values)
        if n * copies > MAX_ROWS:
            raise ClmError(
                f"Averaging {n:,} rows over {copies:,} values of at= makes {n * copies:,} rows; "
                f"the limit is {MAX_ROWS:,}. Give fewer values, or name their columns in by=."
            )
        copy, row = np.divmod(np.arange(n * copies), n)
        repeated = self._take(row, self.weights[row] * grid.weights[copy])
        return repeated.with_columns({name: take(own, copy) for name, own in values.items()})

    def subgroup(self, members: Indices) -> "Population":
        """Keep only some rows."""
        return (
            self
            if members.size == self.weights.size
            else self._take(members, self.weights[members])
        )

    def _take(self, rows: Indices, weights: Floats) -> "Population":
        inputs, derived = (
            {name: take(column, rows) for name, column in columns.items()}
            for columns in (self.inputs, self.derived)
        )
        return replace(
            self, inputs=inputs, derived=derived, weights=weights / weights.sum(), rows=None
        )

    def with_columns(self, columns: Mapping[str, Column]) -> "Population":
        """Replace some columns. One with a single value gives it to every row."""
        first = np.zeros(self.weights.size, dtype=np.intp)
        full = {name: take(c, first) if len(c) == 1 else c for name, c in columns.items()}
        return replace(self, inputs=self.inputs | full, rows=None) if full else self

    def average(self, outcomes: Outcomes, alpha: float = 0.05, shift: float = 0.0) -> Averages:
        """Return the average from which the outcomes follow, with `shift` added to the location."""

        def rows_in(part: slice) -> Rows:
            if self.rows is None:
                own = {name: take(column, part) for name, column in self.inputs.items()}
                rows = encode(self.design, own, part.stop - part.start, self.slopes)
            else:
                rows = self.rows.take(part)
            offset = np.full(len(rows), shift)
            return replace(rows, offset=offset if rows.offset is None else rows.offset + offset)

        if (knots := self._knots(outcomes)) is None:
            return average_for(self.predictor, rows_in, self.weights, outcomes, alpha)
        return average(self.predictor, rows_in, self.weights, levels=knots).interpolate()

    def check_cost(self, outcomes: Outcomes, averages: float) -> None:
        """Refuse so many averages of so many levels that they would be slow."""
        width = outcomes.width if (knots := self._knots(outcomes)) is None else knots.size
        advice = "ask for a few values with level=, or for which='quantile'"
        check_cost(self.predictor, self.weights.size, advice, averages, width)

    def _knots(self, outcomes: Outcomes) -> Indices | None:
        exact = not outcomes.needs_all or self.design.formulas.scale
        return None if exact else spline_levels(self.predictor.at)


def population_note(analysis: Analysis) -> str:
    """Return the sentence that says what a table is averaged over."""
    weighted = ", with their sampling weights" * bool(analysis.survey)
    return f"Averaged over the {analysis.nobs:,.10g} observations{weighted}."
