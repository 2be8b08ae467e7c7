"""Reading one partition of a Dask frame, on a worker."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from clmpy.design.columns import Factor, as_factor, label, missing, take
from clmpy.design.design import Design
from clmpy.design.expressions import Expression
from clmpy.design.new_rows import conformed_value
from clmpy.design.observations import Observations, evaluate
from clmpy.design.sample import Sample, find_gaps, read_sample
from clmpy.design.source import Source
from clmpy.design.terms import Term, Variable
from clmpy.errors import ClmError, quote
from clmpy.numerics.arrays import Codes, Mask

PIECE_ROWS = 64_000


def pieces(frame: pd.DataFrame, at_least: int = 0) -> Iterator[pd.DataFrame]:
    """Cut a partition into views, so that no copy of it is ever whole."""
    step = max(PIECE_ROWS, at_least)
    return (frame.iloc[start : start + step] for start in range(0, len(frame), step))


@dataclass(frozen=True)
class Reader:
    """How to take the complete rows from a partition. It travels to the workers."""

    names: list[str]  # with the clusters
    expressions: Mapping[Variable, Expression]
    weights: str | None
    cluster: str | None
    missing: str

    def sample(self, frame: pd.DataFrame) -> Sample | None:
        """Read a partition, or give None if no row of it is complete. Its weights may all be 0."""
        source = Source(frame)
        try:
            return read_sample(source, self.names, self.weights, None, self.missing)
        except ClmError:  # perhaps for what is a fault only in the whole frame
            columns = {name: source.column(name) for name in self.all_names}
            holed = [name for name, column in columns.items() if missing(column) is not None]
            if holed and self.missing == "raise":
                raise ClmError(
                    f"Values are missing in {quote(holed)}. Fill them in, or use missing='drop'."
                ) from None
            gaps = find_gaps(columns.items())
            rest = frame if gaps is None else frame[~gaps]
            if rest.empty:
                return None
            if not self.weights or (rest[source.label_of(self.weights)] != 0).any():
                raise
        sample = read_sample(source, self.all_names, None, None, self.missing)
        return replace(sample, weights=np.zeros(len(sample)))

    @property
    def all_names(self) -> list[str]:
        """The columns to read, with the weights."""
        return list(dict.fromkeys([*self.names, *filter(None, [self.weights])]))

    def value(self, variable: Variable, sample: Sample) -> Any:
        """Evaluate a variable on a partition's rows."""
        return evaluate(variable, self.expressions, sample.columns, len(sample))

    def design(self, skeleton: Design, frame: pd.DataFrame) -> Design | None:
        """Code a partition as the skeleton was coded. Its groups are its own."""
        if (sample := self.sample(frame)) is None:
            return None
        seen, formulas, n = skeleton.observations, skeleton.formulas, len(sample)
        columns, donors = sample.columns, None
        if seen.donors is not None and sample.weights is not None:  # some levels have no weight
            usable = (sample.weights > 0) | self._has_known_levels(seen, sample)
            if not usable.any():
                return None
            donors = np.where(usable, np.arange(n), usable.argmax())
            columns = {name: take(column, donors) for name, column in columns.items()}
        local = replace(
            seen,
            sample=sample,
            level=self._levels(seen, sample),
            weights=np.ones(n) if sample.weights is None else sample.weights,
            predictors={v: conformed_value(skeleton, v, columns, n) for v in formulas.predictors()},
            labels={v: as_factor(self.value(v, sample)).compact() for v in seen.labels},
            row_of=None,
            donors=donors,
        )
        return replace(
            skeleton, observations=local, groups=tuple(map(local.group, formulas.groups))
        )

    def _has_known_levels(self, seen: Observations, sample: Sample) -> Mask:
        known = np.ones(len(sample), dtype=bool)
        for variable, column in seen.predictors.items():
            if isinstance(column, Factor):
                own = as_factor(self.value(variable, sample))
                known &= own.matched(column.levels)[0].codes >= 0
        return known

    def _levels(self, seen: Observations, sample: Sample) -> Codes:
        """Give each answer its example's level, which may have been rounded or respelled."""
        examples, answers = (
            as_factor(self.value(seen.response.variable, rows)) for rows in (seen.sample, sample)
        )
        level = np.zeros(len(examples.levels), dtype=np.int32)
        level[examples.codes] = seen.level if seen.row_of is None else seen.level[seen.row_of]
        matched, strangers = answers.matched(examples.levels)
        if strangers:
            raise ClmError(
                f"The answers {quote(strangers)} were not there when the frame was first read. "
                "Persist a frame that changes from one reading to the next."
            )
        return level.take(matched.codes)

    def designs(self, skeleton: Design, frame: pd.DataFrame, whole: bool) -> Iterator[Design]:
        """Code a partition piece by piece, passing by those that have no weight."""
        levels = skeleton.observations.response.levels  # each piece matches them anew
        for piece in pieces(frame, len(frame) if whole else 20 * len(levels)):
            if (design := self.design(skeleton, piece)) and design.observations.weights.any():
                yield design

    def group_keys(self, frame: pd.DataFrame, groups: list[Term]) -> pd.DataFrame:
        """Hash each complete row's groups, alike in every partition; other rows get zero."""
        keys = np.zeros((len(groups), len(frame)), dtype=np.uint64)
        if sample := self.sample(frame):
            for line, term in zip(keys, groups, strict=True):
                key = np.zeros(len(sample), dtype=np.uint64)
                for factor in (as_factor(self.value(v, sample)) for v in term.variables):
                    key = key * np.uint64(1_000_003) + hashed(factor)
                line[slice(None) if sample.kept is None else sample.kept] = key
        return pd.DataFrame(keys.T, frame.index, [term.name for term in groups])


def hashed(factor: Factor) -> Any:
    """Hash each row's label, alike in every partition."""
    return pd.util.hash_array(np.array([*map(label, factor.levels)], dtype=object))[factor.codes]
