"""Exceedance, quantiles, `level=`, standardisation and comparisons of averages."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from clmpy import ClmError, Survey, clm, clmm, pool
from tests.references import REFERENCE, cases

R = json.loads((REFERENCE / "estimands.json").read_text())
DATA = pd.DataFrame(R["data"]).assign(g=lambda d: d.index % 20, w=lambda d: 1 + d.index % 3)
DATA["u"] = np.log(DATA["t"]) + 0.4 * np.sin(DATA["g"])
DATA["v"] = DATA["u"].round(1)
NEW = pd.DataFrame(R["rms"]["new"]).assign(g=[0, 1, 2], sex="f")
FIGURES = ["estimate", "std_error", "lower", "upper"]


@pytest.fixture(scope="module")
def fit():
    return clm("y ~ arm * sex + x * sex", DATA)


@pytest.fixture(scope="module")
def continuous():
    return clm("t ~ arm + x", DATA)


MODELS = {
    "many levels": lambda: clm("u ~ arm + x", pd.concat([DATA, DATA.eval("u = u + 0.01")] * 2)),
    "scale and guessing": lambda: clm("y ~ arm + x", DATA, scale="x", guessing=0.02),
    "nominal": lambda: clm("y ~ arm + x", DATA, nominal="sex"),
    "unused ends": lambda: clm("y ~ arm + x", DATA, levels=range(-1, 6)),
    "mixed": lambda: clmm("v ~ arm + x + (1 | g)", DATA),
    "survey": lambda: clm("v ~ arm + x", DATA, survey=Survey("w", cluster="g")),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return MODELS[request.param]()


def assert_agrees(table, case):
    assert_allclose(table["estimate"], case["estimate"], atol=1e-5)
    assert_allclose(table["std_error"], case["std_error"], rtol=1e-3)


@cases("estimands", "effects")
def test_effects_equal_those_of_r(fit, case):
    assert_agrees(fit.marginal_effects(case["variable"], **case["kwargs"]), case)


@cases("estimands", "means")
def test_means_equal_those_of_r(fit, case):
    assert_agrees(fit.marginal_means(case["variable"], **case["kwargs"]).table, case)


def test_exceedance_and_quantiles_equal_those_of_rms(continuous):
    table = continuous.predict_ci(NEW, "exceedance", level=R["rms"]["values"])
    for name in ("estimate", "lower", "upper"):
        assert_allclose(table[name], np.ravel(R["rms"][name]), atol=1e-5)
    assert_allclose(continuous.predict(NEW, "quantile", q=[0.25, 0.5, 0.9]), R["rms"]["quantiles"])


@pytest.mark.parametrize("which", ["prob", "cumprob", "exceedance"])
def test_chosen_levels_are_rows_of_the_whole_table(model, which):
    level = [model.levels[k] for k in (1, 2, -2)]
    for table in (
        lambda **given: model.predict_ci(NEW, which, **given),
        lambda **given: model.marginal_means("arm", which=which, **given).table,
        lambda **given: model.marginal_effects("x", which=which, **given),
        lambda **given: model.marginal_effects("arm", which=which, comparison="ratio", **given),
    ):
        whole = table()
        expected = whole.loc[whole["level"].isin(level), FIGURES]
        assert_allclose(table(level=level)[FIGURES], expected, rtol=1e-4, atol=1e-8)


def test_exceedance_is_the_complement_of_the_level_before(model):
    below = model.predict_ci(NEW, "cumprob", level=model.levels[2])
    above = model.predict_ci(NEW, "exceedance", level=model.levels[3])
    assert_allclose(
        above[["estimate", "lower", "upper"]], 1 - below[["estimate", "upper", "lower"]]
    )
    assert_allclose(above["std_error"], below["std_error"])


@settings(max_examples=20, deadline=None, derandomize=True)
@given(value=st.floats(-1, 20) | st.sampled_from(sorted(DATA["t"])))
def test_any_number_is_a_level_of_a_numeric_response(continuous, value):
    shares = continuous.predict(NEW)
    for which, kept in [
        ("cumprob", shares.columns <= value),
        ("exceedance", shares.columns >= value),
    ]:
        expected = shares.loc[:, kept].sum(axis=1)
        assert_allclose(continuous.predict(NEW, which, level=value)[value], expected, atol=1e-12)
        table = continuous.predict_ci(NEW, which, level=value)
        assert_allclose(table["estimate"], expected, atol=1e-12)


def first_reaching(cumulative, levels, q):
    """Invert the estimate and limits of one distribution function, by looking at every level."""
    columns = cumulative[["estimate", "upper", "lower"]].to_numpy()
    return np.array(levels)[(np.vstack([columns, [1, 1, 1]]) >= q).argmax(axis=0)]


@pytest.mark.parametrize("q", [0.3, 0.8])
def test_quantiles_and_their_limits_invert_the_cumulative_probabilities(model, q):
    columns = ["estimate", "lower", "upper"]
    below, found = model.predict_ci(NEW, "cumprob"), model.predict_ci(NEW, "quantile", q=q)
    expected = [first_reaching(own, model.levels, q) for _, own in below.groupby("row")]
    assert_array_equal(found[columns], expected)
    assert_array_equal(model.predict(NEW, "quantile", q=q), found["estimate"])
    below = model.marginal_means("arm", which="cumprob", weights="observed").table
    found = model.marginal_means("arm", which="quantile", q=q, weights="observed").table
    expected = [
        first_reaching(own, model.levels, q) for _, own in below.groupby("arm", observed=True)
    ]
    assert_array_equal(found[columns], expected)


def test_the_quantile_of_one_cell_is_that_of_its_row(model):
    options = {"which": "quantile", "q": [0.25, 0.5], "random": "marginal"}
    at = {"arm": "b", "x": 0} | ({"sex": "f"} if "sex" in str([*model.params.index]) else {})
    cell = model.marginal_means("arm", at=at, **options).table
    assert_allclose(cell[["q", *FIGURES]], model.predict_ci(NEW[1:2], **options)[["q", *FIGURES]])


def test_a_reversed_scale_keeps_its_quantiles_and_turns_exceedance_round(continuous):
    turned = clm("t ~ arm + x", DATA, levels=continuous.levels[::-1])
    for call in (
        lambda fit, which: fit.predict_ci(NEW, "quantile", q=[0.2, 0.5]),
        lambda fit, which: fit.marginal_effects("arm", which="quantile", q=0.2),
        lambda fit, which: fit.predict_ci(NEW, which, level=[1.005, 2]),
    ):
        expected = call(continuous, "cumprob")[FIGURES]
        assert_allclose(call(turned, "exceedance")[FIGURES], expected, rtol=1e-5)


@pytest.mark.parametrize("step", [0.001, 0.25])
def test_differences_of_medians_cover_the_truth(step):
    rng, arm, covered = np.random.default_rng(1), np.arange(200) % 2, []
    for origin, effect in rng.uniform(size=(100, 2)):
        y = np.floor((origin + effect * arm + rng.logistic(size=200)) / step)
        row = clm("y ~ arm", {"y": y, "arm": arm}).marginal_effects(which="quantile").iloc[0]
        covered.append(row["lower"] <= (origin + effect) // step - origin // step <= row["upper"])
    assert np.mean(covered) >= 0.92


def test_quantiles_of_a_short_scale_are_compared_without_a_test(fit):
    table = fit.marginal_effects("arm", which="quantile")
    assert table["estimate"].notna().all() and table["p_value"].isna().all()
    assert set(table["note"]) == {"too few distinct values"}


def test_ratios_with_many_levels_have_the_errors_of_numerical_derivatives():
    rng = np.random.default_rng(2)
    x, arm = rng.normal(size=400), np.arange(400) % 2
    many = clm("y ~ x + arm", {"x": x, "arm": arm, "y": 20 + x + arm + rng.logistic(size=400)})
    assert many._analysis.fit.covariance.band

    def ratios(params):
        bounds = params[:-2, None, None] - params[-2] * x - params[-1] * np.array([[1], [0]])
        shares = np.diff((1 / (1 + np.exp(-bounds))).mean(axis=-1), axis=0, prepend=0, append=1)
        values = np.array([shares[150], shares[150:].sum(axis=0), many.levels @ shares])
        return values[:, 0] / values[:, 1]

    which, level = ["prob", "exceedance", "mean"], many.levels[150]
    table = many.marginal_effects("arm", which=which, level=level, comparison="ratio")
    steps = 1e-6 * np.eye(many.params.size)
    params = many.params.to_numpy()
    jacobian = np.transpose([(ratios(params + h) - ratios(params - h)) / 2e-6 for h in steps])
    assert_allclose(table["estimate"], ratios(params), rtol=1e-6)
    assert_allclose(
        table["std_error"] ** 2, np.diag(jacobian @ many.cov_params() @ jacobian.T), 1e-3
    )


def test_groups_average_their_own_rows_with_their_weights():
    weighted = clm("y ~ arm * sex + I(x^2)", DATA, weights="w")
    table = weighted.marginal_effects(["arm", "x"], by="sex", at={"arm": ["c", "a"]}, which="mean")
    assert table["contrast"].tolist() == ["a - c"] * 2 + ["slope"] * 4
    assert table["sex"].tolist() == ["f", "m"] * 3 and table["arm"].tolist()[2:] == [*"ccaa"]

    def mean(sex, arm, step=0.0):
        own = DATA[DATA["sex"] == sex]
        rows = own.assign(arm=arm, x=own["x"] + step)
        return np.average(weighted.predict(rows, "mean"), weights=own["w"])

    expected = [mean(sex, "a") - mean(sex, "c") for sex in "fm"]
    expected += [(mean(s, a, 1e-4) - mean(s, a, -1e-4)) / 2e-4 for a in "ca" for s in "fm"]
    assert_allclose(table["estimate"], expected, atol=1e-7)


def test_a_latent_slope_at_chosen_values_is_the_derivative_of_the_curve():
    curved = clm("y ~ x + I(x^2)", DATA)
    table = curved.marginal_effects("x", at={"x": [-1, 0, 9]}, which="latent")
    gradients = np.array([[1, -2], [1, 0], [1, 18]])
    assert_allclose(table["estimate"], gradients @ curved.params.iloc[-2:], rtol=1e-5)
    covariance = gradients @ curved.cov_params().to_numpy()[-2:, -2:] @ gradients.T
    assert_allclose(table["std_error"] ** 2, np.diag(covariance), rtol=1e-5)


def test_observed_weights_average_over_other_values_in_at(fit):
    options = {"at": {"x": [0, 1]}, "which": "mean", "weights": "observed"}
    apart = fit.marginal_means("arm", by="x", **options).table.groupby("arm", observed=True)
    assert_allclose(
        fit.marginal_means("arm", **options).table["estimate"], apart["estimate"].mean()
    )


def test_a_level_that_nobody_used_has_no_ratio():
    table = MODELS["unused ends"]().marginal_effects("arm", which="prob", comparison="odds_ratio")
    assert table["estimate"].isna().equals(table["level"].isin([-1, 5]))
    assert table["p_value"].isna().equals(table["estimate"].isna())


@pytest.mark.parametrize(
    "call",
    [
        lambda fit: fit.predict_ci(NEW, "exceedance", level=1.5),
        lambda fit: (
            fit.marginal_means("arm", which="exceedance", level=1, weights="observed").table
        ),
        lambda fit: fit.marginal_effects(
            "arm", by="sex", level=1.2, which=["exceedance", "superiority"], comparison="odds_ratio"
        ),
        lambda fit: fit.marginal_effects("arm", at={"x": [0, 1]}, which="quantile", q=[0.3, 0.6]),
        lambda fit: fit.marginal_effects("x", by="sex", which="latent"),
        lambda fit: fit.marginal_means("arm", which="quantile").table,
        lambda fit: fit.predict_ci(NEW, "quantile"),
    ],
)
def test_pooling_equal_fits_changes_no_estimate_or_error(call):
    single = clm("t ~ arm + x * sex", DATA)
    pooled, expected = call(pool([single, single])), call(single)
    assert_allclose(pooled[FIGURES[:2]], expected[FIGURES[:2]])
    assert {*expected} <= {*pooled}


def test_ratios_are_pooled_on_the_log_scale():
    fits = [clm("y ~ arm + x", DATA.assign(y=DATA["y"].mask(DATA["g"] == k, 0))) for k in range(3)]
    options = {"which": "exceedance", "level": 3, "comparison": "ratio"}
    each = [fit.marginal_effects("arm", **options) for fit in fits]
    logs = np.log([table["estimate"] for table in each])
    within = np.mean([(table["std_error"] / table["estimate"]) ** 2 for table in each], axis=0)
    table = pool(fits).marginal_effects("arm", **options)
    assert_allclose(table["estimate"], np.exp(logs.mean(axis=0)))
    total = within + 4 / 3 * logs.var(axis=0, ddof=1)
    assert_allclose(table["std_error"] / table["estimate"], np.sqrt(total))
    assert pool(fits).predict(NEW, "exceedance", level=[3, 1]).columns.tolist() == [3, 1]


def test_a_few_levels_of_very_many_are_not_refused():
    rng = np.random.default_rng(0)
    x, arm = rng.normal(size=30_000), np.arange(30_000) % 2
    many = clm(
        "y ~ x + arm", {"x": x, "arm": arm, "y": x + arm + rng.logistic(size=x.size)}, scale="arm"
    )
    table = many.marginal_effects("arm", which=["exceedance", "quantile"], level=0.5)
    truth = np.mean(1 / (1 + np.exp(-0.5 - x)) - 1 / (1 + np.exp(0.5 - x)))
    assert_allclose(table["estimate"], [truth, 1], rtol=0.08)
    assert_allclose(many.predict(which="quantile")[:50], (x + arm)[:50], atol=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.predict(which="mean", level=2), "level= goes with"),
        (lambda fit: fit.predict(q=0.5), "q= goes with"),
        (lambda fit: fit.predict(which="quantile", q=50), "between 0 and 1"),
        (lambda fit: fit.predict(level=2.5), "no level 2.5"),
        (lambda fit: fit.predict(which="exceedance", level="high"), "no level 'high'"),
        (lambda fit: fit.predict(which="exceedance", level=np.nan), "no level nan"),
        (lambda fit: fit.predict(level=[]), "empty"),
        (lambda fit: fit.marginal_effects("x", comparison="ratio"), "is a number"),
        (lambda fit: fit.marginal_effects("x", which="quantile"), "is a number"),
        (lambda fit: fit.marginal_effects(which="mean", comparison="odds_ratio"), "Odds need"),
        (lambda fit: fit.marginal_effects(which="superiority", comparison="ratio"), "win odds"),
        (lambda fit: fit.marginal_effects("arm", by="x"), "continuous"),
        (lambda fit: fit.marginal_effects("arm", by="site"), "not a predictor"),
        (lambda fit: fit.marginal_effects("arm", at={"arm": "a"}), "nothing to compare"),
        (
            lambda fit: fit.update("arm ~ x", DATA, levels=[*"abc"]).predict(which="quantile"),
            "numbers",
        ),
    ],
)
def test_what_has_no_meaning_is_refused(fit, call, message):
    with pytest.raises(ClmError, match=message):
        call(fit)


def test_cells_that_were_not_tested_do_not_share_a_letter(fit, continuous):
    with pytest.raises(ClmError, match=r"test of every pair.*too few distinct values"):
        fit.marginal_means("arm", which="quantile").letters()
    assert continuous.marginal_means("arm", which="quantile").letters()["letters"].all()


def test_pooled_limits_of_a_quantile_stay_on_the_scale(fit):
    pooled, options = pool([fit, fit]), {"which": "quantile", "q": [0.01, 0.99]}
    for table in pooled.marginal_means("arm", **options).table, pooled.predict_ci(NEW, **options):
        assert [table["lower"].min(), table["upper"].max()] == [fit.levels[0], fit.levels[-1]]


def test_averages_over_rows_name_the_nesting_that_leaves_them_not_estimable():
    nested = clm("y ~ arm / site + x", DATA.assign(site=DATA["arm"] + DATA["sex"]))
    means = nested.marginal_means("arm", which="mean", weights="observed")
    for table in means.table, nested.marginal_effects("site"):
        assert "site is nested in arm. So a row cannot" in table.attrs["notes"][0]
    assert "nested" not in nested.marginal_effects("x").attrs["notes"][0]


def test_latent_effects_of_a_mixed_fit_are_called_subject_specific():
    note = MODELS["mixed"]().marginal_effects("arm", which="latent").attrs["notes"][0]
    assert "subject-specific" in note and "population" not in note


def test_limits_of_a_difference_stay_in_its_range():
    data = {"y": [0] * 9 + [1] + [0] + [1] * 9, "arm": [0] * 10 + [1] * 10}
    single = clm("y ~ arm", data)
    for fit in single, pool([single, single]):
        for which in "exceedance", "mean":
            effect = fit.marginal_effects(which=which).iloc[0]
            contrast = fit.marginal_means("arm", which=which).contrasts().iloc[0]
            assert effect["estimate"] + 1.96 * effect["std_error"] > 1
            assert (effect["upper"], contrast["lower"]) == (1, -1)
            assert_allclose(effect["lower"], -contrast["upper"])


@pytest.mark.filterwarnings("ignore::clmpy.ClmWarning")
@pytest.mark.parametrize("end", [DATA["y"].min(), DATA["y"].max()])
@pytest.mark.parametrize("n", range(150, 156))  # the weights' sums round differently
def test_a_separated_arm_is_undetermined_when_averaged_over_the_rows(end, n):
    separated = clm("y ~ arm + x", DATA.assign(y=DATA["y"].mask(DATA["arm"] == "c", end))[:n])
    for which in "prob", "cumprob", "exceedance", "mean":
        table = separated.marginal_means("arm", which=which, weights="observed").table
        assert_array_equal(table["note"] == "undetermined", table["arm"] == "c")
