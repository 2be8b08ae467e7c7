"""Newton's method with a line search and linear constraints, for any objective.

The methods are from Nocedal and Wright (2006), Numerical Optimization: backtracking to the Armijo
condition (algorithm 3.1), a modified Hessian where it is not definite (section 3.4), and the
active-set method (section 16.5). Where the Hessian has no closed form, damped BFGS (procedure
18.2) leads close to the maximum, and a Hessian from differences of the gradient finishes.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.linalg import null_space

from clmpy.numerics.arrays import Floats
from clmpy.numerics.information import (
    Bordered,
    Information,
    made_definite,
    negative_curvature,
    newton_step,
    restricted,
)
from clmpy.numerics.objective import Evaluation, Objective

# "converged" says only that nothing is left to gain, which is also true on a ridge or an asymptote.
# "stalled" says that a gain is predicted and no step achieves it.
Status = Literal["converged", "iteration limit", "stalled"]
# Given x and a step: the fraction of the step, up to 1, that keeps every constraint. If that is
# zero, also the inward normal of a constraint that blocks it.
MaxStep = Callable[[Floats, Floats], tuple[float, Floats | None]]

# The parameters are scaled to be of order 1, and these lengths are in those units.
_LONGEST_STEP = 5.0  # times the largest parameter, if that is above 1
_LONG_STEP = 0.15  # after a longer one, BFGS's past updates say little
_SHORT_STEP = 2e-4  # over a shorter one, the quadratic model holds to the digits that are reported
# These are per unit of the objective's size.
_ROUNDING = 1e-14  # the relative noise in a value
_NEGLIGIBLE = 1e-9  # a gain that rounding may hide from a line search
_RELEASE = 1e-5  # a Lagrange multiplier of the wrong sign that is more than noise
_SLOW = 1e-3  # BFGS hands over to Newton's method if _PATIENCE + p steps gain less

_EARLY = 1e3  # times the tolerance: from there, one Newton step gains the rest unevaluated
_PATIENCE = 12  # also the most differenced Hessians in one search; a regular maximum needs a few
_ARMIJO = 1e-4  # the share of the predicted gain that a step must achieve
_HALVINGS = 30  # of a step, in the line search
_RESTARTS = 4  # the first steps, after which BFGS may be restarted
_REGULAR_STEP = 1e-3  # the longest Newton step that may remain at an isolated maximum


@dataclass(frozen=True)
class OptimizerOptions:
    """When to stop."""

    tolerance: float  # on the Newton decrement g′H⁻¹g, per unit of the objective's size
    max_iterations: int
    hessian: bool = True  # if False, an objective with no exact information ends on BFGS's estimate
    callback: Callable[[float], None] = lambda _value: None  # gets each iteration's value
    retry_stalled: bool = True  # whether Newton's method takes over when BFGS stalls


@dataclass(frozen=True)
class OptimizeResult:
    """Where the optimizer stopped."""

    x: Floats  # (p,)
    value: float
    information: Information  # (p, p), taken before the last short step
    step: Floats  # the Newton step that remained, or was taken last
    regular: bool  # whether this is an isolated maximum in the directions that were free
    iterations: int
    status: Status
    held: Floats  # (h, p) the directions in which x was not allowed to move
    active: Floats  # (a, p) the inward normals of the constraints that bind


def maximize(
    objective: Objective,
    x: Floats,
    options: OptimizerOptions,
    max_step: MaxStep | None = None,
    held: Floats | None = None,
    information: Information | None = None,
) -> OptimizeResult | None:
    """Maximize from a feasible `x`, or return None if the objective is -inf there.

    `held` @ x stays as it is. `information` replaces the objective's own approximation at `x`.
    """
    point = objective(x, information is None)
    if not point.value > -np.inf:
        return None
    if information is not None:
        point = point._replace(information=information)
    active = np.empty((0, x.size))
    held = active if held is None else held
    basis, iterations = free_directions(held), 0
    approximate = _Scoring if isinstance(point.information, Bordered) else _BFGS
    hessian = _Exact() if objective.exact_information else approximate(point, objective.size)
    status: Status
    while True:
        matrix = hessian.at(point)
        step, definite = newton_step(matrix, point.gradient, basis)
        decrement = float(point.gradient @ step)
        if decrement <= options.tolerance * objective.size * hessian.tolerance_factor(step):
            status = "converged"
        elif not decrement < np.inf:  # the derivatives overflowed
            status = "stalled"
        elif iterations >= options.max_iterations:
            status = "iteration limit"
            break
        else:
            fraction, blocking = max_step(point.x, step) if max_step else (1.0, None)
            if blocking is not None:
                active, iterations = np.vstack([active, blocking]), iterations + 1
                basis = free_directions(np.vstack([held, active]))
                continue
            wanted = hessian.wants_information(step)
            if hessian.is_productive() and (
                higher := _backtrack(objective, point, fraction * step, wanted)
            ):
                point, iterations = higher, iterations + 1
                options.callback(point.value)
                continue
            status = "converged" if decrement <= _NEGLIGIBLE * objective.size else "stalled"

        # No step is left in the free directions. Three things can still lead higher: releasing a
        # constraint, replacing BFGS's matrix by the Hessian, and leaving a saddle point.
        if iterations < options.max_iterations and len(active):
            multipliers = lagrange_multipliers(point.gradient, active, held)
            if multipliers.min() < -_RELEASE * objective.size:
                active = np.delete(active, multipliers.argmin(), axis=0)
                basis, iterations = free_directions(np.vstack([held, active])), iterations + 1
                continue
        retry = status == "stalled" and (options.retry_stalled or isinstance(hessian, _Scoring))
        if isinstance(hessian, _BFGS) and (options.hessian or retry):
            hessian = _Differenced(objective)
            continue
        saddle = status == "converged" and not definite
        if not (saddle and (higher := _leave_saddle(objective, point, matrix, basis, max_step))):
            break
        point, iterations = higher, iterations + 1

    # On a ridge the information is singular. Where the objective only levels off, the step still
    # moves some observation by about 1, and no standardized column exceeds √size.
    x, value, length = point.x, point.value, np.abs(step).max(initial=0)
    longest = min(_REGULAR_STEP, 0.3 / objective.size**0.5)
    regular = status == "converged" and definite and length < longest
    if regular and length < _SHORT_STEP:  # take the last step without evaluating
        x, value = x + step * (max_step(x, step)[0] if max_step else 1), value + decrement / 2
    return OptimizeResult(x, value, matrix, step, bool(regular), iterations, status, held, active)


def free_directions(fixed: Floats) -> Floats | None:
    """Return an orthonormal basis of the null space of `fixed`, or None for the whole space.

    Axes that are not involved stay as they are, since their curvatures may differ widely.
    """
    if not len(fixed):
        return None
    involved = fixed.any(axis=0)
    mixed = null_space(fixed[:, involved], rcond=1e-9)
    axes = np.eye(involved.size)
    return np.hstack([axes[:, involved] @ mixed, axes[:, ~involved]])


def lagrange_multipliers(gradient: Floats, active: Floats, held: Floats) -> Floats:
    """Return what the objective would gain per unit by which each active constraint is relaxed."""
    return np.linalg.lstsq(np.vstack([active, held]).T, -gradient, rcond=None)[0][: len(active)]


class _Exact:
    """A source of the Newton matrix: here, the objective's exact information at every point."""

    def tolerance_factor(self, step: Floats) -> float:
        """Return how far above the tolerance the decrement may be when the search stops."""
        return 1.0

    def wants_information(self, step: Floats) -> bool:
        """Say whether the objective should supply its information after this step."""
        return True

    def is_productive(self) -> bool:
        """Say whether further steps with this kind of matrix are worth their cost."""
        return True

    def at(self, point: Evaluation) -> Information:
        """Return the matrix for the step from this point."""
        return point.information


