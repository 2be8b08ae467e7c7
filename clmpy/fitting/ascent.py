"""The highest peak: the usual route and, where there may be several, a second look.

The second look fits the models inside this one just as they would be fitted alone, and climbs from
any that does better. A fit that still ends below one of them does not claim to have converged.
"""

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from clmpy.fitting import rivals
from clmpy.fitting.rivals import Simpler
from clmpy.fitting.route import Route, follow
from clmpy.fitting.summit import Summit, climb, highest
from clmpy.fitting.task import Task
from clmpy.numerics.arrays import Floats
from clmpy.numerics.optimiser import Search

_MANY_STEPS = 4_000  # after which the nested models get no second look of their own
_MOST_STEPS = 15_000  # after which no more rivals are tried
_SPARSE, _SPARSE_IF_ODD = 5, 30  # rows for each parameter and hazard
_SHORTFALL = 1e-5  # per answer: a fit that stays this far below a nested one has failed
_SMOOTH = 1e-4  # a ripple in the log-likelihood that can hide no other peak


def ascend(task: Task, search: Search, start: Floats | None, confirm: bool = True) -> Summit | None:
    """Maximise the likelihood, from `start` if that is possible; give None if no point is."""
    route = follow(task, search, start, confirm)
    refitted = start is not None and not task.grouping and route.summit and route.summit.proper
    if refitted or not (task.small and (confirm or (task.grouping and _stalled(route.summit)))):
        return route.summit
    return _SecondLook(search).beyond(task, route)


class _SecondLook:
    """Remembers the nested models, since there are many ways down to each."""

    def __init__(self, search: Search) -> None:
        def counted(value: float) -> None:
            self._steps += 1
            search.report(value)

        self._search, self._steps = replace(search, report=counted), 0
        self._summits: dict[Hashable, Summit | None] = {}

    def beyond(self, task: Task, route: Route) -> Summit | None:
        """Give the route's summit, or a higher one."""
        summit, hazards = route.summit, rivals.hazards(task)
        if not (hazards or task.grouping):
            return summit
        if summit and summit.optimum.status == "iteration limit":
            return summit
        rippled = False
        if task.nodes < 0 and (laplace := self._alone(replace(task, nodes=1))):
            summit = highest([summit, *self._climbs(task, route, [laplace.x])])
            if summit and (rippled := rivals.ripple(task, summit.x, summit.value) > _SMOOTH):
                starts = rivals.on_other_ripples(task, summit.x)
                summit = highest([summit, *self._climbs(task, route, starts)])
        odd = not (summit and summit.proper and not summit.tied)
        rugged = rippled or rivals.is_sparse(task, _SPARSE_IF_ODD if odd and hazards else _SPARSE)
        if not (odd or rugged or task.model.family.n_free):
            return summit
        if route.start is not None:
            others = self._climbs(task, route, rivals.with_other_variances(task, route.start))
            summit = highest([summit, *(s for s in others if not (task.spiky and _stalled(s)))])
        elif rugged and summit and summit.proper:
            starts = rivals.with_far_scales(task, summit.x)
            summit = highest([summit, *self._climbs(task, route, starts)])
        lost = summit and summit.optimum.status == "drifting"  # it claims nothing
        return self._above(task, route, summit, rivals.nested(task, rugged and not lost))

    def _above(
        self, task: Task, route: Route, summit: Summit | None, nested: Iterable[Simpler]
    ) -> Summit | None:
        """Search again from each rival that beats the summit, or from the best if that stalled."""
        found = [
            (rival, simpler)
            for simpler in nested
            if (rival := self._alone(simpler.task, not simpler.is_probe)) and not _stalled(rival)
        ]
        for rank, (rival, simpler) in enumerate(sorted(found, key=lambda pair: -pair[0].value)):
            if summit and summit.value > rival.value - 1e-6 and (rank or not _stalled(summit)):
                break
            x = simpler.carried(task, rival.x)
            other = climb(task, task.objective(), x, self._search, True, route.escape)
            if _stalled(summit) and task.spiky and other and other.optimum.status == "converged":
                summit = None  # the height of a spike in Laplace's approximation means nothing
            summit = highest([summit, other])
        floor = max((r.value for r, simpler in found if not simpler.is_probe), default=-math.inf)
        if summit and summit.value < floor - _SHORTFALL * task.rows.weights.sum():
            return replace(summit, optimum=replace(summit.optimum, status="stalled"))
        return summit

    def _alone(self, task: Task, again: bool = True) -> Summit | None:
        model = task.model
        key = model.n_nominal, model.n_location, model.n_scale, model.family, model.size, task.nodes
        if key not in self._summits and self._steps < _MOST_STEPS:
            route = follow(task, self._search, None, True)
            again = again and self._steps < _MANY_STEPS
            self._summits[key] = self.beyond(task, route) if again else route.summit
        return self._summits.get(key)

    def _climbs(
        self, task: Task, route: Route, starts: Iterable[Floats]
    ) -> Iterator[Summit | None]:
        for x in starts:
            if self._steps < _MOST_STEPS:
                yield climb(task, task.objective(), x, self._search, True, route.escape)


def _stalled(summit: Summit | None) -> bool:
    return not summit or summit.optimum.status == "stalled"
