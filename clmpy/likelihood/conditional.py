"""A batch's log-likelihood at given bounds, with its derivatives in the fixed parameters."""

from collections.abc import Callable
from functools import partial

import numpy as np

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.bounds import RowGradient
from clmpy.likelihood.model import Model
from clmpy.likelihood.row_kernel import CROSS, FIRST, LOG_P, SECOND
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.compiled import CODES, MATRIX, OUT_MATRIX, STRIDED_MATRIX, kernel
from clmpy.numerics.information import Bordered, Information, Tridiagonal
from clmpy.numerics.products import moments, scatter

_FEW_CUTS = 12  # up to here, a matrix product is quicker than summing by level


class Conditional:
    """The likelihood of rows whose random effects, if any, are already in their bounds."""

    def __init__(
        self,
        model: Model,
        rows: Rows,
        x: Floats,
        bounds: Floats,
        inv_scale: Floats | None,
        terms: Floats | None = None,
    ) -> None:
        self.model, self.rows, self.bounds, self.inv_scale = model, rows, bounds, inv_scale
        arguments = x[model.layout.family], bounds, inv_scale, rows.weights
        self.terms = model.family.terms(*arguments) if terms is None else terms
        self.finite_bounds = chain.finite(bounds) if model.n_scale else None
        self.by_family, self._family_hessian = model.family.sensitivities(*arguments, self.terms)

    @classmethod
    def at(cls, model: Model, rows: Rows, x: Floats, shift: Floats | None = None) -> "Conditional":
        """Run the row kernel at `x`, with each row's location moved by a random `shift`."""
        bounds = chain.bounds(model, rows, x)
        if shift is not None:
            bounds -= shift
        return cls(model, rows, x, bounds, chain.inv_scale(model, rows, x))

    @property
    def value(self) -> float:
        """The log-likelihood."""
        return float(self.terms[LOG_P].sum())

    def row_gradient(self, order: int = 0) -> RowGradient:
        """Differentiate each row's Dᵏℓ for k = `order`, up to 2; D moves both bounds."""
        line = (LOG_P, FIRST, SECOND)[order]
        by_bound = self.terms[(FIRST, SECOND, slice(CROSS + 1, None))[order]]
        by_family = self.by_family[:, line].sum(axis=1) if order else self.by_family[:, line]
        if self.finite_bounds is None:
            return RowGradient(by_bound, np.empty(0), by_family)
        by_scale = chain.log_scale_slope(self.finite_bounds, by_bound)
        if order:  # each D brings a factor 1 / sd of its own
            by_scale -= order * self.terms[line].sum(axis=0)
        return RowGradient(by_bound, by_scale, by_family)

    def information(self) -> Information:
        """Return minus the Hessian in the parameters other than Λ's."""
        model, thresholds = self.model, self.model.thresholds
        edge, corner = self._beyond_thresholds()
        diagonal, beside = self._among_cuts()
        if model.banded:
            return Bordered(Tridiagonal(diagonal[0, 0], beside[0, 0]), edge[0], corner)
        n_cuts, size = thresholds.n_cuts, model.layout.thresholds.stop
        block: Floats = np.zeros((model.n_nominal, model.n_nominal, n_cuts * n_cuts))
        block[..., :: n_cuts + 1] = diagonal
        block[..., 1 :: n_cuts + 1] = block[..., n_cuts :: n_cuts + 1] = beside
        block = block.reshape(*block.shape[:2], n_cuts, n_cuts)
        if not thresholds.flexible:
            block = thresholds.basis.T @ block @ thresholds.basis
        result = np.empty((size + len(corner), size + len(corner)))
        result[:size, :size] = block.transpose(0, 2, 1, 3).reshape(size, size)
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
                if b < a:
                    sums[b, a] = sums[a, b]
        cross = sums[..., 2]
        own = cross[..., None] - sums[..., :2]
        return own[..., :-1, 0] + own[..., 1:, 1], -cross[..., 1:-1]

    def _beyond_thresholds(self) -> tuple[Floats, Floats]:
        """The other parameters' information with the cut-points, and among themselves."""
        model, rows, terms, ends = self.model, self.rows, self.terms, self.finite_bounds
        # For each kind of parameter: its columns, and how it lowers ∂ℓ/∂bound.
        kinds = [(rows.location, terms[SECOND])]
        # How location and scale turn derivatives in the bounds into their own.
        chains: list[Callable[[Floats], Floats]] = [lambda by_bound: -by_bound[0] - by_bound[1]]
        if ends is not None:
            pull = ends * terms[SECOND] + (ends[::-1] - ends) * terms[CROSS]
            kinds.append((rows.scale, terms[FIRST] + pull))
            chains.append(partial(chain.log_scale_slope, ends))
        kinds += [(rows.nominal[:1], -slopes[FIRST]) for slopes in self.by_family]

        size, start = model.layout.random.start - model.layout.location.start, 0
        edge = np.empty((model.n_nominal, model.thresholds.n_cuts, size))
        corner = np.empty((size, size))
        for k, (columns, lowered) in enumerate(kinds):
            own = slice(start, start := start + len(columns))
            # With few cut-points, a dense line for each is quicker than scattering.
            spread_out = k < len(chains) and edge.shape[1] <= min(_FEW_CUTS, 4 * len(columns))
            if not spread_out:
                for a, nominal in enumerate(rows.nominal):
                    weighted = lowered * nominal if a else lowered
                    edge[a, :, own] = chain.by_cut(rows.level, edge.shape[1], columns, weighted)
            if k < len(chains):
                lines = [later * chains[k](by_bound) for later, by_bound in kinds[k + 1 :]]
                lines += [self._cut_lines(lowered)] if spread_out else [columns[:0]]
                others = np.concatenate(lines) if lines[1:] else lines[0]
                corner[own, own], products = moments(columns, chains[k](lowered), others)
                corner[start:, own] = products[: size - start]
                corner[own, start:] = products[: size - start].T
                if spread_out:
                    edge[:, :, own] = products[size - start :].reshape(*edge.shape[:2], -1)
        if model.family.n_free:
            corner[-model.family.n_free :, -model.family.n_free :] = -self._family_hessian
        return edge, corner

    def _cut_lines(self, by_bound: Floats) -> Floats:
        lines = np.empty((self.model.n_nominal * self.model.thresholds.n_cuts, len(self.rows)))
        _spread_over_cuts(self.rows.level, self.rows.nominal, by_bound, lines)
        return lines


@kernel(CODES, STRIDED_MATRIX, MATRIX, OUT_MATRIX)
def _spread_over_cuts(level: Codes, nominal: Floats, by_bound: Floats, lines: Floats) -> None:
    """Fill a line for each nominal column and cut-point with the slopes of the rows it bounds."""
    n_cuts = len(lines) // len(nominal)
    for a in range(len(nominal)):
        column = np.ascontiguousarray(nominal[a])
        for cut in range(n_cuts):
            for i in range(level.size):
                upper, lower = by_bound[0, i], by_bound[1, i]
                slope = upper if level[i] == cut else lower if level[i] == cut + 1 else 0.0
                lines[a * n_cuts + cut, i] = slope * column[i]
