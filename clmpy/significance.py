"""The one place where a statistic becomes a p-value, and a confidence level a critical value.

Estimates, standard errors and statistics are always those of maximum likelihood. They are referred
to the normal and χ², unless the fit has a `Reference`: then to scaled t and F distributions.
scipy.special is imported on use, because a plain summary does not need it and it is slow to load.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from clmpy.fitting.fit import Fit
from clmpy.numerics.arrays import Floats
from clmpy.numerics.normal import critical_value, two_sided

LARGE_DF = 1e8  # t is taken to be normal from here on; its quantiles differ by about 1e-8


@dataclass(frozen=True)
class NullDistribution:
    """The null distributions of an array of z statistics, or that of one χ² statistic.

    Attributes
    ----------
    inflation, den_df : as in `Adjustment`, with the statistics' shape; NaN where there is no test
    adjusted : the statistics that the reference was asked about; the others have 1 and ∞
    no_test : the note for a statistic that has no test; None if there is no reference
    """

    inflation: Any = 1.0
    den_df: Any = np.inf
    adjusted: Any = False
    no_test: str | None = None

    @classmethod
    def each(cls, fit: Fit, gradients: Callable[[], Floats]) -> "NullDistribution":
        """Return the distributions of separate estimates, given their (..., p) gradients.

        The gradients are along `Fit.axes`, and are computed only if the fit has a reference. An
        estimate whose gradient is zero or not finite is left unadjusted.
        """
        if (reference := fit.reference) is None:
            return cls()
        found = gradients()
        size = np.einsum("...p,...p->...", found, found)
        adjusted = np.asarray((size > 0) & (size < np.inf))
        inflation, den_df = np.ones(size.shape), np.full(size.shape, np.inf)
        if adjusted.any():
            inflation[adjusted], den_df[adjusted] = reference.each(found[adjusted])
        return cls(inflation, den_df, adjusted, reference.no_test)

    @classmethod
    def joint(cls, fit: Fit, gradients: Callable[[], Floats]) -> "NullDistribution":
        """Return the distribution of a test of q restrictions, given their (q, p) gradients."""
        if (reference := fit.reference) is None or not len(found := gradients()):
            return cls()
        inflation, den_df = map(float, reference.joint(found))
        return cls(inflation, den_df, True, reference.no_test)

    @property
    def has_reference(self) -> bool:
        """Whether this is anything but the normal and χ²."""
        return self.no_test is not None

    def map(self, function: Callable[[Any], Any]) -> "NullDistribution":
        """Index or reshape the arrays, as the statistics are."""
        if not self.has_reference:
            return self
        inflation, den_df, adjusted = map(function, (self.inflation, self.den_df, self.adjusted))
        return replace(self, inflation=inflation, den_df=den_df, adjusted=adjusted)

    def plus_known(
        self, variance: Callable[[], Floats], known: Floats | float
    ) -> "NullDistribution":
        """Add to the estimates' `variance` a part that has infinite df (Satterthwaite 1946)."""
        if not self.has_reference:
            return self
        with np.errstate(all="ignore"):
            ratio = np.where(self.adjusted, known / variance(), 0)
            inflation = np.sqrt((self.inflation**2 + ratio) / (1 + ratio))
            den_df = self.den_df * (1 + ratio / self.inflation**2) ** 2
        return replace(self, inflation=inflation, den_df=den_df)

    def critical(self, alpha: Any) -> Any:
        """Return the standard errors from an estimate to its limits."""
        z = critical_value(alpha)
        if not self.has_reference:
            return z
        from scipy.special import stdtrit

        t = -stdtrit(np.minimum(self.den_df, LARGE_DF), alpha / 2)
        return self.inflation * np.where(self.den_df >= LARGE_DF, z, t)

    def as_wald(self, likelihood_ratio: Any) -> Any:
        """Return the Wald statistic that a likelihood ratio corresponds to.

        In a normal linear model with n observations, LR = n log(1 + Wald / n) exactly, and
        n = den_df × inflation². The ratio grows more slowly, as it re-estimates the variance.
        """
        if not self.has_reference:
            return likelihood_ratio
        n = np.minimum(self.den_df, LARGE_DF**2) * self.inflation**2
        return n * np.expm1(np.minimum(likelihood_ratio / n, 500))

    def critical_root(self, alpha: Any) -> Any:
        """Return the likelihood root at the profile limits; see `as_wald`."""
        if not self.has_reference:
            return self.critical(alpha)
        n = np.minimum(self.den_df, LARGE_DF**2) * self.inflation**2
        return np.sqrt(n * np.log1p(self.critical(alpha) ** 2 / n))

    def two_sided(self, z: Any) -> Floats:
        """Return the two-sided p-values of z statistics."""
        if not self.has_reference:
            return two_sided(np.ravel(z)).reshape(np.shape(z))
        from scipy.special import ndtr, stdtr

        t = -np.abs(z) / self.inflation
        tail = stdtr(np.minimum(self.den_df, LARGE_DF), t)
        return 2 * np.where(self.den_df >= LARGE_DF, ndtr(t), tail)

    def chi_square_tail(self, statistic: float, df: float) -> float:
        """Return the p-value of a Wald statistic. On no df, it is zero."""
        from scipy.special import chdtrc, fdtrc

        if not df:
            return float(statistic <= 0)
        statistic /= self.inflation**2
        if self.den_df >= LARGE_DF:
            return float(chdtrc(df, statistic))
        return float(fdtrc(df, self.den_df, statistic / df))

    def columns(self) -> dict[str, Floats]:
        """Return the columns that a reference adds to a table."""
        names = ("den_df", "inflation") if self.has_reference else ()
        return {name: np.where(self.adjusted, getattr(self, name), np.nan) for name in names}

    def noted(self, notes: Any) -> Any:
        """Fill in the empty notes of the statistics that have no test."""
        if not self.has_reference:
            return notes
        missing = np.isnan(self.inflation * self.den_df) & (np.asarray(notes) == "")
        return np.where(missing, self.no_test or "", notes)


ASYMPTOTIC = NullDistribution()


def reported_gradients(fit: Fit) -> Floats:
    """Return the (reported, p) gradients of the reported parameters; zero on a boundary."""
    return np.where(fit.on_boundary[:, None], 0, np.nan_to_num(fit.jvp(fit.axes)))
