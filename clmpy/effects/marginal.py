"""Average marginal effects: a predictor is changed in every row, and the effect is averaged."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from clmpy.analysis import Analysis
from clmpy.design.columns import Column, Factor, as_factor, as_numbers, label, take
from clmpy.design.observations import Observations, evaluate
from clmpy.design.reading import source_columns
from clmpy.design.terms import Term, Variable
from clmpy.effects.averages import (
    COMPARISONS,
    Averages,
    can_compare,
    check_comparison,
    convergence_notes,
    exponentiated,
    in_range,
)
from clmpy.effects.grid import MAX_GROUPS, nesting_notes
from clmpy.effects.inputs import chosen_values, column_names, is_categorical, observed_values
from clmpy.effects.means import require_location
from clmpy.effects.population import Population, population_note
from clmpy.errors import ClmError, check_choice, quote
from clmpy.numerics.arrays import Floats
from clmpy.numerics.normal import critical_value
from clmpy.prediction.outcomes import PROBABILITIES, Outcomes, check_used
from clmpy.prediction.predict import QUANTITIES
from clmpy.prediction.predictor import Linearised, LinearPredictor, RandomMode
from clmpy.report.tables import Table

_LATENT_STEP, _COLUMN_STEP = 1e-4, 1e-6  # for central differences: of the latent unit; of an sd
_CHECKED_ROWS = 2_000
_DEFAULT = ("prob", "mean", "superiority")
_DIFFERENCE = np.array([[1.0, -1.0]])
_TITLES = {
    "difference": "effects",
    "ratio": "effects, as ratios",
    "odds_ratio": "effects, as odds ratios",
}


@dataclass(frozen=True)
class EffectOptions:
    """The arguments of `marginal_effects`."""

    variables: Any
    by: Any
    at: Mapping[str, Any] | None
    which: Any
    comparison: str
    level: Any
    q: Any
    random: str
    alpha: float

    def outcomes(self, analysis: Analysis) -> list[Outcomes]:
        """Check the arguments, and list the quantities that they ask for."""
        check_choice("random", self.random, ["marginal", "zero"])
        check_choice("comparison", self.comparison, COMPARISONS)
        critical_value(self.alpha)  # for its check
        response = analysis.design.observations.response
        if self.which is None:
            names = [w for w in _DEFAULT if can_compare(w, self.comparison, response.scores)]
        else:
            names = [*self.which] if is_list_like(self.which) else [self.which]
        for which in names or [""]:
            check_choice("which", which, [*QUANTITIES, "superiority"])
            check_comparison(which, self.comparison, response.scores)
        check_used(names, self.level, self.q)
        return [
            Outcomes.of(
                response,
                which,
                self.level if which in PROBABILITIES else None,
                self.q if which == "quantile" else None,
                constant=False,
            )
            for which in dict.fromkeys(names)
        ]


class MarginalEffect(NamedTuple):
    """One effect of a predictor, before it is tested."""

    term: str
    contrast: str
    outcomes: Outcomes
    quantity: Averages
    pair: str = ""  # what a superiority compares, in words
    has_slope: bool = True
    group: Mapping[str, Any] = {}  # the values of `by` and `at`


def marginal_effects(analysis: Analysis, options: EffectOptions) -> pd.DataFrame:
    """Tabulate each predictor's effects."""
    return effects_table(analysis, each_effect(analysis, options), options)


def each_effect(analysis: Analysis, options: EffectOptions) -> Iterator[MarginalEffect]:
    """Yield the effects one at a time, so that their tangents are never all held."""
    asked, design, mode = options.outcomes(analysis), analysis.design, RandomMode(options.random)
    predictor = LinearPredictor(Linearised.of(analysis.fit), mode)
    whole = Population.of(design, predictor, mode.needs_slopes)
    effects, known = _Effects(analysis, whole, options), whole.columns
    named = options.variables is not None
    names = column_names(design, options.variables if named else effects.predictors(), known)
    at = chosen_values(design, options.at, known)
    by = [name for name in column_names(design, options.by, known) if name not in at]
    if any(outcomes.which == "latent" for outcomes in asked):
        require_location(analysis, names)
    groups = whole.grid(by, {})
    members, keys = groups.members(known, whole.weights), groups.cells()
    for name in names:
        arms = effects.arms(name, at, named) if effects.is_factor(name) else None
        held = {other: values for other, values in at.items() if other != name or arms is None}
        grid, own = (
            whole.grid([*held], held),
            effects.with_slopes(name, asked, named) if arms is None else asked,
        )
        if not own or (arms is not None and len(arms) < 2):
            continue
        for outcomes in own:
            whole.check_cost(outcomes, 4 * grid.n_cells)
        for (cell, values), (k, rows) in product(
            enumerate(grid.cells().to_dict("index").values()), members.items()
        ):
            part = whole.subgroup(rows).in_cell(grid, cell)
            group = {other: keys[other].iloc[k] for other in by} | values
            found = (
                effects.slopes(name, part, own)
                if arms is None
                else effects.comparisons(name, part, own, arms)
            )
            yield from (effect._replace(group=group) for effect in found)


