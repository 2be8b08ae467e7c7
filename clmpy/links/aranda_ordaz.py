"""The Aranda-Ordaz links, which pass through cloglog and logit."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from clmpy.links.base import Link
from clmpy.links.shaped import ShapedLink, scipy_special
from clmpy.links.standard import CLogLog, Logit
from clmpy.numerics.arrays import Floats


@dataclass(frozen=True)
class ArandaOrdaz(ShapedLink):
    """F(t) = 1 - (1 + λeᵗ)^(-1/λ): logit at λ = 1 and cloglog at λ = 0.

    Parameters
    ----------
    lam : float, optional
        λ ≥ 0. Estimated if not given.
    """

    lam: float | None = None
    name: ClassVar[str] = "aranda-ordaz"
    parameter, power = "lambda", 2
    log_concave = True
    named_members: ClassVar[dict[float, Link]] = {1: Logit(), 0: CLogLog()}
    _valid = "finite and at least 0"

    @property
    def shape(self) -> float | None:
        """See `ShapedLink.shape`."""
        return self.lam

    @property
    def variance(self) -> float:
        """See `Link.variance`."""
        return math.pi**2 / 6 + (
            scipy_special().polygamma(1, 1 / self._known) if self._known else 0
        )

    def log_pdf(self, t: Floats) -> Floats:
        """See `Link.log_pdf`."""
        return t - (1 + self._known) * self._cumulative_hazard(t)

    def _allows(self, shape: float) -> bool:
        return 0 <= shape < math.inf

    def _cumulative_hazard(self, t: Floats) -> Floats:
        lam = self._known
        return np.logaddexp(0, t + math.log(lam)) / lam if lam else np.exp(t)

    def _tail(self, t: Floats) -> Floats:
        log_survival = -self._cumulative_hazard(t)
        return np.where(t < 0, -np.expm1(log_survival), np.exp(log_survival))

    def _log_pdf_derivatives(self, t: Floats) -> tuple[Floats, Floats]:
        lam = self._known
        hazard = 1 / (np.exp(-t) + lam)
        return 1 - (1 + lam) * hazard, -(1 + lam) * hazard * (1 - lam * hazard)

    def _quantile(self, p: Floats) -> Floats:
        lam = self._known
        if not lam:
            return CLogLog().ppf(p)
        exponent = -lam * np.log1p(-p)
        return exponent + np.log(-np.expm1(-exponent) / lam)
