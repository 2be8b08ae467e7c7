"""Frames other than pandas'."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from clmpy import ClmError, clm, clmm, datasets

WORDS = ["none", "slight", "moderate", "strong", "extreme"]
WINE = datasets.load_wine().assign(
    rating=lambda d: d["rating"].cat.rename_categories(WORDS),
    temp=lambda d: d["temp"].cat.reorder_categories(["warm", "cold"], ordered=True),
    contact=lambda d: d["contact"].astype(object).mask(d.index == 3),
    judge=lambda d: d["judge"].astype("Int64").mask(d.index == 9),
    odd=lambda d: pd.array(np.where(d.index == 20, None, d.index % 2 == 1), dtype="boolean"),
)[["rating", "temp", "contact", "judge", "odd"]]
FORMULA = "rating ~ temp + contact + odd + (1 | judge)"
COLUMNS = {name: [None if pd.isna(v) else v for v in WINE[name].tolist()] for name in WINE}
ENUMS = {"rating": pl.Enum(WORDS), "temp": pl.Enum(["warm", "cold"])}
FRAMES = {
    "polars": pl.DataFrame(COLUMNS, schema_overrides=ENUMS).with_columns(unused=pl.lit([1, 2])),
    "polars categorical": pl.DataFrame(
        COLUMNS, schema_overrides=ENUMS | {"contact": pl.Categorical}
    ),
    "pyarrow": pa.Table.from_pandas(WINE).replace_schema_metadata(),
    "dict": {name: WINE[name].array for name in WINE},
}


@pytest.mark.parametrize("kind", FRAMES)
def test_the_same_fit_and_predictions_with_declared_orders_kept(kind):
    expected, fit = clmm(FORMULA, WINE), clmm(FORMULA, FRAMES[kind])
    assert (fit.levels, fit.nobs) == (WORDS, 69)
    pd.testing.assert_series_equal(fit.params, expected.params)
    assert_allclose(fit.predict(FRAMES[kind]), expected.predict(WINE))


def test_weights_may_be_a_polars_series():
    weights = np.arange(72) % 3
    fit = clm("rating ~ temp", FRAMES["polars"], weights=pl.Series(weights))
    assert fit.llf == pytest.approx(clm("rating ~ temp", WINE, weights=weights).llf)


@pytest.mark.parametrize("frame", [pl.DataFrame, pa.table])
def test_long_ids_stay_exact_beside_a_gap(frame):
    long_ids = [judge and 2**60 + judge for judge in COLUMNS["judge"]]
    fit = clmm("rating ~ temp + (1 | judge)", frame(COLUMNS | {"judge": long_ids}), levels=WORDS)
    assert fit.llf == pytest.approx(clmm("rating ~ temp + (1 | judge)", WINE).llf)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pl.Series([{"a": 1, "b": 2}] * 72), "containers"),
        (pl.Series(np.ones((72, 2))), "containers"),
        (pl.Series([None] * 72, dtype=pl.String), "No row is complete"),
    ],
)
def test_columns_that_cannot_be_used(column, message):
    with pytest.raises(ClmError, match=message):
        clm("rating ~ z", FRAMES["polars"].with_columns(z=column))


def test_refusals():
    with pytest.raises(ClmError, match="same name"):
        clm("y ~ x", pa.table([[1, 2]] * 3, names=["y", "x", "x"]))
    with pytest.raises(ClmError, match="levels="):
        clm("rating ~ temp", pl.DataFrame(COLUMNS, schema_overrides={"rating": pl.Categorical}))
    with pytest.raises(ClmError, match="Collect it first"):
        clm("rating ~ temp", FRAMES["polars"].lazy())
    with pytest.raises(ClmError, match="Did you mean 'temp'"):
        clm("rating ~ tmp", FRAMES["pyarrow"])
