"""Numbers as text, and data frames that print with their title and notes."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from clmpy.report.document import Document, Grid, Printable

_WHOLE = {"df", "n_params", "decimals", "digits", "ess"}
_SHORT_NOTE = 24
_MAX_ROWS = 200
_STATISTICS = {"statistic", "inflation", "fmi", "llf", "aic", "bic"}
_IN_ESTIMATES_UNIT = {"estimate", "std_error", "lower", "upper"}
_MAX_DECIMALS, _MAX_FIXED = 8, 1e9
_ROUNDING_ERROR = 1e-12  # relative to a column's largest number


def numbers(
    values: Sequence[float], column: str = "", digits: int = 4, errors: Sequence[float] = ()
) -> list[str]:
    """Write a column's numbers in one format. `errors` are the table's standard errors."""
    if column.endswith("p_value"):
        decimals = max(digits, 3)
        least = 10.0**-decimals
        cells = [f"<{least:.{decimals}f}" if p < least else f"{p:.{decimals}f}" for p in values]
    elif column == "den_df":
        cells = [f"{df:.1f}" if df < 1e4 or df == math.inf else ">9999" for df in values]
    else:
        if column in _WHOLE or column in _STATISTICS:
            spec = "z.0f" if column in _WHOLE else f"z.{min(digits, 3)}f"
        else:
            spec = _format(values, errors if column in _IN_ESTIMATES_UNIT else (), digits)
        cells = [format(value, spec) for value in values]
    return ["" if math.isnan(value) else cell for value, cell in zip(values, cells, strict=True)]


def _format(values: Sequence[float], errors: Sequence[float], digits: int) -> str:
    """Choose `digits` decimals, or enough to show two digits of a standard error under 0.001.

    Without standard errors, the values' own sizes decide. Extreme ones get scientific notation.
    """
    sizes = [abs(value) for value in values if math.isfinite(value)]
    largest = max(sizes, default=0)
    floor = _ROUNDING_ERROR * largest
    least = min([e for e in errors if e > floor] or [s for s in sizes if s > floor] or [1])
    needed = 1 - math.floor(math.log10(least)) if least < 1e-3 else 0
    if needed > _MAX_DECIMALS or largest >= _MAX_FIXED:
        return f"z.{max(digits - 1, 1)}e"
    return f"z.{max(digits, needed)}f"


def formatted(table: pd.DataFrame) -> Grid:
    """Write every cell as text, with the index first."""
    index = table.index
    named = [] if isinstance(index, pd.RangeIndex) else range(index.nlevels)
    header = [str(index.names[k] or "") for k in named]
    columns = [[*map(str, index.get_level_values(k))] for k in named]
    left = [True] * len(columns)
    errors = table["std_error"].tolist() if "std_error" in table else []
    for name, values in table.items():
        if values.dtype.kind == "f":
            cells = numbers(values.tolist(), str(name), errors=errors)
        else:
            cells = ["" if pd.isna(value) else str(value) for value in values.tolist()]
        if any(cells) or name != "note":
            header.append(str(name))
            columns.append(cells)
            left.append(values.dtype.kind not in "fiu")
    return Grid(header, [*zip(*columns, strict=True)], left)


class Table(Printable, pd.DataFrame):
    """A DataFrame that prints with a title and notes, and has `as_html()` and `as_latex()`.

    Whatever is derived from it is a plain DataFrame.
    """

    @classmethod
    def of(cls, table: pd.DataFrame, title: str, notes: Sequence[str] = ()) -> "Table":
        """Attach the title and notes, which are kept in `attrs`."""
        result = cls(table)
        result.attrs.update(title=title, notes=list(notes))
        return result

    @property
    def _constructor(self) -> Any:
        return pd.DataFrame

    def document(self) -> Document:
        """Lay the table out; long remarks in its `note` column become footnotes."""
        shown, notes = pd.DataFrame(self.iloc[:_MAX_ROWS]), []
        if "note" in shown:
            long = dict.fromkeys(note for note in shown["note"] if len(str(note)) > _SHORT_NOTE)
            marks = {note: f"[{k}]" for k, note in enumerate(long, start=1)}
            shown = shown.assign(note=[marks.get(note, note) for note in shown["note"]])
            notes = [f"{mark} {note}" for note, mark in marks.items()]
        if self.empty:
            notes.append("There is nothing to list for this model.")
        if len(self) > _MAX_ROWS:
            notes.append(f"These are the first {_MAX_ROWS} of {len(self):,} rows.")
        notes += self.attrs.get("notes", [])
        return Document(self.attrs.get("title", ""), (), [formatted(shown)], notes)
