"""A sample's variables, evaluated once and reduced to their distinct rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from clmpy.design.columns import Column, Extent, Factor, as_factor, infer_type, missing, plain, take
from clmpy.design.expressions import Expression
from clmpy.design.limits import memory
from clmpy.design.response import Response, read_response
from clmpy.design.sample import Sample
from clmpy.design.suspect_levels import misspelling_warning
from clmpy.design.terms import Formulas, Term, Variable
from clmpy.errors import ClmError, NotInMemoryError
from clmpy.fitting.data import Data, SideBySide
from clmpy.fitting.survey_design import SurveyDesign
from clmpy.numerics.arrays import Codes, Floats, Indices
from clmpy.numerics.unlocked import cached_property

if TYPE_CHECKING:
    from clmpy.design.design import Design

_COLLAPSE_FROM = 300  # rows
_PEEK = 256
_FEWEST_SAMPLED, LARGE_WEIGHT = 100, 10  # rows, and their mean weight


@dataclass(frozen=True)
class Observations:
    """Everything a design is built from. Repeated rows are merged, and their weights summed."""

    sample: Sample
    expressions: Mapping[Variable, Expression]
    response: Response
    level: Codes
    weights: Floats
    predictors: dict[Variable, Column]
    labels: dict[Variable, Factor]  # the variables that make up grouping factors
    cluster: Factor | None
    row_of: Indices | None  # each sample row's place here, if any were merged
    warnings: tuple[str, ...]
    donors: Indices | None  # for each sample row, the row whose predictors it has; -1 if none

    @property
    def examples(self) -> "Observations":
        """Rows in memory that show each variable's type and levels, but not its distribution."""
        return self

    @property
    def n_dropped(self) -> int:
        """The number of rows that were left out for a missing value."""
        sample = self.examples.sample
        return sample.n_dropped - sample.n_outside

    @property
    def weighting(self) -> dict[str, Any]:
        """The weights and clusters, by name if they have one, as the caller could give them."""
        sample = self.sample
        return {
            "weights": sample.weights,
            "cluster": sample.cluster and sample.cluster.codes,
        } | sample.named

    @property
    def has_fractional_weights(self) -> bool:
        """Whether some weights are not whole numbers."""
        return self.sample.weights is not None and is_fractional(self.sample.weights)

    @property
    def weights_look_sampled(self) -> bool:
        """Whether the weights are large, and yet the rows are no table of counts.

        A full table has as many rows at each response level. One that omits its empty cells has
        no repeated row, and several rows for each combination of the predictors.
        """
        weights = self.sample.weights
        if weights is None or weights.size < _FEWEST_SAMPLED or weights.mean() < LARGE_WEIGHT:
            return False
        counts = np.bincount(self.level if self.row_of is None else self.level[self.row_of])
        if not np.ptp(counts[counts > 0]):
            return False
        columns = [*self.predictors.values(), *self.labels.values(), *filter(None, [self.cluster])]
        cells, rows = (distinct_rows(key)[1].size for key in (columns, [*columns, self.level]))
        return rows < weights.size or cells > 0.75 * rows

    def with_warning(self, text: str) -> "Observations":
        """Add a warning."""
        result = copy(self)
        vars(result)["warnings"] = (*self.warnings, text)
        return result

    def extent(self, variable: Variable) -> Extent | None:
        """Return the range and mean of a predictor, or None for a factor."""
        column = self.predictors[variable]
        return None if isinstance(column, Factor) else Extent.of(column, self.weights)

    def view(self, variables: Sequence[Variable]) -> Floats | None:
        """Return numeric predictors as one matrix, if that takes no copy."""
        if all(self.predictors[v] is self.sample.columns.get(v.name) for v in variables):
            return self.sample.block.view([v.name for v in variables])
        return None

    def group(self, term: Term) -> Factor:
        """Return a grouping factor; the levels of ``a:b`` are tuples."""
        parts = [self.labels[variable] for variable in term.variables]
        if len(parts) == 1:
            return parts[0]
        codes, first = distinct_rows(parts, sort=True)
        members = ([part.levels[code] for code in part.codes[first]] for part in parts)
        return Factor(codes.astype(np.int32), list(zip(*members, strict=True)))

    @cached_property
    def group_counts(self) -> dict[Term, tuple[int, int]]:
        """What `Design.count_groups` has found so far, which refits need not find again."""
        return {}

    @cached_property
    def survey_designs(self) -> dict[tuple[Term, ...], SurveyDesign]:
        """The same for `Design.survey`, by the grouping factors."""
        return {}


