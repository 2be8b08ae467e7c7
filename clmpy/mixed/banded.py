"""The objective of a mixed model with many thresholds, in time and memory linear in them.

Given the random effects, the thresholds' information is tridiagonal. Integrating over the effects
makes it dense, but changes it only along smooth functions of the cut-points: any other move alters
the narrow gaps between them, whose curvature of 1 / gap² dwarfs what a group can absorb. So the
information is found along a few splines and the other parameters, and the band supplies the rest.
The value and the gradient stay exact, and so does the maximum.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import block_diag

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.conditional import Conditional
from clmpy.likelihood.model import Model
from clmpy.mixed.marginal import Batch, MarginalLikelihood
from clmpy.numerics.arrays import Floats
from clmpy.numerics.information import Bordered, Tridiagonal
from clmpy.numerics.objective import DIFFERENCE_STEP, Evaluation, gradient_differences, impossible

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
        parts = [part for part in self.map(partial(_average_information, x, basis)) if part]
        if len(parts) < len(self.batches):
            return impossible(x)
        bands, corners = zip(*parts, strict=True)
        band, corner = sum(bands[1:], bands[0]), np.sum(corners, axis=0)
        m, count = basis.shape[1], model.cov_diagonal.size
        corner[:m, :m] += band.form(basis)
        corner[-count:, -count:] += factor_curvature(model, x, point.gradient)
        border = np.zeros((len(basis), len(corner)))
        return point._replace(information=Bordered(band, border, corner, basis))

    def observed_information(self, x: Floats) -> Bordered:  # type: ignore[override]
        """Return minus the Hessian, differenced along the splines and the other parameters."""
        basis = spline_basis(self.model, x)
        directions = block_diag(basis, np.eye(x.size - len(basis)))
        columns = gradient_differences(self, x, DIFFERENCE_STEP * directions.T).T / DIFFERENCE_STEP
        corner, bands = directions.T @ columns, self.map(partial(_band, x))
        band = sum(bands[1:], bands[0])
        return Bordered(band, columns[: len(basis)], (corner + corner.T) / 2, basis)


def factor_curvature(model: Model, x: Floats, gradient: Floats) -> Floats:
    """Return the curvature near an sd of zero, where the average information vanishes."""
    own, slope = x[model.layout.random], gradient[model.layout.random]
    return np.diag(np.maximum(-slope * own / (own**2 + 1e-12), 0) * model.cov_diagonal)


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


def _band(x: Floats, batch: Batch) -> Tridiagonal:
    """Return the thresholds' information given the modes."""
    integrand, mode = batch.mode_at(x)
    point = mode.point if mode else integrand.at(np.zeros(batch.pattern.size))
    information = integrand.conditional(point).information()
    assert isinstance(information, Bordered)
    return information.band


def _average_information(
    x: Floats, basis: Floats, batch: Batch
) -> tuple[Tridiagonal, Floats] | None:
    """Return the band, and `average_information` along the splines and the other parameters.

    The latter lacks the band's share, which is quicker to add once for all batches.
    """
    integrand, mode = batch.mode_at(x)
    if not mode:
        return None
    model, pattern, layout = batch.model, batch.pattern, batch.model.layout
    given, (row, column) = integrand.conditional(mode.point), model.cov_entries
    scores = pattern.transposed_times(np.ascontiguousarray(given.rows.effects), mode.slope)
    variates = given.rows.effects[row] * mode.point.b[pattern.column[column]]
    variates += integrand.loadings[column] * scores[pattern.column[row]]
    rows = replace(given.rows, location=np.vstack([given.rows.location, variates / 2**0.5]))
    wide = replace(model, n_location=len(rows.location), blocks=())
    order = np.r_[: layout.scale.start, layout.random, layout.scale.start : layout.random.start]
    given = Conditional(wide, rows, x[order], given.bounds, integrand.inv_scale, given.terms)

    information, by_row = given.information(), given.row_gradient(1)
    assert isinstance(information, Bordered)
    coupling = sum(
        chain.gradient_by_group(wide, rows, by_row, place, pattern.size, loading, basis)
        for place, loading in zip(pattern.column, integrand.loadings, strict=True)
    )
    n_cuts, m = basis.shape
    edge = basis.T @ information.border
    corner = np.block([[np.zeros((m, m)), edge], [edge.T, information.corner]])
    corner -= mode.solver.inverse_form(np.ascontiguousarray(np.transpose(coupling)))
    back = np.r_[:m, m + np.argsort(order[n_cuts:])]
    return information.band, corner[back][:, back]
