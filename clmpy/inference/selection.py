"""Dropping or adding one term at a time, with marginality respected: tests and stepwise search."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis, analyse
from clmpy.design.design import make_design
from clmpy.design.observations import Observations
from clmpy.design.reading import extend
from clmpy.design.terms import Formulas, Term
from clmpy.errors import ClmError, check_choice
from clmpy.inference.terms import ModelTerm, Refits, Statistic, chosen_statistic, including, without
from clmpy.inference.tests import Test, attempted, require_likelihood, tabulated
from clmpy.numerics.arrays import Floats
from clmpy.report.tables import Table

MAX_NOMINAL_LEVELS, MAX_MIXED_NOMINAL_LEVELS = 101, 50
# With many thresholds and parameters, and few observations for each, most thresholds would cross:
# the constrained fit is slow, and its statistic is not chi-square.
_FEW_THRESHOLDS, _FEW_PARAMETERS, _OBSERVATIONS_PER_PARAMETER = 10, 100, 5
_FEWER_LEVELS = "Group the response into fewer levels, as with pandas.qcut, or use scale_test()."
_GAIN, _TIED = 1e-6, 1e-8  # in the criterion
_SLACK = 1e-3  # more than a converged search can have left to gain


def droppable(formulas: Formulas) -> list[Term]:
    """List the terms that no other contains."""
    terms = formulas.location.terms
    return [term for term in terms if not any(other.contains(term) for other in terms)]


def addable(formulas: Formulas, scope: Sequence[Term]) -> list[Term]:
    """List the absent terms of the scope that contain no other absent one."""
    absent = [term for term in scope if term not in formulas.location.terms]
    return [term for term in absent if not any(term.contains(other) for other in absent)]


def on_observations(analysis: Analysis, observations: Observations) -> Analysis:
    """Return the same fit on observations that hold more variables."""
    return analysis.reanalyse(make_design(observations, analysis.formulas))


def drop_one(analysis: Analysis, test: str | Statistic | None) -> pd.DataFrame:
    """Test each term that can be dropped."""
    changes = [ModelTerm("location", term) for term in droppable(analysis.formulas)]
    return _single_changes(analysis, changes, test, "Dropping one term", add=False)


def add_one(
    analysis: Analysis, scope: Sequence[Term], test: str | Statistic | None
) -> pd.DataFrame:
    """Test each term that can be added."""
    changes = [ModelTerm("location", term) for term in addable(analysis.formulas, scope)]
    if not changes:
        raise ClmError("The scope has no term that the model lacks. Name some, as in '. + a:b'.")
    return _single_changes(analysis, changes, test, "Adding one term", add=True)


def nominal_test(analysis: Analysis, test: str | Statistic | None) -> pd.DataFrame:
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
    changes = [ModelTerm("nominal", term) for term in terms]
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


def scale_test(analysis: Analysis, test: str | Statistic | None) -> pd.DataFrame:
    """Let each location term act on the scale too."""
    formulas = analysis.formulas
    terms = [term for term in formulas.location.terms if term not in formulas.scale.terms]
    changes = [ModelTerm("scale", term) for term in terms]
    return _single_changes(analysis, changes, test, "Tests of scale effects", add=True)


def _single_changes(
    analysis: Analysis,
    changes: Sequence[ModelTerm],
    test: str | Statistic | None,
    title: str,
    *,
    add: bool,
) -> pd.DataFrame:
    """Test each term by adding it, or else by dropping it."""
    statistic, refits = chosen_statistic(analysis, test), Refits(analysis)
    formulas, fitted = analysis.formulas, {}

    def row(placed: ModelTerm) -> Test:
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
    search = _Search(criterion, 2 if criterion == "aic" else math.log(analysis.nobs), scope)
    while True:
        formulas = best.formulas
        drops = [without(formulas, "location", term) for term in droppable(formulas)]
        adds = [including(formulas, "location", term) for term in addable(formulas, scope)]
        moves = {"both": drops + adds, "backward": drops, "forward": adds}[direction]
        if not (better := search.best_move(best, moves)):
            break
        best = better
    seen = best.design.observations
    if seen.warnings:  # those may be about a column that was not chosen
        best = on_observations(best, extend(seen, best.formulas, None, {}))
    # The search kept to one integration rule. The result has the options that were asked for.
    return analyse(best.design, analysis.fit.options, best.starter(best.design))


class _Search:
    """A stepwise search with branch and bound: each fit bounds the criterion of its submodels.

    Dropping terms cannot raise the likelihood, and saves at most the penalty on their columns.
    So most moves are ruled out without a fit, and the path is still that of fitting them all.
    """

    def __init__(self, criterion: str, penalty: float, scope: Sequence[Term]) -> None:
        self._criterion, self._penalty = criterion, penalty
        self._place = {term: k for k, term in enumerate(scope)}
        # For each fit: the terms that it lacks, each term's number of columns, and its criterion.
        self._absent: list[Floats] = []
        self._widths: list[Floats] = []
        self._values: list[float] = []

    def best_move(self, current: Analysis, moves: Sequence[Formulas]) -> Analysis | None:
        """Fit the move that lowers the criterion most, if any does; a tie goes to the first."""
        least, best, place = self._record(current) - _GAIN, None, -1
        bounds = self._lower_bounds(moves)
        for k in np.argsort(bounds).tolist():
            if bounds[k] > least + _SLACK:
                break
            candidate = current.refit(moves[k])
            value = self._record(candidate) if candidate.fit.at_supremum else math.inf
            if value < least + (_TIED if k < place else -_TIED):
                least, best, place = value, candidate, k
        return best

    def _record(self, analysis: Analysis) -> float:
        widths = np.zeros(len(self._place))
        for term, _, columns in analysis.design.location.pieces:
            widths[self._place[term]] += columns.stop - columns.start
        self._absent.append(self._lacks(analysis.formulas))
        self._widths.append(widths)
        self._values.append(getattr(analysis, self._criterion))
        return self._values[-1]

    def _lower_bounds(self, moves: Sequence[Formulas]) -> Floats:
        lacks = np.reshape([self._lacks(move) for move in moves], (len(moves), len(self._place)))
        within = (1 - lacks) @ np.transpose(self._absent) == 0
        bounds = self._values - self._penalty * (lacks @ np.transpose(self._widths))
        return np.where(within, bounds, -np.inf).max(axis=1)

    def _lacks(self, formulas: Formulas) -> Floats:
        absent = np.ones(len(self._place))
        absent[[self._place[term] for term in formulas.location.terms]] = 0
        return absent
