"""Profile likelihoods, with their confidence limits, and slices of the likelihood."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from operator import itemgetter

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.errors import ClmError, check_count, quote, warn
from clmpy.fitting.problem import MAX_MIXED_PARAMETERS
from clmpy.fitting.profile import Profile, Quantity, Refitter
from clmpy.fitting.starts import interior
from clmpy.inference.estimates import (
    chosen_parameters,
    null_distribution,
    profiled_parameters,
    ranges,
    wald_limits,
)
from clmpy.inference.tests import require_likelihood
from clmpy.likelihood.parameters import ParameterBlock
from clmpy.numerics.arrays import Floats
from clmpy.numerics.normal import critical_value
from clmpy.numerics.objective import Objective
from clmpy.numerics.unlocked import cached_property
from clmpy.report.curves import LikelihoodCurves


def confidence_limits(
    analysis: Analysis, alpha: float, method: str, params: str | Sequence[str] | None
) -> pd.DataFrame:
    """Return Wald or profile limits. On a boundary there is no Wald interval, so it is profiled."""
    choose = profiled_parameters if method == "profile" else chosen_parameters
    fit, chosen = analysis.fit, choose(analysis, params)
    null, names = null_distribution(analysis), analysis.parameters.names
    limits = wald_limits(analysis, null, alpha).T[chosen]
    if method == "profile":
        require_likelihood(analysis, "A profile", "method='wald'")
    can_profile = fit.at_supremum and fit.options.cov_type == "nonrobust"
    roots = np.broadcast_to(null.critical_root(alpha), len(names))
    profiler, failed = Profiler(analysis), []
    for row, j in enumerate(chosen):
        wanted = method == "profile" or (fit.on_boundary[j] and can_profile)
        if wanted and not (fit.aliased[j] or np.isnan(roots[j])):
            if j < fit.full_model.layout.random.start:
                limits[row] = profiler.limits(j, float(roots[j]))
            else:
                limits[row] = profiler.variance_limits(j, alpha)
            if np.isnan(limits[row]).any():
                failed.append(names[j])
    if untested := [names[j] for j in chosen if np.isnan(roots[j])]:
        warn(f"There are no limits for {quote(untested)}: {null.no_test}")
    if failed:
        warn(f"A profile limit of {quote(failed)} is NaN: refits near it did not converge.")
    profiler.warn_if_higher()
    return pd.DataFrame(limits, [names[j] for j in chosen], ["lower", "upper"])


def profile_curves(
    analysis: Analysis, params: str | Sequence[str] | None, alpha: float
) -> LikelihoodCurves:
    """Trace each profile out to the limits for `alpha`, or a way toward an infinite one."""
    require_likelihood(analysis, "A profile", "conf_int()")
    fit, profiler, rows, nulls = analysis.fit, Profiler(analysis), [], {}
    null, z = null_distribution(analysis), critical_value(alpha)
    for j in profiled_parameters(analysis, params):
        if np.isnan(fit.estimates[j]):
            if params is None:
                continue
            name = analysis.parameters.names[j]
            raise ClmError(f"{name!r} has no estimate to profile. See its note in tidy().")
        source = profiler if j < fit.full_model.layout.random.start else profiler.for_variances
        profile, to_reported = source.profile(j)
        nulls[analysis.parameters.names[j]] = own = null.map(itemgetter(j))
        points = profile.curve(float(np.fmax(z, own.critical_root(alpha))))
        largest = source.largest_drop(j)
        centre = to_reported(profile.centre.value)
        drops = {(to_reported(p.value), min(max(p.drop, 0), largest)) for p in points}
        for value, drop in sorted(drops):
            root = math.copysign(math.sqrt(2 * drop), value - centre)
            rows.append((analysis.parameters.names[j], value, fit.loglik - drop, root))
    profiler.warn_if_higher()
    table = pd.DataFrame(rows, columns=["parameter", "value", "llf", "statistic"])
    return LikelihoodCurves(table, fit.loglik, analysis.parameters.infinite_boundary, nulls)


class Profiler:
    """Profiles of one fit. They share an objective, and so its cached conditional modes."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._fit = analysis, analysis.fit
        self._limits: dict[tuple[int, float], list[float]] = {}

    def warn_if_higher(self) -> None:
        """Warn if profiling found a higher likelihood than the fit's."""
        if self._refitter.found_higher:
            warn("Profiling found a higher likelihood, so the fit is a local maximum. Try start=.")

    def limits(self, j: int, z: float) -> list[float]:
        """Return the limits of the reported parameter j at the likelihood root z."""
        if (j, z) not in self._limits:
            if any(self.limits(sd, z)[0] == 0 for sd in self._sds_of(j)):
                self._limits[j, z] = [-1.0, 1.0]  # with no variance, any correlation fits alike
            else:
                profile, to_reported = self.profile(j)
                ends = [to_reported(profile.limit(z, side)) for side in (-1, 1)]
                self._limits[j, z] = ends[:: -1 if to_reported(1) > to_reported(2) else 1]
        return self._limits[j, z]

    def variance_limits(self, j: int, alpha: float) -> list[float]:
        """Return the profile limits of an sd or a correlation."""
        return self.for_variances.limits(j, critical_value(alpha))

    @cached_property
    def for_variances(self) -> "Profiler":
        """The profiles of the adjusted likelihood if there is one, and otherwise these."""
        adjusted = self._fit.for_variances
        return self if adjusted is self._fit else Profiler(replace(self._analysis, fit=adjusted))

    def largest_drop(self, j: int) -> float:
        """Return the largest drop of a correlation's profile: that with one of its sds at zero."""
        profiles = (self.profile(sd)[0] for sd in self._sds_of(j))
        zeros = (profile.at(0.0, profile.centre) for profile in profiles)
        return min((max(point.drop, 0) for point in zeros if point), default=math.inf)

    def profile(self, j: int) -> tuple[Profile, Callable[[float], float]]:
        """Set up the profile of the reported parameter j, with the map from its working scale."""
        fit, layout = self._fit, self._fit.full_model.layout
        if j < layout.thresholds.stop and fit.x.size > MAX_MIXED_PARAMETERS:
            raise ClmError("There are too many thresholds to profile. Name others in params=.")
        for block in fit.full_model.parameters:
            if block.name and block.at.start == j:
                return self._of_transformed(block)
        low, high = (ends[j] for ends in self._ranges)
        if j < layout.scale.stop and not (fit.model.n_scale and j < layout.scale.start):
            gradient = self._gradient(fit.x, j)
            return self.of(lambda x: (float(gradient @ x), gradient), low, high), float

        def measure(x: Floats) -> tuple[float, Floats]:
            return float(fit.to_reported(x)[j]), self._gradient(x, j)

        return self.of(measure, low, high, fit.has_error[j]), float

    def of(
        self,
        measure: Callable[[Floats], tuple[float, Floats]],
        low: float = -math.inf,
        high: float = math.inf,
        is_interior: bool = True,
        x: Floats | None = None,
    ) -> Profile:
        """Set up the profile of a function of the internal parameters, given with its gradient."""
        fit, covariance = self._fit, self._fit.covariance
        x = fit.x if x is None else x
        value, gradient = measure(x if is_interior else interior(fit.model, x))
        length = float(np.linalg.norm(gradient))
        trace: Floats | float = 0.0
        if np.abs(gradient @ covariance.flat).sum() > 1e-4 * length:
            step = max(length, abs(value) / 10)
        elif is_interior and (variance := gradient @ (moves := covariance.times(gradient))) > 0:
            step, trace = min(math.sqrt(variance), 3 * length + abs(value)), moves / variance
        else:
            step = min(length, 1.0 if high < math.inf else math.inf) / 4
        quantity = Quantity(measure, step, low, high)
        return Profile(self._objective, self._refitter, quantity, (x, fit.maximum), trace)

    def _of_transformed(self, block: ParameterBlock) -> tuple[Profile, Callable[[float], float]]:
        """Profile a shape or guessing rate on its internal scale, where a boundary is interior."""
        fit, low = self._fit, 0.0 if block.folded else -math.inf
        entry = next(own.at.start for own in fit.model.parameters if own.name == block.name)
        gradient = np.eye(1, fit.x.size, entry)[0]

        def measure(x: Floats) -> tuple[float, Floats]:
            sign = -1.0 if low == 0 and x[entry] < 0 else 1.0
            return sign * x[entry], sign * gradient

        def to_reported(internal: float) -> float:
            if internal == math.inf and block.role == "guessing":
                return 1.0
            with np.errstate(divide="ignore"):
                return float(block.to_reported(np.float64(internal)))

        return self.of(measure, low, math.inf, fit.has_error[block.at.start]), to_reported

    def _sds_of(self, j: int) -> list[int]:
        full = self._fit.full_model
        (rows, columns), entry = full.cov_entries, j - full.layout.random.start
        if entry < 0 or rows[entry] == columns[entry]:
            return []
        sds = full.layout.random.start + np.flatnonzero(rows == columns)
        return [int(sds[rows[entry]]), int(sds[columns[entry]])]

    def _gradient(self, x: Floats, j: int) -> Floats:
        fit = self._fit
        first = 0 if j < fit.full_model.layout.thresholds.stop else fit.model.layout.location.start
        gradient = np.zeros(x.size)
        gradient[first:] = fit.scaling.jvp(x, np.eye(x.size, x.size - first, -first))[j]
        return np.nan_to_num(gradient)

    @cached_property
    def _objective(self) -> Objective:
        return self._fit.likelihood()

    @cached_property
    def _refitter(self) -> Refitter:
        return Refitter(self._fit)

    @cached_property
    def _ranges(self) -> tuple[Floats, Floats]:
        return ranges(self._analysis)


