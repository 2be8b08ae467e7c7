"""The functions and operators that an expression in a formula can use without importing them.

R's functions take R's arguments, and R's operators have R's precedence.
"""

import ast
import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from types import CodeType
from typing import Any

import numpy as np
import pandas as pd
import patsy
from pandas.api.types import is_list_like

from clmpy.design import transforms
from clmpy.design.columns import (
    Column,
    Factor,
    as_factor,
    as_numbers,
    label,
    number,
    plain,
    read_column,
)
from clmpy.design.formula import QUOTED
from clmpy.design.limits import check_width
from clmpy.design.patsy_internals import picklable
from clmpy.design.transforms import State, stateful, value_range
from clmpy.errors import ClmError, quote, suggest

_OBSERVED = "observed"  # in Series.attrs: the levels are just the values that occur
LABELS = "labels"  # in Series.attrs: text that is a factor even if it spells numbers
CONSTANTS: dict[str, Any] = {
    "np": np,
    "pd": pd,
    "pi": np.pi,
    "TRUE": True,
    "FALSE": False,
    "Inf": np.inf,
    "NA": np.nan,
    "NULL": None,
}
INSTEAD_OF_R = {
    "contr.helmert": "C(x, Helmert)",
    "contr.poly": "C(x, Poly)",
    "contr.sum": "C(x, Sum)",
    "contr.treatment": "C(x, Treatment('level'))",
}
_TOKEN = re.compile(
    rf"(?s)\w*(?:{QUOTED})|(?:\d+\.?\d*|\.\d+)[eE][+-]?\d+|[\w.]+|%in%|%/?%|\*\*|//|<<|>>|[<>=!]=|\S"
)
_INFIX = {"%in%": "_is_in({}, {})", "%%": "(({}) % ({}))", "%/%": "(({}) // ({}))"}
# Python's and, or and not have the precedence of R's &, | and !. The markers distinguish them.
_LOGICAL = {"&": "and _marker and", "|": "or _marker or", "!": "not"}
_LOWER_PRECEDENCE = {
    *("+", "-", "*", "/", "//", "%", "@", "<<", ">>", "<", ">", "<=", ">=", "==", "!=", "=", ","),
    *("and", "or", "not", "in", "is", "if", "else", "for", "lambda", *_LOGICAL),
}


def as_series(column: Column) -> pd.Series:
    """Return a column as an expression sees it."""
    if not isinstance(column, Factor):
        # A sample stores integers in 32 bits, in which arithmetic could overflow.
        return pd.Series(column.astype(np.int64 if column.dtype == np.int32 else column.dtype))
    levels = pd.Index(column.levels, tupleize_cols=False)
    if column.declared:
        return pd.Series(pd.Categorical.from_codes(column.codes, levels, column.ordered))
    return pd.Series(levels.take(column.codes))


def _read_factor(x: Any) -> Factor:
    factor = x if isinstance(x, Factor) else as_factor(read_column("C()", x))
    return replace(factor, declared=True)


def _listed(values: Any) -> list[Any]:
    return [plain(value) for value in (values if is_list_like(values) else [values])]


def _fitted_levels(state: State, x: Any, observed: bool = False) -> list[Any]:
    """Return the levels that a factor had in the fit, for a function that uses their positions."""
    own = _read_factor(x)
    observed = observed or _OBSERVED in getattr(x, "attrs", ())

    def levels(codes: Any, _: Any) -> list[Any]:
        return (replace(own, codes=codes).compact() if observed else own).levels

    return state.learn("levels", own.codes, levels)


def _labelled(factor: Factor, labels: list[Any]) -> Factor:
    """Rename the levels. Those with the same label are merged."""
    if len(labels) != len(factor.levels):
        raise ClmError(f"labels= has {len(labels)} entries for {len(factor.levels)} levels")
    place = {text: code for code, text in enumerate(dict.fromkeys(labels))}
    return factor.recoded([place[text] for text in labels], list(place))


