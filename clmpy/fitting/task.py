"""A model and its rows in the optimiser's coordinates, with the simpler models inside it."""

from dataclasses import dataclass, replace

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
        rows = replace(self.rows, scale=self.rows.scale[:0])
        return replace(self, model=replace(self.model, n_scale=0), rows=rows)

    def without_nominal(self) -> "Task":
        """Let the nominal columns move all cut-points alike, as the last location columns."""
        location = self.rows.location
        if self.model.thresholds.shift is not None:
            location = np.vstack([location, self.rows.nominal[1:]])
        rows = replace(self.rows, nominal=self.rows.nominal[:1], location=location)
        model = replace(self.model, n_nominal=1, n_location=len(location))
        return replace(self, model=model, rows=rows)

    def with_location(self, columns: int) -> "Task":
        """Keep only the first location columns."""
        rows = replace(self.rows, location=self.rows.location[:columns])
        return replace(self, model=replace(self.model, n_location=columns), rows=rows)

    def with_family(self, family: Family) -> "Task":
        """Use another link or guessing rate."""
        return replace(self, model=replace(self.model, family=family))

    def widened(self, simpler: "Task", x: Floats) -> Floats:
        """Carry a simpler task's vector over, with zeros for the parameters it lacks."""
        model, result = self.model, np.zeros((self.model.size, *x.shape[1:]))
        for own, other in zip(model.layout, simpler.model.layout, strict=True):
            result[own][: other.stop - other.start] = x[other][: own.stop - own.start]
        if len(moved := x[simpler.model.layout.location][model.n_location :]):
            shift = model.thresholds.shift
            assert shift is not None
            result[shift.size : model.layout.thresholds.stop] = np.kron(-moved, shift)
        return result
