"""The reference grid (Searle, Speed and Milliken 1980).

It holds every combination of the factors' levels, with covariates at their means.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.columns import (
    Column,
    Factor,
    as_factor,
    as_numbers,
    label,
    missing,
    read_column,
    take,
)
from clmpy.design.design import Design
from clmpy.design.reading import source_columns
from clmpy.design.terms import Term, Variable
from clmpy.effects.inputs import (
    column_names,
    derived_factors,
    encode,
    input_columns,
    is_categorical,
    model_variables,
    observed_values,
    sample_weights,
)
from clmpy.errors import ClmError, quote, suggest
from clmpy.inference.anchoring import Anchoring, Groups, is_number
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats, Indices, Mask

MAX_GRID, MAX_GROUPS = 2_000_000, 50
FEW_VALUES = 12  # a number with no more distinct values can be tabulated like a factor


class Margin(NamedTuple):
    """What a grid needs of one column's distribution over the rows of positive weight."""

    values: Column  # distinct and in order; of a number, no more than show that there are too many
    mean: float  # of a number


def margins(design: Design, slopes: bool) -> dict[str, Margin]:
    """Summarise the input columns and the derived factors, in one pass."""

    def summarise(columns: dict[str, Column], weights: Floats) -> tuple[float, list[Margin]]:
        return weights.sum(), [_margin(column, weights) for column in columns.values()]

    totals, found = zip(*_map_columns(design, slopes, summarise), strict=True)
    result = {}
    for k, (name, like) in enumerate(grid_columns(design.examples, slopes).items()):
        values = np.unique(np.concatenate([_raw(batch[k].values) for batch in found]))
        mean = np.average([batch[k].mean for batch in found], weights=totals)
        result[name] = Margin(
            replace(like, codes=values) if isinstance(like, Factor) else values, mean
        )
    return result


def _margin(column: Column, weights: Floats) -> Margin:
    if isinstance(column, Factor):
        return Margin(observed_values(column, weights), np.nan)
    values = observed_values(column[:1000], weights[:1000])
    if len(values) <= MAX_GROUPS:
        values = observed_values(column, weights)
    return Margin(_raw(values)[: MAX_GROUPS + 1], np.average(column, weights=weights))


def grid_columns(design: Design, slopes: bool) -> dict[str, Column]:
    """Return the input columns and the derived factors."""
    inputs = input_columns(design, slopes)
    return inputs | derived_factors(design, inputs, slopes)


def _map_columns(design: Design, slopes: bool, function: Callable[..., Any]) -> list[Any]:
    """Apply a function to each batch's `grid_columns` and weights, with the fit's levels."""
    like = grid_columns(design.examples, slopes)
    if design.in_memory:
        return [function(like, sample_weights(design))]

    def on_batch(batch: Design) -> Any:
        seen, columns = batch.observations, dict(like)
        derived = {variable.name: column for variable, column in seen.predictors.items()}
        for name, known in like.items():
            own = seen.sample.columns[name] if name in seen.sample.columns else derived[name]
            if isinstance(known, Factor):
                columns[name] = as_factor(own).matched(known.levels)[0]
            else:
                columns[name] = as_numbers(name, own)
        return function(columns, sample_weights(batch))

    return design.map(on_batch)


class Nesting(NamedTuple):
    """A factor that is nested in others."""

    values: dict[str, Column]  # of the nested factor, and then of those others
    shares: Floats  # of each combination, among the nested factor's levels

    def __str__(self) -> str:
        inner, *outer = self.values
        return f"{inner} is nested in {', '.join(outer)}."


