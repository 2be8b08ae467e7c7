"""Objectives made from other objectives, so that every model gets constraints and profiles."""

from collections.abc import Callable

import numpy as np

from clmpy.numerics.arrays import Floats
from clmpy.numerics.information import Information, dense, plus_trailing
from clmpy.numerics.objective import Evaluation, Objective, impossible

# A function of x: its value, its gradient, and minus its Hessian in the last so many entries.
Addend = Callable[[Floats], tuple[float, Floats, Floats]]


class Restricted:
    """An objective on the plane origin + basis v, as a function of v."""

    def __init__(self, objective: Objective, origin: Floats, basis: Floats) -> None:
        self._objective, self.origin, self.basis = objective, origin, basis
        self.exact_information, self.size = objective.exact_information, objective.size

    def __call__(self, x: Floats, information: bool = False) -> Evaluation:
        """Evaluate at a point of the plane."""
        _, value, gradient, matrix = self._objective(self.origin + self.basis @ x, information)
        matrix = None if matrix is None else self.basis.T @ dense(matrix) @ self.basis
        return Evaluation(x, value, gradient @ self.basis, matrix)


class Penalised:
    """An objective plus a prior or a penalty."""

    def __init__(self, objective: Objective, addend: Addend) -> None:
        self._objective, self._addend = objective, addend
        self.exact_information, self.size = objective.exact_information, objective.size

    def __call__(self, x: Floats, information: bool = False) -> Evaluation:
        """Evaluate the sum."""
        value, gradient, matrix = self._addend(x)
        if not value > -np.inf:
            return impossible(x)
        point = self._objective(x, information)
        total = None if point.information is None else plus_trailing(point.information, matrix)
        return Evaluation(x, point.value + value, point.gradient + gradient, total)

    def with_information(self, x: Floats, guess: Information) -> Evaluation:
        """Evaluate the sum, with a guess in place of the objective's own information."""
        return self(x)._replace(information=plus_trailing(guess, self._addend(x)[2]))
