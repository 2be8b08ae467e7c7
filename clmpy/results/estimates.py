"""A result's estimates and their description."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from clmpy.analysis import Analysis
from clmpy.errors import check_choice
from clmpy.inference import estimates
from clmpy.links import Link
from clmpy.numerics.arrays import Floats
from clmpy.numerics.unlocked import cached_property
from clmpy.results.notes import notes_of, warnings_of
from clmpy.results.summary import Summary, summarise

if TYPE_CHECKING:
    from clmpy.results.convergence import Convergence

_TEXT = pd.Index([""]).dtype  # inferring it each time would be felt in a small fit


class Estimates:
    """The statsmodels attributes, and tables of the parameters."""

    _analysis: Analysis

    @property
    def params(self) -> pd.Series:
        """The estimates, without variance components. An aliased column has NaN."""
        return self._by_name(self._analysis.fit.estimates)

    @property
    def bse(self) -> pd.Series:
        """The standard errors of `params`."""
        return self._by_name(self._analysis.fit.standard_errors)

    @property
    def tvalues(self) -> pd.Series:
        """The Wald statistics, `params` / `bse`. A parameter whose range ends at zero has none."""
        return self._by_name(estimates.z_values(self._analysis))

    @property
    def pvalues(self) -> pd.Series:
        """The two-sided p-values of `tvalues`."""
        null = estimates.null_distribution(self._analysis)
        return self._by_name(null.two_sided(estimates.z_values(self._analysis)))

    @property
    def llf(self) -> float:
        """The log-likelihood."""
        return self._analysis.fit.loglik

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return self._analysis.aic

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, with `nobs` as the sample size."""
        return self._analysis.bic

    @property
    def nobs(self) -> float:
        """The number of answers, which is the sum of the weights."""
        return self._analysis.nobs

    @property
    def n_params(self) -> int:
        """The number of parameters, with variance components and without aliased ones."""
        return self._analysis.fit.model.size

    @property
    def levels(self) -> list[Any]:
        """The response's levels, lowest first."""
        return list(self._analysis.design.observations.response.levels)

    @property
    def converged(self) -> bool:
        """Whether the estimate is a proper, single maximum. `convergence()` says more."""
        return self._analysis.fit.converged

    @property
    def formula(self) -> str:
        """The main formula, with its terms written out."""
        return str(self._analysis.formulas)

    @property
    def link(self) -> Link:
        """The link, with any estimated shape filled in."""
        return self._analysis.fit.link

    @property
    def notes(self) -> list[str]:
        """The warnings and notes that the summary ends with."""
        return [*map(str, warnings_of(self._analysis)), *self._fit_notes]

    @cached_property
    def _fit_notes(self) -> list[str]:
        return list(notes_of(self._analysis))

    @property
    def thresholds(self) -> pd.DataFrame:
        """The cut-points and their standard errors, with any nominal columns at zero."""
        return estimates.cut_points(self._analysis)

    def cov_params(self) -> pd.DataFrame:
        """Give the covariance matrix of `params`."""
        return estimates.covariance_table(self._analysis)

    def summary(self, alpha: float = 0.05) -> Summary:
        """Summarise the fit.

        Parameters
        ----------
        alpha : float
            The intervals have the confidence level 1 - alpha.

        Returns
        -------
        Summary
            Prints as text and shows as HTML; it has `as_text()`, `as_html()` and `as_latex()`.
        """
        return summarise(self._analysis, alpha, self._fit_notes)

    def tidy(self, exponentiate: bool = False, alpha: float = 0.05) -> pd.DataFrame:
        """Tabulate every parameter, variance components included.

        Parameters
        ----------
        exponentiate : bool
            Give the odds ratio of a later level for location and nominal terms, and a ratio of
            sds for scale terms. Logit link only. In a mixed fit, an odds ratio compares answers
            within a group; with scale terms, it holds where their columns are zero.
        alpha : float
            The Wald intervals have the confidence level 1 - alpha.

        Returns
        -------
        DataFrame
            By name: `role`, `estimate`, `std_error`, `statistic`, `p_value`, `lower`, `upper`
            and a `note` that explains any missing number. A small-sample correction adds `den_df`
            and `inflation`.
        """
        table = estimates.coefficients(self._analysis, alpha)
        return estimates.exponentiated(self._analysis, table) if exponentiate else table

    def conf_int(
        self, alpha: float = 0.05, method: str = "wald", params: str | Sequence[str] | None = None
    ) -> pd.DataFrame:
        """Give confidence limits for every parameter, sds and correlations included.

        Parameters
        ----------
        alpha : float
            The confidence level is 1 - alpha.
        method : {"wald", "profile"}
            Wald limits are formed on the log of an sd or df, atanh of a correlation and logit
            of `guessing`; a parameter on its boundary has none, and is profiled instead
            unless the covariance is robust. A profile limit that is never reached is the end of
            the range, which may be infinite.
        params : str or list of str, optional
            The parameters to give. By default, all.

        Returns
        -------
        DataFrame
            `lower` and `upper`, by name.
        """
        from clmpy.inference.profiles import confidence_limits

        check_choice("method", method, ["wald", "profile"])
        return confidence_limits(self._analysis, alpha, method, params)

    def model_matrices(self) -> dict[str, pd.DataFrame]:
        """Give the designs, without intercepts, under `location`, `scale` and `nominal`."""
        design = self._analysis.design
        seen, result = design.observations, {}
        for part in ("location", "scale", "nominal"):
            coding, matrix = getattr(design, part), getattr(design.rows, part)
            values = matrix[coding.ones :].T[slice(None) if seen.row_of is None else seen.row_of]
            names = coding.names[coding.ones :]
            result[part] = pd.DataFrame(values, seen.sample.index, names, copy=True)
        return result

    def convergence(self) -> "Convergence":
        """Report the gradient, the conditioning, the correct digits, and what is wrong."""
        from clmpy.results.convergence import convergence

        return convergence(self._analysis)

    def _by_name(self, values: Floats) -> pd.Series:
        parameters = self._analysis.parameters
        index = pd.Index(parameters.names[parameters.fixed], dtype=_TEXT)
        return pd.Series(values[parameters.fixed].copy(), index, copy=False)
