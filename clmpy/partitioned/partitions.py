"""The partitions of a Dask frame: how a worker reads one, and passes over them all."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask
import numpy as np
import pandas as pd
from dask.dataframe.utils import make_meta

from clmpy.design.columns import Column, Factor, as_factor, label, missing, take
from clmpy.design.design import Design
from clmpy.design.expressions import Expression
from clmpy.design.new_rows import conformed_value
from clmpy.design.observations import Observations, evaluate
from clmpy.design.sample import FloatBlock, Sample, find_gaps, read_sample
from clmpy.design.source import Source
from clmpy.design.survey import Survey, has_arrays, named_columns
from clmpy.design.terms import Term, Variable
from clmpy.errors import ClmError, quote
from clmpy.fitting.sandwich import CUTS_THROUGH
from clmpy.numerics.arrays import Codes, Mask
from clmpy.numerics.threads import idle_blas
from clmpy.numerics.unlocked import cached_property

BATCH_ROWS = 64_000
_KEY = "clmpy.group"


def batches(frame: pd.DataFrame, at_least: int = 0) -> Iterator[pd.DataFrame]:
    """Cut a partition into views, so that no copy of it is ever whole."""
    step = max(BATCH_ROWS, at_least)
    return (frame.iloc[start : start + step] for start in range(0, len(frame), step))


@dataclass(frozen=True)
class Reader:
    """How to take the complete rows from a partition. It is sent to the workers."""

    names: list[str]  # with the weights and clusters
    expressions: Mapping[Variable, Expression]
    weights: str | Survey | None
    cluster: str | None
    missing: str
    weight_scale: float = 1.0  # gives a survey's weights a mean of 1 in the whole frame
    strata: Sequence[str] = ()  # the labels of its strata

    @property
    def survey(self) -> Survey | None:
        """The design, if the weights are sampling weights."""
        return self.weights if isinstance(self.weights, Survey) else None

    def sample(self, frame: pd.DataFrame) -> Sample | None:
        """Read some rows, or return None if none is complete. Their weights may all be 0."""
        source = Source(frame)
        if isinstance(self.weights, Survey):
            if frame.empty:
                return None
            sample = read_sample(source, self.names, self.weights, None, self.missing, part=True)
            assert sample.weights is not None
            return replace(sample, weights=sample.weights * self.weight_scale) or None
        try:
            return read_sample(source, self.names, self.weights, None, self.missing)
        except ClmError:  # perhaps for what is a fault only in the whole frame
            columns = {name: source.column(name) for name in self.all_names}
            incomplete = [name for name, column in columns.items() if missing(column) is not None]
            if incomplete and self.missing == "raise":
                raise ClmError(
                    f"Values are missing in {quote(incomplete)}. Fill them in, or use "
                    "missing='drop'."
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
        return list(dict.fromkeys([*self.names, *named_columns(self.weights)]))

    def value(self, variable: Variable, sample: Sample) -> Any:
        """Evaluate a variable on a partition's rows."""
        return evaluate(variable, self.expressions, sample.columns, len(sample))

    def design(self, examples: Design, frame: pd.DataFrame) -> Design | None:
        """Code some rows with the levels of the examples. Groups and clusters are numbered anew."""
        if (sample := self.sample(frame)) is None:
            return None
        seen, n = examples.observations, len(sample)
        level = self.levels(seen, as_factor(self.value(seen.response.variable, sample)))
        labels = {v: as_factor(self.value(v, sample)).compact() for v in seen.labels}
        cluster = as_factor(sample.columns[self.cluster]) if self.cluster else None
        columns, donors = sample.columns, None
        if seen.donors is not None and sample.weights is not None:  # some levels have no weight
            usable = (sample.weights > 0) | self._has_known_levels(seen, sample)
            if usable.any():
                donors = taken = np.where(usable, np.arange(n), usable.argmax())
            else:  # no row can be coded, or predicted: the donor is one of the examples
                columns, donors, taken = seen.sample.columns, np.full(n, -1), seen.donors[[0] * n]
            columns = {name: take(column, taken) for name, column in columns.items()}
            sample = replace(sample, columns=columns, block=FloatBlock(np.empty((0, n)), {}))
        variables = examples.formulas.predictors()
        local = replace(
            seen,
            sample=sample,
            level=level,
            weights=np.ones(n) if sample.weights is None else sample.weights,
            predictors={v: conformed_value(examples, v, columns, n) for v in variables},
            labels=labels,
            cluster=cluster,
            row_of=None,
            donors=donors,
        )
        local.survey_designs.update(seen.survey_designs)  # the whole frame's
        return replace(examples, observations=local)

    def _has_known_levels(self, seen: Observations, sample: Sample) -> Mask:
        known = np.ones(len(sample), dtype=bool)
        for variable, column in seen.predictors.items():
            if isinstance(column, Factor):
                own = as_factor(self.value(variable, sample))
                known &= own.matched(column.levels)[0].codes >= 0
        return known

    def levels(self, seen: Observations, responses: Factor) -> Codes:
        """Return each response's level by its example, which may have been rounded or respelled."""
        examples = as_factor(self.value(seen.response.variable, seen.sample))
        level = np.zeros(len(examples.levels), dtype=np.int32)
        level[examples.codes] = seen.level if seen.row_of is None else seen.level[seen.row_of]
        matched, unknown = responses.matched(examples.levels)
        if unknown:
            raise ClmError(
                f"The responses {quote(unknown)} were not there when the frame was first read. "
                "Persist a frame that changes from one reading to the next."
            )
        return level.take(matched.codes)

    def group_keys(self, frame: pd.DataFrame, groups: list[Term]) -> pd.DataFrame:
        """Hash each complete row's groups, alike in every partition; other rows get zero."""
        keys = np.zeros((len(groups), len(frame)), dtype=np.uint64)
        if sample := self.sample(frame):
            for line, term in zip(keys, groups, strict=True):
                key = hash_rows(as_factor(self.value(v, sample)) for v in term.variables)
                line[slice(None) if sample.kept is None else sample.kept] = key
        return pd.DataFrame(keys.T, frame.index, [term.name for term in groups])


