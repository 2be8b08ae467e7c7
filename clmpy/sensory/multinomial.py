"""The likelihood of counts whose probabilities are sums of normal areas.

It serves what is not a regular CLM: a folded normal, and 2-AC counts with empty cells.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from clmpy.fitting.profile import Profile, Quantity
from clmpy.links.base import NO_LIFT
from clmpy.numerics.arrays import Floats
from clmpy.numerics.newton import OptimizeResult, OptimizerOptions, maximize
from clmpy.numerics.objective import Evaluation, Objective, impossible
from clmpy.sensory.estimands import LINE, NORMAL, Estimand, Scale

_OPTIONS = OptimizerOptions(tolerance=1e-14, max_iterations=200)
_UNDERFLOW = 1e-250


@dataclass(frozen=True)
class NormalAreas(Objective):
    """Counts with the probabilities constants + signs @ Φ(bounds @ x)."""

    counts: Floats  # (cells,)
    constants: Floats  # (cells,)
    signs: Floats  # (cells, m)
    bounds: Floats  # (m, parameters)
    exact_information = True

    @property
    def size(self) -> float:
        """The number of answers."""
        return float(self.counts.sum())

    def __call__(self, x: Floats, information: bool = False) -> Evaluation:
        """Evaluate the log-likelihood, always with its information."""
        seen, t = self.counts > 0, self.bounds @ x
        counts, signs = self.counts[seen], self.signs[seen]
        tail, density = NORMAL.tails(t, NO_LIFT)[:2]
        # The ones cancel before the tails are added.
        p = (self.constants[seen] + signs @ (t >= 0)) + signs @ np.where(t < 0, tail, -tail)
        if not p.min() > _UNDERFLOW:
            return impossible(x)
        by_bound = signs * density / p[:, None]
        scores, bends = by_bound @ self.bounds, counts @ by_bound * t
        matrix = (scores.T * counts) @ scores + (self.bounds.T * bends) @ self.bounds
        return Evaluation(x, float(counts @ np.log(p)), counts @ scores, matrix)

    def without(self, j: int) -> "NormalAreas":
        """Hold a parameter at zero."""
        return replace(self, bounds=np.delete(self.bounds, j, axis=1))

    def estimand(
        self, x: Floats, j: int, error: float, step: float, scale: Scale = LINE
    ) -> Estimand:
        """Describe parameter j at the maximum x. `step` stands in for a missing standard error."""
        gradient = np.eye(x.size)[j]
        step = min(error, 1.0) if error > 0 else step
        quantity = Quantity(lambda y: (float(y[j]), gradient), step, scale.low, math.inf)
        profile = Profile(self, maximum, quantity, (x, self(x).value))
        return Estimand(float(x[j]), error, lambda: profile, scale)

    def errors(self, x: Floats) -> Floats:
        """Give the standard errors at a proper maximum."""
        return np.sqrt(np.linalg.inv(self(x).information).diagonal())


def maximum(objective: Objective, x: Floats) -> OptimizeResult | None:
    """Maximize from `x`; return None for a failure."""
    result = maximize(objective, x, _OPTIONS)
    return result if result and result.status == "converged" else None
