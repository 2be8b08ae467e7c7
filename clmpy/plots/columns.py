"""What a plot reads from a fit: its design, and the columns that split or order its rows."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.columns import Column, Factor, infer_type, missing, read_column
from clmpy.design.design import Design
from clmpy.design.source import positions
from clmpy.effects.grid import FEW_VALUES
from clmpy.effects.inputs import column_names, input_columns
from clmpy.errors import ClmError
from clmpy.numerics.arrays import Floats, Indices
from clmpy.pooling.results import PooledResult
from clmpy.report.drawing import MOST_LEVELS
from clmpy.results.results import Result


def require_fit(fit: Result) -> None:
    """Refuse what is not a fit."""
    if isinstance(fit, PooledResult):
        raise ClmError(
            "This plot needs a single fit. For a pooled one, use plots.coefficients, "
            "plots.stacked or its marginal_means(...).plot()."
        )
    if not isinstance(fit, Result):
        raise ClmError(f"A plot needs a fit from clm or clmm, not a {type(fit).__name__}.")


def analysis_of(fit: Result) -> Analysis:
    """Return a fit's design and estimates."""
    require_fit(fit)
    return fit._analysis


def analyses_of(fit: Result | PooledResult) -> list[Analysis]:
    """Return those of each imputation, or of a single fit."""
    return list(fit._imputations.analyses) if isinstance(fit, PooledResult) else [analysis_of(fit)]


def is_continuous(column: Column) -> bool:
    """Return whether a column is a number with many values."""
    return not isinstance(column, Factor) and pd.unique(column).size > FEW_VALUES


def quartiles(column: Any, weights: Floats) -> Floats:
    """Return a number's distinct quartiles, rounded enough to serve as labels."""
    order = np.argsort(column)
    below = weights[order].cumsum()
    values = column[order[np.searchsorted(below, below[-1] * np.array([0.25, 0.5, 0.75]))]]
    rounded = values.round(2 - int(np.log10(np.ptp(values) or column.std()) // 1))
    return np.unique(rounded.clip(column.min(), column.max()))


def quantile_levels(design: Design, parts: int) -> Indices:
    """Return the levels that end runs of about equal frequency, or every level if they are few."""
    seen, count = design.observations, len(design.observations.response.levels)
    if count <= MOST_LEVELS:
        return np.arange(count)
    below = np.bincount(seen.level, seen.weights, count).cumsum()
    return np.unique([*np.searchsorted(below, below[-1] * np.arange(1, parts) / parts), count - 1])


def level_ranges(levels: list[Any], ends: Indices) -> list[Any]:
    """Name the runs of levels from each of `ends` up to the next."""

    def brief(level: Any) -> str:
        return (
            f"{level:.{3 if abs(level) < 100 else 6}g}" if isinstance(level, float) else str(level)
        )

    return [
        levels[a] if b == a + 1 else f"{brief(levels[a])} to {brief(levels[b - 1])}"
        for a, b in pairwise(ends)
    ]


def row_columns(design: Design, given: Any) -> dict[str, Column]:
    """Read predictors and grouping factors by name, and other columns as Series."""
    seen, columns = design.observations, {}
    rows = slice(None) if seen.row_of is None else seen.row_of
    known: dict[str, Column] = {
        term.name: Factor(group.codes[rows], [*map(_joined, group.levels)])
        for term, group in zip(design.formulas.groups, design.groups, strict=True)
    }
    known |= input_columns(design, slopes=True)
    for item in given if isinstance(given, list | tuple | pd.Index) else [given]:
        if isinstance(item, pd.Series):
            name = "Series" if item.name is None else str(item.name)
            columns[name] = _aligned(name, item, seen.sample.index)
            continue
        try:
            columns |= {name: known[name] for name in column_names(design, [item], known)}
        except ClmError as error:
            raise ClmError(f"{error} For any other column, pass it as a Series.") from None
    return columns


def _joined(level: Any) -> Any:
    return ":".join(map(str, level)) if isinstance(level, tuple) else level


def _aligned(name: str, values: pd.Series, index: pd.Index) -> Column:
    rows = np.arange(len(index)) if values.index.equals(index) else positions(index, values.index)
    if rows is None:
        raise ClmError(f"The index of {name!r} must name each row of the fit exactly once.")
    column = read_column(name, values.iloc[rows])
    if missing(column) is not None or not (isinstance(column, Factor) or np.isfinite(column).all()):
        raise ClmError(f"{name!r} is missing or infinite in some rows of the fit. Fill them in.")
    return infer_type(name, column, strict=False)
