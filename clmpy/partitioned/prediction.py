"""Predictions from a fit to a Dask frame, and for the rows of one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, cast

import dask
import numpy as np
import pandas as pd
from dask.dataframe.utils import make_meta

from clmpy.analysis import Analysis
from clmpy.design.columns import as_factor, label
from clmpy.design.design import Design
from clmpy.design.new_rows import new_rows
from clmpy.design.source import Source, is_partitioned
from clmpy.errors import ClmError
from clmpy.fitting.fit import Fit
from clmpy.inference.variances import conditional_modes
from clmpy.partitioned.observations import PartitionedObservations
from clmpy.partitioned.partitions import Partitions, Reader
from clmpy.prediction.predictor import RandomMode

# Takes an analysis, new data or None, and `mode=`.
Predictor = Callable[..., Any]


def predicted(analysis: Analysis, data: Any, mode: RandomMode, predictor: Predictor) -> Any:
    """Predict; the result is a lazy Dask collection if the rows are in one."""
    predict = partial(predictor, mode=mode)
    if analysis.design.in_memory:
        return _mapped(data, partial(predict, analysis), _empty(analysis, predictor))
    by_group = bool(analysis.fit.model.blocks) and mode.needs_groups
    if data is None:
        return lazily(analysis, _empty(_detached(analysis), predictor), predict, None)
    if is_partitioned(data) and by_group:
        raise ClmError(
            "Known groups' effects lie in the fit's own partitions. For another Dask frame, "
            "choose random='zero' or 'marginal'; or leave newdata out."
        )
    if is_partitioned(data):
        return predicted(_detached(analysis), data, mode, predictor)
    return _by_group(analysis, data, predict) if by_group else predict(_detached(analysis), data)


def lazily(analysis: Analysis, meta: Any, function: Any, *arguments: Any) -> Any:
    """Return a Dask collection of a function's results on each partition."""
    return _mapped(_partitions(analysis).frame, _locally(analysis, function, *arguments), meta)


def _partitions(analysis: Analysis) -> Partitions:
    return cast(PartitionedObservations, analysis.design.observations).partitions


def _detached(analysis: Analysis) -> Analysis:
    """Return the estimates without the frame: enough to predict for rows of no known group."""
    return _on_design(analysis.fit, analysis.design.examples)


def _locally(analysis: Analysis, function: Any, *arguments: Any) -> Callable[[pd.DataFrame], Any]:
    """Return a job that calls a function with the estimates on a partition's rows, if any."""
    detached, reader = _detached(analysis), _partitions(analysis).reader
    return partial(_on_partition, detached, reader, function, arguments)


def _on_partition(
    detached: Analysis, reader: Reader, function: Any, arguments: Any, frame: pd.DataFrame
) -> Any:
    design = reader.design(detached.design, frame)
    return design and function(_on_design(detached.fit, design), *arguments)


def _on_design(fit: Fit, design: Design) -> Analysis:
    """Attach the estimates to rows in memory. A `Fit` needs some weight, however negligible."""
    rows = design.rows
    weights = rows.weights * np.isin(rows.level, fit.placed_levels)
    if not weights.any():
        weights[0] = 1e-100
        rows = replace(rows, level=np.full_like(rows.level, fit.placed_levels[0]))
    return Analysis(design, fit.on_rows(replace(rows, weights=weights)))


def _mapped(frame: Any, function: Callable[[pd.DataFrame], Any], meta: Any) -> Any:
    """Map lazily. Each result keeps its input's labels, so Dask's divisions still hold."""

    def labelled(part: pd.DataFrame) -> Any:
        if (result := function(part)) is None:
            return meta
        if _is_long(result):
            result = result.set_axis(pd.Index(result["row"]).rename(part.index.name))
        return _for_parquet(result)

    index = make_meta(frame).index
    meta = meta.assign(row=index.to_flat_index()) if _is_long(meta) else meta
    meta = _for_parquet(meta.set_axis(index))
    return frame.map_partitions(labelled, meta=meta)


