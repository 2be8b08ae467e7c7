"""Tables of anchored estimates by the delta method, beside least squares on the ratings."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import orth, qr

from clmpy.analysis import Analysis
from clmpy.errors import ClmError
from clmpy.inference.anchoring import Anchoring, Groups
from clmpy.inference.estimates import null_distribution, wald_limits
from clmpy.inference.tests import wald
from clmpy.numerics.arrays import Floats, Indices, Mask
from clmpy.numerics.whitening import whiten
from clmpy.report.tables import Table
from clmpy.significance import NullDistribution, reported_gradients

COLUMNS = ["estimate", "std_error", "statistic", "df", "p_value"]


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
        slopes = _Linear(*(part[(roles == "location") & ~aliased] for part in linear))
        table = _with_metric(
            analysis, table, *for_parameters(anchoring), "all slopes", slopes, notes
        )
    return _titled(table, "aliased", "Estimates on the rating metric", notes)


def group_table(groups: Groups, metric: bool, alpha: float) -> Table:
    """Tabulate the groups' means and sigmas, their differences, and effect sizes."""
    anchoring, analysis = groups.anchoring, groups.anchoring.analysis
    linear = _linearised(analysis, lambda reported: groups(anchoring(reported)))
    quantity = groups.index.get_level_values("quantity")
    tested, positive = ~quantity.isin(["mean", "sigma"]), quantity == "sigma"
    reasons = {"not estimable": groups.not_estimable}
    table = _wald_table(analysis, linear, groups.index, reasons, tested, positive, alpha)
    notes = anchoring.notes() + groups.notes()
    if len(groups.rows) > 2:
        notes.append("Tests and limits are not adjusted for the number of comparisons.")
    if metric:
        means = (part[(quantity == "mean") & ~groups.not_estimable] for part in linear)
        moves, name = _Linear(*(part[1:] - part[:1] for part in means)), ("mean", "all equal")
        table = _with_metric(analysis, table, *for_groups(groups), name, moves, notes)
    return _titled(table, "not estimable", "Groups on the rating metric", notes)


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
    z, half_width = np.where(tested, value / error, np.nan), null.critical(alpha) * error
    ratio = np.exp(half_width / value)
    columns = {
        "estimate": value,
        "std_error": error,
        "statistic": z,
        **null.columns(),
        "p_value": null.two_sided(z),
        "lower": np.where(positive, value / ratio, value - half_width),
        "upper": np.where(positive, value * ratio, value + half_width),
        "note": null.noted(note),
    }
    return pd.DataFrame(columns, index)


