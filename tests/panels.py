"""Simulated panels of ratings, and their fits restated for the oracles."""

from dataclasses import replace

import numpy as np
import pandas as pd

from tests import oracles


def panel(groups=20, size=10, sd=(1.0, 0.0), cor=0.0, df=None, guessing=0.0, seed=1):
    """Ratings `y` from 1 to 4, with an intercept and a slope of `x` for each group `g`.

    `f` is a factor and `b` its dummy; `h` is crossed with `g`, and `g` is nested in `site`.
    """
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(groups), size)
    x, b = 0.5 + rng.normal(size=g.size), rng.integers(0, 2, g.size).astype(float)
    h, effects = rng.integers(0, 6, g.size), rng.normal(size=(groups, 2))
    effects[:, 1] = cor * effects[:, 0] + np.sqrt(1 - cor**2) * effects[:, 1]
    effects *= sd
    error = rng.logistic(size=g.size) if df is None else rng.standard_t(df, g.size)
    y = 1 + np.digitize(1.5 * x + b + effects[g, 0] + effects[g, 1] * x + error, [-0.5, 1, 2.5])
    y = np.where(rng.random(g.size) < guessing, rng.integers(1, 5, g.size), y)
    columns = {"y": y, "x": x, "b": b, "f": np.where(b, "b", "a"), "g": g, "h": h, "site": g // 3}
    return pd.DataFrame(columns)


def oracle_of(fit, answers, **options):
    """The oracle's model for a fit's own rows, given the answers as numbers from 1."""
    designs = {part: table.to_numpy() for part, table in fit.model_matrices().items()}
    return oracles.Model(np.asarray(answers, dtype=int) - 1, len(fit.levels), **designs, **options)


def rows_of(model, rows):
    """The oracle's model for some of its rows."""
    arrays = ["y", "location", "scale", "nominal", "weights", "offset", "scale_offset"]
    return replace(model, **{name: getattr(model, name)[rows] for name in arrays})


def covariance_of(sd_first, sd_second, cor):
    shared = sd_first * sd_second * cor
    return np.array([[sd_first**2, shared], [shared, sd_second**2]])


def full_covariance(fit):
    """The covariance of all parameters, in the order of `tidy()`."""
    analysis = fit._analysis
    order = analysis.parameters.order
    return analysis.fit.reported_covariance.times(np.eye(order.size))[np.ix_(order, order)]
