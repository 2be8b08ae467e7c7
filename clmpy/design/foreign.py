"""Frames from libraries other than pandas, through narwhals."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from narwhals.exceptions import DuplicateError

from clmpy.design.columns import Column, read_column, take
from clmpy.errors import ClmError


def wrapped(data: Any) -> Any:
    """Return a narwhals frame, or refuse anything but a frame in memory."""
    try:
        frame = nw.from_native(data, pass_through=True)
    except DuplicateError:
        raise ClmError("The data have columns of the same name. Rename or drop one.") from None
    if isinstance(frame, nw.LazyFrame):
        raise ClmError(
            "The frame is lazy. Collect it first; of lazy frames, clm takes only Dask's."
        )
    if not isinstance(frame, nw.DataFrame):
        raise ClmError(
            "The data must be a data frame (pandas, polars, pyarrow or Dask) or a dict of arrays, "
            f"not a {type(data).__name__}."
        )
    return frame


def as_pandas(series: Any) -> pd.Series:
    """Convert a column, with its declared order. polars needs no pyarrow for this."""
    if series.dtype.is_nested() or series.dtype in (nw.Int128, nw.UInt128):  # NumPy has neither
        return pd.Series(series.to_list(), dtype=object)
    if series.dtype.is_integer() and series.null_count():  # as floats, long IDs would merge
        is_null = series.is_null().to_numpy()
        return pd.Series(pd.arrays.IntegerArray(series.fill_null(0).to_numpy(), is_null, copy=True))
    if not series.implementation.is_polars():
        return series.to_arrow().to_pandas()  # narwhals' own to_pandas forgets a dictionary's order
    if series.dtype == nw.Enum:
        kind = pd.CategoricalDtype(list(series.dtype.categories), ordered=True)
        return pd.Series(pd.Categorical.from_codes(_codes(series, kind.categories), dtype=kind))
    return pd.Series(series.to_numpy(), copy=False)


def as_array(values: Any) -> Any:
    """Convert a polars or Arrow column that comes without a frame. It gets no index."""
    if hasattr(values, "dictionary_encode"):  # any Arrow array; narwhals takes only chunked ones
        return pd.arrays.ArrowExtensionArray(values)
    series = nw.from_native(values, series_only=True, pass_through=True)
    return as_pandas(series).array if isinstance(series, nw.Series) else values


def read_foreign(name: str, series: Any) -> Column:
    """Normalise a column. polars factorizes text itself, so only its labels are converted."""
    if series.implementation.is_polars() and series.dtype in (nw.String, nw.Categorical):
        labels = series.drop_nulls().unique().to_list()
        return take(
            read_column(name, pd.Series([*labels, None], dtype=object)), _codes(series, labels)
        )
    return read_column(name, as_pandas(series))


def _codes(series: Any, labels: Any) -> np.ndarray:
    if not len(labels):
        return np.full(len(series), -1)
    text = series.cast(nw.String)
    coded = text.replace_strict(list(labels), list(range(len(labels))), return_dtype=nw.Int32)
    return coded.fill_null(-1).to_numpy()
