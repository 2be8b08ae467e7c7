"""Expressions in formulas. Column names and labels never reach the interpreter."""

import builtins
import copy
import functools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from numbers import Number
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from clmpy.design.columns import (
    Column,
    Factor,
    as_numbers,
    infer_type,
    read_column,
    same_values,
    take,
)
from clmpy.design.formula import QUOTED, unquote
from clmpy.design.functions import (
    CONSTANTS,
    FUNCTIONS,
    INSTEAD_OF_R,
    LABELS,
    OPERATORS,
    OVERRIDABLE,
    as_series,
    compiled,
)
from clmpy.design.patsy_internals import picklable, stateful_class
from clmpy.design.source import nearest_column
from clmpy.design.transforms import NotFittedError, PatsyTransform, State, frequencies
from clmpy.errors import ClmError, suggest
from clmpy.numerics.arrays import Floats, Indices

_CHECKED_REPEATS = 100_000  # rows

_TOKEN = re.compile(
    rf"(?<![\w.])Q\(\s*(?P<named>{QUOTED})\s*\)|(?P<quoted>{QUOTED})|\^"
    r"|(?<![\w.])(?P<word>\w[\w.]*)(?=\s*(?P<next>\(|=(?!=))?)"
)
_OPERATOR_WORDS = {"and", "or", "not", "in", "is", "if", "else", "for"}
_PYTHON_WORDS = {*vars(builtins), "lambda"}
_AS_LABELS = re.compile(r"(?<![\w.])(?:C|factor|as\.factor|ordered|as\.ordered|relevel)\(\s*$")


class UnknownColumnError(ClmError):
    """An expression names a column that the data do not have."""


