"""The integrand over the random effects, and its mode by Newton's method."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.bounds import RowGradient
from clmpy.likelihood.conditional import Conditional
from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.mixed.pattern import ALL, Pattern
from clmpy.mixed.solver import Solver, solver_for
from clmpy.numerics.arrays import Floats
from clmpy.numerics.compiled import MATRIX, OUT_VECTOR, kernel

# What is left of the Newton step is corrected for to first order, so its square is what counts.
_TOLERANCE = 1e-6
_MAX_ITERATIONS, _HALVINGS = 100, 15
_LONGEST_STEP = 10.0  # b is standard normal
_STAGES = 10
WORK_PER_ROW = 21  # a point's derivatives, bounds and terms, and the link's tails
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

        bounds = pattern.by_row(lambda part: chain.bounds(model, rows.take(part), x))
        multiply = np.multiply if root.size == 1 else np.matmul
        loadings = pattern.by_row(lambda part: multiply(root.T, rows.effects[:, part]))
        return cls(model, rows, pattern, x, bounds, chain.inv_scale(model, rows, x), loadings)

    @property
    def free(self) -> Floats:
        """The family's unconstrained parameters."""
        return self.x[self.model.layout.family]

    def terms(
        self, bounds: Floats, part: slice = ALL, work: tuple[Floats, Floats] | None = None
    ) -> Floats:
        """Run the row kernel on the shifted bounds of all the rows, or some."""
        weights = self.rows.weights[part]
        return self.model.family.terms(self.free, bounds, self._inv_scale(part), weights, work)

    def shifted_bounds(self, point: "Point", part: slice = ALL) -> Floats:
        """Return the bounds less the random shift at a point."""
        if point.kept:
            return point.kept[0]
        return self.bounds[:, part] - self.pattern.times(self.loadings, point.b, part)

    def conditional(self, point: "Point", part: slice = ALL) -> Conditional:
        """Return the likelihood of the rows, or of one slice, given the effects of a point."""
        rows = self.rows.take(part)
        bounds, terms = point.kept or (self.shifted_bounds(point, part), None)
        return Conditional(self.model, rows, self.x, bounds, self._inv_scale(part), terms)

    def at(self, b: Floats, work: Floats | None = None) -> "Point":
        """Run the row kernel with the random effects at `b`.

        The point's arrays lie in `work`, if that is given: see `workspace`.
        """
        work = self.workspace() if work is None else work

        def evaluate(part: slice, scratch: Floats) -> float:
            shift = self.pattern.times(self.loadings, b, part)
            bounds = np.subtract(self.bounds[:, part], shift, out=scratch[:2])
            terms = self.terms(bounds, part, (scratch[2:10], scratch[10:]))
            return _in_shift(terms, work[0, part], work[1, part], work[2, part])

        if self.pattern.is_long:
            values = self.pattern.over_slices(
                lambda s: evaluate(s, np.empty((18, s.stop - s.start)))
            )
            return Point(b, sum(values) - b @ b / 2, work[0], work[1], work[2], None)
        value = evaluate(ALL, work[3:]) - b @ b / 2
        return Point(b, value, work[0], work[1], work[2], (work[3:5], work[5:13]))

    def workspace(self, memory: Floats | None = None) -> Floats:
        """Return room for a point. A short batch's may lie in `memory`, which saves page faults."""
        n = len(self.rows)
        if self.pattern.is_long:
            return np.empty((3, n))
        return (
            np.empty(WORK_PER_ROW * n) if memory is None else memory[: WORK_PER_ROW * n]
        ).reshape(-1, n)

    def _inv_scale(self, part: slice) -> Floats | None:
        return None if self.inv_scale is None else self.inv_scale[part]


class Point(NamedTuple):
    """The integrand at one value of the random effects."""

    b: Floats
    value: float
    slope: Floats  # each row's g
    curvature: Floats  # W
    third: Floats  # ∂W/∂shift
    kept: tuple[Floats, Floats] | None  # a short batch's shifted bounds and terms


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
    residual: Floats
    step: Floats

    @property
    def slope(self) -> Floats:
        """Each row's g."""
        return self.point.slope

    @property
    def curvature(self) -> Floats:
        """Each row's W."""
        return self.point.curvature


def find_mode(
    integrand: Integrand, b: Floats, solver: Solver | None, near: bool, memory: Floats | None = None
) -> Mode | None:
    """Maximize from `b`, or return None if that fails.

    `solver` is from an earlier search, at parameters that may be `near` these; it serves for as
    long as it shrinks the steps quickly. The mode's arrays may lie in `memory`, if that is given.
    """
    work = integrand.workspace(memory)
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
    point = integrand.at(b, work)
    if not point.value > -np.inf and not (point := integrand.at(0 * b, work)).value > -np.inf:
        return None
    iterative = pattern.grouping.iterative  # its solves use the rows' weights as they are now
    cheap = iterative or pattern.n_dense <= _CHEAP_BLOCK
    refactor, last_length = iterative or (cheap and not near), np.inf
    for iteration in range(_MAX_ITERATIONS):
        residual = pattern.transposed_times(loadings, point.slope) - point.b
        if refactor or solver is None:
            solver = None  # frees its memory first
            solver = solver_for(pattern, loadings, point.curvature)
        step = solver.solve(residual, rough=True) if solver.definite else residual
        if not (exact := solver.definite):  # heavy tails: keep to an ascent direction
            solver = solver_for(pattern, loadings, np.maximum(point.curvature, 0))
            step = solver.solve(residual, rough=True)
        length = np.abs(step).max()
        if not (solver.definite and length < np.inf):
            return None
        # One step is always taken, so that a small move in the parameters is followed exactly.
        if refactor and iteration and length < _TOLERANCE:
            if exact:
                return Mode(point, solver, residual, step)
            point = integrand.at(point.b + 0.1 * np.cos(np.arange(pattern.size)), work)  # a saddle
            continue
        b, floor = point.b, point.value - 1e-12 * (1 + abs(point.value))
        fraction = 1.0 if length < _LONGEST_STEP else _LONGEST_STEP / length
        for _ in range(_HALVINGS):
            if (point := integrand.at(b + fraction * step, work)).value >= floor:
                break
            fraction /= 2
        else:
            return None
        shrinkage, last_length = length / last_length if iteration else length, length + 1e-300
        slow = fraction < 1 or (iteration > 0 and shrinkage > 0.3)
        refactor = cheap or slow or length * shrinkage < _TOLERANCE / 2
    return None


@kernel(MATRIX, *[OUT_VECTOR] * 3, reorder_sums=True)
def _in_shift(terms: Floats, slope: Floats, curvature: Floats, third: Floats) -> float:
    """Turn the row kernel's derivatives in the bounds into those in the shift, and sum ℓ."""
    total = 0.0
    for i in range(slope.size):
        total += terms[0, i]
        slope[i] = -terms[1, i] - terms[2, i]
        curvature[i] = -terms[3, i] - terms[4, i]
        third[i] = terms[6, i] + terms[7, i]
    return total
