"""Likelihood curves: profiles and slices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from clmpy.errors import ClmError
from clmpy.report.drawing import INK, MUTED, drawn, label_left, panels, text
from clmpy.significance import ASYMPTOTIC, NullDistribution

_LEVEL = 0.01  # a likelihood root below this cannot be seen


@dataclass(frozen=True, repr=False)
class LikelihoodCurves:
    """The log-likelihood along each parameter.

    Attributes
    ----------
    table : DataFrame
        `parameter`, `value` and `llf`. A profile adds the signed likelihood root as `statistic`,
        and a slice adds its `quadratic` approximation.
    llf : float
        The maximum.
    logarithmic : list of str
        The parameters whose profiles are drawn on a log scale.
    """

    table: pd.DataFrame
    llf: float
    logarithmic: Sequence[str] = ()
    _nulls: Mapping[str, NullDistribution] = field(default_factory=dict)

    def plot(self, ax: Any = None) -> Any:
        """Draw a panel for each parameter.

        A profile shows the relative likelihood, with the heights of the 95% and 99% intervals.
        A slice shows the log-likelihood, with its quadratic approximation dashed.

        Parameters
        ----------
        ax : Axes or array of Axes, optional
            Where to draw.

        Returns
        -------
        Axes or Figure
        """
        curves = list(self.table.groupby("parameter", sort=False))
        if not curves:
            raise ClmError("There is no curve to draw, since no chosen parameter has an estimate.")
        axes = panels(len(curves), ax, sharey=True)
        for axis, (name, curve) in zip(axes, curves, strict=True):
            curve = curve[np.isfinite(curve["value"])]
            if "quadratic" in curve:
                axis.plot(curve["value"], curve["llf"] - self.llf, color=INK)
                axis.plot(curve["value"], curve["quadratic"] - self.llf, "--", color=MUTED, lw=1)
            else:
                _draw_profile(
                    axis, curve, name in self.logarithmic, self._nulls.get(name, ASYMPTOTIC)
                )
            axis.set_xlabel(text(name))
        sliced = "quadratic" in self.table
        label_left(axes, "Relative log-likelihood" if sliced else "Relative likelihood")
        return drawn(axes)

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str:
        return self.table._repr_html_()


def _draw_profile(
    axis: Any, curve: pd.DataFrame, logarithmic: bool, null: NullDistribution
) -> None:
    from scipy.interpolate import PchipInterpolator  # on use: importing it slows every start

    curve = curve.drop_duplicates("value")
    falls = curve["statistic"].abs() > _LEVEL
    if falls.any():  # a separated parameter's profile is flat to infinity; show the rest
        curve = curve[falls | falls.shift(1, fill_value=False) | falls.shift(-1, fill_value=False)]
    values, roots = curve["value"].to_numpy(), curve["statistic"].to_numpy()
    if len(curve) > 1:  # the root is nearly straight, so it interpolates well
        grid = (np.geomspace if logarithmic else np.linspace)(values[0], values[-1], 300)
        values, roots = grid, PchipInterpolator(values, roots)(grid)
    axis.plot(values, np.exp(-(roots**2) / 2), color=INK)
    if logarithmic:
        axis.set_xscale("log")
    for alpha in (0.05, 0.01):
        if np.isnan(height := np.exp(-(null.critical_root(alpha) ** 2) / 2)):
            continue
        axis.axhline(height, color=MUTED, lw=0.7, ls=":")
        place = {"transform": axis.get_yaxis_transform(), "ha": "right", "va": "bottom"}
        axis.text(1, height, f"{1 - alpha:.0%}", color=MUTED, size="x-small", **place)
