"""Contrasts, nested factors, tests of non-linearity and functions of the parameters."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

from clmpy import clm, clmm, datasets, pool
from tests import references
from tests.references import cases

SOUP = datasets.load_soup()


@cases("contrasts", "nested")
def test_means_with_nested_factors_equal_emmeans(case):
    fit = references.fit(case)
    means = fit.marginal_means(case["factors"], weights=case["weights"])
    centre, pairs = fit.thresholds["estimate"].mean(), means.contrasts()
    assert_allclose(means.table["estimate"] - centre, case["means"], atol=1e-6)
    for name, expected in case["pairs"].items():
        assert_allclose(pairs[name], expected, atol=1e-5, err_msg=name)
    assert "PRODID is nested in" in pairs.attrs["notes"][0]


def test_an_outer_mean_averages_its_own_inner_levels():
    fit = clmm("SURENESS ~ PROD / PRODID + (1 | RESP)", SOUP.iloc[:400])
    inner = fit.marginal_means("PRODID").table["estimate"]
    for result in (fit, pool([fit, fit])):
        outer = result.marginal_means("PROD").table["estimate"]
        assert_allclose(outer, [inner[0], inner[1:].mean()], atol=1e-10)
    chosen = fit.marginal_means("PROD", at={"PRODID": [1, 2, 3]}).table["estimate"]
    assert_allclose(chosen, [inner[0], inner[1:3].mean()], atol=1e-10)
    cells = fit.marginal_means("PRODID", by="PROD")
    assert_allclose(cells.table["estimate"].dropna(), inner, atol=1e-10)
    assert cells.contrasts()["p_value"].count() == 10


def test_an_outer_factor_in_the_scale_follows_the_inner_one():
    fit = clm("SURENESS ~ PRODID", SOUP, scale="PROD")
    products = SOUP.drop_duplicates("PRODID").sort_values("PRODID")
    means = fit.marginal_means("PRODID", which="mean").table
    assert_allclose(means["estimate"], fit.predict(products, "mean"))


def test_nesting_hides_no_empty_cell_and_no_confounding():
    rng = np.random.default_rng(0)
    site = np.arange(300) % 6
    data = pd.DataFrame({"site": site, "a": site > 1, "b": site > 3, "y": rng.integers(0, 3, 300)})
    fit = clm("y ~ a * b + C(site)", data)  # no site has b without a
    assert fit.marginal_means("a").table["note"].tolist() == ["not estimable", ""]
    twins = clm("y ~ a + twin", data.assign(twin=data.a))
    assert twins.marginal_means("a").table["estimate"].isna().all()
