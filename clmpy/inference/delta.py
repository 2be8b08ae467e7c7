"""Any function of the parameters, by the delta method with numerical derivatives."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.errors import ClmError, quote, suggest
from clmpy.inference.tests import wald_note
from clmpy.numerics.arrays import Floats
from clmpy.numerics.threads import even_slices
from clmpy.report.tables import Table
from clmpy.significance import NullDistribution, reported_gradients

_STEP = 1e-5  # of a standard error
_BLOCK = 100  # parameters


class Derived(NamedTuple):
    """The values of a function of the parameters."""

    names: list[Any]
    estimate: Floats
    std_error: Floats
    null: NullDistribution

    def table(self, alpha: float, note: str) -> pd.DataFrame:
        """Test each value against zero, by a χ² statistic as for a linear hypothesis."""
        estimate, error, null = self.estimate, self.std_error, self.null
        z, width = estimate / np.where(error > 0, error, np.nan), null.critical(alpha) * error
        reasons = np.select([np.isnan(error), error == 0], ["undetermined", "constant"], "")
        columns = {"estimate": estimate, "std_error": error, "df": 1, "statistic": z**2}
        columns |= null.columns() | {"p_value": null.two_sided(z)}
        columns |= {"lower": estimate - width, "upper": estimate + width}
        table = pd.DataFrame(columns | {"note": null.noted(reasons)}, self.names)
        method = f"Standard errors are by the delta method. Intervals are {100 * (1 - alpha):g}%."
        return Table.of(table, "Wald test", [note, method])


def function_test(analysis: Analysis, function: Callable[..., Any], alpha: float) -> pd.DataFrame:
    """Tabulate the values of a function of `params`."""
    return delta_method(analysis, function).table(alpha, wald_note(analysis))


def delta_method(analysis: Analysis, function: Callable[..., Any]) -> Derived:
    """Evaluate a function of `params`, with the standard errors under the fit's own covariance."""
    fit, fixed = analysis.fit, analysis.parameters.fixed
    index, estimates = pd.Index(analysis.parameters.names[fixed]), fit.estimates[fixed]

    def evaluate(params: Floats) -> tuple[Sequence[Any], Floats]:
        return _evaluate(function, pd.Series(params, index, copy=True))

    names, value = evaluate(estimates)
    if not np.isfinite(value).all():
        aliased = index[fit.aliased[fixed]]
        cause = f" Aliased, and so NaN in params: {quote(aliased)}." if len(aliased) else ""
        raise ClmError(f"The function is not finite at the estimates.{cause}")
    scale = np.where(fit.has_error, fit.standard_errors, 0)[fixed]
    size = np.nan_to_num(np.abs(estimates), posinf=0)
    steps = _STEP * np.where(scale > 0, np.maximum(scale, 1e-3 * size), 1 + size)
    matrix = np.zeros((value.size, fit.estimates.size))
    matrix[:, fixed] = _jacobian(lambda x: evaluate(x)[1], estimates, value, steps)
    if (at_end := (matrix.any(axis=0) & fit.on_boundary)[fixed]).any():
        raise ClmError(f"{quote(index[at_end])} is at the end of its range: compare two fits.")
    if not np.isfinite(matrix).all():
        raise ClmError("The function has no derivative at the estimates. Use bootstrap().")
    covariance = fit.reported_covariance
    variance = np.einsum("kp,pk->k", matrix, covariance.times(matrix.T)).clip(0)
    null = NullDistribution.each(fit, lambda: matrix @ reported_gradients(fit))
    if covariance.band:
        beyond_band = np.square(matrix @ covariance.root).sum(axis=1)
        null = null.plus_known(lambda: beyond_band, variance - beyond_band)
    known = fit.determines(matrix) & fit.at_supremum
    return Derived([*names], value, np.where(known, np.sqrt(variance), np.nan), null)


def _evaluate(function: Callable[..., Any], params: pd.Series) -> tuple[Sequence[Any], Floats]:
    """Return the names of a function's values, and the values."""
    try:
        with np.errstate(all="ignore"):
            result = function(params)
    except KeyError as error:
        advice = suggest(error.args[0] if error.args else "", params.index)
        raise ClmError(f"The function looked up {error}, which is not there. {advice}") from error
    named = dict(result) if isinstance(result, Mapping | pd.Series) else None
    values = np.asarray(result if named is None else [*named.values()], dtype=object)
    if values.ndim > 1 or not values.size or not all(isinstance(v, Real) for v in values.flat):
        raise ClmError("The function must return a number, or a list, dict or Series of numbers.")
    if named is not None and len(named) < len(result):
        raise ClmError("The function's values need distinct names.")
    names = [*named] if named else range(values.size) if values.ndim else ["function"]
    return names, values.astype(float).ravel()


def _jacobian(
    function: Callable[[Floats], Floats], x: Floats, value: Floats, steps: Floats
) -> Floats:
    """Return central differences. A continuous response has many thresholds, mostly unused."""

    def moved(where: int | slice, change: Any) -> Floats:
        point = x.copy()
        point[where] += change
        return function(point)

    jacobian, rng = np.zeros((value.size, x.size)), np.random.default_rng(0)
    for block in even_slices(x.size, _BLOCK):
        if (moved(block, steps[block] * rng.uniform(1, 2, x[block].size)) != value).any():
            for j in range(x.size)[block]:
                jacobian[:, j] = (moved(j, steps[j]) - moved(j, -steps[j])) / (2 * steps[j])
    return jacobian