@dataclass(frozen=True)
class Grid:
    """A reference grid. Each cell, a combination of the `shown` columns, averages the `others`.

    The first column runs fastest, and a cell's rows are consecutive.
    """

    design: Design
    slopes: bool  # whether the variables of random slopes are included
    values: dict[str, Column]  # by column
    shown: list[str]
    others: list[str]
    weights: Floats  # of the combinations of the others; see `cell_weights`
    nestings: Sequence[Nesting] = ()

    @property
    def n_cells(self) -> int:
        """The number of cells."""
        return math.prod(len(self.values[name]) for name in self.shown)

    def cells(self) -> pd.DataFrame:
        """Return the values of the shown columns, with a row for each cell."""
        columns = self._combinations(self.shown, np.arange(self.n_cells))
        return pd.DataFrame(
            {
                name: pd.Categorical.from_codes(c.codes, c.levels) if isinstance(c, Factor) else c
                for name, c in columns.items()
            },
            index=range(self.n_cells),
        )

    def rows(self, start: int, stop: int) -> Rows:
        """Return the design rows of a range of cells."""
        n = (stop - start) * self.weights.size
        return encode(self.design, self._columns(start, stop), n, self.slopes)

    def cell_weights(self, start: int, stop: int) -> Floats:
        """Return the (cells, others) weights of `rows`, without what nesting rules out.

        A cell that is itself ruled out keeps all its rows, and so is not estimable.
        """
        weights = np.tile(self.weights, (stop - start, 1))
        for values, shares in self.nestings:
            place = _cells(values, self._columns(start, stop), weights.size)
            own = weights * shares[place].reshape(weights.shape)
            total = own.sum(axis=1, keepdims=True)
            np.divide(own, total, out=weights, where=total > 0)
        return weights

    def cell_values(self, cell: int) -> dict[str, Column]:
        """Return one cell's columns, with a row for each combination of the others."""
        rows = cell * self.weights.size + np.arange(self.weights.size)
        return self._combinations([*self.others, *self.shown], rows)

    def members(self, columns: dict[str, Column], weights: Floats) -> dict[int, Indices]:
        """Return the rows of the data that are in each cell, if they have any weight."""
        cell = _cells({name: self.values[name] for name in self.shown}, columns, weights.size)
        found: Any = pd.Series(cell).groupby(cell).indices
        return {k: rows for k, rows in sorted(found.items()) if k >= 0 and weights[rows].any()}

    def mean_rows(self) -> Rows:
        """Return each cell's average design row."""
        rows, weights = self.rows(0, self.n_cells), self.cell_weights(0, self.n_cells)
        means: dict[str, Any] = {
            part: (matrix.reshape(*matrix.shape[:-1], *weights.shape) * weights).sum(axis=-1)
            for part in ("location", "scale", "offset", "scale_offset")
            if (matrix := getattr(rows, part)) is not None
        }
        return replace(rows.take(slice(self.n_cells)), **means)

    def describe(self, weighting: str = "equal") -> list[str]:
        """Return sentences that say what is averaged over, and what is held constant."""
        nested = ([*nesting.values] for nesting in self.nestings)
        implied = {name for inner, *outer in nested if inner in self.shown for name in outer}
        averaged = [n for n in self.others if len(self.values[n]) > 1 and n not in implied]
        held = [
            f"{name} = {c.levels[c.codes[0]] if isinstance(c, Factor) else format(c[0], '.6g')}"
            for name, c in self.values.items()
            if name in self.others and len(c) == 1
        ]
        notes = [f"Averaged over {_first(averaged)} with {weighting} weights."] if averaged else []
        notes += map(str, self.nestings)
        return [*notes, f"At {_first(held)}."] if held else notes

    def _columns(self, start: int, stop: int) -> dict[str, Column]:
        rows = np.arange(start * self.weights.size, stop * self.weights.size)
        return self._combinations([*self.others, *self.shown], rows)

    def _combinations(self, names: Sequence[str], rows: Indices) -> dict[str, Column]:
        columns = {}
        for name in names:
            rows, index = np.divmod(rows, len(self.values[name]))
            columns[name] = take(self.values[name], index)
        return columns


def reference_grid(
    analysis: Analysis,
    shown: list[str],
    at: Mapping[str, Any],
    proportional: bool = False,
    slopes: bool = False,
) -> Grid:
    """Choose each column's values, and the weights of the combinations that are averaged."""
    design = analysis.design
    columns, named = margins(design, slopes), {*shown, *at}
    inputs = source_columns(model_variables(design, slopes), design.observations.expressions)
    varied = [
        v
        for v in design.observations.expressions
        if v.name in columns and v.name not in inputs and _is_varied(design, v, columns, named)
    ]
    computed = [v for v in model_variables(design, slopes) if v not in varied]
    needed = {*named, *source_columns(computed, design.observations.expressions)}
    values = {
        name: _given(name, column.values, at[name])
        if name in at
        else _default(name, column, name in shown)
        for name, column in columns.items()
        if name in needed or name in [v.name for v in varied]
    }
    others = [name for name in values if name not in shown]
    if (size := math.prod(map(len, values.values()))) > MAX_GRID:
        raise ClmError(
            f"The grid of all level combinations has {size:,} rows; the limit is {MAX_GRID:,}. "
            "Fix some factors with at=, or use marginal_effects(), which averages over the data."
        )
    counts: Floats = np.ones(math.prod(len(values[name]) for name in others))
    if proportional:
        count = partial(_count_cells, {name: values[name] for name in others})
        if not (counts := np.sum(_map_columns(design, slopes, count), axis=0)).any():
            raise ClmError(
                "No row has the values in at=, so they have no proportions. Use 'equal'."
            )
    factors = {
        name: seen
        for name, own in values.items()
        if len(seen := columns[name].values) > 1
        and is_categorical(seen)
        and np.isin(_raw(own), _raw(seen)).all()
    }
    nestings = [*_nestings(design, slopes, factors, values, named, proportional)]
    return Grid(design, slopes, values, shown, others, counts / counts.sum(), nestings)


