"""Laplace's approximation, and how any rule centred at the mode moves with the parameters."""

from typing import NamedTuple

import numpy as np

from clmpy.likelihood.bounds import Slopes
from clmpy.likelihood.conditional import Conditional
from clmpy.likelihood.row_kernel import THIRD
from clmpy.mixed.modes import Integrand, Mode
from clmpy.numerics.arrays import Floats


class Integral(NamedTuple):
    """A log-integral, and its derivatives with the mode and the factor L held still."""

    value: float
    slopes: Slopes
    by_loading: Floats  # (Q, n)
    by_mode: Floats
    against_factor: Floats | None  # minus the derivative in L, leaving out that of -log|L|


def laplace(integrand: Integrand, mode: Mode, rows: Conditional) -> Integral:
    """Approximate the integrand by the normal curve at its mode."""
    # `follow_mode` adds residual′step, of which the integrand itself gains only half.
    value = mode.point.value - np.log(mode.factor.pivots).sum() - mode.residual @ mode.step / 2
    by_loading = mode.slope * mode.point.b[integrand.pattern.column]
    return Integral(value, rows.slopes(), by_loading, mode.residual, None)


def follow_mode(
    integrand: Integrand, mode: Mode, rows: Conditional, held: Integral
) -> tuple[float, Slopes, Floats]:
    """Add what the parameters do through the mode and through H, making the gradient exact.

    With C = -2 ∂value/∂H, which is H⁻¹ for Laplace,

        cᵢ = aᵢ′C aᵢ    tᵢ = -½ cᵢ ∂Wᵢ/∂shift    v = H⁻¹(A′t + ∂value/∂b)    s = A v

    and a parameter gains Σ sᵢ ∂gᵢ - ½ cᵢ ∂Wᵢ. Gives the value, the slopes and ∂/∂A.
    """
    pattern, loadings = integrand.pattern, integrand.loadings
    projected = pattern.project(mode.factor.inverse(held.against_factor), loadings)
    half_c = np.einsum("xi,xi->i", loadings, projected) / 2
    t = -half_c * (rows.terms[THIRD.start] + rows.terms[THIRD.start + 1])
    by_mode = pattern.transposed_times(loadings, t) + held.by_mode
    v = mode.factor.solve(by_mode)
    s = pattern.times(loadings, v)
    slopes = Slopes(
        *(
            direct - s * first + half_c * second if direct.size else direct
            for direct, first, second in zip(
                held.slopes, rows.slopes(1), rows.slopes(2), strict=True
            )
        )
    )
    by_loading = (
        held.by_loading
        + (t - mode.curvature * s) * mode.point.b[pattern.column]
        + mode.slope * v[pattern.column]
        - mode.curvature * projected
    )
    return held.value + float(by_mode @ mode.step), slopes, by_loading
