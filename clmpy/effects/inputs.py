"""The columns that a model's predictions depend on, as the caller knows them."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from pandas.api.types import is_list_like

from clmpy.design.columns import Column, Factor, as_factor, as_meant
from clmpy.design.design import Design
from clmpy.design.reading import source_columns
from clmpy.errors import ClmError, suggest
from clmpy.numerics.arrays import Floats


def input_columns(design: Design, slopes: bool) -> dict[str, Column]:
    """Give each column for the sample's rows: a factor if the model takes it for one."""
    seen, formulas = design.observations, design.formulas
    variables = formulas.predictors() if slopes else list(formulas.fixed_variables())
    expressions = [seen.expressions[v] for v in variables if not v.is_column]
    labelled = {e.columns[placeholder] for e in expressions for placeholder in e.as_labels}
    columns = {}
    for name in source_columns(variables, seen.expressions):
        column = seen.sample.columns[name]
        column = as_factor(column) if name in labelled else as_meant(name, column, strict=False)
        columns[name] = column.compact() if isinstance(column, Factor) else column
    return columns


def sample_weights(design: Design) -> Floats:
    """Give the weight of each of the sample's rows."""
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
