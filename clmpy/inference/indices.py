"""Indices of fit that need no likelihood: concordance, a proper score and shares of variance."""

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats, Indices
from clmpy.numerics.compiled import OUT_VECTOR, POSITIONS, VECTOR, kernel
from clmpy.numerics.threads import even_slices, map_batches
from clmpy.prediction.predictor import Linearised, LinearPredictor, RandomMode
from clmpy.prediction.probabilities import Distribution, inverse_scale
from clmpy.significance import ASYMPTOTIC, NullDistribution

_MOST_CUTS = 200  # beyond this, a mean over the cut-points is taken by the midpoint rule
_CELLS = 100_000  # rows × cut-points in a batch


def fit_indices(analysis: Analysis) -> tuple[pd.DataFrame, list[str]]:
    """Return each index's `estimate`, with `std_error` and limits in a fixed fit, and notes."""
    fit, rows = analysis.fit, analysis.design.rows.weighted()
    at = Linearised.of(fit, tangents=False)
    predictor = LinearPredictor(at, RandomMode("conditional"))
    mean_rank, errors = _by_row(at, predictor, rows)
    nominal, notes = fit.model.n_nominal > 1, []
    ranks = tied_ranks(mean_rank if nominal else predictor(rows).mean)
    share, influence = concordance(ranks, rows.level, rows.weights)
    score = float(np.average(errors, weights=rows.weights))
    indices = {"Concordance": share, "Ranked probability score": score}
    if nominal:
        notes.append("With nominal terms, concordance orders rows by their predicted mean level.")
    if fit.n_levels > _MOST_CUTS + 1:
        notes.append(f"The score is a mean over {_MOST_CUTS} cut-points, evenly spaced in rank.")
    if not fit.model.blocks:
        # Both indices are at their best at the true parameters, so estimating those adds no error.
        influences = np.array([influence, (errors - score) / rows.weights.sum()])
        table = _with_limits(analysis, pd.Series(indices), influences, rows.weights)
        return table, [*notes, "Intervals are 95%."]
    notes += [
        "Marginal and conditional R² are the shares of the latent variance that the location "
        "terms explain, without and with the random terms."
        if np.isfinite(fit.link.variance)
        else f"The {fit.link} link has no finite variance, so no marginal or conditional R².",
        "Concordance and the score have each group at its mode, which flatters them. For limits, "
        "use bootstrap(statistic=).",
    ]
    indices = _variance_shares(at, rows, analysis.nobs) | indices
    return pd.DataFrame({"estimate": indices}), notes


def _with_limits(
    analysis: Analysis, estimates: pd.Series, influences: Floats, weights: Floats
) -> pd.DataFrame:
    """Tabulate shares, given their derivatives in each row's weight. Limits use the logit."""
    fit, survey, df = analysis.fit, analysis.survey, None
    if survey:
        survey = survey.of_weighted_rows()
        variances, df = [survey.variance_of_total(line) for line in influences], survey.df
    elif n := fit.n_clusters:
        cluster = fit.scaled_rows.cluster
        assert cluster is not None
        totals = np.array([np.bincount(cluster, line * weights) for line in influences])
        variances, df = (totals**2).sum(axis=1) * n / (n - 1), n - 1
    else:
        variances = influences**2 @ weights
    null = NullDistribution(1.0, df, True, "") if df and fit.options.small_sample else ASYMPTOTIC
    value, error = estimates.to_numpy(), np.sqrt(variances)
    odds = np.exp(-null.critical(0.05) * error / np.maximum(value * (1 - value), 1e-300)) + 1e-300
    lower, upper = value * odds / (value * odds + (1 - value)), value / (value + (1 - value) * odds)
    columns = {"estimate": value, "std_error": error, **null.columns()}
    return pd.DataFrame(columns | {"lower": lower, "upper": upper}, estimates.index)


def tied_ranks(values: Floats) -> Indices:
    """Number the distinct values in order; those that differ only by rounding are tied."""
    return np.unique((values / (np.abs(values).max() or 1)).round(10), return_inverse=True)[1]


def concordance(ranks: Indices, level: Indices, weights: Floats) -> tuple[float, Floats]:
    """Return the share of pairs at different levels that `ranks` orders alike; a tie is half.

    Also return its derivative in each row's weight, for the infinitesimal jackknife.
    """
    totals, rising = np.bincount(level, weights), np.argsort(level, kind="stable")
    alike = np.zeros(ranks.size)  # the weight of each row's concordant partners
    for order, sign, own in ((rising, 1, ranks), (rising[::-1], -1, ranks.max() - ranks)):
        tree, tied, found = *np.zeros((2, ranks.max() + 2)), np.empty(ranks.size)
        _concordant_below(own[order], sign * level[order], weights[order], tree, tied, found)
        alike[order] += found
    partners = totals.sum() - totals[level]
    pairs = weights @ partners / 2
    share = float(weights @ alike / 2 / pairs)
    return share, (alike - share * partners) / pairs


@kernel(POSITIONS, POSITIONS, VECTOR, OUT_VECTOR, OUT_VECTOR, OUT_VECTOR)
def _concordant_below(
    ranks: Indices, level: Indices, weights: Floats, tree: Floats, tied: Floats, out: Floats
) -> None:
    """For rows sorted by level, sum the weights of lower level and rank, in a Fenwick tree."""
    entered = 0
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
        out[i] = below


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
