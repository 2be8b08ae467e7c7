"""Choosing the integration rule, for `nAGQ=None`, "auto" and "ep"."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from clmpy.errors import ClmError
from clmpy.fitting.fit import Fit
from clmpy.mixed.rules import AdaptiveQuadrature, ExpectationPropagation, Laplace, Rule
from clmpy.numerics.arrays import Floats
from clmpy.numerics.objective import Evaluation

# Fits the same problem under a rule, from a start, with or without a Hessian; None if impossible.
Refit = Callable[[Rule, Floats | None, bool], Fit | None]

LAPLACE_TOLERANCE = 0.2  # standard errors: such a bias takes 0.5 points off a 95% interval
_NODE_COUNTS = (5, 7, 9, 11, 15, 21, 27, 35, 51, 71, 99)
_LOGLIK_TOLERANCE, _ESTIMATE_TOLERANCE = 1e-3, 2e-3  # between one node count and the next
_FIRST_AT_MOST = 3  # the first refit's place among those: Laplace's sd may be far too large
_SAME_NODES = 0.03  # a standardized move of the estimates that cannot change the nodes needed
_QUICK_DIMENSIONS = 2  # with more effects on a row, quadrature costs a hundred times Laplace


def with_chosen_rule(laplace: Fit, refit: Refit, errors: bool) -> Fit:
    """Go on from Laplace's fit to the rule that the options ask for."""
    wanted, model, grouping = laplace.options.rule, laplace.model, laplace.grouping
    assert grouping
    if wanted is None and laplace.at_supremum and laplace_error(laplace) <= LAPLACE_TOLERANCE:
        return laplace
    possible = not AdaptiveQuadrature(_NODE_COUNTS[0]).obstacle(model, grouping)
    if possible and (wanted == "auto" or (wanted is None and _prefers_quadrature(laplace))):
        fit = _add_nodes(laplace, refit, errors)
    else:
        fit = refit(ExpectationPropagation(), _start_from(laplace), errors)
    # A search stalls where the rule fails. That is no worse than a Laplace fit that failed too.
    if fit and (fit.status != "stalled" or not laplace.at_supremum):
        return fit
    if wanted is None:
        return replace(laplace, integral_is_accurate=False)
    raise ClmError(
        f"The integral for nAGQ={wanted!r} could not be maximized: the iteration for the groups' "
        "effects did not converge. Heavy tails and guessing can cause that in small groups. Use a "
        "lighter-tailed link, or simplify the random terms."
    )


def laplace_error(fit: Fit) -> float:
    """Estimate how far an accurate integral would move Laplace's estimates, in standard errors.

    It is one Newton step on a rule that is just good enough for that: quadrature with the fewest
    nodes whose error is of a higher order than Laplace's, or three sweeps of expectation
    propagation. A rule that cannot be evaluated gives infinity.
    """
    assert fit.grouping
    rule: Rule = AdaptiveQuadrature(5 if fit.model.n_effects == 1 else 4)
    if not _prefers_quadrature(fit) or rule.obstacle(fit.model, fit.grouping):
        rule = ExpectationPropagation(sweeps=3)
    with np.errstate(all="ignore"):
        point = fit.likelihood(rule)(fit.x)
    return newton_shift(fit, point.gradient) if point.value > -np.inf else np.inf


def common_rule(fits: Sequence[Fit]) -> Rule | None:
    """Return the one rule under which to compare mixed fits; None if they insist on several.

    A rule that was asked for by name or number stands. Of chosen ones, the most accurate does.
    """
    named = {fit.rule for fit in fits if fit.options.rule not in (None, "auto")}
    used = named or {fit.rule for fit in fits}
    if len(named) > 1:
        return None
    if not named and ExpectationPropagation() in used:
        return ExpectationPropagation()
    rule = max(filter(None, used), key=lambda rule: rule.n_points(fits[0].model))
    if any(fit.grouping and rule.obstacle(fit.model, fit.grouping) for fit in fits):
        return None if named else ExpectationPropagation()
    return rule


def _prefers_quadrature(fit: Fit) -> bool:
    """Say whether quadrature is quick, or the only rule that takes the fit's group weights."""
    return fit.model.n_effects <= _QUICK_DIMENSIONS or fit.example_rows.group_weights is not None


def _add_nodes(fit: Fit, refit: Refit, errors: bool) -> Fit | None:
    """Add nodes until the next count would move neither the log-likelihood nor any estimate.

    Counts are compared at the current estimates, and only one that suffices there is fitted.
    """
    model, grouping = fit.model, fit.grouping
    assert grouping
    rules = [r for r in map(AdaptiveQuadrature, _NODE_COUNTS) if not r.obstacle(model, grouping)]
    place, moved = 0 if fit.at_supremum else min(_FIRST_AT_MOST, len(rules) - 1), np.inf
    while True:
        if fit.at_supremum and moved > _SAME_NODES:
            place = _first_sufficient(fit, rules, place)
        if fit.rule == rules[place]:
            return replace(fit, integral_is_accurate=place < len(rules) - 1 or not fit.at_supremum)
        if not (found := refit(rules[place], _start_from(fit), errors)):
            return None
        sufficed = fit.converged and (fit.rule != Laplace() or place < _FIRST_AT_MOST)
        moved = np.abs(found.x - fit.x).max() if sufficed else np.inf
        fit = found


def _first_sufficient(fit: Fit, rules: list[AdaptiveQuadrature], place: int) -> int:
    """Return the place of the first rule from `place` on that agrees with the next, or the last."""

    def evaluate(rule: Rule) -> Evaluation:
        return fit.likelihood(rule)(fit.x)

    coarse = evaluate(rules[place])
    last = min(_FIRST_AT_MOST if fit.rule == Laplace() else len(rules), len(rules) - 1)
    while place < last:
        fine = evaluate(rules[place + 1])
        close = abs(fine.value - coarse.value) < _LOGLIK_TOLERANCE
        if close and newton_shift(fit, fine.gradient - coarse.gradient) < _ESTIMATE_TOLERANCE:
            break
        coarse, place = fine, place + 1
    return place


def newton_shift(fit: Fit, gradient: Floats) -> float:
    """Return the largest move of a reported parameter in a Newton step, in standard errors."""
    moves = fit.jvp(fit.model_covariance.times(gradient)[:, None])[:, 0]
    errors = np.linalg.norm(fit.jvp(fit.model_covariance.root), axis=1)
    measured = fit.has_error & (errors > 0)
    return float(np.abs(moves[measured] / errors[measured]).max(initial=0))


def _start_from(fit: Fit) -> Floats | None:
    return fit.x if fit.converged else None
