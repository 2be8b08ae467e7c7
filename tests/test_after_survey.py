"""Everything that follows a survey fit is right under the design, or is refused."""

from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import clmpy
from clmpy import ClmError, Survey, bayes, clm, clmm, plots, sensory
from tests.references import _read

R = _read("after_survey")["cases"][0]
DATA = pd.DataFrame(R["data"])
UNITS = {"cluster": "unit", "strata": "stratum", "fpc": "size"}
FORMULA = "y ~ x + f + g"
both_models = pytest.mark.parametrize("mixed", [False, True], ids=["clm", "clmm"])


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@cache
def fitted(mixed=False, formula=FORMULA, times=1, **options):
    data = DATA.assign(w=DATA.w * times, unit_weight=times * (1 + DATA.unit % 3))
    if not mixed:
        return clm(formula, data, survey=Survey("w", **UNITS), **options)
    survey = Survey("w", **UNITS, group_weights={"unit": "unit_weight"})
    return clmm(f"{formula} + (1 | unit)", data, survey=survey, **options)


def assert_f_test(row, expected):
    assert (row["df"], row["den_df"]) == (expected["df"], expected["den_df"])
    found = [row["statistic"] / row["df"], row["p_value"]]
    assert_allclose(found, [expected["f"], expected["p_value"]], rtol=1e-3)


def test_term_tests_match_regtermtest():
    fit = fitted()
    for table in (fit.anova(), fit.anova(type=3), fit.drop1()):
        for term, expected in R["terms"].items():
            assert_f_test(table.loc[term], expected)
    assert_f_test(fit.wald_test("f").iloc[0], R["terms"]["f"])
    assert_f_test(fit.add1("f:g").iloc[0], R["added"])
    assert_f_test(fitted(formula="y ~ x + f").add1("g", DATA).iloc[0], R["terms"]["g"])


@both_models
def test_the_scale_test_is_that_of_the_larger_fit(mixed):
    found = fitted(mixed).scale_test().loc["g"]
    expected = fitted(mixed, scale="g").tidy().loc["scale.g[T.yes]"]
    assert_allclose(found["statistic"], expected["statistic"] ** 2, rtol=1e-3)
    assert_allclose(found["p_value"], expected["p_value"], rtol=1e-3)


def test_the_nominal_test_matches_a_linearisation_by_hand():
    estimates = fitted(formula="y ~ x", nominal="g").params.to_numpy()
    yes, steps = (DATA.g == "yes").to_numpy(), np.eye(estimates.size)

    def loglik(b):
        cuts = b[:3] + np.outer(yes, b[3:6]) - b[6] * DATA[["x"]].to_numpy()
        shares = np.diff(1 / (1 + np.exp(-cuts)), prepend=0, append=1)
        return DATA.w.to_numpy() * np.log(shares[DATA.index, DATA.y - 1])

    def gradients(b):
        return np.array([loglik(b + 1e-20j * step).imag / 1e-20 for step in steps]).T

    hessian = [(gradients(estimates + h) - gradients(estimates - h)).sum(0) for h in 1e-5 * steps]
    influence = pd.DataFrame(gradients(estimates) @ np.linalg.inv(np.array(hessian) / 2e-5))
    totals = influence.groupby([DATA["size"], DATA.unit]).sum()
    covariance = sum(8 * (1 - 8 / size) * own.cov() for size, own in totals.groupby("size"))
    changes = np.diff(steps[3:6], axis=0)
    distance = changes @ estimates
    statistic = distance @ np.linalg.solve(changes @ covariance.to_numpy() @ changes.T, distance)
    found = fitted(formula="y ~ x + g").nominal_test().loc["g"]
    assert_allclose(found["statistic"], statistic, rtol=1e-4)
    assert_allclose(found["p_value"], stats.f.sf(statistic / 2, 2, found["den_df"]), rtol=1e-4)


def assert_figures(table, expected):
    for name, values in expected.items():
        if values is not None:
            assert_allclose(table[name], values, rtol=1e-3)
    assert (table["den_df"] == R["den_df"]).all()


def test_marginal_means_match_emmeans():
    means = fitted().marginal_means("f", which="prob", weights="proportional")
    assert_figures(means.table, R["means"])
    assert_figures(fitted().marginal_means("f").contrasts(), R["contrasts"])


@pytest.mark.parametrize("name", R["effects"])
def test_marginal_effects_are_weighted_averages(name):
    table = fitted().marginal_effects(name).query("which == 'prob'")
    assert_figures(table, R["effects"][name])
    half_width = stats.t.ppf(0.975, R["den_df"]) * table["std_error"]
    assert_allclose(table["upper"], table["estimate"] + half_width)


@both_models
def test_predictions_take_the_covariance_and_df_of_the_design(mixed):
    fit = fitted(mixed)
    found = fit.predict_ci({"x": [2], "f": ["a"], "g": ["no"]}, "cumprob", random="zero").iloc[0]
    line = np.array([1, 0, 0, *(-2.0 * (fit.params.index[3:] == "x"))])
    half_width = stats.t.ppf(0.975, R["den_df"]) * np.sqrt(line @ fit.cov_params() @ line)
    assert_allclose(found["lower"], special.expit(line @ fit.params - half_width))


def test_a_mixed_fit_averages_with_the_overall_weights():
    fit = fitted(True)
    weights = (1 + DATA.unit % 3) * DATA.w
    yes, no = (fit.predict(DATA.assign(g=g), "mean", random="marginal") for g in ("yes", "no"))
    found = fit.marginal_effects("g").query("which == 'mean'")["estimate"]
    assert_allclose(found, np.average(yes - no, weights=weights))
    variance = fit.varcorr()["variance"].iloc[0]
    assert_allclose(fit.icc()["estimate"], variance / (variance + np.pi**2 / 3))


