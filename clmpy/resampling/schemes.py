"""Ways to resample a fit's rows. Each makes many resamples at once, stacked end to end."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from clmpy.errors import ClmError, check_choice
from clmpy.fitting.fit import Fit
from clmpy.fitting.sandwich import independent_units
from clmpy.fitting.survey_design import SurveyDesign
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Codes, Floats, Indices
from clmpy.prediction.predictor import Linearised
from clmpy.resampling.simulation import copies, draw


class Stack(NamedTuple):
    """Resamples end to end, in the caller's units. No two share a group."""

    rows: Rows
    resample: Codes  # of each row, ascending
    source: Indices  # each row's place among those that were resampled

    def places(self, k: int) -> Indices:
        """Return where one resample's rows are."""
        return np.arange(*np.searchsorted(self.resample, [k, k + 1]))

    def part(self, k: int) -> Rows:
        """Return one resample, with its groups numbered from zero."""
        rows = self.rows.take(self.places(k))
        return replace(rows, groups=rows.groups - rows.groups.min(axis=1, keepdims=True))


Scheme = Callable[[int, np.random.Generator], Stack]


def scheme_for(fit: Fit, kind: str, rows: Rows, survey: SurveyDesign | None, merge: bool) -> Scheme:
    """Choose how to resample rows of positive weight. With `merge`, repeats may become one row."""
    check_choice("kind", kind, ["parametric", "case", "cluster"])
    if survey:
        _check_survey(survey, kind)
        outermost = fit.grouping.outermost if fit.grouping else None
        return partial(_rescaled, rows, survey.of_weighted_rows(), outermost)
    clustered = fit.options.cov_type == "cluster"
    if clustered and kind != "cluster":
        raise ClmError(f"kind={kind!r} would ignore this fit's clusters. Use kind='cluster'.")
    if kind == "parametric":
        at = Linearised.of(fit, tangents=False)
        return partial(_parametric, at, _merged(rows, by_level=False) if merge else rows)
    if fit.grouping and fit.grouping.outermost is None:
        raise ClmError(
            "Crossed groups leave no independent units to resample. Use kind='parametric'."
        )
    # In a mixed model, the independent case is an outermost group.
    grouped = clustered or fit.model.blocks
    if grouped and (clusters := independent_units(rows, fit.grouping)) is not None:
        return partial(_clusters, rows, np.argsort(clusters, kind="stable"), np.bincount(clusters))
    if kind == "cluster":
        raise ClmError("kind='cluster' needs to know the clusters. Fit with cluster=.")
    return partial(_cases, _merged(rows, by_level=True) if merge else rows)


def _check_survey(survey: SurveyDesign, kind: str) -> None:
    if survey.replicates is not None:
        raise ClmError(
            "This survey's replicate weights are its resamples, and the standard errors come from "
            "them already. Use bse and conf_int()."
        )
    if kind == "parametric":
        raise ClmError(
            "The parametric bootstrap needs a true likelihood, and would ignore the survey design. "
            "Use kind='cluster', which resamples first-stage units within strata."
        )
    if kind == "case" and survey.clustered:
        raise ClmError("kind='case' would ignore the survey's clusters. Use kind='cluster'.")


def _merged(rows: Rows, by_level: bool) -> Rows:
    """Merge the repeats among a few rows; among many, the design has done that already."""
    if len(rows) > 1_000 or len(rows.groups):
        return rows
    offsets = [offset for offset in (rows.offset, rows.scale_offset) if offset is not None]
    lines = np.vstack([rows.level * by_level, rows.nominal, rows.location, rows.scale, *offsets])
    _, first, row_of = np.unique(lines, axis=1, return_index=True, return_inverse=True)
    return replace(rows.take(first), weights=np.bincount(row_of.ravel(), rows.weights))


def _parametric(at: Linearised, rows: Rows, count: int, rng: np.random.Generator) -> Stack:
    stack = copies(rows, count)
    row, level, weights = draw(at, stack, rng)
    resample, source = np.divmod(row, len(rows))
    return Stack(replace(stack.take(row), level=level, weights=weights), _codes(resample), source)


def _cases(rows: Rows, count: int, rng: np.random.Generator) -> Stack:
    total = rows.weights.sum()
    counts = rng.multinomial(round(total), rows.weights / total, size=count)
    resample, row = np.nonzero(counts)
    return Stack(
        replace(rows.take(row), weights=counts[resample, row].astype(float)), _codes(resample), row
    )


def _clusters(
    rows: Rows, order: Indices, sizes: Indices, count: int, rng: np.random.Generator
) -> Stack:
    """`order` sorts the rows by cluster. A cluster drawn twice counts as two."""
    drawn = rng.integers(sizes.size, size=count * sizes.size)
    lengths = sizes[drawn]
    draw_number = np.arange(drawn.size, dtype=np.int64).repeat(lengths)  # times codes below
    starts = sizes.cumsum()[drawn] - lengths.cumsum()
    source = order[np.arange(lengths.sum()) + starts[draw_number]]
    stack = rows.take(source)
    if stack.cluster is not None:
        stack.cluster[:] = draw_number
    for codes in stack.groups:
        codes[:] = np.unique(draw_number * (codes.max() + 1) + codes, return_inverse=True)[1]
    return Stack(stack, _codes(draw_number // sizes.size), source)


def _rescaled(
    rows: Rows, survey: SurveyDesign, outermost: int | None, count: int, rng: np.random.Generator
) -> Stack:
    """Reweight the rows or, in a mixed model, the outermost groups."""
    totals = [survey.by_row(survey.weights * f[survey.unit]) for f in _rao_wu(survey, count, rng)]
    ratio, stack = np.ravel(totals / survey.by_row(survey.weights)), copies(rows, count)
    if outermost is None:
        stack = replace(stack, weights=stack.weights * ratio)
    else:
        given = stack.group_weights
        by_group = np.ones(stack.groups.shape) if given is None else given
        by_group[outermost] *= ratio
        stack = replace(stack, group_weights=by_group)
    kept = np.flatnonzero(ratio)
    return Stack(stack.take(kept), _codes(kept // len(rows)), kept % len(rows))


def _rao_wu(survey: SurveyDesign, count: int, rng: np.random.Generator) -> Iterator[Floats]:
    """Yield each resample's factors for the units' weights (Rao, Wu and Yue 1992).

    A stratum's n units are drawn n - 1 times. One drawn m times gets 1 - λ + λ m n / (n - 1),
    with λ² = 1 - f. A lonely unit gets 1 ± λ.
    """
    stratum, sizes = survey.stratum, survey.sizes
    order, n = np.argsort(stratum, kind="stable"), sizes[stratum]
    first, choices = (v.repeat((sizes - 1).clip(0)) for v in (sizes.cumsum() - sizes, sizes))
    spread, lonely = np.sqrt(1 - survey.fractions)[stratum], np.flatnonzero(n == 1)
    for _ in range(count):
        drawn = np.bincount(order[first + rng.integers(choices)], minlength=n.size)
        times = drawn * n / np.maximum(n - 1, 1)
        times[lonely] = 2 * rng.integers(2, size=lonely.size)
        yield 1 + spread * (times - 1)


def _codes(values: Indices) -> Codes:
    return values.astype(np.int32)
