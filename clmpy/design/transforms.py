"""Stateful transforms: they estimate their constants from the weighted rows of the fit.

A row of weight w counts as w rows, so a table of counts and the rows it counts agree.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import patsy

from clmpy.design.limits import check_width
from clmpy.design.patsy_internals import Picklable
from clmpy.errors import ClmError
from clmpy.numerics.arrays import Floats

MAX_REPEATED_ROWS = 10_000_000

T = TypeVar("T")


class NotFittedError(ClmError):
    """A transform needs constants that were never estimated."""


@dataclass(frozen=True)
class State:
    """The constants of one call in a formula. `weights` are given only while they are estimated."""

    constants: dict[str, Any]
    weights: Floats | None

    def learn(self, name: str, x: Any, estimate: Callable[[Any, Floats], T]) -> T:
        """Return ``estimate(x, weights)`` as it was on the fit's rows of positive weight."""
        if self.weights is None:
            if name not in self.constants:
                raise NotFittedError
        elif name in self.constants:
            raise ClmError("a transform cannot be used in a loop. Compute it as a column first")
        else:
            weights = self._weights_of(x, self.weights)
            self.constants[name] = estimate(np.asarray(x)[weights > 0], weights[weights > 0])
        return self.constants[name]

    @staticmethod
    def _weights_of(x: Any, weights: Floats) -> Floats:
        if np.shape(x)[:1] == weights.shape:
            return weights
        if isinstance(x, pd.Series):  # a subset, such as x[f == 'a']
            return weights.take(x.index)
        return np.ones(len(x))


def stateful(function: T) -> T:
    """Mark a function whose first argument is its `State`."""
    function.stateful = True  # type: ignore[attr-defined]
    return function


def frequencies(weights: Floats) -> Floats:
    """Return integer weights unchanged, and scale fractional weights to mean 1."""
    return weights * (np.count_nonzero(weights) / weights.sum()) if (weights % 1).any() else weights


def _weighted_sum(x: Floats, weights: Floats) -> Any:
    # Not BLAS, whose threads would go on spinning on the cores that the fit needs next.
    return np.einsum("i,i...", weights, x)


def _numbers(x: Any) -> Any:
    """Return floats, as a Series if `x` is one."""
    dtype = getattr(x, "dtype", None)
    if isinstance(dtype, pd.CategoricalDtype) and dtype.categories.dtype.kind == "O":
        raise ClmError("it needs numbers, and not a factor")
    return x.astype(float) if isinstance(x, pd.Series) else np.asarray(x, dtype=float)


def _vector(x: Any) -> Floats:
    values = np.asarray(_numbers(x))
    if values.shape[1:] not in [(), (1,)]:
        raise ClmError("it takes a single column")
    if not np.isfinite(values).all():
        raise ClmError("its argument is undefined or infinite in some rows")
    return values.reshape(-1)


def _count(name: str, value: Any, least: int, n: int) -> int:
    """Check a degree or a number of columns."""
    if not isinstance(value, Real) or value % 1 or value < least:
        raise ClmError(f"{name} must be a whole number, {least} or more")
    check_width("it", int(value), n, "Ask for fewer")  # type: ignore[call-overload]
    return int(value)  # type: ignore[call-overload]


def _mean(x: Floats, weights: Floats) -> Any:
    return _weighted_sum(x, weights) / weights.sum()


def _variance(x: Floats, weights: Floats, ddof: float = 1, origin: Any = None) -> Any:
    deviations = x - (_mean(x, weights) if origin is None else origin)
    return _weighted_sum(deviations**2, weights) / (weights.sum() - ddof)


def _order_statistics(x: Floats, weights: Floats, ranks: Any) -> Any:
    """Interpolate the sorted, repeated rows at ranks that count from 0."""
    order = x.argsort()
    ends, below = weights[order].cumsum()[:-1], np.floor(ranks)
    low, high = (x[order[ends.searchsorted(k + 1e-6, "right")]] for k in (below, below + 1))
    return low + (ranks - below) * (high - low)


def _quantile(x: Floats, weights: Floats, probabilities: Any) -> Any:
    """Return Hyndman and Fan's type 7, the default of R and NumPy."""
    return _order_statistics(x, weights, (weights.sum() - 1) * np.asarray(probabilities))


def value_range(x: Floats, _: Floats) -> tuple[float, float]:
    """Return the smallest and largest value."""
    return x.min(), x.max()


@stateful
def mean(state: State, x: Any, *, na_rm: bool = True) -> Any:
    """``mean(x)``. Incomplete rows are dropped beforehand, so ``na.rm`` changes nothing."""
    return state.learn("mean", _numbers(x), _mean)


@stateful
def var(state: State, x: Any, *, na_rm: bool = True) -> Any:
    """``var(x)``, with the divisor n - 1."""
    return state.learn("variance", _numbers(x), _variance)


