"""Gauss-Hermite quadrature over a chain of nested factors, summed on the log scale.

A leaf is an innermost group. Its path is its own effects, then those of each group around it:
Q in all. At node z of the Q-dimensional grid they are b = mode + U z, with U the inverse
transpose of the path's part of L. U is upper triangular, so an outer group's effects depend on
its own coordinates of z alone, and the sum over nodes nests as the groups do.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.bounds import RowGradient
from clmpy.likelihood.row_kernel import FIRST, LOG_P
from clmpy.mixed.cholesky import Cholesky
from clmpy.mixed.laplace import Partials, total_derivatives
from clmpy.mixed.modes import Integral, Integrand, Mode
from clmpy.mixed.pattern import Pattern
from clmpy.numerics.arrays import Floats
from clmpy.numerics.products import scatter

_SLAB = 16_000  # rows × nodes in one call of the row kernel
_KEPT = 4_000_000  # up to this many rows × nodes, the first pass is kept for the second
# The plain rule puts its nodes at the roots of the Hermite polynomials for exp(-x²), as R's
# does. That is narrower than the prior, and so nearer to a group's posterior.
_PLAIN_SPREAD = 0.5**0.5


@functools.cache
def normal_grid(n_nodes: int, dimensions: int) -> tuple[Floats, Floats]:
    """Return the product rule for a standard normal vector; the first coordinate runs fastest."""
    nodes, weights = hermegauss(n_nodes)
    index = np.indices((n_nodes,) * dimensions).reshape(dimensions, -1)[::-1].T
    return nodes[index], np.log(weights / weights.sum())[index].sum(axis=1)


class Quadrature:
    """The rule for one batch. `widths` counts each factor's effects, innermost first."""

    def __init__(self, pattern: Pattern, widths: Sequence[int], n_nodes: int) -> None:
        self._pattern, self._path = pattern, pattern.path
        self._leaf = pattern.column[self._path[0]] // np.int32(widths[0])
        self._columns = np.empty((self._leaf.max() + 1, len(self._path)), dtype=np.intp)
        self._columns[self._leaf] = pattern.column[self._path].T
        # An outer group's prior is shared out among its leaves.
        self._share = 1 / np.bincount(self._columns.ravel())[self._columns]
        self._lower = np.tril_indices(len(self._path))
        below, column = self._lower
        self._slots = pattern.diagonal[self._columns[:, column]] + (below - column)
        self._nodes = normal_grid(n_nodes, len(self._path))[0]
        self._log_weights, self._parents = [], []
        group = np.arange(len(self._columns))
        for depth, width in enumerate(widths):
            nodes, log_weights = normal_grid(n_nodes, width)
            self._log_weights.append(log_weights + (nodes**2).sum(axis=1) / 2)
            if depth + 1 < len(widths):
                column = self._columns[:, sum(widths[: depth + 1])]
                outer = ((column - column.min()) // widths[depth + 1]).astype(np.int32)
                self._parents.append(np.empty(group.max() + 1, dtype=np.int32))
                self._parents[-1][group], group = outer, outer

    def adaptive(self, integrand: Integrand, mode: Mode) -> Integral:
        """Apply the rule about the mode."""
        cholesky = mode.solver
        assert isinstance(cholesky, Cholesky)  # nested factors always have an exact factor
        direct, by_mode, by_cholesky = self._sum(integrand, mode, cholesky)
        projected = self._pattern.project(cholesky.inverse(by_cholesky), integrand.loadings)
        rows = integrand.conditional(mode.point)
        return total_derivatives(integrand, mode, rows, Partials(direct, by_mode, projected))

    def plain(self, integrand: Integrand, _mode: Mode | None) -> Integral:
        """Apply the rule about the prior."""
        return self._sum(integrand, None, None)[0]

    def _sum(
        self, integrand: Integrand, mode: Mode | None, cholesky: Cholesky | None
    ) -> tuple[Integral, Floats, Floats]:
        """Return the integral with the nodes held fixed, and its derivatives in their placement.

        Those are the derivative in the mode, and minus that in L, leaving out that of -log|L|.
        """
        model, rows, z, leaf = integrand.model, integrand.rows, self._nodes, self._leaf
        loadings = integrand.loadings[self._path]
        centre, spread, log_volume = self._placement(mode, cholesky)
        bounds = integrand.bounds if mode is None else mode.point.bounds
        spread_by_row = spread.transpose(1, 2, 0).take(leaf, axis=2)
        reach = np.einsum("xyi,xi->yi", spread_by_row, loadings)  # shift per unit of z

        effects = centre[:, :, None] + spread @ z.T
        joint = -np.einsum("lx,lxz,lxz->lz", self._share / 2, effects, effects)
        keep = len(z) * len(rows) <= _KEPT
        kept = []
        for nodes, log_p, slopes in self._slabs(integrand, bounds, reach, with_family=keep):
            scatter(leaf, log_p, rows.nominal[0], joint[:, nodes])
            if keep:
                kept.append((nodes, log_p, slopes))
        value, posterior = self._sum_over_nodes(joint)

        # Posterior means of each row's slopes, and of its g z.
        means = np.zeros((2 + model.family.n_free, len(rows)))
        moment = np.zeros_like(loadings)
        by_node = np.ascontiguousarray(posterior.T)
        for nodes, _, slopes in kept or self._slabs(integrand, bounds, reach, with_family=True):
            slopes *= by_node[nodes].take(leaf, axis=1)
            means += slopes.sum(axis=1)
            moment -= np.einsum("zx,zi->xi", z[nodes], slopes[0] + slopes[1])
        slope, by_scale = -means[0] - means[1], np.empty(0)
        if model.n_scale:
            by_scale = chain.log_scale_slope(chain.finite(bounds), means[:2])
            by_scale -= np.einsum("xi,xi->i", reach, moment)
        by_loading = np.empty_like(loadings)
        by_loading[self._path] = slope * centre.T.take(leaf, axis=1) + np.einsum(
            "xyi,yi->xi", spread_by_row, moment
        )

        pull = self._share[:, :, None] * effects * posterior[:, None]  # of the prior, by node
        by_mode = self._pattern.transposed_times(integrand.loadings, slope)
        by_mode -= np.bincount(self._columns.ravel(), pull.sum(axis=2).ravel())
        by_spread = -(pull @ z)
        for x, loading in enumerate(loadings):
            scatter(leaf, moment, loading, by_spread[:, x])
        against = (spread @ by_spread.transpose(0, 2, 1) @ spread)[:, *self._lower]
        by_cholesky = np.bincount(self._slots.ravel(), against.ravel(), self._pattern.n_stored)
        by_row = RowGradient(means[:2], by_scale, means[2:])
        return Integral(value + log_volume, by_row, by_loading), by_mode, by_cholesky

    def _placement(
        self, mode: Mode | None, cholesky: Cholesky | None
    ) -> tuple[Floats, Floats, float]:
        """Each leaf's centre and U, and the log-determinant of all the spreads together."""
        n_leaves, depth = self._columns.shape
        if mode is None or cholesky is None:
            spread = np.tile(_PLAIN_SPREAD * np.eye(depth), (n_leaves, 1, 1))
            return np.zeros((n_leaves, depth)), spread, self._pattern.size * np.log(_PLAIN_SPREAD)
        upper = np.zeros((n_leaves, depth, depth))
        upper[:, *self._lower[::-1]] = cholesky.values[self._slots]
        spread = 1 / upper if depth == 1 else np.linalg.inv(upper)
        return mode.point.b[self._columns], spread, -cholesky.log_determinant / 2

    def _slabs(
        self, integrand: Integrand, bounds: Floats, reach: Floats, with_family: bool
    ) -> Iterator[tuple[slice, Floats, Floats]]:
        """Yield some nodes, ℓ at them as (nodes, n), and its slopes in bounds and family."""
        family, n = integrand.model.family, bounds.shape[1]
        step = min(max(1, _SLAB // n), len(self._nodes))
        weights = np.tile(integrand.rows.weights, step)
        inv_scale = None if integrand.inv_scale is None else np.tile(integrand.inv_scale, step)
        for start in range(0, len(self._nodes), step):
            nodes = slice(start, start + step)
            shift = np.einsum("zx,xi->zi", self._nodes[nodes], reach)
            arguments = (
                integrand.free,
                (bounds[:, None] - shift).reshape(2, -1),
                None if inv_scale is None else inv_scale[: shift.size],
                weights[: shift.size],
            )
            terms = family.terms(*arguments)
            slopes = terms[FIRST].copy()
            if with_family and family.n_free:
                slopes = np.vstack([slopes, family.sensitivities(*arguments, terms)[0][:, LOG_P]])
            if not np.isfinite(slopes.sum()):  # an impossible node has no posterior weight
                slopes[~np.isfinite(slopes)] = 0
            yield nodes, terms[LOG_P].reshape(-1, n), slopes.reshape(len(slopes), -1, n)

    def _sum_over_nodes(self, joint: Floats) -> tuple[float, Floats]:
        """Sum out each factor in turn, from the leaves outward; return the nodes' posterior too."""
        conditionals = []
        for depth, log_weights in enumerate(self._log_weights):
            terms = joint.reshape(len(joint), -1, log_weights.size) + log_weights
            top = np.maximum(terms.max(axis=2, keepdims=True), -1e300)
            scaled = np.exp(terms - top)
            total = scaled.sum(axis=2, keepdims=True)
            conditionals.append(scaled / np.maximum(total, 1))
            joint = (top + np.log(total))[:, :, 0]
            if depth < len(self._parents):
                parent = self._parents[depth]
                outer = np.zeros((parent.max() + 1, joint.shape[1]))
                scatter(parent, joint.T, np.ones(parent.size), outer)
                joint = outer
        posterior = conditionals.pop()[:, 0]
        for parent, conditional in zip(self._parents[::-1], conditionals[::-1], strict=True):
            posterior = (conditional * posterior[parent][:, :, None]).reshape(parent.size, -1)
        return joint.sum(), posterior
