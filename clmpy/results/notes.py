"""The warnings and notes about a fit. Warnings are raised; notes are only printed."""

from collections.abc import Iterator

import numpy as np

from clmpy.analysis import Analysis
from clmpy.design.columns import Factor
from clmpy.errors import ClmError, ClmWarning, ConvergenceWarning, quote
from clmpy.fitting.diagnosis import QUADRATURE_ERROR
from clmpy.fitting.fit import Fit, SolverError
from clmpy.mixed.rules import Laplace, PlainQuadrature
from clmpy.mixed.storage import MAX_DENSE
from clmpy.numerics.arrays import Mask

_LAPLACE_KEPT = (
    "Laplace's approximation is inaccurate for these groups, and the search with an accurate "
    "integral did not converge, so the estimates are Laplace's and may be biased."
)
_NOTICEABLE_NOISE = 0.5  # in the log-likelihood: it could move a χ² statistic by 1
_OUT_OF_NODES = (
    "Quadrature stopped at its limit of nodes while the fit was still moving. Compare with a "
    "smaller nAGQ to see how much that matters."
)


def warnings_of(analysis: Analysis) -> list[ClmWarning]:
    """List what makes the fit, or part of it, unsafe to use; refuse one that cannot be shown."""
    fit = analysis.fit
    if fit.model.n_scale and np.isnan(fit.latent_unit).any():
        raise ClmError(
            "The thresholds are beyond floating point, because they refer to zero on "
            f"{quote(term.name for term in analysis.formulas.scale.terms)}, which is far from "
            "the data. Centre the scale terms, as in scale='center(year)'."
        )
    found = [ClmWarning(text) for text in analysis.design.observations.warnings]
    if failure := failure_of(analysis):
        found.append(ConvergenceWarning(failure))
    if fit.tied and fit.model.n_nominal > 1:
        found.append(
            ClmWarning(
                f"The nominal effects of {quote(t.name for t in analysis.formulas.nominal.terms)} "
                "would make thresholds cross and probabilities negative, so the fit holds those "
                "thresholds together where they meet. Tests and standard errors are approximate. "
                "Merge sparse levels, or use a location or scale effect instead."
            )
        )
    if not fit.integral_is_accurate:
        kept = f"{_LAPLACE_KEPT} {_advice_on_integral(fit)}."
        found.append(ClmWarning(kept if fit.rule == Laplace() else _OUT_OF_NODES))
    if fit.at_supremum and fit.solver_error and (text := _solver_warning(fit.solver_error)):
        found.append(ClmWarning(text))
    return found


def _solver_warning(error: SolverError) -> str | None:
    """Describe an error that matters. The summary shows a small one in the log-likelihood."""
    if error.shift <= error.MOST_SHIFT and error.noise <= _NOTICEABLE_NOISE:
        return None
    size = "by an unknown amount"
    if np.isfinite(error.shift + error.noise):
        size = f"by {error.shift:.2f} standard errors, and the log-likelihood by {error.noise:.1g}"
    return (
        f"The iterative solver is inaccurate for this design: estimates may be off {size}. That "
        "happens if clusters of groups are barely connected, or if pairs of groups meet repeatedly "
        "in a model with random slopes or a third factor. Control(solver='exact') takes up to "
        f"{MAX_DENSE:,} crossed effects apart from the largest factor's. Past that, fit the "
        "clusters separately, simplify the random terms, or sample the groups."
    )


def failure_of(analysis: Analysis) -> str | None:
    """Return the reason why the fit did not converge, or None."""
    fit = analysis.fit
    if fit.converged:
        return None
    names = _names(analysis, fit.undetermined)
    if fit.diverged:
        return _divergence(analysis)
    if fit.at_supremum:
        return (
            f"The data do not determine {names}: other values fit equally well, so they have no "
            "standard error. Simplify the model, or fix one of them."
        )
    if fit.status == "iteration limit":
        return (
            f"The fit did not converge in {fit.iterations} iterations, so none of its numbers "
            "can be trusted. Raise Control(max_iterations=...), or simplify the model."
        )
    if fit.status == "inaccurate":
        return (
            f"The fit did not converge: nAGQ={fit.rule and fit.rule.nAGQ} has too few nodes for "
            "these groups. The error of plain quadrature makes local maxima of its own, so none "
            "of the numbers can be trusted. Refit with more nodes, or with nAGQ='auto'."
        )
    advice = "Simplify the model"
    if fit.may_have_two_modes:
        advice = (
            "With heavy tails or guessing, a group's effect can have two modes, which breaks a "
            f"rule centred on one. {_advice_on_integral(fit)}"
        )
    return (
        "The fit did not converge: the search stalled short of a maximum, so none of its numbers "
        f"can be trusted. {advice}."
    )


def _advice_on_integral(fit: Fit) -> str:
    """Suggest plain quadrature only where `clmm` would accept it."""
    assert fit.grouping
    plain = PlainQuadrature(40)
    if plain.obstacle(fit.model, fit.grouping):
        return "Use a lighter-tailed link, or simplify the random terms"
    return f"Try plain quadrature, such as nAGQ={plain.nAGQ}, or a lighter-tailed link"


