"""The priors, and the unconstrained parameters on which they are sampled.

Lengths are in units of one response level, measured from the lowest cut-point. The unconstrained
vector u has the blocks

    mean    the intercept, unless the thresholds fix it, and the standardised slopes
    scale   the logit of each sigma within its prior's range, then any other scale effects
    gaps    the additive log-ratios of the gaps between cut-points
    family  the log of the link's shape (log-gamma's untransformed), and the logit of guessing
    random  in the positions of Λ: log sds on the diagonal, each row's direction off it

so every u has ordered cut-points. The prior densities include the Jacobians.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import nnls

from clmpy.analysis import Analysis
from clmpy.design.observations import distinct_rows
from clmpy.design.reading import source_columns
from clmpy.design.terms import Term
from clmpy.errors import ClmError, check_choice
from clmpy.inference.anchoring import Anchoring, is_number
from clmpy.likelihood.model import Model
from clmpy.likelihood.thresholds import Thresholds
from clmpy.numerics.arrays import Floats
from clmpy.numerics.compiled import FLOAT, INT, MATRIX, OUT_MATRIX, VECTOR, kernel
from clmpy.numerics.whitening import whiten

Pair = tuple[float, float]

_PAIRS = {
    "intercept": ("(mean, sd) with sd above 0", lambda _, sd: sd > 0),
    "sigma": ("(low, high) with 0 ≤ low < high", lambda low, high: 0 <= low < high),
    "shape": ("(mean, sd) with sd above 0", lambda _, sd: sd > 0),
    "guessing": ("two numbers above 0", lambda a, b: min(a, b) > 0),
}


@dataclass(frozen=True, kw_only=True)
class Priors:
    """Priors on the rating metric, for standardised predictors. K is the number of levels.

    The first four and `guessing` are by default those of Kruschke's chapter 23. Where a default
    is None, it depends on K, and is rescaled with the metric if the anchors are changed.

    Parameters
    ----------
    intercept : tuple of float
        (mean, sd) of a normal prior for the latent mean at the predictors' means. By default
        ((1 + K) / 2, K).
    slope : float
        The sd of each slope's normal prior about zero. By default K.
    sigma : tuple of float
        (low, high) of a uniform prior. If the scale terms only define groups, it applies to each
        group's sigma. By default (K / 1000, 10 K).
    cuts : float
        The sd of inner cut-point k's normal prior about k + 0.5, truncated so that the cut-points
        stay in order. By default 2.
    scale : float
        The sd of each other scale effect's normal prior about zero.
    shape : tuple of float
        (mean, sd) of a normal prior for the log of the t link's df, the log of Aranda-Ordaz's λ,
        or log-gamma's λ. By default (log 10, 1) for t, and (0, 1) for the others.
    guessing : tuple of float
        (a, b) of a beta prior.
    sd : float
        The scale of each random effect's half-normal prior on its sd. By default K / 2.
    correlation : float
        η of the LKJ prior on the random effects' correlations; 1 is uniform.
    inclusion : float
        The prior probability that a term is in the model, for `inclusion`.
    """

    intercept: Pair | None = None
    slope: float | None = None
    sigma: Pair | None = None
    cuts: float | None = None
    scale: float = 1.0
    shape: Pair | None = None
    guessing: Pair = (1.0, 9.0)
    sd: float | None = None
    correlation: float = 2.0
    inclusion: float = 0.5

    def __post_init__(self) -> None:
        for field in fields(self):
            value: Any = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if field.name in _PAIRS:
                wanted, allows = _PAIRS[field.name]
                pair = list(value) if np.iterable(value) else []
                valid = len(pair) == 2 and all(map(is_number, pair)) and allows(*pair)
            else:
                most = 1 if field.name == "inclusion" else math.inf
                wanted = "a number above 0 and below 1" if most == 1 else "a number above 0"
                valid = is_number(value) and 0 < value < most
            if not valid:
                raise ClmError(f"The prior {field.name}= must be {wanted}, not {value!r}.")


def with_defaults(priors: Any, anchoring: Anchoring) -> Priors:
    """Read `priors=`, and fill in the defaults that depend on the fit."""
    if not isinstance(priors, Priors | Mapping | None):
        raise ClmError(f"priors= must be a bayes.Priors or a dict of its fields, not {priors!r}.")
    given = asdict(priors) if isinstance(priors, Priors) else dict(priors or {})
    for name in given:
        check_choice("priors", name, [field.name for field in fields(Priors)])
    fit = anchoring.analysis.fit
    n_levels = fit.n_levels
    width = float(n_levels * anchoring.step)
    defaults = Priors(
        intercept=(float(anchoring.position((n_levels - 1) / 2)), width),
        slope=width,
        sigma=(width / 1000, width * 10),
        cuts=2 * float(anchoring.step),
        shape=(shaped.prior_mean if (shaped := fit.model.family.shaped) else 0.0, 1.0),
        sd=width / 2,
    )
    return replace(defaults, **{name: value for name, value in given.items() if value is not None})


class Transformed(NamedTuple):
    """The internal parameters x(u) and the log-prior at u.

    `vjp` maps a gradient in x to one in u (the vector-Jacobian product), and adds the log-prior's.
    """

    x: Floats
    log_prior: float
    vjp: Callable[[Floats], Floats]


class Parametrisation:
    """A model's prior on u, and the map from u to the fit's internal parameters.

    Only the slopes' density is normalised, which is all that differs between sub-models.
    """

    def __init__(self, anchoring: Anchoring, priors: Priors) -> None:
        self.model = model = anchoring.analysis.fit.model
        standard, step = Standardised(anchoring.analysis), anchoring.step
        given: Any = priors  # with its defaults, so nothing is None
        n_means, family, free = standard.location.shape[1], model.family, model.layout.family
        intercept = slice(n_means - model.n_location)
        sigmas = slice(n_means, n_means + standard.n_sigmas)
        self._random = (
            _CovariancePrior(model, given.sd / step, priors.correlation) if model.blocks else None
        )
        self._constant = -model.n_location * math.log(given.slope / step * math.sqrt(2 * math.pi))

        # Each uⱼ is normal(centre, sd) or the logit of a beta(a, b), except gaps and random.
        (centre, a, b), sd = np.zeros((3, model.size)), np.full(model.size, np.inf)
        sd[:n_means] = given.slope / step
        sd[sigmas.stop : n_means + 1 + model.n_scale] = given.scale
        centre[intercept] = (given.intercept[0] - anchoring.low) / step
        sd[intercept], a[sigmas], b[sigmas] = given.intercept[1] / step, 1, 1
        self._powers = np.full(family.n_free, 0.5)  # internal value: exp(power × u), or u for 0
        if shaped := family.shaped:
            centre[free.start], sd[free.start] = given.shape
            self._powers[0] = 1 / shaped.power if shaped.has_boundary else 0
        if family.guessing is None:
            a[free.stop - 1], b[free.stop - 1] = given.guessing

        cuts, midpoints = _cuts_from_gaps(anchoring)
        # sigma × (thresholds, slopes) = from_mean @ mean + from_gaps @ proportions
        shift = model.thresholds.nearest(np.ones((len(cuts), 1)))
        from_mean = np.vstack([-shift * standard.location[0], standard.location[1:]])
        from_gaps = np.pad(_with_gaps_of(cuts, model.thresholds), [(0, model.n_location), (0, 0)])
        inner = (part[1:-1] * step / given.cuts for part in (cuts, midpoints))
        arrays = np.array([centre, sd**-2, a, b]), from_mean, from_gaps, *inner, standard.scale
        sigma_low, sigma_range = given.sigma[0] / step, np.ptp(given.sigma) / step
        self._tables: list[Any] = [*map(np.ascontiguousarray, arrays), standard.n_sigmas]
        self._tables += [sigma_low, sigma_range, model.layout.random.start]

        # Start with even gaps, no effects, little guessing, and a sigma that spans the cut-points.
        self.start, half = centre.copy(), cuts[-1, 0] / 2
        fraction = np.clip((half - sigma_low) / sigma_range, 1e-3, 0.9)
        self.start[a > 0] = -3
        self.start[intercept], self.start[sigmas] = half, np.log(fraction / (1 - fraction))
        self.start[model.layout.random] = -1.0 * model.cov_diagonal

    def __call__(self, u: Floats) -> Transformed:
        """Return x(u), the log-prior and the vector-Jacobian product."""
        out, layout = np.zeros((2 + u.size, u.size)), self.model.layout
        x, prior_gradient, jacobian = out[0], out[1], out[2:]
        log_prior = self._constant
        if self._powers.size:
            free, places = u[layout.family], np.r_[layout.family]
            x[places] = np.where(self._powers, np.exp(self._powers * free), free)
            jacobian[places, places] = np.where(self._powers, self._powers * x[places], 1)
        if self._random:
            x[layout.random], log_random, vjp_random = self._random(u[layout.random])
            log_prior += log_random
        log_fixed, inv_scale = _transform(u, out, *self._tables)

        def vjp(x_gradient: Floats) -> Floats:
            result = jacobian @ x_gradient + prior_gradient
            if self._random:
                result[layout.random] = vjp_random(x_gradient[layout.random] * inv_scale)
            return result

        return Transformed(x, log_prior + log_fixed, vjp)


def _cuts_from_gaps(anchoring: Anchoring) -> tuple[Floats, Floats]:
    """Return the matrix from the gaps' proportions to the cut-points, and the levels' midpoints."""
    fit = anchoring.analysis.fit
    thresholds, placed = fit.model.thresholds, fit.placed_levels
    basis = _gap_basis(thresholds)
    gaps = np.pad(basis / basis.sum(axis=0), [(1, 0), (0, 0)]) * (placed[-1] - placed[0] - 1)
    return gaps.cumsum(axis=0), (placed[1:] + placed[:-1] - 1) / 2 - placed[0]


def _with_gaps_of(cuts: Floats, thresholds: Thresholds) -> Floats:
    """Return the parameters for these cut-points, moved to the structure's origin if it has one."""
    if thresholds.shift is not None:
        return thresholds.nearest(cuts)
    return np.linalg.lstsq(np.diff(thresholds.basis, axis=0), np.diff(cuts, axis=0), rcond=None)[0]


