"""Perceptual distributions, ROC curves and individual estimates."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from clmpy.errors import ClmError, quote
from clmpy.numerics.arrays import Floats
from clmpy.report.drawing import DISTINCT, INK, MUTED, drawn, label_left, panels, short, text
from clmpy.sensory.estimands import NORMAL

_DASHES = ("-", "--", "-.", (0, (1, 1)), (0, (5, 1, 1, 1, 1, 1)))
_MARKERS = "os^Dv"
_MAX_LABELLED = 30  # respondents
_CHARACTERS_PER_PANEL = 64  # about as many as fit across a full-width panel


class Percept(NamedTuple):
    """A normal distribution of perceptions."""

    label: str
    mean: float
    sd: float


class Diagram(NamedTuple):
    """Distributions on one axis, with the criteria that divide it into response levels."""

    percepts: Sequence[Percept]
    criteria: Floats
    levels: Sequence[str]  # one more than the criteria
    axis_label: str
    title: str = ""


def with_d_prime(axis_label: str, d_prime: float) -> str:
    """Append the estimate to an axis label, with the tick labels' Unicode minus sign."""
    return f"{axis_label} (d′ = {f'{d_prime:z.2f}'.replace('-', '−')})"


def require_finite(percepts: Sequence[Percept]) -> None:
    """Refuse distributions that cannot be drawn."""
    if invalid := [
        p.label for p in percepts if not (np.isfinite([p.mean, p.sd]).all() and p.sd > 0)
    ]:
        raise ClmError(
            f"There is no curve for {quote(invalid)}: an estimate is infinite or undetermined. "
            "The table gives its limits."
        )


def distributions(diagrams: Sequence[Diagram], ax: Any) -> Any:
    """Draw a panel for each diagram, all on one range."""
    percepts = [percept for diagram in diagrams for percept in diagram.percepts]
    require_finite(percepts)
    ends = [p.mean + side * 3.3 * p.sd for p in percepts for side in (-1, 1)]
    ends += [c + side * 0.6 for s in diagrams for c in s.criteria for side in (-1, 1)]
    grid = np.linspace(min(ends), max(ends), 400)
    axes = panels(len(diagrams), ax, (4.2, 3.2), sharey=True)
    for axis, diagram in zip(axes, diagrams, strict=True):
        curves = []
        for percept, colour, dashes in zip(diagram.percepts, cycle(DISTINCT), cycle(_DASHES)):
            density = NORMAL.pdf((grid - percept.mean) / percept.sd) / percept.sd
            curves += axis.plot(grid, density, color=colour, ls=dashes)
            if len(diagram.percepts) <= 2:
                axis.fill_between(grid, density, color=colour, alpha=0.12, lw=0)
        axis.vlines(diagram.criteria, 0, 1, MUTED, ":", lw=1, transform=axis.get_xaxis_transform())
        axis.set(xlim=grid[[0, -1]], ylim=(0, None), xlabel=text(diagram.axis_label))
        axis.set_title(text(diagram.title))
        _name_regions(axis, np.r_[grid[0], diagram.criteria, grid[-1]], diagram.levels)
        if len(curves) > 1:
            labels = [text(percept.label) for percept in diagram.percepts]
            place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 4.5}
            axis.legend(
                curves, labels, ncols=min(len(curves), 3), fontsize="small", frameon=False, **place
            )
    label_left(axes, "Density")
    return drawn(axes)


def _name_regions(axis: Any, edges: Floats, levels: Sequence[str]) -> None:
    """Write each level above its region, vertically if neighbouring labels would overlap."""
    wide = np.flatnonzero(np.diff(edges) > 1e-6)
    centres, names = (edges[wide] + edges[wide + 1]) / 2, [levels[k] for k in wide.tolist()]
    letters = np.array([len(name) for name in names])
    spacing = np.diff(centres) / np.ptp(edges) * _CHARACTERS_PER_PANEL
    vertical = letters.max() > 2 and ((letters[1:] + letters[:-1]) / 2 + 1 > spacing).any()
    top = axis.secondary_xaxis("top")
    top.set_xticks(centres, [*map(text, names)], fontsize="small", rotation=90 * vertical)
    top.tick_params(length=0)
    top.spines["top"].set_visible(False)


def roc_curves(
    curves: pd.DataFrame, aucs: Mapping[str, float], observed: Floats | None, ax: Any
) -> Any:
    """Draw each product's curve. `observed` has the rates of the reference, then each product's."""
    (axis,) = panels(1, ax)
    if ax is None:
        axis.figure.set_size_inches(4.4, 4.3)
    axis.plot([0, 1], [0, 1], color=MUTED, lw=0.7, ls=":")
    handles, styles = [], zip(cycle(DISTINCT[1:]), cycle(_DASHES), cycle(_MARKERS))
    for k, (product, (colour, dashes, marker)) in enumerate(zip(aucs, styles, strict=False)):
        curve = curves[curves["product"] == product]
        marks = axis.plot(curve["false_alarm_rate"], curve["hit_rate"], color=colour, ls=dashes)
        if observed is not None:
            marks += axis.plot(*observed[[0, k + 1]], marker, color=colour, ms=4, clip_on=False)
        handles.append(tuple(marks))
    labels = [f"{text(product)} (AUC {auc:.2f})" for product, auc in aucs.items()]
    axis.legend(handles, labels, loc="lower right", frameon=False, fontsize="small", handlelength=3)
    axis.set(xlim=(0, 1), ylim=(0, 1), aspect="equal", xlabel="False-alarm rate", ylabel="Hit rate")
    return axis


def respondents(table: pd.DataFrame, means: pd.Series, group: str, ax: Any) -> Any:
    """Draw a caterpillar plot for each term, with the panel's mean dashed."""
    axes = panels(len(means), ax, (3.6, 4.0))
    for axis, (term, mean) in zip(axes, means.items(), strict=True):
        own = table[table["term"] == term].sort_values("estimate", kind="stable")
        rank, named = np.arange(1, len(own) + 1), len(own) <= _MAX_LABELLED
        axis.hlines(
            rank, own["lower"], own["upper"], color=INK, alpha=0.3, lw=1.5 if named else 0.7
        )
        axis.plot(own["estimate"], rank, "o", color=INK, ms=4 if named else 1.5)
        axis.axvline(0, color=MUTED, lw=0.7)
        axis.axvline(mean, color=DISTINCT[1], lw=1, ls="--")
        if named:
            axis.set_yticks(rank, [*map(short, own["respondent"])], fontsize="x-small")
        name = term.replace("d_prime", "d′ ", 1).replace("scale_use", "Use of the scale", 1)
        axis.set(xlabel=text(name.strip()), ylabel=text(group if named else f"{group}, by rank"))
    return drawn(axes)