@stateful
def sd(state: State, x: Any, na_rm: bool = True) -> Any:
    """``sd(x)``, with the divisor n - 1."""
    return np.sqrt(var(state, x))


@stateful
def quantile(state: State, x: Any, probs: Any = (0, 0.25, 0.5, 0.75, 1), na_rm: bool = True) -> Any:
    """``quantile(x, probs)``."""
    if not 0 <= np.min(probs) <= np.max(probs) <= 1:
        raise ClmError("probs= must be between 0 and 1")
    return state.learn("quantile", _numbers(x), lambda x, w: _quantile(x, w, probs))


@stateful
def median(state: State, x: Any, na_rm: bool = True) -> Any:
    """``median(x)``."""
    return quantile(state, x, 0.5)


@stateful
def center(state: State, x: Any) -> Any:
    """``center(x)``: subtract the mean."""
    return _numbers(x) - mean(state, x)


@stateful
def standardize(
    state: State, x: Any, center: bool = True, rescale: bool = True, ddof: float = 0
) -> Any:
    """``standardize(x)``: subtract the mean and divide by the standard deviation, as in patsy."""
    if not all(flag in (True, False) for flag in (center, rescale)):
        raise ClmError("center= and rescale= are true or false. For numbers, use scale()")
    x = _numbers(x)
    variance = state.learn("variance", x, lambda x, w: _variance(x, w, ddof)) if rescale else 1
    return (x - (mean(state, x) if center else 0)) / np.sqrt(variance)


@stateful
def scale(state: State, x: Any, center: Any = None, scale: Any = None, **options: Any) -> Any:
    """R's ``scale(x, center, scale)``. With neither argument, it is `standardize`."""
    if scale is None and (center is None or options):
        return standardize(state, x, center is None or center, **options)
    if options:
        raise ClmError(f"{next(iter(options))}= cannot be given with scale=")
    x = _numbers(x)
    if center is None or isinstance(center, bool):
        center = 0 if center is False else mean(state, x)
    if scale is None or scale is True:  # about the centre, even if that is not the mean
        scale = state.learn("variance", x, lambda x, w: _variance(x, w, origin=center)) ** 0.5
    return (x - center) / (1 if scale is False else scale)


@stateful
def poly(state: State, x: Any, *more: Any, degree: Any = 1, raw: bool = False) -> Floats:
    """``poly(x, degree, raw=)``: polynomials orthonormal over the fit's rows, or powers."""
    if more[1:] or (more and np.ndim(more[0])):
        raise ClmError("it takes one variable and a degree, as in poly(x, 2, raw=TRUE)")
    x = _vector(x)
    degree = _count("the degree", more[0] if more else degree, 1, x.size)
    if raw:
        return x[:, None] ** np.arange(1, degree + 1)
    centres, norms = state.learn("recurrence", x, lambda x, w: _recurrence(x, w, degree))
    columns = [np.zeros(x.size), np.full(x.size, 1 / norms[0])]
    for k, centre in enumerate(centres):
        columns.append(((x - centre) * columns[-1] - norms[k] * columns[-2]) / norms[k + 1])
    return np.column_stack(columns[2:])


def _recurrence(x: Floats, weights: Floats, degree: int) -> tuple[list[float], list[float]]:
    """Return the three-term recurrence of the orthonormal polynomials (Stieltjes' procedure)."""
    if degree >= np.unique(x).size:
        raise ClmError("the degree must be below the number of distinct values")
    centres, norms = [], [weights.sum() ** 0.5]
    before, last = np.zeros(x.size), np.full(x.size, 1 / norms[0])
    for _ in range(degree):
        centres.append(_weighted_sum(x * last**2, weights))
        following = (x - centres[-1]) * last - norms[-1] * before
        norms.append(_weighted_sum(following**2, weights) ** 0.5)
        before, last = last, following / norms[-1]
    return centres, norms


def _boundary(state: State, x: Floats, lower: Any, upper: Any) -> tuple[float, float]:
    """Return the boundary knots. They default to the range."""
    if lower is None or upper is None:
        low, high = state.learn("range", x, value_range)
        lower, upper = low if lower is None else lower, high if upper is None else upper
    if not lower < upper:
        raise ClmError("its lower boundary knot must be below its upper one")
    return lower, upper


def _pair(boundary_knots: Any) -> list[Any]:
    if boundary_knots is not None and np.shape(boundary_knots) != (2,):
        raise ClmError("Boundary.knots= must be two numbers")
    return [None, None] if boundary_knots is None else sorted(boundary_knots)