class _BFGS(_Exact):
    """BFGS updates, restarted from the objective's approximation after each early long step."""

    def __init__(self, start: Evaluation, size: float) -> None:
        self._last, self._matrix, self._size = start, start.information, size
        self._restarts = _RESTARTS
        self._values: deque[float] = deque(maxlen=_PATIENCE + start.x.size)

    def tolerance_factor(self, step: Floats) -> float:
        return _EARLY

    def is_productive(self) -> bool:
        values = self._values
        return len(values) != values.maxlen or values[-1] - values[0] > _SLOW * self._size

    def wants_information(self, step: Floats) -> bool:
        self._restarts -= 1
        return self._restarts >= 0 and bool(np.abs(step).max() > _LONG_STEP)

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
        self._values.append(point.value)
        return self._matrix


class _Scoring(_BFGS):
    """The objective's approximation at every point, where it is too large for BFGS's updates."""

    def is_productive(self) -> bool:
        """Go on while the gains are large, or shrink quickly."""
        if (gains := np.diff(self._values)).size < _RESTARTS:
            return True
        far = gains.size < _PATIENCE and gains[-1] > _SLOW * self._size
        return bool(far or gains[-1] < gains[-2] / 4)

    def wants_information(self, step: Floats) -> bool:
        return True

    def at(self, point: Evaluation) -> Information:
        self._values.append(point.value)
        if point.information is not None:
            self._matrix = point.information
        return self._matrix


