"""Pairs of nested models, and the statistics that `test=` can choose to compare them by."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from clmpy.analysis import Analysis
from clmpy.design.design import Design, make_design
from clmpy.design.terms import Formulas
from clmpy.errors import check_choice
from clmpy.inference.tests import (
    Test,
    attempted,
    likelihood_ratio,
    require_likelihood,
    wald_between,
    wald_note,
)


class Candidate(NamedTuple):
    """A model of the fit's answers, built only as far as a statistic asks."""

    design: Callable[[], Design]
    fit: Callable[[], Analysis]  # its covariance is only rough


class Pair(NamedTuple):
    """Two nested models."""

    smaller: Candidate
    larger: Candidate
    whole: Callable[[], Analysis]  # a fit that contains both, with its standard errors


class Statistic(NamedTuple):
    """A way to test a pair."""

    test: Callable[[Pair], Test]
    note: Callable[[Analysis], str]  # names it under a table
    by_likelihood: bool  # if so, robust fits refuse it, and tables show each `llf` and `aic`


STATISTICS = {
    "LR": Statistic(
        lambda pair: likelihood_ratio(pair.smaller.fit(), pair.larger.fit()),
        lambda _: "Likelihood-ratio tests.",
        by_likelihood=True,
    ),
    "Wald": Statistic(
        lambda pair: wald_between(pair.whole(), pair.smaller.design(), pair.larger.design()),
        wald_note,
        by_likelihood=False,
    ),
}


def chosen_statistic(analysis: Analysis, test: str | None) -> Statistic:
    """Read `test=`; None means likelihood ratios unless the covariance is robust."""
    if test is None:
        test = "LR" if analysis.fit.options.cov_type == "nonrobust" else "Wald"
    check_choice("test", test, STATISTICS)
    if STATISTICS[test].by_likelihood:
        require_likelihood(analysis, "A likelihood-ratio test", "test='Wald'")
    return STATISTICS[test]


class Refits:
    """Fits of other formulas on an analysis's rows. Each holds a design, so few are kept."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._refit = analysis, lru_cache(maxsize=2)(analysis.refit)

    def __call__(self, formulas: Formulas) -> Analysis:
        """Fit, or look up."""
        return self._analysis if formulas == self._analysis.formulas else self._refit(formulas)

    def compare(self, smaller: Formulas, larger: Formulas) -> Test:
        """Test by likelihood ratio."""
        return attempted(lambda: likelihood_ratio(self(smaller), self(larger)))

    def pair(self, part: str, smaller: Formulas, larger: Formulas) -> Pair:
        """Pair two models, the larger of which is within the analysis's or else contains it."""
        analysis = self._analysis
        within = set(getattr(larger, part).terms) <= set(getattr(analysis.formulas, part).terms)
        small, large = (
            Candidate(partial(self._design, f), partial(self, f)) for f in (smaller, larger)
        )
        return Pair(
            small, large, lambda: analysis if within else analysis.refit(larger, errors=True)
        )

    def _design(self, formulas: Formulas) -> Design:
        design = self._analysis.design
        return design if formulas == design.formulas else make_design(design.observations, formulas)
