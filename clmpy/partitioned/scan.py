"""The first pass over a Dask frame, for an example row of each level, and for totals."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from clmpy.design.columns import Extent, Factor, as_factor, as_numbers, infer_type, missing, take
from clmpy.design.expressions import Expression
from clmpy.design.limits import MAX_COLUMNS
from clmpy.design.observations import Observations, distinct_rows, is_fractional, observe
from clmpy.design.reading import source_columns
from clmpy.design.sample import Sample, read_sample
from clmpy.design.source import Source
from clmpy.design.survey import SurveyColumns
from clmpy.design.terms import Formulas, Variable
from clmpy.errors import ClmError
from clmpy.numerics.arrays import Floats
from clmpy.partitioned.partitions import Partitions, Reader, batches, hash_rows

MAX_LEVELS = 100_000
_PROBES = 8


class Scan(NamedTuple):
    """What is known of a frame's complete rows without another pass."""

    examples: Observations
    n_rows: int
    checksum: int  # of the responses and weights
    level_counts: Floats  # the weight at each declared level
    extents: dict[Variable, Extent]  # of the numeric predictors
    fractional: bool  # whether some weights are not whole numbers


class _Summary(NamedTuple):
    """The same for some rows, before the levels are known."""

    examples: list[pd.DataFrame]
    n_rows: int
    n_complete: int
    checksum: int
    responses: Counter[Any]  # the weight of each value
    tallies: dict[str, Counter[Any]]  # each text column's labels; empty if there are too many
    extents: dict[Variable, Extent]
    fractional: bool = False


def scan(partitions: Partitions, formulas: Formulas, levels: Any, n_outside: int) -> Scan:
    """Read and check the variables of the formulas, in one pass."""
    reader = partitions.reader
    total = _combined(partitions.map(partial(_scan_partition, reader, formulas)))
    if not total.n_complete:
        raise ClmError("The data have no complete row.")
    # Twice over, so that a factor with one example of each level is not taken for an ID.
    source = Source(_joined(total.examples * 2))
    sample = read_sample(source, reader.names, None, reader.cluster, "drop")
    _check_expressions(reader.expressions, sample)
    sample = replace(sample, n_dropped=total.n_rows - total.n_complete, tallies=total.tallies)
    if reader.survey:
        survey = SurveyColumns.read(source, reader.survey)
        sample = replace(sample, survey=survey, n_outside=n_outside)
    counted = None
    if reader.weights:
        name = reader.weights if isinstance(reader.weights, str) else reader.weights.weights
        counted = np.sign(as_numbers(name, source.column(name)))
        if not counted.any():
            raise ClmError("Every weight is zero, so there is nothing to fit.")
    examples = observe(formulas, sample, reader.expressions, levels, counted)
    values = Factor(np.arange(len(total.responses), dtype=np.int32), [*total.responses])
    weights = np.array([*total.responses.values()], dtype=float)
    counts = np.bincount(reader.levels(examples, values), weights, len(examples.response.levels))
    return Scan(examples, total.n_complete, total.checksum, counts, total.extents, total.fractional)


def _combined(parts: Sequence[_Summary]) -> _Summary:
    responses: Counter[Any] = Counter()
    extents: dict[Variable, Extent] = {}
    for part in parts:
        responses.update(part.responses)
        extents |= {v: extents[v].joined(e) if v in extents else e for v, e in part.extents.items()}
    return _Summary(
        [frame for part in parts for frame in part.examples],
        sum(part.n_rows for part in parts),
        sum(part.n_complete for part in parts),
        sum(part.checksum for part in parts) % 2**64,
        responses,
        _added([part.tallies for part in parts]),
        extents,
        any(part.fractional for part in parts),
    )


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
    return pd.concat(examples, ignore_index=True)