class RemoteObservations(Observations, ABC):
    """Observations whose rows are elsewhere, and are reached only by mapping over batches.

    They have none of the fields that hold rows, and asking for one raises `NotInMemoryError`. So
    code that reads rows cannot give a wrong result here, and needs no check of its own.
    """

    def __init__(self, examples: Observations) -> None:
        self._examples = examples
        shared = ("expressions", "response", "warnings")
        vars(self).update({name: getattr(examples, name) for name in shared})

    def __getattr__(self, name: str) -> Any:
        if name in {field.name for field in fields(self)}:
            raise NotInMemoryError.for_caller()
        raise AttributeError(name)

    __eq__, __hash__, __repr__ = object.__eq__, object.__hash__, object.__repr__

    @property
    def examples(self) -> Observations:
        """See `Observations.examples`."""
        return self._examples

    @abstractmethod
    def extent(self, variable: Variable) -> Extent | None:
        """See `Observations.extent`."""

    @abstractmethod
    def map(self, design: "Design", function: Callable[["Design"], Any], whole: bool) -> list[Any]:
        """See `Design.map`."""

    @abstractmethod
    def data(self, design: "Design", clustered: bool) -> Data:
        """See `Design.data`."""

    @abstractmethod
    def side_by_side(self, designs: Sequence["Design"]) -> SideBySide:
        """Align designs of these rows, or refuse one that has other rows."""

    @abstractmethod
    def same_groups(self, term: Term, other: Observations, other_term: Term) -> bool:
        """Return whether a grouping factor here and one there divide the rows alike."""

    @abstractmethod
    def read_again(
        self,
        formulas: Formulas,
        data: Any,
        namespace: Mapping[str, Any],
        changes: Mapping[str, Any],
        any_rows: bool,
    ) -> Observations:
        """Observe other formulas on the same rows, or with `any_rows` on all of other data."""


def is_fractional(weights: Floats) -> bool:
    """Return whether some weights are not whole numbers, beyond rounding error."""
    return bool((np.abs(weights - weights.round()) > 1e-9 * weights).any())


def evaluate(
    variable: Variable,
    expressions: Mapping[Variable, Expression],
    columns: Mapping[str, Column],
    n: int,
) -> Column:
    """Look a column up, or compute an expression."""
    return columns[variable.name] if variable.is_column else expressions[variable](columns, n)


def observe(
    formulas: Formulas,
    sample: Sample,
    expressions: Mapping[Variable, Expression],
    levels: Any,
    counts: Floats | None = None,
) -> Observations:
    """Evaluate and check every variable that the formulas use.

    Transforms and levels are estimated with the weights `counts`, by default the sample's.
    """
    counts, expressions = sample.weights if counts is None else counts, dict(expressions)

    def computed(variable: Variable) -> Column:
        if variable.is_column:
            return sample.columns[variable.name]
        fitted = expressions[variable].fit(sample.columns, len(sample), counts)
        expressions[variable], column = fitted
        return column

    def value(variable: Variable) -> Column:
        column = own[variable] if variable in own else computed(variable)
        if not variable.is_column and (gaps := missing(column)) is not None:
            raise ClmError(
                f"{variable.name} is undefined in {gaps.sum()} rows, the first at index "
                f"{plain(sample.index[gaps.argmax()])!r}. Drop those rows, or change the "
                "expression."
            )
        return column

    own = {variable: computed(variable) for variable in formulas.predictors()}
    if (donors := _donors(own.values(), counts)) is not None:
        own = {variable: take(column, donors) for variable, column in own.items()}
    response, level = read_response(formulas.response, value(formulas.response), levels)
    predictors = {v: _predictor(v, value(v), sample) for v in formulas.predictors()}
    own.clear()  # a grouping factor keeps its own labels
    labels = {v: _labels(v, value(v)) for g in formulas.groups for v in g.variables}
    weights = np.ones(len(sample)) if sample.weights is None else sample.weights
    cluster = sample.cluster and sample.cluster.compact()
    warnings = (
        *filter(None, [response.warning]),
        *_doubts(sample, expressions, predictors, labels),
    )
    whole = Observations(
        sample,
        expressions,
        response,
        level,
        weights,
        predictors,
        labels,
        cluster,
        None,
        warnings,
        donors,
    )
    return _collapsed(whole) if len(sample) >= _COLLAPSE_FROM else whole


