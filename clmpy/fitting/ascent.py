"""The route to the maximum. Each model starts from the best of the simpler ones inside it.

Every step is uphill, so a fit is never beaten by those nested models.
"""

from collections.abc import Iterable, Iterator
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
_SPARSE = 5  # rows for each parameter; with fewer, a likelihood that is not concave has many peaks

Simpler = tuple[Task, list[float]]  # a task, and values for the family's numbers that it lacks


def ascend(task: Task, search: Search, start: Floats | None, confirm: bool = True) -> Summit | None:
    """Maximise the likelihood, from `start` if that is possible; give None if no point is."""
    if task.model.blocks:
        return _ascend_mixed(task, search, start, confirm)
    objective = task.objective()
    summit = None if start is None else climb(task, objective, start, search, confirm)
    if summit and (summit.optimum.settled or summit.optimum.status == "iteration limit"):
        return summit
    summits = [climb(task, objective, x, search, confirm) for x in _starts(task, search)]
    summit = _highest([*summits, summit])
    summit = summit or climb(task, objective, thresholds_only(task), search, confirm)
    if confirm and not _concave(task) and _sparse(task):
        return _above_simpler(task, search, summit, _with_fewer_terms(task))
    return summit


def _ascend_mixed(task: Task, search: Search, start: Floats | None, confirm: bool) -> Summit | None:
    objective, fixed, family = task.objective(), task.without_random(), task.model.family
    if not (base := ascend(fixed, _rough(search, 1e-7), None)):
        return None
    nested = x = task.widened(fixed, base.x)
    runaway = None
    if not base.proper:
        x, runaway = _beyond_separation(task, search)
    summit = None
    if start is not None and runaway is None:
        summit = climb(task, objective, start, search, confirm)
    if not (summit and (summit.proper or summit.optimum.status == "iteration limit")):
        x = with_random_effects(task.model, x)
        summit = _highest([climb(task, objective, x, search, confirm, runaway), summit])
    if summit is None or summit.value < base.value - 1e-9 * objective.size:
        summit = _highest([summit, climb(task, objective, nested, search, confirm, runaway)])
    if task.n_rows >= _SMALL or not (confirm or _stalled(summit)):
        return summit
    # Nodes that do not follow the modes make a surface with several peaks.
    if task.nodes < 0 and (laplace := ascend(replace(task, nodes=1), search, None, False)):
        summit = _highest([summit, climb(task, objective, laplace.x, search, confirm, runaway)])
    if summit and summit.proper and not (summit.tied or family.n_free or _sparse(task)):
        return summit
    for fewer in _with_fewer_blocks(task, x):
        other = climb(task, task.objective(), fewer, search, confirm, runaway)
        summit = summit if _stalled(other) else _highest([summit, other])
    simpler: list[Simpler] = [(fixed, []), *_nested(task), *_with_fewer_terms(task)]
    return _above_simpler(task, search, summit, simpler, runaway)


def _beyond_separation(task: Task, search: Search) -> tuple[Floats, Floats | None]:
    """Give a start and, if the answers are separated, the directions that it lies far along.

    What separates them in a plain logit model does so whatever else the model has.
    """
    family, x = task.model.family, thresholds_only(task)
    plain = task.without_random().without_scale()
    plain = plain.with_family(Family(links.Logit(), 0.0, family.n_choices))
    if not ((summit := ascend(plain, _rough(search, 1e-7), None)) and summit.runaway):
        return x, None
    runaway = task.widened(plain, np.linalg.qr(summit.covariance.flat)[0])
    shifts = slice(task.model.layout.location.stop)
    x[shifts] = summit.x
    travelled = runaway @ (x @ runaway)
    return x + travelled * (2 if family.link.log_concave else 1e4), runaway


