"""How uncertain the random effects of known groups are, given the answers."""

from collections.abc import Sequence

import numpy as np

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.conditional import Conditional
from clmpy.likelihood.fixed import BATCH_ROWS
from clmpy.likelihood.model import Model
from clmpy.likelihood.row_kernel import SECOND
from clmpy.likelihood.rows import Rows
from clmpy.mixed.cholesky import Factor
from clmpy.mixed.grouping import Grouping
from clmpy.mixed.pattern import Pattern
from clmpy.numerics.arrays import Codes, Floats


def given_modes(model: Model, rows: Rows, x: Floats, modes: Sequence[Floats]) -> Conditional:
    """Give the rows' likelihood with each factor's groups at their modes."""
    shift = sum(
        np.einsum("xi,ix->i", rows.effects[own], table[codes])
        for own, table, codes in zip(model.effects_of, modes, rows.groups, strict=True)
    )
    bounds, precision = chain.bounds(model, rows, x) - shift, chain.precision(model, rows, x)
    return Conditional(model, rows, x, bounds, precision)


def shift_variances(
    model: Model, rows: Rows, x: Floats, modes: Sequence[Floats], groups: Codes, effects: Floats
) -> Floats:
    """Give a′H⁻¹a for new rows, whose groups may never have met in the fit's `rows`.

    The new rows join the old with no curvature, which makes room in H for what they need. A
    group code of -1 must come with effects of zero.
    """
    with np.errstate(all="ignore"):
        terms = given_modes(model, rows, x, modes).terms
    curvature = np.concatenate([-terms[SECOND].sum(axis=0), np.zeros(effects.shape[1])])
    loadings = model.factor(x).T @ np.hstack([rows.effects, effects])
    joined = np.hstack([rows.groups, _filled_in(groups, rows.groups)])
    grouping = Grouping.of(joined, [len(own) for own in model.effects_of])
    result, position = np.zeros(curvature.size), np.arange(curvature.size)
    for part in grouping.batches(joined, 1 + curvature.size // BATCH_ROWS):
        if position[part].max() >= len(rows):
            pattern = Pattern(joined[:, part], model.effects_of, grouping)
            a = np.ascontiguousarray(loadings[:, part])
            inverse = Factor(pattern, pattern.assemble(a, curvature[part])).inverse()
            result[part] = np.einsum("xi,xi->i", a, pattern.project(inverse, a))
    return result[len(rows) :]


def _filled_in(groups: Codes, known: Codes) -> Codes:
    """Replace each -1 by a group that goes with the row's others, so that nesting is kept."""
    example = np.zeros(groups.shape[1], dtype=np.intp)
    for f in np.argsort(known.max(axis=1)):  # the finest known factor has the last word
        row_in_group = np.zeros(max(known[f].max(), groups[f].max()) + 1, dtype=np.intp)
        row_in_group[known[f]] = np.arange(known.shape[1])
        example = np.where(groups[f] >= 0, row_in_group[groups[f]], example)
    return np.where(groups >= 0, groups, known[:, example])
