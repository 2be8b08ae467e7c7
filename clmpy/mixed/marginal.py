"""The objective of a mixed model: a sum over batches that share no group."""

import copy
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from typing import TypeVar

import numpy as np

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.bounds import RowGradient
from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.mixed.grouping import Grouping
from clmpy.mixed.information import average_information, factor_curvature
from clmpy.mixed.modes import WORK_PER_ROW, Integral, Integrand, Mode, find_mode
from clmpy.mixed.pattern import LONG_BATCH, Pattern
from clmpy.mixed.rules import Laplace, Rule
from clmpy.mixed.solver import Solver, difference_step
from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.objective import (
    Evaluation,
    Objective,
    add_up,
    gradient_difference,
    impossible,
)
from clmpy.numerics.products import scatter
from clmpy.numerics.threads import BATCH_ROWS, even_slices, idle_blas, idle_numpy_blas, map_batches
from clmpy.numerics.unlocked import cached_property

_THREADED_BLOCK = 600  # from this many crossed effects, LAPACK makes the best use of the cores
_THREADED_ROWS = 5_000  # with fewer rows × effects, threads only wait for Python's lock
_FORMULA_ERROR = 1e-4  # relative, in a closed form for the information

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
        self._step = difference_step(grouping)
        self._work: dict[int, Floats] = {}

    @cached_property
    def batches(self) -> list["Batch"]:
        """Whole groups of rows, about as many to a batch as keep its nodes in cache."""
        model, rows, grouping, rule = self.model, self._rows, self._grouping, self._rule
        length = max(BATCH_ROWS * 10 // max(rule.n_points(model), 10), 100)
        # Each batch returns sums by level, so it must not be much shorter than the levels.
        slices = even_slices(len(rows), max(length, model.thresholds.n_cuts // 2 + 1))
        parts = grouping.batches(rows.groups, model.widths, len(slices))
        threads = 1 if parts[1:] else self.threads  # a lone batch has them to itself
        return map_batches(
            lambda part: Batch(model, rows.take(part), grouping, rule, threads), parts, self.threads
        )

    def map(self, function: Callable[["Batch"], Result]) -> list[Result]:
        """Apply a function to each batch."""
        if not self._grouping.crossed:
            return map_batches(function, self.batches, self.threads)
        with idle_numpy_blas() if self._threads_factor else idle_blas(True):
            return map_batches(function, self.batches, self.threads)

    def __call__(self, x: Floats, information: bool = False) -> Evaluation:
        """Evaluate at `x`, with the approximate (average) information if that is asked for."""
        total = add_up(self.map(partial(self._evaluate, x, information)))
        if total.information is not None:
            random = self.model.layout.random
            total.information[random, random] += factor_curvature(self.model, x, total.gradient)
        return total

    def observed_information(self, x: Floats) -> Floats:
        """Return minus the Hessian, from differences of the exact gradient.

        The thresholds are differenced by their gaps, each with a step in proportion to its width,
        since a rare level makes a narrow gap with a curvature of 1 / gap².
        """
        model, location = self.model, self.model.layout.location
        steps, directions = np.full(x.size, self._step), np.eye(x.size)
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
        changes = self._differences(x, (steps[:, None] * directions)[needed])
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

    @cached_property
    def _threads_factor(self) -> bool:
        """Whether the cores are better spent on one batch's dense block than on rows."""
        return not self._grouping.iterative and self.batches[0].pattern.n_dense >= _THREADED_BLOCK

    def _differences(self, x: Floats, steps: Floats) -> Floats:
        """Take `gradient_differences` side by side, unless one batch uses the cores better."""
        batches = self.batches
        points = self.map(partial(self._evaluate, x, False))

        in_turn = len(batches) == 1 and (
            self._threads_factor
            or batches[0].pattern.is_long
            or self._rows.effects.size < _THREADED_ROWS
        )

        def change(task: tuple[Floats, int]) -> Floats:
            step, k = task
            batch = batches[k] if in_turn else batches[k].copy()
            return gradient_difference(lambda y: self._evaluate(y, False, batch), points[k], step)

        tasks = list(product(steps, range(len(batches))))
        if in_turn:
            changes = self.map(lambda _: [*map(change, tasks)])[0]
        else:
            changes = map_batches(change, tasks, self.threads)
        return np.reshape(changes, (len(steps), len(batches), -1)).sum(axis=1)

    def _evaluate(self, x: Floats, information: bool, batch: "Batch") -> Evaluation:
        """Evaluate a batch in its thread's workspace, which would be slow to allocate each time."""
        if (work := self._work.get(thread := threading.get_ident())) is None:
            longest = min(max(len(each.rows) for each in self.batches), LONG_BATCH)
            work = self._work[thread] = np.empty(WORK_PER_ROW * longest)
        return batch.evaluate(x, information, work)

    def _location_information(self, x: Floats) -> Floats | None:
        """Return the location block in closed form, where there is one and it is quicker."""
        if not (formula := self._rule.closed_form(self.model, self._grouping)):
            return None

        def share(batch: Batch) -> Floats | None:
            integrand, mode = batch.mode_at(x)
            return formula(integrand, mode) if mode else None

        parts = [part for part in self.map(share) if part is not None]
        if len(parts) < len(self.batches):
            return None
        block, location = np.sum(parts, axis=0), self.model.layout.location
        if self._rule == Laplace():
            return block
        # Quadrature's formula needs enough nodes, so one difference tests it.
        step = np.zeros((1, x.size))
        step[0, location] = self._step
        error = self._differences(x, step)[0, location] / self._step - block.sum(axis=1)
        relative = np.linalg.lstsq(block, error, rcond=None)[0]
        return block if np.abs(relative).max() < _FORMULA_ERROR else None


class Batch:
    """Whole groups of rows, with the last mode found for them."""

    def __init__(
        self, model: Model, rows: Rows, grouping: Grouping, rule: Rule, threads: int | None = None
    ) -> None:
        self.model, self.rows, self._needs_mode = model, rows, rule.needs_mode
        self.pattern = Pattern(rows.groups, model.effects_of, grouping, threads)
        if rows.group_weights is not None:
            self.rows = _with_copies(rows, self.pattern)
        self.integrate = rule.integrator(model, rows.groups, self.pattern, grouping)
        self._x: Floats | float = np.inf
        self._b = np.zeros(self.pattern.size)
        self._solver: Solver | None = None

    def copy(self) -> "Batch":
        """Return the same rows with a state of their own, which starts as this one's."""
        other = copy.copy(self)
        other.pattern, other.integrate = copy.copy(self.pattern), copy.copy(self.integrate)
        if self.pattern.grouping.merged:
            cells, cell, example = self.pattern.merged
            other.pattern.merged = copy.copy(cells), cell, example
        return other

    def mode_at(self, x: Floats) -> tuple[Integrand, Mode | None]:
        """Return the integrand at `x`, and its mode if that can be found."""
        integrand = Integrand.of(self.model, self.rows, self.pattern, x)
        return integrand, self.mode_of(integrand)

    def mode_of(self, integrand: Integrand, work: Floats | None = None) -> Mode | None:
        """Find the mode, starting from the last one."""
        near = bool(np.abs(integrand.x - self._x).max() < 1e-3)
        if mode := find_mode(integrand, self._b, self._solver, near, work):
            self._x, self._b = integrand.x, mode.point.b + mode.step
            if not self.pattern.grouping.iterative:  # only a factor is of use later
                self._solver = mode.solver
        return mode

    def evaluate(self, x: Floats, information: bool, work: Floats) -> Evaluation:
        """Return the batch's share of the objective."""
        model, rows = self.model, self.rows
        integrand, mode = Integrand.of(model, rows, self.pattern, x), None
        if (self._needs_mode or information) and not (mode := self.mode_of(integrand, work)):
            return impossible(x)
        matrix = average_information(integrand, mode) if information and mode else None
        if not (integral := self.integrate(integrand, mode)):  # type: ignore[arg-type]
            return impossible(x)
        value, by_row, by_loading = integral

        def gradient_of(part: slice) -> Floats:
            some, own = rows.take(part), RowGradient(*(each[..., part] for each in by_row))
            gradient = chain.gradient(model, some, own)
            gradient[model.layout.random] = (some.effects @ by_loading[:, part].T)[
                model.cov_entries
            ]
            return gradient

        gradient = reduce(np.add, self.pattern.over_slices(gradient_of))
        return Evaluation(x, value, gradient, matrix)

    def gradient_by_unit(self, integral: Integral, unit: Codes, n_units: int) -> Floats:
        """Sum the gradient within units, each of which holds whole groups."""
        model, rows, (row, column) = self.model, self.rows, self.model.cov_entries
        ones = rows.nominal[0]
        result = chain.gradient_by_group(model, rows, integral.by_row, unit, n_units, ones)
        by_entry = rows.effects[row] * integral.by_loading[column]
        scatter(unit, by_entry, ones, result[:, model.layout.random])
        return result


def _with_copies(rows: Rows, pattern: Pattern) -> Rows:
    """Set the pattern's `copies` for weighted groups, and return the rows to go with them.

    A group that counts ω times in all has the log-prior -ωb²/2. In terms of √ω b that is standard
    again, and H has the pivots of a single copy. So only the effects' columns and the weights of
    the pivots in log|H| change (Rabe-Hesketh and Skrondal 2006).
    """
    assert rows.group_weights is not None
    pattern.copies, overall = np.empty(pattern.size), np.ones(len(rows))
    for f in reversed(pattern.grouping.chain):
        overall = overall * rows.group_weights[f]
        pattern.copies[pattern.column[pattern.effects_of[f]]] = overall
    return replace(rows, effects=rows.effects / np.sqrt(pattern.copies[pattern.column]))
