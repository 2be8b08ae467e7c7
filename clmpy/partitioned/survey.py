"""A survey design on a Dask frame: its strata are counted in one pass, and its units stay put."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from dask.dataframe.utils import make_meta

from clmpy.design.columns import Factor, label
from clmpy.design.design import Design
from clmpy.design.sample import read_sample
from clmpy.design.sampling import checked_strata, design_df, locate
from clmpy.design.source import Source
from clmpy.design.survey import SurveyColumns
from clmpy.errors import ClmError
from clmpy.fitting.survey_design import SurveyDesign
from clmpy.partitioned.partitions import Partitions, Reader, hash_rows

_TOTALS = {"rows": "sum", "weight": "sum", "outside": "sum", "low": "min", "high": "max"}
_UNSAMPLED = ""  # the stratum of rows that have no place in the design; no label is empty
_COUNTS = {"units": "sum", "fitted": "sum"}


def scan_survey(partitions: Partitions) -> tuple[Reader, SurveyDesign, int]:
    """Return a reader that scales the weights, the design without its rows, and `n_outside`."""
    reader, frame = partitions.reader, partitions.frame
    assert reader.survey
    meta = {"stratum": object, "unit": np.uint64} | dict.fromkeys(_TOTALS | _COUNTS, float)
    table = frame.map_partitions(_units, reader, meta=meta, enforce_metadata=False)
    if reader.survey.cluster:  # a unit may have rows in several partitions
        by_unit = _TOTALS | dict.fromkeys(_COUNTS, "max")
        table = table.groupby(["stratum", "unit"]).agg(by_unit).reset_index()
    strata = table.groupby("stratum").agg(_TOTALS | _COUNTS).compute().sort_index()
    n_outside, strata = int(strata["outside"].sum()), strata.drop(_UNSAMPLED, errors="ignore")
    if not (n_rows := int(strata["rows"].sum())):
        raise ClmError("The data have no complete row with a positive weight in the domain.")
    labels, sizes = strata.index.tolist(), strata["units"].to_numpy(np.intp)
    columns = SurveyColumns.read(Source(make_meta(frame)), reader.survey)
    fractions = checked_strata(columns, labels, sizes, *strata[["low", "high"]].to_numpy().T)
    df, none = design_df(strata["fitted"].to_numpy(np.intp)), np.empty(0, dtype=np.int32)
    clustered = bool(reader.survey.cluster)
    design = SurveyDesign(np.empty(0), None, none, none, sizes, fractions, clustered, n_rows, df)
    reader = replace(reader, weight_scale=n_rows / strata["weight"].sum(), strata=labels)
    return reader, design, n_outside


def _units(frame: pd.DataFrame, reader: Reader) -> pd.DataFrame:
    """Sum a partition's rows by unit, or by stratum if each row is a unit."""
    table = pd.DataFrame(columns=["stratum", "unit", *_TOTALS, *_COUNTS])
    if frame.empty:
        return table.astype(float).astype({"stratum": object, "unit": np.uint64})
    sample = read_sample(Source(frame), reader.names, reader.survey, None, reader.missing, True)
    survey, weights = sample.survey, np.zeros(len(frame))
    assert survey
    weights[slice(None) if sample.kept is None else sample.kept] = sample.weights
    strata = survey.strata or Factor(np.zeros(len(frame), dtype=np.int32), [0])
    fpc, rows = np.nan if survey.fpc is None else survey.fpc, np.sign(weights)
    unit = hash_rows([survey.cluster]) if survey.cluster and survey.cluster.levels else np.uint64(0)
    outside = 0.0 if survey.domain is None else 1.0 * (survey.domain == 0)
    values = (
        np.where(survey.sampled, strata.codes, -1),
        unit,
        rows,
        weights,
        outside,
        fpc,
        fpc,
        1.0,
        rows,
    )
    table = pd.DataFrame(dict(zip(table.columns, values, strict=True)))
    counts = dict.fromkeys(_COUNTS, "max") if survey.cluster else _COUNTS
    table = table.groupby(["stratum", "unit"], as_index=False).agg(_TOTALS | counts)
    names = np.array([*map(label, strata.levels), _UNSAMPLED], dtype=object)
    return table.assign(stratum=pd.Series(names[table["stratum"]], dtype=object))


def on_part(
    function: Callable[..., Any],
    rows_of: Callable[[Design], Any],
    labels: Sequence[str],
    whole: SurveyDesign,
    design: Design,
) -> Any:
    """Call a function with some whole units' rows, and with their share of the design."""
    survey = design.observations.sample.survey
    assert survey
    own = locate(design.observations, survey.cluster)
    place = np.array([0])
    if survey.strata:
        place = pd.Index(labels).get_indexer([*map(label, survey.strata.levels)])
    stratum = place.astype(np.int32)[own.stratum]
    share = replace(whole, weights=own.weights, unit=own.unit, stratum=stratum)
    return function(rows_of(design), share, 1)
