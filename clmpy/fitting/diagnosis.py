"""What kind of point a search ended at, and the covariance of the estimates there.

A boundary is an end of a parameter's range, such as an sd of zero, and is an ordinary result. A
bound is a large limit that the search imposes, and an estimate that reaches it is diverging.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from clmpy.fitting.constraints import Constraints
from clmpy.fitting.problem import ScaledProblem
from clmpy.fitting.starts import HEAVY_TAILED_VARIANCE
from clmpy.likelihood.model import Model
from clmpy.mixed.posterior import separated_within_groups
from clmpy.mixed.rules import PlainQuadrature
from clmpy.numerics.arrays import Floats, Indices, Mask
from clmpy.numerics.information import (
    Covariance,
    Information,
    dense,
    invert,
    negative_curvature,
    newton_step,
    plus_trailing,
    restricted,
    trailing,
)
from clmpy.numerics.newton import (
    OptimizeResult,
    OptimizerOptions,
    free_directions,
    lagrange_multipliers,
    maximize,
)
from clmpy.numerics.objective import Objective

# Per observation, in scaled units:
_FLAT = 1e-9  # a curvature or a fall in the log-likelihood that is none; a search leaves 1e-13
_NEGLIGIBLE = 1e-6  # a difference in the log-likelihood, or a slope, that no test would notice
# The curvature that a ridge may seem to have, relative to those along the axes:
_OFF_RIDGE_NOISE = 3e-3  # from the optimizer's information, which is taken one step earlier
_EXACT_NOISE, _DIFFERENCED_NOISE = 1e-10, 1e-4  # from the information at the estimate
# In scaled parameters:
_NEAR_BOUNDARY = 3e-3  # the likelihood is quartic near a boundary at worst, so a search stops here
_SHORT_STEP = 1e-4  # over which the likelihood is about linear
_FAR = 1e3  # a threshold or slope beyond this is taken to be diverging

QUADRATURE_ERROR = 0.05  # in the log-likelihood; it moves a χ² statistic by 0.1

Status = Literal[
    "converged", "unidentified", "diverged", "iteration limit", "stalled", "inaccurate"
]


@dataclass(frozen=True)
class Diagnosis:
    """The verdict on a search, in the scaled problem's parameters.

    Attributes
    ----------
    x : the estimates
    status : "converged" at an isolated maximum, "unidentified" on a ridge of maxima, "diverged" if
        the likelihood rises as some estimates grow without limit, "inaccurate" at a maximum that
        the integration rule's error made, and else why the search stopped
    at_supremum : whether nothing is left to gain nearby, be the maximum attained or not
    covariance : the inverse information; its `flat` directions are those of the ridge or divergence
    on_boundary : the entries of x that are exactly zero: of Λ, a link's shape or guessing
    tied : whether some cut-points are held together
    diverging : the role of the parameter that leads a divergence; None for separation that the
        linear programme found
    """

    x: Floats
    status: Status
    at_supremum: bool
    covariance: Covariance
    on_boundary: Indices
    tied: bool
    diverging: str | None = None


def diagnose(problem: ScaledProblem, result: OptimizeResult, hessian: bool) -> Diagnosis:
    """Judge the end of a search. Without `hessian`, a mixed fit's information is BFGS's."""
    model, objective = problem.model, problem.likelihood()
    is_tie = np.abs(result.active @ result.x) < 1  # a closed gap is zero, and a bound is large
    converged = result.status == "converged"
    if converged and hessian and problem.may_have_two_modes:  # then the value depends on the path
        converged = abs(objective(result.x).value - result.value) < _NEGLIGIBLE * objective.size
    if converged and hessian and model.blocks and not result.regular:
        converged = not _still_rises(objective, result)
    x, on_boundary = _snapped_to_boundary(model, objective, result)
    covariance = _covariance(problem, objective, result, on_boundary, hessian and converged)

    # The directions in which estimates are known to diverge: those of separation, which the search
    # held, and those of a parameter at its bound or far out.
    diverging, directions = None, [result.held]
    at_supremum = converged
    if not is_tie.all():  # a bound is active
        multipliers = lagrange_multipliers(objective(result.x).gradient, result.active, result.held)
        at_supremum &= (
            not model.blocks and multipliers[~is_tie].sum() < _NEGLIGIBLE * objective.size
        )
        diverging = _role_of(model, np.abs(result.active[~is_tie]).sum(axis=0).argmax())
        directions.append(_profile_tangents(result, -result.active[~is_tie]))
    elif model.blocks and _separated_within_groups(problem, result):
        at_supremum, diverging, directions = False, "random", [_everything(model, x)]
    elif not converged and (far := _far_out(model, result)).any():
        diverging = _role_of(model, np.flatnonzero(far)[-1])
        directions.append(_axes(np.flatnonzero(far), x.size))
    divergent = np.vstack(directions)

    status: Status
    if len(divergent):
        status = "diverged"
        covariance = replace(covariance, flat=np.hstack([covariance.flat, divergent.T]))
    elif not converged:
        status = "iteration limit" if result.status == "iteration limit" else "stalled"
    elif not covariance.flat.size:
        status = "converged"
    else:
        diverging = _diverging_on_flat(problem, objective, result, covariance.flat)
        status = "diverged" if diverging else "unidentified"
    if status == "diverged" and model.blocks and _far_out(model, result).any():
        at_supremum = False  # no integration rule is accurate there
    if at_supremum and _made_by_nodes(problem, result, covariance.root):
        at_supremum, status = False, "diverged" if status == "diverged" else "inaccurate"
    return Diagnosis(x, status, at_supremum, covariance, on_boundary, bool(is_tie.any()), diverging)


def flat_directions(problem: ScaledProblem, result: OptimizeResult) -> Floats:
    """Return the orthonormal (p, k) directions in which a concave likelihood has no curvature."""
    basis = free_directions(result.active)
    flat = invert(restricted(result.information, basis), _FLAT * problem.counts.sum()).flat
    return flat if basis is None else basis @ flat


def _still_rises(objective: Objective, result: OptimizeResult) -> bool:
    """Say whether a short step of steepest ascent gains more than a search would leave.

    Far in a tail, a differenced Hessian can be wrong by orders of magnitude, and so can the Newton
    decrement on which the search stopped. This test needs neither.
    """
    point = objective(result.x)
    basis = free_directions(np.vstack([result.held, result.active]))
    ascent = point.gradient if basis is None else basis @ (point.gradient @ basis)
    step = _SHORT_STEP * ascent / (np.linalg.norm(ascent) or 1)
    return objective(result.x + step).value > point.value + 10 * _FLAT * objective.size


def _made_by_nodes(problem: ScaledProblem, result: OptimizeResult, root: Floats) -> bool:
    """Say whether this maximum is an artefact of plain quadrature with too few nodes.

    The rule's error oscillates as the groups' effects pass the nodes, and one more node reverses
    its sign. If the likelihood is then not concave here, the error has more curvature than the
    true likelihood, and makes local maxima of its own. `root` spans the directions to test.
    """
    if not isinstance(problem.rule, PlainQuadrature):
        return False
    other = replace(problem, rule=PlainQuadrature(problem.rule.nodes + 1)).likelihood()
    if abs(other(result.x).value - result.value) < QUADRATURE_ERROR:
        return False
    return negative_curvature(restricted(other.observed_information(result.x), root)) is not None


def _snapped_to_boundary(
    model: Model, objective: Objective, result: OptimizeResult
) -> tuple[Floats, Indices]:
    """Put the parameters that have all but reached their boundary on it, if that costs nothing."""
    x, entries = result.x, np.arange(0)
    if model.layout.family.start == x.size:  # only a shape, guessing and sds have a boundary
        return x, entries
    small = np.abs(x) < _NEAR_BOUNDARY
    near = small & model.by_parameter("folded", bool)
    if model.blocks:  # a column of Λ goes with its diagonal entry
        random, column = model.layout.random, model.cov_entries[1]
        near[random] = small[random] & near[random][model.cov_diagonal][column]
    # Try all that are near; failing that, only those too small to matter.
    for entries in (np.flatnonzero(near), np.flatnonzero(near & (np.abs(x) < _NEAR_BOUNDARY**2))):
        snapped = x.copy()
        snapped[entries] = 0
        negligible = np.abs(x[entries]).max(initial=0) < _NEAR_BOUNDARY**2
        if negligible or objective(snapped).value >= result.value - 1e-12 * objective.size:
            break
    return snapped, entries


def _covariance(
    problem: ScaledProblem,
    objective: Objective,
    result: OptimizeResult,
    on_boundary: Indices,
    may_refine: bool,
) -> Covariance:
    """Invert the information in the directions that were free, and set aside those that are flat.

    Each parameter is judged on a scale that suits it. Thresholds and slopes are flat only if they
    have no curvature at all: a narrow gap between two thresholds correlates them almost perfectly,
    and is no ridge. The other parameters can form curved ridges, which show only as a curvature
    that is small beside their own.
    """
    model, size = problem.model, objective.size
    basis = free_directions(np.vstack([result.held, result.active]))
    nonlinear = (np.arange(model.size) >= model.n_linear).astype(float)
    nonlinear = nonlinear if basis is None else nonlinear @ basis**2
    floor = _FLAT * size
    if result.regular:  # an outlier can leave a finite slope with very little curvature
        floor *= 0 if model.family.unimodal else 100 / max(1, np.abs(result.x).max()) ** 2

    def inverse(information: Information, noise: float) -> Covariance:
        ridges = _variance_ridges(model, information, on_boundary, noise)
        if on_boundary.size or ridges.size:  # stiffening them leaves the others' covariance right
            first = model.layout.family.start
            fixed = np.vstack([np.eye(model.size - first)[on_boundary - first], ridges[first:].T])
            information = plus_trailing(information, size * fixed.T @ fixed)
        found = invert(restricted(information, basis), floor, noise * nonlinear)
        if basis is not None:
            found = Covariance(basis @ found.root, basis @ found.flat)
        return replace(found, flat=np.hstack([found.flat, ridges])) if ridges.size else found

    # Nearly every fit passes the cautious test. Otherwise look again, with better information.
    covariance = inverse(result.information, _OFF_RIDGE_NOISE)
    if not covariance.flat.size:
        return covariance
    if not (may_refine and nonlinear.any()):
        return inverse(result.information, _DIFFERENCED_NOISE)
    exact = not (model.blocks or model.family.shaped) and result.regular
    if model.blocks:  # bring the conditional modes back, as differences magnify their error
        objective(result.x)
    information = objective.observed_information(result.x)
    return inverse(information, _EXACT_NOISE if exact else _DIFFERENCED_NOISE)


def _variance_ridges(
    model: Model, information: Information, on_boundary: Indices, noise: float
) -> Floats:
    """Return the (p, k) flat directions that lie among the variances alone.

    They arise where random terms are redundant, and say nothing of the other parameters.
    """
    if model.cov_diagonal.size < 2:
        return np.empty((model.size, 0))
    own = np.setdiff1d(np.arange(model.layout.random.start, model.size), on_boundary)
    among, places = trailing(information, model.cov_diagonal.size), own - model.layout.random.start
    flat = invert(among[np.ix_(places, places)], 0.0, noise).flat
    ridges = np.zeros((model.size, flat.shape[1]))
    ridges[own] = flat
    return ridges


def _profile_tangents(result: OptimizeResult, axes: Floats) -> Floats:
    """Return how all the estimates move when a parameter goes on past its bound, for each axis."""
    basis = free_directions(np.vstack([result.held, result.active]))
    information = dense(result.information)
    return np.array([a - newton_step(information, information @ a, basis)[0] for a in axes])


def _diverging_on_flat(
    problem: ScaledProblem, objective: Objective, result: OptimizeResult, flat: Floats
) -> str | None:
    """Name the kind of parameter that diverges along the flat directions; None for a ridge.

    The profile likelihood is level along a ridge, but falls on the way back from infinity (Raue et
    al. 2009). It is taken at half the estimate of the parameter that leads the flat directions.
    """
    model, x, constraints = problem.model, result.x, Constraints(problem)
    share, random = np.linalg.norm(flat, axis=1), model.layout.random
    share[: model.n_linear] *= _FLAT**0.5  # so a scale or a shape leads, if one takes part at all
    share[random] = 0  # an sd diverges only to its bound
    if not share.any():
        return None
    leader, value = int(share.argmax()), -np.inf
    direction = flat @ (x @ flat) if leader < model.n_linear else np.eye(1, x.size, leader)[0] * x
    if not constraints.hold_at(halfway := x - direction / 2):
        return None
    if leader < model.n_linear or model.banded:
        value = objective(halfway).value
    else:
        options, held = OptimizerOptions(_FLAT / 1e4, 100, False), np.eye(1, x.size, leader)
        if found := maximize(objective, halfway, options, constraints.max_step, held):
            value = found.value
    return _role_of(model, leader) if value < result.value - _FLAT * objective.size else None


def _separated_within_groups(problem: ScaledProblem, result: OptimizeResult) -> bool:
    """Say whether random effects that outweigh the error explain every response without it.

    The likelihood then has a limit as the sds grow without end, and each integrand tends to a step
    function, which no integration rule can follow. Separated rows alone do not count.
    """
    model = problem.model
    error = min(model.family.link_at(result.x[model.layout.family]).variance, HEAVY_TAILED_VARIANCE)
    perfect = result.value > -_NEGLIGIBLE * problem.counts.sum()
    if perfect or np.square(result.x[model.layout.random]).sum() < error:
        return False
    assert problem.grouping
    separated = partial(separated_within_groups, model, problem.grouping, result.x)
    return all(problem.data.map_parts(separated))


def _far_out(model: Model, result: OptimizeResult) -> Mask:
    """Mark the parameters that are past half their bound, apart from any separation."""
    x = result.x - (result.held @ result.x) @ result.held
    return np.abs(x) > np.minimum(model.by_parameter("bound") / 2, _FAR)


def _everything(model: Model, x: Floats) -> Floats:
    """Return directions along which every parameter moves; many thresholds move together."""
    if not model.banded:
        return np.eye(x.size)
    first = model.layout.location.start
    together = (np.arange(x.size) < first) / first**0.5
    return np.vstack([together, _axes(np.arange(first, x.size), x.size)])


def _axes(entries: Indices, size: int) -> Floats:
    return (entries[:, None] == np.arange(size)).astype(float)


def _role_of(model: Model, entry: int | np.integer) -> str:
    return next(block.role for block in model.parameters if entry < block.at.stop)
