"""`posterior` and its result, `Posterior`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from clmpy.bayes import plots, summaries
from clmpy.bayes.priors import Parametrisation, Priors, with_defaults
from clmpy.bayes.sampling import Draws, Settings, import_extra, sample
from clmpy.effects.grid import anchored_groups
from clmpy.errors import ClmError, warn
from clmpy.inference.anchoring import Anchoring
from clmpy.inference.tests import refuse_survey
from clmpy.numerics.unlocked import cached_property
from clmpy.prediction.predictor import RandomMode
from clmpy.report.tables import Table
from clmpy.results.results import Result

MAX_LEVELS = 200


class Posterior:
    """Draws from a model's posterior on the rating metric, from `posterior`.

    Attributes
    ----------
    priors : Priors
        Those that were used, with the defaults filled in.
    n_divergent : int
        How many of the sampler's trajectories diverged after tuning.
    """

    def __init__(self, anchoring: Anchoring, priors: Priors, draws: Draws) -> None:
        self._anchoring, self.priors, self._draws = anchoring, priors, draws
        self._chains = len(draws.statistics["diverging"])
        self.n_divergent = int(draws.statistics["diverging"].sum())
        self._anchored = anchoring(anchoring.analysis.fit.to_reported(draws.x))
        self._anchored[:, anchoring.pinned] = self._anchored[0, anchoring.pinned]  # no rounding

    def draws(
        self, *, by: str | Sequence[str] | None = None, versus: float | None = None
    ) -> pd.DataFrame:
        """Return a row for each draw, chain after chain, and a column for each row of `summary`."""
        if by is None and versus is None:
            values, columns = self._anchored, self._anchoring.index
            void = self._anchoring.inherited(self._anchoring.analysis.fit.aliased)
        else:
            groups = anchored_groups(self._anchoring, by, versus)
            values, columns, void = groups(self._anchored), groups.index, groups.not_estimable
        return pd.DataFrame(np.where(void, np.nan, values), columns=columns)

    def summary(
        self,
        alpha: float = 0.05,
        *,
        by: str | Sequence[str] | None = None,
        versus: float | None = None,
    ) -> pd.DataFrame:
        """Tabulate the posterior, with the rows of `anchored`.

        Parameters
        ----------
        alpha : float
            The highest-density intervals hold 1 - alpha of the posterior.
        by, versus
            As in `anchored`: return groups' means and sigmas, differences and effect sizes.

        Returns
        -------
        DataFrame
            The mean as `estimate`, the sd as `std_error`, the HDI as `lower` and `upper`, the
            effective sample size `ess`, `r_hat`, and a `note` on rows that lack some of them.
        """
        draws, notes = self.draws(by=by, versus=versus), self._anchoring.notes()
        values = summaries.summarise(draws.to_numpy(), alpha)
        if by is None and versus is None:
            diagnostics, void, constant = self._diagnostics, "aliased", "pinned"
        else:
            diagnostics = self._diagnose(draws)
            void, constant = "not estimable", "fixed by the model"
            notes += anchored_groups(self._anchoring, by, versus).notes()
        table = pd.DataFrame(values, draws.columns, summaries.COLUMNS).join(diagnostics)
        table["note"] = np.select([draws.isna().any(), table["ess"].isna()], [void, constant], "")
        table.loc[table["note"] != "", ["std_error", "lower", "upper"]] = np.nan
        title = f"Posterior on the rating metric: means, sds and {100 * (1 - alpha):g}% HDIs"
        return Table.of(table, title, [*self._warnings, *notes])

    def predict_hdi(
        self,
        newdata: Any = None,
        which: str = "prob",
        alpha: float = 0.05,
        *,
        random: str = "conditional",
        unseen: str = "raise",
    ) -> pd.DataFrame:
        """Return posterior predictive probabilities, or other predictions, with their HDIs.

        Parameters
        ----------
        newdata, random, unseen
            As in a fit's `predict`. A known group has the effects drawn for it, not their mode.
        which : {"prob", "cumprob", "mean", "latent"}
            As in `predict`, except that the latent value is on the rating metric.
        alpha : float
            The intervals hold 1 - alpha of the posterior.

        Returns
        -------
        DataFrame
            `row` (the input's index), `level`, `estimate`, `std_error`, `lower` and `upper`.
        """
        mode = RandomMode(random, unseen)
        return summaries.predict_hdi(self._anchoring, self._draws, newdata, which, alpha, mode)

    def to_arviz(self) -> Any:
        """Return the draws for ArviZ: a `DataTree`, or an `InferenceData` before ArviZ 1."""
        draws = self.draws().loc[:, self._diagnostics["ess"].notna()]
        # xarray keeps the first two names for its dimensions, and a slash for its paths.
        names = [f"`{name}`" if name in ("chain", "draw") else name for name in draws]
        values = draws.to_numpy().T.reshape(len(names), self._chains, -1)
        variables = {name.replace("/", "÷"): v for name, v in zip(names, values, strict=True)}
        groups = {"posterior": variables, "sample_stats": self._draws.statistics}
        arviz = import_extra("arviz")
        if arviz.__version__.startswith("0."):  # the last series for Python 3.11
            return arviz.from_dict(**groups)
        return arviz.from_dict(groups)

    def plot(
        self,
        rows: str | Sequence[Any] | None = None,
        *,
        by: str | Sequence[str] | None = None,
        versus: float | None = None,
        alpha: float = 0.05,
        ax: Any = None,
    ) -> Any:
        """Draw a histogram of each posterior, with its mean and HDI.

        Parameters
        ----------
        rows : str or list, optional
            The rows of `summary` to draw, or with groups their quantities, such as
            ``"effect_size"``. By default, all that vary.
        by, versus, alpha
            As in `summary`.
        ax : Axes or array of Axes, optional
            Where to draw.

        Returns
        -------
        Axes or Figure
        """
        return plots.histograms(self.draws(by=by, versus=versus), rows, alpha, ax)

    def plot_probabilities(
        self, by: str | Sequence[str] | None = None, *, alpha: float = 0.05, ax: Any = None
    ) -> Any:
        """Draw each level's observed proportion, and its predicted one with an HDI.

        Parameters
        ----------
        by : str or list of str, optional
            Predictors that split the data into panels. A continuous one is cut at its quartiles.
        alpha, ax
            As in `plot`.

        Returns
        -------
        Axes or Figure
        """
        return plots.probabilities(self._anchoring, self._draws, by, alpha, ax)

    def plot_cuts(self, x: str, y: str, *, ax: Any = None) -> Any:
        """Draw the responses over two numeric predictors, with lines at the cut-points.

        A line is where the latent mean meets a cut-point: bold for the posterior mean, and thin
        for some of the draws. Other predictors are averaged over, as in `marginal_means`.

        Parameters
        ----------
        x, y : str
            The predictors.
        ax : Axes, optional
            Where to draw.

        Returns
        -------
        Axes
        """
        return plots.cut_lines(self._anchoring, self._anchored, x, y, ax)

    def __repr__(self) -> str:
        formula, count = str(self._anchoring.analysis.formulas), len(self._anchored) // self._chains
        return f"<Posterior {formula!r}, {self._chains} × {count:,} draws>"

    def _diagnose(self, draws: pd.DataFrame) -> pd.DataFrame:
        return summaries.diagnose(draws.to_numpy(), self._chains).set_axis(draws.columns)

    @cached_property
    def _diagnostics(self) -> pd.DataFrame:
        return self._diagnose(self.draws())

    @property
    def _warnings(self) -> list[str]:
        return summaries.convergence_warnings(self._diagnostics, self.n_divergent)


def posterior(
    fit: Result,
    draws: int = 1000,
    chains: int = 4,
    priors: Priors | dict[str, Any] | None = None,
    seed: Any = None,
    *,
    anchors: tuple[float, float] | None = None,
    tune: int = 200,
    target_accept: float = 0.9,
) -> Posterior:
    """Sample the posterior of a fit's model by NUTS, on the rating metric.

    Random effects are sampled with the parameters, so the fit's `nAGQ` plays no part. It warns
    if trajectories diverge or the chains have not mixed.

    Parameters
    ----------
    fit : CLMResult or CLMMResult
        The model and its data. As for `anchored`, it needs three levels and no nominal terms.
    draws, chains : int
        How many draws to keep from each chain, and how many chains to run.
    priors : Priors or dict, optional
        By default those of Kruschke's chapter 23.
    seed : int or numpy.random.Generator, optional
    anchors : (low, high), optional
        As in `anchored`.
    tune : int
        How many draws each chain spends on tuning first.
    target_accept : float
        The sampler's acceptance rate. A higher one takes shorter steps, which diverge less.

    Returns
    -------
    Posterior
    """
    anchoring = anchoring_of(fit, anchors, "posterior")
    priors, settings = (
        with_defaults(priors, anchoring),
        Settings(draws, chains, tune, target_accept),
    )
    sampled = sample(anchoring.analysis.fit, Parametrisation(anchoring, priors), settings, seed)
    result = Posterior(anchoring, priors, sampled)
    for message in result._warnings:
        warn(message)
    return result


def anchoring_of(fit: Result, anchors: Any, function: str) -> Anchoring:
    """Return a fit's anchoring, after checking that its posterior can be sampled."""
    if not isinstance(fit, Result):
        raise ClmError(f"{function} takes a fit from clm or clmm, not a {type(fit).__name__}.")
    refuse_survey(fit._analysis, "A posterior", "the fit's anchored() and anova()")
    if (cov_type := fit._analysis.fit.options.cov_type) != "nonrobust":
        raise ClmError(
            f"A posterior takes the likelihood to be right, which cov_type={cov_type!r} does not "
            "assume. Refit with cov_type='nonrobust', and give any clusters a random term."
        )
    if (count := fit._analysis.fit.placed_levels.size) > MAX_LEVELS:
        raise ClmError(
            f"{function} samples every threshold, and the response has {count:,} levels; the "
            f"limit is {MAX_LEVELS}. Round the response."
        )
    return Anchoring.of(fit._analysis, anchors)
