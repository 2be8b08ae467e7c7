"""The random effects of known groups given the responses: their modes and uncertainty."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.conditional import Conditional
from clmpy.likelihood.model import Model
from clmpy.likelihood.row_kernel import FIRST, SECOND
from clmpy.likelihood.rows import Rows
from clmpy.mixed.cycles import Cycles
from clmpy.mixed.grouping import Grouping, cells
from clmpy.mixed.iterative import Iterative
from clmpy.mixed.marginal import Batch, MarginalLikelihood
from clmpy.mixed.pattern import Pattern
from clmpy.mixed.rules import Laplace
from clmpy.mixed.solver import solver_for
from clmpy.numerics.arrays import Codes, Floats, Indices
from clmpy.numerics.threads import BATCH_ROWS

_VARIANCE_ERROR = 0.02  # relative, from the iterative solver
_MOST_SOLVES, _MOST_SOLVED_ROWS = 500, 300_000_000


class GroupEffects(NamedTuple):
    """The conditional distribution of one factor's effects, on the scale of `Rows.effects`."""

    modes: Floats  # (groups, q)
    covariances: Floats  # (groups, q, q), with the parameters held fixed


def group_effects(
    model: Model,
    rows: Rows,
    grouping: Grouping,
    x: Floats,
    n_groups: list[int],
    threads: int | None,
) -> list[GroupEffects]:
    """Return each factor's conditional modes; a group without rows keeps its prior."""
    likelihood = MarginalLikelihood(model, rows, grouping, Laplace(), threads)
    parts = likelihood.map(lambda batch: _mode_and_inverse(batch, x))
    result, root = [], model.cov_factor(x)
    for f, effects in enumerate(model.effects_of):
        q = len(effects)
        modes, spreads = np.zeros((n_groups[f], q)), np.tile(np.eye(q), (n_groups[f], 1, 1))
        for batch, (b, blocks) in zip(likelihood.batches, parts, strict=True):
            members = batch.pattern.members[f]
            modes[members], spreads[members] = b[batch.pattern.span[f]].reshape(-1, q), blocks[f]
        own = root[np.ix_(effects, effects)]
        result.append(GroupEffects(modes @ own.T, own @ spreads @ own.T))
    return result


