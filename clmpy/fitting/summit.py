"""One search from one start, and what the ground is like where it ends."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from clmpy.fitting.control import TIGHT
from clmpy.fitting.ordering import search_in_order
from clmpy.fitting.plane import Stop
from clmpy.fitting.pursuit import Escape, Pursuit, bends, beyond_reach, drifts, press_on, pursue
from clmpy.fitting.task import Task
from clmpy.numerics.arrays import Floats, Indices
from clmpy.numerics.information import Covariance, Information, invert, plus_trailing
from clmpy.numerics.objective import Objective
from clmpy.numerics.optimiser import Optimum, Search, differenced_information

_NEAR_BOUNDARY = 3e-3
_SLIGHT = 3e-3  # a curvature, relative to that along the axes


@dataclass(frozen=True)
class Summit:
    """The end of a search, in the task's coordinates."""

    x: Floats
    optimum: Optimum  # in the coordinates of the plane that was searched
    covariance: Covariance
    runaway: bool  # the likelihood keeps rising along the covariance's flat directions
    tied: bool  # some cut-points are held together
    on_boundary: Indices  # entries of x that are exactly zero

    @property
    def value(self) -> float:
        """The log-likelihood."""
        return self.optimum.value

    @property
    def proper(self) -> bool:
        """Whether the search ended on a single peak."""
        return self.optimum.status == "converged" and not self.covariance.flat.size


def climb(
    task: Task,
    objective: Objective,
    x: Floats,
    search: Search,
    confirm: bool = True,
    escape: Escape | None = None,
) -> Summit | None:
    """Search from `x`, or give None if it is impossible."""
    held = np.empty((0, x.size))
    if escape:
        x, held = escape.placed(x), escape.lines
    if not (found := _search(task, objective, x, held, search, confirm)):
        return None
    stop, onward = found
    optimum, plane = stop.optimum, stop.plane
    if confirm and _has_other_modes(task, objective, stop):
        optimum = replace(optimum, status="stalled")
    x, on_boundary = _snapped(task, objective, stop.x, optimum.value)
    rough = np.abs(optimum.step).max(initial=0) > 1e-8 and task.small
    if confirm and rough and optimum.settled and plane.exact_information:
        optimum = replace(optimum, information=plane(optimum.x, information=True).information)
    elif confirm and not plane.exact_information and _may_be_a_ridge(task, stop):
        optimum = replace(optimum, information=differenced_information(plane, optimum.x))
    covariance = _covariance(task, stop, optimum, on_boundary)
    known = held if onward is None else np.vstack([held, onward])
    rises = bool(len(known)) or _keeps_rising(task, objective, x, optimum.value, covariance.flat)
    perfect = abs(optimum.value) < 1e-6 * objective.size
    if rises and optimum.status == "converged" and beyond_reach(task, x) and not perfect:
        optimum = replace(optimum, status="drifting")
    if len(known):
        covariance = replace(covariance, flat=np.hstack([covariance.flat, known.T]))
    return Summit(x, optimum, covariance, rises, stop.tied, on_boundary)


def highest(summits: Iterable[Summit | None]) -> Summit | None:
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


def _search(
    task: Task, objective: Objective, x: Floats, held: Floats, search: Search, confirm: bool
) -> Pursuit | None:
    """Search, with a pursuit each time that drifts."""
    search = replace(search, drifts=partial(drifts, task))
    stop, spent = search_in_order(task, objective, x, held, search, confirm), 0
    if stop and confirm and search.tolerance > TIGHT and not stop.optimum.settled:
        search = replace(search, tolerance=TIGHT)  # only that shows whether the top is ever reached
        stop = search_in_order(task, objective, stop.x, held, search, confirm)
    while stop and stop.optimum.status == "drifting":
        spent += stop.optimum.iterations
        if (pursuit := pursue(task, objective, stop, held, search)).onward is not None:
            return pursuit
        rest = replace(search, max_iterations=search.max_iterations - spent)
        stop = search_in_order(task, objective, pursuit.stop.x, held, rest, confirm)
    if stop and len(held) and stop.optimum.status == "converged":
        stop = press_on(task, objective, stop, held, replace(search, drifts=None))
    if stop and spent:
        stop = replace(
            stop, optimum=replace(stop.optimum, iterations=stop.optimum.iterations + spent)
        )
    return Pursuit(stop, None) if stop else None


