"""From a survey's columns to its design: strata, units, and the weights at each level."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from clmpy.design.columns import Factor, as_factor
from clmpy.design.observations import Observations, distinct_rows, evaluate
from clmpy.design.survey import SurveyColumns
from clmpy.design.terms import Term
from clmpy.errors import ClmError, quote, suggest
from clmpy.fitting.survey_design import SurveyDesign
from clmpy.likelihood.rows import Rows
from clmpy.mixed.grouping import Grouping, is_nested
from clmpy.numerics.arrays import Codes, Floats, Indices, Mask

_MANY_LABELS = 1000
_ROUNDING = 1e-4  # relative: weights in a file that differ by less are the same


def survey_design(seen: Observations, groups: Sequence[Term]) -> SurveyDesign:
    """Number the units and strata of a model with these grouping factors, and check them."""
    survey, weights = seen.sample.survey, seen.sample.weights
    assert survey and weights is not None
    if survey.group_weights and not (groups or survey.cluster or survey.replicates is not None):
        raise ClmError(
            "group_weights= means that groups were sampled, but the model has no random term for "
            "them. Use clmm, or give the outermost groups to Survey as cluster=."
        )
    outermost = groups[_chain(seen, groups)[-1]] if groups else None
    cluster = survey.cluster or (_all_groups(seen, outermost) if outermost else None)
    design = locate(seen, cluster)
    if outermost and not is_nested(_sampled_codes(seen, outermost), design.unit):
        role = "cluster" if survey.cluster else "strata"
        raise ClmError(
            f"Some groups of {outermost.name!r} lie in several first-stage units or strata, but "
            f"each must lie in one. If its labels start again in each {survey.names[role]!r}, "
            f"write (1 | {survey.names[role]}:{outermost.name}). Otherwise give coarser units."
        )
    if survey.replicates is not None:
        return _with_replicates(design, seen, outermost)
    fitted = design.sizes  # each stratum's units that have a row in the fit
    if design.n_rows < survey.weights.size:
        has_rows = np.bincount(design.unit, weights, design.stratum.size) > 0
        fitted = np.bincount(design.stratum[has_rows])
    labels, codes = (survey.strata.levels, survey.strata.codes) if survey.strata else ([0], 0)
    extremes = np.full((2, len(labels)), np.nan)
    if survey.fpc is not None:
        rows = _selected(survey.sampled)
        codes, fpc = np.broadcast_to(codes, survey.fpc.shape)[rows], survey.fpc[rows]
        extremes[0, codes] = fpc
        extremes[1] = extremes[0]
        other = fpc != extremes[0].take(codes)
        np.minimum.at(extremes[0], codes[other], fpc[other])
        np.maximum.at(extremes[1], codes[other], fpc[other])
    fractions = checked_strata(survey, labels, design.sizes, *extremes)
    return replace(design, fractions=fractions, df=design_df(fitted))


def locate(seen: Observations, cluster: Factor | None) -> SurveyDesign:
    """Place the rows in units and strata, leaving the fractions and df at zero."""
    survey, kept, weights = seen.sample.survey, seen.sample.kept, seen.sample.weights
    assert survey and weights is not None
    sampled = survey.sampled if cluster is None else survey.sampled & (cluster.codes >= 0)
    rows = _selected(sampled)
    strata = survey.strata or Factor(np.zeros(sampled.size, dtype=np.int32), [0])
    stratum = strata.codes[rows]
    if cluster and len(cluster.levels) == sampled.size == len(cluster.compact().levels):
        cluster = None  # an ID of the rows
    if cluster:
        keys = [replace(f, codes=f.codes[rows]) for f in filter(None, [survey.strata, cluster])]
        if len(cluster.levels) > _MANY_LABELS and is_nested(keys[-1].codes, stratum):
            keys = keys[-1:]  # which spares hashing the pairs
        numbers, example = distinct_rows(keys, sort=True)
        unit, stratum = numbers.astype(np.int32), stratum[example]
    else:
        unit = np.arange(stratum.size, dtype=np.int32)
    if kept is not None:
        unit = unit[(sampled.cumsum() - 1)[kept]]
    sizes, count = np.array([stratum.size]), np.count_nonzero(weights > 0)
    if survey.strata:
        sizes = np.bincount(stratum, minlength=len(strata.levels))
    return SurveyDesign(
        weights, seen.row_of, unit, stratum, sizes, sizes * 0.0, bool(cluster), int(count), 0
    )


def _selected(mask: Mask) -> Indices | slice:
    return slice(None) if mask.all() else np.flatnonzero(mask)


def design_df(fitted: Indices) -> int:
    """Return units less strata, given each stratum's number of units with a row in the fit."""
    if fitted.sum() == 1:
        raise ClmError(
            "The rows of the fit lie in only one first-stage unit, and a variance needs many. "
            "Check cluster=, or widen the domain."
        )
    return int(fitted.sum() - np.count_nonzero(fitted))


