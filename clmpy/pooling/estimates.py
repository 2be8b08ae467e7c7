"""Pooled parameters, predictions and averages: computed in each fit, then combined by `rubin`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.effects.averages import Averages, Figures
from clmpy.effects.marginal import EffectOptions, MarginalEffect, each_effect, effects_table
from clmpy.effects.means import MarginalMeans
from clmpy.inference import estimates
from clmpy.inference.indices import fit_indices
from clmpy.numerics.arrays import Floats
from clmpy.numerics.unlocked import cached_property
from clmpy.pooling.imputations import Imputations, require_same
from clmpy.pooling.rubin import Pooled, Range, rubin, total_covariance
from clmpy.prediction.predict import predict_ci
from clmpy.prediction.predictor import RandomMode
from clmpy.prediction.probabilities import value_range
from clmpy.report.tables import Table
from clmpy.significance import NullDistribution, reported_gradients


@dataclass(frozen=True)
class PooledParameters:
    """Every parameter, in the layout of the full model."""

    imputations: Imputations

    @cached_property
    def pooled(self) -> Pooled:
        """The estimates and their null distributions."""
        return self._pool(_parameter_figures)

    @cached_property
    def _for_limits(self) -> Pooled:
        """As in a single fit, the limits of variances come from any adjusted likelihood."""
        if not self.imputations.first.fit.model.blocks:
            return self.pooled
        return self._pool(lambda analysis: _parameter_figures(analysis, adjusted=True))

    def _pool(self, figures: Callable[[Analysis], Figures]) -> Pooled:
        each, ends = self.imputations.analyses, Range(*estimates.ranges(self.imputations.first))
        return rubin([*map(figures, each)], self.imputations.residual_df, ends)

    def figures(self, alpha: float) -> Figures:
        """Return the numeric columns of `tidy()`. A bounded parameter has no test against zero."""
        null = np.where(np.isfinite(self.pooled.range.low), np.nan, 0)
        figures = self.pooled.test(null) | self._for_limits.limits(alpha)
        figures["den_df"] = self._for_limits.null.columns()["den_df"]
        return figures | {"fmi": figures.pop("fmi")}

    @property
    def notes(self) -> Any:
        """The reason for each parameter's missing numbers."""
        fits = [analysis.fit for analysis in self.imputations.analyses]
        counts = np.sum([fit.on_boundary for fit in fits], axis=0)
        notes = [f"on the boundary in {k} of {len(fits)} imputations" if k else "" for k in counts]
        return self.pooled.null.noted(np.where(fits[0].aliased, "aliased", notes))

    def columns(self, alpha: float) -> estimates.Columns:
        """Return all the columns of `tidy()`."""
        roles = self.imputations.first.parameters.roles
        return {"role": roles, **self.figures(alpha), "note": self.notes}

    def covariance(self) -> pd.DataFrame:
        """Return the total covariance of the parameters other than variance components."""
        each, fixed = self.imputations.analyses, self.imputations.first.parameters.fixed
        within: Any = sum(map(estimates.covariance_table, each))
        values = np.array([analysis.fit.estimates[fixed] for analysis in each])
        total = total_covariance(values, within / len(each))
        ratio = self.pooled.std_error[fixed] / np.sqrt(np.diag(total))  # 1 unless it is bounded
        return total * np.outer(ratio, ratio)


def _parameter_figures(analysis: Analysis, adjusted: bool = False) -> Figures:
    fit, null = analysis.fit, estimates.null_distribution(analysis)
    figures = _figures(fit.estimates, fit.standard_errors, null)
    if not adjusted:
        return figures
    source, random = fit.for_variances, np.isin(analysis.parameters.roles, ["sd", "cor"])
    own = random & fit.has_error & source.has_error
    null = NullDistribution.each(source, lambda: reported_gradients(source) * own[:, None])
    others = _figures(source.estimates, source.standard_errors, null)
    return {name: np.where(own, others[name], figures[name]) for name in figures}


def _figures(estimate: Floats, error: Floats, null: NullDistribution) -> Figures:
    adjustment = {"den_df": null.den_df, "inflation": null.inflation}
    return {"estimate": estimate, "std_error": error, **adjustment}


def predictions(
    imputations: Imputations,
    data: Any,
    which: str,
    alpha: float,
    mode: RandomMode,
    level: Any,
    q: Any,
) -> pd.DataFrame:
    """Pool the tables of `predict_ci`."""
    tables = [
        predict_ci(analysis, data, which, alpha, mode, level, q)
        for analysis in imputations.analyses
    ]
    scores = imputations.first.design.observations.response.scores
    pooled = _in_range(tables, imputations.residual_df, which, scores)
    return tables[0].iloc[:, :2].assign(**pooled.figures(), **pooled.limits(alpha))