def nesting_notes(design: Design, slopes: bool, changed: Iterable[str]) -> list[str]:
    """Explain why the observed rows are not estimable with a nested factor's levels changed."""
    found = ((name, margin.values) for name, margin in margins(design, slopes).items())
    factors = {name: seen for name, seen in found if len(seen) > 1 and is_categorical(seen)}
    return [
        f"{nesting} So a row cannot change one and keep the other: use marginal_means with "
        "weights='equal' or 'proportional'."
        for nesting in _nestings(design, slopes, factors, factors, set(), False)
        if nesting.values.keys() & changed
    ]


def _nestings(
    design: Design,
    slopes: bool,
    factors: dict[str, Column],
    chosen: dict[str, Column],
    named: set[str],
    proportional: bool,
) -> Iterator[Nesting]:
    """Find the nested factors, given each factor's observed and chosen levels.

    One is nested in another if each of its levels occurs with only one of the other's, or if it is
    to be averaged over and is in no term without the other, as in ``a / b``.
    """

    def occurring(*names: str) -> Mask:
        count = partial(_count_cells, {name: factors[name] for name in names})
        counts = np.sum(_map_columns(design, slopes, count), axis=0)
        return counts.reshape(-1, len(factors[names[0]])) > 0

    examples = grid_columns(design.examples, slopes)
    few = np.flatnonzero(sample_weights(design.examples)[:1000])  # they rule out most pairs
    codes = {name: pd.factorize(_raw(examples[name])[few])[0] for name in factors}
    terms = _term_columns(design, factors)

    def in_data(inner: str, outer: str) -> bool:
        if len(factors[inner]) <= len(factors[outer]):
            return False
        partner = np.zeros(len(factors[inner]), dtype=np.intp)
        partner[codes[inner]] = codes[outer]
        possible = (partner[codes[inner]] == codes[outer]).all()
        return bool(possible and (occurring(inner, outer).sum(axis=0) == 1).all())

    def in_formula(inner: str, outer: str) -> bool:
        return inner not in named and set() < terms[inner] < terms[outer]

    for inner in factors:
        outer = [name for name in factors if in_data(inner, name) or in_formula(inner, name)]
        values = {name: factors[name] for name in (inner, *outer)}
        if not outer or math.prod(map(len, values.values())) > MAX_GRID:
            continue
        if (occurs := occurring(*values)).all():
            continue
        occurs &= np.isin(_raw(factors[inner]), _raw(chosen[inner]))
        if inner not in named:  # an empty cell of the outer factors must stay not estimable
            occurs[~occurs.any(axis=1)] = True
        count = 1 if proportional else occurs.sum(axis=1, keepdims=True).clip(1)
        yield Nesting(values, (occurs / count).ravel())


def _term_columns(design: Design, names: Iterable[str]) -> dict[str, set[Term]]:
    """Return the fixed terms that each column or derived factor is in."""
    formulas, found = design.formulas, {name: set[Term]() for name in names}
    for term in (*formulas.location.terms, *formulas.scale.terms, *formulas.nominal.terms):
        sources = source_columns(term.variables, design.observations.expressions)
        for name in found.keys() & {*sources, *(v.name for v in term.variables)}:
            found[name].add(term)
    return found


def _cells(values: dict[str, Column], columns: dict[str, Column], n: int) -> Indices:
    """Return each row's combination of the values, the first running fastest; -1 if it has none."""
    cell, stride, outside = np.zeros(n, dtype=np.intp), 1, np.zeros(n, dtype=bool)
    for name, own in values.items():
        if len(own) > 1:
            place = pd.Index(_raw(own)).get_indexer(_raw(columns[name]))
            cell, outside, stride = cell + stride * place, outside | (place < 0), stride * len(own)
    return np.where(outside, -1, cell)


