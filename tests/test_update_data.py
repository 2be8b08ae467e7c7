"""`update` fits all of other data, and `add1` refuses them."""

import dask.dataframe as dd
import numpy as np
import pytest
from numpy.testing import assert_allclose

from clmpy import ClmError, clm, clmm, datasets

WINE = datasets.load_wine().assign(x=np.sin(np.arange(72)), w=np.arange(72) % 3 + 1)
GAPPY = WINE.assign(x=WINE.x.mask(WINE.index % 9 == 0))
OTHERS = {
    "resampled": WINE.sample(200, replace=True, random_state=0).reset_index(drop=True),
    "appended": WINE.iloc[np.arange(100) % 72].reset_index(drop=True),
    "subset": WINE[20:],
    "imputed": WINE,
}


def partitioned(data):
    return dd.from_pandas(data, 2)


@pytest.mark.parametrize("other", OTHERS.values(), ids=OTHERS)
@pytest.mark.parametrize(
    ("function", "formula", "frame"),
    [
        (clm, "rating ~ temp + center(x)", lambda data: data),
        (clmm, "rating ~ temp + x + (1 | judge)", lambda data: data),
        (clm, "rating ~ temp + x", partitioned),
    ],
    ids=["clm", "clmm", "dask"],
)
def test_update_fits_all_of_other_data(function, formula, frame, other):
    found = function(formula, frame(GAPPY), weights="w").update(data=frame(other))
    expected = function(formula, other, weights="w")
    assert found.nobs == other.w.sum()
    assert_allclose(found.params, expected.params, atol=1e-5)


@pytest.mark.parametrize("frame", [lambda data: data, partitioned], ids=["pandas", "dask"])
def test_the_original_data_keep_the_rows_of_the_fit(frame):
    assert clm("rating ~ x", frame(GAPPY)).update(". ~ temp", frame(GAPPY)).nobs == 64


def test_other_data_keep_the_policy_on_missing_values():
    with pytest.raises(ClmError, match="8 in 'x'"):
        clm("rating ~ x", WINE, missing="raise").update(data=GAPPY)


def test_add1_refuses_rows_that_moved_within_the_levels_of_the_response():
    data = WINE.sort_values("rating").reset_index(drop=True)
    fit, moved = clm("rating ~ temp", data), data.sort_values(["rating", "x"])
    assert fit.add1("contact", moved).equals(fit.add1("contact", data))  # matched by index
    with pytest.raises(ClmError, match="'temp' in data= differs"):
        fit.add1("contact", moved.reset_index(drop=True))
    with pytest.raises(ClmError, match="rows differ"):
        clm("rating ~ x", partitioned(data)).add1("contact", partitioned(data.assign(x=data.w)))
