"""A frozen fit, from which everything else is computed."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from clmpy.fitting.data import Data
from clmpy.fitting.diagnosis import Diagnosis, Status
from clmpy.fitting.problem import ModelOptions, Problem, ScaledProblem
from clmpy.fitting.reference import Reference
from clmpy.fitting.scaling import Scaling
from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.links import Link
from clmpy.mixed.grouping import Grouping
from clmpy.mixed.posterior import GroupEffects, group_effects, mode_jacobians
from clmpy.mixed.rules import Rule
from clmpy.numerics.arrays import Floats, Indices, Mask
from clmpy.numerics.information import Covariance
from clmpy.numerics.newton import OptimizeResult
from clmpy.numerics.objective import Objective
from clmpy.numerics.threads import idle_blas
from clmpy.numerics.unlocked import cached_property

_UNMOVED = 1e-4  # of a typical move: no more than the error of the flat directions


class Correction(NamedTuple):
    """The allowance for few groups or clusters."""

    reference: Reference | None = None
    adjusted: "Fit | None" = None  # the maximum of the adjusted likelihood, in a mixed fit


@dataclass(frozen=True)
class SolverError:
    """How an iterative solver's fit differs from the exact one."""

    correction: float  # what its objective lacks
    noise: float  # the standard error of that
    shift: float  # the largest error of an estimate, in standard errors

    MOST_NOISE: ClassVar[float] = 0.03
    MOST_SHIFT: ClassVar[float] = 0.04

    @property
    def is_negligible(self) -> bool:
        """Whether the exact solver would give the same estimates and likelihood ratios."""
        return self.noise <= self.MOST_NOISE and self.shift <= self.MOST_SHIFT


@dataclass(frozen=True)
class Deferred:
    """A correction that is computed on first use, and shared by the copies of a fit."""

    compute: Callable[[], Correction] = Correction

    @cached_property
    def value(self) -> Correction:
        """The correction."""
        with np.errstate(all="ignore"):
            return self.compute()


