"""The wine analyses of Brockhoff (2015), "The ordinal package: analyzing ordinal data"."""

from functools import partial

import pytest
from numpy.testing import assert_allclose

from clmpy import clm, clmm, datasets

WINE = datasets.load_wine()
clmm_as_in_r = partial(clmm, nAGQ=1, small_sample=False)


@pytest.mark.parametrize(
    ("threshold", "llf", "aic", "condition", "estimates", "errors"),
    [
        (
            "flexible", -85.76, 183.52, 22,
            [-0.773, 0.736, 2.045, 2.941, 0.868, 1.499],
            [0.283, 0.250, 0.322, 0.387, 0.267, 0.292],
        ),
        (
            "equidistant", -87.24, 182.47, 32,
            [-0.587, 1.241, 0.857, 1.489],
            [0.233, 0.128, 0.264, 0.288],
        ),
    ],
)  # fmt: skip
def test_probit_fits_to_the_printed_digit(threshold, llf, aic, condition, estimates, errors):
    fit = clm("rating ~ contact + temp", WINE, link="probit", threshold=threshold)
    assert (round(fit.llf, 2), round(fit.aic, 2)) == (llf, aic)
    assert round(fit.convergence().condition_number) == condition
    assert fit.params.round(3).tolist() == estimates
    assert fit.bse.round(3).tolist() == errors


def test_fixed_analysis_of_deviance():
    table = clm("rating ~ temp * contact", WINE).anode()  # the slide writes Φ, but this is logit
    assert list(table.index) == [
        "Total", "Treatment", "temp", "contact", "temp:contact", "Residual",
    ]  # fmt: skip
    assert table["df"].tolist() == [12, 3, 1, 1, 1, 9]
    assert table["statistic"].iloc[:4].round(3).tolist() == [39.407, 34.606, 26.928, 11.043]
    assert table["statistic"].iloc[4:].round(4).tolist() == [0.1514, 4.8012]
    assert (table["p_value"].iloc[:4] < 0.001).all()
    assert table["p_value"].iloc[4:].round(4).tolist() == [0.6972, 0.8513]
    assert "sparse" in table.loc["Residual", "note"]


def test_analysis_of_deviance_with_a_random_judge():
    table = clmm_as_in_r("rating ~ temp + contact + (1 | judge)", WINE, link="probit").anode()
    assert list(table.index) == ["Total", "Var(judge)", "Treatment", "temp", "contact"]
    rows = table.drop("Treatment")
    assert rows["df"].tolist() == [3, 1, 1, 1]  # the slide has 14 for the total
    assert rows["statistic"].iloc[:3].round(3).tolist() == [45.577, 9.661, 35.384]  # it has 25.384
    # The slide's 14.238 carries R's error in Laplace's approximation; this is from the oracle's.
    assert rows.loc["contact", "statistic"] == pytest.approx(14.237355, abs=1e-5)
    assert round(table.loc["Var(judge)", "p_value"], 5) == 0.00094


def test_interaction_and_treatment_with_a_random_judge():
    table = clmm_as_in_r("rating ~ temp * contact + (1 | judge)", WINE, link="probit").anode()
    interaction = table.loc["temp:contact", ["statistic", "p_value"]]
    assert [round(value, 4) for value in interaction] == [0.1086, 0.7417]
    assert round(table.loc["Treatment", "statistic"], 3) == 43.843  # the slide repeats 34.606
    assert table.loc["Treatment", "df"] == 3


@pytest.mark.parametrize("terms", ["temp + contact", "temp * contact"])
def test_bottle_variance_is_a_boundary_fit(terms):
    fit = clmm_as_in_r(f"rating ~ {terms} + (1 | judge) + (1 | bottle)", WINE, link="probit")
    without = fit.update(". ~ . - (1 | bottle)")
    assert fit.converged
    assert fit.varcorr().loc[("bottle", "Intercept"), "sd"] == 0
    assert "Boundary fit: sd(Intercept|bottle) is 0" in str(fit.summary())
    assert_allclose(fit.params, without.params, atol=1e-5)
    assert_allclose(fit.bse, without.bse, rtol=1e-4)
    assert fit.anode().loc["Var(bottle)", ["statistic", "p_value"]].tolist() == [0, 1]


def test_profile_interval_of_the_judges_sd():
    fit = clmm_as_in_r("rating ~ temp + contact + (1 | judge)", WINE)
    limits = fit.conf_int(method="profile").loc["sd(Intercept|judge)"]
    assert limits.round(3).tolist() == [0.501, 2.267]
