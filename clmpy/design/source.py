"""The caller's data, read one column at a time."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from clmpy.design.columns import Column, read_column
from clmpy.errors import ClmError, suggest


class Source:
    """A data frame or a dict of arrays. Only the columns that a model uses are converted."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, Mapping):
            data = _frame(data)
        if not isinstance(data, pd.DataFrame):
            raise ClmError(
                f"The data must be a data frame or a dict of arrays, not a {type(data).__name__}."
            )
        self._frame, self.index = data, data.index
        self._labels = data.columns.tolist()

    @cached_property
    def names(self) -> dict[str, Any]:
        """Each column's label, by its name in formulas. Outer spaces do not count."""
        exact = {str(label): label for label in self._labels}
        return {name if name.strip() in exact else name.strip(): v for name, v in exact.items()}

    def column(self, name: str) -> Column:
        """Read a column, or refuse an unknown name with the nearest one."""
        label = self.names.get(name, self.names.get(name.strip()))
        if label is None:
            raise ClmError(f"The data have no column {name!r}. {self._advice(name)}")
        values = self._frame[label]
        if values.ndim > 1:
            raise ClmError(f"The data have more than one column {name!r}. Rename or drop one.")
        return read_column(name, values)

    def aligned(self, argument: str, values: Any) -> Column:
        """Read an argument that names a column or gives a value for each row."""
        if isinstance(values, str):
            return self.column(values)
        if isinstance(values, pd.Series) and not values.index.equals(self.index):
            if not (values.index.is_unique and self.index.isin(values.index).all()):
                raise ClmError(
                    f"The index of {argument}= does not match that of the data. Name a column, "
                    "or pass an array in the order of the rows."
                )
            values = values.reindex(self.index)
        if np.shape(values) != (len(self.index),):
            raise ClmError(
                f"{argument}= must name a column or give one value for each of the "
                f"{len(self.index)} rows, but its shape is {np.shape(values)}."
            )
        return read_column(argument, values)

    def _advice(self, name: str) -> str:
        if name in self.index.names:
            return "It is in the index: call data.reset_index()."
        if len(self.names) == 1 and name in (only := next(iter(self.names))):
            return f"Its only column is {only[:80]!r}: give read_csv the file's separator, as sep=."
        return suggest(name, self.names)


def _frame(arrays: Mapping[Any, Any]) -> pd.DataFrame:
    try:
        scalars = all(np.ndim(values) == 0 for values in arrays.values())
        return pd.DataFrame(dict(arrays), index=[0] if scalars else None, copy=False)
    except (ValueError, TypeError) as error:
        raise ClmError(f"The dict must hold flat arrays of one length: {error}.") from None
