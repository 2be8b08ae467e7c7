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
from clmpy.effects.averages import Averages, average
from clmpy.effects.inputs import column_names, input_columns, sample_weights
from clmpy.errors import ClmError, check_choice
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats
from clmpy.numerics.normal import critical_value, two_sided
from clmpy.prediction.intervals import limits
from clmpy.prediction.shifts import Locator, Treatment
from clmpy.prediction.tangents import Linearised
from clmpy.report.tables import Table

_STEP = 1e-4  # of a column's sd, or of the latent unit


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
    tables = []
    for name in column_names(design, default if variables is None else variables, inputs):
        for contrast, change, arms in population.changes(name):
            parts = [_row(at, change, which, response.scores, z) for which in ("prob", "mean")]
            parts += [_superiority(at, arms, z)] if arms else []
            columns = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
            tables.append({"term": name, "contrast": contrast} | columns)
    if not tables:
        raise ClmError("The model has no predictors, and so no marginal effects.")
    table = pd.concat(map(pd.DataFrame, tables), ignore_index=True)
    table["level"] = pd.Categorical.from_codes(table["level"], response.levels, ordered=True)
    notes = [
        f"Averaged over the {analysis.nobs:,.10g} observations.",
        f"Intervals are {100 * (1 - alpha):g}%.",
    ]
    notes += [f"Predictions are {population.treatment}."] * bool(analysis.fit.model.blocks)
    if (table["which"] == "superiority").any():
        notes.append(
            "Superiority is the chance that an answer under the first level is higher than an "
            "independent one under the second, ties counting half; it is tested against 0.5."
        )
    return Table.of(table, "Average marginal effects", [" ".join(notes)])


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
        """Yield each contrast's label and change, and for a two-level factor both its arms."""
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
            yield contrast, both.combined(np.array([[1.0, -1.0]])), both if used.size == 2 else None

    def _slope(self, name: str, column: Floats) -> Averages:
        if (place := self._plain_place(name)) is None:
            # Stay on this side of zero, where a logarithm or a root may end.
            step = _STEP * min(column.std() or 1.0, 100 * np.abs(column).min() or np.inf)
            sides = [self._with(name, column + sign * step) for sign in (1, -1)]
            return Averages.stacked(sides).combined(np.array([[1, -1]]) / (2 * step))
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
        variable, seen = Variable.column(name), self._design.observations
        places = self._design.location.columns_of(Term.of([variable]))
        formulas = self._design.formulas
        slopes = [v for r in formulas.location.random for t in r.terms for v in t.variables]
        uses = [*formulas.fixed_variables(), *slopes * self.treatment.needs_slopes]
        once = sum(name in source_columns([v], seen.expressions) for v in uses) == 1
        return (
            places[0]
            if places and once and not self._analysis.fit.coordinates.aliased.any()
            else None
        )

    def _with(self, name: str | None, values: Any) -> Averages:
        """Average with a column replaced, or with no name, with the location shifted."""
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

        return average(self.locate, rows_in, self._weights, latent=False)


def _in_terms(analysis: Analysis) -> set[Variable]:
    formulas = analysis.formulas
    sides = (formulas.location, formulas.scale, formulas.nominal)
    return {variable for side in sides for term in side.terms for variable in term.variables}


def _row(
    at: Linearised, change: Averages, which: str, scores: Floats, z: float
) -> dict[str, Floats]:
    value, tangents, extra = change.measured(at, which, scores)
    error = np.sqrt(at.variance(tangents) + extra)
    error[at.undetermined(tangents, np.abs(value).max() + error.max())] = np.nan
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
        "note": change.notes(np.isnan(error))[0],
    }
