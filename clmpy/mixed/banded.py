"""The objective of a mixed model with many thresholds, in time and memory linear in them.

Given the random effects, the thresholds' information is tridiagonal. Integrating over the effects
makes it dense, but changes it only along smooth functions of the cut-points: any other move alters
the narrow gaps between them, whose curvature of 1 / gap² dwarfs what a group can absorb. So the
information is found along a few splines and the other parameters, and the band supplies the rest.
The value and the gradient stay exact, and so does the maximum.
"""

from functools import partial

import numpy as np
from scipy.linalg import block_diag

from clmpy.likelihood.model import Model
from clmpy.mixed.information import average_information, factor_curvature
from clmpy.mixed.marginal import Batch, MarginalLikelihood
from clmpy.mixed.modes import Integrand, Mode
from clmpy.numerics.arrays import Floats
from clmpy.numerics.information import Bordered, Tridiagonal
from clmpy.numerics.objective import Evaluation, impossible

_KNOT_SPACING = 0.5  # interquartile ranges of the error
_CUTS_PER_KNOT = 4  # at least, where cut-points are far apart
_LEAST_INTERVALS, _MOST_INTERVALS = 8, 150


class BandedLikelihood(MarginalLikelihood):
    """A marginal likelihood whose information is `Bordered`."""

    def __call__(self, x: Floats, information: bool = False) -> Evaluation:
        """Evaluate at `x`, with the approximate (average) information if that is asked for."""
        point = super().__call__(x)
        if not (information and point.value > -np.inf):
            return point
        model, basis = self.model, spline_basis(self.model, x)
        parts = [part for part in self.map(partial(_approximate, x, basis)) if part]
        if len(parts) < len(self.batches):
            return impossible(x)
        bands, corners = zip(*parts, strict=True)
        band, corner = sum(bands[1:], bands[0]), np.sum(corners, axis=0)
        count = model.cov_diagonal.size
        corner[-count:, -count:] += factor_curvature(model, x, point.gradient)
        border = np.zeros((len(basis), len(corner)))
        return point._replace(information=Bordered(band, border, corner, basis))

    def observed_information(self, x: Floats) -> Bordered:  # type: ignore[override]
        """Return minus the Hessian, differenced along the splines and the other parameters."""
        basis = spline_basis(self.model, x)
        directions = block_diag(basis, np.eye(x.size - len(basis)))
        columns = self._differences(x, self._step * directions.T).T / self._step
        corner, bands = directions.T @ columns, self.map(lambda batch: _band(*batch.mode_at(x)))
        band = sum(bands[1:], bands[0])
        return Bordered(band, columns[: len(basis)], (corner + corner.T) / 2, basis)


def spline_basis(model: Model, x: Floats) -> Floats:
    """Return cubic B-splines at the cut-points, as (n_cuts, m).

    A group's effect moves the cut-points within a few sds of the error, so that sets the spacing.
    """
    from scipy.interpolate import BSpline  # on use: it is slow to load

    cuts = x[model.layout.thresholds]
    spacing = _KNOT_SPACING * np.ptp(model.family.link_at(x[model.layout.family]).ppf([0.25, 0.75]))
    spacing = min(spacing, np.ptp(cuts) / _LEAST_INTERVALS)
    place = np.append(0, np.minimum(np.diff(cuts) / spacing, 1 / _CUTS_PER_KNOT).cumsum())
    count = int(np.clip(place[-1], 1, _MOST_INTERVALS))
    knots = np.interp(np.linspace(0, place[-1], count + 1), place, cuts)
    knots = np.pad(knots, 3, "edge")
    splines = BSpline.design_matrix(cuts, knots, 3, extrapolate=True).toarray()
    # In a heavy tail the gaps are wide, and only a move in proportion has any curvature.
    splines *= np.maximum((knots[4:] - knots[:-4]) / 4, 1)
    return splines


def _band(integrand: Integrand, mode: Mode | None) -> Tridiagonal:
    """Return the thresholds' information given the modes."""
    point = mode.point if mode else integrand.at(np.zeros(integrand.pattern.size))
    information = integrand.conditional(point).information()
    assert isinstance(information, Bordered)
    return information.band


def _approximate(x: Floats, basis: Floats, batch: Batch) -> tuple[Tridiagonal, Floats] | None:
    """Return the band, and the average information along the splines and the other parameters."""
    integrand, mode = batch.mode_at(x)
    return (_band(integrand, mode), average_information(integrand, mode, basis)) if mode else None