def slice_table(
    analysis: Analysis, params: str | Sequence[str] | None, width: float, points: int
) -> pd.DataFrame:
    """Move each parameter alone, `width` of its conditional sds to either side."""
    if not (isinstance(width, Real) and 0 < width < math.inf):
        raise ClmError(f"width= must be a positive number, not {width!r}.")
    check_count("points", points, 3)
    fit, rows, (low, high) = analysis.fit, [], ranges(analysis)
    objective, centre = fit.likelihood(), np.nan_to_num(fit.estimates, posinf=1e16)

    def loglik(j: int, value: float) -> float:
        moved = centre.copy()
        moved[j] = value
        try:
            with np.errstate(all="ignore"):
                return float(objective(fit.to_internal(moved)).value) + (fit.loglik - fit.maximum)
        except np.linalg.LinAlgError:  # correlations that no covariance matrix has
            return -math.inf

    for j in profiled_parameters(analysis, params):
        if params is not None and not fit.has_error[j]:
            raise ClmError(
                f"{analysis.parameters.names[j]!r} has no standard error, and so no curvature to "
                "slice by. See its note in tidy(), and try profile()."
            )
        if fit.has_error[j]:
            step = 0.01 * fit.standard_errors[j]
            while math.isinf(
                fall := 2 * fit.loglik - loglik(j, centre[j] - step) - loglik(j, centre[j] + step)
            ):
                step /= 4
            sd = step / math.sqrt(max(fall, 1e-12))
            for u in np.linspace(-width, width, points):
                if low[j] <= (value := centre[j] + u * sd) <= high[j]:
                    name, quadratic = analysis.parameters.names[j], fit.loglik - u * u / 2
                    rows.append((name, value, loglik(j, value), quadratic))
    return pd.DataFrame(rows, columns=["parameter", "value", "llf", "quadratic"])