def _gap_basis(thresholds: Thresholds) -> Floats:
    """Return each gap between cut-points as a non-negative combination of the free gaps."""
    n_free = thresholds.size - (thresholds.shift is not None)
    gaps = np.diff(thresholds.basis, axis=0)
    free = np.unique(gaps, axis=0)
    for k in reversed(range(len(free))):
        if len(free) > n_free and nnls((others := np.delete(free, k, 0)).T, free[k])[1] < 1e-9:
            free = others
    if len(free) != n_free:
        raise ClmError(f"There is no prior for threshold={thresholds.structure!r}. Use 'flexible'.")
    return np.linalg.lstsq(free.T, gaps.T, rcond=None)[0].T.round(12)


class _CovariancePrior:
    """Half-normal sds and LKJ correlations. A row of Λ is sd × (w, 1) / |(w, 1)|.

    In a block of q effects, LKJ(η) gives each row's w the density |(w, 1)|^-(q + 2η - 1)
    (Lewandowski, Kurowicka and Joe 2009).
    """

    def __init__(self, model: Model, scale: float, eta: float) -> None:
        self._row, column = model.cov_entries
        self._diagonal, self._scale = self._row == column, scale
        sizes = [effects.stop - effects.start for _, effects in model.blocks]
        self._power = np.repeat(sizes, sizes) + 2 * eta - 1

    def __call__(self, u: Floats) -> Transformed:
        row, diagonal = self._row, self._diagonal
        w, log_sd = np.where(diagonal, 1.0, u), u[diagonal]
        squares, sd = np.bincount(row, w * w), np.exp(log_sd)
        row_scale, z_squared = (sd / np.sqrt(squares))[row], (sd / self._scale) ** 2
        x = row_scale * w

        def vjp(x_gradient: Floats) -> Floats:
            log_sd_gradient = np.bincount(row, x_gradient * x)
            result = x_gradient * row_scale - ((log_sd_gradient + self._power) / squares)[row] * w
            result[diagonal] = log_sd_gradient + 1 - z_squared
            return result

        return Transformed(
            x, (log_sd - z_squared / 2).sum() - self._power @ np.log(squares) / 2, vjp
        )


