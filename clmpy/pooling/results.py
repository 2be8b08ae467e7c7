"""`pool` and its result: documented methods that delegate."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from clmpy.effects.marginal import EffectOptions
from clmpy.effects.means import MarginalMeans, marginal_means
from clmpy.errors import ClmError, check_choice, quote
from clmpy.inference import selection
from clmpy.inference.collinearity import location_covariance, vif
from clmpy.inference.estimates import chosen_parameters
from clmpy.inference.terms import term_table
from clmpy.inference.variances import variance_table
from clmpy.numerics.arrays import Floats
from clmpy.pooling import estimates, tests
from clmpy.pooling.imputations import Imputations
from clmpy.prediction.outcomes import Outcomes
from clmpy.prediction.predict import QUANTITIES, wide_table
from clmpy.prediction.predictor import RandomMode
from clmpy.report.document import Document
from clmpy.results.notes import notes_of, warnings_of
from clmpy.results.results import Result
from clmpy.results.side_by_side import ModelNames
from clmpy.results.summary import Summary, model_facts, summary_of, tidy_table

_BY_LIKELIHOOD = {"llf", "aic", "bic", "anode", "profile", "slice", "step"}
_BY_ROWS = {"bootstrap", "simulate", "residuals"}
_UNPOOLED_FACTS = {"Log-likelihood", "AIC", "BIC", "Converged", "Solver"}


def pool(fits: Iterable[Result]) -> "PooledResult":
    """Combine the fits of one model to multiply imputed data, by Rubin's rules.

    Where spline knots, the constants of a transform such as ``scale(x)``, or the centre of a scale
    column differ between the imputations, the fits are repeated with common ones.

    Parameters
    ----------
    fits : list of CLMResult or CLMMResult
        Two or more converged fits, one for each completed data set. They must have the same
        formulas, options, levels and aliased columns.

    Returns
    -------
    PooledResult
    """
    several = isinstance(fits, Iterable) and not isinstance(fits, Mapping | pd.DataFrame)
    given: list[Any] = list(fits) if several else [fits]
    for fit in given:
        if not isinstance(fit, Result):
            raise ClmError(
                f"pool() takes a list of fits from clm or clmm, and got a {type(fit).__name__}."
            )
    if len(given) < 2:
        raise ClmError(f"pool() needs the fits of two or more imputations, and got {len(given)}.")
    return PooledResult(Imputations.of([fit._analysis for fit in given]))


class PooledResult:
    """The fits to multiply imputed data, from `pool`. It has no likelihood.

    Every quantity is computed in each fit, and pooled on the scale on which its limits are formed.
    Tests and limits use t and F distributions on `den_df`, with the `inflation` of any small-sample
    correction. `fmi` is the fraction of missing information. The methods take the arguments of
    those of `CLMResult` and `CLMMResult`.
    """

    def __init__(self, imputations: Imputations) -> None:
        self._imputations, self._first = imputations, imputations.first
        self._parameters = estimates.PooledParameters(imputations)

    @property
    def params(self) -> pd.Series:
        """The estimates, without variance components. An aliased column has NaN."""
        return self._by_name(self._parameters.pooled.estimate)

    @property
    def bse(self) -> pd.Series:
        """The standard errors of `params`, within and between imputations together."""
        return self._by_name(self._parameters.pooled.std_error)

    @property
    def tvalues(self) -> pd.Series:
        """The Wald statistics, `params` / `bse`."""
        return self._by_name(self._parameters.figures(0.05)["statistic"])

    @property
    def pvalues(self) -> pd.Series:
        """The two-sided p-values of `tvalues`."""
        return self._by_name(self._parameters.figures(0.05)["p_value"])

    @property
    def n_imputations(self) -> int:
        """The number of fits."""
        return len(self._imputations.analyses)

    @property
    def nobs(self) -> float:
        """The number of observations in one imputation; their mean, if it varies."""
        return self._imputations.nobs

    @property
    def n_params(self) -> int:
        """The number of parameters, with variance components and without aliased ones."""
        return self._first.fit.model.size

    @property
    def levels(self) -> list[Any]:
        """The response's levels, lowest first."""
        return list(self._first.design.observations.response.levels)

    @property
    def formula(self) -> str:
        """The main formula, with its terms written out."""
        return str(self._first.formulas)

    @property
    def model(self) -> ModelNames:
        """The names of the response and of `params`, where statsmodels' tables look for them."""
        return ModelNames.of(self._first)

    @property
    def notes(self) -> list[str]:
        """The fits' warnings and notes, and those on the pooling."""
        analyses, names = self._imputations.analyses, self._first.parameters.names
        counts = Counter(str(note) for a in analyses for note in [*warnings_of(a), *notes_of(a)])
        notes = [
            note if count == len(analyses) else f"In {count} of {len(analyses)} imputations: {note}"
            for note, count in counts.items()
        ]
        if (boundary := np.flatnonzero(np.any([a.fit.on_boundary for a in analyses], 0))).size:
            notes.append(
                f"On the boundary in some imputation: {quote(names[j] for j in boundary)}. Such an "
                "estimate is the plain mean, and has no standard error."
            )
        return [*notes, *self._imputations.notes]

    def cov_params(self) -> pd.DataFrame:
        """Return the total covariance matrix of `params`."""
        return self._parameters.covariance()

    def tidy(
        self, exponentiate: bool = False, alpha: float = 0.05, method: str = "wald"
    ) -> pd.DataFrame:
        """Tabulate every parameter as `CLMResult.tidy` does, with `den_df` and `fmi`."""
        check_choice("method", method, ["wald", "profile"])
        if method == "profile":
            raise ClmError(f"A profile {tests.NO_LIKELIHOOD}. Use method='wald'.")
        columns, notes = self._parameters.columns(alpha), [self._imputations.note]
        return tidy_table(self._first, columns, exponentiate, alpha, notes)

    def conf_int(
        self, alpha: float = 0.05, method: str = "wald", params: str | Sequence[str] | None = None
    ) -> pd.DataFrame:
        """Return Wald limits, `lower` and `upper`, for every parameter or for `params`."""
        names = [self._first.parameters.names[j] for j in chosen_parameters(self._first, params)]
        return self.tidy(False, alpha, method).loc[names, ["lower", "upper"]]

    def varcorr(self) -> pd.DataFrame:
        """Tabulate the variance components of mixed fits. `tidy()` has their limits."""
        if not self._first.fit.model.blocks:
            raise ClmError("These fits have no random terms, and so no variance components.")
        return variance_table(self._first, self._parameters.pooled.estimate)

    def summary(
        self,
        alpha: float = 0.05,
        *,
        exponentiate: bool = False,
        labels: Mapping[str, str] | None = None,
        digits: int = 4,
    ) -> Summary:
        """Summarise the pooled fit; see `CLMResult.summary`."""
        first, columns = self._first, self._parameters.columns(alpha)
        method = "Rubin's rules, with Barnard and Rubin's df."
        notes = [*self.notes, f"{method} fmi is the fraction of missing information."]
        if reference := first.fit.reference:
            notes.append(f"In each fit: {reference.description} tidy() gives any inflation.")
        title = f"Pooled Cumulative Link {'Mixed ' * bool(first.fit.model.blocks)}Model Results"
        page = Document(title, list(self._facts(labels)), (), notes)
        return summary_of(first, page, columns, alpha, exponentiate, labels, digits)

    def _facts(self, labels: Mapping[str, str] | None) -> Iterator[tuple[str, str]]:
        each = [dict(model_facts(analysis, labels)) for analysis in self._imputations.analyses]
        for name in each[0]:
            if name not in _UNPOOLED_FACTS:
                values = sorted({facts[name] for facts in each if name in facts})
                yield name, " or ".join(values) if len(values) < 4 else f"{each[0][name]} (varies)"
        yield "Imputations", str(self.n_imputations)

    def anova(self, type: int = 2, test: str | None = None) -> pd.DataFrame:
        """Test each term by D1; see `CLMResult.anova`."""
        return tests.term_tests(self._imputations, partial(term_table, kind=type), test)

    def drop1(self, test: str | None = None) -> pd.DataFrame:
        """Test each location term that no other contains, by D1."""
        return tests.term_tests(self._imputations, selection.drop_one, test)

    def nominal_test(self, test: str | None = None) -> pd.DataFrame:
        """Test by D1 whether each term acts alike on all thresholds. It refits each imputation."""
        return tests.term_tests(self._imputations, selection.nominal_test, test)

    def scale_test(self, test: str | None = None) -> pd.DataFrame:
        """Test by D1 whether each location term changes the scale. It refits each imputation."""
        return tests.term_tests(self._imputations, selection.scale_test, test)

    def wald_test(self, hypothesis: Any, alpha: float = 0.05) -> pd.DataFrame:
        """Test linear equations by D1, or pool a function's values; see `CLMResult.wald_test`."""
        if callable(hypothesis):
            return tests.function_test(self._imputations, hypothesis, alpha)
        return tests.wald_test(self._imputations, hypothesis)

    def predict(
        self,
        newdata: Any = None,
        which: str = "prob",
        *,
        level: Any = None,
        q: float | Sequence[float] | None = None,
        **options: Any,
    ) -> Any:
        """Return the estimates of `predict_ci`, laid out as by `CLMResult.predict`."""
        check_choice("which", which, QUANTITIES)
        table = self.predict_ci(newdata, which, level=level, q=q, **options)
        outcomes = Outcomes.of(self._first.design.observations.response, which, level, q)
        values = table["estimate"].to_numpy().reshape(-1, outcomes.codes.size)
        index = pd.Index(table["row"].iloc[:: values.shape[1]].tolist())
        return wide_table(index, outcomes, values, several=pd.api.types.is_list_like(q))

    def predict_ci(
        self,
        newdata: Any = None,
        which: str = "prob",
        alpha: float = 0.05,
        *,
        level: Any = None,
        q: float | Sequence[float] | None = None,
        random: str = "conditional",
        unseen: str = "raise",
        percentile: float | None = None,
    ) -> pd.DataFrame:
        """Predict for new rows, with standard errors and limits; see `CLMResult.predict_ci`.

        Each probability is pooled on the logit scale, so a row's sum is only close to 1.
        """
        if newdata is None:
            raise ClmError("The fits' own rows differ between imputations. Pass newdata.")
        if percentile is not None and not self._first.fit.model.blocks:
            raise ClmError("percentile= picks a group, and these fits have no random terms.")
        mode = RandomMode(random, unseen, percentile)
        return estimates.predictions(self._imputations, newdata, which, alpha, mode, level, q)

    def marginal_means(
        self,
        factors: str | Sequence[str],
        by: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        which: str = "latent",
        **options: Any,
    ) -> MarginalMeans:
        """Pool the marginal means, and their contrasts; see `CLMResult.marginal_means`."""
        analyses = self._imputations.analyses
        parts = [marginal_means(a, factors, by, at, which, **options) for a in analyses]
        return estimates.means(self._imputations, parts)

    def marginal_effects(
        self,
        variables: str | Sequence[str] | None = None,
        *,
        by: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        which: str | Sequence[str] | None = None,
        comparison: str = "difference",
        level: Any = None,
        q: float | Sequence[float] | None = None,
        random: str = "marginal",
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Pool the average marginal effects; see `CLMResult.marginal_effects`."""
        options = EffectOptions(variables, by, at, which, comparison, level, q, random, alpha)
        return estimates.effects(self._imputations, options)

    def goodness_of_fit(self) -> pd.DataFrame:
        """Pool the indices of fit that need no likelihood; those of mixed fits are plain means."""
        return estimates.indices(self._imputations)

    def vif(self) -> pd.DataFrame:
        """Return variance inflation factors, from the mean covariance within the imputations."""
        within = np.mean([*map(location_covariance, self._imputations.analyses)], axis=0)
        return vif(self._first, within, [self._imputations.note])

    def _by_name(self, values: Floats) -> pd.Series:
        parameters = self._first.parameters
        return pd.Series(values[parameters.fixed].copy(), parameters.names[parameters.fixed])

    def __getattr__(self, name: str) -> Any:
        if name in _BY_LIKELIHOOD:
            raise AttributeError(f"{name} {tests.NO_LIKELIHOOD}. Use anova() or wald_test().")
        if name in _BY_ROWS:
            raise AttributeError(f"{name} needs one data set. Call it on each imputation's fit.")
        raise AttributeError(f"'PooledResult' object has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"<PooledResult {self.formula!r}, {self.n_imputations} imputations>"
