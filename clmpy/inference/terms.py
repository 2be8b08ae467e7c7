"""Tests of a model's terms, of types 1, 2 and 3, and Wald tests of linear hypotheses."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.coding import Coding
from clmpy.design.columns import Column
from clmpy.design.design import Design, make_design
from clmpy.design.formula import linear_hypothesis
from clmpy.design.linear_parts import linear_columns, linear_parts
from clmpy.design.terms import Formulas, Term, Variable
from clmpy.errors import ClmError, check_choice, quote
from clmpy.inference.estimates import ranges
from clmpy.inference.tests import (
    Test,
    attempted,
    likelihood_ratio,
    orthogonal_coordinates,
    require_likelihood,
    tabulated,
    wald,
    wald_between,
    wald_note,
)
from clmpy.numerics.arrays import Floats, Indices
from clmpy.numerics.whitening import whiten
from clmpy.report.tables import Table

PARTS = ("location", "scale", "nominal")
_NONLINEAR = " (nonlinear)"
_MEANING = {
    1: "Type 1: each term is added to those before it.",
    2: "Type 2: each term is added to all that do not contain it.",
    3: "Type 3: each term is added to all others, with sum-to-zero coding and covariates at zero.",
}


class Candidate(NamedTuple):
    """A model of the fit's data, whose design and fit are computed on demand."""

    design: Callable[[], Design]
    fit: Callable[[], Analysis]  # its covariance is approximate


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


def chosen_statistic(analysis: Analysis, test: str | Statistic | None) -> Statistic:
    """Read `test=`; None means likelihood ratios unless the covariance is robust."""
    if isinstance(test, Statistic):
        return test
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


class ModelTerm(NamedTuple):
    """A term in one part of a model."""

    part: str
    term: Term

    @property
    def name(self) -> str:
        """The label in tables."""
        return self.term.name if self.part == "location" else f"{self.part}.{self.term.name}"


def model_terms(formulas: Formulas) -> Iterator[ModelTerm]:
    """Yield the location terms, then those of scale and nominal."""
    return (ModelTerm(part, term) for part in PARTS for term in getattr(formulas, part).terms)


def without(formulas: Formulas, part: str, *terms: Term) -> Formulas:
    """Leave terms out of one part."""
    return replace(formulas, **{part: getattr(formulas, part).without(*terms)})


def including(formulas: Formulas, part: str, *terms: Term) -> Formulas:
    """Add terms to one part."""
    side = getattr(formulas, part)
    return replace(formulas, **{part: side.with_terms([*side.terms, *terms])})


def set_aside(formulas: Formulas, placed: ModelTerm, kind: int) -> list[Term]:
    """List the terms that are in neither model of a type 1 or type 2 test."""
    terms = getattr(formulas, placed.part).terms
    if kind == 1:
        return list(terms[terms.index(placed.term) + 1 :])
    return [other for other in terms if other.contains(placed.term)]


def term_table(analysis: Analysis, kind: int, test: str | Statistic | None) -> pd.DataFrame:
    """Test every term."""
    check_choice("type", kind, [1, 2, 3])
    statistic, formulas = chosen_statistic(analysis, test), analysis.formulas
    linear = linear_parts(analysis.design)
    pairs = _type_3_pairs(analysis, linear) if kind == 3 else _pairs(analysis, kind, linear)
    tests = {name: attempted(partial(statistic.test, pair)) for name, pair in pairs}
    notes = [f"{statistic.note(analysis)} {_MEANING[kind]}"]
    if len(tests) > len([*model_terms(formulas)]):
        notes.append("A nonlinear row tests the term above it against its linear part.")
    if len({placed.part for placed in model_terms(formulas)}) > 1:
        notes.append("A location, scale or nominal term is tested with the other parts whole.")
    if kind == 3 and analysis.fit.aliased.any():
        notes.append("With empty cells or aliased columns, type 3 tests only what is left over.")
    return Table.of(
        tabulated(tests, analysis.fit), f"Tests of terms: {analysis.description}", notes
    )


