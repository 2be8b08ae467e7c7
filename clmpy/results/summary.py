"""The summary of a fit, and its table of parameters."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.errors import ClmError, check_choice, check_count, quote
from clmpy.fitting.survey_design import SurveyDesign
from clmpy.inference import estimates
from clmpy.inference.estimates import Columns, Ratio
from clmpy.inference.variances import variance_columns
from clmpy.mixed.rules import Laplace
from clmpy.numerics.arrays import Floats
from clmpy.report.document import Document, Grid, Printable
from clmpy.report.tables import Table, numbers
from clmpy.results.labels import Labels, label_of, labelled, printed_names
from clmpy.results.notes import failure_of, warnings_of
from clmpy.results.side_by_side import FitColumn
from clmpy.significance import NullDistribution

_SECTIONS = {
    "location": "Location",
    "scale": "Scale",
    "nominal": "Nominal",
    "threshold": "Thresholds",
    "link": "Link shape",
    "guessing": "Guessing",
}
_MAX_THRESHOLDS, _MAX_DIGITS = 24, 15


@dataclass(frozen=True, repr=False)
class Summary(FitColumn, Printable):
    """A fit's summary: it prints as text, and shows as HTML in a notebook.

    maketables' `ETable` takes a list of summaries, and sets them side by side.
    """

    def document(self) -> Document:
        """Return the facts, tables and notes."""
        return self.content


def summarise(
    analysis: Analysis,
    fit_notes: list[str],
    alpha: float,
    exponentiate: bool,
    labels: Labels,
    digits: int,
) -> Summary:
    """Assemble the summary of a single fit."""
    null = estimates.null_distribution(analysis)
    notes = [*(f"Warning: {w}" for w in warnings_of(analysis)), *fit_notes]
    notes += _reference_notes(analysis, null)
    title = "Cumulative Link Mixed Model" if analysis.fit.model.blocks else "Cumulative Link Model"
    title += " Results" if analysis.fit.converged else ": NOT CONVERGED"
    page = Document(title, list(model_facts(analysis, labels)), (), notes)
    columns = estimates.coefficients(analysis, null, alpha)
    return summary_of(analysis, page, columns, alpha, exponentiate, labels, digits)


def summary_of(
    analysis: Analysis,
    page: Document,
    columns: Columns,
    alpha: float,
    exponentiate: bool,
    labels: Labels,
    digits: int,
) -> Summary:
    """Add the tables of the parameters to a page of facts and notes."""
    check_count("digits", digits, 0)
    if digits > _MAX_DIGITS:
        raise ClmError(f"digits= may be at most {_MAX_DIGITS}, the precision of the numbers.")
    names, ratio = printed_names(analysis, labels), Ratio.of(analysis) if exponentiate else None
    columns = estimates.exponentiated(analysis, columns) if ratio else columns
    sections = dict(_sections(analysis, ratio))
    grids = [_coefficient_grid(analysis, columns, names, sections, alpha, digits, exponentiate)]
    if analysis.fit.model.blocks:
        grids.append(_variance_grid(analysis, columns["estimate"], labels, digits))
    response = label_of(analysis.design.observations.response.name, labels)
    notes = [*page.notes, ratio_note(analysis, ratio) if ratio else sign_note(analysis)]
    page = replace(page, grids=grids, notes=notes)
    shown = [j for places in sections.values() for j in places]
    return Summary(page, response, names, columns, shown, ratio, labels is not None, alpha, digits)


def tidy(analysis: Analysis, exponentiate: bool, alpha: float, method: str) -> pd.DataFrame:
    """Tabulate the parameters of a single fit, with Wald or profile limits."""
    check_choice("method", method, ["wald", "profile"])
    columns = estimates.coefficients(analysis, estimates.null_distribution(analysis), alpha)
    notes = [f"Warning: {failure}"] if (failure := failure_of(analysis)) else []
    if method == "profile":
        from clmpy.inference.profiles import confidence_limits

        thresholds = columns["role"] == "threshold"
        many = thresholds.sum() > estimates.MAX_PROFILED
        chosen = np.flatnonzero(~(thresholds & many))
        names = [analysis.parameters.names[j] for j in chosen]
        limits = confidence_limits(analysis, alpha, method, names)
        columns["lower"][chosen], columns["upper"][chosen] = limits.to_numpy().T
        others = "the tests and the thresholds' limits" if many else "the tests"
        notes.append(f"Limits are from the profile likelihood; {others} are Wald's.")
    return tidy_table(analysis, columns, exponentiate, alpha, notes)


def tidy_table(
    analysis: Analysis, columns: Columns, exponentiate: bool, alpha: float, notes: list[str]
) -> pd.DataFrame:
    """Index the columns by name, with variance components last."""
    title, meaning = "Estimates", sign_note(analysis)
    if exponentiate:
        ratio, columns = Ratio.of(analysis), estimates.exponentiated(analysis, columns)
        title, meaning = ratio.name().capitalize(), ratio_note(analysis, ratio)
    order, names = analysis.parameters.order, analysis.parameters.names
    index = pd.Index([names[j] for j in order])
    table = pd.DataFrame({name: values[order] for name, values in columns.items()}, index)
    notes = [*notes, f"Intervals are {100 * (1 - alpha):g}%. {meaning}"]
    return Table.of(table, f"{title}: {analysis.description}", notes)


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


def ratio_note(analysis: Analysis, ratio: Ratio) -> str:
    """State what the exponentiated effects are ratios of."""
    unit = ", where the scale is 1" * bool(analysis.formulas.scale)
    note = f"Effects are {ratio.qualifier}{ratio.name()} of {ratio.event}{unit}."
    if analysis.formulas.nominal and not analysis.fit.model.thresholds.flexible:
        note += " Nominal ratios are per parameter of the thresholds."
    return f"{note} A ratio's standard error is by the delta method; its test is of the log ratio."


def model_facts(analysis: Analysis, labels: Labels) -> Iterator[tuple[str, str]]:
    """Yield the labelled facts above the tables."""
    fit, formulas, seen = analysis.fit, analysis.formulas, analysis.design.observations
    options, levels = fit.options, seen.response.labels
    if (response := label_of(seen.response.name, labels)) != seen.response.name:
        yield "Response", response
    yield "Formula", str(formulas)
    for name, side in [("Scale", formulas.scale), ("Nominal", formulas.nominal)]:
        if side:
            yield name, f"~ {side}"
    then = {"higher": " < ", "lower": " > ", "later": ", "}[seen.response.later]
    if len(levels) <= 12:
        yield "Response order", then.join(levels)
    else:
        ends = then.join([*levels[:5], "...", *levels[-2:]])
        yield "Response order", f"{ends} ({len(levels):,} levels)"
    if fit.model.blocks:
        groups = zip(formulas.groups, analysis.group_counts, strict=True)
        yield "Groups", ", ".join(f"{label_of(g.name, labels)} ({n:,})" for g, n in groups)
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
        criteria = numbers([fit.loglik, analysis.aic, analysis.bic], "llf")
        yield from zip(("Log-likelihood", "AIC", "BIC"), criteria, strict=True)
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


def _coefficient_grid(
    analysis: Analysis,
    columns: Columns,
    names: list[str],
    sections: dict[str, list[int]],
    alpha: float,
    digits: int,
    exponentiated: bool,
) -> Grid:
    """Lay out the parameters other than variance components, in a section for each role."""
    test = "t" if "den_df" in columns else "z"
    header = {
        "estimate": "estimate" if exponentiated else "coef",
        "std_error": "std err",
        "statistic": test,
        "den_df": "df",
        "p_value": f"P>|{test}|",
        "lower": f"[{alpha / 2:g}",
        "upper": f"{1 - alpha / 2:g}]",
        "fmi": "fmi",
    }
    header = {name: text for name, text in header.items() if name in columns}
    shown = np.array([j for places in sections.values() for j in places])
    errors = columns["std_error"][shown].tolist()
    cells = [numbers(columns[name][shown].tolist(), name, digits, errors) for name in header]
    lines, rows = zip(*cells, strict=True), []
    for heading, places in sections.items():
        rows.append([heading])
        for j, (estimate, *others) in zip(places, lines, strict=False):
            estimate = "aliased" if analysis.fit.aliased[j] else estimate
            rows.append(["  " + names[j], estimate, *others])
    return Grid(["", *header.values()], rows, [True] + [False] * len(header))


def _sections(analysis: Analysis, ratio: Ratio | None) -> Iterator[tuple[str, list[int]]]:
    """Yield each heading, with the indices of the parameters to show under it."""
    sections: dict[str, list[int]] = {role: [] for role in _SECTIONS}
    for j, role in enumerate(analysis.parameters.roles[analysis.parameters.fixed].tolist()):
        sections[role].append(j)
    for role, places in sections.items():
        remarks, count = ["log sd"] * (role == "scale"), len(places)
        if ratio and (sign := ratio.signs().get(role)):
            remarks = [ratio.name(role), *["sign reversed: exp(-coef)"] * (sign < 0)]
        elif ratio:
            remarks = ["not exponentiated"]
        if role == "threshold" and count > _MAX_THRESHOLDS:
            remarks.append(f"9 of {count:,}; see .thresholds")
            places = [places[k * (count - 1) // 8] for k in range(9)]
        if places:
            yield _SECTIONS[role] + f" ({'; '.join(remarks)})" * bool(remarks), places


def _variance_grid(analysis: Analysis, values: Floats, labels: Labels, digits: int) -> Grid:
    """Lay out the variance components."""
    design = labelled(analysis, labels).design
    columns = variance_columns(replace(analysis, design=design), values)
    cells = [numbers(column.tolist(), digits=digits) for column in columns.values()]
    rows = [[*effect, *own] for effect, *own in zip(design.effects, *cells, strict=True)]
    return Grid(["Random effects", "", *columns], rows, [True, True] + [False] * len(columns))
