"""A fit on the metric of its ratings: the outer cut-points are fixed, and sigma is free."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.errors import ClmError, quote
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats, Indices, Mask
from clmpy.numerics.unlocked import cached_property

MAX_LEVELS = 2_000


class AnchoredLayout(NamedTuple):
    """Where each kind of parameter sits in an anchored vector."""

    mean: slice  # the intercept, then the slopes
    spread: slice  # sigma, then the scale effects
    cuts: slice
    rest: slice  # a link's shape, guessing, and the random effects' sds and correlations


@dataclass(frozen=True)
class Anchoring:
    """A fit, and the values of its lowest and highest cut-points."""

    analysis: Analysis
    low: float
    high: float
    scores: Floats | None = None  # the levels' positions; by default they are evenly spaced

    @classmethod
    def of(cls, analysis: Analysis, anchors: Any, by_scores: bool = False) -> "Anchoring":
        """Check that the fit can be anchored. Without anchors, levels sit at ranks or at scores."""
        placed = analysis.fit.placed_levels
        if nominal := analysis.formulas.nominal.terms:
            raise ClmError(
                "Anchoring needs one set of cut-points for all rows, and the nominal effects of "
                f"{quote(term.name for term in nominal)} move them. Use location or scale effects."
            )
        if not 3 <= placed.size <= MAX_LEVELS:
            raise ClmError(
                f"Anchoring fixes two cut-points, so it needs three levels or more in use (up "
                f"to {MAX_LEVELS:,}), and there are {placed.size:,}. Read `params` instead."
            )
        response = analysis.design.observations.response
        response.require_places("anchoring")
        if anchors is None and by_scores:
            scores = response.scores
            if (np.diff(scores) <= 0).any():
                raise ClmError(
                    f"metric=True uses the values of {response.name!r}, but its levels are not in "
                    "increasing order. To number them in their declared order, pass "
                    f"anchors=(1.5, {scores.size - 0.5:g})."
                )
            midpoints = (scores[:-1] + scores[1:]) / 2
            return cls(analysis, midpoints[placed[0]], midpoints[placed[-1] - 1], scores)
        if anchors is None:
            return cls(analysis, placed[0] + 1.5, placed[-1] + 0.5)
        pair = list(anchors) if np.iterable(anchors) else []
        if len(pair) != 2 or not all(map(is_number, pair)) or pair[0] >= pair[1]:
            raise ClmError(
                f"anchors= must be two rising numbers, such as (1.5, 4.5), not {anchors!r}."
            )
        return cls(analysis, float(pair[0]), float(pair[1]))

    @property
    def step(self) -> float:
        """The distance from one level to the next."""
        placed = self.analysis.fit.placed_levels
        return (self.high - self.low) / (placed[-1] - placed[0] - 1)

    def position(self, level: Any) -> Any:
        """Place levels, counted from 0, on the metric."""
        if self.scores is not None:
            return self.scores[level]
        return self.low + (level - self.analysis.fit.placed_levels[0] - 0.5) * self.step

    @cached_property
    def places(self) -> AnchoredLayout:
        """The slices of an anchored vector."""
        full = self.analysis.fit.full_model
        rest = full.size - full.layout.family.start
        sizes = 1 + full.n_location, 1 + full.n_scale, full.thresholds.n_cuts, rest
        return AnchoredLayout(*(slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))))

    @cached_property
    def sources(self) -> Indices:
        """Each entry's index among the fit's parameters; -1 for intercept, sigma and cut-points."""
        full = self.analysis.fit.full_model
        layout, cuts = full.layout, np.full(full.thresholds.n_cuts, -1)
        rest = self.analysis.parameters.order[layout.family.start :]
        return np.r_[-1, layout.location, -1, layout.scale, cuts, rest].astype(np.intp)

    @cached_property
    def roles(self) -> np.ndarray:
        """The fit's roles, with intercept and sigma."""
        roles = self.analysis.parameters.roles[self.sources]
        roles[self.places.cuts] = "threshold"
        roles[[0, self.places.spread.start]] = "intercept", "sigma"
        return roles

    @cached_property
    def index(self) -> pd.Index:
        """The entries' names."""
        parameters = self.analysis.parameters
        taken = {"Intercept", "sigma", *parameters.cut_names}
        names = [parameters.names[j] for j in self.sources]
        names = [f"`{name}`" if name in taken else name for name in names]
        names[0], names[self.places.spread.start] = "Intercept", "sigma"
        names[self.places.cuts] = parameters.cut_names
        return pd.Index(names)

    @cached_property
    def pinned(self) -> Mask:
        """The entries that the anchors settle, by themselves or with the threshold structure."""
        thresholds = self.analysis.fit.model.thresholds
        mask = np.zeros(self.sources.size, dtype=bool)
        basis = thresholds.basis
        mask[0] = np.linalg.matrix_rank(basis[[0, -1]]) == 1  # the outer cut-points keep one ratio
        share = np.linspace(0, 1, thresholds.n_cuts)[:, None]
        mask[self.places.cuts] = np.isclose(basis, basis[0] + share * (basis[-1] - basis[0])).all(1)
        return mask

    def inherited(self, mask: Mask) -> Mask:
        """Carry marks on the fit's parameters over to the entries that come from them."""
        return mask[self.sources] & (self.sources >= 0)

    def __call__(self, reported: Floats) -> Floats:
        """Map the fit's parameters, or a stack of them, real or complex."""
        full, places = self.analysis.fit.full_model, self.places
        cuts = full.thresholds.cuts(reported[..., full.layout.thresholds])
        first = cuts[..., :1]
        sigma = (self.high - self.low) / (cuts[..., -1:] - first)
        result = reported[..., self.sources]
        result[..., (self.roles == "location") | (self.roles == "sd")] *= sigma
        result[..., :1], result[..., [places.spread.start]] = self.low - sigma * first, sigma
        result[..., places.cuts] = self.low + sigma * (cuts - first)
        result[..., [places.cuts.stop - 1]] = self.high  # without the rounding
        return result

    def notes(self) -> list[str]:
        """Return notes on the metric, and on the meaning of sigma."""
        fit, cuts = self.analysis.fit, self.analysis.parameters.cut_names
        response = self.analysis.design.observations.response
        notes = [f"The cut-points {cuts[0]} and {cuts[-1]} are at {self.low:g} and {self.high:g}."]
        if self.scores is None and not np.allclose(
            self.position(fit.placed_levels), response.scores[fit.placed_levels]
        ):
            first, last = fit.placed_levels[[0, -1]]
            notes.append(
                f"On this metric the levels {response.labels[first]} to {response.labels[last]} "
                f"count as {self.position(first):g} to {self.position(last):g}."
            )
        if np.ptp(fit.placed_levels) < fit.n_levels - 1:
            notes.append("An end level is unused, so it has no cut-point to fix.")
        if (link := fit.model.family.link.name) != "probit":
            notes.append(f"With the {link} link, sigma is the latent error's scale, not its sd.")
        if fit.model.blocks:
            notes.append("sigma leaves out the spread due to the random effects.")
        return notes


