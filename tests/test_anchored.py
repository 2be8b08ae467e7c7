"""Estimates on the rating metric, against published figures and a direct parametrisation."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from clmpy import ClmError, ClmWarning, clm, clmm, datasets
from tests import oracles

WINE = datasets.load_wine()
TWO_GROUPS = {"A": [31, 8, 4, 1, 0], "B": [22, 11, 7, 3, 1]}


def counted(**groups):
    rows = [(g, y, n) for g, counts in groups.items() for y, n in enumerate(counts, start=1)]
    return pd.DataFrame(rows, columns=["g", "y", "n"])


def expanded(table):
    return table.loc[table.index.repeat(table["n"])].reset_index(drop=True)


def simulated(n=400, seed=1):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=n), "g": rng.choice(list("abc"), n)})
    latent = rng.normal(3 + data["x"] + (data["g"] == "b"), 1 + (data["g"] == "c"))
    return data.assign(y=1 + np.searchsorted([1.5, 2.2, 3.6, 4.5], latent))


@pytest.mark.parametrize(
    ("counts", "expected", "value", "as_metric"),
    [
        (
            [58, 15, 12, 8, 4, 2, 1],
            [1.024835, 2.353545, 1.5, 2.467118, 3.464128, 4.498176, 5.451368, 6.5],
            2,
            [1.95, 1.40, -0.36],
        ),
        (
            [6, 25, 9, 7, 8, 13, 2],
            [3.591274, 1.529125, 1.5, 3.371494, 3.866535, 4.269993, 4.801788, 6.5],
            4,
            [3.47, 1.79, -2.47],
        ),
    ],
)
def test_one_group_as_in_kruschke(counts, expected, value, as_metric):
    fit = clm("y ~ 1", counted(A=counts), weights="n", link="probit")
    table = fit.anchored()
    assert list(table.index[:3]) == ["Intercept", "sigma", "1|2"]
    assert_allclose(table["estimate"], expected, rtol=1e-6)
    assert list(table.index[table["std_error"].isna()]) == ["1|2", "6|7"]
    group = fit.anchored(versus=value, metric=True).droplevel("group")
    effect = (expected[0] - value) / expected[1]
    assert_allclose(group.loc["effect_size", "estimate"], effect, rtol=1e-5)
    found = [*group["metric_estimate"].iloc[:2], group.loc["mean_difference", "metric_statistic"]]
    assert_allclose(found, as_metric, atol=0.005)


def test_two_groups_as_in_kruschke_beside_welch():
    data = counted(**TWO_GROUPS)
    table = clm("y ~ g", data, scale="g", weights="n", link="probit").anchored(by="g", metric=True)
    assert_allclose(table["estimate"].iloc[:4], [0.797913, 1.490158, 1.320434, 1.462064], rtol=1e-6)
    effect = (0.797913 - 1.490158) / np.sqrt((1.320434**2 + 1.462064**2) / 2)
    assert_allclose(table.loc[("effect_size", "A - B"), "estimate"], effect, rtol=1e-5)
    welch = stats.ttest_ind(*(y for _, y in expanded(data).groupby("g")["y"]), equal_var=False)
    found = table.loc[("mean_difference", "A - B"), "metric_statistic":"metric_p_value"]
    assert_allclose(found.astype(float), [welch.statistic, welch.df, welch.pvalue])


def test_errors_are_those_of_a_likelihood_written_on_the_metric():
    data = simulated()
    fit = clm("y ~ x + g", data, scale="g", link="probit")
    table, group = fit.anchored().dropna(subset="std_error"), pd.Categorical(data["g"]).codes

    def unpack(p):
        return p[0] + np.r_[0, p[1:3]], p[3], p[4] * np.exp(np.r_[0, p[5:7]])

    def loglik(p):
        (mean, slope, sigma), cuts = unpack(p), np.r_[-np.inf, 1.5, p[7:], 4.5, np.inf]
        latent = stats.norm(mean[group] + slope * data["x"], sigma[group])
        return np.log(latent.cdf(cuts[data["y"]]) - latent.cdf(cuts[data["y"] - 1])).sum()

    def effect(p):
        mean, _, sigma = unpack(p)
        return (mean[1] - mean[2]) / np.sqrt((sigma[1] ** 2 + sigma[2] ** 2) / 2)

    table = table.loc[["Intercept", "g[T.b]", "g[T.c]", "x", *table.index[4:]]]
    p = table["estimate"].to_numpy()
    assert_allclose(loglik(p), fit.llf)
    covariance = np.linalg.inv(-oracles.hessian(loglik, p))
    assert_allclose(table["std_error"], np.sqrt(covariance.diagonal()), rtol=1e-5)
    slope, row = oracles.gradient(effect, p), fit.anchored(by="g").loc[("effect_size", "b - c")]
    expected = [effect(p), np.sqrt(slope @ covariance @ slope)]
    assert_allclose([row["estimate"], row["std_error"]], expected, rtol=1e-5)


def test_least_squares_and_the_f_test():
    data = simulated()
    table, line = clm("y ~ x", data).anchored(metric=True), stats.linregress(data["x"], data["y"])
    assert_allclose(table["metric_estimate"].iloc[:2], [line.intercept, line.slope])
    assert_allclose(table["metric_std_error"].iloc[:2], [line.intercept_stderr, line.stderr])
    assert_allclose(table.loc[["x", "all slopes"], "metric_p_value"], line.pvalue)
    assert_allclose(table.loc["all slopes", "statistic"], table.loc["x", "statistic"] ** 2)
    last = clm("y ~ g", data).anchored(by="g", metric=True).iloc[-1]
    f_test = stats.f_oneway(*(y for _, y in data.groupby("g")["y"]))
    assert_allclose([last["metric_statistic"], last["metric_p_value"], last["df"]], [*f_test, 2])


def test_additive_groups_have_fewer_free_differences():
    fit = clm("rating ~ temp + contact", WINE)
    last = fit.anchored(by=["temp", "contact"], metric=True).iloc[-1]
    slopes = fit.anchored(metric=True).iloc[-1]
    columns = ["df", "statistic", "metric_statistic"]
    assert_allclose(last[columns].astype(float), slopes[columns].astype(float))


def test_anchors_stretch_the_metric():
    fit = clm("rating ~ temp", WINE)
    ranks, percent = fit.anchored(metric=True), fit.anchored((20, 80), metric=True)
    for column in ("estimate", "metric_estimate"):
        assert_allclose(percent.loc["Intercept", column], 20 * ranks.loc["Intercept", column] - 10)
    assert_allclose(percent["std_error"], 20 * ranks["std_error"])


def test_groups_with_offsets_reproduce_the_predictions():
    data = simulated().assign(dose=lambda d: d["g"].map({"a": 1.0, "b": 2.0, "c": 4.0}))
    fit = clm("y ~ log(dose) + offset(dose / 9)", data, scale="offset(dose / 5)", link="probit")
    groups = fit.anchored(by="dose")["estimate"]
    lowest = fit.predict({"dose": [1, 2, 4]}).iloc[:, 0]
    assert_allclose(stats.norm.cdf(1.5, groups["mean"], groups["sigma"]), lowest)


def test_a_mixed_fit_rescales_its_sds():
    fit = clmm("rating ~ temp + (1 | judge)", WINE, link="probit")
    table, sd = fit.anchored(), "sd(Intercept|judge)"
    sigma = 3 / np.ptp(fit.thresholds["estimate"])
    assert_allclose(table.loc[sd, "estimate"], sigma * fit.varcorr()["sd"].iloc[0])
    assert 0 < table.loc[sd, "lower"] < table.loc[sd, "estimate"] < table.loc[sd, "upper"]


@pytest.mark.parametrize(
    ("threshold", "pinned"),
    [("equidistant", ["1|2", "2|3", "3|4", "4|5"]), ("symmetric2", ["Intercept", "1|2", "4|5"])],
)
def test_structures_pin_more(threshold, pinned):
    table = clm("rating ~ temp", WINE, threshold=threshold).anchored()
    assert list(table.index[table["note"] == "pinned"]) == pinned
    assert table.drop(pinned)["std_error"].gt(0).all()


def test_an_unused_end_level_keeps_the_ranks():
    data = simulated()
    plain = clm("y ~ x", data).anchored()
    table = clm("y ~ x", data, levels=[0, 1, 2, 3, 4, 5]).anchored()
    assert_allclose(table["estimate"] - plain["estimate"], [1, 0, 0, 1, 1, 1, 1], atol=1e-9)
    assert "end level" in str(table)


def test_what_has_no_value_says_why():
    data = simulated().assign(h=lambda d: d["x"] > 0, sigma=lambda d: d["x"] ** 2)
    fit = clm("y ~ g * h + sigma", data.query("g != 'c' or not h"))
    assert fit.anchored().loc["g[T.c]:h[T.True]", "note"] == "aliased"
    assert {"sigma", "`sigma`"} < set(fit.anchored().index)
    means = fit.anchored(by=["g", "h"], metric=True).loc["mean"]
    assert list(means.index[means["note"] == "not estimable"]) == ["c, True"]
    with pytest.warns(ClmWarning, match="Separation"):
        fit = clm("y ~ g", counted(A=[5, 9, 5], B=[0, 0, 8]), weights="n")
    assert list(fit.anchored()["note"].iloc[:3]) == ["", "undetermined", ""]


@pytest.mark.parametrize(
    ("formula", "options", "arguments", "message"),
    [
        ("y ~ x", {"nominal": "g"}, {}, "nominal effects of 'g'"),
        ("I(y > 2) ~ x", {}, {}, "three levels"),
        ("I(y * y) ~ x", {}, {}, "unevenly spaced"),
        ("y ~ x", {}, {"anchors": (4, 1)}, "two rising numbers"),
        ("y ~ x", {}, {"anchors": 3}, "two rising numbers"),
        ("y ~ x", {}, {"versus": "3"}, "must be a number"),
        ("y ~ x", {}, {"by": "g"}, "not a predictor"),
        ("y ~ x", {}, {"by": "x"}, "at least 51 groups"),
    ],
)
def test_refusals(formula, options, arguments, message):
    fit = clm(formula, simulated(), **options)
    with pytest.raises(ClmError, match=message):
        fit.anchored(**arguments)


@pytest.mark.parametrize("values", [[-2, -1, 0, 1, 2], [0, 25, 50, 75, 100], [0, 1, 2, 5, 10]])
def test_the_metric_analysis_uses_the_values_of_the_response(values):
    y = np.repeat(values, [5, 22, 26, 12, 7])
    fit = clm("y ~ 1", {"y": y}, link="probit", levels=values)
    table = fit.anchored(versus=values[2], metric=True).droplevel("group")
    expected = [y.mean(), y.std(ddof=1)]
    assert_allclose(table.loc[["mean", "sigma"], "metric_estimate"], expected)
    p_value = stats.ttest_1samp(y, values[2]).pvalue
    assert_allclose(table.loc["mean_difference", "metric_p_value"], p_value)
    anchors = np.mean(values[:2]), np.mean(values[-2:])
    assert_allclose(table["estimate"], fit.anchored(anchors, versus=values[2])["estimate"])


def test_the_metric_analysis_of_reversed_levels_needs_anchors():
    fit = clm("y ~ 1", {"y": [1, 2, 2, 3, 3, 3]}, levels=[3, 2, 1])
    with pytest.raises(ClmError, match=r"anchors=\(1.5, 2.5\)"):
        fit.anchored(metric=True)
    assert_allclose(fit.anchored((1.5, 2.5), metric=True)["metric_estimate"].iloc[0], 10 / 6)


def test_an_effect_size_is_in_latent_sds_under_the_logit_link():
    g, rng = np.arange(20_000) % 2, np.random.default_rng(0)
    latent = 1.5 * g + rng.logistic(size=g.size)
    fit = clm("y ~ C(g)", {"y": np.digitize(latent, [-1, 0, 1, 2]), "g": g})
    cohens_d = (latent[g == 0].mean() - latent[g == 1].mean()) / latent[g == 0].std()
    assert_allclose(fit.anchored(by="g").loc["effect_size", "estimate"], cohens_d, atol=0.02)
