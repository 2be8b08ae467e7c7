"""Numbers as text, and data frames that print with their title and notes."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from clmpy.report.document import Document, Grid, Printable

_WHOLE = {"df", "n_params", "decimals", "digits", "ess"}
_SHORT_NOTE = 24
_MAX_ROWS = 200


def number(value: float, column: str = "") -> str:
    """Write a number to four decimals, or to four digits where that would hide it."""
    if math.isnan(value):
        return ""
    if column.endswith("p_value"):
        return f"{value:.4f}" if value >= 0.001 else f"{value:.1e}" if value > 1e-16 else "<1e-16"
    if column in _WHOLE or math.isinf(value):
        return f"{value:.0f}"
    if column == "den_df":
        return f"{value:.1f}" if value < 1e4 else ">9999"
    if column in ("statistic", "inflation", "llf", "aic", "bic"):
        return f"{value:z.3f}"
    return f"{value:z.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"


def formatted(table: pd.DataFrame) -> Grid:
    """Write every cell as text, with the index first."""
    index = table.index
    named = [] if isinstance(index, pd.RangeIndex) else range(index.nlevels)
    header = [str(index.names[k] or "") for k in named]
    columns = [[*map(str, index.get_level_values(k))] for k in named]
    left = [True] * len(columns)
    for name, values in table.items():
        if values.dtype.kind == "f":
            cells = [number(value, str(name)) for value in values.tolist()]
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
