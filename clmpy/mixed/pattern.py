"""Which random effects each row touches: the structure of A, and products with it."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import TypeVar

import numpy as np

from clmpy.mixed.grouping import Grouping, cells
from clmpy.mixed.storage import Storage
from clmpy.numerics.arrays import Codes, Floats, Indices
from clmpy.numerics.compiled import (
    OUT_STRIDED_MATRIX,
    OUT_VECTOR,
    STRIDED_CODES,
    STRIDED_MATRIX,
    VECTOR,
    kernel,
    unsigned,
)
from clmpy.numerics.threads import BATCH_ROWS, even_slices, map_batches
from clmpy.numerics.unlocked import cached_property

ALL = slice(None)
LONG_BATCH = 4 * BATCH_ROWS  # a batch with more rows is worked through in slices, on threads
_MOST_SUMS, _ROWS_PER_ENTRY = 16, 4  # partial sums, each of which must be cleared and added

Result = TypeVar("Result")


class Pattern:
    """The structure of A for one batch.

    Attributes
    ----------
    column : (Q, n) the entry of b behind each effect of each row
    members : for each factor, its groups that occur in the batch
    span : for each factor, its entries of b, which go group by group
    path : the Q effects in their order of elimination
    copies : how many times the group behind each entry of b counts, if nested groups have weights
    is_long : whether the rows are worked through in slices
    last_cavities : where the iterative solver's last sweeps ended, and so where its next ones start
    """

    def __init__(
        self,
        groups: Codes,
        effects_of: Sequence[list[int]],
        grouping: Grouping,
        threads: int | None = None,
    ) -> None:
        self.effects_of, self.grouping, self.threads = effects_of, grouping, threads
        order, n = grouping.chain + grouping.crossed, groups.shape[1]
        self.members, local = zip(*map(_renumber, groups), strict=True)
        width = [len(effects) for effects in effects_of]
        ends = list(accumulate((self.members[f].size * width[f] for f in order), initial=0))
        self.size, self.n_dense = ends[-1], ends[-1] - ends[len(grouping.chain)]
        self.span = {f: slice(*ends[k : k + 2]) for k, f in enumerate(order)}
        self.path = [effect for f in order for effect in effects_of[f]]
        self.column = np.empty((len(self.path), n), dtype=np.int32)
        for f in order:
            for lag, effect in enumerate(effects_of[f], self.span[f].start):
                np.add(local[f] * width[f], lag, out=self.column[effect])
        self.is_long, self.last_cavities = n > LONG_BATCH, list[Floats]()
        self.copies: Floats | None = None

    @cached_property
    def storage(self) -> Storage:
        """Where the exact solver keeps the entries of H."""
        return Storage(self.column, self.span, self.effects_of, self.grouping)

    @cached_property
    def chains(self) -> list["Chain"]:
        """The chains of nested factors, each on its own."""
        return [Chain(self, factors) for factors in self.grouping.chains]

    @cached_property
    def merged(self) -> tuple["Pattern", Indices, Indices]:
        """The pattern with one row for each of the `cells`, and those."""
        groups = self.column[[effects[0] for effects in self.effects_of]]
        cell, example = cells(groups)
        return (
            Pattern(groups[:, example], self.effects_of, self.grouping, self.threads),
            cell,
            example,
        )

    def over_slices(self, function: Callable[[slice], Result]) -> list[Result]:
        """Apply a function to a long batch in slices that stay in cache, or else to `ALL`."""
        if not self.is_long:
            return [function(ALL)]
        return map_batches(function, even_slices(self.column.shape[1], BATCH_ROWS), self.threads)

    def by_row(self, function: Callable[[slice], Floats]) -> Floats:
        """Join a function's results over the slices, along their last axis."""
        if not self.is_long:
            return function(ALL)
        out = np.empty((*function(slice(1)).shape[:-1], self.column.shape[1]))
        self.over_slices(lambda part: np.copyto(out[..., part], function(part)))
        return out

    def sum_over_rows(self, add: Callable[[slice, Floats], None], size: int) -> Floats:
        """Sum a vector over the rows; `add` adds a run of them to a partial sum."""

        def partial_sum(run: slice) -> Floats:
            add(run, total := np.zeros(size))
            return total

        if not self.is_long:
            return partial_sum(ALL)
        n = self.column.shape[1]
        runs = even_slices(
            n, max(LONG_BATCH, _ROWS_PER_ENTRY * self.size, size // 2, n // _MOST_SUMS + 1)
        )
        total, *others = map_batches(partial_sum, runs, self.threads)
        for other in others:
            total += other
        return total

    def within(self, run: slice) -> list[slice]:
        """Cut a run of `sum_over_rows` into slices, for work with arrays by row and by group."""
        if not self.is_long:
            return [run]
        parts = even_slices(run.stop - run.start, max(BATCH_ROWS, 2 * self.size))
        return [slice(run.start + part.start, run.start + part.stop) for part in parts]

    def times(self, loadings: Floats, b: Floats, part: slice = ALL) -> Floats:
        """Return A b, for all the rows or some."""
        column = self.column[:, part]
        _times(column, loadings[:, part], b, out := np.zeros(column.shape[1]))
        return out

    def transposed_times(self, loadings: Floats, by_row: Floats) -> Floats:
        """Return A′ times a vector."""

        def add(part: slice, total: Floats) -> None:
            _transposed_times(self.column[:, part], loadings[:, part], by_row[part], total)

        return self.sum_over_rows(add, self.size)

    def add_outer(self, loadings: Floats, b: Floats, part: slice, out: Floats) -> None:
        """Add b b′aᵢ at some rows' own effects to `out`."""
        _add_scaled(self.column[:, part], b, self.times(loadings, b, part), out)

    def assemble(self, loadings: Floats, weights: Floats) -> Floats:
        """Return the stored entries of H = A′WA + I."""
        storage = self.storage
        values = self.sum_over_rows(partial(storage.add_rows, loadings, weights), storage.n_stored)
        values[storage.diagonal[:-1]] += 1
        return values

    def project(self, values: Floats, loadings: Floats) -> Floats:
        """Return C aᵢ at each row's own effects, for a symmetric C stored like H."""
        return self.by_row(partial(self.storage.project, values, loadings))

    def blocks(self, values: Floats) -> list[Floats]:
        """Return each factor's (groups, q, q) blocks of a symmetric matrix stored like H."""
        result = []
        for f, effects in enumerate(self.effects_of):
            lags = np.arange(len(effects))
            diagonal = self.storage.diagonal[self.span[f]].reshape(-1, lags.size)
            lower = np.minimum.outer(lags, lags)
            result.append(values[diagonal[:, lower] + np.maximum.outer(lags, lags) - lower])
        return result


class Chain:
    """Nested factors apart from the others, whose block of H has an exact factor with no fill-in.

    Attributes
    ----------
    pattern : their own pattern
    span : their entries of the whole b
    lines, effects : their lines of the whole A, and an index for those
    means : for each of those lines, the weights that average its effect over the rows
    """

    def __init__(self, whole: Pattern, factors: tuple[int, ...]) -> None:
        self.lines = lines = sorted(effect for f in factors for effect in whole.effects_of[f])
        effects_of = [[lines.index(effect) for effect in whole.effects_of[f]] for f in factors]
        groups = np.array([whole.column[lines[own[0]]] // len(own) for own in effects_of])
        self.pattern = Pattern(
            groups, effects_of, Grouping((tuple(range(len(factors))),)), whole.threads
        )
        self.span = slice(whole.span[factors[0]].start, whole.span[factors[-1]].stop)
        is_run = lines[-1] - lines[0] < len(lines)  # then indexing makes no copy
        self.effects = slice(lines[0], lines[-1] + 1) if is_run else lines
        counts = [np.bincount(line, minlength=self.pattern.size) for line in self.pattern.column]
        self.means = np.array(counts) / groups.shape[1]


def _renumber(codes: Codes) -> tuple[Indices, Codes]:
    """Return the codes that occur, and each row's place among them."""
    shifted = codes - (lowest := codes.min())
    occurs = np.zeros(shifted.max() + 1, dtype=bool)
    occurs[shifted] = True
    places = shifted if occurs.all() else (occurs.cumsum(dtype=np.int32) - 1)[shifted]
    return np.flatnonzero(occurs) + lowest, places


@kernel(STRIDED_CODES, STRIDED_MATRIX, VECTOR, OUT_VECTOR)
def _times(column: Codes, loadings: Floats, b: Floats, out: Floats) -> None:
    for x in range(column.shape[0]):
        for i in range(column.shape[1]):
            out[i] += loadings[x, i] * b[unsigned(column[x, i])]


@kernel(STRIDED_CODES, STRIDED_MATRIX, VECTOR, OUT_VECTOR)
def _transposed_times(column: Codes, loadings: Floats, by_row: Floats, out: Floats) -> None:
    for x in range(column.shape[0]):
        for i in range(column.shape[1]):
            out[unsigned(column[x, i])] += loadings[x, i] * by_row[i]


@kernel(STRIDED_CODES, VECTOR, VECTOR, OUT_STRIDED_MATRIX)
def _add_scaled(column: Codes, b: Floats, by_row: Floats, out: Floats) -> None:
    for x in range(column.shape[0]):
        for i in range(column.shape[1]):
            out[x, i] += b[unsigned(column[x, i])] * by_row[i]