def _in_range(figures: Sequence[Any], residual_df: float, which: str, scores: Any) -> Pooled:
    """Pool a quantity so that its limits stay in its range. A quantile's are cut off there."""
    pooled = rubin(figures, residual_df, Range(*value_range(which, scores)))
    if which != "quantile":
        return pooled
    return replace(pooled, range=Range(scores.min(), scores.max()))


@dataclass(frozen=True)
class PooledAverages:
    """Each imputation's `Averages`, used as one.

    The methods that make figures pool them. Any other method is a step, such as `to` or `compare`,
    and is taken in each imputation; any other attribute is the same in all.
    """

    parts: Sequence[Averages]
    residual_df: float

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "parts":
            raise AttributeError(name)
        if not callable(found := getattr(self.parts[0], name)):
            return found
        return lambda *args, **kwargs: replace(
            self, parts=[getattr(part, name)(*args, **kwargs) for part in self.parts]
        )

    @property
    def value(self) -> Floats:
        """The pooled estimates of a comparison."""
        return self._comparison.estimate

    @property
    def null(self) -> NullDistribution:
        """The null distributions of a comparison."""
        return self._comparison.null

    def limits(self, alpha: float) -> Figures:
        """See `Averages.limits`."""
        pooled = self._pool([part.limits(alpha) for part in self.parts])
        return pooled.figures() | pooled.limits(alpha)

    def wald_test(self, null: float = 0.0) -> Figures:
        """See `Averages.wald_test`. What is tested against another value than 0 has a range."""
        if not null:
            return self._comparison.test()
        return self._pool([part.wald_test(null) for part in self.parts]).test(null)

    def annotate(self, figures: Mapping[str, Floats]) -> Figures:
        """See `Averages.annotate`. A cell is invalid if it is so in any imputation."""
        invalid = np.any([part.invalid for part in self.parts], axis=0)
        return replace(self.parts[0], invalid=invalid).annotate(figures)

    @cached_property
    def _comparison(self) -> Pooled:
        return rubin([part.wald_test() for part in self.parts], self.residual_df)

    def _pool(self, figures: list[Figures]) -> Pooled:
        return _in_range(figures, self.residual_df, self.parts[0].which, self.parts[0].scores)


def means(imputations: Imputations, parts: Sequence[MarginalMeans]) -> MarginalMeans:
    """Pool each imputation's marginal means."""
    cells = ([*part._cells.itertuples(index=False, name=None)] for part in parts)
    require_same("the cells of the marginal means", cells, "Choose the values with at=.")
    notes = [
        note
        if all(note in part._notes for part in parts)
        else f"{note[:-1]} in the first imputation; each has its own means."
        for note in parts[0]._notes
    ]
    averages: Any = PooledAverages([part._averages for part in parts], imputations.residual_df)
    return replace(parts[0], _averages=averages, _notes=[*notes, imputations.note])


def effects(imputations: Imputations, options: EffectOptions) -> pd.DataFrame:
    """Pool each imputation's average marginal effects."""

    def pooled() -> Iterator[MarginalEffect]:
        each = (each_effect(analysis, options) for analysis in imputations.analyses)
        for parts in zip_longest(*each):
            advice = "Make it a factor, or impute only values that it can take."
            keys = (
                " ".join(map(str, [p.contrast, *p.group.values()])) if p else "none" for p in parts
            )
            require_same(f"the effects of {next(filter(None, parts)).term!r}", keys, advice)
            quantity: Any = PooledAverages([p.quantity for p in parts], imputations.residual_df)
            yield parts[0]._replace(quantity=quantity)

    table = effects_table(imputations.first, pooled(), options)
    table.attrs["notes"].append(imputations.note)
    return table


def indices(imputations: Imputations) -> pd.DataFrame:
    """Pool the indices of fit on the logit scale, or average those that have no errors."""
    tables, notes = zip(*map(fit_indices, imputations.analyses), strict=True)
    table = pd.DataFrame(np.mean(tables, axis=0), tables[0].index, tables[0].columns)
    if "std_error" in table:
        pooled = rubin(tables, imputations.residual_df, Range(0.0, 1.0))
        table = pd.DataFrame(pooled.figures() | pooled.limits(0.05), table.index)
    title = f"Goodness of fit: {imputations.first.formulas}"
    return Table.of(table, title, [" ".join([*notes[0], imputations.note])])
