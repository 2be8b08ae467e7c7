"""Anchored estimates, with standard errors by the delta method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import qr

from clmpy.analysis import Analysis
from clmpy.inference.anchoring.anchors import Anchoring
from clmpy.inference.anchoring.groups import Groups
from clmpy.inference.estimates import null_distribution, wald_limits
from clmpy.inference.tests import wald
from clmpy.numerics.arrays import Floats, Mask
from clmpy.report.tables import Table
from clmpy.significance import NullDistribution, reported_gradients


class _Linear(NamedTuple):
    """Functions of the fit's parameters, near the estimate."""

    value: Floats
    jacobian: Floats


def parameter_table(anchoring: Anchoring, metric: bool, alpha: float) -> Table:
    """Tabulate the intercept, slopes, sigma and cut-points, and whatever else the model has."""
    analysis, roles, sources = anchoring.analysis, anchoring.roles, anchoring.sources
    fit = analysis.fit
    linear = _linearised(analysis, anchoring)
    aliased = anchoring.inherited(fit.aliased)
    reasons = {
        "aliased": aliased,
        "pinned": anchoring.pinned,
        "on the boundary": anchoring.inherited(fit.on_boundary),
    }
    tested, positive = np.isin(roles, ["location", "scale"]), np.isin(roles, ["sigma", "sd"])
    table = _wald_table(analysis, linear, anchoring.index, reasons, tested, positive, alpha)
    unitless = np.isin(roles, ["link", "guessing", "cor"])  # these keep their own kinds of limit
    null = null_distribution(analysis)
    lower, upper = wald_limits(analysis, null, alpha)
    as_fitted = {"estimate": fit.estimates, "lower": lower, "upper": upper, **null.columns()}
    for name, values in as_fitted.items():
        table.loc[unitless, name] = values[sources[unitless]]
    notes = anchoring.notes()
    if metric:
        from clmpy.inference.anchoring.metric import for_parameters  # on use, for scipy.special

        slopes = _Linear(*(part[(roles == "location") & ~aliased] for part in linear))
        table = _beside(analysis, table, *for_parameters(anchoring), "all slopes", slopes, notes)
    return _finished(table, "aliased", "Estimates on the rating metric", notes)


def group_table(groups: Groups, metric: bool, alpha: float) -> Table:
    """Tabulate the groups' means and sigmas, their differences, and effect sizes."""
    anchoring, analysis = groups.anchoring, groups.anchoring.analysis
    linear = _linearised(analysis, lambda reported: groups(anchoring(reported)))
    quantity = groups.index.get_level_values("quantity")
    tested, positive = ~quantity.isin(["mean", "sigma"]), quantity == "sigma"
    reasons = {"not estimable": groups.void}
    table = _wald_table(analysis, linear, groups.index, reasons, tested, positive, alpha)
    notes = anchoring.notes() + groups.notes()
    if len(groups.rows) > 2:
        notes.append("Tests and limits are not adjusted for the number of comparisons.")
    if metric:
        from clmpy.inference.anchoring.metric import for_groups  # on use, for scipy.special

        means = (part[(quantity == "mean") & ~groups.void] for part in linear)
        moves, name = _Linear(*(part[1:] - part[:1] for part in means)), ("mean", "all equal")
        table = _beside(analysis, table, *for_groups(groups), name, moves, notes)
    return _finished(table, "not estimable", "Groups on the rating metric", notes)


def _linearised(analysis: Analysis, function: Callable[[Floats], Floats]) -> _Linear:
    estimates = np.nan_to_num(analysis.fit.estimates, posinf=0)
    jacobian = analysis.fit.scaling.jvp(estimates, np.eye(estimates.size), function)
    return _Linear(function(estimates), jacobian)


def _wald_table(
    analysis: Analysis,
    linear: _Linear,
    index: pd.Index,
    reasons: dict[str, Mask],
    tested: Mask,
    positive: Mask,
    alpha: float,
) -> pd.DataFrame:
    """Add errors, tests and limits, but for the rows that have one of `reasons` to lack them."""
    fit, (value, jacobian) = analysis.fit, linear
    error = np.sqrt(np.einsum("ij,ji->i", jacobian, fit.reported_covariance.times(jacobian.T)))
    reasons = reasons | {
        "undetermined": ~fit.determines(jacobian),
        "fixed by the model": error == 0,
    }
    note = np.select(list(reasons.values()), list(reasons), "")
    error[note != ""] = np.nan
    null = NullDistribution.each(
        fit, lambda: (jacobian * (note == "")[:, None]) @ reported_gradients(fit)
    )
    z, reach = np.where(tested, value / error, np.nan), null.critical(alpha) * error
    ratio = np.exp(reach / value)
    columns = {
        "estimate": value,
        "std_error": error,
        "statistic": z,
        **null.columns(),
        "p_value": null.two_sided(z),
        "lower": np.where(positive, value / ratio, value - reach),
        "upper": np.where(positive, value * ratio, value + reach),
        "note": null.noted(note),
    }
    return pd.DataFrame(columns, index)


def _beside(
    analysis: Analysis,
    table: pd.DataFrame,
    metric: pd.DataFrame,
    f_test: list[float],
    name: Any,
    joint: _Linear,
    notes: list[str],
) -> pd.DataFrame:
    """Join the metric analysis, and a row with its F test and Wald's test that `joint` is zero."""
    table = table.join(metric.add_prefix("metric_"))
    table.insert(table.columns.size - 1, "note", table.pop("note"))
    table.insert(3, "df", np.nan)
    notes.append("The metric_ columns take the ratings for independent numbers: least squares.")
    if not f_test:
        return table
    # Groups that differ only through additive terms have fewer free differences than pairs.
    unit = np.abs(joint.jacobian).max(axis=0).clip(1e-300)
    triangle, order = qr((joint.jacobian / unit).T, mode="r", pivoting=True)
    free = order[: np.count_nonzero(np.abs(triangle.diagonal()) > 1e-9)]
    matrix, estimates = joint.jacobian[free], np.nan_to_num(analysis.fit.estimates)
    test = wald(analysis, matrix, matrix @ estimates - joint.value[free])
    last = pd.DataFrame([f_test], pd.Index([name]), metric.columns).add_prefix("metric_")
    last = last.assign(**{key: value for key, value in test._asdict().items() if key in table})
    notes.append("The last row has Wald's χ² on df, and the usual F on df and metric_df.")
    return pd.concat([table, last]).rename_axis(table.index.names)


def _finished(table: pd.DataFrame, void: str, title: str, notes: list[str]) -> Table:
    table.loc[table["note"] == void, table.columns[:-1]] = np.nan
    return Table.of(table, title, notes)
