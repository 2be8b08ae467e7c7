"""Predictions along a predictor."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clmpy.effects import means
from clmpy.effects.inputs import (
    chosen_values,
    column_names,
    derived_factors,
    input_columns,
    sample_weights,
)
from clmpy.plots.columns import analysis_of, is_continuous, quantile_levels, quartiles
from clmpy.prediction.outcomes import PROBABILITIES
from clmpy.report.drawing import MOST_LEVELS
from clmpy.results.results import Result

_CURVE_POINTS = 80


def probabilities(
    fit: Result,
    x: str,
    by: str | Sequence[str] | None = None,
    at: Mapping[str, Any] | None = None,
    *,
    cumulative: bool = False,
    ax: Any = None,
    **options: Any,
) -> Any:
    """Draw each level's probability along a predictor, with pointwise confidence limits.

    A continuous predictor gets curves over its range, and any other gets bars; more than 48 in a
    panel are stacked, without limits. The remaining predictors are averaged over, as in
    `marginal_means`. With more than 12 levels, cumulative probabilities are drawn for the levels at
    the deciles.

    Parameters
    ----------
    fit : CLMResult or CLMMResult
    x : str
        The predictor.
    by : str or list of str, optional
        Predictors with a panel for each level; a continuous one has its quartiles.
    at : dict, optional
        Values for some columns, such as ``{"dose": [1, 2]}``.
    cumulative : bool
        Draw the probability of each level or an earlier one.
    ax : Axes or array of Axes, optional
    **options
        `weights`, `random` and `alpha`, as in the fit's `marginal_means`.

    Returns
    -------
    Axes or Figure
    """
    return marginal_means(fit, x, by, at, "cumprob" if cumulative else "prob", ax=ax, **options)


def marginal_means(
    fit: Result,
    factors: str | Sequence[str],
    by: str | Sequence[str] | None = None,
    at: Mapping[str, Any] | None = None,
    which: str = "latent",
    *,
    letters: bool | str = False,
    ax: Any = None,
    **options: Any,
) -> Any:
    """Draw marginal means with their intervals, as ``fit.marginal_means(...).plot()`` does.

    A continuous predictor needs no `at`: the first runs over its range, and others take their
    quartiles.

    Parameters
    ----------
    fit : CLMResult or CLMMResult
    factors, by, at, which, **options
        As in the fit's `marginal_means`.
    letters : bool or str
        Sort the cells, and write their letters: Tukey's, or by the adjustment named.
    ax : Axes or array of Axes, optional

    Returns
    -------
    Axes or Figure
    """
    analysis = analysis_of(fit)
    design = analysis.design
    inputs, weights = input_columns(design, slopes=True), sample_weights(design)
    inputs |= derived_factors(design, inputs, slopes=True)
    shown = column_names(design, factors, inputs) + column_names(design, by, inputs)
    values = chosen_values(design, at, inputs)
    for name in shown:
        column: Any = inputs[name]
        if name in values or not is_continuous(column):
            continue
        if name == shown[0]:
            used = column[weights > 0]
            values[name] = np.linspace(used.min(), used.max(), _CURVE_POINTS)
        else:
            values[name] = quartiles(column, weights)
    levels = design.observations.response.levels
    if which in PROBABILITIES and len(levels) > MOST_LEVELS and options.get("level") is None:
        options["level"] = [levels[k] for k in quantile_levels(design, 10)[:-1]]
        which = "cumprob" if which == "prob" else which
    found = means.marginal_means(analysis, factors, by, values, which, **options)
    return found.plot(ax, letters=letters)
