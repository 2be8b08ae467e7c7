"""Where the entries of H are stored: worked out once, and refilled at every step.

One flat array holds the lower triangle. First come the columns of the nested chain, each with
its non-zero rows only, then the crossed block in full, column by column.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from clmpy.mixed.grouping import Grouping
from clmpy.numerics.arrays import Codes, Floats, Indices
from clmpy.numerics.compiled import (
    CODE_MATRIX,
    MATRIX,
    OUT_MATRIX,
    OUT_VECTOR,
    POSITIONS,
    VECTOR,
    kernel,
    unsigned,
)

_BLAS_ADVANTAGE = 25  # products that BLAS does in the time of one scattered update


class Pattern:
    """The structure of H for one batch.

    Attributes
    ----------
    column : (Q, n) the entry of b behind each effect of each row
    members : for each factor, its groups that occur in the batch
    path : the Q effects in their order of elimination
    diagonal : the position of each column's diagonal entry, and then the end of the array
    row_of : the row of each entry in the sparse columns
    border : where the sparse columns reach into the crossed block, if BLAS should handle that:
        positions in the array, and flat positions in an (n_sparse, n_dense) matrix
    """

    def __init__(self, groups: Codes, effects_of: Sequence[list[int]], grouping: Grouping) -> None:
        order = grouping.chain + grouping.crossed
        self.members, local = zip(*map(_renumber, groups), strict=True)
        width = [len(effects) for effects in effects_of]
        ends = list(accumulate((self.members[f].size * width[f] for f in order), initial=0))
        self.size, self.n_sparse = ends[-1], ends[len(grouping.chain)]
        self.n_dense = self.size - self.n_sparse
        self.span = {f: slice(*ends[k : k + 2]) for k, f in enumerate(order)}
        self.path = [effect for f in order for effect in effects_of[f]]
        first = {f: self.span[f].start + local[f] * width[f] for f in order}
        self.column = np.empty((len(self.path), groups.shape[1]), dtype=np.int32)
        for f in order:
            self.column[effects_of[f]] = first[f] + np.arange(width[f])[:, None]

        # offsets[pair][i]: how far below f's diagonal block the block of a later g lies, for row i.
        offsets, entries, lengths = [np.zeros_like(local[0])], [], []
        for k, f in enumerate(order):
            length = np.full(self.members[f].size, width[f])
            for g in order[k:]:
                if g != f and f in grouping.crossed:
                    offsets.append(first[g] - first[f])
                elif g != f:
                    rank, count = _rank_within(local[f], local[g], length.size)
                    offsets.append(length[local[f]] + rank * width[g])
                    length = length + count * width[g]
                entries += [
                    (x, y, len(offsets) - 1 if g != f else 0, b - a)
                    for a, x in enumerate(effects_of[f])
                    for b, y in enumerate(effects_of[g])
                    if g != f or b >= a
                ]
            if f in grouping.chain:
                lengths.append((length[:, None] - np.arange(width[f])).ravel())
        lengths += [np.full(self.n_dense, self.n_dense + 1)]
        self.diagonal = np.concatenate([[0], *lengths]).cumsum()
        self._offsets = np.array(offsets, dtype=np.int32)
        self._entries = np.array(entries, dtype=np.int32)
        self.n_stored = int(self.diagonal[self.n_sparse]) + self.n_dense**2
        self.row_of = np.empty(self.diagonal[self.n_sparse], dtype=np.int32)
        for x, y, pair, lag in entries:
            if self.column[x, 0] < self.n_sparse:
                self.row_of[self.diagonal[self.column[x]] + offsets[pair] + lag] = self.column[y]
        self.border = self._dense_border() if self.n_dense else None

    def times(self, loadings: Floats, b: Floats) -> Floats:
        """Return A b."""
        _times(self.column, loadings, b, out := np.zeros(loadings.shape[1]))
        return out

    def transposed_times(self, loadings: Floats, by_row: Floats) -> Floats:
        """Return A′ times a vector."""
        _transposed_times(self.column, loadings, by_row, out := np.zeros(self.size))
        return out

    def assemble(self, loadings: Floats, curvature: Floats) -> Floats:
        """Return the stored entries of H = A′WA + I."""
        values = np.zeros(self.n_stored)
        values[self.diagonal[:-1]] = 1
        _assemble(*self._addresses, loadings, curvature, values)
        return values

    def project(self, values: Floats, loadings: Floats) -> Floats:
        """Return C aᵢ at each row's own effects, for a symmetric C stored like H."""
        _project(*self._addresses, values, loadings, out := np.zeros_like(loadings))
        return out

    def dense_block(self, values: Floats) -> Floats:
        """View the crossed block in the order that LAPACK wants."""
        return values[self.row_of.size :].reshape(self.n_dense, self.n_dense).T

    @property
    def _addresses(self) -> tuple[Codes, Codes, Codes, Indices]:
        return self._entries, self.column, self._offsets, self.diagonal

    def _dense_border(self) -> tuple[Indices, Indices] | None:
        positions = np.flatnonzero(self.row_of >= self.n_sparse)
        columns = np.searchsorted(self.diagonal, positions, side="right") - 1
        scattered = np.square(np.bincount(columns), dtype=float).sum()
        if self.n_sparse * self.n_dense**2 > _BLAS_ADVANTAGE * scattered:
            return None
        return positions, columns * self.n_dense + (self.row_of[positions] - self.n_sparse)


