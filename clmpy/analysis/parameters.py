"""Names, roles and terms for the reported parameters."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from clmpy.design.design import Design
from clmpy.design.terms import Term
from clmpy.likelihood.model import Model
from clmpy.numerics.arrays import Indices
from clmpy.numerics.unlocked import cached_property


@dataclass(frozen=True)
class Parameters:
    """Labels in the layout of the full model."""

    design: Design
    model: Model
    placed_levels: Indices

    @cached_property
    def cut_names(self) -> list[str]:
        """Such as ``1|2``."""
        labels = self.design.observations.response.labels
        return [*map("|".join, pairwise(labels[k] for k in self.placed_levels.tolist()))]

    @cached_property
    def names(self) -> list[str]:
        """A unique name for each parameter."""
        design, model = self.design, self.model
        thresholds = self.cut_names if model.thresholds.flexible else model.thresholds.names
        names = [
            *thresholds,
            *(f"{cut}.{column}" for column in design.nominal.names[1:] for cut in thresholds),
            *design.location.names,
            *(f"scale.{column}" for column in design.scale.names),
            *(block.name for block in model.parameters if block.name),
        ]
        for row, column in zip(*model.cov_entries, strict=True):
            (group, term), other = design.effects[row], design.effects[column].term
            names.append(f"sd({term}|{group})" if row == column else f"cor({other},{term}|{group})")
        if len(set(names)) < len(names):  # a column may be called "spacing" or "guessing"
            counts, location = Counter(names), model.layout.location
            for j in [*range(location.start, location.stop), *range(len(names))]:
                while counts[names[j]] > 1:
                    counts[names[j]] -= 1
                    names[j] = f"`{names[j]}`"
                    counts[names[j]] += 1
        return names

    @cached_property
    def roles(self) -> np.ndarray:
        """threshold, nominal, location, scale, link, guessing, sd or cor."""
        model, roles = self.model, self.model.by_parameter("role", object)
        roles[model.layout.random] = np.where(model.cov_diagonal, "sd", "cor")
        return roles

    @property
    def endless(self) -> list[str]:
        """The name of the link's shape, if its boundary is at infinity."""
        shaped = self.model.family.shaped
        return [self.names[self.model.layout.family.start]] if shaped and shaped.power < 0 else []

    @property
    def fixed(self) -> slice:
        """All but the variance components."""
        return slice(self.model.layout.random.start)

    @cached_property
    def order(self) -> Indices:
        """The order for tables: in each random term, the sds come before the correlations."""
        model, (row, column) = self.model, self.model.cov_entries
        block = np.searchsorted([effects.stop for _, effects in model.blocks], row, side="right")
        random = model.layout.random.start + np.lexsort((row, column, row != column, block))
        return np.concatenate([np.arange(model.layout.random.start), random])

    def of_term(self, part: str, term: Term) -> Indices:
        """Give the places of a location, scale or nominal term's parameters."""
        columns = np.array(getattr(self.design, part).columns_of(term), dtype=np.intp)
        if part != "nominal":
            return columns + getattr(self.model.layout, part).start
        size = self.model.thresholds.size
        return (columns[:, None] * size + np.arange(size)).ravel()
