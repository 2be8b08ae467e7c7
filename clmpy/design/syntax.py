"""Compiling an expression in which R's operators stand beside Python's, with R's precedence."""

import ast
import functools
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

import numpy as np
import pandas as pd

from clmpy.design.columns import as_factor, number, plain, read_column
from clmpy.design.formula import QUOTED
from clmpy.errors import ClmError

_TOKEN = re.compile(
    rf"(?s)\w*(?:{QUOTED})|(?:\d+\.?\d*|\.\d+)[eE][+-]?\d+|[\w.]+|%in%|%/?%|\*\*|//|<<|>>|[<>=!]=|\S"
)
_INFIX = {"%in%": "_is_in({}, {})", "%%": "(({}) % ({}))", "%/%": "(({}) // ({}))"}
# Python's and, or and not have the precedence of R's &, | and !. The markers tell them apart.
_LOGICAL = {"&": "and _marker and", "|": "or _marker or", "!": "not"}
_LOOSER_THAN_INFIX = {
    *("+", "-", "*", "/", "//", "%", "@", "<<", ">>", "<", ">", "<=", ">=", "==", "!=", "=", ","),
    *("and", "or", "not", "in", "is", "if", "else", "for", "lambda", *_LOGICAL),
}


@functools.lru_cache(maxsize=256)
def compiled(code: str) -> CodeType:
    """Compile an expression, to be evaluated with `OPERATORS` in scope."""
    if re.search(r"[&|!:%]", code):
        code = _translated(iter(_TOKEN.findall(code)), "(")
    tree = ast.parse(code.strip(), mode="eval")
    for node in reversed(list(ast.walk(tree))):  # children first, without recursion
        for name, child in ast.iter_fields(node):
            children = [*map(_vectorized, child)] if isinstance(child, list) else _vectorized(child)
            setattr(node, name, children)
    return compile(tree, "<formula>", "eval")


def _translated(tokens: Iterator[str], opening: str) -> str:
    """Rewrite R's operators as Python, up to the bracket that closes `opening`."""
    done: list[str] = []
    operand: list[str] = []
    python_colon = opening != "("  # a slice, a dict or a lambda
    for token in tokens:
        if token in (")", "]", "}"):
            return " ".join([*done, _infix(operand), token])
        unary = token in ("+", "-") and (not operand or operand[-1] in ("**", ":", *_INFIX))
        if token in ("(", "[", "{"):
            operand.append(token + _translated(tokens, token))
        elif (token in _LOOSER_THAN_INFIX and not unary) or (token == ":" and python_colon):
            done += [_infix(operand), _LOGICAL.get(token, token)]
            operand, python_colon = [], python_colon or token == "lambda"
        else:
            operand.append(token)
    return " ".join([*done, _infix(operand)])


def _infix(tokens: list[str]) -> str:
    """Rewrite the ``%op%`` operators and ``:``, which binds tighter. All group from the left."""
    for templates in (_INFIX, {":": "_sequence({}, {})"}):
        if places := [k for k, token in enumerate(tokens) if token in templates]:
            k = places[-1]
            return templates[tokens[k]].format(_infix(tokens[:k]), _infix(tokens[k + 1 :]))
    return " ".join(tokens)


def _vectorized(node: Any) -> Any:
    """Replace an operator whose meaning in NumPy is not R's by a call."""

    def call(function: str, *arguments: ast.expr) -> ast.expr:
        name = ast.copy_location(ast.Name(function, ast.Load()), node)
        return ast.copy_location(ast.Call(name, list(arguments), []), node)

    match node:
        case ast.BinOp(op=ast.Add() | ast.Sub()):
            if not isinstance(getattr(node.left, "op", None), ast.Add | ast.Sub):
                node.left = call("_as_number", node.left)
        case ast.UnaryOp(op=ast.USub()):
            node.operand = call("_as_number", node.operand)
        case ast.UnaryOp(op=ast.Not()):
            return call("_not", node.operand)
        case ast.BoolOp(op=operator, values=values):
            operands = [value for value in values if getattr(value, "id", "") != "_marker"]
            if len(operands) < len(values):
                return call("_and" if isinstance(operator, ast.And) else "_or", *operands)
        case ast.Compare(ops=[ast.Eq() | ast.NotEq() as op], comparators=[ast.Constant(str())]):
            equal = call("_equals_label", node.left, node.comparators[0])
            return equal if isinstance(op, ast.Eq) else call("_not", equal)
    return node


def _as_number(value: Any) -> Any:
    """Count True as 1. NumPy would take + for "or", and refuse -."""
    return value * 1 if pd.api.types.is_bool_dtype(getattr(value, "dtype", None)) else value


def as_logical(value: Any) -> pd.Series | np.bool_:
    """Return whether each number is non-zero. Text is refused."""
    values = np.asarray(value)
    if values.dtype.kind not in "biuf":
        raise ClmError("a condition must be true or false, as in f == 'a', and not text")
    if np.isnan(values).any():
        raise ClmError("a condition is undefined in some rows")
    return pd.Series(values != 0, getattr(value, "index", None)) if values.ndim else values != 0


def _logical(operator: np.ufunc, *operands: Any) -> Any:
    # Numeric columns arrive as floats, so integers are Python's bit masks.
    bitwise = all(np.asarray(operand).dtype.kind in "iu" for operand in operands)
    return functools.reduce(operator, operands if bitwise else map(as_logical, operands))


def _not(value: Any) -> Any:
    return ~as_logical(value) if isinstance(value, pd.Series | np.ndarray) else not value


def _is_in(x: Any, table: Any) -> pd.Series:
    """``x %in% table``. As in R, the label "1" matches the number 1."""
    table = [plain(entry) for entry in (table if pd.api.types.is_list_like(table) else [table])]
    if np.asarray(x).dtype.kind in "biuf":
        numbers = [entry if isinstance(entry, bool) else number(entry) for entry in table]
        found = np.isin(np.atleast_1d(x), np.array(numbers, dtype=float))
    else:
        found = as_factor(read_column("%in%", x)).matched(table)[0].codes >= 0
    return pd.Series(found, x.index if isinstance(x, pd.Series) else None)


def _equals_label(x: Any, text: str) -> Any:
    numeric = isinstance(x, pd.Series) and number(text) is not None
    return _is_in(x, text) if numeric else x == text


def _sequence(first: float, last: float) -> Any:
    """``first:last``, with both ends."""
    if np.ndim(first) or np.ndim(last):
        raise ClmError("a:b here is a sequence between two numbers; for a product use *")
    return seq(first, last)


def seq(from_: float, to: float, by: float | None = None, length_out: int | None = None) -> Any:
    """``seq(from, to, by, length.out)``: equally spaced numbers."""
    if by is not None and (length_out is not None or by == 0 or (to - from_) * by < 0):
        raise ClmError("by= must step towards to=, and excludes length.out=")
    step = by or (1 if to >= from_ else -1)
    size = int((to - from_) / step + 1e-10) + 1 if length_out is None else length_out
    if size > 1_000_000:
        raise ClmError("a sequence may have 1,000,000 numbers at most")
    return from_ + step * np.arange(size) if length_out is None else np.linspace(from_, to, size)


OPERATORS = {
    "_and": functools.partial(_logical, np.bitwise_and),
    "_or": functools.partial(_logical, np.bitwise_or),
    **{f.__name__: f for f in (_as_number, _equals_label, _is_in, _not, _sequence)},
}
