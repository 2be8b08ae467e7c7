"""Average marginal effects: a predictor is changed in every row, and the effect is averaged."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.columns import Column, Factor, as_factor, as_numbers, label, take
from clmpy.design.observations import Observations, distinct_rows, evaluate
from clmpy.design.reading import source_columns
from clmpy.design.terms import Term, Variable
from clmpy.effects.averages import Averages, average, convergence_notes, spline_levels
from clmpy.effects.grid import (
    column_names,
    derived_factors,
    encode,
    input_columns,
    is_categorical,
    observed_values,
    sample_weights,
)
from clmpy.errors import ClmError, check_choice, quote
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats
from clmpy.numerics.normal import critical_value
from clmpy.numerics.unlocked import cached_property
from clmpy.prediction.outcomes import Outcomes
from clmpy.prediction.predict import check_cost
from clmpy.prediction.predictor import Linearised, LinearPredictor, RandomMode
from clmpy.report.tables import Table

_LATENT_STEP, _COLUMN_STEP = 1e-4, 1e-6  # for central differences: of the latent unit; of an sd
_CHECKED_ROWS = 2_000
_WHICH = ("prob", "mean")
_DIFFERENCE = np.array([[1.0, -1.0]])


class MarginalEffect(NamedTuple):
    """One effect of a predictor, before it is tested."""

    term: str
    contrast: str
    quantity: Averages
    pair: str = ""  # what a superiority compares, in words
    has_slope: bool = True


def marginal_effects(analysis: Analysis, variables: Any, random: str, alpha: float) -> pd.DataFrame:
    """Tabulate each predictor's effect on each level's probability and on the mean score."""
    return effects_table(analysis, each_effect(analysis, variables, random), random, alpha)


def each_effect(analysis: Analysis, variables: Any, random: str) -> Iterator[MarginalEffect]:
    """Yield the effects one at a time, so that their tangents are never all held."""
    check_choice("random", random, ["marginal", "zero"])
    design = analysis.design
    response, data = design.observations.response, _Counterfactuals(analysis, RandomMode(random))
    names = column_names(design, data.predictors() if variables is None else variables, data.known)
    for name in names:
        if not data.is_factor(name):
            slope = data.slope(name) if (smooth := data.is_smooth(name)) else data.not_estimable()
            for which in _WHICH:
                yield MarginalEffect(
                    name, "slope", slope.to(Outcomes.of(response, which)), "", smooth
                )
            continue
        arms = data.arms(name)
        (first, reference), count = next(arms), 0
        for level, arm in arms:
            both, contrast = Averages.stack([arm, reference]), f"{level} - {first}"
            count += 1
            for which in _WHICH:
                difference = both.to(Outcomes.of(response, which)).compare(_DIFFERENCE)
                yield MarginalEffect(name, contrast, difference)
        if count == 1:
            pair = f"{name} = {level} is {response.later} than one with {name} = {first}"
            yield MarginalEffect(name, contrast, both.superiority(), pair)


def effects_table(
    analysis: Analysis, effects: Iterable[MarginalEffect], random: str, alpha: float
) -> pd.DataFrame:
    """Test and tabulate effects."""
    critical_value(alpha)  # for its check
    response, parts, pairs, no_slope = analysis.design.observations.response, [], [], []
    for term, contrast, quantity, pair, has_slope in effects:
        parts.append(_rows(term, contrast, quantity, alpha))
        pairs += [pair] if pair else []
        no_slope += [] if has_slope or term in no_slope else [term]
    if not parts:
        raise ClmError("There are no predictors, and so no marginal effects.")
    table = pd.DataFrame({key: np.concatenate([part[key] for part in parts]) for key in parts[0]})
    table["level"] = pd.Categorical.from_codes(table["level"], response.levels, ordered=True)
    weighted = ", with their sampling weights" * bool(analysis.survey)
    notes = [
        f"Averaged over the {analysis.nobs:,.10g} observations{weighted}.",
        f"Intervals are {100 * (1 - alpha):g}%.",
    ]
    if analysis.fit.model.blocks:
        notes.append(RandomMode(random).note)
    if pairs:
        notes.append(
            f"Superiority is the chance that a rating with {', or that one with '.join(pairs)}. "
            "The two are independent, ties count half, and the test is against 0.5."
        )
    if no_slope:
        notes.append(
            f"The model has a step or a vertical tangent in {quote(no_slope)}, and so no slope. "
            "Name the factor that the formula makes, or compare values with marginal_means(at=)."
        )
    notes += convergence_notes(analysis.fit)
    return Table.of(table, "Average marginal effects", [" ".join(notes)])


def _rows(term: str, contrast: str, effect: Averages, alpha: float) -> dict[str, Any]:
    """Return one effect's columns of the table."""
    if effect.which == "superiority":
        figures = effect.wald_test(null=0.5)
        limits, unknown = effect.limits(alpha), np.isnan(figures["std_error"])
        figures |= {end: np.where(unknown, np.nan, limits[end]) for end in ("lower", "upper")}
    else:
        figures = effect.wald_test()
        half_width = effect.null.critical(alpha) * figures["std_error"]
        figures |= {"lower": effect.value - half_width, "upper": effect.value + half_width}
    levels = np.arange(effect.value.size) if effect.which == "prob" else np.array([-1])
    keys = {"term": term, "contrast": contrast, "which": effect.which}
    columns = {key: np.full(levels.size, value) for key, value in keys.items()} | {"level": levels}
    return columns | {name: array[0] for name, array in effect.annotate(figures).items()}


