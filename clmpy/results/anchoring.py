"""A result's estimates on the metric of its ratings."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.results.notes import failure_of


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
            the F test, in columns that start with ``metric_``. Without `anchors`, the whole table
            and `versus` are then in a numeric response's own values.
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
        from clmpy.effects.grid import anchored_groups
        from clmpy.inference.anchoring.anchors import Anchoring
        from clmpy.inference.anchoring.tables import group_table, parameter_table

        anchoring = Anchoring.of(self._analysis, anchors, by_scores=metric)
        with np.errstate(all="ignore"):  # what has no value gets NaN, and a note
            if by is None and versus is None:
                table = parameter_table(anchoring, metric, alpha)
            else:
                table = group_table(anchored_groups(anchoring, by, versus), metric, alpha)
        if failure := failure_of(self._analysis):
            table.attrs["notes"].insert(0, failure)
        return table
