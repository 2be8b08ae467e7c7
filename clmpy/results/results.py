"""The results of `clm` and `clmm`."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from clmpy.analysis import Analysis
from clmpy.errors import ClmError, warn
from clmpy.inference import variances
from clmpy.results.afterwards import Afterwards
from clmpy.results.anchoring import Anchored
from clmpy.results.arguments import callers_namespace
from clmpy.results.estimates import Estimates
from clmpy.results.hypotheses import Hypotheses
from clmpy.results.notes import notes_of, warnings_of
from clmpy.results.predictions import Predictions


class Result(Estimates, Predictions, Hypotheses, Afterwards, Anchored):
    """What every fit offers. It holds its own copy of the data, and never changes."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        for warning in warnings_of(analysis):
            warn(warning)
        if not analysis.design.in_memory:  # notes may take a pass, and the cluster may close
            self._fit_notes = list(notes_of(analysis))

    def update(self, formula: str | None = None, data: Any = None, **changes: Any) -> Any:
        """Refit with changes, on the same rows unless other data are given.

        Parameters
        ----------
        formula : str, optional
            A dot stands for what was there, as in ``". ~ . - temp"``. Adding or dropping random
            terms turns one kind of result into the other.
        data : data frame, optional
            Other data, all of which are fitted. Or the original data, for a column that the fit
            does not use; that column may not be missing in any of the fit's rows.
        **changes
            Other arguments of `clm` or `clmm`, such as ``link="probit"`` or ``scale="temp"``.

        Returns
        -------
        CLMResult or CLMMResult
        """
        from clmpy.results.updating import updated

        return result_of(updated(self._analysis, formula, data, changes, callers_namespace()))

    def step(
        self,
        scope: str | Sequence[str] = ".",
        data: Any = None,
        *,
        direction: str = "both",
        criterion: str = "aic",
    ) -> Any:
        """Drop and add location terms one at a time, for as long as the criterion falls.

        A term is never in the model without its margins. The chosen fit's p-values and intervals
        make no allowance for the search.

        Parameters
        ----------
        scope, data
            The terms that may be added besides the model's own, as in `add1`.
        direction : {"both", "backward", "forward"}
        criterion : {"aic", "bic"}

        Returns
        -------
        CLMResult or CLMMResult
            The chosen fit.
        """
        from clmpy.inference.stepwise import stepwise

        analysis, terms = self._with_scope(scope, data, callers_namespace())
        return type(self)(stepwise(analysis, terms, direction, criterion))

    def __repr__(self) -> str:
        state = "" if self.converged else ", NOT CONVERGED"
        return f"<{type(self).__name__} {self.formula!r}, log-likelihood {self.llf:.3f}{state}>"


class CLMResult(Result):
    """A fitted cumulative link model, from `clm`."""


class CLMMResult(Result):
    """A fitted cumulative link mixed model, from `clmm`."""

    @property
    def nAGQ(self) -> int | str:
        """The number of nodes that was used: the one chosen, if "auto" was asked for."""
        assert self._analysis.fit.rule
        return self._analysis.fit.rule.nAGQ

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
        if self._analysis.design.in_memory:
            return variances.conditional_modes(self._analysis)
        from clmpy.partitioned.prediction import gathered_modes  # on use: it needs Dask

        return gathered_modes(self._analysis)

    def icc(self, alpha: float = 0.05) -> pd.DataFrame:
        """Give the latent intraclass correlation: each factor's share of the latent variance.

        With random slopes or scale effects, the variances are averages over the rows. Two
        answers from one inner group correlate by the sum of its share and its outer groups'.

        Parameters
        ----------
        alpha : float
            The confidence level is 1 - alpha. The intervals are Wald's on the logit scale, or
            profiled for a share of zero.

        Returns
        -------
        DataFrame
            By grouping factor: `estimate`, `std_error`, `lower`, `upper` and `note`.
        """
        return variances.intraclass_correlations(self._analysis, alpha)


def anova(*fits: Result) -> pd.DataFrame:
    """Compare fits of the same answers by likelihood ratio, fixed with mixed included.

    A test of one variance uses the boundary mixture of chi-squares, and says so. Fits that are
    not nested get their AIC and BIC but no p-value.

    Parameters
    ----------
    *fits : CLMResult or CLMMResult
        Two or more, with the same rows, weights and response.

    Returns
    -------
    DataFrame
        A row for each fit, smallest first, tested against the one above: `model`, `n_params`,
        `llf`, `aic`, `bic`, `df`, `statistic`, `p_value` and `note`.
    """
    from clmpy.inference.comparison import compare

    if len(fits) < 2 or not all(isinstance(fit, Result) for fit in fits):
        raise ClmError("anova compares two or more fits. For the terms of one, use fit.anova().")
    return compare([fit._analysis for fit in fits])


def bootstrap_anova(
    first: Result, second: Result, n: int = 1000, seed: Any = None, n_jobs: int | None = None
) -> pd.DataFrame:
    """Compare two nested fits by likelihood ratio, with a parametric bootstrap p-value.

    It holds where the chi-square is doubtful: small samples, and several variances at once.

    Parameters
    ----------
    first, second : CLMResult or CLMMResult
        In either order.
    n : int
        How many sets of answers to draw from the smaller fit.
    seed : int or Generator, optional
    n_jobs : int, optional
        Workers, as in joblib. The result does not depend on it.

    Returns
    -------
    DataFrame
        As from `anova`.
    """
    from clmpy.resampling.ratio import bootstrap_ratio

    if not (isinstance(first, Result) and isinstance(second, Result)):
        raise ClmError("bootstrap_anova compares two fits.")
    return bootstrap_ratio(first._analysis, second._analysis, n, seed, n_jobs)


def result_of(analysis: Analysis) -> CLMResult | CLMMResult:
    """Wrap a fit for the caller."""
    return (CLMMResult if analysis.fit.model.blocks else CLMResult)(analysis)