def effects_table(
    analysis: Analysis, effects: Iterable[MarginalEffect], options: EffectOptions
) -> pd.DataFrame:
    """Test and tabulate effects."""
    parts, groups, pairs, no_slope, labels = [], [], [], [], {}
    for effect in effects:
        parts.append(_rows(effect, options))
        groups.append(effect.group)
        labels[effect.outcomes.which] = effect.outcomes.labels
        pairs.append(effect.pair)
        no_slope.append("" if effect.has_slope else effect.term)
    if not parts:
        raise ClmError("There are no predictors with such effects, and so no marginal effects.")
    table = pd.DataFrame({key: np.concatenate([part[key] for part in parts]) for key in parts[0]})
    levels = next((labels[w] for w in PROBABILITIES if w in labels), [])
    codes, is_quantile = table["level"].to_numpy(), (table["which"] == "quantile").to_numpy()
    table["level"] = pd.Categorical.from_codes(
        np.where(is_quantile, -1, codes), levels, ordered=True
    )
    if "quantile" in labels:
        table.insert(
            4, "q", np.append(labels["quantile"], np.nan)[np.where(is_quantile, codes, -1)]
        )
    keys = pd.DataFrame(groups).iloc[np.arange(len(parts)).repeat([len(p["level"]) for p in parts])]
    for place, (name, column) in enumerate(keys.items(), 2):
        own = (
            column.to_numpy()
            if column.dtype.kind in "fi"
            else pd.Categorical(column, column.dropna().unique())
        )
        table.insert(place, f"`{name}`" if name in table else name, own)
    pairs, no_slope = ([*filter(None, dict.fromkeys(own))] for own in (pairs, no_slope))
    notes = [*_notes(analysis, options, labels, pairs, no_slope)]
    if blank := {*table["term"][table["note"] == "not estimable"]}:
        slopes = RandomMode(options.random).needs_slopes
        notes += nesting_notes(analysis.design, slopes, blank.union(options.at or ()))
    return Table.of(table, f"Average marginal {_TITLES[options.comparison]}", [" ".join(notes)])


def _notes(
    analysis: Analysis,
    options: EffectOptions,
    which: Iterable[str],
    pairs: list[str],
    no_slope: list[str],
) -> Iterator[str]:
    yield population_note(analysis)
    if options.by is not None:
        yield "Each group of by= is averaged over its own rows."
    yield f"Intervals are {100 * (1 - options.alpha):g}%."
    if options.comparison != "difference":
        yield "Ratios compare the averages, and are tested on the log scale."
    response = analysis.design.observations.response
    relations = {"cumprob": response.up_to, "exceedance": response.from_on}
    yield from (f"'{w}' is P(Y {relations[w]} level)." for w in which if w in relations)
    if analysis.fit.model.blocks and {*which} != {"latent"}:
        yield RandomMode(options.random).note
    if analysis.fit.model.blocks and "latent" in which:
        yield "Latent effects are conditional on the random effects (subject-specific)."
    if pairs:
        odds = options.comparison == "odds_ratio"
        yield (
            f"Superiority is the {'odds (win odds)' if odds else 'chance'} that a rating with "
            f"{', or that one with '.join(pairs[:3])}{', and so on' * (len(pairs) > 3)}. The two "
            f"are independent, ties count half, and the test is against {1 if odds else 0.5}."
        )
    if no_slope:
        yield (
            f"The model has a step or a vertical tangent in {quote(no_slope)}, and so no slope. "
            "Name the factor that the formula makes, or compare values with marginal_means(at=)."
        )
    yield from convergence_notes(analysis.fit)


def _rows(effect: MarginalEffect, options: EffectOptions) -> dict[str, Any]:
    """Return one effect's columns of the table."""
    quantity, alpha, is_ratio = effect.quantity, options.alpha, options.comparison != "difference"
    if quantity.which == "superiority" and not is_ratio:
        figures = quantity.wald_test(null=0.5)
        limits, unknown = quantity.limits(alpha), np.isnan(figures["std_error"])
        figures |= {end: np.where(unknown, np.nan, limits[end]) for end in ("lower", "upper")}
    else:
        figures = quantity.wald_test()
        half_width = quantity.null.critical(alpha) * figures["std_error"]
        figures |= {"lower": quantity.value - half_width, "upper": quantity.value + half_width}
        if not is_ratio and effect.contrast != "slope":
            figures = in_range(figures, quantity, _DIFFERENCE)
    figures = quantity.annotate(exponentiated(figures) if is_ratio else figures)
    codes = effect.outcomes.codes
    keys = {"term": effect.term, "contrast": effect.contrast, "which": quantity.which}
    columns = {key: np.full(codes.size, value) for key, value in keys.items()} | {"level": codes}
    return columns | {name: array[0] for name, array in figures.items()}


