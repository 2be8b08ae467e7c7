"""The one way from a problem to a fit, for first fits and refits alike."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from clmpy.errors import ClmError
from clmpy.fitting.control import progress
from clmpy.fitting.diagnosis import diagnose
from clmpy.fitting.fit import Fit
from clmpy.fitting.problem import Problem, ScaledProblem
from clmpy.fitting.sandwich import check_sandwich, sandwich
from clmpy.fitting.search import search
from clmpy.mixed.rules import AdaptiveQuadrature
from clmpy.numerics.arrays import Floats
from clmpy.numerics.newton import OptimizerOptions
from clmpy.numerics.threads import BATCH_ROWS, idle_blas

# Returns starting values for a scaled problem, or None to leave them to the search.
Starter = Callable[[ScaledProblem], Floats | None]

_NODE_COUNTS = (3, 5, 7, 9, 11, 15, 21, 27, 35, 51, 71, 99)
_STILL_LOGLIK, _STILL_ERRORS = 1e-3, 2e-3


def estimate(problem: Problem, starter: Starter | None = None, errors: bool = True) -> Fit:
    """Fit by maximum likelihood. Without `errors`, a mixed fit's covariance is only rough."""
    control, batched = problem.options.control, len(problem.data.template) > BATCH_ROWS
    with idle_blas(batched):
        scaled = problem.scaled()
    if robust := errors and problem.options.cov_type != "nonrobust":
        check_sandwich(scaled)
    start = starter and starter(scaled)

    needs_blas = bool(scaled.grouping and scaled.grouping.crossed) or scaled.model.n_location > 500
    # A search may try points that overflow; it rejects them by their value.
    with (
        progress(control) as report,
        np.errstate(all="ignore"),
        idle_blas(batched and not needs_blas),
    ):

        def fit_from(scaled: ScaledProblem, start: Floats | None, hessian: bool) -> Fit:
            options = OptimizerOptions(control.tolerance, control.max_iterations, hessian, report)
            if not (result := search(scaled, options, control.n_starts, start)[0]):
                raise ClmError(
                    "Some responses have probability zero wherever the search starts. The usual "
                    "cause is an offset that is far too large: check its units."
                )
            diagnosis = diagnose(scaled, result, hessian)
            return Fit(problem, scaled, result, diagnosis, diagnosis.covariance)

        if problem.options.rule == "auto" and scaled.grouping:
            fit = _add_nodes(fit_from(scaled, start, False), fit_from)
        else:
            fit = fit_from(scaled, start, errors)
    if not robust:
        return fit
    covariance, n_clusters = sandwich(fit.scaled, fit.x, fit.covariance)
    return replace(fit, covariance=covariance, n_clusters=n_clusters)


def _add_nodes(fit: Fit, fit_from: Callable[[ScaledProblem, Floats, bool], Fit]) -> Fit:
    """Add nodes until neither the log-likelihood nor any estimate moves."""
    assert fit.grouping
    still = False
    for rule in map(AdaptiveQuadrature, _NODE_COUNTS):
        if still or rule.obstacle(fit.model, fit.grouping):
            break
        coarse, fit = fit, fit_from(replace(fit.scaled, rule=rule), fit.x, False)
        moves = np.abs(fit.estimates - coarse.estimates) > _STILL_ERRORS * fit.standard_errors
        still = (
            rule.nodes > 3 and abs(fit.loglik - coarse.loglik) < _STILL_LOGLIK and not moves.any()
        )
    return replace(fit_from(fit.scaled, fit.x, True), nodes_sufficed=still)
