"""Batched refits: many small resamples at once.

A small refit is nearly all interpreter overhead. Stacked end to end, each with its own parameters,
hundreds share every pass of the kernels. The steps are plain Newton steps with no line search, so
a resample that does not settle at an isolated maximum is left to the ordinary search.
"""

from collections.abc import Callable

import numpy as np

from clmpy.fitting.fit import Fit
from clmpy.fitting.starts import interior
from clmpy.likelihood import bounds as chain
from clmpy.likelihood.conditional import Conditional
from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.mixed.marginal import Batch
from clmpy.mixed.modes import Integrand
from clmpy.mixed.rules import AdaptiveQuadrature, Laplace
from clmpy.numerics.arrays import Codes, Floats, Mask

_SMALL = 4_000  # rows × parameters; beyond this, differencing costs more than the overhead saved
_ITERATIONS = 14  # from the fit's estimates, a regular resample needs about half as many
# In scaled parameters:
_DIFFERENCE = 1e-6  # for the information, by forward differences of the gradient
_LONGEST_STEP = 1.0  # in place of a line search
_LAST_STEP = 1e-4  # the error after it is about its square
_LEAST_CURVATURE = 1e-5  # per observation, at an isolated maximum


def can_batch(fit: Fit) -> bool:
    """Say whether resamples of this fit gain by being refitted at once."""
    model, rule, points = fit.model, fit.rule, 1.0
    if rule and fit.grouping:
        if fit.grouping.crossed or not isinstance(rule, Laplace | AdaptiveQuadrature):
            return False
        points = rule.n_points(model) ** (1 - 1 / model.n_effects)
    small = len(fit.scaled_rows) * (model.size + 1) * points <= _SMALL
    plain = model.family.unimodal and model.n_nominal == 1 and fit.rows.group_weights is None
    return small and plain and fit.placed_levels.size == fit.n_levels


def batched_refits(fit: Fit, rows: Rows, resample: Codes) -> Floats:
    """Return each resample's reported estimates, or NaN, from their rows stacked end to end.

    A flexible threshold beyond a resample's lowest or highest level is held at infinity.
    """
    model, x, count = fit.model, fit.x, int(resample[-1]) + 1
    rows = fit.scaling.scale_rows(rows)
    current, result = np.tile(interior(model, x), (count, 1)), np.full((count, x.size), np.nan)
    active, infinite = _used_levels(model, rows, resample, count)
    kept, size = np.arange(0), rows.weights.sum() / count
    for _ in range(_ITERATIONS):
        if not active.any():
            break
        if not 0 < kept.size < 1.5 * active.sum():  # drop the finished ones, now and then
            kept, own = np.flatnonzero(active), np.flatnonzero(active[resample])
            unit = (active.cumsum(dtype=np.int32) - np.int32(1))[resample[own]]
            gradients = _gradients(fit, rows.take(own), unit, infinite[kept])
            held, cut = np.nonzero(infinite[kept])
        points = current[kept]
        if model.blocks:
            gradients(points)  # a second evaluation refines the conditional modes
        gradient = gradients(points)
        shifted = [gradients(points + move) for move in _DIFFERENCE * np.eye(x.size)]
        information = (gradient[:, None] - np.stack(shifted, axis=1)) / _DIFFERENCE
        finite = np.isfinite(information.sum(axis=(1, 2)))
        information[~finite], gradient[~finite] = 0, 0
        information[held, cut, cut] = size  # its gradient is zero, so it does not move
        values, vectors = np.linalg.eigh(information)
        along = np.einsum("bij,bi->bj", vectors, gradient) / np.maximum(np.abs(values), 1e-4)
        step = np.einsum("bij,bj->bi", vectors, along)
        length = np.abs(step).max(axis=1)
        step /= np.maximum(length / _LONGEST_STEP, 1)[:, None]
        current[kept] = _advanced(model, points, step, infinite[kept])
        done = active[kept] & (length < _LAST_STEP)
        isolated = kept[done & (values[:, 0] > _LEAST_CURVATURE * size)]
        result[isolated], active[kept[done]] = current[isolated], False
    random = result[:, model.layout.random]
    random[np.abs(random) < 1e-7] = 0  # on the boundary, but for the last step's error
    estimates = fit.to_reported(result)
    estimates[:, fit.aliased] = np.nan
    if model.thresholds.flexible:
        estimates[:, model.layout.thresholds] += infinite
    return estimates


