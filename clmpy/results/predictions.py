"""A result's predictions."""

from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.source import is_partitioned
from clmpy.errors import ClmError

if TYPE_CHECKING:
    from clmpy.prediction.predictor import RandomMode


class Predictions:
    """Probabilities, classes, mean scores and latent values."""

    _analysis: Analysis

    @property
    def fittedvalues(self) -> pd.Series:
        """Each row's probability of its observed level, with groups at their modes."""
        from clmpy.prediction.predict import fitted_values

        if self._analysis.design.in_memory:
            return fitted_values(self._analysis)
        from clmpy.partitioned.prediction import lazily  # on use: it needs Dask

        return lazily(self._analysis, pd.Series(dtype=float), fitted_values)

    def predict(
        self,
        newdata: Any = None,
        which: str = "prob",
        *,
        random: str = "conditional",
        unseen: str = "raise",
        percentile: float | None = None,
    ) -> Any:
        """Predict for the rows of the fit, or for new ones.

        Parameters
        ----------
        newdata : data frame or dict, optional
            The predictors. A row with a missing value gets NaN.
        which : {"prob", "cumprob", "class", "mean", "latent"}
            The probability of each level; that of the level or an earlier one; the likeliest
            level; the mean score; or x′β + offset + z′b, on the scale of `thresholds`.
        random : {"conditional", "zero", "marginal"}
            For mixed fits: each group at its mode, the median group, or the population average.
        unseen : {"raise", "marginal"}
            Whether a group that the fit has not seen is refused, or averaged over.
        percentile : float, optional
            Set each row's total random shift to this quantile, such as 0.95, instead.

        Returns
        -------
        DataFrame or Series
            A column for each level for "prob" and "cumprob". The index is the input's.
        """
        from clmpy.prediction.predict import predict

        mode = self._mode(random, unseen, percentile)
        return self._predicted(partial(predict, which=which), newdata, mode)

    def predict_ci(
        self,
        newdata: Any = None,
        which: str = "prob",
        alpha: float = 0.05,
        *,
        random: str = "conditional",
        unseen: str = "raise",
        percentile: float | None = None,
    ) -> pd.DataFrame:
        """Predict with standard errors and confidence limits.

        The limits are formed on the logit scale, so they stay in range. They carry the
        uncertainty of every parameter and, for known groups, that of the groups' own effects.

        Parameters
        ----------
        newdata, random, unseen, percentile
            As in `predict`.
        which : {"prob", "cumprob", "mean", "latent"}
            As in `predict`.
        alpha : float
            The confidence level is 1 - alpha.

        Returns
        -------
        DataFrame
            `row` (the input's index), `level`, `estimate`, `std_error`, `lower` and `upper`.
        """
        from clmpy.prediction.predict import predict_ci

        mode = self._mode(random, unseen, percentile)
        return self._predicted(partial(predict_ci, which=which, alpha=alpha), newdata, mode)

    def _predicted(self, predictor: Any, data: Any, mode: "RandomMode") -> Any:
        if self._analysis.design.in_memory and not is_partitioned(data):
            return predictor(self._analysis, data, mode=mode)
        from clmpy.partitioned.prediction import predicted  # on use: it needs Dask

        return predicted(self._analysis, data, mode, predictor)

    def _mode(self, random: str, unseen: str = "raise", percentile: Any = None) -> "RandomMode":
        from clmpy.prediction.predictor import RandomMode

        if percentile is not None and not self._analysis.fit.model.blocks:
            raise ClmError("percentile= picks a group, and this fit has no random terms.")
        return RandomMode(random, unseen, percentile)
