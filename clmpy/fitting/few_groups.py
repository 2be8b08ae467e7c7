"""Tests for a mixed fit with few groups: the adjusted profile likelihood, and Satterthwaite's df.

Maximum likelihood makes variances too small, since it ignores the degrees of freedom that the fixed
effects use. Maximizing ℓ - ½ log|J| instead (Cox and Reid 1987), where J is the information of the
thresholds and slopes, is the analogue of REML. Standard errors are taken at those variances, and
their own uncertainty gives the degrees of freedom (Satterthwaite 1946) and a correction for bias.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from clmpy.fitting.constraints import Constraints
from clmpy.fitting.diagnosis import diagnose
from clmpy.fitting.fit import Correction, Fit
from clmpy.fitting.reference import Adjustment, Reference, principal_contrasts, variances
from clmpy.fitting.starts import interior
from clmpy.mixed.solver import difference_step
from clmpy.mixed.working import WorkingModel
from clmpy.numerics.arrays import Floats, Mask
from clmpy.numerics.information import Bordered, made_definite
from clmpy.numerics.newton import OptimizerOptions, free_directions, maximize

_DECREMENT = 1e-9  # the adjusted estimates are needed only to 1e-4 standard errors
_SAME_HESSIAN = 0.1  # standard errors; over a shorter move, the fit's own Hessian serves
_NONSINGULAR = 0.02  # a diagonal of Λ that is small, but lets derivatives be turned into σ's
_NO_INFORMATION, _REDUNDANT = 1e-12, 1e-4  # the errors of the differences: absolute and relative
_LEAST_DF = 0.5  # with fewer, the groups leave no variation to measure an effect against


def few_groups(fit: Fit) -> Correction:
    """Return the reference at the adjusted variances, or at the fit's own if there are none.

    The adjusted likelihood has no maximum if the fixed effects use up the groups. There is no
    correction at all if J is not positive definite, which takes heavy tails.
    """
    penalty = _Penalty(fit)
    if (before := penalty.information(fit.x)) is None:
        return Correction()
    adjusted_fit = _maximize_adjusted(fit, penalty)
    x = (adjusted_fit or fit).x
    after, (changes, curvatures, information) = penalty.information(x), penalty.derivatives(x)
    assert after

    # An effect that does not vary at all is taken as absent, unless the data could not tell.
    varies = np.linalg.norm(fit.model.cov_factor(x), axis=1) > 0
    free = np.flatnonzero(np.logical_and(*(varies[e] for e in fit.model.cov_entries)))
    root, determined = _covariance_root(information[np.ix_(free, free)])
    spread = root[:, determined] @ root[:, determined].T
    bias = np.tensordot(spread, curvatures[np.ix_(free, free)], 2) / 2  # Kenward and Roger (1997)

    # The fit's covariance is J⁻¹ plus what the other parameters add. Only J⁻¹ is moved.
    # A band's share of the covariance is left out: it does not depend on the variances.
    linear, root_along = slice(len(after.inverse)), fit.axes.T @ fit.model_covariance.root
    covariance = root_along @ root_along.T
    adjusted = covariance.copy()
    adjusted[linear, linear] += after.inverse - bias - before.inverse
    errors = np.tensordot(root.T, changes[free], 1)
    all_errors = errors
    if not varies.all():
        all_errors = np.tensordot(_covariance_root(information)[0].T, changes, 1)
    return Correction(
        _FewGroups(covariance, adjusted, after.inverse, errors, all_errors), adjusted_fit
    )


def _maximize_adjusted(fit: Fit, penalty: "_Penalty") -> Fit | None:
    problem, start = replace(fit.scaled, penalty=penalty), interior(fit.model, fit.x)
    pull = penalty(fit.x, False)[1]
    ordinary = fit.converged and np.array_equal(start, fit.x)
    hessian = not (ordinary and pull @ fit.model_covariance.times(pull) < _SAME_HESSIAN**2)
    size, most = problem.counts.sum(), fit.options.control.max_iterations
    if not isinstance(information := fit.result.information, Bordered):
        information = made_definite(information)
    result = maximize(
        problem.likelihood(),
        start,
        OptimizerOptions(_DECREMENT / size, most, hessian),
        Constraints(problem).max_step,
        fit.result.held,
        information if ordinary else None,
    )
    if not result or not (diagnosis := diagnose(problem, result, hessian)).at_supremum:
        return None
    return Fit(fit.problem, problem, result, diagnosis, diagnosis.covariance)


def _covariance_root(information: Floats) -> tuple[Floats, Mask]:
    """Return a root of the inverse, and which of its columns the information determines.

    Redundant variances have no information, but no effect on J either, so a floor does no harm.
    """
    units = np.abs(information.diagonal()).clip(_NO_INFORMATION) ** -0.5
    values, vectors = np.linalg.eigh((information + information.T) / 2 * units * units[:, None])
    return units[:, None] * vectors / np.sqrt(values.clip(_REDUNDANT)), values > _REDUNDANT


@dataclass(frozen=True)
class _Information:
    """J at some variances, over the thresholds and slopes that the data determine."""

    log_determinant: float
    inverse: Floats  # (p, p)
    derivatives: Floats  # (m, p, p): of J, in each entry of Λ

    @property
    def gradient(self) -> Floats:
        """The derivatives of ½ log|J|."""
        return np.einsum("jab,ab->j", self.derivatives, self.inverse) / 2


class _Penalty:
    """The `Penalty` -½ log|J|. The rows' working weights stay those of the fit."""

    def __init__(self, fit: Fit) -> None:
        assert fit.grouping
        self._model = model = fit.model
        self._step = difference_step(fit.grouping)
        self._over_parts = fit.scaled_data.prepared(
            partial(WorkingModel, model, fit.grouping, fit.x, basis=fit.threshold_basis)
        )
        undetermined = np.vstack([fit.model_covariance.flat.T, fit.result.active])
        n_others = model.size - model.n_linear
        undetermined = (undetermined @ fit.axes)[:, :-n_others]
        basis = free_directions(undetermined[np.abs(undetermined).max(axis=1) > 1e-3])
        self._basis = np.eye(undetermined.shape[1]) if basis is None else basis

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

    def derivatives(self, x: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the first and second derivatives of J⁻¹ in σ, and the information of σ.

        σ holds the variances and covariances. Unlike Λ, it stays uncertain where a correlation is
        ±1. Its expected information is minus the Hessian of ½ log|H| + ½ log|J|.
        """
        random, x = self._model.layout.random, x.copy()
        x[random][self._model.cov_diagonal & (np.abs(x[random]) < _NONSINGULAR)] = _NONSINGULAR
        directions, gradient, changes = self._first_derivatives(x)
        information, curvatures = np.empty_like(directions), []
        for j, direction in enumerate(directions):
            step, moved = self._step / np.abs(direction).max(), x.copy()
            moved[random] += step * direction
            _, other_gradient, other_changes = self._first_derivatives(moved)
            information[j] = (gradient - other_gradient) / step
            curvatures.append((other_changes - changes) / step)
        return changes, np.array(curvatures), information

    def _first_derivatives(self, x: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the derivatives in σ of Λ's entries, of the log-determinants, and of J⁻¹."""
        model, found = self._model, self.information(x)
        assert found  # J is positive definite for every Λ if it is for one
        factor = model.cov_factor(x)
        products = model.cov_factor(model.cov_axes) @ factor.T
        directions = np.linalg.inv((products + products.transpose(0, 2, 1))[:, *model.cov_entries])
        job = partial(WorkingModel.log_determinant_gradient, cov_factor=factor)
        gradient = np.sum(self._over_parts(job), axis=0) + found.gradient
        changes = -found.inverse @ found.derivatives @ found.inverse
        return directions, directions @ gradient, np.tensordot(directions, changes, 1)

    def __call__(self, x: Floats, hessian: bool) -> tuple[float, Floats, Floats]:
        random, gradient = self._model.layout.random, np.zeros(x.size)
        matrix = np.zeros((x[random].size,) * 2)
        if (found := self.information(x)) is None:
            return -np.inf, gradient, matrix
        gradient[random] = -found.gradient
        for j, step in enumerate(self._step * self._model.cov_axes if hessian else ()):
            matrix[j] = (gradient - self(x + step, False)[1])[random] / self._step
        return -found.log_determinant / 2, gradient, (matrix + matrix.T) / 2


@dataclass(frozen=True)
class _FewGroups(Reference):
    covariance: Floats  # (p, p): the fit's
    adjusted: Floats  # (p, p): at the adjusted variances
    inverse: Floats  # (linear, linear): J⁻¹ there
    errors: Floats  # (m, linear, linear): its changes for independent errors in the variances
    all_errors: Floats  # the same, with the variances that are zero counted as uncertain too

    description = (
        "Tests and limits allow for the number of groups: adjusted profile likelihood, with "
        "Satterthwaite's df."
    )
    no_test = "The groups are too few to test this."

    def each(self, gradients: Floats) -> Adjustment:
        own, adjusted = variances(gradients, self.covariance), variances(gradients, self.adjusted)
        linear = gradients[:, : len(self.inverse)]
        # The variance given σ, and any that comes from other parameters than thresholds and slopes.
        others = own - variances(linear, self.covariance[: len(self.inverse), : len(self.inverse)])
        conditional = variances(linear, self.inverse) + others.clip(0)

        def degrees_of_freedom(errors: Floats) -> Floats:
            spread = sum((variances(linear, error) ** 2 for error in errors), 0 * own)
            return np.where(spread > 0, 2 * conditional**2 / spread, np.inf)

        with np.errstate(divide="ignore", invalid="ignore"):
            den_df = least = degrees_of_freedom(self.errors)
            if self.all_errors is not self.errors:
                least = degrees_of_freedom(self.all_errors)
            missing = np.where(least < _LEAST_DF, np.nan, 0)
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