def _check_expressions(expressions: Mapping[Variable, Expression], sample: Sample) -> None:
    """Refuse an expression whose value would depend on how the rows are partitioned."""
    for variable, expression in expressions.items():
        values = expression(sample.columns, len(sample))
        examples = distinct_rows([values])[1]
        probes = examples[:: -(-examples.size // _PROBES), None]  # single rows, of unlike values
        if not all(expression.reproduces(sample.columns, r, take(values, r)) for r in probes):
            raise ClmError(
                f"{variable.name} depends on the other rows, so each partition of a Dask frame "
                "would give it another meaning. Compute it as a column first."
            )


def _scan_partition(reader: Reader, formulas: Formulas, frame: pd.DataFrame) -> _Summary:
    total = _combined([_scan_batch(reader, formulas, batch) for batch in batches(frame)])
    if len(total.examples) < 2:
        return total
    fewest = _scan_batch(reader, formulas, pd.concat(total.examples))
    return total._replace(examples=fewest.examples)


def _scan_batch(reader: Reader, formulas: Formulas, frame: pd.DataFrame) -> _Summary:
    if (sample := reader.sample(frame)) is None:
        return _Summary([], len(frame), 0, 0, Counter(), {}, {})
    values = {v: reader.value(v, sample) for v in (*formulas.predictors(), *reader.expressions)}
    for variable, column in values.items():
        if missing(column) is not None or not (
            isinstance(column, Factor) or np.isfinite(column).all()
        ):
            raise ClmError(
                f"{variable.name!r} is undefined or infinite in some rows. Correct or drop them."
            )
    responses = as_factor(reader.value(formulas.response, sample)).compact()
    if len(responses.levels) > MAX_LEVELS:
        raise ClmError(f"On a Dask frame, the response may have {MAX_LEVELS:,} levels. Round it.")
    inputs = source_columns(formulas.predictors(), reader.expressions)
    columns = [values[v] for v in formulas.predictors() if not v.is_column]
    factors = [c for c in (*columns, *map(sample.columns.get, inputs)) if isinstance(c, Factor)]
    counted = [] if sample.weights is None else [np.sign(sample.weights)]
    keys: list[Any] = [*([factor, *counted] for factor in factors), *([c] for c in counted)]
    rows = [distinct_rows(key)[1][: 2 * MAX_COLUMNS + 4] for key in keys]
    chosen = np.unique(np.concatenate([[0, len(sample) - 1], distinct_rows([responses])[1], *rows]))
    hashes = hash_rows([responses])
    if sample.weights is not None:
        hashes = hashes * (sample.weights.view(np.uint64) | np.uint64(1))
    examples = frame.iloc[chosen if sample.kept is None else sample.kept[chosen]]
    named = sample.columns | {variable.name: column for variable, column in values.items()}
    tallies = {k: _tally(c) for k, c in named.items() if isinstance(c, Factor) and not c.declared}
    weights = np.ones(len(sample)) if sample.weights is None else sample.weights
    meant = {v: infer_type(v.name, values[v], strict=False) for v in formulas.predictors()}
    numeric = {v: c for v, c in meant.items() if not isinstance(c, Factor)}
    extents = {v: Extent.of(c, weights) for v, c in numeric.items()} if weights.any() else {}
    sums = np.bincount(responses.codes, weights).tolist()
    by_value = Counter(dict(zip(responses.levels, sums, strict=True)))
    checksum = int(hashes.sum())
    return _Summary(
        [examples],
        len(frame),
        len(sample),
        checksum,
        by_value,
        tallies,
        extents,
        is_fractional(weights),
    )


def _tally(factor: Factor) -> Counter[Any]:
    if len(factor.levels) > MAX_COLUMNS:
        return Counter()
    return +Counter(dict(zip(factor.levels, np.bincount(factor.codes).tolist(), strict=False)))


def _added(parts: Sequence[dict[str, Counter[Any]]]) -> dict[str, Counter[Any]]:
    """Sum the tallies, giving up on a column as soon as its labels are too many."""
    totals: dict[str, Counter[Any]] = {}
    for part in parts:
        for name, tally in part.items():
            if name not in totals:
                totals[name] = tally.copy()
            elif total := totals[name]:
                total.update(tally)
                if not tally or len(total) > MAX_COLUMNS:
                    total.clear()
    return totals
