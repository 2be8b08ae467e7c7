"""The one probability function: P(Y ≤ level) for a batch of rows, with its derivatives."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.family import SHAPE_STENCIL, SHAPE_STEP, guessing_slope
from clmpy.likelihood.rows import Rows
from clmpy.links.base import NO_LIFT, Link
from clmpy.numerics.arrays import Floats, Indices, Mask
from clmpy.prediction.shifts import Location
from clmpy.prediction.tangents import Linearised, Moving

_CROSSING = 1e-6  # cut-points held together may overlap by rounding


class _Means(NamedTuple):
    """Means over the normal shift u of functions of the standardised bound t, as (n_cuts, n)."""

    tail: Floats  # F(t) - [t ≥ 0], which keeps the digits of either tail
    upper: Floats  # [t ≥ 0]
    density: Floats  # f(t)
    by_shift: Floats  # f(t) u


class Distribution:
    """The answers' distribution in each row, over all K declared levels.

    Attributes
    ----------
    crossed : (n,) rows whose nominal effects put the cut-points out of order
    """

    def __init__(self, at: Linearised, rows: Rows, location: Location) -> None:
        self._at, self._rows, self._location = at, rows, location
        n_levels = at.fit.problem.n_levels
        cuts = at.cuts.value.T @ (rows.nominal if len(rows.nominal) > 1 else np.ones((1, 1)))
        crossed = np.diff(cuts, axis=0).min(axis=0, initial=0) < -_CROSSING
        self.crossed: Mask = np.broadcast_to(crossed, len(rows))
        self._bounds, self._precision = cuts - location.mean.value, precision_of(at, rows)
        if self._precision is not None:
            self._bounds *= self._precision
        self._spread = None if location.sd is None else self._standardised(location.sd.value)
        self._means = self._average(at.fit.link)
        self._place = cut_places(at)
        self._guessing = at.fit.model.family.guessing_at(at.free.value)
        self._uniform = np.arange(1, n_levels + 1) / n_levels

    # Not cached: on Python 3.11, cached_property would hold one lock across all threads.
    @property
    def below(self) -> Floats:
        """The (n, K) P(Y ≤ level), accurate where it is small."""
        return self._cumulative(self._means.tail + self._means.upper)

    @property
    def above(self) -> Floats:
        """The (n, K) P(Y > level), accurate where it is small."""
        unguessed = self._declared(1 - self._means.upper - self._means.tail, before=1)
        return unguessed + self._guessing * (1 - self._uniform) if self._guessing else unguessed

    def probabilities(self) -> Floats:
        """Give P(Y = level), from whichever tail is smaller."""
        below, above = self.below, self.above
        above[:, 1:] = above[:, :-1] - above[:, 1:]
        above[:, 0] = below[:, 0]
        return np.maximum(np.where(below <= 0.5, np.diff(below, axis=1, prepend=0), above), 0)

    def by_cut(self) -> Floats:
        """Give the (n, K) derivative of `below` in its own cut-point: minus that in location."""
        return self._declared(self._standardised(self._means.density))

    def tangents(self, mix: Floats | None = None) -> Floats:
        """Give the (n, K, r) tangents of `below`, or the (n, 1, r) ones of `below` @ `mix`."""
        by_cut, nominal = self.by_cut(), self._rows.nominal
        cut_tangents = self._at.cuts.tangents[:, (self._place - 1).clip(0, len(self._bounds) - 1)]
        channels = [(self._declared(slopes), moves) for slopes, moves in self._channels()]
        slopes, moves = zip(*channels, *self._guessing_channel(self.below), strict=True)
        stacked = np.stack(slopes, axis=-1)
        if mix is None:
            own = by_cut[:, :, None] * np.tensordot(nominal.T, cut_tangents, 1)
        else:
            own = np.einsum("ai,air->ir", nominal, (by_cut * mix) @ cut_tangents)[:, None]
            stacked = (mix @ stacked)[:, None]
        return own - stacked @ np.stack(np.broadcast_arrays(*moves), axis=1)

    def total(self, weights: Floats) -> tuple[Floats, Floats, Floats]:
        """Give the weighted sums over rows of `below`, of its tangents and of `by_cut`."""
        means, share = self._means, weights.sum() or 1.0
        below = self._cumulative((means.tail @ weights + means.upper @ weights)[:, None] / share)[0]
        by_cut = self._standardised(means.density) @ (self._rows.nominal * weights).T
        tangents = np.einsum("ca,acr->cr", by_cut, self._at.cuts.tangents)
        for slopes, moves in self._channels():
            tangents -= (
                slopes * weights @ moves if moves.ndim > 1 else np.outer(slopes @ weights, moves)
            )
        tangents = self._declared(tangents).T
        for slopes, moves in self._guessing_channel(below):
            tangents -= np.outer(slopes * weights.sum(), moves)
        return below * weights.sum(), tangents, self._declared(by_cut[:, :1])[0]

    def _channels(self) -> Iterator[tuple[Floats, Floats]]:
        """Yield what lowers F apart from the cut-points: (n_cuts, n) slopes, (n, r) tangents."""
        at, means, family = self._at, self._means, self._at.fit.model.family
        yield self._standardised(means.density), self._location.mean.tangents
        if len(self._rows.scale):
            by_bound = means.density * self._bounds
            if self._spread is not None:
                by_bound -= means.by_shift * self._spread
            yield by_bound, self._rows.scale.T @ at.scale.tangents
        if self._location.sd is not None:
            yield self._standardised(means.by_shift), self._location.sd.tangents
        if family.shaped:
            links = (family.shaped.at(at.free.value[0] + k * SHAPE_STEP) for k, _ in SHAPE_STENCIL)
            tails = np.array([self._average(link).tail for link in links])
            yield (
                np.tensordot([-c / SHAPE_STEP for _, c in SHAPE_STENCIL], tails, 1),
                at.free.tangents[0],
            )

    def _guessing_channel(self, below: Floats) -> Iterator[tuple[Floats, Floats]]:
        """As `_channels`, but by declared level, since a guess can land on an unused one."""
        if self._at.fit.model.family.guessing is None:
            rate = guessing_slope(self._at.free.value[-1]) / (1 - self._guessing)
            yield (below - self._uniform) * rate, self._at.free.tangents[-1]

    def _standardised(self, values: Floats) -> Floats:
        return values if self._precision is None else values * self._precision

    def _cumulative(self, by_cut: Floats) -> Floats:
        below = self._declared(by_cut, after=1)
        if self._guessing:
            below += self._guessing * self._uniform
            below[:, -1] = 1
        return below

    def _declared(self, by_cut: Floats, before: float = 0, after: float = 0) -> Floats:
        """Turn (n_cuts, n) into (n, K), scaled by the share of answers that are not guesses."""
        padded = np.empty((len(by_cut) + 2, by_cut.shape[1]))
        padded[0], padded[-1] = before, after
        padded[1:-1] = by_cut
        return (
            padded[self._place] * (1 - self._guessing) if self._guessing else padded[self._place]
        ).T

    def _average(self, link: Link) -> _Means:
        def at_node(t: Floats) -> tuple[Floats, Floats, Floats]:
            tail, density = link.tails(t.ravel(), NO_LIFT)[:2].reshape(2, *t.shape)
            upper = (t >= 0).astype(float)
            return tail * (1 - 2 * upper), upper, density

        if self._spread is None:
            return _Means(*at_node(self._bounds), np.empty(0))
        sums, total = np.zeros((4, *self._bounds.shape)), 0.0
        for u, weight in zip(*_normal_rule(float(self._spread.max())), strict=True):
            tail, upper, density = at_node(self._bounds - u * self._spread)
            sums[0] += weight * tail
            sums[1] += weight * upper
            total += weight
            if self._at.n_directions:
                sums[2] += weight * density
                sums[3] += weight * u * density
        return _Means(*(sums / total))


def precision_of(at: Linearised, rows: Rows) -> Floats | None:
    """Give 1 / sd for rows in the caller's units, or None where it is 1 throughout."""
    return chain.precision(at.fit.coordinates.full, rows, np.nan_to_num(at.fit.estimates))