def checked_strata(
    survey: SurveyColumns, labels: Sequence[Any], sizes: Indices, low: Floats, high: Floats
) -> Floats:
    """Return the strata's sampling fractions, from their sizes and the range of their fpc."""

    def which(mask: Any) -> str:
        own = quote(compress(labels, mask))
        name = survey.names.get("strata")
        return f"stratum {own} of {name!r}" if name else "the sample"

    fractions, used = np.zeros(sizes.size), sizes > 0
    if survey.fpc is not None:
        meaning = (
            "Give the number of first-stage units in each stratum's population, or the share of "
            "them that was sampled."
        )
        name, are_counts = survey.names["fpc"], (high > 1).any()
        if (varies := high - low > _ROUNDING * np.abs(high)).any():
            raise ClmError(f"The fpc {name!r} varies within {which(varies)}. {meaning}")
        if (wrong := used & (high < (sizes if are_counts else 0))).any():
            least = "the number of units sampled" if are_counts else "zero"
            raise ClmError(f"The fpc {name!r} is less than {least} in {which(wrong)}. {meaning}")
        fractions[used] = sizes[used] / high[used] if are_counts else high[used]
    lonely = (sizes == 1) & (fractions < 1)
    if lonely.any() and survey.given.lonely == "raise":
        raise ClmError(
            f"There is only one first-stage unit in {which(lonely)}, so it has no variance. If the "
            "data are a subset, fit them all with domain=. Otherwise merge such strata with "
            "similar ones, or use Survey(lonely='center')."
        )
    if np.all(fractions[used] == 1):
        raise ClmError(
            f"By the fpc {survey.names['fpc']!r}, every first-stage unit was sampled, so every "
            "standard error would be zero. Leave out fpc=."
        )
    return fractions


def _with_replicates(
    design: SurveyDesign, seen: Observations, outermost: Term | None
) -> SurveyDesign:
    survey, kept = seen.sample.survey, seen.sample.kept
    assert survey and survey.replicates is not None
    rows: Any = slice(None) if kept is None else kept
    replicates = survey.replicates[:, rows] * (design.n_rows / survey.weights[rows].sum())
    if outermost:
        own = design.weights > 0
        codes, ratios = design.unit[own], replicates[:, own] / design.weights[own]
        if not all(_is_constant(ratio, codes) for ratio in ratios):
            raise ClmError(
                f"In clmm, a replicate must reweight whole groups of {outermost.name!r}, and these "
                "reweight rows within them. Give cluster= and strata= instead."
            )
    # Weights are published to a few digits, which must not add to the rank.
    rank = np.linalg.matrix_rank(replicates @ replicates.T, rtol=1e-11, hermitian=True)
    scale = np.asarray(survey.given.scale, dtype=float)
    return replace(design, replicates=replicates, scale=scale, df=int(rank) - 1)


