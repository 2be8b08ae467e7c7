"""The one way from a problem to a fit, for first fits and refits alike."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from clmpy.errors import ClmError
from clmpy.fitting.control import progress
from clmpy.fitting.diagnosis import diagnose
from clmpy.fitting.few_clusters import few_clusters
from clmpy.fitting.few_groups import few_groups
from clmpy.fitting.fit import Deferred, Fit
from clmpy.fitting.integration import with_chosen_rule
from clmpy.fitting.problem import Problem, ScaledProblem
from clmpy.fitting.sandwich import check_sandwich, sandwich
from clmpy.fitting.search import search
from clmpy.fitting.solver_error import fallback_solver, with_solver_error
from clmpy.fitting.survey import design_correction, survey_covariance
from clmpy.mixed.rules import Rule
from clmpy.numerics.arrays import Floats
from clmpy.numerics.newton import OptimizerOptions
from clmpy.numerics.threads import BATCH_ROWS, idle_blas

# Returns starting values for a scaled problem, or None to leave them to the search.
Starter = Callable[[ScaledProblem], Floats | None]


def estimate(problem: Problem, starter: Starter | None = None, errors: bool = True) -> Fit:
    """Fit by maximum likelihood. Without `errors`, a mixed fit's covariance is only rough."""
    control, batched = problem.options.control, len(problem.data.template) > BATCH_ROWS
    with idle_blas(batched):
        scaled = problem.scaled()
    if robust := errors and problem.options.cov_type != "nonrobust":
        check_sandwich(scaled)
    start = starter and starter(scaled)

    # An exact information is taken before the last step, so for its digits that must be shorter.
    tolerance = control.tolerance * (1e-2 if errors and not scaled.rule else 1)
    batched |= bool(scaled.rule) and scaled.model.banded  # its products are long and thin
    needs_blas = bool(scaled.grouping and scaled.grouping.crossed) or scaled.model.n_location > 500
    # A search may try points that overflow; it rejects them by their value.
    with (
        progress(control) as report,
        np.errstate(all="ignore"),
        idle_blas(batched and not needs_blas),
    ):

        def fit_by(rule: Rule | None, start: Floats | None, hessian: bool) -> Fit | None:
            own = scaled if rule is scaled.rule else replace(scaled, rule=rule)
            options = OptimizerOptions(tolerance, control.max_iterations, hessian, report)
            if not (result := search(own, options, control.n_starts, start)[0]):
                return None
            diagnosis = diagnose(own, result, hessian)
            return Fit(problem, own, result, diagnosis, diagnosis.covariance)

        wanted = problem.options.rule if scaled.rule else None
        if not (fit := fit_by(scaled.rule, start, errors and not isinstance(wanted, str))):
            raise ClmError(
                "Some responses have probability zero wherever the search starts. The usual cause "
                "is an offset that is far too large: check its units."
            )
        if scaled.rule and not isinstance(wanted, Rule):
            fit = with_chosen_rule(fit, fit_by, errors)
        if scaled.grouping and scaled.grouping.iterative:
            fit = with_solver_error(fit, of_estimates=errors)
        if solver := fallback_solver(fit):
            other = replace(problem, options=replace(problem.options, fallback=solver))
            x = fit.x if fit.converged else None
            return estimate(other, lambda _: x, errors)
    if survey := problem.survey:
        if errors:
            with np.errstate(all="ignore"), idle_blas(batched):
                fit = replace(fit, covariance=survey_covariance(fit, survey))
        if problem.options.small_sample:
            fit = replace(fit, correction=Deferred(partial(design_correction, fit, survey)))
        return fit
    if robust:
        with np.errstate(all="ignore"):
            covariance, n_clusters = sandwich(fit.scaled, fit.x, fit.covariance)
        fit = replace(fit, covariance=covariance, n_clusters=n_clusters)
    if problem.options.small_sample and fit.at_supremum and (fit.n_clusters or fit.rule):
        method = few_clusters if fit.n_clusters else few_groups
        fit = replace(fit, correction=Deferred(partial(method, fit)))
    return fit


def under_rule(fit: Fit, rule: Rule) -> Fit:
    """Refit under another integration rule, for a comparison."""
    problem = replace(fit.problem, options=replace(fit.options, rule=rule))
    return estimate(problem, lambda _: fit.x if fit.converged else None, errors=False)
