"""The public functions: `clm` and `clmm`, and the comparison of their fits."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast

import pandas as pd

from clmpy.analysis import analyse, given_start
from clmpy.arguments import callers_namespace, check_weight_type, read_options, read_weights
from clmpy.design.design import make_design
from clmpy.design.reading import read_data, read_formulas
from clmpy.design.source import is_partitioned
from clmpy.design.survey import Survey
from clmpy.errors import ClmError
from clmpy.fitting.control import Control
from clmpy.links import Link
from clmpy.results.results import CLMMResult, CLMResult, Result, result_of


def clm(
    formula: str,
    data: Any,
    *,
    scale: str | None = None,
    nominal: str | None = None,
    link: str | Link = "logit",
    threshold: str = "flexible",
    weights: Any = None,
    weight_type: Literal["frequency", "sampling"] | None = None,
    survey: Survey | None = None,
    levels: Sequence[Any] | None = None,
    guessing: bool | float | None = None,
    missing: str = "drop",
    cov_type: str | None = None,
    cluster: Any = None,
    small_sample: bool = True,
    start: Any = None,
    control: Control | None = None,
) -> CLMResult:
    """Fit a cumulative link model by maximum likelihood.

    The model is P(Y ≤ j) = F((θⱼ + w′γⱼ - x′β - offset) / exp(s′ζ + scale offset)), so a
    positive β favours later levels.

    Parameters
    ----------
    formula : str
        Such as ``"rating ~ temp * contact + offset(log(dose))"``.
    data : pandas, polars, pyarrow or Dask frame, or dict of arrays
        It is never changed, and later changes to it do not reach the result.
    scale, nominal : str, optional
        One-sided formulas for the log sd of the error, and for effects on each threshold.
    link : str or Link
        "logit", "probit", "cloglog", "loglog" or "cauchit"; "aranda-ordaz", "log-gamma" or "t",
        whose shape is estimated; or an object from `clmpy.links` that fixes the shape.
    threshold : {"flexible", "equidistant", "symmetric", "symmetric2"}
        The structure of the thresholds. "symmetric2" is symmetric about zero.
    weights : str or array, optional
        How many times each row counts, or its sampling weight.
    weight_type : {"frequency", "sampling"}, optional
        By default whole weights are frequencies, and fractions are refused. Sampling weights,
        such as inverse-probability weights, are a `Survey` of these weights and any `cluster`.
    survey : Survey, optional
        A sampling design, in place of `weights`, `weight_type` and `cluster`.
    levels : sequence, optional
        The response's levels, lowest first. Needed for text without a declared order.
    guessing : bool or float, optional
        True estimates, and a number fixes, the share of responses drawn uniformly at random.
    missing : {"drop", "raise"}
        What to do with a row that misses a value. The summary counts dropped rows.
    cov_type : {"nonrobust", "robust", "cluster"}, optional
        By default "cluster" if `cluster` is given, and otherwise "nonrobust". Sampling weights
        always get the design's covariance.
    cluster : str or array, optional
        Each row's cluster, for a clustered sandwich covariance.
    small_sample : bool
        Whether p-values and limits allow for few clusters, a survey's df or, in `clmm`, few groups.
        False gives normal and χ² ones. Estimates, standard errors and statistics stay the same.
    start : array or dict, optional
        Starting values, in the order of `params` or by name.
    control : Control, optional
        Tolerance, iteration limit, threads and the progress display.

    Returns
    -------
    CLMResult

    Raises
    ------
    ClmError
        If the input cannot be used. The message names the cause and the next step.

    Examples
    --------
    >>> from clmpy import clm, datasets
    >>> fit = clm("rating ~ contact + temp", data=datasets.load_wine())
    >>> round(fit.llf, 3)
    -86.492
    """
    arguments = dict(locals())
    return cast(CLMResult, _fit(False, callers_namespace(), nAGQ=None, **arguments))


def clmm(
    formula: str,
    data: Any,
    *,
    scale: str | None = None,
    nominal: str | None = None,
    link: str | Link = "logit",
    threshold: str = "flexible",
    weights: Any = None,
    weight_type: Literal["frequency", "sampling"] | None = None,
    survey: Survey | None = None,
    levels: Sequence[Any] | None = None,
    guessing: bool | float | None = None,
    missing: str = "drop",
    cov_type: str | None = None,
    cluster: Any = None,
    small_sample: bool = True,
    start: Any = None,
    control: Control | None = None,
    nAGQ: int | Literal["auto", "ep"] | None = None,
) -> CLMMResult:
    """Fit a cumulative link mixed model: `clm` with normal random effects in the location.

    Parameters
    ----------
    formula : str
        With random terms such as ``(1 | g)``, ``(1 + x | g)``, ``(0 + x | g)``, ``(x || g)``,
        ``(1 | a/b)`` and ``(1 | a:b)``. They may be nested or crossed.
    data, scale, nominal, link, threshold, levels, guessing, missing, small_sample, start, control
        As in `clm`.
    weights : str or array, optional
        How many times each row counts within its groups.
    weight_type, survey
        As in `clm`, for nested groups. Sampling weights that are constant within the outermost
        groups weight those groups; others that differ between groups need `Survey.group_weights`.
    cov_type, cluster
        As in `clm`. The independent units are the outermost groups, or coarser clusters.
    nAGQ : int, "auto" or "ep", optional
        How the random effects are integrated out. By default, Laplace's approximation, unless an
        accurate integral would move an estimate by more than 0.2 standard errors. 1 is Laplace's
        whatever happens, as in R; k > 1 adaptive Gauss-Hermite quadrature with k nodes in each
        dimension; -k the plain rule; and "ep" expectation propagation. "auto" adds nodes until the
        fit stops moving, or uses "ep" where quadrature is impossible: it needs nested factors, and
        at most four random effects on a row.

    Returns
    -------
    CLMMResult

    Raises
    ------
    ClmError
        If the input cannot be used. The message names the cause and the next step.

    Examples
    --------
    >>> from clmpy import clmm, datasets
    >>> fit = clmm("rating ~ contact + temp + (1 | judge)", data=datasets.load_wine())
    >>> round(fit.llf, 3)
    -81.565
    """
    arguments = dict(locals())
    return cast(CLMMResult, _fit(True, callers_namespace(), **arguments))


def _fit(
    mixed: bool,
    namespace: Mapping[str, Any],
    *,
    formula: str,
    data: Any,
    scale: str | None,
    nominal: str | None,
    weights: Any,
    survey: Any,
    levels: Any,
    missing: str,
    cluster: Any,
    start: Any,
    **settings: Any,
) -> CLMResult | CLMMResult:
    reading = read_weights(weights, settings["weight_type"], cluster, survey)
    clustered, surveyed = reading["cluster"] is not None, isinstance(reading["weights"], Survey)
    options = read_options(clustered=clustered, surveyed=surveyed, **settings)
    random = read_formulas(formula, scale, nominal).location.random
    if random and not mixed:
        raise ClmError(f"clm takes no random terms such as {random[0]}. Use clmm.")
    if mixed and not random:
        raise ClmError("clmm needs a random term such as (1 | judge). Without one, use clm.")
    texts = formula, scale, nominal
    read = read_data
    if is_partitioned(data):
        from clmpy.partitioned.observations import read_frame  # on use: it needs Dask

        read = read_frame
    formulas, observations = read(texts, data, namespace, levels=levels, missing=missing, **reading)
    design = make_design(check_weight_type(observations, options), formulas)
    return result_of(
        analyse(design, options, None if start is None else given_start(design, start))
    )


def anova(*fits: Result) -> pd.DataFrame:
    """Compare fits of the same data by likelihood ratio, fixed with mixed included.

    A test of one variance uses the boundary mixture of chi-squares, and says so. Fits that are
    not nested get their AIC and BIC but no p-value. Mixed fits whose integration rules were chosen
    by default are brought to the most accurate of them.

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
        How many sets of responses to draw from the smaller fit.
    seed : int or Generator, optional
    n_jobs : int, optional
        Workers, as in joblib. The result does not depend on it.

    Returns
    -------
    DataFrame
        As from `anova`.
    """
    from clmpy.resampling.bootstrap import bootstrap_ratio

    if not (isinstance(first, Result) and isinstance(second, Result)):
        raise ClmError("bootstrap_anova compares two fits.")
    return bootstrap_ratio(first._analysis, second._analysis, n, seed, n_jobs)
