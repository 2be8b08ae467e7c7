"""The results of `clm` and `clmm`."""

import pandas as pd

from clmpy.analysis.analysis import Analysis
from clmpy.analysis.findings import warnings_of
from clmpy.errors import warn
from clmpy.inference import variances
from clmpy.models.estimates import Estimates
from clmpy.models.predictions import Predictions


class Result(Estimates, Predictions):
    """What every fit offers. It holds its own copy of the data, and never changes."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis

    def __repr__(self) -> str:
        state = "" if self.converged else ", NOT CONVERGED"
        return f"<{type(self).__name__} {self.formula!r}, log-likelihood {self.llf:.3f}{state}>"


class CLMResult(Result):
    """A fitted cumulative link model, from `clm`."""


class CLMMResult(Result):
    """A fitted cumulative link mixed model, from `clmm`."""

    @property
    def nAGQ(self) -> int:
        """The number of nodes that was used: the one chosen, if "auto" was asked for."""
        return self._analysis.fit.task.nodes

    @property
    def cov_re(self) -> dict[str, pd.DataFrame]:
        """The covariance matrix of the random effects, for each grouping factor."""
        return variances.covariances(self._analysis)

    def varcorr(self) -> pd.DataFrame:
        """Tabulate the variance components.

        Returns
        -------
        DataFrame
            Indexed by (group, term): `variance`, `sd`, and a column such as ``cor(Intercept)``
            for the correlation with each earlier effect of the same random term.
        """
        return variances.variance_table(self._analysis)

    def ranef(self) -> pd.DataFrame:
        """Tabulate the conditional modes of the random effects.

        Returns
        -------
        DataFrame
            `group`, `level`, `term`, `estimate` and `std_error`, which is the effect's sd given
            the answers, with the parameters held at their estimates.
        """
        return variances.conditional_modes(self._analysis)

    def icc(self, alpha: float = 0.05) -> pd.DataFrame:
        """Give the latent intraclass correlation: each factor's share of the latent variance.

        With random slopes or scale effects, the variances are averages over the rows. Two
        answers from one inner group correlate by the sum of its share and its outer groups'.

        Parameters
        ----------
        alpha : float
            The Wald intervals, on the logit scale, have the confidence level 1 - alpha.

        Returns
        -------
        DataFrame
            By grouping factor: `estimate`, `std_error`, `lower`, `upper` and `note`.
        """
        return variances.intraclass_correlations(self._analysis, alpha)


def result_of(analysis: Analysis) -> CLMResult | CLMMResult:
    """Wrap a fit for the caller, and raise its warnings."""
    for warning in warnings_of(analysis):
        warn(warning)
    return (CLMMResult if analysis.fit.model.blocks else CLMResult)(analysis)
