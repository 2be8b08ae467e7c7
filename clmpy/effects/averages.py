"""Weighted averages of predictions over rows, as linear things that can be contrasted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats, Mask
from clmpy.numerics.threads import even_slices, map_batches
from clmpy.prediction.intervals import band_variance
from clmpy.prediction.probabilities import Distribution, score_mix
from clmpy.prediction.shifts import Locator
from clmpy.prediction.tangents import Linearised

_BATCH_CELLS = 60_000  # rows × levels


@dataclass(frozen=True)
class Averages:
    """For each of several cells, an average of P(Y ≤ level), or of the latent value.

    `by_cut` is the derivative in each level's own cut-point, for a banded covariance.
    """

    value: Floats  # (cells, K), or (cells, 1) if latent
    tangents: Floats  # (cells, K, r)
    by_cut: Floats  # (cells, K)
    problem: Mask  # (cells, 2): some row is not estimable; some row has its cut-points crossed

    @classmethod
    def stacked(cls, cells: list["Averages"]) -> "Averages":
        """Join the cells of several."""
        return cls(*map(np.concatenate, zip(*(vars(cell).values() for cell in cells), strict=True)))

    def __getitem__(self, cells: slice) -> "Averages":
        return Averages(*(array[cells] for array in vars(self).values()))

    def combined(self, matrix: Floats) -> "Averages":
        """Take a linear combination of the cells for each line of a matrix."""
        tangents = np.tensordot(matrix, self.tangents, 1)
        return Averages(
            matrix @ self.value, tangents, matrix @ self.by_cut, (matrix != 0) @ self.problem
        )

    def measured(self, at: Linearised, which: str, scores: Floats) -> tuple[Floats, Floats, Any]:
        """Give the values, tangents and further variance on one scale, as (cells, outcomes)."""
        value, tangents = self.value, self.tangents
        if which == "prob":
            value, tangents = (np.diff(array, axis=1, prepend=0) for array in (value, tangents))
        elif which == "mean":
            mix = score_mix(scores)
            value = (value @ mix + value[:, -1] * scores[-1])[:, None]
            tangents = (mix @ tangents)[:, None]
        extra = 0.0 if which == "latent" else band_variance(at, self.by_cut, which, scores)
        return value, tangents, extra

    def notes(self, undetermined: Mask) -> Floats:
        """Say why each of the (cells, outcomes) has no estimate or no standard error."""
        reasons = [self.problem[:, :1], self.problem[:, 1:], undetermined]
        return np.select(reasons, ["not estimable", "thresholds cross", "undetermined"], "")


def average(
    locate: Locator, rows_in: Callable[[slice], Rows], weights: Floats, latent: bool
) -> Averages:
    """Average over rows that are made batch by batch; the weights sum to one."""
    at, fit = locate.at, locate.at.fit

    def total(part: slice) -> Averages:
        rows, own = rows_in(part), weights[part]
        location, counted = locate(rows), own > 0
        void = not fit.coordinates.estimable(rows)[counted].all()
        if latent:
            value, tangents = (np.array([[own @ array]]) for array in location.mean)
            return Averages(value, tangents, 0 * value, np.array([[void, False]]))
        distribution = Distribution(at, rows, location)
        problem = np.array([[void, distribution.crossed[counted].any()]])
        value, tangents, by_cut = distribution.total(own)
        return Averages(value[None], tangents[None], by_cut[None], problem)

    slices = even_slices(
        weights.size, max(1, _BATCH_CELLS // (1 if latent else fit.problem.n_levels))
    )
    parts = map_batches(total, slices, fit.task.threads)
    return Averages.stacked(parts).combined(np.ones((1, len(parts)))) if parts[1:] else parts[0]
