"""The response's distribution in a batch of rows, with its tangents and confidence limits."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.family import SHAPE_STENCIL, SHAPE_STEP, guessing_slope
from clmpy.likelihood.rows import Rows
from clmpy.links.base import NO_LIFT, Link
from clmpy.numerics.arrays import Floats, Indices, Mask
from clmpy.numerics.compiled import BOOL, FLOAT, MATRIX, OUT_MATRIX, STRIDED_MATRIX, VECTOR, kernel
from clmpy.prediction.outcomes import Outcomes
from clmpy.prediction.predictor import Factored, Linearised, Location

_CROSSING = 1e-6  # cut-points held together may overlap by rounding


class Distribution:
    """The response's distribution in each row, over all K declared levels.

    With `levels`, which end with the last, only those levels' cumulative probabilities are found.
    A level of -1 stands before the first.

    Attributes
    ----------
    crossed : (n,) rows whose nominal effects put the cut-points out of order
    """

    def __init__(
        self, at: Linearised, rows: Rows, location: Location, levels: Indices | None = None
    ) -> None:
        self._at, self._rows, self._location = at, rows, location
        cuts = at.cuts.value.T @ rows.nominal if len(rows.nominal) > 1 else at.cuts.value.T
        self.crossed: Mask = np.empty(len(rows), dtype=bool)
        self.crossed[:] = (cuts[1:] < cuts[:-1] - _CROSSING).any(axis=0)
        if self.crossed.any():  # far out, rounding alone can do that
            rounding = 1e-14 * np.abs(at.cuts.value).max(axis=1) @ np.abs(rows.nominal)
            self.crossed &= (cuts[1:] < cuts[:-1] - rounding).any(axis=0)
        self._place, self._cut_tangents = at.cut_index, at.cuts.tangents
        self._uniform = np.arange(1, self._place.size + 1) / self._place.size
        if levels is not None:
            self._uniform = (levels + 1) / self._place.size
            cuts = self._select(cuts, np.append(self._place, 0)[levels])
        self._bounds, self._inv_scale = cuts - location.mean, inverse_scale(at, rows)
        if self._inv_scale is not None:
            self._bounds *= self._inv_scale
        self._shift_sd = None if location.sd is None else self._standardised(location.sd[0])
        self._means = _normal_means(at.fit.link, self._bounds, self._shift_sd)
        self._guessing = at.fit.model.family.guessing_at(at.free.value)

    def _select(self, cuts: Floats, index: Indices) -> Floats:
        """Keep only the cut-points with these indices, where -∞ is the 0th."""
        kept = np.unique(index.clip(1, len(cuts)))
        self._place = kept.searchsorted(index, side="right") + (index > len(cuts))
        self._cut_tangents = self._cut_tangents[:, kept - 1]
        return cuts[kept - 1]

    # Not cached: on Python 3.11, cached_property would hold one lock across all threads.
    @property
    def below(self) -> Floats:
        """The (n, K) probability of a level or an earlier one, accurate where it is small."""
        return self._cumulative(self._means.tail + self._means.upper)

    @property
    def above(self) -> Floats:
        """The (n, K) probability of a later level, accurate where it is small."""
        unguessed = self._declared(1 - self._means.upper - self._means.tail, before=1)
        return unguessed + self._guessing * (1 - self._uniform) if self._guessing else unguessed

    def probabilities(self) -> Floats:
        """Return P(Y = level), from whichever tail is smaller."""
        below, above = self.below, self.above
        above[:, 1:] = above[:, :-1] - above[:, 1:]
        above[:, 0] = below[:, 0]
        return np.maximum(np.where(below <= 0.5, _differences(below), above), 0)

    def quantity(self, which: str, scores: Floats) -> Floats:
        """Return probabilities of any kind, or the mean score, as (n, outcomes)."""
        if which == "exceedance":
            return _of_previous(self.above, first=1)
        if which == "mean":
            return (scores[0] - self.above @ _score_weights(scores))[:, None]
        return self.below if which == "cumprob" else self.probabilities()

    def by_cut(self) -> Floats:
        """Return the (n, K) derivative of `below` in its own cut-point: minus that in location."""
        return self._declared(self._standardised(self._means.density))

    def tangents(self, which: str, scores: Floats) -> Floats:
        """Return the (n, outcomes, r) tangents of `quantity`."""
        if which == "exceedance":
            return on_scale(self.tangents("cumprob", scores), which, scores)
        by_cut, nominal = self.by_cut(), self._rows.nominal
        (n, n_levels), r = by_cut.shape, self._at.n_directions
        # A level above the last cut-point, or below the first, has a slope of zero.
        cut_tangents = self._cut_tangents.take(self._place - 1, axis=1, mode="clip")
        if which == "mean":
            out = np.einsum("ai,air->ir", nominal, (by_cut * _score_weights(scores)) @ cut_tangents)
            out = np.ascontiguousarray(out)
        else:
            out = np.zeros((n * n_levels, r))
            for column, table in zip(nominal, cut_tangents, strict=True):
                slopes = by_cut * column[:, None]
                _add_tangents(on_scale(slopes, which, scores), table, False, out)
                if which == "prob":  # the product rule, which leaves an unused level exactly zero
                    below = np.arange(-1, n_levels - 1)  # the first wraps round to a zero slope
                    _add_tangents(slopes[:, below], table - table[below], False, out)
        partials = [(self._declared(slopes), inner) for slopes, inner in self._partials()]
        for slopes, inner in (*partials, *self._guessing_partials(self.below)):
            _add_tangents(-on_scale(slopes, which, scores), inner.by_row(), True, out)
        return out.reshape(n, 1 if which == "mean" else n_levels, r)

    def total(self, weights: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the weighted sums over rows of `below`, of its tangents and of `by_cut`."""
        means, share = self._means, weights.sum() or 1.0
        below = self._cumulative((means.tail @ weights + means.upper @ weights)[:, None] / share)[0]
        by_cut = self._standardised(means.density) @ (self._rows.nominal * weights).T
        tangents = np.einsum("ca,acr->cr", by_cut, self._cut_tangents)
        for slopes, inner in self._partials():
            tangents -= inner.summed(slopes * weights)
        tangents = self._declared(tangents).T
        for slopes, inner in self._guessing_partials(below):
            tangents -= np.outer(slopes, inner.summed(weights))
        return below * weights.sum(), tangents, self._declared(by_cut[:, :1])[0]

    def _partials(self) -> Iterator[tuple[Floats, Factored]]:
        """For each input v but the cut-points, yield -∂F/∂v as (n_cuts, n), and v's tangents."""
        at, means, family = self._at, self._means, self._at.fit.model.family
        yield self._standardised(means.density), self._location.tangents
        if len(self._rows.scale):
            by_bound = means.density * self._bounds
            if self._shift_sd is not None:
                by_bound -= means.by_shift * self._shift_sd
            yield by_bound, Factored(self._rows.scale, at.scale.tangents)
        if self._location.sd is not None:
            yield self._standardised(means.by_shift), self._location.sd[1]
        if family.shaped:
            links = (family.shaped.at(at.free.value[0] + k * SHAPE_STEP) for k, _ in SHAPE_STENCIL)
            tails = np.array(
                [_normal_means(link, self._bounds, self._shift_sd).tail for link in links]
            )
            yield (
                np.tensordot([-c / SHAPE_STEP for _, c in SHAPE_STENCIL], tails, 1),
                Factored(self._rows.nominal[:1], at.free.tangents[:1]),
            )

    def _guessing_partials(self, below: Floats) -> Iterator[tuple[Floats, Factored]]:
        """As `_partials`, but by declared level, since a guess can land on an unused one."""
        if self._at.fit.model.family.guessing is None:
            rate = guessing_slope(self._at.free.value[-1]) / (1 - self._guessing)
            yield (
                (below - self._uniform) * rate,
                Factored(self._rows.nominal[:1], self._at.free.tangents[-1:]),
            )

    def _standardised(self, values: Floats) -> Floats:
        return values if self._inv_scale is None else values * self._inv_scale

    def _cumulative(self, by_cut: Floats) -> Floats:
        below = self._declared(by_cut, after=1)
        if self._guessing:
            below += self._guessing * self._uniform
            below[:, -1] = 1
        return below

    def _declared(self, by_cut: Floats, before: float = 0, after: float = 0) -> Floats:
        """Turn (n_cuts, n) into (n, K), scaled by the share of responses that are not guesses."""
        padded = np.empty((len(by_cut) + 2, by_cut.shape[1]))
        padded[0], padded[-1] = before, after
        padded[1:-1] = by_cut
        return (
            padded[self._place] * (1 - self._guessing) if self._guessing else padded[self._place]
        ).T


