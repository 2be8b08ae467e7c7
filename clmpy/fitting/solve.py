"""The one way from a problem to a fit, for first fits and refits alike."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from clmpy.errors import ClmError
from clmpy.fitting.ascent import ascend
from clmpy.fitting.control import progress
from clmpy.fitting.coordinates import Coordinates
from clmpy.fitting.fit import Fit
from clmpy.fitting.problem import Problem, obstacle_to_quadrature
from clmpy.fitting.robust import independent_units, sandwich
from clmpy.fitting.starts import off_boundaries
from clmpy.fitting.task import Task
from clmpy.likelihood.fixed import BATCH_ROWS
from clmpy.numerics.arrays import Floats, Indices
from clmpy.numerics.optimiser import Search
from clmpy.numerics.threads import idle_blas, keep_freed_memory

# Given the task, its coordinates and the levels that have a place, a start inside, or None.
Starter = Callable[[Task, Coordinates, Indices], Floats | None]

_NODE_COUNTS = (3, 5, 7, 9, 11, 15, 21, 27, 35, 51, 71, 99)
_STILL_LOGLIK, _STILL_ERRORS = 1e-3, 2e-3


def solve(problem: Problem, starter: Starter | None = None, errors: bool = True) -> Fit:
    """Fit. Without `errors`, the covariance is only rough, which saves a mixed fit time."""
    choices, control = problem.choices, problem.choices.control
    keep_freed_memory()
    with idle_blas(batched := len(problem.rows) > BATCH_ROWS):
        task, coordinates, placed = problem.prepare()
    robust = errors and choices.cov_type != "nonrobust"
    clusters = independent_units(problem, task) if robust else None
    start = starter and starter(task, coordinates, placed)

    dense_work = bool(task.grouping and task.grouping.crossed) or task.model.n_location > 500
    # A search may try points that overflow; it rejects them by their value.
    with (
        progress(control) as report,
        np.errstate(all="ignore"),
        idle_blas(batched and not dense_work),
    ):
        search = Search(control.tolerance, control.max_iterations, report)

        def fit_from(task: Task, start: Floats | None, confirm: bool) -> Fit:
            start = None if start is None else off_boundaries(task.model, start)
            if not (summit := ascend(task, search, start, confirm)):
                raise ClmError(
                    "Some answers have probability zero wherever the search starts. The usual "
                    "cause is an offset that is far too large: check its units."
                )
            return Fit(problem, task, coordinates, placed, summit, summit.covariance)

        if choices.nodes == "auto" and task.grouping:
            fit = _add_nodes(fit_from(task, start, False), fit_from)
        else:
            fit = fit_from(task, start, errors)
    if not robust:
        return fit
    return replace(
        fit,
        covariance=sandwich(fit.task, fit.x, fit.covariance, clusters),
        n_clusters=None if clusters is None else int(clusters.max()) + 1,
    )


def _add_nodes(fit: Fit, fit_from: Callable[[Task, Floats, bool], Fit]) -> Fit:
    """Add nodes until neither the log-likelihood nor any estimate moves."""
    assert fit.task.grouping
    still = False
    for nodes in _NODE_COUNTS:
        if still or obstacle_to_quadrature(fit.model, fit.task.grouping, nodes):
            break
        coarse, fit = fit, fit_from(replace(fit.task, nodes=nodes), fit.x, False)
        moves = np.abs(fit.estimates - coarse.estimates) > _STILL_ERRORS * fit.standard_errors
        still = nodes > 3 and abs(fit.loglik - coarse.loglik) < _STILL_LOGLIK and not moves.any()
    return replace(fit_from(fit.task, fit.x, True), nodes_sufficed=still)
