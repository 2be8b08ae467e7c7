"""Finding aliased columns, and making the others orthonormal so that units cost no digits."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from clmpy.numerics.arrays import Floats, Mask
from clmpy.numerics.products import moments
from clmpy.numerics.threads import BATCH_ROWS, even_slices, map_batches

_ALIASED = 1e-7  # of a centred column's length, as is usual for linear models

Reduction = Callable[[Sequence[Floats], Floats], Floats]  # of a batch's columns and weights


@dataclass(frozen=True)
class Whitening:
    """white = forward @ columns, and columns = backward′ @ white.

    Both are (kept, all). `forward` is triangular and ignores the aliased columns.
    """

    forward: Floats
    backward: Floats
    kept: Mask
    identity: bool = False

    @classmethod
    def none(cls, size: int) -> "Whitening":
        """Leave the columns as they are."""
        return cls(eye := np.eye(size), eye, np.ones(size, dtype=bool), identity=True)

    @classmethod
    def from_factor(cls, factor: Floats, kept: Mask) -> "Whitening":
        """Build from R in the QR decomposition of the columns."""
        forward = np.zeros_like(factor)
        if factor.size:
            forward[:, kept] = lapack.dtrtri(factor[:, kept])[0].T
        return cls(forward, factor, kept)


def whiten(
    parts: Sequence[Floats], weights: Floats, constant: bool, always: bool, threads: int | None
) -> Whitening:
    """Whiten the stacked (k, n) parts; see `whiten_batches`."""

    def over_batches(function: Reduction) -> list[Floats]:
        def share(rows: slice) -> Floats:
            return function([part[:, rows] for part in parts], weights[rows])

        return map_batches(share, even_slices(weights.size, BATCH_ROWS), threads)

    return whiten_batches(over_batches, sum(map(len, parts)), weights.sum(), constant, always)


def whiten_batches(
    over_batches: Callable[[Reduction], list[Floats]],
    size: int,
    total: float,
    constant: bool,
    always: bool,
) -> Whitening:
    """Whiten `size` columns from left to right; of aliased columns, the later goes.

    `over_batches` applies a function to the columns and weights of each batch of rows, whose
    weights sum to `total` in all. With `constant`, the first column is all ones. Columns that are
    already well scaled are left alone unless `always`, which spares a copy of the data.
    """
    if size == constant:
        return Whitening.none(size)
    gram = functools.reduce(np.add, over_batches(_gram)) / total
    factor, failed = lapack.dpotrf(gram)
    squares = np.diagonal(gram)
    low, high = squares.min(), squares.max()
    # Cholesky's factor of the cross-products serves unless they overflow or are nearly singular.
    if not failed and 1e-200 < low <= high < 1e200:
        tolerance = (factor.diagonal() ** 2 / squares).min()  # 1 - R² on the earlier columns
        if not always and tolerance > 1e-3 and 1e-4 < low <= high < 1e4:
            return Whitening.none(size)
        if tolerance > 1e-9:
            return Whitening.from_factor(factor, np.ones(size, dtype=bool))

    # Squares would lose half the digits here, so centre the columns and use QR by batch (TSQR).
    centre = gram[0].copy() if constant else np.zeros(size)
    centre[0] = 0
    triangles = over_batches(functools.partial(_centred_triangle, centre, total))
    factor, kept = _left_to_right(_triangle(np.vstack(triangles)), centre)
    return Whitening.from_factor(
        factor + np.outer(factor[:, 0], centre) if constant else factor, kept
    )


def _gram(parts: Sequence[Floats], weights: Floats) -> Floats:
    """Return the weighted cross-products without copying the last part, which is the widest."""
    last = parts[-1]
    head = np.concatenate([last[:0], *parts[:-1]])
    k, gram = len(head), np.empty((len(head) + len(last),) * 2)
    gram[k:, k:], gram[:k, k:] = moments(last, weights, head * weights)
    gram[:k, :k], gram[k:, :k] = moments(head, weights, head[:0])[0], gram[:k, k:].T
    return gram


def _centred_triangle(
    centre: Floats, total: float, parts: Sequence[Floats], weights: Floats
) -> Floats:
    return _triangle(((np.concatenate(parts) - centre[:, None]) * np.sqrt(weights / total)).T)


def _triangle(matrix: Floats) -> Floats:
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def _left_to_right(columns: Floats, centre: Floats) -> tuple[Floats, Mask]:
    """Gram-Schmidt, twice over, skipping each column that the earlier ones span."""
    unit = np.abs(columns).max(axis=0) + 1e-300
    columns = columns / unit
    basis = np.zeros((columns.shape[1], len(columns)))
    kept, rank = np.zeros(columns.shape[1], dtype=bool), 0
    for j, column in enumerate(columns.T):
        rest = column - (basis[:rank] @ column) @ basis[:rank]
        rest -= (basis[:rank] @ rest) @ basis[:rank]
        length = np.linalg.norm(rest)
        rounding = 1e-13 * abs(centre[j])  # what storing the column before centring has cost
        if length * unit[j] > _ALIASED * np.linalg.norm(column) * unit[j] + rounding:
            basis[rank], kept[j] = rest / length, True
            rank += 1
    factor = basis[:rank] @ columns * unit
    factor[:, kept] = np.triu(factor[:, kept])
    return factor, kept
