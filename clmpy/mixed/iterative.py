"""The iterative solver for H, whose time and memory are linear in the rows.

Solves are by conjugate gradients, preconditioned by symmetric Gauss-Seidel over the chains.

log|H| and the variances come from Gaussian belief propagation between the chains (Weiss and
Freeman 2001). Given the others, chain c sees row i with the weight τ = w / (1 + w V₋c), where V₋c
sums the other chains' cavity variances v of the row's shift. With P = I + A′ diag(τ) A for one
chain, and m = a′P⁻¹a, its own cavity variance is v = m / (1 - τm). At the fixed point

    log|H| ≈ Σc log|P| + Σi [log(1 + wV) + Σc log(1 - τm)]

is stationary in the messages, so the beliefs give its exact gradient. It leaves out the cycles of
the design. The strongest of those arise because one factor's mean can be traded for another's, so
the means U′b are conditioned on exactly (as by Liu, Chandrasekaran, Anandkumar and Willsky 2012):

    log|H| = log|H given U′b| - log|U′H⁻¹U|

and only the first term is approximated. `cycles.py` estimates what remains.
"""

from collections.abc import Callable
from functools import partial
from itertools import combinations, cycle, islice, product
from typing import NamedTuple

import numpy as np

from clmpy.mixed.cholesky import Cholesky
from clmpy.mixed.pattern import Chain, Pattern
from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.compiled import CODES, OUT_VECTOR, VECTOR, kernel, unsigned
from clmpy.numerics.elementary import log
from clmpy.numerics.unlocked import cached_property

_TOLERANCE, _ROUGH = 1e-8, 1e-3  # of a solve: its last residual over its first
_MAX_STEPS, _MAX_UPDATES = 2_000, 500
# Sweeps stop once a chain's messages change by this share of the first change, within these limits.
_REDUCTION, _LEAST_CHANGE, _MOST_CHANGE = 1e-2, 1e-12, 1e-5


class Belief(NamedTuple):
    """One chain's approximate posterior, given its means. Its covariance is P⁻¹ - Y′Y."""

    factor: Cholesky  # of P
    removed: Floats  # (q, chain's size): Y
    covariance: Floats  # its stored entries
    log_determinant: float  # with the chain's share of the sum over rows


class Propagated(NamedTuple):
    """The fixed point of belief propagation."""

    beliefs: list[Belief]
    cavities: list[Floats]  # each chain's v, by row
    restored: Floats  # (Q, size): R, where R′R is the covariance that the means' variation adds
    log_determinant: float  # of the means' covariance U′H⁻¹U; NaN if there is no fixed point


