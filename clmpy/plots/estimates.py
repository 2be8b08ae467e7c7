"""Coefficients and random effects with their intervals, and the likelihood around them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from clmpy.errors import ClmError, check_choice
from clmpy.numerics.normal import critical_value
from clmpy.plots.columns import require_fit
from clmpy.report import drawing
from clmpy.report.drawing import DISTINCT, INK, MUTED, short, text
from clmpy.results.results import CLMMResult, Result

_MOST_NAMED_GROUPS, _MOST_NAMED_COEFFICIENTS = 40, 120
_ROLES = {"location": "o", "nominal": "s", "scale": "D"}


def coefficients(
    fit: Result,
    params: str | Sequence[str] | None = None,
    *,
    exponentiate: bool = False,
    alpha: float = 0.05,
    ax: Any = None,
) -> Any:
    """Draw the location, nominal and scale effects with Wald intervals, as a forest plot.

    An effect with no interval is not drawn, and its row says why.

    Parameters
    ----------
    fit : CLMResult or CLMMResult
    params : str or list of str, optional
        The effects to draw, in this order. By default, all.
    exponentiate, alpha
        As in `tidy`. Ratios get a logarithmic axis.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    require_fit(fit)
    table = fit.tidy(exponentiate, alpha)
    table = table[table["role"].isin(_ROLES)]
    if params is not None:
        names = list(params) if pd.api.types.is_list_like(params) else [params]
        for name in names:
            check_choice("params", name, table.index)
        table = table.loc[names]
    if table.empty:
        raise ClmError("There are no location, nominal or scale effects to draw.")
    (axis,) = axes = drawing.panels(1, ax)
    named, artists = len(table) <= _MOST_NAMED_COEFFICIENTS, {}
    table = table.assign(y=np.arange(len(table)))
    known = np.isfinite(table["upper"] - table["lower"]) & (
        (table["lower"] > 0) | (not exponentiate)
    )
    for (role, marker), colour in zip(_ROLES.items(), DISTINCT, strict=False):
        if len(own := table[known & (table["role"] == role)]):
            axis.hlines(own["y"], own["lower"], own["upper"], color=colour, lw=1.4)
            size = 5.5 if named else 2
            (artists[role],) = axis.plot(own["estimate"], own["y"], marker, color=colour, ms=size)
    for y, note in table.loc[~known & named, ["y", "note"]].to_numpy():
        style = {"va": "center", "color": MUTED, "style": "italic", "backgroundcolor": "white"}
        axis.text(0.03, y, note or "no interval", transform=axis.get_yaxis_transform(), **style)
    axis.axvline(float(exponentiate), color=MUTED, lw=0.8, ls=":")
    axis.set_yticks(table["y"] if named else [], [*map(text, table.index)] if named else [])
    axis.set_ylim(len(table) - 0.4, -0.6)
    what = "Estimate"
    if exponentiate:
        _ratio_axis(axis)
        later = fit._analysis.design.observations.response.later
        what = "Subject-specific odds ratio" if isinstance(fit, CLMMResult) else "Odds ratio"
        what += "" if later == "higher" else f" of a {later} rating"
        what += ", or ratio of sds" if "scale" in artists else ""
    axis.set_xlabel(f"{what} ({100 * (1 - alpha):g}% interval)")
    if ax is None:
        width = 4.4 + 0.08 * max(map(len, table.index)) * named
        axis.figure.set_size_inches(width, 1.1 + 0.26 * len(table) if named else 6)
    if len(artists) > 1:
        drawing.legend(axes, artists, "", outside=ax is None)
    return axis


def random_effects(
    fit: Result, group: str | None = None, *, alpha: float = 0.05, ax: Any = None
) -> Any:
    """Draw the conditional modes in order, with their intervals, as a caterpillar plot.

    Each effect of each grouping factor has a panel. Groups are named if there are 40 or fewer.

    Parameters
    ----------
    fit : CLMMResult
    group : str, optional
        One grouping factor. By default, all.
    alpha : float
        Each interval holds 1 - alpha of the effect's distribution given the data.
    ax : Axes or array of Axes, optional

    Returns
    -------
    Axes or Figure
    """
    require_fit(fit)
    if not isinstance(fit, CLMMResult):
        raise ClmError("This fit has no random effects. They come from clmm.")
    table, z = fit.ranef(), critical_value(alpha)
    if group is not None:
        check_choice("group", group, table["group"].unique())
        table = table[table["group"] == group]
    effects = list(table.groupby(["group", "term"], sort=False))
    rows = max((len(own) for _, own in effects if len(own) <= _MOST_NAMED_GROUPS), default=0)
    height = max(3.2, 1 + 0.18 * rows)
    axes = drawing.panels(len(effects), ax, (3.4, height))
    if ax is None and len(axes) == 1:
        axes[0].figure.set_size_inches(4.8, height)
    for axis, ((name, term), own) in zip(axes, effects, strict=True):
        own = own.sort_values("estimate", kind="stable")
        y, mode, half_width = np.arange(1, len(own) + 1), own["estimate"], z * own["std_error"]
        if named := len(own) <= _MOST_NAMED_GROUPS:
            axis.hlines(y, mode - half_width, mode + half_width, color=INK, lw=1.2)
            axis.set_yticks(y, [*map(short, own["level"])])
        else:
            faint = {"lw": 0.6, "color": "#9CC7E0", "rasterized": len(own) > 1000}
            axis.hlines(y, mode - half_width, mode + half_width, **faint)
        axis.plot(mode, y, "o" if named else "-", color=INK, ms=4.5)
        axis.axvline(0, color=MUTED, lw=0.8, ls=":")
        axis.set_xlabel(text(f"Random effect: {term}"))
        axis.set_ylabel(text(name if named else f"{name}, by rank"))
        if not half_width.any():
            axis.set_title("The variance is estimated as zero", fontsize="medium")
    return drawing.drawn(axes)


def profiles(fit: Result, params: str | Sequence[str] | None = None, *, ax: Any = None) -> Any:
    """Draw each parameter's profile likelihood, with the heights of the 95% and 99% intervals.

    Parameters
    ----------
    fit : CLMResult or CLMMResult
    params : str or list of str, optional
        As in `profile`.
    ax : Axes or array of Axes, optional

    Returns
    -------
    Axes or Figure
    """
    require_fit(fit)
    return fit.profile(params).plot(ax)


def slices(fit: Result, params: str | Sequence[str] | None = None, *, ax: Any = None) -> Any:
    """Draw the log-likelihood along each parameter, with its quadratic approximation dashed.

    Parameters
    ----------
    fit : CLMResult or CLMMResult
    params : str or list of str, optional
        As in `slice`.
    ax : Axes or array of Axes, optional

    Returns
    -------
    Axes or Figure
    """
    require_fit(fit)
    return fit.slice(params).plot(ax)


def _ratio_axis(axis: Any) -> None:
    """Make the axis logarithmic, with ticks that read as plain numbers."""
    from matplotlib import ticker

    axis.set_xscale("log")
    decades = np.ptp(np.log10(axis.get_xlim()))
    steps = (1, 2, 5) if decades < 3 else (1,)
    locator = ticker.LogLocator(subs=steps) if decades > 0.8 else ticker.MaxNLocator(6)
    axis.xaxis.set_major_locator(locator)
    axis.xaxis.set_major_formatter("{x:g}")
    axis.xaxis.set_minor_locator(ticker.NullLocator())
