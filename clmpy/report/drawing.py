"""What all figures share: matplotlib on demand, colours, panels, and labels that stay text."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clmpy.errors import ClmError

INK, MUTED = "#0072B2", "#767676"
# Okabe and Ito's colours, which people with colour blindness can tell apart.
DISTINCT = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MOST_LEVELS = 12  # that colours can tell apart
COLUMN_WIDTH = 3.4  # inches, in a journal
_LABEL_WIDTH = 22  # characters


def pyplot() -> Any:
    """Import matplotlib, or explain how to install it."""
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError(
            'Plots need matplotlib. In the clmpy folder: pip install ".[plot]"'
        ) from None
    return pyplot


def text(label: object) -> str:
    """Keep a caller's label from being typeset as mathematics."""
    return str(label).replace("$", r"\$")


def panels(
    count: int, ax: Any = None, size: tuple[float, float] = (3.2, 2.6), **share: bool
) -> list[Any]:
    """Return `count` axes: the caller's, or a new grid."""
    if ax is not None:
        axes = list(np.ravel(ax))
        if len(axes) < count:
            raise ClmError(f"This plot has {count} panels, so ax= needs that many axes.")
        return axes[:count]
    columns = count if count <= 3 else min(4, math.ceil(count**0.5))
    rows = -(-count // columns)
    figsize = (5.6, 3.8) if count == 1 else (size[0] * columns, size[1] * rows)
    _, grid = pyplot().subplots(rows, columns, figsize=figsize, layout="constrained", **share)
    axes = list(np.ravel(grid))
    for spare in axes[count:]:
        spare.remove()
    for axis in axes[:count]:
        axis.spines[["top", "right"]].set_visible(False)
    return axes[:count]


def ordered_colours(count: int) -> list[Any]:
    """Return colours from dark to light, whose order survives colour blindness and grey print."""
    return list(pyplot().get_cmap("viridis")(np.linspace(0.05, 0.88, count)))


def diverging_colours(count: int) -> list[Any]:
    """Return colours from red through grey to blue, for a scale with two poles."""
    colours = list(pyplot().get_cmap("RdBu")(np.linspace(0.1, 0.9, count)))
    if count % 2:  # the map's centre is too near white
        colours[count // 2] = np.array([0.85, 0.85, 0.85, 1])
    return colours


def short(value: object) -> str:
    """Write a level for a tick or a legend, without a fraction's endless digits."""
    return text(f"{value:.6g}" if isinstance(value, float) else value)


def wrapped(name: object, width: int = _LABEL_WIDTH) -> str:
    """Write a name on lines short enough to leave room for the data at a column's width."""
    lines = short(name).splitlines()
    return "\n".join(textwrap.fill(line, width, break_long_words=False) for line in lines)


def rows_height(labels: Sequence[str]) -> float:
    """Return the inches that evenly spaced rows need for these labels."""
    return len(labels) * (0.1 + 0.125 * max(label.count("\n") + 1 for label in labels))


def name_rows(axis: Any, labels: Sequence[str]) -> None:
    """Label the places 0, 1, ... from the top down."""
    axis.set_yticks(range(len(labels)), labels, size="small", linespacing=1)
    axis.set_ylim(len(labels) - 0.4, -0.6)


def name_ticks(axis: Any, names: Sequence[object]) -> None:
    """Label the places 0, 1, ... along x; wrapped if few, slanted if crowded, thinned if many."""
    inches = axis.get_position().width * axis.figure.get_figwidth()
    step = math.ceil(len(names) / max(12, 5 * inches))
    labels = [wrapped(name, 12) if len(names) <= 3 else short(name) for name in names[::step]]
    longest = max(len(line) for label in labels for line in label.split("\n"))
    crowded = len(labels) * (1 + longest) > 12 * inches
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axis.set_xticks(range(0, len(names), step), labels, **slant)
    axis.set_xlim(-0.6, len(names) - 0.4)


def legend(axes: list[Any], entries: Mapping[Any, Any], title: object, outside: bool) -> None:
    """Name the artists, beside a figure of our own or else within the caller's last axes."""
    owner, place = axes[-1], "best"
    if outside:
        owner, place = axes[0].figure, "outside right upper"
        owner.set_figwidth(owner.get_figwidth() + 0.9)
    _legend(owner, entries, title, loc=place)


def legend_above(axes: list[Any], entries: Mapping[Any, Any], title: object, own: bool) -> None:
    """Name the artists above the axes, in rows that fit a column's width."""
    figure, widths = axes[-1].figure, [0.28 + 0.066 * len(short(name)) for name in entries]
    inches = COLUMN_WIDTH if len(axes) == 1 else figure.get_figwidth()
    columns = len(entries)
    while columns > 1 and sum(map(max, np.array_split(widths, columns))) > inches:
        columns -= 1
    style: dict[str, Any] = {"ncols": columns, "fontsize": "small"}
    style |= {"handlelength": 0.9, "handletextpad": 0.4, "columnspacing": 0.9, "borderpad": 0}
    if own:
        _legend(figure, entries, title, loc="outside upper center", **style)
    else:
        anchor = (1, 1.08 if axes[-1].get_title() else 1)
        _legend(axes[-1], entries, title, loc="lower right", bbox_to_anchor=anchor, **style)


def _legend(owner: Any, entries: Mapping[Any, Any], title: object, **style: Any) -> None:
    blanks = ["-"] * len(entries)  # matplotlib may skip a label that starts with an underscore
    box = owner.legend([*entries.values()], blanks, title=text(title), frameon=False, **style)
    for label, name in zip(box.get_texts(), entries, strict=True):
        label.set_text(short(name))


def caption(axes: list[Any], notes: Sequence[str], own_figure: bool) -> None:
    """Write notes below a figure of our own, or else below the first of the caller's axes."""
    if not notes:
        return
    axis, style = axes[0], {"fontsize": 8, "color": MUTED, "ha": "left"}
    if own_figure:  # wrapped on drawing, since the figure may yet be resized
        axis.figure.supxlabel(text(" ".join(notes)), x=0.01, wrap=True, **style)
    else:
        inches = axis.figure.get_figwidth() * axis.get_position().width
        lines = text(textwrap.fill(" ".join(notes), max(20, int(11 * inches))))
        below = {"xycoords": ("axes fraction", axis.xaxis.label), "textcoords": "offset points"}
        axis.annotate(lines, (0, 0), (0, -4), va="top", **below, **style)


def label_left(axes: list[Any], label: object) -> None:
    """Name the vertical axis in the first column of panels."""
    for axis in axes:
        place = axis.get_subplotspec()
        if axis is axes[0] or place is None or place.is_first_col():
            axis.set_ylabel(text(label))


def heading(names: Sequence[object], values: Sequence[object]) -> str:
    """Return the title of a cell's panel, on one line if that is short."""
    parts = [f"{text(name)}: {short(value)}" for name, value in zip(names, values, strict=True)]
    return (", " if sum(map(len, parts)) < 32 else "\n").join(parts)


def drawn(axes: list[Any]) -> Any:
    """Return the Axes if there is one, and otherwise the Figure."""
    return axes[0] if len(axes) == 1 else axes[0].figure