@kernel(VECTOR, OUT_MATRIX, MATRIX, MATRIX, MATRIX, MATRIX, VECTOR, MATRIX, INT, FLOAT, FLOAT, INT)
def _transform(
    u: Floats,
    out: Floats,
    entries: Floats,
    from_mean: Floats,
    from_gaps: Floats,
    cuts: Floats,
    midpoints: Floats,
    scale: Floats,
    n_sigmas: int,
    sigma_low: float,
    sigma_range: float,
    random: int,
) -> tuple[float, float]:
    """Fill `out` with x, the log-prior's gradient and ∂x/∂uⱼ; return the log-prior and 1 / sigma.

    It is compiled because for small data it would otherwise cost more than the likelihood.
    `entries` has the rows centre, 1 / variance, a and b. The inner cut-points (`cuts` times the
    gaps' proportions) and their prior means `midpoints` are in prior sds. On entry, x[random:]
    holds Λ on the rating metric.
    """
    x, prior_gradient, jacobian = out[0], out[1], out[2:]
    (n_linear, n_means), n_gaps = from_mean.shape, from_gaps.shape[1]
    gaps, log_prior = n_means + len(scale), 0.0
    for j in range(u.size):
        centre, inv_variance, a, b = entries[0, j], entries[1, j], entries[2, j], entries[3, j]
        softplus = np.logaddexp(0.0, u[j])
        log_prior += a * u[j] - (a + b) * softplus - inv_variance * (u[j] - centre) ** 2 / 2
        prior_gradient[j] = a - (a + b) * math.exp(u[j] - softplus) - inv_variance * (u[j] - centre)

    proportions = np.ones(n_gaps)
    for g in range(n_gaps - 1):
        proportions[g] = math.exp(u[gaps + g])
    proportions /= proportions.sum()
    for g in range(n_gaps):
        log_prior += np.log(proportions[g])
    for g in range(n_gaps - 1):
        prior_gradient[gaps + g] = 1 - n_gaps * proportions[g]
    for k in range(midpoints.size):
        cut = (cuts[k] * proportions).sum()
        log_prior -= (cut - midpoints[k]) ** 2 / 2
        for g in range(n_gaps - 1):
            prior_gradient[gaps + g] -= (cut - midpoints[k]) * proportions[g] * (cuts[k, g] - cut)

    log_scale, slopes = (
        np.zeros(len(scale)),
        np.ones(len(scale)),
    )  # log sigma, and the scale effects
    for j in range(len(scale)):
        value = u[n_means + j]
        if j < n_sigmas:
            fraction = 1 / (1 + math.exp(-value))
            sigma = sigma_low + sigma_range * fraction
            value, slopes[j] = np.log(sigma), sigma_range * fraction * (1 - fraction) / sigma
        for i in range(len(scale)):
            log_scale[i] += scale[i, j] * value
    inv_scale = math.exp(-log_scale[0])

    for i in range(n_linear):
        x[i] = (from_gaps[i] * proportions).sum()
        for g in range(n_gaps - 1):
            jacobian[gaps + g, i] = inv_scale * proportions[g] * (from_gaps[i, g] - x[i])
        for j in range(n_means):
            x[i] += from_mean[i, j] * u[j]
            jacobian[j, i] = inv_scale * from_mean[i, j]
    for i in range(u.size):
        if i < n_linear or i >= random:  # lengths, which the fit measures in sigmas
            x[i] *= inv_scale
            for j in range(len(scale)):
                jacobian[n_means + j, i] = -x[i] * scale[0, j] * slopes[j]
    for i in range(1, len(scale)):
        x[n_linear + i - 1] = log_scale[i]
        for j in range(len(scale)):
            jacobian[n_means + j, n_linear + i - 1] = scale[i, j] * slopes[j]
    return log_prior, inv_scale


