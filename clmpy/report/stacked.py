"""Stacked and diverging bars of the shares of ordered levels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from clmpy.numerics.arrays import Floats
from clmpy.report import drawing
from clmpy.report.drawing import COLUMN_WIDTH, MUTED

_THICKNESS = 0.72
_LEAST_LABELLED = 0.07  # of the axis: room for two digits at a column's width
_MOST_JOINED = 3  # bars


def draw_stacked(
    shares: Floats,
    groups: Sequence[object],
    levels: Sequence[object],
    response: str,
    titles: Sequence[str],
    diverging: bool,
    ax: Any,
) -> list[Any]:
    """Draw (panels, groups, levels) shares as horizontal bars, and return the axes."""
    names = [*map(drawing.wrapped, groups)]
    height = 1.6 + max(drawing.rows_height(names), 0.9)
    axes = drawing.panels(len(shares), ax, (COLUMN_WIDTH, height), sharex=True, sharey=True)
    if ax is None and len(axes) == 1:
        axes[0].figure.set_figheight(height)
    count = len(levels)
    edges = 100 * np.insert(shares.cumsum(axis=2), 0, 0, axis=2)
    if diverging:  # zero is the middle cut-point, or the centre of the middle level
        edges -= edges[..., [count // 2, (count + 1) // 2]].mean(axis=2, keepdims=True)
    low, high = np.nanmin(edges), np.nanmax(edges)
    colours = (drawing.diverging_colours if diverging else drawing.ordered_colours)(count)
    for axis, panel, title in zip(axes, edges, titles, strict=True):
        bars = _bars(axis, panel, colours, _LEAST_LABELLED * (high - low))
        if diverging:
            axis.axvline(0, color="0.15", lw=0.8, zorder=0)
            axis.xaxis.set_major_formatter(lambda x, _: f"{abs(x):g}")
        elif len(groups) <= _MOST_JOINED:
            for y in range(len(groups) - 1):
                gap = [y + _THICKNESS / 2, y + 1 - _THICKNESS / 2]
                axis.plot(panel[y : y + 2, 1:-1], gap, color=MUTED, lw=0.6)
        drawing.name_rows(axis, names)
        axis.set(xlim=(low, high), xlabel="Percent")
        axis.set_title(title, fontsize="medium")
        axis.spines["left"].set_visible(False)
        axis.tick_params(axis="y", length=0)
    drawing.legend_above(axes, dict(zip(levels, bars, strict=True)), response, ax is None)
    return axes


def _bars(axis: Any, edges: Floats, colours: list[Any], least: float) -> list[Any]:
    """Fill between the (groups, levels + 1) edges, and write the widths that have room."""
    y, widths, bars = np.arange(len(edges)), np.diff(edges), []
    style = {"ha": "center", "va": "center_baseline", "size": "x-small"}
    for left, width, colour in zip(edges.T, widths.T, colours, strict=False):
        bars.append(axis.barh(y, width, _THICKNESS, left, color=colour, ec="white", lw=0.4))
        ink = "black" if np.dot(colour[:3], [0.299, 0.587, 0.114]) > 0.5 else "white"  # by luma
        for row in y[width >= least]:
            axis.text(left[row] + width[row] / 2, row, f"{width[row]:.0f}", color=ink, **style)
    for row in y[np.isnan(widths).all(axis=1)]:
        axis.text(0, row, " n.e.", color=MUTED, va="center", size="small")
    return bars
