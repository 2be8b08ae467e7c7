"""Python expressions in formulas. Column names and labels never reach the interpreter."""

import ast
import builtins
import copy
import functools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from numbers import Number
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from clmpy.design.columns import Column, Factor, as_meant, as_numbers, read_column
from clmpy.design.formula import QUOTED, unquote
from clmpy.design.functions import FALLBACKS, FUNCTIONS, INSTEAD_OF_R, Portable, Remembered
from clmpy.design.source import nearest_column
from clmpy.errors import ClmError, suggest

_PIECE = re.compile(
    rf"(?<![\w.])Q\(\s*(?P<named>{QUOTED})\s*\)|(?P<quoted>{QUOTED})|\^"
    r"|(?<![\w.])(?P<word>\w[\w.]*)(?=\s*(?P<next>\(|=(?!=))?)"
)
_OPERATOR_WORDS = {"and", "or", "not", "in", "is", "if", "else", "for"}
_PYTHON_WORDS = {*vars(builtins), "lambda"}
_AS_LABELS = re.compile(r"(?<![\w.])(?:C|factor|as\.factor|ordered)\(\s*$")


class UnknownColumnError(ClmError):
    """An expression names a column that is not on offer."""


@dataclass(frozen=True)
class Expression:
    """An expression whose names were resolved once, so that it means the same on new rows."""

    text: str
    code: str
    columns: dict[str, str]  # by placeholder
    as_labels: frozenset[str]  # placeholders that go straight into C(), and so stay text
    scope: dict[str, Any]
    _is_text: dict[str, bool] = field(default_factory=dict)  # as on the first call: the fit's

    @property
    def labelled(self) -> list[str]:
        """The columns that go straight into C()."""
        return [name for key, name in self.columns.items() if key in self.as_labels]

    def __call__(self, table: Mapping[str, Column], n: int) -> Column:
        """Evaluate on complete rows."""
        scope = {**self.scope, "_counted": _counted}
        for placeholder, name in self.columns.items():
            column = table[name]
            if name not in self._is_text:
                self._is_text[name] = isinstance(as_meant(name, column, strict=False), Factor)
            keep = placeholder in self.as_labels or self._is_text[name]
            scope[placeholder] = _series(column if keep else as_numbers(name, column))
        try:
            with np.errstate(all="ignore"):
                return _as_column(self.text, eval(_compiled(self.code), scope), n)
        except Exception as error:
            raise ClmError(
                f"{self.text} cannot be computed: {self._explain(error, table)}"
            ) from error

    def _explain(self, error: Exception, table: Mapping[str, Column]) -> str:
        if isinstance(error, SyntaxError):
            return "it is not valid Python."
        if isinstance(error, RecursionError | MemoryError):
            return "it is too long or too large. Compute it as a column first."
        if isinstance(error, TypeError):
            for name in self.columns.values():
                as_meant(name, table[name])  # stray text in a numeric column is the usual cause
        if re.search(r"[<>=][^()]*[&|]|[&|][^()]*[<>=]", self.text):
            return "in Python, each comparison needs its own brackets, as in (a > 0) & (b > 0)."
        return re.sub(r"_column\d+", lambda m: self.columns[m[0]], str(error)).rstrip(".") + "."


