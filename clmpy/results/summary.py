"""The summary of a fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from clmpy.analysis import Analysis
from clmpy.errors import quote
from clmpy.fitting.survey_design import SurveyDesign
from clmpy.inference.estimates import null_distribution, wald_limits, z_values
from clmpy.inference.variances import variance_columns
from clmpy.mixed.rules import Laplace
from clmpy.numerics.arrays import Floats
from clmpy.report.document import Document, Grid, Printable
from clmpy.report.tables import number
from clmpy.results.notes import warnings_of
from clmpy.significance import NullDistribution

_SECTIONS = {
    "location": "Location",
    "scale": "Scale (log sd)",
    "nominal": "Nominal",
    "threshold": "Thresholds",
    "link": "Link shape",
    "guessing": "Guessing",
}
_MAX_THRESHOLDS = 24


@dataclass(frozen=True, repr=False)
class Summary(Printable):
    """A fit's summary: it prints as text, and shows as HTML in a notebook."""

    content: Document

    def document(self) -> Document:
        """Return the facts, tables and notes."""
        return self.content


def summarise(analysis: Analysis, alpha: float, fit_notes: list[str]) -> Summary:
    """Assemble the summary."""
    mixed = bool(analysis.fit.model.blocks)
    null = null_distribution(analysis)
    fit, limits = analysis.fit, wald_limits(analysis, null, alpha)
    figures = np.array([fit.estimates, fit.standard_errors, z_values(analysis), *limits]).T
    grids = [coefficient_grid(analysis, figures, null, alpha)]
    if mixed:
        grids.append(variance_grid(analysis, fit.estimates))
    signs = sign_note(analysis)
    notes = [*(f"Warning: {w}" for w in warnings_of(analysis)), *fit_notes]
    notes += [*_reference_notes(analysis, null), signs]
    title = "Cumulative Link Mixed Model" if mixed else "Cumulative Link Model"
    title += " Results" if analysis.fit.converged else ": NOT CONVERGED"
    return Summary(Document(title, list(model_facts(analysis)), grids, notes))


def _reference_notes(analysis: Analysis, null: NullDistribution) -> Iterator[str]:
    if (reference := analysis.fit.reference) is not None:
        inflated = "" if analysis.survey else " They divide t by the inflation that tidy() gives."
        yield reference.description + inflated
        if (untested := np.flatnonzero(null.noted("") != "")).size:
            yield f"{quote(analysis.parameters.names[j] for j in untested)}: {reference.no_test}"


def sign_note(analysis: Analysis) -> str:
    """State the direction of positive effects, which depends on the order of the levels."""
    up, down = {
        "higher": ("raises ratings", "lowers ratings"),
        "lower": ("lowers ratings, since the levels are reversed", "raises ratings"),
        "later": ("favours later levels", "favours earlier levels"),
    }[analysis.design.observations.response.later]
    nominal = f" Nominal effects are added to the thresholds, so a positive one {down}."
    return f"A positive location effect {up}." + (nominal if analysis.formulas.nominal else "")


def model_facts(analysis: Analysis) -> Iterator[tuple[str, str]]:
    """Yield the labelled facts above the tables."""
    fit, formulas, seen = analysis.fit, analysis.formulas, analysis.design.observations
    options, labels = fit.options, seen.response.labels
    yield "Formula", str(formulas)
    for name, side in [("Scale", formulas.scale), ("Nominal", formulas.nominal)]:
        if side:
            yield name, f"~ {side}"
    then = {"higher": " < ", "lower": " > ", "later": ", "}[seen.response.later]
    if len(labels) <= 12:
        yield "Response order", then.join(labels)
    else:
        ends = then.join([*labels[:5], "...", *labels[-2:]])
        yield "Response order", f"{ends} ({len(labels):,} levels)"
    if fit.model.blocks:
        groups = zip(formulas.groups, analysis.group_counts, strict=True)
        yield "Groups", ", ".join(f"{term.name} ({count:,})" for term, count in groups)
        switched = options.rule is None and fit.rule != Laplace()
        reason = " (auto)" * (switched or options.rule == "auto")
        if switched and fit.at_supremum:  # a failed search says nothing of Laplace's error
            reason = " (Laplace is inaccurate here)"
        yield "Integration", f"{fit.rule}{reason}"
        if error := fit.solver_error:
            noise = f" (log-likelihood ± {max(error.noise, 0.001):.1g})"
            yield "Solver", "iterative" + noise * bool(error.noise < np.inf)
        elif fit.grouping and fit.grouping.crossed:
            yield "Solver", "exact"
    yield "", ""
    yield "Link", str(options.link)
    yield "Thresholds", options.threshold
    if options.guessing:
        yield "Guessing", f"fixed at {options.guessing:g}"
    yield "Observations", f"{analysis.nobs:,.10g}"
    yield "Rows dropped (missing)", f"{seen.n_dropped:,}"
    yield (
        "Covariance",
        options.cov_type + (f" ({fit.n_clusters:,} clusters)" if fit.n_clusters else ""),
    )
    if analysis.survey:
        yield from _survey_facts(analysis, analysis.survey)
    else:
        yield "Log-likelihood", number(fit.loglik, "llf")
        yield "AIC", number(analysis.aic, "aic")
        yield "BIC", number(analysis.bic, "bic")
    yield "Parameters", f"{fit.model.size:,}"
    yield "Converged", "yes" if fit.converged else "NO"


