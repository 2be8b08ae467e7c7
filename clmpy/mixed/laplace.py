"""Laplace's approximation, and the exact gradient of any rule that is centred at the mode."""

from typing import NamedTuple

import numpy as np

from clmpy.likelihood.bounds import RowGradient
from clmpy.likelihood.conditional import Conditional
from clmpy.likelihood.row_kernel import THIRD
from clmpy.mixed.modes import Integral, Integrand, Mode
from clmpy.numerics.arrays import Floats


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

    and a parameter gains Σ sᵢ ∂gᵢ - ½ cᵢ ∂Wᵢ.
    """
    pattern, loadings = integrand.pattern, integrand.loadings
    direct, by_mode, projected = partials
    half_c = np.einsum("xi,xi->i", loadings, projected) / 2
    t = -half_c * (rows.terms[THIRD.start] + rows.terms[THIRD.start + 1])
    by_mode = pattern.transposed_times(loadings, t) + by_mode
    v = mode.solver.solve(by_mode)
    s = pattern.times(loadings, v)
    by_row = RowGradient(
        *(
            own - s * first + half_c * second if own.size else own
            for own, first, second in zip(
                direct.by_row, rows.row_gradient(1), rows.row_gradient(2), strict=True
            )
        )
    )
    by_loading = (
        direct.by_loading
        + (t - mode.curvature * s) * mode.point.b[pattern.column]
        + mode.slope * v[pattern.column]
        - mode.curvature * projected
    )
    return Integral(direct.value + float(by_mode @ mode.step), by_row, by_loading)
