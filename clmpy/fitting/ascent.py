"""The route to the maximum. Each model starts from the best of the simpler ones inside it.

Every step is uphill, so a fit is never beaten by those nested models.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from clmpy import links
from clmpy.fitting.starts import thresholds_only, with_random_effects
from clmpy.fitting.summit import Summit, climb
from clmpy.fitting.task import Task
from clmpy.likelihood.family import Family
from clmpy.numerics.arrays import Floats
from clmpy.numerics.optimiser import Search

_THIN_FROM, _THIN_BY = 60_000, 16  # rows
_SMALL = 2_000  # rows; below this, a second look for a higher peak costs next to nothing


def ascend(task: Task, search: Search, start: Floats | None, confirm: bool = True) -> Summit | None:
    """Maximise the likelihood, from `start` if that is possible; give None if no point is."""
    if task.model.blocks:
        return _ascend_mixed(task, search, start, confirm)
    objective = task.objective()
    for candidates in ([] if start is None else [start], _starts(task, search)):
        summits = [climb(task, objective, x, search, confirm) for x in candidates]
        if any(summits):
            return max(filter(None, summits), key=lambda summit: round(summit.value, 8))
    return climb(task, objective, thresholds_only(task), search, confirm)


def _ascend_mixed(task: Task, search: Search, start: Floats | None, confirm: bool) -> Summit | None:
    objective, fixed = task.objective(), task.without_random()
    if not (base := ascend(fixed, _rough(search, 1e-7), None)):
        return None
    nested, runaway = task.widened(fixed, base.x), None
    if base.runaway and _shifts_only(fixed, base.covariance.flat):
        # What separates the answers does so whatever the random effects are.
        runaway, start = task.widened(fixed, base.covariance.flat), None
        nested += runaway @ (nested @ runaway)
    summit = None if start is None else climb(task, objective, start, search, confirm)
    if summit is None:
        x = with_random_effects(task.model, nested)
        summit = climb(task, objective, x, search, confirm, runaway)
    if summit is None or summit.value < base.value - 1e-9 * objective.size:
        other = climb(task, objective, nested, search, confirm, runaway)
        summit = max(filter(None, [summit, other]), key=lambda s: s.value, default=None)
    return summit


def _starts(task: Task, search: Search) -> Iterator[Floats]:
    model, n = task.model, len(task.rows)
    if n >= _THIN_FROM and n >= 30 * _THIN_BY * model.size:
        sample = np.arange(0, n - _THIN_BY, _THIN_BY)
        sample += np.random.default_rng(0).integers(_THIN_BY, size=sample.size)
        thin = replace(task, rows=task.rows.take(sample))
        if np.bincount(thin.rows.level, minlength=model.thresholds.n_cuts + 1).all():
            summit = ascend(thin, _rough(search, 1e-5), None, confirm=False)
            if summit and np.abs(summit.optimum.step).max() < 0.1 and not summit.tied:
                yield summit.x
                return
    nested = []
    for simpler, free in _nested(task):
        if summit := ascend(simpler, _rough(search, 1e-6), None, confirm=False):
            x = task.widened(simpler, summit.x)
            x[model.layout.family] = summit.x[simpler.model.layout.family] if free is None else free
            nested.append((summit.value, x))
    nested.sort(key=lambda pair: -pair[0])
    yield from (x for _, x in nested[: None if n < _SMALL else 1])
    if not nested or (n < _SMALL and not model.family.log_concave):
        yield thresholds_only(task)


def _nested(task: Task) -> Iterator[tuple[Task, list[float] | None]]:
    """Yield the next simpler tasks, each with the family's free numbers that make it so."""
    family = task.model.family
    if family.shaped:
        for free, link in family.shaped.named_members.items():
            simpler = Family(link, family.guessing or 0.0, family.n_choices)
            yield task.with_family(simpler), [free, 0.0][: family.n_free]
    elif family.guessing is None:
        yield task.with_family(replace(family, guessing=0.0)), [0.0]
    elif task.model.n_scale:
        yield task.without_scale(), None
    elif not family.log_concave and len(task.rows) < _SMALL:  # not nested, but has one peak
        yield task.with_family(Family(links.Logit(), 0.0, family.n_choices)), []


def _shifts_only(task: Task, directions: Floats) -> bool:
    return bool(np.abs(directions[task.model.layout.location.stop :]).max(initial=0) < 1e-4)


def _rough(search: Search, tolerance: float) -> Search:
    return replace(search, tolerance=tolerance, max_iterations=min(search.max_iterations, 100))
