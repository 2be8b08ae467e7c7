"""Checks on the randomised quantile residuals, which are standard normal if the model is right."""

from typing import Any

import numpy as np

from clmpy.design.columns import Column, Factor, as_factor, take
from clmpy.effects.inputs import input_columns, sample_weights
from clmpy.errors import ClmError
from clmpy.numerics.arrays import Floats
from clmpy.numerics.normal import critical_value
from clmpy.plots.columns import analysis_of, is_continuous, row_columns
from clmpy.prediction.predictor import Linearised, LinearPredictor, RandomMode
from clmpy.report import drawing
from clmpy.report.drawing import DISTINCT, INK, MUTED, text
from clmpy.resampling.simulation import frequencies
from clmpy.results.results import Result

_MOST_POINTS, _MOST_PREDICTORS = 3_000, 10
_BINS, _SPAN = 200, 0.6
_TREND = DISTINCT[1]
_FITTED = "Fitted latent value"


def qq(fit: Result, *, seed: Any = None, ax: Any = None) -> Any:
    """Draw the quantile residuals against normal quantiles, with a pointwise 95% band.

    Parameters
    ----------
    fit : CLMResult or CLMMResult
    seed : int or Generator, optional
        The residuals are random, so look at more than one draw.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    return _checks(fit, True, {}, seed, ax)


def residuals(fit: Result, against: Any = None, *, seed: Any = None, ax: Any = None) -> Any:
    """Draw the quantile residuals with their trend, which is flat at zero if the model is right.

    The trend is a local linear smooth with a pointwise 95% band, or for a factor each level's
    mean. It uses every observation, with any sampling weight, though at most 3,000 are drawn.

    Parameters
    ----------
    fit : CLMResult or CLMMResult
    against : str, Series, or list of them, optional
        Predictors or grouping factors by name, or other columns as Series on the data's index.
        By default, the fitted latent value without random effects.
    seed : int or Generator, optional
    ax : Axes or array of Axes, optional

    Returns
    -------
    Axes or Figure
    """
    design = analysis_of(fit).design
    columns = _fitted(fit) if against is None else row_columns(design, against)
    if not columns:
        raise ClmError("against= names no column. Leave it out to use the fitted values.")
    return _checks(fit, False, columns, seed, ax)


def diagnostics(fit: Result, *, seed: Any = None, ax: Any = None) -> Any:
    """Draw `qq`, then `residuals` against the fitted values and the first ten predictors.

    Parameters
    ----------
    fit : CLMResult or CLMMResult
    seed : int or Generator, optional
    ax : array of Axes, optional

    Returns
    -------
    Figure
    """
    inputs = list(input_columns(analysis_of(fit).design, slopes=True).items())
    return _checks(fit, True, _fitted(fit) | dict(inputs[:_MOST_PREDICTORS]), seed, ax)


def _fitted(fit: Result) -> dict[str, Column]:
    """Modes are shrunk, so with them in, even a true model's residuals would rise."""
    at, design = Linearised.of(fit._analysis.fit, tangents=False), fit._analysis.design
    values, row_of = LinearPredictor(at, RandomMode())(design.rows).mean, design.observations.row_of
    return {_FITTED: values if row_of is None else values[row_of]}


def _checks(fit: Result, normal: bool, columns: dict[str, Column], seed: Any, ax: Any) -> Any:
    analysis = analysis_of(fit)
    counts, values = frequencies(analysis, "A residual"), fit.residuals("quantile", seed).to_numpy()
    row = np.arange(counts.size).repeat(counts)
    weights = sample_weights(analysis.design)[row] / counts[row]  # ones, but for sampling weights
    axes = drawing.panels(normal + len(columns), ax, sharey=True)
    if normal:
        _draw_qq(axes[0], values, weights)
    for axis, (name, column) in zip(axes[normal:], columns.items(), strict=True):
        _draw_trend(axis, take(column, row), values, weights, as_levels=name != _FITTED)
        axis.set_xlabel(text(name))
    drawing.label_left(axes, "Quantile residual")
    if analysis.survey:
        note = "Weighted by the sampling weights. The bands do not allow for clusters or strata."
        drawing.caption(axes, [note], ax is None)
    return drawing.drawn(axes)


