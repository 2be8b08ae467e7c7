"""Tests of dropping or adding one term at a time, with marginality respected."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.design import make_design
from clmpy.design.observations import Observations
from clmpy.design.terms import Formulas, Term
from clmpy.errors import ClmError
from clmpy.inference.pairs import Refits, chosen_statistic
from clmpy.inference.terms import Placed, including, without
from clmpy.inference.tests import Test, attempted, tabulated
from clmpy.report.tables import Table

MAX_NOMINAL_LEVELS, MAX_MIXED_NOMINAL_LEVELS = 101, 50
# With many thresholds and parameters, and few observations for each, most thresholds would cross:
# the constrained fit is slow, and its statistic is not chi-square.
_FEW_THRESHOLDS, _FEW_PARAMETERS, _OBSERVATIONS_PER_PARAMETER = 10, 100, 5
_FEWER_LEVELS = "Group the response into fewer levels, as with pandas.qcut, or use scale_test()."


def droppable(formulas: Formulas) -> list[Term]:
    """List the terms that no other contains."""
    terms = formulas.location.terms
    return [term for term in terms if not any(other.contains(term) for other in terms)]


def addable(formulas: Formulas, scope: Sequence[Term]) -> list[Term]:
    """List the absent terms of the scope that contain no other absent one."""
    absent = [term for term in scope if term not in formulas.location.terms]
    return [term for term in absent if not any(term.contains(other) for other in absent)]


def on_observations(analysis: Analysis, observations: Observations) -> Analysis:
    """Give the same fit on observations that hold more variables."""
    return analysis.reanalyse(make_design(observations, analysis.formulas))


def drop_one(analysis: Analysis, test: str | None) -> pd.DataFrame:
    """Test each term that can be dropped."""
    changes = [Placed("location", term) for term in droppable(analysis.formulas)]
    return _single_changes(analysis, changes, test, "Dropping one term", add=False)


def add_one(analysis: Analysis, scope: Sequence[Term], test: str | None) -> pd.DataFrame:
    """Test each term that can be added."""
    changes = [Placed("location", term) for term in addable(analysis.formulas, scope)]
    if not changes:
        raise ClmError("The scope has no term that the model lacks. Name some, as in '. + a:b'.")
    return _single_changes(analysis, changes, test, "Adding one term", add=True)


def nominal_test(analysis: Analysis, test: str | None) -> pd.DataFrame:
    """Let each location or scale term act on each threshold separately."""
    formulas, thresholds = analysis.formulas, analysis.fit.model.thresholds
    limit = MAX_MIXED_NOMINAL_LEVELS if formulas.groups else MAX_NOMINAL_LEVELS
    if thresholds.structure != "equidistant" and thresholds.n_cuts >= limit:
        raise ClmError(
            f"nominal_test() fits an effect at each threshold, and the response has "
            f"{thresholds.n_cuts + 1:,} levels; the limit is {limit}. {_FEWER_LEVELS}"
        )
    candidates = dict.fromkeys(formulas.location.terms + formulas.scale.terms)
    terms = [term for term in candidates if term not in formulas.nominal.terms]
    changes = [Placed("nominal", term) for term in terms]
    return _single_changes(analysis, changes, test, "Tests of nominal effects", add=True)


def _check_nominal_size(analysis: Analysis, formulas: Formulas) -> None:
    if (size := analysis.fit.model.thresholds.size) <= _FEW_THRESHOLDS:
        return
    size *= len(make_design(analysis.design.observations, formulas).nominal.names)
    if size > _FEW_PARAMETERS and analysis.nobs < _OBSERVATIONS_PER_PARAMETER * size:
        raise ClmError(
            f"{analysis.nobs:,.0f} observations are too few for {size:,} threshold parameters. "
            f"{_FEWER_LEVELS}"
        )


def scale_test(analysis: Analysis, test: str | None) -> pd.DataFrame:
    """Let each location term act on the scale too."""
    formulas = analysis.formulas
    terms = [term for term in formulas.location.terms if term not in formulas.scale.terms]
    changes = [Placed("scale", term) for term in terms]
    return _single_changes(analysis, changes, test, "Tests of scale effects", add=True)


def _single_changes(
    analysis: Analysis, changes: Sequence[Placed], test: str | None, title: str, *, add: bool
) -> pd.DataFrame:
    """Test each term by adding it, or else by dropping it."""
    statistic, refits = chosen_statistic(analysis, test), Refits(analysis)
    formulas, fitted = analysis.formulas, {}

    def row(placed: Placed) -> Test:
        changed = (including if add else without)(formulas, *placed)
        if placed.part == "nominal":
            _check_nominal_size(analysis, changed)
        if statistic.by_likelihood:
            fitted[placed.term.name] = refits(changed).fit.loglik, refits(changed).aic
        smaller, larger = (formulas, changed) if add else (changed, formulas)
        return statistic.test(refits.pair(placed.part, smaller, larger))

    table = tabulated({p.term.name: attempted(partial(row, p)) for p in changes}, analysis.fit)
    notes = [statistic.note(analysis)]
    if statistic.by_likelihood:
        figures = np.array([fitted.get(name, (np.nan, np.nan)) for name in table.index])
        for place, name in enumerate(["llf", "aic"]):
            table.insert(place, name, figures.reshape(-1, 2)[:, place])
        notes[0] += f" The fit itself has llf {analysis.fit.loglik:.3f} and AIC {analysis.aic:.3f}."
    return Table.of(table, f"{title}: {analysis.description}", notes)
