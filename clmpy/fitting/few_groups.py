"""Tests for a mixed fit with few groups: the adjusted profile likelihood, and Satterthwaite's df.

Maximum likelihood makes variances too small, since it ignores the degrees of freedom that the fixed
effects use. Maximizing ℓ - ½ log|J| instead (Cox and Reid 1987), where J is the information of the
thresholds and slopes, is the analogue of REML. Standard errors are taken at those variances, and
their own uncertainty gives the degrees of freedom (Satterthwaite 1946).
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from clmpy.fitting.constraints import Constraints
from clmpy.fitting.diagnosis import diagnose
from clmpy.fitting.fit import Correction, Fit
from clmpy.fitting.reference import Adjustment, Reference, principal_contrasts, variances
from clmpy.fitting.starts import interior
from clmpy.mixed.working import WorkingModel
from clmpy.numerics.arrays import Floats
from clmpy.numerics.information import dense, made_definite
from clmpy.numerics.newton import OptimizerOptions, free_directions, maximize
from clmpy.numerics.objective import DIFFERENCE_STEP

_DECREMENT = 1e-9  # the adjusted estimates are needed only to 1e-4 standard errors
_SAME_HESSIAN = 0.1  # standard errors; over a shorter move, the fit's own Hessian serves
_LEAST_DF = 0.5  # with fewer, the groups leave no variation to measure an effect against


def few_groups(fit: Fit) -> Correction:
    """Maximize the adjusted likelihood. If that fails, there is no correction."""
    penalty = _Adjustment(fit)
    problem = replace(fit.scaled, penalty=penalty)
    before, start = penalty.information(fit.x), interior(fit.model, fit.x)
    if before is None:
        return Correction()
    pull = penalty(fit.x, False)[1]
    ordinary = fit.converged and np.array_equal(start, fit.x)
    hessian = not (ordinary and pull @ fit.model_covariance.times(pull) < _SAME_HESSIAN**2)
    size, most = problem.counts.sum(), fit.options.control.max_iterations
    result = maximize(
        problem.likelihood(),
        start,
        OptimizerOptions(_DECREMENT / size, most, hessian),
        Constraints(problem).max_step,
        fit.result.held,
        made_definite(dense(fit.result.information)) if ordinary else None,
    )
    if not result or result.status != "converged":
        return Correction()
    diagnosis = diagnose(problem, result, hessian)
    if (after := penalty.information(diagnosis.x)) is None:
        return Correction()

    # The fit's covariance is J⁻¹ plus what the other parameters add. Only J⁻¹ is moved.
    linear, random = slice(fit.model.n_linear), fit.model.layout.random
    covariance = fit.model_covariance.times(np.eye(fit.x.size))
    adjusted = covariance.copy()
    adjusted[linear, linear] += after.inverse - before.inverse
    changes = -after.inverse @ after.derivatives @ after.inverse
    flat = diagnosis.covariance.flat[random]
    if diagnosis.diverging == "random":
        flat = np.eye(len(flat))
    reference = _FewGroups(covariance, adjusted, changes, diagnosis.covariance.root[random], flat)
    return Correction(reference, Fit(fit.problem, problem, result, diagnosis, diagnosis.covariance))


@dataclass(frozen=True)
class _Information:
    """J at some variances, over the thresholds and slopes that the data determine."""

    log_determinant: float
    inverse: Floats  # (p, p)
    derivatives: Floats  # (m, p, p): of J, in each entry of Λ


class _Adjustment:
    """The `Penalty` -½ log|J|. The rows' working weights stay those of the fit."""

    def __init__(self, fit: Fit) -> None:
        self._model = model = fit.model
        self._over_parts = fit.scaled_data.prepared(partial(WorkingModel, model, fit.x))
        undetermined = np.vstack([fit.model_covariance.flat.T, fit.result.active])
        undetermined = undetermined[:, : model.n_linear]
        basis = free_directions(undetermined[np.abs(undetermined).max(axis=1) > 1e-3])
        self._basis = np.eye(model.n_linear) if basis is None else basis

    def information(self, x: Floats) -> _Information | None:
        """Return J at the variances of `x`, or None if it is not positive definite."""
        job = partial(WorkingModel.information, cov_factor=self._model.cov_factor(x))
        matrices, basis = np.sum(self._over_parts(job), axis=0), self._basis
        try:
            root = np.linalg.cholesky(basis.T @ matrices[0] @ basis)
        except np.linalg.LinAlgError:
            return None
        half = np.linalg.solve(root, basis.T)
        return _Information(2 * np.log(root.diagonal()).sum(), half.T @ half, matrices[1:])

    def __call__(self, x: Floats, hessian: bool) -> tuple[float, Floats, Floats]:
        random, gradient = self._model.layout.random, np.zeros(x.size)
        matrix = np.zeros((x[random].size,) * 2)
        if (found := self.information(x)) is None:
            return -np.inf, gradient, matrix
        gradient[random] = -np.einsum("jab,ab->j", found.derivatives, found.inverse) / 2
        for j, step in enumerate(DIFFERENCE_STEP * np.eye(x.size)[random] if hessian else ()):
            matrix[j] = (gradient - self(x + step, False)[1])[random] / DIFFERENCE_STEP
        return -found.log_determinant / 2, gradient, (matrix + matrix.T) / 2


@dataclass(frozen=True)
class _FewGroups(Reference):
    covariance: Floats  # (p, p): the fit's
    adjusted: Floats  # (p, p): at the adjusted variances
    changes: Floats  # (m, linear, linear): its derivatives in the entries of Λ
    root: Floats  # (m, r): of the covariance of those entries
    flat: Floats  # (m, f): directions in which they are undetermined

    description = (
        "Tests and limits allow for the number of groups: adjusted profile likelihood, with "
        "Satterthwaite's df."
    )
    no_test = "The groups are too few to test this."

    def each(self, gradients: Floats) -> Adjustment:
        own, adjusted = variances(gradients, self.covariance), variances(gradients, self.adjusted)
        linear = gradients[:, : self.changes.shape[1]]
        with np.errstate(divide="ignore", invalid="ignore"):
            # df = 2 / Var(log v), by the delta method.
            relative = np.column_stack([variances(linear, c) for c in self.changes])
            relative /= adjusted[:, None]
            den_df = 2 / np.square(relative @ self.root).sum(axis=1)
            untestable = (den_df < _LEAST_DF) | (np.abs(relative @ self.flat).sum(axis=1) > 1e-2)
            missing = np.where(untestable, np.nan, 0)
            return Adjustment(np.sqrt(adjusted / own) + missing, den_df + missing)

    def joint(self, gradients: Floats) -> Adjustment:
        """Match the mean of the sum of independent squared t's (Fai and Cornelius 1996)."""
        contrasts = principal_contrasts(gradients, self.covariance, self.adjusted)
        if not len(contrasts):
            return Adjustment(np.array(1.0), np.array(np.inf))
        inflation, den_df = self.each(contrasts)
        with np.errstate(divide="ignore"):
            pooled = 2 + 1 / np.mean(1 / (den_df - 2)) if den_df.min() > 2 else den_df.min()
        return Adjustment(np.sqrt(np.mean(inflation**2)), pooled)
