"""Thurstonian models from fits, and their plots."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy.special import ndtr

from clmpy import ClmError, ClmWarning, anova, clm, clmm, datasets
from clmpy.sensory import a_not_a, degree_of_difference, two_ac

ROOT_2 = np.sqrt(2)
NUMBERS = ["estimate", "std_error", "lower", "upper", "statistic"]
SOUP, PREFERENCES = datasets.load_soup(), datasets.load_two_ac()


def preference_fit(formula="preference ~ reference", data=PREFERENCES, **options):
    return clm(formula, data, **{"link": "probit", "weights": "count"} | options)


def soup_fit(formula="SURENESS ~ PROD", data=SOUP, **options):
    return (clmm if "|" in formula else clm)(formula, data, **{"link": "probit"} | options)


def simulated_consumers(sd, seed=0):
    rng, consumer = np.random.default_rng(seed), np.arange(300).repeat(6)
    own = rng.normal(0.5, sd, 300)
    seen = rng.normal(own[consumer], ROOT_2)
    data = {"consumer": consumer, "preference": np.digitize(seen, [-0.4, 0.4])}
    return clmm("preference ~ 1 + (1 | consumer)", data, link="probit", nAGQ=10), own


@pytest.fixture(scope="module")
def assessors():
    return soup_fit("SURENESS ~ PROD + (1 + PROD | RESP)")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.mark.parametrize("threshold", ["flexible", "equidistant", "symmetric"])
def test_a_fit_gives_what_its_counts_give(threshold):
    fit = preference_fit("preference ~ 1", PREFERENCES[:3], threshold=threshold)
    assert_allclose(two_ac(fit).table[NUMBERS], two_ac([260, 37, 119]).table[NUMBERS], atol=1e-5)


def test_two_ac_effects_are_root_two_times_the_coefficients():
    fit, name = preference_fit(), "reference[T.B]"
    expected = [fit.params[name], fit.bse[name], *fit.conf_int(method="profile").loc[name]]
    found = two_ac(fit).table.loc[name, NUMBERS].to_numpy(dtype=float)
    assert_allclose(found[:4], ROOT_2 * np.array(expected), atol=1e-5)
    assert found[4] ** 2 == pytest.approx(fit.anova()["statistic"].item(), abs=1e-5)


def test_two_ac_follows_the_contrasts_and_nominal_effects():
    def estimates(formula, **options):
        return two_ac(preference_fit(formula, **options)).table["estimate"].to_numpy()

    d, tau, effect = estimates("preference ~ reference")
    assert_allclose(estimates("preference ~ C(reference, Sum)"), [d + effect / 2, tau, -effect / 2])
    assert_allclose(estimates("preference ~ C(reference, Treatment('B'))")[0], d + effect)
    published = np.array([[-0.624784, 0.174160], [-0.241373, 0.164643]])
    expected = [*published[0], *(published[1] - published[0])]
    assert_allclose(estimates("preference ~ 1", nominal="reference"), expected, atol=2e-6)
    d, tau, effect, log_sd = estimates("preference ~ reference", scale="reference")
    assert_allclose([d, tau], published[0], atol=1e-6)
    assert_allclose(np.array([d + effect, tau]) / np.exp(log_sd), published[1], atol=1e-6)


def test_two_ac_fits_with_unused_answers():
    forced = PREFERENCES[PREFERENCES["preference"] != "N"]
    table = two_ac(preference_fit(data=forced)).table
    assert table.loc["tau", "estimate"] == 0
    expected = two_ac([260, 0, 119]).table.loc["d_prime", NUMBERS].astype(float)
    assert_allclose(table.loc["d_prime", NUMBERS].astype(float), expected, atol=1e-5)
    alone = two_ac(preference_fit("preference ~ 1", PREFERENCES[1:3]))
    assert_allclose(alone.table[NUMBERS], two_ac([0, 37, 119]).table[NUMBERS])


def test_an_aliased_effect_is_marked():
    data = PREFERENCES.assign(twin=PREFERENCES["reference"])
    table = two_ac(preference_fit("preference ~ reference + twin", data)).table
    assert table.loc["twin[T.B]", "note"] == "aliased"


def test_replicated_two_ac_recovers_simulated_consumers():
    fit, own = simulated_consumers(sd=1.2)
    result = two_ac(fit)
    table, consumers = result.table, result.respondents()
    for row, truth in [("d_prime", 0.5), ("tau", 0.4), ("sd_d_prime", 1.2)]:
        assert abs(table.loc[row, "estimate"] - truth) < 3 * table.loc[row, "std_error"]
    limits = ROOT_2 * fit.conf_int(method="profile").loc["sd(Intercept|consumer)"]
    assert_allclose(table.loc["sd_d_prime", ["lower", "upper"]].astype(float), limits, atol=1e-4)
    test = anova(fit.update(". ~ 1"), fit).iloc[1]
    assert table.loc["sd_d_prime", "statistic"] ** 2 == pytest.approx(test["statistic"], abs=1e-4)
    assert table.loc["sd_d_prime", "p_value"] == pytest.approx(test["p_value"], rel=1e-3, abs=0)
    assert 0.91 < ((consumers["lower"] < own) & (own < consumers["upper"])).mean() < 0.99
    _, low, high = result.respondent_range(0.8).loc["d_prime"]
    assert 0.73 < ((low < own) & (own < high)).mean() < 0.87


def test_consumers_who_all_agree_are_a_boundary_fit():
    data = {"consumer": np.arange(20).repeat(4), "preference": [0, 1, 2, 2] * 20}
    result = two_ac(clmm("preference ~ 1 + (1 | consumer)", data, link="probit"))
    sd = result.table.loc["sd_d_prime"]
    assert (sd["estimate"], sd["lower"], sd["p_value"]) == (0, 0, 1)
    assert 0 < sd["upper"] < 1
    assert_allclose(result.respondents()["estimate"], two_ac([1, 1, 2]).table["estimate"].iloc[0])


@pytest.mark.parametrize("term", ["PROD", "C(PROD, Sum)", "C(PROD, Helmert)", "code"])
def test_a_not_a_does_not_depend_on_the_coding(term):
    data = SOUP.assign(code=np.where(SOUP["PROD"] == "Ref", 3, 7))
    found = a_not_a(soup_fit(f"SURENESS ~ {term}", data, scale=term)).table
    counts = a_not_a(pd.crosstab(SOUP["PROD"], SOUP["SURENESS"]), unequal_variance=True).table
    assert_allclose(found[NUMBERS], counts[NUMBERS], atol=1e-5)


def test_the_auc_error_includes_sigma():
    fit, names = soup_fit(scale="PROD"), ["PROD[T.Test]", "scale.PROD[T.Test]"]

    def auc(x):
        return ndtr(x[0] / np.hypot(1, np.exp(x[1])))

    x = fit.params[names].to_numpy()
    slopes = np.array([auc(x + step) - auc(x - step) for step in 1e-5 * np.eye(2)]) / 2e-5
    expected = np.sqrt(slopes @ fit.cov_params().loc[names, names] @ slopes)
    assert a_not_a(fit).table.loc["auc", "std_error"] == pytest.approx(expected)


def test_several_products_may_share_a_sigma():
    fit = soup_fit("SURENESS ~ DAY + PRODID", scale="PROD")
    found = a_not_a(fit, product="PRODID", method="wald").table["estimate"]
    assert_allclose(found.filter(like="d_prime"), fit.params.filter(like="PRODID"))
    assert_allclose(found.filter(like="sigma"), np.exp(fit.params["scale.PROD[T.Test]"]))


def test_the_reference_is_the_one_named():
    d, sigma = 0.826558, np.exp(0.216704)
    for result in [
        a_not_a(soup_fit(scale="PROD"), baseline="Test"),
        a_not_a(soup_fit("SURENESS ~ C(PROD, Treatment('Test'))", scale="PROD"), product="PROD"),
    ]:
        assert_allclose(result.table["estimate"], [-d / sigma, 1 / sigma, 1 - 0.697901], atol=2e-6)


def test_other_factors_are_held_where_their_contrasts_are_zero():
    def d_prime(terms):
        result = a_not_a(soup_fit(f"SURENESS ~ {terms}"), product="PROD")
        return result.table.loc["d_prime", "estimate"]

    first, change = soup_fit("SURENESS ~ PROD * DAY").params.filter(like="PROD")
    assert d_prime("PROD * DAY") == pytest.approx(first)
    assert d_prime("DAY + DAY:PROD") == pytest.approx(first)
    assert d_prime("PROD * C(DAY, Sum)") == pytest.approx(first + change / 2)


def test_a_clustered_fit_gets_wald_limits():
    fit = soup_fit(cluster="RESP")
    found = a_not_a(fit).table.loc["d_prime", ["lower", "upper"]].astype(float)
    assert_allclose(found, fit.conf_int().loc["PROD[T.Test]"])


def test_assessors_own_values(assessors):
    result, effects = a_not_a(assessors), assessors.ranef().groupby("term")
    sds = result.table.loc[["sd_scale_use", "sd_d_prime"], "estimate"]
    assert_allclose(sds, assessors.varcorr()["sd"])
    own = result.respondents().groupby("term")
    slopes = effects.get_group("PROD[T.Test]")
    d_primes = own.get_group("d_prime")
    assert_allclose(d_primes["estimate"], assessors.params["PROD[T.Test]"] + slopes["estimate"])
    assert_allclose(d_primes["std_error"], slopes["std_error"], rtol=0.2)
    assert_allclose(
        own.get_group("scale_use")["estimate"], effects.get_group("Intercept")["estimate"]
    )
    recoded = a_not_a(soup_fit("SURENESS ~ C(PROD, Sum) + (0 + PROD | RESP)"))
    assert_allclose(recoded.table[NUMBERS], result.table[NUMBERS], atol=1e-3)


def test_a_separated_product_leaves_the_others_their_errors():
    data = SOUP[(SOUP["PRODID"] != 6) | (SOUP["SURENESS"] == 6)]
    with pytest.warns(ClmWarning, match="eparation"):
        fit = soup_fit("SURENESS ~ PRODID", data)
    table = a_not_a(fit).table
    assert table.loc["d_prime[6]", "estimate"] == np.inf
    assert table.loc["d_prime[2]", "std_error"] == pytest.approx(fit.bse["PRODID[T.2]"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: two_ac(preference_fit(link="logit")), "link='probit'"),
        (lambda: two_ac(preference_fit(guessing=0.1)), "guessing"),
        (lambda: two_ac(soup_fit()), "three levels"),
        (lambda: two_ac(preference_fit(levels=["A", "B", "N"])), "in the middle"),
        (lambda: two_ac(preference_fit(data=PREFERENCES.drop([0, 3]))), "Nobody chose 'A'"),
        (lambda: a_not_a(soup_fit(link="cloglog")), "link='probit'"),
        (lambda: a_not_a(soup_fit(), unequal_variance=True), "scale="),
        (lambda: a_not_a(soup_fit("SURENESS ~ 1")), "product in the formula"),
        (lambda: a_not_a(soup_fit(), product="PRD"), "Did you mean 'PROD'"),
        (lambda: a_not_a(soup_fit(), baseline="ref"), "Did you mean 'Ref'"),
        (lambda: a_not_a(soup_fit(nominal="PROD")), "own criteria"),
        (lambda: a_not_a(soup_fit("SURENESS ~ PROD + PRODID")), "confounded"),
        (lambda: a_not_a(soup_fit(data=SOUP.assign(PROD=SOUP.index % 3))), r"C\(PROD\)"),
        (lambda: a_not_a(soup_fit(cluster="RESP"), method="profile"), "method='wald'"),
        (lambda: a_not_a(soup_fit("SURENESS ~ PROD + (1 | RESP)"), respondent="id"), "RESP"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ClmError, match=message):
        call()


def test_distributions_show_the_criteria_and_the_callers_labels():
    answers = ["$1 or $2", "neither", "$x_$"]
    axis = two_ac(dict(zip(answers, [2, 2, 6], strict=True))).plot()
    axis.figure.canvas.draw()  # would fail on the labels, if they were typeset as mathematics
    criteria = [segment[0, 0] for segment in axis.collections[-1].get_segments()]
    assert_allclose(criteria, [-0.4159726, 0.4159726], atol=1e-6)
    x, y = axis.lines[0].get_data()
    assert x[y.argmax()] == pytest.approx(0.774, abs=0.02)
    _, axis = pyplot.subplots()
    assert degree_of_difference([45, 40, 15], [36, 34, 30]).plot(ax=axis) is axis
    assert len(axis.collections[-1].get_segments()) == 4


def test_the_roc_plot_shows_the_observed_rates():
    axis = a_not_a([10, 10], [3, 17]).plot_roc()
    assert_allclose(axis.lines[-1].get_xydata(), [[0.5, 0.85]])
    assert axis.get_legend().get_texts()[0].get_text() == "test (AUC 0.77)"


def test_respondents_are_drawn_in_order(assessors):
    result = a_not_a(assessors)
    own = result.respondents().query("term == 'd_prime'")["estimate"]
    assert_allclose(result.plot_respondents().axes[0].lines[0].get_xdata(), np.sort(own))


def test_two_ac_under_each_threshold_structure():
    fit = clm("preference ~ reference", datasets.load_two_ac(), weights="count", link="probit")
    expected = two_ac(fit).table[["estimate", "std_error", "lower", "upper"]]
    for threshold in ("symmetric", "equidistant"):  # which restrict nothing at three levels
        table = two_ac(fit.update(threshold=threshold)).table
        assert_allclose(table[expected.columns], expected, atol=1e-5)
    with pytest.raises(ClmError, match=r"symmetric2.*fixes d-prime at 0"):
        two_ac(fit.update(threshold="symmetric2"))