class Iterative:
    """The `Solver` for crossed factors with many groups."""

    def __init__(self, pattern: Pattern, loadings: Floats, weights: Floats) -> None:
        self.pattern, self.loadings, self.weights = pattern, loadings, weights
        self._blocks = [Cholesky(c.pattern, loadings[c.effects], weights) for c in pattern.chains]
        self.definite = all(block.definite for block in self._blocks)
        # Each row's entry of H between two effects of different chains.
        self._couplings = {
            (min(x, y), max(x, y)): pattern.by_row(partial(self._coupling, x, y))
            for c, d in combinations(pattern.chains, 2)
            for x, y in product(c.lines, d.lines)
        }

    def _coupling(self, x: int, y: int, part: slice) -> Floats:
        return self.loadings[x, part] * self.loadings[y, part] * self.weights[part]

    def solve(self, vector: Floats, rough: bool = False) -> Floats:
        """See `Solver.solve`.

        With the blocks factored as CC′, C⁻¹HC⁻ᵀ = I + N + N′ for a strictly lower N. The iteration
        is on (I + N)⁻¹(I + N + N′)(I + N′)⁻¹, which takes one sweep each way (Eisenstat 1981).
        """
        pairs = zip(self.pattern.chains, self._blocks, strict=True)
        whitened = np.concatenate([block.forward(vector[chain.span]) for chain, block in pairs])
        solution, residual = np.zeros(vector.size), self._sweep(whitened, backward=False)[0]
        direction, size = residual.copy(), residual @ residual
        target = size * (_ROUGH if rough else _TOLERANCE) ** 2
        for _ in range(_MAX_STEPS):
            if not size > target:
                return solution
            half, move = self._sweep(direction, backward=True)
            image = half + self._sweep(direction - half, backward=False)[0]
            if not (curvature := direction @ image) > 0:
                break
            solution += size / curvature * move
            residual -= size / curvature * image
            size, last = residual @ residual, size
            direction = residual + size / last * direction
        self.definite = False
        return solution

    def _sweep(self, vector: Floats, backward: bool) -> tuple[Floats, Floats]:
        """Return t = (I + N)⁻¹ vector, or (I + N′)⁻¹ vector, and C⁻ᵀt."""
        solved, effects, done = vector.copy(), np.empty(vector.size), list[int]()
        pairs = [*zip(self.pattern.chains, self._blocks, strict=True)]
        for chain, block in pairs[::-1] if backward else pairs:
            if done:
                add = partial(self._add_coupling, chain, done, effects)
                pull = self.pattern.sum_over_rows(add, chain.pattern.size)
                solved[chain.span] -= block.forward(pull)
            effects[chain.span] = block.backward(solved[chain.span])
            done += chain.lines
        return solved, effects

    def _add_coupling(
        self, chain: Chain, others: list[int], b: Floats, part: slice, total: Floats
    ) -> None:
        """Add some rows' share of H b in one chain's entries, from the `others` lines of A."""
        for (x, target), y in product(zip(chain.lines, chain.pattern.column, strict=True), others):
            coupling = self._couplings[min(x, y), max(x, y)]
            _couple(target[part], self.pattern.column[y, part], coupling[part], b, total)

    def inverse_form(self, lines: Floats) -> Floats:
        """See `Solver.inverse_form`."""
        form = np.array([self.solve(line) for line in lines]) @ lines.T
        return (form + form.T) / 2

    @cached_property
    def log_determinant(self) -> float:
        """See `Solver.log_determinant`."""
        beliefs, cavities, _, of_means = self.propagated

        def joint(part: slice) -> float:
            return np.log(abs(1 + self.weights[part] * sum(v[part] for v in cavities))).sum()

        by_chain = sum(belief.log_determinant for belief in beliefs)
        return by_chain + sum(self.pattern.over_slices(joint)) - of_means

    def inverse_rows(self, loadings: Floats) -> Floats:
        """See `Solver.inverse_rows`. A chain's share is its own P⁻¹aᵢ times τ / w."""
        beliefs, _, restored, _ = self.propagated
        pattern = self.pattern
        own_loadings = [loadings[chain.effects] for chain in pattern.chains]

        def project(part: slice) -> Floats:
            out = np.empty(loadings[:, part].shape)
            for c, (chain, own) in enumerate(zip(pattern.chains, own_loadings, strict=True)):
                projected = chain.pattern.storage.project(beliefs[c].covariance, own, part)
                out[chain.effects] = projected * self.shares(c, part)
            for line in restored:
                pattern.add_outer(loadings, line, part, out)
            return out

        return pattern.by_row(project)

    def inverse_blocks(self) -> list[Floats]:
        """See `Solver.inverse_blocks`."""
        beliefs, _, restored, _ = self.propagated
        pattern, result = self.pattern, {}
        for factors, chain, belief in zip(
            pattern.grouping.chains, pattern.chains, beliefs, strict=True
        ):
            for f, blocks in zip(factors, chain.pattern.blocks(belief.covariance), strict=True):
                own = restored[:, pattern.span[f]].reshape(-1, *blocks.shape[:2])
                result[f] = blocks + np.einsum("kga,kgb->gab", own, own)
        return [result[f] for f in sorted(result)]

    def shares(self, c: int, part: slice, cavities: list[Floats] | None = None) -> Floats:
        """Return τ / w for one chain."""
        first, *rest = (
            v[part] for k, v in enumerate(cavities or self.propagated.cavities) if k != c
        )
        return 1 / (1 + self.weights[part] * sum(rest, first))

    @cached_property
    def propagated(self) -> Propagated:
        """The result of updating the chains in turn until their messages settle."""
        pattern, chains = self.pattern, self.pattern.chains
        cavities = pattern.last_cavities.copy() or [np.zeros(self.weights.size) for _ in chains]
        pattern.last_cavities = []  # so that each array is freed once it is replaced
        beliefs, changes = map(
            list, zip(*(self._update(c, cavities) for c in range(len(chains))), strict=True)
        )
        tolerance = np.clip(_REDUCTION * np.max(changes), _LEAST_CHANGE, _MOST_CHANGE)
        for c in islice(cycle(range(len(chains))), _MAX_UPDATES):
            beliefs[c], change = self._update(c, cavities)
            if not change > tolerance:
                break
        means = np.zeros((len(self.loadings), pattern.size))  # U′
        for chain in chains:
            means[chain.effects, chain.span] = chain.means
        restored, log_determinant = _given_means(self.solve, means)
        self.definite &= bool(change <= tolerance and np.isfinite(log_determinant))
        if self.definite:
            pattern.last_cavities = cavities
        return Propagated(beliefs, cavities, restored, log_determinant if self.definite else np.nan)

    def _update(self, c: int, cavities: list[Floats]) -> tuple[Belief, float]:
        """Replace one chain's cavity variances; return its belief, and the rms change in τv."""
        chain, old = self.pattern.chains[c], cavities[c]
        pattern, loadings = chain.pattern, self.loadings[chain.effects]
        # It holds τ until the row is updated.
        new = pattern.by_row(lambda part: self.weights[part] * self.shares(c, part, cavities))
        cavities[c] = new
        factor = Cholesky(pattern, loadings, new)
        removed, of_means = _given_means(factor.solve, chain.means)
        covariance = factor.inverse() - pattern.storage.gram(removed)

        def update(part: slice) -> tuple[float, float]:
            projected = pattern.storage.project(covariance, loadings, part)
            variance = np.einsum("xi,xi->i", loadings[:, part], projected)
            return _cavities(variance, old[part], new[part])

        totals, changes = np.transpose(pattern.over_slices(update))
        value = factor.log_determinant + of_means + totals.sum()
        failed = not (factor.definite and np.isfinite(value))
        change = np.nan if failed else (changes.sum() / old.size) ** 0.5
        return Belief(factor, removed, covariance, value), change


