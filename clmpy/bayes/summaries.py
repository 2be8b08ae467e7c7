"""Summaries of draws: highest-density intervals, MCMC diagnostics and predictions."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from clmpy.bayes.sampling import Draws, import_extra
from clmpy.errors import check_choice
from clmpy.inference.anchoring import Anchoring
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats, Mask
from clmpy.numerics.normal import critical_value
from clmpy.prediction.outcomes import Outcomes
from clmpy.prediction.predict import BATCH_CELLS, by_row, long_table, rows_to_predict
from clmpy.prediction.predictor import Linearised, LinearPredictor, RandomMode
from clmpy.prediction.probabilities import Distribution

COLUMNS = ["estimate", "std_error", "lower", "upper"]
_MAX_R_HAT, _MIN_ESS = 1.01, 100
_MAX_CELLS = 10_000_000  # draws × rows × levels in memory, for each thread


def summarise(draws: Floats, alpha: float) -> Floats:
    """Reduce (draws, ...) to (..., 4): the mean, the sd and the limits of the HDI.

    The HDI is the narrowest interval that holds 1 - alpha of the draws (Chen and Shao 1999).
    """
    critical_value(alpha)  # validates alpha
    ordered = np.sort(draws, axis=0)
    span = min(math.floor((1 - alpha) * len(draws)), len(draws) - 1)
    first = (ordered[span:] - ordered[: len(draws) - span]).argmin(axis=0)[None]
    lower, upper = (np.take_along_axis(ordered, end, axis=0)[0] for end in (first, first + span))
    return np.stack([draws.mean(axis=0), draws.std(axis=0, ddof=1), lower, upper], axis=-1)


def diagnose(draws: Floats, chains: int) -> pd.DataFrame:
    """Return each column's bulk `ess` and rank-normalised split `r_hat`; NaN if constant."""
    arviz, result = import_extra("arviz"), np.full((draws.shape[1], 2), np.nan)
    for j in np.flatnonzero(np.ptp(draws, axis=0) > 0):
        by_chain = draws[:, j].reshape(chains, -1)
        # ArviZ needs two chains, so a single one is split in halves.
        compared = by_chain if chains > 1 else draws[: len(draws) // 2 * 2, j].reshape(2, -1)
        with np.errstate(all="ignore"):
            result[j] = arviz.ess(by_chain), arviz.rhat(compared)
    return pd.DataFrame(result, columns=["ess", "r_hat"])


def convergence_warnings(diagnostics: pd.DataFrame, divergences: int) -> list[str]:
    """Return a message for divergent transitions, and one for poor mixing."""
    found = []
    if divergences:
        found.append(
            f"{divergences:,} of the sampler's trajectories diverged, so it may have missed part "
            "of the posterior. Raise target_accept, to 0.99 say, or use narrower priors."
        )
    r_hat, ess = diagnostics["r_hat"], diagnostics["ess"]
    if r_hat.max() > _MAX_R_HAT or ess.min() < _MIN_ESS:
        found.append(
            f"The chains have not mixed: R-hat is {r_hat.max():.3f} for {r_hat.idxmax()!r}, and "
            f"the effective sample size is {ess.min():.0f} for {ess.idxmin()!r}. R-hat should be "
            f"below {_MAX_R_HAT}, and the size above {_MIN_ESS}. Take more draws."
        )
    return found


def predict_hdi(
    anchoring: Anchoring, draws: Draws, data: Any, which: str, alpha: float, mode: RandomMode
) -> pd.DataFrame:
    """Return posterior means, sds and HDIs, in the shape of `predict_ci`."""
    check_choice("which", which, ["prob", "cumprob", "mean", "latent"])
    analysis = anchoring.analysis
    levels = analysis.design.observations.response.levels
    encoded = rows_to_predict(
        analysis, data, mode, Outcomes.of(analysis.design.observations.response, which).codes.size
    )

    def compute(part: slice) -> tuple[Floats, Mask]:
        rows = encoded.rows.take(part)
        values = np.array(list(predictions(anchoring, draws, rows, which, mode)))
        return summarise(values, alpha), np.zeros(len(rows), dtype=bool)

    width = max(1, len(levels) * len(draws.x) * BATCH_CELLS // _MAX_CELLS)
    return long_table(encoded.index, levels, by_row(analysis, encoded, compute, width), COLUMNS)


def predictions(
    anchoring: Anchoring,
    draws: Draws,
    rows: Rows,
    which: str,
    mode: RandomMode,
    every: int = 1,
) -> Iterator[Floats]:
    """Yield the (rows, outcomes) predictions of one draw in `every`."""
    fit, scores = anchoring.analysis.fit, anchoring.analysis.design.observations.response.scores
    known, places = np.zeros_like(rows.effects), []
    if mode.needs_groups and draws.b:
        # A known group's drawn effects join the offset, and the others are integrated out.
        for codes, members, own in zip(
            rows.groups, draws.members, fit.model.effects_of, strict=True
        ):
            places.append(pd.Index(members).get_indexer(codes))
            known[own] = rows.effects[own] * (places[-1] >= 0)
        rows, mode = replace(rows, effects=rows.effects - known), RandomMode("marginal")
    for k in range(0, len(draws.x), every):
        at = Linearised.of(fit.at(draws.x[k]), tangents=False)
        location = LinearPredictor(at, mode)(rows)
        for b, place, own in zip(draws.b, places, fit.model.effects_of, strict=False):
            effects = b[k] @ at.root.value[own][:, own].T
            location.mean[:] += np.einsum("xi,ix->i", known[own], effects[place])
        if which == "latent":
            anchored = anchoring(at.estimates)
            yield anchored[0] + anchored[anchoring.places.spread.start] * location.mean[:, None]
        else:
            yield Distribution(at, rows, location).quantity(which, scores)
