"""Products with a matrix whose rows each touch one coded level: thresholds and groups."""

from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.compiled import (
    CODES,
    OUT_STRIDED_MATRIX,
    OUT_VECTOR,
    STRIDED_MATRIX,
    VECTOR,
    kernel,
    unsigned,
)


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