def resolve(
    text: str, names: Collection[str], namespace: Mapping[str, Any], n_rows: int
) -> Expression:
    """Bind each name to a column, one of our functions, or a copy of the caller's value."""
    columns: dict[tuple[str, bool], str] = {}
    scope: dict[str, Any] = {}
    bound = re.findall(r"\b(?:lambda|for)\b([\w\s,()]*?)(?::|\bin\b)", text)
    local_names = {*re.findall(r"\w+", " ".join(bound))}

    def column(name: str, match: re.Match[str]) -> str:
        alone = text[match.end() :].lstrip()[:1] in (",", ")")
        as_labels = alone and bool(_AS_LABELS.search(text, 0, match.start()))
        return columns.setdefault((name, as_labels), f"_column{len(columns)}")

    def bind(value: Any) -> str:
        stateful = getattr(value, "__patsy_stateful_transform__", None)
        scope[placeholder := f"_value{len(scope)}"] = Remembered(stateful) if stateful else value
        return placeholder

    def substitute(match: re.Match[str]) -> str:
        if match["named"] or match[0][0] == "`":
            return column(unquote(match["named"] or match[0]), match)
        if not (word := match["word"]):
            return "**" if match[0] == "^" else match[0]
        called, parts = match["next"] == "(", word.split(".")
        is_number = re.fullmatch(r"[\d._]+([eE]\d*)?", word)
        if match["next"] == "=" or is_number or parts[0] in local_names | _OPERATOR_WORDS:
            return word
        for k in range(len(parts) - called, 0, -1):
            if (name := ".".join(parts[:k])) in names:
                return ".".join([column(name, match), *parts[k:]])
        if word in FUNCTIONS and (called or word not in namespace or word[0].isupper()):
            return bind(FUNCTIONS[word])
        if parts[0] in namespace or parts[0] in FALLBACKS:
            value = namespace[parts[0]] if parts[0] in namespace else FALLBACKS[parts[0]]
            while isinstance(value, ModuleType) and parts[1:] and hasattr(value, parts[1]):
                value, parts = getattr(value, parts[1]), parts[1:]
            return ".".join([bind(_own_copy(text, word, value, n_rows)), *parts[1:]])
        if parts[0] in _PYTHON_WORDS:
            return word
        if word in INSTEAD_OF_R:
            raise ClmError(f"In {text}, {word!r} is R's. Write it as in {INSTEAD_OF_R[word]}.")
        if called:
            raise ClmError(f"In {text}, there is no function {word!r}. {suggest(word, FUNCTIONS)}")
        raise UnknownColumnError(
            f"In {text}, there is no column {word!r}. {nearest_column(word, names)}"
        )

    code = _PIECE.sub(substitute, text)
    by_placeholder = {placeholder: name for (name, _), placeholder in columns.items()}
    as_labels = frozenset(placeholder for (_, keep), placeholder in columns.items() if keep)
    return Expression(text, f"({code})", by_placeholder, as_labels, scope)


@functools.lru_cache(maxsize=256)
def _compiled(code: str) -> CodeType:
    """Make + and - count True as 1, as R does. NumPy would take + for "or", and - for "not"."""

    def counted(operand: ast.expr) -> ast.expr:
        if isinstance(operand, ast.BinOp) and isinstance(operand.op, ast.Add | ast.Sub):
            return operand
        name = ast.copy_location(ast.Name("_counted", ast.Load()), operand)
        return ast.copy_location(ast.Call(name, [operand], []), operand)

    tree = ast.parse(code, mode="eval")
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
            node.left = counted(node.left)
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            node.operand = counted(node.operand)
    return compile(tree, "<formula>", "eval")


def _counted(value: Any) -> Any:
    return value * 1 if pd.api.types.is_bool_dtype(getattr(value, "dtype", None)) else value


def _own_copy(text: str, word: str, value: Any, n_rows: int) -> Any:
    if callable(value) or isinstance(value, ModuleType):
        return value
    if isinstance(value, pd.Series | pd.DataFrame | np.ndarray) and value.shape[:1] == (n_rows,):
        raise ClmError(
            f"In {text}, {word!r} has a value for each row but is not a column of the data. "
            "Add it to the data, so that the rows stay aligned."
        )
    try:
        return copy.deepcopy(Portable.if_needed(value))
    except (TypeError, NotImplementedError):
        raise ClmError(
            f"In {text}, {word!r} cannot be copied into the fit. Compute the term as a column."
        ) from None


def _series(column: Column) -> pd.Series:
    if not isinstance(column, Factor):
        return pd.Series(column, copy=True)
    levels = pd.Index(column.levels, tupleize_cols=False)
    if column.declared:
        return pd.Series(pd.Categorical.from_codes(column.codes, levels, column.ordered))
    return pd.Series(levels.take(column.codes))


def _as_column(text: str, value: Any, n: int) -> Column:
    if isinstance(value, Factor):
        return value
    shape = np.shape(value)
    if shape[:1] not in [(), (n,)] or len(shape) > 2:
        raise ClmError(f"it gives the shape {shape} for {n} rows")
    if not shape and not isinstance(value, Number):
        raise ClmError(f"it gives a {type(value).__name__}, and not a value for each row")
    if len(shape) == 2:
        return np.array(np.transpose(value), dtype=float, order="C")
    return read_column(text, value if shape else np.full(n, value))
