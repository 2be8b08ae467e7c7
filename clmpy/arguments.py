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
from clmpy.design.reading import observe_again, read_formulas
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
    clustered: bool,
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
    if cov_type is None:
        cov_type = "cluster" if clustered else "nonrobust"
    check_choice("cov_type", cov_type, ["nonrobust", "robust", "cluster"])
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
    return ModelOptions(link, threshold, guessing, rule, cov_type, control, bool(small_sample))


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
    data_changes = {
        name: changes[name] for name in ("weights", "cluster", "levels") if name in changes
    }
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
    design = make_design(seen, formulas)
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
    arguments = {
        "link": old.link,
        "threshold": old.threshold,
        "guessing": True if old.guessing is None else old.guessing,
        "nAGQ": old.rule.nAGQ if isinstance(old.rule, Rule) else old.rule,
        "cov_type": None if "cluster" in changes else old.cov_type,
        "small_sample": old.small_sample,
        "control": old.control,
    }
    others = ["scale", "nominal", "weights", "cluster", "levels", "start"]
    for name in changes:
        if name not in (known := [*arguments, *others]):
            raise ClmError(f"update() cannot change {name!r}. {suggest(name, known)}")
    arguments |= {name: changes[name] for name in arguments if name in changes}
    keeps_clusters = seen.examples.cluster is not None and arguments["cov_type"] in (
        None,
        "cluster",
    )
    clustered = changes["cluster"] is not None if "cluster" in changes else keeps_clusters
    options = read_options(clustered=clustered, **arguments)

    formulas = read_formulas(
        ". ~ ." if formula is None else formula,
        changes.get("scale", "."),
        changes.get("nominal", "."),
        analysis.formulas,
    )
    if changes.get("nAGQ") not in (None, 1) and not formulas.groups:
        raise ClmError("nAGQ= is for random terms, and this model has none. Leave it out.")
    return formulas, options
