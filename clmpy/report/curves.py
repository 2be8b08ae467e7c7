"""Likelihood curves: profiles and slices."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from clmpy.errors import ClmError
from clmpy.numerics.normal import critical_value
from clmpy.report.drawing import INK, MUTED, drawn, panels, text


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
    """

    table: pd.DataFrame
    llf: float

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
                values = np.linspace(curve["value"].min(), curve["value"].max(), 200)
                roots = np.interp(values, curve["value"], curve["statistic"])  # nearly straight
                axis.plot(values, np.exp(-(roots**2) / 2), color=INK)
                for alpha in (0.05, 0.01):
                    height = np.exp(-(critical_value(alpha) ** 2) / 2)
                    axis.axhline(height, color=MUTED, lw=0.7, ls=":")
            axis.set_xlabel(text(name))
            if axis.get_subplotspec() is None or axis.get_subplotspec().is_first_col():
                axis.set_ylabel(f"Relative {'log-' * ('quadratic' in curve)}likelihood")
        return drawn(axes)

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str:
        return self.table._repr_html_()
