"""The figure of marginal means."""

from typing import Any

import numpy as np
import pandas as pd

from clmpy.design.columns import label
from clmpy.errors import ClmError
from clmpy.numerics.arrays import Floats
from clmpy.report import drawing
from clmpy.report.drawing import COLUMN_WIDTH, DISTINCT, INK, MOST_LEVELS, MUTED, text
from clmpy.report.stacked import draw_stacked

_MAX_PANELS = 24
_MAX_POINTS = 12  # a number with more values than this gets a curve
_MAX_BARS = 48  # side by side in a panel; more are stacked
_MAX_ALONG_X = 60  # characters in all the names; more read better down the side
_MAX_NAMED = 100  # cells in a panel
_MARKERS = "os^DvPX"
_BY_LEVEL = ("prob", "cumprob", "exceedance")
_AXIS = {
    "latent": "Latent {}",
    "prob": "Probability",
    "cumprob": "Cumulative probability",
    "exceedance": "Probability",
    "mean": "Mean {}",
    "quantile": "Quantile of {}",
}


def draw_means(
    table: pd.DataFrame,
    cells: pd.DataFrame,
    which: str,
    response: str,
    up_to: str,
    notes: list[str],
    ax: Any,
) -> Any:
    """Draw each cell with its interval. In the table the cells run fastest, then the levels."""
    cells = cells if cells.shape[1] else cells.assign(**{"": "All observations"})
    along, *others = names = list(cells.columns)
    values = {name: cells[name].unique().tolist() for name in names}
    places = values[along]
    # The last axes: estimate, lower and upper, then the first factor.
    figures = table[["estimate", "lower", "upper"]].to_numpy(copy=True)
    figures[table["std_error"].isna().to_numpy(), 1:] = np.nan
    figures = figures.reshape(-1, len(cells) // len(places), len(places), 3).transpose(1, 0, 3, 2)
    if which in _BY_LEVEL or which == "quantile":  # (panels, series, 3, places)
        chosen = _spread_levels(figures[:, :, 0], which)
        outcomes = table.iloc[:: len(cells)]["q" if which == "quantile" else "level"]
        figures, series = figures[:, chosen], outcomes.iloc[chosen].tolist()
        title = {"prob": response, "quantile": "Quantile"}.get(which, f"{response} {up_to}")
        colours = drawing.ordered_colours(len(series))
    else:
        coloured = bool(others) and len(values[others[0]]) <= len(DISTINCT)
        title, series = (others[0], values[others.pop(0)]) if coloured else ("", [""])
        figures, colours = figures.reshape(-1, len(series), 3, len(places)), list(DISTINCT)
    _check_panels(len(figures))
    curves = cells[along].dtype.kind in "fi" and len(places) > _MAX_POINTS
    keys = cells[others].iloc[:: len(cells) // len(figures)].astype(object).to_numpy()
    whole = which == "prob" and not (figures[:, :, 0].sum(axis=1) < 0.99).any()  # not some levels
    if whole and not curves and len(places) * len(series) > _MAX_BARS:
        shares = figures[:, :, 0].swapaxes(1, 2)
        titles = [drawing.heading(others, key) for key in keys]
        axes = draw_stacked(shares, places, series, response, titles, False, ax)
        drawing.label_left(axes, along)
        drawing.caption(axes, notes, own_figure=ax is None)
        return drawing.drawn(axes)
    rows, probability = [*map(drawing.wrapped, places)], which in _BY_LEVEL
    wordy = sum(map(len, rows)) > _MAX_ALONG_X and cells[along].dtype.kind not in "fi"
    if turned := wordy and not probability and len(rows) <= _MAX_NAMED:
        size = (COLUMN_WIDTH, 1.8 + max(drawing.rows_height(rows), 0.1 * len(rows) * len(series)))
    else:
        width = float(np.clip(0.14 * len(places) * (len(series) + 1), 3.2, 11))
        size = (3.2 if curves else width, 2.9)
    axes = drawing.panels(len(figures), ax, size, sharex=turned, sharey=True)
    if ax is None and len(axes) == 1:
        axes[0].figure.set_size_inches(max(size[0], 5.2), max(size[1], 3.8))
    quantity = _axis_label(table, which, response, up_to)
    for axis, panel, key in zip(axes, figures, keys, strict=True):
        if curves:
            artists = _curves(axis, np.array(places), panel, colours)
        elif turned:
            artists = _dodged(axis, panel, colours, bars=False, turned=True)
            drawing.name_rows(axis, rows)
        else:
            artists = _dodged(axis, panel, colours, bars=which == "prob")
            drawing.name_ticks(axis, places)
        axis.set_xlabel(text(quantity if turned else along))
        axis.set_title(drawing.heading(others, key), fontsize="medium")
    for axis in axes if probability else []:
        axis.set_ylim(0, None if which == "prob" else 1.02)
    drawing.label_left(axes, along if turned else quantity)
    if title and _only_outcome(table, which) is None:
        place = drawing.legend if probability else drawing.legend_above
        place(axes, dict(zip(series, artists, strict=True)), title, ax is None)
    drawing.caption(axes, notes, own_figure=ax is None)
    return drawing.drawn(axes)


def draw_letters(
    table: pd.DataFrame,
    cells: pd.DataFrame,
    by: pd.DataFrame,
    which: str,
    response: str,
    up_to: str,
    notes: list[str],
    ax: Any,
) -> Any:
    """Draw the cells from the highest down, with their letters; a panel for each of `by`."""
    names = [", ".join(map(label, cell)) for cell in cells.itertuples(index=False)]
    if len(table) != len(by):
        raise ClmError(
            "Letters need one mean for each cell. Choose one level= or q=, or use which='latent' "
            "or 'mean'."
        )
    if len(names) > _MAX_NAMED:
        raise ClmError(f"Letters are drawn for {_MAX_NAMED} cells at most. Choose some with at=.")
    _check_panels(count := len(table) // len(names))
    labels = [*map(drawing.wrapped, names)]
    height = 1.4 + drawing.rows_height(labels)
    axes = drawing.panels(count, ax, (COLUMN_WIDTH, height), sharex=True)
    if ax is None and count == 1:
        axes[0].figure.set_figheight(height)
    for axis, start in zip(axes, range(0, len(table), len(names)), strict=True):
        own = table.iloc[start : start + len(names)].reset_index(drop=True)
        own, y = own.sort_values("estimate", ascending=False, kind="stable"), np.arange(len(own))
        known = own["std_error"].notna()
        axis.hlines(y[known], own["lower"][known], own["upper"][known], color=INK, lw=1.4)
        axis.plot(own["estimate"].where(known), y, "o", color=INK, ms=5)
        drawing.name_rows(axis, [labels[k] for k in own.index])
        for row, letters in enumerate(own["letters"].where(known, "n.e.")):
            axis.text(1.02, row, letters, va="center", transform=axis.get_yaxis_transform())
        axis.grid(axis="y", color="0.92")
        axis.set(axisbelow=True, xlabel=text(_axis_label(table, which, response, up_to)))
        axis.set_title(
            drawing.heading([*by], by.astype(object).iloc[start].tolist()), size="medium"
        )
    drawing.caption(axes, notes, own_figure=ax is None)
    return drawing.drawn(axes)


def _only_outcome(table: pd.DataFrame, which: str) -> Any:
    """Return the level or the q, if all rows have the same."""
    if which not in (*_BY_LEVEL, "quantile"):
        return None
    outcomes = table["q" if which == "quantile" else "level"].unique().tolist()
    return outcomes[0] if len(outcomes) == 1 else None


def _axis_label(table: pd.DataFrame, which: str, response: str, up_to: str) -> str:
    """Name the quantity, in full where there is one level or q and so no legend."""
    if (only := _only_outcome(table, which)) is None:
        return _AXIS[which].format(response)
    if which == "quantile":
        return f"Median {response}" if only == 0.5 else f"{only:g} quantile of {response}"
    return f"P({response} {'=' if which == 'prob' else up_to} {label(only)})"


def _check_panels(count: int) -> None:
    if count > _MAX_PANELS:
        raise ClmError(
            f"That plot would have {count} panels; the limit is {_MAX_PANELS}. Put the "
            "factor with the most levels first, or choose some levels with at=."
        )


def _spread_levels(estimates: Floats, which: str) -> Any:
    """Choose every level or, of many, those at the deciles. The levels are on the middle axis."""
    count = estimates.shape[1]
    if count <= MOST_LEVELS:
        return np.arange(count)
    if which in ("prob", "quantile"):  # a list of the user's own
        return np.arange(9) * (count - 1) // 8
    total = np.nansum(estimates if which == "cumprob" else 1 - estimates, axis=(0, 2))
    order = np.argsort(total, kind="stable")
    return np.unique(order[total[order].searchsorted(total.max() * np.arange(1, 10) / 10)])


def _curves(axis: Any, x: Floats, panel: Floats, colours: list[Any]) -> list[Any]:
    order, lines = np.argsort(x), []
    for (estimate, lower, upper), colour in zip(panel[..., order], colours, strict=False):
        axis.fill_between(x[order], lower, upper, color=colour, alpha=0.18, lw=0)
        lines += axis.plot(x[order], estimate, color=colour, lw=1.8)
    if np.isnan(panel[:, 0]).all():
        axis.text(0.5, 0.5, "not estimable", ha="center", color=MUTED, transform=axis.transAxes)
    axis.set_xlim(x.min(), x.max())
    return lines


def _dodged(
    axis: Any, panel: Floats, colours: list[Any], bars: bool, turned: bool = False
) -> list[Any]:
    """Draw the series side by side at each place: along x or, if `turned`, down y."""
    count, places, artists = len(panel), np.arange(panel.shape[2]), []
    step = 0.82 / count if bars else min(0.16, 0.7 / count)
    missing = np.isnan(panel[:, 0])
    marked = list(places[missing.all(axis=0)])
    intervals, order = (axis.hlines, -1) if turned else (axis.vlines, 1)
    for k, ((estimate, lower, upper), colour) in enumerate(zip(panel, colours, strict=False)):
        x = places + step * (k - (count - 1) / 2)
        if bars:
            artists.append(axis.bar(x, estimate, 0.92 * step, color=colour))
            intervals(x, lower, upper, color="white", lw=2)  # an outline, against dark bars
            intervals(x, lower, upper, color="0.15", lw=1)
        else:
            points = np.array([x, estimate])[::order]
            style = {"marker": _MARKERS[k % len(_MARKERS)], "color": colour, "ms": 5.5}
            intervals(x, lower, upper, color=colour, lw=1.4)
            artists += axis.plot(*points, ls="-" if count > 1 else "", lw=1, **style)
            if (free := np.isnan(lower) & ~missing[k]).any():  # hollow: undetermined, not certain
                axis.plot(*points[:, free], ls="", mfc="white", **style)
        marked += list(x[missing[k] & ~missing.all(axis=0)])
    edge = axis.get_yaxis_transform() if turned else axis.get_xaxis_transform()
    for x in marked:
        style = {"va" if turned else "ha": "center", "color": MUTED, "size": "small"}
        axis.text(*(x, 0.03)[::order], "n.e.", transform=edge, **style)
    return artists
