"""The sandwich covariance A⁻¹ (Σ s s′) A⁻¹ (Huber 1967), with no small-sample factor."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from clmpy.errors import ClmError
from clmpy.fitting.problem import MAX_PARAMETERS, ScaledProblem
from clmpy.likelihood import bounds as chain
from clmpy.likelihood.conditional import Conditional
from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.mixed.grouping import Grouping, is_nested
from clmpy.mixed.marginal import MarginalLikelihood
from clmpy.mixed.rules import Rule
from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.information import Covariance

CUTS_THROUGH = (
    "cluster= cuts through the groups of a random term. Cluster by the outermost grouping factor, "
    "or by something coarser."
)


def check_sandwich(problem: ScaledProblem) -> None:
    """Refuse, before it is fitted, a model that can have no sandwich covariance."""
    if problem.model.size > MAX_PARAMETERS:
        raise ClmError(
            f"A robust covariance allows {MAX_PARAMETERS:,} parameters. Round the response."
        )
    if problem.grouping and problem.grouping.outermost is None:
        raise ClmError(
            "A robust covariance needs independent clusters, but crossed grouping factors tie "
            "all the rows together. Use cov_type='nonrobust'."
        )


def independent_units(rows: Rows, grouping: Grouping | None) -> Codes | None:
    """Number each row's cluster or outermost group from 0; None if the rows are independent."""
    units = rows.cluster
    if grouping:
        groups = rows.groups[grouping.outermost]
        if units is not None and not is_nested(groups, units):
            raise ClmError(CUTS_THROUGH)
        units = groups if units is None else units
    return None if units is None else np.unique(units, return_inverse=True)[1].astype(np.int32)


def sandwich(problem: ScaledProblem, x: Floats, bread: Covariance) -> tuple[Covariance, int | None]:
    """Return the robust covariance, and the number of clusters if there are any."""
    model, data, n_units = problem.model, problem.data, None
    if problem.grouping or data.template.cluster is not None:
        meats, counts = zip(
            *data.map_parts(partial(_unit_meat, model, problem.rule, x)), strict=True
        )
        meat, n_units = np.sum(meats, axis=0), sum(counts)
        if n_units == 1:
            raise ClmError("There is only one cluster, and a clustered covariance needs many.")
    else:
        meat = data.sum(partial(_row_meat, model, x))
    return from_meat(meat, bread), n_units


def from_meat(meat: Floats, bread: Covariance) -> Covariance:
    """Return bread × meat × bread."""
    values, vectors = np.linalg.eigh(meat)
    return Covariance(bread.times(vectors * np.sqrt(np.maximum(values, 0))), bread.flat)


def row_scores(model: Model, x: Floats, rows: Rows, multiplier: Floats) -> Floats:
    """Return the (n, p) weighted scores of independent rows, each times its multiplier."""
    each, by_row = np.arange(len(rows), dtype=np.int32), Conditional.at(model, rows, x)
    return chain.gradient_by_group(model, rows, by_row.row_gradient(), each, len(rows), multiplier)


def _row_meat(model: Model, x: Floats, rows: Rows) -> Floats:
    """Return Σ w s s′. A weight counts rows, so each of them has its own score."""
    scores = row_scores(model, x, rows, rows.weights**-0.5)
    return scores.T @ scores


def _unit_meat(model: Model, rule: Rule | None, x: Floats, rows: Rows) -> tuple[Floats, int]:
    """Return Σ s s′ over clusters, and their number."""
    units = independent_units(rows, Grouping.of(rows.groups, model.widths) if rule else None)
    assert units is not None
    scores = score_function(model, rule, rows, units)(x)
    return scores.T @ scores, len(scores)


def score_function(
    model: Model, rule: Rule | None, rows: Rows, units: Codes
) -> Callable[[Floats], Floats]:
    """Make the function from the parameters to the (units, p) scores of the rows' units."""
    if rule:
        rows = replace(rows, cluster=units)
        return MarginalLikelihood(model, rows, Grouping.of(rows.groups, model.widths), rule).scores

    def scores(x: Floats) -> Floats:
        by_row, count = Conditional.at(model, rows, x).row_gradient(), int(units.max()) + 1
        return chain.gradient_by_group(model, rows, by_row, units, count, rows.nominal[0])

    return scores
