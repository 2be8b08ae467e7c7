"""Contrasts, nested factors, tests of non-linearity and functions of the parameters."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, stats
from scipy.special import logit

from clmpy import ClmError, Survey, anova, clm, clmm, datasets, pool
from clmpy.effects.contrasts import adjusted
from clmpy.significance import NullDistribution
from tests import references
from tests.references import _read, cases

SOUP, WINE = datasets.load_soup(), datasets.load_wine()
CURVES = pd.DataFrame(_read("contrasts")["curve_data"][0]).assign(id=np.arange(300) % 15)
SURVEY = _read("contrasts")["surveys"][0]


def survey_fit():
    data = pd.DataFrame(_read("after_survey")["cases"][0]["data"])
    design = Survey("w", cluster="unit", strata="stratum", fpc="size")
    return clm("y ~ poly(x, 3, raw=True) + f * g", data, survey=design)


def imputations(formula):
    rng = np.random.default_rng(0)
    redrawn = (CURVES.x.mask(CURVES.id < 3, rng.uniform(1, 9, 300)) for _ in range(3))
    return [clm(formula, CURVES.assign(x=x)) for x in redrawn]


def t_distributions(df):
    df = np.array([df], dtype=float)
    return NullDistribution(np.ones(df.shape), df, df > 0, "")


def assert_equals_emmeans(table, expected, within, random=False):
    """emmeans' multivariate t is random, with errors of about 0.001."""
    for name, values in expected.items():
        tolerance = 3e-3 if random and name not in ("estimate", "std_error") else within
        assert_allclose(table[name], values, rtol=tolerance, atol=tolerance, err_msg=name)


@cases("contrasts", "contrasts")
def test_contrasts_equal_emmeans(case):
    means = references.fit(case).marginal_means(case["factors"], case["by"], which=case["which"])
    within, random = 1e-3 if "|" in case["formula"] else 1e-6, case["call"]["adjust"] == "dunnett"
    assert_equals_emmeans(means.contrasts(**case["call"]), case["table"], within, random)


def test_survey_contrasts_equal_emmeans():
    means = survey_fit().marginal_means(["f", "g"])
    assert_equals_emmeans(means.contrasts("control", "dunnett"), SURVEY["dunnett"], 1e-4, True)
    assert_equals_emmeans(means.contrasts("interaction", "fdr"), SURVEY["interaction"], 1e-4)


def test_the_names_of_contrasts_say_what_is_compared():
    fit = clm("rating ~ temp * contact", WINE)
    means = fit.marginal_means(["temp", "contact"])
    row = means.contrasts("interaction", reverse=True, exponentiate=True).iloc[0]
    assert row["contrast"] == "(warm yes / cold yes) / (warm no / cold no)"
    assert_allclose(row["estimate"], np.exp(fit.params.iloc[-1]))
    effects = fit.marginal_means("temp").contrasts("effect", "dunnett")
    assert effects["contrast"].tolist() == ["cold - average", "warm - average"]
    # The two are one test.
    assert_allclose(effects["p_value"], 2 * stats.norm.sf(effects["statistic"].abs()), rtol=1e-4)


def test_odds_ratios_of_cumulative_probabilities_are_the_models_own():
    fit = clm("rating ~ temp", WINE)
    ratios = fit.marginal_means("temp", which="cumprob").contrasts(comparison="odds_ratio")
    expected = fit.tidy(exponentiate=True).loc[["temp[T.warm]"] * 4]
    columns = ["estimate", "std_error", "p_value", "lower", "upper"]
    assert_allclose(ratios[columns], expected[columns], rtol=1e-6)


def test_pooled_ratios_and_dunnett_tests():
    fits = imputations("y ~ x + g")
    means = pool(fits).marginal_means("g", which="cumprob")
    own = [fit.marginal_means("g", which="cumprob").table["estimate"] for fit in fits]
    logits = logit(own).mean(axis=0).reshape(-1, 3)
    ratios = means.contrasts("control", "dunnett", comparison="odds_ratio")
    assert_allclose(np.log(ratios["estimate"]), (logits[:, 1:] - logits[:, :1]).ravel())
    names = ["g[T.b]", "g[T.c]"]
    rows, covariance = pool(fits).tidy().loc[names], pool(fits).cov_params().loc[names, names]
    z, null = rows[["statistic"]].T.to_numpy(), t_distributions(rows["den_df"])
    p, _ = adjusted(z, "dunnett", 0.05, null, covariance.to_numpy()[None])
    assert_allclose(ratios["p_value"], np.tile(p[0], 3), rtol=1e-4)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.floats(-0.9, 0.9), min_size=2, max_size=8))
