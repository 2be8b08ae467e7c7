"""The information of the marginal likelihood, as far as it has a closed form."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.conditional import Conditional
from clmpy.likelihood.model import Model
from clmpy.likelihood.row_kernel import THIRD
from clmpy.mixed.modes import Integrand, Mode
from clmpy.mixed.pattern import Pattern
from clmpy.mixed.solver import Solver, solver_for
from clmpy.numerics.arrays import Floats
from clmpy.numerics.information import dense, restricted
from clmpy.numerics.objective import DIFFERENCE_STEP
from clmpy.numerics.products import moments

_CENTRAL_STEP = 1e-4  # in a row's location, for its fourth derivative


def average_information(integrand: Integrand, mode: Mode, basis: Floats | None = None) -> Floats:
    """Return a cheap approximation to the information, from which the optimizer starts.

    It is the curvature of the integrand at its mode, with H held fixed. Each entry of Λ enters as
    one more location column, its working variate (Ȧb + AȦ′g) / √2. That yields the average of
    observed and expected information (Gilmour, Thompson and Cullis 1995).

    The coefficients of a `basis` replace the thresholds, as in `gradient_by_group`.
    """
    model, pattern, point = integrand.model, integrand.pattern, mode.point
    layout, (row, column) = model.layout, model.cov_entries
    scores = pattern.transposed_times(integrand.rows.effects, point.slope)
    order = np.r_[: layout.scale.start, layout.random, layout.scale.start : layout.random.start]
    wide, x = replace(model, n_location=model.n_location + row.size, blocks=()), integrand.x[order]

    def rows_of(part: slice) -> tuple[Conditional, Floats]:
        given, places = integrand.conditional(point, part), pattern.column[:, part]
        loadings = integrand.loadings[:, part]
        variates = given.rows.effects[row] * point.b.take(places)[column]
        variates += loadings[column] * scores.take(places)[row]
        rows = replace(given.rows, location=np.vstack([given.rows.location, variates / 2**0.5]))
        return Conditional(wide, rows, x, given.bounds, given.inv_scale, given.terms), loadings

    # The rows' information less what the random effects absorb: a Schur complement.
    own, cross = joint_information(wide, pattern, rows_of, basis)
    back, fewer = np.argsort(order), model.size - len(own)  # a basis shortens the first block
    back = np.r_[: layout.location.start - fewer, back[layout.location.start :] - fewer]
    return (own - mode.solver.inverse_form(cross))[back][:, back]


def joint_information(
    model: Model,
    pattern: Pattern,
    rows_of: Callable[[slice], tuple[Conditional, Floats]],
    basis: Floats | None,
) -> tuple[Floats, Floats]:
    """Return the parameters' information given the effects, and their (p, size) one with those.

    `rows_of` returns a slice's likelihood under `model`, and what the effects multiply there.
    """
    axes = None if basis is None else block_diag(basis, np.eye(model.size - len(basis)))
    p = model.size if axes is None else axes.shape[1]

    def add(run: slice, total: Floats) -> None:
        own, cross = np.split(total.reshape(-1, p), [p])
        for part in pattern.within(run):
            given, columns = rows_of(part)
            own += dense(restricted(given.information(), axes))
            by_row, rows, size = given.row_gradient(1), given.rows, pattern.size
            for place, column in zip(pattern.column[:, part], columns, strict=True):
                cross += chain.gradient_by_group(model, rows, by_row, place, size, column, basis)

    own, cross = np.split(pattern.sum_over_rows(add, (p + pattern.size) * p).reshape(-1, p), [p])
    return own, np.ascontiguousarray(cross.T)


def factor_curvature(model: Model, x: Floats, gradient: Floats) -> Floats:
    """Return the information in Λ that is due to the curvature of the map to Σ = ΛΛ′.

    With S = ∂ℓ/∂Σ it is -2 S within each column of Λ. Only its positive part is kept. It is all
    that is left where a column vanishes, since the average information vanishes with it.
    """
    (row, column), root, random = model.cov_entries, model.cov_factor(x), model.layout.random
    units = model.cov_factor(model.cov_axes)
    # The gradient in Λ is the lower triangle of 2SΛ, which is linear in the entries of S.
    jacobian = ((units + units.transpose(0, 2, 1)) @ root)[:, row, column]
    normal = jacobian @ jacobian.T + 1e-12 * np.eye(row.size)
    half = np.tensordot(np.linalg.solve(normal, jacobian @ gradient[random]), units, 1)
    values, vectors = np.linalg.eigh(-half - half.T)
    positive = vectors * np.maximum(values, 0) @ vectors.T
    return positive[row][:, row] * (column == column[:, None])


def location_information(integrand: Integrand, mode: Mode) -> Floats:
    """Return Laplace's exact information among the location parameters.

    As β moves, the mode follows by B = -H⁻¹A′WX, and the rows' locations by X̃ = X + AB. With
    primes for derivatives in a row's location, and c and s as in `total_derivatives`, it is

        X̃′ diag(W + ½ c W″ + s W′) X̃  +  B′B  +  ½ (W′X̃)′ ∂c/∂β
    """
    pattern, loadings, rows = integrand.pattern, integrand.loadings, integrand.rows

    def leverages(solver: Solver) -> Floats:
        return np.einsum("xi,xi->i", loadings, solver.inverse_rows(loadings))

    def third_at(shift: float) -> Floats:
        return integrand.terms(bounds - shift)[THIRD].sum(axis=0)

    def absorbed(by_row: Floats) -> Floats:
        return mode.solver.solve(pattern.transposed_times(loadings, by_row))

    curvature, c = mode.curvature, leverages(mode.solver)
    bounds, third = integrand.shifted_bounds(mode.point), mode.point.third  # W′
    fourth = (third_at(_CENTRAL_STEP) - third_at(-_CENTRAL_STEP)) / (2 * _CENTRAL_STEP)  # W″
    s = pattern.times(loadings, absorbed(-c * third / 2))
    follows = np.array([-absorbed(curvature * column) for column in rows.location])
    moved, c_changes = np.empty_like(rows.location), np.empty_like(rows.location)
    for j, column in enumerate(rows.location):
        moved[j] = column + pattern.times(loadings, follows[j])
        beside = solver_for(pattern, loadings, curvature + DIFFERENCE_STEP * third * moved[j])
        c_changes[j] = (leverages(beside) - c) * third
    direct, through_c = moments(moved, curvature + c * fourth / 2 + s * third, c_changes)
    return direct + follows @ follows.T + through_c / (2 * DIFFERENCE_STEP)
