"""Predictions against the oracles, and their standard errors against numerical derivatives."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from clmpy import ClmError, ClmWarning, ConvergenceWarning, clm, clmm, datasets
from tests import oracles
from tests.panels import covariance_of, full_covariance, oracle_of, panel, rows_of

WINE = datasets.load_wine()
SLOPES = panel(12, 16, sd=(1.5, 1.0), seed=2)
ROWS = [0, 37, 101]


def measures(probabilities, scores=None):
    """Each kind of prediction, flat, from probabilities as rows by levels."""
    scores = np.arange(1, probabilities.shape[1] + 1) if scores is None else scores
    return {
        "prob": probabilities.ravel(),
        "cumprob": probabilities.cumsum(axis=1).ravel(),
        "mean": probabilities @ scores,
    }


def assert_delta_method(fit, new, probabilities, params, covariance, scores=None, **mode):
    """Compare `predict` and `predict_ci` with a function of the parameters and its gradient."""
    by_level = oracles.gradient(probabilities, params, 1e-4)
    by_parameter = [measures(change, scores) for change in np.moveaxis(by_level, -1, 0)]
    for which, expected in measures(probabilities(params), scores).items():
        table = fit.predict_ci(new, which, **mode)
        jacobian = np.column_stack([change[which] for change in by_parameter])
        errors = np.sqrt(((jacobian @ covariance) * jacobian).sum(axis=1))
        assert_allclose(np.ravel(fit.predict(new, which, **mode)), expected, 1e-7, 1e-9)
        assert_allclose(table["estimate"], expected, 1e-7, 1e-9)
        assert_allclose(table["std_error"], errors, 1e-4, 1e-8)
        assert (table["lower"] <= table["estimate"] + 1e-12).all()
        assert (table["estimate"] <= table["upper"] + 1e-12).all()
        if which != "mean":
            assert table["lower"].min() >= 0 and table["upper"].max() <= 1


@pytest.mark.parametrize(
    "options",
    [
        {"link": "t"},
        {"link": "log-gamma", "scale": "f"},
        {"link": "aranda-ordaz"},
        {"guessing": True, "link": "probit", "scale": "x"},
        {"guessing": 0.1, "link": "loglog"},
        {"nominal": "f", "scale": "x", "link": "cloglog"},
        {"nominal": "f", "threshold": "equidistant"},
        {"threshold": "symmetric2", "link": "cauchit"},
        {"cluster": "g"},
    ],
    ids=str,
)
def test_fixed_predictions(options):
    data = panel(40, sd=(0, 0), df=3, guessing=0.1)
    fit = clm("y ~ x + f", data, **options)
    shared = {key: options[key] for key in ("link", "threshold", "guessing") if key in options}
    model = oracle_of(fit, data["y"], **shared)
    few, params = rows_of(model, ROWS), fit.params.fillna(0).to_numpy()
    covariance = fit.cov_params().fillna(0).to_numpy()
    assert_delta_method(
        fit, data.iloc[ROWS], lambda p: oracles.probabilities(few, p), params, covariance
    )
    assert_allclose(fit.fittedvalues, np.exp(oracles.row_loglik(model, params)), 1e-9)


def test_a_middle_levels_interval_spans_what_its_groups_effect_allows():
    fit = clmm("rating ~ temp + contact + (1 | judge)", datasets.load_wine())
    effects, table = fit.ranef().set_index("level"), fit.predict_ci().query("level == 3")
    latent, cuts = fit.predict(which="latent").to_numpy(), fit.thresholds["estimate"]
    reach = 1.96 * effects.loc[datasets.load_wine()["judge"], "std_error"].to_numpy()
    for shifted in (latent - reach, latent + reach):
        p = fit.link.cdf(cuts["3|4"] - shifted) - fit.link.cdf(cuts["2|3"] - shifted)
        assert ((table["lower"] <= p) & (p <= table["upper"])).all()


def test_offsets_and_the_latent_value():
    data = panel().assign(shift=lambda d: d["h"] / 4, spread=lambda d: d["site"] / 10)
    fit = clm("y ~ x + offset(shift)", data, scale="f + offset(spread)")
    model = oracle_of(fit, data["y"], offset=data["shift"], scale_offset=data["spread"])
    few, new = rows_of(model, ROWS), data.iloc[ROWS]
    covariance = fit.cov_params().to_numpy()
    assert_delta_method(fit, new, lambda p: oracles.probabilities(few, p), fit.params, covariance)
    latent = fit.predict_ci(new, "latent", alpha=0.1)
    assert_allclose(latent["estimate"], new["x"] * fit.params["x"] + new["shift"])
    reach = stats.norm.ppf(0.95) * new["x"].abs() * fit.bse["x"]
    assert_allclose(latent["upper"] - latent["estimate"], reach)


@pytest.mark.parametrize("scale", [None, "f"])
def test_a_response_with_hundreds_of_levels(scale):
    data = panel(26)
    data["y"] = (data["x"] + data["b"] + np.random.default_rng(0).logistic(size=260)).round(3)
    fit = clm("y ~ x + f", data, scale=scale)
    assert len(fit.levels) > 240 and fit._analysis.fit.covariance.band is not None
    new, n_cuts = data.iloc[ROWS], len(fit.levels) - 1

    def probabilities(params):
        cuts, (by_x, by_b, *spread) = params[:n_cuts], params[n_cuts:]
        mean, sd = by_x * new["x"] + by_b * new["b"], np.exp(sum(spread) * new["b"])
        below = special.expit((cuts - mean.to_numpy()[:, None]) / sd.to_numpy()[:, None])
        return np.diff(below, prepend=0, append=1)

    params, covariance = fit.params.to_numpy(), fit.cov_params().to_numpy()
    assert_delta_method(fit, new, probabilities, params, covariance, np.array(fit.levels))


@pytest.mark.parametrize(
    "options",
    [{}, {"link": "cloglog", "scale": "f"}, {"link": "log-gamma"}, {"nominal": "f"}],
    ids=str,
)
def test_marginal_percentile_and_median_groups(options):
    fit = clmm("y ~ x + (1 + x | g)", SLOPES, **options)
    new, params = SLOPES.iloc[ROWS].drop(columns="g"), fit.tidy()["estimate"].to_numpy()
    few = rows_of(oracle_of(fit, SLOPES["y"], link=options.get("link", "logit")), ROWS)
    columns, grid = np.column_stack([np.ones(3), new["x"]]), np.linspace(-9, 9, 1201)

    def at_quantiles(params, u):
        sd = np.sqrt(((columns @ covariance_of(*params[-3:])) * columns).sum(axis=1))
        return oracles.probabilities(few, params[:-3], np.multiply.outer(u, sd))

    def marginal(params):
        weights = stats.norm.pdf(grid) * (grid[1] - grid[0])
        return np.tensordot(weights, at_quantiles(params, grid), 1)

    for mode, function in [
        ({"random": "marginal"}, marginal),
        ({"random": "zero"}, lambda params: at_quantiles(params, 0)),
        ({"percentile": 0.95}, lambda params: at_quantiles(params, stats.norm.ppf(0.95))),
    ]:
        assert_delta_method(fit, new, function, params, full_covariance(fit), **mode)


def test_marginal_probit_has_a_closed_form_at_any_spread():
    fit = clmm("y ~ x + (1 + x | g)", SLOPES, link="probit")
    x = np.array([-40.0, 0, 3, 60])
    columns = np.column_stack([np.ones(4), x])
    total = np.sqrt(1 + ((columns @ fit.cov_re["g"].to_numpy()) * columns).sum(axis=1))
    bounds = (fit.params.to_numpy()[:3] - fit.params["x"] * x[:, None]) / total[:, None]
    below = fit.predict({"x": x}, "cumprob", random="marginal")
    assert_allclose(below.iloc[:, :3], special.ndtr(bounds), atol=1e-9)


def crossed_and_nested():
    data, rng = panel(12, 10, seed=5), np.random.default_rng(3)
    lift = np.rint(rng.normal(size=6))[data["h"]] + np.rint(rng.normal(size=4))[data["site"]]
    return data.assign(y=(data["y"] + lift).clip(1, 4).astype(int))


STRUCTURES = {
    "(1 + x | g)": (SLOPES, lambda d, p: [(d["g"], d.assign(i=1)[["i", "x"]], covariance_of(*p))]),
    "(1 | g) + (1 | h)": (
        crossed_and_nested(),
        lambda d, p: [(d["g"], None, p[0] ** 2), (d["h"], None, p[1] ** 2)],
    ),
    "(1 | site) + (1 | g)": (
        crossed_and_nested(),
        lambda d, p: [(d["site"], None, p[0] ** 2), (d["g"], None, p[1] ** 2)],
    ),
}


@pytest.mark.parametrize("random", STRUCTURES)
def test_known_groups_carry_their_own_uncertainty(random):
    """The effects join the parameters: b = mode(θ) + noise, with the inverse curvature."""
    data, terms = STRUCTURES[random]
    fit = clmm(f"y ~ x + {random}", data, scale="f")
    assert fit.varcorr()["sd"].min() > 0.1
    # Row 37 gets another row's group, so that its groups have never met.
    new = data.iloc[ROWS].assign(g=data["g"].iloc[[0, 119, 101]].to_numpy(), x=[2.0, -1, 0.3])
    both, n = pd.concat([data, new]), len(fit.params)
    model, params = oracle_of(fit, data["y"]), fit.tidy()["estimate"].to_numpy()
    few = oracles.Model(np.zeros(3), 4, new[["x"]], new[["b"]])
    z, prior = oracles.random_design(terms(both, params[n:]))
    z, z_new = z[:-3], z[-3:]

    def modes(params):
        covariance = oracles.random_design(terms(data, params[n:]))[1]
        return oracles.laplace(model, params[:n], z, covariance).modes

    def loglik(step):
        return oracles.row_loglik(model, params[:n], z @ best + step)

    best, slopes = modes(params), oracles.gradient(modes, params)
    curvature = (2 * loglik(0) - loglik(1e-3) - loglik(-1e-3)) / 1e-6
    posterior = np.linalg.inv(z.T @ (curvature[:, None] * z) + np.linalg.inv(prior))
    lift = np.vstack([np.eye(n, params.size), z_new @ slopes])
    covariance = lift @ full_covariance(fit) @ lift.T
    covariance[n:, n:] += z_new @ posterior @ z_new.T
    joint = np.concatenate([params[:n], z_new @ best])
    assert_delta_method(
        fit, new, lambda p: oracles.probabilities(few, p[:n], p[n:]), joint, covariance
    )
    latent, lines = fit.predict_ci(new, "latent"), np.eye(3, n + 3, n)
    lines[:, 3] = new["x"]
    assert_allclose(latent["estimate"], lines @ joint, atol=1e-6)
    assert_allclose(latent["std_error"] ** 2, np.diag(lines @ covariance @ lines.T), 1e-4)
    assert_allclose(fit.fittedvalues, np.exp(loglik(0)), 1e-6)


def test_an_unseen_group_is_refused_or_integrated_out():
    data = crossed_and_nested()
    fit = clmm("y ~ x + (1 | site) + (1 | g)", data)
    new = pd.DataFrame({"x": 0.5, "site": [1, 1, 77], "g": [4, 99, 99]})
    with pytest.raises(ClmError, match=r"77.*unseen='marginal'"):
        fit.predict(new)
    with pytest.raises(ClmError, match="random='zero'"):
        fit.predict(new[["x"]])
    table = fit.predict_ci(new, unseen="marginal").set_index("row").select_dtypes(float)
    assert_allclose(table.loc[0], fit.predict_ci(new.iloc[:1])[table.columns])
    assert_allclose(table.loc[2], fit.predict_ci(new.iloc[2:], random="marginal")[table.columns])
    site = fit.ranef().query("group == 'site' and level == 1")["estimate"].item()
    u, weights = special.roots_hermitenorm(60)
    shifts = site + fit.varcorr().loc["g", "sd"].item() * u[:, None]
    each = oracles.probabilities(oracles.Model([0], 4, [[0.5]]), fit.params, shifts)[:, 0]
    assert_allclose(table.loc[1, "estimate"], weights @ each / weights.sum(), 1e-8)


def test_a_group_without_weight_has_the_priors_uncertainty():
    fit = clmm("rating ~ temp + (1 | judge)", WINE, weights=(WINE["judge"] != 9) * 1.0)
    row = WINE[(WINE["judge"] == 9) & (WINE["temp"] == "cold")].iloc[:1]
    latent = fit.predict_ci(row, "latent").iloc[0]
    assert latent["estimate"] == 0
    assert latent["std_error"] == pytest.approx(fit.varcorr()["sd"].item())


@pytest.mark.parametrize("which", ["prob", "cumprob", "class", "mean", "latent"])
def test_own_rows_equal_new_rows_and_a_gap_stays_in_its_row(which):
    data = WINE.set_axis([f"r{k}" for k in range(72)])
    fit = clmm("rating ~ temp + contact + (1 | judge)", data)
    new = data.iloc[[9, 3, 40]].drop(columns="rating")
    new.loc["r3", "temp"] = np.nan
    found, own = fit.predict(new, which), fit.predict(which=which).loc[["r9", "r40"]]
    assert list(found.index) == ["r9", "r3", "r40"]
    assert np.all(pd.isna(found.loc["r3"]))
    assert_allclose(found.drop("r3").astype(float), own.astype(float))
    if which != "class":
        table, whole = fit.predict_ci(new, which), fit.predict_ci(which=which)
        assert table.loc[table["row"] == "r3", "std_error"].isna().all()
        assert_allclose(*(t.loc[t["row"] == "r40", "std_error"] for t in (table, whole)))


def test_the_class_is_the_likeliest_level_and_a_tie_goes_down():
    fit = clm("rating ~ temp + contact", WINE)
    assert fit.predict(which="class").tolist() == fit.predict().idxmax(axis=1).tolist()
    assert set(clm("y ~ 1", {"y": [1, 2] * 5}).predict(which="class")) == {1}


def test_hundreds_of_levels_alone_have_binomial_errors():
    data = pd.DataFrame({"y": np.arange(600) % 200})
    fit, share = clm("y ~ 1", data), np.arange(1, 201) / 200
    for which, p in [("prob", np.full(200, 1 / 200)), ("cumprob", share)]:
        found = fit.predict_ci(data[:1], which)
        assert_allclose(found["std_error"], np.sqrt(p * (1 - p) / 600), atol=1e-9)
    assert_allclose(fit.predict_ci(data[:1], "mean")["std_error"], data["y"].std(ddof=0) / 600**0.5)


def test_an_unused_level_keeps_its_column():
    data = WINE[WINE["rating"] != 3]
    fit = clm("rating ~ contact", data)
    table = fit.predict_ci(data.iloc[:1]).set_index("level")
    assert table.loc[3, ["estimate", "std_error", "lower", "upper"]].tolist() == [0, 0, 0, 0]
    assert table["estimate"].sum() == pytest.approx(1)


def test_what_the_data_leave_open_is_marked():
    data = WINE[(WINE["temp"] == "cold") | (WINE["contact"] == "no")]
    with pytest.warns(ClmWarning, match="empty cell"):
        found = clm("rating ~ temp * contact", data).predict(WINE.iloc[[0, 7]])
    assert found.isna().all(axis=1).tolist() == [False, True]
    with pytest.warns(ClmWarning, match="out of order"):
        far = clm("y ~ f", panel(), nominal="x").predict({"f": ["a"] * 2, "x": [-500, 500]})
    assert far.isna().any(axis=None) and not (far < 0).any(axis=None)
    arms = pd.DataFrame({"arm": [0] * 9 + [1] * 9, "y": [1, 2, 3] * 3 + [3] * 9})
    with pytest.warns(ConvergenceWarning):
        table = clm("y ~ arm", arms).predict_ci({"arm": [0, 1]})
    assert_allclose(table["std_error"], [np.sqrt(2 / 81)] * 3 + [np.nan] * 3, 1e-5)
    assert table.loc[5, ["lower", "upper"]].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.predict("class"), "which='class'"),
        (lambda fit: fit.predict(which="probs"), "'prob'"),
        (lambda fit: fit.predict_ci(which="class"), "no interval"),
        (lambda fit: fit.predict(percentile=95), "between 0 and 1"),
        (lambda fit: fit.predict(percentile=0.9, random="marginal"), "one group"),
        (lambda fit: fit.predict({"temp": ["hot"]}, random="zero"), "'hot'"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ClmError, match=message):
        call(clmm("rating ~ temp + (1 | judge)", WINE))


@pytest.mark.parametrize(
    ("random", "options"),
    [
        ("(1 + x | a) + (1 | b)", {"scale": "z"}),
        ("(1 | a/b)", {"nominal": "z", "guessing": 0.05}),
        ("(x || a)", {"link": "log-gamma"}),
    ],
)
def test_modes_move_with_the_parameters_as_differences_say(random, options):
    rng = np.random.default_rng(4)
    a, b, x = rng.integers(25, size=600), rng.integers(6, size=600), rng.normal(3, 2, 600)
    latent = rng.normal(size=25)[a] * (1 + x / 4) + rng.normal(size=(25, 6))[a, b] + 0.4 * x
    y = np.digitize(latent + rng.normal(size=6)[b] + rng.logistic(size=600), [-1, 1, 3])
    data = {"y": y, "x": x, "z": rng.uniform(1, 2, 600), "a": a, "b": b}
    fit = clmm(f"y ~ x + {random}", data, **options)._analysis.fit

    def modes(x):
        moved = fit.at(x)
        return np.concatenate([part.modes.ravel() for part in moved.reported_effects])

    expected = [(modes(fit.x + h) - modes(fit.x - h)) / 2e-4 for h in 1e-4 * np.eye(fit.x.size)]
    found = np.concatenate([slopes.reshape(-1, fit.x.size) for slopes in fit.mode_jacobians])
    assert_allclose(found.T, expected, atol=1e-6)
