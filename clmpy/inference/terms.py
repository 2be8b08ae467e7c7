"""Tests of a model's terms: types 1, 2 and 3."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.coding import Coding
from clmpy.design.columns import Column
from clmpy.design.design import Design, make_design
from clmpy.design.terms import Formulas, Term, Variable
from clmpy.errors import check_choice
from clmpy.inference.pairs import Candidate, Pair, Refits, chosen_statistic
from clmpy.inference.tests import attempted, orthogonal_coordinates, tabulated
from clmpy.numerics.arrays import Floats, Indices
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


def term_table(analysis: Analysis, kind: int, test: str | None) -> pd.DataFrame:
    """Test every term."""
    check_choice("type", kind, [1, 2, 3])
    statistic, formulas = chosen_statistic(analysis, test), analysis.formulas
    pairs = _type_3_pairs(analysis) if kind == 3 else _pairs(analysis, kind)
    tests = {placed.name: attempted(partial(statistic.test, pair)) for placed, pair in pairs}
    notes = [f"{statistic.note(analysis)} {_MEANING[kind]}"]
    if len({placed.part for placed in placed_terms(formulas)}) > 1:
        notes.append("A location, scale or nominal term is tested with the other parts whole.")
    if kind == 3 and analysis.fit.aliased.any():
        notes.append("With empty cells or aliased columns, type 3 tests only what is left over.")
    return Table.of(
        tabulated(tests, analysis.fit), f"Tests of terms: {analysis.description}", notes
    )


def _pairs(analysis: Analysis, kind: int) -> Iterator[tuple[Placed, Pair]]:
    """Pair the models with and without each term, both without those that are set aside."""
    formulas, refits = analysis.formulas, Refits(analysis)
    for placed in placed_terms(formulas):
        larger = without(formulas, placed.part, *set_aside(formulas, placed, kind))
        yield placed, refits.pair(placed.part, without(larger, *placed), larger)


def _type_3_pairs(analysis: Analysis) -> Iterator[tuple[Placed, Pair]]:
    """Pair the fit with itself without each term's sum-coded columns."""
    sum_coded = make_design(analysis.design.observations, analysis.formulas, sum_to_zero=True)
    whole = cache(partial(_in_sum_coded_unit, analysis, sum_coded))
    larger = Candidate(lambda: analysis.design, lambda: analysis)
    for placed in placed_terms(analysis.formulas):
        yield placed, Pair(_reduced(analysis, sum_coded, placed), larger, whole)


def _reduced(analysis: Analysis, sum_coded: Design, placed: Placed) -> Candidate:
    part = placed.part
    whole = getattr(sum_coded, part)
    kept = np.delete(np.arange(len(whole.names)), whole.columns_of(placed.term))
    origin = np.zeros((kept.size, 1))
    if not _absorbs_constant(analysis, part):
        # The reference cell is part of the model, so the columns must stay zero there.
        for line in orthogonal_coordinates(
            analysis.design.beside(sum_coded),
            lambda a, b: ([getattr(a, part)], [a.nominal[:1]], [getattr(b, part), a.nominal[:1]]),
            False,
        ):
            origin[:, 0] = line[kept] / line[-1]
    coding: Any = _Subset([whole.names[j] for j in kept], [], whole.ones, whole, kept, origin)
    design = partial(replace, analysis.design, **{part: coding})
    return Candidate(design, lambda: analysis.reanalyse(design()))


@dataclass(frozen=True)
class _Subset(Coding):
    """Some columns of a coding, measured from an origin."""

    whole: Coding
    kept: Indices
    origin: Floats

    def matrix(self, values: Mapping[Variable, Column], n: int) -> Floats:
        columns = self.whole.matrix(values, n)[self.kept]
        return np.subtract(columns, self.origin, out=columns)


def _in_sum_coded_unit(analysis: Analysis, sum_coded: Design) -> Analysis:
    """Recode the scale, whose contrasts set the latent unit and so move a Wald statistic."""
    recodable = analysis.formulas.scale.terms and _absorbs_constant(analysis, "scale")
    if not (recodable and analysis.fit.at_supremum):
        return analysis
    design = replace(analysis.design, scale=sum_coded.scale)
    return analysis.reanalyse(design, errors=True)


def _absorbs_constant(analysis: Analysis, part: str) -> bool:
    """Say whether adding a constant to one part's columns leaves the model as it is."""
    if part == "scale":  # an offset fixes the latent unit
        return analysis.fit.example_rows.offset is None
    return part == "nominal" or analysis.fit.model.thresholds.shift is not None
