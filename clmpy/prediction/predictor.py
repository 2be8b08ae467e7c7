"""The parameters and the linear predictor, with tangents for the delta method.

With the covariance V = RR′, each quantity carries its tangents, the directional derivatives along
the r columns of R, on a last axis. Its variance is their sum of squares. The directions in which
the likelihood is flat follow those of R: what changes along one is not determined by the data.
A fit's `Reference` needs whole gradients, so with one the fit's `axes` take the place of R.
"""

from dataclasses import dataclass
from numbers import Real
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from clmpy.errors import ClmError, check_choice
from clmpy.fitting.fit import Fit
from clmpy.likelihood.rows import Rows
from clmpy.mixed.posterior import shift_variances
from clmpy.numerics.arrays import Codes, Floats, Indices, Mask
from clmpy.numerics.information import Tridiagonal
from clmpy.numerics.unlocked import cached_property
from clmpy.significance import NullDistribution


class Dual(NamedTuple):
    """A dual number: a value, and its tangents on one more axis."""

    value: Floats
    tangents: Floats


class Factored(NamedTuple):
    """The (n, r) tangents of a value for each row, kept as a product so that sums are cheap."""

    columns: Floats  # (m, n)
    tangents: Floats  # (m, r)

    def by_row(self) -> Floats:
        """Return the (n, r) product."""
        return self.columns.T @ self.tangents

    def summed(self, weights: Floats) -> Floats:
        """Return the sum over the rows, for each vector of weights."""
        return weights @ self.columns.T @ self.tangents


@dataclass(frozen=True)
class Linearised:
    """A fit's parameters in the caller's units, each with its tangents."""

    fit: Fit
    estimates: Floats  # with zero for an aliased one
    directions: Floats  # (parameters, r), in the optimiser's coordinates
    n_flat: int
    cuts: Dual  # (n_nominal, n_cuts)
    cut_index: Indices  # (K,): the cut-point above each declared level, counting -∞ as the 0th
    location: Dual
    scale: Dual
    free: Dual  # the link's shape and the guessing rate, where estimated
    root: Dual  # (Q, Q): a square root of the random effects' covariance
    band: Tridiagonal | None  # with many cut-points, the precision of their error beyond R

    @classmethod
    def of(cls, fit: Fit, tangents: bool = True) -> "Linearised":
        """Linearise; without `tangents` there are no directions, and values cost nothing extra."""
        covariance, x = fit.covariance, fit.x
        full, layout = fit.full_model, fit.full_model.layout
        directions = np.empty((x.size, 0))
        if tangents:
            leading = covariance.root if fit.reference is None else fit.axes
            directions = np.concatenate([leading, covariance.flat], axis=1)
        value = np.where(np.isnan(fit.estimates), 0, fit.estimates)
        moved = fit.jvp(directions) if tangents else np.empty((value.size, 0))
        root = Dual(np.empty((0, 0)), np.empty((0, 0, directions.shape[1])))
        if full.blocks:
            root_at = fit.scaling.covariance_root
            root = Dual(root_at(x), fit.jvp(directions, root_at))
        shape = full.n_nominal, full.thresholds.size, directions.shape[1]
        by_threshold = moved[layout.thresholds].reshape(shape).transpose(0, 2, 1)
        family = fit.model.layout.family
        return cls(
            fit,
            value,
            directions,
            covariance.flat.shape[1] * tangents,
            Dual(full.cut_table(value), full.thresholds.cuts(by_threshold).transpose(0, 2, 1)),
            fit.placed_levels.searchsorted(np.arange(fit.n_levels), side="right"),
            Dual(value[layout.location], moved[layout.location]),
            Dual(value[layout.scale], moved[layout.scale]),
            Dual(x[family], directions[family]),
            root,
            fit.reported_covariance.band if tangents and covariance.band else None,
        )

    @property
    def n_directions(self) -> int:
        """The length of the tangents' axis."""
        return self.directions.shape[1]

    @property
    def unit(self) -> float:
        """The optimiser's latent unit, in the caller's units."""
        return self.fit.latent_unit[0]

    @property
    def threads(self) -> int | None:
        """The number of threads that the fit was allowed."""
        return self.fit.options.control.threads

    def estimable(self, rows: Rows) -> Mask:
        """Mark the rows whose prediction does not depend on an aliased parameter."""
        return self.fit.estimable(rows)

    def variance(self, tangents: Floats) -> Floats:
        """Return the variance, by the delta method."""
        along_root = tangents[..., : self.n_directions - self.n_flat]
        if self.fit.reference is not None:
            along_root = along_root @ self._root_along_axes
        return np.einsum("...r,...r->...", along_root, along_root)

    @cached_property
    def _root_along_axes(self) -> Floats:
        return self.fit.axes.T @ self.fit.covariance.root

    def null_distribution(
        self, tangents: Floats, known: Floats | float | None = None
    ) -> NullDistribution:
        """Return the estimates' null distributions, if need be with a `known` variance added."""
        null = NullDistribution.each(
            self.fit, lambda: tangents[..., : self.n_directions - self.n_flat]
        )
        return null if known is None else null.plus_known(lambda: self.variance(tangents), known)

    def undetermined(self, tangents: Floats, unit: Floats | float) -> Mask:
        """Mark what changes along a flat direction by more than 0.001 of its natural `unit`."""
        along_flat = tangents[..., tangents.shape[-1] - self.n_flat :]
        return np.abs(along_flat).sum(axis=-1) > 1e-3 * unit