def _survey_facts(analysis: Analysis, design: SurveyDesign) -> Iterator[tuple[str, str]]:
    sample = analysis.design.observations.examples.sample
    assert sample.survey
    names = {role: "array" if name == role else name for role, name in sample.survey.names.items()}
    yield "Sampling weights", names["weights"]
    for factor in sample.survey.group_weights:
        yield f"Weights of {factor}", names[f"group_weights[{factor}]"]
    if "domain" in names:
        yield "Rows outside domain", f"{sample.n_outside:,}"
    if design.replicates is not None:
        yield "Replicates", f"{len(design.replicates):,}"
    else:
        lonely = np.count_nonzero((design.sizes == 1) & (design.fractions < 1))
        yield "Strata", f"{np.count_nonzero(design.sizes):,}" + f" ({lonely} lonely)" * bool(lonely)
        kind = names.get("cluster", "groups" if design.clustered else "rows")
        yield "First-stage units", f"{design.sizes.sum():,} ({kind})"
        yield "Finite population", names.get("fpc", "no")
    yield "Design df", f"{design.df:,}"


def coefficient_grid(
    analysis: Analysis, figures: Floats, null: NullDistribution, alpha: float
) -> Grid:
    """Lay out each parameter's estimate, standard error, statistic and two limits."""
    fit, parameters, z = analysis.fit, analysis.parameters, figures[:, 2]
    df, fmi = map(null.columns().get, ("den_df", "fmi"))
    test = ["z", "P>|z|"] if df is None else ["t", "df", "P>|t|"]
    header = ["", "coef", "std err", *test, f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"]
    header += [] if fmi is None else ["fmi"]
    sections: dict[str, list[int]] = {role: [] for role in _SECTIONS}
    for j, role in enumerate(parameters.roles[parameters.fixed].tolist()):
        sections[role].append(j)
    rows: list[list[str]] = []
    for role, places in sections.items():
        heading, count = _SECTIONS[role], len(places)
        if role == "threshold" and count > _MAX_THRESHOLDS:
            heading += f" (9 of {count:,}; see .thresholds)"
            places = [places[k * (count - 1) // 8] for k in range(9)]
        if not places:
            continue
        rows.append([heading])
        p_values = null.map(itemgetter(places)).two_sided(z[places])
        for j, p in zip(places, p_values.tolist(), strict=True):
            estimate, error, statistic, lower, upper = figures[j].tolist()
            rows.append(
                [
                    "  " + parameters.names[j],
                    "aliased" if fit.aliased[j] else number(estimate),
                    number(error),
                    number(statistic, "statistic"),
                    *([] if df is None else [number(df[j], "den_df")]),
                    number(p, "p_value"),
                    number(lower),
                    number(upper),
                    *([] if fmi is None else [number(fmi[j], "statistic")]),
                ]
            )
    return Grid(header, rows, [True] + [False] * (len(header) - 1))


def variance_grid(analysis: Analysis, estimates: Floats) -> Grid:
    """Lay out the variance components."""
    columns = variance_columns(analysis, estimates)
    rows = [
        [*effect, *(number(values[k]) for values in columns.values())]
        for k, effect in enumerate(analysis.design.effects)
    ]
    return Grid(["Random effects", "", *columns], rows, [True, True] + [False] * len(columns))