def test_dunnett_equals_the_integral_for_correlations_of_one_factor(loadings):
    a, z = np.array(loadings), np.linspace(0.5, 7, len(loadings))

    def tail(z):
        def density(u):
            outside = stats.norm.sf((z + np.outer([-1, 1], a * u)) / np.sqrt(1 - a**2)).sum(axis=0)
            return -stats.norm.pdf(u) * np.expm1(np.log1p(-outside.clip(max=1 - 1e-16)).sum())

        u = np.linspace(-12, 12, 121)
        return integrate.trapezoid([*map(density, u)], u)

    covariance = np.outer(a, a) + np.diag(1 - a**2)
    p, multiplier = adjusted(z[None], "dunnett", 0.05, covariance=covariance[None])
    assert_allclose([*p[0], 0.05], [*map(tail, [*z, multiplier[0, 0]])], rtol=1e-3)


def test_dunnett_equals_the_published_table_and_tukey_and_is_repeatable():
    z, null = np.array([[1.0, 2.0, 3.0]]), t_distributions([10, 10, 10])
    first, second = (adjusted(z, "dunnett", 0.05, null, np.eye(3)[None] + 1) for _ in range(2))
    assert_allclose(first[1], 2.76, atol=0.005)  # Dunnett (1964): 3 treatments and 10 df
    assert np.array_equal(first, second)
    pairs = np.array([[1, -1, 0], [1, 0, -1], [0, 1, -1]])
    singular = adjusted(z, "dunnett", 0.05, null, (pairs @ pairs.T)[None])
    assert_allclose(singular, adjusted(z, "tukey", 0.05, null), rtol=2e-4)


def test_dunnett_keeps_the_uncertainty_of_many_thresholds():
    fit = clm("z ~ g", CURVES)
    found = fit.marginal_means("g", which="mean").contrasts("control", "dunnett")
    expected = fit.marginal_means("g").contrasts("control", "dunnett")
    assert_allclose(found["p_value"], expected["p_value"], atol=0.01)


@pytest.mark.parametrize("adjust", ["fdr", "dunnett"])
def test_a_contrast_that_is_not_estimable_is_no_part_of_its_family(adjust):
    data = WINE[(WINE["temp"] == "cold") | (WINE["contact"] == "no")]
    means = clm("rating ~ temp * contact", data).marginal_means(["temp", "contact"])
    rest = means.contrasts({"a": [-1, 1, 0, 0], "b": [-1, 0, 1, 0]}, adjust)
    columns = ["p_value", "lower"]
    assert_allclose(
        means.contrasts("control", adjust)[columns], [*rest[columns].values, [np.nan] * 2]
    )


def test_contrasts_that_are_refused():
    fit = clm("rating ~ temp * contact", WINE)
    for which, options, message in [
        ("latent", {"method": "interaction"}, "two or more factors"),
        ("latent", {"method": "effect", "reverse": True}, "reverse="),
        ("latent", {"comparison": "ratio"}, "exponentiate=True"),
        ("mean", {"comparison": "odds_ratio"}, "probability"),
        ("mean", {"comparison": "ratios"}, "comparison"),
        ("mean", {"method": {"sum": [1, 1]}, "comparison": "ratio"}, "sum to zero"),
    ]:
        with pytest.raises(ClmError, match=message):
            fit.marginal_means("temp", by="contact", which=which).contrasts(**options)
    curve = clm("y ~ x", CURVES).marginal_means("x", at={"x": np.linspace(1, 9, 30)})
    with pytest.raises(ClmError, match="sidak"):
        curve.contrasts(adjust="dunnett")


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
    assert "Averaged" not in means.attrs["notes"][0]


def test_nesting_hides_no_empty_cell_and_no_confounding():
    rng = np.random.default_rng(0)
    site = np.arange(300) % 6
    data = pd.DataFrame({"site": site, "a": site > 1, "b": site > 3, "y": rng.integers(0, 3, 300)})
    fit = clm("y ~ a * b + C(site)", data)  # no site has b without a
    assert fit.marginal_means("a").table["note"].tolist() == ["not estimable", ""]
    twins = clm("y ~ a + twin", data.assign(twin=data.a))
    assert twins.marginal_means("a").table["estimate"].isna().all()


