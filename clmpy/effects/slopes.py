"""The two points, either side of each value, between which a column's slope is taken."""

import numpy as np

from clmpy.design.columns import Column, Factor, as_numbers, take
from clmpy.design.observations import Observations, evaluate
from clmpy.design.terms import Variable
from clmpy.numerics.arrays import Floats

_STEP = 1e-6  # of a column's sd
_CHECKED_ROWS = 2_000


def either_side(column: Floats, step: float = _STEP) -> tuple[Floats, Floats]:
    """Give values just above and just below, within the range, where a spline or a root may end.

    In a column of one sign the step shrinks near zero, where a logarithm bends ever faster.
    """
    low, high, sd = column.min(), column.max(), column.std()
    reach = step * (sd if low <= 0 <= high else np.abs(column).clip(1e-5 * sd, sd))
    return np.minimum(column + reach, high), np.maximum(column - reach, low)


def has_slope(seen: Observations, variable: Variable, inputs: dict[str, Column], name: str) -> bool:
    """Say whether an expression has a slope in a column. Steps have none, nor has a root at 0."""
    if isinstance(seen.predictors[variable], Factor):
        return False
    column = as_numbers(name, inputs[name])
    spaced = np.arange(0, column.size, 1 + column.size // _CHECKED_ROWS)
    rows = np.append(spaced, [column.argmin(), column.argmax()])
    few = {key: take(inputs[key], rows) for key in seen.expressions[variable].columns.values()}

    def value(at: Floats) -> Floats:
        return as_numbers(name, evaluate(variable, seen.expressions, few | {name: at}, rows.size))

    def steepness(step: float) -> float:
        above, below = either_side(column[rows], step)
        return np.abs((value(above) - value(below)) / (above - below)).sum()

    return 0 < steepness(_STEP) < 1.1 * steepness(10 * _STEP)
