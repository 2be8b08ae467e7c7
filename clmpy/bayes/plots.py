"""Figures of a posterior."""

from typing import Any

import numpy as np
import pandas as pd

from clmpy.bayes.sampling import Draws
from clmpy.bayes.summaries import predictions, summarise
from clmpy.design.columns import Column, Factor, as_factor, label
from clmpy.design.observations import distinct_rows
from clmpy.effects.grid import reference_grid
from clmpy.effects.inputs import column_names, input_columns, sample_weights
from clmpy.errors import ClmError, suggest
from clmpy.inference.anchoring import Anchoring, mean_and_sigma
from clmpy.numerics.arrays import Floats
from clmpy.prediction.predictor import RandomMode
from clmpy.report.drawing import INK, MUTED, drawn, panels, pyplot, text

MAX_PANELS = 36
_FEW_VALUES = 8  # a numeric column with more is cut at its quartiles
_DRAWS_FOR_PROPORTIONS, _DRAWS_FOR_LINES = 1000, 20
_GRID, _MAX_POINTS = 30, 3000
_PALE = "#BBD8EA"


def histograms(draws: pd.DataFrame, rows: Any, alpha: float, ax: Any) -> Any:
    """Draw the chosen columns that vary, each with its HDI as a bar."""
    draws = draws.loc[:, draws.max() > draws.min()]
    if rows is not None:
        chosen = [rows] if isinstance(rows, str | tuple) else list(rows)
        for name in chosen:
            if name not in draws:
                advice = suggest(name, draws.columns.unique(0))
                raise ClmError(f"There is no posterior of {name!r} to draw. {advice}")
        draws = pd.concat([draws[[name]] for name in chosen] or [draws], axis=1)
    _check_count(draws.shape[1], "Choose some with rows=")
    axes = panels(draws.shape[1], ax)
    for axis, (name, values) in zip(axes, draws.items(), strict=True):
        mean, _, lower, upper = summarise(values.to_numpy(), alpha)
        shown = min(lower, values.quantile(0.002)), max(upper, values.quantile(0.998))
        axis.hist(values, bins=40, range=shown, color=_PALE)
        across = axis.get_xaxis_transform()
        axis.plot([lower, upper], [0.02, 0.02], color=INK, lw=4, transform=across)
        if shown[0] < 0 < shown[1]:
            axis.axvline(0, color=MUTED, lw=0.8, ls=":")
        interval = f"{100 * (1 - alpha):g}% HDI {lower:.3g} to {upper:.3g}"
        axis.set_title(f"mean {mean:.3g}\n{interval}", fontsize="medium")
        axis.set(xlabel=text(": ".join(name) if isinstance(name, tuple) else name), yticks=[])
        axis.locator_params(axis="x", nbins=5)
        axis.spines["left"].set_visible(False)
    return drawn(axes)