def _divergence(analysis: Analysis) -> str:
    fit, roles = analysis.fit, analysis.parameters.roles
    shape, sds = roles == "link", (roles == "sd") & fit.undetermined
    names = _names(analysis, fit.undetermined)
    if fit.diverging == "link":
        cause = f"The data favour no finite value of {_names(analysis, shape)}"
        advice = "Use a link with a fixed shape"
    elif fit.diverging == "random":
        cause = f"Separation within groups, by {_names(analysis, sds)}"
        advice = "Simplify the random terms"
    else:
        terms = quote(_terms(analysis, fit.undetermined))
        cause = f"Separation by {terms}" if terms else "A limit is never reached"
        advice = "Merge sparse levels or simplify the model"
        if fit.diverging == "scale" and analysis.formulas.location.offsets:
            advice = "Beside an offset, a scale column's origin is part of the model: centre it"
    rest = "The other estimates, likelihood-ratio tests and profile intervals still hold"
    if fit.options.cov_type != "nonrobust":  # it has no likelihood ratios
        rest = "The other estimates still hold"
    if not fit.at_supremum:
        rest = "The search stopped on the way, so none of its numbers can be trusted"
    return (
        f"{cause}: the likelihood keeps rising without a maximum, so the values shown for {names} "
        f"mean nothing and have no standard error. {rest}. {advice}."
    )


def notes_of(analysis: Analysis) -> Iterator[str]:
    """Yield notes on features of a fit that do not invalidate it."""
    fit, seen = analysis.fit, analysis.design.observations
    if fit.aliased.any():
        yield (
            f"Not estimable, being combinations of earlier columns or constant: "
            f"{_names(analysis, fit.aliased)}."
        )
    for variable in analysis.formulas.predictors():
        if (
            isinstance(column := seen.examples.predictors[variable], Factor)
            and len(column.levels) == 1
        ):
            yield f"{variable.name!r} has the one level {column.levels[0]!r}, and so no effect."
    for variable, centre in analysis.design.scale.centres.items():
        yield (
            f"In the scale, {variable.name} is centred at its mean, "
            f"{', '.join(f'{value:g}' for value in centre)}. Thresholds and location effects are "
            "in the latent unit there."
        )
    if not (counts := fit.level_counts).all():
        unused = quote(seen.response.levels[k] for k in np.flatnonzero(counts == 0))
        place = "get no threshold" if fit.model.thresholds.flexible else "keep their place"
        yield f"Response levels that nobody used {place}: {unused}."
    if fit.tied and fit.model.n_nominal == 1:
        yield "Boundary fit: thresholds coincide around a level that is rarely or never used."
    if fit.at_supremum:
        yield from _boundary_notes(analysis)
    if (change := _change_by_one_node(fit)) > QUADRATURE_ERROR:
        yield (
            f"Plain quadrature is rough for these groups: one more node would change the "
            f"log-likelihood by {change:.2g}. Refit with more nodes, or with nAGQ='auto'."
        )
    if fit.is_corrected and fit.has_error.any() and not fit.reference:
        yield (
            "The allowance for the number of groups could not be computed, so tests and limits use "
            "the normal and χ². With few groups, clmpy.bootstrap_anova is safer."
        )


def _change_by_one_node(fit: Fit) -> float:
    """Return how far plain quadrature's value moves when the nodes fall between its own."""
    if not isinstance(fit.rule, PlainQuadrature):
        return 0.0
    return abs(fit.likelihood(PlainQuadrature(fit.rule.nodes + 1))(fit.x).value - fit.loglik)


def _boundary_notes(analysis: Analysis) -> Iterator[str]:
    fit, names, roles = analysis.fit, analysis.parameters.names, analysis.parameters.roles
    entries = np.flatnonzero(fit.on_boundary & ~np.isnan(fit.estimates))
    facts = [f"{names[j]} is {fit.estimates[j]:g}" for j in entries]
    if fit.singular_effects.size and not np.isin(roles[entries], ["sd", "cor"]).any():
        groups = {analysis.design.effects[k].group: 0 for k in fit.singular_effects}
        facts.append(f"the covariance of the effects on {quote(groups)} is singular")
    if facts:
        missing = " A correlation with an effect that does not vary is undefined."
        yield (
            f"Boundary fit: {', '.join(facts)}. This is an ordinary result, and the other "
            f"standard errors hold.{missing * bool(entries.size < fit.on_boundary.sum())}"
        )


def _names(analysis: Analysis, mask: Mask) -> str:
    return quote(analysis.parameters.names[j] for j in np.flatnonzero(mask))


def _terms(analysis: Analysis, mask: Mask) -> list[str]:
    return [
        term.name if part == "location" else f"{term.name} ({part})"
        for part in ("location", "scale", "nominal")
        for term in getattr(analysis.formulas, part).terms
        if mask[analysis.parameters.of_term(part, term)].any()
    ]
