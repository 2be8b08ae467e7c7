import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from clmpy import ClmError, clm, clmm
from tests import oracles

RNG = np.random.default_rng(4)
N = 400
DATA = pd.DataFrame(
    {
        **{name: RNG.normal(size=N) for name in "xuvz"},
        "arm": RNG.choice(["control", "drug"], N),
        "g": np.arange(N) % 25,
        "w": RNG.integers(1, 4, N),
    }
)
DATA["y"] = np.digitize(
    DATA.eval("x + 0.3 * u + (arm == 'drug')")
    + RNG.normal(size=25)[DATA["g"]]
    + RNG.logistic(size=N),
    [-1, 0.5, 2],
)


def oracle_shares(params, data, mixed_sd=0.0):
    """The weighted mean of each level's probability, from the independent likelihood."""
    drug = (data["arm"] == "drug").to_numpy(float)
    location = np.column_stack([data["x"], data["u"], data["u"] ** 2, drug])
    model = oracles.Model(data["y"], 4, location, data[["v"]], data[["z"]], guessing=0.05)
    nodes, weights = np.polynomial.hermite_e.hermegauss(40 if mixed_sd else 1)
    shares = oracles.probabilities(model, params, mixed_sd * nodes[:, None])
    return np.einsum("q,i,qik->k", weights / weights.sum(), data["w"] / data["w"].sum(), shares)


def oracle_effects(params, mixed_sd):
    def shares(**changes):
        return oracle_shares(params, DATA.assign(**changes), mixed_sd)

    changes = [
        (shares(**{n: DATA[n] + 1e-3}) - shares(**{n: DATA[n] - 1e-3})) / 2e-3 for n in "xuvz"
    ]
    drug, control = shares(arm="drug"), shares(arm="control")
    pairs = np.outer(drug, control)
    superiority = np.tril(pairs, -1).sum() + np.trace(pairs) / 2
    rows = [[*change, change @ np.arange(4)] for change in [*changes, drug - control]]
    return np.append(rows, superiority)


OPTIONS = {"scale": "v", "nominal": "z", "weights": "w", "guessing": 0.05}


def test_effects_and_their_errors_equal_numerical_derivatives():
    fit = clm("y ~ x + u + I(u^2) + arm", DATA, **OPTIONS)
    table = fit.marginal_effects(["x", "u", "v", "z", "arm"])
    assert_allclose(table["estimate"], oracle_effects(fit.params.to_numpy(), 0), atol=1e-7)
    jacobian = oracles.gradient(lambda params: oracle_effects(params, 0), fit.params)
    errors = np.sqrt(np.diag(jacobian @ fit.cov_params() @ jacobian.T))
    assert_allclose(table["std_error"], errors, rtol=1e-5)
    assert table["contrast"].iloc[[0, -1]].tolist() == ["slope", "drug - control"]
    assert set(fit.marginal_effects()["term"]) == {"x", "u", "v", "z", "arm"}


def test_mixed_effects_are_averaged_over_the_population():
    fit = clmm("y ~ x + u + I(u^2) + arm + (1 | g)", DATA, **OPTIONS)
    params, sd = fit.params.to_numpy(), fit.varcorr()["sd"].iloc[0]
    for random, spread in [("marginal", sd), ("zero", 0)]:
        table = fit.marginal_effects(["x", "u", "v", "z", "arm"], random=random)
        assert_allclose(table["estimate"], oracle_effects(params, spread), atol=1e-7)


@pytest.mark.parametrize("options", [{"link": "log-gamma"}, {"guessing": True}])
def test_level_differences_carry_the_error_of_variances_and_shapes(options):
    fit = clmm("y ~ arm + x + (1 | g)", DATA, **options)
    means = fit.marginal_means("arm", at={"x": 0.5}, which="mean", random="marginal").table
    predicted = fit.predict_ci({"arm": ["control", "drug"], "x": 0.5}, "mean", random="marginal")
    assert_allclose(means["std_error"], predicted["std_error"])
    effect = fit.marginal_effects("arm").query("which == 'mean'")
    everywhere = fit.marginal_means("arm", at={"x": DATA["x"]}, which="mean", random="marginal")
    assert_allclose(effect["std_error"], everywhere.contrasts()["std_error"])


def test_weights_equal_repeated_rows_when_rows_are_merged():
    data = DATA.assign(x=DATA["x"].round())
    weighted = clm("y ~ I(x^2) + arm", data, weights="w").marginal_effects()
    repeated = clm("y ~ I(x^2) + arm", data.loc[data.index.repeat(data["w"])]).marginal_effects()
    assert_allclose(weighted[["estimate", "std_error"]], repeated[["estimate", "std_error"]], 1e-5)


def slope_of_mean(fit, name):
    return fit.marginal_effects(name).query("which == 'mean'").iloc[0]


def test_a_spline_has_a_slope_at_the_ends_of_its_range():
    spline, cubic = (clm(f"y ~ {term}", DATA) for term in ("bs(x, df=3)", "x + I(x^2) + I(x^3)"))
    columns = ["estimate", "std_error"]
    assert_allclose(*(list(slope_of_mean(fit, "x")[columns]) for fit in (spline, cubic)), 1e-6)


