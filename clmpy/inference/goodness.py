"""Goodness of fit and the analysis of deviance, which share the saturated model."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.columns import Factor
from clmpy.design.observations import distinct_rows
from clmpy.design.terms import Formulas, Side
from clmpy.errors import ClmError
from clmpy.fitting.data import SideBySide
from clmpy.fitting.estimation import estimate
from clmpy.fitting.warm_starts import projected
from clmpy.inference.indices import fit_indices, tied_ranks
from clmpy.inference.terms import ModelTerm, Refits, model_terms, set_aside, without
from clmpy.inference.tests import (
    Test,
    attempted,
    identified,
    likelihood_ratio,
    require_likelihood,
    tabulated,
)
from clmpy.numerics.arrays import Floats
from clmpy.numerics.threads import even_slices, map_batches
from clmpy.prediction.predictor import Linearised, LinearPredictor, RandomMode
from clmpy.prediction.probabilities import Distribution
from clmpy.report.tables import Table

_OBSERVATIONS_PER_PATTERN = 5
_MAX_CELLS = 2e7
TOO_SPARSE = "Expected counts are too small for the chi-square distribution."
_MAX_GROUPS, _MIN_GROUPS = 10, 6


def is_sparse(expected: Floats) -> bool:
    """Return whether expected counts are too small for a chi-square test, by Cochran's rule."""
    return bool(expected.min() < 1 or (expected < 5).mean() > 0.2)


@dataclass(frozen=True)
class Patterns:
    """Observed and expected counts, as (patterns, possible levels)."""

    observed: Floats
    expected: Floats

    @classmethod
    def of(cls, analysis: Analysis) -> "Patterns | None":
        """Count, if the fit is a fixed one whose patterns average five observations or more.

        With fewer observations than cells, the saturated model is no basis for a test.
        """
        if analysis.fit.model.blocks:
            return None
        design, fit, rows = analysis.design, analysis.fit, analysis.design.rows
        most = analysis.nobs / _OBSERVATIONS_PER_PATTERN
        counted = rows.weights > 0
        columns = [design.observations.predictors[v] for v in design.formulas.predictors()]
        numeric = (np.atleast_2d(c)[0, counted] for c in columns if not isinstance(c, Factor))
        if any(pd.unique(line).size > most for line in numeric):
            return None
        pattern, example = distinct_rows([rows.nominal[0], *columns])
        used = np.bincount(pattern, counted) > 0
        n_levels = fit.n_levels
        if used.sum() > most or used.size * n_levels > _MAX_CELLS:
            return None
        if used.sum() * fit.placed_levels.size > analysis.nobs:
            return None
        observed = np.bincount(pattern * n_levels + rows.level, rows.weights, used.size * n_levels)
        observed = observed.reshape(-1, n_levels)[used]
        at, examples = Linearised.of(fit, tangents=False), rows.take(example[used])
        with np.errstate(all="ignore"):
            distribution = Distribution(at, examples, LinearPredictor(at, RandomMode())(examples))
        expected = distribution.probabilities() * observed.sum(axis=1, keepdims=True)
        possible = fit.placed_levels if fit.model.family.guessing == 0 else slice(None)
        return cls(observed[:, possible], expected[:, possible])

    @property
    def n_free(self) -> int:
        """The saturated model's number of parameters."""
        return self.observed.size - len(self.observed)

    def with_caution(self, test: Test) -> Test:
        """Note if the expected counts are too small for the chi-square, by Cochran's rule."""
        if test.note or not is_sparse(self.expected):
            return test
        return test._replace(note="Expected counts are sparse, so the p-value is rough.")

    def deviance(self, analysis: Analysis) -> Test:
        """Test a fit of the same data against the saturated model."""
        shares = self.observed / self.observed.sum(axis=1, keepdims=True)
        seen = self.observed > 0
        statistic = 2 * (self.observed[seen] @ np.log(shares[seen]) - analysis.fit.loglik)
        return self.test(max(float(statistic), 0.0), analysis)

    def test(self, statistic: float, analysis: Analysis) -> Test:
        """Refer a statistic to the degrees of freedom that a fit leaves."""
        if (df := self.n_free - identified(analysis)) <= 0:
            return Test(0, statistic, note="The model is saturated, so there is nothing to test.")
        return Test.of(df, statistic)


def goodness_of_fit(analysis: Analysis) -> pd.DataFrame:
    """Tabulate the indices of fit, with pseudo-R² and tests if the likelihood holds."""
    fit, title = analysis.fit, f"Goodness of fit: {analysis.formulas}"
    if not fit.at_supremum:
        raise ClmError("Goodness of fit needs a fit that reached its maximum. See convergence().")
    indices, notes = fit_indices(analysis)
    if (cov_type := fit.options.cov_type) != "nonrobust":
        reason = (
            "Pseudo-R² and tests of fit take the likelihood to be right, which a "
            f"{cov_type} covariance does not assume. See nominal_test() and plots.observed()."
        )
        return Table.of(indices, title, [" ".join([*notes, reason])])
    indices = pd.concat([pd.DataFrame({"estimate": _pseudo_r_squared(analysis)}), indices])
    tests, test_notes = _tests_of_fit(analysis)
    table = tabulated(dict.fromkeys(indices.index, Test()) | tests, fit)
    kept = "thresholds and random terms" if fit.model.blocks else "thresholds"
    notes = [f"Each pseudo-R² is against the model with {kept} only.", *notes, *test_notes]
    return Table.of(indices.reindex(table.index).join(table), title, [" ".join(notes)])