def _with_metric(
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


def _titled(table: pd.DataFrame, missing: str, title: str, notes: list[str]) -> Table:
    table.loc[table["note"] == missing, table.columns[:-1]] = np.nan
    return Table.of(table, title, notes)


class LeastSquares:
    """The regression of the levels' positions on the location columns.

    Each stratum of the sample has its own residual variance. A contrast is a line of weights on
    the intercept and the slopes.
    """

    def __init__(self, anchoring: Anchoring, strata: Indices | int = 0, n_strata: int = 1) -> None:
        if anchoring.analysis.survey:
            raise ClmError(
                "metric=True is ordinary least squares, whose errors and tests ignore a survey "
                "design. Leave it out."
            )
        design = anchoring.analysis.design
        rows, row_of = design.rows, design.observations.row_of
        rows, weights = (
            rows if row_of is None else rows.take(row_of),
            design.observations.sample.weights,
        )
        weights = np.ones(len(rows)) if weights is None else weights
        columns, self._size = np.concatenate([rows.nominal, rows.location]), weights.sum()
        self._forward = whiten([columns], weights, True, True, None).forward
        white, ratings = self._forward @ columns, anchoring.position(rows.level)
        self._coefficients = white @ (weights * ratings) / self._size
        squares = (ratings - self._coefficients @ white) ** 2
        squares[squares < 1e-20 * anchoring.step**2] = 0  # what rounding leaves of a perfect fit
        self._residual_df = self._size - len(white)
        if self._residual_df <= 0 or not weights @ squares:
            raise ClmError("Least squares fits every rating exactly. Leave metric=True out.")
        self._pooled = weights @ squares / self._residual_df
        grams, sums = [], []
        for stratum in range(n_strata):
            own = weights * (strata == stratum)
            grams.append(white * own @ white.T / self._size)
            sums.append((own @ squares, own.sum() - grams[-1].trace()))  # less its leverage
        self._grams, (total, df) = np.array(grams), np.transpose(sums)
        lone = df < 1e-8  # a stratum of one observation borrows the pooled variance
        self._df = np.where(lone, self._residual_df, df)
        self.sigma = np.sqrt(np.where(lone, self._pooled, total / self._df))

    def t_tests(self, contrasts: Floats, value: Floats | float = 0.0) -> Floats:
        """Return `COLUMNS` for each contrast less `value`, with Satterthwaite's df."""
        white = contrasts @ self._forward.T
        shares = ((white @ self._grams) * white).sum(axis=-1).T * self.sigma**2 / self._size
        estimate, variance = white @ self._coefficients - value, shares.sum(axis=1)
        t, df = estimate / np.sqrt(variance), variance**2 / (shares**2 @ (1 / self._df))
        return np.column_stack([estimate, np.sqrt(variance), t, df, 2 * special.stdtr(df, -abs(t))])

    def f_test(self, contrasts: Floats) -> list[float]:
        """Return `COLUMNS` for the test that all are zero, with one variance for all rows."""
        white = self._forward @ contrasts.T
        basis = orth(white / np.linalg.norm(white, axis=0).clip(1e-300), rcond=1e-9)
        explained = self._coefficients @ basis
        f = self._size * explained @ explained / explained.size / self._pooled
        tail = special.fdtrc(explained.size, self._residual_df, f)
        return [np.nan, np.nan, f, self._residual_df, tail]


def for_parameters(anchoring: Anchoring) -> tuple[pd.DataFrame, list[float]]:
    """Return the regression in the rows of an anchored table, and the F test of its slopes."""
    fitted, places = LeastSquares(anchoring), anchoring.places
    values = np.full((anchoring.index.size, len(COLUMNS)), np.nan)
    contrasts = np.eye(places.mean.stop)
    values[places.mean], values[places.spread.start, 0] = fitted.t_tests(contrasts), fitted.sigma[0]
    values[0, 2:] = np.nan  # the intercept is not tested
    overall = fitted.f_test(contrasts[1:]) if contrasts[1:].size else []
    return pd.DataFrame(values, anchoring.index, COLUMNS), overall


def for_groups(groups: Groups) -> tuple[pd.DataFrame, list[float]]:
    """Return the same comparisons by least squares, and the F test of equal means.

    Where the model lets the groups' sigmas differ, so do the t tests, as Welch's does.
    """
    count, (a, b) = len(groups.rows), groups.pairs
    strata = (groups.members(), count) if groups.unequal else (0, 1)
    fitted = LeastSquares(groups.anchoring, *strata)
    means = np.concatenate([groups.rows.nominal, groups.rows.location]).T
    own, differences = fitted.t_tests(means), [fitted.t_tests(means[a] - means[b])]
    if groups.versus is not None:
        differences.append(fitted.t_tests(means, groups.versus))
    values = np.full((groups.index.size, len(COLUMNS)), np.nan)
    values[groups.index.get_level_values("quantity") == "mean_difference"] = np.vstack(differences)
    values[:, 0] = groups.compare(own[:, 0], np.broadcast_to(fitted.sigma, count))
    values[:count, 1] = own[:, 1]
    estimable = means[~groups.not_estimable[:count]]
    moves = estimable[1:] - estimable[:1]
    overall = fitted.f_test(moves) if moves.any() else []
    return pd.DataFrame(values, groups.index, COLUMNS), overall
