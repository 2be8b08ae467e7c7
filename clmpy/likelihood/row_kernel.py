"""The one row kernel: log P(lower < error ≤ upper) and its derivatives, to third order.

Care for the tails and the guessing mixture live here and nowhere else.
"""

import numpy as np

from clmpy.links.base import NO_LIFT, Link
from clmpy.numerics.arrays import Floats
from clmpy.numerics.compiled import FLOAT, MATRIX, OUT_MATRIX, VECTOR, kernel
from clmpy.numerics.elementary import log

# The lines of the kernel's result, all weighted. ℓ is the log-probability, B is either bound
# (upper first), and D = ∂/∂upper + ∂/∂lower moves both: a shift in location is -D.
LOG_P = 0  # ℓ
FIRST = slice(1, 3)  # ∂ℓ/∂B
SECOND = slice(3, 5)  # ∂(Dℓ)/∂B
CROSS = 5  # ∂²ℓ/∂upper ∂lower
THIRD = slice(6, 8)  # ∂(D²ℓ)/∂B

_UNDERFLOW = 1e-250  # a smaller probability is computed again, on a shifted exponent
_UNIT = np.empty(0)  # tells the kernel that every row's scale is 1


def row_terms(
    link: Link,
    bounds: Floats,
    inv_scale: Floats | None,
    weights: Floats,
    guessing: float = 0.0,
    n_choices: int = 1,
    work: tuple[Floats, Floats] | None = None,
) -> Floats:
    """Return the (8, n) terms for (2, n) bounds, which `inv_scale`, 1 / sd, standardises.

    Bounds in the wrong order give a log-probability of -inf. `work` is the array for the result,
    which may have only the three lines up to FIRST, and an (8, n) one for the link's tails.
    """
    standard = bounds if inv_scale is None else bounds * inv_scale
    inv_scale = _UNIT if inv_scale is None else inv_scale
    out, spare = work or np.empty((2, 8, weights.size))
    link.write_tails(standard.ravel(), NO_LIFT, tails := spare.reshape(4, -1))
    if _interval(standard, tails, inv_scale, weights, 1 - guessing, guessing / n_choices, out):
        lost = np.flatnonzero(out[LOG_P] == -np.inf)
        inv_scale = inv_scale[lost] if inv_scale.size else inv_scale
        lifted = _lifted(link, standard.take(lost, axis=1), inv_scale, weights[lost])
        out[:, lost] = lifted[: len(out)]
    return out


def _lifted(link: Link, standard: Floats, inv_scale: Floats, weights: Floats) -> Floats:
    """Redo rows whose probability underflowed, on a scale where their density is about one."""
    lift = -np.where(np.isinf(standard), -np.inf, link.log_pdf(standard)).max(axis=0)
    lift[~(lift > 300)] = 0  # not a far tail: the bounds have met or crossed
    out = np.empty((8, weights.size))
    tails = link.tails(standard.ravel(), np.tile(lift, 2))
    _interval(standard, tails, inv_scale, weights, 1.0, 0.0, out)
    out[LOG_P] -= weights * lift
    return out


@kernel(MATRIX, MATRIX, VECTOR, VECTOR, FLOAT, FLOAT, OUT_MATRIX)
def _interval(
    t: Floats,
    tails: Floats,
    inv_scale: Floats,
    weights: Floats,
    keep: float,
    floor: float,
    out: Floats,
) -> int:
    """Fill `out` for the probability keep × p + floor, and count the rows where that fails."""
    n = weights.size
    tail_u, density_u, slope_u, curvature_u = tails[0, :n], tails[1, :n], tails[2, :n], tails[3, :n]
    tail_l, density_l, slope_l, curvature_l = tails[0, n:], tails[1, n:], tails[2, n:], tails[3, n:]
    lost = 0
    for i in range(n):
        upper, lower, w = t[0, i], t[1, i], weights[i]
        # F(upper) - F(lower), with the ones cancelled before the tails are added.
        p = (1.0 if (upper >= 0) & (lower < 0) else 0.0) + (
            (tail_u[i] if upper < 0 else -tail_u[i]) - (tail_l[i] if lower < 0 else -tail_l[i])
        )
        p = keep * p + floor
        sound = (p > _UNDERFLOW) & (upper >= lower)
        lost += not sound
        unit = inv_scale[i] if inv_scale.size else 1.0
        ratio = keep * unit / p
        first_u, first_l = density_u[i] * ratio, -density_l[i] * ratio
        out[0, i] = w * log(p) if sound else -np.inf
        out[1, i], out[2, i] = w * first_u, w * first_l
        if len(out) > 3:
            moment1 = first_u + first_l
            second_u = first_u * (slope_u[i] * unit - moment1)
            second_l = first_l * (slope_l[i] * unit - moment1)
            moment2 = second_u + second_l + moment1 * moment1
            out[3, i], out[4, i] = w * second_u, w * second_l
            out[5, i] = -w * first_u * first_l
            out[6, i] = w * (
                first_u * (curvature_u[i] * unit * unit - moment2) - 2 * moment1 * second_u
            )
            out[7, i] = w * (
                first_l * (curvature_l[i] * unit * unit - moment2) - 2 * moment1 * second_l
            )
    return lost
