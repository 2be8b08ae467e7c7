"""The integrand over the random effects, and its mode by Newton's method."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.bounds import RowGradient
from clmpy.likelihood.conditional import Conditional
from clmpy.likelihood.model import Model
from clmpy.likelihood.row_kernel import FIRST, LOG_P, SECOND
from clmpy.likelihood.rows import Rows
from clmpy.mixed.pattern import Pattern
from clmpy.mixed.solver import Solver, solver_for
from clmpy.numerics.arrays import Floats

# What is left of the Newton step is corrected for to first order, so its square is what counts.
_TOLERANCE = 1e-6
_MAX_ITERATIONS, _HALVINGS = 100, 15
_LONGEST_STEP = 10.0  # b is standard normal
_STAGES = 10
WORK_PER_ROW = 28  # two points' bounds and terms, and the link's tails
_CHEAP_BLOCK = 60  # a larger crossed block costs more to factor than a pass over the rows


@dataclass
class Integrand:
    """A batch's joint log-density of responses and random effects, at given parameters."""

    model: Model
    rows: Rows
    pattern: Pattern
    x: Floats
    bounds: Floats  # without the random shift
    inv_scale: Floats | None
    loadings: Floats  # A

    @classmethod
    def of(cls, model: Model, rows: Rows, pattern: Pattern, x: Floats) -> "Integrand":
        """Compute each row's bounds, scale and loadings."""
        root = model.cov_factor(x)
        loadings = root * rows.effects if root.size == 1 else root.T @ rows.effects
        bounds, inv_scale = chain.bounds(model, rows, x), chain.inv_scale(model, rows, x)
        return cls(model, rows, pattern, x, bounds, inv_scale, loadings)

    @property
    def free(self) -> Floats:
        """The family's unconstrained parameters."""
        return self.x[self.model.layout.family]

    def terms(self, bounds: Floats, work: tuple[Floats, Floats] | None = None) -> Floats:
        """Run the row kernel on shifted bounds."""
        return self.model.family.terms(self.free, bounds, self.inv_scale, self.rows.weights, work)

    def conditional(self, point: "Point") -> Conditional:
        """Return the rows' likelihood given the random effects of a point."""
        return Conditional(self.model, self.rows, self.x, point.bounds, self.inv_scale, point.terms)

    def at(self, b: Floats, work: tuple[Floats, Floats] | None = None) -> "Point":
        """Run the row kernel with the random effects at `b`.

        `work` is a (10, n) array for the point's bounds and terms, and the kernel's (8, n) one.
        """
        out, spare = work or np.split(np.empty((18, len(self.rows))), [10])
        bounds = np.subtract(self.bounds, self.pattern.times(self.loadings, b), out=out[:2])
        terms = self.terms(bounds, (out[2:], spare))
        return Point(b, bounds, terms, terms[LOG_P].sum() - b @ b / 2)


class Point(NamedTuple):
    """The integrand at one value of the random effects."""

    b: Floats
    bounds: Floats
    terms: Floats
    value: float

    def slope(self) -> Floats:
        """Return each row's g."""
        return -self.terms[FIRST.start] - self.terms[FIRST.start + 1]

    def curvature(self) -> Floats:
        """Return each row's W."""
        return -self.terms[SECOND.start] - self.terms[SECOND.start + 1]


class Integral(NamedTuple):
    """A batch's log-likelihood, with its derivatives row by row."""

    value: float
    by_row: RowGradient
    by_loading: Floats  # (Q, n): the derivatives in A


@dataclass(frozen=True)
class Mode:
    """The maximum of the integrand, but for a last tiny `step` = H⁻¹ `residual`."""

    point: Point
    solver: Solver
    slope: Floats
    curvature: Floats
    residual: Floats
    step: Floats


def find_mode(
    integrand: Integrand, b: Floats, solver: Solver | None, near: bool, work: Floats | None = None
) -> Mode | None:
    """Maximize from `b`, or return None if that fails.

    `solver` is from an earlier search, at parameters that may be `near` these; it serves for as
    long as it shrinks the steps quickly. The mode's arrays lie in `work`, if that is given.
    """
    size = WORK_PER_ROW * len(integrand.rows)
    work = (np.empty(size) if work is None else work[:size]).reshape(WORK_PER_ROW, -1)
    mode = _newton(integrand, b, solver, near, work)
    if mode or solver is not None:  # an earlier mode may be far from this one
        return mode or _newton(integrand, 0 * b, None, False, work)
    # A first search can start too deep in a steep tail. Widen the error, and narrow it by stages.
    inv_scale = np.ones(len(integrand.rows)) if integrand.inv_scale is None else integrand.inv_scale
    for share in 2.0 ** np.arange(-_STAGES, 1):
        if not (
            mode := _newton(replace(integrand, inv_scale=inv_scale * share), b, None, False, work)
        ):
            return None
        b = mode.point.b
    return mode


def _newton(
    integrand: Integrand, b: Floats, solver: Solver | None, near: bool, work: Floats
) -> Mode | None:
    pattern, loadings = integrand.pattern, integrand.loadings
    current, other = (work[:10], work[20:]), (work[10:20], work[20:])  # the point's, the trial's
    point = integrand.at(b, current)
    if not point.value > -np.inf and not (point := integrand.at(0 * b, current)).value > -np.inf:
        return None
    cheap = pattern.n_dense <= _CHEAP_BLOCK
    refactor, last_length = cheap and not near, np.inf
    for iteration in range(_MAX_ITERATIONS):
        slope = point.slope()
        residual = pattern.transposed_times(loadings, slope) - point.b
        exact = False
        if refactor or solver is None:
            curvature = point.curvature()
            solver = solver_for(pattern, loadings, curvature)
            if not (exact := solver.definite):  # heavy tails: keep to an ascent direction
                solver = solver_for(pattern, loadings, np.maximum(curvature, 0))
        step = solver.solve(residual)
        length = np.abs(step).max()
        if not (solver.definite and length < np.inf):
            return None
        # One step is always taken, so that a small move in the parameters is followed exactly.
        if refactor and iteration and length < _TOLERANCE:
            if exact:
                return Mode(point, solver, slope, curvature, residual, step)
            off_saddle = point.b + 0.1 * np.cos(np.arange(pattern.size))
            point = integrand.at(off_saddle, current)
            continue
        floor = point.value - 1e-12 * (1 + abs(point.value))
        fraction = 1.0 if length < _LONGEST_STEP else _LONGEST_STEP / length
        for _ in range(_HALVINGS):
            if (trial := integrand.at(point.b + fraction * step, other)).value >= floor:
                break
            fraction /= 2
        else:
            return None
        point, shrinkage = trial, length / last_length if iteration else length
        last_length, current, other = length + 1e-300, other, current
        slow = fraction < 1 or (iteration > 0 and shrinkage > 0.3)
        refactor = cheap or slow or length * shrinkage < _TOLERANCE / 2
    return None
