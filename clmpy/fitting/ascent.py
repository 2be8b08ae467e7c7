"""The route to the maximum. Each model starts from the best of the simpler ones inside it.

Every step is uphill, so a fit is never beaten by those nested models.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from clmpy.fitting import rivals
from clmpy.fitting.pursuit import Escape
from clmpy.fitting.rivals import Simpler
from clmpy.fitting.starts import thresholds_only, with_random_effects
from clmpy.fitting.summit import Summit, climb
from clmpy.fitting.task import Task
from clmpy.numerics.arrays import Floats
from clmpy.numerics.optimiser import Search

_THIN_FROM, _THIN_BY = 60_000, 16  # rows
_SMOOTH = 1e-4  # a ripple in the log-likelihood that can hide no other peak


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
    concave = task.model.family.log_concave and not task.model.n_scale
    if concave or not (confirm and task.small):
        return summit
    simpler = [*rivals.with_far_shapes(task)]
    if rivals.is_sparse(task):
        simpler += rivals.with_fewer_terms(task)
    return _above_simpler(task, search, summit, simpler)


def _ascend_mixed(task: Task, search: Search, start: Floats | None, confirm: bool) -> Summit | None:
    objective, fixed, family = task.objective(), task.without_random(), task.model.family
    if not (base := ascend(fixed, _rough(search, 1e-7), None)):
        return None
    nested = x = task.widened(fixed, base.x)
    escape = None
    if not base.proper:
        x, escape = _beyond_separation(task, search)

    def higher(summit: Summit | None, starts: Iterable[Floats]) -> Summit | None:
        others = [climb(task, objective, x, search, confirm, escape) for x in starts]
        return _highest([summit, *others])

    summit = higher(None, [] if start is None or escape else [start])
    if not (summit and (summit.proper or summit.optimum.status == "iteration limit")):
        summit = higher(summit, [x := with_random_effects(task.model, x)])
    if summit is None or summit.value < base.value - 1e-9 * objective.size:
        summit = higher(summit, [nested])
    if not (task.small and (confirm or _stalled(summit))):
        return summit

    rippled = False
    if task.nodes < 0 and (laplace := ascend(replace(task, nodes=1), search, None, False)):
        summit = higher(summit, [laplace.x])
        if summit and (rippled := rivals.ripple(task, summit.x, summit.value) > _SMOOTH):
            summit = higher(summit, rivals.on_other_ripples(task, summit.x))
    many_peaks = rippled or rivals.is_sparse(task)
    if summit and summit.proper and not (summit.tied or family.n_free or many_peaks):
        return summit
    for fewer in rivals.with_fewer_blocks(task, x):
        other = climb(task, task.objective(), fewer, search, confirm, escape)
        summit = summit if _stalled(other) else _highest([summit, other])
    simpler = [Simpler(fixed), *rivals.next_simpler(task)]
    if many_peaks and not family.shaped:
        simpler += rivals.with_fewer_terms(task)
    return _above_simpler(task, search, summit, simpler, escape)


def _beyond_separation(task: Task, search: Search) -> tuple[Floats, Escape | None]:
    """Give a start and, if the answers are separated, the way that does it.

    What separates them in a plain logit model does so whatever else the model has.
    """
    x = thresholds_only(task)
    plain = rivals.with_plain_logit(task.without_random().without_scale())
    if not ((summit := ascend(plain, _rough(search, 1e-7), None)) and summit.runaway):
        return x, None
    lines = task.widened(plain, np.linalg.qr(summit.covariance.flat)[0]).T
    x[: task.model.layout.location.stop] = summit.x
    return x, Escape(lines, lines @ x * (3 if task.model.family.link.log_concave else 1e4))


def _above_simpler(
    task: Task,
    search: Search,
    summit: Summit | None,
    simpler_tasks: Iterable[Simpler],
    escape: Escape | None = None,
) -> Summit | None:
    """Search again from the best simpler fit, if that beats the summit or the search stalled."""
    thorough = task.model.family.n_free > 1  # then a simpler fit needs its own second search
    found = [
        (rival.value, simpler.carried(task, rival.x))
        for simpler in simpler_tasks
        if (rival := ascend(simpler.task, _rough(search, 1e-12), None, thorough))
        and not _stalled(rival)
    ]
    stalled = _stalled(summit)
    value, x = max(found, key=lambda pair: pair[0], default=(-np.inf, None))
    if x is None or (summit and not stalled and summit.value > value - 1e-6):
        return summit
    other = climb(task, task.objective(), x, search, True, escape)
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
    if len(found) == 1:
        return found[0]
    top = max((summit.value for summit in found), default=0)
    level = (summit for summit in found if summit.value >= top - 1e-10 * (100 + abs(top)))
    return max(level, key=merits, default=None)


def _starts(task: Task, search: Search) -> Iterator[Floats]:
    if (x := _from_a_sample(task, search)) is not None:
        yield x
        return
    nested = []
    for simpler in rivals.next_simpler(task):
        if summit := ascend(simpler.task, _rough(search, 1e-6), None, confirm=False):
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
    summit = ascend(thin, _rough(search, 1e-5), None, confirm=False)
    sound = summit and np.abs(summit.optimum.step).max() < 0.1 and not summit.tied
    return summit.x if summit and sound else None


def _rough(search: Search, tolerance: float) -> Search:
    return replace(search, tolerance=tolerance, max_iterations=min(search.max_iterations, 100))
