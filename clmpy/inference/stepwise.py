"""Choosing location terms by an information criterion, one change at a time."""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from clmpy.analysis import Analysis
from clmpy.design.reading import extend
from clmpy.design.terms import Formulas, Term
from clmpy.errors import check_choice
from clmpy.inference.selection import addable, droppable, on_observations
from clmpy.inference.terms import including, without
from clmpy.inference.tests import require_likelihood
from clmpy.numerics.arrays import Floats

_GAIN, _TIED = 1e-6, 1e-8  # in the criterion
_SLACK = 1e-3  # more than a converged search can have left to gain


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
    return best.refit(best.formulas, errors=True)


class _Search:
    """Remembers its fits, because each puts a floor under the criterion of the models within it.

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
        least, best, place = self._remember(current) - _GAIN, None, -1
        floors = self._floors(moves)
        for k in np.argsort(floors).tolist():
            if floors[k] > least + _SLACK:
                break
            rival = current.refit(moves[k])
            value = self._remember(rival) if rival.fit.at_supremum else math.inf
            if value < least + (_TIED if k < place else -_TIED):
                least, best, place = value, rival, k
        return best

    def _remember(self, analysis: Analysis) -> float:
        widths = np.zeros(len(self._place))
        for term, _, columns in analysis.design.location.pieces:
            widths[self._place[term]] += columns.stop - columns.start
        self._absent.append(self._lacks(analysis.formulas))
        self._widths.append(widths)
        self._values.append(getattr(analysis, self._criterion))
        return self._values[-1]

    def _floors(self, moves: Sequence[Formulas]) -> Floats:
        lacks = np.reshape([self._lacks(move) for move in moves], (len(moves), len(self._place)))
        within = (1 - lacks) @ np.transpose(self._absent) == 0
        floors = self._values - self._penalty * (lacks @ np.transpose(self._widths))
        return np.where(within, floors, -np.inf).max(axis=1)

    def _lacks(self, formulas: Formulas) -> Floats:
        absent = np.ones(len(self._place))
        absent[[self._place[term] for term in formulas.location.terms]] = 0
        return absent
