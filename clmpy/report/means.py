"""The figure of marginal means."""

from typing import Any

import numpy as np
import pandas as pd

from clmpy.report.drawing import DISTINCT, drawn, panels, text

_AXIS = {
    "latent": "Latent {}",
    "prob": "Probability",
    "cumprob": "P({} ≤ level)",
    "mean": "Mean {}",
}


def draw_means(
    table: pd.DataFrame, n_factors: int, n_by: int, which: str, response: str, ax: Any
) -> Any:
    """Draw a point and an interval for each cell. The table starts with its factors, then `by`."""
    keys = list(table.columns[: n_factors + n_by])
    (axis,) = axes = panels(1, ax)
    along = table[keys[0]].astype(str)
    ticks = list(dict.fromkeys(along))
    series = list(table.groupby(keys[1:], observed=True, sort=False)) if keys[1:] else [((), table)]
    for k, (name, cells) in enumerate(series):
        x = np.array([ticks.index(v) for v in along[cells.index]]) + 0.1 * k
        spread = [cells["estimate"] - cells["lower"], cells["upper"] - cells["estimate"]]
        label = text(" ".join(map(str, name)))
        axis.errorbar(x, cells["estimate"], spread, fmt="o", color=DISTINCT[k % 7], label=label)
    axis.set_xticks(range(len(ticks)), map(text, ticks))
    axis.set(xlabel=text(keys[0]), ylabel=text(_AXIS[which].format(response)))
    return drawn(axes)
