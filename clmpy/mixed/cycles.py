"""What belief propagation leaves out of log|H|: the cycles of the design.

The messages that carry means obey a linear map T, which never returns along the row that it came
by. The exact log|H| is the approximation plus (Johnson, Chernyak and Chertkov 2009)

    log|I - T| = -Σ tr(Tʲ) / j,

a sum over the cycles of length j ≥ 2. Those of length two, as when a user rates an item twice, are
summed exactly. The longer ones are estimated from random probes (Hutchinson 1989), whose noise is
small because the paths that do not close have been accounted for.
"""

import math
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from clmpy.mixed.cholesky import Cholesky
from clmpy.mixed.iterative import Iterative
from clmpy.numerics.arrays import Floats
from clmpy.numerics.compiled import MATRIX, OUT_MATRIX, OUT_STRIDED_MATRIX, VECTOR, kernel
from clmpy.numerics.threads import map_batches

_MAX_LENGTH = 200
_NEGLIGIBLE = 2e-3  # a bound on the next term, at which the series stops


class Cycles:
    """The remainder for one H. T acts on a (chains, n) array of messages from rows to chains."""

    def __init__(self, solver: Iterative) -> None:
        self._solver, self._chains = solver, solver.pattern.chains
        self._beliefs, self._cavities = solver.propagated[:2]
        self._loadings = [solver.loadings[chain.effects] for chain in self._chains]

    def short(self) -> float:
        """Return the share of the cycles of length two."""
        pairs = combinations(range(len(self._chains)), 2)
        return -sum(self._between(*pair) for pair in pairs)

    def long(self, seeds: range) -> Floats:
        """Estimate the other cycles' share from each seed's probe; NaN if the series diverges."""
        pattern = self._solver.pattern
        threads = 1 if pattern.is_long else pattern.threads  # else its slices have the threads
        return -np.array(map_batches(self._probe, seeds, threads))

    def with_new_rows(self, projected: Floats, new: slice) -> Floats:
        """Return what a′H⁻¹a gains for rows of no weight, where their groups have met in others.

        `projected` is from `inverse_rows`, which takes such rows' chains to be independent.
        """
        total = np.zeros(projected[0, new].size)
        for c, d in combinations(range(len(self._chains)), 2):
            coupling, first, second = self._coupling(c, d), self._chains[c], self._chains[d]
            for x, i in zip(first.lines, first.pattern.column[:, new], strict=True):
                for y, j in zip(second.lines, second.pattern.column[:, new], strict=True):
                    total -= 2 * projected[x, new] * projected[y, new] * coupling[i, j]
        return total

    def local_errors(self) -> Floats:
        """Bound the relative error that cycles of length two leave in each effect's variance."""
        from scipy import sparse  # on use: importing it slows every start

        result = np.zeros(self._solver.pattern.size)
        for c, d in combinations(range(len(self._chains)), 2):
            chains = self._chains[c], self._chains[d]
            rho = np.sqrt(
                np.abs(self._solver.pattern.by_row(partial(self._squared_correlation, c, d)))
            )
            inner = [chain.pattern.column[chain.pattern.path[0]] for chain in chains]
            squares = sparse.csr_array((rho, inner)).power(2)
            for chain, own, axis in zip(chains, inner, (1, 0), strict=True):
                excess = squares.sum(axis=axis) - np.bincount(own, rho * rho)
                result[chain.span][: excess.size] += excess
        return result

    def _omega(self, c: int, d: int, part: slice) -> Floats:
        """Return each row's weight ω in the coupling of two chains."""
        solver, w = self._solver, self._solver.weights[part]
        return (
            w * solver.shares(c, part) * (1 + w * solver.shares(d, part) * self._cavities[d][part])
        )

    def _squared_correlation(self, c: int, d: int, part: slice) -> Floats:
        """Return ωᵢ² SᵢᵢS′ᵢᵢ: see `_between`."""
        result, w = self._omega(c, d, part) ** 2, self._solver.weights[part]
        for k in (c, d):
            v = self._cavities[k][part]
            result *= v / (1 + w * self._solver.shares(k, part) * v)
        return result

    def _coupling(self, c: int, d: int) -> Any:
        """Return the sparse A′ diag(ω) A between two chains."""
        from scipy import sparse

        first, second = (self._chains[k].pattern for k in (c, d))
        omega = self._solver.pattern.by_row(partial(self._omega, c, d))
        blocks = (
            sparse.csr_array((omega * a * b, (i, j)), (first.size, second.size))
            for a, i in zip(self._loadings[c], first.column, strict=True)
            for b, j in zip(self._loadings[d], second.column, strict=True)
        )
        return sum(blocks)

    def _between(self, c: int, d: int) -> float:
        """Return Σ ωᵢωⱼ SᵢⱼS′ᵢⱼ over i ≠ j, where S and S′ are two chains' covariances of rows."""
        coupling, over_slices = self._coupling(c, d), self._solver.pattern.over_slices
        diagonal = sum(over_slices(lambda part: self._squared_correlation(c, d, part).sum()))
        # Each covariance is R′R - Y′Y, for the sparse R = L⁻¹.
        (r, y), (s, z) = (
            (_sparse_inverse(self._beliefs[k].factor), self._beliefs[k].removed) for k in (c, d)
        )
        left, right = y @ coupling, coupling @ z.T
        whole = r @ coupling @ s.T
        terms = whole.data, (left @ z.T).ravel(), (s @ left.T).ravel(), (r @ right).ravel()
        return float(np.dot([1, 1, -1, -1], [term @ term for term in terms]) - diagonal)

    def _probe(self, seed: int) -> float:
        """Return Σ z′Tʲz / j over j > 2, for one probe z of random signs.

        Paths from one chain to another only add noise, so each chain is probed alone. Two chains
        take turns along a path, and can be probed at once if odd lengths are left out.
        """
        count, n = len(self._chains), self._solver.weights.size
        signs = np.random.default_rng(seed).integers(0, 2, (count, n), dtype=np.int8) * 2 - 1
        if count == 2:
            return self._series(signs, every=2)
        return sum(self._series(signs * own[:, None], 1) for own in np.eye(count, dtype=np.int8))

    def _series(self, signs: Floats, every: int) -> float:
        message, total = signs * np.sqrt(np.abs(self._solver.weights)), 0.0
        for length in range(1, _MAX_LENGTH):
            means = [self._mean(c, line) for c, line in enumerate(message)]
            pass_on = partial(self._pass_on, means, message, signs)
            product, size = np.sum(self._solver.pattern.over_slices(pass_on), axis=0)
            if length > 2 and length % every == 0:
                total += product / length
            if not size**0.5 > _NEGLIGIBLE * length:
                return total
        return np.nan

    def _mean(self, c: int, message: Floats) -> Floats:
        """Return the mean of a chain's effects, given the rows' messages."""
        belief = self._beliefs[c]
        pull = self._chains[c].pattern.transposed_times(self._loadings[c], message)
        return belief.factor.solve(pull) - (belief.removed @ pull) @ belief.removed

    def _pass_on(
        self, means: list[Floats], message: Floats, signs: Floats, part: slice
    ) -> tuple[float, float]:
        """Replace some rows' messages by the next ones; return z′ times them, and their size."""
        w = self._solver.weights[part]
        shifts = np.array(
            [
                c.pattern.times(a, b, part)
                for c, a, b in zip(self._chains, self._loadings, means, strict=True)
            ]
        )
        variances = np.array([v[part] for v in self._cavities])
        return _next_messages(shifts, variances, w, signs[:, part].astype(float), message[:, part])


