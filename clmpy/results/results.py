"""The results of `clm` and `clmm`: documented methods that delegate.

What a fit and its summary do not need is imported on use, which keeps ``import clmpy`` quick.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.arguments import callers_namespace
from clmpy.design.formula import parse_side
from clmpy.design.reading import extend
from clmpy.design.source import is_partitioned
from clmpy.design.terms import Formulas, Term
from clmpy.errors import ClmError, UndefinedAttributeError, check_choice, warn
from clmpy.inference import estimates, variances
from clmpy.inference.estimates import listed
from clmpy.links import Link
from clmpy.numerics.arrays import Floats
from clmpy.numerics.unlocked import cached_property
from clmpy.results.notes import failure_of, notes_of, warnings_of
from clmpy.results.side_by_side import ModelNames
from clmpy.results.summary import Summary, summarise, tidy

if TYPE_CHECKING:
    from clmpy.effects.means import MarginalMeans
    from clmpy.prediction.predictor import RandomMode
    from clmpy.report.curves import LikelihoodCurves
    from clmpy.resampling.bootstrap import Bootstrap
    from clmpy.results.convergence import Convergence

_TEXT = pd.Index([""]).dtype  # inferring it each time would be felt in a small fit


class Result:
    """The results common to all fits. It holds its own copy of the data, and never changes.

    A table of tests has `df`, `statistic`, `p_value` and `note`, which gives the reason for any
    missing number. Its refits keep the rows, random terms and options of the fit. `test` is "LR"
    by default, or "Wald" if the covariance is robust, clustered or a survey's. With a small-sample
    correction or a survey design, tables of tests and estimates also have `den_df` and
    `inflation`. A survey fit refuses whatever needs a true likelihood.
    """

    def __init__(self, analysis: Analysis, quiet: bool = False) -> None:
        self._analysis = analysis
        for warning in () if quiet else warnings_of(analysis):
            warn(warning)
        if not analysis.design.in_memory:  # these take passes, and the cluster may close
            self._fit_notes, _ = list(notes_of(analysis)), analysis.fit.reference

    # Estimates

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
        """The log-likelihood; under sampling weights, the pseudo-log-likelihood."""
        return self._analysis.fit.loglik

    @property
    def aic(self) -> float:
        """Akaike's information criterion. A survey fit has none."""
        return self._with_likelihood("AIC").aic

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, with `nobs` as the sample size."""
        return self._with_likelihood("BIC").bic

    def _with_likelihood(self, what: str) -> Analysis:
        from clmpy.inference.tests import refuse_survey

        refuse_survey(
            self._analysis, what, "the Wald tests of anova() or add1()", UndefinedAttributeError
        )
        return self._analysis

    @property
    def nobs(self) -> float:
        """The number of observations, which is the sum of the weights."""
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
    def model(self) -> ModelNames:
        """The names of the response and of `params`, where statsmodels' tables look for them."""
        return ModelNames.of(self._analysis)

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
        """Return the covariance matrix of `params`."""
        return estimates.covariance_table(self._analysis)

    def summary(
        self,
        alpha: float = 0.05,
        *,
        exponentiate: bool = False,
        labels: Mapping[str, str] | None = None,
        digits: int = 4,
    ) -> Summary:
        """Summarise the fit.

        A coded factor prints under its column's name: ``C(arm, Sum)[S.a]`` as ``arm[S.a]``.

        Parameters
        ----------
        alpha : float
            The intervals have the confidence level 1 - alpha.
        exponentiate : bool
            Show odds or hazard ratios, as in `tidy`.
        labels : dict, optional
            Text to print for predictors, grouping factors, the response or single parameters. A
            factor's levels then read "Temperature: warm". Keys that the model lacks are ignored,
            so that one dict serves several fits.
        digits : int
            Decimals. Estimates get more if a standard error is below 0.001, test statistics get
            at most 3, and p-values at least 3.

        Returns
        -------
        Summary
            Prints as text and shows as HTML; it has `as_text()`, `as_html()` and `as_latex()`.
        """
        return summarise(self._analysis, self._fit_notes, alpha, exponentiate, labels, digits)

    def tidy(
        self, exponentiate: bool = False, alpha: float = 0.05, method: str = "wald"
    ) -> pd.DataFrame:
        """Tabulate every parameter, variance components included.

        Parameters
        ----------
        exponentiate : bool
            Return ratios for location and nominal terms. Under logit they are odds ratios of a
            later level. Under cloglog they are hazard ratios of stopping at a level, starting from
            the first, and under loglog from the last. Scale terms get ratios of sds. In a mixed
            fit, a ratio compares rows within a group; with scale terms, it holds where their
            columns are zero. `note` marks the rows that are not exponentiated, and those whose
            sign is reversed first.
        alpha : float
            The intervals have the confidence level 1 - alpha.
        method : {"wald", "profile"}
            The limits, as in `conf_int`. The tests are Wald's in either case, and so are the
            limits of more than 200 thresholds.

        Returns
        -------
        DataFrame
            By name: `role`, `estimate`, `std_error`, `statistic`, `p_value`, `lower`, `upper`
            and a `note` that explains any missing number. A small-sample correction adds `den_df`
            and `inflation`.
        """
        return tidy(self._analysis, exponentiate, alpha, method)

    def conf_int(
        self, alpha: float = 0.05, method: str = "wald", params: str | Sequence[str] | None = None
    ) -> pd.DataFrame:
        """Return confidence limits for every parameter, sds and correlations included.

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
        """Return the designs, without intercepts, under `location`, `scale` and `nominal`."""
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

        The outer cut-points are fixed, which frees an intercept and the latent error's scale,
        `sigma`. It is the same fit in other coordinates. It needs three levels and no nominal
        terms.

        Parameters
        ----------
        anchors : (low, high), optional
            The lowest and the highest cut-point. By default 1.5 and K - 0.5, so that the levels
            sit at their ranks.
        by : str or list of str, optional
            Return the mean and sigma of each group that these predictors make, with differences and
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
        from clmpy.inference.anchored_tables import group_table, parameter_table
        from clmpy.inference.anchoring import Anchoring

        anchoring = Anchoring.of(self._analysis, anchors, by_scores=metric)
        with np.errstate(all="ignore"):  # what has no value gets NaN, and a note
            if by is None and versus is None:
                table = parameter_table(anchoring, metric, alpha)
            else:
                table = group_table(anchored_groups(anchoring, by, versus), metric, alpha)
        if failure := failure_of(self._analysis):
            table.attrs["notes"].insert(0, failure)
        return table

    # Prediction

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
        level: Any = None,
        q: float | Sequence[float] | None = None,
        random: str = "conditional",
        unseen: str = "raise",
        percentile: float | None = None,
    ) -> Any:
        """Predict for the rows of the fit, or for new ones.

        Parameters
        ----------
        newdata : data frame or dict, optional
            The predictors. A row with a missing value gets NaN.
        which : {"prob", "cumprob", "exceedance", "class", "mean", "quantile", "latent"}
            The probability of each level; of the level or an earlier one; of the level or a later
            one; the likeliest level; the mean score; a quantile of a numeric response; or
            x′β + offset + z′b, on the scale of `thresholds`.
        level : level or list of levels, optional
            The only levels whose probabilities are wanted. For a numeric response, "cumprob" and
            "exceedance" take any number.
        q : float or list of float, optional
            Which quantiles; by default 0.5, the median.
        random : {"conditional", "zero", "marginal"}
            For mixed fits: each group at its mode, the median group, or the population average.
        unseen : {"raise", "marginal"}
            Whether a group that the fit has not seen is refused, or averaged over.
        percentile : float, optional
            Set each row's total random shift to this quantile, such as 0.95, instead.

        Returns
        -------
        DataFrame or Series
            Probabilities have a column for each level, and a list of quantiles one for each. The
            index is the input's.
        """
        from clmpy.prediction.predict import predict

        mode = self._mode(random, unseen, percentile)
        return self._predicted(partial(predict, which=which, level=level, q=q), newdata, mode)

    def predict_ci(
        self,
        newdata: Any = None,
        which: str = "prob",
        alpha: float = 0.05,
        *,
        level: Any = None,
        q: float | Sequence[float] | None = None,
        random: str = "conditional",
        unseen: str = "raise",
        percentile: float | None = None,
    ) -> pd.DataFrame:
        """Predict with standard errors and confidence limits.

        The limits are formed on the logit scale, so they stay in range. They carry the
        uncertainty of every parameter and, for known groups, that of the groups' own effects.

        Parameters
        ----------
        newdata, level, q, random, unseen, percentile
            As in `predict`.
        which : {"prob", "cumprob", "exceedance", "mean", "quantile", "latent"}
            As in `predict`. A quantile's limits invert those of the cumulative probabilities.
        alpha : float
            The confidence level is 1 - alpha.

        Returns
        -------
        DataFrame
            `row` (the input's index), `level` or `q`, `estimate`, `std_error`, `lower`, `upper`.
        """
        from clmpy.prediction.predict import predict_ci

        mode = self._mode(random, unseen, percentile)
        predictor = partial(predict_ci, which=which, alpha=alpha, level=level, q=q)
        return self._predicted(predictor, newdata, mode)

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

    # Tests and likelihood curves

    def anode(self) -> pd.DataFrame:
        """Return the analysis of deviance.

        Returns
        -------
        DataFrame
            The rows `Total`, ``Var(group)``, `Treatment`, each term (type 2) and, for a fixed fit
            whose covariate patterns average five observations or more, `Residual`. The
            columns `smaller` and `larger` name the models that a row compares.
        """
        from clmpy.inference.goodness import anode

        return anode(self._analysis)

    def anova(self, type: int = 2, test: str | None = None) -> pd.DataFrame:
        """Test each term.

        Parameters
        ----------
        type : {1, 2, 3}
            After the terms before it; after all that do not contain it; or after all others,
            under sum-to-zero coding with covariates at zero.
        test : {"LR", "Wald"}, optional

        Returns
        -------
        DataFrame
            A row for each term; those of other parts are called ``scale.x`` and ``nominal.x``.
            A term with a spline or polynomial is followed by a test against its linear part, as
            ``rcs(x, 4) (nonlinear)``.
        """
        from clmpy.inference.terms import term_table

        return term_table(self._analysis, type, test)

    def drop1(self, test: str | None = None) -> pd.DataFrame:
        """Test each location term that no other contains.

        Parameters
        ----------
        test : {"LR", "Wald"}, optional
            "LR" also gives each reduced model's `llf` and `aic`.

        Returns
        -------
        DataFrame
        """
        from clmpy.inference import selection

        return selection.drop_one(self._analysis, test)

    def add1(
        self, scope: str | Sequence[str], data: Any = None, test: str | None = None
    ) -> pd.DataFrame:
        """Test each location term of a scope, unless the scope has a margin of it to add first.

        Parameters
        ----------
        scope : str or list of str
            Terms, such as ``"temp * contact"`` or ``".^2"``; a dot is the model's own terms.
        data : data frame, optional
            The original rows, needed for columns that the fit does not use.
        test : {"LR", "Wald"}, optional
            "LR" also gives each larger model's `llf` and `aic`.

        Returns
        -------
        DataFrame
        """
        from clmpy.inference import selection

        return selection.add_one(*self._with_scope(scope, data, callers_namespace()), test)

    def nominal_test(self, test: str | None = None) -> pd.DataFrame:
        """Test whether each term acts alike on all thresholds (proportional odds, for logit).

        Parameters
        ----------
        test : {"LR", "Wald"}, optional

        Returns
        -------
        DataFrame
            A row for each location or scale term that is not nominal already.
        """
        from clmpy.inference import selection

        return selection.nominal_test(self._analysis, test)

    def scale_test(self, test: str | None = None) -> pd.DataFrame:
        """Test whether each location term changes the scale too.

        Parameters
        ----------
        test : {"LR", "Wald"}, optional

        Returns
        -------
        DataFrame
        """
        from clmpy.inference import selection

        return selection.scale_test(self._analysis, test)

    def brant_test(self) -> pd.DataFrame:
        """Test for parallel effects by comparing binary fits at each threshold.

        It cannot keep random, scale or nominal terms; `nominal_test` can.

        Returns
        -------
        DataFrame
            The row `Omnibus`, then each term.
        """
        from clmpy.inference.brant import brant_test

        return brant_test(self._analysis)

    def wald_test(self, hypothesis: Any, alpha: float = 0.05) -> pd.DataFrame:
        """Test linear equations in `params` jointly, or any function of them by the delta method.

        Parameters
        ----------
        hypothesis : str, list of str, dict, array, (array, array) or callable
            Such as ``"temp[T.warm] = 2 * contact[T.yes]"``, with commas between equations; the
            names of terms; R, or (R, q), for ``R @ params = q``; or a smooth function that takes
            `params` and returns a number, or a list, dict or Series of numbers.
        alpha : float
            A function's intervals have the confidence level 1 - alpha.

        Returns
        -------
        DataFrame
            For equations, one row; a single one also gets the `estimate` of its left less its
            right side. For a function, a row for each value, with `estimate`, `std_error`,
            `lower`, `upper` and a test against zero. `statistic` is a χ² on `df`.
        """
        from clmpy.inference.delta import function_test
        from clmpy.inference.terms import wald_test

        if callable(hypothesis):
            return function_test(self._analysis, hypothesis, alpha)
        return wald_test(self._analysis, hypothesis)

    def profile(
        self, params: str | Sequence[str] | None = None, alpha: float = 0.001
    ) -> "LikelihoodCurves":
        """Trace the likelihood along each parameter, maximised over the others.

        Parameters
        ----------
        params : str or list of str, optional
            Names as in `conf_int()`. By default, all.
        alpha : float
            The curves reach the limits of the 1 - alpha interval.

        Returns
        -------
        LikelihoodCurves
            With `.table` and `.plot()`.
        """
        from clmpy.inference.profiles import profile_curves

        return profile_curves(self._analysis, params, alpha)

    def slice(
        self, params: str | Sequence[str] | None = None, width: float = 3.0, points: int = 41
    ) -> "LikelihoodCurves":
        """Trace the likelihood along each parameter, with the others held at their estimates.

        Parameters
        ----------
        params : str or list of str, optional
            Names as in `conf_int()`. By default, all that have a standard error.
        width : float
            How far to go on each side, in units of the slice's own curvature.
        points : int
            How many values to take.

        Returns
        -------
        LikelihoodCurves
            With `.table` and `.plot()`.
        """
        from clmpy.inference.profiles import slice_table
        from clmpy.report.curves import LikelihoodCurves

        table = slice_table(self._analysis, params, width, points)
        return LikelihoodCurves(table, self._analysis.fit.loglik)

    def _with_scope(
        self, scope: str | Sequence[str], data: Any, namespace: Mapping[str, Any]
    ) -> tuple[Analysis, Sequence[Term]]:
        """Read a scope, and return the fit on observations that hold its variables."""
        from clmpy.inference.terms import including

        analysis, location = self._analysis, self._analysis.formulas.location
        text = " + ".join(listed("scope", scope))
        side = parse_side(text.split("~", 1)[-1], location)
        if not {*side.random, *side.offsets} <= {*location.random, *location.offsets}:
            raise ClmError("A scope holds fixed terms. For others, compare fits with clmpy.anova.")
        wide = including(analysis.formulas, "location", *side.terms)
        if not set(wide.predictors()) <= set(analysis.design.observations.examples.predictors):
            analysis = self._observing(wide, data, namespace)
        return analysis, side.terms

    def _observing(self, wide: Formulas, data: Any, namespace: Mapping[str, Any]) -> Analysis:
        from clmpy.inference.selection import on_observations

        seen = self._analysis.design.observations
        return on_observations(self._analysis, extend(seen, wide, data, namespace))

    # Marginal means, diagnostics and resampling

    def marginal_means(
        self,
        factors: str | Sequence[str],
        by: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        which: str = "latent",
        *,
        level: Any = None,
        q: float | Sequence[float] | None = None,
        weights: str = "equal",
        random: str = "zero",
        alpha: float = 0.05,
    ) -> "MarginalMeans":
        """Average the predictions over all combinations of the other factors' levels.

        Covariates are held at their means; one with only two values counts as a factor. So does
        a factor that the formula makes, such as ``I(age > 50)``.

        Parameters
        ----------
        factors : str or list of str
            The columns whose levels are to be compared.
        by : str or list of str, optional
            Columns within whose levels that is done.
        at : dict, optional
            Other values for some columns, such as ``{"dose": [1, 2]}``.
        which : {"latent", "prob", "cumprob", "exceedance", "mean", "quantile"}
            The scale, as in `predict`. A quantile is that of the averaged distribution.
        level, q
            As in `predict`.
        weights : {"equal", "proportional", "observed"}
            Whether the combinations count alike, or as often as they occur in the data. With
            "observed" there is no grid: every row is given the cell's values, keeps its other
            columns, and the rows are averaged (predictive margins).
        random : {"zero", "marginal"}
            For mixed fits: the median group, or the population average.
        alpha : float
            The confidence level is 1 - alpha.

        Returns
        -------
        MarginalMeans
            With `.table`, `.contrasts()`, `.letters()` and `.plot()`.
        """
        from clmpy.effects.means import marginal_means

        options = weights, random, alpha, level, q
        return marginal_means(self._analysis, factors, by, at, which, *options)

    def marginal_effects(
        self,
        variables: str | Sequence[str] | None = None,
        *,
        by: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        which: str | Sequence[str] | None = None,
        comparison: str = "difference",
        level: Any = None,
        q: float | Sequence[float] | None = None,
        random: str = "marginal",
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Average, over the data, what each predictor does to the probabilities and the mean score.

        A number gets its slope, and a factor each level's comparison with the first. Every use of
        a column counts: interactions, transforms, and scale and nominal terms. A number with only
        two values, such as 0 and 1, counts as a factor.

        Parameters
        ----------
        variables : str or list of str, optional
            Columns. By default, all predictors that have the effects asked for.
        by : str or list of str, optional
            Predictors that divide the rows into groups, each averaged over its own rows.
        at : dict, optional
            Values to give every row in turn, such as ``{"week": [4, 12]}``. For a factor among
            `variables`, the levels to compare, with the reference first.
        which : str or list of str, optional
            "prob", "cumprob", "exceedance", "mean", "quantile" or "latent", as in `predict`; or
            "superiority": for each pair of levels, the chance that the later gives a later level
            of the response, with ties counting half. By default "prob", "mean" and, for a factor
            with two levels, "superiority". Quantiles and superiority have no slopes.
        comparison : {"difference", "ratio", "odds_ratio"}
            How a factor's averages are compared. The odds ratio of superiority is the win odds.
        level, q
            As in `predict`.
        random : {"marginal", "zero"}
            For mixed fits: the population average, or the median group.
        alpha : float
            The confidence level is 1 - alpha.

        Returns
        -------
        DataFrame
            `term`, `contrast`, the columns of `by` and `at`, `which`, `level`, any `q`, and the
            estimate with its test and interval.
        """
        from clmpy.effects.marginal import EffectOptions, marginal_effects

        options = EffectOptions(variables, by, at, which, comparison, level, q, random, alpha)
        return marginal_effects(self._analysis, options)

    def residuals(self, kind: str = "surrogate", seed: Any = None) -> pd.Series:
        """Draw a continuous residual for each observation, with groups at their modes.

        Parameters
        ----------
        kind : {"surrogate", "quantile", "uniform"}
            If the model is right, they follow the link's distribution (Liu and Zhang 2018), the
            standard normal (Dunn and Smyth 1996), or the uniform.
        seed : int or Generator, optional

        Returns
        -------
        Series
            On the data's index. A row of frequency weight w appears w times, and one with a
            sampling weight once.
        """
        from clmpy.resampling.simulation import residuals

        return residuals(self._analysis, kind, seed)

    def goodness_of_fit(self) -> pd.DataFrame:
        """Return indices and tests of fit.

        A fit with a robust, clustered or survey covariance has no pseudo-R² and no tests.
        In a fixed fit, concordance and the score have a `std_error` and 95% limits, which follow
        any clusters or survey design. For the other indices, use `bootstrap(statistic=)`.

        Returns
        -------
        DataFrame
            As `estimate`: the pseudo-R² of McFadden, Cox-Snell and Nagelkerke, against the model
            with the same random terms; a mixed fit's `Marginal R²` and `Conditional R²`; the
            `Concordance` of latent values with responses; and the `Ranked probability score`, the
            mean squared error of the cumulative probabilities. Then the `Pearson` and `Deviance`
            tests if this is a fixed fit whose covariate patterns average five observations or
            more. Otherwise, or if expected counts are too small for their p-values, the `Lipsitz`
            test.
        """
        from clmpy.inference.goodness import goodness_of_fit

        return goodness_of_fit(self._analysis)

    def vif(self) -> pd.DataFrame:
        """Return each location term's variance inflation factor, generalized for several columns.

        It comes from the correlations in `cov_params()`, as in Fox and Monette (1992).

        Returns
        -------
        DataFrame
            By term: the factor as `estimate`; `df`; `se_ratio`, its (2 df)th root, which is the
            inflation of a standard error; and a `note` on aliased columns, which are left out.
        """
        from clmpy.inference.collinearity import location_covariance, vif

        return vif(self._analysis, location_covariance(self._analysis))

    def simulate(self, n: int = 1, seed: Any = None, *, newdata: Any = None) -> pd.DataFrame:
        """Simulate responses for the fit's rows or a planned design, with new effects for groups.

        Parameters
        ----------
        n : int
            How many sets of responses.
        seed : int or Generator, optional
        newdata : data frame or dict, optional
            The predictors and groups of a planned design, a row for each response. Groups may
            have any labels, and all are new: none keeps its effect in this fit.

        Returns
        -------
        DataFrame
            Ordered categorical columns 0 to n - 1, on the data's index. A row of frequency weight w
            appears w times, and one with a sampling weight once. The draws follow the model, and
            know nothing of a survey's clusters.
        """
        from clmpy.resampling.simulation import simulate

        return simulate(self._analysis, n, seed, newdata)

    def bootstrap(
        self,
        n: int = 1000,
        kind: str = "parametric",
        seed: Any = None,
        n_jobs: int | None = None,
        *,
        statistic: Callable[[Any], Any] | None = None,
    ) -> "Bootstrap":
        """Refit to resampled data.

        A resample with no proper fit, such as a separated one, is counted and left out. One that
        lacks a response level is kept: an end level's threshold is then infinite, and an inner
        level's two cut-points are equal.

        Parameters
        ----------
        n : int
            How many resamples.
        kind : {"parametric", "case", "cluster"}
            Simulate from the fit; resample observations; or resample the fit's `cluster=`. In a
            mixed fit the independent cases are the outermost groups. For a survey fit, "cluster"
            resamples first-stage units within strata, by Rao and Wu's rescaling bootstrap.
        seed : int or Generator, optional
        n_jobs : int, optional
            Workers, as in joblib. The result does not depend on it.
        statistic : callable, optional
            A function of a fit that returns a number, or a list, dict or Series of numbers. It is
            called with the fit of each resample, which holds the resampled rows and keeps this
            fit's knots and contrasts. By default, the parameters.

        Returns
        -------
        Bootstrap
            With `.draws`, `.bse`, `.conf_int()`, `.n_failed` and `.failures`.
        """
        from clmpy.resampling.bootstrap import bootstrap

        if not (statistic is None or callable(statistic)):
            raise ClmError("statistic= must be a function of a fit, such as lambda fit: fit.llf.")
        of_analysis = None if statistic is None else partial(_apply, statistic, type(self))
        return bootstrap(self._analysis, n, kind, seed, n_jobs, of_analysis)

    # Refitting

    def update(self, formula: str | None = None, data: Any = None, **changes: Any) -> Any:
        """Refit with changes, on the same rows unless other data are given.

        An integration rule that was chosen, by default or by "auto", is chosen afresh.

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
        from clmpy.arguments import updated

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
        from clmpy.inference.selection import stepwise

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
        """The rule that was used, chosen or given: a number of nodes, or "ep"."""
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
            the data, with the parameters held at their estimates.
        """
        if self._analysis.design.in_memory:
            return variances.conditional_modes(self._analysis)
        from clmpy.partitioned.prediction import gathered_modes  # on use: it needs Dask

        return gathered_modes(self._analysis)

    def icc(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the latent intraclass correlation: each factor's share of the latent variance.

        With random slopes or scale effects, the variances are averages over the rows. Two
        observations from one inner group correlate by the sum of its share and its outer groups'.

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


def _apply(statistic: Callable[[Any], Any], kind: type[Result], analysis: Analysis) -> Any:
    return statistic(kind(analysis, quiet=True))


def result_of(analysis: Analysis) -> CLMResult | CLMMResult:
    """Wrap a fit for the caller."""
    return (CLMMResult if analysis.fit.model.blocks else CLMResult)(analysis)