def _pairs(
    analysis: Analysis, kind: int, linear: Mapping[Variable, Floats]
) -> Iterator[tuple[str, Pair]]:
    """Pair the models with and without each term, both without those that are set aside."""
    formulas, refits = analysis.formulas, Refits(analysis)
    for placed in model_terms(formulas):
        larger = without(formulas, placed.part, *set_aside(formulas, placed, kind))
        pair = refits.pair(placed.part, without(larger, *placed), larger)
        yield placed.name, pair
        if placed.term.members & linear.keys():
            design = pair.larger.design()
            coding = _Subset.of(design, placed, linear)
            smaller = _recoded(analysis, design, placed.part, coding)
            yield placed.name + _NONLINEAR, pair._replace(smaller=smaller)


def _type_3_pairs(
    analysis: Analysis, linear: Mapping[Variable, Floats]
) -> Iterator[tuple[str, Pair]]:
    """Pair the fit with itself without each term's sum-coded columns."""
    sum_coded = make_design(analysis.design.observations, analysis.formulas, sum_to_zero=True)
    whole = cache(partial(_in_sum_coded_unit, analysis, sum_coded))
    larger = Candidate(lambda: analysis.design, lambda: analysis)
    for placed in model_terms(analysis.formulas):
        yield placed.name, Pair(_reduced(analysis, sum_coded, placed, {}), larger, whole)
        if placed.term.members & linear.keys():
            smaller = _reduced(analysis, sum_coded, placed, linear)
            yield placed.name + _NONLINEAR, Pair(smaller, larger, whole)


def _reduced(
    analysis: Analysis, sum_coded: Design, placed: ModelTerm, linear: Mapping[Variable, Floats]
) -> Candidate:
    part = placed.part
    coding = _Subset.of(sum_coded, placed, linear)
    if not _absorbs_constant(analysis, part):
        # The reference cell is part of the model, so the columns must stay zero there.
        for line in orthogonal_coordinates(
            analysis.design.beside(sum_coded),
            lambda a, b: ([getattr(a, part)], [a.nominal[:1]], [getattr(b, part), a.nominal[:1]]),
            False,
        ):
            coding = replace(coding, origin=coding.reduce(line[:-1, None] / line[-1]))
    return _recoded(analysis, analysis.design, part, coding)


def _recoded(analysis: Analysis, design: Design, part: str, coding: Any) -> Candidate:
    recoded = partial(replace, design, **{part: coding})
    return Candidate(recoded, lambda: analysis.reanalyse(recoded()))


@dataclass(frozen=True)
class _Subset(Coding):
    """Some columns of a coding, and combinations of the others, measured from an origin."""

    whole: Coding
    kept: Indices
    combinations: Floats  # (q, columns of the whole)
    origin: Floats | float = 0.0

    @classmethod
    def of(cls, design: Design, placed: ModelTerm, linear: Mapping[Variable, Floats]) -> "_Subset":
        """Leave a term out, except for its linear part if it has a variable in `linear`."""
        whole, term = getattr(design, placed.part), placed.term
        kept = np.delete(np.arange(len(whole.names)), whole.columns_of(term))
        combinations = linear_columns(design, *placed, linear)
        names = [whole.names[j] for j in kept]
        names += [f"linear {term.name}[{j}]" for j in range(len(combinations))]
        return cls(names, [], whole.ones, whole, kept, combinations)

    def reduce(self, columns: Floats) -> Floats:
        """Map the (columns, n) matrix of the whole to this one's."""
        if not len(self.combinations):
            return columns[self.kept]
        return np.concatenate([columns[self.kept], self.combinations @ columns])

    def matrix(self, values: Mapping[Variable, Column], n: int) -> Floats:
        columns = self.reduce(self.whole.matrix(values, n))
        return np.subtract(columns, self.origin, out=columns)


