"""Likelihood-ratio and Wald tests, as rows of a table."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.errors import ClmError
from clmpy.fitting.fit import Fit
from clmpy.numerics.arrays import Floats


class Test(NamedTuple):
    """A chi-square test. Where a number is NaN, the note says why."""

    df: float = np.nan
    statistic: float = np.nan
    p_value: float = np.nan
    note: str = ""


def chi_square_tail(statistic: float, df: float) -> float:
    """Give P(χ² ≥ statistic); with no degrees of freedom, χ² is zero."""
    from scipy.special import chdtrc  # on use: importing it slows every start

    return float(chdtrc(df, statistic)) if df else float(statistic <= 0)


def tabulated(tests: Mapping[str, Test]) -> pd.DataFrame:
    """Give a row to each test."""
    columns = zip(*tests.values(), strict=True) if tests else [np.empty(0)] * 4
    return pd.DataFrame(dict(zip(Test._fields, map(list, columns), strict=True)), list(tests))


def attempted(test: Callable[[], Test]) -> Test:
    """Turn a refusal into a row that gives its reason."""
    try:
        return test()
    except ClmError as error:
        return Test(note=str(error))


def require_likelihood(analysis: Analysis, what: str, instead: str) -> None:
    """Refuse a likelihood-based method where the likelihood is doubted, or was not maximised."""
    if (cov_type := analysis.fit.options.cov_type) != "nonrobust":
        raise ClmError(
            f"{what} takes the likelihood to be right, which cov_type={cov_type!r} does not "
            f"assume. Use {instead}, or refit with cov_type='nonrobust'."
        )
    if not analysis.fit.at_supremum:
        raise ClmError(f"{what} needs a fit that reached its maximum. See convergence().")


def identified(analysis: Analysis) -> int:
    """Count the parameters that the data can tell apart."""
    fit, model = analysis.fit, analysis.fit.model
    count = model.size - (0 if fit.diverged else fit.covariance.flat.shape[1])
    return min(count, model.thresholds.n_cuts) if _is_one_multinomial(fit) else count


def _is_one_multinomial(fit: Fit) -> bool:
    """Say whether all rows are alike, so that a shape or guessing has nothing to go by."""
    model, rows = fit.model, fit.scaled_data.template
    constant = model.n_nominal == 1 and not (model.n_location or model.n_scale or model.blocks)
    return constant and rows.offset is None and rows.scale_offset is None


def likelihood_ratio(smaller: Analysis, larger: Analysis) -> Test:
    """Compare nested fits, allowing for a parameter that the smaller has on its boundary."""
    fits, df = (smaller.fit, larger.fit), identified(larger) - identified(smaller)
    if not all(fit.at_supremum for fit in fits):
        return Test(df, note="One of the two fits did not converge.")
    statistic = 2 * (larger.fit.loglik - smaller.fit.loglik)
    if df <= 0:
        return Test(0, note="The two models are the same, so there is nothing to test.")
    if statistic < -1e-4 - 1e-8 * smaller.nobs:
        return Test(df, note="The smaller model fits better, so the larger is at a local maximum.")
    statistic = statistic if statistic > 1e-9 * smaller.nobs else 0.0
    p_value, notes = chi_square_tail(statistic, df), []
    halves, others = _boundaries(smaller, larger)
    if (halves, others) == (1, 0):
        p_value = (p_value + chi_square_tail(statistic, df - 1)) / 2
        notes.append(
            f"Boundary test, against an even mixture of chi-squares on {df - 1} and {df} df."
        )
    elif halves or others:
        notes.append("The smaller model is on a boundary, so this p-value is conservative.")
    if any(fit.diverged and not _is_one_multinomial(fit) for fit in fits):
        notes.append("Separation: some estimates are infinite, but the likelihood ratio holds.")
    if any(fit.tied for fit in fits):
        notes.append("Thresholds would cross and were held together, so the test is approximate.")
    return Test(df, statistic, p_value, " ".join(notes))


def _boundaries(smaller: Analysis, larger: Analysis) -> tuple[int, int]:
    """Count the added parameters that start at a boundary: with a known mixture, and without."""
    small, large = smaller.fit.model.family, larger.fit.model.family
    halves = larger.fit.model.n_effects - smaller.fit.model.n_effects
    halves += large.guessing is None and small.guessing == 0
    link = large.shaped
    if link and link.has_boundary and small.link in (link.named_members.get(0), link.at(0)):
        return (halves + 1, 0) if link.regular_boundary else (halves, 1)
    return halves, 0


def wald(analysis: Analysis, matrix: Floats, value: Floats | float = 0.0) -> Test:
    """Test matrix @ parameters = value, under the fit's own covariance."""
    fit, df = analysis.fit, len(matrix)
    if not df:
        return Test(0, note="The other terms already cover it, so there is nothing to test.")
    if not fit.at_supremum:
        return Test(df, note="The fit did not converge.")
    if not fit.determines(matrix).all():
        return Test(df, note="It has no standard error. A likelihood-ratio test may still hold.")
    covariance = matrix @ fit.reported_covariance.times(matrix.T)
    unit = np.sqrt(covariance.diagonal()) + 1e-300
    values, vectors = np.linalg.eigh(covariance / unit / unit[:, None])
    if values[0] < 1e-12 or (fit.n_clusters and df >= fit.n_clusters):
        reason = "There are too few clusters" if fit.n_clusters else "The covariance is singular"
        return Test(df, note=f"{reason} for a test on {df} df.")
    distance = (matrix @ np.nan_to_num(fit.estimates) - value) / unit @ vectors
    statistic = float(distance**2 @ (1 / values))
    return Test(df, statistic, chi_square_tail(statistic, df))


def wald_note(analysis: Analysis) -> str:
    """Name the covariance behind a table's Wald tests."""
    return f"Wald tests, {analysis.fit.options.cov_type} covariance."