def _used_levels(model: Model, rows: Rows, resample: Codes, count: int) -> tuple[Mask, Floats]:
    """Mark the resamples whose levels allow a batched refit; return their cut-points' 0 or ±∞."""
    used = np.zeros((count, model.thresholds.n_cuts + 1), dtype=bool)
    used[resample, rows.level] = True
    if not model.thresholds.flexible:
        return np.asarray(used.all(axis=1)), np.zeros((count, model.thresholds.n_cuts))
    below, total = used.cumsum(axis=1)[:, :-1], used.sum(axis=1)
    infinite = np.select([below == 0, below == total[:, None]], [-np.inf, np.inf])
    return (total > 1) & (np.isfinite(infinite).sum(axis=1) == total - 1), infinite


def _advanced(model: Model, points: Floats, step: Floats, infinite: Floats) -> Floats:
    """Take each step, shortened so that no gap between cut-points loses more than two thirds."""
    thresholds = model.thresholds
    gaps, changes = (np.diff(thresholds.cuts(v[:, : thresholds.size])) for v in (points, step))
    gaps[np.isinf(infinite[:, 1:]) | np.isinf(infinite[:, :-1])] = np.inf
    return points + step / np.maximum(1.5 * (-changes / gaps).max(axis=1, initial=0), 1)[:, None]


def _gradients(fit: Fit, rows: Rows, unit: Codes, infinite: Floats) -> Callable[[Floats], Floats]:
    """Make the map from (resamples, p) parameters to gradients; `unit` is a row's resample."""
    model, layout = fit.model, fit.model.layout
    batch = fit.grouping and fit.rule and Batch(model, rows, fit.grouping, fit.rule)
    # Each unit has a run of cut-points, infinite ones included.
    lower = unit * (model.thresholds.n_cuts + 2) + rows.level

    def linear(coefficients: Floats, columns: Floats, offset: Floats | None) -> Floats:
        start = np.zeros(unit.size) if offset is None else offset
        return sum((c[unit] * line for c, line in zip(coefficients.T, columns, strict=True)), start)

    def gradients(points: Floats) -> Floats:
        cuts = np.empty((len(points), model.thresholds.n_cuts + 2))
        cuts[:, 0], cuts[:, -1] = -np.inf, np.inf
        cuts[:, 1:-1] = model.thresholds.cuts(points[:, layout.thresholds]) + infinite
        bounds = cuts.take([lower + 1, lower]) - linear(
            points[:, layout.location], rows.location, rows.offset
        )
        inv_scale = None
        if model.n_scale or rows.scale_offset is not None:
            inv_scale = np.exp(-linear(points[:, layout.scale], rows.scale, rows.scale_offset))
        if not batch:
            by_row = Conditional(model, rows, points[0], bounds, inv_scale).row_gradient()
            return chain.gradient_by_group(model, rows, by_row, unit, len(points), rows.nominal[0])
        loadings = np.array(
            [linear(c, rows.effects, None) for c in model.cov_factor(points).transpose(2, 0, 1)]
        )
        integrand = Integrand(
            model, rows, batch.pattern, points.ravel(), bounds, inv_scale, loadings
        )
        mode = batch.mode_of(integrand)
        if not (integral := mode and batch.integrate(integrand, mode)):
            return np.full(points.shape, np.nan)
        return batch.gradient_by_unit(integral, unit, len(points))

    return gradients
