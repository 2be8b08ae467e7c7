"""The objective of a mixed model: a sum over batches that share no group."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from clmpy.errors import ClmError
from clmpy.likelihood import bounds as chain
from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.mixed.grouping import Grouping
from clmpy.mixed.information import average_information, location_information
from clmpy.mixed.modes import WORK_PER_ROW, Integral, Integrand, Mode, find_mode
from clmpy.mixed.pattern import Pattern
from clmpy.mixed.rules import Laplace, Rule
from clmpy.mixed.solver import Solver
from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.objective import (
    DIFFERENCE_STEP,
    Evaluation,
    Objective,
    add_up,
    gradient_differences,
    impossible,
)
from clmpy.numerics.products import scatter
from clmpy.numerics.threads import BATCH_ROWS, even_slices, map_batches
from clmpy.numerics.unlocked import cached_property

MAX_CROSSED = 15_000  # effects in the dense block
_CLOSED_FORM_FROM = 4  # location columns; fewer are quicker to difference

Result = TypeVar("Result")


class MarginalLikelihood(Objective):
    """The log-likelihood under an integration rule, with its exact gradient.

    An instance remembers its last modes, so one thread at a time may call it.
    """

    exact_information = False
    size = 0.0

    def __init__(
        self, model: Model, rows: Rows, grouping: Grouping, rule: Rule, threads: int | None = None
    ) -> None:
        self.model, self.threads, self._rule = model, threads, rule
        self._rows, self._grouping, self.size = rows, grouping, float(rows.weights.sum())
        self._work: dict[int, Floats] = {}

    @cached_property
    def batches(self) -> list["Batch"]:
        """Whole groups of rows, about as many to a batch as keep its nodes in cache."""
        model, rows, grouping, rule = self.model, self._rows, self._grouping, self._rule
        slices = even_slices(len(rows), max(BATCH_ROWS * 10 // max(rule.n_points(model), 10), 100))
        return map_batches(
            lambda part: Batch(model, rows.take(part), grouping, rule),
            grouping.batches(rows.groups, len(slices)),
            self.threads,
        )

    def map(self, function: Callable[["Batch"], Result]) -> list[Result]:
        """Apply a function to each batch."""
        return map_batches(function, self.batches, self.threads)

    def __call__(self, x: Floats, information: bool = False) -> Evaluation:
        """Evaluate at `x`, with the approximate (average) information if that is asked for."""
        total = add_up(self.map(partial(self._evaluate, x, information)))
        if total.information is not None:
            # It vanishes with an sd. The likelihood is even in that, so its curvature near zero
            # is its slope over the distance.
            sds = np.arange(x.size)[self.model.layout.random][self.model.cov_diagonal]
            curvature = -total.gradient[sds] * x[sds] / (x[sds] ** 2 + 1e-12)
            total.information[sds, sds] += np.maximum(curvature, 0)
        return total

    def observed_information(self, x: Floats) -> Floats:
        """Return minus the Hessian, from differences of the exact gradient.

        The thresholds are differenced by their gaps, each with a step in proportion to its width,
        since a rare level makes a narrow gap with a curvature of 1 / gap².
        """
        model, location = self.model, self.model.layout.location
        steps, directions = np.full(x.size, DIFFERENCE_STEP), np.eye(x.size)
        inverse, n_cuts = directions.copy(), model.thresholds.n_cuts
        if model.thresholds.flexible and model.family.guessing == 0:
            for first in range(0, location.start, n_cuts):
                own = slice(first, first + n_cuts)
                directions[own, own] = np.tri(n_cuts).T  # each raises one threshold and all above
                inverse[own, own] -= np.eye(n_cuts, k=1)
                steps[own][1:] *= np.minimum(np.diff(x[:n_cuts]), 1)
        block = self._location_information(x)
        needed = (
            np.arange(x.size) if block is None else np.r_[: location.start, location.stop : x.size]
        )
        changes = gradient_differences(self, x, (steps[:, None] * directions)[needed])
        matrix = np.zeros_like(directions)
        matrix[needed] = changes @ directions.T / steps[needed, None]
        if block is not None:
            matrix[location] = matrix[:, location].T
            matrix[location, location] = block
        return inverse @ (matrix + matrix.T) @ inverse.T / 2

    def scores(self, x: Floats) -> Floats:
        """Return the gradient of each of the rows' clusters, which hold whole groups."""
        assert self._rows.cluster is not None
        result = np.zeros((int(self._rows.cluster.max()) + 1, self.model.size))
        for batch in self.batches:
            integrand, mode = batch.mode_at(x)
            integral, clusters = mode and batch.integrate(integrand, mode), batch.rows.cluster
            assert clusters is not None
            result += (
                batch.gradient_by_unit(integral, clusters, len(result)) if integral else np.nan
            )
        return result

    def _evaluate(self, x: Floats, information: bool, batch: "Batch") -> Evaluation:
        """Evaluate a batch in its thread's workspace, which would be slow to allocate each time."""
        if (work := self._work.get(thread := threading.get_ident())) is None:
            longest = max(len(each.rows) for each in self.batches)
            work = self._work[thread] = np.empty(WORK_PER_ROW * longest)
        return batch.evaluate(x, information, work)

    def _location_information(self, x: Floats) -> Floats | None:
        """Return the location block in closed form, where there is one and it is quicker."""
        if self._rule != Laplace() or self.model.n_location < _CLOSED_FORM_FROM:
            return None

        def share(batch: Batch) -> Floats | None:
            integrand, mode = batch.mode_at(x)
            return location_information(integrand, mode) if mode else None

        parts = [part for part in self.map(share) if part is not None]
        return np.sum(parts, axis=0) if len(parts) == len(self.batches) else None