class Standardised:
    """Matrices from coefficients on standardised columns to a constant and the internal slopes.

    Attributes
    ----------
    location : from the intercept, if the thresholds leave one free, and the slopes
    scale : from `n_sigmas` logs of sigma, and then the other scale effects
    n_sigmas : one for each group if the scale terms only define groups, and otherwise one
    """

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._rows = rows = analysis.design.rows.weighted()
        internal = analysis.fit.scaling.scale_rows(rows)
        centred = analysis.fit.model.thresholds.shift is not None
        self.location = _to_internal(self._columns("location", centred), internal.location)
        group, examples = distinct_rows([rows.nominal, rows.scale])
        self.n_sigmas = examples.size if examples.size == 1 + len(internal.scale) else 1
        if self.n_sigmas > 1:
            self.scale = _to_internal(np.eye(self.n_sigmas)[:, group], internal.scale)
        else:
            self.scale = _to_internal(self._columns("scale", True), internal.scale)

    def _columns(self, part: str, centred: bool) -> Floats:
        """Return a constant, then each term's columns whitened to mean 0 and sd 1; (k, rows).

        An interaction or a power is first orthogonalised to its margins. Then neither a factor's
        reference level nor a covariate's origin changes the prior.
        """
        analysis, rows = self._analysis, self._rows
        coordinates, coding = analysis.fit.scaling, getattr(analysis.design, part)
        aliased = coordinates.aliased[getattr(coordinates.full.layout, part)]
        ones, terms = rows.nominal[: int(centred)], getattr(analysis.formulas, part).terms
        own = [
            getattr(rows, part)[[j for j in coding.columns_of(t) if not aliased[j]]] for t in terms
        ]
        result = [ones]
        for k, term in enumerate(terms):
            if len(own[k]):
                margins = [
                    own[j] for j in range(k) if self._sources(terms[j]) <= self._sources(term)
                ]
                columns = np.concatenate([ones, *margins, own[k]])
                forward = whiten([columns], rows.weights, centred, True, None).forward
                result.append(forward[-len(own[k]) :] @ columns)
        return np.concatenate(result)

    def _sources(self, term: Term) -> set[str]:
        return {*source_columns(term.variables, self._analysis.design.observations.expressions)}


def _to_internal(standard: Floats, internal: Floats) -> Floats:
    """Regress the standardised columns on a constant and the internal columns, an exact fit."""
    columns = np.vstack([np.ones(internal.shape[1]), internal])
    return np.linalg.lstsq(columns.T, standard.T, rcond=None)[0]
