"""Residuals that are continuous, though the answers are not."""

from typing import Any

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.errors import ClmError, check_choice
from clmpy.links import Probit
from clmpy.prediction.predictor import Linearised, LinearPredictor, RandomMode
from clmpy.prediction.probabilities import inverse_scale, observed_bounds
from clmpy.resampling.answers import MAX_ANSWERS, answer_counts, generator


def residuals(analysis: Analysis, kind: str, seed: Any) -> pd.Series:
    """Draw each answer's place within its own slice of the fitted distribution."""
    check_choice("kind", kind, ["surrogate", "quantile", "uniform"])
    fit, rows, seen = analysis.fit, analysis.design.rows, analysis.design.observations
    counts = answer_counts(analysis, "A residual")
    if counts.sum() > MAX_ANSWERS:
        raise ClmError(f"Each answer gets a residual, and the limit is {MAX_ANSWERS:,}.")
    at = Linearised.of(fit, tangents=False)
    bounds = observed_bounds(at, rows, LinearPredictor(at, RandomMode("conditional"))(rows))
    precision = inverse_scale(at, rows)
    ends = fit.link.cdf(bounds if precision is None else bounds * precision)
    if rate := fit.model.family.guessing_at(at.free.value):
        levels_below = np.array([rows.level + 1, rows.level])
        ends = (1 - rate) * ends + rate * levels_below / fit.n_levels
    upper, lower = (ends if seen.row_of is None else ends[:, seen.row_of]).repeat(counts, axis=1)
    share = (lower + (upper - lower) * generator(seed).random(upper.size)).clip(1e-300, 1 - 1e-16)
    values = (
        share if kind == "uniform" else (Probit() if kind == "quantile" else fit.link).ppf(share)
    )
    return pd.Series(values, seen.sample.index.repeat(counts), name=f"{kind} residual")
