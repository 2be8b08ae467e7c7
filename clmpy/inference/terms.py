"""Tests of a model's terms: types 1, 2 and 3."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import null_space

from clmpy.analysis.analysis import Analysis, analyse
from clmpy.design.design import Design, make_design
from clmpy.design.terms import Formulas, Term
from clmpy.errors import check_choice
from clmpy.fitting.solve import solve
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
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats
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
    sum_coded = make_design(seen, formulas, sum_to_zero=True) if kind == 3 else None
    if sum_coded and test == "Wald" and formulas.scale.terms:
        analysis = _in_sum_coded_unit(analysis, sum_coded)
    tests = {}
    for placed in placed_terms(formulas):
        if sum_coded:
            tests[placed.name] = _type_3(analysis, sum_coded, placed, test)
            continue
        larger = without(formulas, placed.part, *set_aside(formulas, placed, kind))
        smaller = without(larger, *placed)
        if test == "LR":
            tests[placed.name] = refits.compare(smaller, larger)
        else:
            pair = (make_design(seen, terms).rows for terms in (smaller, larger))
            tests[placed.name] = wald_between(analysis, placed.part, *pair)
    notes = [f"{method_note(analysis, test)} {_MEANING[kind]}"]
    if len({placed.part for placed in placed_terms(formulas)}) > 1:
        notes.append("A location, scale or nominal term is tested with the other parts whole.")
    if kind == 3 and analysis.fit.coordinates.aliased.any():
        notes.append("With empty cells or aliased columns, type 3 tests only what is left over.")
    return Table.of(tabulated(tests), f"Tests of terms: {analysis.description}", notes)


def _in_sum_coded_unit(analysis: Analysis, sum_coded: Design) -> Analysis:
    """Recode the scale, whose contrasts set the latent unit and so move a Wald statistic."""
    if not _absorbs_constant(analysis, "scale") or not analysis.fit.at_supremum:
        return analysis
    design = replace(analysis.design, scale=sum_coded.scale)
    return analyse(design, analysis.settled_choices, analysis.starter(design))


def _type_3(analysis: Analysis, sum_coded: Design, placed: Placed, test: str) -> Test:
    """Test the fit against itself without the term's sum-coded columns."""
    part, rows = placed.part, analysis.design.rows
    own = getattr(sum_coded, part).columns_of(placed.term)
    columns: Any = np.delete(getattr(sum_coded.rows, part), own, axis=0)
    if not _absorbs_constant(analysis, part):
        # The reference cell is part of the model, so the columns must stay zero there.
        for line in _beyond(analysis, [getattr(rows, part)], [rows.nominal[:1]], False):
            columns = columns - (columns @ line / line.sum())[:, None]
    reduced = replace(rows, **{part: columns})
    if test == "Wald":
        return wald_between(analysis, part, reduced, rows)

    def ratio() -> Test:
        problem = replace(analysis.fit.problem, rows=reduced, choices=analysis.settled_choices)
        smaller = solve(problem, analysis.starter(analysis.design), errors=False)
        return likelihood_ratio(replace(analysis, fit=smaller), analysis)

    return attempted(ratio)


def _absorbs_constant(analysis: Analysis, part: str) -> bool:
    """Say whether adding a constant to one part's columns leaves the model as it is."""
    if part == "scale":  # an offset fixes the latent unit
        return analysis.design.rows.offset is None
    return part == "nominal" or analysis.fit.model.thresholds.shift is not None


def wald_between(analysis: Analysis, part: str, smaller: Rows, larger: Rows) -> Test:
    """Test that the fit has nothing in what `larger` spans, in one part, beyond `smaller`."""
    rows, full = analysis.design.rows, analysis.fit.coordinates.full
    layout, shift, size = full.layout, full.thresholds.shift, full.thresholds.size

    def placed(lines: Floats, where: slice) -> Floats:
        return np.pad(lines, [(0, 0), (where.start, full.size - where.stop)])

    matrix = np.empty((0, full.size))
    if part == "nominal":
        lines = _beyond(analysis, [smaller.nominal], [larger.nominal], True) @ rows.nominal.T
        across = np.eye(size) if shift is None else null_space(shift[None]).T
        matrix = placed(np.kron(lines, across), layout.thresholds)
    if part == "scale":
        lines = _beyond(analysis, [rows.nominal[:1], smaller.scale], [larger.scale], True)
        matrix = placed(lines @ rows.scale.T, layout.scale)
    elif shift is None:
        lines = _beyond(analysis, [smaller.location], [larger.location], False)
        matrix = np.vstack([matrix, placed(lines @ rows.location.T, layout.location)])
    else:
        # A shift of all thresholds together may come from nominal and location columns alike.
        lines = _beyond(
            analysis, [smaller.nominal, smaller.location], [getattr(larger, part)], True
        )
        shifts = placed(lines @ rows.location.T, layout.location)
        if part == "nominal":
            mean_cut = full.thresholds.basis.mean(axis=0)
            shifts -= placed(np.kron(lines @ rows.nominal.T, mean_cut), layout.thresholds)
        matrix = np.vstack([matrix, shifts])
    matrix[:, analysis.fit.coordinates.aliased] = 0
    return wald(analysis, matrix)


def _beyond(analysis: Analysis, base: list[Floats], added: list[Floats], ones: bool) -> Floats:
    """Give weighted lines that span what `added` has at right angles to `base`.

    `ones` says that the first line of `base` is all ones.
    """
    parts, weights = [*base, *added], analysis.design.rows.weights
    white = whiten(parts, weights, ones, True, analysis.fit.task.threads)
    return white.forward[white.kept[: sum(map(len, base))].sum() :] @ np.vstack(parts) * weights
