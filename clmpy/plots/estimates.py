"""Coefficients and random effects with their intervals, and the likelihood around them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from clmpy.errors import ClmError, check_choice
from clmpy.inference.estimates import Ratio
from clmpy.numerics.normal import critical_value
from clmpy.plots.columns import analyses_of, analysis_of, require_fit
from clmpy.pooling.results import PooledResult
from clmpy.report import drawing
from clmpy.report.drawing import DISTINCT, INK, MUTED, short, text
from clmpy.results.labels import labelled, printed_names
from clmpy.results.results import CLMMResult, Result

_MOST_NAMED = 120  # coefficients or groups
_ROOMY_GROUPS, _LEAST_ROW = 40, 0.08  # more groups get small type, in rows of these inches or more
_ROLES = {"location": "o", "nominal": "s", "scale": "D"}


def coefficients(
    fit: Result | PooledResult,
    params: str | Sequence[str] | None = None,
    *,
    exponentiate: bool = False,
    labels: Mapping[str, str] | None = None,
    alpha: float = 0.05,
    ax: Any = None,
) -> Any:
    """Draw the location, nominal and scale effects with Wald intervals, as a forest plot.

    An effect with no interval is not drawn, and its row says why.

    Parameters
    ----------
    fit : CLMResult, CLMMResult or PooledResult
    params : str or list of str, optional
        The effects to draw, in this order. By default, all.
    exponentiate, labels, alpha
        As in `summary`. Ratios get a logarithmic axis.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    analysis = analyses_of(fit)[0]
    printed = pd.Series(printed_names(analysis, labels), analysis.parameters.names)
    table = fit.tidy(exponentiate, alpha).assign(name=printed)
    table = table[table["role"].isin(_ROLES)]
    if params is not None:
        names = list(params) if pd.api.types.is_list_like(params) else [params]
        for name in names:
            check_choice("params", name, table.index)
        table = table.loc[names]
    if table.empty:
        raise ClmError("There are no location, nominal or scale effects to draw.")
    (axis,) = axes = drawing.panels(1, ax)
    named, artists = len(table) <= _MOST_NAMED, {}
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
    rows = [*map(drawing.wrapped, table["name"])] if named else []
    drawing.name_rows(axis, rows)
    axis.set_ylim(len(table) - 0.4, -0.6)
    what = "Estimate"
    if exponentiate:
        _ratio_axis(axis)
        ratio = Ratio.of(analysis)
        what = f"{ratio.qualifier}{ratio.kind} ratio".capitalize()
        what += ratio.unusual_event
        what += ", or ratio of sds" if "scale" in artists else ""
    axis.set_xlabel(drawing.wrapped(f"{what} ({100 * (1 - alpha):g}% interval)", 28))
    if ax is None:
        axis.figure.set_size_inches(5.6, 1.1 + drawing.rows_height(rows) if named else 6)
    if len(artists) > 1:
        drawing.legend_above(axes, artists, "", ax is None)
    return axis


def random_effects(
    fit: Result, group: str | None = None, *, alpha: float = 0.05, ax: Any = None
) -> Any:
    """Draw the conditional modes in order, with their intervals, as a caterpillar plot.

    Each effect of each grouping factor has a panel. Up to 120 groups are named; on your own axes,
    more than 40 need 0.08 inches of height each.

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
    analysis = analysis_of(fit)
    if not isinstance(fit, CLMMResult):
        raise ClmError("This fit has no random effects. They come from clmm.")
    table, z = fit.ranef(), critical_value(alpha)
    if group is not None:
        check_choice("group", group, table["group"].unique())
        table = table[table["group"] == group]
    effects = list(table.groupby(["group", "term"], sort=False))
    terms: dict[Any, Any] = dict(
        zip(analysis.design.effects, labelled(analysis).design.effects, strict=True)
    )
    rows = max((len(own) for _, own in effects if len(own) <= _MOST_NAMED), default=0)
    height = max(3.2, 1 + min(0.18 * rows, max(7.2, _LEAST_ROW * rows)))
    axes = drawing.panels(len(effects), ax, (3.4, height))
    if ax is None and len(axes) == 1:
        axes[0].figure.set_size_inches(4.8, height)
    for axis, ((name, term), own) in zip(axes, effects, strict=True):
        own = own.sort_values("estimate", kind="stable")
        y, mode, half_width = np.arange(1, len(own) + 1), own["estimate"], z * own["std_error"]
        inches = (
            axis.get_position().height * axis.figure.get_figheight()
            if ax is not None
            else height - 1
        )
        roomy, pitch = len(own) <= _ROOMY_GROUPS, inches / len(own)
        if named := roomy or (len(own) <= _MOST_NAMED and pitch > 0.75 * _LEAST_ROW):
            axis.hlines(
                y, mode - half_width, mode + half_width, color=INK, lw=1.2 if roomy else 0.8
            )
            size = "small" if roomy else float(np.clip(72 * pitch, 5.5, 8))
            axis.set_yticks(y, [*map(short, own["level"])], size=size)
            axis.set_ylim(0, len(own) + 1)
        else:
            faint = {"lw": 0.6, "color": "#9CC7E0", "rasterized": len(own) > 1000}
            axis.hlines(y, mode - half_width, mode + half_width, **faint)
        axis.plot(mode, y, "o" if named else "-", color=INK, ms=4.5 if roomy else 2.5)
        axis.axvline(0, color=MUTED, lw=0.8, ls=":")
        axis.set_xlabel(drawing.wrapped(f"Random effect: {terms[name, term].term}", 28))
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
    steps = (1, 2, 5) if decades < 1.8 else (1, 3) if decades < 3 else (1,)
    locator = ticker.LogLocator(subs=steps) if decades > 0.8 else ticker.MaxNLocator(6)
    axis.xaxis.set_major_locator(locator)
    axis.xaxis.set_major_formatter("{x:g}")
    axis.xaxis.set_minor_locator(ticker.NullLocator())
