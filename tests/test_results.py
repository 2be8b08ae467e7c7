"""A result's tables, and how they print."""

import pickle
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import special, stats

from clmpy import ClmError, ClmWarning, Control, ConvergenceWarning, anova, clm, clmm, datasets
from tests import oracles
from tests.panels import covariance_of, full_covariance, oracle_of, panel

WINE, HOUSING = datasets.load_wine(), datasets.load_housing()
SLOPES = panel(12, 16, sd=(1.5, 1.0), seed=2)
Z = stats.norm.ppf(0.975)


def test_scalars_count_variances_and_weights():
    fit = clmm("Sat ~ Infl + (1 | Type)", HOUSING, weights="Freq", small_sample=False)
    assert (fit.nobs, fit.n_params, len(fit.params)) == (1681, 5, 4)
    assert_allclose([fit.aic, fit.bic], np.array([2, np.log(1681)]) * 5 - 2 * fit.llf)
    assert_allclose(fit.pvalues, 2 * stats.norm.sf(np.abs(fit.params / fit.bse)))
    assert_allclose(np.diag(fit.cov_params()), fit.bse**2)


def test_the_covariance_with_variance_components_is_the_inverse_hessian():
    data = SLOPES.assign(y=1 + (SLOPES["y"] > 2))
    fit = clmm("y ~ x + (1 + x | g)", data)
    model, columns = oracle_of(fit, data["y"]), data.assign(i=1)[["i", "x"]]

    def loglik(params):
        design = oracles.random_design([(data["g"], columns, covariance_of(*params[2:]))])
        return oracles.laplace(model, params[:2], *design).loglik

    expected = np.linalg.inv(-oracles.hessian(loglik, fit.tidy()["estimate"], 0.02))
    assert_allclose(full_covariance(fit), expected, 1e-3, 1e-5)
    assert_allclose(fit.tidy()["std_error"] ** 2, np.diag(expected), 1e-3)


def test_wald_limits_respect_each_range():
    slopes = clmm("y ~ x + (1 + x | g)", SLOPES, small_sample=False).tidy()
    heavy = clm("y ~ x", panel(60, sd=(0, 0), df=2), link="t").tidy()
    guessed = clm("y ~ x", panel(60, sd=(0, 0), guessing=0.2), guessing=True).tidy()
    for row, scale in [
        (slopes.loc["sd(x|g)"], np.log),
        (slopes.loc["cor(Intercept,x|g)"], np.arctanh),
        (heavy.loc["link.df"], np.log),
        (guessed.loc["guessing"], special.logit),
    ]:
        reach = Z * row["std_error"] * oracles.gradient(scale, [row["estimate"]], 1e-5).item()
        limits = scale([row["lower"], row["upper"]])
        assert_allclose(limits, scale(row["estimate"]) + np.array([-reach, reach]), 1e-6)
        assert np.isnan(row["p_value"])


def test_exponentials_are_odds_ratios_of_a_higher_rating():
    fit = clm("rating ~ temp", WINE, nominal="contact")
    below = fit.predict(
        {"temp": ["cold", "warm", "cold"], "contact": ["no", "no", "yes"]}, "cumprob"
    )
    odds, table = (1 / below[2] - 1).to_numpy(), fit.tidy(exponentiate=True)
    rows = table.loc[["temp[T.warm]", "2|3.contact[T.yes]"]]
    assert_allclose(rows["estimate"], odds[1:] / odds[0])
    assert_allclose(np.log(rows["upper"] / rows["estimate"]), Z * fit.bse[rows.index])
    assert table.loc["1|2", "estimate"] == fit.params["1|2"]
    scaled = clm("rating ~ temp", WINE, scale="contact").tidy(exponentiate=True)
    assert scaled.loc["temp[T.warm]", "note"] == "where the scale is 1"
    with pytest.raises(ClmError, match="not log odds"):
        fit.update(link="probit").tidy(exponentiate=True)


@pytest.mark.parametrize("threshold", ["flexible", "equidistant", "symmetric", "symmetric2"])
def test_thresholds_are_the_cut_points_under_any_structure(threshold):
    fit, basis = (
        clm("rating ~ temp", WINE, threshold=threshold),
        oracles.threshold_basis(threshold, 5),
    )
    covariance = basis @ fit.cov_params().to_numpy()[:-1, :-1] @ basis.T
    assert list(fit.thresholds.index) == ["1|2", "2|3", "3|4", "4|5"]
    assert_allclose(fit.thresholds["estimate"], basis @ fit.params.iloc[:-1])
    assert_allclose(fit.thresholds["std_error"], np.sqrt(np.diag(covariance)))


def test_variance_tables_and_modes_agree_with_a_dense_laplace():
    fit = clmm("y ~ x + (1 + x | g)", SLOPES, scale="f")
    covariance, table = fit.cov_re["g"].to_numpy(), fit.varcorr().loc["g"]
    assert_allclose(covariance, covariance_of(*table["sd"], table.loc["x", "cor(Intercept)"]))
    design = oracles.random_design([(SLOPES["g"], SLOPES.assign(i=1)[["i", "x"]], covariance)])
    expected = oracles.laplace(oracle_of(fit, SLOPES["y"]), fit.params, *design)
    found = fit.ranef().sort_values(["level", "term"])
    assert_allclose(found["estimate"], expected.modes, atol=1e-6)
    assert_allclose(found["std_error"], expected.sds, 1e-6)


