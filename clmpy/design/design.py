"""A design: formulas coded on the observations, which makes arrays for these or other rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from clmpy.design.coding import Coding, make_coding
from clmpy.design.columns import Column, Factor, as_numbers
from clmpy.design.observations import Observations, RemoteObservations
from clmpy.design.sampling import survey_design, with_level_weights
from clmpy.design.terms import Formulas, Side, Variable
from clmpy.errors import ClmError
from clmpy.fitting.data import Data, InMemory, Result, SideBySide
from clmpy.fitting.survey_design import SurveyDesign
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
    blocks: tuple[Block, ...]
    effects: tuple[Effect, ...]

    @property
    def in_memory(self) -> bool:
        """Whether `rows` and `groups` can be had. Otherwise they raise `NotInMemoryError`."""
        return not isinstance(self.observations, RemoteObservations)

    @property
    def examples(self) -> "Design":
        """The same coding of `Observations.examples`."""
        return self if self.in_memory else replace(self, observations=self.observations.examples)

    @cached_property
    def groups(self) -> tuple[Factor, ...]:
        """The grouping factors, in the order of `formulas.groups`."""
        return tuple(map(self.observations.group, self.formulas.groups))

    @cached_property
    def rows(self) -> Rows:
        """The observations as arrays."""
        seen = self.observations
        groups = np.array([group.codes for group in self.groups], dtype=np.int32)
        return self.encode(seen.predictors, groups, seen.level, seen.weights, view=seen.view)

    @property
    def survey(self) -> SurveyDesign | None:
        """The sampling design, if there are sampling weights."""
        seen, groups = self.observations, tuple(self.formulas.groups)
        if not seen.examples.sample.survey:
            return None
        if groups not in seen.survey_designs:
            seen.survey_designs[groups] = survey_design(seen, groups)
        return seen.survey_designs[groups]

    def map(self, function: Callable[["Design"], Result], whole: bool = False) -> list[Result]:
        """Apply a function to batches in memory; with `whole`, no group is split between two."""
        if isinstance(self.observations, RemoteObservations):
            return self.observations.map(self, function, whole)
        return [function(self)]

    def data(self, clustered: bool, threads: int | None) -> Data:
        """Return the rows as the fitting layer takes them."""
        seen = self.observations
        if isinstance(seen, RemoteObservations):
            return seen.data(self, clustered)
        if seen.sample.survey and self.blocks:
            return InMemory(with_level_weights(self.rows, seen, self.formulas.groups), threads)
        cluster = seen.cluster if clustered else None
        return InMemory(
            replace(self.rows, cluster=cluster.codes) if cluster else self.rows, threads
        )

    def beside(self, *others: "Design", threads: int | None = None) -> SideBySide:
        """Align this design with others of the same observations."""
        if isinstance(self.observations, RemoteObservations):
            return self.observations.side_by_side([self, *others])
        return SideBySide.of([design.rows for design in (self, *others)], threads)

    def count_groups(self) -> list[tuple[int, int]]:
        """Count each factor's groups of positive weight, and those with a single observation."""
        known, terms = self.observations.group_counts, self.formulas.groups
        if not all(term in known for term in terms):
            counts = np.sum(self.map(_count_groups, whole=True), axis=0).tolist()
            known.update(zip(terms, counts, strict=True))
        return [known[term] for term in terms]

    def encode(
        self,
        values: Mapping[Variable, Column],
        groups: Codes,
        level: Codes,
        weights: Floats,
        random: bool = True,
        view: Callable[[list[Variable]], Floats | None] | None = None,
    ) -> Rows:
        """Build arrays from evaluated variables, whose factors have the fit's levels.

        `view` may supply numeric variables as a matrix, which spares a copy.
        """
        n = weights.size

        def matrix(coding: Coding) -> Floats:
            found = view(coding.plain_variables) if view and coding.pieces else None
            return coding.matrix(values, n) if found is None else found

        effects = [coding.matrix(values, n) for coding in self.random if random]
        only_ones = len(self.nominal.names) == 1 and (weights == 1).all()  # one array serves both
        return Rows(
            level,
            weights,
            weights[None] if only_ones else self.nominal.matrix(values, n),
            matrix(self.location),
            matrix(self.scale),
            _offset(self.formulas.location, values),
            _offset(self.formulas.scale, values),
            np.concatenate(effects) if effects else np.empty((0, n)),
            groups.reshape(-1, n),
        )


def _count_groups(design: Design) -> list[tuple[int, int]]:
    seen = design.observations
    counts = seen.weights
    if seen.sample.survey and seen.sample.weights is not None:  # each row is one observation
        counts = np.sign(seen.sample.weights)
        counts = counts if seen.row_of is None else np.bincount(seen.row_of, counts)
    sizes = (np.bincount(group.codes, counts) for group in design.groups)
    return [(int(np.count_nonzero(size)), int(np.count_nonzero(size == 1))) for size in sizes]


def make_design(
    observations: Observations, formulas: Formulas, sum_to_zero: bool = False
) -> Design:
    """Code formulas whose variables have all been observed."""
    values, n = observations.examples.predictors, observations.examples.weights.size
    group_terms = formulas.groups
    random, blocks = [], []
    effects: list[Effect] = []
    for term in formulas.location.random:
        coding = make_coding(term.terms, values, n, intercept=term.intercept, ones=term.intercept)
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
        make_coding(formulas.location.terms, values, n, sum_to_zero=sum_to_zero),
        _scale_coding(observations, formulas, sum_to_zero),
        make_coding(formulas.nominal.terms, values, n, ones=True, sum_to_zero=sum_to_zero),
        tuple(random),
        tuple(blocks),
        tuple(effects),
    )


def _scale_coding(observations: Observations, formulas: Formulas, sum_to_zero: bool) -> Coding:
    """Code the scale, centring each numeric column that is further from zero than its range.

    The latent unit is the sd where the scale columns are zero. Far from the data it is poorly
    determined, and so is every estimate in that unit.
    """
    values, terms = observations.examples.predictors, formulas.scale.terms
    coding = make_coding(terms, values, observations.examples.weights.size, sum_to_zero=sum_to_zero)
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
