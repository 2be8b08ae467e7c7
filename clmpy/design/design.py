"""A design: formulas coded on the observations, ready to give arrays for these or other rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from clmpy.design.coding import Coding, settle
from clmpy.design.columns import Column, Factor, as_numbers
from clmpy.design.observations import Observations
from clmpy.design.terms import Formulas, Side, Variable
from clmpy.errors import ClmError
from clmpy.likelihood.model import Block
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.unlocked import cached_property


class Effect(NamedTuple):
    """The name of a random effect."""

    group: str
    term: str


@dataclass(frozen=True)
class Design:
    """The coding of every part of a model. Build one with `make_design`."""

    observations: Observations
    formulas: Formulas
    location: Coding
    scale: Coding
    nominal: Coding
    random: tuple[Coding, ...]
    groups: tuple[Factor, ...]  # in the order of `formulas.groups`
    blocks: tuple[Block, ...]
    effects: tuple[Effect, ...]

    @cached_property
    def rows(self) -> Rows:
        """The observations as arrays."""
        seen = self.observations
        groups = np.array([group.codes for group in self.groups], dtype=np.int32)
        return self.encode(seen.predictors, groups, seen.level, seen.weights)

    def encode(
        self,
        values: Mapping[Variable, Column],
        groups: Codes,
        level: Codes,
        weights: Floats,
        random: bool = True,
    ) -> Rows:
        """Build arrays from evaluated variables, whose factors have the fit's levels."""
        n = weights.size
        effects = [coding.matrix(values, n) for coding in self.random if random]
        only_ones = not self.nominal.pieces and (weights == 1).all()  # one array can serve as both
        return Rows(
            level,
            weights,
            weights[None] if only_ones else self.nominal.matrix(values, n),
            self.location.matrix(values, n),
            self.scale.matrix(values, n),
            _offset(self.formulas.location, values),
            _offset(self.formulas.scale, values),
            np.concatenate(effects) if effects else np.empty((0, n)),
            groups.reshape(-1, n),
        )


def make_design(
    observations: Observations, formulas: Formulas, sum_to_zero: bool = False
) -> Design:
    """Code formulas whose variables have all been observed."""
    values, n = observations.predictors, observations.weights.size
    group_terms = formulas.groups
    random, blocks = [], []
    effects: list[Effect] = []
    for term in formulas.location.random:
        coding = settle(term.terms, values, n, intercept=term.intercept, ones=term.intercept)
        if not coding.names:
            raise ClmError(f"{term} has no effects, since its factor has one level. Leave it out.")
        factor, start = group_terms.index(term.group), len(effects)
        effects += [Effect(group_terms[factor].name, name) for name in coding.names]
        ends = [start, len(effects)] if term.correlated else range(start, len(effects) + 1)
        blocks += [Block(factor, slice(a, b)) for a, b in pairwise(ends)]
        random.append(coding)
    if len(set(effects)) < len(effects):
        group, name = next(effect for effect in effects if effects.count(effect) > 1)
        raise ClmError(
            f"The random effect {name!r} on {group!r} appears twice. A term has an intercept "
            f"unless it starts with 0, as in (1 | {group}) + (0 + x | {group})."
        )
    return Design(
        observations,
        formulas,
        settle(formulas.location.terms, values, n, sum_to_zero=sum_to_zero),
        _scale_coding(observations, formulas, sum_to_zero),
        settle(formulas.nominal.terms, values, n, ones=True, sum_to_zero=sum_to_zero),
        tuple(random),
        tuple(map(observations.group, group_terms)),
        tuple(blocks),
        tuple(effects),
    )


def _scale_coding(observations: Observations, formulas: Formulas, sum_to_zero: bool) -> Coding:
    """Code the scale, centring each numeric column that is further from zero than its range.

    The latent unit is the sd where the scale columns are zero. Far from the data it is poorly
    determined, and so is every estimate in that unit.
    """
    values, terms = observations.predictors, formulas.scale.terms
    coding = settle(terms, values, observations.weights.size, sum_to_zero=sum_to_zero)
    if formulas.location.offsets:  # an offset fixes the unit, so the origin is part of the model
        return coding
    centres = {}
    for variable in dict.fromkeys(v for term in terms for v in term.variables):
        if extent := observations.extent(variable):
            width = extent.high - extent.low
            far = (width > 0) & ((extent.low > width) | (extent.high < -width))
            if far.any():
                centres[variable] = np.where(far, extent.mean, 0.0)
    return coding.centred(centres, values) if centres else coding


def _offset(side: Side, values: Mapping[Variable, Column]) -> Floats | None:
    # offset(0) only keeps the scale's origin. The optimiser need not hold the unit fixed for it.
    parts = [as_numbers(f"offset({v})", values[v]) for v in side.offsets if str(v) != "I(0)"]
    if any(part.ndim > 1 for part in parts):
        raise ClmError("An offset must be a single column.")
    return np.sum(parts, axis=0) if parts else None
