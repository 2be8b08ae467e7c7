"""Expectation propagation (Minka 2001): an accurate integral for any design.

Each observation's likelihood, as a function of its random shift η, is replaced by a Gaussian site
exp(νη - τη²/2). Then H = I + A′ diag(τ) A has the pattern of Laplace's, and b = H⁻¹A′ν. A sweep
takes each row's mean m and variance v under that approximation, removes the row's own site to get
its cavity N(m°, v°), and updates all sites at once so that cavity × site has the mass Z, the mean
and the variance of cavity × likelihood. At the fixed point

    log L ≈ Σ [log Z + ½ log(v°/v) + m°²/2v° - m²/2v] + ½ b′Hb - ½ log|H|

is stationary in the sites, so its gradient needs no derivative of them (Seeger 2005).
"""

import math
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.bounds import RowGradient
from clmpy.links.base import NO_LIFT
from clmpy.mixed.grouping import Grouping
from clmpy.mixed.laplace import Partials, total_derivatives
from clmpy.mixed.modes import Integral, Integrand, Mode, find_mode
from clmpy.mixed.nodes import SLAB, AtNodes, normal_grid
from clmpy.mixed.pattern import Pattern
from clmpy.mixed.quadrature import Quadrature
from clmpy.mixed.solver import solver_for
from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.compiled import INT, MATRIX, OUT_MATRIX, VECTOR, kernel
from clmpy.numerics.elementary import exp, log
from clmpy.numerics.threads import even_slices

# Sweeps stop once the sites change by this share of their first change, within these limits.
_REDUCTION, _LEAST_CHANGE, _MOST_CHANGE = 1e-3, 1e-10, 1e-5
_MAX_SWEEPS, _LEAST_DAMPING = 150, 1 / 32
_NODE_ERROR, _MOST_NODES = 1e-4, 80  # of the one-dimensional rule for Z
CORRECTION_NODES = {1: 15, 2: 9}  # by the number of effects on a row; more would be too slow
_LINK_GRID = np.linspace(-6, 6, 49)
_LEAST_VARIANCE = 1e-10  # keeps a division by the cavity's sd accurate


class _Sweep(NamedTuple):
    """The approximation for given sites, and the sites that would match its moments."""

    b: Floats
    log_determinant: float
    projected: Floats  # (Q, n): H⁻¹aᵢ
    cavity: Floats  # (2, n): m° and √v°
    moments: Floats  # (4, n): see `_tilted_moments`
    matched: Floats  # (2, n): τ and ν
    value: float  # the sum over rows
    change: float  # the largest, in units of a row's sd


