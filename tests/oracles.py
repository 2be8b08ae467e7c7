"""Slow, plain likelihoods to check the package against.

Nothing here comes from clmpy. Everything is built on distribution functions alone: derivatives
are finite differences, matrices are dense and integrals are sums over fine grids.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

SHAPED_LINKS = ("aranda-ordaz", "log-gamma", "t")


def tails(t, link, shape=None):
    """F(t) and 1 - F(t), each accurate where it is small. `shape` is lambda, or the t's df."""
    t = np.asarray(t, dtype=float)
    with np.errstate(over="ignore"):
        if link == "logit":
            return special.expit(t), special.expit(-t)
        if link == "probit" or (link, shape) in [("log-gamma", 0), ("t", np.inf)]:
            return special.ndtr(t), special.ndtr(-t)
        if link == "cloglog" or (link, shape) == ("aranda-ordaz", 0):
            return -np.expm1(-np.exp(t)), np.exp(-np.exp(t))
        if link == "loglog":
            return np.exp(-np.exp(-t)), -np.expm1(-np.exp(-t))
        if link == "cauchit":
            return np.arctan2(1, -t) / np.pi, np.arctan2(1, t) / np.pi
        if link == "t":
            return special.stdtr(shape, t), special.stdtr(shape, -t)
        if link == "aranda-ordaz":
            log_upper = -np.logaddexp(0, t + np.log(shape)) / shape
            return -np.expm1(log_upper), np.exp(log_upper)
        if link == "log-gamma":
            a = shape**-2.0
            x = a * np.exp(shape * t)
            below, above = special.gammainc(a, x), special.gammaincc(a, x)
            return (below, above) if shape > 0 else (above, below)
    raise ValueError(f"unknown link {link!r}")


def cdf(t, link, shape=None):
    return tails(t, link, shape)[0]


def sf(t, link, shape=None):
    return tails(t, link, shape)[1]


def threshold_basis(structure, n_levels):
    """The matrix that turns threshold parameters into the `n_levels - 1` cut-points."""
    n_cuts = n_levels - 1
    if structure == "flexible":
        return np.eye(n_cuts)
    if structure == "equidistant":
        return np.column_stack([np.ones(n_cuts), np.arange(n_cuts)])
    position = np.arange(n_cuts) - (n_cuts - 1) / 2
    distances = np.unique(position[position > 0])
    pairs = [np.sign(position) * (np.abs(position) == distance) for distance in distances]
    if structure == "symmetric2":
        return np.column_stack(pairs)
    if structure == "symmetric" and n_cuts % 2:
        return np.column_stack([np.ones(n_cuts), *pairs])
    if structure == "symmetric":
        return np.column_stack([position < 0, position > 0, *pairs[1:]]).astype(float)
    raise ValueError(f"unknown threshold structure {structure!r}")


@dataclass
class Model:
    """Rows and model choices. `y` counts from 0, and the designs have no intercept column.

    A parameter vector holds the thresholds, the nominal effects (column by column, threshold
    parameters varying fastest), location, scale, the link's shape unless `shape` fixes it, and
    the guessing rate if `guessing` is True. NaN, an aliased column's value, counts as zero.
    """

    y: np.ndarray
    n_levels: int
    location: np.ndarray | None = None
    scale: np.ndarray | None = None
    nominal: np.ndarray | None = None
    weights: np.ndarray | float = 1.0
    offset: np.ndarray | float = 0.0
    scale_offset: np.ndarray | float = 0.0
    link: str = "logit"
    threshold: str = "flexible"
    shape: float | None = None
    guessing: float | bool = 0.0

    def __post_init__(self):
        self.y = np.asarray(self.y, dtype=int)
        n = len(self.y)
        for name in ("location", "scale", "nominal"):
            design = getattr(self, name)
            setattr(self, name, np.empty((n, 0)) if design is None else np.asarray(design, float))
        for name in ("weights", "offset", "scale_offset"):
            setattr(self, name, np.broadcast_to(np.asarray(getattr(self, name), float), n))


def _unpack(model, params):
    """Each row's cut-points (with both infinities), location and sd; the shape; guessing."""
    remaining = list(np.where(np.isnan(params), 0.0, params))

    def take(count):
        return np.array([remaining.pop(0) for _ in range(count)])

    basis = threshold_basis(model.threshold, model.n_levels)
    cuts = np.tile(basis @ take(basis.shape[1]), (len(model.y), 1))
    for column in model.nominal.T:
        cuts += np.outer(column, basis @ take(basis.shape[1]))
    infinity = np.full(len(model.y), np.inf)
    cuts = np.column_stack([-infinity, cuts, infinity])
    mean = model.location @ take(model.location.shape[1]) + model.offset
    sd = np.exp(model.scale @ take(model.scale.shape[1]) + model.scale_offset)
    estimates_shape = model.link in SHAPED_LINKS and model.shape is None
    shape = take(1)[0] if estimates_shape else model.shape
    guessing = take(1)[0] if model.guessing is True else model.guessing
    if remaining:
        raise ValueError(f"{len(remaining)} parameters too many")
    return cuts, mean, sd, shape, guessing


