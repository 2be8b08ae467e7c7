"""The Cholesky factor of H, in its `Storage`: solves, and its reverse sweep."""

import math

import numpy as np
from scipy.linalg import blas, lapack

from clmpy.mixed.pattern import Pattern
from clmpy.numerics.arrays import Codes, Floats, Indices
from clmpy.numerics.compiled import (
    BOOL,
    CODES,
    INT,
    OUT_MATRIX,
    OUT_VECTOR,
    POSITIONS,
    VECTOR,
    kernel,
    unsigned,
)


class Cholesky:
    """L, with LL′ = H: the exact `Solver`. `values` holds its entries."""

    def __init__(self, pattern: Pattern, loadings: Floats, weights: Floats) -> None:
        self.pattern, self.storage = pattern, (storage := pattern.storage)
        self.values = values = pattern.assemble(loadings, weights)
        self._structure = storage.diagonal, storage.row_of, storage.n_sparse
        self._border: Floats | None = None
        self.definite = _eliminate(*self._structure, storage.border is not None, values)
        if not (self.definite and storage.n_dense):
            return
        block = storage.dense_block(values)
        if storage.border is not None:
            self._border = np.zeros((storage.n_sparse, storage.n_dense))
            self._border.ravel()[storage.border[1]] = values[storage.border[0]]
            blas.dsyrk(-1.0, self._border.T, 1.0, block, lower=True, overwrite_c=True)
        self.definite = not lapack.dpotrf(block, lower=True, clean=False, overwrite_a=True)[1]

    @property
    def log_determinant(self) -> float:
        """See `Solver.log_determinant`."""
        logs, copies = np.log(self.values[self.storage.diagonal[:-1]]), self.pattern.copies
        return 2 * (logs.sum() if copies is None else logs @ copies)

    def solve(self, vector: Floats, rough: bool = False) -> Floats:
        """See `Solver.solve`."""
        return self.backward(self.forward(vector))

    def forward(self, vector: Floats) -> Floats:
        """Return L⁻¹ times a vector."""
        return self._half_solve(vector[None].copy())[0]

    def backward(self, vector: Floats) -> Floats:
        """Return L⁻ᵀ times a vector."""
        self._solve_dense(lines := vector[None].copy(), transposed=True)
        _backward(*self._structure, self.values, lines[0])
        return lines[0]

    def inverse_form(self, lines: Floats) -> Floats:
        """See `Solver.inverse_form`."""
        halves = self._half_solve(lines)
        return halves @ halves.T

    def inverse_rows(self, loadings: Floats) -> Floats:
        """See `Solver.inverse_rows`."""
        return self.pattern.project(self.inverse(), loadings)

    def inverse_blocks(self) -> list[Floats]:
        """See `Solver.inverse_blocks`."""
        return self.pattern.blocks(self.inverse())

    def inverse(self, seed: Floats | None = None) -> Floats:
        """Return the entries of H⁻¹ where H has any: the derivative of log|H| in H.

        This is reverse differentiation of the factorization (Smith 1995).
        `seed` adds a function of L to log|H| / 2, by its derivatives in the sparse columns, and
        is overwritten. The result is then twice the derivative of the sum.
        """
        storage = self.storage
        out = np.zeros(storage.n_stored) if seed is None else seed
        sparse_diagonal = storage.diagonal[: storage.n_sparse]
        copies = 1 if self.pattern.copies is None else self.pattern.copies
        out[sparse_diagonal] += copies / self.values[sparse_diagonal]
        if storage.n_dense:
            block = storage.dense_block(out)
            block[:] = storage.dense_block(self.values)
            lapack.dpotri(block, lower=True, overwrite_c=True)
            if storage.border is not None and self._border is not None:
                product = blas.dsymm(1.0, block, self._border.T, lower=True).T
                out[storage.border[0]] -= product.ravel()[storage.border[1]]
        _reverse(*self._structure, storage.border is not None, self.values, out)
        return out

    def _half_solve(self, lines: Floats) -> Floats:
        """Overwrite each line v of a matrix with L⁻¹v."""
        _forward(*self._structure, self.values, lines)
        self._solve_dense(lines, transposed=False)
        return lines

    def _solve_dense(self, lines: Floats, transposed: bool) -> None:
        if self.storage.n_dense:
            block, rest = self.storage.dense_block(self.values), lines[:, self.storage.n_sparse :]
            if len(lines) == 1:
                rest[0] = blas.dtrsv(block, rest[0], lower=True, trans=transposed)
            else:
                rest[:] = blas.dtrsm(1.0, block, rest.T, lower=True, trans_a=transposed).T