def _donors(predictors: Iterable[Column], weights: Floats | None) -> Indices | None:
    """Point the zero-weight rows that the model cannot code to a row that it can, if any exist.

    Such a row has an undefined value, or a level that no row of positive weight has.
    """
    if weights is None or (counted := weights > 0).all():
        return None
    unknown = np.zeros(counted.size, dtype=bool)
    for column in predictors:
        if isinstance(column, Factor):
            unknown |= ~np.isin(column.codes, column.codes[counted])
        else:
            unknown |= ~np.isfinite(np.atleast_2d(column)).all(axis=0)
    unknown &= ~counted
    return np.where(unknown, counted.argmax(), np.arange(unknown.size)) if unknown.any() else None


def distinct_rows(columns: Iterable[Column], sort: bool = False) -> tuple[Indices, Indices]:
    """Number the distinct rows; return each row's number, and one row for each number."""
    key: Any = np.zeros(1, dtype=np.int64)
    size = 1
    for column in columns:
        lines: Any = [column] if isinstance(column, Factor) else np.atleast_2d(column)
        for factor in map(as_factor, lines):
            if size * len(factor.levels) > 2**62:
                key, found = pd.factorize(key, sort=sort)
                size = found.size
            if size == 1:
                key = factor.codes.astype(np.int64)
            else:
                key *= len(factor.levels)
                key += factor.codes
            size *= len(factor.levels)
    if size > 4 * key.size:
        key, found = pd.factorize(key, sort=sort)
        size = found.size
    example = np.full(size, -1)
    example[key] = np.arange(key.size)
    occurs = example >= 0
    return (key if occurs.all() else (occurs.cumsum() - 1).take(key)), example[occurs]


def _collapsed(whole: Observations) -> Observations:
    for column in whole.predictors.values():
        if not isinstance(column, Factor):
            peek = np.atleast_2d(column)[0, :: len(whole.level) // _PEEK]
            if np.unique(peek).size > peek.size // 2:  # continuous, so few rows can repeat
                return whole
    columns = [*whole.predictors.values(), *whole.labels.values()]
    columns += [Factor(whole.level, whole.response.levels), *filter(None, [whole.cluster])]
    row_of, example = distinct_rows(columns)
    if example.size > 0.9 * row_of.size:
        return whole
    return replace(
        whole,
        level=whole.level[example],
        weights=np.bincount(row_of, whole.sample.weights).astype(float),
        predictors={v: take(column, example) for v, column in whole.predictors.items()},
        labels={v: as_factor(take(column, example)) for v, column in whole.labels.items()},
        cluster=whole.cluster and as_factor(take(whole.cluster, example)),
        row_of=row_of,
    )


def _predictor(variable: Variable, column: Column, sample: Sample) -> Column:
    column = infer_type(variable.name, column)
    if isinstance(column, Factor):
        column = (
            column.compact() if column.declared else column
        )  # infer_type has compacted the rest
        if len(column.levels) == len(sample) > 30:
            raise ClmError(
                f"{variable.name!r} has a different label in each of the {len(sample):,} rows, "
                f"like an ID. As a factor it would need {memory(8 * len(sample) ** 2)} and "
                "fit every response exactly. Leave it out."
            )
    elif np.isinf(column).any():
        rows = np.isinf(np.atleast_2d(column)).any(axis=0)
        raise ClmError(
            f"{variable.name!r} is infinite in {rows.sum()} rows, the first at index "
            f"{plain(sample.index[rows.argmax()])!r}. Correct or drop those rows."
        )
    return column


def _labels(variable: Variable, column: Column) -> Factor:
    if not isinstance(column, Factor) and column.ndim > 1:
        raise ClmError(f"{variable.name} has several columns, so it cannot name groups.")
    factor = as_factor(column).compact()
    if np.inf in factor.levels[-1:] or -np.inf in factor.levels[:1]:
        raise ClmError(f"{variable.name!r} names a group by infinity. Correct or drop those rows.")
    return factor


def _doubts(
    sample: Sample,
    expressions: Mapping[Variable, Expression],
    predictors: Mapping[Variable, Column],
    labels: Mapping[Variable, Factor],
) -> tuple[str, ...]:
    """Check the labels of each factor. The text inside C(x) is checked too."""
    found: dict[str, str | None] = {}
    for variable, column in (*predictors.items(), *labels.items()):
        if not isinstance(column, Factor):
            continue
        checked = {variable.name: column}
        if column.declared and not variable.is_column:
            given = {name: sample.columns[name] for name in expressions[variable].labelled}
            checked = {name: c.compact() for name, c in given.items() if isinstance(c, Factor)}
        for name, factor in checked.items():
            if not factor.declared:
                tally = None if sample.tallies is None else sample.tallies.get(name, {})
                found[name] = misspelling_warning(name, factor, variable in labels, tally)
    return tuple(filter(None, found.values()))
