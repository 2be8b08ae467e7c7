"""The distribution of a response given its bounds: a link, and perhaps guessing."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from clmpy.likelihood.row_kernel import CROSS, FIRST, LOG_P, SECOND, row_terms
from clmpy.links.base import Link
from clmpy.links.shaped import ShapedLink
from clmpy.numerics.arrays import Floats
from clmpy.numerics.unlocked import cached_property

# Five-point differences in a link's shape.
SHAPE_STEP = 1e-3
SHAPE_STENCIL = ((-2, 1 / 12), (-1, -8 / 12), (1, 8 / 12), (2, -1 / 12))
_SECOND_DIFFERENCE = {1: 16 / 12, 2: -1 / 12}


def guessing_at(free: Any) -> Any:
    """Map the unconstrained parameter to a guessing rate; it is even, so zero needs no bound."""
    return free * free / (1 + free * free)


def free_at_guessing(rate: float) -> float:
    """Invert `guessing_at`."""
    return np.sqrt(rate / (1 - rate))


def guessing_slope(free: float) -> float:
    """Return the derivative of `guessing_at`."""
    return 2 * free / (1 + free * free) ** 2


@dataclass(frozen=True)
class Family:
    """A link and a guessing rate. `free` holds the unconstrained shape, then the rate."""

    link: Link
    guessing: float | None  # None if estimated
    n_choices: int  # a guess is uniform on this many levels

    @cached_property
    def shaped(self) -> ShapedLink | None:
        """The link, if its shape is estimated."""
        return self.link if isinstance(self.link, ShapedLink) and self.link.shape is None else None

    @cached_property
    def n_free(self) -> int:
        """How many parameters are estimated."""
        return (self.shaped is not None) + (self.guessing is None)

    @property
    def log_concave(self) -> bool:
        """Whether a row's log-probability is concave in its bounds (Pratt 1981)."""
        return self.link.log_concave and self.guessing == 0

    @property
    def unimodal(self) -> bool:
        """Whether it is log-concave and has no parameter, so that it adds no local maxima."""
        return self.log_concave and not self.n_free

    def link_at(self, free: Floats) -> Link:
        """Return the link with its shape filled in."""
        return self.shaped.at(free[0]) if self.shaped else self.link

    def guessing_at(self, free: Floats) -> float:
        """Return the guessing rate."""
        return guessing_at(free[-1]) if self.guessing is None else self.guessing

    def terms(
        self,
        free: Floats,
        bounds: Floats,
        inv_scale: Floats | None,
        weights: Floats,
        work: tuple[Floats, Floats] | None = None,
    ) -> Floats:
        """Run the row kernel."""
        link, guessing = self.link_at(free), self.guessing_at(free)
        return row_terms(link, bounds, inv_scale, weights, guessing, self.n_choices, work)

    def sensitivities(
        self, free: Floats, bounds: Floats, inv_scale: Floats | None, weights: Floats, terms: Floats
    ) -> tuple[Floats, Floats]:
        """Differentiate in the unconstrained parameters.

        Returns the derivatives of each row's LOG_P, FIRST and SECOND, as (n_free, 5, n), and the
        Hessian of the summed log-probability.
        """
        slopes = np.zeros((self.n_free, CROSS, weights.size))
        hessian = np.zeros((self.n_free, self.n_free))
        if self.shaped:
            for steps, coefficient in SHAPE_STENCIL:
                moved = np.concatenate([free[:1] + steps * SHAPE_STEP, free[1:]])
                change = self.terms(moved, bounds, inv_scale, weights)[:CROSS] - terms[:CROSS]
                slopes[0] += coefficient / SHAPE_STEP * change
                hessian[0, 0] += _SECOND_DIFFERENCE[abs(steps)] * change[LOG_P].sum()
            hessian[0, 0] /= SHAPE_STEP**2
        if self.guessing is None:
            u, keep = free[-1], 1 - self.guessing_at(free)
            # With P the mixture's probability, every first derivative of log P is proportional
            # to keep / P, whose own logarithmic derivative in the rate is -decay.
            decay = np.exp(-terms[LOG_P] / weights) / (self.n_choices * keep)
            score = decay - 1 / keep
            rate_slope, rate_curvature = guessing_slope(u), (2 - 6 * u * u) * keep**3
            slopes[-1, LOG_P] = weights * score
            slopes[-1, FIRST] = -decay * terms[FIRST]
            moment = terms[FIRST].sum(axis=0) / weights
            slopes[-1, SECOND] = decay * (terms[FIRST] * moment - terms[SECOND])
            hessian[-1, -1] = weights @ (rate_curvature * score - (rate_slope * score) ** 2)
            if self.shaped:
                hessian[0, 1] = hessian[1, 0] = -rate_slope * (decay @ slopes[0, LOG_P])
            slopes[-1] *= rate_slope
        return slopes, hessian
