"""A scale column far from zero gives the results of one that was centred by hand."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from clmpy import anova, clm, clmm, sensory

rng, N = np.random.default_rng(3), 500
DATA = pd.DataFrame(
    {
        "x": rng.normal(size=N),
        "f": rng.choice(["a", "b"], N),
        "year": np.sort(rng.integers(2010, 2021, N)),
        "g": np.arange(N) % 25,
        "w": rng.integers(0, 4, N),
    }
)
noise = rng.normal(size=N) * np.exp(0.05 * (DATA.year - 2015)) + rng.normal(0, 0.5, 25)[DATA.g]
DATA["y"] = 1 + np.digitize(0.7 * DATA.x + 0.8 * (DATA.f == "b") + noise, [-0.5, 0.4, 1.2])
DATA.loc[DATA.w.idxmin(), "year"] = 1000  # in a row of no weight
CENTRE = np.average(DATA.year, weights=DATA.w)
BY_HAND = DATA.assign(year=DATA.year - CENTRE)


def fitted(data, formula="y ~ x + f", scale="year", **options):
    function = clmm if "|" in formula else clm
    return function(formula, data, scale=scale, weights="w", link="probit", **options)


@pytest.mark.parametrize("formula", ["y ~ x + f", "y ~ x + f + (1 | g)"])
@pytest.mark.parametrize("dask", [False, True])
def test_estimates_and_predictions(formula, dask):
    found = fitted(dd.from_pandas(DATA, 3) if dask else DATA, formula)
    expected = fitted(BY_HAND, formula)
    assert_allclose([found.params, found.bse], [expected.params, expected.bse], atol=1e-4)
    options = {"random": "zero"} if "|" in formula else {}
    new, by_hand = found.predict(DATA[-5:], **options), expected.predict(BY_HAND[-5:], **options)
    assert_allclose(new, by_hand, atol=1e-4)
    assert f"centred at its mean, {CENTRE:g}" in " ".join(str(found.summary()).split())


@pytest.mark.parametrize(
    "table",
    [
        lambda fit: fit.marginal_means("f").contrasts(),
        lambda fit: fit.anova(type=3, test="Wald"),
        lambda fit: fit.scale_test(),
        lambda fit: fit.anchored(),
        lambda fit: sensory.a_not_a(fit, product="f").table,
    ],
)
def test_what_is_computed_from_the_fit(table):
    found, expected = (table(fitted(d)).select_dtypes("number") for d in (DATA, BY_HAND))
    assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("scale", ["f * year", "C(f, Sum) / year", "f:year"])
def test_products_keep_the_model_and_get_a_real_unit(scale):
    found, uncentred = fitted(DATA, scale=scale), fitted(DATA, "y ~ x + f + offset(0)", scale)
    assert found.pvalues["x"] < 1e-10
    assert 0.3 < found.params["x"] < 1
    assert found.llf == pytest.approx(uncentred.llf)
    assert anova(fitted(DATA, scale=None), found)["df"].iloc[1] == len(found.params) - 5


def test_an_offset_makes_the_origin_part_of_the_model():
    data = DATA[DATA.w > 0].assign(year=lambda d: d.year - 1995)
    centred, uncentred = fitted(data), fitted(data, "y ~ x + f + offset(0)")
    unit = np.exp(centred.params["scale.year"] * (CENTRE - 1995))
    assert uncentred.llf == pytest.approx(centred.llf)
    assert uncentred.params["x"] == pytest.approx(centred.params["x"] * unit, rel=1e-4)
    assert "centred" not in str(fitted(data, "y ~ f + offset(x)").summary())