def _count_cells(values: dict[str, Column], columns: dict[str, Column], weights: Floats) -> Floats:
    size = math.prod(map(len, values.values()))
    return np.bincount(_cells(values, columns, weights.size) + 1, weights, size + 1)[1:]


def named_grid(
    design: Design,
    slopes: bool,
    columns: dict[str, Column],
    weights: Floats,
    shown: list[str],
    at: Mapping[str, Any],
) -> Grid:
    """Return a grid of only the named columns, for averages that take the rest from the data."""
    values = {name: _given(name, columns[name], given) for name, given in at.items()}
    for name in shown:
        if name not in at:
            values[name] = _default(name, _margin(columns[name], weights), shown=True)
    if (size := math.prod(map(len, values.values()))) > MAX_GRID:
        raise ClmError(
            f"{quote(values)} have {size:,} combinations of values; the limit is {MAX_GRID:,}. "
            "Name fewer columns or values."
        )
    others = [name for name in values if name not in shown]
    count = math.prod(len(values[name]) for name in others)
    return Grid(design, slopes, values, shown, others, np.full(count, 1 / count))


def anchored_groups(anchoring: Anchoring, by: Any, versus: Any) -> Groups:
    """Read `by=` as the cells of a reference grid; with no columns, there is one group."""
    if not (versus is None or is_number(versus)):
        raise ClmError(f"versus= must be a number on the rating metric, not {versus!r}.")
    analysis, design = anchoring.analysis, anchoring.analysis.design
    names = column_names(design, by, grid_columns(design.examples, slopes=False))
    found = margins(design, slopes=False)
    values = {name: found[name].values for name in names}
    levels = {name: as_factor(column).compact().levels for name, column in values.items()}
    if (count := math.prod(map(len, levels.values()))) > MAX_GROUPS:
        raise ClmError(
            f"by={by!r} makes at least {count:,} groups, and every pair is compared; the limit "
            f"is {MAX_GROUPS}. Merge levels, or use marginal_means()."
        )
    grid = reference_grid(analysis, names, levels)
    labels = [", ".join(map(label, cell)) or "all" for cell in grid.cells().to_numpy(dtype=object)]

    def members() -> Indices:
        return _cells(values, grid_columns(design, False), len(design.observations.sample))

    return Groups(anchoring, labels, grid.mean_rows(), members, grid.others, versus)


def _is_varied(
    design: Design, factor: Variable, columns: dict[str, Margin], named: set[str]
) -> bool:
    """Return whether a derived factor takes its own levels, rather than following its columns.

    Computed from a covariate at its mean, it would stay at one level.
    """
    if factor.name in named:
        return True
    sources = {*design.observations.expressions[factor].columns.values()}
    at_mean = sorted(name for name in sources - named if not is_categorical(columns[name].values))
    if not at_mean or not is_categorical(columns[factor.name].values):
        return False
    if sources & named:
        raise ClmError(
            f"{factor.name} depends on {quote(sorted(sources & named))} and on {quote(at_mean)}, "
            f"whose mean does not represent it. Choose values, as in at={{{at_mean[0]!r}: [1, 2]}}."
        )
    return True


def _first(items: list[str]) -> str:
    return ", ".join(items if len(items) <= 8 else [*items[:8], "..."])


def _raw(column: Column) -> Any:
    return column.codes if isinstance(column, Factor) else column


def _default(name: str, margin: Margin, shown: bool) -> Column:
    values = margin.values
    if not (shown or is_categorical(values)):
        return np.array([margin.mean])
    if not isinstance(values, Factor) and len(values) > FEW_VALUES:
        raise ClmError(f"{name!r} is continuous. Choose its values, as in at={{{name!r}: [1, 2]}}.")
    return values


def _given(name: str, column: Column, values: Any) -> Column:
    given = read_column(name, pd.Series(values if np.ndim(values) else [values]).drop_duplicates())
    if not len(given) or missing(given) is not None:
        raise ClmError(f"at= needs one or more values for {name!r}, none of them missing.")
    if not isinstance(column, Factor):
        return as_numbers(name, given)
    matched, unknown = as_factor(given).matched(column.levels)
    if unknown:
        raise ClmError(
            f"{name!r} has no level {quote(unknown)}. {suggest(unknown[0], column.levels)}"
        )
    return replace(column, codes=matched.codes)
