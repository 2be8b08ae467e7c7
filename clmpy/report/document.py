"""A page of facts, tables and notes, in three formats. All content is plain text until here."""

import html
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from operator import le

_WIDTH, _MAX_WIDTH, _MIN_WRAPPED = 78, 100, 20  # characters
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\(\sim\)", "^": r"\textasciicircum{}"}
    | {"|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}", "\n": " "}
)
# Notebooks typeset what lies between dollar signs, except in these classes.
_NO_MATH = "tex2jax_ignore mathjax_ignore"


@dataclass(frozen=True)
class Grid:
    """A table of text. A row of one cell is a heading across the columns."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: Sequence[bool]  # which columns are aligned to the left


@dataclass(frozen=True)
class Document:
    """A title, labelled facts, tables and notes."""

    title: str
    facts: Sequence[tuple[str, str]] = ()  # those before a blank pair get a whole line
    grids: Sequence[Grid] = ()
    notes: Sequence[str] = ()


class Printable:
    """Prints as text, and shows as HTML in a notebook."""

    def document(self) -> Document:
        """Return the content to display."""
        raise NotImplementedError

    def as_text(self) -> str:
        """Return plain text."""
        return _text(self.document())

    def as_html(self) -> str:
        """Return an HTML fragment."""
        return _html(self.document())

    def as_latex(self) -> str:
        """Return LaTeX, for the booktabs package."""
        return _latex(self.document())

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()


def _text(document: Document) -> str:
    widths = [_column_widths(grid) for grid in document.grids]
    least = _WIDTH if document.facts else 0
    width = max([least, *(sum(columns) + 2 * len(columns) - 2 for columns in widths)])
    lines = _wrapped(document.title, max(width, _WIDTH))
    if document.facts:
        lines = [line.center(width).rstrip() for line in lines]
        lines += ["=" * width, *_text_facts(document.facts, width)]
    for grid, columns in zip(document.grids, widths, strict=True):
        spare, wider = divmod(width - sum(columns), max(len(columns) - 1, 1))
        columns[0] += wider
        sides = ("<" if left else ">" for left in grid.left)
        template = (" " * spare).join(map("{{:{}{}}}".format, sides, columns))
        header, *body = (_text_row(row, columns, template) for row in (grid.header, *grid.rows))
        lines += ["=" * width, header, "-" * width, *body]
    lines.append("=" * width)
    for note in document.notes:
        lines += _wrapped(note, max(width, _WIDTH))
    return "\n".join(lines).lstrip("\n")


def _wrapped(text: str, width: int, indent: str = "  ") -> list[str]:
    """Break at spaces only, so that names stay whole, and so do terms such as (1 | judge)."""
    if len(text) <= width:
        return [text]
    glued = re.sub(r"\([^()]{,30}\)", lambda term: term[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(
        glued, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return [line.replace("\0", " ") for line in lines]


def _column_widths(grid: Grid) -> list[int]:
    """Fit each column to its cells, but wrap the widest text where the table is too wide."""
    columns = list(zip(*_full_rows(grid), strict=True))
    widths = [max(map(len, column)) for column in columns]
    for j in sorted(range(len(widths)), key=widths.__getitem__, reverse=True):
        excess = sum(widths) + 2 * len(widths) - 2 - _MAX_WIDTH
        if excess > 0 and grid.left[j]:
            room = max(widths[j] - excess, _MIN_WRAPPED)
            widths[j] = max(len(line) for cell in columns[j] for line in _wrapped(cell, room))
    return widths


def _text_row(row: Sequence[str], widths: Sequence[int], template: str) -> str:
    if len(row) < len(widths):
        return row[0]
    if all(map(le, map(len, row), widths)):
        return template.format(*row).rstrip()
    lines = zip_longest(*map(_wrapped, row, widths), fillvalue="")
    return "\n".join(template.format(*line).rstrip() for line in lines)


def _full_rows(grid: Grid) -> list[Sequence[str]]:
    return [grid.header, *(row for row in grid.rows if len(row) == len(grid.header))]


def _text_facts(facts: Sequence[tuple[str, str]], width: int) -> list[str]:
    half, first = (width - 4) // 2, len(_split_facts(facts)[0])
    wide = [fact for fact in facts[first:] if len(": ".join(fact)) > half]  # they get a whole line
    others = [fact for fact in facts[first:] if fact not in wide and fact != ("", "")]
    long, short = _split_facts([*facts[:first], *wide, ("", ""), *others])
    indent = max((len(name) for name, _ in long), default=0) + 3
    lines = [
        (f"{name}:" if not k else "").ljust(indent) + line
        for name, value in long
        for k, line in enumerate(_wrapped(value, width - indent, indent=""))
    ]
    for pair in short:
        cells = (f"{name}:{value:>{half - len(name) - 1}}" if name else "" for name, value in pair)
        lines.append((" " * (width - 2 * half)).join(cells).rstrip())
    return lines


def _split_facts(
    facts: Sequence[tuple[str, str]],
) -> tuple[Sequence[tuple[str, str]], list[tuple[tuple[str, str], ...]]]:
    """Split into the full-width facts, before a blank one, and two columns of the rest."""
    count = facts.index(("", "")) if ("", "") in facts else -1
    middle = count + 1 + (len(facts) - count) // 2
    pairs = zip_longest(facts[count + 1 : middle], facts[middle:], fillvalue=("", ""))
    return facts[: max(count, 0)], list(pairs)


def _html(document: Document) -> str:
    def cell(tag: str, text: str, left: bool = True, span: int = 1) -> str:
        style = f'style="text-align:{"left" if left else "right"}"'
        return f'<{tag} colspan="{span}" {style}>{html.escape(text)}</{tag}>'.replace(
            ' colspan="1"', "", 1
        )

    def table(rows: Sequence[str], head: str = "") -> str:
        body = "\n".join(f"<tr>{row}</tr>" for row in rows)
        return f"<table>\n{head}<tbody>\n{body}\n</tbody>\n</table>"

    parts = [f"<p><strong>{html.escape(document.title)}</strong></p>"] if document.title else []
    if document.facts:
        long, short = _split_facts(document.facts)
        rows = [cell("th", name) + cell("td", value, span=3) for name, value in long]
        rows += ["".join(cell("th", k) + cell("td", v, False) for k, v in pair) for pair in short]
        parts.append(table(rows))
    for grid in document.grids:
        header = "".join(map(cell, ["th"] * len(grid.left), grid.header, grid.left))
        rows = [
            cell("th", row[0], span=len(grid.left))
            if len(row) < len(grid.left)
            else "".join(map(cell, ["td"] * len(row), row, grid.left))
            for row in grid.rows
        ]
        parts.append(table(rows, f"<thead><tr>{header}</tr></thead>\n"))
    parts += [f"<p><small>{html.escape(note)}</small></p>" for note in document.notes]
    return "\n".join([f'<div class="{_NO_MATH}">', *parts, "</div>"])


def _latex(document: Document) -> str:
    def line(row: Sequence[str], columns: int) -> str:
        cells = [text.translate(_LATEX) for text in row]
        if len(cells) < columns:
            cells = [rf"\multicolumn{{{columns}}}{{l}}{{\textit{{{cells[0]}}}}}"]
        return " & ".join(cells) + r" \\"

    def tabular(alignment: str, lines: Sequence[str]) -> list[str]:
        opening = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
        return [*opening, *lines, r"\bottomrule", r"\end{tabular}\par\medskip"]

    lines = [r"\begin{center}", rf"\textbf{{{document.title.translate(_LATEX)}}}\par\medskip"]
    if document.facts:
        lines += tabular(r"lp{0.6\linewidth}", [line(f, 2) for f in document.facts if f[0]])
    for grid in document.grids:
        header, *body = (line(row, len(grid.left)) for row in (grid.header, *grid.rows))
        alignment = "".join(map(_latex_column, zip(*_full_rows(grid), strict=True), grid.left))
        lines += tabular(alignment, [header, r"\midrule", *body])
    notes = [rf"{{\footnotesize {note.translate(_LATEX)}\par}}" for note in document.notes]
    return "\n".join([*lines, r"\end{center}", *notes])


def _latex_column(cells: Sequence[str], left: bool) -> str:
    phrases = any(len(cell) > _MIN_WRAPPED and " " in cell.strip() for cell in cells)
    return r"p{0.24\linewidth}" if phrases else "l" if left else "r"
