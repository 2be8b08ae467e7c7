"""The usual way to the maximum. Each model starts from the best of the simpler ones inside it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clmpy.fitting import rivals
from clmpy.fitting.pursuit import Escape
from clmpy.fitting.starts import thresholds_only, with_random_effects
from clmpy.fitting.summit import Summit, climb, highest
from clmpy.fitting.task import Task
from clmpy.numerics.arrays import Floats
from clmpy.numerics.optimiser import Search

_THIN_FROM, _THIN_BY = 60_000, 16  # rows


class Route(NamedTuple):
    """Where the way led, and what a further search of a mixed model needs."""

    summit: Summit | None  # None if no point is possible
    start: Floats | None = None
    escape: Escape | None = None


def follow(task: Task, search: Search, start: Floats | None, confirm: bool) -> Route:
    """Climb from `start` if that leads to a peak, and otherwise from the simpler models."""
    if task.model.blocks:
        return _follow_mixed(task, search, start, confirm)
    objective = task.objective()
    summit = None if start is None else climb(task, objective, start, search, confirm)
    if summit and (summit.optimum.settled or summit.optimum.status == "iteration limit"):
        return Route(summit)
    summits = [climb(task, objective, x, search, confirm) for x in _starts(task, search)]
    summit = highest([*summits, summit])
    return Route(summit or climb(task, objective, thresholds_only(task), search, confirm))


def _follow_mixed(task: Task, search: Search, start: Floats | None, confirm: bool) -> Route:
    objective, fixed = task.objective(), task.without_random()
    if not (base := _roughly(fixed, search, 1e-7, confirm=True)):
        return Route(None)
    nested = x = task.widened(fixed, base.x)
    escape = None
    if not base.proper:
        x, escape = _beyond_separation(task, search)
    x = with_random_effects(task.model, x)

    def higher(summit: Summit | None, start: Floats) -> Summit | None:
        return highest([summit, climb(task, objective, start, search, confirm, escape)])

    summit = None if start is None or escape else higher(None, start)
    if not (summit and (summit.proper or summit.optimum.status == "iteration limit")):
        summit = higher(summit, x)
    if summit is None or summit.value < base.value - 1e-9 * objective.size:
        summit = higher(summit, nested)
    return Route(summit, x, escape)


def _beyond_separation(task: Task, search: Search) -> tuple[Floats, Escape | None]:
    """Give a start and, if the answers are separated, the way that does it.

    What separates them in a plain logit model does so whatever else the model has.
    """
    x = thresholds_only(task)
    plain = rivals.with_plain_logit(task.without_random().without_scale())
    if not ((summit := _roughly(plain, search, 1e-7, confirm=True)) and summit.runaway):
        return x, None
    lines = task.widened(plain, np.linalg.qr(summit.covariance.flat)[0]).T
    x[: task.model.layout.location.stop] = summit.x
    return x, Escape(lines, lines @ x * (3 if task.model.family.link.log_concave else 1e4))


def _starts(task: Task, search: Search) -> Iterator[Floats]:
    if (x := _from_a_sample(task, search)) is not None:
        yield x
        return
    nested = []
    for simpler in rivals.next_simpler(task):
        if summit := _roughly(simpler.task, search, 1e-4):
            nested.append((summit.value, simpler.carried(task, summit.x)))
    nested.sort(key=lambda pair: -pair[0])
    yield from (x for _, x in nested[: None if task.small else 1])
    if not nested or (task.small and not task.model.family.log_concave):
        yield thresholds_only(task)


def _from_a_sample(task: Task, search: Search) -> Floats | None:
    """Fit a small share of many rows, if that is enough to settle every parameter."""
    model, n = task.model, len(task.rows)
    if n < max(_THIN_FROM, 30 * _THIN_BY * model.size):
        return None
    sample = np.arange(0, n - _THIN_BY, _THIN_BY)
    sample += np.random.default_rng(0).integers(_THIN_BY, size=sample.size)
    thin = replace(task, rows=task.rows.take(sample))
    if not np.bincount(thin.rows.level, minlength=model.thresholds.n_cuts + 1).all():
        return None
    summit = _roughly(thin, search, 1e-5)
    sound = summit and np.abs(summit.optimum.step).max() < 0.1 and not summit.tied
    return summit.x if summit and sound else None


def _roughly(task: Task, search: Search, tolerance: float, confirm: bool = False) -> Summit | None:
    rough = replace(search, tolerance=tolerance, max_iterations=min(search.max_iterations, 100))
    return follow(task, rough, None, confirm).summit
