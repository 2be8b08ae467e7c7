"""Gauss-Hermite nodes, and the row kernel at many nodes at once."""

import functools

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from clmpy.likelihood.row_kernel import LOG_P
from clmpy.mixed.modes import Integrand
from clmpy.numerics.arrays import Floats
from clmpy.numerics.compiled import INT, MATRIX, OUT_MATRIX, VECTOR, kernel

SLAB = 12_000  # rows × nodes in one call of the row kernel, whose arrays then stay in cache
_UNIT = np.empty(0)


@functools.cache
def normal_grid(n_nodes: int, dimensions: int) -> tuple[Floats, Floats]:
    """Return the product rule for a standard normal vector; the first coordinate runs fastest."""
    nodes, weights = hermegauss(n_nodes)
    index = np.indices((n_nodes,) * dimensions).reshape(dimensions, -1)[::-1].T
    return np.ascontiguousarray(nodes[index]), np.log(weights / weights.sum())[index].sum(axis=1)


class AtNodes:
    """Evaluates rows whose shift at the node z is z′ reach, reusing one workspace."""

    def __init__(self, integrand: Integrand, weights: Floats, most_points: int) -> None:
        self._integrand, self._weights = integrand, weights
        self._workspace = np.empty(12 * most_points)

    def __call__(
        self, bounds: Floats, reach: Floats, nodes: Floats, rows: slice, out: Floats
    ) -> None:
        """Fill in ℓ, ∂ℓ/∂upper and ∂ℓ/∂lower for (2, n) bounds, (Q, n) reach and (k, Q) nodes.

        `out` has a column for each node and each of the `rows`, which run fastest. Further lines
        get the derivatives in the family's parameters. An impossible node may get NaN derivatives.
        """
        integrand, family = self._integrand, self._integrand.model.family
        work = self._workspace[: 12 * out.shape[1]].reshape(12, -1)
        inv_scale = _UNIT if integrand.inv_scale is None else integrand.inv_scale
        _spread(bounds, reach, self._weights, inv_scale, nodes, rows.start, rows.stop, work)
        arguments = integrand.free, work[:2], work[3] if inv_scale.size else None, work[2]
        if len(out) == 3:
            family.terms(*arguments, (out, work[4:]))
        else:
            terms = family.terms(*arguments)
            out[:3], out[3:] = terms[:3], family.sensitivities(*arguments, terms)[0][:, LOG_P]


@kernel(MATRIX, MATRIX, VECTOR, VECTOR, MATRIX, INT, INT, OUT_MATRIX)
def _spread(
    bounds: Floats,
    reach: Floats,
    weights: Floats,
    inv_scale: Floats,
    nodes: Floats,
    start: int,
    stop: int,
    out: Floats,
) -> None:
    """Fill in the shifted bounds, the weights and any inverse scales, node by node."""
    n = stop - start
    for k in range(len(nodes)):
        own = slice(k * n, (k + 1) * n)
        upper, lower, weight, unit = out[0, own], out[1, own], out[2, own], out[3, own]
        above, below, given = bounds[0, start:stop], bounds[1, start:stop], weights[start:stop]
        for i in range(n):
            upper[i], lower[i], weight[i] = above[i], below[i], given[i]
        for x in range(len(reach)):
            line = reach[x, start:stop]
            for i in range(n):
                upper[i] -= nodes[k, x] * line[i]
                lower[i] -= nodes[k, x] * line[i]
        given = inv_scale[start:stop]
        for i in range(given.size):
            unit[i] = given[i]