def _level_probability(model, params, level, shift):
    cuts, mean, sd, shape, guessing = _unpack(model, np.asarray(params, dtype=float))
    rows = np.arange(len(model.y))
    below_low, above_low = tails((cuts[rows, level] - mean - shift) / sd, model.link, shape)
    below_high, above_high = tails((cuts[rows, level + 1] - mean - shift) / sd, model.link, shape)
    p = np.where(below_low < 0.5, below_high - below_low, above_low - above_high)
    return (1 - guessing) * p + guessing / model.n_levels


def probabilities(model, params, shift=0.0):
    """Every level's probability, rows by levels. `shift` is each row's random part, z'b."""
    levels = range(model.n_levels)
    return np.stack([_level_probability(model, params, k, shift) for k in levels], axis=-1)


def row_loglik(model, params, shift=0.0):
    """Each row's weighted log-probability. `shift` may have axes before that of the rows."""
    p = _level_probability(model, params, model.y, shift)
    with np.errstate(divide="ignore"):
        return model.weights * np.log(np.where(model.weights > 0, p, 1.0))


def loglik(model, params):
    return row_loglik(model, params).sum()


def _indicators(groups):
    """Rows by sorted group labels: 1 where the row belongs to the group."""
    groups = np.asarray(groups)
    return (groups[:, None] == np.unique(groups)).astype(float)


def _square_root(covariance):
    """A matrix R with R R' equal to the covariance, which may be singular."""
    values, vectors = np.linalg.eigh(np.atleast_2d(covariance))
    return vectors * np.sqrt(np.clip(values, 0, None))


def random_design(terms):
    """Dense Z and the covariance of all effects, from (groups, columns, covariance) triples.

    `columns` is rows by q, or None for an intercept. Effects are ordered by term, then by sorted
    group label, then by column.
    """
    designs, blocks = [], []
    for groups, columns, covariance in terms:
        members = _indicators(groups)
        n = len(members)
        columns = np.ones((n, 1)) if columns is None else np.asarray(columns, float).reshape(n, -1)
        for member in members.T:
            designs.append(member[:, None] * columns)
            blocks.append(np.atleast_2d(covariance))
    z = np.hstack(designs)
    full = np.zeros((z.shape[1], z.shape[1]))
    start = 0
    for block in blocks:
        stop = start + len(block)
        full[start:stop, start:stop] = block
        start = stop
    return z, full


def _slope_and_curvature(model, params, shift):
    """First derivative, and minus the second, of each row's log-likelihood in its shift."""
    h = 0.02 * np.minimum(_unpack(model, np.asarray(params, dtype=float))[2], 1)
    f = row_loglik(model, params, shift + h * np.arange(-4, 5)[:, None])
    first = np.array([3, -32, 168, -672, 0, 672, -168, 32, -3]) / 840
    second = np.array([-9, 128, -1008, 8064, -14350, 8064, -1008, 128, -9]) / 5040
    return first @ f / h, -(second @ f) / h**2


class Laplace(NamedTuple):
    loglik: float
    modes: np.ndarray
    sds: np.ndarray


def laplace(model, params, z, covariance):
    """The Laplace approximation with observed curvature, for effects b ~ N(0, covariance)."""
    root = _square_root(covariance)
    a = z @ root
    identity = np.eye(a.shape[1])

    def joint(u):
        return row_loglik(model, params, a @ u).sum() - u @ u / 2

    u = np.zeros(a.shape[1])
    for _ in range(500):
        slope, curvature = _slope_and_curvature(model, params, a @ u)
        information = identity + a.T @ (curvature[:, None] * a)
        metric = information
        if np.linalg.eigvalsh(information)[0] < 1e-3:  # Heavy tails are not log-concave.
            metric = identity + a.T @ (np.abs(curvature)[:, None] * a)
        step = np.linalg.solve(metric, a.T @ slope - u)
        if np.abs(step).max() < 1e-11:
            break
        floor = joint(u) - 1e-9
        while not joint(u + step) >= floor:
            step /= 2
        u = u + step
    else:
        raise RuntimeError("the conditional modes were not found")
    value = joint(u) - np.linalg.slogdet(information)[1] / 2
    variances = np.diag(root @ np.linalg.solve(information, root.T))
    return Laplace(value, root @ u, np.sqrt(variances))