@pytest.mark.parametrize(
    ("term", "column", "derivative"),
    [
        ("log(t)", np.exp(3 * DATA["x"]), np.reciprocal),
        ("I(t^2)", DATA["x"].mask(DATA.index == 0, 1e-17), lambda t: 2 * t),
    ],
)
def test_values_near_zero_cost_a_slope_no_digits(term, column, derivative):
    fit = clm(f"y ~ {term}", DATA.assign(t=column))
    below = fit.predict(which="cumprob")
    exact = (below * (1 - below)).sum(axis=1) * fit.params.iloc[-1] * derivative(column)
    assert slope_of_mean(fit, "t")["estimate"] == pytest.approx(exact.mean(), rel=1e-5)


@pytest.mark.parametrize(
    "term", ["I(g > 7)", "C(g // 9)", "I(1 * (g > 7))", "np.floor(x)", "sqrt(g)"]
)
def test_a_step_or_a_root_at_zero_has_no_slope(term):
    table = clm(f"y ~ {term} + arm", DATA).marginal_effects()
    assert table["estimate"].isna().equals(table["term"] != "arm")
    assert "no slope" in table.attrs["notes"][0]


def test_aliased_columns_have_no_slope_however_far_from_zero():
    data = DATA.assign(year=2000 + DATA["g"], age=DATA["g"], one=1.0)
    table = clm("y ~ year + age + one + x", data).marginal_effects()
    assert (table["note"] == "not estimable").equals(table["term"] != "x")
    expected = clm("y ~ age + x", data).marginal_effects("x")
    assert_allclose(table.query("term == 'x'")["std_error"], expected["std_error"], 1e-6)


@pytest.mark.parametrize("codes", [(0, 1), (1, 2)])
def test_a_number_with_two_values_gets_its_difference(codes):
    data = DATA.assign(t=np.where(DATA["arm"] == "drug", codes[1], codes[0]))
    number, factor = (clm(f"y ~ x * {t}", data).marginal_effects(t) for t in ("t", "arm"))
    assert_allclose(number[["estimate", "std_error"]], factor[["estimate", "std_error"]], 1e-6)
    assert set(number["contrast"]) == {f"{codes[1]} - {codes[0]}"}
    assert "arm = drug is higher than one with arm = control" in factor.attrs["notes"][0]


@pytest.mark.filterwarnings("ignore::clmpy.ClmWarning")
@pytest.mark.parametrize("treated", [[3] * 10, [3] * 5 + [4] * 5])
def test_only_what_depends_on_a_separated_parameter_loses_its_test(treated):
    y = [1, 1, 1, 2, 2, 2, 2, 3, 3, 3, *treated]
    fit = clm("y ~ arm + x", {"arm": ["a"] * 10 + ["b"] * 10, "x": DATA["x"][:20], "y": y})
    table = fit.marginal_effects("arm")
    assert table[["std_error", "p_value", "lower"]].isna().all(axis=None)
    assert table["estimate"].notna().all()
    assert fit.marginal_means("arm", which="mean").contrasts()["p_value"].isna().all()
    assert np.isfinite(slope_of_mean(fit, "x")["p_value"])


def continuous_fit(n, **options):
    rng = np.random.default_rng(0)
    x, arm = rng.normal(size=n), np.arange(n) % 2
    return clm("y ~ x + arm", {"x": x, "arm": arm, "y": x + arm + rng.logistic(size=n)}, **options)


def test_many_levels_take_no_memory_for_each_row():
    fit = continuous_fit(3000, scale="arm")
    fit.marginal_means("arm", which="mean")  # compile outside the measurement
    tracemalloc.start()
    table = fit.marginal_effects("x")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000**2 * 8
    assert table["estimate"].iloc[-1] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("link", ["logit", "cloglog"])
def test_interpolated_effects_equal_the_exact_ones(link, monkeypatch):
    fit = continuous_fit(4000, link=link)
    interpolated = fit.marginal_effects()
    monkeypatch.setattr("clmpy.effects.population.spline_levels", lambda at: None)
    exact = fit.marginal_effects()
    assert not interpolated["estimate"].equals(exact["estimate"])
    assert_allclose(interpolated["estimate"], exact["estimate"], rtol=1e-6, atol=1e-8)
    assert_allclose(interpolated["std_error"], exact["std_error"], rtol=1e-4, atol=1e-9)


def test_too_many_rows_and_levels_are_refused():
    fit = continuous_fit(30_000, scale="arm")
    for call in (fit.marginal_effects, fit.predict, lambda: fit.predict_ci(which="mean")):
        with pytest.raises(ClmError, match="Round the response"):
            call()
    with pytest.raises(ClmError, match="round the response"):
        fit.marginal_means("x", at={"x": np.arange(100)}, which="prob")
    means = fit.marginal_means("arm", which="mean")
    assert means.contrasts()["estimate"].iloc[0] == pytest.approx(-1, abs=0.1)
