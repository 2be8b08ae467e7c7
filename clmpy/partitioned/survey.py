"""The first pass over a Dask frame, which finds a skeleton: an example of each level."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from dask.dataframe.utils import make_meta

from clmpy.design.columns import Extent, Factor, as_factor, as_numbers, infer_type, missing, take
from clmpy.design.expressions import Expression
from clmpy.design.limits import MAX_COLUMNS
from clmpy.design.observations import Observations, distinct_rows, observe
from clmpy.design.reading import read_names, resolve_names, source_columns
from clmpy.design.sample import Sample, read_sample
from clmpy.design.source import Source, is_partitioned
from clmpy.design.terms import Formulas, Side, Variable
from clmpy.errors import ClmError, check_choice
from clmpy.partitioned.frames import Partitions
from clmpy.partitioned.reader import Reader, hashed, pieces

MAX_LEVELS = 100_000
_PROBES = 8


class _Found(NamedTuple):
    """What some rows hold."""

    examples: pd.DataFrame  # one of each level
    n_rows: int
    n_complete: int
    answers: int  # a hash
    tallies: dict[str, Counter[Any]]  # each text column's labels; empty if there are too many
    extents: dict[Variable, Extent]  # of the numeric predictors


def read_frame(
    texts: tuple[str, str | None, str | None],
    frame: Any,
    namespace: Mapping[str, Any],
    *,
    weights: Any,
    cluster: Any,
    levels: Any,
    missing: str,
) -> tuple[Formulas, Observations, Partitions]:
    """Parse the formulas, and observe the frame's skeleton."""
    check_choice("missing", missing, ["drop", "raise"])
    source = Source(make_meta(frame))
    formulas, expressions, names = read_names(texts, source, namespace, [weights, cluster])
    reader = Reader(names, expressions, weights, cluster, missing)
    return formulas, *_observed(formulas, frame, reader, levels)


def read_again(
    known: Partitions,
    formulas: Formulas,
    data: Any,
    namespace: Mapping[str, Any],
    changes: Mapping[str, Any],
    any_rows: bool = False,
) -> tuple[Observations, Partitions]:
    """Observe other formulas on the same rows, or with `any_rows` on all of other data.

    `changes` may give weights, cluster or levels.
    """
    if not (data is None or is_partitioned(data)):
        raise ClmError("This fit's rows are in a Dask frame, so data= must be one too.")
    frame, old = known.origin if data is None else data, known.reader
    source = Source(make_meta(frame))
    expressions, names = resolve_names(formulas, old.expressions, source, namespace)
    arguments = {name: changes[name] for name in ("weights", "cluster") if name in changes}
    other = any_rows and data is not None and not _has_same_rows(known, frame)
    if other:
        expressions, names = resolve_names(formulas, {}, source, namespace)
    else:  # the old columns are read too, since their gaps settled the rows
        names += old.all_names
    reader = replace(old, names=names, expressions=expressions, **arguments)
    same_response = formulas.response == known.response
    levels = changes.get("levels", known.levels if same_response else None)
    seen, partitions = _observed(formulas, frame, reader, levels)
    if other:
        return seen, partitions
    same_answers = same_response and reader.weights == old.weights
    if partitions.n_rows != known.n_rows or (same_answers and partitions.answers != known.answers):
        raise ClmError(
            f"The fit has {known.n_rows:,} rows, and these {partitions.n_rows:,} complete ones are "
            "not the same, so the two fits could not be compared. If a new column has missing "
            "values, drop those rows and fit both models anew."
        )
    return seen, partitions


def _has_same_rows(known: Partitions, frame: Any) -> bool:
    """Compare a frame's complete rows with a fit's, by their number and their responses."""
    source, names = Source(make_meta(frame)), known.reader.all_names
    if not all(name in source.names for name in names):
        return False
    used = frame[list(dict.fromkeys(map(source.label_of, names)))]
    found = replace(known, frame=used).gather(_survey, Formulas(known.response, Side()))
    n_rows, answers = sum(f.n_complete for f in found), sum(f.answers for f in found) % 2**64
    return (n_rows, answers) == (known.n_rows, known.answers)