class _Counterfactuals:
    """Averages over the fit's rows, with one column set to other values."""

    def __init__(self, analysis: Analysis, mode: RandomMode) -> None:
        self._analysis, self._design = analysis, analysis.design
        self._slopes, weights = mode.needs_slopes, sample_weights(self._design)
        self._predictor = LinearPredictor(Linearised.of(analysis.fit), mode)
        inputs = input_columns(self._design, self._slopes)
        self.known = inputs | derived_factors(self._design, inputs, self._slopes)
        self._merged = self._design.observations.row_of is not None and bool(inputs)
        if self._merged:
            row_of, examples = distinct_rows(inputs.values())
            weights = np.bincount(row_of, weights)
            self.known = {name: take(column, examples) for name, column in self.known.items()}
        self._inputs = {name: self.known[name] for name in inputs}
        self._weights = weights / weights.sum()
        self._levels = None if analysis.formulas.scale else spline_levels(self._predictor.at)
        share = 1 if self._levels is None else self._levels.size / self._predictor.at.cut_index.size
        advice = "compare chosen values with marginal_means()"
        check_cost(self._predictor, weights.size, advice, cost=4 * share)

    def predictors(self) -> list[str]:
        """List the columns, but for those that are only an offset."""
        formulas, expressions = self._design.formulas, self._design.observations.expressions
        sides = (formulas.location, formulas.scale, formulas.nominal)
        in_terms = {v for side in sides for term in side.terms for v in term.variables}
        offsets = source_columns(formulas.location.offsets, expressions)
        return [n for n in self._inputs if n not in offsets or Variable.column(n) in in_terms]

    def is_factor(self, name: str) -> bool:
        """Return whether a column gets differences: a factor, or a number with two values."""
        column, weights = self.known[name], self._weights
        if isinstance(column, Factor):
            return True
        return is_categorical(column, weights) and np.ptp(column[weights > 0]) > 0

    def arms(self, name: str) -> Iterator[tuple[str, Averages]]:
        """Yield each level's label, and the average with every row at that level."""
        values = observed_values(self.known[name], self._weights)
        factor = as_factor(values)
        for k, code in enumerate(factor.codes):
            column = take(values, np.full(self._weights.size, k))
            yield label(factor.levels[code]), self._average({name: column})

    def is_smooth(self, name: str) -> bool:
        """Return whether every expression is differentiable in a numeric column."""
        column: Any = self.known[name]
        expressions = {variable for variable in self._uses(name) if not variable.is_column}
        if not expressions or not np.ptp(column):
            return True
        seen = self._design.observations
        return all(_has_slope(seen, variable, self._inputs, name) for variable in expressions)

    def slope(self, name: str) -> Averages:
        """Return the average derivative in a numeric column."""
        column: Any = self.known[name]
        if not self._can_vary(name, column):
            return self.not_estimable()
        if (j := self._main_effect(name)) is None:
            above, below = _either_side(column)
            weights = self._weights / (above - below)
            sides = (self._average({name: side}, weights) for side in (above, below))
            return Averages.stack(sides).combine(_DIFFERENCE)
        # By the chain rule, the slope is βⱼ times the derivative in the location.
        by_location, beta = self._by_location, self._predictor.at.location
        slope = by_location.combine(beta.value[j, None, None])
        tangents = slope.tangents + by_location.value[:, :, None] * beta.tangents[j]
        return replace(slope, tangents=tangents, invalid=by_location.invalid)

    def not_estimable(self) -> Averages:
        """Return an effect that is marked as not estimable."""
        return replace(self._average({}), invalid=np.array([[True, False]]))

    @cached_property
    def _by_location(self) -> Averages:
        step = _LATENT_STEP * self._predictor.at.unit
        sides = (self._average({}, shift=shift) for shift in (step, -step))
        return Averages.stack(sides).combine(_DIFFERENCE / (2 * step))

    def _can_vary(self, name: str, column: Floats) -> bool:
        """Return whether the column can change on its own, and leave the predictions estimable."""
        if not np.isnan(self._analysis.fit.estimates).any():  # nothing is aliased
            return self._main_effect(name) is not None or np.ptp(column) > 0
        low, high = column.min(), column.max()
        # A step as small as a slope's would pass for rounding.
        moved = column + np.where(column < (low + high) / 2, 0.05, -0.05) * (high - low)
        return low < high and not self._average({name: moved}).invalid[0, 0]

    def _main_effect(self, name: str) -> int | None:
        """Return the column's index in the location design, if that is its only use."""
        columns = self._design.location.columns_of(Term.of([Variable.column(name)]))
        return columns[0] if columns and len(self._uses(name)) == 1 else None

    def _uses(self, name: str) -> list[Variable]:
        """List the variables that read a column, once for each term that holds them."""
        formulas = self._design.formulas
        slopes = [v for r in formulas.location.random for t in r.terms for v in t.variables]
        uses = [*formulas.fixed_variables(), *slopes * self._slopes]
        expressions = self._design.observations.expressions
        return [variable for variable in uses if name in source_columns([variable], expressions)]

    def _average(
        self, changes: dict[str, Column], weights: Floats | None = None, shift: float = 0.0
    ) -> Averages:
        """Average with some columns replaced, or with `shift` added to the location."""
        columns = self._inputs | changes

        def rows_in(part: slice) -> Rows:
            if changes or self._merged:
                own = {name: take(column, part) for name, column in columns.items()}
                rows = encode(self._design, own, part.stop - part.start, self._slopes)
            else:
                rows = self._design.rows.take(part)
            offset = np.full(len(rows), shift)
            return replace(rows, offset=offset if rows.offset is None else rows.offset + offset)

        weights = self._weights if weights is None else weights
        return average(self._predictor, rows_in, weights, levels=self._levels).interpolate()