def _in_sum_coded_unit(analysis: Analysis, sum_coded: Design) -> Analysis:
    """Recode the scale, whose contrasts set the latent unit and so move a Wald statistic."""
    recodable = analysis.formulas.scale.terms and _absorbs_constant(analysis, "scale")
    if not (recodable and analysis.fit.at_supremum):
        return analysis
    design = replace(analysis.design, scale=sum_coded.scale)
    return analysis.reanalyse(design, errors=True)


def _absorbs_constant(analysis: Analysis, part: str) -> bool:
    """Return whether adding a constant to one part's columns leaves the model as it is."""
    if part == "scale":  # an offset fixes the latent unit
        return analysis.fit.example_rows.offset is None
    return part == "nominal" or analysis.fit.model.thresholds.shift is not None


def wald_test(analysis: Analysis, hypothesis: Any) -> pd.DataFrame:
    """Test all the equations jointly."""
    fit, (label, matrix, value, notes) = analysis.fit, read_hypothesis(analysis, hypothesis)
    table = tabulated({label: wald(analysis, matrix, value)}, fit)
    if len(matrix) == 1:
        error = np.sqrt(matrix[0] @ fit.reported_covariance.times(matrix[0]))
        table.insert(0, "estimate", matrix @ np.nan_to_num(fit.estimates) - value)
        table.insert(1, "std_error", error if fit.determines(matrix)[0] else np.nan)
    return Table.of(table, "Wald test", [wald_note(analysis), *notes])


def read_hypothesis(analysis: Analysis, hypothesis: Any) -> tuple[str, Floats, Floats, list[str]]:
    """Return a label, the independent equations R @ estimates = q as R and q, and notes.

    Naming terms says that their coefficients are zero.
    """
    fit, parameters = analysis.fit, analysis.parameters
    names, aliased = parameters.names[parameters.fixed], fit.aliased
    texts = [hypothesis] if isinstance(hypothesis, str) else hypothesis
    written = isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)
    label = ", ".join(texts) if written else "hypothesis"
    terms = {placed.name: placed for placed in model_terms(analysis.formulas)}
    notes = []
    if written and texts and all(text.strip() in terms for text in texts):
        named = [terms[text.strip()] for text in texts]
        places = [j for placed in named for j in parameters.of_term(*placed)]
        hypothesis = {names[j]: 0 for j in [j for j in places if not aliased[j]] or places}
        if any(
            ModelTerm(placed.part, term) not in named
            for placed in named
            for term in set_aside(analysis.formulas, placed, 2)
        ):
            notes.append("An interaction is kept, so this test depends on the coding. See anova().")
    matrix, value = linear_hypothesis(hypothesis, names)
    if not (np.isfinite(matrix).all() and np.isfinite(value).all() and matrix.any()):
        raise ClmError("A hypothesis needs finite numbers, and must involve some parameter.")
    matrix = np.pad(matrix, [(0, 0), (0, aliased.size - len(names))])
    involved = matrix.any(axis=0)
    at_end = (ranges(analysis)[0] == 0) & matrix[value == 0].any(axis=0)
    for mask, reason in [
        (involved & aliased, "is aliased, and so has no estimate"),
        (involved & (fit.on_boundary | at_end), "is at the end of its range: compare two fits"),
    ]:
        if mask.any():
            raise ClmError(f"{quote(parameters.names[j] for j in np.flatnonzero(mask))} {reason}.")
    ones = np.ones(matrix.shape[1] + 1)
    independent = whiten([matrix], ones[1:], False, True, 1).kept
    if (
        whiten([np.column_stack([matrix, value])], ones, False, True, 1).kept.sum()
        > independent.sum()
    ):
        raise ClmError("The equations of the hypothesis contradict one another.")
    return label, matrix[independent], value[independent], notes