def probabilities(anchoring: Anchoring, draws: Draws, by: Any, alpha: float, ax: Any) -> Any:
    """Draw observed proportions as bars, and the same rows' mean probabilities as points."""
    design = anchoring.analysis.design
    observations, weights = design.observations, sample_weights(design)
    inputs = input_columns(design, True)
    splits = {name: _binned(inputs[name]) for name in column_names(design, by, inputs)}
    panel, examples = distinct_rows([np.zeros(weights.size), *splits.values()], sort=True)
    _check_count(examples.size, "Split by fewer columns")
    counts = np.zeros((examples.size, len(design.rows)))  # of each distinct row, in each panel
    np.add.at(
        counts,
        (panel, np.arange(panel.size) if observations.row_of is None else observations.row_of),
        weights,
    )
    totals = counts.sum(axis=1)
    examples, row_weights = examples[totals > 0], counts[totals > 0] / totals[totals > 0, None]
    every = max(1, len(draws.x) // _DRAWS_FOR_PROPORTIONS)
    each = predictions(anchoring, draws, design.rows, "prob", RandomMode("conditional"), every)
    predicted = summarise(np.array([row_weights @ p for p in each]), alpha)

    labels = observations.response.labels
    places, axes = np.arange(len(labels)), panels(examples.size, ax, sharey=True)
    for axis, row, panel_weights, own in zip(axes, examples, row_weights, predicted, strict=True):
        observed = np.bincount(design.rows.level, panel_weights, places.size)
        axis.bar(places, observed, color=_PALE, label="observed")
        axis.vlines(places, own[:, 2], own[:, 3], color=INK, label=f"{100 * (1 - alpha):g}% HDI")
        axis.plot(places, own[:, 0], "o", color=INK, ms=4, label="predicted")
        ticks = places[:: 1 + places.size // 13]
        rotation = (
            {"rotation": 30, "ha": "right"} if len("".join(labels[k] for k in ticks)) > 30 else {}
        )
        axis.set_xticks(ticks, [text(labels[k]) for k in ticks], **rotation)
        title = ", ".join(f"{name} {label(f.levels[f.codes[row]])}" for name, f in splits.items())
        axis.set_title(text(title), fontsize="medium")
        axis.set_xlabel(text(observations.response.name))
        if axis.get_subplotspec() is None or axis.get_subplotspec().is_first_col():
            axis.set_ylabel("Proportion of responses")
    axes[0].legend(frameon=False, fontsize="small")
    return drawn(axes)


def cut_lines(anchoring: Anchoring, anchored: Floats, x: str, y: str, ax: Any) -> Any:
    """Draw the responses, and the contours on which the latent mean equals each cut-point."""
    design = anchoring.analysis.design
    observations, weights = design.observations, sample_weights(design)
    inputs = input_columns(design, False)
    names = column_names(design, [x, y], inputs)
    columns: list[Any] = [inputs[name] for name in names]
    if len(names) != 2 or any(isinstance(c, Factor) or not np.ptp(c) for c in columns):
        raise ClmError(
            f"plot_cuts needs two different numeric predictors that vary, not {x!r} and {y!r}. "
            "For factors, use plot_probabilities."
        )
    at = {n: np.linspace(c.min(), c.max(), _GRID) for n, c in zip(names, columns, strict=True)}
    rows = reference_grid(anchoring.analysis, names, at).mean_rows()
    (axis,) = panels(1, ax)
    labels, cut_names = observations.response.labels, anchoring.analysis.parameters.cut_names
    colours = pyplot().get_cmap("viridis")(np.linspace(0, 0.85, 2 * len(labels) - 1))
    placed = anchoring.analysis.fit.placed_levels

    some = anchored[np.linspace(0, len(anchored) - 1, _DRAWS_FOR_LINES).astype(int)]
    for k, values in enumerate([anchored.mean(axis=0), *some]):
        latent, cuts = mean_and_sigma(anchoring, rows, values)[0], values[anchoring.places.cuts]
        style = {"linewidths": 0.5, "alpha": 0.25} if k else {"linewidths": 1.6}
        style["colors"] = colours[placed[1:] + placed[:-1]]
        lines = axis.contour(
            *at.values(), latent.reshape(_GRID, _GRID), cuts, linestyles="-", **style
        )
        if not k:
            axis.clabel(lines, fmt=dict(zip(cuts, map(text, cut_names), strict=True)), fontsize=8)

    level = (
        observations.level
        if observations.row_of is None
        else observations.level[observations.row_of]
    )
    shown = np.flatnonzero(weights)
    shown = shown[:: 1 + shown.size // _MAX_POINTS]
    brief = max(map(len, labels)) <= 3
    for k in placed:
        own = shown[level[shown] == k]
        mark = _marker(text(labels[k]) if brief else str(k + 1))
        axis.scatter(columns[0][own], columns[1][own], **mark, color=colours[2 * k], linewidths=0)
    axis.use_sticky_edges = False
    axis.margins(0.04)
    title = text(observations.response.name) + ("" if brief else ", by rank")
    axis.set(xlabel=text(names[0]), ylabel=text(names[1]), title=title)
    return axis


def _marker(label: str) -> dict[str, Any]:
    """Return a label as a marker path, which draws much faster than a text for each point."""
    from matplotlib.textpath import TextPath
    from matplotlib.transforms import Affine2D

    outline = TextPath((0, 0), label, size=7)
    box = outline.get_extents()
    centred = outline.transformed(Affine2D().translate(*-box.get_points().mean(axis=0)))
    return {"marker": centred, "s": max(box.size) ** 2}


def _check_count(count: int, advice: str) -> None:
    if count > MAX_PANELS:
        raise ClmError(f"That would be {count:,} panels, and the limit is {MAX_PANELS}. {advice}.")


def _binned(column: Column) -> Factor:
    factor = as_factor(column)
    if isinstance(column, Factor) or len(factor.levels) <= _FEW_VALUES:
        return factor
    edges = np.unique(np.quantile(column, [0.25, 0.5, 0.75], method="lower"))
    bins = as_factor(np.searchsorted(edges, column))
    parts = (column[bins.codes == k] for k in range(len(bins.levels)))
    return Factor(bins.codes, [f"{part.min():.6g} to {part.max():.6g}" for part in parts])
