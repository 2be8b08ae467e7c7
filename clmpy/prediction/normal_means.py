"""A link's values, averaged over a normal shift."""

import math
from typing import NamedTuple

import numpy as np

from clmpy.links.base import NO_LIFT, Link
from clmpy.numerics.arrays import Floats
from clmpy.numerics.compiled import FLOAT, MATRIX, OUT_MATRIX, VECTOR, kernel


class Means(NamedTuple):
    """Means over the normal shift u of functions of the standardised bound t, as (n_cuts, n)."""

    tail: Floats  # F(t) - [t ≥ 0], which keeps the digits of either tail
    upper: Floats  # [t ≥ 0]
    density: Floats  # f(t)
    by_shift: Floats  # f(t) u


def normal_means(link: Link, bounds: Floats, spread: Floats | None) -> Means:
    """Average over t = bounds - u × spread. With no spread, there is the one node u = 0."""
    sums, total = np.zeros((4, bounds.size)), 0.0
    for u in [0.0] if spread is None else _nodes(float(spread.max())):
        t, weight = (
            (bounds if spread is None else bounds - u * spread).ravel(),
            math.exp(-u * u / 2),
        )
        _add_node(t, link.tails(t, NO_LIFT), u, weight, sums)
        total += weight
    if spread is not None:
        sums /= total
    return Means(*sums.reshape(4, *bounds.shape))


def _nodes(spread: float) -> list[float]:
    """Give a trapezoid rule fine enough for a link that is `spread` times narrower than u."""
    return np.linspace(-7, 7, 1 + 2 * int(np.clip(18 * spread, 10, 2000))).tolist()


@kernel(VECTOR, MATRIX, FLOAT, FLOAT, OUT_MATRIX)
def _add_node(t: Floats, tails: Floats, u: float, weight: float, sums: Floats) -> None:
    for i in range(t.size):
        sums[0, i] += (-weight if t[i] >= 0 else weight) * tails[0, i]
    for i in range(t.size):
        sums[1, i] += weight if t[i] >= 0 else 0.0
    for line, factor in ((2, weight), (3, weight * u)):
        for i in range(t.size):
            sums[line, i] += factor * tails[1, i]
