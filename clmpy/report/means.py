"""The figure of marginal means."""

from typing import Any

import numpy as np
import pandas as pd

from clmpy.errors import ClmError
from clmpy.numerics.arrays import Floats
from clmpy.report import drawing
from clmpy.report.drawing import DISTINCT, MOST_LEVELS, MUTED, text

_MAX_PANELS = 24
_MAX_POINTS = 12  # a number with more values than this gets a curve
_MARKERS = "os^DvPX"
_AXIS = {
    "latent": "Latent {}",
    "prob": "Probability",
    "cumprob": "Cumulative probability",
    "mean": "Mean {}",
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
    if which in ("prob", "cumprob"):  # (panels, series, 3, places)
        chosen = _spread_levels(figures[:, :, 0])
        figures, series = figures[:, chosen], table["level"].cat.categories[chosen].tolist()
        title = f"{response} {up_to}" if which == "cumprob" else response
        colours = drawing.ordered_colours(len(series))
    else:
        coloured = bool(others) and len(values[others[0]]) <= len(DISTINCT)
        title, series = (others[0], values[others.pop(0)]) if coloured else ("", [""])
        figures, colours = figures.reshape(-1, len(series), 3, len(places)), list(DISTINCT)
    if len(figures) > _MAX_PANELS:
        raise ClmError(
            f"That plot would have {len(figures)} panels; the limit is {_MAX_PANELS}. Put the "
            "factor with the most levels first, or choose some levels with at=."
        )
    curves = cells[along].dtype.kind in "fi" and len(places) > _MAX_POINTS
    width = 3.2 if curves else float(np.clip(0.14 * len(places) * (len(series) + 1), 3.2, 11))
    axes = drawing.panels(len(figures), ax, (width, 2.9), sharey=True)
    if ax is None and len(axes) == 1:
        axes[0].figure.set_figwidth(max(width, 5.2))
    keys = cells[others].iloc[:: len(cells) // len(figures)].astype(object).to_numpy()
    for axis, panel, key in zip(axes, figures, keys, strict=True):
        if curves:
            artists = _curves(axis, np.array(places), panel, colours)
        else:
            artists = _dodged(axis, panel, colours, bars=which == "prob")
            drawing.name_ticks(axis, places)
        axis.set_xlabel(text(along))
        axis.set_title(drawing.heading(others, key), fontsize="medium")
    for axis in axes if which in ("prob", "cumprob") else []:
        axis.set_ylim(0, 1.02 if which == "cumprob" else None)
    drawing.label_left(axes, _AXIS[which].format(response))
    if title:
        drawing.legend(axes, dict(zip(series, artists, strict=True)), title, outside=ax is None)
    drawing.caption(axes, notes, own_figure=ax is None)
    return drawing.drawn(axes)


def _spread_levels(cumulative: Floats) -> Any:
    """Choose every level or, of many, those at the deciles. The levels are on the middle axis."""
    count = cumulative.shape[1]
    if count <= MOST_LEVELS:
        return np.arange(count)
    total = np.nansum(cumulative, axis=(0, 2))
    return np.unique(np.searchsorted(total, total[-1] * np.arange(1, 10) / 10))


def _curves(axis: Any, x: Floats, panel: Floats, colours: list[Any]) -> list[Any]:
    order, lines = np.argsort(x), []
    for (estimate, lower, upper), colour in zip(panel[..., order], colours, strict=False):
        axis.fill_between(x[order], lower, upper, color=colour, alpha=0.18, lw=0)
        lines += axis.plot(x[order], estimate, color=colour, lw=1.8)
    if np.isnan(panel[:, 0]).all():
        axis.text(0.5, 0.5, "not estimable", ha="center", color=MUTED, transform=axis.transAxes)
    axis.set_xlim(x.min(), x.max())
    return lines


def _dodged(axis: Any, panel: Floats, colours: list[Any], bars: bool) -> list[Any]:
    count, places, artists = len(panel), np.arange(panel.shape[2]), []
    step = 0.82 / count if bars else min(0.16, 0.7 / count)
    missing = np.isnan(panel[:, 0])
    marked = list(places[missing.all(axis=0)])
    for k, ((estimate, lower, upper), colour) in enumerate(zip(panel, colours, strict=False)):
        x = places + step * (k - (count - 1) / 2)
        if bars:
            artists.append(axis.bar(x, estimate, 0.92 * step, color=colour))
            axis.vlines(x, lower, upper, color="white", lw=2)  # an outline, against dark bars
            axis.vlines(x, lower, upper, color="0.15", lw=1)
        else:
            marker = _MARKERS[k % len(_MARKERS)]
            axis.vlines(x, lower, upper, color=colour, lw=1.4)
            artists += axis.plot(x, estimate, marker, color=colour, ms=5.5)
            if (free := np.isnan(lower) & ~missing[k]).any():  # hollow: undetermined, not certain
                axis.plot(x[free], estimate[free], marker, color=colour, ms=5.5, mfc="white")
        marked += list(x[missing[k] & ~missing.all(axis=0)])
    for x in marked:
        style = {"ha": "center", "color": MUTED, "size": "small"}
        axis.text(x, 0.03, "n.e.", transform=axis.get_xaxis_transform(), **style)
    return artists
