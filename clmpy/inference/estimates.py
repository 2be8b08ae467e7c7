"""Tables of the estimates, with Wald tests and intervals."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.errors import ClmError, suggest
from clmpy.links.standard import CLogLog, Logit, LogLog
from clmpy.numerics.arrays import Floats
from clmpy.numerics.information import Covariance
from clmpy.significance import NullDistribution, reported_gradients

Transform = Callable[[Floats], Floats]
Columns = dict[str, Any]  # those of `tidy()`, as arrays in the layout of the full model


class _Range(NamedTuple):
    """A bounded range, with a transform to the real line, its derivative and its inverse."""

    low: float
    high: float
    forward: Transform
    slope: Transform
    backward: Transform

    def limits(self, estimate: Floats, half_width: Floats) -> Floats:
        """Form symmetric limits on the whole line, by the delta method, and map them back."""
        with np.errstate(all="ignore"):
            moves = np.array([-half_width, half_width]) * self.slope(estimate)
            return self.backward(self.forward(estimate) + moves)


_POSITIVE = _Range(0, np.inf, np.log, np.reciprocal, np.exp)
_RANGES = {
    "link": _POSITIVE,
    "sd": _POSITIVE,
    "cor": _Range(-1, 1, np.arctanh, lambda r: 1 / (1 - r * r), np.tanh),
    "guessing": _Range(
        0,
        1,
        lambda p: np.log(p / (1 - p)),
        lambda p: 1 / (p - p * p),
        lambda t: 1 / (1 + np.exp(-t)),
    ),
}
MAX_COVARIANCE = 25_000  # parameters
MAX_PROFILED = 200  # thresholds in one call


def listed(argument: str, names: str | Sequence[str]) -> list[str]:
    """Read one name, or several."""
    found = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in found):
        raise ClmError(f"{argument}= must be a string or a list of strings, not {names!r}.")
    return found


def chosen_parameters(analysis: Analysis, params: str | Sequence[str] | None) -> list[int]:
    """Return the indices of the named parameters, or of all."""
    parameters = analysis.parameters
    if params is None:
        return parameters.order.tolist()
    place = {name: j for j, name in enumerate(parameters.names)}
    for name in (names := listed("params", params)):
        if name not in place:
            raise ClmError(f"There is no parameter {name!r}. {suggest(name, place)}")
    return [place[name] for name in names]


def profiled_parameters(analysis: Analysis, params: str | Sequence[str] | None) -> list[int]:
    """Return `chosen_parameters`, unless they hold too many thresholds to vary one by one."""
    chosen = chosen_parameters(analysis, params)
    count = np.count_nonzero(analysis.parameters.roles[chosen] == "threshold")
    if count > MAX_PROFILED:
        raise ClmError(
            f"There are too many thresholds to profile or slice: {count:,}, and the limit is "
            f"{MAX_PROFILED}. Name the parameters that you need in params=."
        )
    return chosen


def ranges(analysis: Analysis) -> tuple[Floats, Floats]:
    """Return each parameter's least and greatest possible value."""
    ends = np.empty((2, analysis.parameters.roles.size))
    ends[0], ends[1] = -np.inf, np.inf
    for j, bounded in _bounded(analysis):
        ends[:, j] = bounded.low, bounded.high
    return ends[0], ends[1]


def _bounded(analysis: Analysis) -> Iterator[tuple[int, _Range]]:
    """Yield the index and the range of each bounded parameter."""
    for block in analysis.fit.full_model.parameters:
        if np.any(block.folded):
            for j in range(block.at.start, block.at.stop):
                yield j, _RANGES[analysis.parameters.roles[j]]


def z_values(analysis: Analysis) -> Floats:
    """Return estimate / standard error, for the parameters whose range has zero well inside."""
    fit = analysis.fit
    with np.errstate(all="ignore"):
        z = fit.estimates / fit.standard_errors
    for j, _ in _bounded(analysis):
        z[j] = np.nan
    return z


def null_distribution(analysis: Analysis) -> NullDistribution:
    """Return each parameter's null distribution. Sds and correlations are left unadjusted."""
    fit = analysis.fit

    def gradients() -> Floats:
        found = reported_gradients(fit)
        found[~fit.has_error] = found[fit.full_model.layout.random] = 0
        return found

    null = NullDistribution.each(fit, gradients)
    if not (null.has_reference and fit.covariance.band):
        return null
    covariance = fit.reported_covariance
    beyond_band = np.square(covariance.root).sum(axis=1)
    return null.plus_known(lambda: beyond_band, covariance.variances() - beyond_band)


def wald_limits(analysis: Analysis, null: NullDistribution, alpha: float) -> Floats:
    """Return (2, parameters) limits within each one's range; NaN without a standard error."""
    fit, layout = analysis.fit, analysis.fit.full_model.layout
    estimate, half_width = fit.estimates, null.critical(alpha) * fit.standard_errors
    limits = np.array([estimate - half_width, estimate + half_width])
    for j, bounded in _bounded(analysis):
        if j < layout.random.start:
            limits[:, j] = bounded.limits(estimate[j], half_width[j])
        else:
            limits[:, j] = _variance_limits(analysis, j, bounded, alpha)
    return limits


def _variance_limits(analysis: Analysis, j: int, bounded: _Range, alpha: float) -> Floats:
    """Return the Wald limits of an sd or a correlation, from any adjusted likelihood."""
    fit = analysis.fit
    if not fit.has_error[j]:
        return np.full(2, np.nan)
    source = fit.for_variances if fit.for_variances.has_error[j] else fit
    # Under a clustered covariance the reference applies; under the adjusted likelihood it has none.
    null = NullDistribution.each(source, lambda: reported_gradients(source)[j])
    return bounded.limits(source.estimates[j], null.critical(alpha) * source.standard_errors[j])


