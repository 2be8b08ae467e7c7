"""Separation: a direction of recession, along which the likelihood rises for ever.

Moving the thresholds and slopes along it widens some rows' intervals on the latent scale and
narrows none (Albert and Anderson 1984). Whether there is one is a linear programme (Konis 2007).
The answer does not depend on the link, the scale or the random effects.

Here a bound is an end of a row's interval, as in `likelihood.bounds`.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from clmpy.fitting.constraints import Constraints
from clmpy.fitting.problem import ScaledProblem
from clmpy.likelihood import bounds as chain
from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats

_ZERO = 1e-6  # a bound that moves less per unit step moves only by the error of the flat directions
_PER_ROUND = 500  # constraints that a batch of rows adds to the programme


class Recession(NamedTuple):
    """A direction of recession among the thresholds and slopes."""

    direction: Floats  # (p,), of length 1
    subspace: Floats  # (k, p), orthonormal: all the directions that move only the separated bounds


def find_recession(problem: ScaledProblem, x: Floats, flat: Floats) -> Recession | None:
    """Look for a direction of recession within the (p, k) directions that are flat at `x`.

    With A the rates at which those directions widen the rows' intervals, the programme is

        maximize t  subject to  A d ≥ t,  |d| ≤ 1,  and no cut-points closing in,

    and the data are separated if t > 0. A has a line for each bound that moves. The flat directions
    leave the bounds of overlapping rows where they are, so quasi-complete separation is complete
    within them. Only the tightest lines are given to the solver, and more are added until the
    direction achieves t / 2 on all (constraint generation).
    """
    from scipy.optimize import linprog  # on use: importing it slows every start

    constraints, k = Constraints(problem), flat.shape[1]
    # The rates at which the directions widen the gaps between cut-points that could cross.
    gap_rates = np.column_stack([constraints.gaps(column).ravel() for column in flat.T])
    gap_rates = np.unique(gap_rates[np.abs(gap_rates).max(axis=1) > _ZERO], axis=0)
    rates, direction, margin = np.empty((0, k)), x @ flat, np.inf
    while True:
        by_batch = problem.data.map(partial(_tightest, problem.model, flat, direction))
        tightest = np.vstack([lines for lines, _ in by_batch])
        if not len(tightest):
            return None
        if (tightest @ direction).min() >= margin / 2:
            break
        rates = np.vstack([rates, tightest])
        matrix = np.block([[-rates, np.ones((len(rates), 1))], [-gap_rates, 0 * gap_rates[:, :1]]])
        bounds = [(-1, 1)] * k + [(None, None)]
        found = linprog(-np.eye(k + 1)[k], matrix, np.zeros(len(matrix)), bounds=bounds)
        if not (found.success and found.x[k] > _ZERO):
            return None
        direction, margin = found.x[:k], found.x[k]
    values, vectors = np.linalg.eigh(sum(gram for _, gram in by_batch))
    subspace = (flat @ vectors[:, values > _ZERO**2 * values[-1]]).T
    return Recession(flat @ direction / np.linalg.norm(flat @ direction), subspace)


def _tightest(model: Model, flat: Floats, direction: Floats, rows: Rows) -> tuple[Floats, Floats]:
    """Return the lines of A with the least A d, and A′A."""
    rows = replace(rows, offset=None)
    outward = np.array([[1.0], [-1.0]])  # an interval widens as its lower bound falls
    moves = (chain.finite(chain.bounds(model, rows, column)) * outward for column in flat.T)
    rates = np.column_stack([move.ravel() for move in moves])
    rates = rates[np.abs(rates).max(axis=1) > _ZERO]
    return rates[np.argsort(rates @ direction)[:_PER_ROUND]], rates.T @ rates