@pytest.mark.parametrize(
    ("link", "error"), [("logit", np.pi**2 / 3), ("probit", 1), ("cloglog", np.pi**2 / 6)]
)
def test_intraclass_correlation_with_slopes_and_scale(link, error):
    fit = clmm("y ~ x + (1 + x | g)", SLOPES, scale="f", link=link, small_sample=False)
    columns = SLOPES.assign(i=1)[["i", "x"]].to_numpy()

    def share(params):
        between = ((columns @ covariance_of(*params[-3:])) * columns).sum(axis=1).mean()
        return between / (between + error * np.exp(2 * params[-4] * SLOPES["b"]).mean())

    params, row = fit.tidy()["estimate"].to_numpy(), fit.icc().loc["g"]
    value, gradient = share(params), oracles.gradient(share, params)
    sd = np.sqrt(gradient @ full_covariance(fit) @ gradient)
    limits = special.expit(special.logit(value) + np.array([-Z, Z]) * sd / (value * (1 - value)))
    assert_allclose(row.drop("note").tolist(), [value, sd, *limits], 1e-6)


def test_intraclass_correlation_needs_a_finite_variance():
    with pytest.raises(ClmError, match="no finite variance"):
        clmm("rating ~ temp + (1 | judge)", WINE, link="cauchit").icc()


def test_the_summary_states_what_was_fitted():
    data = WINE.assign(temp=WINE["temp"].where(WINE.index > 1))
    fit = clmm("rating ~ temp + (1 | judge)", data, nominal="contact", link="probit", nAGQ=7)
    text = " ".join(str(fit.summary()).split())
    for fact in [
        "Link: probit",
        "1 < 2 < 3 < 4 < 5",
        "Rows dropped (missing): 2",
        "adaptive Gauss-Hermite, 7 nodes",
        "Converged: yes",
        "A positive location effect raises ratings",
        "Nominal effects are added to the thresholds",
        f"temp[T.warm] {fit.params['temp[T.warm]']:.4f} {fit.bse['temp[T.warm]']:.4f}",
        f"Intercept {fit.varcorr()['variance'].item():.4f}",
    ]:
        assert fact in text


def test_a_fit_that_did_not_converge_never_looks_like_one_that_did():
    with pytest.warns(ConvergenceWarning):
        fit = clm("rating ~ temp + contact", WINE, control=Control(max_iterations=1))
    assert "NOT CONVERGED" in repr(fit) and "NOT CONVERGED" in fit.summary().as_html()
    assert (fit.tidy()["note"] == "not converged").all()
    report, exact = fit.convergence(), clm("rating ~ temp + contact", WINE).params
    assert_allclose(report.table["error"], exact - fit.params, atol=0.1)
    with pytest.raises(ClmError, match="convergence"):
        fit.anode()


def test_a_result_survives_pickling_and_changes_to_its_tables():
    fit = clmm("rating ~ temp + (1 | judge)", WINE)
    before = str(fit.summary())
    for table in (fit.params, fit.bse, fit.cov_params(), fit.thresholds, fit.cov_re["judge"]):
        table.iloc[:] = 0
    assert str(fit.summary()) == str(pickle.loads(pickle.dumps(fit)).summary()) == before
    assert str(pickle.loads(pickle.dumps(fit.anova()))) == str(fit.anova())


def test_wide_tables_wrap_to_100_columns_and_lose_nothing():
    fit = clm("Sat ~ Infl * Type * Cont", HOUSING, weights="Freq")
    compared = anova(fit, fit.update(". ~ . - Infl:Type:Cont", scale="Cont", link="probit"))
    for table in (fit.anode(), fit.anova(3), fit.drop1(), compared):
        assert max(map(len, str(table).splitlines())) <= 100
    assert set(" ".join(compared["model"]).split()) <= set(str(compared).split())


def test_a_table_is_a_data_frame():
    table = clm("rating ~ temp + contact", WINE).anova()
    assert isinstance(table, pd.DataFrame)
    assert type(table[["df"]]) is type(table.round(2)) is pd.DataFrame
    assert "nothing to list" in str(clm("rating ~ 1", WINE).anova())


LABEL = "<b>a&b_$5%$"


def labelled_fit():
    data = WINE.assign(
        rating=WINE["rating"].cat.rename_categories({1: LABEL}),
        temp=WINE["temp"].cat.rename_categories({"warm": LABEL}),
    ).rename(columns={"contact": LABEL, "judge": LABEL + "g"})
    return clmm(f"rating ~ temp + `{LABEL}` + (1 | `{LABEL}g`)", data)


def test_labels_stay_text_in_html_and_latex():
    fit = labelled_fit()
    pages = fit.summary(), fit.anode(), fit.convergence(), anova(fit, fit.update(". ~ . - temp"))
    for page in pages:
        html, latex = ElementTree.fromstring(page._repr_html_()), page.as_latex()
        assert LABEL in "".join(html.itertext()) and html.find(".//b") is None
        assert "tex2jax_ignore" in html.get("class")
        assert r"\textless{}b\textgreater{}a\&b\_\$5\%\$" in latex
        assert not re.search(r"(?<!\\)[_$%#]|[<>|~^]", latex)
        assert latex.count(r"\begin") == latex.count(r"\end") > 0


def test_labels_stay_text_in_plots():
    name = f"temp[T.{LABEL}]"
    axis = labelled_fit().slice(name, points=5).plot()
    axis.figure.canvas.draw()  # as mathematics, this label would not parse
    assert axis.get_xlabel() == name.replace("$", r"\$")
    pyplot.close(axis.figure)


def test_update_and_step_forget_a_warning_about_a_dropped_column():
    data = {"y": [1, 2, 3, 2] * 6, "f": ["a", "A", "b"] * 8}
    with pytest.warns(ClmWarning, match="differ only in case"):
        fit = clm("y ~ f", data)
    with pytest.warns(ClmWarning, match="differ only in case"):
        fit.update(link="probit")
    assert fit.update(". ~ . - f").notes == []
    assert fit.step().notes == []
