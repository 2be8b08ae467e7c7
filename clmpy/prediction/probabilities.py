"""The one probability function: P(Y ≤ level) for a batch of rows, with its derivatives."""

from typing import NamedTuple

import numpy as np

from clmpy.likelihood.family import SHAPE_STENCIL, SHAPE_STEP, guessing_slope
from clmpy.likelihood.rows import Rows
from clmpy.links.base import NO_LIFT, Link
from clmpy.numerics.arrays import Floats, Indices, Mask
from clmpy.prediction.shifts import Location
from clmpy.prediction.tangents import Linearised, Moving

_CROSSING = 1e-6  # cut-points held together may overlap by rounding


class _Averages(NamedTuple):
    """Means over the normal shift u of functions of the standardised bound t, as (n, n_cuts)."""

    below: Floats  # F(t)
    above: Floats  # 1 - F(t)
    density: Floats  # f(t)
    by_bound: Floats  # f(t) t
    by_shift: Floats  # f(t) u


class Distribution:
    """The answers' distribution in each row, over all K declared levels.

    Attributes
    ----------
    below, above : (n, K) P(Y ≤ level) and P(Y > level), each accurate where it is small
    crossed : (n,) rows whose nominal effects put the cut-points out of order
    """

    def __init__(self, at: Linearised, rows: Rows, location: Location) -> None:
        self._at, self._rows, self._location = at, rows, location
        family, n_levels = at.fit.model.family, at.fit.problem.n_levels
        cuts = rows.nominal.T @ at.cuts.value
        self.crossed: Mask = np.diff(cuts, axis=1).min(axis=1, initial=0) < -_CROSSING
        log_scale = at.scale.value @ rows.scale
        if rows.scale_offset is not None:
            log_scale += rows.scale_offset
        self._precision = np.exp(-log_scale)[:, None]
        self._bounds = (cuts - location.mean.value[:, None]) * self._precision
        self._means = self._average(at.fit.link)
        self._place = cut_places(at)
        self._guessing = family.guessing_at(at.free.value)
        self._uniform = np.arange(1, n_levels + 1) / n_levels
        self.below = self._declared(self._means.below, 0, 1) + self._guessing * self._uniform
        self.above = self._declared(self._means.above, 1, 0) + self._guessing * (1 - self._uniform)
        self.below[:, -1] = 1

    def probabilities(self) -> Floats:
        """Give P(Y = level), from whichever tail is smaller."""
        from_below = np.diff(self.below, axis=1, prepend=0)
        from_above = -np.diff(self.above, axis=1, prepend=1)
        return np.maximum(np.where(self.below <= 0.5, from_below, from_above), 0)

    def by_cut(self) -> Floats:
        """Give the (n, K) derivative of `below` in its own cut-point: minus that in location."""
        return self._declared(self._means.density * self._precision)

    def tangents(self, mix: Floats | None = None) -> Floats:
        """Give the (n, K, r) tangents of `below`, or the (n, 1, r) ones of `below` @ `mix`."""
        at, by_cut = self._at, self.by_cut()
        cut_tangents = at.cuts.tangents[:, (self._place - 1).clip(0, at.cuts.value.shape[1] - 1)]
        slopes, moves = zip(*self._channels(by_cut), strict=True)
        stacked = np.stack(slopes, axis=-1)
        if mix is None:
            own = by_cut[:, :, None] * np.tensordot(self._rows.nominal.T, cut_tangents, 1)
        else:
            own = np.einsum("ai,air->ir", self._rows.nominal, (by_cut * mix) @ cut_tangents)[
                :, None
            ]
            stacked = (mix @ stacked)[:, None]
        return own + stacked @ np.stack(np.broadcast_arrays(*moves), axis=1)

    def _channels(self, by_cut: Floats) -> list[tuple[Floats, Floats]]:
        """List the (n, K) slopes and (n, r) tangents of all but the cut-points."""
        at, means, family = self._at, self._means, self._at.fit.model.family
        channels = [(-by_cut, self._location.mean.tangents)]
        if len(self._rows.scale):
            channels.append(
                (self._declared(-means.by_bound), self._rows.scale.T @ at.scale.tangents)
            )
        if self._location.sd is not None:
            by_sd = self._declared(-means.by_shift * self._precision)
            channels.append((by_sd, self._location.sd.tangents))
        if family.shaped:
            change = np.zeros_like(means.below)
            for steps, coefficient in SHAPE_STENCIL:
                moved = self._average(family.shaped.at(at.free.value[0] + steps * SHAPE_STEP))
                change += coefficient * np.where(means.below < 0.5, moved.below, -moved.above)
            channels.append((self._declared(change / SHAPE_STEP), at.free.tangents[0]))
        if family.guessing is None:
            by_rate = (self._uniform - self.below) / (1 - self._guessing)
            channels.append((by_rate * guessing_slope(at.free.value[-1]), at.free.tangents[-1]))
        return channels

    def _declared(self, by_cut: Floats, before: float = 0, after: float = 0) -> Floats:
        """Spread over the declared levels, and scale by the share of answers not guessed."""
        padded = np.empty((len(by_cut), by_cut.shape[1] + 2))
        padded[:, 0], padded[:, 1:-1], padded[:, -1] = before, by_cut, after
        return padded.take(self._place, axis=1) * (1 - self._guessing)

    def _average(self, link: Link) -> _Averages:
        sd = self._location.sd
        spread = 0.0 if sd is None else sd.value[:, None] * self._precision
        sums = np.zeros((5, *self._bounds.shape))
        for u, weight in zip(*_normal_rule(float(np.max(spread))), strict=True):
            t = self._bounds - u * spread
            tail, density = weight * link.tails(t.ravel(), NO_LIFT)[:2].reshape(2, *t.shape)
            left = t < 0
            sums[0] += np.where(left, tail, weight - tail)
            sums[1] += np.where(left, weight - tail, tail)
            if self._at.n_directions:
                sums[2] += density
                sums[3] += density * t
                sums[4] += density * u
        return _Averages(*sums)


def cut_places(at: Linearised) -> Indices:
    """Give the cut-point above each declared level, counting -∞ as the 0th."""
    fit = at.fit
    return np.searchsorted(fit.placed_levels, np.arange(fit.problem.n_levels), side="right")


def _normal_rule(spread: float) -> tuple[Floats, Floats]:
    """Give a trapezoid rule fine enough for a link that is `spread` times narrower than u."""
    if spread == 0:
        return np.zeros(1), np.ones(1)
    nodes = np.linspace(-7, 7, 1 + 2 * int(np.clip(18 * spread, 10, 2000)))
    weights = np.exp(-(nodes**2) / 2)
    return nodes, weights / weights.sum()


def measure(distribution: Distribution, which: str, scores: Floats, tangents: bool) -> Moving:
    """Give probabilities, cumulative ones or the mean score, with a column for each outcome."""
    none = np.empty((len(distribution.below), 1, 0))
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
