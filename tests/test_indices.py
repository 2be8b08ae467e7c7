"""Concordance, the ranked probability score, the mixed R² and variance inflation factors."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import clmpy
from clmpy import ClmError, Survey, clm, clmm, datasets
from clmpy.inference.indices import concordance, fit_indices

R = json.loads((Path(__file__).parent / "reference" / "indices.json").read_text())
DATA, WINE = pd.DataFrame(R["data"]).assign(g=lambda d: d.index % 15), datasets.load_wine()
SCORE = "Ranked probability score"


def indices(fit):
    return fit.goodness_of_fit()["estimate"]


def all_pairs(score, level, weights):
    pairs = np.outer(weights, weights) * np.greater.outer(level, level)
    return (pairs * (1 + np.sign(np.subtract.outer(score, score)))).sum() / pairs.sum() / 2


def by_hand(fit, response, weights, ordered_by="latent"):
    level = np.searchsorted(fit.levels, response)
    observed = level[:, None] <= np.arange(len(fit.levels) - 1)
    squares = (fit.predict(which="cumprob").to_numpy()[:, :-1] - observed) ** 2
    score = fit.predict(which=ordered_by).to_numpy().round(9)
    return all_pairs(score, level, weights), np.average(squares.mean(axis=1), weights=weights)


@pytest.mark.parametrize("case", R["cases"], ids=lambda case: case["formula"])
def test_concordance_and_vif_equal_rms(case):
    fit = clm(case["formula"], DATA, weights="w" if case["weighted"] else None)
    assert indices(fit)["Concordance"] == pytest.approx(case["concordance"], abs=1e-9)
    error = fit.goodness_of_fit().loc["Concordance", "std_error"]
    assert error == pytest.approx(case["std_error"], rel=1e-6)
    single = fit.vif().query("df == 1")["estimate"]
    assert_allclose(single, case["vif"][: len(single)], rtol=1e-5)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 5), st.floats(0, 9)), max_size=40))
@settings(derandomize=True, deadline=None, max_examples=50)
def test_concordance_equals_a_count_of_all_pairs(rows):
    ranks, level, weights = map(np.array, zip((3, 0, 1.0), (2, 1, 1.0), *rows, strict=True))
    assert concordance(ranks, level, weights)[0] == pytest.approx(all_pairs(ranks, level, weights))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + f", {"weights": "w", "scale": "z", "guessing": 0.05}),
        ("y ~ x", {"weights": "w", "nominal": "I(g > 7)", "threshold": "equidistant"}),
        ("measure ~ x", {"weights": "w", "cluster": "g"}),
        ("y ~ x", {"survey": Survey("w", cluster="g")}),
        ("y ~ x + (1 | f)", {"weights": "w"}),
    ],
)
def test_the_indices_follow_from_the_predictions(formula, options):
    fit = (clmm if "|" in formula else clm)(formula, DATA, **options)
    expected = by_hand(
        fit,
        DATA[formula.split()[0]],
        DATA["w"].to_numpy(),
        "mean" if "nominal" in options else "latent",
    )
    found = indices(fit)
    assert_allclose(found[["Concordance", SCORE]], expected, rtol=1e-8)
    assert ("McFadden R²" in found) == options.keys().isdisjoint({"cluster", "survey"})


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"weights": "w"}, "case"),
        ({"cluster": "pair"}, "cluster"),
        ({"survey": Survey("w", cluster="pair", strata="f", domain=DATA["x"] > -1.5)}, "cluster"),
    ],
)
def test_the_errors_of_the_indices_agree_with_the_bootstrap(options, kind):
    data = DATA.assign(pair=DATA.index)
    fit = clm("y ~ x + z", data if "survey" in options else pd.concat([data, data]), **options)
    table = fit.goodness_of_fit().loc[["Concordance", SCORE]]
    draws = fit.bootstrap(
        150, kind, seed=0, statistic=lambda refit: fit_indices(refit._analysis)[0]["estimate"]
    )
    assert_allclose(table["std_error"], draws.bse, rtol=0.2)
    assert_allclose(table[["lower", "upper"]], draws.conf_int(), atol=0.03)


def test_jackknife_replicates_give_the_errors_of_their_clusters():
    left_out = {f"r{k}": DATA["w"] * (DATA["g"] != k) * 15 / 14 for k in range(15)}
    designs = Survey("w", cluster="g"), Survey("w", replicates=[*left_out], scale=14 / 15)
    first, second = (clm("y ~ x", DATA.assign(**left_out), survey=design) for design in designs)
    assert_allclose(first.goodness_of_fit(), second.goodness_of_fit())


def test_the_score_of_a_continuous_response_is_close_to_the_full_sum():
    rng = np.random.default_rng(0)
    y = (x := rng.normal(size=700)) + rng.logistic(size=700)
    fit = clm("y ~ x", {"y": y, "x": x})
    assert indices(fit)[SCORE] == pytest.approx(by_hand(fit, y, np.ones(700))[1], rel=1e-3)


def test_the_mixed_r_squared_are_shares_of_the_latent_variance():
    fit = clmm("rating ~ temp + (contact | judge)", WINE, scale="temp")
    fixed = fit.predict(which="latent", random="zero").var()
    z = np.column_stack([np.ones(72), WINE["contact"] == "yes"])
    random = np.mean((z @ fit.cov_re["judge"].to_numpy() * z).sum(axis=1))
    error = np.pi**2 / 3 * (1 + np.exp(2 * fit.params["scale.temp[T.warm]"])) / 2
    expected = np.array([fixed, fixed + random]) / (fixed + random + error)
    assert_allclose(indices(fit)[["Marginal R²", "Conditional R²"]], expected)


def test_a_link_without_a_variance_has_no_mixed_r_squared():
    table = clmm("rating ~ temp + (1 | judge)", WINE, link="cauchit", nAGQ=1).goodness_of_fit()
    assert table.loc[["Marginal R²", "Conditional R²"], "estimate"].isna().all()
    assert "no finite variance" in table.attrs["notes"][0]


def test_a_weighted_mixed_fit_has_the_indices_that_need_no_likelihood():
    data = DATA.assign(w=1 + DATA["g"] % 2)
    found = indices(clmm("y ~ x + (1 | g)", data, survey=Survey("w")))
    assert list(found.index) == ["Marginal R²", "Conditional R²", "Concordance", SCORE]
    assert found.between(0.05, 0.95).all()


def test_the_vif_of_a_factor_is_a_ratio_of_determinants_under_any_coding():
    fit = clm("y ~ x + f + z", DATA)
    covariance, det = fit.cov_params().to_numpy()[-4:, -4:], np.linalg.det
    expected = det(covariance[1:3, 1:3]) * det(covariance[::3, ::3]) / det(covariance)
    assert_allclose(fit.vif().iloc[1, :3].astype(float), [expected, 2, expected**0.25])
    recoded = clm("y ~ I(1000 * x + 5) + C(f, Sum) + z", DATA)
    assert_allclose(recoded.vif()["estimate"], fit.vif()["estimate"], rtol=1e-6)


@pytest.mark.filterwarnings("ignore::clmpy.ClmWarning")
def test_vif_of_degenerate_models():
    assert clm("y ~ 1", DATA).vif().empty
    table = clm("y ~ x + I(2 * x)", DATA).vif()
    assert_allclose(table["estimate"], [1, np.nan])
    assert table["note"].tolist() == ["", "aliased"]
    with pytest.raises(ClmError, match="converged"):
        clm("y ~ x + I(y > 2)", DATA).vif()
    with pytest.raises(ClmError, match="too few clusters"):
        clm("y ~ x + z + f", DATA, cluster="w").vif()


def test_pooled_fits_average_over_the_imputations():
    fits = [clm("y ~ x + z", DATA.assign(z=DATA["z"].mask(DATA["g"] == k, 0))) for k in range(3)]
    pooled = clmpy.pool(fits)
    columns, table = ["estimate", "std_error"], pooled.goodness_of_fit()
    each = [fit.goodness_of_fit().loc[table.index, columns] for fit in fits]
    assert_allclose(table[columns], np.mean(each, axis=0), atol=1e-3)
    within = sum(fit.cov_params() for fit in fits).to_numpy()[-2:, -2:]
    assert_allclose(pooled.vif()["estimate"], within.diagonal().prod() / np.linalg.det(within))
    with pytest.raises(AttributeError, match="each imputation's fit"):
        pooled.bootstrap()
