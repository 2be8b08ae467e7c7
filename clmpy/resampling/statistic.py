"""A statistic of the user's own, and the resampled data that it is computed from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.columns import Factor, as_factor, label, take
from clmpy.design.design import Design
from clmpy.design.observations import Observations, distinct_rows
from clmpy.design.reading import source_columns
from clmpy.design.sample import FloatBlock, Sample
from clmpy.design.survey import SurveyColumns
from clmpy.errors import ClmError
from clmpy.fitting.survey_design import SurveyDesign
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Codes, Floats, Indices


def as_series(value: Any) -> pd.Series:
    """Read what a statistic returned."""
    try:
        if isinstance(value, Mapping | pd.Series):
            return pd.Series(value).astype(float)
        if value is not None and (values := np.asarray(value, dtype=float)).ndim < 2:
            return pd.Series(values.ravel(), None if values.ndim else ["statistic"])
    except (TypeError, ValueError):
        pass
    raise ClmError(
        "statistic= must return a number, or a list, dict or Series of numbers, and it returned "
        f"a {type(value).__name__}. From a table, select one column, such as ['estimate']."
    )


def aligned(values: pd.Series, index: pd.Index) -> Floats:
    """Put a resample's values in the original's order. A label that is absent gets NaN."""
    if values.index.equals(index):
        return values.to_numpy()
    if isinstance(index, pd.RangeIndex):
        raise KeyError("another number of unlabelled values")
    return values[~values.index.duplicated(keep=False)].reindex(index).to_numpy()


class SampleRows:
    """The sample's rows of positive weight, none merged, to be resampled with all their columns."""

    def __init__(self, analysis: Analysis) -> None:
        self._design, seen = analysis.design, analysis.design.observations
        weights = np.ones(len(seen.sample)) if seen.sample.weights is None else seen.sample.weights
        self._places = np.flatnonzero(weights)
        self._weights = weights[self._places]
        self._merged = self._places if seen.row_of is None else seen.row_of[self._places]
        rows = analysis.fit.rows.take(self._merged)
        # The fit's weights differ from the sample's where groups have weights of their own.
        ratio = rows.weights / seen.weights[self._merged]
        self.rows = replace(rows, weights=self._weights * ratio)
        self.survey: SurveyDesign | None = None
        if survey := analysis.survey:
            self.survey = replace(survey.of_weighted_rows(), row=None)

    def design(self, rows: Rows, source: Indices, copy_of: Codes | None) -> Design:
        """Return a resample under the fit's coding, so with the same knots and contrasts.

        `source` is each row's place in `self.rows`. `copy_of` tells apart the draws of a group.
        """
        seen, merged = self._design.observations, self._merged[source]
        old = self.rows.with_overall_weights().weights[source]
        weights = self._weights[source] * rows.with_overall_weights().weights / old
        labels = {v: _relabelled(take(f, merged), copy_of) for v, f in seen.labels.items()}
        cluster = None if rows.cluster is None else as_factor(rows.cluster).compact()
        sample = self._sample(self._places[source], rows, labels)
        observations = Observations(
            replace(sample, weights=weights, cluster=cluster),
            seen.expressions,
            seen.response,
            rows.level,
            weights,
            {variable: take(column, merged) for variable, column in seen.predictors.items()},
            labels,
            cluster,
            row_of=None,
            warnings=(),
            donors=None,
        )
        if survey := self.survey:
            observations.survey_designs[tuple(self._design.formulas.groups)] = replace(
                survey, weights=weights, unit=survey.unit[source], n_rows=source.size
            )
        return replace(self._design, observations=observations)

    def _sample(self, places: Indices, rows: Rows, labels: Mapping[Any, Factor]) -> Sample:
        """Select the columns, except the response's, which a resample may have drawn anew."""
        seen = self._design.observations
        sample, predictors = seen.sample, source_columns(seen.predictors, seen.expressions)
        names = [*predictors, *source_columns(labels, seen.expressions)]
        columns = {name: take(sample.columns[name], places) for name in names}
        columns |= {
            v.name: f for v, f in labels.items() if v.is_column and v.name not in predictors
        }
        kept = places if sample.kept is None else sample.kept[places]
        return replace(
            sample,
            columns=columns,
            index=sample.index[places],
            kept=kept,
            block=FloatBlock(np.empty((0, 0)), {}),
            survey=sample.survey and self._with_group_weights(sample.survey, rows, kept),
        )

    def _with_group_weights(
        self, survey: SurveyColumns, rows: Rows, kept: Indices
    ) -> SurveyColumns:
        if rows.group_weights is None:
            return survey
        columns = np.ones((len(rows.groups), survey.weights.size))
        columns[:, kept] = rows.group_weights
        factors = [term.name for term in self._design.formulas.groups]
        names = {f"group_weights[{name}]": "resampled" for name in factors} | survey.names
        return replace(survey, group_weights=dict(zip(factors, columns, strict=True)), names=names)


def _relabelled(column: Any, copy_of: Codes | None) -> Factor:
    """Make a group that was drawn twice into two groups."""
    factor = as_factor(column).compact()
    if copy_of is None:
        return factor
    codes, first = distinct_rows([copy_of, factor], sort=True)
    levels = [f"{label(factor.levels[factor.codes[i]])} (draw {copy_of[i]})" for i in first]
    return Factor(codes.astype(np.int32), levels)
