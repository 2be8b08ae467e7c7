"""The information of the marginal likelihood, as far as it has a closed form."""

from dataclasses import replace

import numpy as np

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.conditional import Conditional
from clmpy.likelihood.row_kernel import THIRD
from clmpy.mixed.modes import Integrand, Mode
from clmpy.mixed.solver import Solver, solver_for
from clmpy.numerics.arrays import Floats
from clmpy.numerics.information import dense
from clmpy.numerics.objective import DIFFERENCE_STEP
from clmpy.numerics.products import moments

_CENTRAL_STEP = 1e-4  # in a row's location, for its fourth derivative


def average_information(integrand: Integrand, mode: Mode) -> Floats:
    """Return a cheap approximation to the information, from which the optimizer starts.

    It is the curvature of the integrand at its mode, with H held fixed. Each entry of Λ enters as
    one more location column, its working variate (Ȧb + AȦ′g) / √2. That yields the average of
    observed and expected information (Gilmour, Thompson and Cullis 1995).
    """
    model, rows, pattern, point = integrand.model, integrand.rows, integrand.pattern, mode.point
    row, column = model.cov_entries
    scores = pattern.transposed_times(np.ascontiguousarray(rows.effects), mode.slope)
    variates = rows.effects[row] * point.b[pattern.column[column]]
    variates += integrand.loadings[column] * scores[pattern.column[row]]

    layout = model.layout
    order = np.r_[: layout.scale.start, layout.random, layout.scale.start : layout.random.start]
    wide = replace(model, n_location=model.n_location + row.size, blocks=())
    rows = replace(rows, location=np.vstack([rows.location, variates * 0.5**0.5]))
    given = Conditional(
        wide, rows, integrand.x[order], point.bounds, integrand.inv_scale, point.terms
    )
    back = np.argsort(order)
    return profiled_information(given, integrand, mode.solver)[back][:, back]


def profiled_information(given: Conditional, integrand: Integrand, solver: Solver) -> Floats:
    """Return the rows' information less what the random effects absorb: a Schur complement."""
    pattern, by_row = integrand.pattern, given.row_gradient(1)
    coupling = sum(
        chain.gradient_by_group(given.model, given.rows, by_row, column, pattern.size, loading)
        for column, loading in zip(pattern.column, integrand.loadings, strict=True)
    )
    absorbed = solver.inverse_form(np.ascontiguousarray(np.transpose(coupling)))
    return dense(given.information()) - absorbed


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
        return integrand.terms(mode.point.bounds - shift)[THIRD].sum(axis=0)

    def absorbed(by_row: Floats) -> Floats:
        return mode.solver.solve(pattern.transposed_times(loadings, by_row))

    curvature, c = mode.curvature, leverages(mode.solver)
    third = mode.point.terms[THIRD].sum(axis=0)  # W′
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
