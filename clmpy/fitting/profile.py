"""The profile likelihood of any smooth function of the parameters.

A stiff quadratic penalty pulls the function toward a target. Wherever the penalized maximum
lands, it is exactly a point of the profile, and the penalty's pull is the profile's slope there.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clmpy.fitting.constraints import Constraints
from clmpy.fitting.fit import Fit
from clmpy.fitting.starts import interior, thresholds_only
from clmpy.numerics.arrays import Floats
from clmpy.numerics.newton import OptimizeResult, OptimizerOptions, maximize
from clmpy.numerics.objective import Objective, Penalized, Penalty

Maximizer = Callable[[Penalized, Floats], OptimizeResult | None]  # from starting values

_STIFFNESS = 300.0  # times the profile's own curvature
_POINTS_PER_SIDE, _WIDEST_GAP = 12, 0.4  # of a curve; the gap is in the likelihood root
_MOST_FAILURES = 6  # of refits, in the search for one limit
_HORIZON = 3_000  # steps; a profile that is still level this far out is taken never to fall


@dataclass(frozen=True)
class Quantity:
    """A function to profile, with its gradient, a natural step such as its sd, and its range."""

    measure: Callable[[Floats], tuple[float, Floats]]
    step: float
    low: float = -math.inf
    high: float = math.inf


class Point(NamedTuple):
    """A point of the profile."""

    value: float
    drop: float  # of the log-likelihood from its maximum
    slope: float  # of the drop
    x: Floats

    @property
    def root(self) -> float:
        """The likelihood root, without its sign."""
        return math.sqrt(2 * max(self.drop, 0))


class Profile:
    """The profile of one quantity, about the `maximum`: its parameters and its value.

    `trace` is how x moves per unit of the quantity near there, if that is known.
    """

    def __init__(
        self,
        objective: Objective,
        maximizer: Maximizer,
        quantity: Quantity,
        maximum: tuple[Floats, float],
        trace: Floats | float = 0.0,
    ) -> None:
        self._objective, self._maximizer, self.quantity = objective, maximizer, quantity
        self._maximum, self._trace = maximum[1], trace
        self.centre = Point(quantity.measure(maximum[0])[0], 0.0, 0.0, maximum[0])

    def at(self, target: float, near: Point, slope: float = 0.0) -> Point | None:
        """Find the point at `target` or very near it, given the `slope` that is expected there."""
        quantity, centre = self.quantity, self.centre
        trace = self._trace
        if abs(near.value - centre.value) > 1e-3 * quantity.step:
            trace = (near.x - centre.x) / (near.value - centre.value)
        starts = [near.x + (target - near.value) * trace, near.x]
        stiffness = _STIFFNESS / quantity.step**2
        at_end = target in (quantity.low, quantity.high)
        for _ in range(6):
            # A correlation flattens out toward ±1, so it must be pulled from beyond.
            aim = target * 1.02 if at_end else target + slope / stiffness
            penalized = Penalized(self._objective, _penalty(quantity, aim, stiffness))
            results = (self._maximizer(penalized, x) for x in starts)
            if not (found := next((r for r in results if r and r.status == "converged"), None)):
                return None
            x, total = found.x, found.value
            value = quantity.measure(x)[0]
            pull = stiffness * (aim - value)
            point = Point(value, self._maximum - total - pull * (aim - value) / 2, pull, x)
            slack = 1e-4 * quantity.step if at_end else 0.2 * abs(target - near.value)
            if abs(value - target) <= slack + 1e-7 * quantity.step:
                break
            starts, stiffness, slope = [x], stiffness * 30, pull
        return point

    def curve(self, z: float) -> list[Point]:
        """Trace the profile out to the root z on each side, or a way toward an infinite limit."""
        quantity, points = self.quantity, [self.centre]
        for side in (-1, 1):
            end, near = self.limit(z, side), self.centre
            if not math.isfinite(end):
                end = np.clip(
                    near.value + side * 3 * z * quantity.step, quantity.low, quantity.high
                )
            targets = list(np.linspace(end, near.value, _POINTS_PER_SIDE, endpoint=False))
            for _ in range(5 * _POINTS_PER_SIDE * (end != near.value)):
                point = self.at(targets[-1], near, near.slope) or near
                wide = abs(targets[-1] - near.value) > abs(end - self.centre.value) / 200
                if wide and point.root - near.root > _WIDEST_GAP:
                    targets.append((near.value + targets[-1]) / 2)
                    continue
                points.append(near := point)
                if not (targets := targets[:-1]):
                    break
        return points

    def limit(self, z: float, side: int) -> float:
        """Return where the likelihood root reaches z on one side (±1); NaN if that fails.

        If it never does, give the end of the range.
        """
        quantity, origin = self.quantity, self.centre.value
        end = quantity.high if side > 0 else quantity.low
        reach = side * (end - origin)
        inside, outside, last, failures = 0.0, math.inf, self.centre, 0
        near, distance, slope = self.centre, z * quantity.step, z / quantity.step
        for _ in range(80):
            if inside >= reach - 1e-4 * quantity.step or inside > _HORIZON * quantity.step:
                return end
            target = end if distance >= reach else origin + side * distance
            if not (point := self.at(target, last, side * slope)):
                if (failures := failures + 1) > _MOST_FAILURES:
                    return math.nan
                last, distance, slope = near, (inside + min(distance, reach)) / 2, 0.0
                continue
            distance, rate = (
                side * (point.value - origin),
                side * point.slope / (point.root + 1e-300),
            )
            if point.root < z:
                near, inside = point, distance
            else:
                outside = distance
            miss = (z - point.root) / rate if rate > 0 and target != end else math.inf
            if abs(z - point.root) < 2e-3 and abs(miss) < 3e-3 * quantity.step:
                return point.value + side * miss
            if outside - inside < 1e-7 * quantity.step:
                return point.value
            last, slope, distance = point, max(rate, 0) * z, distance + miss
            if not inside < distance < min(outside, 4 * inside + z * quantity.step):
                distance = min((inside + outside) / 2, 4 * inside + z * quantity.step)
                last, slope = near, 0.0
        return math.nan


class Refitter:
    """The `Maximizer` for a fit's profiles. It notes whether one has led above the fit."""

    def __init__(self, fit: Fit) -> None:
        self._fit, self._constraints = fit, Constraints(fit.scaled)
        self.found_higher = False
        # BFGS stops at a thousand times its tolerance, and so near a decrement of 1e-6.
        tolerance = 1e-9 / fit.scaled.counts.sum() if fit.model.blocks else 1e-12
        self._options = OptimizerOptions(tolerance, fit.options.control.max_iterations, False)

    def __call__(self, objective: Penalized, x: Floats) -> OptimizeResult | None:
        """Maximize the penalized likelihood from `x`."""
        fit, constraints, information = self._fit, self._constraints, None
        x = interior(fit.model, x)
        if not constraints.hold_at(x):
            x = constraints.feasible(x, thresholds_only(fit.scaled))
        if fit.model.blocks and fit.has_error.all():
            information = objective.with_penalty(fit.result.information, x)
        try:
            # Under heavy tails, Laplace's approximation has spikes that throw a search far off.
            with np.errstate(all="ignore"):
                result = maximize(
                    objective, x, self._options, constraints.max_step, None, information
                )
        except np.linalg.LinAlgError:
            return None
        if result and result.status == "converged":
            self.found_higher |= result.value > fit.maximum + 1e-3
        return result


def _penalty(quantity: Quantity, aim: float, stiffness: float) -> Penalty:
    def penalty(x: Floats, _hessian: bool) -> tuple[float, Floats, Floats]:
        value, gradient = quantity.measure(x)
        moving = gradient[np.argmax(gradient != 0) :]
        pull = stiffness * (aim - value)
        return pull * (value - aim) / 2, pull * gradient, stiffness * moving[:, None] * moving

    return penalty
