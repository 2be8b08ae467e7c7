"""Laplace's approximation, and the exact gradient of any rule that is centred at the mode."""

from typing import NamedTuple

import numpy as np

from clmpy.likelihood.bounds import RowGradient
from clmpy.likelihood.conditional import Conditional
from clmpy.likelihood.row_kernel import THIRD
from clmpy.mixed.modes import Integral, Integrand, Mode
from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.compiled import CODE_MATRIX, MATRIX, OUT_MATRIX, VECTOR, kernel, unsigned


class Partials(NamedTuple):
    """A log-integral's partial derivatives, with the mode and H taken as independent variables."""

    direct: Integral  # the value, and the derivatives with both held fixed
    by_mode: Floats  # (size,)
    projected: Floats  # (Q, n): C aᵢ, where C = -2 ∂value/∂H


def laplace(integrand: Integrand, mode: Mode) -> Integral:
    """Return log f(b) - ½ log|H| at the mode b of the integrand f, with its exact gradient."""
    rows = integrand.conditional(mode.point)
    # `total_derivatives` adds residual′step, of which the integrand itself gains only half.
    value = mode.point.value - (mode.solver.log_determinant + mode.residual @ mode.step) / 2
    by_loading = mode.slope * mode.point.b[integrand.pattern.column]
    direct = Integral(value, rows.row_gradient(), by_loading)
    partials = Partials(direct, mode.residual, mode.solver.inverse_rows(integrand.loadings))
    return total_derivatives(integrand, mode, rows, partials)


def total_derivatives(
    integrand: Integrand, mode: Mode, rows: Conditional, partials: Partials
) -> Integral:
    """Add what the parameters do through the mode and through H, by implicit differentiation.

    With C = -2 ∂value/∂H, which is H⁻¹ for Laplace,

        cᵢ = aᵢ′C aᵢ    tᵢ = -½ cᵢ ∂Wᵢ/∂shift    v = H⁻¹(A′t + ∂value/∂b)    s = A v

    and a parameter gains Σ sᵢ ∂gᵢ - ½ cᵢ ∂Wᵢ. The partials' `by_loading` is overwritten.
    """
    pattern, loadings = integrand.pattern, integrand.loadings
    direct, by_mode, projected = partials
    half_c = np.einsum("xi,xi->i", loadings, projected) / 2
    t = -half_c * (rows.terms[THIRD.start] + rows.terms[THIRD.start + 1])
    by_mode = pattern.transposed_times(loadings, t) + by_mode
    v = mode.solver.solve(by_mode)
    s = pattern.times(loadings, v)
    orders = direct.by_row, rows.row_gradient(1), rows.row_gradient(2)
    by_row = RowGradient(
        *(
            own - s * one + half_c * two if own.size else own
            for own, one, two in zip(*orders, strict=True)
        )
    )
    _add_through_loadings(
        pattern.column,
        mode.point.b,
        v,
        t,
        s,
        mode.slope,
        mode.curvature,
        projected,
        direct.by_loading,
    )
    return Integral(direct.value + float(by_mode @ mode.step), by_row, direct.by_loading)


@kernel(CODE_MATRIX, *[VECTOR] * 6, MATRIX, OUT_MATRIX)
def _add_through_loadings(
    column: Codes,
    b: Floats,
    v: Floats,
    t: Floats,
    s: Floats,
    slope: Floats,
    curvature: Floats,
    projected: Floats,
    out: Floats,
) -> None:
    for x in range(len(column)):
        for i in range(s.size):
            j = unsigned(column[x, i])
            out[x, i] += (
                t[i] * b[j] + slope[i] * v[j] - curvature[i] * (s[i] * b[j] + projected[x, i])
            )
