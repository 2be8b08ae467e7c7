"""Products with long, thin design matrices, which hold one column to a line."""

import numpy as np

from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.compiled import (
    CODES,
    OUT_MATRIX,
    OUT_STRIDED_MATRIX,
    OUT_VECTOR,
    STRIDED_MATRIX,
    VECTOR,
    kernel,
    unsigned,
)

_BLOCK = 512  # rows copied into cache at a time


@kernel(CODES, STRIDED_MATRIX, STRIDED_MATRIX, OUT_VECTOR)
def gather(codes: Codes, columns: Floats, table: Floats, out: Floats) -> None:
    """Add Σⱼ columns[j, i] table[codes[i], j] to out[i]."""
    for j in range(columns.shape[0]):
        for i in range(codes.size):
            out[i] += columns[j, i] * table[unsigned(codes[i]), j]


@kernel(CODES, STRIDED_MATRIX, VECTOR, OUT_STRIDED_MATRIX)
def scatter(codes: Codes, columns: Floats, values: Floats, table: Floats) -> None:
    """Add columns[j, i] values[i] to table[codes[i], j]: the transpose of `gather`."""
    for i in range(codes.size):
        code, value = unsigned(codes[i]), values[i]
        for j in range(columns.shape[0]):
            table[code, j] += columns[j, i] * value


def moments(columns: Floats, weights: Floats, others: Floats) -> tuple[Floats, Floats]:
    """Return (columns × weights) @ columns′ and others @ columns′, reading the columns once.

    BLAS takes over twice as long on these shapes: it has no weights, and it repacks its operands.
    """
    k, extra = len(columns), len(others)
    out = np.zeros((extra + k + 2, k + 2))  # with room for the last tiles to overhang
    _moments(columns, weights, others, out)
    return out[extra : extra + k, :k], out[:extra, :k]


@kernel(STRIDED_MATRIX, VECTOR, STRIDED_MATRIX, OUT_MATRIX, reorder_sums=True)
def _moments(columns: Floats, weights: Floats, others: Floats, out: Floats) -> None:
    k, extra = len(columns), len(others)
    width = min(weights.size, _BLOCK) + 8  # an odd stride keeps lines out of one cache set
    left, right = np.zeros((out.shape[0], width)), np.zeros((out.shape[1], width))
    for start in range(0, weights.size, _BLOCK):
        w = weights[start : start + _BLOCK]
        for j in range(extra):
            line = np.ascontiguousarray(others[j, start : start + _BLOCK])  # a view, not a copy
            for i in range(w.size):
                left[j, i] = line[i]
        for j in range(k):
            line = np.ascontiguousarray(columns[j, start : start + _BLOCK])
            for i in range(w.size):
                left[extra + j, i], right[j, i] = line[i] * w[i], line[i]
        # Tiles of 3 × 3 sums stay in registers. Those above the diagonal are skipped.
        for a in range(0, extra + k, 3):
            for b in range(0, k if a < extra else min(k, a - extra + 3), 3):
                s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = 0.0
                for i in range(w.size):
                    a0, a1, a2 = left[a, i], left[a + 1, i], left[a + 2, i]
                    b0, b1, b2 = right[b, i], right[b + 1, i], right[b + 2, i]
                    s00, s01, s02 = s00 + a0 * b0, s01 + a0 * b1, s02 + a0 * b2
                    s10, s11, s12 = s10 + a1 * b0, s11 + a1 * b1, s12 + a1 * b2
                    s20, s21, s22 = s20 + a2 * b0, s21 + a2 * b1, s22 + a2 * b2
                for t, total in enumerate((s00, s01, s02, s10, s11, s12, s20, s21, s22)):
                    out[a + t // 3, b + t % 3] += total
    for a in range(k):
        for b in range(a):
            out[extra + b, a] = out[extra + a, b]
