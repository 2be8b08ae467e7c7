"""The one probability function: P(Y ≤ level) for a batch of rows, with its derivatives."""

from collections.abc import Iterator

import numpy as np

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.family import SHAPE_STENCIL, SHAPE_STEP, guessing_slope
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats, Indices, Mask
from clmpy.prediction.normal_means import normal_means
from clmpy.prediction.shifts import Location
from clmpy.prediction.tangents import Factored, Linearised, add_tangents

_CROSSING = 1e-6  # cut-points held together may overlap by rounding


class Distribution:
    """The answers' distribution in each row, over all K declared levels.

    With `levels`, which end with the last, only those levels' cumulative probabilities are found.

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
            index, self._uniform = self._place[levels], self._uniform[levels]
            kept = np.unique(index.clip(1, len(cuts)))
            self._place = kept.searchsorted(index, side="right") + (index > len(cuts))
            cuts, self._cut_tangents = cuts[kept - 1], self._cut_tangents[:, kept - 1]
        self._bounds, self._precision = cuts - location.mean, precision_of(at, rows)
        if self._precision is not None:
            self._bounds *= self._precision
        self._spread = None if location.sd is None else self._standardised(location.sd[0])
        self._means = normal_means(at.fit.link, self._bounds, self._spread)
        self._guessing = at.fit.model.family.guessing_at(at.free.value)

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
        return np.maximum(np.where(below <= 0.5, steps(below), above), 0)

    def measured(self, which: str, scores: Floats) -> Floats:
        """Give probabilities, cumulative ones or the mean score, as (n, outcomes)."""
        if which == "mean":
            return (scores[0] - self.above @ score_mix(scores))[:, None]
        return self.below if which == "cumprob" else self.probabilities()

    def by_cut(self) -> Floats:
        """Give the (n, K) derivative of `below` in its own cut-point: minus that in location."""
        return self._declared(self._standardised(self._means.density))

    def tangents(self, which: str, scores: Floats) -> Floats:
        """Give the (n, outcomes, r) tangents of `measured`."""
        by_cut, nominal = self.by_cut(), self._rows.nominal
        (n, n_levels), r = by_cut.shape, self._at.n_directions
        # A level above the last cut-point, or below the first, has a slope of zero.
        cut_tangents = self._cut_tangents.take(self._place - 1, axis=1, mode="clip")
        if which == "mean":
            out = np.einsum("ai,air->ir", nominal, (by_cut * score_mix(scores)) @ cut_tangents)
            out = np.ascontiguousarray(out)
        else:
            out = np.zeros((n * n_levels, r))
            for column, table in zip(nominal, cut_tangents, strict=True):
                slopes = by_cut * column[:, None]
                add_tangents(on_scale(slopes, which, scores), table, False, out)
                if which == "prob":  # the product rule, which leaves an unused level exactly zero
                    below = np.arange(-1, n_levels - 1)  # the first wraps round to a zero slope
                    add_tangents(slopes[:, below], table - table[below], False, out)
        channels = [(self._declared(slopes), moves) for slopes, moves in self._channels()]
        for slopes, moves in (*channels, *self._guessing_channel(self.below)):
            add_tangents(-on_scale(slopes, which, scores), moves.by_row(), True, out)
        return out.reshape(n, 1 if which == "mean" else n_levels, r)

    def total(self, weights: Floats) -> tuple[Floats, Floats, Floats]:
        """Give the weighted sums over rows of `below`, of its tangents and of `by_cut`."""
        means, share = self._means, weights.sum() or 1.0
        below = self._cumulative((means.tail @ weights + means.upper @ weights)[:, None] / share)[0]
        by_cut = self._standardised(means.density) @ (self._rows.nominal * weights).T
        tangents = np.einsum("ca,acr->cr", by_cut, self._cut_tangents)
        for slopes, moves in self._channels():
            tangents -= moves.summed(slopes * weights)
        tangents = self._declared(tangents).T
        for slopes, moves in self._guessing_channel(below):
            tangents -= np.outer(slopes, moves.summed(weights))
        return below * weights.sum(), tangents, self._declared(by_cut[:, :1])[0]

    def _channels(self) -> Iterator[tuple[Floats, Factored]]:
        """Yield what lowers F apart from the cut-points: (n_cuts, n) slopes, and tangents."""
        at, means, family = self._at, self._means, self._at.fit.model.family
        yield self._standardised(means.density), self._location.tangents
        if len(self._rows.scale):
            by_bound = means.density * self._bounds
            if self._spread is not None:
                by_bound -= means.by_shift * self._spread
            yield by_bound, Factored(self._rows.scale, at.scale.tangents)
        if self._location.sd is not None:
            yield self._standardised(means.by_shift), self._location.sd[1]
        if family.shaped:
            links = (family.shaped.at(at.free.value[0] + k * SHAPE_STEP) for k, _ in SHAPE_STENCIL)
            tails = np.array(
                [normal_means(link, self._bounds, self._spread).tail for link in links]
            )
            yield (
                np.tensordot([-c / SHAPE_STEP for _, c in SHAPE_STENCIL], tails, 1),
                Factored(self._rows.nominal[:1], at.free.tangents[:1]),
            )

    def _guessing_channel(self, below: Floats) -> Iterator[tuple[Floats, Factored]]:
        """As `_channels`, but by declared level, since a guess can land on an unused one."""
        if self._at.fit.model.family.guessing is None:
            rate = guessing_slope(self._at.free.value[-1]) / (1 - self._guessing)
            yield (
                (below - self._uniform) * rate,
                Factored(self._rows.nominal[:1], self._at.free.tangents[-1:]),
            )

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


def precision_of(at: Linearised, rows: Rows) -> Floats | None:
    """Give 1 / sd for rows in the caller's units, or None where it is 1 throughout."""
    return chain.precision(at.fit.coordinates.full, rows, at.estimates)


def own_bounds(at: Linearised, rows: Rows, location: Location) -> Floats:
    """Give the (2, n) upper and lower bounds of each row's own answer, not yet standardised."""
    table = np.pad(at.cuts.value, [(0, 0), (1, 1)])
    table[0, 0], table[0, -1] = -np.inf, np.inf
    places = np.concatenate([[0], at.cut_index])[[rows.level + 1, rows.level]]
    cuts = np.einsum("ai,aki->ki", rows.nominal, table[:, places], order="C")
    return cuts - location.mean


def on_scale(change: Floats, which: str, scores: Floats) -> Floats:
    """Turn changes in P(Y ≤ level), on axis 1, into those in the outcomes that `which` names."""
    if which == "mean":
        return (change.swapaxes(1, -1) @ score_mix(scores))[:, None]
    return steps(change) if which == "prob" else change


def steps(cumulative: Floats) -> Floats:
    """Undo a cumulative sum along axis 1."""
    result = cumulative.copy(order="K")
    result[:, 1:] -= cumulative[:, :-1]
    return result


def score_mix(scores: Floats) -> Floats:
    """Give the weights of the cumulative probabilities in the mean score."""
    return -np.diff(scores, append=scores[-1])
