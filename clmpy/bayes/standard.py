"""The standardised predictors that priors are stated for, tied to the fit's own columns."""

import numpy as np

from clmpy.analysis import Analysis
from clmpy.design.observations import distinct_rows
from clmpy.design.reading import source_columns
from clmpy.design.terms import Term
from clmpy.numerics.arrays import Floats
from clmpy.numerics.whitening import whiten


class Standardised:
    """Matrices from coefficients on standardised columns to a constant and the slopes inside.

    Attributes
    ----------
    location : from the intercept, if the thresholds leave one free, and the slopes
    scale : from `n_sigmas` logs of sigma, and then the other scale effects
    n_sigmas : one for each group if the scale terms only tell groups apart, and otherwise one
    """

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._rows = rows = analysis.design.rows.weighted()
        inside = analysis.fit.scaling.scale_rows(rows)
        centred = analysis.fit.model.thresholds.shift is not None
        self.location = _carry(self._columns("location", centred), inside.location)
        group, examples = distinct_rows([rows.nominal, rows.scale])
        self.n_sigmas = examples.size if examples.size == 1 + len(inside.scale) else 1
        if self.n_sigmas > 1:
            self.scale = _carry(np.eye(self.n_sigmas)[:, group], inside.scale)
        else:
            self.scale = _carry(self._columns("scale", True), inside.scale)

    def _columns(self, part: str, centred: bool) -> Floats:
        """Give each term uncorrelated columns with mean 0 and sd 1, after the line of ones.

        An interaction or a power first sheds what its margins explain. Then neither a factor's
        reference level nor a covariate's origin changes the prior.
        """
        analysis, rows = self._analysis, self._rows
        coordinates, coding = analysis.fit.scaling, getattr(analysis.design, part)
        aliased = coordinates.aliased[getattr(coordinates.full.layout, part)]
        ones, terms = rows.nominal[: int(centred)], getattr(analysis.formulas, part).terms
        own = [
            getattr(rows, part)[[j for j in coding.columns_of(t) if not aliased[j]]] for t in terms
        ]
        result = [ones]
        for k, term in enumerate(terms):
            if len(own[k]):
                margins = [
                    own[j] for j in range(k) if self._sources(terms[j]) <= self._sources(term)
                ]
                columns = np.concatenate([ones, *margins, own[k]])
                forward = whiten([columns], rows.weights, centred, True, None).forward
                result.append(forward[-len(own[k]) :] @ columns)
        return np.concatenate(result)

    def _sources(self, term: Term) -> set[str]:
        return {*source_columns(term.variables, self._analysis.design.observations.expressions)}


def _carry(standard: Floats, inside: Floats) -> Floats:
    """Write each standardised column as a constant plus a combination of the columns inside."""
    columns = np.vstack([np.ones(inside.shape[1]), inside])
    return np.linalg.lstsq(columns.T, standard.T, rcond=None)[0]
