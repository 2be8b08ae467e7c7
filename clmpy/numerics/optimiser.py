"""Newton's method with backtracking, for any objective.

Where the exact information is dear, BFGS updates of a cheap one lead to the top, and differences
of the exact gradient then confirm it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import numpy as np

from clmpy.numerics.arrays import Floats
from clmpy.numerics.information import Information, made_definite, newton_step, upward_curve
from clmpy.numerics.objective import Evaluation, Objective

Status = Literal["converged", "iteration limit", "stalled", "blocked", "drifting"]

_LONGEST_STEP = 5.0  # times the largest coordinate, or 1; the coordinates are of order 1
_HALVINGS = 40
_DEAR_HALVINGS = 16  # without exact information; needing more means a spike or a jump
_ROUNDING = 1e-14  # the relative noise in a value
_DIFFERENCE = 1e-6
_NEGLIGIBLE = 1e-9  # a decrement, per unit of size, that rounding may hide from a line search


@dataclass(frozen=True)
class Search:
    """When to stop, and whom to tell of each iteration's value.

    A search stops as "drifting" once `drifts(x, iterations)` says so. It is
    "blocked" at a wall: `room(x, step)` gives the share of a step that lies before the first one.
    """

    tolerance: float  # on the Newton decrement g′H⁻¹g, per unit of the objective's size
    max_iterations: int
    report: Callable[[float], None] = lambda _value: None
    drifts: Callable[[Floats, int], bool] | None = None
    room: Callable[[Floats, Floats], float] | None = None


@dataclass(frozen=True)
class Optimum:
    """Where a search ended. `step` is the Newton step that remained, or was taken last."""

    x: Floats
    value: float
    information: Information
    step: Floats
    definite: bool
    iterations: int
    status: Status

    @property
    def settled(self) -> bool:
        """Whether this is a peak, and not a ridge or a slope that only flattens out."""
        short = np.abs(self.step).max(initial=0) < 1e-3
        return bool(self.status == "converged" and self.definite and short)


def maximise(
    objective: Objective,
    start: Evaluation,
    search: Search,
    confirm: bool = True,
) -> Optimum:
    """Climb from a finite evaluation that has an information matrix, exact or guessed.

    Without `confirm`, an objective that has no exact information ends on its BFGS estimate.
    """
    point, iterations = start, 0
    if not objective.exact_information:
        # The Hessian is wanted only to a few digits, so it is taken one step before the end.
        rough = replace(search, tolerance=search.tolerance * 1e3)
        optimum, point = _climb(objective, point, _Updated(point), rough, iterations)
        if optimum.status in ("blocked", "drifting") or not (
            confirm or optimum.status == "stalled"
        ):
            return optimum
        iterations = optimum.iterations
    while True:
        curvature = _Exact() if objective.exact_information else _Differenced(objective, search)
        optimum, point = _climb(objective, point, curvature, search, iterations)
        if optimum.definite or optimum.status != "converged":
            return optimum
        if not (higher := _leave_saddle(objective, point, optimum.information, search)):
            return optimum
        point, iterations = higher, optimum.iterations + 1


def differenced_information(
    objective: Objective, x: Floats, report: Callable[[float], None] = lambda _value: None
) -> Floats:
    """Take minus the Hessian from forward differences of the exact gradient.

    An objective may spare some of them with a `known_block`.
    """
    point = objective(x)  # afresh, as an objective with an inner search sharpens on a second visit
    columns = np.zeros((point.x.size, point.x.size))
    known = objective.known_block(x) if hasattr(objective, "known_block") else None
    spared = known[0] if known else slice(0, 0)
    for j in np.r_[: spared.start, spared.stop : x.size]:
        for step in (_DIFFERENCE, -_DIFFERENCE):  # backward at the edge of the model
            moved = x.copy()
            moved[j] += step
            if (beside := objective(moved)).value > -np.inf:
                columns[j] = (point.gradient - beside.gradient) / step
                break
        report(point.value)
    if known:
        columns[spared] = columns[:, spared].T
        columns[spared, spared] = known[1]
    return (columns + columns.T) / 2


class _Curvature(Protocol):
    def wants_information(self, step: Floats) -> bool:
        """Say whether the objective should supply its information after this step."""

    def at(self, point: Evaluation) -> Information:
        """Give the matrix for the step from this point."""


class _Exact:
    def wants_information(self, step: Floats) -> bool:
        return True

    def at(self, point: Evaluation) -> Information:
        return point.information


class _Updated:
    """BFGS, restarted from the objective's own approximation after each early long step."""

    def __init__(self, start: Evaluation) -> None:
        self._last, self._matrix = start, start.information
        self._restarts = 4

    def wants_information(self, step: Floats) -> bool:
        self._restarts -= 1
        return self._restarts >= 0 and bool(np.abs(step).max() > 0.15)

    def at(self, point: Evaluation) -> Information:
        moved, change = point.x - self._last.x, self._last.gradient - point.gradient
        expected = self._matrix @ moved
        if point.information is not None:
            self._matrix = made_definite(point.information)
        elif (predicted := moved @ expected) > 0:
            if (seen := moved @ change) < 0.2 * predicted:  # Powell's damping keeps it definite
                change = expected + 0.8 * predicted / (predicted - seen) * (change - expected)
            self._matrix = (
                self._matrix
                - expected[:, None] * (expected / predicted)
                + change[:, None] * (change / (moved @ change))
            )
        self._last = point
        return self._matrix