class OwnLevel(Distribution):
    """The distribution at one level for each row: `levels` is (n, 1), and so are the results."""

    def _select(self, cuts: Floats, index: Indices) -> Floats:
        own = index[:, 0].clip(1, len(cuts)) - 1
        self._own_tangents = np.einsum("ai,air->ri", self._rows.nominal, self._cut_tangents[:, own])
        self._cut_tangents = self._cut_tangents[:, :1] * 0
        self._place, self._own_place = np.array([1]), (index > 0) + 1 * (index > len(cuts))
        return np.take_along_axis(cuts, own[None], axis=0)

    def _partials(self) -> Iterator[tuple[Floats, Factored]]:
        yield from super()._partials()
        identity = np.eye(self._at.n_directions)
        yield -self._standardised(self._means.density), Factored(self._own_tangents, identity)

    def _cumulative(self, by_cut: Floats) -> Floats:
        return self._declared(by_cut, after=1) + self._guessing * self._uniform

    def _declared(self, by_cut: Floats, before: float = 0, after: float = 0) -> Floats:
        return np.choose(self._own_place, [before, by_cut.T, after]) * (1 - self._guessing)


def inverse_scale(at: Linearised, rows: Rows) -> Floats | None:
    """Return 1 / sd for rows in the caller's units, or None where it is 1 throughout."""
    return chain.inv_scale(at.fit.full_model, rows, at.estimates)


