"""The products of an A-not-A fit, and the row of the design that stands for each."""

from typing import Any, NamedTuple

import numpy as np

from clmpy.design.columns import Column, Factor, as_factor, label
from clmpy.design.design import Design
from clmpy.design.reading import source_columns
from clmpy.design.terms import Variable
from clmpy.errors import ClmError, check_choice, quote
from clmpy.numerics.arrays import Floats, Indices
from clmpy.sensory.fits import Condition, ProbitFit


class Products(NamedTuple):
    """The reference, then the test products."""

    name: str
    conditions: dict[str, Condition]
    counts: Floats  # (products, answers)
    others: list[Variable]  # the predictors that the product does not settle


def two_or_more_levels(design: Design, variable: Variable) -> Factor:
    """Give a predictor as a factor. A number counts as one if it takes two values."""
    column = design.observations.predictors[variable]
    if not isinstance(column, Factor) and (column.ndim > 1 or np.unique(column).size > 2):
        raise ClmError(
            f"{variable.name!r} is numeric, so it does not tell products apart. If its values "
            f"are codes, write C({variable.name})."
        )
    factor = as_factor(column)
    if np.count_nonzero(np.bincount(factor.codes, design.observations.weights)) < 2:
        raise ClmError(f"{variable.name!r} has answers at one level only, and a test needs two.")
    return factor


def find_products(probit: ProbitFit, product: str | None, baseline: Any) -> Products:
    """Find the product factor, which is by default the formula's first predictor."""
    design, formulas, seen = probit.design, probit.analysis.formulas, probit.design.observations
    variable = _variable(design, product)
    factor = two_or_more_levels(design, variable)
    rows = np.flatnonzero(seen.weights)
    codes, first = np.unique(factor.codes[rows], return_index=True)
    example = np.zeros(len(factor.levels), dtype=np.intp)
    example[codes] = rows[first]
    # A predictor that is constant within products, such as test against reference, goes with them.
    tied = [v for v, c in seen.predictors.items() if _equal(c, rows, example[factor.codes[rows]])]
    if shifting := [t.name for t in formulas.nominal.terms if t.members & set(tied)]:
        raise ClmError(
            f"The nominal effect of {quote(shifting)} gives each product its own criteria, so "
            "there is no one d-prime. Use scale= for unequal variances."
        )
    order = {label(factor.levels[code]): code for code in codes}
    if baseline is None:
        origin = probit.origin(variable) if seen.predictors[variable] is factor else np.ones(2)
        baseline = factor.levels[codes[(origin[codes] == 1).argmax()]]
    check_choice("baseline", label(baseline), order)
    order = {label(baseline): 0} | order
    counts = np.zeros((len(factor.levels), len(seen.response.levels)))
    np.add.at(counts, (factor.codes, seen.level), seen.weights)
    conditions = {n: probit.condition(dict.fromkeys(tied, example[c])) for n, c in order.items()}
    others = [v for v in seen.predictors if v not in tied]
    return Products(variable.name, conditions, counts[list(order.values())], others)


def _variable(design: Design, product: str | None) -> Variable:
    """Look a predictor up by its name or its column's."""
    variables = [v for term in design.formulas.location.terms for v in term.variables]
    if not variables:
        raise ClmError("A-not-A needs the product in the formula, as in 'sureness ~ product'.")
    if product is None:
        return variables[0]
    expressions = design.observations.expressions
    known = {name: v for v in variables[::-1] for name in source_columns([v], expressions)}
    known |= {variable.name: variable for variable in variables}
    check_choice("product", product, known)
    return known[product]


def _equal(column: Column, these: Indices, those: Indices) -> bool:
    values = column.codes if isinstance(column, Factor) else column
    return np.array_equal(values[..., these], values[..., those])
