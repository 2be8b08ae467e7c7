"""Unbounded coordinates for the anchored parameters, their prior, and the map into the fit's.

Lengths are in steps of one level, counted from the lowest cut-point. A vector u holds

    mean      the intercept, unless the thresholds fix it, and the standardised slopes
    spread    each sigma as a logit within its prior's range, then any other scale effects
    gaps      the logs of the gaps between cut-points, relative to the last kind of gap
    family    the log of a link's shape (log-gamma's as it is), and the logit of guessing
    random    in Λ's places: log sds on the diagonal, and each row's direction beside it

so every u has its cut-points in order, and the densities include the Jacobians.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import nnls

from clmpy.bayes.priors import Priors
from clmpy.bayes.standard import Standardised
from clmpy.errors import ClmError
from clmpy.inference.anchoring.anchors import Anchoring
from clmpy.likelihood.model import Model
from clmpy.likelihood.thresholds import Thresholds
from clmpy.numerics.arrays import Floats
from clmpy.numerics.compiled import FLOAT, INT, MATRIX, OUT_MATRIX, VECTOR, kernel


class Mapped(NamedTuple):
    """Where u leads. `pull` turns a gradient in x into one in u, and adds the prior's."""

    x: Floats
    log_prior: float
    pull: Callable[[Floats], Floats]


class Space:
    """The prior of one model. Its normalising constant is complete in the slopes only."""

    def __init__(self, anchoring: Anchoring, priors: Priors) -> None:
        self.model = model = anchoring.analysis.fit.model
        standard, step = Standardised(anchoring.analysis), anchoring.step
        given: Any = priors  # settled, so nothing is None
        n_means, family, free = standard.location.shape[1], model.family, model.layout.family
        intercept, sigmas = (
            slice(n_means - model.n_location),
            slice(n_means, n_means + standard.n_sigmas),
        )
        self._random = _Random(model, given.sd / step, priors.correlation) if model.blocks else None
        self._constant = -model.n_location * math.log(given.slope / step * math.sqrt(2 * math.pi))

        # Entry by entry, u is normal, or the logit of a beta variable, or has its prior elsewhere.
        (centre, a, b), sd = np.zeros((3, model.size)), np.full(model.size, np.inf)
        sd[:n_means], sd[sigmas.stop : n_means + 1 + model.n_scale] = (
            given.slope / step,
            given.scale,
        )
        centre[intercept] = (given.intercept[0] - anchoring.low) / step
        sd[intercept], a[sigmas], b[sigmas] = given.intercept[1] / step, 1, 1
        self._powers = np.full(family.n_free, 0.5)  # a free number is exp(power × u), or u for 0
        if shaped := family.shaped:
            centre[free.start], sd[free.start] = given.shape
            self._powers[0] = 1 / shaped.power if shaped.has_boundary else 0
        if family.guessing is None:
            a[free.stop - 1], b[free.stop - 1] = given.guessing

        cuts, middles = _cuts_by_share(anchoring)
        # sigma × (thresholds, slopes) = by_mean @ mean + by_share @ shares
        shift = model.thresholds.nearest(np.ones((len(cuts), 1)))
        by_mean = np.vstack([-shift * standard.location[0], standard.location[1:]])
        by_share = np.pad(_with_gaps_of(cuts, model.thresholds), [(0, model.n_location), (0, 0)])
        inner = (part[1:-1] * step / given.cuts for part in (cuts, middles))
        arrays = np.array([centre, sd**-2, a, b]), by_mean, by_share, *inner, standard.scale
        least, extent = given.sigma[0] / step, np.ptp(given.sigma) / step
        self._tables: list[Any] = [*map(np.ascontiguousarray, arrays), standard.n_sigmas]
        self._tables += [least, extent, model.layout.random.start]

        # Start with even gaps, no effects, little guessing, and a sigma that spans the cut-points.
        self.start, half = centre.copy(), cuts[-1, 0] / 2
        share = np.clip((half - least) / extent, 1e-3, 0.9)
        self.start[a > 0] = -3
        self.start[intercept], self.start[sigmas] = half, np.log(share / (1 - share))
        self.start[model.layout.random] = -1.0 * model.cov_diagonal

    def __call__(self, u: Floats) -> Mapped:
        """Map u."""
        out, layout = np.zeros((2 + u.size, u.size)), self.model.layout
        x, by_prior, jacobian = out[0], out[1], out[2:]
        log_prior = self._constant
        if self._powers.size:
            free, places = u[layout.family], np.r_[layout.family]
            x[places] = np.where(self._powers, np.exp(self._powers * free), free)
            jacobian[places, places] = np.where(self._powers, self._powers * x[places], 1)
        if self._random:
            x[layout.random], log_random, pull_random = self._random(u[layout.random])
            log_prior += log_random
        log_fixed, unit = _map(u, out, *self._tables)

        def pull(by_x: Floats) -> Floats:
            result = jacobian @ by_x + by_prior
            if self._random:
                result[layout.random] = pull_random(by_x[layout.random] * unit)
            return result

        return Mapped(x, log_prior + log_fixed, pull)


def _cuts_by_share(anchoring: Anchoring) -> tuple[Floats, Floats]:
    """Give the matrix from the gaps' shares to the cut-points, and the levels' midpoints."""
    thresholds, placed = (
        anchoring.analysis.fit.model.thresholds,
        anchoring.analysis.fit.placed_levels,
    )
    ties = _ties(thresholds)
    gaps = np.pad(ties / ties.sum(axis=0), [(1, 0), (0, 0)]) * (placed[-1] - placed[0] - 1)
    return gaps.cumsum(axis=0), (placed[1:] + placed[:-1] - 1) / 2 - placed[0]


