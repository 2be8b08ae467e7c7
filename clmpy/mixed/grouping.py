"""How grouping factors lie in one another, and the independent batches that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from clmpy.numerics.arrays import Codes, Indices


def count_groups(groups: Codes) -> list[int]:
    """Count the groups that occur under each factor."""
    return [int(np.count_nonzero(np.bincount(codes))) for codes in groups]


def is_nested(inner: Codes, outer: Codes) -> bool:
    """Say whether each inner group lies wholly within one outer group."""
    parent = np.empty(inner.max() + 1, dtype=outer.dtype)
    parent[inner] = outer
    return bool((parent[inner] == outer).all())


@dataclass(frozen=True)
class Grouping:
    """The order in which the factors' effects are eliminated from H.

    Each factor of the `chain` is nested in the next, so its part of H never fills in. The
    `crossed` factors are left over, and make one dense block.
    """

    chain: tuple[int, ...]
    crossed: tuple[int, ...]
    outermost: int | None  # a factor that all others are nested in

    @classmethod
    def of(cls, groups: Codes, widths: Sequence[int]) -> "Grouping":
        """Choose the chain that takes the most effects; a factor has `widths` per group."""
        if len(groups) == 1:
            return cls((0,), (), 0)
        counts = count_groups(groups)
        factors = sorted(range(len(groups)), key=lambda f: -counts[f])
        within = {
            (inner, outer)
            for k, inner in enumerate(factors)
            for outer in factors[k + 1 :]
            if is_nested(groups[inner], groups[outer])
        }

        def effects(chain: tuple[int, ...]) -> int:
            return sum(counts[f] * widths[f] for f in chain)

        best: dict[int, tuple[int, ...]] = {}  # the best chain from each factor outward
        for inner in reversed(factors):
            onward = [chain for outer, chain in best.items() if (inner, outer) in within]
            best[inner] = (inner, *max(onward, key=effects, default=()))
        chain = max(best.values(), key=effects)
        holds_all = all((inner, factors[-1]) in within for inner in factors[:-1])
        crossed = tuple(f for f in factors if f not in chain)
        return cls(chain, crossed, factors[-1] if holds_all else None)

    def batches(self, groups: Codes, n_batches: int) -> Sequence[Indices | slice]:
        """Split the rows into about equal batches that share no group."""
        if self.outermost is None or n_batches == 1:
            return [slice(None)]
        codes = groups[self.outermost]
        sizes = np.bincount(codes)
        batch_of_group = (np.cumsum(sizes) - sizes // 2 - 1) * n_batches // codes.size
        batch = batch_of_group.clip(0).astype(np.min_scalar_type(n_batches))[codes]
        parts = np.split(np.argsort(batch, kind="stable"), np.cumsum(np.bincount(batch))[:-1])
        return [part for part in parts if part.size]
