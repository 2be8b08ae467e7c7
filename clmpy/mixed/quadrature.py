"""Gauss-Hermite quadrature over a chain of nested factors, summed on the log scale.

A leaf is an innermost group. Its path is its own effects, then those of each group around it:
Q in all. At node z of the Q-dimensional grid they are b = mode + U z, with U the inverse
transpose of the path's part of L. U is upper triangular, so an outer group's effects depend on
its own coordinates of z alone, and the sum over nodes nests as the groups do.
"""

from collections.abc import Sequence

import numpy as np

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.bounds import RowGradient
from clmpy.likelihood.row_kernel import FIRST, LOG_P, SECOND
from clmpy.mixed.cholesky import Cholesky
from clmpy.mixed.laplace import Partials, total_derivatives
from clmpy.mixed.modes import Integral, Integrand, Mode
from clmpy.mixed.nodes import SLAB, AtNodes, normal_grid
from clmpy.mixed.pattern import Pattern
from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.compiled import CODES, MATRIX, OUT_MATRIX, VECTOR, kernel, unsigned
from clmpy.numerics.products import moments, scatter

_KEPT = 4_000_000  # up to this many rows × nodes, the first pass is kept for the second
# The plain rule puts its nodes at the roots of the Hermite polynomials for exp(-x²), as R's
# does. That is narrower than the prior, and so nearer to a group's posterior.
_PLAIN_SPREAD = 0.5**0.5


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
        self._slots = pattern.storage.diagonal[self._columns[:, column]] + (below - column)
        self._nodes = normal_grid(n_nodes, len(self._path))[0]
        self._copies = np.ones(pattern.size) if pattern.copies is None else pattern.copies
        self._roots = np.sqrt(self._copies[self._columns])[:, None]  # they scale the columns of U
        self._log_weights, self._parents, self._group_copies = [], [], []
        group = np.arange(len(self._columns))
        for depth, width in enumerate(widths):
            nodes, log_weights = normal_grid(n_nodes, width)
            self._log_weights.append(log_weights + (nodes**2).sum(axis=1) / 2)
            self._group_copies.append(
                self._copies[pattern.span[pattern.grouping.chain[depth]]][::width, None]
            )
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
        return total_derivatives(integrand, mode, Partials(direct, by_mode, projected))

    def plain(self, integrand: Integrand, _mode: Mode | None) -> Integral:
        """Apply the rule about the prior."""
        return self._sum(integrand, None, None)[0]

    def _sum(
        self, integrand: Integrand, mode: Mode | None, cholesky: Cholesky | None
    ) -> tuple[Integral, Floats, Floats]:
        """Return the integral with the nodes held fixed, and its derivatives in their placement.

        Those are the derivative in the mode, and minus that in L, leaving out that of -log|L|.
        """
        model, z, leaf = integrand.model, self._nodes, self._leaf
        loadings = integrand.loadings[self._path]
        centre, spread, log_volume = self._placement(mode, cholesky)
        bounds = integrand.bounds if mode is None else integrand.shifted_bounds(mode.point)
        spread_by_row, reach, effects, joint = self._at_nodes(loadings, centre, spread)
        value, posterior, means, moment = self._posterior_means(integrand, bounds, reach, joint)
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
        against = (spread @ by_spread.transpose(0, 2, 1) @ spread / self._roots)[:, *self._lower]
        by_cholesky = np.bincount(
            self._slots.ravel(), against.ravel(), self._pattern.storage.n_stored
        )
        by_row = RowGradient(means[:2], by_scale, means[2:])
        return Integral(value + log_volume, by_row, by_loading), by_mode, by_cholesky

    def location_information(self, integrand: Integrand, mode: Mode) -> Floats:
        """Return the information among the location parameters, for one factor (Louis 1982).

        It is the posterior mean of the rows' information less the posterior variance of their
        score. It differs from minus the rule's Hessian by about as much as the rule errs.
        """
        assert isinstance(mode.solver, Cholesky)
        centre, spread, _ = self._placement(mode, mode.solver)
        _, reach, _, joint = self._at_nodes(integrand.loadings[self._path], centre, spread)
        bounds, columns = integrand.shifted_bounds(mode.point), integrand.rows.location
        posterior = self._posterior_means(integrand, bounds, reach, joint)[1]
        curvature, mean = np.zeros(self._leaf.size), np.zeros((len(centre), len(columns)))
        second_moment = np.zeros((len(columns),) * 2)
        for node, weight in zip(self._nodes, posterior.T, strict=True):
            terms = np.where(weight[self._leaf] > 0, integrand.terms(bounds - node @ reach), 0)
            curvature -= weight[self._leaf] * terms[SECOND].sum(axis=0)
            scatter(self._leaf, columns, terms[FIRST].sum(axis=0), score := np.zeros_like(mean))
            score /= self._roots[:, :, 0]
            mean += (weighted := score * weight[:, None])
            second_moment += weighted.T @ score
        return moments(columns, curvature, columns[:0])[0] - second_moment + mean.T @ mean

    def _at_nodes(self, loadings: Floats, centre: Floats, spread: Floats) -> tuple[Floats, ...]:
        """Return each row's U and shift per unit of z, and each leaf's b and log-prior by node."""
        spread_by_row = spread.transpose(1, 2, 0).take(self._leaf, axis=2)
        reach = np.einsum("xyi,xi->yi", spread_by_row, loadings, order="C")
        effects = centre[:, :, None] + spread @ self._nodes.T
        log_prior = -np.einsum("lx,lxz,lxz->lz", self._share / 2, effects, effects)
        return spread_by_row, reach, effects, log_prior

    def _placement(
        self, mode: Mode | None, cholesky: Cholesky | None
    ) -> tuple[Floats, Floats, float]:
        """Each leaf's centre and U, and the log-determinant of all the spreads together."""
        n_leaves, depth = self._columns.shape
        if mode is None or cholesky is None:
            spread = _PLAIN_SPREAD * np.eye(depth) * self._roots
            return np.zeros((n_leaves, depth)), spread, self._copies.sum() * np.log(_PLAIN_SPREAD)
        upper = np.zeros((n_leaves, depth, depth))
        upper[:, *self._lower[::-1]] = cholesky.values[self._slots]
        spread = 1 / upper if depth == 1 else np.linalg.inv(upper)
        return mode.point.b[self._columns], spread * self._roots, -cholesky.log_determinant / 2

    def _posterior_means(
        self, integrand: Integrand, bounds: Floats, reach: Floats, joint: Floats
    ) -> tuple[float, Floats, Floats, Floats]:
        """Add the rows to the (leaves, nodes) log-prior `joint`, and sum over the nodes.

        Returns the sum, the nodes' posterior, and each row's posterior means of its derivatives in
        bounds and family, and of its g z.
        """
        n, z, lines = bounds.shape[1], self._nodes, 3 + integrand.model.family.n_free
        step = min(max(1, SLAB // n), len(z))
        slabs = [slice(start, start + step) for start in range(0, len(z), step)]
        keep, at_nodes = len(z) * n <= _KEPT, AtNodes(integrand, integrand.rows.weights, step * n)
        store = np.empty((len(slabs) if keep else 1, lines * step * n))

        def terms(k: int, compute: bool) -> Floats:
            out = store[k * keep, : lines * len(z[slabs[k]]) * n].reshape(lines, -1)
            if compute:
                at_nodes(bounds, reach, z[slabs[k]], slice(0, n), out)
            return out

        by_node = np.ascontiguousarray(joint.T)
        for k, nodes in enumerate(slabs):
            _add_by_leaf(self._leaf, terms(k, True)[LOG_P], by_node[nodes])
        value, posterior = self._sum_over_nodes(by_node.T)
        by_node = np.ascontiguousarray(posterior.T)
        means, moment = np.zeros((lines - 1, n)), np.zeros_like(reach)
        for k, nodes in enumerate(slabs):
            _add_means(self._leaf, terms(k, not keep), by_node[nodes], z[nodes], means, moment)
        return value, posterior, means, moment

    def _sum_over_nodes(self, joint: Floats) -> tuple[float, Floats]:
        """Sum out each factor in turn, from the leaves outward; return the nodes' posterior too."""
        conditionals = []
        for depth, log_weights in enumerate(self._log_weights):
            copies = self._group_copies[depth]
            terms = (joint / copies).reshape(len(joint), -1, log_weights.size) + log_weights
            top = np.maximum(terms.max(axis=2, keepdims=True), -1e300)
            scaled = np.exp(terms - top)
            total = scaled.sum(axis=2, keepdims=True)
            conditionals.append(scaled / np.maximum(total, 1))
            joint = (top + np.log(total))[:, :, 0] * copies
            if depth < len(self._parents):
                parent = self._parents[depth]
                outer = np.zeros((parent.max() + 1, joint.shape[1]))
                scatter(parent, joint.T, np.ones(parent.size), outer)
                joint = outer
        posterior = conditionals.pop()[:, 0]
        for parent, conditional in zip(self._parents[::-1], conditionals[::-1], strict=True):
            posterior = (conditional * posterior[parent][:, :, None]).reshape(parent.size, -1)
        return joint.sum(), posterior


@kernel(CODES, VECTOR, OUT_MATRIX)
def _add_by_leaf(leaf: Codes, log_p: Floats, joint: Floats) -> None:
    """Add each row's ℓ at each node to the (nodes, leaves) table."""
    n = leaf.size
    for k in range(len(joint)):
        line, own = joint[k], log_p[k * n : (k + 1) * n]
        for i in range(n):
            line[unsigned(leaf[i])] += own[i]


@kernel(CODES, MATRIX, MATRIX, MATRIX, OUT_MATRIX, OUT_MATRIX)
def _add_means(
    leaf: Codes, terms: Floats, posterior: Floats, nodes: Floats, means: Floats, moment: Floats
) -> None:
    """Weight the rows' derivatives by the (nodes, leaves) posterior, skipping impossible nodes."""
    n = leaf.size
    weight, slope = np.empty(n), np.empty(n)
    for k in range(len(nodes)):
        line = posterior[k]
        for i in range(n):
            weight[i], slope[i] = line[unsigned(leaf[i])], 0.0
        for j in range(len(means)):
            own, total, share = terms[j + 1, k * n : (k + 1) * n], means[j], 1.0 * (j < 2)
            for i in range(n):
                term = weight[i] * own[i] if weight[i] > 0 else 0.0
                total[i] += term
                slope[i] -= share * term
        for x in range(len(moment)):
            total = moment[x]
            for i in range(n):
                total[i] += nodes[k, x] * slope[i]
