"""Weighted averages of predictions, and comparisons of them, by the delta method.

`average_for` takes rows and weights, and returns one cell of `Averages`. All else is a step
on those: `to` chooses the quantity, `compare` or `superiority` the comparison, and `limits` or
`wald_test` the inference. Marginal means and marginal effects differ only in their rows.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np

from clmpy.errors import ClmError, check_choice
from clmpy.fitting.fit import Fit
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats, Indices, Mask
from clmpy.numerics.threads import even_slices, map_batches
from clmpy.numerics.unlocked import cached_property
from clmpy.prediction.outcomes import PROBABILITIES, Outcomes
from clmpy.prediction.predictor import Linearised, LinearPredictor
from clmpy.prediction.probabilities import (
    Distribution,
    band_variance,
    cut_slopes,
    limits,
    on_scale,
    value_range,
)
from clmpy.significance import NullDistribution

COMPARISONS = ("difference", "ratio", "odds_ratio")
_BATCH_CELLS = 60_000  # rows × levels
_PARTIAL_SUMS = 16  # fixed, so that rounding does not depend on the number of threads
_ROUNDING = 1e-12  # of an average of probabilities
_KNOT_SPACING = 0.005  # of the link's interquartile range
_ARRAYS = ("value", "tangents", "by_cut", "design", "invalid", "ends")

Figures = dict[str, Floats]  # (cells, outcomes) arrays, by column of a table


@dataclass(frozen=True)
class Averages:
    """A quantity for each of several cells, with what the delta method needs."""

    at: Linearised
    which: str  # as in `Outcomes`, or "superiority"
    value: Floats  # (cells, outcomes)
    tangents: Floats  # (cells, outcomes, r)
    by_cut: Floats  # (cells, K) derivatives in the levels' own cut-points; after `to`, `cut_slopes`
    design: Floats  # (cells, p): the mean nominal, location and scale columns, where needed
    invalid: Mask  # (cells, 2): some row is not estimable; some row's cut-points cross
    levels: Indices | None = None  # of the cumulative probabilities, if not all
    scores: Any = None  # after `to`: those of the response
    cut_index: Any = None  # after `to`: the cut-points of `by_cut`
    undetermined: Mask | bool = False  # (cells, outcomes) of a comparison
    ends: Floats = field(
        default_factory=lambda: np.empty((1, 0))
    )  # (cells, outcomes, 2): quantiles' limits

    @staticmethod
    def stack(parts: Iterable["Averages"]) -> "Averages":
        """Join the cells of several."""
        parts = list(parts)
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in _ARRAYS
        }
        return replace(parts[0], **arrays)

    def __add__(self, other: "Averages") -> "Averages":
        return replace(self, **{n: getattr(self, n) + getattr(other, n) for n in _ARRAYS})

    def to(self, outcomes: Outcomes) -> "Averages":
        """Convert cumulative probabilities to the outcomes. Anything else is returned as it is."""
        if self.which == "latent" or self.cut_index is not None:
            return self
        which, scores = outcomes.which, outcomes.scores
        value, tangents = (
            on_scale(part, which, scores)[:, outcomes.columns]
            for part in (self.value, self.tangents)
        )
        if which == "mean":
            value += self.value[:, -1:] * scores[-1]
        by_cut, index = cut_slopes(self.at, outcomes, self.by_cut)
        return replace(
            self,
            which=which,
            value=value,
            tangents=tangents,
            by_cut=by_cut,
            scores=scores,
            cut_index=index,
        )

    def interpolate(self) -> "Averages":
        """Extend the cumulative probabilities at `spline_levels` to all levels, by cubic splines.

        The average of F(θ - x′β) is a smooth function of the cut-point θ, as are its derivatives.
        """
        if self.levels is None:
            return self
        from scipy.interpolate import CubicSpline  # on use: importing it slows every start

        at, n_cuts = self.at, self.at.cuts.value.shape[1]
        cut = (at.cut_index - 1).clip(0, n_cuts - 1)
        theta, of_theta, knots = at.cuts.value[0, cut], at.cuts.tangents[0, cut], self.levels[:-1]

        def spline(known: Floats) -> Floats:
            result = CubicSpline(theta[knots], known[:, :-1], axis=1)(theta)
            result[:, at.cut_index == 0], result[:, at.cut_index > n_cuts] = 0, known[:, -1:]
            return result

        by_cut = spline(self.by_cut)
        at_fixed_theta = self.tangents - self.by_cut[..., None] * of_theta[self.levels]
        tangents = spline(at_fixed_theta) + by_cut[..., None] * of_theta
        value = spline(self.value)
        return replace(self, value=value, tangents=tangents, by_cut=by_cut, levels=None)

    def combine(self, matrix: Floats) -> "Averages":
        """Return linear combinations, within each run of as many cells as `matrix` has columns."""
        return replace(self, **{name: _blockwise(matrix, getattr(self, name)) for name in _ARRAYS})

    def compare(self, matrix: Floats, comparison: str = "difference") -> "Averages":
        """Return contrasts of the cells, and mark those that depend on a separated parameter.

        A ratio or an odds ratio is a contrast of logs or logits. It stays on that scale, on which
        it is tested and pooled; `exponentiated` turns its figures back.
        """
        check_comparison(self.which, comparison, self.scores)
        cells, at_end = (self, None) if comparison == "difference" else self._logs(comparison)
        at, contrasts = self.at, cells.combine(matrix)
        unit = at.unit if self.which == "latent" else 1
        contrasts.tangents[np.abs(contrasts.tangents).sum(axis=-1) < 1e-12 * unit] = 0  # rounding
        if self.which == "latent":  # a contrast may be estimable though its cells are not
            invalid = np.column_stack([~contrasts._estimable(), contrasts.invalid[:, 1]])
            return replace(contrasts, invalid=invalid)
        unknown = np.zeros(contrasts.value.shape, dtype=bool)
        if at_end is not None:
            unknown |= _blockwise(matrix, at_end)
            contrasts.value[unknown] = np.nan
        if self.which == "quantile":  # with fewer levels in its interval, it is far from normal
            places = np.sort(self.scores).searchsorted(self.ends)
            unknown |= _blockwise(matrix, np.ptp(places, axis=-1) < 2)
        if at.n_flat:  # A probability at 0 or 1 has no tangents, yet is not known for certain.
            unknown |= _blockwise(matrix, np.isnan(self._limits(1.0)[0]))
            unknown |= contrasts._on_flat_direction()
        return replace(contrasts, undetermined=unknown)

    def _logs(self, comparison: str) -> tuple["Averages", Mask]:
        """Return the logs or the logits, and mark those that are infinite, which are left at 0."""
        odds = comparison == "odds_ratio"
        at_end = (self.value <= 0) | (odds & (self.value > 1 - 1e-13))
        value = np.where(at_end, 0.5 if odds else 1, self.value)
        rest = 1 - value if odds else 1
        slope = (~at_end / (value * rest))[..., None]
        tangents, by_cut = self.tangents * slope, self.by_cut * slope
        return replace(self, value=np.log(value / rest), tangents=tangents, by_cut=by_cut), at_end

    def superiority(self, comparison: str = "difference") -> "Averages":
        """Return P(A > B) + P(A = B) / 2 from the cumulative probabilities of two cells.

        Its odds ratio is the win odds, on the log scale as in `compare`.
        """
        check_comparison("superiority", comparison, None)
        probabilities = np.diff(self.value, prepend=0)
        first, second = self.value - probabilities / 2  # ridits
        gradient = np.pad([-np.diff(second), np.diff(first)], [(0, 0), (0, 1)])
        mean_ranks = self.to(Outcomes("mean", np.arange(float(first.size))))
        chance = replace(
            mean_ranks.compare(np.array([[1.0, -1.0]])),
            which="superiority",
            value=np.array([[probabilities[0] @ second]]),
            tangents=np.tensordot(gradient, self.tangents, 2)[None, None],
            by_cut=(gradient * self.by_cut).sum(axis=0)[None, None],
        )
        if comparison == "difference":
            return chance
        log_odds, at_end = chance._logs(comparison)
        value = np.where(at_end, np.nan, log_odds.value)
        return replace(log_odds, value=value, undetermined=chance.undetermined | at_end)

    @cached_property
    def null(self) -> NullDistribution:
        """The (cells, outcomes) null distributions."""
        return self.at.null_distribution(self.tangents, self._band() if self.at.band else None)

    def limits(self, alpha: float) -> Figures:
        """Return estimates, standard errors and limits that stay in the quantity's range."""
        error, lower, upper = self._limits(self.null.critical(alpha))
        figures = {"estimate": self.value, "std_error": error, **self.null.columns()}
        return figures | {"lower": lower, "upper": upper}

    def _limits(self, z: Floats | float) -> Floats:
        if self.which == "quantile":
            error = np.sqrt(self.at.variance(self.tangents) + self._band())
            lower, upper = np.where(np.isnan(z), np.nan, self.ends.transpose(2, 0, 1))
            return np.array([np.where((error == 0) & (lower < upper), np.nan, error), lower, upper])
        value = self.value
        if self.at.n_flat and self.which != "latent":  # rounding must not hide a separated cell
            low, high = value_range(self.which, self.scores)
            near = np.abs([value - low, value - high]) < _ROUNDING * (high - low)
            value = np.select([*near], [low, high], value)
        found = limits(self.at, self.which, self.scores, value, self.tangents, self._band(), z)
        return np.where(self.undetermined, np.nan, found)

    def wald_test(self, null: float = 0.0) -> Figures:
        """Return estimates, standard errors, Wald statistics and two-sided p-values."""
        at, error = self.at, np.sqrt(self.at.variance(self.tangents) + self._band())
        size = (np.fmax.reduce(np.abs(self.value), axis=1) + error.max(axis=1))[:, None]
        flat = at.undetermined(self.tangents, at.unit if self.which == "latent" else size)
        error[flat | self.undetermined | self.invalid.any(axis=1, keepdims=True)] = np.nan
        z = (self.value - null) / np.where(error > 0, error, np.nan)
        figures = {"estimate": self.value, "std_error": error, "statistic": z}
        return figures | self.null.columns() | {"p_value": self.null.two_sided(z)}

    def annotate(self, figures: Mapping[str, Floats]) -> Figures:
        """Blank the figures of invalid cells, and add a `note` that explains each missing one."""
        coarse = self.which == "quantile" and not self.at.n_flat
        reasons = {
            "not estimable": self.invalid[:, :1],
            "thresholds cross": self.invalid[:, 1:],
            "too few distinct values" if coarse else "undetermined": np.isnan(figures["std_error"]),
            "fixed by the model": np.isnan(figures.get("statistic", 0.0)),
        }
        invalid = self.invalid.any(axis=1, keepdims=True)
        columns = {name: np.where(invalid, np.nan, array) for name, array in figures.items()}
        return columns | {"note": self.null.noted(np.select([*reasons.values()], [*reasons], ""))}

    def _band(self) -> Floats | float:
        return (
            0.0 if self.which == "latent" else band_variance(self.at, self.by_cut, self.cut_index)
        )

    def _design_parts(self) -> list[Floats]:
        sizes = len(self.at.cuts.value), len(self.at.location.value)
        return np.split(self.design, np.cumsum(sizes), axis=1)

    def _estimable(self) -> Mask:
        fit, (nominal, location, _) = self.at.fit, self._design_parts()
        rows = fit.example_rows
        known = rows.take(np.full(len(self.value), rows.weights.argmax()))
        return fit.estimable(replace(known, nominal=nominal.T, location=location.T))

    def _on_flat_direction(self) -> Any:
        """Mark the outcomes of contrasts whose location, scale or cut-points are undetermined."""
        at, (nominal, location, scale) = self.at, self._design_parts()
        shift = np.tensordot(nominal, at.cuts.tangents[..., -at.n_flat :], 1)
        shift -= (location @ at.location.tangents[:, -at.n_flat :])[:, None]
        cuts = np.pad(at.undetermined(shift, at.unit), [(0, 0), (1, 1)])[:, self.cut_index[0]]
        return cuts.any(axis=-1) | at.undetermined(scale @ at.scale.tangents, 1.0)[:, None]


