"""The search for the maximum of the likelihood.

1. A concave likelihood is maximized by Newton's method. If that ends where it is flat, a linear
   programme decides whether the data are separated.
2. Any other model starts from the fit of the next simpler one, and inherits its separation.
3. If there may be local maxima, a fixed set of further starts is tried (multi-start).
"""

from dataclasses import replace
from itertools import islice

import numpy as np

from clmpy.fitting import starts
from clmpy.fitting.constraints import Constraints
from clmpy.fitting.control import DEFAULT_TOLERANCE
from clmpy.fitting.diagnosis import flat_directions
from clmpy.fitting.problem import ScaledProblem
from clmpy.fitting.separation import Recession, find_recession
from clmpy.likelihood.parameters import FARTHEST
from clmpy.numerics.arrays import Floats
from clmpy.numerics.newton import OptimizeResult, OptimizerOptions, maximize

# Starts in all, where there can be local maxima. A mixed model's nested model has had its own.
_STARTS, _MIXED_STARTS = 6, 2

# Tolerances and gains are per observation.
_ROUGH_TOLERANCE, _ROUGH_ITERATIONS = 1e-10, 60  # for a fit that only supplies a start
_FLAT_TOLERANCE = 1e-18  # by then, even one separated row among millions has no curvature left
_EQUAL = 1e-9  # two maxima that differ by less are the same
_GAIN_LEFT = 1e-6  # the most that may be left to gain along a direction of recession
_SUBSAMPLE_ROWS, _ROWS_PER_PARAMETER = 3_750, 30  # fewer would give a poor start
_MAX_GROWTH = 30  # of the distance along a direction of recession, in one round


def search(
    problem: ScaledProblem,
    options: OptimizerOptions,
    n_starts: int | None = None,
    start: Floats | None = None,
) -> tuple[OptimizeResult | None, Recession | None]:
    """Return the highest point found, or None if no start has a likelihood, and any separation.

    A given `start`, or else the fit to a subsample of very many rows, is tried first. It is enough
    if it leads to an isolated maximum.
    """
    model, constraints = problem.model, Constraints(problem)
    rough = replace(
        options,
        tolerance=max(options.tolerance, _ROUGH_TOLERANCE),
        max_iterations=min(options.max_iterations, _ROUGH_ITERATIONS),
        hessian=False,
        retry_stalled=problem.may_have_two_modes,  # only then does `_highest` mind a stall
    )
    recession: Recession | None = None  # known once the nested model is fitted

    def maximize_from(x: Floats, options: OptimizerOptions) -> OptimizeResult | None:
        if not constraints.hold_at(x):
            x = constraints.feasible(x, starts.thresholds_only(problem))
        if recession:
            return _maximize_separated(problem, x, options, recession)
        # A new objective, since a used one starts from the modes at its last trial point.
        return maximize(problem.likelihood(), x, options, constraints.max_step)

    start = _from_subsample(problem, rough, n_starts) if start is None else start
    warm = None if start is None else maximize_from(starts.interior(model, start), options)
    if warm and (warm.regular or warm.status == "iteration limit"):
        return warm, None

    # 1. A concave likelihood.
    if not (simpler := starts.nested_problems(problem)):
        x = starts.thresholds_only(problem)
        result = maximize(problem.likelihood(), x, options, constraints.max_step)
        return _decide_separation(problem, result, options)

    # 2. From the best simpler model. A rough search may end at another local maximum than a full
    # one, and a mixed fit must not fall below the fit that `clm` gives.
    nested_options = options if model.blocks and not model.family.unimodal else rough
    found = [(*search(other, nested_options, n_starts), other.model) for other in simpler]
    if not (fits := [(fit, separation, nested) for fit, separation, nested in found if fit]):
        return warm or maximize_from(starts.thresholds_only(problem), options), None
    nested_fit, recession, nested = max(fits, key=lambda each: each[0].value)
    x = embedded = starts.embedded(model, nested, nested_fit.x)
    x = starts.interior(model, starts.with_random_effects(model, x) if model.blocks else x)
    from_nested = maximize_from(x, options)
    best = _highest(problem, [None if recession else warm, from_nested])

    # 3. Multi-start: rough searches, of which only a winner is finished.
    others = islice(starts.dispersed(problem, x), _count_starts(problem, n_starts) - 1)
    winner = _highest(problem, [best, *(maximize_from(other, rough) for other in others)])
    if winner and winner is not best:
        best = _highest(problem, [best, maximize_from(winner.x, options)])

    # The nested fit is a point of this model too, unless it only lent a start from another link.
    is_nested, equal = nested.size < model.size, _EQUAL * problem.counts.sum()
    if best is None or (is_nested and best.value < nested_fit.value - equal):
        best = maximize_from(embedded, options) or best
        if best and from_nested and from_nested.value > best.value + equal:
            best = from_nested  # it stalled, but shows that the boundary is not the maximum
    # A loose tolerance must not pass for a flat likelihood.
    if best and not best.regular and options.tolerance > DEFAULT_TOLERANCE and options.hessian:
        best = maximize_from(best.x, replace(options, tolerance=DEFAULT_TOLERANCE)) or best
    return best, recession


