"""Checking the arguments of `clm` and `clmm`, and applying the changes that `update` makes."""

import inspect
from collections import ChainMap
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from clmpy import links
from clmpy.analysis import Analysis, analyse, given_start
from clmpy.design.design import make_design
from clmpy.design.observations import Observations
from clmpy.design.reading import observe_again, read_formulas
from clmpy.design.survey import Survey
from clmpy.design.terms import Formulas
from clmpy.errors import ClmError, check_choice, suggest
from clmpy.fitting.control import Control
from clmpy.fitting.problem import ModelOptions
from clmpy.likelihood.thresholds import Thresholds
from clmpy.mixed.rules import Rule, rule_for


def read_options(
    *,
    link: Any,
    threshold: Any,
    guessing: Any,
    nAGQ: Any,
    cov_type: Any,
    small_sample: Any,
    control: Any,
    weight_type: Any,
    clustered: bool,
    surveyed: bool,
) -> ModelOptions:
    """Check the options, before any data are read."""
    Thresholds(threshold, 2)
    if guessing is None or isinstance(guessing, bool | np.bool_):
        guessing = None if guessing else 0.0
    elif not (isinstance(guessing, Real) and 0 <= float(guessing) < 1):
        raise ClmError(f"guessing= must be True, or a share from 0 to below 1, not {guessing!r}.")
    is_count = isinstance(nAGQ, Integral) and not isinstance(nAGQ, bool)
    is_name = nAGQ is None or (isinstance(nAGQ, str) and nAGQ in ("auto", "ep"))
    if not (nAGQ not in (0, -1) if is_count else is_name):
        raise ClmError(
            "nAGQ must be None, 'auto', 'ep', 1 (Laplace), a larger whole number (adaptive "
            f"quadrature) or minus such a number (plain quadrature), not {nAGQ!r}."
        )
    if not isinstance(small_sample, bool | np.bool_):
        raise ClmError(f"small_sample= must be True or False, not {small_sample!r}.")
    if cov_type is not None:
        check_choice("cov_type", cov_type, ["nonrobust", "robust", "cluster", "survey"])
    if cov_type == ("nonrobust" if surveyed else "survey"):
        raise ClmError(
            "Sampling weights need the design's covariance. Leave out cov_type=."
            if surveyed
            else "cov_type='survey' needs survey=, or weights= with weight_type='sampling'."
        )
    cov_type = "survey" if surveyed else cov_type or ("cluster" if clustered else "nonrobust")
    if clustered != (cov_type == "cluster"):
        raise ClmError(
            f"cov_type={cov_type!r} does not use cluster=. Leave one of the two out."
            if clustered
            else "cov_type='cluster' needs cluster=, the column that names each row's cluster."
        )
    if not isinstance(control, Control | None):
        raise ClmError("control= must be a clmpy.Control(...).")
    rule = rule_for(int(nAGQ)) if is_count else nAGQ
    link, control = links.get(link), control or Control()
    return ModelOptions(
        link, threshold, guessing, rule, cov_type, control, bool(small_sample), weight_type
    )


def read_weights(weights: Any, weight_type: Any, cluster: Any, survey: Any) -> dict[str, Any]:
    """Return the weights and clusters to read. Sampling weights become a `Survey` with both."""
    if weight_type is not None:
        check_choice("weight_type", weight_type, ["frequency", "sampling"])
    if isinstance(weights, Survey) or not isinstance(survey, Survey | None):
        raise ClmError("Give a survey's design as survey=clmpy.Survey(weights, ...).")
    if survey and not (weights is None and weight_type is None and cluster is None):
        raise ClmError(
            "survey= replaces weights=, weight_type= and cluster=. Leave them out, and give the "
            "weights and clusters to clmpy.Survey."
        )
    if weight_type == "sampling":
        if weights is None:
            raise ClmError("weight_type='sampling' needs weights=.")
        survey = Survey(weights, cluster=cluster)
    return {"weights": survey or weights, "cluster": None if survey else cluster}


def check_weight_type(seen: Observations, options: ModelOptions) -> Observations:
    """Refuse fractional weights that have no type, and warn of whole ones that are no counts."""
    if options.weight_type or options.cov_type == "survey":
        return seen
    choices = (
        "Give weight_type='sampling' for survey or inverse-probability weights (or survey= for "
        "strata and clusters), or weight_type='frequency' if each row stands for so many "
        "observations."
    )
    if seen.has_fractional_weights:
        raise ClmError(f"The weights are not whole numbers, so their meaning is unclear. {choices}")
    if not seen.weights_look_sampled:
        return seen
    return seen.with_warning(
        "The weights were taken for frequencies, but they are large and the rows are no table of "
        f"counts. If they are sampling weights, the standard errors are far too small. {choices}"
    )


