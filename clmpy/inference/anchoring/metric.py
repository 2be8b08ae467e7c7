"""What treating the ratings as metric would have said: least squares, t tests and the F test."""

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import orth

from clmpy.errors import ClmError
from clmpy.inference.anchoring.anchors import Anchoring
from clmpy.inference.anchoring.groups import Groups
from clmpy.numerics.arrays import Floats, Indices
from clmpy.numerics.whitening import whiten

COLUMNS = ["estimate", "std_error", "statistic", "df", "p_value"]


class LeastSquares:
    """The regression of the levels' positions on the location columns.

    Each stratum of the sample has its own residual variance. A contrast is a line of weights on
    the intercept and the slopes.
    """

    def __init__(self, anchoring: Anchoring, strata: Indices | int = 0, n_strata: int = 1) -> None:
        design = anchoring.analysis.design
        rows, row_of = design.rows, design.observations.row_of
        rows, weights = (
            rows if row_of is None else rows.take(row_of),
            design.observations.sample.weights,
        )
        weights = np.ones(len(rows)) if weights is None else weights
        columns, self._size = np.concatenate([rows.nominal, rows.location]), weights.sum()
        self._forward = whiten([columns], weights, True, True, None).forward
        white, ratings = self._forward @ columns, anchoring.position(rows.level)
        self._coefficients = white @ (weights * ratings) / self._size
        squares = (ratings - self._coefficients @ white) ** 2
        squares[squares < 1e-20 * anchoring.step**2] = 0  # what rounding leaves of a perfect fit
        self._residual_df = self._size - len(white)
        if self._residual_df <= 0 or not weights @ squares:
            raise ClmError("Least squares fits every rating exactly. Leave metric=True out.")
        self._pooled = weights @ squares / self._residual_df
        grams, sums = [], []
        for stratum in range(n_strata):
            own = weights * (strata == stratum)
            grams.append(white * own @ white.T / self._size)
            sums.append((own @ squares, own.sum() - grams[-1].trace()))  # less its leverage
        self._grams, (total, df) = np.array(grams), np.transpose(sums)
        lone = df < 1e-8  # a stratum of one answer borrows the pooled variance
        self._df = np.where(lone, self._residual_df, df)
        self.sigma = np.sqrt(np.where(lone, self._pooled, total / self._df))

    def t_tests(self, contrasts: Floats, value: Floats | float = 0.0) -> Floats:
        """Give `COLUMNS` for each contrast less `value`, with Satterthwaite's df."""
        white = contrasts @ self._forward.T
        shares = ((white @ self._grams) * white).sum(axis=-1).T * self.sigma**2 / self._size
        estimate, variance = white @ self._coefficients - value, shares.sum(axis=1)
        t, df = estimate / np.sqrt(variance), variance**2 / (shares**2 @ (1 / self._df))
        return np.column_stack([estimate, np.sqrt(variance), t, df, 2 * special.stdtr(df, -abs(t))])

    def f_test(self, contrasts: Floats) -> list[float]:
        """Give `COLUMNS` for the test that all are zero, with one variance for all rows."""
        white = self._forward @ contrasts.T
        basis = orth(white / np.linalg.norm(white, axis=0).clip(1e-300), rcond=1e-9)
        explained = self._coefficients @ basis
        f = self._size * explained @ explained / explained.size / self._pooled
        tail = special.fdtrc(explained.size, self._residual_df, f)
        return [np.nan, np.nan, f, self._residual_df, tail]


def for_parameters(anchoring: Anchoring) -> tuple[pd.DataFrame, list[float]]:
    """Give the regression in the rows of an anchored table, and the F test of its slopes."""
    fitted, places = LeastSquares(anchoring), anchoring.places
    values = np.full((anchoring.index.size, len(COLUMNS)), np.nan)
    contrasts = np.eye(places.mean.stop)
    values[places.mean], values[places.spread.start, 0] = fitted.t_tests(contrasts), fitted.sigma[0]
    values[0, 2:] = np.nan  # nobody asks whether a mean rating is zero
    overall = fitted.f_test(contrasts[1:]) if contrasts[1:].size else []
    return pd.DataFrame(values, anchoring.index, COLUMNS), overall


def for_groups(groups: Groups) -> tuple[pd.DataFrame, list[float]]:
    """Give the same comparisons by least squares, and the F test of equal means.

    Where the model lets the groups' sigmas differ, so do the t tests, as Welch's does.
    """
    count, (a, b) = len(groups.rows), groups.pairs
    strata = (groups.members(), count) if groups.unequal else (0, 1)
    fitted = LeastSquares(groups.anchoring, *strata)
    means = np.concatenate([groups.rows.nominal, groups.rows.location]).T
    own, differences = fitted.t_tests(means), [fitted.t_tests(means[a] - means[b])]
    if groups.versus is not None:
        differences.append(fitted.t_tests(means, groups.versus))
    values = np.full((groups.index.size, len(COLUMNS)), np.nan)
    values[groups.index.get_level_values("quantity") == "mean_difference"] = np.vstack(differences)
    values[:, 0] = groups.compare(own[:, 0], np.broadcast_to(fitted.sigma, count))
    values[:count, 1] = own[:, 1]
    estimable = means[~groups.void[:count]]
    moves = estimable[1:] - estimable[:1]
    overall = fitted.f_test(moves) if moves.any() else []
    return pd.DataFrame(values, groups.index, COLUMNS), overall