@cases("contrasts", "curves")
@pytest.mark.parametrize("test", ["Wald", "LR"])
@pytest.mark.parametrize("type", [2, 3])
def test_nonlinear_rows_equal_rms(case, test, type):
    table = clm(case["formula"], CURVES).anova(type, test)
    rows = table.loc[[f"{term} (nonlinear)" for term in case["terms"]]]
    for name, expected in case["tests"][test].items():
        assert_allclose(rows[name], expected, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("basis", ["bs(x, 4)", "cr(x, df=4)", "poly(x + 2000, 2, raw=True)"])
@pytest.mark.parametrize(
    ("fit", "row"),
    [
        (lambda x: clm(f"y ~ g + {x}", CURVES.round(), weights="id"), "{}"),
        (lambda x: clmm(f"y ~ g + {x} + (1 | id)", CURVES), "{}"),
        (lambda x: clm("y ~ g", CURVES, scale=x), "scale.{}"),
        (lambda x: clm("y ~ g", CURVES, nominal=x, threshold="equidistant"), "nominal.{}"),
    ],
    ids=["weighted", "mixed", "scale", "nominal"],
)
@pytest.mark.filterwarnings("ignore::clmpy.ClmWarning")
def test_a_nonlinear_row_compares_the_fit_with_a_linear_one(basis, fit, row):
    curve, columns = fit(basis), ["df", "statistic", "p_value"]
    expected = anova(fit("x"), curve)[columns].iloc[1]
    for type in (1, 3):
        found = curve.anova(type).loc[f"{row.format(basis)} (nonlinear)", columns]
        assert_allclose(found.astype(float), expected, atol=1e-4)


def test_a_term_without_a_linear_part_has_no_nonlinear_row():
    for term in ["cc(x, df=3)", "bs(x, 3, degree=0)", "poly(x, 1)", "np.column_stack([x, z])"]:
        assert len(clm(f"y ~ {term}", CURVES).anova(test="Wald")) == 1


def test_survey_and_pooled_nonlinear_rows():
    row, expected = survey_fit().anova().iloc[1], SURVEY["nonlinear"]
    found = [row["statistic"] / row["df"], row["den_df"], row["p_value"]]
    assert_allclose(found, [*expected.values()], rtol=1e-3)
    pooled, columns = pool(imputations("y ~ rcs(x, 4) + g")), ["df", "statistic", "p_value"]
    expected = pooled.wald_test({"rcs(x, 4)[1]": 0, "rcs(x, 4)[2]": 0})[columns]
    assert_allclose(pooled.anova().loc[["rcs(x, 4) (nonlinear)"], columns], expected, rtol=1e-8)


def test_type_3_keeps_the_other_nominal_terms():
    fit = clm("y ~ x", CURVES.iloc[:250].assign(high=CURVES.z > 0), nominal="g + high")
    assert_allclose(fit.anova(3)[["df", "statistic"]], fit.anova(2)[["df", "statistic"]], atol=1e-6)


@cases("contrasts", "functions")
def test_functions_of_the_parameters_equal_the_symbolic_delta_method(case):
    def function(b):
        warm = b["temp[T.warm]"]
        return {"ratio": warm / b["contact[T.yes]"], "odds": np.exp(warm)}

    table, within = (
        references.fit(case).wald_test(function),
        1e-3 if "|" in case["formula"] else 1e-6,
    )
    assert table.index.tolist() == ["ratio", "odds"]
    for name in ("estimate", "std_error"):
        assert_allclose(table[name], case[name], rtol=within)


def test_a_function_of_a_survey_fit():
    row = survey_fit().wald_test(lambda b: b["f[T.b]"] / b["g[T.yes]"]).iloc[0]
    assert_allclose([row["estimate"], row["std_error"]], SURVEY["ratio"], rtol=1e-4)
    assert row["den_df"] == SURVEY["nonlinear"]["den_df"]


@pytest.mark.parametrize(
    "fit",
    [
        lambda: clmm("y ~ x + g + (1 | id)", CURVES),
        lambda: clm("z ~ x + g", CURVES, cluster="id"),
        lambda: clmm("z ~ x + g + (1 | id)", CURVES),
        lambda: pool(imputations("y ~ x + g")),
        survey_fit,
    ],
    ids=["mixed", "clustered", "continuous", "pooled", "survey"],
)
def test_the_identity_function_gives_the_table_of_coefficients(fit):
    result = fit()
    table = result.wald_test(lambda b: b, alpha=0.1)
    expected = result.tidy(alpha=0.1).loc[table.index]
    columns = ["estimate", "std_error", "den_df", "p_value", "lower", "upper"]
    assert_allclose(table[columns], expected[columns], rtol=1e-5, atol=1e-7)


@pytest.mark.filterwarnings("ignore::clmpy.ClmWarning")
def test_functions_that_cannot_be_tested():
    data = WINE.assign(top=WINE.rating == 5, twin=WINE.temp)
    fit = clm("rating ~ temp + twin + top", data)
    table = fit.wald_test(lambda b: [b["temp[T.warm]"], b["top[T.True]"], 1])
    assert table["note"].tolist() == ["", "undetermined", "constant"]
    assert table["p_value"].isna().tolist() == [False, True, True]
    for function, message in [
        (lambda b: b["twin[T.warm]"], "Aliased"),
        (lambda b: b["temp[warm]"], r"temp\[T.warm\]"),
        (lambda b: None, "must return a number"),
        (lambda b: np.sqrt(b.iloc[0] - fit.params.iloc[0]), "no derivative"),
    ]:
        with pytest.raises(ClmError, match=message):
            fit.wald_test(function)


def test_effects_as_ratios_are_against_the_geometric_mean_and_say_so():
    means = clm("rating ~ temp", WINE).marginal_means("temp", which="mean")
    ratios, cells = means.contrasts("effect", comparison="ratio"), means.table["estimate"]
    assert ratios["contrast"].tolist() == ["cold / geometric mean", "warm / geometric mean"]
    assert_allclose(ratios["estimate"], cells / stats.gmean(cells))