def _for_parquet(table: Any) -> Any:
    """Name columns by strings, and make strings of levels that mix text and numbers."""
    if table.ndim == 2:
        columns = {label(name): _for_parquet(column) for name, column in table.items()}
        return pd.DataFrame(columns, copy=False)
    if table.dtype == "category" and table.cat.categories.inferred_type.startswith("mixed"):
        return table.cat.rename_categories(label)
    return table


def _is_long(table: Any) -> bool:
    """Return whether this is `predict_ci`'s table, which has a line for each row and level."""
    return {"row", "estimate"} <= {*getattr(table, "columns", ())}


def _empty(analysis: Analysis, predictor: Predictor) -> Any:
    return predictor(analysis, None, mode=RandomMode()).iloc[:0]


def _by_group(analysis: Analysis, data: Any, predict: Predictor) -> Any:
    """Predict each row in the partition that holds its outermost group, or else in any."""
    partitions = _partitions(analysis)
    frame = Source(data).as_pandas(partitions.reader.names)
    numbered = frame.reset_index(drop=True)
    factor = analysis.formulas.groups.index(partitions.outermost)  # type: ignore[arg-type]
    holds = dask.compute(*partitions.tasks(_locally(analysis, _holds, numbered, factor)))
    filled = [k for k, mask in enumerate(holds) if mask is not None]
    home = np.array(filled)[np.argmax([holds[k] for k in filled], axis=0)]
    jobs = {k: _locally(analysis, predict, numbered[home == k]) for k in {*home} or filled[:1]}
    tasks = [partitions.tasks(job, only=slice(k, k + 1))[0] for k, job in jobs.items()]
    result = pd.concat(dask.compute(*tasks))
    if _is_long(result):
        result = result.sort_values("row", kind="stable", ignore_index=True)
        return result.assign(row=frame.index.to_flat_index()[result["row"]])
    return result.sort_index().set_axis(frame.index)


def _holds(local: Analysis, frame: pd.DataFrame, factor: int) -> Any:
    encoded = new_rows(local.design, frame, slopes=True, groups=True)
    known = encoded.rows.groups[factor] >= 0
    return known if encoded.row_of is None else np.append(known, False)[encoded.row_of]


def gathered_modes(analysis: Analysis) -> pd.DataFrame:
    """Collect the partitions' conditional modes, sorted by random effect and then by group."""
    tables, levels = zip(*_partitions(analysis).map(_locally(analysis, _modes)), strict=True)
    table = pd.concat(filter(len, tables), ignore_index=True)
    keys = [key for part in levels for key in part]
    reader, examples = _partitions(analysis).reader, analysis.design.observations.examples.sample
    pieces = []
    for term in analysis.formulas.groups:
        own = table[table["group"] == term.name]
        effects = [effect.term for effect in analysis.design.effects if effect.group == term.name]
        ranks = [_ranks(own["term"].tolist(), effects)]
        for k, variable in enumerate(term.variables):
            declared = as_factor(reader.value(variable, examples)).levels
            ranks.append(_ranks([keys[row][k] for row in own.index], declared))
        pieces.append(own.iloc[np.lexsort(ranks[::-1])])
    return pd.concat(pieces, ignore_index=True)


def _modes(local: Analysis) -> tuple[pd.DataFrame, list[tuple[Any, ...]]]:
    """Return a partition's modes, and the values of the grouping variables for each."""
    table = conditional_modes(local)
    keys = []
    for term, factor in zip(local.formulas.groups, local.design.groups, strict=True):
        used = compress(factor.levels, np.bincount(factor.codes, local.design.observations.weights))
        levels = [level if len(term.variables) > 1 else (level,) for level in used]
        keys += levels * sum(effect.group == term.name for effect in local.design.effects)
    return table, keys


def _ranks(values: list[Any], declared: list[Any]) -> Any:
    """Rank values in their declared order if it has them all, and otherwise in sorted order."""
    ranks = pd.Index(declared).get_indexer(values)
    return ranks if (ranks >= 0).all() else pd.factorize(pd.Index(values), sort=True)[0]