def own_bounds(at: Linearised, rows: Rows, location: Location) -> Floats:
    """Give the (2, n) upper and lower bounds of each row's own answer, not yet standardised."""
    table = np.pad(at.cuts.value, [(0, 0), (1, 1)])
    table[0, 0], table[0, -1] = -np.inf, np.inf
    places = np.concatenate([[0], cut_places(at)])[[rows.level + 1, rows.level]]
    cuts = np.einsum("ai,aki->ki", rows.nominal, table[:, places], order="C")
    return cuts - location.mean.value


def cut_places(at: Linearised) -> Indices:
    """Give the cut-point above each declared level, counting -∞ as the 0th."""
    fit = at.fit
    return np.searchsorted(fit.placed_levels, np.arange(fit.problem.n_levels), side="right")


def _normal_rule(spread: float) -> tuple[Floats, Floats]:
    """Give a trapezoid rule fine enough for a link that is `spread` times narrower than u."""
    nodes = np.linspace(-7, 7, 1 + 2 * int(np.clip(18 * spread, 10, 2000)))
    weights = np.exp(-(nodes**2) / 2)
    return nodes, weights / weights.sum()


def measure(distribution: Distribution, which: str, scores: Floats, tangents: bool) -> Moving:
    """Give probabilities, cumulative ones or the mean score, with a column for each outcome."""
    none = np.empty((len(distribution.crossed), 1, 0))
    if which == "cumprob":
        return Moving(distribution.below, distribution.tangents() if tangents else none)
    if which == "prob":
        moves = np.diff(distribution.tangents(), axis=1, prepend=0) if tangents else none
        return Moving(distribution.probabilities(), moves)
    mix = score_mix(scores)
    mean = scores[0] - distribution.above @ mix
    return Moving(mean[:, None], distribution.tangents(mix) if tangents else none)


def score_mix(scores: Floats) -> Floats:
    """Give the weights of the cumulative probabilities in the mean score."""
    return -np.diff(scores, append=scores[-1])
