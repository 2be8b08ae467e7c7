"""Covariate patterns, and the saturated model that gives each its own multinomial."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.columns import Factor
from clmpy.design.observations import distinct_rows
from clmpy.inference.tests import Test, identified
from clmpy.numerics.arrays import Floats
from clmpy.prediction.predictor import Linearised, LinearPredictor, RandomMode
from clmpy.prediction.probabilities import Distribution

_ANSWERS_PER_PATTERN = 5
_MOST_CELLS = 2e7
TOO_SPARSE = "Expected counts are too small for the chi-square distribution."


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
        most = analysis.nobs / _ANSWERS_PER_PATTERN
        counted = rows.weights > 0
        columns = [design.observations.predictors[v] for v in design.formulas.predictors()]
        numeric = (np.atleast_2d(c)[0, counted] for c in columns if not isinstance(c, Factor))
        if any(pd.unique(line).size > most for line in numeric):
            return None
        pattern, example = distinct_rows([rows.nominal[0], *columns])
        used = np.bincount(pattern, counted) > 0
        n_levels = fit.n_levels
        if used.sum() > most or used.size * n_levels > _MOST_CELLS:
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
        """Test a fit of the same answers against the saturated model."""
        shares = self.observed / self.observed.sum(axis=1, keepdims=True)
        seen = self.observed > 0
        statistic = 2 * (self.observed[seen] @ np.log(shares[seen]) - analysis.fit.loglik)
        return self.test(max(float(statistic), 0.0), analysis)

    def test(self, statistic: float, analysis: Analysis) -> Test:
        """Refer a statistic to the degrees of freedom that a fit leaves."""
        if (df := self.n_free - identified(analysis)) <= 0:
            return Test(0, statistic, note="The model is saturated, so there is nothing to test.")
        return Test.of(df, statistic)