TABLES = {
    "anchored": lambda fit: fit.anchored(by="g"),
    "effects": lambda fit: fit.marginal_effects(),
    "means": lambda fit: fit.marginal_means("f", which="mean", weights="proportional").table,
    "predictions": lambda fit: fit.predict_ci(DATA[:3]),
    "d-prime": lambda fit: sensory.a_not_a(fit, product="g").table,
}


@both_models
@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_tables_have_the_designs_df_whatever_the_scale_of_the_weights(mixed, table):
    first, second = (table(fitted(mixed, times=k, link="probit")) for k in (1, 1000))
    assert first["den_df"].min() == pytest.approx(R["den_df"]) or mixed
    assert first["den_df"].min() >= R["den_df"]  # a group's own effect adds a known variance
    assert_allclose(first.select_dtypes(float), second.select_dtypes(float), 1e-4, 1e-7)


REFUSED = {
    "aic": lambda fit: fit.aic,
    "bic": lambda fit: fit.bic,
    "anode": lambda fit: fit.anode(),
    "anova": lambda fit: fit.anova(test="LR"),
    "drop1": lambda fit: fit.drop1("LR"),
    "two fits": lambda fit: clmpy.anova(fit, fit),
    "bootstrap_anova": lambda fit: clmpy.bootstrap_anova(fit, fit),
    "parametric bootstrap": lambda fit: fit.bootstrap(),
    "conf_int": lambda fit: fit.conf_int(method="profile"),
    "profile": plots.profiles,
    "step": lambda fit: fit.step(),
    "posterior": bayes.posterior,
    "brant_test": lambda fit: fit.brant_test(),
    "least squares": lambda fit: fit.anchored(metric=True),
    "d-prime": lambda fit: sensory.a_not_a(fit, product="g", method="profile"),
}


@both_models
@pytest.mark.parametrize("call", REFUSED.values(), ids=REFUSED)
def test_what_cannot_follow_the_design_is_refused(mixed, call):
    with pytest.raises(ClmError, match=r"(pseudo-likelihood|survey).*\. (Use|Leave)"):
        call(fitted(mixed, link="probit"))


@both_models
def test_each_row_has_one_residual_and_one_simulated_response(mixed):
    fit = fitted(mixed)
    assert fit.residuals(seed=0).index.equals(DATA.index)
    draws = fit.simulate(400, seed=0)
    assert draws.index.equals(DATA.index)
    expected = fit.predict(which="mean", random="marginal")
    assert np.abs(draws.astype(int).mean(axis=1) - expected).max() < 0.25


def test_rows_outside_the_domain_have_no_residual():
    fit = clm("y ~ x", DATA, survey=Survey("w", **UNITS, domain=DATA.g == "yes"))
    inside = DATA.index[DATA.g == "yes"]
    assert fit.residuals(seed=0).index.equals(inside)
    assert fit.simulate(seed=0).index.equals(inside)


def test_the_plots_of_the_data_are_weighted():
    fit, no = fitted(), DATA[DATA.g == "no"]
    axis = plots.observed(fit, "g").axes[0]
    assert_allclose(
        [bar.get_height() for bar in axis.patches], no.groupby("y").w.sum() / no.w.sum()
    )
    assert f"n = {len(no)}" in axis.get_title()
    residuals = fit.residuals("quantile", seed=0)
    means = plots.residuals(fit, "g", seed=0).lines[0].get_ydata()
    assert_allclose(means[0], np.average(residuals[no.index], weights=no.w))
    points = plots.qq(fit, seed=0).lines[-1].get_ydata()
    below = [np.average(residuals <= point, weights=DATA.w) for point in points]
    assert_allclose(below, np.linspace(0, 1, len(points)), atol=0.02)


@both_models
def test_the_other_plots_are_drawn(mixed):
    fit = fitted(mixed)
    drawn = [plots.diagnostics(fit, seed=0), plots.coefficients(fit), plots.slices(fit, "x")]
    drawn += [draw(fit, "f") for draw in (plots.probabilities, plots.marginal_means, plots.latent)]
    assert all(each.figure.axes[0].has_data() for each in drawn)


DESIGNS = {
    "rows": {},
    "strata": {"strata": "y"},
    "clusters": UNITS,
    "pairs": {"cluster": "unit", "strata": (DATA.unit - 1) // 2, "fpc": np.full(len(DATA), 4)},
    "domain": UNITS | {"domain": DATA.unit % 4 > 0},
    "lonely": {"cluster": "unit", "strata": DATA.unit.clip(upper=16), "lonely": "center"},
}


@pytest.mark.parametrize("design", DESIGNS.values(), ids=DESIGNS)
def test_the_bootstrap_agrees_with_the_linearised_errors(design):
    fit = clm("y ~ x", DATA, survey=Survey("w", **design))
    assert_allclose(fit.bootstrap(1000, "cluster", seed=0).bse, fit.bse, rtol=0.1)


def test_the_bootstrap_of_a_mixed_fit_reweights_whole_groups():
    fit = fitted(True, "y ~ x", nAGQ=1)
    resampled = fit.bootstrap(150, "cluster", seed=0)
    assert_allclose(resampled.bse, fit.tidy()["std_error"], rtol=0.25)


def test_replicate_weights_need_no_bootstrap():
    left_out = {f"r{k}": DATA.w * (DATA.unit % 8 != k) for k in range(8)}
    fit = clm("y ~ x", DATA.assign(**left_out), survey=Survey("w", replicates=[*left_out], scale=1))
    with pytest.raises(ClmError, match="replicate weights"):
        fit.bootstrap(kind="cluster")
