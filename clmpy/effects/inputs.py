"""The data columns that predictions depend on, and rows made from other values of them."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from clmpy.design.columns import (
    Column,
    Factor,
    as_factor,
    infer_type,
    take,
)
from clmpy.design.design import Design
from clmpy.design.new_rows import conformed_value
from clmpy.design.reading import source_columns
from clmpy.design.terms import Variable
from clmpy.errors import ClmError, suggest
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats


def model_variables(design: Design, slopes: bool) -> list[Variable]:
    """List the fixed variables, and with `slopes` those that have random slopes."""
    formulas = design.formulas
    return formulas.predictors() if slopes else [*dict.fromkeys(formulas.fixed_variables())]


def input_columns(design: Design, slopes: bool) -> dict[str, Column]:
    """Return the data columns that the model reads, as factors where it treats them so."""
    seen, variables = design.observations, model_variables(design, slopes)
    expressions = [seen.expressions[v] for v in variables if not v.is_column]
    labelled = {e.columns[placeholder] for e in expressions for placeholder in e.as_labels}
    columns = {}
    for name in source_columns(variables, seen.expressions):
        column = seen.sample.columns[name]
        column = column if seen.donors is None else take(column, seen.donors)
        column = as_factor(column) if name in labelled else infer_type(name, column, strict=False)
        columns[name] = column.compact() if isinstance(column, Factor) else column
    return columns


def derived_factors(design: Design, inputs: dict[str, Column], slopes: bool) -> dict[str, Column]:
    """Return the factors that the formula makes from numbers, such as ``I(age > 50)``."""
    seen, variables, factors = design.observations, model_variables(design, slopes), {}
    for variable, expression in seen.expressions.items():
        if variable.is_column or variable not in variables or variable.name in inputs:
            continue
        column, sources = seen.predictors[variable], expression.columns.values()
        if is_categorical(column) and not all(isinstance(inputs[name], Factor) for name in sources):
            factors[variable.name] = column if seen.row_of is None else take(column, seen.row_of)
    return factors


def is_categorical(column: Column, weights: Floats | None = None) -> bool:
    """Return whether a column is a factor, or a number with at most two values."""
    if isinstance(column, Factor):
        return True
    used = column if weights is None else column[weights > 0]
    return used.ndim == 1 and pd.unique(used[:1000]).size <= 2 and pd.unique(used).size <= 2


def observed_values(column: Column, weights: Floats) -> Column:
    """Return the distinct values in the rows of positive weight, in order."""
    if isinstance(column, Factor):
        used = np.flatnonzero(np.bincount(column.codes, weights))
        return replace(column, codes=used.astype(np.int32))
    return np.sort(pd.unique(column[weights > 0]))


def encode(design: Design, columns: Mapping[str, Column], n: int, slopes: bool) -> Rows:
    """Build design rows from columns. A derived factor among them is used as given."""
    given = {v: columns[v.name] for v in design.observations.expressions if v.name in columns}
    values = {
        v: given[v] if v in given else conformed_value(design, v, columns, n)
        for v in model_variables(design, slopes)
    }
    no_groups = np.empty((0, n), dtype=np.int32)
    return design.encode(values, no_groups, np.zeros(n, np.int32), np.ones(n), slopes)


def sample_weights(design: Design) -> Floats:
    """Return the weight of each of the sample's rows."""
    sample = design.observations.sample
    return np.ones(len(sample)) if sample.weights is None else sample.weights


def column_names(design: Design, given: Any, known: dict[str, Column]) -> list[str]:
    """Read a name or a list of names. ``C(dose)`` stands for its column; ``log(dose)`` does not."""
    aliases: dict[Any, Any] = {
        variable.name: next(iter(expression.columns.values()))
        for variable, expression in design.observations.expressions.items()
        if expression.as_labels and len(expression.columns) == 1
    }
    names = []
    for name in [] if given is None else given if is_list_like(given) else [given]:
        if not isinstance(name, Hashable):
            raise ClmError("Give a predictor's name, or a flat list of names.")
        names.append(name if name in known else aliases.get(name, name))
        if names[-1] not in known:
            advice = suggest(name, known) if known else "It has no predictors."
            raise ClmError(f"{name!r} is not a predictor in this model. {advice}")
    return list(dict.fromkeys(names))


def chosen_values(design: Design, at: Any, known: dict[str, Column]) -> dict[str, Any]:
    """Read `at=`."""
    if not isinstance(at, Mapping | None):
        raise ClmError("at= must be a dict, such as {'dose': [1, 2]}.")
    return {column_names(design, [name], known)[0]: values for name, values in (at or {}).items()}