def _interior_knots(
    state: State, x: Floats, knots: Any, df: Any, without_knots: int, bounds: tuple[float, float]
) -> Floats:
    """Check the given knots, or place enough for `df` columns at equally spaced quantiles."""
    lower, upper = bounds
    size = 0 if df is None else _count("df", df, without_knots, x.size) - without_knots

    def quantiles(x: Floats, weights: Floats) -> Floats:
        inside = (lower <= x) & (x <= upper)
        if not inside.any():
            raise ClmError("no value lies between its boundary knots")
        found = _quantile(x[inside], weights[inside], np.arange(1, size + 1) / (size + 1))
        for bound in bounds:  # as in R, a knot on the boundary moves 1/8 of the way to the next
            if (others := found[found != bound]).size:
                found[found == bound] += (others[np.abs(others - bound).argmin()] - bound) / 8
        return found

    if knots is None:
        return state.learn("knots", x, quantiles) if size else np.empty(0)
    given = np.sort(_vector(knots))
    if df is not None and given.size != size:
        raise ClmError(f"df={df} needs {size} knots, but {given.size} are given. Leave df= out")
    if ((given < lower) | (given > upper)).any():
        raise ClmError(f"knots= must lie between the boundary knots, {lower:g} and {upper:g}")
    check_width("it", given.size + without_knots, x.size, "Ask for fewer")
    return given


def _b_splines(knots: Floats, bounds: tuple[float, float], degree: int, intercept: bool) -> Any:
    """Return the basis as a function of x and of the order of the derivative."""
    from scipy.interpolate import BSpline  # slow to import

    sequence = np.sort(np.concatenate([np.repeat(bounds, degree + 1), knots]))
    return BSpline(sequence, np.eye(knots.size + degree + 1)[:, int(not intercept) :], degree)


@stateful
def bs(
    state: State,
    x: Any,
    df: Any = None,
    knots: Any = None,
    degree: Any = 3,
    include_intercept: bool = False,
    lower_bound: Any = None,
    upper_bound: Any = None,
    *,
    intercept: bool = False,
    Boundary_knots: Any = None,
) -> Any:
    """``bs(x, df, knots, degree, intercept, Boundary.knots)``: B-splines, also by patsy's names."""
    if Boundary_knots is not None or np.ndim(lower_bound):
        lower_bound, upper_bound = _pair(lower_bound if Boundary_knots is None else Boundary_knots)
    x, intercept = _vector(x), bool(intercept or include_intercept)
    degree = _count("degree", degree, 0, x.size)
    low, high = bounds = _boundary(state, x, lower_bound, upper_bound)
    if state.weights is not None:  # rows of zero weight may lie outside, and must stay computable
        unweighted = x[state.weights == 0]
        state.constants["domain"] = unweighted.min(initial=low), unweighted.max(initial=high)
    low, high = state.constants.get("domain", bounds)
    if x.min() < low or x.max() > high:
        raise ClmError(
            "some values are outside the range of the fit. Widen it with Boundary.knots=, or use "
            "ns(), which continues in a straight line"
        )
    knots = _interior_knots(state, x, knots, df, degree + intercept, bounds)
    return _b_splines(knots, bounds, degree, intercept)(x)


@stateful
def ns(
    state: State,
    x: Any,
    df: Any = None,
    knots: Any = None,
    intercept: bool = False,
    Boundary_knots: Any = None,
) -> Any:
    """``ns(x, df, knots, intercept, Boundary.knots)``: natural cubic splines, in R's basis."""
    x = _vector(x)
    bounds = _boundary(state, x, *_pair(Boundary_knots))
    knots = _interior_knots(state, x, knots, df, 1 + bool(intercept), bounds)
    if np.isin(knots, bounds).any():
        raise ClmError("a knot falls on the boundary. Give knots= inside the range of the values")
    basis, inside = _b_splines(knots, bounds, 3, intercept), x.clip(*bounds)
    # The combinations whose second derivative is zero at both boundary knots.
    null_space = np.linalg.qr(basis(bounds, 2).T, mode="complete")[0][:, 2:]
    return (basis(inside) + (x - inside)[:, None] * basis(inside, 1)) @ null_space


@stateful
def rcs(state: State, x: Any, parms: Any = 5) -> Floats:
    """``rcs(x, parms)``: a restricted cubic spline with a number of knots, or the knots, as in rms.

    The first column is x. The others are Harrell's (2015, section 2.4.5) truncated powers.
    """
    x = _vector(x)
    if np.size(parms) == 1:
        size = _count("the number of knots", np.ravel(parms)[0], 3, x.size)
        parms = state.learn("knots", x, lambda x, w: _harrell_knots(x, w, size))
    knots = np.unique(_vector(parms))
    if knots.size < 3:
        raise ClmError("it needs 3 distinct knots. Give them, as in rcs(x, c(1, 2, 4)), or use C()")
    check_width("it", knots.size, x.size, "Ask for fewer")
    cubes = np.maximum(x[:, None] - knots, 0) ** 3
    share = (knots[-1] - knots[:-2]) / (knots[-1] - knots[-2])
    nonlinear = cubes[:, :-2] - share * cubes[:, [-2]] + (share - 1) * cubes[:, [-1]]
    return np.column_stack([x, nonlinear / (knots[-1] - knots[0]) ** 2])


