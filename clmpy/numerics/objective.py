"""The function that the optimizer maximizes: one protocol for every likelihood."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from clmpy.numerics.arrays import Floats
from clmpy.numerics.information import Information, plus_trailing

DIFFERENCE_STEP = 1e-6  # for parameters of order 1, whose gradient is good to about 1e-12

# A function of x: its value, its gradient, and minus its Hessian in the last so many entries.
# That matrix may be a rough one, unless the second argument is True.
Penalty = Callable[[Floats, bool], tuple[float, Floats, Floats]]


class Evaluation(NamedTuple):
    """An objective at `x`. Outside the model the value is -inf and the rest means nothing."""

    x: Floats
    value: float
    gradient: Floats
    information: Any = None  # an `Information`, where it was asked for


class Objective(Protocol):
    """A function to maximize, with its exact gradient."""

    @property
    def exact_information(self) -> bool:
        """Whether an evaluation's information is minus the Hessian, or only approximates it."""

    @property
    def size(self) -> float:
        """The total weight of the data, to which tolerances are relative."""

    def __call__(self, x: Floats, information: bool = False) -> Evaluation:
        """Evaluate at `x`."""

    def observed_information(self, x: Floats) -> Information:
        """Return minus the Hessian, by differences of the gradient if it has no closed form."""
        if self.exact_information:
            return self(x, information=True).information
        changes = gradient_differences(self, x, DIFFERENCE_STEP * np.eye(x.size))
        return (changes + changes.T) / (2 * DIFFERENCE_STEP)


class Penalized(Objective):
    """An objective plus a log-prior or a penalty."""

    def __init__(self, objective: Objective, penalty: Penalty) -> None:
        self._objective, self._penalty = objective, penalty

    @property
    def exact_information(self) -> bool:
        """See `Objective.exact_information`."""
        return self._objective.exact_information

    @property
    def size(self) -> float:
        """See `Objective.size`."""
        return self._objective.size

    def __call__(self, x: Floats, information: bool = False) -> Evaluation:
        """Evaluate the sum."""
        value, gradient, matrix = self._penalty(x, False)
        if not value > -np.inf:
            return impossible(x)
        point = self._objective(x, information)
        total = None if point.information is None else plus_trailing(point.information, matrix)
        return Evaluation(x, point.value + value, point.gradient + gradient, total)

    def observed_information(self, x: Floats) -> Information:
        """See `Objective.observed_information`."""
        return plus_trailing(self._objective.observed_information(x), self._penalty(x, True)[2])

    def with_penalty(self, information: Information, x: Floats) -> Information:
        """Add the penalty's rough information at `x` to the objective's."""
        return plus_trailing(information, self._penalty(x, False)[2])


def gradient_differences(objective: Objective, x: Floats, steps: Floats) -> Floats:
    """Return `steps` @ information, from one forward difference of the gradient for each row."""
    point = objective(x)  # afresh: an objective with an inner iteration is closer the second time
    changes = [gradient_difference(objective, point, step) for step in steps]
    return np.reshape(changes, steps.shape)


def gradient_difference(
    function: Callable[[Floats], Evaluation], point: Evaluation, step: Floats
) -> Floats:
    """Return the fall in the gradient over one step from a point."""
    for sign in (1, -1):  # backward at the edge of the model
        if (beside := function(point.x + sign * step)).value > -np.inf:
            return sign * (point.gradient - beside.gradient)
    return np.zeros(step.size)


def impossible(x: Floats) -> Evaluation:
    """Mark a point as outside the model."""
    return Evaluation(x, -np.inf, np.full(x.size, np.nan))


def add_up(parts: Sequence[Evaluation]) -> Evaluation:
    """Sum the evaluations of independent batches."""
    x, value, gradient, information = parts[0]
    for part in parts[1:]:
        value, gradient = value + part.value, gradient + part.gradient
    if not math.isfinite(value + sum(gradient.tolist())):
        return impossible(x)
    if information is not None:
        information = sum((part.information for part in parts[1:]), information)
    return Evaluation(x, value, gradient, information)