def _mode_and_inverse(batch: Batch, x: Floats) -> tuple[Floats, list[Floats]]:
    """Return the mode of b and the groups' blocks of H⁻¹."""
    _, mode = batch.mode_at(x)
    if mode is None:  # deep in a tail, as where estimates diverged: continue from the origin
        for share in np.geomspace(1e-4, 1, 100):
            _, mode = batch.mode_at(share * x)
    if mode is None:
        return np.full(batch.pattern.size, np.nan), [np.array(np.nan)] * len(batch.rows.groups)
    blocks, pattern = mode.solver.inverse_blocks(), batch.pattern
    if isinstance(mode.solver, Iterative):
        for first in _worst(Cycles(mode.solver).local_errors(), len(batch.rows)):
            f = next(f for f, span in pattern.span.items() if first < span.stop)
            q = len(pattern.effects_of[f])
            block = mode.solver.inverse_form(np.eye(q, pattern.size, first))
            blocks[f][(first - pattern.span[f].start) // q] = block
    return mode.point.b + mode.step, blocks


def _worst(errors: Floats, n_rows: int) -> Indices:
    """Choose the approximate variances that are worth a solve each, given their relative errors."""
    found = np.flatnonzero(errors > _VARIANCE_ERROR)
    return found[np.argsort(-errors[found])][: min(_MOST_SOLVES, _MOST_SOLVED_ROWS // n_rows + 1)]


def given_modes(model: Model, rows: Rows, x: Floats, modes: Sequence[Floats]) -> Conditional:
    """Return the rows' likelihood with each factor's groups at their modes."""
    shift = sum(
        np.einsum("xi,ix->i", rows.effects[own], table[codes])
        for own, table, codes in zip(model.effects_of, modes, rows.groups, strict=True)
    )
    return Conditional.at(model, rows, x, np.asarray(shift))


def separated_within_groups(model: Model, grouping: Grouping, x: Floats, rows: Rows) -> bool:
    """Say whether, at the modes, every row's location lies between its two cut-points."""

    def separated(batch: Batch) -> bool:
        integrand, mode = batch.mode_at(x)
        if mode is None:
            return False
        upper, lower = integrand.shifted_bounds(mode.point)
        return bool((upper > 0).all() and (lower < 0).all())

    return all(MarginalLikelihood(model, rows, grouping, Laplace()).map(separated))


def mode_jacobians(
    model: Model,
    rows: Rows,
    grouping: Grouping,
    x: Floats,
    modes: Sequence[Floats],
    basis: Floats | None,
) -> list[Floats]:
    """Return each factor's (groups, q, parameters) derivatives of its `modes`, which are Λb.

    A mode solves A′g = b, so it moves by H⁻¹ times the derivative of A′g with b held fixed.
    The coefficients of a `basis` replace the thresholds, as in `gradient_by_group`.
    """
    root, pattern = model.cov_factor(x), Pattern(rows.groups, model.effects_of, grouping)
    loadings, given = root.T @ rows.effects, given_modes(model, rows, x, modes)
    slope, curvature = (-given.terms[order].sum(axis=0) for order in (FIRST, SECOND))
    b, by_row = pattern.transposed_times(loadings, slope), given.row_gradient(1)
    size = model.size if basis is None else model.size - len(basis) + basis.shape[1]
    crossed = np.zeros((size, pattern.size))
    for column, loading in zip(pattern.column, loadings, strict=True):
        crossed -= chain.gradient_by_group(
            model, rows, by_row, column, pattern.size, loading, basis
        ).T
    entries = list(enumerate(zip(*model.cov_entries, strict=True), size - model.cov_diagonal.size))
    for j, (row, column) in entries:
        effect, places = rows.effects[row], pattern.column[column]
        crossed[j] = np.bincount(places, effect * slope, pattern.size)
        crossed[j] -= pattern.transposed_times(loadings, curvature * effect * b[places])
    solver = solver_for(pattern, loadings, curvature)
    moves = np.array([solver.solve(line) for line in crossed]).T

    result = []
    for f, (own, table) in enumerate(zip(model.effects_of, modes, strict=True)):
        span, jacobian = pattern.span[f], np.zeros((*table.shape, size))
        found = root[np.ix_(own, own)] @ moves[span].reshape(-1, len(own), size)
        for j, (row, column) in entries:
            if row in own:
                found[:, own.index(row), j] += b[span][own.index(column) :: len(own)]
        jacobian[pattern.members[f]] = found
        result.append(jacobian)
    return result


def shift_variances(
    model: Model,
    rows: Rows,
    grouping: Grouping,
    x: Floats,
    modes: Sequence[Floats],
    groups: Codes,
    effects: Floats,
) -> Floats:
    """Return a′H⁻¹a for new rows, whose groups may never have met in the fit's `rows`.

    The new rows join the old with no curvature, which makes room in H for what they need. A
    group code of -1 must come with effects of zero.
    """
    with np.errstate(all="ignore"):
        terms = given_modes(model, rows, x, modes).terms
    curvature = -terms[SECOND].sum(axis=0)
    if grouping.merged:  # here, as the new rows must stay apart
        cell, example = cells(rows.groups)
        rows, curvature = rows.take(example), np.bincount(cell, curvature)
    curvature = np.concatenate([curvature, np.zeros(effects.shape[1])])
    loadings = model.cov_factor(x).T @ np.hstack([rows.effects, effects])
    joined = np.hstack([rows.groups, _filled_in(groups, rows.groups)])
    grouping = replace(Grouping.of(joined, model.widths), iterative=grouping.iterative)
    result, position = np.zeros(curvature.size), np.arange(curvature.size)
    for part in grouping.batches(joined, model.widths, 1 + curvature.size // BATCH_ROWS):
        if position[part].max() >= len(rows):
            pattern = Pattern(joined[:, part], model.effects_of, grouping)
            a = np.ascontiguousarray(loadings[:, part])
            projected = (solver := solver_for(pattern, a, curvature[part])).inverse_rows(a)
            result[part] = np.einsum("xi,xi->i", a, projected)
            if isinstance(solver, Iterative):  # which takes all the rows as one batch
                cycles, new = Cycles(solver), slice(len(rows), None)
                result[new] += cycles.with_new_rows(projected, new)
                errors = cycles.local_errors()[pattern.column[:, new]].max(axis=0)
                for i in _worst(errors, len(rows)) + len(rows):
                    line = np.bincount(pattern.column[:, i], a[:, i], pattern.size)
                    result[i] = line @ solver.solve(line)
    return result[len(rows) :]


def _filled_in(groups: Codes, known: Codes) -> Codes:
    """Replace each -1 by a group that goes with the row's others, so that nesting is kept."""
    example = np.zeros(groups.shape[1], dtype=np.intp)
    for f in np.argsort(known.max(axis=1)):  # the finest known factor decides
        row_in_group = np.zeros(max(known[f].max(), groups[f].max()) + 1, dtype=np.intp)
        row_in_group[known[f]] = np.arange(known.shape[1])
        example = np.where(groups[f] >= 0, row_in_group[groups[f]], example)
    return np.where(groups >= 0, groups, known[:, example])