def with_level_weights(rows: Rows, seen: Observations, groups: Sequence[Term]) -> Rows:
    """Give a mixed model's rows and groups their weights in the pseudo-likelihood.

    Within each group, the weights of its rows or inner groups are scaled to a mean of 1
    (Pfeffermann et al. 1998, method 2), and so are those of the outermost groups.
    """
    survey, kept, overall = seen.sample.survey, seen.sample.kept, seen.sample.weights
    assert survey and overall is not None
    chain, counted = _chain(seen, groups), overall > 0
    codes = [_sampled_codes(seen, term)[counted] for term in groups]
    inner, outer, names = chain[0], chain[-1], [term.name for term in groups]
    sizes = np.bincount(codes[inner], minlength=rows.groups[inner].max() + 1)
    means = np.bincount(codes[inner], overall[counted], sizes.size) / np.maximum(sizes, 1)
    given = {
        name: (column if kept is None else column[kept])[counted]
        for name, column in survey.group_weights.items()
    }
    if not given and np.ptp(means[sizes > 0]) > 10 * _ROUNDING:
        if not _is_constant(overall[counted], codes[outer]):
            raise ClmError(
                f"The weights {survey.names['weights']!r} differ both between and within the "
                f"groups of {names[outer]!r}, and clmm needs a weight for each level. Give "
                f"Survey(weights within groups, group_weights={{{names[outer]!r}: column}}), with "
                "a column of ones if the groups were equally likely to be sampled. With overall "
                f"weights only, use clm with cluster={names[outer]!r}."
            )
        given = {names[outer]: overall[counted]}
    by_group = np.ones(rows.groups.shape)
    for name, column in given.items():
        factor = _factor_named(name, groups)
        if not _is_constant(column, codes[factor]):
            raise ClmError(
                f"The group weight {survey.names[f'group_weights[{name}]']!r} varies within "
                f"groups of {names[factor]!r}. Give all the rows of a group the same value."
            )
        own, first = np.unique(codes[factor], return_index=True)
        around = 0 * own if factor == outer else codes[chain[chain.index(factor) + 1]][first]
        if factor != outer and np.bincount(around).max() == 1:
            raise ClmError(
                f"Each group of {names[factor]!r} is alone in the group around it, so the two "
                "levels cannot be told apart. Keep one, with the product of their weights."
            )
        values = np.ones(rows.groups[factor].max() + 1)
        values[own] = column[first] * np.bincount(around)[around]
        values[own] /= np.bincount(around, column[first])[around]
        by_group[factor] = values[rows.groups[factor]]
    weights = rows.weights / np.where(sizes, means, 1)[rows.groups[inner]]
    equal = np.allclose(by_group, 1, rtol=1e-12, atol=0)
    return replace(rows, weights=weights, group_weights=None if equal else by_group)


def _factor_named(name: str, groups: Sequence[Term]) -> int:
    """Find a grouping factor by its name; `b` also finds the `a:b` of ``(1 | a/b)``."""
    names = [term.name for term in groups]
    found = [k for k, own in enumerate(names) if own == name]
    found = found or [k for k, term in enumerate(groups) if term.variables[-1].name == name]
    if len(found) != 1:
        raise ClmError(
            f"group_weights= names {name!r}, which is no grouping factor. {suggest(name, names)} "
            "To leave a level out of the model, multiply the next inner level's weights by its own."
        )
    return found[0]


def _is_constant(values: Floats, codes: Codes) -> bool:
    example = np.empty(codes.max() + 1)
    example[codes] = values
    return np.allclose(values, example[codes], rtol=_ROUNDING, atol=0)


def _sampled_codes(seen: Observations, term: Term) -> Codes:
    codes = seen.group(term).codes
    return codes if seen.row_of is None else codes[seen.row_of]


def _chain(seen: Observations, groups: Sequence[Term]) -> tuple[int, ...]:
    """Order the factors from the innermost to the outermost, or refuse crossed ones."""
    codes = np.array([seen.group(term).codes for term in groups])
    grouping = Grouping.of(codes, [1] * len(groups))
    if grouping.crossed:
        first, second = (groups[chain[0]].name for chain in grouping.chains[:2])
        raise ClmError(
            f"Sampling weights need nested groups, but {first!r} and {second!r} are crossed. "
            "Make one a fixed effect or, if it lies in the other, write (1 | outer/inner)."
        )
    return grouping.chain


def _all_groups(seen: Observations, term: Term) -> Factor:
    """Return a grouping factor for all the rows of the data, also those that were left out."""
    sample = seen.sample
    assert sample.survey
    if sample.kept is None:
        return replace(seen.group(term), codes=_sampled_codes(seen, term))
    columns, n = sample.survey.variables, sample.survey.weights.size
    try:
        parts = [as_factor(evaluate(v, seen.expressions, columns, n)) for v in term.variables]
    except KeyError:
        raise ClmError(
            f"The survey needs {term.name!r} for the rows that were left out too. Pass the whole "
            "frame as data=."
        ) from None
    codes, first = distinct_rows(part.codes for part in parts)
    codes[np.any([part.codes < 0 for part in parts], axis=0)] = -1
    return Factor(codes.astype(np.int32), [*range(first.size)])
