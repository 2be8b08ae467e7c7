"""The linear part of a spline or polynomial: the combination of its columns that equals x."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from clmpy.design.columns import as_numbers
from clmpy.design.design import Design
from clmpy.design.terms import Term, Variable
from clmpy.errors import ClmError
from clmpy.numerics.arrays import Floats
from clmpy.numerics.threads import idle_blas


def linear_parts(design: Design) -> dict[Variable, Floats]:
    """Return c for each basis B = f(x, ...) such that c @ B is x, up to a constant.

    It is found by least squares, which serves any basis. A cyclic spline has none.
    """
    examples, found = design.observations.examples, {}
    for variable in dict.fromkeys(design.formulas.fixed_variables()):
        basis = examples.predictors[variable]
        if not isinstance(basis, np.ndarray) or len(np.atleast_2d(basis)) < 2:
            continue
        factor = np.concatenate(design.map(partial(_triangular_factor, variable)))
        if not (np.isfinite(factor).all() and factor[:, -1].any()):
            continue
        norms = np.linalg.norm(factor, axis=0).clip(1e-300)
        columns, x = (factor / norms)[:, :-1], factor[:, -1] / norms[-1]
        solution = np.linalg.lstsq(columns, x, rcond=1e-12)[0]
        if np.linalg.norm(columns @ solution - x) < 1e-9:
            found[variable] = (solution * norms[-1] / norms[:-1])[1:]
    return found


def _triangular_factor(variable: Variable, design: Design) -> Floats:
    """Return R in the QR decomposition of a constant, a basis and its x; NaN if it has no x."""
    seen = design.observations
    sample, basis = seen.sample, as_numbers(variable.name, seen.predictors[variable])
    columns = np.ones((len(basis) + 2, len(sample)))
    columns[1:-1], columns[-1] = basis if seen.row_of is None else basis[:, seen.row_of], np.nan
    if not variable.is_column and (argument := seen.expressions[variable].first_argument()):
        with suppress(ClmError, ValueError):  # the first argument need not be one numeric column
            columns[-1] = as_numbers(variable.name, argument(sample.columns, len(sample)))
    if sample.weights is not None:
        columns = columns[:, sample.weights > 0]
    with idle_blas(True):
        return np.asarray(np.linalg.qr(columns.T, mode="r"))


def linear_columns(
    design: Design, part: str, term: Term, linear: Mapping[Variable, Floats]
) -> Floats:
    """Return the combinations of one part's columns that make a term linear in those variables."""
    coding, values = getattr(design, part), design.observations.examples.predictors
    blocks = [np.empty((0, len(coding.names)))]
    for piece in coding.pieces:
        if piece.term == term and term.members & linear.keys():
            block: Floats = np.ones((1, 1))
            for variable, contrasts in piece.parts:  # the first runs fastest
                lines: Any = values[variable] if contrasts is None else contrasts
                block = np.kron(linear.get(variable, np.eye(len(np.atleast_2d(lines)))), block)
            margins = piece.columns.start, len(coding.names) - piece.columns.stop
            blocks.append(np.pad(block, [(0, 0), margins]))
    return np.concatenate(blocks)