def hash_rows(columns: Iterable[Column]) -> Any:
    """Hash each row's labels and numbers, alike in every partition."""
    key: Any = np.uint64(0)
    for column in columns:
        if isinstance(column, Factor):
            labels = np.array([*map(label, column.levels)], dtype=object)
            own = pd.util.hash_array(labels)[column.codes]
        else:
            own = pd.util.hash_array(column.astype(float))
        key = key * np.uint64(1_000_003) + own
    return key


@dataclass(frozen=True)
class Partitions:
    """A frame's columns in use. Once shuffled, no cluster or outermost group is split."""

    frame: Any
    reader: Reader
    outermost: Term | None = None

    @classmethod
    def of(cls, frame: Any, reader: Reader) -> "Partitions":
        """Select the columns that a reader needs."""
        for argument in ("weights", "cluster"):
            if not isinstance(getattr(reader, argument), str | Survey | None):
                raise ClmError(f"With a Dask frame, {argument}= must name a column.")
        if reader.survey and has_arrays(reader.survey):
            raise ClmError("With a Dask frame, sampling weights and designs must name columns.")
        others = [*named_columns(reader.cluster), *named_columns(reader.weights)]
        names = list(dict.fromkeys([*reader.names, *others]))
        reader, source = replace(reader, names=names), Source(make_meta(frame))
        return cls(frame[list(dict.fromkeys(map(source.label_of, reader.all_names)))], reader)

    @cached_property
    def _parts(self) -> list[Any]:
        return self.frame.to_delayed()

    def tasks(
        self, function: Callable[[pd.DataFrame], Any], only: slice = slice(None)
    ) -> list[Any]:
        """Return the delayed call of a function on each partition."""
        # A task of its own, so that the function's arguments go to each worker once.
        shared = dask.delayed((function,), traverse=False)
        return [dask.delayed(_call)(shared, part) for part in self._parts[only]]

    def map(self, function: Callable[[pd.DataFrame], Any], only: slice = slice(None)) -> list[Any]:
        """Apply a function to each partition, in one pass, and return the results but for None."""
        results = dask.compute(*self.tasks(function, only))
        return [result for result in results if result is not None]

    def map_batches(
        self,
        designs: Sequence[Design],
        function: Callable[..., Any],
        whole: bool = False,
        readers: Sequence[Reader] = (),
    ) -> list[Any]:
        """Apply a function to the designs of each batch that has weight, or of each partition.

        `designs` are of the examples, and each may have a reader of its own.
        """
        job = partial(_on_batches, readers or [self.reader], designs, function, whole)
        return [result for results in self.map(job) for result in results]

    def checksum(self, variables: list[Variable]) -> int:
        """Hash the complete rows, in a way that depends on neither their order nor partitions."""
        return sum(self.map(partial(_checksum, self.reader, variables))) % 2**64

    def count(self, terms: list[Term]) -> tuple[dict[Term, int], Callable[[Term, Term], int]]:
        """Count each factor's groups; also return a function that counts the cells of two."""
        meta = self.reader.group_keys(make_meta(self.frame), terms)
        keys = self.frame.map_partitions(self.reader.group_keys, terms, meta=meta)
        cells = keys.drop_duplicates().persist()
        counts = dask.compute(*(cells[term.name].nunique() for term in terms))
        return (
            dict(zip(terms, counts, strict=True)),
            lambda a, b: len(cells[[a.name, b.name]].drop_duplicates()),
        )

    def shuffled(self, groups: list[Term]) -> "Partitions":
        """Bring each cluster, or else each outermost group, into one partition."""
        reader, frame = self.reader, self.frame
        names = named_columns(reader.cluster)
        if reader.survey and reader.survey.cluster:
            names = [*named_columns(reader.survey.strata), reader.survey.cluster]
        clusters = [Term.of(map(Variable.column, names))] if names else []
        if not (terms := {*groups, *clusters}):
            return self
        outermost = (
            self._outermost(groups, clusters) if len(terms) > 1 else next(iter(groups), None)
        )
        key = outermost if outermost and not clusters else clusters[0]

        def keyed(part: pd.DataFrame) -> pd.DataFrame:
            keys = reader.group_keys(part, [key])
            part = part.assign(**{_KEY: keys.to_numpy()[:, 0]})
            # Or all the rows outside a domain would go to one partition.
            return part[part[_KEY] != 0] if reader.survey else part

        frame = frame.map_partitions(keyed, meta=keyed(make_meta(frame))).shuffle(on=_KEY)
        return replace(self, frame=frame.persist(), outermost=outermost)

    def _outermost(self, groups: list[Term], clusters: list[Term]) -> Term:
        """Find the factor that holds all the others, and check that the clusters hold it."""
        counts, count_pairs = self.count(list(dict.fromkeys(groups + clusters)))
        outermost = min(groups, key=counts.__getitem__)

        def is_nested(inner: Term, outer: Term) -> bool:
            return inner == outer or count_pairs(inner, outer) == counts[inner]

        for inner in groups:
            if not is_nested(inner, outermost):
                raise ClmError(
                    f"{inner.name!r} and {outermost.name!r} are crossed, which ties all the rows "
                    "together, so the fit cannot be done by partition. Use a frame in memory."
                )
        if clusters and not is_nested(outermost, clusters[0]):
            raise ClmError(CUTS_THROUGH)
        return outermost


def _call(shared: tuple[Callable[[pd.DataFrame], Any]], frame: pd.DataFrame) -> Any:
    with idle_blas(True):  # Dask supplies the parallelism
        return shared[0](frame)


def _on_batches(
    readers: Sequence[Reader],
    designs: Sequence[Design],
    function: Callable[..., Any],
    whole: bool,
    frame: pd.DataFrame,
) -> list[Any]:
    results, levels = [], designs[0].observations.response.levels  # each batch matches them anew
    for batch in batches(frame, len(frame) if whole else 20 * len(levels)):
        coded = [reader.design(d, batch) for reader, d in zip(readers, designs, strict=True)]
        kept: list[Any] = [d.observations.sample.kept if d else [] for d in coded]
        if not all(np.array_equal(rows, kept[0]) for rows in kept[1:]):
            raise ClmError("The fits use different rows, so they are not comparable.")
        if coded[0] and coded[0].observations.weights.any():
            with np.errstate(all="ignore"):
                results.append(function(*coded))
    return results


def _checksum(reader: Reader, variables: list[Variable], frame: pd.DataFrame) -> int:
    samples = filter(None, map(reader.sample, batches(frame)))
    return sum(int(hash_rows(reader.value(v, s) for v in variables).sum()) for s in samples)
