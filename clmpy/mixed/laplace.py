"""Laplace's approximation, and the exact gradient of any rule that is centred at the mode."""

from typing import NamedTuple

import numpy as np

from clmpy.likelihood.bounds import RowGradient
from clmpy.mixed.modes import Integral, Integrand, Mode
from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.compiled import (
    BOOL,
    MATRIX,
    OUT_STRIDED_MATRIX,
    STRIDED_CODES,
    STRIDED_MATRIX,
    VECTOR,
    kernel,
    unsigned,
)


class Partials(NamedTuple):
    """A log-integral's partial derivatives, with the mode and H taken as independent variables."""

    direct: Integral  # the value, and the derivatives with both held fixed
    by_mode: Floats  # (size,)
    projected: Floats  # (Q, n): C aᵢ, where C = -2 ∂value/∂H


def laplace(integrand: Integrand, mode: Mode) -> Integral:
    """Return log f(b) - ½ log|H| at the mode b of the integrand f, with its exact gradient."""
    model, n = integrand.model, len(integrand.rows)
    # `total_derivatives` adds residual′step, of which the integrand itself gains only half.
    value = mode.point.value - (mode.solver.log_determinant + mode.residual @ mode.step) / 2
    projected = mode.solver.inverse_rows(integrand.loadings)
    by_family, by_scale = np.zeros((model.family.n_free, n)), np.zeros(n if model.n_scale else 0)
    direct = Integral(value, RowGradient(np.empty((2, n)), by_scale, by_family), projected)
    return total_derivatives(integrand, mode, Partials(direct, mode.residual, projected), True)


def total_derivatives(
    integrand: Integrand, mode: Mode, partials: Partials, at_mode: bool = False
) -> Integral:
    """Add what the parameters do through the mode and through H, by implicit differentiation.

    With C = -2 ∂value/∂H, which is H⁻¹ for Laplace,

        cᵢ = aᵢ′C aᵢ    tᵢ = -½ cᵢ ∂Wᵢ/∂shift    v = H⁻¹(A′t + ∂value/∂b)    s = A v

    and a parameter gains Σ sᵢ ∂gᵢ - ½ cᵢ ∂Wᵢ, which is added to the direct derivatives in place.
    With `at_mode`, those are taken to be the integrand's own, and their arrays only lend memory.
    """
    pattern, loadings, point = integrand.pattern, integrand.loadings, mode.point
    (value, by_row, by_loading), by_mode, projected = partials

    def half_leverage(part: slice) -> Floats:
        return np.einsum("xi,xi->i", loadings[:, part], projected[:, part]) / 2

    def minus_t(part: slice) -> Floats:
        return half_leverage(part) * point.third[part]

    by_mode = by_mode - pattern.transposed_times(loadings, pattern.by_row(minus_t))
    v = mode.solver.solve(by_mode)

    def add(part: slice) -> None:
        rows, s = integrand.conditional(point, part), pattern.times(loadings, v, part)
        shared = at_mode, s, (half_c := half_leverage(part))
        _add_through_bounds(rows.terms, *shared, by_row.bounds[:, part])
        derivatives = point.slope[part], point.curvature[part], point.third[part]
        places = pattern.column[:, part], projected[:, part], by_loading[:, part]
        _add_through_loadings(point.b, v, *derivatives, *shared, *places)
        if by_row.log_scale.size or by_row.family.size:
            orders = (rows.row_gradient(order)[1:] for order in range(3))
            for total, zero, one, two in zip(by_row[1:], *orders, strict=True):
                if total.size:
                    total[..., part] += at_mode * zero - s * one + half_c * two

    pattern.over_slices(add)
    return Integral(value + float(by_mode @ mode.step), by_row, by_loading)


@kernel(MATRIX, BOOL, VECTOR, VECTOR, OUT_STRIDED_MATRIX)
def _add_through_bounds(
    terms: Floats, at_mode: bool, s: Floats, half_c: Floats, out: Floats
) -> None:
    for k in range(2):
        first, second, third, line = terms[1 + k], terms[3 + k], terms[6 + k], out[k]
        for i in range(s.size):
            line[i] = (first[i] if at_mode else line[i]) - s[i] * second[i] + half_c[i] * third[i]


@kernel(*[VECTOR] * 5, BOOL, VECTOR, VECTOR, STRIDED_CODES, STRIDED_MATRIX, OUT_STRIDED_MATRIX)
def _add_through_loadings(
    b: Floats,
    v: Floats,
    slope: Floats,
    curvature: Floats,
    third: Floats,
    at_mode: bool,
    s: Floats,
    half_c: Floats,
    column: Codes,
    projected: Floats,
    out: Floats,
) -> None:
    for x in range(len(column)):
        for i in range(s.size):
            j = unsigned(column[x, i])
            direct = slope[i] * b[j] if at_mode else out[x, i]
            with_b = half_c[i] * third[i] + curvature[i] * s[i]
            out[x, i] = direct - with_b * b[j] + slope[i] * v[j] - curvature[i] * projected[x, i]
