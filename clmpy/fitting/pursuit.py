"""Following a likelihood that rises for ever, to its supremum.

Newton's method gets there by itself when the tails are light and the way is straight. It crawls
under heavy tails, and where a scale effect or a link's shape runs off and bends the way. So one
leading parameter is moved in long strides, and after each the rest are fitted with it held.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clmpy.fitting.ordering import search_in_order
from clmpy.fitting.plane import Stop
from clmpy.fitting.task import Task
from clmpy.numerics.arrays import Floats
from clmpy.numerics.information import dense, invert, newton_step
from clmpy.numerics.objective import Objective
from clmpy.numerics.optimiser import Search, Status

_PATIENCE = 50  # steps; light tails reach even a supremum in fewer
_FAR = 8.0  # in any coordinate
_MOST_PARAMETERS = 1_000  # a stride is a dense computation
_EXTREME = 2.0  # for a free shape, or a standardised scale effect
_HUGE_SD = 15.0
_STRIDES = 30
_LEVEL = 3e-7  # per answer: a stride that gains less is the last
_NEARLY_LEVEL = 3e-6  # per answer: the most that all the strides not taken may gain


class Pursuit(NamedTuple):
    """The last point reached. Without `onward` directions, the slope turned down after it."""

    stop: Stop
    onward: Floats | None


class Escape(NamedTuple):
    """A way that is known to lead uphill for ever, and how far along it to begin."""

    lines: Floats  # (directions, parameters), orthonormal
    distances: Floats

    def placed(self, x: Floats) -> Floats:
        """Move `x` out along the way."""
        return x + (self.distances - self.lines @ x) @ self.lines


def press_on(task: Task, objective: Objective, stop: Stop, held: Floats, search: Search) -> Stop:
    """Go further along the lines that were held, for as long as that gains.

    A scale effect or a variance that grew in the search brings the separated rows back in reach.
    """
    for _ in range(_STRIDES):
        travelled = (held @ stop.x) @ held
        if not objective(stop.x).gradient @ travelled > _LEVEL * objective.size:
            return stop
        further = search_in_order(task, objective, stop.x + 3 * travelled, held, search, True)
        if not (further and further.optimum.value > stop.optimum.value):
            break
        stop = further
    return replace(stop, optimum=replace(stop.optimum, status="drifting"))


def drifts(task: Task, x: Floats, steps: int) -> bool:
    """Say whether a search is far out and has been under way for long."""
    if task.grouping and _shape_is_lost(task, x):
        return True
    patience = _PATIENCE + (x.size if task.grouping else 0)
    if steps < patience or x.size > _MOST_PARAMETERS:
        return False
    return bool(np.abs(x).max() > _FAR) or any(bends(task, x))


def pursue(task: Task, objective: Objective, stop: Stop, held: Floats, search: Search) -> Pursuit:
    """Stride on from where a search was drifting."""
    if task.grouping and (_shape_is_lost(task, stop.x) or variance_is_lost(task, stop.x)):
        return Pursuit(stop, np.eye(stop.x.size))
    direction = stop.lifted(stop.optimum.step)
    leader = _bending_leader(task, stop.x, direction)
    if leader is None:
        flat = stop.lifted(invert(stop.optimum.information, 1e-8 * objective.size).flat)
        direction = flat @ (stop.x @ flat) if flat.size else direction
        leader = int(np.abs(direction).argmax())
    axis = np.eye(1, direction.size, leader)
    held, short = np.vstack([held, axis]), replace(search, max_iterations=25, drifts=None)
    short = replace(short, tolerance=_LEVEL / 1e3)
    gains: list[float] = []
    iterations = stop.optimum.iterations
    while len(gains) < _STRIDES and _still_to_gain(gains) > _LEVEL * objective.size:
        stride = direction / _rates(task, stop.x, direction).max()
        if not np.isfinite(stride).all():
            break
        guesses = (stop.x + stride, stop.x + stride / 2, stop.x + stride * axis[0] / 2)
        found = (search_in_order(task, objective, x, held, short, False) for x in guesses)
        floor = stop.optimum.value - 1e-10 * objective.size
        if not (higher := next((s for s in found if s and s.optimum.value > floor), None)):
            break
        gains.append(higher.optimum.value - stop.optimum.value)
        stop, direction = higher, higher.x - stop.x
    level, strides = _still_to_gain(gains) < _NEARLY_LEVEL * objective.size, len(gains)
    status: Status = "converged" if level else "drifting"
    if status == "drifting" and strides < _STRIDES:
        return Pursuit(stop, None)
    if not objective.exact_information:
        stop = search_in_order(task, objective, stop.x, held, short, True) or stop
    elif stop.basis is not None:  # the tangent is truer than the last stride
        direction = direction - stop.lifted(direction @ stop.basis)  # what the ties drag along
        pull = direction @ dense(objective(stop.x, information=True).information) @ stop.basis
        direction = direction - stop.lifted(newton_step(stop.optimum.information, pull)[0])
    optimum = replace(stop.optimum, status=status, definite=False, iterations=iterations + strides)
    return Pursuit(replace(stop, optimum=optimum), direction[None] / abs(direction[leader]))


def beyond_reach(task: Task, x: Floats) -> bool:
    """Say whether a slope has led where no search can confirm that it has levelled out."""
    extreme_shape, extreme_scale = bends(task, x)
    if task.grouping:  # the integral is inexact there, and its differences more so
        return extreme_shape or extreme_scale or variance_is_lost(task, x)
    return extreme_shape and not task.model.family.link.log_concave  # the tails outlast the floats


def bends(task: Task, x: Floats) -> tuple[bool, bool]:
    """Say whether the link's shape, and whether a scale effect, has gone to an extreme."""
    layout = task.model.layout
    shape = x[layout.family.start] if task.model.family.shaped else 0
    return bool(abs(shape) > _EXTREME), bool(np.abs(x[layout.scale]).max(initial=0) > _EXTREME)


def variance_is_lost(task: Task, x: Floats) -> bool:
    """Say whether random effects so dwarf the error that no integration rule can be trusted."""
    return bool(np.abs(x[task.model.layout.random]).max(initial=0) > _HUGE_SD)


def _shape_is_lost(task: Task, x: Floats) -> bool:
    """Say whether the link has so sharp an edge that no integration rule can be trusted."""
    return bool(task.model.family.shaped and abs(x[task.model.layout.family.start]) > _FAR)


def _still_to_gain(gains: list[float]) -> float:
    """Continue the strides' gains as a geometric series, and sum it."""
    if not gains:
        return np.inf
    ratio = gains[-1] / gains[-2] if len(gains) > 1 and gains[-2] > 0 else 1.0
    return gains[-1] / (1 - min(max(ratio, 0.0), 0.95))


def _rates(task: Task, x: Floats, direction: Floats) -> Floats:
    """Give how fast each parameter changes, where 1 is a doubling of it or of an sd."""
    layout = task.model.layout
    sizes = np.full(x.size, np.abs(np.r_[x[: layout.scale.start], x[layout.random]]).max())
    sizes[layout.scale], sizes[layout.family] = 1, np.maximum(np.abs(x[layout.family]), 1)
    return np.abs(direction) / (sizes + 1e-300)


def _bending_leader(task: Task, x: Floats, direction: Floats) -> int | None:
    """Give the scale or family parameter that is running off, if one is."""
    layout, rates = task.model.layout, _rates(task, x, direction)
    bending = rates[layout.scale.start : layout.family.stop]
    if bending.max(initial=0) <= 0.02 * rates.max():
        return None
    return layout.scale.start + int(bending.argmax())