@dataclass(frozen=True)
class Fit:
    """The maximum of a problem's likelihood.

    There are two parameter vectors. The internal one, `x`, belongs to `model` and has `covariance`.
    The reported one, `estimates`, belongs to `full_model`: it is in the caller's units, keeps a
    place for each aliased column, and has sds and correlations in place of Λ.

    The first four fields are for `clmpy.fitting` alone.
    """

    problem: Problem
    scaled: ScaledProblem
    result: OptimizeResult
    diagnosis: Diagnosis
    covariance: Covariance  # robust, if that was chosen
    n_clusters: int | None = None
    integral_is_accurate: bool = True  # False if a rule was to be chosen, and none was good enough
    correction: Deferred = field(default_factory=Deferred)
    solver_error: SolverError | None = None  # None if the solver was exact

    # What was fitted

    @property
    def options(self) -> ModelOptions:
        """The options that were asked for."""
        return self.problem.options

    @property
    def refit_options(self) -> ModelOptions:
        """The options, with the integration rule that was chosen."""
        return replace(self.options, rule=self.rule) if self.rule else self.options

    @property
    def model(self) -> Model:
        """The model of the internal parameters."""
        return self.scaled.model

    @property
    def full_model(self) -> Model:
        """The model of the reported parameters."""
        return self.scaling.full

    @property
    def scaling(self) -> Scaling:
        """The map between the internal and the reported parameters."""
        return self.scaled.scaling

    @property
    def n_levels(self) -> int:
        """The number of declared response levels, used or not."""
        return self.problem.n_levels

    @property
    def placed_levels(self) -> Indices:
        """The declared levels that have a place between cut-points."""
        return self.scaled.placed_levels

    @property
    def level_counts(self) -> Floats:
        """The weight at each declared level."""
        return np.bincount(self.placed_levels, self.scaled.counts, self.n_levels)

    @property
    def rows(self) -> Rows:
        """The rows in the caller's units. A fit to a Dask frame refuses."""
        return self.problem.data.rows

    @property
    def example_rows(self) -> Rows:
        """Some of those rows, wherever the rest are."""
        return self.problem.data.template

    @property
    def scaled_rows(self) -> Rows:
        """The rows of positive weight, with the columns of `model`. A Dask fit refuses."""
        return self.scaled.data.rows

    @property
    def scaled_data(self) -> Data:
        """The same rows, wherever they are."""
        return self.scaled.data

    def on_rows(self, rows: Rows) -> "Fit":
        """Return the same estimates with other rows in memory, such as one partition's."""
        problem, scaled = self.problem.with_rows(rows), self.scaled.on_rows(rows)
        correction = Deferred(partial(Correction, self.reference))  # without the other rows
        return replace(self, problem=problem, scaled=scaled, correction=correction)

    def problem_for(self, rows: Rows) -> Problem:
        """State the same model for other rows: with this fit's rule, no sandwich and no display."""
        options = replace(self.refit_options, cov_type="nonrobust")
        options = replace(options, control=replace(options.control, progress=False))
        return Problem.of(replace(rows, cluster=None), self.n_levels, options, self.model.blocks)

    @property
    def grouping(self) -> Grouping | None:
        """How the grouping factors lie in one another; None without random effects."""
        return self.scaled.grouping

    @property
    def rule(self) -> Rule | None:
        """The integration rule that was used; None without random effects."""
        return self.scaled.rule

    def likelihood(self, rule: Rule | None = None) -> Objective:
        """Make the log-likelihood of the internal parameters, by this fit's rule or another."""
        return (replace(self.scaled, rule=rule) if rule else self.scaled).likelihood()

    # The verdict

    @property
    def loglik(self) -> float:
        """The log-likelihood."""
        return self.maximum + (self.solver_error.correction if self.solver_error else 0.0)

    @property
    def maximum(self) -> float:
        """The value of `likelihood()` at `x`: `loglik` without an iterative solver's correction."""
        return float(self.result.value)

    @property
    def iterations(self) -> int:
        """The optimizer's steps from its last starting values."""
        return self.result.iterations

    @property
    def status(self) -> Status:
        """See `Diagnosis`."""
        return self.diagnosis.status

    @property
    def converged(self) -> bool:
        """Whether the estimate is an isolated maximum."""
        return self.status == "converged"

    @property
    def diverged(self) -> bool:
        """Whether some estimates are infinite, as under separation."""
        return self.status == "diverged"

    @property
    def diverging(self) -> str | None:
        """The role of the parameter that leads a divergence, unless that is plain separation."""
        return self.diagnosis.diverging

    @property
    def at_supremum(self) -> bool:
        """Whether the log-likelihood is the highest there is, even if no one point attains it."""
        return self.diagnosis.at_supremum

    @property
    def tied(self) -> bool:
        """Whether some cut-points are held together, so that they do not cross."""
        return self.diagnosis.tied

    @property
    def may_have_two_modes(self) -> bool:
        """Whether a group's effect can have two modes, which breaks a rule centred on one."""
        return self.scaled.may_have_two_modes

    # The internal parameters

    @property
    def x(self) -> Floats:
        """The internal estimates."""
        return self.diagnosis.x

    @property
    def model_covariance(self) -> Covariance:
        """The inverse information of `x`, which is `covariance` unless that is robust."""
        return self.diagnosis.covariance

    @cached_property
    def threshold_basis(self) -> Floats | None:
        """Orthonormal columns that span the thresholds' covariance beyond its band, if any."""
        if not self.covariance.band:
            return None
        with idle_blas(True):
            return np.linalg.qr(self.covariance.root[: self.model.thresholds.n_cuts])[0]

    @property
    def axes(self) -> Floats:
        """The orthonormal (p, d) directions of the gradients that `reference` takes.

        They are the unit vectors, except that a `threshold_basis` replaces those of the thresholds.
        """
        if (basis := self.threshold_basis) is None:
            return np.eye(self.x.size)
        return block_diag(basis, np.eye(self.x.size - len(basis)))

    @property
    def reference(self) -> Reference | None:
        """The reference distribution of tests and limits; None for the normal and χ²."""
        return self.correction.value.reference

    @property
    def is_corrected(self) -> bool:
        """Whether a reference distribution was asked for and applies, without computing it."""
        return self.correction.compute is not Correction

    @property
    def for_variances(self) -> "Fit":
        """The fit from which the limits of variances come: that of the adjusted likelihood."""
        return self.correction.value.adjusted or self

    @property
    def link(self) -> Link:
        """The link, with any estimated shape filled in."""
        return self.model.family.link_at(self.x[self.model.layout.family])

    @property
    def latent_unit(self) -> Floats:
        """The caller's latent units per internal unit, as an array of length one."""
        return self.scaling.unit(self.x)

    def at(self, x: Floats) -> "Fit":
        """Return this fit with other internal estimates, to predict from them."""
        return replace(self, diagnosis=replace(self.diagnosis, x=x))

    def to_reported(self, x: Floats) -> Floats:
        """Map internal parameters, or a stack of them, real or complex, to reported ones."""
        return self.scaling.to_reported(x)

    def to_internal(self, reported: Floats) -> Floats:
        """Map reported parameters to internal ones."""
        return self.scaling.to_internal(reported)

    def jvp(self, directions: Floats, function: Callable[[Any], Any] | None = None) -> Floats:
        """Differentiate `to_reported`, or another function, at `x` along (p, k) directions."""
        with idle_blas(self.model.banded):
            return self.scaling.jvp(self.x, directions, function)

    # The reported parameters

    @cached_property
    def estimates(self) -> Floats:
        """The reported parameters; NaN where aliased."""
        estimates = self.to_reported(self.x)
        if self.tied:
            estimates[self._pinned] = 0
        estimates[self.aliased] = np.nan
        if self.model.blocks:
            random = estimates[self.full_model.layout.random]
            extreme = ~self.model.cov_diagonal & (np.abs(random) > 1 - 1e-14)
            random[extreme] = np.sign(random[extreme])
        return estimates

    @property
    def aliased(self) -> Mask:
        """The reported parameters whose columns are combinations of earlier ones."""
        return self.scaling.aliased

    def estimable(self, rows: Rows) -> Mask:
        """Mark the rows whose prediction does not depend on an aliased parameter."""
        return self.scaling.estimable(rows)

    @cached_property
    def on_boundary(self) -> Mask:
        """The reported parameters at an end of their range, or undefined because another is."""
        model, full = self.model, self.full_model
        mask = self._pinned.copy() if self.tied else np.zeros(full.size, dtype=bool)
        if self.diagnosis.on_boundary.size:
            entries = np.isin(np.arange(model.size), self.diagnosis.on_boundary)
            mask[full.layout.family] = entries[model.layout.family]
            random = self.estimates[full.layout.random]
            mask[full.layout.random] = np.where(
                model.cov_diagonal, random == 0, ~(np.abs(random) < 1)
            )
        return mask

    @property
    def singular_effects(self) -> Indices:
        """The random effects that have an entry of Λ at zero: their covariance is singular."""
        entries = self.diagnosis.on_boundary - self.model.layout.random.start
        return self.model.cov_entries[0][entries[entries >= 0]]

    @cached_property
    def _pinned(self) -> Mask:
        """The threshold parameters, such as a spacing, that tied cut-points hold at zero."""
        covariance, thresholds = self.model_covariance, self.full_model.layout.thresholds
        free = np.hstack([covariance.root, covariance.flat])
        moves, ordinary = (
            np.abs(self.jvp(directions)[thresholds]).sum(axis=1)
            for directions in (free / np.linalg.norm(free, axis=0), np.eye(self.x.size))
        )
        mask = np.zeros(self.full_model.size, dtype=bool)
        mask[thresholds] = moves < 1e-12 * ordinary
        return mask

    @cached_property
    def undetermined(self) -> Mask:
        """The reported parameters that move along a direction in which the likelihood is flat."""
        along_flat, typical = self._moves
        unmoved = np.abs(along_flat).sum(axis=1) <= _UNMOVED * np.abs(typical).mean(axis=1)
        return ~(unmoved | self.on_boundary | self.aliased)

    def determines(self, matrix: Floats) -> Mask:
        """Mark the lines of a matrix whose product with the reported parameters is determined."""
        along_flat, typical = (np.abs(matrix @ np.nan_to_num(moves)) for moves in self._moves)
        return along_flat.sum(axis=1) <= _UNMOVED * typical.mean(axis=1)

    @cached_property
    def _moves(self) -> tuple[Floats, Floats]:
        """How the reported parameters move along the flat directions, and along random ones."""
        flat = self.covariance.flat
        if not flat.size:
            return (still := np.zeros((self.full_model.size, 1))), still
        return self.jvp(flat), self.jvp(np.random.default_rng(0).standard_normal((self.x.size, 8)))

    @cached_property
    def has_error(self) -> Mask:
        """The reported parameters that have a standard error."""
        return ~(self.aliased | self.on_boundary | self.undetermined)

    @cached_property
    def reported_covariance(self) -> Covariance:
        """The covariance of the reported parameters, with zeros for those that have none."""
        root = self.jvp(self.covariance.root)
        root[self.on_boundary] = 0
        band = self.covariance.band
        return Covariance(root, root[:, :0], band and band.in_units(self.latent_unit[0]))

    @cached_property
    def standard_errors(self) -> Floats:
        """The reported parameters' standard errors; NaN where there is none."""
        return np.where(self.has_error, np.sqrt(self.reported_covariance.variances()), np.nan)

    # The groups' effects

    @cached_property
    def group_effects(self) -> list[GroupEffects]:
        """Each grouping factor's conditional modes, in internal units."""
        assert self.grouping
        n_groups, threads = list(self.rows.groups.max(axis=1) + 1), self.options.control.threads
        rows = self.scaled_rows.without_group_weights()
        return group_effects(self.model, rows, self.grouping, self.x, n_groups, threads)

    @property
    def reported_effects(self) -> list[GroupEffects]:
        """Each grouping factor's conditional modes, in the caller's units."""
        return [
            GroupEffects(modes @ block, block.T @ covariances @ block)
            for block, (modes, covariances) in zip(self._units, self.group_effects, strict=True)
        ]

    @cached_property
    def mode_jacobians(self) -> list[Floats]:
        """For each factor, the (groups, q, d) derivatives of its reported modes along `axes`."""
        assert self.grouping
        modes = [part.modes for part in self.group_effects]
        rows = self.scaled_rows.without_group_weights()
        with np.errstate(all="ignore"):
            internal = mode_jacobians(
                self.model, rows, self.grouping, self.x, modes, self.threshold_basis
            )
        growth = self.jvp(self.axes, self.scaling.unit) / self.latent_unit
        return [
            block.T @ (jacobian + values[..., None] * growth)
            for block, values, jacobian in zip(self._units, modes, internal, strict=True)
        ]

    @property
    def _units(self) -> list[Floats]:
        """For each factor, the matrix that brings its effects to the caller's units."""
        matrix = self.scaling.effects * self.latent_unit
        return [matrix[own][:, own] for own in self.model.effects_of]