def callers_namespace() -> Mapping[str, Any]:
    """Return the names that are visible where the calling function was called."""
    frame: Any = inspect.currentframe()
    frame = frame.f_back.f_back
    return ChainMap(frame.f_locals, frame.f_globals) if frame else {}


def updated(
    analysis: Analysis,
    formula: str | None,
    data: Any,
    changes: Mapping[str, Any],
    namespace: Mapping[str, Any],
) -> Analysis:
    """Refit with some arguments of `clm` or `clmm` changed."""
    formulas, options = revised(analysis, formula, changes)
    seen = analysis.design.observations
    data_changes = _revised_weights(analysis, changes)[1]
    data_changes |= {name: changes[name] for name in ["levels"] if name in changes}
    same_rows = (
        data is None and not data_changes and formulas.response == analysis.formulas.response
    )
    grouped_by = {variable for group in formulas.groups for variable in group.variables}
    held = seen.examples
    observed = set(formulas.predictors()) <= set(held.predictors) and grouped_by <= set(held.labels)
    # A Dask frame is shuffled by its groups.
    observed &= analysis.design.in_memory or formulas.groups == analysis.formulas.groups
    if not (same_rows and observed) or seen.warnings:  # those may be about a dropped column
        seen = observe_again(seen, formulas, data, namespace, **data_changes)
    design = make_design(check_weight_type(seen, options), formulas)
    start = changes.get("start")
    # No warm start, so that the result does not depend on the fit that was updated.
    return analyse(design, options, None if start is None else given_start(design, start))


def revised(
    analysis: Analysis, formula: str | None, changes: Mapping[str, Any]
) -> tuple[Formulas, ModelOptions]:
    """Apply the changes to a fit's formulas and options."""
    if not isinstance(formula, str | None):
        raise ClmError(
            "update() takes a formula first, such as '. ~ . + x'. Pass a frame as data=."
        )
    old, seen = analysis.fit.options, analysis.design.observations
    weight_type, weighting = _revised_weights(analysis, changes)
    arguments = {
        "link": old.link,
        "threshold": old.threshold,
        "guessing": True if old.guessing is None else old.guessing,
        "nAGQ": old.rule.nAGQ if isinstance(old.rule, Rule) else old.rule,
        "cov_type": None if "cluster" in weighting or old.cov_type == "survey" else old.cov_type,
        "small_sample": old.small_sample,
        "control": old.control,
    }
    others = ["scale", "nominal", "weights", "weight_type", "survey", "cluster", "levels", "start"]
    for name in changes:
        if name not in (known := [*arguments, *others]):
            raise ClmError(f"update() cannot change {name!r}. {suggest(name, known)}")
    arguments |= {name: changes[name] for name in arguments if name in changes}
    keeps_clusters = seen.examples.cluster is not None and arguments["cov_type"] in (
        None,
        "cluster",
    )
    clustered = weighting["cluster"] is not None if "cluster" in weighting else keeps_clusters
    surveyed = isinstance(weighting.get("weights", _survey_of(seen)), Survey)
    options = read_options(
        weight_type=weight_type, clustered=clustered, surveyed=surveyed, **arguments
    )

    formulas = read_formulas(
        ". ~ ." if formula is None else formula,
        changes.get("scale", "."),
        changes.get("nominal", "."),
        analysis.formulas,
    )
    if changes.get("nAGQ") not in (None, 1) and not formulas.groups:
        raise ClmError("nAGQ= is for random terms, and this model has none. Leave it out.")
    return formulas, options


def _survey_of(seen: Observations) -> Survey | None:
    survey = seen.examples.sample.survey
    return survey.given if survey else None


def _revised_weights(analysis: Analysis, changes: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the weights' type after the changes, and the weights and clusters to read again."""
    seen, old_type = analysis.design.observations, analysis.fit.options.weight_type
    given = {name: changes[name] for name in ("weights", "cluster") if name in changes}
    survey, weight_type = _survey_of(seen), changes.get("weight_type", old_type)
    if survey and not (given or changes.keys() & {"weight_type", "survey"}):
        return old_type, {}
    if changes.get("survey") is not None or (survey and ("survey" in changes or not old_type)):
        weight_type, survey = changes.get("weight_type"), changes.get("survey", survey)
        weights, cluster = given.get("weights"), given.get("cluster")
        return weight_type, read_weights(weights, weight_type, cluster, survey)
    if "weights" in given and given["weights"] is None:
        weight_type = changes.get("weight_type")
    if not survey and weight_type != "sampling":
        read_weights(given.get("weights"), weight_type, None, None)
        return weight_type, given
    held = {"weights": survey.weights, "cluster": survey.cluster} if survey else seen.weighting
    return weight_type, read_weights(weight_type=weight_type, survey=None, **held | given)