def _sum_by_group(values, groups):
    """Sums over the last axis within each sorted group label; safe with minus infinity."""
    members = _indicators(groups).astype(bool)
    return np.stack([values[..., member].sum(axis=-1) for member in members.T], axis=-1)


def gauss_hermite(model, params, groups, sd, nodes):
    """The quadrature rule itself, for one random intercept: adaptive, or plain if `nodes` < 0.

    The plain rule is R's. It takes the roots of the physicists' Hermite polynomial as values of
    the standardised effect, so its nodes are 1/sqrt(2) as far out as the textbook rule's.
    """
    x, w = special.roots_hermitenorm(abs(nodes))
    members = _indicators(groups)
    n_groups = members.shape[1]
    centre, width = np.zeros(n_groups), np.full(n_groups, np.sqrt(0.5))
    if nodes > 0:
        _, centre, width = laplace(model, params, sd * members, np.eye(n_groups))
    u = centre + width * x[:, None]
    conditional = _sum_by_group(row_loglik(model, params, sd * u @ members.T), groups)
    log_weights = np.log(w[:, None] * width / np.sqrt(2 * np.pi)) + (x[:, None] ** 2 - u**2) / 2
    return special.logsumexp(conditional + log_weights, axis=0).sum()


def _normal_grid(points, reach=10.0):
    """Points and log-weights of the trapezoid rule for a standard normal variable.

    On a smooth integrand its error is negligible once the spacing is below about half the
    narrowest conditional sd, in units of the prior sd. Large groups need more points.
    """
    u, spacing = np.linspace(-reach, reach, points, retstep=True)
    return u, np.log(spacing / np.sqrt(2 * np.pi)) - u**2 / 2


def integrate_scalar(model, params, groups, sd, column=1.0, points=1001):
    """The exact log-likelihood with one effect per group, which multiplies `column`."""
    u, log_weights = _normal_grid(points)
    shift = sd * u[:, None] * np.asarray(column, dtype=float)
    conditional = _sum_by_group(row_loglik(model, params, shift), groups)
    return special.logsumexp(conditional + log_weights[:, None], axis=0).sum()


def integrate_pair(model, params, groups, columns, covariance, points=161):
    """The exact log-likelihood with two effects per group; `columns` is rows by 2."""
    u, log_weights = _normal_grid(points, reach=8.0)
    first, second = (np.asarray(columns, dtype=float) @ _square_root(covariance)).T
    given_first = []
    for value in u:
        rows = row_loglik(model, params, value * first + u[:, None] * second)
        conditional = _sum_by_group(rows, groups)
        given_first.append(special.logsumexp(conditional + log_weights[:, None], axis=0))
    return special.logsumexp(np.array(given_first) + log_weights[:, None], axis=0).sum()


def integrate_nested(model, params, outer, inner, sd_outer, sd_inner, points=161):
    """The exact log-likelihood with intercepts for `outer` and for `inner` within it."""
    u, log_weights = _normal_grid(points, reach=8.0)
    codes = np.column_stack([_indicators(groups).argmax(axis=1) for groups in (outer, inner)])
    pairs, cells = np.unique(codes, axis=0, return_inverse=True)
    given_outer = []
    for value in u:
        rows = row_loglik(model, params, sd_outer * value + sd_inner * u[:, None])
        conditional = _sum_by_group(rows, cells.ravel())
        by_cell = special.logsumexp(conditional + log_weights[:, None], axis=0)
        given_outer.append(_sum_by_group(by_cell, pairs[:, 0]))
    return special.logsumexp(np.array(given_outer) + log_weights[:, None], axis=0).sum()


def _extrapolate(difference):
    """Cancel the h**2 error of a central difference, given as a function of a step multiplier."""
    return (4 * difference(0.5) - difference(1.0)) / 3


def gradient(function, x, step=1e-3):
    """Numerical derivatives, on the last axis if `function` returns an array.

    `step` is one number, or one for each coordinate.
    """
    x = np.asarray(x, dtype=float)

    def difference(multiplier):
        moves = np.diag(multiplier * step * np.ones(len(x)))
        slopes = [(function(x + a) - function(x - a)) / (2 * a.sum()) for a in moves]
        return np.stack(slopes, axis=-1)

    return _extrapolate(difference)


def hessian(function, x, step=2e-3):
    """Numerical second derivatives. `step` is one number, or one for each coordinate."""
    x = np.asarray(x, dtype=float)

    def difference(multiplier):
        moves = np.diag(multiplier * step * np.ones(len(x)))
        result = np.empty((len(x), len(x)))
        for i, a in enumerate(moves):
            for j, b in enumerate(moves[: i + 1]):
                along = function(x + a + b) + function(x - a - b)
                across = function(x + a - b) + function(x - a + b)
                result[i, j] = result[j, i] = (along - across) / (4 * a.sum() * b.sum())
        return result

    return _extrapolate(difference)