def observed_bounds(at: Linearised, rows: Rows, location: Location) -> Floats:
    """Return the (2, n) upper and lower bounds of each row's observed level, unstandardised."""
    table = np.pad(at.cuts.value, [(0, 0), (1, 1)])
    table[0, 0], table[0, -1] = -np.inf, np.inf
    places = np.concatenate([[0], at.cut_index])[[rows.level + 1, rows.level]]
    cuts = np.einsum("ai,aki->ki", rows.nominal, table[:, places], order="C")
    return cuts - location.mean


def on_scale(change: Floats, which: str, scores: Floats) -> Floats:
    """Turn changes in cumulative probabilities, on axis 1, into those in the quantity `which`."""
    if which == "mean":
        return (change.swapaxes(1, -1) @ _score_weights(scores))[:, None]
    if which == "exceedance":
        return change[:, -1:] - _of_previous(change)
    return _differences(change) if which == "prob" else change


def _of_previous(values: Any, first: float = 0) -> Any:
    """Give each level, on axis 1, the value of the level before it."""
    return np.concatenate([np.full_like(values[:, :1], first), values[:, :-1]], axis=1)


def _differences(cumulative: Floats) -> Floats:
    """Undo a cumulative sum along axis 1."""
    result = cumulative.copy(order="K")
    result[:, 1:] -= cumulative[:, :-1]
    return result


def _score_weights(scores: Floats) -> Floats:
    """Return the weights of the cumulative probabilities in the mean score."""
    return -np.diff(scores, append=scores[-1])


def value_range(which: str, scores: Any) -> tuple[float, float]:
    """Return a quantity's least and greatest value. Limits within a finite range use its logit."""
    if which in ("latent", "quantile"):
        return -np.inf, np.inf
    return (scores.min(), scores.max()) if which == "mean" else (0.0, 1.0)


def limits(
    at: Linearised,
    which: str,
    scores: Any,
    value: Floats,
    tangents: Floats,
    extra_variance: Floats | float,
    z: Floats | float,
) -> tuple[Floats, Floats, Floats]:
    """Return standard errors and limits: on the logit scale, unless the value is latent.

    What the data do not determine has no standard error, and limits that span its whole range.
    """
    error = np.sqrt(at.variance(tangents) + extra_variance)
    low, high = value_range(which, scores)
    if which == "latent":
        flat = at.undetermined(tangents, at.unit)
        lower, upper = value - z * error, value + z * error
    else:
        below, above = np.maximum(value - low, 0), np.maximum(high - value, 0)
        slope = below * above / (high - low)
        flat = at.undetermined(tangents, slope)
        with np.errstate(all="ignore"):
            odds = np.exp(-z * error / slope)
            lower = np.where(slope > 0, below * odds / (below * odds + above), below / (high - low))
            upper = np.where(slope > 0, below / (below + above * odds), below / (high - low))
        lower, upper = low + (high - low) * lower, low + (high - low) * upper
    return np.where(flat, np.nan, error), np.where(flat, low, lower), np.where(flat, high, upper)


