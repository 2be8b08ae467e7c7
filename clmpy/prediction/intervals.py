"""Confidence limits that stay within a quantity's range."""

from typing import Any

import numpy as np

from clmpy.numerics.arrays import Floats, Indices
from clmpy.prediction.probabilities import score_mix
from clmpy.prediction.tangents import Linearised

SHARES = np.array([-1, -0.7, -0.35, 0.35, 0.7, 1])


def limits(
    at: Linearised,
    which: str,
    scores: Any,
    value: Floats,
    tangents: Floats,
    extra_variance: Floats | float,
    z: float,
) -> tuple[Floats, Floats, Floats]:
    """Give standard errors and limits: on the logit scale, unless the value is latent.

    What the data do not determine has no standard error, and limits that span its whole range.
    """
    error = np.sqrt(at.variance(tangents) + extra_variance)
    if which == "latent":
        free = at.undetermined(tangents, at.unit)
        lower, upper = value - z * error, value + z * error
        low, high = -np.inf, np.inf
    else:
        low, high = (scores.min(), scores.max()) if which == "mean" else (0.0, 1.0)
        below, above = np.maximum(value - low, 0), np.maximum(high - value, 0)
        slope = below * above / (high - low)
        free = at.undetermined(tangents, slope)
        with np.errstate(all="ignore"):
            odds = np.exp(-z * error / slope)
            lower = np.where(slope > 0, below * odds / (below * odds + above), below / (high - low))
            upper = np.where(slope > 0, below / (below + above * odds), below / (high - low))
        lower, upper = low + (high - low) * lower, low + (high - low) * upper
    return np.where(free, np.nan, error), np.where(free, low, lower), np.where(free, high, upper)


def widened(value: Floats, lower: Floats, upper: Floats, reached: Floats) -> list[Floats]:
    """Add a group's own uncertainty to a probability's limits, on the logit scale.

    A middle level's probability rises and then falls with the location, so its slope says too
    little. `reached` holds its values at the `SHARES` of the location's own interval. The limits
    are its extremes on the ellipse that joins that interval with the parameters'.
    """

    def logit(p: Floats) -> Floats:
        return np.log(p / (1 - p))

    ends, left_over = [], np.sqrt(1 - SHARES**2)[:, None, None]
    with np.errstate(all="ignore"):
        centre = logit(value)
        for side, limit in [(-1, lower), (1, upper)]:
            own, rest = side * (logit(reached) - centre), np.abs(logit(limit) - centre)
            straight = np.hypot(own.max(axis=0).clip(0), rest)  # exact where the logit is linear
            reach = np.fmax(straight, (own + left_over * rest).max(axis=0))
            ends.append(
                np.where(np.isfinite(centre), 1 / (1 + np.exp(-centre - side * reach)), limit)
            )
    return ends


def band_variance(
    at: Linearised, by_cut: Floats, which: str, scores: Any, levels: Indices | None = None
) -> Floats | float:
    """Give the variance due to the cut-points' own noise, where they are too many for tangents."""
    if at.band is None:
        return 0.0
    size = at.band.diagonal.size
    cut = (at.cut_index[slice(None) if levels is None else levels] - 1).clip(0, size - 1)
    if which == "mean":
        weights = np.array([np.bincount(cut, line, size) for line in by_cut * score_mix(scores)]).T
        return (weights * at.band.solve(weights)).sum(axis=0)[:, None]
    inverse = at.band.inverse_band()
    own = by_cut**2 * inverse.diagonal[cut]
    if which == "cumprob":
        return own
    shared = np.where(np.diff(cut), inverse.beside[cut[1:] - 1], inverse.diagonal[cut[1:]])
    own[:, 1:] = own[:, 1:] + own[:, :-1] - 2 * by_cut[:, 1:] * by_cut[:, :-1] * shared
    return np.maximum(own, 0)