@dataclass(frozen=True)
class RandomMode:
    """How random effects enter a prediction."""

    random: str = "zero"
    unseen: str = "raise"
    percentile: float | None = None

    def __post_init__(self) -> None:
        check_choice("random", self.random, ["conditional", "zero", "marginal"])
        check_choice("unseen", self.unseen, ["raise", "marginal"])
        if self.percentile is None:
            return
        if not (isinstance(self.percentile, Real) and 0 < self.percentile < 1):
            raise ClmError(
                f"percentile= must lie between 0 and 1, as 0.95 does: {self.percentile}."
            )
        if self.random == "marginal":
            raise ClmError("percentile= picks one group, and random='marginal' averages over all.")

    @property
    def needs_groups(self) -> bool:
        """Whether rows must say which groups they are in."""
        return self.random == "conditional" and self.percentile is None

    @property
    def needs_slopes(self) -> bool:
        """Whether the random slopes' variables matter."""
        return self.random != "zero" or self.percentile is not None

    @property
    def note(self) -> str:
        """A sentence for tables and captions."""
        if self.percentile is not None:
            return f"Random effects are at their {self.percentile:g} quantile."
        return {
            "conditional": "Random effects are at their conditional modes.",
            "zero": "Random effects are at zero (the median group).",
            "marginal": "Predictions are averaged over the random effects (the population).",
        }[self.random]


class Location(NamedTuple):
    """Each row's latent value, and the sd of the normal shift that is integrated over."""

    mean: Floats
    tangents: Factored
    sd: tuple[Floats, Factored] | None = None


class LinearPredictor:
    """x′β + offset + z′b for batches of rows, in the caller's units."""

    def __init__(self, at: Linearised, mode: RandomMode) -> None:
        self.at, self._mode = at, mode
        self._mixed = bool(at.fit.model.blocks) and mode.needs_slopes
        self._conditional = self._mixed and mode.needs_groups
        if self._conditional:
            _ = self._modes  # before any threads ask for them

    @property
    def integrates(self) -> bool:
        """Whether every row is averaged over the random effects."""
        return self._mixed and self._mode.random == "marginal"

    def __call__(self, rows: Rows) -> Location:
        """Return the rows' locations."""
        value = self.at.location.value @ rows.location
        tangents = Factored(rows.location, self.at.location.tangents)
        if rows.offset is not None:
            value += rows.offset
        if not self._mixed:
            return Location(value, tangents)
        unknown = rows.effects
        if self._conditional:
            known, by_row = self._known_effects(rows), tangents.by_row()
            unknown = rows.effects - known
            for codes, effects, modes in zip(
                rows.groups, self.at.fit.model.effects_of, self._modes, strict=True
            ):
                value += np.einsum("xi,ix->i", known[effects], modes.value[codes])
                by_row += np.einsum("xi,ixr->ir", known[effects], modes.tangents[codes])
            tangents = Factored(by_row.T, np.eye(self.at.n_directions))
        if not unknown.any():
            return Location(value, tangents)
        loadings = self.at.root.value.T @ unknown
        sd = np.sqrt(np.einsum("yi,yi->i", loadings, loadings))
        row, column = np.indices(self.at.root.value.shape).reshape(2, -1)
        by_entry = unknown[row] * (loadings / np.maximum(sd, 1e-300))[column]
        by_root = self.at.root.tangents[row, column]
        if self._mode.percentile is None:
            return Location(value, tangents, (sd, Factored(by_entry, by_root)))
        z = NormalDist().inv_cdf(self._mode.percentile)
        columns = np.concatenate([tangents.columns, z * by_entry])
        return Location(
            value + z * sd, Factored(columns, np.concatenate([tangents.tangents, by_root]))
        )

    def conditional_variance(self, rows: Rows) -> Floats:
        """Return the variance of each row's known groups' effects, given the data."""
        fit = self.at.fit
        if not self._conditional:
            return np.zeros(len(rows))
        effects = fit.scaling.effects @ self._known_effects(rows)
        modes = [part.modes for part in fit.group_effects]
        related = _related_rows(rows.groups, fit)
        assert fit.grouping
        variances = shift_variances(
            fit.model, related, fit.grouping, fit.x, modes, rows.groups, effects
        )
        return variances * fit.latent_unit**2

    def _known_effects(self, rows: Rows) -> Floats:
        known = np.empty_like(rows.effects)
        for codes, effects in zip(rows.groups, self.at.fit.model.effects_of, strict=True):
            known[effects] = rows.effects[effects] * (codes >= 0)
        return known

    @cached_property
    def _modes(self) -> list[Dual]:
        """Each factor's modes in the caller's units. They depend on the parameters too."""
        fit, directions = self.at.fit, self.at.directions
        modes = [part.modes for part in fit.reported_effects]
        if not directions.size:
            return [Dual(value, np.empty((*value.shape, 0))) for value in modes]
        slopes, directions = fit.mode_jacobians, fit.axes.T @ directions
        return [Dual(value, s @ directions) for value, s in zip(modes, slopes, strict=True)]


def _related_rows(groups: Codes, fit: Fit) -> Rows:
    """Return the rows of the outermost groups that hold these; the rest are independent."""
    assert fit.grouping
    rows = fit.scaled_rows.without_group_weights()
    if fit.grouping.outermost is None:
        return rows
    outer = rows.groups[fit.grouping.outermost]
    wanted = np.zeros(outer.max() + 1, dtype=bool)
    wanted[outer[0]] = True  # so that there are rows, even if no group is known
    for asked, known in zip(groups, rows.groups, strict=True):
        is_asked = np.zeros(max(asked.max(), known.max()) + 2, dtype=bool)
        is_asked[asked] = True
        wanted[outer[is_asked[known]]] = True
    return rows.take(np.flatnonzero(wanted[outer]))