def _pseudo_r_squared(analysis: Analysis) -> dict[str, float]:
    formulas, loglik = analysis.formulas, analysis.fit.loglik
    sides = formulas.location.with_terms([]), formulas.scale.with_terms([])  # random terms stay
    null = analysis.refit(Formulas(formulas.response, *sides)).fit.loglik
    cox_snell = -np.expm1(2 * (null - loglik) / analysis.nobs)
    return {
        "McFadden R²": 1 - loglik / null,
        "Cox-Snell R²": cox_snell,
        "Nagelkerke R²": cox_snell / -np.expm1(2 * null / analysis.nobs),
    }


def _tests_of_fit(analysis: Analysis) -> tuple[dict[str, Test], list[str]]:
    """Return the tests that the design allows, and notes on them."""
    tests, notes = {}, []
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
    return tests, [*notes, "A small p-value means misfit."]


def _lipsitz(analysis: Analysis) -> Test:
    """Lipsitz, Fitzmaurice and Molenberghs (1996). Random terms stay, but not in the score."""
    fit, rows = analysis.fit, analysis.design.rows
    supported = int(analysis.nobs // (5 * fit.placed_levels.size))
    count = min(max(supported, _MIN_GROUPS), _MAX_GROUPS)
    at = Linearised.of(fit, tangents=False)
    predictor = LinearPredictor(at, RandomMode())

    def ranking(part: slice) -> np.ndarray:
        own = rows.take(part)
        if not (len(own.scale) or len(own.nominal) > 1 or own.scale_offset is not None):
            return predictor(own).mean  # the mean score rises with it
        return Distribution(at, own, predictor(own)).above.sum(axis=1)

    slices = even_slices(len(rows), max(2, 100_000 // fit.n_levels))
    score = np.concatenate(map_batches(ranking, slices, fit.options.control.threads))
    tied = tied_ranks(score)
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
    if supported < count and not test.note:
        return test._replace(note="The groups are small, so the p-value is rough.")
    return test


def anode(analysis: Analysis) -> pd.DataFrame:
    """Split the deviance: the total, each variance, the treatment, each term and the rest."""
    require_likelihood(analysis, "The analysis of deviance", "anova(test='Wald')")
    fit, refits, patterns = analysis.formulas, Refits(analysis), Patterns.of(analysis)
    untreated = Formulas(fit.response, fit.location.with_terms([]), fit.scale.with_terms([]))
    null = replace(untreated, location=Side(offsets=fit.location.offsets))
    rows: dict[str, tuple[Test, str, str]] = {}

    if patterns:
        rows["Total"] = attempted(lambda: patterns.deviance(refits(null))), "null", "saturated"
    else:
        rows["Total"] = refits.compare(null, fit), "null", "fit"
    for group in fit.groups:
        others = tuple(term for term in fit.location.random if term.group != group)
        smaller = replace(fit, location=replace(fit.location, random=others))
        rows[f"Var({group.name})"] = refits.compare(smaller, fit), f"fit - Var({group.name})", "fit"
    if untreated != fit:
        name = "null" if untreated == null else "null + variances"
        rows["Treatment"] = refits.compare(untreated, fit), name, "fit"
    for placed in model_terms(fit):
        aside = set_aside(fit, placed, 2)
        larger = without(fit, placed.part, *aside)
        name = " - ".join(["fit", *(ModelTerm(placed.part, term).name for term in aside)])
        test = refits.compare(without(larger, *placed), larger)
        # A column may well be called Treatment.
        label = f"`{placed.name}`" if placed.name in (*rows, "Residual") else placed.name
        rows[label] = test, f"{'larger' if aside else 'fit'} - {placed.name}", name
    if patterns:
        rows["Residual"] = patterns.with_caution(patterns.deviance(analysis)), "fit", "saturated"

    table = tabulated({name: row[0] for name, row in rows.items()}, analysis.fit)
    table.insert(table.shape[1] - 1, "smaller", [row[1] for row in rows.values()])
    table.insert(table.shape[1] - 1, "larger", [row[2] for row in rows.values()])
    legend = "The statistic is the deviance between the two models. The null has thresholds only."
    if patterns:
        count = len(patterns.observed)
        legend += f" The saturated model has a multinomial for each covariate pattern ({count})."
    return Table.of(table, f"Analysis of deviance: {analysis.description}", [legend])