def _renumber(codes: Codes) -> tuple[Indices, Indices]:
    """Return the codes that occur, and each row's place among them."""
    lowest = codes.min()
    occurs = np.bincount(codes - lowest) > 0
    return np.flatnonzero(occurs) + lowest, (occurs.cumsum() - 1)[codes - lowest]


def _rank_within(owner: Indices, other: Indices, n_owners: int) -> tuple[Indices, Indices]:
    """Number, within each owner, the other factor's groups that it meets; count them too."""
    stride = other.max() + 1
    pairs, pair_of_row = np.unique(owner * stride + other, return_inverse=True)
    count = np.bincount(pairs // stride, minlength=n_owners)
    return pair_of_row - (count.cumsum() - count)[owner], count


@kernel(CODE_MATRIX, MATRIX, VECTOR, OUT_VECTOR)
def _times(column: Codes, loadings: Floats, b: Floats, out: Floats) -> None:
    for x in range(column.shape[0]):
        for i in range(column.shape[1]):
            out[i] += loadings[x, i] * b[unsigned(column[x, i])]


@kernel(CODE_MATRIX, MATRIX, VECTOR, OUT_VECTOR)
def _transposed_times(column: Codes, loadings: Floats, by_row: Floats, out: Floats) -> None:
    for x in range(column.shape[0]):
        for i in range(column.shape[1]):
            out[unsigned(column[x, i])] += loadings[x, i] * by_row[i]


@kernel(CODE_MATRIX, CODE_MATRIX, CODE_MATRIX, POSITIONS, MATRIX, VECTOR, OUT_VECTOR)
def _assemble(
    entries: Codes,
    column: Codes,
    offsets: Codes,
    diagonal: Indices,
    loadings: Floats,
    curvature: Floats,
    values: Floats,
) -> None:
    for e in range(entries.shape[0]):
        x, y, pair, lag = entries[e, 0], entries[e, 1], entries[e, 2], entries[e, 3]
        for i in range(curvature.size):
            slot = unsigned(diagonal[unsigned(column[x, i])] + offsets[pair, i] + lag)
            values[slot] += loadings[x, i] * loadings[y, i] * curvature[i]


@kernel(CODE_MATRIX, CODE_MATRIX, CODE_MATRIX, POSITIONS, VECTOR, MATRIX, OUT_MATRIX)
def _project(
    entries: Codes,
    column: Codes,
    offsets: Codes,
    diagonal: Indices,
    values: Floats,
    loadings: Floats,
    out: Floats,
) -> None:
    for e in range(entries.shape[0]):
        x, y, pair, lag = entries[e, 0], entries[e, 1], entries[e, 2], entries[e, 3]
        for i in range(out.shape[1]):
            entry = values[unsigned(diagonal[unsigned(column[x, i])] + offsets[pair, i] + lag)]
            out[x, i] += entry * loadings[y, i]
            if x != y:
                out[y, i] += entry * loadings[x, i]
