"""Starting values."""

import numpy as np

from clmpy.fitting.task import Task
from clmpy.likelihood.model import Model
from clmpy.numerics.arrays import Floats

_OFF_BOUNDARY = 0.15


def thresholds_only(task: Task) -> Floats:
    """Fit the cut-points to the answers' shares, with slopes that cancel any offset."""
    model, rows = task.model, task.rows
    x, thresholds = np.zeros(model.size), model.thresholds
    if model.family.shaped:
        x[model.layout.family.start] = next(iter(model.family.shaped.named_members))
    counts = np.bincount(rows.level, rows.weights, thresholds.n_cuts + 1)
    counts = np.maximum(counts, counts.sum() * (1e-12 if thresholds.flexible else 1e-3))
    cuts = model.family.link_at(x[model.layout.family]).ppf(counts.cumsum()[:-1] / counts.sum())
    if rows.offset is not None:
        absorbs = thresholds.shift is not None
        columns = np.vstack([rows.nominal[: int(absorbs)], rows.location])
        weighted = columns * rows.weights
        fit = np.linalg.lstsq(weighted @ columns.T, weighted @ rows.offset, rcond=None)[0]
        x[model.layout.location] = -fit[int(absorbs) :]
        cuts += fit[0] if absorbs else 0
    x[: thresholds.size] = thresholds.nearest(cuts)
    x[model.layout.random] = _spread(model, 1.0)
    return off_boundaries(model, x)


def with_random_effects(model: Model, x: Floats) -> Floats:
    """Give middling variances to a fit that had none, and undo their dilution of the rest."""
    variance = model.family.link_at(x[model.layout.family]).variance
    sd = min(variance, 4.0) ** 0.5
    x = x.copy()
    x[model.layout.random] = entries = _spread(model, sd)
    x[: model.layout.location.stop] *= np.sqrt(1 + entries @ entries / sd**2)
    return off_boundaries(model, x)


def off_boundaries(model: Model, x: Floats) -> Floats:
    """Move away from the boundaries, where the gradient is zero whatever the data say."""
    layout, x = model.layout, x.copy()
    if layout.family.start < x.size:
        bounded = np.zeros(x.size, dtype=bool)
        bounded[layout.family], bounded[layout.random] = True, np.equal(*model.factor_entries)
        if model.family.shaped:
            bounded[layout.family.start] = model.family.shaped.has_boundary
        x[bounded & (np.abs(x) < 0.02)] = _OFF_BOUNDARY
    return x


def _spread(model: Model, sd: float) -> Floats:
    return np.equal(*model.factor_entries) * (0.55 * sd / max(model.n_effects, 1) ** 0.5)