class Propagation:
    """The rule for one batch. It remembers its sites, and starts from Laplace's.

    A row of weight w stands for w observations, each with a site of its own. If `sweeps` is given,
    it stops after so many, converged or not.
    """

    def __init__(self, sweeps: int | None = None) -> None:
        self._sweeps, self._n_nodes = sweeps, 0
        self._sites: Floats | None = None

    def __call__(self, integrand: Integrand, mode: Mode) -> Integral | None:
        """Iterate to the fixed point, or return None if that fails."""
        copies = np.maximum(integrand.rows.weights, 1)
        sites = self._sites
        if sites is None:
            curvature = np.maximum(mode.curvature, 0)
            shift = integrand.pattern.times(integrand.loadings, mode.point.b)
            sites = np.array([curvature, mode.slope + curvature * shift]) / copies
        if not (sweep := self._sweep(integrand, sites, copies, choose_nodes=True)):
            retry, self._sites = self._sites is not None, None
            return self(integrand, mode) if retry else None
        tolerance, damping = min(max(_REDUCTION * sweep.change, _LEAST_CHANGE), _MOST_CHANGE), 1.0
        for _ in range((self._sweeps or _MAX_SWEEPS) - 1):
            if sweep.change < tolerance or damping < _LEAST_DAMPING:
                break
            # Heavy tails can make τ negative, and parallel updates can overshoot.
            trial = sweep.matched if damping == 1 else sites + damping * (sweep.matched - sites)
            following = self._sweep(integrand, trial, copies)
            if not following or following.change > 0.9 * sweep.change:
                damping *= 0.5 if not following else 0.8 if damping > 0.3 else 1
            if following:
                sites, sweep = trial, following
        if not (self._sweeps or sweep.change < tolerance):
            return None
        self._sites = sweep.matched
        return self._integral(integrand, sites * copies, copies, sweep)

    def _sweep(
        self, integrand: Integrand, sites: Floats, copies: Floats, choose_nodes: bool = False
    ) -> _Sweep | None:
        """Match the moments once; return None if H or a cavity is not proper."""
        pattern, loadings = integrand.pattern, integrand.loadings
        solver = solver_for(pattern, loadings, sites[0] * copies)
        if not solver.definite:
            return None
        b = solver.solve(pattern.transposed_times(loadings, sites[1] * copies))
        mean, projected = pattern.times(loadings, b), solver.inverse_rows(loadings)
        cavity, matched = np.empty_like(sites), np.empty_like(sites)
        if not _cavities(mean, loadings, projected, sites, cavity):
            return None
        if choose_nodes:  # a rule that is still adequate is kept, so that the value does not jump
            needed = _nodes_for(integrand, cavity, sites)
            if not needed - 1 <= self._n_nodes <= needed + 1 + needed // 5:
                self._n_nodes = needed
        moments = self._tilted(integrand, cavity, with_family=False)
        value, change = _match(cavity, moments, sites, copies, matched)
        if not math.isfinite(value + change):
            return None
        return _Sweep(b, solver.log_determinant, projected, cavity, moments, matched, value, change)

    def _tilted(self, integrand: Integrand, cavity: Floats, with_family: bool) -> Floats:
        """Integrate each row against its cavity; `with_family` adds the family's gradient."""
        weights, n_free = np.minimum(integrand.rows.weights, 1), integrand.model.family.n_free
        (nodes, log_weights), lines = normal_grid(self._n_nodes, 1), 3 + n_free * with_family
        bounds, result = integrand.bounds - cavity[0], np.empty((lines + 1, weights.size))

        def fill(rows: slice) -> None:
            at_nodes, store = AtNodes(integrand, weights, SLAB), np.empty(lines * SLAB)
            first, stop, _ = rows.indices(weights.size)
            for own in even_slices(stop - first, SLAB // nodes.size):
                part = slice(first + own.start, first + own.stop)
                terms = store[: lines * nodes.size * (own.stop - own.start)].reshape(lines, -1)
                at_nodes(bounds, cavity[1:], nodes, part, terms)
                _tilted_moments(terms, nodes.ravel(), log_weights, part.start, result)

        integrand.pattern.over_slices(fill)
        return result

    def _integral(
        self, integrand: Integrand, totals: Floats, copies: Floats, sweep: _Sweep
    ) -> Integral:
        """Differentiate with the sites held fixed; `totals` are those of all a row's copies."""
        model, pattern, (mean, sd) = integrand.model, integrand.pattern, sweep.cavity
        moments = (
            self._tilted(integrand, sweep.cavity, True) if model.family.n_free else sweep.moments
        )
        moments = moments * copies
        by_bound, by_scale = moments[1:3], np.empty(0)
        if model.n_scale:
            by_scale = chain.log_scale_slope(chain.finite(integrand.bounds - mean), by_bound)
            by_scale -= sd * moments[-1]
        shift = pattern.times(integrand.loadings, sweep.b)
        by_loading = (totals[1] - totals[0] * shift) * sweep.b[pattern.column]
        by_loading -= totals[0] * sweep.projected
        value = sweep.value + (totals[1] @ shift - sweep.log_determinant) / 2
        return Integral(value, RowGradient(by_bound, by_scale, moments[3:-1]), by_loading)


class CorrectedPropagation:
    """Expectation propagation, plus its error on the innermost groups.

    It errs where a small group's responses are all at one end, since their likelihood is then a
    step. That error is measured against adaptive quadrature, group by group, with the effects of
    the other factors held at their modes. So with no other factor, the result is that quadrature.
    """

    def __init__(self, groups: Codes, effects_of: list[list[int]]) -> None:
        """Take the groups of some nested factors, innermost first, and their effects."""
        self._own = [effect for effects in effects_of for effect in effects]
        self._whole, self._inner = Propagation(), Propagation()
        places = [[self._own.index(effect) for effect in effects] for effects in effects_of]
        self._pattern = Pattern(groups, places, Grouping((tuple(range(len(groups))),)))
        nodes = CORRECTION_NODES[len(self._own)]
        self._quadrature = Quadrature(self._pattern, [*map(len, effects_of)], nodes)

    def __copy__(self) -> "CorrectedPropagation":
        other = object.__new__(type(self))
        vars(other).update(vars(self), _whole=copy(self._whole), _inner=copy(self._inner))
        return other

    def __call__(self, integrand: Integrand, mode: Mode) -> Integral | None:
        """Return the corrected integral, or None if expectation propagation fails."""
        pattern, b = integrand.pattern, mode.point.b
        others = integrand.loadings.copy()
        others[self._own] = 0
        inner = replace(
            integrand,
            pattern=self._pattern,
            bounds=integrand.bounds - pattern.times(others, b),
            loadings=integrand.loadings[self._own],
        )
        inner_mode = find_mode(inner, b[: self._pattern.size], None, False)  # its effects lead b
        whole = inner_mode and self._whole(integrand, mode)
        if not (inner_mode and whole and (approximate := self._inner(inner, inner_mode))):
            return None
        exact = self._quadrature.adaptive(inner, inner_mode)
        error = [a - e for a, e in zip(exact.by_row, approximate.by_row, strict=True)]
        by_shift = -error[0].sum(axis=0)
        by_loading = by_shift * b[pattern.column]
        by_loading[self._own] = exact.by_loading - approximate.by_loading
        direct = Integral(
            whole.value + exact.value - approximate.value,
            RowGradient(*map(np.add, whole.by_row, error)),
            whole.by_loading + by_loading,
        )
        partials = Partials(direct, pattern.transposed_times(others, by_shift), 0 * others)
        return total_derivatives(integrand, mode, partials)


def _nodes_for(integrand: Integrand, cavity: Floats, sites: Floats) -> int:
    """Return how many nodes the hardest row needs.

    For a normal likelihood of curvature c, k nodes err by about (1 + 2 / cv°)⁻ᵏ. Here c is the most
    that the link's log-density has, short of its far tails. An outlier needs nodes that reach it.
    """
    link, (mean, sd) = integrand.model.family.link_at(integrand.free), cavity
    tail, _, first, second = link.tails(_LINK_GRID, NO_LIFT)
    curvature = (first * first - second)[tail > 0.005].max(initial=0.1)
    widest = (sd if integrand.inv_scale is None else sd * integrand.inv_scale).max()
    needed = -math.log(_NODE_ERROR) / math.log1p(2 / (curvature * widest**2))
    farthest = np.abs((sites[1] - sites[0] * mean) * sd / (1 + sites[0] * sd * sd)).max()
    return math.ceil(min(max(needed, 2) + farthest**2 / 2, _MOST_NODES))


@kernel(VECTOR, MATRIX, MATRIX, MATRIX, OUT_MATRIX)
def _cavities(
    mean: Floats, loadings: Floats, projected: Floats, sites: Floats, out: Floats
) -> bool:
    """Fill in each row's m° and √v°, and say whether all are proper."""
    for i in range(mean.size):
        variance = 0.0
        for x in range(len(loadings)):
            variance += loadings[x, i] * projected[x, i]
        kept = 1 - sites[0, i] * variance  # v / v°
        if not kept > 0:
            return False
        out[0, i] = (mean[i] - sites[1, i] * variance) / kept
        out[1, i] = math.sqrt(variance / kept + _LEAST_VARIANCE)
    return True


@kernel(MATRIX, VECTOR, VECTOR, INT, OUT_MATRIX)
def _tilted_moments(
    terms: Floats, nodes: Floats, log_weights: Floats, start: int, out: Floats
) -> None:
    """Sum the terms of `AtNodes` over the nodes, into the rows of `out` from `start` on.

    Its lines are log Z, the posterior means of the terms' derivatives, and that of g z.
    """
    n = terms.shape[1] // nodes.size
    top, weight, sums = np.full(n, -1e300), np.empty(n), np.zeros((len(out), n))
    mass, moment = sums[0], sums[-1]
    for k in range(nodes.size):
        log_p = terms[0, k * n : (k + 1) * n]
        for i in range(n):
            top[i] = max(top[i], log_p[i] + log_weights[k])
    for k in range(nodes.size):
        log_p = terms[0, k * n : (k + 1) * n]
        for i in range(n):
            weight[i] = exp(max(log_p[i] + log_weights[k] - top[i], -709.0))
            mass[i] += weight[i]
        for j in range(1, len(terms)):
            own, total, node = terms[j, k * n : (k + 1) * n], sums[j], nodes[k] * (j < 3)
            for i in range(n):
                term = weight[i] * own[i] if weight[i] > 0 else 0.0
                total[i] += term
                moment[i] -= node * term
    log_mass = out[0, start : start + n]
    for i in range(n):
        log_mass[i] = top[i] + log(max(mass[i], 1.0))
    for j in range(1, len(out)):
        own, total = out[j, start : start + n], sums[j]
        for i in range(n):
            own[i] = total[i] / mass[i]


@kernel(MATRIX, MATRIX, MATRIX, VECTOR, OUT_MATRIX, reorder_sums=True)
def _match(
    cavity: Floats, moments: Floats, sites: Floats, copies: Floats, out: Floats
) -> tuple[float, float]:
    """Fill in the matching sites; return Σ log(Z / ∫ cavity × site), and the largest change.

    With α = ∂log Z/∂m° and β = α² - 2 ∂log Z/∂v°, the site is τ = β / (1 - βv°) and
    ν = (α + βm°) / (1 - βv°). Both derivatives are those of the quadrature sum itself, which makes
    the value exactly stationary, however few the nodes.
    """
    value, change = 0.0, 0.0
    for i in range(copies.size):
        mean, sd, tau, nu = cavity[0, i], cavity[1, i], sites[0, i], sites[1, i]
        alpha = -moments[1, i] - moments[2, i]
        beta = alpha * alpha - moments[3, i] / sd
        kept = max(1 - beta * sd * sd, 1e-3)  # the tilted variance over the cavity's
        out[0, i], out[1, i] = beta / kept, (alpha + beta * mean) / kept
        ratio, slope = 1 + tau * sd * sd, nu - tau * mean
        log_mass = mean * (nu + slope) + (slope * sd) ** 2 / ratio - log(ratio)
        value += copies[i] * (moments[0, i] - log_mass / 2)
        moved = abs(alpha - slope / ratio) * sd + abs(beta - tau / ratio) * sd * sd
        change = max(change, moved * copies[i])
    return value, change
