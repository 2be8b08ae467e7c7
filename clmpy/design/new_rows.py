"""Encoding rows that the fit has not seen, exactly as its own were encoded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from clmpy.design.columns import Column, Factor, as_factor, as_numbers, missing, take
from clmpy.design.design import Design
from clmpy.design.observations import Observations, distinct_rows, evaluate
from clmpy.design.reading import source_columns
from clmpy.design.sample import find_gaps
from clmpy.design.source import Source
from clmpy.design.terms import Term, Variable
from clmpy.errors import ClmError, quote, suggest
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Codes, Indices


@dataclass(frozen=True)
class Encoded:
    """Rows to predict for. An unseen group has the code -1."""

    rows: Rows
    index: pd.Index
    row_of: Indices | None  # for each label of `index`, its place in `rows`; -1 if incomplete
    unseen: dict[str, list[Any]]  # by grouping factor


def own_rows(design: Design) -> Encoded:
    """Return the rows of the fit."""
    seen = design.observations
    row_of = seen.row_of
    if seen.donors is not None:  # the fit cannot predict for a level that has no weight
        rows = np.arange(len(seen.sample))
        row_of = np.where(seen.donors == rows, rows if row_of is None else row_of, -1)
    return Encoded(design.rows, seen.sample.index, row_of, {})


def new_rows(design: Design, data: Any, slopes: bool, groups: bool) -> Encoded:
    """Encode new data, with the random slopes' variables and the groups only if asked."""
    one_row = isinstance(data, pd.Series)
    source, formulas = Source(data.to_frame().T if one_row else data), design.formulas
    variables = formulas.predictors() if slopes else list(formulas.fixed_variables())
    group_variables = [v for term in formulas.groups if groups for v in term.variables]
    expressions = design.observations.expressions
    for name in source_columns(group_variables, expressions):
        if name not in source.names:
            raise ClmError(
                f"The new data have no column {name!r}, which random='conditional' needs. Add "
                "it, or choose random='zero' (the median group), random='marginal' (the "
                "population average) or a percentile=."
            )
    names = source_columns([*variables, *group_variables], expressions)
    columns = {name: source.column(name) for name in names}
    n, row_of = len(source.index), None
    if (gaps := find_gaps(columns.items())) is not None:
        columns = {name: take(column, np.flatnonzero(~gaps)) for name, column in columns.items()}
        n, row_of = int(n - gaps.sum()), np.where(gaps, -1, np.cumsum(~gaps) - 1)
    if not n:  # the arrays need a row, to which no label points
        rows = design.examples.rows.take(np.arange(1))
        return Encoded(rows, source.index, np.full(len(source.index), -1), {})
    rows, unseen = encode_columns(design, columns, n, slopes, groups)
    return Encoded(rows, source.index, row_of, unseen)


def planned_rows(design: Design, data: Any) -> Encoded:
    """Encode a planned design, whose groups are numbered without regard to the fit's."""
    source, formulas, design = Source(data), design.formulas, design.examples
    variables = [*formulas.predictors(), *(v for term in formulas.groups for v in term.variables)]
    names = source_columns(variables, design.observations.expressions)
    columns, n = {name: source.column(name) for name in names}, len(source.index)
    if not n:
        raise ClmError("newdata has no rows.")
    for name, column in columns.items():
        if missing(column) is not None:
            raise ClmError(f"{name!r} has missing values in newdata. Fill in or drop those rows.")
    rows = encode_columns(design, columns, n, slopes=True, groups=False)[0]
    codes = [
        distinct_rows(as_factor(_value(design, v, columns, n)) for v in term.variables)[0]
        for term in formulas.groups
    ]
    groups = np.array(codes, dtype=np.int32).reshape(-1, n)
    return Encoded(replace(rows, groups=groups), source.index, None, {})


