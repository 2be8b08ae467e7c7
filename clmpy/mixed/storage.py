"""Where the entries of H are stored: worked out once, and refilled at every step.

One flat array holds the lower triangle. First come the columns of the nested chain, each with
its non-zero rows only, then the crossed block in full, column by column.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from clmpy.errors import ClmError
from clmpy.mixed.grouping import Grouping
from clmpy.numerics.arrays import Codes, Floats, Indices
from clmpy.numerics.compiled import (
    CODE_MATRIX,
    OUT_MATRIX,
    OUT_VECTOR,
    POSITIONS,
    STRIDED_CODES,
    STRIDED_MATRIX,
    VECTOR,
    kernel,
    unsigned,
)

MAX_DENSE = 15_000  # effects in the dense block
_BLAS_ADVANTAGE = 25  # products that BLAS does in the time of one scattered update
_ADDRESSES = CODE_MATRIX, STRIDED_CODES, STRIDED_CODES, POSITIONS


class Storage:
    """The structure of H's Cholesky factor, for the effects of a `Pattern`.

    Attributes
    ----------
    diagonal : the position of each column's diagonal entry, and then the end of the array
    row_of : the row of each entry in the sparse columns
    border : where the sparse columns reach into the crossed block, if BLAS should handle that:
        positions in the array, and flat positions in an (n_sparse, n_dense) matrix
    """

    def __init__(
        self,
        column: Codes,
        span: Mapping[int, slice],
        effects_of: Sequence[list[int]],
        grouping: Grouping,
    ) -> None:
        order, self._column = grouping.chain + grouping.crossed, column
        self.n_sparse = span[grouping.chain[-1]].stop
        self.n_dense = span[order[-1]].stop - self.n_sparse
        if self.n_dense > MAX_DENSE:
            raise ClmError(
                f"Apart from the largest grouping factor, the crossed factors have "
                f"{self.n_dense:,} random effects, for which the exact solver would need "
                f"{3 * 8e-9 * self.n_dense**2:,.0f} GB; its limit is {MAX_DENSE:,}. Leave "
                "Control(solver=) at 'auto', drop a random slope or a factor, or fit fewer groups."
            )
        width = {f: len(effects_of[f]) for f in order}
        first = {f: column[effects_of[f][0]] for f in order}
        local = {f: (first[f] - span[f].start) // width[f] for f in order if len(order) > 1}

        # offsets[pair][i]: how far below f's diagonal block the block of a later g lies, for row i.
        offsets, entries, lengths = [], [], []
        for k, f in enumerate(order):
            length = np.full((span[f].stop - span[f].start) // width[f], width[f])
            for g in order[k:]:
                if g != f and f in grouping.crossed:
                    offsets.append(first[g] - first[f])
                elif g != f:
                    rank, count = _rank_within(local[f], local[g], length.size)
                    offsets.append(length[local[f]] + rank * width[g])
                    length = length + count * width[g]
                entries += [
                    (x, y, len(offsets) - 1 if g != f else -1, b - a)
                    for a, x in enumerate(effects_of[f])
                    for b, y in enumerate(effects_of[g])
                    if g != f or b >= a
                ]
            if f in grouping.chain:
                lengths.append((length[:, None] - np.arange(width[f])).ravel())
        lengths += [np.full(self.n_dense, self.n_dense + 1)]
        self.diagonal = np.concatenate([[0], *lengths]).cumsum()
        self._offsets = np.array(offsets, dtype=np.int32).reshape(-1, column.shape[1])
        self._entries = np.array(entries, dtype=np.int32)
        self.n_stored = int(self.diagonal[self.n_sparse]) + self.n_dense**2
        self.row_of = np.empty(self.diagonal[self.n_sparse], dtype=np.int32)
        for x, y, pair, lag in entries:
            if column[x, 0] < self.n_sparse:
                below = lag if pair < 0 else offsets[pair] + lag
                self.row_of[self.diagonal[column[x]] + below] = column[y]
        self.border = self._dense_border() if self.n_dense else None

    def add_rows(self, loadings: Floats, weights: Floats, part: slice, values: Floats) -> None:
        """Add some rows' share of A′WA to the stored entries."""
        _assemble(*self._addresses(part), loadings[:, part], weights[part], values)

    def project(self, values: Floats, loadings: Floats, part: slice) -> Floats:
        """Return C aᵢ at some rows' own effects, for a symmetric C stored like H."""
        own = loadings[:, part]
        _project(*self._addresses(part), values, own, out := np.zeros(own.shape))
        return out

    def gram(self, lines: Floats) -> Floats:
        """Return the stored entries of lines′ lines, where there is no crossed block."""
        return np.einsum("ks,ks->s", lines[:, self.row_of], lines.repeat(np.diff(self.diagonal), 1))

    def dense_block(self, values: Floats) -> Floats:
        """View the crossed block in the order that LAPACK wants."""
        return values[self.row_of.size :].reshape(self.n_dense, self.n_dense).T

    def _addresses(self, part: slice) -> tuple[Codes, Codes, Codes, Indices]:
        return self._entries, self._column[:, part], self._offsets[:, part], self.diagonal

    def _dense_border(self) -> tuple[Indices, Indices] | None:
        positions = np.flatnonzero(self.row_of >= self.n_sparse)
        columns = np.searchsorted(self.diagonal, positions, side="right") - 1
        scattered = np.square(np.bincount(columns), dtype=float).sum()
        if self.n_sparse * self.n_dense**2 > _BLAS_ADVANTAGE * scattered:
            return None
        return positions, columns * self.n_dense + (self.row_of[positions] - self.n_sparse)


def _rank_within(owner: Codes, other: Codes, n_owners: int) -> tuple[Indices, Indices]:
    """Number, within each owner, the other factor's groups that it meets; count them too."""
    stride = other.max() + 1
    pairs, pair_of_row = np.unique(owner * np.int64(stride) + other, return_inverse=True)
    count = np.bincount(pairs // stride, minlength=n_owners)
    return pair_of_row - (count.cumsum() - count)[owner], count


@kernel(*_ADDRESSES, STRIDED_MATRIX, VECTOR, OUT_VECTOR)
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
            below = lag if pair < 0 else offsets[pair, i] + lag
            slot = unsigned(diagonal[unsigned(column[x, i])] + below)
            values[slot] += loadings[x, i] * loadings[y, i] * curvature[i]


@kernel(*_ADDRESSES, VECTOR, STRIDED_MATRIX, OUT_MATRIX)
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
            below = lag if pair < 0 else offsets[pair, i] + lag
            entry = values[unsigned(diagonal[unsigned(column[x, i])] + below)]
            out[x, i] += entry * loadings[y, i]
            if x != y:
                out[y, i] += entry * loadings[x, i]
