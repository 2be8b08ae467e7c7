"""A frozen fit, from which everything else is computed."""

from dataclasses import dataclass, replace

import numpy as np

from clmpy.fitting.coordinates import Coordinates
from clmpy.fitting.problem import Problem, obstacle_to_quadrature
from clmpy.fitting.summit import Summit
from clmpy.fitting.task import Task
from clmpy.likelihood.model import Model
from clmpy.links import Link
from clmpy.mixed.marginal import GroupEffects, MarginalLikelihood
from clmpy.mixed.mode_slopes import mode_slopes
from clmpy.numerics.arrays import Floats, Indices, Mask
from clmpy.numerics.information import Covariance, Tridiagonal
from clmpy.numerics.unlocked import cached_property


@dataclass(frozen=True)
class Fit:
    """The maximum of a problem's likelihood.

    `x` and `covariance` are in the optimiser's coordinates. The other vectors are as reported:
    see `Coordinates`.
    """

    problem: Problem
    task: Task
    coordinates: Coordinates
    placed_levels: Indices  # the declared levels that have a place between cut-points
    summit: Summit
    covariance: Covariance  # robust, if that was chosen
    n_clusters: int | None = None
    nodes_sufficed: bool = True  # False if nAGQ="auto" ran out of nodes

    @property
    def x(self) -> Floats:
        """The estimate, inside."""
        return self.summit.x

    @property
    def model(self) -> Model:
        """The model, inside."""
        return self.task.model

    @property
    def loglik(self) -> float:
        """The log-likelihood."""
        return float(self.summit.value)

    @property
    def link(self) -> Link:
        """The link, with any estimated shape filled in."""
        return self.model.family.link_at(self.x[self.model.layout.family])

    @property
    def at_supremum(self) -> bool:
        """Whether the log-likelihood is the highest there is, even if no one point attains it."""
        return self.summit.optimum.status == "converged"

    @property
    def converged(self) -> bool:
        """Whether the estimate is a proper, single maximum."""
        return self.summit.proper

    @cached_property
    def estimates(self) -> Floats:
        """The reported parameters; NaN where aliased."""
        estimates = self.coordinates.report(self.x)
        if self.summit.tied:
            estimates[self._pinned] = 0
        estimates[self.coordinates.aliased] = np.nan
        if self.model.blocks:
            random = estimates[self.coordinates.full.layout.random]
            extreme = ~np.equal(*self.model.factor_entries) & (np.abs(random) > 1 - 1e-14)
            random[extreme] = np.sign(random[extreme])
        return estimates

    @cached_property
    def on_boundary(self) -> Mask:
        """The reported parameters at an end of their range, or void because another is."""
        model, full = self.model, self.coordinates.full
        mask = self._pinned.copy() if self.summit.tied else np.zeros(full.size, dtype=bool)
        if self.summit.on_boundary.size:
            entries = np.isin(np.arange(model.size), self.summit.on_boundary)
            mask[full.layout.family] = entries[model.layout.family]
            random, is_sd = self.estimates[full.layout.random], np.equal(*model.factor_entries)
            mask[full.layout.random] = np.where(is_sd, random == 0, ~(np.abs(random) < 1))
        return mask

    @cached_property
    def _pinned(self) -> Mask:
        """The threshold parameters, such as a spacing, that tied cut-points hold at zero."""
        covariance, thresholds = self.summit.covariance, self.coordinates.full.layout.thresholds
        free = np.hstack([covariance.root, covariance.flat])
        moves, ordinary = (
            np.abs(self.coordinates.push(self.x, directions)[thresholds]).sum(axis=1)
            for directions in (free / np.linalg.norm(free, axis=0), np.eye(self.x.size))
        )
        mask = np.zeros(self.coordinates.full.size, dtype=bool)
        mask[thresholds] = moves < 1e-12 * ordinary
        return mask

    @cached_property
    def undetermined(self) -> Mask:
        """The reported parameters that move along a direction in which the likelihood is flat."""
        drift, ordinary = self._drifts
        still = np.abs(drift).sum(axis=1) <= 1e-4 * np.abs(ordinary).mean(axis=1)
        return ~(still | self.on_boundary | self.coordinates.aliased)

    def determines(self, matrix: Floats) -> Mask:
        """Mark the lines of a matrix whose product with the reported parameters is determined."""
        drift, ordinary = (np.abs(matrix @ np.nan_to_num(moves)) for moves in self._drifts)
        return drift.sum(axis=1) <= 1e-4 * ordinary.mean(axis=1)

    @cached_property
    def _drifts(self) -> tuple[Floats, Floats]:
        """How the reported parameters move along the flat directions, and along random ones."""
        flat = self.covariance.flat
        if not flat.size:
            return (still := np.zeros((self.coordinates.full.size, 1))), still
        probes = np.random.default_rng(0).standard_normal((self.x.size, 8))
        return self.coordinates.push(self.x, flat), self.coordinates.push(self.x, probes)

    @cached_property
    def has_error(self) -> Mask:
        """The reported parameters that have a standard error."""
        return ~(self.coordinates.aliased | self.on_boundary | self.undetermined)

    @cached_property
    def reported_covariance(self) -> Covariance:
        """The covariance of the reported parameters, with zeros for those that have none."""
        root = self.coordinates.push(self.x, self.covariance.root)
        root[self.on_boundary] = 0
        band = self.covariance.band
        if band:
            factor = self.coordinates.unit(self.x)[0] ** -2
            band = Tridiagonal(band.diagonal * factor, band.beside * factor)
        return Covariance(root, root[:, :0], band)

    @cached_property
    def standard_errors(self) -> Floats:
        """The reported parameters' standard errors; NaN where there is none."""
        return np.where(self.has_error, np.sqrt(self.reported_covariance.variances()), np.nan)

    @cached_property
    def group_effects(self) -> list[GroupEffects]:
        """Each grouping factor's conditional modes, inside."""
        objective = replace(self.task, nodes=1).objective()
        assert isinstance(objective, MarginalLikelihood)
        return objective.group_effects(self.x, list(self.problem.rows.groups.max(axis=1) + 1))

    @property
    def reported_effects(self) -> list[GroupEffects]:
        """Each grouping factor's conditional modes, in the caller's units."""
        return [
            GroupEffects(modes @ block, block.T @ covariances @ block)
            for block, (modes, covariances) in zip(self._back, self.group_effects, strict=True)
        ]

    @cached_property
    def mode_slopes(self) -> list[Floats]:
        """For each factor, the (groups, q, parameters) derivatives of its reported modes in x."""
        task, x, unit = self.task, self.x, self.coordinates.unit
        assert task.grouping
        modes = [part.modes for part in self.group_effects]
        with np.errstate(all="ignore"):
            inside = mode_slopes(self.model, task.rows, task.grouping, x, modes)
        growth = self.coordinates.push(x, np.eye(x.size), unit) / unit(x)
        return [
            block.T @ (slopes + values[..., None] * growth)
            for block, values, slopes in zip(self._back, modes, inside, strict=True)
        ]

    @property
    def _back(self) -> list[Floats]:
        """For each factor, the matrix that brings its effects to the caller's units."""
        back = self.coordinates.effects * self.coordinates.unit(self.x)
        return [back[own][:, own] for own in self.model.effects_of]

    @cached_property
    def shift_by_quadrature(self) -> float | None:
        """How far quadrature would move a Laplace estimate at most, in standard errors."""
        task = self.task
        if not task.grouping or task.nodes != 1 or not self.converged:
            return None
        nodes = {1: 7, 2: 5}.get(self.model.n_effects, 3)
        if obstacle_to_quadrature(self.model, task.grouping, nodes):
            return None
        gradient = replace(task, nodes=nodes).objective()(self.x).gradient
        return self.in_standard_errors(self.summit.covariance.times(gradient))

    def in_standard_errors(self, step: Floats) -> float:
        """Give the largest move of a reported parameter under a small step inside."""
        moves = self.coordinates.push(self.x, step[:, None])[:, 0]
        measured = self.standard_errors > 0
        return float(np.abs(moves[measured] / self.standard_errors[measured]).max(initial=0))
