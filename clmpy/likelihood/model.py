"""A model without its data, and the layout of its parameter vector."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from clmpy.likelihood.family import Family
from clmpy.likelihood.thresholds import Thresholds
from clmpy.numerics.arrays import Floats, Indices
from clmpy.numerics.unlocked import cached_property

BANDED_FROM = 150  # cut-points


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
    """The choices and sizes that give a parameter vector its meaning.

    The random effects of a group are Λb with b standard normal. Λ is block-diagonal and lower
    triangular, and its entries are free: a zero variance is an ordinary point.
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
            self.factor_entries[0].size,
        )
        return Layout(*(slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))))

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.layout.random.stop

    @cached_property
    def banded(self) -> bool:
        """Whether the information among the thresholds is tridiagonal, and is stored so."""
        many = self.thresholds.flexible and self.thresholds.n_cuts >= BANDED_FROM
        return many and self.n_nominal == 1 and not self.blocks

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

    @cached_property
    def factor_entries(self) -> tuple[Indices, Indices]:
        """The row and the column in Λ of each random parameter."""
        entries = [
            (row, column)
            for _, effects in self.blocks
            for row in range(effects.start, effects.stop)
            for column in range(effects.start, row + 1)
        ]
        rows, columns = np.array(entries, dtype=np.intp).reshape(-1, 2).T
        return rows, columns

    def cut_table(self, x: Floats) -> Floats:
        """Give the (n_nominal, n_cuts) cut-points and nominal effects on them."""
        return self.thresholds.cuts(x[self.layout.thresholds].reshape(self.n_nominal, -1))

    def factor(self, x: Floats) -> Floats:
        """Give Λ, for a parameter vector or a stack of them."""
        matrix = np.zeros((*x.shape[:-1], self.n_effects, self.n_effects), dtype=x.dtype)
        matrix[..., *self.factor_entries] = x[..., self.layout.random]
        return matrix
