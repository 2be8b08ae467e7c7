"""Pooled Wald tests, by D1."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.errors import ClmError, check_choice
from clmpy.inference.delta import Derived, delta_method
from clmpy.inference.terms import STATISTICS, Pair, Statistic, read_hypothesis
from clmpy.inference.tests import Test, restrictions_between, tabulated, wald, wald_note
from clmpy.numerics.arrays import Floats
from clmpy.pooling.imputations import Imputations, in_common_parameters, require_same, residual_df
from clmpy.pooling.rubin import d1, rubin, total_covariance
from clmpy.report.tables import Table

NO_LIKELIHOOD = "needs a likelihood, and a pooled fit has none"


def term_tests(
    imputations: Imputations, table: Callable[..., pd.DataFrame], test: str | None
) -> pd.DataFrame:
    """Make any table of terms, `table(analysis, test=)`, with pooled tests in its rows."""
    check_choice("test", name := "Wald" if test is None else test, STATISTICS)
    if STATISTICS[name].by_likelihood:
        raise ClmError(f"test={test!r} {NO_LIKELIHOOD}. Use test='Wald'.")
    rows = zip(*(_pairs(analysis, table) for analysis in imputations.analyses), strict=True)
    statistic = Statistic(lambda _: _between(next(rows)), lambda _: _note(imputations), False)
    return table(imputations.first, test=statistic)


def _pairs(analysis: Analysis, table: Callable[..., pd.DataFrame]) -> list[Pair]:
    """List the models that a table compares, row by row, without fitting them."""
    pairs = []

    def record(pair: Pair) -> Test:
        pairs.append(pair)
        return Test()

    table(analysis, test=Statistic(record, wald_note, False))
    return pairs


def _between(pairs: Sequence[Pair]) -> Test:
    """Test one row.

    Each fit writes the hypothesis in columns that are orthogonalized on its own data, and in
    types 1 and 2 the hypothesis itself depends on those. All the fits test the average one.
    """
    analyses = in_common_parameters([pair.whole() for pair in pairs])
    matrices = [
        restrictions_between(analysis, pair.smaller.design(), pair.larger.design())
        for analysis, pair in zip(analyses, pairs, strict=True)
    ]
    require_same("this test's df", map(len, matrices), "Merge sparse levels.")
    return _pooled_wald(analyses, np.mean(matrices, axis=0), 0.0)


def _pooled_wald(analyses: Sequence[Analysis], matrix: Floats, value: Floats | float) -> Test:
    own = [wald(analysis, matrix, value) for analysis in analyses]
    for k, test in enumerate(own):
        if np.isnan(test.p_value):
            return Test(test.df, note=f"fits[{k}]: {test.note}" if test.df else test.note)
    den_df = np.nan_to_num([test.den_df for test in own], nan=np.inf, posinf=np.inf)
    inflation = np.nan_to_num([test.inflation for test in own], nan=1)
    df = residual_df(analyses)
    statistic, null = d1(*_moments(analyses, matrix, value), den_df, inflation, df)
    return Test.of(len(matrix), statistic, null=null)


def _moments(
    analyses: Sequence[Analysis], matrix: Floats, value: Floats | float
) -> tuple[Floats, Floats]:
    """Return each fit's matrix @ estimates - value, and the mean covariance of that."""
    fits = [analysis.fit for analysis in analyses]
    within = np.mean([matrix @ fit.reported_covariance.times(matrix.T) for fit in fits], axis=0)
    return np.array([matrix @ np.nan_to_num(fit.estimates) - value for fit in fits]), within


def wald_test(imputations: Imputations, hypothesis: Any) -> pd.DataFrame:
    """Test linear equations in the parameters."""
    analyses = imputations.analyses
    # Every fit reads it, because any may have one of its parameters on a boundary.
    (label, matrix, value, notes), *_ = [read_hypothesis(a, hypothesis) for a in analyses]
    table = tabulated({label: _pooled_wald(analyses, matrix, value)})
    if len(matrix) == 1:
        values, within = _moments(analyses, matrix, value)
        table.insert(0, "estimate", values.mean())
        table.insert(1, "std_error", np.sqrt(total_covariance(values, within)[0]))
    return Table.of(table, "Wald test", [_note(imputations), *notes])


def function_test(
    imputations: Imputations, function: Callable[..., Any], alpha: float
) -> pd.DataFrame:
    """Compute a function of the parameters in each fit, and pool its values."""
    each = [delta_method(analysis, function) for analysis in imputations.analyses]
    figures = [
        {**own._asdict(), "den_df": own.null.den_df, "inflation": own.null.inflation}
        for own in each
    ]
    pooled = rubin(figures, imputations.residual_df)
    derived = Derived(each[0].names, pooled.estimate, pooled.std_error, pooled.null)
    return derived.table(alpha, f"{wald_note(imputations.first)} {imputations.note}")


def _note(imputations: Imputations) -> str:
    return f"{wald_note(imputations.first)} {imputations.note} D1 is statistic / df."