def _count_starts(problem: ScaledProblem, n_starts: int | None) -> int:
    """Return how many starts to try, counting that from the nested model."""
    if n_starts:
        return n_starts
    if problem.rule and not problem.rule.needs_mode:  # fixed nodes make local maxima too
        return _STARTS
    if problem.model.family.unimodal:
        return 1
    return _MIXED_STARTS if problem.rule else _STARTS


def _highest(problem: ScaledProblem, results: list[OptimizeResult | None]) -> OptimizeResult | None:
    """Return the highest; of equals, the first that converged.

    Where a group's effect can have two modes, a rule that is centred on one has poles, at which the
    curvature at that mode vanishes. A search stalls near them with a value that is too high, so it
    counts only if all stalled.
    """
    found = [result for result in results if result]
    if problem.may_have_two_modes:
        found = [result for result in found if result.status != "stalled"] or found
    floor = max((result.value for result in found), default=0) - _EQUAL * problem.counts.sum()
    equals = (result for result in found if result.value >= floor)
    return max(equals, key=lambda result: result.status == "converged", default=None)


def _from_subsample(
    problem: ScaledProblem, options: OptimizerOptions, n_starts: int | None
) -> Floats | None:
    """Return the estimates from a subsample of many independent rows, if they are regular."""
    at_least = max(_SUBSAMPLE_ROWS, _ROWS_PER_PARAMETER * problem.model.size)
    if problem.grouping or not (data := problem.data.subsample(at_least)):
        return None
    counts = data.level_counts(problem.counts.size)
    if np.count_nonzero(counts) < np.count_nonzero(problem.counts):
        return None
    result, recession = search(replace(problem, data=data, counts=counts), options, n_starts)
    return result.x if result and result.regular and not recession else None


def _decide_separation(
    problem: ScaledProblem, result: OptimizeResult | None, options: OptimizerOptions
) -> tuple[OptimizeResult | None, Recession | None]:
    """If a concave likelihood has no isolated maximum here, go on until it is flat, and test."""
    if not result or result.regular or result.status == "iteration limit":
        return result, None
    objective, spent = problem.likelihood(), result.iterations
    options = replace(options, tolerance=_FLAT_TOLERANCE)
    result = maximize(objective, result.x, options, Constraints(problem).max_step) or result
    result = replace(result, iterations=spent + result.iterations)
    # The test needs the information as a dense matrix. Without it, `diagnose` finds the divergence
    # from the profile likelihood.
    if problem.model.banded:
        return result, None
    flat = flat_directions(problem, result)
    if not (flat.size and (recession := find_recession(problem, result.x, flat))):
        return result, None
    return replace(result, status="converged", regular=False, held=recession.subspace), recession


def _maximize_separated(
    problem: ScaledProblem, x: Floats, options: OptimizerOptions, recession: Recession
) -> OptimizeResult | None:
    """Maximize over the other directions, so far along the recession that nothing is left to gain.

    How far that is depends on the tails, the scale and the random effects, so the two alternate.
    """
    objective, constraints = problem.likelihood(), Constraints(problem)
    padding = x.size - recession.direction.size
    direction = np.pad(recession.direction, (0, padding))
    held = np.pad(recession.subspace, [(0, 0), (0, padding)])
    while True:
        result = maximize(objective, x, options, constraints.max_step, held)
        if not result or result.status != "converged":
            return result
        # Under the heaviest tails the gain left is slope × distance, and under others it is less.
        distance = max(result.x @ direction, 1)
        left = objective(result.x).gradient @ direction * distance / objective.size
        if left < _GAIN_LEFT:
            return result
        if distance > FARTHEST / 100:  # another round could pass the bound
            return replace(result, status="stalled")
        x = result.x + min(2 * left / _GAIN_LEFT, _MAX_GROWTH) * distance * direction
