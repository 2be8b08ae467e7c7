"""A Dask frame as `Data`. Workers keep nothing between passes, so a lost one costs only time."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from clmpy.design.design import Design
from clmpy.errors import ClmError, NotInMemoryError
from clmpy.fitting.data import Data, InMemory, Result
from clmpy.fitting.survey_design import SurveyDesign
from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.mixed.grouping import Grouping
from clmpy.mixed.rules import Rule
from clmpy.numerics.arrays import Floats
from clmpy.numerics.objective import Evaluation, Objective, add_up
from clmpy.numerics.unlocked import cached_property
from clmpy.partitioned.partitions import Partitions, Reader
from clmpy.partitioned.survey import on_part

MAX_PATTERNS = 10_000
_SUBSAMPLE_ROWS = 100_000


@dataclass(frozen=True)
class PartitionedData(Data):
    """Partitions, with the design that codes each of them and what is then done to its rows."""

    partitions: Partitions
    examples: Design
    counts: Floats  # the weight at each declared level
    n_rows: int
    clustered: bool
    transforms: tuple[Callable[[Rows], Rows], ...] = ()
    # By the template's nominal columns, so that transforms which keep those share one pass.
    _patterns: dict[bytes, Floats] = field(default_factory=dict)

    @property
    def rows(self) -> Rows:
        """See `Data.rows`."""
        raise NotInMemoryError.for_caller()

    @cached_property
    def template(self) -> Rows:
        """See `Data.template`."""
        return self._rows_of(self.examples)

    def map(self, function: Callable[[Rows], Result]) -> list[Result]:
        """See `Data.map`."""
        return self._map(function, whole=False)

    def map_parts(self, function: Callable[[Rows], Result]) -> list[Result]:
        """See `Data.map_parts`."""
        return self._map(function, whole=True)

    def map_survey(self, function: Callable[..., Result], survey: SurveyDesign) -> list[Result]:
        """See `Data.map_survey`."""
        job = partial(on_part, function, self._rows_of, self.partitions.reader.strata, survey)
        return self.partitions.map_batches([self.examples], job, whole=survey.clustered)

    def transform(self, function: Callable[[Rows], Rows]) -> Data:
        """See `Data.transform`."""
        return replace(self, transforms=(*self.transforms, function))

    def subsample(self, at_least: int) -> Data | None:
        """See `Data.subsample`. It comes from the first partition."""
        if self.n_rows < 2 * max(at_least, _SUBSAMPLE_ROWS):
            return None
        job = partial(_subsample, self.partitions.reader, self.examples, self._rows_of)
        found = self.partitions.map(job, only=slice(1))
        return InMemory(found[0]) if found and len(found[0]) >= at_least else None

    def level_counts(self, n_levels: int) -> Floats:
        """See `Data.level_counts`."""
        return self.counts

    def grouping(self, model: Model) -> Grouping:
        """See `Data.grouping`. Factors that are crossed in any partition count as crossed."""
        if len(self.template.groups) == 1:
            return Grouping.of(self.template.groups, model.widths)
        groupings = self.map_parts(lambda rows: Grouping.of(rows.groups, model.widths))
        return max(groupings, key=lambda grouping: len(grouping.crossed))

    def nominal_patterns(self) -> Floats:
        """See `Data.nominal_patterns`."""
        if (key := self.template.nominal.tobytes()) not in self._patterns:
            found = self.map(lambda rows: _extremes(rows.nominal))
            self._patterns[key] = _extremes(np.hstack(found))
        return self._patterns[key]

    def likelihood(self, model: Model, grouping: Grouping | None, rule: Rule | None) -> Objective:
        """See `Data.likelihood`."""
        return _Likelihood(self, model, rule)

    def _map(self, function: Callable[[Rows], Result], whole: bool) -> list[Result]:
        rows_of = self._rows_of
        return self.partitions.map_batches([self.examples], lambda d: function(rows_of(d)), whole)

    @property
    def _rows_of(self) -> Callable[[Design], Rows]:
        """From a batch's design to its rows. It holds no frame, so it can be sent to workers."""
        return partial(_transformed, self.clustered, self.transforms)


def _transformed(
    clustered: bool, transforms: tuple[Callable[[Rows], Rows], ...], design: Design
) -> Rows:
    rows = design.data(clustered, threads=1).rows
    for function in transforms:
        rows = function(rows)
    return rows


def _subsample(
    reader: Reader, examples: Design, rows_of: Callable[[Design], Rows], frame: pd.DataFrame
) -> Rows | None:
    design = reader.design(examples, frame.iloc[:: max(len(frame) // _SUBSAMPLE_ROWS, 1)])
    return rows_of(design) if design and design.rows.weights.any() else None


def _extremes(nominal: Floats) -> Floats:
    """Keep enough nominal patterns to tell whether thresholds cross on any row."""
    if len(nominal) <= 2:
        return nominal[:, [nominal[-1].argmin(), nominal[-1].argmax()]]
    distinct = pd.DataFrame(nominal.T).drop_duplicates().to_numpy().T
    if distinct.shape[1] > MAX_PATTERNS:
        raise ClmError(
            f"On a Dask frame, several nominal columns may have {MAX_PATTERNS:,} distinct rows, "
            "since the thresholds' order is checked on each. Round them."
        )
    return distinct


class _Likelihood(Objective):
    """The sum of the partitions' likelihoods."""

    def __init__(self, data: PartitionedData, model: Model, rule: Rule | None) -> None:
        self._data, self._model, self._rule = data, model, rule

    @property
    def exact_information(self) -> bool:
        return not self._model.blocks

    @property
    def size(self) -> float:
        return float(self._data.counts.sum())

    def __call__(self, x: Floats, information: bool = False) -> Evaluation:
        return add_up(self._map(x, lambda likelihood: likelihood(x, information)))

    def observed_information(self, x: Floats) -> Any:
        """Let each partition difference its own gradient, so that the whole takes one pass."""
        first, *others = self._map(x, lambda likelihood: likelihood.observed_information(x))
        return sum(others, first)

    def _map(self, x: Floats, function: Callable[[Objective], Result]) -> list[Result]:
        job = partial(_with_likelihood, self._model, self._rule, x, function)
        return self._data.map_parts(job) if self._model.blocks else self._data.map(job)


def _with_likelihood(
    model: Model, rule: Rule | None, x: Floats, function: Callable[[Objective], Result], rows: Rows
) -> Result:
    data = InMemory(rows, threads=1)  # Dask supplies the parallelism
    likelihood = data.likelihood(model, data.grouping(model) if model.blocks else None, rule)
    if model.blocks:
        likelihood(x)  # find the modes, which the next evaluation refines
    return function(likelihood)
