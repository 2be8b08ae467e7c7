"""Generalized variance inflation factors (Fox and Monette 1992)."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.errors import ClmError
from clmpy.numerics.arrays import Floats
from clmpy.report.tables import Table


def location_covariance(analysis: Analysis) -> Floats:
    """Return the covariance of the location effects, which spares that of many thresholds."""
    fit = analysis.fit
    if not fit.converged:
        raise ClmError("vif() needs a fit that converged. See convergence().")
    root = fit.reported_covariance.root[fit.full_model.layout.location]
    return root @ root.T


def vif(analysis: Analysis, covariance: Floats, notes: Sequence[str] = ()) -> pd.DataFrame:
    """Tabulate each location term's factor, from the covariance of the location effects.

    With R their correlation matrix, a term's factor is det(R₁₁) det((R⁻¹)₁₁).
    """
    terms, coding = analysis.formulas.location.terms, analysis.design.location
    kept = ~analysis.fit.aliased[analysis.fit.full_model.layout.location]
    sd = np.sqrt(covariance.diagonal()[kept]) + 1e-300
    correlation = covariance[np.ix_(kept, kept)] / sd / sd[:, None]
    values, vectors = np.linalg.eigh(correlation)
    if analysis.fit.options.cov_type != "nonrobust" and (values < 1e-12).any():
        raise ClmError(
            "There are too few clusters for the covariance of all the location effects, which "
            "vif() needs. Fit without the clusters or the survey design to see the collinearity."
        )
    inverse, place, rows = vectors / values @ vectors.T, kept.cumsum() - 1, []
    for term in terms:
        columns = np.array(coding.columns_of(term), dtype=np.intp)
        own = place[columns[kept[columns]]]
        log_factor = sum(np.linalg.slogdet(m[np.ix_(own, own)])[1] for m in (correlation, inverse))
        figures = np.exp([log_factor, log_factor / (2 * own.size)]) if own.size else [np.nan] * 2
        note = "" if own.size == columns.size else "partly aliased" if own.size else "aliased"
        rows.append((figures[0], own.size, figures[1], note))
    table = pd.DataFrame(
        rows, [term.name for term in terms], ["estimate", "df", "se_ratio", "note"]
    )
    legend = (
        "se_ratio is estimate^(1 / (2 df)), the factor by which the other terms widen this one's "
        "standard errors. It is comparable between terms."
    )
    return Table.of(table, "Generalized variance inflation factors", [legend, *notes])
