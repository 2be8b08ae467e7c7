"""The objective of a model with no random terms: a sum over batches of rows."""

import math

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.conditional import Conditional
from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats
from clmpy.numerics.objective import Evaluation, add_up, impossible
from clmpy.numerics.threads import even_slices, map_batches

BATCH_ROWS = 32_000  # enough to hide Python's share and the waking of threads


class FixedLikelihood:
    """The log-likelihood of a cumulative link model, with its exact information."""

    exact_information = True

    def __init__(self, model: Model, rows: Rows, threads: int | None = None) -> None:
        self.model, self.threads = model, threads
        self.size = float(rows.weights.sum())
        # Each batch returns sums by level, so it must not be shorter than the levels.
        slices = even_slices(len(rows), max(BATCH_ROWS, 2 * model.thresholds.n_cuts))
        self.batches = [rows.take(part) for part in slices] if slices[1:] else [rows]

    def __call__(self, x: Floats, information: bool = False) -> Evaluation:
        """Evaluate at `x`."""

        def evaluate(rows: Rows) -> Evaluation:
            batch = self.conditional(rows, x)
            if not math.isfinite(value := batch.value):
                return impossible(x)
            gradient = chain.gradient(self.model, rows, batch.slopes())
            return Evaluation(x, value, gradient, batch.information() if information else None)

        return add_up(map_batches(evaluate, self.batches, self.threads))

    def conditional(self, rows: Rows, x: Floats) -> Conditional:
        """Run the row kernel on a batch."""
        model = self.model
        return Conditional(
            model, rows, x, chain.bounds(model, rows, x), chain.precision(model, rows, x)
        )