class _Differenced:
    """Differences of the gradient, taken afresh only after a move that could matter."""

    def __init__(self, objective: Objective, search: Search) -> None:
        self._objective, self._report = objective, search.report
        self._x: Floats | float = np.inf
        self._matrix = np.empty((0, 0))

    def wants_information(self, step: Floats) -> bool:
        return False

    def at(self, point: Evaluation) -> Information:
        if np.abs(point.x - self._x).max(initial=0) > 2e-4:
            self._x = point.x
            self._matrix = differenced_information(self._objective, point.x, self._report)
        return self._matrix


def _climb(
    objective: Objective, point: Evaluation, curvature: _Curvature, search: Search, iterations: int
) -> tuple[Optimum, Evaluation]:
    status: Status
    while True:
        information = curvature.at(point)
        step, definite = newton_step(information, point.gradient)
        decrement = float(point.gradient @ step)
        if decrement <= search.tolerance * objective.size:
            status = "converged"
        elif not decrement < np.inf:  # the derivatives overflowed
            status = "stalled"
        elif iterations >= search.max_iterations:
            status = "iteration limit"
        elif search.drifts and search.drifts(point.x, iterations):
            status = "drifting"
        elif not (allowed := _within_walls(search, point.x, step)).any():
            status = "blocked"
        elif higher := _backtrack(objective, point, allowed, curvature.wants_information(step)):
            point, iterations = higher, iterations + 1
            search.report(point.value)
            continue
        else:
            status = "converged" if decrement <= _NEGLIGIBLE * objective.size else "stalled"
        x, value = point.x, point.value
        if status == "converged" and definite and np.abs(step).max(initial=0) < 1e-4:
            # So short a step needs no checking.
            x, value = x + _within_walls(search, x, step), value + decrement / 2
        return Optimum(x, value, information, step, definite, iterations, status), point


def _within_walls(search: Search, x: Floats, step: Floats) -> Floats:
    return step if search.room is None else step * search.room(x, step)


def _backtrack(
    objective: Objective, point: Evaluation, step: Floats, information: bool
) -> Evaluation | None:
    length = np.abs(step).max()
    if length > _LONGEST_STEP:
        step = step * min(1, _LONGEST_STEP * max(1, np.abs(point.x).max()) / length)
    gain = point.gradient @ step
    noise = _ROUNDING * (abs(point.value) + objective.size)
    for _ in range(_HALVINGS if objective.exact_information else _DEAR_HALVINGS):
        trial = objective(point.x + step, information)
        if trial.value >= point.value + 1e-4 * gain - noise:
            return trial
        if gain < noise:
            break
        step, gain = step / 2, gain / 2
    return None


def _leave_saddle(
    objective: Objective, point: Evaluation, information: Information, search: Search
) -> Evaluation | None:
    if (direction := upward_curve(information)) is None:
        return None
    direction = direction / np.abs(direction).max()
    for length in (0.5, -0.5, 0.1, -0.1, 0.01, -0.01):
        step = _within_walls(search, point.x, length * direction)
        trial = objective(point.x + step, objective.exact_information)
        if trial.value > point.value + 1e-11 * objective.size:
            return trial
    return None