def _above_simpler(
    task: Task,
    search: Search,
    summit: Summit | None,
    simpler_tasks: Iterable[Simpler],
    runaway: Floats | None = None,
) -> Summit | None:
    """Search again from the best simpler fit, if that beats the summit or the search stalled."""
    thorough = task.model.family.n_free > 1  # then a simpler fit needs its own second search
    rivals = [
        (rival.value, _carried(task, simpler, free, rival.x))
        for simpler, free in simpler_tasks
        if (rival := ascend(simpler, _rough(search, 1e-12), None, thorough)) and not _stalled(rival)
    ]
    stalled = _stalled(summit)
    value, x = max(rivals, key=lambda pair: pair[0], default=(-np.inf, None))
    if x is None or (summit and not stalled and summit.value > value - 1e-6):
        return summit
    other = climb(task, task.objective(), x, search, True, runaway)
    if stalled and task.grouping and other and other.optimum.status == "converged":
        return other  # the height of a spike in Laplace's approximation means nothing
    return _highest([summit, other])


def _stalled(summit: Summit | None) -> bool:
    return not summit or summit.optimum.status == "stalled"


def _highest(summits: Iterable[Summit | None]) -> Summit | None:
    """Give the highest. Of equals, one that was truly reached, and one that shows up a ridge."""

    def merits(summit: Summit) -> tuple[bool, bool]:
        ridge = summit.covariance.flat.size and not (summit.on_boundary.size or summit.runaway)
        return summit.optimum.status == "converged", bool(ridge)

    found = [summit for summit in summits if summit]
    top = max((summit.value for summit in found), default=0)
    level = (summit for summit in found if summit.value >= top - 1e-10 * (100 + abs(top)))
    return max(level, key=merits, default=None)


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
            nested.append((summit.value, _carried(task, simpler, free, summit.x)))
    nested.sort(key=lambda pair: -pair[0])
    yield from (x for _, x in nested[: None if task.n_rows < _SMALL else 1])
    if not nested or (task.n_rows < _SMALL and not model.family.log_concave):
        yield thresholds_only(task)


def _nested(task: Task) -> Iterator[Simpler]:
    """Yield the next simpler tasks."""
    family = task.model.family
    if family.shaped:
        for free, link in family.shaped.named_members.items():
            yield task.with_family(replace(family, link=link)), [free]
    elif family.guessing is None:
        yield task.with_family(replace(family, guessing=0.0)), [0.0]
        if task.model.n_scale and task.n_rows < _SMALL:
            yield task.without_scale(), []
    elif task.model.n_scale:
        yield task.without_scale(), []
    elif not family.log_concave and task.n_rows < _SMALL:  # not nested, but has one peak
        yield task.with_family(Family(links.Logit(), 0.0, family.n_choices)), []


def _with_fewer_terms(task: Task) -> Iterator[Simpler]:
    if task.model.family.shaped or not _sparse(task):
        return
    if task.model.n_nominal > 1:
        yield task.without_nominal(), []
    for columns in range(task.model.n_location):
        yield task.with_location(columns), []


def _with_fewer_blocks(task: Task, x: Floats) -> Iterator[Floats]:
    """Yield starts without one random term. A search leaves it out until it has found a top."""
    model = task.model
    if len(model.blocks) > 1 and not model.family.n_free:
        for _, effects in model.blocks:
            fewer, row = x.copy(), model.factor_entries[0]
            fewer[model.layout.random] *= (row < effects.start) | (row >= effects.stop)
            yield fewer


def _carried(task: Task, simpler: Task, free: list[float], x: Floats) -> Floats:
    wide = task.widened(simpler, x)
    wide[task.model.layout.family] = [*free, *x[simpler.model.layout.family]]
    return wide


def _concave(task: Task) -> bool:
    return task.model.family.log_concave and not task.model.n_scale


def _sparse(task: Task) -> bool:
    return task.n_rows < _SPARSE * task.model.size and task.rows.weights.sum() < _SMALL


def _rough(search: Search, tolerance: float) -> Search:
    return replace(search, tolerance=tolerance, max_iterations=min(search.max_iterations, 100))