def _sparse_inverse(factor: Cholesky) -> Any:
    """Return L⁻¹ for a chain. With L = D(I - N), the powers of N end with the chain's depth."""
    from scipy import sparse

    storage = factor.storage
    lower = sparse.csc_array((factor.values, storage.row_of, storage.diagonal))
    result = term = sparse.diags_array(1 / lower.diagonal()).tocsr()
    below = -term @ sparse.tril(lower, -1)
    for _ in factor.pattern.path[1:]:
        result = result + (term := below @ term)
    return result


@kernel(OUT_MATRIX, MATRIX, VECTOR, MATRIX, OUT_STRIDED_MATRIX, reorder_sums=True)
def _next_messages(
    shifts: Floats, variances: Floats, weights: Floats, signs: Floats, message: Floats
) -> tuple[float, float]:
    """Turn the chains' mean shifts into cavity means, and send each chain -τ × the others' sum."""
    n = weights.size
    all_variances, all_shifts, scale = np.zeros(n), np.zeros(n), np.empty(n)
    for c in range(len(shifts)):
        for i in range(n):
            all_variances[i] += variances[c, i]
    for c in range(len(shifts)):
        for i in range(n):
            v = variances[c, i]
            tau = weights[i] / (1 + weights[i] * (all_variances[i] - v))
            shifts[c, i] = shifts[c, i] * (1 + tau * v) - v * message[c, i]
            all_shifts[i] += shifts[c, i]
    for i in range(n):
        scale[i] = math.copysign(math.sqrt(abs(weights[i])), weights[i])
    product, size = 0.0, 0.0
    for c in range(len(shifts)):
        for i in range(n):
            scaled = scale[i] * (shifts[c, i] - all_shifts[i])
            scaled /= 1 + weights[i] * (all_variances[i] - variances[c, i])
            message[c, i] = scaled * abs(scale[i])
            product += scaled * signs[c, i]
            size += scaled * scaled
    return product, size
