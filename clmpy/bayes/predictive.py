"""Posterior predictions: the fits' own probability function, run on every draw."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from clmpy.bayes.sampling import Draws
from clmpy.bayes.summaries import COLUMNS, described
from clmpy.errors import check_choice
from clmpy.inference.anchoring.anchors import Anchoring
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats, Mask
from clmpy.prediction.predict import BATCH_CELLS, by_row, long_table, rows_to_predict
from clmpy.prediction.predictor import Linearised, LinearPredictor, RandomMode
from clmpy.prediction.probabilities import Distribution

_HELD = 10_000_000  # draws × rows × levels in memory, for each thread


def predict_hdi(
    anchoring: Anchoring, draws: Draws, data: Any, which: str, alpha: float, mode: RandomMode
) -> pd.DataFrame:
    """Give posterior means, sds and HDIs, in the shape of `predict_ci`."""
    check_choice("which", which, ["prob", "cumprob", "mean", "latent"])
    analysis = anchoring.analysis
    levels = analysis.design.observations.response.levels
    encoded = rows_to_predict(analysis, data, mode, which)

    def compute(part: slice) -> tuple[Floats, Mask]:
        rows = encoded.rows.take(part)
        values = np.array(list(predictions(anchoring, draws, rows, which, mode)))
        return described(values, alpha), np.zeros(len(rows), dtype=bool)

    width = max(1, len(levels) * len(draws.x) * BATCH_CELLS // _HELD)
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
