"""Tests for a difference when each assessor rates both kinds of pair."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from clmpy.errors import ClmError, quote
from clmpy.inference.goodness import TOO_SPARSE
from clmpy.inference.tests import (
    Test,
    likelihood_ratio,
    require_likelihood,
    tabulated,
)
from clmpy.numerics.arrays import Floats
from clmpy.report.tables import Table
from clmpy.results.results import CLMMResult
from clmpy.sensory.counts import read_table
from clmpy.sensory.sureness import two_or_more_levels


def stuart_maxwell(table: Any) -> Table:
    """Test whether paired ratings have the same distribution.

    With two ratings this is McNemar's test, without a continuity correction.

    Parameters
    ----------
    table : DataFrame or array
        The number of assessors who gave each first rating (rows) with each second (columns).
        A DataFrame's rows and columns are matched by label.

    Returns
    -------
    DataFrame
        One row: `df`, `statistic`, `p_value` and `note`. A rating that is never paired with
        another one adds no degree of freedom.

    Examples
    --------
    >>> stuart_maxwell([[20, 10, 5], [3, 30, 15], [0, 5, 40]])["statistic"].round(3).item()
    13.765
    """
    counts = read_table(table)
    values = counts.values
    if counts.levels and set(counts.levels) & set(counts.rows):
        ratings = list(dict.fromkeys([*counts.rows, *counts.levels]))
        frame = pd.DataFrame(values, counts.rows, counts.levels)
        values = frame.reindex(index=ratings, columns=ratings, fill_value=0).to_numpy()
    if len(values) != values.shape[1] or not values.any():
        raise ClmError(
            "The Stuart-Maxwell test needs a square table of counts, the first rating by the "
            f"second, but this one is {len(values)} × {values.shape[1]} with {values.sum():.0f} "
            "pairs. For an assessor's ratings in a long table, see panel_tests."
        )
    first, second = np.nonzero(values)
    ratings_of = np.eye(len(values))
    test = _homogeneity(ratings_of[first] - ratings_of[second], values[first, second])
    return Table.of(tabulated({"Stuart-Maxwell": test}), "Test of marginal homogeneity")


def panel_tests(fit: CLMMResult) -> Table:
    """Compare three tests for a difference in a replicated degree-of-difference panel.

    Pearson's test pools the assessors and ignores the order of the ratings. Stuart and Maxwell's
    compares each assessor with themselves, but still ignores the order. The likelihood-ratio test
    in the mixed model uses both.

    With replicates, Stuart and Maxwell's statistic is formed from each assessor's difference in
    the proportions of the ratings. That needs no pairing of the replicates, and is the classic test
    when there is one of each.

    Parameters
    ----------
    fit : CLMMResult
        Such as ``clmm("rating ~ pair + (1 | assessor)", data, link="probit")``, where `pair` has
        two levels. The assessors are its first grouping factor.

    Returns
    -------
    DataFrame
        The rows `Pearson`, `Stuart-Maxwell` and `CLMM`, with `df`, `statistic`, `p_value` and
        `note`.
    """
    example = "clmm('rating ~ pair + (1 | assessor)', data, link='probit')"
    if not isinstance(fit, CLMMResult):
        raise ClmError(f"panel_tests needs a mixed fit, such as {example}.")
    analysis = fit._analysis
    design, formulas, observations = (
        analysis.design,
        analysis.formulas,
        analysis.design.observations,
    )
    variables = list(formulas.fixed_variables())
    if len(variables) != 1 or not formulas.location.terms:
        raise ClmError(f"The kind of pair must be the fit's only fixed term, as in {example}.")
    pair, assessor = two_or_more_levels(design, variables[0]), design.groups[0]
    if len(pair.levels) != 2:
        raise ClmError(
            f"{variables[0].name!r} must have two levels, same and different, but it has "
            f"{quote(pair.levels)}. Fit two of them at a time."
        )
    require_likelihood(analysis, "A likelihood-ratio test", "the fit's own anova()")
    counts = np.zeros((len(assessor.levels), 2, len(observations.response.levels)))
    np.add.at(counts, (assessor.codes, pair.codes, observations.level), observations.weights)
    null = analysis.refit(replace(formulas, location=formulas.location.with_terms(())))
    tests = {
        "Pearson": _pearson(counts.sum(axis=0)),
        "Stuart-Maxwell": _within_assessors(counts),
        "CLMM": likelihood_ratio(null, analysis),
    }
    note = "Pearson's test assumes that all responses are independent; the others do not."
    return Table.of(tabulated(tests, analysis.fit), f"Tests of {variables[0].name}", [note])


def _pearson(counts: Floats) -> Test:
    counts = counts[:, counts.any(axis=0)]
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    statistic, df = float(((counts - expected) ** 2 / expected).sum()), counts.shape[1] - 1
    if expected.min() < 1:
        return Test(df, statistic, note=TOO_SPARSE)
    note = "expected counts below 5" if expected.min() < 5 else ""
    return Test.of(df, statistic, note)


def _within_assessors(counts: Floats) -> Test:
    totals = counts.sum(axis=2, keepdims=True)
    both = totals.all(axis=(1, 2))
    if not both.any():
        return Test(note="No assessor rated both kinds of pair.")
    proportions = counts[both] / totals[both]
    test = _homogeneity(proportions[:, 0] - proportions[:, 1], np.ones(len(proportions)))
    if left_out := np.count_nonzero(totals.any(axis=(1, 2)) & ~both):
        return test._replace(note=f"Left out, for rating one kind of pair only: {left_out}.")
    return test


def _homogeneity(differences: Floats, weights: Floats) -> Test:
    """Return D′V⁻D for independent differences dᵢ of mean zero, with D = Σdᵢ and V = Σdᵢdᵢ′."""
    values, vectors = np.linalg.eigh((differences.T * weights) @ differences)
    kept = values > 1e-12 * values.max()
    if not kept.any():
        return Test(0, 0.0, 1.0, "The ratings never differ.")
    statistic = float((weights @ differences @ vectors[:, kept]) ** 2 @ (1 / values[kept]))
    return Test.of(int(kept.sum()), statistic)
