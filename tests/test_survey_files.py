"""Codes for no answer, value labels, and declared orders as files and other libraries give them."""

import io

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from clmpy import ClmError, ClmWarning, clm, clmm, datasets

WINE = datasets.load_wine().rename(columns={"rating": "y"})[["y", "temp", "judge"]]
WINE = WINE.astype({"y": int, "temp": str, "judge": int})
WORDS = ["None", "Slight", "Some", "Strong", "Intense"]
HOLES = WINE.index % 15 == 0
FITS = {
    "clm": lambda data, **options: clm("y ~ temp", data, **options),
    "clmm": lambda data, **options: clmm("y ~ temp + (1 | judge)", data, **options),
    "dask": lambda data, **options: clm("y ~ temp", dd.from_pandas(data, 3), **options),
}


def with_values(values):
    return {"y": np.repeat(list(values), 2), "x": [0, 1] * len(values)}


def through_stata(data, labels=None, **options):
    file = io.BytesIO()
    data.to_stata(file, write_index=False, value_labels=labels and {"y": labels})
    return pd.read_stata(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
@pytest.mark.parametrize("kind", ["number", "text", "labelled", "partly labelled"])
def test_the_advice_on_a_code_gives_the_clean_fit(fit, kind):
    data = WINE.assign(y=WINE.y.mask(HOLES, -9))
    if kind == "text":
        data["y"] = data.y.astype(str)
    elif kind != "number":
        words = dict(enumerate(WORDS, 1)) if kind == "labelled" else {}
        data = through_stata(data, {-9: "Don't know"} | words)
    with pytest.raises(ClmError, match="no answer") as refusal:
        fit(data)
    exec(str(refusal.value).partition(", with ")[2].partition(". If")[0], {"data": data})
    found, expected = fit(data), fit(WINE[~HOLES])
    assert len(found.levels) == 5
    assert_allclose(found.params, expected.params, atol=1e-6)


@pytest.mark.parametrize(
    ("scale", "codes"),
    [
        (range(1, 6), [98, 99]),
        (range(11), [77, 88, 999]),
        (range(-3, 4), [-9]),
        (range(1, 5), [-9, -8, -5, -1]),
        ([0.5, 1, 1.5, 2], [-99]),
    ],
)
def test_far_codes_are_refused_unless_listed(scale, codes):
    values = sorted([*scale, *codes])
    with pytest.raises(ClmError, match=", ".join(map(str, codes))):
        clm("y ~ x", with_values(values))
    assert clm("y ~ x", with_values(values), levels=values).update(". ~ 1").levels == values


@pytest.mark.parametrize(
    "values", [[1, 2, 3, 4, 5, 8, 9], [0, 1, 2, 3, 9], [*range(1, 8), 9], [-1, 1, 2, 3, 4]]
)
def test_codes_that_could_be_ratings_give_a_warning(values):
    with pytest.warns(ClmWarning, match="no answer"):
        assert clm("y ~ x", with_values(values)).levels == values


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [
        [0, 1, 2, 3, 5, 8, 14, 40, 99],
        [*range(7), 8],
        [0, 1, 2, 3, 60],
        [1.2, 3.7, 99],
        range(-9, 10),
        range(95, 101),
        [-2, -1, 1, 2],
        [-8, -5, -3, -1, 0, 1, 2, 4],
        [1, 2, 4, 5],
    ],
)
def test_counts_and_measurements_are_left_alone(values):
    assert clm("y ~ x", with_values(values)).levels == list(values)


@pytest.mark.parametrize("labels", [dict(enumerate(WORDS, 1)), {1: "None", 5: "Intense"}])
def test_a_code_without_a_label_is_found_among_labels(labels):
    def labelled(code):
        return through_stata(WINE.assign(y=WINE.y.mask(HOLES, code)), labels)

    for code in (99, -9):
        with pytest.raises(ClmError, match=f"holds {code},"):
            clm("y ~ temp", labelled(code))
    for code in (9, -1):
        with pytest.warns(ClmWarning, match=f"holds {code},"):
            clm("y ~ temp", labelled(code))


def test_a_label_inside_the_order_or_listed_is_a_rating():
    for labels, listed in [(["No", "Don't know", "Yes"], False), (["No", "Yes", "Refused"], True)]:
        data = with_values(labels)
        data["y"] = pd.Categorical(data["y"], labels, ordered=True)
        fit = clm("y ~ x", data, levels=labels if listed else None)
        assert fit.update(data=data).levels == labels


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([0, 1, 2, 3, 4], {0: "Not at all", 4: "Extremely"}),
        ([-2, -1, 0, 1, 2], {-2: "Left", 0: "Centre", 2: "Right"}),
        ([0, 2, 3, 5, 10], {0: "0 - Never", 10: "Always (10)"}),
    ],
)
def test_a_partly_labelled_scale_keeps_its_numbers(values, labels):
    data = WINE.assign(y=np.take(values, WINE.y - 1))
    found, expected = (clm("y ~ temp", d) for d in (through_stata(data, labels), data))
    assert_allclose(found.predict(which="mean"), expected.predict(which="mean"))


@pytest.mark.parametrize("column", ["y", "x"])
def test_tagged_missing_values_are_missing(column):
    data = WINE.assign(x=np.sin(WINE.index))
    data[column] = data[column].mask(HOLES)
    tagged = through_stata(data, convert_missing=True, convert_categoricals=False)
    assert_allclose(clm("y ~ x", tagged).params, clm("y ~ x", data).params)


def test_padded_ids_are_labels():
    data = WINE.assign(id=WINE.judge.astype(int).map("{:03}".format))
    for frame in (data, dd.from_pandas(data, 3)):
        with pytest.raises(ClmError, match=r"leading zeros.*C\(id\)"):
            clm("y ~ id", frame)
    assert clm("y ~ C(id)", data).llf == pytest.approx(clm("y ~ C(judge)", data).llf)


CONTAINERS = {
    "pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "dask": lambda table: dd.from_pandas(table.to_pandas(types_mapper=pd.ArrowDtype), 3),
    "chunked": lambda table: {name: table[name] for name in table.column_names},
    "arrays": lambda table: {name: table[name].chunk(0) for name in table.column_names},
    "polars": lambda table: {
        name: pl.Series(column.to_pylist(), dtype=pl.Enum(column.chunk(0).dictionary.to_pylist()))
        for name, column in zip(table.column_names, table.columns, strict=True)
    },
}


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_a_declared_order_survives_its_container(container):
    data = pd.DataFrame(
        {
            "y": pd.Categorical(WINE.y.astype(str).mask(HOLES), list("54321"), ordered=True),
            "temp": pd.Categorical(WINE.temp.astype(str), ["warm", "cold"], ordered=True),
        }
    )
    found = clm("y ~ temp", container(pa.Table.from_pandas(data)))
    pd.testing.assert_series_equal(found.params, clm("y ~ temp", data).params, atol=1e-6)