def _observed(
    formulas: Formulas, frame: Any, reader: Reader, levels: Any
) -> tuple[Observations, Partitions]:
    _check_reader(reader)
    names = list(dict.fromkeys([*reader.names, *filter(None, [reader.cluster])]))
    reader, source = replace(reader, names=names), Source(make_meta(frame))
    used = frame[list(dict.fromkeys(map(source.label_of, reader.all_names)))]
    partitions = Partitions(frame.copy(), used, reader, formulas.response, levels)
    examples, counts, kept, hashes, tallies, extents = zip(
        *partitions.gather(_survey, formulas), strict=True
    )
    if not sum(kept):
        raise ClmError("The data have no complete row.")
    # Twice over, so that a factor with one example of each level is not taken for an ID.
    skeleton = _joined([part for part in examples if len(part)] * 2)
    sample = read_sample(Source(skeleton), names, None, reader.cluster, "drop")
    _check_expressions(reader.expressions, sample)
    sample = replace(sample, n_dropped=sum(counts) - sum(kept), tallies=_added(tallies))
    counted = None
    if reader.weights:
        counted = np.sign(as_numbers(reader.weights, Source(skeleton).column(reader.weights)))
        if not counted.any():
            raise ClmError("Every weight is zero, so there is nothing to fit.")
    seen = observe(formulas, sample, reader.expressions, levels, counted)
    seen = replace(seen, extents=_pooled(extents))
    partitions = replace(partitions, n_rows=sum(kept), answers=sum(hashes) % 2**64)
    return seen, partitions.shuffled(formulas.groups)


def _check_reader(reader: Reader) -> None:
    for argument in ("weights", "cluster"):
        if not isinstance(getattr(reader, argument), str | None):
            raise ClmError(f"With a Dask frame, {argument}= must name a column.")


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


def _check_expressions(expressions: Mapping[Variable, Expression], skeleton: Sample) -> None:
    """Refuse an expression whose value would depend on how the rows are partitioned."""
    for variable, expression in expressions.items():
        values = expression(skeleton.columns, len(skeleton))
        examples = distinct_rows([values])[1]
        probes = examples[:: -(-examples.size // _PROBES), None]  # single rows, of unlike values
        if not all(expression.reproduces(skeleton.columns, r, take(values, r)) for r in probes):
            raise ClmError(
                f"{variable.name} depends on the other rows, so each partition of a Dask frame "
                "would give it another meaning. Compute it as a column first."
            )


def _survey(reader: Reader, frame: pd.DataFrame, formulas: Formulas) -> _Found:
    if not (found := [_survey_piece(reader, piece, formulas) for piece in pieces(frame)]):
        return _Found(frame, 0, 0, 0, {}, {})
    examples, counts, kept, hashes, tallies, extents = zip(*found, strict=True)
    fewest = _survey_piece(reader, pd.concat(examples), formulas) if found[1:] else found[0]
    return _Found(
        fewest.examples, sum(counts), sum(kept), sum(hashes), _added(tallies), _pooled(extents)
    )


def _survey_piece(reader: Reader, frame: pd.DataFrame, formulas: Formulas) -> _Found:
    if (sample := reader.sample(frame)) is None:
        return _Found(frame.iloc[[]], len(frame), 0, 0, {}, {})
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
    inputs = source_columns(formulas.predictors(), reader.expressions)
    columns = [values[v] for v in formulas.predictors() if not v.is_column]
    factors = [c for c in (*columns, *map(sample.columns.get, inputs)) if isinstance(c, Factor)]
    counted = [] if sample.weights is None else [np.sign(sample.weights)]
    keys: list[Any] = [*([factor, *counted] for factor in factors), *([c] for c in counted)]
    rows = [distinct_rows(key)[1][: 2 * MAX_COLUMNS + 4] for key in keys]
    chosen = np.unique(np.concatenate([[0, len(sample) - 1], distinct_rows([answers])[1], *rows]))
    hashes = hashed(answers)
    if sample.weights is not None:
        hashes = hashes * (sample.weights.view(np.uint64) | np.uint64(1))
    examples = frame.iloc[chosen if sample.kept is None else sample.kept[chosen]]
    named = sample.columns | {variable.name: column for variable, column in values.items()}
    tallies = {k: _tally(c) for k, c in named.items() if isinstance(c, Factor) and not c.declared}
    weights = np.ones(len(sample)) if sample.weights is None else sample.weights
    meant = {v: infer_type(v.name, values[v], strict=False) for v in formulas.predictors()}
    numeric = {v: c for v, c in meant.items() if not isinstance(c, Factor)}
    extents = {v: Extent.of(c, weights) for v, c in numeric.items()} if weights.any() else {}
    return _Found(examples, len(frame), len(sample), int(hashes.sum()), tallies, extents)


def _pooled(parts: Sequence[dict[Variable, Extent]]) -> dict[Variable, Extent]:
    totals: dict[Variable, Extent] = {}
    for part in parts:
        totals |= {v: totals[v].joined(own) if v in totals else own for v, own in part.items()}
    return totals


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