def cut_slopes(at: Linearised, outcomes: Outcomes, by_cut: Floats) -> tuple[Floats, Indices]:
    """Return the outcomes' (n, outcomes, m) derivatives in cut-points, and those cut-points.

    A mean depends on all of them, and a probability on those at the two ends of its levels.
    """
    which, index = outcomes.which, at.cut_index[None]
    if which == "mean":
        return (by_cut * _score_weights(outcomes.scores))[:, None], index[None]
    if outcomes.levels is not None:
        index = np.atleast_2d(np.append(index, 0)[outcomes.levels])
    ends = np.array([which != "exceedance", which != "cumprob"])
    slopes = np.stack([by_cut, -_of_previous(by_cut)], axis=-1) * ends
    index = np.stack([index, _of_previous(index)], axis=-1) * ends
    return slopes[:, outcomes.columns], index[:, outcomes.columns]


def band_variance(at: Linearised, slopes: Floats, index: Indices) -> Floats | float:
    """Return the variance from the tridiagonal part of the covariance, given `cut_slopes`."""
    if at.band is None:
        return 0.0
    size = at.band.diagonal.size
    cut = (index - 1).clip(0, size - 1)
    if cut.shape[-1] > 2:
        lines = slopes.reshape(-1, cut.size)
        weights = np.array([np.bincount(cut.ravel(), line, size) for line in lines]).T
        return (weights * at.band.solve(weights)).sum(axis=0).reshape(slopes.shape[:2])
    inverse, upper = at.band.inverse_band(), cut[..., 0]
    shared = np.where(upper > cut[..., 1], inverse.beside[upper - 1], inverse.diagonal[upper])
    own = (slopes**2 * inverse.diagonal[cut]).sum(axis=-1)
    return np.maximum(own + 2 * slopes.prod(axis=-1) * shared, 0)


class _Means(NamedTuple):
    """Means over the normal shift u of functions of the standardised bound t, as (n_cuts, n)."""

    tail: Floats  # F(t) - [t ≥ 0], which keeps the digits of either tail
    upper: Floats  # [t ≥ 0]
    density: Floats  # f(t)
    by_shift: Floats  # f(t) u


def _normal_means(link: Link, bounds: Floats, shift_sd: Floats | None) -> _Means:
    """Average over t = bounds - u × shift_sd, by the trapezoid rule; with no sd, at u = 0."""
    sums, total = np.zeros((4, bounds.size)), 0.0
    for u in [0.0] if shift_sd is None else _nodes(float(shift_sd.max())):
        t, weight = (
            (bounds if shift_sd is None else bounds - u * shift_sd).ravel(),
            math.exp(-u * u / 2),
        )
        _add_node(t, link.tails(t, NO_LIFT), u, weight, sums)
        total += weight
    if shift_sd is not None:
        sums /= total
    return _Means(*sums.reshape(4, *bounds.shape))


def _nodes(shift_sd: float) -> list[float]:
    """Return a trapezoid rule fine enough for a link that is `shift_sd` times narrower than u."""
    return np.linspace(-7, 7, 1 + 2 * int(np.clip(18 * shift_sd, 10, 2000))).tolist()


@kernel(STRIDED_MATRIX, MATRIX, BOOL, OUT_MATRIX)
def _add_tangents(slopes: Floats, tangents: Floats, by_row: bool, out: Floats) -> None:
    """Add slopes[i, k] × tangents[i if by_row else k] to `out`, which is (n × K, r)."""
    n, n_levels = slopes.shape
    for i in range(n):
        for k in range(n_levels):
            slope, source, cell = slopes[i, k], i if by_row else k, i * n_levels + k
            for r in range(out.shape[1]):
                out[cell, r] += slope * tangents[source, r]


@kernel(VECTOR, MATRIX, FLOAT, FLOAT, OUT_MATRIX)
def _add_node(t: Floats, tails: Floats, u: float, weight: float, sums: Floats) -> None:
    for i in range(t.size):
        sums[0, i] += (-weight if t[i] >= 0 else weight) * tails[0, i]
    for i in range(t.size):
        sums[1, i] += weight if t[i] >= 0 else 0.0
    for line, factor in ((2, weight), (3, weight * u)):
        for i in range(t.size):
            sums[line, i] += factor * tails[1, i]
