"""The map from parameters to each row's bounds, and the chain rule back.

A row's bounds are the cut-points above and below its response, less its location: the ends
of its interval on the latent scale, not limits on parameters. Thresholds are reached through the
response's code, so no n × K matrix is ever built.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.likelihood.thresholds import Thresholds
from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.products import gather, scatter


class RowGradient(NamedTuple):
    """The derivatives of one number per row in the things that parameters act through."""

    bounds: Floats  # (2, n)
    log_scale: Floats  # (n,), or empty if no parameter acts on the scale
    family: Floats  # (n_free, n)


def location(model: Model, rows: Rows, x: Floats) -> Floats:
    """Return x′β + offset."""
    shift = x[model.layout.location] @ rows.location
    return shift if rows.offset is None else shift + rows.offset


def inv_scale(model: Model, rows: Rows, x: Floats) -> Floats | None:
    """Return 1 / sd, or None where it is 1 throughout."""
    if not model.n_scale and rows.scale_offset is None:
        return None
    log_scale = x[model.layout.scale] @ rows.scale
    return np.exp(-log_scale if rows.scale_offset is None else -log_scale - rows.scale_offset)


def bounds(model: Model, rows: Rows, x: Floats) -> Floats:
    """Return the (2, n) upper and lower bounds, not yet divided by the scale."""
    table = np.zeros((model.thresholds.n_cuts + 2, model.n_nominal))
    table[1:-1] = model.cut_table(x).T
    table[0, 0], table[-1, 0] = -np.inf, np.inf
    result = np.empty((2, len(rows)))
    np.negative(location(model, rows, x), out=result)
    gather(rows.level, rows.nominal, table[1:], result[0])
    gather(rows.level, rows.nominal, table, result[1])
    return result


def finite(bounds: Floats) -> Floats:
    """Put zero for infinite bounds, where every derivative that multiplies them is zero."""
    return np.where(np.isinf(bounds), 0.0, bounds)


def log_scale_slope(finite_bounds: Floats, by_bound: Floats) -> Floats:
    """Turn derivatives in the bounds into that in log sd, which divides them both."""
    return -np.einsum("ki,ki->i", finite_bounds, by_bound)


def by_cut(level: Codes, n_cuts: int, columns: Floats, by_bound: Floats) -> Floats:
    """Sum columns × derivatives into the cut-points that bound each row, as (n_cuts, columns)."""
    table = np.zeros((n_cuts + 2, len(columns)))
    scatter(level, columns, by_bound[0], table[1:])
    scatter(level, columns, by_bound[1], table)
    return table[1:-1]


def gradient(model: Model, rows: Rows, by_row: RowGradient) -> Floats:
    """Sum over rows the derivatives in the parameters; those of Λ are left at zero."""
    layout, thresholds = model.layout, model.thresholds
    result = np.zeros(model.size)
    cuts = by_cut(rows.level, thresholds.n_cuts, rows.nominal, by_row.bounds)
    result[layout.thresholds] = thresholds.pull_back(cuts.T).ravel()
    result[layout.location] = -(rows.location @ (by_row.bounds[0] + by_row.bounds[1]))
    if model.n_scale:
        result[layout.scale] = rows.scale @ by_row.log_scale
    if model.family.n_free:
        result[layout.family] = by_row.family.sum(axis=1)
    return result


def gradient_by_group(
    model: Model,
    rows: Rows,
    by_row: RowGradient,
    group: Codes,
    n_groups: int,
    multiplier: Floats,
    basis: Floats | None = None,
) -> Floats:
    """As `gradient`, with each row multiplied by `multiplier` and summed within its group only.

    A banded model may give an (n_cuts, m) `basis`, whose coefficients then replace the thresholds.
    """
    if basis is not None:
        model = replace(model, thresholds=Thresholds("flexible", basis.shape[1]))
    layout, n_cuts = model.layout, model.thresholds.n_cuts
    result = np.zeros((n_groups, model.size))
    by_bound = by_row.bounds * multiplier
    if basis is None:  # each group gets a run of n_cuts + 2 cut-points, infinite ones included
        cells = group * np.int32(n_cuts + 2) + rows.level + np.int32(1)
        cuts = by_cut(cells, n_groups * (n_cuts + 2), rows.nominal, by_bound)
        cuts = cuts.reshape(n_groups, n_cuts + 2, -1)[:, 1:-1].transpose(0, 2, 1)
    else:
        from scipy.sparse import coo_array  # on use: it is slow to load

        places = np.tile(group, 2), np.concatenate([rows.level + 1, rows.level])
        table = coo_array((by_bound.ravel(), places), (n_groups, len(basis) + 2))
        cuts = table.tocsr()[:, 1:-1] @ basis
    result[:, layout.thresholds] = model.thresholds.pull_back(cuts).reshape(n_groups, -1)
    scatter(group, rows.location, -(by_bound[0] + by_bound[1]), result[:, layout.location])
    if model.n_scale:
        scatter(group, rows.scale, by_row.log_scale * multiplier, result[:, layout.scale])
    if model.family.n_free:
        scatter(group, by_row.family, multiplier, result[:, layout.family])
    return result
