"""Predictions from a fit to a Dask frame, and for the rows of one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import numpy as np
import pandas as pd
from dask.dataframe.utils import make_meta

from clmpy.analysis.analysis import Analysis
from clmpy.design.new_rows import new_rows
from clmpy.design.source import Source, is_partitioned
from clmpy.errors import ClmError
from clmpy.partitioned.analysis import PartitionedAnalysis
from clmpy.prediction.shifts import Treatment

# Takes an analysis, new data or None, and `treatment=`.
Predictor = Callable[..., Any]


def predicted(analysis: Analysis, data: Any, treatment: Treatment, predictor: Predictor) -> Any:
    """Predict; the result is a lazy Dask collection if the rows are in one."""
    predict = partial(predictor, treatment=treatment)
    if not isinstance(analysis, PartitionedAnalysis):
        return _mapped(data, partial(predict, analysis), _empty(analysis, predictor))
    by_group = bool(analysis.fit.model.blocks) and treatment.needs_groups
    if data is None:
        return lazily(analysis, _empty(analysis.detached(), predictor), predict, None)
    if is_partitioned(data) and by_group:
        raise ClmError(
            "Known groups' effects lie in the fit's own partitions. For another Dask frame, "
            "choose random='zero' or 'marginal'; or leave newdata out."
        )
    if is_partitioned(data):
        return predicted(analysis.detached(), data, treatment, predictor)
    return _by_group(analysis, data, predict) if by_group else predict(analysis.detached(), data)


def lazily(analysis: PartitionedAnalysis, meta: Any, function: Any, *arguments: Any) -> Any:
    """Give a Dask collection of a function's results on each partition."""
    partitions = analysis.partitions
    job = partial(analysis.on_a_partition(function, *arguments), partitions.reader)
    return _mapped(partitions.frame, job, meta)


def _mapped(frame: Any, function: Callable[[pd.DataFrame], Any], meta: Any) -> Any:
    """Map lazily. Each result keeps its input's labels, so Dask's divisions still hold."""

    def labelled(part: pd.DataFrame) -> Any:
        if (result := function(part)) is None:
            return meta
        if not _is_long(result):
            return result
        return result.set_axis(pd.Index(result["row"]).rename(part.index.name))

    index = make_meta(frame).index
    meta = (meta.assign(row=index.to_flat_index()) if _is_long(meta) else meta).set_axis(index)
    return frame.map_partitions(labelled, meta=meta)


def _is_long(table: Any) -> bool:
    """Say whether this is `predict_ci`'s table, which has a line for each row and level."""
    return {"row", "estimate"} <= {*getattr(table, "columns", ())}


def _empty(analysis: Analysis, predictor: Predictor) -> Any:
    return predictor(analysis, None, treatment=Treatment()).iloc[:0]


def _by_group(analysis: PartitionedAnalysis, data: Any, predict: Predictor) -> Any:
    """Predict each row in the partition that holds its outermost group, or else in any."""
    partitions = analysis.partitions
    frame = Source(data).as_pandas(partitions.reader.names)
    numbered = frame.reset_index(drop=True)
    factor = analysis.formulas.groups.index(partitions.outermost)  # type: ignore[arg-type]
    holds = dask.compute(*partitions.map(analysis.on_a_partition(_holds, numbered, factor)))
    filled = [k for k, mask in enumerate(holds) if mask is not None]
    home = np.array(filled)[np.argmax([holds[k] for k in filled], axis=0)]
    jobs = {k: analysis.on_a_partition(predict, numbered[home == k]) for k in {*home} or filled[:1]}
    tasks = [partitions.map(job, only=slice(k, k + 1))[0] for k, job in jobs.items()]
    result = pd.concat(dask.compute(*tasks))
    if _is_long(result):
        result = result.sort_values("row", kind="stable", ignore_index=True)
        return result.assign(row=frame.index.to_flat_index()[result["row"]])
    return result.sort_index().set_axis(frame.index)


def _holds(local: Analysis, frame: pd.DataFrame, factor: int) -> Any:
    encoded = new_rows(local.design, frame, slopes=True, groups=True)
    known = encoded.rows.groups[factor] >= 0
    return known if encoded.row_of is None else np.append(known, False)[encoded.row_of]
