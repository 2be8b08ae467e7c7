"""A Dask frame as `Data`. Workers keep nothing between passes, so a lost one costs only time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from clmpy.design.columns import as_factor
from clmpy.design.design import Design
from clmpy.errors import ClmError
from clmpy.fitting.data import Data, InMemory, Result
from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.mixed.grouping import Grouping, count_groups
from clmpy.mixed.rules import Rule
from clmpy.numerics.arrays import Floats
from clmpy.numerics.objective import Evaluation, Objective, add_up
from clmpy.partitioned.frames import Partitions
from clmpy.partitioned.reader import Reader

MAX_PATTERNS = 10_000
_SUBSAMPLE_ROWS = 100_000


def refuse(what: str) -> NoReturn:
    """Refuse what cannot be done by partition."""
    raise ClmError(f"{what} needs the rows in memory, not in a Dask frame.")


@dataclass(frozen=True)
class PartitionedData(Data):
    """Partitions, with the design that codes each of them and what is then done to its rows."""

    partitions: Partitions
    design: Design
    counts: Floats  # the weight at each declared level
    clustered: bool = False
    transforms: tuple[Callable[[Rows], Rows], ...] = ()

    @classmethod
    def of(cls, partitions: Partitions, design: Design, clustered: bool) -> "PartitionedData":
        """Count the levels, in one pass."""
        data, size = (
            cls(partitions, design, np.empty(0), clustered),
            len(design.observations.response.levels),
        )
        if not (counts := data.map(lambda rows: np.bincount(rows.level, rows.weights, size))):
            raise ClmError("Every weight is zero, so there is nothing to fit.")
        return replace(data, counts=np.sum(counts, axis=0))

    @property
    def rows(self) -> Rows:
        """See `Data.rows`."""
        refuse("This")

    @property
    def template(self) -> Rows:
        """See `Data.template`."""
        rows = self.design.rows
        return self._transformed(replace(rows, cluster=rows.level if self.clustered else None))

    def map(self, function: Callable[[Rows], Result]) -> list[Result]:
        """See `Data.map`."""
        return self._gather(function, whole=False)

    def map_parts(self, function: Callable[[Rows], Result]) -> list[Result]:
        """See `Data.map_parts`."""
        return self._gather(function, whole=True)

    def transform(self, function: Callable[[Rows], Rows]) -> Data:
        """See `Data.transform`."""
        return replace(self, transforms=(*self.transforms, function))

    def subsample(self, at_least: int) -> Data | None:
        """See `Data.subsample`. It comes from the first partition."""
        if self.partitions.n_rows < 2 * max(at_least, _SUBSAMPLE_ROWS):
            return None
        found = self.partitions.gather(_subsample, self._for_workers, only=slice(1))
        return InMemory(found[0]) if found and len(found[0]) >= at_least else None

    def level_counts(self, n_levels: int) -> Floats:
        """See `Data.level_counts`."""
        return self.counts

    def group_counts(self) -> list[int]:
        """Count the groups of each factor."""
        return np.sum(
            self.map_parts(lambda rows: count_groups(rows.weighted().groups)), axis=0
        ).tolist()

    def grouping(self, model: Model) -> Grouping:
        """See `Data.grouping`. Factors that are crossed in any partition count as crossed."""
        groupings = self.map_parts(lambda rows: Grouping.of(rows.groups, model.widths))
        return max(groupings, key=lambda grouping: len(grouping.crossed))

    def nominal_patterns(self) -> Floats:
        """See `Data.nominal_patterns`."""
        return _extremes(np.hstack(self.map(lambda rows: _extremes(rows.nominal))))

    def likelihood(self, model: Model, grouping: Grouping | None, rule: Rule | None) -> Objective:
        """See `Data.likelihood`."""
        return _Likelihood(self, model, rule)

    def _gather(self, function: Callable[[Rows], Result], whole: bool) -> list[Result]:
        found = self.partitions.gather(_on_partition, self._for_workers, function, whole)
        return [result for results in found for result in results]

    @property
    def _for_workers(self) -> "PartitionedData":
        """These data without the frame, which must not travel with each task."""
        return replace(self, partitions=None)  # type: ignore[arg-type]

    def _rows_of(self, reader: Reader, design: Design) -> Rows:
        rows = design.rows
        if self.clustered and reader.cluster:
            clusters = as_factor(design.observations.sample.columns[reader.cluster])
            rows = replace(rows, cluster=clusters.codes)
        return self._transformed(rows)

    def _transformed(self, rows: Rows) -> Rows:
        for function in self.transforms:
            rows = function(rows)
        return rows


def _on_partition(
    reader: Reader,
    frame: pd.DataFrame,
    data: PartitionedData,
    function: Callable[[Rows], Any],
    whole: bool,
) -> list[Any]:
    with np.errstate(all="ignore"):
        return [
            function(data._rows_of(reader, d)) for d in reader.designs(data.design, frame, whole)
        ]


def _subsample(reader: Reader, frame: pd.DataFrame, data: PartitionedData) -> Rows | None:
    design = reader.design(data.design, frame.iloc[:: max(len(frame) // _SUBSAMPLE_ROWS, 1)])
    return data._rows_of(reader, design) if design and design.rows.weights.any() else None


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
