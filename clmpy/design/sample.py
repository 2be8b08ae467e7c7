"""The rows that a model is fitted to: complete, checked, and copied from the caller."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from clmpy.design.columns import Column, Factor, as_factor, as_numbers, missing, take
from clmpy.design.source import Source, positions, shape_of
from clmpy.design.survey import Survey, SurveyColumns, checked_weights, named_columns
from clmpy.errors import ClmError, check_choice
from clmpy.numerics.arrays import Floats, Indices, Mask


@dataclass(frozen=True)
class FloatBlock:
    """A (k, n) array whose lines are the float columns, so that a design can be a view of it."""

    values: Floats
    line_of: dict[str, int]

    def view(self, names: Sequence[str]) -> Floats | None:
        """Return the named columns as one matrix, if they are successive lines."""
        lines = [self.line_of.get(name, -1) for name in names]
        if not lines or lines[0] < 0 or lines != [*range(lines[0], lines[0] + len(lines))]:
            return None
        return self.values[lines[0] : lines[-1] + 1]

    def __reduce__(self) -> Any:
        return FloatBlock, (np.empty((0, 0)), {})  # a pickle has the columns already


@dataclass(frozen=True)
class Sample:
    """The columns in use, without the rows that miss a value in any of them."""

    columns: dict[str, Column]
    index: pd.Index
    weights: Floats | None
    cluster: Factor | None
    kept: Indices | None  # positions in the caller's data, if rows were dropped
    n_dropped: int  # with those outside a survey's domain
    named: dict[str, str]  # the columns that weights= and cluster= named, if they did
    policy: str  # for missing values
    block: FloatBlock
    tallies: Mapping[str, Mapping[Any, int]] | None = None  # of labels, if these rows are examples
    survey: SurveyColumns | None = None
    n_outside: int = 0  # the rows outside its domain

    def __len__(self) -> int:
        return len(self.index)

    def revised(
        self, source: Source | None, names: Iterable[str], arguments: Mapping[str, Any]
    ) -> "Sample":
        """Read columns, weights or clusters for these same rows; none may be missing there."""
        changes: dict[str, Any] = dict.fromkeys(arguments)
        if "weights" in arguments:
            changes["survey"] = None
        if isinstance(weights := arguments.get("weights"), Survey):
            changes |= self._surveyed(source, weights)
        elif weights is not None:
            weights = as_numbers("weights", self._read(source, "weights", weights))
            changes["weights"] = _checked_weights("weights", weights)
        if (cluster := arguments.get("cluster")) is not None:
            changes["cluster"] = as_factor(self._read(source, "cluster", cluster))
        read, block = _copied({name: self._read(source, name, name) for name in names}, None)
        if read.keys().isdisjoint(self.block.line_of):
            block = self.block
        named = _column_names({**self.named, **arguments})
        return replace(self, columns=self.columns | read, named=named, block=block, **changes)

    def _surveyed(self, source: Source | None, survey: Survey) -> dict[str, Any]:
        """Read another design for these rows, which must be all that there are."""
        if self.kept is not None or survey.domain is not None:
            raise ClmError(
                "A survey design also needs the rows that are left out of the fit. Pass the whole "
                "frame as data=."
            )
        frame = pd.DataFrame(index=self.index)
        for name in named_columns(survey):
            column = self._read(source, name, name)
            if isinstance(column, Factor):
                column = np.array(column.levels, dtype=object)[column.codes]
            frame[name] = column
        read = read_sample(Source(frame), [], survey, None, "raise")
        return {"weights": read.weights, "survey": read.survey}

    def _read(self, source: Source | None, name: str, values: Any) -> Column:
        if isinstance(values, str) and source is None:
            column = self._held(values)
        elif isinstance(values, str) and source is not None:
            column = take(source.column(values), self.positions_in(source.index))
        else:
            column = self._aligned(source, name, values)
        if (gaps := missing(column)) is not None:
            raise ClmError(
                f"{name!r} is missing in {gaps.sum()} of the rows of this fit, so the two "
                "fits could not be compared. Drop those rows and fit both models anew."
            )
        return column

    def _held(self, name: str) -> Column:
        held = {column: getattr(self, role) for role, column in self.named.items()} | self.columns
        if self.survey and not self.survey.group_weights:
            own = self.survey.required.items()
            held = {k: c if self.kept is None else take(c, self.kept) for k, c in own} | held
        if name not in held:
            raise ClmError(f"The fit does not hold the column {name!r}. Pass the frame as data=.")
        return held[name]

    def _aligned(self, source: Source | None, name: str, values: Any) -> Column:
        """Read a value for each row: of the data passed, of the original data, or of the fit."""
        shape, n = shape_of(values), len(self)
        if source is not None and shape == source.index.shape:
            return take(source.aligned(name, values), self.positions_in(source.index))
        if self.kept is not None and shape == (n + self.n_dropped,):
            if not isinstance(values, pd.Series):
                values = pd.Series(values).array[self.kept]
            elif values.index[self.kept].equals(self.index):
                values = values.iloc[self.kept]
        return take(Source(pd.DataFrame(index=self.index)).aligned(name, values), np.arange(n))

    def positions_in(self, index: pd.Index) -> Indices:
        """Find these rows in an index, or refuse it."""
        if self.kept is not None and len(index) == len(self) + self.n_dropped:
            if index[self.kept].equals(self.index):
                return self.kept
        elif index.equals(self.index):
            return np.arange(len(self))
        if (rows := positions(self.index, index)) is None:
            raise ClmError(
                "data= does not hold the rows of this fit, going by its index. Pass the original "
                "frame with the new columns added, or start a new fit for other rows."
            )
        return rows


def read_sample(
    source: Source,
    names: Iterable[str],
    weights: Any,
    cluster: Any,
    policy: str,
    part: bool = False,
) -> Sample:
    """Read the named columns, weights and clusters, and apply one mask of missing rows to all.

    `weights` may be a `Survey`. Its weights are scaled so that the positive ones have a mean of 1,
    unless the rows are only a `part` of the data, which may also have no usable row.
    """
    check_choice("missing", policy, ["drop", "raise"])
    if not len(source.index):
        raise ClmError("The data have no rows.")
    columns = {name: source.column(name) for name in names}
    named = _column_names({"weights": weights, "cluster": cluster})
    extras: dict[str, Column] = {}
    survey = SurveyColumns.read(source, weights) if isinstance(weights, Survey) else None
    if survey:
        extras, weights, weights_name = survey.required, survey.weights, survey.names["weights"]
    elif weights is not None:
        weights_name = named.get("weights", "weights")
        extras[weights_name] = weights = as_numbers(
            weights_name, source.aligned("weights", weights)
        )
    if cluster is not None:
        cluster_name = named.get("cluster", "cluster")
        extras[cluster_name] = cluster = as_factor(source.aligned("cluster", cluster))

    owned, block = _copied(columns, None)
    kept = _usable_rows([*owned.items(), *extras.items()], survey, policy, part)
    if survey and kept is not None and not survey.cluster:
        survey = replace(survey, variables=owned)
    index = source.index if kept is None else source.index[kept]
    if kept is not None:
        owned, block = _copied(owned, kept)
    if weights is not None:
        weights = weights.copy() if kept is None else weights[kept]
        weights = weights if part else _checked_weights(weights_name, weights)
    if cluster is not None and kept is not None:
        cluster = take(cluster, kept)
    n_dropped = len(source.index) - len(index)
    sample = Sample(owned, index, weights, cluster, kept, n_dropped, named, policy, block)
    if not survey:
        return sample
    if not part:
        weights /= weights.max()  # so that equal weights become exactly 1
        weights *= np.count_nonzero(weights > 0) / weights.sum()
    return replace(sample, survey=survey, n_outside=survey.n_outside)


def _usable_rows(
    columns: list[tuple[str, Column]], survey: SurveyColumns | None, policy: str, part: bool
) -> Indices | None:
    """Return the complete rows within any domain, or None for all the rows."""
    policy = "keep" if part and policy == "drop" else policy
    if not survey or not survey.n_outside:
        gaps = find_gaps(columns, policy)
        return None if gaps is None else np.flatnonzero(~gaps)
    inside = np.flatnonzero(survey.domain != 0)
    if not (inside.size or part):
        raise ClmError(f"The domain {survey.names['domain']!r} is False in every row.")
    gaps = find_gaps(((name, take(column, inside)) for name, column in columns), policy)
    return inside if gaps is None else inside[~gaps]


def _column_names(arguments: Mapping[str, Any]) -> dict[str, str]:
    return {role: value for role, value in arguments.items() if isinstance(value, str)}


def find_gaps(columns: Iterable[tuple[str, Column]], policy: str = "keep") -> Mask | None:
    """Mark the rows with a missing value. A fit, with its policy, may refuse them."""
    gaps = [(name, mask) for name, column in columns if (mask := missing(column)) is not None]
    if not gaps:
        return None
    union = np.logical_or.reduce([mask for _, mask in gaps])
    if policy == "raise" or (policy == "drop" and union.all()):
        counts = ", ".join(f"{mask.sum()} in {name!r}" for name, mask in gaps[:8])
        advice = "No row is complete." if union.all() else "Fill them in, or use missing='drop'."
        raise ClmError(f"Values are missing: {counts}. {advice}")
    return union


def _copied(
    columns: Mapping[str, Column], kept: Indices | None
) -> tuple[dict[str, Column], FloatBlock]:
    """Copy the kept rows of the columns, and the floats among them into one block."""
    floats = {k: c for k, c in columns.items() if isinstance(c, np.ndarray) and c.dtype.kind == "f"}
    owned = {
        name: take(c, kept) if kept is not None else _owned(c)
        for name, c in columns.items()
        if name not in floats
    }
    n = len(next(iter(floats.values()), ())) if kept is None else kept.size
    block = FloatBlock(np.empty((len(floats), n)), {name: k for k, name in enumerate(floats)})
    for name, line in zip(floats, block.values, strict=True):
        line[:] = floats[name] if kept is None else floats[name][kept]
        owned[name] = line
    return {name: owned[name] for name in columns}, block


def _owned(column: Column) -> Column:
    """Copy integers, in half the memory if they fit. A factor's codes are a copy already."""
    if isinstance(column, Factor):
        return column
    fits = column.dtype == np.int64 and column.min() >= -(2**31) and column.max() < 2**31
    return column.astype(np.int32 if fits else column.dtype)


def _checked_weights(name: str, weights: Floats) -> Floats:
    if not checked_weights(name, weights).any():
        raise ClmError(f"Every weight in {name!r} is zero, so there is nothing to fit.")
    return weights
