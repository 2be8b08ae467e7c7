"""The delta method, by tangents.

With V = RR′, every quantity carries its derivatives along the columns of R on a last axis. Its
variance is their sum of squares, and its covariance with another is their dot product. The flat
directions come after R's: whatever moves along one is not determined by the data.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clmpy.fitting.fit import Fit
from clmpy.numerics.arrays import Floats, Mask
from clmpy.numerics.information import Tridiagonal


class Moving(NamedTuple):
    """A value, and its tangents on one more axis."""

    value: Floats
    tangents: Floats


@dataclass(frozen=True)
class Linearised:
    """A fit's parameters in the caller's units, each with its tangents."""

    fit: Fit
    directions: Floats  # inside
    n_flat: int
    cuts: Moving  # (n_nominal, n_cuts)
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
        directions = (
            np.hstack([covariance.root, covariance.flat]) if tangents else x[:, None][:, :0]
        )
        value, moved = np.nan_to_num(fit.estimates), coordinates.push(x, directions)
        shape = full.n_nominal, full.thresholds.size, directions.shape[1]
        by_threshold = moved[layout.thresholds].reshape(shape).transpose(0, 2, 1)
        family = fit.model.layout.family
        return cls(
            fit,
            directions,
            covariance.flat.shape[1] * tangents,
            Moving(full.cut_table(value), full.thresholds.cuts(by_threshold).transpose(0, 2, 1)),
            Moving(value[layout.location], moved[layout.location]),
            Moving(value[layout.scale], moved[layout.scale]),
            Moving(x[family], directions[family]),
            Moving(
                coordinates.covariance_root(x),
                coordinates.push(x, directions, coordinates.covariance_root),
            ),
            fit.reported_covariance.band if tangents and covariance.band else None,
        )

    @property
    def n_directions(self) -> int:
        """The length of the tangents' axis."""
        return self.directions.shape[1]

    def variance(self, tangents: Floats) -> Floats:
        """Give the variance that the tangents stand for."""
        spread = tangents[..., : self.n_directions - self.n_flat]
        return np.einsum("...r,...r->...", spread, spread)

    def undetermined(self, tangents: Floats, unit: Floats | float) -> Mask:
        """Mark what moves along a flat direction, by more than a trace of its natural `unit`."""
        drift = tangents[..., self.n_directions - self.n_flat : self.n_directions]
        return np.abs(drift).sum(axis=-1) > 1e-3 * unit
