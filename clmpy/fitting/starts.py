"""Starting values: from the response's shares, from nested models, and for multi-start."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from clmpy.fitting.problem import ScaledProblem
from clmpy.likelihood.family import Family, free_at_guessing
from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.links import Logit
from clmpy.numerics.arrays import Floats

# At a boundary the gradient is zero whatever the data say, so a start this near it is moved.
_NEAR_BOUNDARY, _OFF_BOUNDARY = 0.02, 0.15
_NOISE = 0.7  # the sd of a dispersed start: a scale effect of this size doubles the error's sd
HEAVY_TAILED_VARIANCE = 4.0  # stands in for a larger or infinite one; the logistic's is 3.3


def thresholds_only(problem: ScaledProblem) -> Floats:
    """Fit the cut-points to the levels' shares, with slopes that cancel any offset."""
    model, thresholds = problem.model, problem.model.thresholds
    x = model.by_parameter("start")
    counts = np.maximum(  # an empty level would put a cut-point at infinity
        problem.counts, problem.counts.sum() * (1e-12 if thresholds.flexible else 1e-3)
    )
    cuts = model.family.link_at(x[model.layout.family]).ppf(counts.cumsum()[:-1] / counts.sum())
    if problem.data.template.offset is not None:
        intercept = int(thresholds.shift is not None)
        products = problem.data.sum(partial(_offset_products, intercept))
        slopes = np.linalg.lstsq(products[:, :-1], products[:, -1], rcond=None)[0]
        x[model.layout.location] = -slopes[intercept:]
        cuts += slopes[0] if intercept else 0
    x[: thresholds.size] = thresholds.nearest(cuts)
    return interior(model, x)


def _offset_products(intercept: int, rows: Rows) -> Floats:
    """Return [X′WX, X′W offset], the normal equations of the offset on the location columns."""
    assert rows.offset is not None
    columns = np.vstack([rows.nominal[:intercept], rows.location, rows.offset])
    return (columns[:-1] * rows.weights) @ columns.T


def nested_problems(problem: ScaledProblem) -> list[ScaledProblem]:
    """List the next simpler problems, on the way down to one whose likelihood is concave.

    Random effects go first. Then the link's shape or else guessing goes, and so do scale effects. A
    heavy-tailed link or a fixed guessing rate gives way to the logit model, which is not nested but
    is a good start.
    """
    model, family = problem.model, problem.model.family
    if model.blocks:
        return [problem.without_random()]
    if family.shaped:
        families = [replace(family, link=link) for link in family.shaped.named_members.values()]
    else:
        families = [replace(family, guessing=0.0)] if family.guessing is None else []
    nested = [*map(problem.with_family, families)]
    if model.n_scale:
        nested.append(problem.without_scale())
    if not (nested or family.log_concave):
        nested.append(problem.with_family(Family(Logit(), 0.0, family.n_choices)))
    return nested


def embedded(model: Model, nested: Model, x: Floats) -> Floats:
    """Return a nested model's parameters as the same distribution in a larger model."""
    result, places = np.zeros(model.size), {block.role: block.at for block in model.parameters}
    for block in nested.parameters:
        result[places[block.role]] = x[block.at]
    if (link := model.family.shaped) and not nested.family.shaped:
        free = {member: value for value, member in link.named_members.items()}
        result[places["link"]] = free[nested.family.link]
    return result


def with_random_effects(model: Model, x: Floats) -> Floats:
    """Add variances to a fit that had none, and undo their attenuation of the other effects."""
    sd = min(model.family.link_at(x[model.layout.family]).variance, HEAVY_TAILED_VARIANCE) ** 0.5
    x, entries = x.copy(), model.parameters[-1].start
    x[model.layout.random] = sd * entries
    x[: model.n_linear] *= np.sqrt(1 + np.sum(np.square(entries)))
    return x


def dispersed(problem: ScaledProblem, x: Floats) -> Iterator[Floats]:
    """Yield further starts without end, always the same ones for the same `x`.

    The first has thresholds only. The others are drawn around `x`: thresholds and slopes are
    multiplied by 1 to 10, as when a few outliers are put down to the tails or to guessing, and each
    slope, scale effect, shape and sd gets normal noise. An estimated guessing rate starts in the
    middle of its range, since the nested model has covered zero.
    """
    yield thresholds_only(problem)
    model, rng = problem.model, np.random.default_rng(0)
    first = model.layout.location.start
    while True:
        other = x.copy()
        other[first:] += _NOISE * rng.standard_normal(x.size - first)
        other[: model.n_linear] *= 10 ** rng.random()
        if model.family.guessing is None:
            other[model.layout.family.stop - 1] = free_at_guessing(0.5)
        yield other


def interior(model: Model, x: Floats) -> Floats:
    """Move each parameter that is at its boundary a little way inside."""
    if model.layout.family.start == x.size:  # only a shape, guessing and sds have a boundary
        return x
    return np.where(
        model.by_parameter("folded", bool) & (np.abs(x) < _NEAR_BOUNDARY), _OFF_BOUNDARY, x
    )
