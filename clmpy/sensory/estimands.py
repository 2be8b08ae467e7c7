"""Estimands such as d-prime, with their confidence limits and tests.

`NormalMultinomial` is the likelihood of the models that are not regular CLMs: the folded
normal, and 2-AC counts with empty cells.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from clmpy.fitting.profile import Profile, Quantity
from clmpy.links import Probit
from clmpy.links.base import NO_LIFT
from clmpy.numerics.arrays import Floats
from clmpy.numerics.newton import OptimizeResult, OptimizerOptions, maximize
from clmpy.numerics.objective import Evaluation, Objective, impossible
from clmpy.numerics.unlocked import cached_property
from clmpy.significance import ASYMPTOTIC, NullDistribution

ROOT_2 = math.sqrt(2)  # the sd of the difference between two percepts
NORMAL = Probit()
_MAX_REFITS = 12
_OPTIONS = OptimizerOptions(tolerance=1e-14, max_iterations=200)
_UNDERFLOW = 1e-250


class Scale(NamedTuple):
    """The map from a quantity's working scale to its reported scale, and its derivative."""

    report: Callable[[float], float] = float
    slope: Callable[[float], float] = lambda _value: 1.0
    low: float = -math.inf  # on the working scale


def _exp(value: float) -> float:
    return math.inf if value > 700 else math.exp(value)


IDENTITY, POSITIVE, LOG = Scale(), Scale(low=0.0), Scale(_exp, _exp)
PROBIT = Scale(lambda z: math.erfc(-z / ROOT_2) / 2, lambda z: float(NORMAL.pdf(z)))


@dataclass(frozen=True)
class Estimand:
    """A value and its standard error on the working scale. The note explains any NaN.

    `null` is what the result's table tests it against, if anything. `adjusted` is the same
    quantity under the adjusted likelihood, from which an sd takes its limits.
    """

    value: float
    error: float = math.nan
    profiler: Callable[[], Profile] | None = None
    scale: Scale = IDENTITY
    null: float | None = None
    note: str = ""
    distribution: NullDistribution = ASYMPTOTIC
    adjusted: "Estimand | None" = None

    @property
    def estimate(self) -> float:
        """The value, as reported."""
        return self.scale.report(self.value)

    @property
    def std_error(self) -> float:
        """The standard error, as reported."""
        return self.error * self.scale.slope(self.value) if self.error > 0 else math.nan

    def limits(self, alpha: float, method: str) -> list[float]:
        """Return limits on the reported scale. Without a standard error, they are profiled."""
        null, profiled = self.distribution, self._profiled(method)
        if self.adjusted:
            return self.adjusted.limits(alpha, "profile" if profiled else method)
        if math.isnan(z := float(null.critical_root(alpha) if profiled else null.critical(alpha))):
            return [z, z]
        if profiled:
            ends = [
                self.value if self.value == side * math.inf else self._profile.limit(z, side)
                for side in (-1, 1)
            ]
        elif math.isnan(self.value):
            ends = [self.scale.low, math.inf]
        elif self.scale.low == 0 and self.error > 0:
            ends = [self.value * _exp(side * z * self.error / self.value) for side in (-1, 1)]
        else:
            ends = [self.value + side * z * self.error for side in (-1, 1)]
        return [*map(self.scale.report, ends)]

    def statistic(self, null: float, method: str) -> float:
        """Return the signed likelihood root, or Wald's z, against a value on the working scale."""
        if null == self.value:
            return 0.0
        if not self._profiled(method):
            on_boundary = null == self.scale.low  # where z is not normal
            return math.nan if on_boundary else (self.value - null) / self.error
        profile = self._profile
        point, step = profile.centre, profile.quantity.step
        for _ in range(_MAX_REFITS):
            if abs(gap := null - point.value) < 1e-4 * step:
                root = math.sqrt(2 * max(point.drop + gap * point.slope, 0))
                return math.copysign(root, profile.centre.value - null)
            # If a refit fails, shorten the step.
            targets = (point.value + gap * share for share in (0.5, 0.1))
            found = (profile.at(target, point, point.slope) for target in (null, *targets))
            if not (nearer := next(filter(None, found), None)):
                break
            point = nearer
        return math.nan

    def p_value(self, statistic: float, method: str) -> float:
        """Return the two-sided p-value of a `statistic`."""
        if self._profiled(method):
            statistic = math.sqrt(self.distribution.as_wald(statistic**2))
        return float(self.distribution.two_sided(statistic))

    def _profiled(self, method: str) -> bool:
        return self.profiler is not None and (method == "profile" or math.isnan(self.error))

    @cached_property
    def _profile(self) -> Profile:
        assert self.profiler
        return self.profiler()


def row_name(name: str, member: str, count: int) -> str:
    """Name a row, such as ``d_prime``, or ``d_prime[B]`` where there are several."""
    return name if count == 1 else f"{name}[{member}]"


@dataclass(frozen=True)
class NormalMultinomial(Objective):
    """Counts with the probabilities constants + signs @ Φ(bounds @ x)."""

    counts: Floats  # (cells,)
    constants: Floats  # (cells,)
    signs: Floats  # (cells, m)
    bounds: Floats  # (m, parameters)
    exact_information = True

    @property
    def size(self) -> float:
        """The number of observations."""
        return float(self.counts.sum())

    def __call__(self, x: Floats, information: bool = False) -> Evaluation:
        """Evaluate the log-likelihood, always with its information."""
        observed, t = self.counts > 0, self.bounds @ x
        counts, signs = self.counts[observed], self.signs[observed]
        tail, density = NORMAL.tails(t, NO_LIFT)[:2]
        # Φ is 1 - tail from zero up. Cancel the ones first, to keep small probabilities accurate.
        p = (self.constants[observed] + signs @ (t >= 0)) + signs @ np.where(t < 0, tail, -tail)
        if not p.min() > _UNDERFLOW:
            return impossible(x)
        by_bound = signs * density / p[:, None]
        scores, curvatures = by_bound @ self.bounds, counts @ by_bound * t
        matrix = (scores.T * counts) @ scores + (self.bounds.T * curvatures) @ self.bounds
        return Evaluation(x, float(counts @ np.log(p)), counts @ scores, matrix)

    def without(self, j: int) -> "NormalMultinomial":
        """Return the likelihood with parameter j fixed at zero."""
        return replace(self, bounds=np.delete(self.bounds, j, axis=1))

    def estimand(
        self, x: Floats, j: int, error: float, step: float, scale: Scale = IDENTITY
    ) -> Estimand:
        """Return parameter j at the maximum x. `step` is the profile's if `error` is NaN."""
        gradient = np.eye(x.size)[j]
        step = min(error, 1.0) if error > 0 else step
        quantity = Quantity(lambda y: (float(y[j]), gradient), step, scale.low, math.inf)
        profile = Profile(self, maximum, quantity, (x, self(x).value))
        return Estimand(float(x[j]), error, lambda: profile, scale)

    def errors(self, x: Floats) -> Floats:
        """Return standard errors from the observed information at an interior maximum."""
        return np.sqrt(np.linalg.inv(self(x).information).diagonal())


def maximum(objective: Objective, x: Floats) -> OptimizeResult | None:
    """Maximize from `x`; return None for a failure."""
    result = maximize(objective, x, _OPTIONS)
    return result if result and result.status == "converged" else None
