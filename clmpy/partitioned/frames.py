"""Reading a Dask frame: settling one design over all partitions, and applying it to each."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import dask
import numpy as np
import pandas as pd
from dask.dataframe.dispatch import concat

from clmpy.design.columns import Factor, as_factor, label, missing, take
from clmpy.design.design import Design
from clmpy.design.expressions import Expression
from clmpy.design.functions import Remembered
from clmpy.design.limits import MAX_COLUMNS
from clmpy.design.new_rows import conformed_value, holds_apart
from clmpy.design.observations import Observations, distinct_rows, evaluate, observe
from clmpy.design.reading import read_names
from clmpy.design.sample import Sample, find_gaps, read_sample
from clmpy.design.source import Source
from clmpy.design.terms import Formulas, Term, Variable
from clmpy.errors import ClmError, check_choice, quote
from clmpy.numerics.threads import idle_blas
from clmpy.partitioned.memory import pieces, reusing_memory

MAX_LEVELS = 100_000
_KEY = "clmpy.group"
_PROBES = 8


@dataclass(frozen=True)
class Reader:
    """How to take the complete rows from a partition. It travels to the workers."""

    names: list[str]
    expressions: Mapping[Variable, Expression]
    weights: str | None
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
        answers = as_factor(self.value(formulas.response, sample))
        local = replace(
            seen,
            sample=sample,
            level=answers.matched(seen.response.levels)[0].codes,
            weights=np.ones(n) if sample.weights is None else sample.weights,
            predictors={
                v: conformed_value(skeleton, v, sample.columns, n) for v in formulas.predictors()
            },
            labels={v: as_factor(self.value(v, sample)).compact() for v in seen.labels},
            row_of=None,
        )
        return replace(
            skeleton, observations=local, groups=tuple(map(local.group, formulas.groups))
        )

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
                    key = key * np.uint64(1_000_003) + _hashed(factor)
                line[slice(None) if sample.kept is None else sample.kept] = key
        return pd.DataFrame(keys.T, frame.index, [term.name for term in groups])


@dataclass(frozen=True)
class Partitions:
    """The partitions of a frame, each holding whole outermost groups."""

    parts: list[Any]  # delayed pandas frames
    reader: Reader
    outermost: Term | None
    fingerprint: tuple[int, int]  # how many rows are complete, and a hash of their answers

    def map(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Give the delayed `function(reader, frame, *arguments)` for each partition."""
        # A task of its own, so that the arguments go to each worker once.
        call = dask.delayed((self.reader, function, arguments), traverse=False)
        return [dask.delayed(_visit)(part, call) for part in self.parts]

    def gather(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Run `map`, and collect its results from the partitions that have rows."""
        return [r for r in dask.compute(*self.map(function, *arguments)) if r is not None]


def _visit(frame: pd.DataFrame, call: tuple[Any, ...]) -> Any:
    reader, function, arguments = call
    with reusing_memory(), idle_blas(True):  # Dask supplies the parallelism
        return function(reader, frame, *arguments)


def read_frame(
    texts: tuple[str, str | None, str | None],
    frame: Any,
    namespace: Mapping[str, Any],
    weights: Any,
    levels: Any,
    missing: str,
) -> tuple[Formulas, Observations, Partitions]:
    """Survey the frame once, and observe its skeleton."""
    if not isinstance(weights, str | None):
        raise ClmError("With a Dask frame, weights= must name a column.")
    source = Source(frame._meta)
    formulas, expressions, names = read_names(texts, source, namespace, [weights])
    for expression in expressions.values():
        if any(isinstance(value, Remembered) for value in expression.scope.values()):
            raise ClmError(
                f"{expression.text} learns from all the rows at once, which a Dask frame does not "
                "allow. Compute its columns first."
            )
    check_choice("missing", missing, ["drop", "raise"])
    reader = Reader(names, expressions, weights, missing)
    frame = frame[[source.label_of(name) for name in reader.all_names]]
    partitions = Partitions(frame.to_delayed(), reader, None, (0, 0))
    examples, counts, kept, hashes = zip(*partitions.gather(_survey, formulas), strict=True)
    if not sum(kept):
        raise ClmError("The data have no complete row.")
    # Twice over, so that a factor with one example of each level is not taken for an ID.
    skeleton = _joined([part for part in examples if len(part)] * 2)
    sample = read_sample(Source(skeleton), names, None, None, "drop")
    _check_expressions(expressions, sample)
    seen = observe(
        formulas, replace(sample, n_dropped=sum(counts) - sum(kept)), expressions, levels
    )
    partitions = replace(partitions, fingerprint=(sum(kept), sum(hashes) % 2**64))
    if formulas.groups:
        partitions = _shuffled(frame, partitions, formulas.groups)
    return formulas, seen, partitions


def _joined(examples: list[pd.DataFrame]) -> pd.DataFrame:
    """Stack the examples. Categories that differ between partitions are sorted, and lose any order.

    Otherwise the baseline would depend on how the rows are partitioned.
    """
    kinds = {}
    for name in examples[0].select_dtypes("category"):
        own = [pd.Categorical(part[name]).categories for part in examples]
        if not all(categories.equals(own[0]) for categories in own):
            kinds[name] = pd.Categorical([level for levels in own for level in levels]).dtype
    if kinds:
        examples = [part.astype(dict.fromkeys(kinds, object)).astype(kinds) for part in examples]
    return concat(examples, ignore_index=True)


def _check_expressions(expressions: Mapping[Variable, Expression], skeleton: Sample) -> None:
    """Refuse an expression whose value would depend on how the rows are partitioned."""
    for variable, expression in expressions.items():
        values = expression(skeleton.columns, len(skeleton))
        examples = distinct_rows([values])[1]
        probes = examples[:: -(-examples.size // _PROBES), None]  # single rows, of unlike values
        if not all(holds_apart(expression, skeleton.columns, r, take(values, r)) for r in probes):
            raise ClmError(
                f"{variable.name} depends on the other rows, so each partition of a Dask frame "
                "would give it another meaning. Compute it as a column first."
            )


def _survey(reader: Reader, frame: pd.DataFrame, formulas: Formulas) -> tuple[Any, int, int, int]:
    """Give an example of each level, the counts of all and of complete rows, and their hash."""
    if not (found := [_survey_piece(reader, piece, formulas) for piece in pieces(frame)]):
        return frame, 0, 0, 0
    examples, counts, kept, hashes = zip(*found, strict=True)
    fewest = _survey_piece(reader, pd.concat(examples), formulas)[0] if found[1:] else examples[0]
    return fewest, sum(counts), sum(kept), sum(hashes)


def _survey_piece(
    reader: Reader, frame: pd.DataFrame, formulas: Formulas
) -> tuple[Any, int, int, int]:
    if (sample := reader.sample(frame)) is None:
        incomplete = frame[[Source(frame).label_of(n) for n in reader.all_names]].isna().any(axis=1)
        return frame.iloc[[]], int(incomplete.sum()), 0, 0
    values = {v: reader.value(v, sample) for v in (*formulas.predictors(), *reader.expressions)}
    for variable, column in values.items():
        if missing(column) is not None or not (
            isinstance(column, Factor) or np.isfinite(column).all()
        ):
            raise ClmError(
                f"{variable.name!r} is undefined or infinite in some rows. Correct or drop them."
            )
    answers = as_factor(reader.value(formulas.response, sample))
    if len(answers.levels) > MAX_LEVELS:
        raise ClmError(f"On a Dask frame, the response may have {MAX_LEVELS:,} levels. Round it.")
    factors = [c for v in formulas.predictors() if isinstance(c := values[v], Factor)]
    rows = [distinct_rows([factor])[1][: MAX_COLUMNS + 2] for factor in factors]
    chosen = np.unique(np.concatenate([[0, len(sample) - 1], distinct_rows([answers])[1], *rows]))
    hashes = _hashed(answers)
    if sample.weights is not None:
        hashes = hashes * (sample.weights.view(np.uint64) | np.uint64(1))
    examples = frame.iloc[chosen if sample.kept is None else sample.kept[chosen]]
    return examples, len(frame), len(sample), int(hashes.sum())


def _hashed(factor: Factor) -> Any:
    """Hash each row's label, alike in every partition."""
    return pd.util.hash_array(np.array([*map(label, factor.levels)], dtype=object))[factor.codes]


def _shuffled(frame: Any, partitions: Partitions, groups: list[Term]) -> Partitions:
    """Bring each outermost group into one partition, once."""
    reader, outermost = partitions.reader, groups[0]
    meta = reader.group_keys(frame._meta, groups)
    if groups[1:]:
        cells = (
            frame.map_partitions(reader.group_keys, groups, meta=meta).drop_duplicates().persist()
        )
        counts = dict(
            zip(groups, dask.compute(*(cells[g.name].nunique() for g in groups)), strict=True)
        )
        outermost = min(groups, key=counts.__getitem__)
        for inner in (group for group in groups if group != outermost):
            if len(cells[[inner.name, outermost.name]].drop_duplicates()) > counts[inner]:
                raise ClmError(
                    f"{inner.name!r} and {outermost.name!r} are crossed, which ties all the rows "
                    "together, so the fit cannot be done by partition. Use a frame in memory."
                )

    def keyed(part: pd.DataFrame) -> pd.DataFrame:
        return part.assign(**{_KEY: reader.group_keys(part, [outermost]).to_numpy()[:, 0]})

    shuffled = frame.map_partitions(keyed, meta=keyed(frame._meta)).shuffle(on=_KEY).persist()
    return replace(partitions, parts=shuffled.to_delayed(), outermost=outermost)
