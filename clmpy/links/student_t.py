"""The Student's t links, which pass through cauchit and probit."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from clmpy.links.base import Link
from clmpy.links.shaped import ShapedLink, scipy_special
from clmpy.links.standard import Cauchit, Probit
from clmpy.numerics.arrays import Floats


@dataclass(frozen=True)
class StudentT(ShapedLink):
    """Student's t: cauchit at one degree of freedom and probit at infinitely many.

    Parameters
    ----------
    df : float, optional
        The degrees of freedom, above 0. Estimated if not given.
    """

    df: float | None = None
    name: ClassVar[str] = "t"
    parameter, power = "df", -2
    bound = 0.1**-0.5  # with fewer df than 0.1, the outer quantiles are beyond floating point
    regular_boundary, prior_mean = True, math.log(10)
    named_members: ClassVar[dict[float, Link]] = {0: Probit(), 1: Cauchit()}
    _valid = "above 0"
    log_concave = False

    @property
    def shape(self) -> float | None:
        """See `ShapedLink.shape`."""
        return self.df

    @property
    def variance(self) -> float:
        """See `Link.variance`."""
        return 1 / (1 - 2 / self._known) if self._known > 2 else math.inf

    def log_pdf(self, t: Floats) -> Floats:
        """See `Link.log_pdf`."""
        df = self._known
        if df > 1e17:
            return Probit().log_pdf(t)
        peak = math.log(scipy_special().poch(df / 2, 0.5) / math.sqrt(df * math.pi))
        return peak - (df + 1) / 2 * np.log1p(t * t / df)

    def _allows(self, shape: float) -> bool:
        return shape > 0

    def _tail(self, t: Floats) -> Floats:
        df, special = self._known, scipy_special()
        return special.ndtr(-np.abs(t)) if df > 1e17 else special.stdtr(df, -np.abs(t))

    def _log_pdf_derivatives(self, t: Floats) -> tuple[Floats, Floats]:
        inverse = 1 / (1 + t * t / self._known)
        factor = (1 + 1 / self._known) * inverse
        return -t * factor, factor * (1 - 2 * inverse)

    def _quantile(self, p: Floats) -> Floats:
        df, special = self._known, scipy_special()
        if df > 1e17:
            return special.ndtri(p)
        # At the ends, and where it overflows, SciPy gives NaN or +∞ on either side.
        return np.copysign(np.where((p == 0) | (p == 1), np.inf, special.stdtrit(df, p)), p - 0.5)