class Merged(Iterative):
    """The same for random intercepts, with the rows that share all their groups taken as one.

    Such rows would make many cycles of length two.
    """

    def __init__(self, pattern: Pattern, loadings: Floats, weights: Floats) -> None:
        cells, self._cell, example = pattern.merged
        super().__init__(cells, loadings.take(example, axis=1), np.bincount(self._cell, weights))

    def inverse_rows(self, loadings: Floats) -> Floats:
        """See `Solver.inverse_rows`."""
        return super().inverse_rows(self.loadings).take(self._cell, axis=1)


def _given_means(solve: Callable[[Floats], Floats], means: Floats) -> tuple[Floats, float]:
    """For a covariance C that `solve` applies, return a root of CU(U′CU)⁻¹U′C, and log|U′CU|."""
    solved = np.array([solve(line) for line in means])
    values, vectors = np.linalg.eigh(np.nan_to_num(solved @ means.T))
    return (vectors / np.sqrt(values)).T @ solved, np.log(values).sum()


@kernel(CODES, CODES, VECTOR, VECTOR, OUT_VECTOR)
def _couple(target: Codes, source: Codes, coupling: Floats, b: Floats, out: Floats) -> None:
    for i in range(coupling.size):
        out[unsigned(target[i])] += coupling[i] * b[unsigned(source[i])]


@kernel(VECTOR, VECTOR, OUT_VECTOR, reorder_sums=True)
def _cavities(variance: Floats, old: Floats, new: Floats) -> tuple[float, float]:
    """Overwrite τ with v = m / (1 - τm); return Σ log(1 - τm), and the squared changes in τv."""
    total, change = 0.0, 0.0
    for i in range(variance.size):
        tau = new[i]
        kept = 1 - tau * variance[i]
        new[i] = variance[i] / kept
        total += log(abs(kept))  # under heavy tails it can be negative, and then so is 1 + wV
        change += (tau * (new[i] - old[i]) * kept) ** 2
    return total, change
