"""How the conditional modes move with the parameters.

A mode solves A′g = b, so it moves by H⁻¹ times the derivative of A′g with b held still.
"""

from collections.abc import Sequence

import numpy as np

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.model import Model
from clmpy.likelihood.row_kernel import FIRST, SECOND
from clmpy.likelihood.rows import Rows
from clmpy.mixed.cholesky import Factor
from clmpy.mixed.grouping import Grouping
from clmpy.mixed.pattern import Pattern
from clmpy.mixed.posterior import given_modes
from clmpy.numerics.arrays import Floats


def mode_slopes(
    model: Model, rows: Rows, grouping: Grouping, x: Floats, modes: Sequence[Floats]
) -> list[Floats]:
    """Give each factor's (groups, q, parameters) derivatives of its `modes`, which are Λb."""
    root, pattern = model.factor(x), Pattern(rows.groups, model.effects_of, grouping)
    loadings, given = root.T @ rows.effects, given_modes(model, rows, x, modes)
    slope, curvature = (-given.terms[order].sum(axis=0) for order in (FIRST, SECOND))
    b, by_row = pattern.transposed_times(loadings, slope), given.slopes(1)
    pulls = np.zeros((model.size, pattern.size))
    for column, loading in zip(pattern.column, loadings, strict=True):
        pulls -= chain.gradient_by_group(model, rows, by_row, column, pattern.size, loading).T
    entries = list(enumerate(zip(*model.factor_entries, strict=True), model.layout.random.start))
    for j, (row, column) in entries:
        effect, places = rows.effects[row], pattern.column[column]
        pulls[j] = np.bincount(places, effect * slope, pattern.size)
        pulls[j] -= pattern.transposed_times(loadings, curvature * effect * b[places])
    factor = Factor(pattern, pattern.assemble(loadings, curvature))
    moves = np.array([factor.solve(pull) for pull in pulls]).T

    result = []
    for f, (own, table) in enumerate(zip(model.effects_of, modes, strict=True)):
        span, slopes = pattern.span[f], np.zeros((*table.shape, model.size))
        found = root[np.ix_(own, own)] @ moves[span].reshape(-1, len(own), model.size)
        for j, (row, column) in entries:
            if row in own:
                found[:, own.index(row), j] += b[span][own.index(column) :: len(own)]
        slopes[pattern.members[f]] = found
        result.append(slopes)
    return result