def encode_columns(
    design: Design, columns: Mapping[str, Column], n: int, slopes: bool, groups: bool
) -> tuple[Rows, dict[str, list[Any]]]:
    """Encode complete columns; list the unseen groups too."""
    formulas = design.formulas
    variables = formulas.predictors() if slopes else dict.fromkeys(formulas.fixed_variables())
    values = {v: conformed_value(design, v, columns, n) for v in variables}
    codes, unseen = np.empty((len(design.groups) * groups, n), dtype=np.int32), {}
    for f, term in enumerate(formulas.groups if groups else ()):
        codes[f], unknown = _group_codes(design, term, design.groups[f], columns, n)
        if unknown:
            unseen[term.name] = unknown
    return design.encode(values, codes, np.zeros(n, np.int32), np.ones(n), slopes), unseen


def _value(design: Design, variable: Variable, columns: Mapping[str, Column], n: int) -> Column:
    seen = design.observations.examples
    if variable.is_column:
        return columns[variable.name]
    _require_row_by_row(seen, variable)
    inputs = {}
    for name in seen.expressions[variable].columns.values():
        known, inputs[name] = seen.sample.columns[name], columns[name]
        if isinstance(known, Factor):  # its spelling, order and codes may be used
            matched, unknown = as_factor(columns[name]).matched(known.levels)
            inputs[name] = columns[name] if unknown else replace(known, codes=matched.codes)
    return evaluate(variable, seen.expressions, inputs, n)


def conformed_value(
    design: Design, variable: Variable, columns: Mapping[str, Column], n: int
) -> Column:
    """Evaluate a predictor on complete columns, as numbers or with the fit's levels."""
    known = design.observations.examples.predictors[variable]
    column = _value(design, variable, columns, n)
    if not isinstance(known, Factor):
        numbers = as_numbers(variable.name, column)
        if not np.isfinite(numbers).all():
            fault = "infinite" if np.isinf(numbers).any() else "undefined"
            raise ClmError(f"{variable.name!r} is {fault} in the new data. Correct those rows.")
        return numbers
    factor, unknown = as_factor(column).matched(known.levels)
    if unknown or factor.codes.min() < 0:
        raise ClmError(
            f"{variable.name!r} holds {quote(unknown) or 'values'} in the new data, which the "
            f"fit has not seen. {suggest(unknown[0] if unknown else '', known.levels)}"
        )
    return factor


def _group_codes(
    design: Design, term: Term, known: Factor, columns: Mapping[str, Column], n: int
) -> tuple[Codes, list[Any]]:
    given = [as_factor(_value(design, variable, columns, n)) for variable in term.variables]
    labels = design.observations.labels
    parts = [f.matched(labels[v].levels)[0] for f, v in zip(given, term.variables, strict=True)]
    row_of, examples = distinct_rows(given)
    place = {key: code for code, key in enumerate(known.levels)}
    codes = np.array([place.get(key, -1) for key in _keys(parts, examples)], dtype=np.int32)
    return codes[row_of], _keys(given, examples[codes < 0])


def _keys(factors: list[Factor], rows: Indices) -> list[Any]:
    """Name some rows' groups as `Observations.group` does; an unmatched level is None."""
    labels = [[f.levels[c] if c >= 0 else None for c in f.codes[rows].tolist()] for f in factors]
    return list(zip(*labels, strict=True)) if labels[1:] else labels[0]


def _require_row_by_row(seen: Observations, variable: Variable) -> None:
    """Refuse an expression such as x - x.mean(), which would mean something else on new rows."""
    expression, n = seen.expressions[variable], len(seen.sample)
    fitted = seen.predictors[variable] if variable in seen.predictors else seen.labels[variable]
    for rows in (np.array([n - 1]), np.arange(0, n, max(2, n // 7))):
        rows = rows if seen.donors is None else seen.donors[rows]
        if rows.min() < 0:  # a partition with no row to check
            return
        expected = take(fitted, rows if seen.row_of is None else seen.row_of[rows])
        if not expression.reproduces(seen.sample.columns, rows, expected):
            raise ClmError(
                f"{variable.name} depends on the other rows, so it would mean something else on "
                "new data. Compute it as a column first, or use center(), mean() or sd(), "
                "which remember the fit's values."
            )
