"""2-AC: a paired comparison with a "no preference" option.

The perceived difference B - A is N(d′, 2), and there is no preference within ±τ of zero.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from clmpy.errors import ClmError, quote
from clmpy.numerics.arrays import Floats
from clmpy.results.results import Result
from clmpy.sensory.counts import Counts, read_table, require_order, require_responses
from clmpy.sensory.estimands import (
    IDENTITY,
    NORMAL,
    POSITIVE,
    ROOT_2,
    Estimand,
    NormalMultinomial,
    row_name,
)
from clmpy.sensory.figures import Diagram, Percept, with_d_prime
from clmpy.sensory.fits import Panel, ProbitFit, RandomQuantity, refuse_respondent
from clmpy.sensory.results import PanelResult, resolve_method

_LEVELS = ["A", "none", "B"]
_NO_PREFERENCE = {"n", "none", "neither", "no preference", "no difference", "same", "tie", "equal"}
_FROM_CUTS = np.array([[-1, -1], [-1, 1]]) / ROOT_2  # (d′, τ) from (θ₁, θ₂), and back again
_SIGNS = np.array([[1.0, 0], [-1, 1], [0, -1]])
_PSEUDOCOUNT = 1e-11  # replaces a zero count, so that an infinite estimate has a finite proxy


class TwoACResult(PanelResult):
    """The result of `two_ac`."""

    _title = "2-AC Thurstonian model"


def two_ac(
    data: Any, *, respondent: str | None = None, alpha: float = 0.05, method: str | None = None
) -> TwoACResult:
    """Estimate d-prime and tau from a paired comparison that allows "no preference".

    Parameters
    ----------
    data : counts, or a probit CLMResult or CLMMResult
        Three counts in the order (A, no preference, B), or a table with such a row for each
        condition, or a fit whose response has those three levels. d-prime is positive where B
        is preferred.
    respondent : str, optional
        The grouping factor that identifies consumers. By default, the fit's first.
    alpha : float
        The intervals have the confidence level 1 - alpha.
    method : {"profile", "wald"}, optional
        For limits and tests. By default profile, unless the fit has a robust covariance.

    Returns
    -------
    TwoACResult
        Its `table` has the rows `d_prime` and `tau`. For a fit they hold where the predictors'
        columns are zero, and each coefficient follows as an effect on d-prime. A mixed fit adds
        `sd_d_prime`.

    Examples
    --------
    >>> two_ac([2, 2, 6]).table[["estimate", "lower", "upper"]].round(3)
             estimate  lower  upper
    d_prime     0.774 -0.271  1.859
    tau         0.416  0.075  1.102
    """
    if isinstance(data, Result):
        return _from_fit(ProbitFit(data._analysis), respondent, alpha, method)
    refuse_respondent(respondent)
    return _from_counts(read_table(data), alpha, method)


def _check_levels(levels: list[str]) -> None:
    if len(levels) != 3:
        raise ClmError(
            f"2-AC has three levels (A, no preference, B), not {len(levels)}: {quote(levels)}. "
            "Give one that nobody chose a count of 0, or list it in the fit's levels=."
        )
    first, middle, last = (answer.casefold() in _NO_PREFERENCE for answer in levels)
    if (first or last) and not middle:
        raise ClmError(
            f"The levels are in the order {quote(levels)}, but no preference belongs in the "
            "middle. Reorder the counts, or the fit's levels=."
        )


def _from_counts(counts: Counts, alpha: float, method: str | None) -> TwoACResult:
    _check_levels(counts.labels)
    require_responses(counts)
    if counts.labels[1].casefold() not in _NO_PREFERENCE:  # which would determine the order
        require_order(counts)
    levels, n = counts.levels or _LEVELS, len(counts.rows)
    found = dict(zip(counts.rows, map(_estimands, counts.values), strict=True))
    d_primes = {row_name("d_prime", row, n): replace(d, null=0.0) for row, (d, _) in found.items()}
    taus = {row_name("tau", row, n): tau for row, (_, tau) in found.items()}
    diagrams = [_diagram(d, tau, levels, row) for row, (d, tau) in found.items()]
    notes = [f"{counts} A positive d-prime favours {levels[2]}."]
    return TwoACResult(d_primes | taus, d_primes, diagrams, notes, alpha, resolve_method(method))


def _estimands(counts: Floats) -> tuple[Estimand, Estimand]:
    """Return d′ and τ. The model is saturated, so the estimates have a closed form."""
    (a, ties, b), total = counts, counts.sum()
    likelihood = NormalMultinomial(counts, np.array([0.0, 0, 1]), _SIGNS, _FROM_CUTS)
    proportions = (filled := np.maximum(counts, _PSEUDOCOUNT)) / filled.sum()
    x = _FROM_CUTS @ (NORMAL.ppf(proportions[[0, 2]]) * [1, -1])
    if ties:
        errors = likelihood.errors(x) if a and b else np.full(2, np.nan)
        d_prime = likelihood.estimand(x, 0, errors[0], 0.5)
        tau = likelihood.estimand(x, 1, errors[1], 0.5, POSITIVE)
    else:  # τ = 0 is then the maximum at every d′
        x = np.array([ROOT_2 * NORMAL.ppf(min(proportions[0], proportions[2])) * np.sign(a - b), 0])
        forced = likelihood.without(1)
        d_prime = forced.estimand(x[:1], 0, forced.errors(x[:1])[0] if a and b else math.nan, 0.5)
        tau = replace(
            likelihood.estimand(x, 1, math.nan, 1 / total, POSITIVE), note="on the boundary"
        )
    if a and b:
        return d_prime, tau
    diverged = "diverges to infinity"
    tau = replace(tau, value=math.inf, note=diverged)
    if not (a or b):
        return replace(d_prime, value=math.nan, note="undetermined"), tau
    d_prime = replace(d_prime, value=math.copysign(math.inf, b - a), note=diverged)
    return d_prime, tau if ties else Estimand(math.nan, scale=POSITIVE, note="undetermined")


def _from_fit(
    probit: ProbitFit, respondent: str | None, alpha: float, method: str | None
) -> TwoACResult:
    observations, formulas = probit.design.observations, probit.analysis.formulas
    levels, method = observations.response.labels, resolve_method(method, probit.robust)
    _check_levels(levels)
    thresholds = probit.fit.model.thresholds
    if thresholds.shift is None:
        raise ClmError(
            f"threshold={thresholds.structure!r} centres the thresholds on zero, which fixes "
            "d-prime at 0. Refit with threshold='flexible'."
        )
    counts, panel = (
        np.bincount(observations.level, observations.weights, 3),
        Panel.of(probit, respondent),
    )
    if not (
        counts.all() or formulas.location or formulas.scale or formulas.nominal or probit.robust
    ):
        return _from_counts(Counts(counts[None], [""], levels), alpha, method)
    if not counts[[0, 2]].all():
        unused = levels[2] if counts[0] else levels[0]
        raise ClmError(
            f"Nobody chose {unused!r}, so d-prime is infinite and effects "
            "on it have no meaning. Give two_ac the three counts for a limit and a test."
        )
    # Each row of `weights` gives d′ or τ from the threshold parameters, whatever their structure.
    origin = probit.condition({})
    cuts = thresholds.cuts(np.eye(thresholds.size))[:, probit.linearised.cut_index[:2] - 1]
    weights = _FROM_CUTS @ cuts.T
    mean, half_width = (probit.linear("thresholds", np.kron(origin.nominal, w)) for w in weights)
    no_ties = Estimand(0.0, scale=POSITIVE, note=f"Nobody chose {levels[1]!r}: no limits.")
    rows = {
        "d_prime": probit.estimand(mean, null=0.0),
        "tau": probit.estimand(half_width, POSITIVE) if counts[1] else no_ties,
    }
    rows |= _effects(probit, weights[: 1 + bool(counts[1])], set(rows))
    notes = [*probit.notes(), f"A positive d-prime favours {levels[2]}."]
    if predictors := formulas.predictors():
        notes[-1] += f" d_prime and tau hold at {probit.described_origin(predictors)}."
    if formulas.location.offsets or formulas.scale.offsets:
        notes[-1] += " Offsets stay in the fit's units, which are d-prime / √2."
    if panel:
        rows |= panel.add("d_prime", RandomQuantity(mean, lambda _x: ROOT_2, origin.effects))
        notes += panel.notes()
    diagrams = [_diagram(rows["d_prime"], rows["tau"], levels)]
    return TwoACResult(rows, ["d_prime"], diagrams, notes, alpha, method, panel=panel)


def _effects(probit: ProbitFit, weights: Floats, taken: set[str]) -> Iterator[tuple[str, Estimand]]:
    """Yield effects on d′, nominal effects on d′ and on τ, and scale effects as they are."""
    design = probit.design

    def row(name: str, part: str, contrast: Floats) -> tuple[str, Estimand]:
        name = f"`{name}`" if name in taken else name
        if probit.fit.aliased[getattr(probit.layout, part)][contrast != 0].any():
            return name, Estimand(math.nan, note="aliased")
        return name, probit.estimand(probit.linear(part, contrast), IDENTITY, 0.0)

    for name, contrast in _unit_contrasts(design.location.names):
        yield row(name, "location", ROOT_2 * contrast)
    for name, contrast in _unit_contrasts(design.nominal.names)[1:]:
        for quantity, own in zip(("d_prime", "tau"), weights, strict=False):
            if own.any():
                yield row(f"{quantity}.{name}", "thresholds", np.kron(contrast, own))
    for name, contrast in _unit_contrasts(design.scale.names):
        yield row(f"scale.{name}", "scale", contrast)


def _unit_contrasts(names: list[str]) -> list[tuple[str, Floats]]:
    return list(zip(names, np.eye(len(names)), strict=True))


def _diagram(d_prime: Estimand, tau: Estimand, levels: list[str], title: str = "") -> Diagram:
    percept = Percept(title or "the difference", d_prime.value, ROOT_2)
    label = with_d_prime(f"Perceived difference, {levels[2]} − {levels[0]}", d_prime.value)
    return Diagram([percept], np.array([-tau.value, tau.value]), levels, label, title)