def categorical(data: Any, contrast: Any = None, levels: Any = None) -> Factor | pd.Series:
    """``C(x, contrast, levels)``: treat values as levels."""
    factor = _read_factor(data)
    if levels is not None:
        listed = _listed(levels)
        if len(set(listed)) < len(listed):
            raise ClmError(f"levels= repeats a level: {quote(listed)}")
        factor, unlisted = factor.matched(listed)
        if unlisted:
            raise ClmError(f"levels= leaves out {quote(unlisted)}. List them, or drop those rows")
        factor = replace(factor, ordered=True)
    if contrast is not None:
        return replace(factor, contrast=picklable(contrast))
    series = as_series(factor)
    series.attrs = {_OBSERVED: True} if levels is None else {}
    return series


@stateful
def factor(
    state: State,
    x: Any,
    levels: Any = None,
    labels: Any = None,
    *,
    ordered: bool = False,
    contrast: Any = None,
) -> Factor | pd.Series:
    """``factor(x, levels, labels)`` and ``ordered``. Listed levels are an order in either case."""
    if levels is not None and not np.isscalar(levels) and np.ndim(levels) != 1:
        levels, contrast = None, levels  # factor(x, Sum), as in C()
    if labels is not None:
        if levels is None:
            x = _read_factor(x).matched(_fitted_levels(state, x, observed=True))[0]
        x, labels = _read_factor(categorical(x, None, levels)), _listed(labels)
        if len(labels) == 1 < len(x.levels):
            labels = [f"{labels[0]}{k + 1}" for k in range(len(x.levels))]
        x = _labelled(x, labels)
        levels = x.levels
    return categorical(x, contrast, levels)


def as_factor_in_r(x: Any) -> Any:
    """``as.factor(x)``. Unlike `factor`, it keeps the unused levels of a categorical column."""
    return x if isinstance(getattr(x, "dtype", None), pd.CategoricalDtype) else categorical(x)


@stateful
def relevel(state: State, x: Any, ref: Any) -> pd.Series:
    """``relevel(x, ref)``: put a level first. Text names the level; a number is its position."""
    own = _read_factor(x)
    if not isinstance(ref, str | bool):
        if pd.api.types.is_numeric_dtype(getattr(x, "dtype", None)):
            raise ClmError(f"a number in ref= is a position. For that value, write ref='{ref}'")
        levels = _fitted_levels(state, x)
        if ref not in range(1, len(levels) + 1):
            raise ClmError(f"ref= must be a level in quotes, or a position from 1 to {len(levels)}")
        ref = levels[int(ref) - 1]
    places = own.matched([ref])[0].codes == 0
    if places.any():
        ref = own.levels[own.codes[places.argmax()]]
    elif state.weights is not None:  # new rows need not hold it
        raise ClmError(f"ref={ref!r} is not a level. {suggest(ref, own.levels)}")
    own = own.matched([ref, *(level for level in own.levels if label(level) != label(ref))])[0]
    series = as_series(replace(own, ordered=False))
    series.attrs = getattr(x, "attrs", {})
    return series


@stateful
def as_numeric(state: State, x: Any) -> Any:
    """``as.numeric(x)``. As in R, a factor gives the positions of its levels, from 1."""
    if isinstance(x, Factor) or isinstance(getattr(x, "dtype", None), pd.CategoricalDtype):
        codes = _read_factor(x).matched(_fitted_levels(state, x))[0].codes
        return pd.Series(np.where(codes < 0, np.nan, codes + 1.0))
    if np.ndim(x) != 1:
        return np.asarray(x, dtype=float).squeeze()[()]
    return pd.Series(as_numbers("its argument", read_column("as.numeric()", x)))


@stateful
def as_integer(state: State, x: Any) -> Any:
    """``as.integer(x)``: `as_numeric`, truncated towards zero."""
    return np.trunc(as_numeric(state, x))


def as_character(x: Any) -> pd.Series:
    """``as.character(x)``: the labels, as text."""
    own = _read_factor(x)
    return _text(np.array([*map(label, own.levels), None], dtype=object)[own.codes])


def _text(values: Any) -> pd.Series:
    series = pd.Series(values, dtype=object)
    series.attrs = {LABELS: True}
    return series


