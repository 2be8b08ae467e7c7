"""Tail areas from a table, for links whose own cost a hundred nanoseconds each.

From the nearest entry, the density is integrated by Hermite's two-point rule, which uses it and two
of its derivatives at each end. The row kernel needs those anyway.
"""

import numpy as np

from clmpy.numerics.arrays import Floats
from clmpy.numerics.compiled import MATRIX, OUT_MATRIX, VECTOR, kernel

_PER_UNIT, _SIDE = 64, 640
# The lower side first. It starts just below zero, where the tail is still F.
GRID = np.concatenate([-np.arange(_SIDE) / _PER_UNIT - 1e-300, np.arange(_SIDE) / _PER_UNIT])


@kernel(VECTOR, MATRIX, OUT_MATRIX)
def fill_tails(t: Floats, table: Floats, rows: Floats) -> None:
    """Fill in the first of the four rows of `Link.tails`; NaN where the table cannot serve."""
    for i in range(t.size):
        rows[0, i] = np.nan
        if np.isinf(t[i]):
            rows[0, i] = rows[1, i] = rows[2, i] = rows[3, i] = 0
        elif abs(t[i]) * _PER_UNIT < _SIDE - 1:
            steps = int(abs(t[i]) * _PER_UNIT + 0.5)
            k, side = (steps, -1.0) if t[i] < 0 else (steps + _SIDE, 1.0)
            h = t[i] - side * steps / _PER_UNIT
            f0, f1 = table[1, k], rows[1, i]
            if f0 > 1e-200 and h * h * (table[2, k] ** 2 + abs(table[3, k])) < 0.004:
                slopes = f0 * table[2, k] - f1 * rows[2, i]
                bends = f0 * table[3, k] + f1 * rows[3, i]
                rows[0, i] = table[0, k] - side * h * (
                    (f0 + f1) / 2 + h * (slopes + h * bends / 12) / 10
                )
