"""The objective of a model with no random terms: a sum over batches of rows."""

import math

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.conditional import Conditional
from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats
from clmpy.numerics.objective import Evaluation, Objective, add_up, impossible
from clmpy.numerics.threads import BATCH_ROWS, even_slices, map_batches


class FixedLikelihood(Objective):
    """The log-likelihood of a cumulative link model, with its exact information."""

    exact_information = True
    size = 0.0

    def __init__(self, model: Model, rows: Rows, threads: int | None = None) -> None:
        self.model, self.threads = model, threads
        self.size = float(rows.weights.sum())
        # Each batch returns sums by level, so it must not be shorter than the levels.
        slices = even_slices(len(rows), max(BATCH_ROWS, 2 * model.thresholds.n_cuts))
        self.batches = [rows.take(part) for part in slices] if slices[1:] else [rows]

    def __call__(self, x: Floats, information: bool = False) -> Evaluation:
        """Evaluate at `x`."""

        def evaluate(rows: Rows) -> Evaluation:
            batch = Conditional.at(self.model, rows, x)
            if not math.isfinite(value := batch.value):
                return impossible(x)
            gradient = chain.gradient(self.model, rows, batch.row_gradient())
            return Evaluation(x, value, gradient, batch.information() if information else None)

        return add_up(map_batches(evaluate, self.batches, self.threads))