def coefficients(analysis: Analysis, null: NullDistribution, alpha: float) -> Columns:
    """Return every parameter's estimate, Wald test and Wald limits."""
    fit, parameters, z = analysis.fit, analysis.parameters, z_values(analysis)
    lower, upper = wald_limits(analysis, null, alpha)
    note = np.select(
        [fit.aliased, fit.on_boundary, fit.undetermined],
        [
            "aliased",
            "on the boundary",
            "runs to infinity" if fit.diverged else "undetermined",
        ],
        "" if fit.at_supremum else "not converged",
    )
    return {
        "role": parameters.roles,
        "estimate": fit.estimates,
        "std_error": fit.standard_errors,
        "statistic": z,
        **null.columns(),
        "p_value": null.two_sided(z),
        "lower": lower,
        "upper": upper,
        "note": null.noted(note),
    }


class Ratio(NamedTuple):
    """What exp(`sign` × a location effect) is."""

    kind: str
    event: str
    sign: int
    qualifier: str

    @classmethod
    def of(cls, analysis: Analysis) -> "Ratio":
        """Return the ratio that the link implies, or refuse.

        Under cloglog, P(Y > j) = S(j) ** exp(-x′β): proportional hazards, from the first level on.
        Under loglog, P(Y ≤ j) = F(j) ** exp(x′β): the same, from the last level back.
        """
        family, response = analysis.fit.model.family, analysis.design.observations.response
        if family.guessing != 0 or not isinstance(family.link, Logit | CLogLog | LogLog):
            model = f"the {family.link.name} link" if family.guessing == 0 else "guessing"
            raise ClmError(
                f"With {model}, coefficients are not log odds or log hazards, so their "
                "exponentials are not odds or hazard ratios. Use exponentiate=False, or the plain "
                "logit, cloglog or loglog link."
            )
        qualifier = "subject-specific " * bool(analysis.fit.model.blocks)
        if isinstance(family.link, Logit):
            return cls("odds", f"a {response.later} rating", 1, qualifier)
        forward = isinstance(family.link, CLogLog)
        start = response.labels[0 if forward else -1]
        event = f"stopping at a level, starting from {start}"
        return cls("hazard", event, -1 if forward else 1, qualifier)

    @property
    def unusual_event(self) -> str:
        """The words to add to a short name, unless the event is the one that readers assume."""
        return "" if self.event == "a higher rating" else f" of {self.event}"

    def signs(self) -> dict[str, int]:
        """Return the sign in the exponent, for each role that is exponentiated."""
        return {"location": self.sign, "nominal": -self.sign, "scale": 1}

    def name(self, role: str = "location") -> str:
        """Name one role's ratios. A nominal effect acts on the cumulative hazard at a cut-point."""
        cumulative = "cumulative " * (role == "nominal" and self.kind == "hazard")
        return "ratios of sds" if role == "scale" else f"{cumulative}{self.kind} ratios"


def exponentiated(analysis: Analysis, columns: Columns) -> Columns:
    """Turn effects into odds or hazard ratios, and scale effects into ratios of sds."""
    signs, role = Ratio.of(analysis).signs(), columns["role"]
    sign = np.array([signs.get(own, 0) for own in role.tolist()])
    effect, shift = sign != 0, np.isin(role, ["location", "nominal"])
    with np.errstate(over="ignore", invalid="ignore"):
        ratio, *ends = (np.exp(sign * columns[name]) for name in ("estimate", "lower", "upper"))
        changed = {
            "estimate": ratio,
            "std_error": ratio * columns["std_error"],
            "statistic": sign * columns["statistic"],
            "lower": np.where(sign < 0, ends[1], ends[0]),
            "upper": np.where(sign < 0, ends[0], ends[1]),
        }
    marks = {
        "not exponentiated": ~effect,
        "sign reversed": sign < 0,
        "per parameter": (role == "nominal") & (not analysis.fit.model.thresholds.flexible),
        # Elsewhere, the log ratio is divided by the row's sd.
        "where the scale is 1": shift & bool(analysis.formulas.scale),
    }
    note = np.array(columns["note"], dtype=object)
    for mark, rows in marks.items():
        note[rows] = [f"{old}; {mark}" if old else mark for old in note[rows]]
    changed = {name: np.where(effect, values, columns[name]) for name, values in changed.items()}
    return columns | changed | {"note": note}


def covariance_table(analysis: Analysis) -> pd.DataFrame:
    """Return the covariance of the parameters other than variance components."""
    fit, fixed = analysis.fit, analysis.parameters.fixed
    if fixed.stop > MAX_COVARIANCE:
        raise ClmError(f"That matrix would need {8e-9 * fixed.stop**2:,.0f} GB. Use `bse`.")
    matrix = fit.reported_covariance.times(np.eye(fit.estimates.size))[fixed, fixed]
    missing, names = ~fit.has_error[fixed], analysis.parameters.names[fixed]
    matrix[missing] = matrix[:, missing] = np.nan
    return pd.DataFrame(matrix, names, names, copy=False)


def cut_points(analysis: Analysis) -> pd.DataFrame:
    """Tabulate the cut-points themselves, with every nominal column at zero."""
    fit, thresholds = analysis.fit, analysis.fit.model.thresholds
    own = slice(thresholds.size)
    errors = fit.standard_errors[own]
    if not thresholds.flexible:
        root = thresholds.basis @ fit.reported_covariance.root[own]
        errors = np.sqrt(Covariance(root, root[:, :0]).variances())
        errors[np.abs(thresholds.basis) @ fit.undetermined[own] > 0] = np.nan
    columns = {"estimate": thresholds.cuts(fit.estimates[own]), "std_error": errors}
    return pd.DataFrame(columns, analysis.parameters.cut_names)
