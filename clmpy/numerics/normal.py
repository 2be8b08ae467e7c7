"""Normal tail areas and quantiles, which spare a summary the import of scipy.special."""

import math
from numbers import Real
from statistics import NormalDist

import numpy as np

from clmpy.errors import ClmError
from clmpy.numerics.arrays import Floats


def critical_value(alpha: float) -> float:
    """Return the z that leaves alpha / 2 above it."""
    if not (isinstance(alpha, Real) and 0 < alpha < 1):
        raise ClmError(f"alpha must lie between 0 and 1, as 0.05 does for 95%, not {alpha!r}.")
    return -NormalDist().inv_cdf(alpha / 2)


def two_sided(z: Floats) -> Floats:
    """Return P(|Z| > |z|)."""
    return np.array([math.erfc(abs(value) * 0.5**0.5) for value in z.tolist()])