@stateful
def cut(
    state: State,
    x: Any,
    breaks: Any,
    labels: Any = None,
    include_lowest: bool = False,
    right: bool = True,
    dig_lab: int = 3,
    ordered_result: bool = False,
) -> pd.Series:
    """``cut(x, breaks, labels, include.lowest, right, dig.lab)``: intervals, in their order."""
    x, breaks = np.asarray(x, dtype=float), np.sort(np.asarray(breaks, dtype=float), axis=None)
    if breaks.size == 1:
        if not breaks[0] >= 2:
            raise ClmError("breaks= must be the cut points, or a number of intervals from 2")
        check_width("it", int(breaks[0]), x.size, "Ask for fewer")
        low, high = state.learn("range", x, value_range)
        breaks = np.linspace(low, high, int(breaks[0]) + 1)
        breaks[[0, -1]] += np.array([-1, 1]) * (high - low) / 1000
    if not (breaks[1:] > breaks[:-1]).all():
        raise ClmError(f"breaks= are not distinct: {quote(breaks.tolist())}")
    codes = breaks.searchsorted(x, "left" if right else "right") - 1
    if include_lowest:
        codes[x == breaks[0 if right else -1]] = 0 if right else breaks.size - 2
    codes[codes == breaks.size - 1] = -1
    if labels is False:
        return pd.Series(np.where(codes < 0, np.nan, codes + 1.0))
    names = _interval_labels(breaks, include_lowest, right, dig_lab)
    intervals = Factor(codes.astype(np.int32), names, declared=True, ordered=True)
    return as_series(intervals if labels is None else _labelled(intervals, _listed(labels)))


def _interval_labels(breaks: Any, include_lowest: bool, right: bool, digits: int) -> list[str]:
    for precision in range(min(digits, 17), 18):
        ends = [f"{end + 0:.{precision}g}".replace("inf", "Inf") for end in breaks]
        if len(set(ends)) == len(ends):
            break
    names = [f"({a},{b}]" if right else f"[{a},{b})" for a, b in pairwise(ends)]
    if include_lowest and right:
        names[0] = "[" + names[0][1:]
    elif include_lowest:
        names[-1] = names[-1][:-1] + "]"
    return names


def combine(*values: Any) -> Any:
    """``c(...)``: one vector of all the values."""
    flat = [entry for value in values for entry in _listed(value)]
    return np.array(flat, dtype=object if any(isinstance(v, str) for v in flat) else None)


def ifelse(test: Any, yes: Any, no: Any) -> Any:
    """``ifelse(test, yes, no)``."""
    choices = [np.asarray(choice) for choice in (yes, no)]
    if any(choice.dtype.kind not in "biuf" for choice in choices):
        choices = [choice.astype(object) for choice in choices]
    chosen = np.where(as_logical(test), *choices)
    if chosen.ndim != 1:
        return chosen[()]
    return _text(chosen) if chosen.dtype == object else pd.Series(chosen)


def logarithm(x: Any, base: Any = None) -> Any:
    """``log(x, base)``. NumPy would take a second argument for the output array."""
    return np.log(x) if base is None else np.log(x) / np.log(base)


def identity(x: Any) -> Any:
    """``I(x)``: protect arithmetic from the formula's operators."""
    return x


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
        elif (token in _LOWER_PRECEDENCE and not unary) or (token == ":" and python_colon):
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


def _named(module: Any, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


FUNCTIONS: dict[str, Any] = {
    **_named(np, "abs cos exp expm1 log10 log1p log2 sin sqrt"),
    **_named(patsy, "ContrastMatrix Diff Helmert Poly Sum Treatment"),
    **_named(transforms, "bs cc center cr poly scale standardize te"),
    **dict.fromkeys(["factor", "ordered", "as.ordered"], factor),
    "as.character": as_character,
    "as.factor": as_factor_in_r,
    "as.integer": as_integer,
    "as.numeric": as_numeric,
    "C": categorical,
    "I": identity,
    "log": logarithm,
}
# A function of the caller's with one of these names is used instead.
OVERRIDABLE: dict[str, Any] = {
    **_named(transforms, "mean median ns quantile rcs sd var"),
    "c": combine,
    "cut": cut,
    "ifelse": ifelse,
    "relevel": relevel,
    "seq": seq,
}
OPERATORS = {
    "_and": functools.partial(_logical, np.bitwise_and),
    "_or": functools.partial(_logical, np.bitwise_or),
    **{f.__name__: f for f in (_as_number, _equals_label, _is_in, _not, _sequence)},
}
