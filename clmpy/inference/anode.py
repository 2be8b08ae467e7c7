"""The analysis of deviance."""

from dataclasses import replace

import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.terms import Formulas, Side
from clmpy.inference.pairs import Refits
from clmpy.inference.patterns import Patterns
from clmpy.inference.terms import Placed, placed_terms, set_aside, without
from clmpy.inference.tests import Test, attempted, require_likelihood, tabulated
from clmpy.report.tables import Table


def anode(analysis: Analysis) -> pd.DataFrame:
    """Split the deviance: the total, each variance, the treatment, each term and the rest."""
    require_likelihood(analysis, "The analysis of deviance", "anova(test='Wald')")
    fit, refits, patterns = analysis.formulas, Refits(analysis), Patterns.of(analysis)
    untreated = Formulas(fit.response, fit.location.with_terms([]), fit.scale.with_terms([]))
    null = replace(untreated, location=Side(offsets=fit.location.offsets))
    rows: dict[str, tuple[Test, str, str]] = {}

    if patterns:
        rows["Total"] = attempted(lambda: patterns.deviance(refits(null))), "null", "saturated"
    else:
        rows["Total"] = refits.compare(null, fit), "null", "fit"
    for group in fit.groups:
        others = tuple(term for term in fit.location.random if term.group != group)
        smaller = replace(fit, location=replace(fit.location, random=others))
        rows[f"Var({group.name})"] = refits.compare(smaller, fit), f"fit - Var({group.name})", "fit"
    if untreated != fit:
        name = "null" if untreated == null else "null + variances"
        rows["Treatment"] = refits.compare(untreated, fit), name, "fit"
    for placed in placed_terms(fit):
        aside = set_aside(fit, placed, 2)
        larger = without(fit, placed.part, *aside)
        name = " - ".join(["fit", *(Placed(placed.part, term).name for term in aside)])
        test = refits.compare(without(larger, *placed), larger)
        # A column may well be called Treatment.
        label = f"`{placed.name}`" if placed.name in (*rows, "Residual") else placed.name
        rows[label] = test, f"{'larger' if aside else 'fit'} - {placed.name}", name
    if patterns:
        rows["Residual"] = patterns.with_caution(patterns.deviance(analysis)), "fit", "saturated"

    table = tabulated({name: row[0] for name, row in rows.items()}, analysis.fit)
    table.insert(table.shape[1] - 1, "smaller", [row[1] for row in rows.values()])
    table.insert(table.shape[1] - 1, "larger", [row[2] for row in rows.values()])
    legend = "The statistic is the deviance between the two models. The null has thresholds only."
    if patterns:
        count = len(patterns.observed)
        legend += f" The saturated model has a multinomial for each covariate pattern ({count})."
    return Table.of(table, f"Analysis of deviance: {analysis.description}", [legend])
