"""A fit with changes to its model or its data."""

from collections.abc import Mapping
from typing import Any

from clmpy.analysis import Analysis, analyse, given_start
from clmpy.design.design import make_design
from clmpy.design.reading import observe_again, read_formulas
from clmpy.design.terms import Formulas
from clmpy.errors import ClmError, suggest
from clmpy.fitting.problem import ModelOptions
from clmpy.results.arguments import read_options


def updated(
    analysis: Analysis,
    formula: str | None,
    data: Any,
    changes: Mapping[str, Any],
    namespace: Mapping[str, Any],
) -> Analysis:
    """Refit with some arguments of `clm` or `clmm` changed."""
    formulas, choices = revised(analysis, formula, changes)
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
    # The fit takes the same route as a new one, so that it cannot depend on its history.
    return analyse(design, choices, None if start is None else given_start(design, start))


def revised(
    analysis: Analysis, formula: str | None, changes: Mapping[str, Any]
) -> tuple[Formulas, ModelOptions]:
    """Apply the changes to a fit's formulas and options."""
    if not isinstance(formula, str | None):
        raise ClmError(
            "update() takes a formula first, such as '. ~ . + x'. Pass a frame as data=."
        )
    old, seen = analysis.fit.refit_options, analysis.design.observations
    options = {
        "link": old.link,
        "threshold": old.threshold,
        "guessing": True if old.guessing is None else old.guessing,
        "nAGQ": old.rule if isinstance(old.rule, str) else old.rule.nAGQ,
        "cov_type": None if "cluster" in changes else old.cov_type,
        "control": old.control,
    }
    others = ["scale", "nominal", "weights", "cluster", "levels", "start"]
    for name in changes:
        if name not in (known := [*options, *others]):
            raise ClmError(f"update() cannot change {name!r}. {suggest(name, known)}")
    options |= {name: changes[name] for name in options if name in changes}
    keeps_clusters = seen.examples.cluster is not None and options["cov_type"] in (None, "cluster")
    clustered = changes["cluster"] is not None if "cluster" in changes else keeps_clusters
    choices = read_options(clustered=clustered, **options)

    formulas = read_formulas(
        ". ~ ." if formula is None else formula,
        changes.get("scale", "."),
        changes.get("nominal", "."),
        analysis.formulas,
    )
    if changes.get("nAGQ", 1) != 1 and not formulas.groups:
        raise ClmError("nAGQ= is for random terms, and this model has none. Leave it out.")
    return formulas, choices
