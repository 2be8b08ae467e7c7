"""Refitting many small resamples together.

A small refit is nearly all interpreter overhead. Stacked end to end, each with its own parameters,
hundreds share every pass of the kernels. The steps are plain Newton steps with no line search, so
a resample that does not settle at a clear peak is left for the ordinary route.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from clmpy.fitting.starts import off_boundaries
from clmpy.fitting.task import Task
from clmpy.likelihood import bounds as chain
from clmpy.likelihood.conditional import Conditional
from clmpy.mixed.marginal import Batch
from clmpy.mixed.modes import Integrand
from clmpy.numerics.arrays import Codes, Floats

_SMALL = 4_000  # rows × parameters; beyond this, differencing costs more than the overhead saved
_ITERATIONS, _DIFFERENCE, _LONGEST_STEP = 14, 1e-6, 1.0


def suits(task: Task) -> bool:
    """Say whether resamples of this task gain by being refitted together."""
    model, grouping = task.model, task.grouping
    nested = grouping is None or (not grouping.crossed and task.nodes > 0)
    small = len(task.rows) * (model.size + 1) * task.nodes**model.n_effects <= _SMALL * task.nodes
    return small and nested and model.family.log_concave and model.n_nominal == 1


def refit_together(task: Task, x: Floats, resample: Codes) -> Floats:
    """Give each resample's maximum, or NaN; `task.rows` are the stacked rows."""
    model, count = task.model, int(resample[-1]) + 1
    current, result = (
        np.tile(off_boundaries(model, x), (count, 1)),
        np.full((count, x.size), np.nan),
    )
    seen = np.zeros((count, model.thresholds.n_cuts + 1), dtype=bool)
    seen[resample, task.rows.level] = True
    active, kept, size = np.asarray(seen.all(axis=1)), np.arange(0), task.rows.weights.sum() / count
    for _ in range(_ITERATIONS):
        if not active.any():
            break
        if not 0 < kept.size < 1.5 * active.sum():  # shed the finished ones, now and then
            kept, rows = np.flatnonzero(active), np.flatnonzero(active[resample])
            unit = (active.cumsum(dtype=np.int32) - np.int32(1))[resample[rows]]
            gradients = _gradients(replace(task, rows=task.rows.take(rows)), unit)
        points = current[kept]
        if model.blocks:
            gradients(points)  # a second visit sharpens the modes
        gradient = gradients(points)
        beside = [gradients(points + move) for move in _DIFFERENCE * np.eye(x.size)]
        information = (gradient[:, None] - np.stack(beside, axis=1)) / _DIFFERENCE
        sound = np.isfinite(information.sum(axis=(1, 2)))
        information[~sound], gradient[~sound] = 0, 0
        values, vectors = np.linalg.eigh(information)
        along = np.einsum("bij,bi->bj", vectors, gradient) / np.maximum(np.abs(values), 1e-4)
        step = np.einsum("bij,bj->bi", vectors, along)
        length = np.abs(step).max(axis=1)
        current[kept] = _advanced(
            task, points, step / np.maximum(length / _LONGEST_STEP, 1)[:, None]
        )
        done = active[kept] & (length < 1e-4)
        peak = kept[done & (values[:, 0] > 1e-5 * size)]
        result[peak], active[kept[done]] = current[peak], False
    random = result[:, model.layout.random]
    random[np.abs(random) < 1e-7] = 0
    return result


def _advanced(task: Task, points: Floats, step: Floats) -> Floats:
    """Take each step, shortened so that no gap between cut-points loses more than two thirds."""
    thresholds = task.model.thresholds
    gaps, changes = (np.diff(thresholds.cuts(v[:, : thresholds.size])) for v in (points, step))
    return points + step / np.maximum(1.5 * (-changes / gaps).max(axis=1, initial=0), 1)[:, None]


def _gradients(task: Task, unit: Codes) -> Callable[[Floats], Floats]:
    """Make the function from a parameter vector for each unit to a gradient for each."""
    model, rows, layout = task.model, task.rows, task.model.layout
    batch = task.grouping and Batch(model, rows, task.grouping, task.nodes)
    # Each unit has a run of cut-points, infinite ones included.
    lower = unit * (model.thresholds.n_cuts + 2) + rows.level

    def linear(coefficients: Floats, columns: Floats, offset: Floats | None) -> Floats:
        start = np.zeros(unit.size) if offset is None else offset
        return sum((c[unit] * line for c, line in zip(coefficients.T, columns, strict=True)), start)

    def gradients(points: Floats) -> Floats:
        cuts = np.empty((len(points), model.thresholds.n_cuts + 2))
        cuts[:, 0], cuts[:, -1] = -np.inf, np.inf
        cuts[:, 1:-1] = model.thresholds.cuts(points[:, layout.thresholds])
        bounds = cuts.take([lower + 1, lower]) - linear(
            points[:, layout.location], rows.location, rows.offset
        )
        precision = None
        if model.n_scale or rows.scale_offset is not None:
            precision = np.exp(-linear(points[:, layout.scale], rows.scale, rows.scale_offset))
        if not batch:
            slopes = Conditional(model, rows, points[0], bounds, precision).slopes()
            return chain.gradient_by_group(model, rows, slopes, unit, len(points), rows.nominal[0])
        loadings = np.array(
            [linear(c, rows.effects, None) for c in model.factor(points).transpose(2, 0, 1)]
        )
        integrand = Integrand(
            model, rows, batch.pattern, points.ravel(), bounds, precision, loadings
        )
        if not (mode := batch.mode_of(integrand)):
            return np.full(points.shape, np.nan)
        return batch.gradient_by_unit(batch.derivatives(integrand, mode), unit, len(points))

    return gradients
