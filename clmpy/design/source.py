"""The caller's data, read one column at a time."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from clmpy.design.columns import Column, read_column, tidy
from clmpy.errors import ClmError, NotInMemoryError, quote, suggest
from clmpy.numerics.arrays import Indices
from clmpy.numerics.unlocked import cached_property


class Source:
    """A data frame or a dict of arrays. Only the columns that a model uses are converted."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, Mapping):
            data = _frame(data)
        self._foreign = None
        if isinstance(data, pd.DataFrame):
            self._frame, self.index, self._labels = data, data.index, data.columns.tolist()
        elif is_partitioned(data):
            raise NotInMemoryError.for_caller()
        else:
            from clmpy.design import foreign  # on use: narwhals slows every start

            self._foreign, self._frame = foreign, foreign.wrapped(data)
            self.index, self._labels = pd.RangeIndex(len(self._frame)), self._frame.columns

    @cached_property
    def names(self) -> dict[str, Any]:
        """Each column's label, by its name in formulas. Outer spaces do not count."""
        exact = {str(label): label for label in self._labels}
        return {name if tidy(name) in exact else tidy(name): v for name, v in exact.items()}

    def label_of(self, name: str) -> Any:
        """Find a column, or refuse an unknown name with the nearest one."""
        if name in self._labels:
            return name
        label = self.names.get(name, self.names.get(tidy(name)))
        if label is None:
            raise ClmError(f"The data have no column {name!r}. {self._advice(name)}")
        return label

    def column(self, name: str) -> Column:
        """Read a column."""
        values = self._frame[self.label_of(name)]
        if self._foreign:
            return self._foreign.read_foreign(name, values)
        if values.ndim > 1:
            raise ClmError(f"The data have more than one column {name!r}. Rename or drop one.")
        return read_column(name, values)

    def as_pandas(self, names: Collection[str]) -> pd.DataFrame:
        """Return those of the named columns that the data have."""
        labels = [label for name, label in self.names.items() if name in names]
        if not self._foreign:
            return self._frame[labels]
        return pd.DataFrame(
            {c: self._foreign.as_pandas(self._frame[c]) for c in labels}, self.index
        )

    def aligned(self, argument: str, values: Any) -> Column:
        """Read an argument that names a column or gives a value for each row."""
        if isinstance(values, str):
            return self.column(values)
        if isinstance(values, pd.Series) and not values.index.equals(self.index):
            if (rows := positions(self.index, values.index)) is None:
                raise ClmError(
                    f"The index of {argument}= does not match that of the data. Name a column, "
                    "or pass an array in the order of the rows."
                )
            values = values.iloc[rows]
        if (shape := shape_of(values)) != (len(self.index),):
            raise ClmError(
                f"{argument}= must name a column or give one value for each of the "
                f"{len(self.index)} rows, but its shape is {shape}."
            )
        return read_column(argument, values)

    def _advice(self, name: str) -> str:
        if name in self.index.names:
            return "It is in the index: call data.reset_index()."
        if len(self.names) == 1 and name in (only := next(iter(self.names))):
            return f"Its only column is {only[:80]!r}: give read_csv the file's separator, as sep=."
        unnamed = sum(label.startswith("Unnamed: ") for label in self.names)
        if 2 * unnamed >= len(self.names) > 0 or (len(self.names) == 1 < self.index.nlevels):
            return (
                f"Its columns are {quote(self.names, 3)}: if the file has lines above its header, "
                "give read_csv their number, as skiprows=."
            )
        return nearest_column(name, self.names)


def is_partitioned(data: Any) -> bool:
    """Return whether the data are a Dask frame, without importing Dask."""
    return hasattr(type(data), "map_partitions")


def nearest_column(name: str, names: Collection[str]) -> str:
    """Point to the column that was probably meant, which a formula may have split in pieces."""
    for whole in names:
        if name != whole and name in re.split(r"[^\w.]+", whole):
            return f"Did you mean {whole!r}? Write it in backticks: `{whole}`."
    return suggest(name, names) if names else "There are none."


def positions(wanted: pd.Index, offered: pd.Index) -> Indices | None:
    """Find each wanted label among those offered, if each is there exactly once."""
    if not offered.is_unique or wanted.nlevels != offered.nlevels:
        return None
    found = offered.get_indexer(wanted)
    return None if (found < 0).any() else found


def shape_of(values: Any) -> tuple[int, ...]:
    """Return the shape of an array or of a list, however ragged."""
    return values.shape if hasattr(values, "shape") else np.array(values, dtype=object).shape


def as_pandas_array(values: Any) -> Any:
    """Convert a polars or Arrow column, with its declared order. Leave anything else as it is."""
    if type(values).__module__.partition(".")[0] not in ("polars", "pyarrow"):
        return values
    from clmpy.design import foreign  # on use: narwhals slows every start

    return foreign.as_array(values)


def _frame(arrays: Mapping[Any, Any]) -> pd.DataFrame:
    arrays = {name: as_pandas_array(values) for name, values in arrays.items()}
    try:
        scalars = all(np.ndim(values) == 0 for values in arrays.values())
        return pd.DataFrame(arrays, index=[0] if scalars else None, copy=False)
    except (ValueError, TypeError) as error:
        raise ClmError(f"The dict must hold flat arrays of one length: {error}.") from None
