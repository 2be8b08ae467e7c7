"""The iterative solver's error at a fit: measured, and taken out of the log-likelihood."""

from dataclasses import replace
from typing import Literal

import numpy as np

from clmpy.fitting.fit import Fit, SolverError
from clmpy.fitting.integration import newton_shift
from clmpy.mixed.cycles import Cycles
from clmpy.mixed.grouping import cells
from clmpy.mixed.iterative import Iterative
from clmpy.mixed.marginal import Batch, MarginalLikelihood
from clmpy.mixed.rules import Laplace
from clmpy.mixed.storage import MAX_DENSE
from clmpy.numerics.arrays import Floats

_FIRST_PROBES, _PROBED_ROWS = (4, 16), 8_000_000  # the first round: probes, and probes × rows
_MOST_PROBES, _MOST_PROBED_ROWS = 1_024, 100_000_000
_TOO_FEW_CYCLES = 0.05  # in the log-likelihood; so small a remainder cannot move an estimate
_WANTED_NOISE = 0.02  # in the log-likelihood: 2.5 times this is 0.1 in a likelihood ratio
_STEP = 0.02  # in Λ; the remainder is good to only about three digits
_UNKNOWN = SolverError(0.0, np.inf, np.inf)


def fallback_solver(fit: Fit) -> Literal["merged", "exact"] | None:
    """Name a better solver, if the iterative one fell short and there is one."""
    if not (error := fit.solver_error) or (fit.diverged and not fit.at_supremum):
        return None
    # A few pairs that meet very often add cycles whose probes are too skewed to be trusted.
    doubtful = error.shift > error.MOST_SHIFT or error.correction > 2 * _TOO_FEW_CYCLES
    if doubtful and fit.at_supremum and not fit.options.fallback and _can_merge(fit):
        return "merged"
    may_change = fit.options.control.solver == "auto" and not error.is_negligible
    return "exact" if may_change and _exact_is_possible(fit) else None


def _can_merge(fit: Fit) -> bool:
    """Say whether the effects are all intercepts, and some rows share all their groups."""
    rows = fit.scaled_rows
    return bool((rows.effects == 1).all()) and cells(rows.groups)[1].size < len(rows)


def _exact_is_possible(fit: Fit) -> bool:
    """Say whether the exact solver can take this fit's design."""
    assert fit.grouping
    return fit.grouping.dense_size(fit.scaled_rows.groups, fit.model.widths) <= MAX_DENSE


def with_solver_error(fit: Fit, of_estimates: bool) -> Fit:
    """Estimate the cycles' share of the log-likelihood, and if asked, their effect on estimates."""
    assert fit.grouping
    if not fit.at_supremum:
        return replace(fit, solver_error=_UNKNOWN)
    threads = fit.options.control.threads
    likelihood = MarginalLikelihood(fit.model, fit.scaled_rows, fit.grouping, Laplace(), threads)
    return replace(fit, solver_error=likelihood.map(lambda b: _measure(fit, b, of_estimates))[0])


def _measure(fit: Fit, batch: Batch, of_estimates: bool) -> SolverError:
    mode, n = batch.mode_at(fit.x)[1], len(batch.rows)
    if not (mode and isinstance(solver := mode.solver, Iterative)):
        return _UNKNOWN
    del mode  # its arrays are large
    cycles, seeds = Cycles(solver), range(np.clip(_PROBED_ROWS // n, *_FIRST_PROBES))
    short, long, shift = -cycles.short() / 2, -cycles.long(seeds) / 2, 0.0
    if not np.isfinite(short + long.sum()):
        return _UNKNOWN
    if of_estimates and abs(short) + abs(_shrunk(long)) > _TOO_FEW_CYCLES:
        seeds = seeds if _shrunk(long) else seeds[:0]
        shift = _shift(fit, solver, seeds, short + long.mean() * bool(seeds))
    # Where the exact solver is the alternative, more probes cost less.
    most = min(_MOST_PROBES, _MOST_PROBED_ROWS // n) if shift <= SolverError.MOST_SHIFT else 0

    def wants_more() -> bool:
        return _noise(long) > _WANTED_NOISE and 2 * long.size <= most

    if wants_more() and _exact_is_possible(fit):
        while wants_more():
            long = np.append(long, -cycles.long(range(long.size, 2 * long.size)) / 2)
    return SolverError(short + _shrunk(long), _noise(long), shift)


def _shift(fit: Fit, solver: Iterative, seeds: range, correction: float) -> float:
    """Return how far the `correction`, differenced in Λ, would move the estimates."""
    model, gradient = fit.model, np.zeros(fit.x.size)
    effects = fit.scaled_rows.effects[:, : solver.weights.size]  # merged rows have only ones
    for axis in model.cov_axes:
        loadings = model.cov_factor(fit.x + _STEP * axis).T @ effects
        cycles = Cycles(Iterative(solver.pattern, loadings, solver.weights))
        beside = -(cycles.short() + (cycles.long(seeds).mean() if seeds else 0)) / 2
        gradient += axis * (beside - correction) / _STEP
        del cycles, loadings
    return newton_shift(fit, gradient) if np.isfinite(gradient).all() else np.inf


def _noise(estimates: Floats) -> float:
    return float(estimates.std(ddof=1) / estimates.size**0.5)


def _shrunk(estimates: Floats) -> float:
    """Return the mean as far as it stands out from its noise: Breiman's (1995) garrote.

    In a well-mixed design the long cycles add almost nothing, and their estimate is all noise.
    """
    mean, threshold = float(estimates.mean()), 2 * _noise(estimates)
    return mean - threshold**2 / mean if abs(mean) > threshold else 0.0
