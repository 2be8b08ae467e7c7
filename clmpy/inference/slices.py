"""The likelihood along one parameter, with the others held at their estimates."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.errors import ClmError, check_count
from clmpy.inference.estimates import profiled_parameters, ranges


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
                return float(objective(fit.to_internal(moved)).value)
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
