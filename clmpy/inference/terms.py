"""Tests of a model's terms: types 1, 2 and 3."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import null_space

from clmpy.analysis.analysis import Analysis, analyse
from clmpy.design.design import Design, make_design
from clmpy.design.terms import Formulas, Term
from clmpy.errors import check_choice
from clmpy.fitting.whitening import whiten
from clmpy.inference.tests import (
    Test,
    attempted,
    likelihood_ratio,
    method_note,
    require_likelihood,
    tabulated,
    wald,
)
from clmpy.report.tables import Table

PARTS = ("location", "scale", "nominal")
_MEANING = {
    1: "Type 1: each term is added to those before it.",
    2: "Type 2: each term is added to all that do not contain it.",
    3: "Type 3: each term is added to all others, with sum-to-zero coding and covariates at zero.",
}


class Placed(NamedTuple):
    """A term in one part of a model."""

    part: str
    term: Term

    @property
    def name(self) -> str:
        """The label in tables."""
        return self.term.name if self.part == "location" else f"{self.part}.{self.term.name}"


def placed_terms(formulas: Formulas) -> Iterator[Placed]:
    """Yield the location terms, then those of scale and nominal."""
    return (Placed(part, term) for part in PARTS for term in getattr(formulas, part).terms)


def without(formulas: Formulas, part: str, *terms: Term) -> Formulas:
    """Leave terms out of one part."""
    return replace(formulas, **{part: getattr(formulas, part).without(*terms)})


def including(formulas: Formulas, part: str, *terms: Term) -> Formulas:
    """Add terms to one part."""
    side = getattr(formulas, part)
    return replace(formulas, **{part: side.with_terms([*side.terms, *terms])})


def set_aside(formulas: Formulas, placed: Placed, kind: int) -> list[Term]:
    """List the terms that are in neither model of a type 1 or type 2 test."""
    terms = getattr(formulas, placed.part).terms
    if kind == 1:
        return list(terms[terms.index(placed.term) + 1 :])
    return [other for other in terms if other.contains(placed.term)]


class Refits:
    """Fits of other formulas on an analysis's rows. Each holds a design, so few are kept."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._refit = analysis, functools.lru_cache(maxsize=2)(analysis.refit)

    def __call__(self, formulas: Formulas) -> Analysis:
        """Fit, or look up."""
        return self._analysis if formulas == self._analysis.formulas else self._refit(formulas)

    def compare(self, smaller: Formulas, larger: Formulas) -> Test:
        """Test by likelihood ratio."""
        return attempted(lambda: likelihood_ratio(self(smaller), self(larger)))


def chosen_test(analysis: Analysis, test: str | None, what: str) -> str:
    """Check `test=`; None means likelihood ratios unless the covariance is robust."""
    if test is None:
        test = "LR" if analysis.fit.problem.choices.cov_type == "nonrobust" else "Wald"
    check_choice("test", test, ["LR", "Wald"])
    if test == "LR":
        require_likelihood(analysis, what, "test='Wald'")
    return test


def term_table(analysis: Analysis, kind: int, test: str | None) -> pd.DataFrame:
    """Test every term."""
    check_choice("type", kind, [1, 2, 3])
    test = chosen_test(analysis, test, "A likelihood-ratio test")
    formulas, seen, refits = analysis.formulas, analysis.design.observations, Refits(analysis)
    sum_coded = make_design(seen, formulas, sum_to_zero=True) if kind == 3 else analysis.design
    tests = {}
    for placed in placed_terms(formulas):
        if kind == 3:
            coding = getattr(sum_coded, placed.part).without(placed.term)
            reduced = replace(sum_coded, **{placed.part: coding})
            tests[placed.name] = (
                _type_3_ratio(analysis, reduced)
                if test == "LR"
                else wald_between(analysis, placed, reduced, sum_coded)
            )
            continue
        larger = without(formulas, placed.part, *set_aside(formulas, placed, kind))
        smaller = without(larger, placed.part, placed.term)
        tests[placed.name] = (
            refits.compare(smaller, larger)
            if test == "LR"
            else wald_between(
                analysis, placed, make_design(seen, smaller), make_design(seen, larger)
            )
        )
    notes = [f"{method_note(analysis, test)} {_MEANING[kind]}"]
    if kind == 3 and analysis.fit.coordinates.aliased.any():
        notes.append("With empty cells or aliased columns, type 3 tests only what is left over.")
    return Table.of(tabulated(tests), f"Tests of terms: {formulas}", notes)


def _type_3_ratio(analysis: Analysis, reduced: Design) -> Test:
    def test() -> Test:
        smaller = analyse(reduced, analysis.settled_choices, analysis.starter(reduced), False)
        return likelihood_ratio(smaller, analysis)

    return attempted(test)


def wald_between(analysis: Analysis, placed: Placed, smaller: Design, larger: Design) -> Test:
    """Test that the fit's predictor has nothing in what `larger` spans beyond `smaller`."""
    rows, full, part = analysis.design.rows, analysis.fit.coordinates.full, placed.part
    shift = full.thresholds.shift
    absorbed = {
        "location": rows.nominal[: None if shift is not None else 0],
        "scale": rows.nominal[:1],
        "nominal": rows.nominal[:0],
    }[part]
    parts = [absorbed, getattr(smaller.rows, part), getattr(larger.rows, part)]
    has_ones = part != "location" or shift is not None
    white = whiten(parts, rows.weights, has_ones, True, analysis.fit.task.threads)
    beyond = white.forward[white.kept[: len(parts[0]) + len(parts[1])].sum() :]
    lines = (beyond @ np.concatenate(parts) * rows.weights) @ getattr(rows, part).T
    if part == "nominal":
        across = np.eye(full.thresholds.size)
        if shift is not None and placed.term in analysis.formulas.location.terms:
            across = null_space(shift[None]).T  # only the departure from a shift is new
        lines = np.kron(lines, across)
    matrix = np.zeros((len(lines), full.size))
    matrix[:, getattr(full.layout, "thresholds" if part == "nominal" else part)] = lines
    matrix[:, analysis.fit.coordinates.aliased] = 0
    return wald(analysis, matrix)
