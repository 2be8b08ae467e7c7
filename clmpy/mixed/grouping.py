"""How grouping factors lie in one another, and the independent batches that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from clmpy.numerics.arrays import Codes, Indices
from clmpy.numerics.compiled import OUT_CODES, POSITIONS, STRIDED_CODES, kernel

_SMALL_BLOCK = 200  # crossed effects that take about as long to factor as a batch takes to call


def count_groups(groups: Codes) -> list[int]:
    """Count the groups that occur under each factor."""
    return [int(np.count_nonzero(np.bincount(codes))) for codes in groups]


def is_nested(inner: Codes, outer: Codes) -> bool:
    """Say whether each inner group lies wholly within one outer group."""
    parent = np.empty(inner.max() + 1, dtype=outer.dtype)
    parent[inner] = outer
    return bool((parent[inner] == outer).all())


def cells(groups: Codes) -> tuple[Indices, Indices]:
    """Number the combinations of groups; return each row's, and one row for each."""
    key = groups[0].astype(np.int64)
    for codes in groups[1:]:
        key = np.unique(key * (int(codes.max()) + 1) + codes, return_inverse=True)[1]
    example = np.empty(key.max() + 1, dtype=np.intp)
    example[key] = np.arange(key.size)
    return key, example


@dataclass(frozen=True)
class Grouping:
    """How the factors lie in one another, and so how H is solved.

    Each factor of a chain is nested in the next, so the chain's part of H never fills in. The exact
    solver eliminates the first chain, and the others make one dense block.
    """

    chains: tuple[tuple[int, ...], ...]
    outermost: int | None = None  # a factor that all others are nested in
    iterative: bool = False
    merged: bool = False  # whether that solver merges the rows that share all their groups

    @classmethod
    def of(cls, groups: Codes, widths: Sequence[int]) -> "Grouping":
        """Take out chains, each with the most effects; a factor has `widths` for each group."""
        if len(groups) == 1:
            return cls(((0,),), 0)
        counts = count_groups(groups)
        factors = sorted(range(len(groups)), key=lambda f: -counts[f])
        within = {
            (inner, outer)
            for k, inner in enumerate(factors)
            for outer in factors[k + 1 :]
            if is_nested(groups[inner], groups[outer])
        }
        holds_all = all((inner, factors[-1]) in within for inner in factors[:-1])

        def effects(chain: tuple[int, ...]) -> int:
            return sum(counts[f] * widths[f] for f in chain)

        chains, left = [], factors
        while left:
            best: dict[int, tuple[int, ...]] = {}  # the best chain from each factor outward
            for inner in reversed(left):
                onward = [chain for outer, chain in best.items() if (inner, outer) in within]
                best[inner] = (inner, *max(onward, key=effects, default=()))
            chains.append(max(best.values(), key=effects))
            left = [f for f in left if f not in chains[-1]]
        return cls(tuple(chains), factors[-1] if holds_all else None)

    @property
    def chain(self) -> tuple[int, ...]:
        """The chain with the most effects."""
        return self.chains[0]

    @property
    def crossed(self) -> tuple[int, ...]:
        """The other factors."""
        return tuple(f for chain in self.chains[1:] for f in chain)

    def batches(
        self, groups: Codes, widths: Sequence[int], n_batches: int
    ) -> Sequence[Indices | slice]:
        """Split the rows into about `n_batches` that share no group, or more to keep H small."""
        if self.iterative:
            return [slice(None)]
        n_crossed = self._count_crossed(groups, widths)
        if n_batches == 1 and n_crossed <= _SMALL_BLOCK:
            return [slice(None)]
        if self.outermost is not None:
            codes = groups[self.outermost]
        elif n_crossed <= _SMALL_BLOCK or not (codes := _components(groups)).any():
            return [slice(None)]
        n_batches, sizes = max(n_batches, n_crossed // _SMALL_BLOCK), np.bincount(codes)
        batch_of_group = (np.cumsum(sizes) - sizes // 2 - 1) * n_batches // codes.size
        batch = batch_of_group.clip(0).astype(np.min_scalar_type(n_batches))[codes]
        parts = np.split(np.argsort(batch, kind="stable"), np.cumsum(np.bincount(batch))[:-1])
        return [part for part in parts if part.size]

    def dense_size(self, groups: Codes, widths: Sequence[int]) -> int:
        """Return the size of the exact solver's largest dense block."""
        parts = replace(self, iterative=False).batches(groups, widths, 1)
        return max(self._count_crossed(groups[:, part], widths) for part in parts)

    def _count_crossed(self, groups: Codes, widths: Sequence[int]) -> int:
        return sum(count_groups(groups[f : f + 1])[0] * widths[f] for f in self.crossed)


def _components(groups: Codes) -> Codes:
    """Number the connected components of the design: the sets of rows that share no group."""
    first = np.concatenate([[0], np.cumsum(groups.max(axis=1) + 1)])
    _join(groups, first, root := np.arange(first[-1], dtype=np.int32))
    return np.unique(root[: first[1]], return_inverse=True)[1].astype(np.int32)[groups[0]]


@kernel(STRIDED_CODES, POSITIONS, OUT_CODES)
def _join(groups: Codes, first: Indices, parent: Codes) -> None:
    """Give each group the lowest one that it is connected to: union-find with path halving."""
    for i in range(groups.shape[1]):
        lowest = -1
        for f in range(len(groups)):
            root = first[f] + groups[f, i]
            while parent[root] != root:
                parent[root] = parent[parent[root]]
                root = parent[root]
            if f:
                root, higher = min(root, lowest), max(root, lowest)
                parent[higher] = root
            lowest = root
    for group in range(parent.size):
        parent[group] = parent[parent[group]]
