"""Average marginal effects: each predictor is moved in every row, and the change is averaged."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from clmpy.analysis.analysis import Analysis
from clmpy.design.columns import Column, Factor, label, take
from clmpy.design.new_rows import encode_columns
from clmpy.design.observations import distinct_rows
from clmpy.design.reading import source_columns
from clmpy.design.terms import Term, Variable
from clmpy.effects.averages import Averages, average, caveats
from clmpy.effects.inputs import column_names, input_columns, sample_weights
from clmpy.effects.slopes import either_side, has_slope
from clmpy.errors import ClmError, check_choice, quote
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats
from clmpy.numerics.normal import critical_value, two_sided
from clmpy.prediction.intervals import limits
from clmpy.prediction.shifts import Locator, Treatment
from clmpy.prediction.tangents import Linearised
from clmpy.report.tables import Table

_STEP = 1e-4  # of the latent unit


def marginal_effects(analysis: Analysis, variables: Any, random: str, alpha: float) -> pd.DataFrame:
    """Tabulate each predictor's effect on each level's probability and on the mean score."""
    check_choice("random", random, ["marginal", "zero"])
    z, population = critical_value(alpha), _Population(analysis, Treatment(random))
    design, at = analysis.design, population.locate.at
    response, inputs = design.observations.response, population.inputs
    offsets = source_columns(design.formulas.location.offsets, design.observations.expressions)
    default = [
        name
        for name in inputs
        if name not in offsets or Variable.column(name) in _in_terms(analysis)
    ]
    tables: list[dict[str, Any]] = []
    for name in column_names(design, default if variables is None else variables, inputs):
        changes = list(population.changes(name))
        for contrast, change, arms in changes:
            parts = [
                _row(at, change, arms, which, response.scores, z) for which in ("prob", "mean")
            ]
            parts += [_superiority(at, arms, z)] if arms and len(changes) == 1 else []
            for part in parts:
                count = part["level"].size
                tables.append({"term": [name] * count, "contrast": [contrast] * count} | part)
    if not tables:
        raise ClmError("There are no predictors, and so no marginal effects.")
    table = pd.DataFrame({key: np.concatenate([t[key] for t in tables]) for key in tables[0]})
    table["level"] = pd.Categorical.from_codes(table["level"], response.levels, ordered=True)
    notes = [
        f"Averaged over the {analysis.nobs:,.10g} observations.",
        f"Intervals are {100 * (1 - alpha):g}%.",
    ]
    if analysis.fit.model.blocks:
        notes.append(f"Predictions are {population.treatment}.")
    if (table["which"] == "superiority").any():
        notes.append(
            "Superiority is the chance that an answer under the first level is higher than an "
            "independent one under the second, ties counting half; it is tested against 0.5."
        )
    if stepped := [name for name in table["term"].unique() if not population.is_smooth(name)]:
        notes.append(
            f"The model has a step or a vertical tangent in {quote(stepped)}, and so no slope. "
            "Compare chosen values with marginal_means(at=)."
        )
    return Table.of(table, "Average marginal effects", [" ".join(notes + caveats(analysis.fit))])


class _Population:
    """The fit's rows, on which predictions are averaged with one column changed."""

    def __init__(self, analysis: Analysis, treatment: Treatment) -> None:
        self._analysis, self._design, self.treatment = analysis, analysis.design, treatment
        self.locate = Locator(Linearised.of(analysis.fit), treatment)
        self.inputs = input_columns(self._design, treatment.needs_slopes)
        weights = sample_weights(self._design)
        self._merged = self._design.observations.row_of is not None and bool(self.inputs)
        if self._merged:
            row_of, examples = distinct_rows(self.inputs.values())
            weights = np.bincount(row_of, weights)
            self.inputs = {name: take(column, examples) for name, column in self.inputs.items()}
        self._weights = weights / weights.sum()
        self._per_shift: Averages | None = None

    def changes(self, name: str) -> Iterator[tuple[str, Averages, Averages | None]]:
        """Yield each contrast's label and change, and for a factor the two arms compared."""
        column = self.inputs[name]
        if not isinstance(column, Factor):
            yield "slope", self._slope(name, column), None
            return
        used = np.flatnonzero(np.bincount(column.codes, self._weights))
        filled = (replace(column, codes=np.full_like(column.codes, code)) for code in used)
        arms = [self._with(name, values) for values in filled]
        for code, arm in zip(used[1:], arms[1:], strict=True):
            both = Averages.stacked([arm, arms[0]])
            contrast = f"{label(column.levels[code])} - {label(column.levels[used[0]])}"
            yield contrast, both.combined(np.array([[1.0, -1.0]])), both

    def is_smooth(self, name: str) -> bool:
        """Say whether every expression has a slope in this column, if it is a varying number."""
        column, seen = self.inputs[name], self._design.observations
        expressions = {variable for variable in self._uses(name) if not variable.is_column}
        if not expressions or isinstance(column, Factor) or not np.ptp(column):
            return True
        return all(has_slope(seen, variable, self.inputs, name) for variable in expressions)

    def _can_move(self, name: str, column: Floats) -> bool:
        """Say whether the column can change on its own, and leave the predictions estimable."""
        if not self._analysis.fit.coordinates.aliased.any():
            return self._plain_place(name) is not None or np.ptp(column) > 0
        low, high = column.min(), column.max()
        # A move as small as a slope's would pass for rounding.
        moved = column + np.where(column < (low + high) / 2, 0.05, -0.05) * (high - low)
        return low < high and not self._with(name, moved).problem[0, 0]

    def _slope(self, name: str, column: Floats) -> Averages:
        if not (self.is_smooth(name) and self._can_move(name, column)):
            return replace(self._with(None, 0.0), problem=np.array([[True, False]]))
        if (place := self._plain_place(name)) is None:
            above, below = either_side(column)
            sides = [self._with(name, side, per=above - below) for side in (above, below)]
            return Averages.stacked(sides).combined(np.array([[1.0, -1.0]]))
        # A plain main effect shifts every row alike, so all such columns share one derivative.
        at = self.locate.at
        if self._per_shift is None:
            step = _STEP * at.fit.coordinates.unit(at.fit.x)[0]
            sides = [self._with(None, sign * step) for sign in (1, -1)]
            self._per_shift = Averages.stacked(sides).combined(np.array([[1, -1]]) / (2 * step))
        slope = self._per_shift.combined(at.location.value[place, None, None])
        own = self._per_shift.value[:, :, None] * at.location.tangents[place]
        return replace(slope, tangents=slope.tangents + own, problem=self._per_shift.problem)

    def _plain_place(self, name: str) -> int | None:
        """Give the column's place in the location design, if that is its only use."""
        places = self._design.location.columns_of(Term.of([Variable.column(name)]))
        return places[0] if places and len(self._uses(name)) == 1 else None

    def _uses(self, name: str) -> list[Variable]:
        """List the variables that read a column, once for each term that holds them."""
        formulas = self._design.formulas
        slopes = [v for r in formulas.location.random for t in r.terms for v in t.variables]
        uses = [*formulas.fixed_variables(), *slopes * self.treatment.needs_slopes]
        expressions = self._design.observations.expressions
        return [variable for variable in uses if name in source_columns([variable], expressions)]

    def _with(self, name: str | None, values: Any, per: Floats | None = None) -> Averages:
        """Average with a column replaced, or with no name, with the location shifted.

        Each row's share is divided by its value of `per`.
        """
        inputs: dict[str, Column] = self.inputs | ({name: values} if name else {})

        def rows_in(part: slice) -> Rows:
            if name or self._merged:
                own = {key: take(column, part) for key, column in inputs.items()}
                n, slopes = part.stop - part.start, self.treatment.needs_slopes
                rows = encode_columns(self._design, own, n, slopes, False)[0]
            else:
                rows = self._design.rows.take(part)
            shift = np.full(len(rows), 0.0 if name else values)
            return replace(rows, offset=shift if rows.offset is None else rows.offset + shift)

        weights = self._weights if per is None else self._weights / per
        return average(self.locate, rows_in, weights, latent=False)