def _harrell_knots(x: Floats, weights: Floats, size: int) -> Any:
    """Return rms's default knots: equally spaced quantiles, with rules for ties and few rows."""
    values, codes = np.unique(x, return_inverse=True)
    counts = np.bincount(codes, weights)
    if values.size <= size + 2:
        return values[1:-1]
    outer = 0.1 if size == 3 else 0.05 if size <= 6 else 0.025
    tied = counts / counts.sum() >= 0.05
    # If only an extreme value is heavily tied, its neighbour is a knot, and both are set aside.
    first, last = (bool(tied[end] and not tied[1:-1].any()) for end in (0, -1))
    fixed, rest = values[[1] * first + [-2] * last], slice(2 * first, values.size - 2 * last)
    values, counts, size = values[rest], counts[rest], size - fixed.size
    lowest = 0.5 if size <= 2 else outer
    knots = _quantile(values, counts, np.linspace(lowest, 1 - outer, size))
    if size > 1 and counts.sum() < 100:  # the outer knots are the fifth value from each end
        low, high = _order_statistics(values, counts, np.array([4, counts.sum() - 5]))
        knots[0], knots[-1] = knots[0] if first else low, knots[-1] if last else high
    return np.concatenate([fixed, knots])


def _regression_spline(
    basis: Any,
    state: State,
    x: Any,
    df: Any = None,
    knots: Any = None,
    lower_bound: Any = None,
    upper_bound: Any = None,
    constraints: Any = None,
) -> Any:
    """Evaluate patsy's `cr` or `cc`. Their knots are quantiles of the distinct values."""
    x = _vector(x)
    lower, upper = _boundary(state, x, lower_bound, upper_bound)
    if knots is None:
        n_constraints = 0 if constraints is None else len(np.atleast_2d(constraints))
        without_knots = 2 - n_constraints - (basis is patsy.cc)
        size = _count("df", df, max(1, without_knots), x.size) - without_knots
        shares = np.arange(1, size + 1) / (size + 1)
        knots = state.learn(
            "knots", x, lambda x, _: np.quantile(np.unique(x[(lower <= x) & (x <= upper)]), shares)
        )
    if isinstance(constraints, str) and constraints == "center":
        constraints = mean(state, basis(x, None, knots, lower, upper))
    return basis(x, df, knots, lower, upper, constraints)


@stateful
def cr(state: State, *args: Any, **kwargs: Any) -> Any:
    """``cr(x, df, knots, lower_bound, upper_bound, constraints)``: a cubic regression spline."""
    return _regression_spline(patsy.cr, state, *args, **kwargs)


@stateful
def cc(state: State, *args: Any, **kwargs: Any) -> Any:
    """``cc(x, ...)``: the cyclic form of `cr`."""
    return _regression_spline(patsy.cc, state, *args, **kwargs)


@stateful
def te(state: State, *bases: Any, constraints: Any = None) -> Any:
    """``te(basis, ..., constraints=)``: the tensor product of bases."""
    width = math.prod(math.prod(np.shape(basis)[1:]) for basis in bases)
    check_width("it", width, len(bases[0]), "Ask for fewer")
    if isinstance(constraints, str) and constraints == "center":
        constraints = mean(state, patsy.te(*bases))
    return patsy.te(*bases, constraints=constraints)


@dataclass(frozen=True)
class PatsyTransform:
    """The caller's own `patsy.stateful_transform`. It takes no weights, so rows are repeated."""

    transform: type
    stateful = True

    def __call__(self, state: State, *args: Any, **kwargs: Any) -> Any:
        """Apply the transform."""
        n = 0 if state.weights is None else state.weights.size

        def memorized(rows: Any, weights: Floats) -> Picklable:
            if (weights % 1).any() or weights.sum() > max(n, MAX_REPEATED_ROWS):
                raise ClmError("it cannot take these weights. Compute it as a column first")
            rows = rows.repeat(weights.astype(np.int64))

            def repeated(value: Any) -> Any:
                by_row = isinstance(value, pd.Series | pd.DataFrame | np.ndarray)
                return value.take(rows, axis=0) if by_row and value.shape[:1] == (n,) else value

            fitted = self.transform()
            fitted.memorize_chunk(*map(repeated, args), **{k: repeated(kwargs[k]) for k in kwargs})
            fitted.memorize_finish()
            return Picklable(fitted)

        fitted = state.learn("transform", np.arange(n), memorized)
        return fitted.restored().transform(*args, **kwargs)
