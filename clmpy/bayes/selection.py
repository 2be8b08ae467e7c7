"""Bayesian variable selection: posterior inclusion probabilities."""

import math
from typing import Any

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.bayes.priors import Parametrisation, Priors, with_defaults
from clmpy.bayes.results import anchoring_of
from clmpy.bayes.sampling import MarginalPosterior, NormalApproximation
from clmpy.design.terms import Term
from clmpy.errors import ClmError, check_count, warn
from clmpy.inference.anchoring import Anchoring
from clmpy.inference.terms import without
from clmpy.numerics.arrays import Floats, Mask
from clmpy.report.tables import Table
from clmpy.resampling.simulation import generator
from clmpy.results.results import Result

MAX_MODELS = 1024
_NEGLIGIBLE = 12.0  # a model this far below the best, on the log scale, is not importance sampled
_PROPOSAL_DF = 6  # of a t distribution, whose tails are heavier than the posterior's
_MAX_ERROR = 0.02  # a Monte Carlo error in a probability that calls for a warning


def inclusion(
    fit: Result,
    draws: int = 1000,
    priors: Priors | dict[str, Any] | None = None,
    seed: Any = None,
    *,
    anchors: tuple[float, float] | None = None,
    models: bool = False,
) -> pd.DataFrame:
    """Return each location term's posterior probability of being in the model.

    Every sub-model that keeps its interactions' margins is weighted by its marginal likelihood:
    Laplace's approximation, corrected by importance sampling. There may be up to 1,024, which
    is ten terms without interactions. Scale and random terms are in all of them, and random
    effects are integrated by the fit's own rule.

    The result depends strongly on the slopes' prior sd: a wider one favours fewer terms.

    Parameters
    ----------
    fit : CLMResult or CLMMResult
        The largest model.
    draws : int
        The size of each sub-model's importance sample.
    priors, seed, anchors
        As in `posterior`.
    models : bool
        Return the probability of each sub-model instead, in descending order.

    Returns
    -------
    DataFrame
        By term: the `prior` probability, the posterior one as `estimate`, and that one's Monte
        Carlo error as `std_error`.
    """
    anchoring = anchoring_of(fit, anchors, "inclusion")
    priors, rng = with_defaults(priors, anchoring), generator(seed)
    check_count("draws", draws, 10)
    terms = anchoring.analysis.formulas.location.terms
    present = _sub_models(terms)
    log_prior = present.sum(axis=1) * math.log(priors.inclusion / (1 - priors.inclusion))

    log_weight, error = np.full(len(present), -np.inf), np.zeros(len(present))
    for k, included in enumerate(present):
        smaller = _refit(
            anchoring.analysis, [t for t, m in zip(terms, included, strict=True) if not m]
        )
        parametrisation = Parametrisation(Anchoring(smaller, anchoring.low, anchoring.high), priors)
        density = MarginalPosterior(parametrisation, smaller.fit.likelihood())
        normal = density.approximation()
        log_volume = np.log(normal.root.diagonal() * math.sqrt(2 * math.pi)).sum()
        log_weight[k] = log_prior[k] + normal.value + log_volume
        if log_weight[k] > log_weight.max() - _NEGLIGIBLE:
            ratios = _importance_ratios(density, normal, draws, rng)
            log_weight[k] += math.log(ratios.mean())
            error[k] = ratios.std() / ratios.mean() / math.sqrt(draws)

    names = [
        " + ".join(t.name for t, m in zip(terms, row, strict=True) if m) or "1" for row in present
    ]
    events = np.eye(len(present)) if models else present.T.astype(float)
    probability = _normalised(log_weight)
    estimate = events @ probability
    columns = {
        "prior": events @ _normalised(log_prior),
        "estimate": estimate.clip(max=1),
        "std_error": np.linalg.norm((events - estimate[:, None]) * probability * error, axis=1),
    }
    table = pd.DataFrame(columns, names if models else [term.name for term in terms])
    notes = [f"Of {len(present):,} sub-models, the most probable is {names[probability.argmax()]}."]
    if (worst := table["std_error"].max()) > _MAX_ERROR:
        notes.append(f"A probability has a Monte Carlo error of {worst:.2f}. Take more draws.")
        warn(notes[-1])
    if models:
        return Table.of(
            table.sort_values("estimate", ascending=False), "Model probabilities", notes
        )
    return Table.of(table, "Inclusion probabilities", notes)


def _sub_models(terms: tuple[Term, ...]) -> Mask:
    """Mark the terms of each sub-model, the largest first. Terms come by degree."""
    if not terms:
        raise ClmError("The model has no location terms, so there is nothing to include.")
    present = np.ones((1, 0), dtype=bool)
    for k, term in enumerate(terms):
        allowed = present[present[:, [term.contains(other) for other in terms[:k]]].all(axis=1)]
        present = np.vstack([np.insert(allowed, k, True, 1), np.insert(present, k, False, 1)])
        if len(present) > MAX_MODELS:
            raise ClmError(
                f"These {len(terms)} terms make more than {MAX_MODELS:,} sub-models, which is the "
                "limit. Drop some terms first."
            )
    return present


def _refit(analysis: Analysis, dropped: list[Term]) -> Analysis:
    return analysis.refit(without(analysis.formulas, "location", *dropped)) if dropped else analysis


def _importance_ratios(
    density: MarginalPosterior, normal: NormalApproximation, draws: int, rng: np.random.Generator
) -> Floats:
    """Return importance weights, whose mean is the marginal likelihood over Laplace's value."""
    size, df = normal.mode.size, _PROPOSAL_DF
    z = rng.standard_normal((draws, size)) / np.sqrt(rng.chisquare(df, (draws, 1)) / df)
    values = np.array([density(u).value for u in normal.mode + z @ normal.root.T])
    # The proposal's log-density, minus the standard normal's at zero.
    constant = math.lgamma((df + size) / 2) - math.lgamma(df / 2) - size / 2 * math.log(df / 2)
    proposal = constant - (df + size) / 2 * np.log1p((z * z).sum(axis=1) / df)
    return np.exp(values - normal.value - proposal)


def _normalised(log_weight: Floats) -> Floats:
    weight = np.exp(log_weight - log_weight.max())
    return weight / weight.sum()
