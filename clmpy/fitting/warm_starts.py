"""Starting values for a refit, from an earlier fit."""

from collections.abc import Sequence

import numpy as np

from clmpy.fitting.estimation import Starter
from clmpy.fitting.fit import Fit
from clmpy.fitting.problem import ScaledProblem
from clmpy.numerics.arrays import Floats


def projected(fit: Fit, effects: Sequence[int | None]) -> Starter:
    """Start a model with other terms, on the same rows, from the projection of this fit.

    The fit's linear predictors are regressed on the new columns by weighted least squares.
    `effects` gives each new random effect's place among the old ones, if it has one.
    """

    def starter(problem: ScaledProblem) -> Floats | None:
        old, new, old_rows, rows = fit.model, problem.model, fit.scaled_rows, problem.data.rows
        same = (old.thresholds, old.family) == (new.thresholds, new.family)
        if not (same and len(old_rows) == len(rows) and fit.converged) or fit.tied:
            return None
        x, shift = np.zeros(new.size), new.thresholds.shift

        def regress(targets: Floats, columns: Floats) -> Floats:
            weighted = columns * rows.weights
            return np.linalg.solve(weighted @ columns.T, weighted @ targets.T)

        table = fit.x[old.layout.thresholds].reshape(old.n_nominal, -1)
        if old.n_nominal + new.n_nominal > 2:
            table = regress(old_rows.nominal, rows.nominal) @ table
        location = fit.x[old.layout.location] @ old_rows.location
        if shift is None:
            x[new.layout.location] = regress(location, rows.location)
        else:
            slopes = regress(location, np.concatenate([rows.nominal, rows.location]))
            table = table - slopes[: new.n_nominal, None] * shift
            x[new.layout.location] = slopes[new.n_nominal :]
        x[new.layout.thresholds], x[new.layout.family] = table.ravel(), fit.x[old.layout.family]
        unit = 1.0
        if old.n_scale:
            log_scale = fit.x[old.layout.scale] @ old_rows.scale
            slopes = regress(log_scale, np.concatenate([rows.nominal[:1], rows.scale]))
            x[new.layout.scale], unit = slopes[1:], np.exp(slopes[0])
        if new.blocks:
            x[new.layout.random] = _projected_cov_factor(fit, problem, effects)
        x[: new.n_linear] /= unit
        return x

    return starter


def same_estimates(fit: Fit) -> Starter:
    """Start the same model on other rows from the fit's estimates."""

    def starter(problem: ScaledProblem) -> Floats | None:
        if not fit.converged or problem.placed_levels.size != fit.placed_levels.size:
            return None
        return problem.scaling.to_internal(np.nan_to_num(fit.estimates, posinf=1e12))

    return starter


def _projected_cov_factor(
    fit: Fit, problem: ScaledProblem, effects: Sequence[int | None]
) -> Floats:
    """Return the entries of Λ that give the remaining effects their covariance in the fit."""
    model = problem.model
    if None in effects:
        return model.by_parameter("start")[model.layout.random]
    root = (fit.scaling.effects.T @ fit.model.cov_factor(fit.x))[np.array(effects)]
    factor = np.zeros((model.n_effects, model.n_effects))
    for _, block in model.blocks:
        white = np.linalg.solve(problem.scaling.effects[block, block].T, root[block])
        factor[block, block] = np.linalg.cholesky(white @ white.T + 1e-8 * np.eye(len(white)))
    return factor[model.cov_entries]
