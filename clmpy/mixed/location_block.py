"""Laplace's information among the location parameters, without an evaluation for each of them.

As β moves, the mode follows by B = -H⁻¹A′WX, and the rows' locations by X̃ = X + AB. With primes
for derivatives in a row's location, and c and s as in `follow_mode`, the information is

    X̃′ diag(W + ½ c W″ + s W′) X̃  +  B′B  +  ½ (W′X̃)′ ∂c/∂β
"""

import numpy as np

from clmpy.likelihood.row_kernel import THIRD
from clmpy.mixed.cholesky import Factor
from clmpy.mixed.modes import Integrand, Mode
from clmpy.numerics.arrays import Floats
from clmpy.numerics.moments import moments

_SHIFT, _NUDGE = 1e-4, 1e-6


def location_information(integrand: Integrand, mode: Mode) -> Floats:
    """Give a batch's share of the block."""
    pattern, loadings, rows = integrand.pattern, integrand.loadings, integrand.rows

    def leverages(factor: Factor) -> Floats:
        return np.einsum("xi,xi->i", loadings, pattern.project(factor.inverse(), loadings))

    def bend_at(shift: float) -> Floats:
        arguments = integrand.free, mode.point.bounds - shift, integrand.precision, rows.weights
        return integrand.model.family.terms(*arguments)[THIRD].sum(axis=0)

    def absorbed(by_row: Floats) -> Floats:
        return mode.factor.solve(pattern.transposed_times(loadings, by_row))

    curvature, bend, c = mode.curvature, mode.point.terms[THIRD].sum(axis=0), leverages(mode.factor)
    twist = (bend_at(_SHIFT) - bend_at(-_SHIFT)) / (2 * _SHIFT)
    s = pattern.times(loadings, absorbed(-c * bend / 2))
    follows = np.array([-absorbed(curvature * column) for column in rows.location])
    moved, leverage_slopes = np.empty_like(rows.location), np.empty_like(rows.location)
    for j, column in enumerate(rows.location):
        moved[j] = column + pattern.times(loadings, follows[j])
        nudged = Factor(pattern, pattern.assemble(loadings, curvature + _NUDGE * bend * moved[j]))
        leverage_slopes[j] = (leverages(nudged) - c) * bend
    direct, through_c = moments(moved, curvature + c * twist / 2 + s * bend, leverage_slopes)
    return direct + follows @ follows.T + through_c / (2 * _NUDGE)
