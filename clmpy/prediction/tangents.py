"""The delta method, by tangents.

With V = RR′, every quantity carries its derivatives along the columns of R on a last axis. Its
variance is their sum of squares, and its covariance with another is their dot product. The flat
directions come after R's: whatever moves along one is not determined by the data.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clmpy.fitting.fit import Fit
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats, Indices, Mask
from clmpy.numerics.compiled import BOOL, MATRIX, OUT_MATRIX, STRIDED_MATRIX, kernel
from clmpy.numerics.information import Tridiagonal


class Moving(NamedTuple):
    """A value, and its tangents on one more axis."""

    value: Floats
    tangents: Floats


class Factored(NamedTuple):
    """The (n, r) tangents of a value for each row, kept as a product so that sums are cheap."""

    columns: Floats  # (m, n)
    moves: Floats  # (m, r)

    def by_row(self) -> Floats:
        """Multiply out."""
        return self.columns.T @ self.moves

    def summed(self, weights: Floats) -> Floats:
        """Sum over the rows, for each line of weights."""
        return weights @ self.columns.T @ self.moves


@dataclass(frozen=True)
class Linearised:
    """A fit's parameters in the caller's units, each with its tangents."""

    fit: Fit
    estimates: Floats  # with zero for an aliased one
    directions: Floats  # inside
    n_flat: int
    cuts: Moving  # (n_nominal, n_cuts)
    cut_index: Indices  # (K,): the cut-point above each declared level, counting -∞ as the 0th
    location: Moving
    scale: Moving
    free: Moving  # the family's free numbers
    root: Moving  # (Q, Q), of the random effects' covariance
    band: Tridiagonal | None  # the precision of further, independent noise in the cut-points

    @classmethod
    def of(cls, fit: Fit, tangents: bool = True) -> "Linearised":
        """Linearise; without `tangents` there are no directions, and values cost nothing extra."""
        coordinates, covariance, x = fit.coordinates, fit.covariance, fit.x
        full, layout = coordinates.full, coordinates.full.layout
        directions = np.empty((x.size, 0))
        if tangents:
            directions = np.concatenate([covariance.root, covariance.flat], axis=1)
        value = np.where(np.isnan(fit.estimates), 0, fit.estimates)
        moved = coordinates.push(x, directions) if tangents else np.empty((value.size, 0))
        root = Moving(np.empty((0, 0)), np.empty((0, 0, directions.shape[1])))
        if full.blocks:
            root_at = coordinates.covariance_root
            root = Moving(root_at(x), coordinates.push(x, directions, root_at))
        shape = full.n_nominal, full.thresholds.size, directions.shape[1]
        by_threshold = moved[layout.thresholds].reshape(shape).transpose(0, 2, 1)
        family = fit.model.layout.family
        return cls(
            fit,
            value,
            directions,
            covariance.flat.shape[1] * tangents,
            Moving(full.cut_table(value), full.thresholds.cuts(by_threshold).transpose(0, 2, 1)),
            fit.placed_levels.searchsorted(np.arange(fit.problem.n_levels), side="right"),
            Moving(value[layout.location], moved[layout.location]),
            Moving(value[layout.scale], moved[layout.scale]),
            Moving(x[family], directions[family]),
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
        return self.fit.coordinates.unit(self.fit.x)[0]

    @property
    def threads(self) -> int | None:
        """The number of threads that the fit was allowed."""
        return self.fit.task.threads

    def estimable(self, rows: Rows) -> Mask:
        """Mark the rows whose prediction does not depend on an aliased parameter."""
        return self.fit.coordinates.estimable(rows)

    def variance(self, tangents: Floats) -> Floats:
        """Give the variance that the tangents stand for."""
        spread = tangents[..., : self.n_directions - self.n_flat]
        return np.einsum("...r,...r->...", spread, spread)

    def undetermined(self, tangents: Floats, unit: Floats | float) -> Mask:
        """Mark what moves along a flat direction, by more than a trace of its natural `unit`."""
        drift = tangents[..., tangents.shape[-1] - self.n_flat :]
        return np.abs(drift).sum(axis=-1) > 1e-3 * unit


@kernel(STRIDED_MATRIX, MATRIX, BOOL, OUT_MATRIX)
def add_tangents(slopes: Floats, moves: Floats, by_row: bool, out: Floats) -> None:
    """Add slopes[i, k] times line i of `moves`, or else line k, to `out`, which is (n × K, r)."""
    n, n_levels = slopes.shape
    for i in range(n):
        for k in range(n_levels):
            slope, line, cell = slopes[i, k], i if by_row else k, i * n_levels + k
            for r in range(out.shape[1]):
                out[cell, r] += slope * moves[line, r]