@dataclass(frozen=True)
class Expression:
    """An expression whose names were resolved once, so that it means the same on new rows."""

    text: str
    code: str
    columns: dict[str, str]  # by placeholder
    as_labels: frozenset[str]  # placeholders that go straight into C(), and so stay text
    scope: dict[str, Any]
    _is_text: dict[str, bool] = field(default_factory=dict)  # by column, fixed at the fit
    _constants: dict[str, dict[str, Any]] = field(default_factory=dict)  # of stateful transforms
    pinned: bool = False  # whether `fit` keeps those constants

    @property
    def labelled(self) -> list[str]:
        """The columns that go straight into C()."""
        return [name for key, name in self.columns.items() if key in self.as_labels]

    def fit(
        self, table: Mapping[str, Column], n: int, weights: Floats | None, copies: int = 1
    ) -> tuple["Expression", Column]:
        """Return a copy whose transforms are estimated on these rows, and its values there.

        The rows may be a stack of several `copies` of a sample, which together count as one.
        """
        if self.pinned:
            return self, self(table, n)
        fitted = replace(self, _constants={})
        counts = np.ones(n) if weights is None else frequencies(weights)
        values = fitted._evaluate(table, n, counts / copies)
        if (counts != 1).any():  # Python's own reductions, such as x.mean(), ignore the weights
            repeats = np.ceil(counts * min(1, _CHECKED_REPEATS / counts.sum()))
            rows = np.arange(n).repeat(repeats.astype(np.intp))
            if not fitted.reproduces(table, rows, take(values, rows)):
                raise ClmError(
                    f"{self.text} depends on the other rows, but would ignore their weights. Use "
                    "mean(x), sd(x), median(x) or quantile(x, p), which count them, or compute it "
                    "as a column first."
                )
        return fitted, values

    def __call__(self, table: Mapping[str, Column], n: int) -> Column:
        """Evaluate on complete rows."""
        return self._evaluate(table, n, None)

    def first_argument(self) -> "Expression | None":
        """Return the expression for ``x`` in ``f(x, ...)``, if this is such a call."""
        if not (call := re.fullmatch(r"\((_value\d+)\(.*\)\)", self.code, re.DOTALL)):
            return None
        return replace(self, scope=self.scope | {call[1]: lambda x, *_, **__: x})

    def reproduces(self, table: Mapping[str, Column], rows: Indices, expected: Column) -> bool:
        """Return whether some rows, taken without the others, have the expected values."""
        subset = {name: take(table[name], rows) for name in self.columns.values()}
        try:
            found = self(subset, rows.size)
            if isinstance(expected, Factor):
                return same_values(expected, found)
            size = 1e-9 * np.abs(expected).max(initial=0, where=np.isfinite(expected))
            return np.allclose(as_numbers(self.text, found), expected, 1e-9, size, equal_nan=True)
        except ClmError:
            return False

    def _evaluate(self, table: Mapping[str, Column], n: int, weights: Floats | None) -> Column:
        scope: dict[str, Any] = {**self.scope, **OPERATORS}
        for placeholder, value in self.scope.items():
            if getattr(value, "stateful", None) is True:
                state = State(self._constants.setdefault(placeholder, {}), weights)
                scope[placeholder] = functools.partial(value, state)
        for placeholder, name in self.columns.items():
            column = table[name]
            if name not in self._is_text:
                self._is_text[name] = isinstance(infer_type(name, column, strict=False), Factor)
            keep = placeholder in self.as_labels or self._is_text[name]
            scope[placeholder] = as_series(column if keep else as_numbers(name, column))
        try:
            with np.errstate(all="ignore"):
                return _as_column(self.text, eval(compiled(self.code), scope), n)
        except NotFittedError:  # only a Dask fit evaluates an expression before fitting it
            raise ClmError(
                f"{self.text} learns from all the rows at once, which a Dask frame does not "
                "allow. Give its constants (knots, breaks, levels, center) as arguments, or "
                "compute its columns first."
            ) from None
        except Exception as error:
            raise ClmError(
                f"{self.text} cannot be computed: {self._explain(error, table)}"
            ) from error

    def _explain(self, error: Exception, table: Mapping[str, Column]) -> str:
        if isinstance(error, SyntaxError):
            return "its syntax is not valid."
        if isinstance(error, RecursionError | MemoryError):
            return "it is too long or too large. Compute it as a column first."
        if unknown := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
            typed = re.search(unknown[1].replace("_", "[._]"), self.text)
            return f"the argument {typed[0] if typed else unknown[1]}= is not supported."
        if isinstance(error, TypeError):
            for name in self.columns.values():
                infer_type(name, table[name])  # stray text in a numeric column is the usual cause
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
        transform = stateful_class(value)
        scope[placeholder := f"_value{len(scope)}"] = (
            PatsyTransform(transform) if transform else value
        )
        return placeholder

    def substitute(match: re.Match[str]) -> str:
        if match["named"] or match[0][0] == "`":
            return column(unquote(match["named"] or match[0]), match)
        if not (word := match["word"]):
            return "**" if match[0] == "^" else match[0]
        called, parts = match["next"] == "(", word.split(".")
        is_number = re.fullmatch(r"[\d._]+([eE]\d*)?", word)
        if match["next"] == "=":  # an argument's name
            return "from_" if word == "from" else word.replace(".", "_")
        if is_number or parts[0] in local_names | _OPERATOR_WORDS:
            return word
        for k in range(len(parts) - called, 0, -1):
            if (name := ".".join(parts[:k])) in names:
                return ".".join([column(name, match), *parts[k:]])
        if word in FUNCTIONS and (called or word not in namespace or word[0].isupper()):
            return bind(FUNCTIONS[word])
        if word in OVERRIDABLE and called and not callable(namespace.get(word)):
            return bind(OVERRIDABLE[word])
        if parts[0] in namespace or parts[0] in CONSTANTS:
            value = namespace[parts[0]] if parts[0] in namespace else CONSTANTS[parts[0]]
            while isinstance(value, ModuleType) and parts[1:] and hasattr(value, parts[1]):
                value, parts = getattr(value, parts[1]), parts[1:]
            return ".".join([bind(_copy_constant(text, word, value, n_rows)), *parts[1:]])
        if parts[0] in _PYTHON_WORDS:
            return word
        if re.fullmatch(r"\d+L", word):  # R's integer
            return word[:-1]
        if word in ("T", "F") and text[: match.start()].rstrip().endswith(("=", ",")):
            return str(word == "T")
        if word in INSTEAD_OF_R:
            raise ClmError(f"In {text}, {word!r} is R's. Write it as in {INSTEAD_OF_R[word]}.")
        if called:
            advice = suggest(word, FUNCTIONS | OVERRIDABLE)
            raise ClmError(f"In {text}, there is no function {word!r}. {advice}")
        raise UnknownColumnError(
            f"In {text}, there is no column {word!r}. {nearest_column(word, names)}"
        )

    code = _TOKEN.sub(substitute, text)
    by_placeholder = {placeholder: name for (name, _), placeholder in columns.items()}
    as_labels = frozenset(placeholder for (_, keep), placeholder in columns.items() if keep)
    return Expression(text, f"({code})", by_placeholder, as_labels, scope)


def _copy_constant(text: str, word: str, value: Any, n_rows: int) -> Any:
    if callable(value) or isinstance(value, ModuleType):
        return value
    if isinstance(value, pd.Series | pd.DataFrame | np.ndarray) and value.shape[:1] == (n_rows,):
        raise ClmError(
            f"In {text}, {word!r} has a value for each row but is not a column of the data. "
            "Add it to the data, so that the rows stay aligned."
        )
    try:
        return copy.deepcopy(picklable(value))
    except (TypeError, NotImplementedError):
        raise ClmError(
            f"In {text}, {word!r} cannot be copied into the fit. Compute the term as a column."
        ) from None


def _as_column(text: str, value: Any, n: int) -> Column:
    if isinstance(value, Factor):
        return value
    shape = np.shape(value)
    if shape[:1] not in [(), (n,)] or len(shape) > 2:
        raise ClmError(f"it has the shape {shape} for {n} rows")
    if not shape and not isinstance(value, Number):
        raise ClmError(f"it is a {type(value).__name__}, and not a value for each row")
    if len(shape) == 2:
        return np.array(np.transpose(value), dtype=float, order="C")
    column = read_column(text, value if shape else np.full(n, value))
    if isinstance(column, Factor) and LABELS in getattr(value, "attrs", ()):
        return replace(column, declared=True)
    return column
