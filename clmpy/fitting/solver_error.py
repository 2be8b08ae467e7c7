"""The iterative solver's error at a fit: measured, and taken out of the log-likelihood."""

from dataclasses import replace

import numpy as np

from clmpy.fitting.fit import Fit, SolverError
from clmpy.fitting.integration import newton_shift
from clmpy.mixed.cycles import Cycles
from clmpy.mixed.iterative import Iterative
from clmpy.mixed.marginal import Batch, MarginalLikelihood
from clmpy.mixed.rules import Laplace
from clmpy.mixed.storage import MAX_DENSE

_LEAST_PROBES, _PROBED_ROWS = (4, 16), 8_000_000  # the first round: probes, and probes × rows
_MOST_PROBES, _MOST_PROBED_ROWS = 1_024, 100_000_000
_TOO_FEW_CYCLES = 0.05  # in the log-likelihood; so small a remainder cannot move an estimate
_STEP = 0.02  # in Λ; the remainder is good to only about three digits


def exact_is_possible(fit: Fit) -> bool:
    """Say whether the exact solver can take this fit's design."""
    assert fit.grouping
    return fit.grouping.dense_size(fit.scaled_rows.groups, fit.model.widths) <= MAX_DENSE


def with_solver_error(fit: Fit, of_estimates: bool) -> Fit:
    """Estimate the cycles' share of the log-likelihood, and if asked, their effect on estimates."""
    assert fit.grouping
    threads = fit.options.control.threads
    likelihood = MarginalLikelihood(fit.model, fit.scaled_rows, fit.grouping, Laplace(), threads)
    return replace(fit, solver_error=likelihood.map(lambda b: _measure(fit, b, of_estimates))[0])


def _measure(fit: Fit, batch: Batch, of_estimates: bool) -> SolverError:
    mode, n = batch.mode_at(fit.x)[1], len(batch.rows)
    if not (mode and isinstance(solver := mode.solver, Iterative)):
        return SolverError(0.0, np.inf, np.inf)
    del mode  # its arrays are large
    cycles, seeds = Cycles(solver), range(np.clip(_PROBED_ROWS // n, *_LEAST_PROBES))
    short, long = -cycles.short() / 2, -cycles.long(seeds) / 2
    # Where the exact solver is the alternative, more probes are cheaper than that.
    most = min(_MOST_PROBES, _MOST_PROBED_ROWS // n)
    while (noise := long.std(ddof=1) / long.size**0.5) > SolverError.MOST_NOISE / 2:
        if 2 * long.size > most or not exact_is_possible(fit):
            break
        long = np.append(long, -cycles.long(range(long.size, 2 * long.size)) / 2)
    if not np.isfinite(short + noise):
        return SolverError(0.0, np.inf, np.inf)
    # In a well-mixed design the long cycles add almost nothing, and their estimate is all noise.
    # Breiman's (1995) garrote keeps it only as far as it stands out.
    mean = long.mean()
    kept = mean * (1 - 4 * noise**2 / mean**2) if abs(mean) > 2 * noise else 0.0
    if not (of_estimates and abs(short) + abs(kept) > _TOO_FEW_CYCLES):
        return SolverError(short + kept, noise, 0.0)

    def total(other: Cycles) -> float:
        return -(other.short() + (other.long(seeds).mean() if kept else 0)) / 2

    model, gradient, weights = fit.model, np.zeros(fit.x.size), solver.weights
    before = short + (long[: len(seeds)].mean() if kept else 0)
    del cycles, solver
    for j in range(model.layout.random.start, model.size):
        root = model.cov_factor(fit.x + _STEP * np.eye(1, model.size, j)[0])
        after = total(Cycles(Iterative(batch.pattern, root.T @ batch.rows.effects, weights)))
        gradient[j] = (after - before) / _STEP
    shift = newton_shift(fit, gradient) if np.isfinite(gradient).all() else np.inf
    return SolverError(short + kept, noise, shift)
