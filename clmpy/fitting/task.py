"""A model and its rows in the optimiser's coordinates, with the simpler models inside it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from clmpy.likelihood.family import Family
from clmpy.likelihood.fixed import FixedLikelihood
from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.mixed.grouping import Grouping
from clmpy.mixed.marginal import MarginalLikelihood
from clmpy.numerics.arrays import Floats

_SMALL = 2_000  # rows


@dataclass(frozen=True)
class Task:
    """All that an objective is made from."""

    model: Model
    rows: Rows
    grouping: Grouping | None = None
    nodes: int = 1
    threads: int | None = None

    @property
    def n_rows(self) -> int:
        """How many rows the likelihood sums over. A subclass may hold only stand-ins for them."""
        return len(self.rows)

    @property
    def small(self) -> bool:
        """Whether a second look, for a higher peak or a sharper curvature, costs little."""
        return self.n_rows < _SMALL

    @property
    def spiky(self) -> bool:
        """Whether a group's effect may have two modes, between which its curvature vanishes."""
        family = self.model.family
        return bool(self.grouping) and not (family.link.log_concave and family.guessing == 0)

    def objective(self) -> FixedLikelihood | MarginalLikelihood:
        """Make the log-likelihood. A mixed one has a memory, so each search makes its own."""
        if self.grouping is None:
            return FixedLikelihood(self.model, self.rows, self.threads)
        return MarginalLikelihood(self.model, self.rows, self.grouping, self.nodes, self.threads)

    def without_random(self) -> "Task":
        """Set the random effects to zero."""
        return replace(self, model=replace(self.model, blocks=()), grouping=None, nodes=1)

    def without_scale(self) -> "Task":
        """Set the scale effects to zero."""
        return self._narrowed(n_scale=0)

    def without_nominal(self) -> "Task":
        """Let the nominal columns move all cut-points alike, as the first location columns."""
        moved = 0 if self.model.thresholds.shift is None else self.model.n_nominal - 1
        return self._narrowed(n_nominal=1, n_location=moved + self.model.n_location)

    def with_location(self, columns: int) -> "Task":
        """Keep only the first location columns."""
        return self._narrowed(n_location=columns)

    def with_family(self, family: Family) -> "Task":
        """Use another link or guessing rate."""
        return replace(self, model=replace(self.model, family=family))

    def widened(self, simpler: "Task", x: Floats) -> Floats:
        """Carry a simpler task's vector over, with zeros for the parameters it lacks."""
        model, result = self.model, np.zeros((self.model.size, *x.shape[1:]))
        places, shift = simpler.model.layout, model.thresholds.shift
        if (moved := model.n_nominal - simpler.model.n_nominal) and shift is not None:
            first, last = places.location.start, places.location.stop
            result[shift.size : shift.size * model.n_nominal] = np.kron(-x[first:][:moved], shift)
            places = places._replace(location=slice(first + moved, last))
        for own, other in zip(model.layout, places, strict=True):
            result[own][: other.stop - other.start] = x[other]
        return result

    def _narrowed(self, **counts: Any) -> "Task":
        model = replace(self.model, **counts)
        return replace(self, model=model, rows=columns_for(model, self.rows))


def columns_for(model: Model, rows: Rows) -> Rows:
    """Cut a larger model's rows down to those of a simpler one that `Task` derived from it."""
    location = rows.location
    if model.n_nominal < len(rows.nominal) and model.thresholds.shift is not None:
        location = np.vstack([rows.nominal[1:], location])
    return replace(
        rows,
        nominal=rows.nominal[: model.n_nominal],
        location=location[: model.n_location],
        scale=rows.scale[: model.n_scale],
    )
