"""What all figures share: matplotlib on demand, colours, panels, and labels that stay text."""

import math
from typing import Any

import numpy as np

from clmpy.errors import ClmError

INK, MUTED = "#0072B2", "#767676"
# Okabe and Ito's colours, which people with colour blindness can tell apart.
DISTINCT = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")


def pyplot() -> Any:
    """Import matplotlib, or say how to install it."""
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
    """Give `count` axes: the caller's, or a new grid."""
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


def drawn(axes: list[Any]) -> Any:
    """Give the Axes if there is one, and otherwise the Figure."""
    return axes[0] if len(axes) == 1 else axes[0].figure
