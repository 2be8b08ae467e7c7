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


def short(value: object) -> str:
    """Write a level for a tick or a legend, without a fraction's endless digits."""
    return text(f"{value:.6g}" if isinstance(value, float) else value)


def name_ticks(axis: Any, names: Sequence[object]) -> None:
    """Label the places 0, 1, ... along x; slanted if they are crowded, and thinned if many."""
    inches = axis.get_position().width * axis.figure.get_figwidth()
    step = math.ceil(len(names) / max(12, 5 * inches))
    labels = [short(name) for name in names[::step]]
    crowded = len(labels) * (1 + max(map(len, labels))) > 12 * inches
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axis.set_xticks(range(0, len(names), step), labels, **slant)
    axis.set_xlim(-0.6, len(names) - 0.4)


def legend(axes: list[Any], entries: Mapping[Any, Any], title: object, outside: bool) -> None:
    """Name the artists, beside a figure of our own or else within the caller's last axes."""
    blanks = ["-"] * len(entries)  # matplotlib may skip a label that starts with an underscore
    owner, place = axes[-1], "best"
    if outside:
        owner, place = axes[0].figure, "outside right upper"
        owner.set_figwidth(owner.get_figwidth() + 0.9)
    box = owner.legend([*entries.values()], blanks, title=text(title), loc=place, frameon=False)
    for label, name in zip(box.get_texts(), entries, strict=True):
        label.set_text(short(name))


def caption(axes: list[Any], notes: Sequence[str], own_figure: bool) -> None:
    """Write notes below a figure of our own, or else below the first of the caller's axes."""
    if not notes:
        return
    axis, style = axes[0], {"fontsize": 8, "color": MUTED, "ha": "left"}
    inches = axis.figure.get_figwidth() * (1 if own_figure else axis.get_position().width)
    lines = text(textwrap.fill(" ".join(notes), max(20, int(16 * inches))))
    if own_figure:
        axis.figure.supxlabel(lines, x=0.01, **style)
    else:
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
