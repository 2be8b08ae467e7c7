"""A result's estimates on the metric of its ratings."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from clmpy.analysis.analysis import Analysis
from clmpy.design.columns import as_factor, label
from clmpy.design.design import Design
from clmpy.design.new_rows import encode_columns
from clmpy.errors import ClmError
from clmpy.likelihood.rows import Rows

if TYPE_CHECKING:  # otherwise they are imported on use, since most fits never need them
    from clmpy.effects.grid import Grid
    from clmpy.inference.anchoring.anchors import Anchoring
    from clmpy.inference.anchoring.groups import Groups

MAX_GROUPS = 50


class Anchored:
    """Latent means and sigmas in the units of the rating scale."""

    _analysis: Analysis

    def anchored(
        self,
        anchors: tuple[float, float] | None = None,
        *,
        by: str | Sequence[str] | None = None,
        versus: float | None = None,
        metric: bool = False,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Express the fit on the metric of the levels, as in Kruschke's thresholded normal model.

        The outer cut-points are pinned, which frees an intercept and the latent error's scale,
        `sigma`. It is the same fit in other coordinates. It needs three levels and no nominal
        terms.

        Parameters
        ----------
        anchors : (low, high), optional
            The lowest and the highest cut-point. By default 1.5 and K - 0.5, so that the levels
            sit at their ranks.
        by : str or list of str, optional
            Give the mean and sigma of each group that these predictors make, with differences and
            effect sizes. Other predictors are averaged over, as in `marginal_means`.
        versus : float, optional
            Compare each group's mean with this value. Without `by`, there is one group.
        metric : bool
            Add what treating the ratings as numbers would have said: least squares, t tests and
            the F test, in columns that start with ``metric_``.
        alpha : float
            The Wald intervals have the confidence level 1 - alpha. Those of sigma and of sds are
            formed on the log scale.

        Returns
        -------
        DataFrame
            `estimate`, `std_error`, `statistic`, `p_value`, `lower`, `upper` and `note`. The rows
            are `Intercept`, the slopes, `sigma`, any scale effects, the cut-points, and the
            model's other parameters. With `by` or `versus` they are indexed by (quantity, group).
        """
        from clmpy.inference.anchoring.anchors import Anchoring
        from clmpy.inference.anchoring.tables import group_table, parameter_table

        anchoring = Anchoring.of(self._analysis, anchors)
        with np.errstate(all="ignore"):  # what has no value gets NaN, and a note
            if by is None and versus is None:
                return parameter_table(anchoring, metric, alpha)
            return group_table(groups_of(anchoring, by, versus), metric, alpha)


def groups_of(anchoring: "Anchoring", by: Any, versus: Any) -> "Groups":
    """Read `by=` as the cells of a reference grid; with no columns, there is one group."""
    from clmpy.effects.grid import reference_grid
    from clmpy.effects.inputs import column_names, input_columns, sample_weights
    from clmpy.inference.anchoring.anchors import is_number
    from clmpy.inference.anchoring.groups import Groups

    if not (versus is None or is_number(versus)):
        raise ClmError(f"versus= must be a number on the rating metric, not {versus!r}.")
    design = anchoring.analysis.design
    inputs, weights = input_columns(design, slopes=False), sample_weights(design)
    factors = {name: as_factor(inputs[name]) for name in column_names(design, by, inputs)}
    levels = {name: factor.levels for name, factor in factors.items()}
    if (count := math.prod(map(len, levels.values()))) > MAX_GROUPS:
        raise ClmError(
            f"by={by!r} makes {count:,} groups, and every pair is compared; the limit is "
            f"{MAX_GROUPS}. Merge levels, or use marginal_means()."
        )
    grid = reference_grid(inputs, weights, list(factors), levels, False)
    labels = [", ".join(map(label, cell)) or "all" for cell in grid.cells().to_numpy(dtype=object)]
    members = np.zeros(weights.size, dtype=np.intp)
    for factor in reversed(factors.values()):
        members = members * len(factor.levels) + factor.codes
    return Groups(anchoring, labels, cell_rows(design, grid), members, grid.others, versus)


def cell_rows(design: Design, grid: "Grid") -> Rows:
    """Average the design within each cell of a grid."""
    size = grid.n_cells * grid.weights.size
    rows, _ = encode_columns(design, grid.columns(np.arange(size)), size, False, False)
    averages: dict[str, Any] = {
        part: lines.reshape(*lines.shape[:-1], grid.n_cells, grid.weights.size) @ grid.weights
        for part in ("location", "scale", "offset", "scale_offset")
        if (lines := getattr(rows, part)) is not None
    }
    return replace(rows.take(slice(grid.n_cells)), **averages)
