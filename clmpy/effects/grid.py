"""The reference grid: every combination of the factors' levels, with covariates at their means."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from clmpy.design.columns import Column, Factor, as_factor, as_numbers, missing, read_column, take
from clmpy.errors import ClmError, quote, suggest
from clmpy.numerics.arrays import Floats, Indices

MAX_GRID = 2_000_000
_FEW_VALUES = 12


@dataclass(frozen=True)
class Grid:
    """Cells are the combinations of the `shown` columns; each averages over all the `others`.

    The first column runs fastest.
    """

    values: dict[str, Column]  # those that each column takes
    shown: list[str]
    others: list[str]
    weights: Floats  # of the combinations of the others

    @property
    def n_cells(self) -> int:
        """The number of cells."""
        return math.prod(len(self.values[name]) for name in self.shown)

    def columns(self, rows: Indices) -> dict[str, Column]:
        """Give these rows of the grid, in which each cell's rows are successive."""
        return self._digits([*self.others, *self.shown], rows)

    def cells(self) -> pd.DataFrame:
        """Label the cells."""
        return pd.DataFrame(
            {
                name: pd.Categorical.from_codes(c.codes, c.levels) if isinstance(c, Factor) else c
                for name, c in self._digits(self.shown, np.arange(self.n_cells)).items()
            },
            index=range(self.n_cells),
        )

    def _digits(self, names: Sequence[str], rows: Indices) -> dict[str, Column]:
        columns = {}
        for name in names:
            rows, digit = np.divmod(rows, len(self.values[name]))
            columns[name] = take(self.values[name], digit)
        return columns


def reference_grid(
    inputs: Mapping[str, Column],
    weights: Floats,
    shown: list[str],
    at: Mapping[str, Any],
    proportional: bool,
) -> Grid:
    """Choose each column's values, and the weights of what is averaged over."""
    values = {
        name: _given(name, column, at[name])
        if name in at
        else _default(name, column, weights, name in shown)
        for name, column in inputs.items()
    }
    others = [name for name in values if name not in shown]
    if (size := math.prod(map(len, values.values()))) > MAX_GRID:
        raise ClmError(
            f"The grid of all level combinations has {size:,} rows; the limit is {MAX_GRID:,}. "
            "Fix some factors with at=, or use marginal_effects(), which averages over the data."
        )
    counts: Floats = np.ones(math.prod(len(values[name]) for name in others))
    if proportional:
        key, stride = np.zeros(weights.size, dtype=np.int64), 1
        for name in others:
            if len(own := values[name]) > 1:
                place = pd.Index(_raw(own)).get_indexer(_raw(inputs[name]))
                key, weights = key + stride * place.clip(0), weights * (place >= 0)
                stride *= len(own)
        if not (counts := np.bincount(key, weights, counts.size)).any():
            raise ClmError(
                "No row has the values in at=, so they have no proportions. Use 'equal'."
            )
    return Grid(values, shown, others, counts / counts.sum())


def _raw(column: Column) -> Any:
    return column.codes if isinstance(column, Factor) else column


def _default(name: str, column: Column, weights: Floats, shown: bool) -> Column:
    if isinstance(column, Factor):
        used = np.flatnonzero(np.bincount(column.codes, weights))
        return replace(column, codes=used.astype(np.int32))
    distinct = pd.unique(column[:1000][weights[:1000] > 0])
    if distinct.size <= _FEW_VALUES:
        distinct = np.sort(pd.unique(column[weights > 0]))
    if distinct.size <= (_FEW_VALUES if shown else 2):  # a 0/1 column is a factor in all but name
        return distinct
    if shown:
        raise ClmError(f"{name!r} is continuous. Choose its values, as in at={{{name!r}: [1, 2]}}.")
    return np.array([np.average(column, weights=weights)])


def _given(name: str, column: Column, values: Any) -> Column:
    given = read_column(name, pd.Series(values if np.ndim(values) else [values]).drop_duplicates())
    if not len(given) or missing(given) is not None:
        raise ClmError(f"at= needs one or more values for {name!r}, none of them missing.")
    if not isinstance(column, Factor):
        return as_numbers(name, given)
    matched, strangers = as_factor(given).matched(column.levels)
    if strangers:
        raise ClmError(
            f"{name!r} has no level {quote(strangers)}. {suggest(strangers[0], column.levels)}"
        )
    return replace(column, codes=matched.codes)
