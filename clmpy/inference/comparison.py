"""Comparing fits. Whether one is nested in another is read from their arrays, not their names."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.observations import RemoteObservations, distinct_rows
from clmpy.errors import ClmError
from clmpy.fitting.data import SideBySide
from clmpy.fitting.estimation import under_rule
from clmpy.fitting.integration import common_rule
from clmpy.inference.tests import Test, likelihood_ratio, require_likelihood, tabulated
from clmpy.likelihood.family import Family
from clmpy.likelihood.rows import Rows
from clmpy.links import Link
from clmpy.links.shaped import ShapedLink
from clmpy.mixed.grouping import is_nested
from clmpy.numerics.arrays import Floats, Indices
from clmpy.report.tables import Table

_NOT_NESTED = "The fit above is not nested in this one, so there is no test. Compare AIC or BIC."


def compare(analyses: Sequence[Analysis]) -> pd.DataFrame:
    """Return a row for each fit, smallest first, tested against the one before."""
    for analysis in analyses:
        require_likelihood(analysis, "Comparing fits", "wald_test() on the larger fit")
    analyses, notes = with_one_rule(analyses)
    ordered = sorted(analyses, key=lambda analysis: analysis.fit.model.size)
    tests, untested = [Test()], Test(note=_NOT_NESTED)
    for smaller, larger in pairwise(ordered):
        nested, designs = is_nested_in(smaller, larger), partial(_aligned, smaller, larger)
        tests.append(likelihood_ratio(smaller, larger, designs) if nested else untested)
    table = tabulated({str(k): test for k, test in enumerate(tests)}, *(a.fit for a in ordered))
    figures = pd.DataFrame(
        [(_described(a, analyses), a.fit.model.size, a.fit.loglik, a.aic, a.bic) for a in ordered],
        columns=["model", "n_params", "llf", "aic", "bic"],
    )
    table = pd.concat([figures, table.reset_index(drop=True)], axis=1)
    return Table.of(
        table, "Likelihood-ratio tests", ["Each fit is tested against the one above.", *notes]
    )


def with_one_rule(analyses: Sequence[Analysis]) -> tuple[Sequence[Analysis], list[str]]:
    """Bring mixed fits to one integration rule, with a note if any had to be refitted."""
    mixed = [analysis.fit for analysis in analyses if analysis.fit.rule]
    if len({fit.rule for fit in mixed}) < 2:
        return analyses, []
    if (rule := common_rule(mixed)) is None:
        raise ClmError(
            "These mixed fits use different integration rules, so their likelihoods are not "
            "comparable. Refit them with one nAGQ, or leave nAGQ out."
        )
    refitted = [
        a if a.fit.rule in (None, rule) else replace(a, fit=under_rule(a.fit, rule))
        for a in analyses
    ]
    return refitted, [f"The mixed fits were brought to one integration rule: {rule}."]


def is_nested_in(smaller: Analysis, larger: Analysis) -> bool:
    """Return whether every distribution of the smaller model belongs to the larger."""
    designs = _aligned(smaller, larger)
    inner, outer = smaller.fit.full_model, larger.fit.full_model
    absorbs, spans = outer.thresholds.shift is not None, partial(_spans, designs)

    def location(rows: Rows) -> list[Floats]:
        return [rows.nominal[: None if absorbs else 0], rows.location]

    def same_groups(f: int, g: int) -> bool:
        if isinstance(seen := smaller.design.observations, RemoteObservations):
            own, theirs = smaller.formulas.groups[f], larger.formulas.groups[g]
            return seen.same_groups(own, larger.design.observations, theirs)
        a, b = designs.templates[0].groups[f], designs.templates[1].groups[g]
        return is_nested(a, b) and is_nested(b, a)

    def spans_effects(own: slice, theirs: slice) -> bool:
        return spans(lambda b: [b.effects[theirs]], lambda s, _: [s.effects[own]], False)

    # A constant in the scale only changes the latent unit, unless an offset has fixed that.
    free_unit = spans(location, lambda _, b: _gap(None, b.offset), absorbs)
    return (
        options_within(smaller, larger)
        and spans(lambda b: [b.nominal], lambda s, _: [s.nominal[1:]], True)
        and spans(location, lambda s, b: [s.location, *_gap(s.offset, b.offset)], absorbs)
        and spans(
            lambda b: [b.nominal[: int(free_unit)], b.scale],
            lambda s, b: [s.scale, *_gap(s.scale_offset, b.scale_offset)],
            free_unit,
        )
        and all(
            any(same_groups(f, g) and spans_effects(own, theirs) for g, theirs in outer.blocks)
            for f, own in inner.blocks
        )
    )


def _aligned(first: Analysis, second: Analysis) -> SideBySide:
    if first.design.in_memory:
        return SideBySide.of(aligned_rows(first, second))
    return first.design.beside(second.design)


def options_within(smaller: Analysis, larger: Analysis) -> bool:
    """Return whether the larger model's thresholds, link and guessing include the smaller's."""
    inner, outer = smaller.fit.model, larger.fit.model
    if inner.thresholds.n_cuts != outer.thresholds.n_cuts:
        return False
    same_cuts = outer.thresholds.flexible or (
        np.linalg.matrix_rank(np.hstack([outer.thresholds.basis, inner.thresholds.basis]))
        == np.linalg.matrix_rank(outer.thresholds.basis)
    )
    return same_cuts and _family_within(inner.family, outer.family)


def aligned_rows(first: Analysis, second: Analysis) -> tuple[Rows, Rows]:
    """Return both designs row for row, or refuse fits of different data."""
    a, b = first.design.observations, second.design.observations
    here, there = a.sample.index, b.sample.index
    order: Indices = np.arange(len(here))
    if not here.equals(there):
        if not (len(here) == len(there) and there.is_unique and here.isin(there).all()):
            raise ClmError(
                f"The fits use different rows ({len(here):,} and {len(there):,}, with "
                f"{a.sample.n_dropped} and {b.sample.n_dropped} dropped as missing), so their "
                "likelihoods are not comparable. Fit both to the same complete rows, or derive "
                "the smaller from the larger with update()."
            )
        order = there.get_indexer(here)
    rows_a = np.arange(len(here)) if a.row_of is None else a.row_of
    rows_b = order if b.row_of is None else b.row_of[order]
    weights_a, weights_b = (
        np.ones(len(here)) if seen.sample.weights is None else seen.sample.weights
        for seen in (a, b)
    )
    if not np.array_equal(weights_a, weights_b[order]):
        raise ClmError("The fits use different weights, so their likelihoods are not comparable.")
    level_a, level_b = a.level[rows_a], b.level[rows_b]
    if not (is_nested(level_a, level_b) and is_nested(level_b, level_a)):
        raise ClmError(
            f"The responses differ ({a.response.name!r} and {b.response.name!r} do not hold the "
            "same values), so the likelihoods are not comparable."
        )
    ranks = np.full(level_a.max() + 1, -1)
    ranks[level_a] = level_b
    if (np.diff(ranks[ranks >= 0]) < 0).any():
        raise ClmError("The responses have their levels in different orders. Use one levels=.")
    keep = np.flatnonzero(weights_a)
    weights = weights_a[keep]
    if a.row_of is not None and b.row_of is not None:
        row_of, examples = distinct_rows([rows_a[keep], rows_b[keep]])
        keep, weights = keep[examples], np.bincount(row_of, weights)
    return (
        replace(first.design.rows.take(rows_a[keep]), weights=weights),
        replace(second.design.rows.take(rows_b[keep]), weights=weights),
    )


def _spans(
    designs: SideBySide,
    base: Callable[[Rows], list[Floats]],
    extra: Callable[[Rows, Rows], list[Floats]],
    constant: bool,
) -> bool:
    """Return whether some columns of the second design span others, picked from both."""
    if not sum(map(len, extra(*designs.templates))):
        return True
    _, kept = designs.orthogonalize(lambda s, b: [*base(b), *extra(s, b)], constant)
    return not kept[sum(map(len, base(designs.templates[1]))) :].any()


def _gap(first: Floats | None, second: Floats | None) -> list[Floats]:
    if first is None and second is None:
        return []
    return [np.atleast_2d((0 if first is None else first) - (0 if second is None else second))]


def _family_within(inner: Family, outer: Family) -> bool:
    def plain(link: Link) -> Link:
        members = link.named_members.items() if isinstance(link, ShapedLink) else ()
        return next((named for free, named in members if link.at(free) == link), link)  # type: ignore[attr-defined]

    link = outer.shaped
    member = link and (
        type(inner.link) is type(link) or plain(inner.link) in link.named_members.values()
    )
    same_guess = inner.guessing == 0 or inner.n_choices == outer.n_choices
    return bool(member or plain(inner.link) == plain(outer.link)) and (
        same_guess and outer.guessing in (None, inner.guessing)
    )


def _described(analysis: Analysis, analyses: Sequence[Analysis]) -> str:
    """Return the formulas, and those options in which the fits differ."""
    parts = [analysis.description]
    for option in ("link", "threshold", "guessing"):
        if len({getattr(other.fit.options, option) for other in analyses}) > 1:
            value = getattr(analysis.fit.options, option)
            if option == "guessing":
                value = f"guessing {'free' if value is None else value}"
            parts.append(str(value))
    return "; ".join(parts)
