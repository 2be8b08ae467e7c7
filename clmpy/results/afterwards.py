"""What a result offers after the fit: means, effects, diagnostics and resampling."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from clmpy.analysis import Analysis

if TYPE_CHECKING:
    from clmpy.effects.means import MarginalMeans
    from clmpy.resampling.bootstrap import Bootstrap


class Afterwards:
    """Marginal means and effects, diagnostics, simulation and the bootstrap."""

    _analysis: Analysis

    def marginal_means(
        self,
        factors: str | Sequence[str],
        by: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        which: str = "latent",
        *,
        weights: str = "equal",
        random: str = "zero",
        alpha: float = 0.05,
    ) -> "MarginalMeans":
        """Average the predictions over all combinations of the other factors' levels.

        Covariates are held at their means; one with only two values counts as a factor. So does
        a factor that the formula makes, such as ``I(age > 50)``.

        Parameters
        ----------
        factors : str or list of str
            The columns whose levels are to be compared.
        by : str or list of str, optional
            Columns within whose levels that is done.
        at : dict, optional
            Other values for some columns, such as ``{"dose": [1, 2]}``.
        which : {"latent", "prob", "cumprob", "mean"}
            The scale, as in `predict`.
        weights : {"equal", "proportional"}
            Whether the combinations count alike, or as often as they occur in the data.
        random : {"zero", "marginal"}
            For mixed fits: the median group, or the population average.
        alpha : float
            The confidence level is 1 - alpha.

        Returns
        -------
        MarginalMeans
            With `.table`, `.contrasts()`, `.letters()` and `.plot()`.
        """
        from clmpy.effects.means import marginal_means

        return marginal_means(self._analysis, factors, by, at, which, weights, random, alpha)

    def marginal_effects(
        self,
        variables: str | Sequence[str] | None = None,
        *,
        random: str = "marginal",
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Average, over the data, what each predictor does to the probabilities and the mean score.

        A number gets its slope, and a factor each level's difference from the first. Every use of
        a column counts: interactions, transforms, and scale and nominal terms. A number with only
        two values, such as 0 and 1, counts as a factor.

        Parameters
        ----------
        variables : str or list of str, optional
            Columns. By default, all predictors.
        random : {"marginal", "zero"}
            For mixed fits: the population average, or the median group.
        alpha : float
            The confidence level is 1 - alpha.

        Returns
        -------
        DataFrame
            `term`, `contrast`, `which`, `level`, and the estimate with its test and interval.
            `which` is "prob" or "mean". A two-level factor also gets "superiority": the chance
            that its second level gives a later level of the response than its first, with ties
            counting half.
        """
        from clmpy.effects.marginal import marginal_effects

        return marginal_effects(self._analysis, variables, random, alpha)

    def residuals(self, kind: str = "surrogate", seed: Any = None) -> pd.Series:
        """Draw a continuous residual for each answer, with groups at their modes.

        Parameters
        ----------
        kind : {"surrogate", "quantile", "uniform"}
            If the model is right, they follow the link's distribution (Liu and Zhang 2018), the
            standard normal (Dunn and Smyth 1996), or the uniform.
        seed : int or Generator, optional

        Returns
        -------
        Series
            On the data's index. A row of weight w appears w times.
        """
        from clmpy.resampling.residuals import residuals

        return residuals(self._analysis, kind, seed)

    def goodness_of_fit(self) -> pd.DataFrame:
        """Give pseudo-R² and tests of fit.

        Returns
        -------
        DataFrame
            The R² of McFadden, Cox-Snell and Nagelkerke, as `estimate`. Then the `Pearson` and
            `Deviance` tests if this is a fixed fit whose covariate patterns average five answers
            or more. Otherwise, or if expected counts are too small for their p-values, the
            `Lipsitz` test. A mixed fit's R² is against the model with the same random terms.
        """
        from clmpy.inference.goodness import goodness_of_fit

        return goodness_of_fit(self._analysis)

    def simulate(self, n: int = 1, seed: Any = None) -> pd.DataFrame:
        """Draw new answers for the rows of the fit, with new effects for the groups.

        Parameters
        ----------
        n : int
            How many sets of answers.
        seed : int or Generator, optional

        Returns
        -------
        DataFrame
            Ordered categorical columns 0 to n - 1, on the data's index. A row of weight w appears
            w times.
        """
        from clmpy.resampling.answers import simulate

        return simulate(self._analysis, n, seed)

    def bootstrap(
        self, n: int = 1000, kind: str = "parametric", seed: Any = None, n_jobs: int | None = None
    ) -> "Bootstrap":
        """Refit to resampled data.

        A resample with no proper fit, such as one without the lowest or highest level, is counted
        and left out. One without an inner level is kept, with that level's cut-points together.

        Parameters
        ----------
        n : int
            How many resamples.
        kind : {"parametric", "case", "cluster"}
            Simulate from the fit; resample the answers; or resample the fit's `cluster=`. In a
            mixed fit the independent cases are the outermost groups.
        seed : int or Generator, optional
        n_jobs : int, optional
            Workers, as in joblib. The result does not depend on it.

        Returns
        -------
        Bootstrap
            With `.draws`, `.bse`, `.conf_int()`, `.n_failed` and `.failures`.
        """
        from clmpy.resampling.bootstrap import bootstrap

        return bootstrap(self._analysis, n, kind, seed, n_jobs)
