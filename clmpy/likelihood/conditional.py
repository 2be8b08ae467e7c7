"""A batch's log-likelihood at given bounds, with its derivatives in the fixed parameters."""

import numpy as np

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.bounds import Slopes
from clmpy.likelihood.model import Model
from clmpy.likelihood.row_kernel import CROSS, FIRST, LOG_P, SECOND
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats
from clmpy.numerics.indexed import scatter
from clmpy.numerics.information import Bordered, Information, Tridiagonal

BANDED_FROM = 150  # cut-points; from here on the threshold block is kept tridiagonal


class Conditional:
    """The likelihood of rows whose random effects, if any, are already in their bounds."""

    def __init__(
        self,
        model: Model,
        rows: Rows,
        x: Floats,
        bounds: Floats,
        precision: Floats | None,
        terms: Floats | None = None,
    ) -> None:
        self.model, self.rows = model, rows
        arguments = x[model.layout.family], bounds, precision, rows.weights
        self.terms = model.family.terms(*arguments) if terms is None else terms
        self.finite_bounds = chain.finite(bounds) if model.n_scale else None
        self.by_family, self._family_hessian = model.family.sensitivities(*arguments, self.terms)

    @property
    def value(self) -> float:
        """The log-likelihood."""
        return float(self.terms[LOG_P].sum())

    def slopes(self, order: int = 0) -> Slopes:
        """Differentiate each row's Dᵏℓ for k = `order`, up to 2; D moves both bounds."""
        line = (LOG_P, FIRST, SECOND)[order]
        by_bound = self.terms[(FIRST, SECOND, slice(CROSS + 1, None))[order]]
        by_family = self.by_family[:, line].sum(axis=1) if order else self.by_family[:, line]
        if self.finite_bounds is None:
            return Slopes(by_bound, np.empty(0), by_family)
        by_scale = chain.log_scale_slope(self.finite_bounds, by_bound)
        if order:  # each D brings a factor 1 / sd of its own
            by_scale -= order * self.terms[line].sum(axis=0)
        return Slopes(by_bound, by_scale, by_family)

    def information(self, banded: bool = False) -> Information:
        """Give minus the Hessian in the parameters other than Λ's."""
        model, thresholds = self.model, self.model.thresholds
        edge, corner = self._beyond_thresholds()
        diagonal, beside = self._among_cuts()
        if banded:
            return Bordered(Tridiagonal(diagonal[:, 0, 0], beside[:, 0, 0]), edge[0], corner)
        n_cuts, size = thresholds.n_cuts, model.layout.thresholds.stop
        cut = np.arange(n_cuts)
        block = np.zeros((model.n_nominal, n_cuts, model.n_nominal, n_cuts))
        block[:, cut, :, cut] = diagonal
        block[:, cut[1:], :, cut[:-1]] = block[:, cut[:-1], :, cut[1:]] = beside
        block = thresholds.pull_back(thresholds.pull_back(block).transpose(2, 3, 0, 1))
        result = np.empty((size + len(corner), size + len(corner)))
        result[:size, :size] = block.reshape(size, size)
        result[size:, :size] = thresholds.pull_back(edge.transpose(2, 0, 1)).reshape(-1, size)
        result[:size, size:] = result[size:, :size].T
        result[size:, size:] = corner
        return result

    def _among_cuts(self) -> tuple[Floats, Floats]:
        """Each cut-point's information with itself and with the next, by nominal column."""
        rows, n_nominal = self.rows, self.model.n_nominal
        sums = np.zeros((n_nominal, n_nominal, self.model.thresholds.n_cuts + 1, 3))
        for a in range(n_nominal):
            for b in range(a + 1):
                product = rows.nominal[a] * rows.nominal[b] if b else rows.nominal[a]
                scatter(rows.level, self.terms[SECOND.start : CROSS + 1], product, sums[a, b])
                sums[b, a] = sums[a, b]
        upper, lower, cross = sums.T
        return (cross - upper)[:-1] + (cross - lower)[1:], -cross[1:-1]

    def _beyond_thresholds(self) -> tuple[Floats, Floats]:
        """The other parameters' information with the cut-points, and among themselves."""
        model, rows, terms = self.model, self.rows, self.terms
        # For each kind of parameter: its columns, and how it lowers ∂ℓ/∂bound.
        kinds = [(rows.location, terms[SECOND])]
        if (ends := self.finite_bounds) is not None:
            pull = ends * terms[SECOND] + (ends[::-1] - ends) * terms[CROSS]
            kinds.append((rows.scale, terms[FIRST] + pull))
        kinds += [(rows.nominal[:1], -slopes[FIRST]) for slopes in self.by_family]

        size = model.layout.random.start - model.layout.location.start
        edge = np.empty((model.n_nominal, model.thresholds.n_cuts, size))
        corner = np.empty((size, size))
        location, scale = (
            slice(0, model.n_location),
            slice(model.n_location, size - len(self.by_family)),
        )
        start = 0
        for columns, lowered in kinds:
            own = slice(start, start := start + len(columns))
            for a, nominal in enumerate(rows.nominal):
                weighted = lowered * nominal if a else lowered
                edge[a, :, own] = chain.by_cut(rows.level, edge.shape[1], columns, weighted)
            corner[own, location] = (columns * -(lowered[0] + lowered[1])) @ rows.location.T
            corner[location, own] = corner[own, location].T
            if ends is not None and own.start >= scale.start and own.stop > scale.start:
                corner[own, scale] = (columns * chain.log_scale_slope(ends, lowered)) @ rows.scale.T
                corner[scale, own] = corner[own, scale].T
        corner[scale.stop :, scale.stop :] = -self._family_hessian
        return edge, corner
