"""Weighted averages of predictions over rows, as linear things that can be contrasted."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from clmpy.fitting.fit import Fit
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats, Mask
from clmpy.numerics.threads import even_slices, map_batches
from clmpy.prediction.intervals import band_variance, limits
from clmpy.prediction.probabilities import Distribution, on_scale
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
    columns: Floats  # (cells, p): the nominal and location design if latent, and otherwise empty

    @classmethod
    def stacked(cls, cells: list["Averages"]) -> "Averages":
        """Join the cells of several."""
        return cls(*map(np.concatenate, zip(*(vars(cell).values() for cell in cells), strict=True)))

    def __getitem__(self, cells: slice) -> "Averages":
        return Averages(*(array[cells] for array in vars(self).values()))

    def combined(self, matrix: Floats) -> "Averages":
        """Take a linear combination of the cells for each line of a matrix."""
        tangents = np.tensordot(matrix, self.tangents, 1)
        by_cut, problem = matrix @ self.by_cut, (matrix != 0) @ self.problem
        return Averages(matrix @ self.value, tangents, by_cut, problem, matrix @ self.columns)

    def judged_as_linear(self, fit: Fit) -> "Averages":
        """Judge latent values afresh: a difference may be estimable though its cells are not."""
        rows = fit.problem.rows
        nominal, location = np.split(self.columns.T, [len(rows.nominal)])
        known = rows.take(np.full(len(self.value), rows.weights.argmax()))
        void = ~fit.coordinates.estimable(replace(known, nominal=nominal, location=location))
        return replace(self, problem=np.column_stack([void, self.problem[:, 1]]))

    def measured(self, at: Linearised, which: str, scores: Floats) -> tuple[Floats, Floats, Any]:
        """Give the values, tangents and further variance on one scale, as (cells, outcomes)."""
        value, tangents = (on_scale(part, which, scores) for part in (self.value, self.tangents))
        if which == "mean":
            value += self.value[:, -1:] * scores[-1]
        extra = 0.0 if which == "latent" else band_variance(at, self.by_cut, which, scores)
        return value, tangents, extra

    def undetermined(self, at: Linearised, which: str, scores: Floats) -> Mask:
        """Mark the (cells, outcomes) that have no standard error, as under separation."""
        return np.isnan(limits(at, which, scores, *self.measured(at, which, scores), 1.0)[0])

    def notes(self, figures: Mapping[str, Floats]) -> Floats:
        """Say why each of the (cells, outcomes) has no estimate, standard error or test."""
        reasons = {
            "not estimable": self.problem[:, :1],
            "thresholds cross": self.problem[:, 1:],
            "undetermined": np.isnan(figures["std_error"]),
            "fixed by the model": np.isnan(figures.get("statistic", 0.0)),
        }
        return np.select([*reasons.values()], [*reasons], "")


def caveats(fit: Fit) -> list[str]:
    """Give what a table must say about a fit that is not a proper maximum."""
    if not fit.at_supremum:
        return ["The fit did NOT CONVERGE."]
    if not fit.converged:
        return ["Some parameters are infinite or undetermined; see convergence()."]
    return []


def average(
    locate: Locator, rows_in: Callable[[slice], Rows], weights: Floats, latent: bool
) -> Averages:
    """Take a weighted sum over rows that are made batch by batch."""
    at, fit = locate.at, locate.at.fit

    def total(part: slice) -> Averages:
        rows, own = rows_in(part), weights[part]
        location, counted = locate(rows), own > 0
        void = not fit.coordinates.estimable(rows)[counted].all()
        if latent:
            value = np.array([[own @ location.mean]])
            tangents = location.tangents.summed(own[None, None])
            columns = np.concatenate([rows.nominal @ own, rows.location @ own])[None]
            return Averages(value, tangents, 0 * value, np.array([[void, False]]), columns)
        distribution = Distribution(at, rows, location)
        problem = np.array([[void, distribution.crossed[counted].any()]])
        value, tangents, by_cut = distribution.total(own)
        return Averages(value[None], tangents[None], by_cut[None], problem, np.empty((1, 0)))

    slices = even_slices(
        weights.size, max(1, _BATCH_CELLS // (1 if latent else fit.problem.n_levels))
    )
    parts = map_batches(total, slices, fit.task.threads)
    return Averages.stacked(parts).combined(np.ones((1, len(parts)))) if parts[1:] else parts[0]