def is_number(value: object) -> bool:
    """Return whether an argument is one finite number."""
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


@dataclass(frozen=True)
class Groups:
    """Groups to compare with one another, and perhaps with a value."""

    anchoring: Anchoring
    labels: list[str]
    rows: Rows  # one for each group
    members: Callable[[], Indices]  # finds the group of each of the sample's rows
    averaged: list[str]  # the other predictors
    versus: float | None

    @cached_property
    def pairs(self) -> tuple[Indices, Indices]:
        """The earlier and the later group of each pair."""
        earlier, later = np.triu_indices(len(self.labels), 1)
        return earlier, later

    @cached_property
    def index(self) -> pd.MultiIndex:
        """Name the results of `compare`."""
        own = self.labels
        pairs = [f"{own[a]} - {own[b]}" for a, b in zip(*self.pairs, strict=True)]
        against = [] if self.versus is None else [f"{name} vs {self.versus:g}" for name in own]
        labels = {
            "mean": own,
            "sigma": own,
            "mean_difference": pairs + against,
            "sigma_difference": pairs * self.unequal,
            "effect_size": pairs + against,
        }
        keys = [(quantity, name) for quantity, names in labels.items() for name in names]
        return pd.MultiIndex.from_tuples(keys, names=["quantity", "group"])

    @cached_property
    def unequal(self) -> bool:
        """Whether the groups' sigmas can differ."""
        offset = self.rows.scale_offset
        lines = self.rows.scale if offset is None else np.vstack([self.rows.scale, offset])
        return any(not np.allclose(line, line[0], rtol=1e-12) for line in lines)

    @cached_property
    def not_estimable(self) -> Mask:
        """The results that involve a group which is not estimable, such as an empty cell."""
        estimable = self.anchoring.analysis.fit.estimable(self.rows)
        ones = np.where(estimable, 1.0, np.nan)
        return np.isnan(self.compare(ones, ones))

    def __call__(self, anchored: Floats) -> Floats:
        """Map anchored parameters, or a stack of them, real or complex."""
        mean, sigma = mean_and_sigma(self.anchoring, self.rows, anchored)
        return self.compare(mean, sigma, self._link_sd or 1.0)

    @property
    def _link_sd(self) -> float | None:
        """The sd of the link's distribution, if it is known and finite."""
        family = self.anchoring.analysis.fit.model.family
        if family.shaped or not np.isfinite(family.link.variance):
            return None
        return family.link.variance**0.5

    def compare(self, mean: Floats, sigma: Floats, sd_per_sigma: float = 1.0) -> Floats:
        """Follow the groups' means and sigmas, on the last axis, by all their comparisons."""
        a, b = self.pairs
        difference = mean[..., a] - mean[..., b]
        unit = np.sqrt((sigma[..., a] ** 2 + sigma[..., b] ** 2) / 2)
        if self.versus is not None:
            difference = np.concatenate([difference, mean - self.versus], axis=-1)
            unit = np.concatenate([unit, sigma], axis=-1)
        widening = [sigma[..., a] - sigma[..., b]] if self.unequal else []
        effect_size = difference / (unit * sd_per_sigma)
        return np.concatenate([mean, sigma, difference, *widening, effect_size], axis=-1)

    def notes(self) -> list[str]:
        """Return notes on the meaning of the rows."""
        unit = "sigmas" if self._link_sd in (None, 1) else "latent sds"
        notes = [f"Effect sizes are differences over the root mean square of the {unit} involved."]
        if self.averaged:
            notes.append(
                f"Averaged over {', '.join(self.averaged)}: levels count equally, and "
                "covariates are at their means."
            )
        return notes


def mean_and_sigma(anchoring: Anchoring, rows: Rows, anchored: Floats) -> tuple[Floats, Floats]:
    """Return each row's latent mean and sigma on a last axis, with random effects at zero."""
    mean, spread = anchored[..., anchoring.places.mean], anchored[..., anchoring.places.spread]
    location, log_ratio = (
        mean[..., :1] + mean[..., 1:] @ rows.location,
        spread[..., 1:] @ rows.scale,
    )
    if rows.offset is not None:  # it is in the fit's latent units
        location = location + spread[..., :1] * rows.offset
    if rows.scale_offset is not None:
        log_ratio = log_ratio + rows.scale_offset
    return location, spread[..., :1] * np.exp(log_ratio)