def _has_other_modes(task: Task, objective: Objective, stop: Stop) -> bool:
    """Say whether the value depends on the way there, because a group's effect has two modes."""
    if not task.grouping or task.model.family.log_concave or stop.optimum.status != "converged":
        return False
    afresh = task.objective()(stop.x).value
    return not abs(afresh - stop.optimum.value) < 1e-6 * objective.size


def _may_be_a_ridge(task: Task, stop: Stop) -> bool:
    """Say whether a curvature is so slight that it may come from being taken beside the top."""
    if stop.optimum.status != "converged":
        return False
    slight = stop.lifted(invert(stop.optimum.information, 0.0, _SLIGHT).flat)
    return bool(np.abs(slight[task.model.layout.scale.start :]).max(initial=0) > 0.1)


def boundary_candidates(task: Task, x: Floats) -> Indices:
    """List the entries near a boundary: a squared family parameter, or a column of Λ."""
    model, near = task.model, np.abs(x) < _NEAR_BOUNDARY
    layout, (row, column) = model.layout, model.factor_entries
    near[: layout.family.start] = False
    if model.family.shaped and not model.family.shaped.has_boundary:
        near[layout.family.start] = False
    near[layout.random] &= near[layout.random][row == column][column]
    return np.flatnonzero(near)


def _snapped(task: Task, objective: Objective, x: Floats, value: float) -> tuple[Floats, Indices]:
    """Put entries that have all but reached their boundary on it."""
    entries: Indices = np.arange(0)
    if task.model.layout.family.start < x.size:
        candidates = boundary_candidates(task, x)
        for entries in (candidates, candidates[np.abs(x[candidates]) < 1e-5]):
            trial = x.copy()
            trial[entries] = 0
            tiny = np.abs(x[entries]).max(initial=0) < 1e-5
            if tiny or objective(trial).value >= value - 1e-12 * objective.size:
                return trial, entries
    return x, entries


def _covariance(task: Task, stop: Stop, optimum: Optimum, on_boundary: Indices) -> Covariance:
    """Invert the information. A parameter on its boundary is uncorrelated with the rest."""
    objective, basis = stop.plane, stop.basis

    def inverse(information: Information, floor: float, noise: float) -> Covariance:
        if on_boundary.size:
            first = on_boundary[0]
            across = (np.eye(optimum.x.size - first) if basis is None else basis[first:])[
                on_boundary - first
            ]
            information = plus_trailing(information, objective.size * across.T @ across)
        return invert(information, floor, noise)

    floor = 0.0 if optimum.settled else 1e-9 * objective.size
    covariance = inverse(optimum.information, floor, 1e-6 if objective.exact_information else 1e-5)
    analytic = objective.exact_information and not task.model.family.shaped
    if covariance.flat.size and optimum.settled and analytic:
        # A ridge shows its flatness only from the very top; a narrow peak keeps its curvature.
        covariance = inverse(objective(optimum.x, information=True).information, 0.0, 1e-11)
    if basis is None:
        return covariance
    return Covariance(basis @ covariance.root, basis @ covariance.flat)


def _keeps_rising(task: Task, objective: Objective, x: Floats, value: float, flat: Floats) -> bool:
    """Tell a slope that runs out to infinity from a ridge: it falls inward, and not outward."""
    if not flat.size:
        return False
    if any(bends(task, x)):  # no straight line follows that slope
        return True
    travelled = flat @ (x @ flat)
    slack = 1e-6 * objective.size
    inward, near, far = (value - objective(x + share * travelled).value for share in (-1, 0.1, 1))
    curved_ridge = inward / 100 < far < np.inf  # a straight line leaves it on both sides
    return inward > 100 * slack and near < slack and not curved_ridge