def _shared(asked: Sequence[Outcomes], compute: Callable[[Outcomes], Averages]) -> list[Averages]:
    """Compute an average for each quantity, but only one for those that need all levels."""
    keys = ["all" if outcomes.needs_all else outcomes.which for outcomes in asked]
    found = {
        key: compute(outcomes) for key, outcomes in dict(zip(keys, asked, strict=True)).items()
    }
    return [found[key] for key in keys]


class _Observed(NamedTuple):
    """What a slope needs to know of a numeric column."""

    low: float
    high: float
    sd: float
    smooth: bool = True  # every expression is differentiable in it

    @classmethod
    def of(cls, column: Floats) -> "_Observed":
        return cls(column.min(), column.max(), column.std())

    def either_side(self, values: Floats, step: float = _COLUMN_STEP) -> tuple[Floats, Floats]:
        """Return values just above and below, within the range, where a spline or a root may end.

        In a column of one sign the step shrinks near zero, where a logarithm is ever more curved.
        """
        low, high, sd = min(self.low, values.min()), max(self.high, values.max()), self.sd
        half_width = step * (sd if low <= 0 <= high else np.abs(values).clip(1e-5 * sd, sd))
        return np.minimum(values + half_width, high), np.maximum(values - half_width, low)


class _Effects:
    """The effects of columns in some rows. What kind a column gets depends on the `whole` data."""

    def __init__(self, analysis: Analysis, whole: Population, options: EffectOptions) -> None:
        self._analysis, self._design = analysis, analysis.design
        self._whole, self._options = whole, options
        self._by_location: dict[str, Averages] = {}  # of the whole data, by quantity
        self._observed = cache(self._describe)  # not again for each group

    def predictors(self) -> list[str]:
        """List the columns, but for those that are only an offset."""
        formulas, expressions = self._design.formulas, self._design.observations.expressions
        sides = (formulas.location, formulas.scale, formulas.nominal)
        in_terms = {v for side in sides for term in side.terms for v in term.variables}
        offsets = source_columns(formulas.location.offsets, expressions)
        return [n for n in self._whole.inputs if n not in offsets or Variable.column(n) in in_terms]

    def is_factor(self, name: str) -> bool:
        """Return whether a column gets comparisons: a factor, or a number with two values."""
        column, weights = self._whole.columns[name], self._whole.weights
        if isinstance(column, Factor):
            return True
        return is_categorical(column, weights) and np.ptp(column[weights > 0]) > 0

    def comparisons(
        self, name: str, rows: Population, asked: list[Outcomes], values: Column
    ) -> Iterator[MarginalEffect]:
        """Compare each level with the first; for superiority, with every earlier one."""
        factor, options = as_factor(values), self._options
        labels = [label(factor.levels[code]) for code in factor.codes]
        sign, kept = "-" if options.comparison == "difference" else "/", list[Averages]()
        ranked = [k for k, outcomes in enumerate(asked) if outcomes.which == "superiority"]
        if options.which is None and len(labels) > 2:
            ranked = []
        if ranked and len(labels) > MAX_GROUPS:
            raise ClmError(
                f"Superiority compares every pair, and {name!r} has {len(labels):,} levels; the "
                f"limit is {MAX_GROUPS}. Choose some, as in at={{{name!r}: {labels[:2]}}}."
            )

        def arm(k: int) -> list[Averages]:
            own = rows.with_columns({name: take(values, np.array([k]))})
            found = _shared(asked, lambda outcomes: own.average(outcomes, options.alpha))
            kept.extend(found[j] for j in ranked)
            return found

        reference = arm(0)
        for k in range(1, len(labels)):
            for outcomes, *both in zip(asked, arm(k), reference, strict=True):
                if outcomes.which != "superiority":
                    effect = (
                        Averages.stack(both).to(outcomes).compare(_DIFFERENCE, options.comparison)
                    )
                    yield MarginalEffect(name, f"{labels[k]} {sign} {labels[0]}", outcomes, effect)
        later = self._design.observations.response.later
        for j, k in combinations(range(len(kept)), 2):
            effect = Averages.stack([kept[k], kept[j]]).superiority(options.comparison)
            pair = f"{name} = {labels[k]} is {later} than one with {name} = {labels[j]}"
            yield MarginalEffect(
                name, f"{labels[k]} {sign} {labels[j]}", asked[ranked[0]], effect, pair
            )

    def arms(self, name: str, at: Mapping[str, Any], named: bool) -> Column:
        """Return the levels of a factor that are to be compared."""
        if name not in at:
            return observed_values(self._whole.columns[name], self._whole.weights)
        values = self._whole.grid([name], {name: at[name]}).values[name]
        if named and len(values) < 2:
            raise ClmError(
                f"at= gives {name!r} one value, which leaves nothing to compare. Give two or more, "
                "the reference first."
            )
        return values

    def with_slopes(self, name: str, asked: list[Outcomes], named: bool) -> list[Outcomes]:
        """List the quantities that have a slope. A number that was named must have one."""
        found = [
            outcomes for outcomes in asked if outcomes.which not in ("quantile", "superiority")
        ]
        found = found if self._options.comparison == "difference" else []
        if named and not found:
            raise ClmError(
                f"{name!r} is a number, whose effect is a slope. Ratios, quantiles and superiority "
                f"compare two values: use marginal_means({name!r}, at={{{name!r}: [1, 2]}}, "
                "weights='observed') and its contrasts(), or make it a factor."
            )
        return found

    def slopes(
        self, name: str, rows: Population, asked: list[Outcomes]
    ) -> Iterator[MarginalEffect]:
        """Yield the average derivatives in a numeric column."""
        smooth = self._observed(name).smooth

        def slope(outcomes: Outcomes) -> Averages:
            if smooth and self._can_vary(name, rows):
                return self._slope(name, rows, outcomes)
            return replace(rows.average(outcomes), invalid=np.array([[True, False]]))

        for outcomes, found in zip(asked, _shared(asked, slope), strict=True):
            yield MarginalEffect(name, "slope", outcomes, found.to(outcomes), has_slope=smooth)

    def _describe(self, name: str) -> _Observed:
        inputs, seen = self._whole.inputs, self._design.observations
        found = _Observed.of(as_numbers(name, inputs[name]))
        expressions = {variable for variable in self._uses(name) if not variable.is_column}
        slopes = (_has_slope(seen, variable, inputs, name) for variable in expressions)
        return found._replace(smooth=found.low == found.high or all(slopes))

    def _slope(self, name: str, rows: Population, outcomes: Outcomes) -> Averages:
        if (j := self._main_effect(name)) is None:
            above, below = self._observed(name).either_side(as_numbers(name, rows.inputs[name]))
            scaled = replace(rows, weights=rows.weights / (above - below))
            sides = (scaled.with_columns({name: side}).average(outcomes) for side in (above, below))
            return Averages.stack(sides).combine(_DIFFERENCE)
        # By the chain rule, the slope is βⱼ times the derivative in the location.
        by_location, beta = self._in_location(rows, outcomes), rows.predictor.at.location
        slope = by_location.combine(beta.value[j, None, None])
        tangents = slope.tangents + by_location.value[:, :, None] * beta.tangents[j]
        return replace(slope, tangents=tangents, invalid=by_location.invalid)

    def _in_location(self, rows: Population, outcomes: Outcomes) -> Averages:
        known = self._by_location if rows is self._whole else {}
        if outcomes.which not in known:
            step = _LATENT_STEP * rows.predictor.at.unit
            sides = (rows.average(outcomes, shift=shift) for shift in (step, -step))
            known[outcomes.which] = Averages.stack(sides).combine(_DIFFERENCE / (2 * step))
        return known[outcomes.which]

    def _can_vary(self, name: str, rows: Population) -> bool:
        """Return whether the column can change on its own, and leave the predictions estimable."""
        column, (low, high, *_) = as_numbers(name, rows.inputs[name]), self._observed(name)
        if not np.isnan(self._analysis.fit.estimates).any():  # nothing is aliased
            return self._main_effect(name) is not None or low < high
        # A step as small as a slope's would pass for rounding.
        moved = column + np.where(column < (low + high) / 2, 0.05, -0.05) * (high - low)
        latent = Outcomes("latent", np.empty(0))
        return low < high and not rows.with_columns({name: moved}).average(latent).invalid[0, 0]

    def _main_effect(self, name: str) -> int | None:
        """Return the column's index in the location design, if that is its only use."""
        columns = self._design.location.columns_of(Term.of([Variable.column(name)]))
        return columns[0] if columns and len(self._uses(name)) == 1 else None

    def _uses(self, name: str) -> list[Variable]:
        """List the variables that read a column, once for each term that holds them."""
        formulas = self._design.formulas
        slopes = [v for r in formulas.location.random for t in r.terms for v in t.variables]
        uses = [*formulas.fixed_variables(), *slopes * self._whole.slopes]
        expressions = self._design.observations.expressions
        return [variable for variable in uses if name in source_columns([variable], expressions)]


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
        above, below = _Observed.of(column[rows]).either_side(column[rows], step)
        return np.abs((value(above) - value(below)) / (above - below)).sum()

    return 0 < steepness(_COLUMN_STEP) < 1.1 * steepness(10 * _COLUMN_STEP)