def _in_terms(analysis: Analysis) -> set[Variable]:
    formulas = analysis.formulas
    sides = (formulas.location, formulas.scale, formulas.nominal)
    return {variable for side in sides for term in side.terms for variable in term.variables}


def _row(
    at: Linearised, change: Averages, arms: Averages | None, which: str, scores: Floats, z: float
) -> dict[str, Floats]:
    value, tangents, extra = change.measured(at, which, scores)
    error = np.sqrt(at.variance(tangents) + extra)
    error[at.undetermined(tangents, np.abs(value).max() + error.max())] = np.nan
    if arms:
        error[:, arms.undetermined(at, which, scores).any(axis=0)] = np.nan
    levels = np.arange(value.size) if which == "prob" else np.array([-1])
    return _columns(which, levels, change, value, error, (value - z * error, value + z * error))


def _superiority(at: Linearised, arms: Averages, z: float) -> dict[str, Floats]:
    """P(A > B) + P(A = B) / 2, which is linear in the cumulative probabilities of either arm."""
    first, second = arms.value
    middle = second - np.diff(second, prepend=0) / 2
    value = np.array([[np.diff(first, prepend=0) @ middle]])
    slopes = np.array([-np.diff(middle), np.diff(first - np.diff(first, prepend=0) / 2)])
    slopes = np.pad(slopes, [(0, 0), (0, 1)])
    weighted = replace(
        arms, tangents=arms.tangents * slopes[:, :, None], by_cut=arms.by_cut * slopes
    )
    total = weighted.combined(np.ones((1, 2)))
    _, tangents, extra = total.measured(at, "mean", -np.arange(float(first.size)))  # a plain sum
    error, *ends = limits(at, "prob", first, value, tangents, extra, z)
    return _columns("superiority", np.array([-1]), total, value, error, ends, null=0.5)


def _columns(
    which: str,
    levels: Floats,
    change: Averages,
    value: Floats,
    error: Floats,
    ends: Any,
    null: float = 0.0,
) -> dict[str, Floats]:
    z = ((value - null) / np.where(error > 0, error, np.nan))[0]
    figures = {"estimate": value[0], "std_error": error[0], "statistic": z, "p_value": two_sided(z)}
    figures |= {"lower": ends[0][0], "upper": ends[1][0]}
    void = change.problem.any()
    return {
        "which": np.full(levels.size, which),
        "level": levels,
        **{name: np.where(void, np.nan, array) for name, array in figures.items()},
        "note": change.notes(figures)[0],
    }