def _with_gaps_of(cuts: Floats, thresholds: Thresholds) -> Floats:
    """Give the parameters for these cut-points, moved to the structure's origin if it has one."""
    if thresholds.shift is not None:
        return thresholds.nearest(cuts)
    return np.linalg.lstsq(np.diff(thresholds.basis, axis=0), np.diff(cuts, axis=0), rcond=None)[0]


def _ties(thresholds: Thresholds) -> Floats:
    """Write each gap between cut-points as a positive mixture of as few gaps as are free."""
    n_free = thresholds.size - (thresholds.shift is not None)
    gaps = np.diff(thresholds.basis, axis=0)
    free = np.unique(gaps, axis=0)
    for k in reversed(range(len(free))):
        if len(free) > n_free and nnls((others := np.delete(free, k, 0)).T, free[k])[1] < 1e-9:
            free = others
    if len(free) != n_free:
        raise ClmError(f"There is no prior for threshold={thresholds.structure!r}. Use 'flexible'.")
    return np.linalg.lstsq(free.T, gaps.T, rcond=None)[0].T.round(12)


class _Random:
    """Half-normal sds and LKJ correlations. A row of Λ is sd × (w, 1) / |(w, 1)|.

    In a block of q effects, LKJ(η) gives each row's w the density |(w, 1)|^-(q + 2η - 1).
    """

    def __init__(self, model: Model, scale: float, eta: float) -> None:
        self._row, column = model.cov_entries
        self._diagonal, self._scale = self._row == column, scale
        sizes = [effects.stop - effects.start for _, effects in model.blocks]
        self._power = np.repeat(sizes, sizes) + 2 * eta - 1

    def __call__(self, u: Floats) -> Mapped:
        row, diagonal = self._row, self._diagonal
        w, log_sd = np.where(diagonal, 1.0, u), u[diagonal]
        squares, sd = np.bincount(row, w * w), np.exp(log_sd)
        stretch, strain = (sd / np.sqrt(squares))[row], (sd / self._scale) ** 2
        x = stretch * w

        def pull(by_x: Floats) -> Floats:
            by_log_sd = np.bincount(row, by_x * x)
            result = by_x * stretch - ((by_log_sd + self._power) / squares)[row] * w
            result[diagonal] = by_log_sd + 1 - strain
            return result

        return Mapped(x, (log_sd - strain / 2).sum() - self._power @ np.log(squares) / 2, pull)


@kernel(VECTOR, OUT_MATRIX, MATRIX, MATRIX, MATRIX, MATRIX, VECTOR, MATRIX, INT, FLOAT, FLOAT, INT)
def _map(
    u: Floats,
    out: Floats,
    entries: Floats,
    by_mean: Floats,
    by_share: Floats,
    cuts: Floats,
    middles: Floats,
    scale: Floats,
    n_sigmas: int,
    least: float,
    extent: float,
    random: int,
) -> tuple[float, float]:
    """Fill `out` with x, the log-prior's gradient and ∂x/∂uⱼ; give the log-prior and 1 / sigma.

    It is compiled because for small data it would otherwise cost more than the likelihood.
    `entries` has the lines centre, precision, a and b. The inner `cuts`, by share, and their
    `middles` are in prior sds. From `random` on, x holds Λ on the metric to begin with.
    """
    x, by_prior, jacobian = out[0], out[1], out[2:]
    (n_linear, n_means), n_shares = by_mean.shape, by_share.shape[1]
    gaps, log_prior = n_means + len(scale), 0.0
    for j in range(u.size):
        centre, precision, a, b = entries[0, j], entries[1, j], entries[2, j], entries[3, j]
        softplus = np.logaddexp(0.0, u[j])
        log_prior += a * u[j] - (a + b) * softplus - precision * (u[j] - centre) ** 2 / 2
        by_prior[j] = a - (a + b) * math.exp(u[j] - softplus) - precision * (u[j] - centre)

    shares = np.ones(n_shares)
    for g in range(n_shares - 1):
        shares[g] = math.exp(u[gaps + g])
    shares /= shares.sum()
    for g in range(n_shares):
        log_prior += np.log(shares[g])
    for g in range(n_shares - 1):
        by_prior[gaps + g] = 1 - n_shares * shares[g]
    for k in range(middles.size):
        cut = (cuts[k] * shares).sum()
        log_prior -= (cut - middles[k]) ** 2 / 2
        for g in range(n_shares - 1):
            by_prior[gaps + g] -= (cut - middles[k]) * shares[g] * (cuts[k, g] - cut)

    spread, slopes = np.zeros(len(scale)), np.ones(len(scale))  # log sigma, and the scale effects
    for j in range(len(scale)):
        value = u[n_means + j]
        if j < n_sigmas:
            share = 1 / (1 + math.exp(-value))
            sigma = least + extent * share
            value, slopes[j] = np.log(sigma), extent * share * (1 - share) / sigma
        for i in range(len(scale)):
            spread[i] += scale[i, j] * value
    unit = math.exp(-spread[0])

    for i in range(n_linear):
        x[i] = (by_share[i] * shares).sum()
        for g in range(n_shares - 1):
            jacobian[gaps + g, i] = unit * shares[g] * (by_share[i, g] - x[i])
        for j in range(n_means):
            x[i] += by_mean[i, j] * u[j]
            jacobian[j, i] = unit * by_mean[i, j]
    for i in range(u.size):
        if i < n_linear or i >= random:  # lengths, which the fit measures in sigmas
            x[i] *= unit
            for j in range(len(scale)):
                jacobian[n_means + j, i] = -x[i] * scale[0, j] * slopes[j]
    for i in range(1, len(scale)):
        x[n_linear + i - 1] = spread[i]
        for j in range(len(scale)):
            jacobian[n_means + j, n_linear + i - 1] = scale[i, j] * slopes[j]
    return log_prior, unit
