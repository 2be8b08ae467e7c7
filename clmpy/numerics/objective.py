"""What the optimiser climbs: one protocol for every likelihood."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from clmpy.numerics.arrays import Floats


class Evaluation(NamedTuple):
    """An objective at `x`. Outside the model the value is -inf and the rest means nothing."""

    x: Floats
    value: float
    gradient: Floats
    information: Any = None  # an `Information`, where it was asked for


class Objective(Protocol):
    """A function to maximise, with its exact gradient."""

    @property
    def exact_information(self) -> bool:
        """Whether the information is minus the Hessian, and not a cheap likeness of it."""

    @property
    def size(self) -> float:
        """The total weight of the data, to which tolerances are relative."""

    def __call__(self, x: Floats, information: bool = False) -> Evaluation:
        """Evaluate at `x`."""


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
