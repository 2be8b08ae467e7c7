"""Reading counts of responses from lists, dicts, Series or tables into one validated table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from clmpy.design.columns import label, number
from clmpy.errors import ClmError, quote
from clmpy.numerics.arrays import Floats


class Counts(NamedTuple):
    """A row for each product or kind of pair, and a column for each level, lowest first."""

    values: Floats  # (rows, levels)
    rows: list[str]
    levels: list[str] | None  # None if the caller gave no labels
    sorted_by: str | None = None  # how pandas seems to have ordered text labels

    @property
    def labels(self) -> list[str]:
        """The levels' labels, or 1 to K."""
        return self.levels or [str(k + 1) for k in range(self.values.shape[1])]

    def __str__(self) -> str:
        totals = zip(self.rows, self.values.sum(axis=1), strict=True)
        sizes = ", ".join(f"{n:,.0f} for {row}" if row else f"{n:,.0f}" for row, n in totals)
        order = f" Order: {' < '.join(self.labels)}." if self.levels else ""
        return f"Responses: {sizes}.{order}"


def read_table(table: Any) -> Counts:
    """Read one row of counts, or a table of them."""
    if isinstance(table, pd.DataFrame):
        rows = [(_row_name(name), row) for name, row in table.iterrows()]
    elif isinstance(table, list | tuple | np.ndarray) and np.iterable(table) and _is_nested(table):
        rows = [(str(k + 1), row) for k, row in enumerate(table)]
    else:
        rows = [("", table)]
    if not rows or len(dict(rows)) < len(rows):
        raise ClmError("A table of counts needs one or more rows, each with its own label.")
    counts = read_rows(dict(rows))
    if margins := {counts.rows[-1], counts.labels[-1]} & {"All", "Total"}:
        raise ClmError(f"{quote(margins)} looks like a total. Give the table without its margins.")
    return counts


def read_groups(first: Any, second: Any, names: tuple[str, str]) -> Counts:
    """Read two rows of counts, given separately or as one table, and check that they vary."""
    if second is not None:
        counts = read_rows(dict(zip(names, (first, second), strict=True)))
    elif len((counts := read_table(first)).rows) < 2:
        raise ClmError(
            f"Give counts for both {names[0]} and {names[1]}, or a table with a row for each."
        )
    elif len(counts.rows) == 2 and not isinstance(first, pd.DataFrame):
        counts = counts._replace(rows=list(names))
    require_responses(counts)
    require_order(counts)
    if np.count_nonzero(counts.values.sum(axis=0)) < 2:
        raise ClmError("Every response is the same, so the counts say nothing about d-prime.")
    return counts


def require_responses(counts: Counts) -> None:
    """Refuse a row of zeros."""
    for name, row in zip(counts.rows, counts.values, strict=True):
        if not row.any():
            raise ClmError(f"The counts{_of(name)} are all zero, so there is nothing to analyse.")


def require_order(counts: Counts) -> None:
    """Refuse text labels in an order that pandas chose, since it need not be the scale's."""
    if counts.sorted_by:
        raise ClmError(
            f"The labels {quote(counts.labels)} are sorted {counts.sorted_by}, which may not be "
            "their order on the scale. Count an ordered categorical, or give lists or dicts of "
            "counts from the lowest rating to the highest."
        )


def read_rows(rows: Mapping[str, Any]) -> Counts:
    """Align rows: by label where they all have labels, and otherwise by position."""
    values = [_numbers(name, row) for name, row in rows.items()]
    labels = [_labels(row) for row in rows.values()]
    known = [index for index in labels if index is not None]
    order = _order(known) if known else None
    for k, index in enumerate(labels):
        if index is not None:
            values[k] = pd.Series(values[k], list(index)).reindex(order, fill_value=0).to_numpy()
    if len({row.size for row in values}) > 1:
        raise ClmError(
            f"The counts of {quote(rows)} have different lengths ({quote(map(len, values))}). "
            "Give a count for every level, with 0 for those that nobody chose."
        )
    sorted_by = next(filter(None, map(_sorted_by, rows.values())), None)
    return Counts(np.array(values), list(rows), order and [*map(label, order)], sorted_by)


def _sorted_by(row: Any) -> str | None:
    """Recognise the order in which `crosstab`, `groupby` or `value_counts` leaves text labels."""
    if not isinstance(row, pd.Series) or getattr(row.index, "ordered", False):
        return None
    labels = [label(level) for level in row.index]
    if all(number(level) is not None for level in row.index):
        return None
    negation = len(labels) == 2 and labels[1].casefold() == f"not {labels[0].casefold()}"
    if labels == sorted(labels) and (negation or all(text[:1].isdigit() for text in labels)):
        return None  # as in "A", "not A", or "1 sure", "2 unsure"
    if row.name == "count" and row.is_monotonic_decreasing:
        return "by frequency"
    return "alphabetically" if row.index.name is not None and labels == sorted(labels) else None


def _is_nested(table: Any) -> bool:
    return len(table) > 0 and all(np.iterable(row) and not isinstance(row, str) for row in table)


def _row_name(name: Any) -> str:
    return ":".join(map(label, name)) if isinstance(name, tuple) else label(name)


def _of(name: str) -> str:
    return f" of {name!r}" if name else ""


def _numbers(name: str, row: Any) -> Floats:
    if isinstance(row, str | set | frozenset | pd.DataFrame) or not np.iterable(row):
        raise ClmError(
            f"The counts{_of(name)} must be a list, Series or dict with a count for each level, "
            f"not {type(row).__name__}."
        )
    cells = list(row.values() if isinstance(row, Mapping) else row)
    values = np.array([number(cell) for cell in cells], dtype=float)
    valid = np.isfinite(values) & (values >= 0) & (values == np.round(values))
    if not valid.all():
        invalid = quote(label(cells[k]) for k in np.flatnonzero(~valid))
        raise ClmError(
            f"The counts{_of(name)} must be whole numbers, zero or more, but hold {invalid}. Give "
            "the number of times each level was chosen, as pandas.crosstab does."
        )
    if values.size < 2 and _labels(row) is None:
        raise ClmError(f"The counts{_of(name)} need two or more levels, with 0 for unused ones.")
    return values


def _labels(row: Any) -> pd.Index | None:
    if not isinstance(row, Mapping | pd.Series):
        return None
    index = row.index if isinstance(row, pd.Series) else pd.Index(list(row))
    if isinstance(row, pd.Series) and index.name is None and index.dtype.kind in "iu":
        return None  # the row numbers of some frame, and not ratings
    if index.nlevels > 1 or not index.is_unique or index.hasnans or index.empty:
        raise ClmError(
            "Each count needs one label of its own, which is not missing. For several products, "
            "give a table with a row for each."
        )
    return index


def _order(labels: list[pd.Index]) -> list[Any]:
    """Return the labels in their declared order, else in numeric order, else as given."""
    present = list(dict.fromkeys(level for index in labels for level in index))
    for index in labels:
        if getattr(index, "ordered", False) and set(present) <= set(index.categories):
            return list(index.categories)
    if all(number(level) is not None for level in present):
        return sorted(present, key=float)
    if any(list(index) != present for index in labels):
        raise ClmError(
            f"The counts do not list the same levels in the same order ({quote(present)}). "
            "Reindex them from the lowest level to the highest, with fill_value=0."
        )
    return present
