"""Goodness of fit: pseudo-R², and tests against the saturated model or against score groups."""

from dataclasses import replace

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.terms import Formulas
from clmpy.fitting.data import SideBySide
from clmpy.fitting.estimation import estimate
from clmpy.fitting.warm_starts import projected
from clmpy.inference.patterns import TOO_SPARSE, Patterns, is_sparse
from clmpy.inference.tests import Test, attempted, likelihood_ratio, require_likelihood, tabulated
from clmpy.numerics.threads import even_slices, map_batches
from clmpy.prediction.predictor import Linearised, LinearPredictor, RandomMode
from clmpy.prediction.probabilities import Distribution
from clmpy.report.tables import Table

_MOST_GROUPS, _FEWEST_GROUPS = 10, 6


def goodness_of_fit(analysis: Analysis) -> pd.DataFrame:
    """Tabulate three pseudo-R², then the tests that the design allows."""
    require_likelihood(analysis, "Goodness of fit", "residuals()")
    formulas, loglik = analysis.formulas, analysis.fit.loglik
    sides = formulas.location.with_terms([]), formulas.scale.with_terms([])  # random terms stay
    null = analysis.refit(Formulas(formulas.response, *sides)).fit.loglik
    cox_snell = -np.expm1(2 * (null - loglik) / analysis.nobs)
    shares = {
        "McFadden R²": 1 - loglik / null,
        "Cox-Snell R²": cox_snell,
        "Nagelkerke R²": cox_snell / -np.expm1(2 * null / analysis.nobs),
    }
    kept = "thresholds and random terms" if formulas.groups else "thresholds"
    tests, notes = {}, [f"Each R² is against the model with {kept} only."]
    if patterns := Patterns.of(analysis):
        squares = (patterns.observed - patterns.expected) ** 2 / patterns.expected.clip(1e-300)
        tests["Pearson"] = patterns.test(float(squares.sum()), analysis)
        tests["Deviance"] = patterns.deviance(analysis)
        notes.append(f"The tests compare counts in {len(patterns.observed):,} covariate patterns.")
    if not patterns or is_sparse(patterns.expected):
        for name, test in tests.items():
            tests[name] = test._replace(p_value=np.nan, note=test.note or TOO_SPARSE)
        tests["Lipsitz"] = attempted(lambda: _lipsitz(analysis))
        notes.append(
            "Lipsitz's test adds an effect for each group of rows with like predicted scores."
        )
    table = tabulated(dict.fromkeys(shares, Test()) | tests, analysis.fit)
    table.insert(0, "estimate", pd.Series(shares))
    note = " ".join([*notes, "A small p-value means misfit."])
    return Table.of(table, f"Goodness of fit: {formulas}", [note])


def _lipsitz(analysis: Analysis) -> Test:
    """Lipsitz, Fitzmaurice and Molenberghs (1996). Random terms stay, but not in the score."""
    fit, rows = analysis.fit, analysis.design.rows
    roomy = int(analysis.nobs // (5 * fit.placed_levels.size))
    count = min(max(roomy, _FEWEST_GROUPS), _MOST_GROUPS)
    at = Linearised.of(fit, tangents=False)
    predictor = LinearPredictor(at, RandomMode())

    def ranking(part: slice) -> np.ndarray:
        own = rows.take(part)
        if not (len(own.scale) or len(own.nominal) > 1 or own.scale_offset is not None):
            return predictor(own).mean  # the mean score rises with it
        return Distribution(at, own, predictor(own)).above.sum(axis=1)

    slices = even_slices(len(rows), max(2, 100_000 // fit.n_levels))
    score = np.concatenate(map_batches(ranking, slices, fit.options.control.threads))
    tied = np.unique((score / (np.abs(score).max() or 1)).round(10), return_inverse=True)[1]
    sizes = np.bincount(tied, rows.weights)
    group = (
        ((sizes.cumsum() - sizes / 2) * count / sizes.sum()).astype(int).clip(max=count - 1)[tied]
    )
    wider = replace(rows, location=np.vstack([rows.location, np.unique(group)[1:, None] == group]))
    larger = estimate(
        fit.problem_for(wider), projected(fit, range(fit.model.n_effects)), errors=False
    )
    designs = SideBySide.of([rows, wider])
    test = likelihood_ratio(analysis, Analysis(analysis.design, larger), lambda: designs)
    if test.df == 0:
        return Test(0, note="The predicted scores take too few values to leave anything to test.")
    if roomy < count and not test.note:
        return test._replace(note="There are few answers in each group, so the p-value is rough.")
    return test
