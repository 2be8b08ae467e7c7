"""A survey design as arrays."""

from dataclasses import dataclass, replace

import numpy as np

from clmpy.numerics.arrays import Codes, Floats, Indices


@dataclass(frozen=True)
class SurveyDesign:
    """How the n sampled rows of a fit were drawn. Units with no row in the fit keep their place."""

    weights: Floats  # (n,) overall, and scaled so that the positive ones have a mean of 1
    row: Indices | None  # (n,) each one's place in the fit's `Rows`, if any were merged there
    unit: Codes  # (n,) each one's first-stage unit
    stratum: Codes  # (units,) each unit's stratum
    sizes: Indices  # (strata,) the number of units in each
    fractions: Floats  # (strata,) the sampling fractions; zero with no finite-population correction
    clustered: bool  # False if each row is a unit
    n_rows: int  # of positive weight
    df: int  # units less strata, of those with a row in the fit; or the replicates' rank less 1
    replicates: Floats | None = None  # (R, n) replicate weights, on the scale of `weights`
    scale: Floats | float = 1.0  # multiplies each replicate's squared deviation

    @property
    def factors(self) -> Floats:
        """Each stratum's (1 - f) n / (n - 1), or 1 - f for a lonely unit."""
        return (1 - self.fractions) * self.sizes / np.maximum(self.sizes - 1, 1)

    def by_row(self, values: Floats) -> Floats:
        """Sum a value for each sampled row into the fit's `Rows`."""
        return values if self.row is None else np.bincount(self.row, values)

    def variance_of_total(self, values: Floats) -> float:
        """Return the variance of a weighted total of zero, given a value for each of `Rows`."""
        values = values if self.row is None else values[self.row]
        if self.replicates is not None:
            totals = self.replicates @ values
            return float(np.sum(self.scale * (totals - totals.mean()) ** 2))
        totals = np.bincount(self.unit, self.weights * values, self.stratum.size)
        sums = np.bincount(self.stratum, totals, self.sizes.size)
        means = (self.sizes > 1) * sums / np.maximum(self.sizes, 1)
        return float(self.factors[self.stratum] @ (totals - means[self.stratum]) ** 2)

    def of_weighted_rows(self) -> "SurveyDesign":
        """Leave out the rows that have no weight, as `Rows.weighted` does."""
        if self.weights.all():
            return self
        kept, place = np.flatnonzero(self.weights), (self.by_row(self.weights) > 0).cumsum() - 1
        return replace(
            self,
            weights=self.weights[kept],
            row=None if self.row is None else place[self.row[kept]],
            unit=self.unit[kept],
            replicates=None if self.replicates is None else self.replicates[:, kept],
        )
