"""A model without its data, and the layout of its parameter vector."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from clmpy.likelihood.family import Family
from clmpy.likelihood.parameters import ParameterBlock, family_blocks, random_block, scale_block
from clmpy.likelihood.thresholds import Thresholds
from clmpy.numerics.arrays import Floats, Indices, Mask
from clmpy.numerics.unlocked import cached_property

BANDED_FROM = 150  # cut-points; with fewer, dense algebra is as quick


class Block(NamedTuple):
    """Random effects that are correlated with one another."""

    factor: int  # the line of `Rows.groups`
    effects: slice  # the lines of `Rows.effects`


class Layout(NamedTuple):
    """Where each kind of parameter sits."""

    thresholds: slice  # a (1 + r, thresholds.size) table: the thresholds, then nominal effects
    location: slice
    scale: slice
    family: slice
    random: slice  # the lower triangle of each block of Λ, row by row


@dataclass(frozen=True)
class Model:
    """The options and sizes that give a parameter vector its meaning.

    The random effects of a group are Λb with b standard normal. Λ is block-diagonal and lower
    triangular, and its entries are free: a zero variance is an interior point.
    """

    thresholds: Thresholds
    family: Family
    n_nominal: int  # counting the line of ones
    n_location: int
    n_scale: int
    blocks: tuple[Block, ...] = ()

    @cached_property
    def layout(self) -> Layout:
        """The slices of the parameter vector."""
        sizes = (
            self.n_nominal * self.thresholds.size,
            self.n_location,
            self.n_scale,
            self.family.n_free,
            self.cov_entries[0].size,
        )
        return Layout(*(slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))))

    @cached_property
    def parameters(self) -> list[ParameterBlock]:
        """The blocks of the parameter vector that are not empty, in order."""
        layout, split = self.layout, self.thresholds.size
        blocks = [
            ParameterBlock("threshold", slice(0, split)),
            ParameterBlock("nominal", slice(split, layout.thresholds.stop)),
            ParameterBlock("location", layout.location),
            scale_block(layout.scale),
            *family_blocks(self.family, layout.family),
            random_block(self.cov_diagonal, layout.random),
        ]
        return [block for block in blocks if block.at.stop > block.at.start]

    def by_parameter(self, attribute: str, dtype: type = float) -> Floats:
        """Spread an attribute of the blocks, such as their `bound`, over the parameter vector."""
        values: Floats = np.empty(self.size, dtype)
        for block in self.parameters:
            values[block.at] = getattr(block, attribute)
        return values

    @property
    def n_linear(self) -> int:
        """How many parameters enter a row's bounds linearly. They come first."""
        return self.layout.location.stop

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.layout.random.stop

    @cached_property
    def banded(self) -> bool:
        """Whether the thresholds' information, given any random effects, is kept tridiagonal."""
        many = self.thresholds.flexible and self.thresholds.n_cuts >= BANDED_FROM
        # With guessing, cut-points may meet, and tying them needs the information in full.
        return many and self.n_nominal == 1 and self.family.guessing == 0

    @property
    def n_effects(self) -> int:
        """The number of random effects that touch a row."""
        return self.blocks[-1].effects.stop if self.blocks else 0

    @cached_property
    def effects_of(self) -> list[list[int]]:
        """The effects on each grouping factor."""
        result: list[list[int]] = [[] for _ in {block.factor for block in self.blocks}]
        for factor, effects in self.blocks:
            result[factor] += range(effects.start, effects.stop)
        return result

    @property
    def widths(self) -> list[int]:
        """The number of effects on each grouping factor."""
        return [len(effects) for effects in self.effects_of]

    @cached_property
    def cov_entries(self) -> tuple[Indices, Indices]:
        """The row and the column in Λ of each random parameter."""
        entries = [
            (row, column)
            for _, effects in self.blocks
            for row in range(effects.start, effects.stop)
            for column in range(effects.start, row + 1)
        ]
        rows, columns = np.array(entries, dtype=np.intp).reshape(-1, 2).T
        return rows, columns

    @cached_property
    def cov_diagonal(self) -> Mask:
        """Which random parameters are on the diagonal of Λ."""
        return np.equal(*self.cov_entries)

    @property
    def cov_axes(self) -> Floats:
        """The unit vectors of the random parameters, one to a line."""
        return np.eye(self.cov_diagonal.size, self.size, self.layout.random.start)

    def cut_table(self, x: Floats) -> Floats:
        """Return the (n_nominal, n_cuts) cut-points and nominal effects on them."""
        return self.thresholds.cuts(x[self.layout.thresholds].reshape(self.n_nominal, -1))

    def cov_factor(self, x: Floats) -> Floats:
        """Return Λ, for a parameter vector or a stack of them."""
        matrix = np.zeros((*x.shape[:-1], self.n_effects, self.n_effects), dtype=x.dtype)
        matrix[..., *self.cov_entries] = x[..., self.layout.random]
        return matrix