def _draw_qq(axis: Any, values: Floats, weights: Floats) -> None:
    """Draw weighted quantiles, as many as the effective sample size (Kish 1965)."""
    from scipy.special import betaincinv, ndtr, ndtri  # on use: importing it slows every start

    n, order = round(weights.sum() ** 2 / (weights @ weights)), np.argsort(values)
    rank = np.arange(1, n + 1)
    if n > _MOST_POINTS:  # evenly along the axis, which keeps every point of the tails
        rank = np.unique(np.ceil(n * ndtr(np.linspace(-7, 7, _MOST_POINTS)))).astype(np.int64)
    expected = ndtri((rank - 0.5) / n)
    lower, upper = (ndtri(betaincinv(rank, n + 1 - rank, p)) for p in (0.025, 0.975))
    axis.fill_between(expected, lower, upper, color=MUTED, alpha=0.18, lw=0)
    axis.axline((0, 0), slope=1, color=MUTED, lw=0.8)
    places = np.searchsorted(weights[order].cumsum(), weights.sum() * (rank - 0.5) / n)
    axis.plot(expected, values[order[places]], "o", color=INK, ms=3, mew=0)
    axis.set_xlabel("Normal quantile")


def _draw_trend(axis: Any, column: Any, values: Floats, weights: Floats, as_levels: bool) -> None:
    rng, z = np.random.default_rng(0), critical_value(0.05)  # only to thin and to jitter
    shown = rng.choice(values.size, min(values.size, _MOST_POINTS), replace=False)
    if is_continuous(column):
        x = column[shown]
        grid, trend, error = _smooth(column, values, weights)
        axis.fill_between(
            grid, trend - z * error, trend + z * error, color=_TREND, alpha=0.25, lw=0, zorder=3
        )
        axis.plot(grid, trend, color=_TREND, lw=1.8, zorder=3)
    else:
        factor: Factor = as_factor(column).compact()
        sizes, means, variances = _means(factor.codes, values, weights)
        places = np.arange(sizes.size) if as_levels else np.array(factor.levels, dtype=float)
        spread = 0.2 if as_levels else 0.02 * (np.ptp(places) or 1)
        x = places[factor.codes[shown]] + rng.uniform(-spread, spread, shown.size)
        half_width = z * variances**0.5
        size = float(np.clip(30 / sizes.size**0.5, 1, 5))
        axis.vlines(
            places, means - half_width, means + half_width, color=_TREND, lw=size / 3, zorder=3
        )
        axis.plot(places, means, "o", color=_TREND, ms=size, zorder=3)
        if as_levels:
            drawing.name_ticks(axis, factor.levels)
    faint = float(np.clip(9 / shown.size**0.5, 0.15, 0.6))
    axis.plot(x, values[shown], "o", color=INK, ms=3, mew=0, alpha=faint)
    axis.axhline(0, color=MUTED, lw=0.8)


def _means(codes: Any, y: Floats, weights: Floats) -> tuple[Floats, Floats, Floats]:
    """Return each used code's weight, mean of y, and that mean's variance if y's is one."""
    sums = np.array([np.bincount(codes, weights * v) for v in (1, y, weights)])
    sizes, totals, squares = sums[:, sums[0] > 0]
    return sizes, totals / sizes, squares / sizes**2


def _smooth(x: Floats, y: Floats, row_weights: Floats) -> tuple[Floats, Floats, Floats]:
    """Fit local lines with tricube weights to the means of narrow bins; y has variance one."""
    edges = np.quantile(x, np.linspace(0, 1, _BINS + 1)[1:-1])
    # Tied values get a bin to themselves.
    bins = np.searchsorted(edges, x) + np.searchsorted(edges, x, side="right")
    sizes, means, variances = _means(bins, y, row_weights)
    centres = _means(bins, x, row_weights)[1]
    grid = np.linspace(centres[0], centres[-1], 100)
    gaps = centres - grid[:, None]  # (grid, bins)
    half_width = 1.01 * np.quantile(np.abs(gaps), _SPAN, axis=1, keepdims=True)
    weights = sizes * (1 - np.minimum(np.abs(gaps) / half_width, 1) ** 3) ** 3
    weights /= weights.sum(axis=1, keepdims=True)
    offset = (weights * gaps).sum(axis=1, keepdims=True)
    variance = (weights * (gaps - offset) ** 2).sum(axis=1, keepdims=True)
    smoother = weights * (1 - offset * (gaps - offset) / (variance + 1e-9 * half_width**2))
    return grid, smoother @ means, np.sqrt(smoother**2 @ variances)
