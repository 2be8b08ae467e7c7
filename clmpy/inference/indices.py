"""Indices of fit that need no likelihood: concordance, a proper score and shares of variance."""

import numpy as np

from clmpy.analysis import Analysis
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats, Indices
from clmpy.numerics.compiled import OUT_VECTOR, POSITIONS, VECTOR, kernel
from clmpy.numerics.threads import even_slices, map_batches
from clmpy.prediction.predictor import Linearised, LinearPredictor, RandomMode
from clmpy.prediction.probabilities import Distribution, inverse_scale

_MOST_CUTS = 200  # beyond this, a mean over the cut-points is taken by the midpoint rule
_CELLS = 100_000  # rows × cut-points in a batch


def fit_indices(analysis: Analysis) -> tuple[dict[str, float], list[str]]:
    """Return the indices by name, and notes on them. Groups are at their conditional modes."""
    fit, rows = analysis.fit, analysis.design.rows.weighted()
    at = Linearised.of(fit, tangents=False)
    predictor = LinearPredictor(at, RandomMode("conditional"))
    indices: dict[str, float] = {}
    notes = []
    if fit.model.blocks:
        indices |= _variance_shares(at, rows, analysis.nobs)
        notes.append(
            "Marginal and conditional R² are the shares of the latent variance that the location "
            "terms explain, without and with the random terms."
            if np.isfinite(fit.link.variance)
            else f"The {fit.link} link has no finite variance, so no marginal or conditional R²."
        )
        notes.append("Concordance and the score have each group at its mode, which flatters them.")
    mean_rank, score = _by_row(at, predictor, rows)
    nominal = fit.model.n_nominal > 1
    ranks = tied_ranks(mean_rank if nominal else predictor(rows).mean)
    indices["Concordance"] = concordance(ranks, rows.level, rows.weights)
    indices["Ranked probability score"] = float(np.average(score, weights=rows.weights))
    if nominal:
        notes.append(
            "With nominal terms, concordance orders the rows by their predicted mean level."
        )
    if fit.n_levels > _MOST_CUTS + 1:
        notes.append(f"The score is a mean over {_MOST_CUTS} cut-points, evenly spaced in rank.")
    return indices, notes


def tied_ranks(values: Floats) -> Indices:
    """Number the distinct values in order; those that differ only by rounding are tied."""
    return np.unique((values / (np.abs(values).max() or 1)).round(10), return_inverse=True)[1]


def concordance(ranks: Indices, level: Indices, weights: Floats) -> float:
    """Return the share of pairs at different levels that `ranks` orders alike; a tie is half."""
    order, totals = np.argsort(level, kind="stable"), np.bincount(level, weights)
    tree, tied = np.zeros((2, ranks.max() + 2))
    pairs = _concordant_pairs(ranks[order], level[order], weights[order], tree, tied)
    return float(pairs / (totals[1:] @ totals.cumsum()[:-1]))


@kernel(POSITIONS, POSITIONS, VECTOR, OUT_VECTOR, OUT_VECTOR)
def _concordant_pairs(
    ranks: Indices, level: Indices, weights: Floats, tree: Floats, tied: Floats
) -> float:
    """Sum over rows sorted by level. A Fenwick tree holds the lower levels' weights by rank."""
    total, entered = 0.0, 0
    for i in range(ranks.size):
        while level[entered] < level[i]:
            tied[ranks[entered]] += weights[entered]
            node = ranks[entered] + 1
            while node < tree.size:
                tree[node] += weights[entered]
                node += node & -node
            entered += 1
        below, node = tied[ranks[i]] / 2, ranks[i]
        while node > 0:
            below += tree[node]
            node -= node & -node
        total += weights[i] * below
    return total


def _by_row(at: Linearised, predictor: LinearPredictor, rows: Rows) -> Floats:
    """Return each row's means over the cut-points of P(Y > j), and of its squared error."""
    n_cuts = at.fit.n_levels - 1
    count = min(n_cuts, _MOST_CUTS)
    cuts = ((np.arange(count) + 0.5) * n_cuts / count).astype(np.intp)

    def of_batch(part: slice) -> Floats:
        own = rows.take(part)
        with np.errstate(all="ignore"):
            above = Distribution(at, own, predictor(own), np.append(cuts, n_cuts)).above[:, :-1]
        return np.mean([above, (above - (own.level[:, None] > cuts)) ** 2], axis=2)

    return np.hstack(map_batches(of_batch, even_slices(len(rows), _CELLS // count), at.threads))


def _variance_shares(at: Linearised, rows: Rows, nobs: float) -> dict[str, float]:
    """Nakagawa and Schielzeth (2013), with Johnson's (2014) mean variance for random slopes."""
    shares, latent = rows.weights / rows.weights.sum(), LinearPredictor(at, RandomMode())(rows).mean
    fixed = shares @ (latent - shares @ latent) ** 2 * nobs / (nobs - 1)
    random = shares @ ((at.root.value.T @ rows.effects) ** 2).sum(axis=0)
    inv_scale = inverse_scale(at, rows)
    error = at.fit.link.variance * (1 if inv_scale is None else shares @ inv_scale**-2)
    total = fixed + random + error if np.isfinite(error) else np.nan
    return {"Marginal R²": float(fixed / total), "Conditional R²": float((fixed + random) / total)}