class _Differenced(_Exact):
    """The observed information, taken afresh only after a move that could change it."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self._count = objective, 0
        self._x: Floats | float = np.inf
        self._matrix: Information = np.empty((0, 0))

    def tolerance_factor(self, step: Floats) -> float:
        return _EARLY if np.abs(step).max(initial=0) < _SHORT_STEP / 2 else 1.0

    def wants_information(self, step: Floats) -> bool:
        return False

    def is_productive(self) -> bool:
        return self._count < _PATIENCE

    def at(self, point: Evaluation) -> Information:
        if np.abs(point.x - self._x).max(initial=0) > _SHORT_STEP:
            self._x, self._matrix = point.x, self._objective.observed_information(point.x)
            self._count += 1
        return self._matrix


def _backtrack(
    objective: Objective, point: Evaluation, step: Floats, information: bool
) -> Evaluation | None:
    """Halve the step until it meets the Armijo condition."""
    length = np.abs(step).max()
    if length > _LONGEST_STEP:
        step = step * min(1, _LONGEST_STEP * max(1, np.abs(point.x).max()) / length)
    gain = point.gradient @ step
    noise = _ROUNDING * (abs(point.value) + objective.size)
    # An approximate integral may jump, and no number of halvings then helps.
    for _ in range(_HALVINGS if objective.exact_information else _HALVINGS // 2):
        trial = objective(point.x + step, information)
        if trial.value >= point.value + _ARMIJO * gain - noise:
            return trial
        if gain < noise:
            break
        step, gain = step / 2, gain / 2
    return None


def _leave_saddle(
    objective: Objective,
    point: Evaluation,
    information: Information,
    basis: Floats | None,
    max_step: MaxStep | None,
) -> Evaluation | None:
    """Step along a direction of negative curvature, either way, if there is one that gains."""
    if (direction := negative_curvature(restricted(information, basis))) is None:
        return None
    direction = direction if basis is None else basis @ direction
    for length in (0.5, -0.5, 0.1, -0.1, 0.01, -0.01):
        step = length * direction / np.abs(direction).max()
        step *= max_step(point.x, step)[0] if max_step else 1
        trial = objective(point.x + step, objective.exact_information)
        if trial.value > point.value + 1e3 * _ROUNDING * objective.size:
            return trial
    return None