@kernel(POSITIONS, CODES, INT, BOOL, OUT_VECTOR)
def _eliminate(
    diagonal: Indices, row_of: Codes, n_sparse: int, skip_dense: bool, values: Floats
) -> bool:
    """Factor the sparse columns, and subtract each one's outer product from later columns."""
    for j in range(n_sparse):
        first, stop = diagonal[j], diagonal[j + 1]
        if not values[first] > 0:
            return False
        values[first] = pivot = math.sqrt(values[first])
        for k in range(first + 1, stop):
            values[k] /= pivot
        for k in range(first + 1, stop):
            target, entry = row_of[k], values[k]
            slot = diagonal[target]
            if target < n_sparse:  # a later column has every row that this one has
                for m in range(k, stop):
                    while row_of[slot] != row_of[m]:
                        slot += 1
                    values[slot] -= entry * values[m]
            elif not skip_dense:
                for m in range(k, stop):
                    at = unsigned(m)
                    values[unsigned(slot - target + row_of[at])] -= entry * values[at]
    return True


@kernel(POSITIONS, CODES, INT, BOOL, VECTOR, OUT_VECTOR)
def _reverse(
    diagonal: Indices, row_of: Codes, n_sparse: int, skip_dense: bool, values: Floats, out: Floats
) -> None:
    """Run `_eliminate` backward, turning derivatives in L into twice those in H."""
    for j in range(n_sparse - 1, -1, -1):
        first, stop = diagonal[j], diagonal[j + 1]
        for k in range(first + 1, stop):
            target, entry = row_of[k], values[k]
            if target >= n_sparse and skip_dense:
                break
            slot = diagonal[target]
            total = out[slot] * entry
            for m in range(k + 1, stop):
                at = unsigned(m)
                if target < n_sparse:
                    while row_of[slot] != row_of[at]:
                        slot += 1
                    later = out[slot]
                else:
                    later = out[unsigned(slot - target + row_of[at])]
                total += later * values[at]
                out[at] -= later * entry
            out[k] -= total
        pivot, total = values[first], 0.0
        for k in range(first + 1, stop):
            out[k] /= pivot
            total += out[k] * values[k]
        out[first] = (out[first] - total) / pivot


@kernel(POSITIONS, CODES, INT, VECTOR, OUT_MATRIX)
def _forward(
    diagonal: Indices, row_of: Codes, n_sparse: int, values: Floats, lines: Floats
) -> None:
    for line in range(lines.shape[0]):
        for j in range(n_sparse):
            lines[line, j] = solved = lines[line, j] / values[diagonal[j]]
            for k in range(diagonal[j] + 1, diagonal[j + 1]):
                lines[line, unsigned(row_of[unsigned(k)])] -= values[unsigned(k)] * solved


@kernel(POSITIONS, CODES, INT, VECTOR, OUT_VECTOR, reorder_sums=True)
def _backward(diagonal: Indices, row_of: Codes, n_sparse: int, values: Floats, v: Floats) -> None:
    for j in range(n_sparse - 1, -1, -1):
        total = v[j]
        for k in range(diagonal[j] + 1, diagonal[j + 1]):
            total -= values[unsigned(k)] * v[unsigned(row_of[unsigned(k)])]
        v[j] = total / values[diagonal[j]]