class Batch:
    """Whole groups of rows, with the last mode found for them."""

    def __init__(self, model: Model, rows: Rows, grouping: Grouping, rule: Rule) -> None:
        self.model, self.rows, self._needs_mode = model, rows, rule.needs_mode
        crossed = sum(np.unique(rows.groups[f]).size * model.widths[f] for f in grouping.crossed)
        if crossed > MAX_CROSSED:
            raise ClmError(
                f"Apart from the largest grouping factor, the crossed factors have {crossed:,} "
                f"random effects, which would need {3 * 8e-9 * crossed**2:,.0f} GB; the limit is "
                f"{MAX_CROSSED:,}. Drop a random slope or a factor, or fit fewer groups."
            )
        self.pattern = Pattern(rows.groups, model.effects_of, grouping)
        self.integrate = rule.integrator(model, rows.groups, self.pattern, grouping)
        self._x: Floats | float = np.inf
        self._b = np.zeros(self.pattern.size)
        self._solver: Solver | None = None

    def mode_at(self, x: Floats) -> tuple[Integrand, Mode | None]:
        """Return the integrand at `x`, and its mode if that can be found."""
        integrand = Integrand.of(self.model, self.rows, self.pattern, x)
        return integrand, self.mode_of(integrand)

    def mode_of(self, integrand: Integrand, work: Floats | None = None) -> Mode | None:
        """Find the mode, starting from the last one."""
        near = bool(np.abs(integrand.x - self._x).max() < 1e-3)
        if mode := find_mode(integrand, self._b, self._solver, near, work):
            self._x, self._b, self._solver = integrand.x, mode.point.b + mode.step, mode.solver
        return mode

    def evaluate(self, x: Floats, information: bool, work: Floats) -> Evaluation:
        """Return the batch's share of the objective."""
        model, rows = self.model, self.rows
        integrand, mode = Integrand.of(model, rows, self.pattern, x), None
        if (self._needs_mode or information) and not (mode := self.mode_of(integrand, work)):
            return impossible(x)
        if not (integral := self.integrate(integrand, mode)):  # type: ignore[arg-type]
            return impossible(x)
        value, by_row, by_loading = integral
        gradient = chain.gradient(model, rows, by_row)
        gradient[model.layout.random] = (rows.effects @ by_loading.T)[model.cov_entries]
        matrix = average_information(integrand, mode) if information and mode else None
        return Evaluation(x, value, gradient, matrix)

    def gradient_by_unit(self, integral: Integral, unit: Codes, n_units: int) -> Floats:
        """Sum the gradient within units, each of which holds whole groups."""
        model, rows, (row, column) = self.model, self.rows, self.model.cov_entries
        ones = rows.nominal[0]
        result = chain.gradient_by_group(model, rows, integral.by_row, unit, n_units, ones)
        by_entry = rows.effects[row] * integral.by_loading[column]
        scatter(unit, by_entry, ones, result[:, model.layout.random])
        return result