def can_compare(which: str, comparison: str, scores: Any) -> bool:
    """Return whether a quantity has this kind of comparison."""
    if comparison == "difference" or which in PROBABILITIES:
        return True
    if comparison == "odds_ratio":
        return which == "superiority"
    return which in ("mean", "quantile") and scores.min() >= 0


def check_comparison(which: str, comparison: str, scores: Any) -> None:
    """Refuse a comparison that a quantity does not have."""
    check_choice("comparison", comparison, COMPARISONS)
    if not can_compare(which, comparison, scores):
        advice = {
            "latent": "For the model's own odds ratio, use contrasts(exponentiate=True) of "
            "marginal_means(); for that of the averages, which='exceedance'.",
            "superiority": "For the win odds, use comparison='odds_ratio'.",
        }.get(which, "Odds need a probability, and a ratio needs scores that are not negative.")
        raise ClmError(f"which={which!r} has no comparison={comparison!r}. {advice}")


def in_range(figures: Figures, quantity: Averages, matrix: Floats) -> Figures:
    """Cut the Wald limits of contrasts off at the least and greatest values they can take."""
    if quantity.which == "latent":
        return figures
    ends = (0, 1) if quantity.which in PROBABILITIES else np.sort(quantity.scores)[[0, -1]]
    extremes = np.sort(np.multiply.outer(ends, matrix), axis=0).sum(axis=-1)
    low, high = np.tile(extremes, len(figures["lower"]) // len(matrix))[..., None]
    return figures | {end: figures[end].clip(low, high) for end in ("lower", "upper")}


def exponentiated(figures: Figures) -> Figures:
    """Turn the figures of log ratios into those of ratios. The test stays that of the log."""
    with np.errstate(over="ignore"):
        ratios = {name: np.exp(figures[name]) for name in ("estimate", "lower", "upper")}
    return figures | ratios | {"std_error": figures["std_error"] * ratios["estimate"]}


def average_for(
    predictor: LinearPredictor,
    rows_in: Callable[[slice], Rows],
    weights: Floats,
    outcomes: Outcomes,
    alpha: float,
) -> Averages:
    """Return the quantiles of the rows' average distribution, or else what `to` needs."""
    if outcomes.which != "quantile":
        return average(predictor, rows_in, weights, outcomes.which == "latent", outcomes.levels)
    at, scores = predictor.at, outcomes.scores

    def cumulative(levels: Indices) -> Averages:
        needed, columns = np.unique(levels.ravel(), return_inverse=True)
        own = Outcomes("cumprob", scores, [], np.append(needed, scores.size - 1), columns)
        return average(predictor, rows_in, weights, levels=own.levels).to(own)

    def figures(levels: Indices) -> Floats:
        found = cumulative(levels).limits(alpha)
        columns = np.stack([found[name] for name in ("estimate", "lower", "upper")], axis=-1)
        return columns.reshape(*levels.shape, 3)

    levels = outcomes.quantile_limits(figures, 1)
    values, cuts = scores[levels], outcomes.cut_above(levels[..., :1], at.fit.placed_levels)
    there = cumulative(cuts)
    # The two intervals' widths give the quantile's slope in the probability.
    width = 2 * there.null.critical(alpha) * there.limits(alpha)["std_error"]
    slope = np.divide(
        -outcomes.interval_width(levels), width, out=0 * values[..., 0], where=width > 0
    )
    slope *= -1 if outcomes.falling else 1
    by_cut = np.zeros((*slope.shape, scores.size))
    np.put_along_axis(by_cut, cuts, there.by_cut[..., :1], axis=-1)
    return replace(
        there,
        which="quantile",
        value=values[..., 0],
        tangents=there.tangents * slope[..., None],
        by_cut=by_cut * slope[..., None],
        cut_index=at.cut_index[None, None],
        ends=values[..., 1:],
    )


def average(
    predictor: LinearPredictor,
    rows_in: Callable[[slice], Rows],
    weights: Floats,
    latent: bool = False,
    levels: Indices | None = None,
) -> Averages:
    """Return the weighted sum of the cumulative probabilities, or the latent values, of rows.

    The rows are built and summed in batches, so memory does not grow with their number.
    """
    at = predictor.at

    def total(part: slice) -> Averages:
        rows, w = rows_in(part), weights[part]
        location, counted = predictor(rows), w > 0
        invalid = np.array([[not at.estimable(rows)[counted].all(), False]])
        design = np.empty((1, 0))
        if latent or at.n_flat:
            design = np.concatenate([rows.nominal @ w, rows.location @ w, rows.scale @ w])[None]
        if latent:
            value = np.array([[w @ location.mean]])
            tangents = location.tangents.summed(w[None, None])
            return Averages(at, "latent", value, tangents, 0 * value, design, invalid)
        distribution = Distribution(at, rows, location, levels)
        invalid[0, 1] = distribution.crossed[counted].any()
        value, tangents, by_cut = (part[None] for part in distribution.total(w))
        return Averages(at, "cumprob", value, tangents, by_cut, design, invalid, levels)

    # Each batch returns levels × r tangents, which a few rows would not repay.
    width = 1 if latent else (at.cut_index if levels is None else levels).size
    size = max(_BATCH_CELLS // width, 8, at.n_directions // 4)
    batches = even_slices(weights.size, size)
    shares = [batches[k::_PARTIAL_SUMS] for k in range(min(len(batches), _PARTIAL_SUMS))]
    sums = map_batches(lambda own: reduce(Averages.__add__, map(total, own)), shares, at.threads)
    return reduce(Averages.__add__, sums)


def spline_levels(at: Linearised) -> Indices | None:
    """Return levels, and the last, from which the rest can be interpolated, if that saves work.

    It needs one set of cut-points and no scale terms. A cut-point is skipped only where another
    is very near, so the error of the probabilities is below about 1e-9.
    """
    if at.band is None:
        return None
    theta = at.cuts.value[0]
    step = _KNOT_SPACING * np.ptp(at.fit.link.ppf([0.25, 0.75]))
    bins = np.floor((theta - theta[0]) / step)
    cuts = np.union1d(np.unique(bins, return_index=True)[1], [theta.size - 1])
    levels = np.append(at.cut_index.searchsorted(cuts + 1), at.cut_index.size - 1)
    return levels if 4 <= cuts.size < theta.size / 2 else None


def convergence_notes(fit: Fit) -> list[str]:
    """Return what a table must say about a fit that is not a proper maximum."""
    if not fit.at_supremum:
        return ["The fit did NOT CONVERGE."]
    if not fit.converged:
        return ["Some parameters are infinite or undetermined; see convergence()."]
    return []


def _blockwise(matrix: Floats, array: Any) -> Any:
    """Multiply each run of cells by `matrix`. For a mask, mark the products of a marked cell."""
    count, size = len(array) // matrix.shape[1], matrix.shape[1]
    blocks = array.reshape(count, size, array[0].size)
    product = (matrix != 0 if array.dtype == bool else matrix) @ blocks
    return product.reshape(count * len(matrix), *array.shape[1:])