def _either_side(column: Floats, step: float = _COLUMN_STEP) -> tuple[Floats, Floats]:
    """Return values just above and just below, within the range, where a spline or a root may end.

    In a column of one sign the step shrinks near zero, where a logarithm has ever more curvature.
    """
    low, high, sd = column.min(), column.max(), column.std()
    half_width = step * (sd if low <= 0 <= high else np.abs(column).clip(1e-5 * sd, sd))
    return np.minimum(column + half_width, high), np.maximum(column - half_width, low)


def _has_slope(
    seen: Observations, variable: Variable, inputs: dict[str, Column], name: str
) -> bool:
    """Return whether an expression has a slope in a column: not a step, nor a root at 0."""
    if isinstance(seen.predictors[variable], Factor):
        return False
    column = as_numbers(name, inputs[name])
    spaced = np.arange(0, column.size, 1 + column.size // _CHECKED_ROWS)
    rows = np.append(spaced, [column.argmin(), column.argmax()])
    few = {key: take(inputs[key], rows) for key in seen.expressions[variable].columns.values()}

    def value(at: Floats) -> Floats:
        return as_numbers(name, evaluate(variable, seen.expressions, few | {name: at}, rows.size))

    def steepness(step: float) -> float:
        above, below = _either_side(column[rows], step)
        return np.abs((value(above) - value(below)) / (above - below)).sum()

    return 0 < steepness(_COLUMN_STEP) < 1.1 * steepness(10 * _COLUMN_STEP)
