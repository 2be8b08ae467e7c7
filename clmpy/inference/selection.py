"""Dropping and adding location terms one at a time, with marginality respected."""

from collections.abc import Sequence
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd

from clmpy.analysis.analysis import Analysis, analyse
from clmpy.design.design import make_design
from clmpy.design.observations import Observations
from clmpy.design.reading import extend
from clmpy.design.terms import Formulas, Term
from clmpy.errors import ClmError, check_choice
from clmpy.inference.terms import Placed, Refits, chosen_test, including, wald_between, without
from clmpy.inference.tests import (
    Test,
    attempted,
    likelihood_ratio,
    method_note,
    require_likelihood,
    tabulated,
)
from clmpy.report.tables import Table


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
    design = make_design(observations, analysis.formulas)
    return analyse(design, analysis.settled_choices, analysis.starter(design), errors=False)


def drop_one(analysis: Analysis, test: str | None) -> pd.DataFrame:
    """Test each term that can be dropped."""
    changes = [Placed("location", term) for term in droppable(analysis.formulas)]
    return single_changes(analysis, changes, test, "Dropping one term", add=False)


def add_one(analysis: Analysis, scope: Sequence[Term], test: str | None) -> pd.DataFrame:
    """Test each term that can be added."""
    changes = [Placed("location", term) for term in addable(analysis.formulas, scope)]
    if not changes:
        raise ClmError("The scope has no term that the model lacks. Name some, as in '. + a:b'.")
    return single_changes(analysis, changes, test, "Adding one term", add=True)


def single_changes(
    analysis: Analysis, changes: Sequence[Placed], test: str | None, title: str, *, add: bool
) -> pd.DataFrame:
    """Test each term by adding it, or else by dropping it."""
    test = chosen_test(analysis, test, "A likelihood-ratio test")
    formulas, fitted = analysis.formulas, {}

    def row(placed: Placed) -> Test:
        changed = (including if add else without)(formulas, *placed)
        if test == "LR":
            other = analysis.refit(changed)
            fitted[placed.term.name] = other.fit.loglik, other.aic
            return likelihood_ratio(analysis, other) if add else likelihood_ratio(other, analysis)
        larger = analysis.refit(changed, errors=True) if add else analysis
        smaller = make_design(analysis.design.observations, formulas if add else changed)
        return wald_between(larger, placed.part, smaller.rows, larger.design.rows)

    table = tabulated({p.term.name: attempted(partial(row, p)) for p in changes})
    notes = [method_note(analysis, test)]
    if test == "LR":
        figures = np.array([fitted.get(name, (np.nan, np.nan)) for name in table.index])
        for place, name in enumerate(["llf", "aic"]):
            table.insert(place, name, figures.reshape(-1, 2)[:, place])
        notes[0] += f" The fit itself has llf {analysis.fit.loglik:.3f} and AIC {analysis.aic:.3f}."
    return Table.of(table, f"{title}: {analysis.description}", notes)


def stepwise(analysis: Analysis, scope: Sequence[Term], direction: str, criterion: str) -> Analysis:
    """Make the best single change for as long as that lowers the criterion."""
    check_choice("direction", direction, ["both", "backward", "forward"])
    check_choice("criterion", criterion, ["aic", "bic"])
    require_likelihood(analysis, "Selection by AIC or BIC", "anova(test='Wald')")
    best, widest = analysis, [*analysis.formulas.location.terms, *scope]
    margins = (
        Term.of(variables)
        for term in widest
        for degree in range(1, len(term.variables))
        for variables in combinations(term.variables, degree)
    )
    scope = list(dict.fromkeys([*widest, *margins]))
    while True:
        formulas, refits = best.formulas, Refits(best)
        drops = [without(formulas, "location", term) for term in droppable(formulas)]
        adds = [including(formulas, "location", term) for term in addable(formulas, scope)]
        moves = {"both": drops + adds, "backward": drops, "forward": adds}[direction]
        fits = (fit for fit in map(refits, moves) if fit.fit.at_supremum)
        rival = min(fits, key=lambda fit: getattr(fit, criterion), default=best)
        if getattr(rival, criterion) >= getattr(best, criterion) - 1e-6:
            break
        best = best.refit(rival.formulas)
    seen = best.design.observations
    if seen.warnings:  # those may be about a column that was not chosen
        best = on_observations(best, extend(seen, best.formulas, None, {}))
    return best.refit(best.formulas, errors=True)
