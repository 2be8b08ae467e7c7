"""A Wald test of the caller's own hypothesis."""

from typing import Any

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.formula import linear_hypothesis
from clmpy.errors import ClmError, quote
from clmpy.inference.estimates import ranges
from clmpy.inference.terms import Placed, placed_terms, set_aside
from clmpy.inference.tests import tabulated, wald, wald_note
from clmpy.numerics.whitening import whiten
from clmpy.report.tables import Table


def wald_test(analysis: Analysis, hypothesis: Any) -> pd.DataFrame:
    """Test all the equations jointly; naming terms says that their coefficients are zero."""
    fit, parameters = analysis.fit, analysis.parameters
    names, aliased = parameters.names[parameters.fixed], fit.aliased
    texts = [hypothesis] if isinstance(hypothesis, str) else hypothesis
    written = isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)
    label = ", ".join(texts) if written else "hypothesis"
    terms = {placed.name: placed for placed in placed_terms(analysis.formulas)}
    notes = [wald_note(analysis)]
    if written and texts and all(text.strip() in terms for text in texts):
        named = [terms[text.strip()] for text in texts]
        places = [j for placed in named for j in parameters.of_term(*placed)]
        hypothesis = {names[j]: 0 for j in [j for j in places if not aliased[j]] or places}
        if any(
            Placed(placed.part, term) not in named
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
    matrix, value = matrix[independent], value[independent]
    table = tabulated({label: wald(analysis, matrix, value)}, fit)
    if len(matrix) == 1:
        error = np.sqrt(matrix[0] @ fit.reported_covariance.times(matrix[0]))
        table.insert(0, "estimate", matrix @ np.nan_to_num(fit.estimates) - value)
        table.insert(1, "std_error", error if fit.determines(matrix)[0] else np.nan)
    return Table.of(table, "Wald test", notes)
