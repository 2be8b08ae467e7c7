"""Comparing fits. Whether one is nested in another is read from their arrays, not their names."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.observations import distinct_rows
from clmpy.errors import ClmError
from clmpy.inference.tests import Test, likelihood_ratio, require_likelihood, tabulated
from clmpy.likelihood.family import Family
from clmpy.likelihood.rows import Rows
from clmpy.links import Link
from clmpy.links.shaped import ShapedLink
from clmpy.mixed.grouping import is_nested
from clmpy.numerics.arrays import Floats, Indices
from clmpy.numerics.whitening import whiten
from clmpy.report.tables import Table

_NOT_NESTED = "The fit above is not nested in this one, so there is no test. Compare AIC or BIC."
_NOT_NESTED_BY_NAME = (
    "On a Dask frame, nesting is judged by the terms' names, and by those the fit above is not "
    "nested in this one, so there is no test. Compare AIC or BIC."
)


def compare(
    analyses: Sequence[Analysis],
    nesting: Callable[[Analysis, Analysis], bool],
    by_name: bool = False,
) -> pd.DataFrame:
    """Give a row to each fit, smallest first, tested against the one before."""
    for analysis in analyses:
        require_likelihood(analysis, "Comparing fits", "wald_test() on the larger fit")
    if len({a.fit.rule for a in analyses if a.fit.model.blocks}) > 1:
        raise ClmError(
            "These mixed fits use different integration rules, so their likelihoods are not "
            "comparable. Refit them with one nAGQ."
        )
    ordered = sorted(analyses, key=lambda analysis: analysis.fit.model.size)
    tests, untested = [Test()], Test(note=_NOT_NESTED_BY_NAME if by_name else _NOT_NESTED)
    for smaller, larger in pairwise(ordered):
        nested = nesting(smaller, larger)
        rows = None if by_name else partial(aligned_rows, smaller, larger)
        tests.append(likelihood_ratio(smaller, larger, rows) if nested else untested)
    table = tabulated({str(k): test for k, test in enumerate(tests)}, *(a.fit for a in ordered))
    figures = pd.DataFrame(
        [(_described(a, analyses), a.fit.model.size, a.fit.loglik, a.aic, a.bic) for a in ordered],
        columns=["model", "n_params", "llf", "aic", "bic"],
    )
    table = pd.concat([figures, table.reset_index(drop=True)], axis=1)
    return Table.of(table, "Likelihood-ratio tests", ["Each fit is tested against the one above."])


def is_nested_in(smaller: Analysis, larger: Analysis) -> bool:
    """Say whether the larger model can give every distribution that the smaller can."""
    small, large = aligned_rows(smaller, larger)
    inner, outer = smaller.fit.full_model, larger.fit.full_model
    weights, ones = small.weights, small.nominal[:1]

    def spans(base: Sequence[Floats], *extra: Floats, constant: bool = True) -> bool:
        return _spans(np.concatenate(base), np.concatenate(extra), weights, constant)

    absorbs = outer.thresholds.shift is not None
    location = [large.nominal[: None if absorbs else 0], large.location]
    # A constant in the scale only changes the latent unit, unless an offset has fixed that.
    free_unit = spans(location, _gap(None, large.offset, ones), constant=absorbs)
    return (
        options_within(smaller, larger)
        and spans([large.nominal], small.nominal)
        and spans(
            location, small.location, _gap(small.offset, large.offset, ones), constant=absorbs
        )
        and spans(
            [ones[: int(free_unit)], large.scale],
            small.scale,
            _gap(small.scale_offset, large.scale_offset, ones),
            constant=free_unit,
        )
        and all(
            any(
                is_nested(small.groups[f], large.groups[g])
                and is_nested(large.groups[g], small.groups[f])
                and spans([large.effects[theirs]], small.effects[own], constant=False)
                for g, theirs in outer.blocks
            )
            for f, own in inner.blocks
        )
    )


def options_within(smaller: Analysis, larger: Analysis) -> bool:
    """Say whether the larger model's thresholds, link and guessing include the smaller's."""
    inner, outer = smaller.fit.model, larger.fit.model
    if (n_cuts := inner.thresholds.n_cuts) != outer.thresholds.n_cuts:
        return False
    same_cuts = outer.thresholds.flexible or _spans(
        outer.thresholds.basis.T, inner.thresholds.basis.T, np.ones(n_cuts), False
    )
    return same_cuts and _family_within(inner.family, outer.family)


def aligned_rows(first: Analysis, second: Analysis) -> tuple[Rows, Rows]:
    """Give both designs row for row, or refuse fits of different data."""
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
            "same answers), so the likelihoods are not comparable."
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


def _spans(base: Floats, extra: Floats, weights: Floats, constant: bool) -> bool:
    known = {line[:16].tobytes(): line for line in base}
    new = [
        line
        for line in extra
        if line.any() and not np.array_equal(line, known.get(line[:16].tobytes(), ()))
    ]
    return not (
        new and whiten([base, np.array(new)], weights, constant, True, None).kept[len(base) :].any()
    )


def _gap(first: Floats | None, second: Floats | None, ones: Floats) -> Floats:
    return ((0 if first is None else first) - (0 if second is None else second)) * ones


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


def _described(analysis: Analysis, everyone: Sequence[Analysis]) -> str:
    """Give the formulas, and those options in which the fits differ."""
    parts = [analysis.description]
    for option in ("link", "threshold", "guessing"):
        if len({getattr(other.fit.options, option) for other in everyone}) > 1:
            value = getattr(analysis.fit.options, option)
            if option == "guessing":
                value = f"guessing {'free' if value is None else value}"
            parts.append(str(value))
    return "; ".join(parts)
