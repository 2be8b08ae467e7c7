import io

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import clmpy
from clmpy import ClmError, ClmWarning, clm, clmm, datasets
from clmpy.fitting import batched

WINE, HOUSING = datasets.load_wine(), datasets.load_housing()


def ratings(n=1500, curve=0.0, seed=0):
    rng = np.random.default_rng(seed)
    x, g = rng.normal(size=n), np.arange(n) % 30
    latent = x + curve * x**2 + rng.logistic(size=n)
    cuts = [-1.5, 0, 1, 2.5]
    grouped = latent + rng.normal(size=30)[g]
    return pd.DataFrame(
        {"x": x, "g": g, "y": np.digitize(latent, cuts), "yg": np.digitize(grouped, cuts)}
    )


@pytest.mark.parametrize(
    "options", [{}, {"scale": "temp", "guessing": 0.2}, {"nominal": "contact", "link": "cloglog"}]
)
def test_simulated_answers_follow_the_population_probabilities(options):
    fit = clmm("rating ~ temp + (1 | judge)", WINE, **options)
    answers = fit.simulate(1500, seed=1).to_numpy()
    shares = np.stack([(answers == level).mean(axis=1) for level in fit.levels], axis=1)
    gaps = pd.DataFrame(shares - fit.predict(random="marginal").to_numpy())
    assert (
        gaps.groupby([WINE["temp"], WINE["contact"]], observed=True).mean().abs().max().max()
        < 0.015
    )


def test_simulating_the_fits_own_design_anew_gives_the_same_draws():
    fit = clm("rating ~ temp + contact", WINE, scale="temp")
    assert fit.simulate(3, 1, newdata=WINE.drop(columns="rating")).equals(fit.simulate(3, 1))


def test_a_planned_design_has_new_groups_of_its_own():
    fit = clmm("rating ~ temp + (1 | judge)", WINE)
    plan = pd.DataFrame({"temp": "warm", "judge": [1, 1, "new", "new"]}, list("abcd")).astype(str)
    draws = fit.simulate(6000, seed=0, newdata=plan).astype(int).T
    assert_allclose(draws.mean(), fit.predict(plan, "mean", random="marginal"), atol=0.04)
    same_judge = np.kron(np.eye(2), np.ones((2, 2))) > 0
    assert draws.corr().to_numpy()[same_judge].min() > 0.12
    assert np.abs(draws.corr().to_numpy()[~same_judge]).max() < 0.04


@pytest.mark.filterwarnings("ignore::clmpy.ClmWarning")
def test_a_planned_design_that_cannot_be_simulated_is_refused():
    mixed, plan = clmm("rating ~ temp + (1 | judge)", WINE), WINE.head(8)
    no_cell = clm("rating ~ temp * contact", WINE.query("temp == 'cold' or contact == 'no'"))
    for fit, data, message in [
        (mixed, plan.drop(columns="judge"), "'judge'"),
        (mixed, plan.assign(judge=None), "'judge' has missing values"),
        (mixed, plan.assign(temp="hot"), "has not seen"),
        (mixed, plan.head(0), "no rows"),
        (no_cell, plan, "2 rows of newdata depend on an aliased"),
        (clm("y ~ 1", ratings(), nominal="x"), {"x": [-1e3, 1e3]}, "thresholds cross"),
    ]:
        with pytest.raises(ClmError, match=message):
            fit.simulate(newdata=data)


def test_a_weighted_row_gets_as_many_answers_and_fractions_are_refused():
    fit = clm("Sat ~ Infl", HOUSING, weights="Freq")
    answers = fit.simulate(2, seed=0)
    assert answers.index.equals(HOUSING.index.repeat(HOUSING["Freq"]))
    assert answers.equals(fit.simulate(2, seed=0))
    assert len(fit.residuals()) == 1681
    fractional = clm(
        "income ~ year", datasets.load_income(), weights="pct", weight_type="frequency"
    )
    for method in (fractional.simulate, fractional.bootstrap, fractional.residuals):
        with pytest.raises(ClmError, match="whole numbers"):
            method()


@pytest.mark.parametrize("kind", ["parametric", "case"])
def test_bootstrap_errors_match_the_information_in_a_large_sample(kind):
    fit = clm("Sat ~ Infl + Cont", HOUSING, weights="Freq")
    result = fit.bootstrap(1500, kind, seed=0)
    assert result.n_failed == 0
    assert_allclose(result.bse, fit.bse, rtol=0.07)
    assert_allclose(result.conf_int(), fit.conf_int(), atol=0.03)


def test_cluster_bootstrap_matches_the_clustered_sandwich():
    fit = clm("yg ~ x", ratings(600), cluster="g")
    assert_allclose(fit.bootstrap(400, "cluster", seed=0).bse, fit.bse, rtol=0.15)
    with pytest.raises(ClmError, match="ignore this fit's clusters"):
        fit.bootstrap()


@pytest.mark.parametrize("kind", ["parametric", "case"])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("rating ~ temp + contact", {"scale": "temp", "link": "probit"}),
        ("rating ~ temp + contact + (1 | judge)", {}),
        ("rating ~ temp + (1 | judge)", {"nAGQ": 5, "threshold": "equidistant"}),
        ("rating ~ temp + (contact | judge)", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Resamples left out")
def test_batched_refits_equal_refitting_one_by_one(formula, options, kind, monkeypatch):
    fit = (clmm if "|" in formula else clm)(formula, WINE, **options)
    assert batched.can_batch(fit._analysis.fit)
    stacked = fit.bootstrap(40, kind, seed=3)
    monkeypatch.setattr(batched, "_ITERATIONS", 0)
    singly = fit.bootstrap(40, kind, seed=3)
    assert stacked.failures == singly.failures
    assert_allclose(stacked.draws, singly.draws, atol=2e-3)


def test_the_result_does_not_depend_on_the_workers():
    fit = clmm("yg ~ x + (1 | g)", ratings(900))
    one, two = (fit.bootstrap(24, seed=5, n_jobs=n_jobs).draws for n_jobs in (1, 2))
    assert_allclose(one, two, rtol=1e-10)


def rare_ends(n=60):
    data = ratings(n).assign(y=lambda d: d["yg"].clip(1, 3), g=lambda d: d["g"] % 10)
    data.loc[[0, 1], "y"] = 0, 4
    return data


def test_a_resample_without_an_end_level_gives_its_slopes():
    result = clm("y ~ x", rare_ends()).bootstrap(300, "case", seed=0)
    assert result.n_failed == 0
    assert np.isfinite(result.draws["x"]).all()
    assert result.infinite_thresholds == pytest.approx({"0|1": 110, "3|4": 110}, rel=0.25)
    assert (
        result.conf_int().loc["0|1", "lower"] == -result.conf_int().loc["3|4", "upper"] == -np.inf
    )
    assert result.bse.max() < 2
    assert "lack an end level: '0|1', '3|4'" in " ".join(repr(result).split())


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + (1 | g)"])
def test_resamples_without_an_end_level_are_batched_too(formula, monkeypatch):
    fit = (clmm if "|" in formula else clm)(formula, rare_ends())
    with monkeypatch.context() as patch:
        patch.setattr("clmpy.resampling.bootstrap._refit", lambda *_: (np.nan, "not batched"))
        stacked = fit.bootstrap(40, "case", seed=0)
    monkeypatch.setattr(batched, "_ITERATIONS", 0)
    singly = fit.bootstrap(40, "case", seed=0)
    assert min(stacked.infinite_thresholds.values()) > 5
    assert_allclose(stacked.draws, singly.draws.loc[stacked.draws.index], atol=2e-3)


@pytest.mark.filterwarnings("ignore:.*would make thresholds cross")
def test_a_nominal_effect_on_an_infinite_threshold_is_missing():
    data = ratings(300).assign(side=np.arange(300) % 2, y=lambda d: d["y"].clip(upper=3))
    data.loc[:5, "y"] = 4
    fit = clm("y ~ x", data.assign(pair=np.arange(300) // 6), nominal="side", cluster="pair")
    with pytest.warns(ClmWarning, match=r"no value of '3\|4.side'"):
        draws = fit.bootstrap(30, "cluster", seed=0).draws
    assert draws["3|4.side"].isna().equals(np.isinf(draws["3|4"]))
    assert len(draws) == draws["x"].count() == 30


def all_parameters(fit):
    return fit.tidy()["estimate"]


SURVEYED = ratings(240).assign(w=lambda d: 1 + d["g"] % 3, inner=np.arange(240) // 120)
SURVEYED["unit"] = SURVEYED["g"] // 2


@pytest.mark.parametrize(
    ("formula", "options", "kind"),
    [
        ("y ~ ns(x, 2)", {}, "parametric"),
        ("y ~ ns(x, 2)", {"weights": SURVEYED["g"] % 3, "scale": "x"}, "case"),
        ("y ~ x", {"cluster": "g"}, "cluster"),
        ("yg ~ x + (1 | g)", {}, "parametric"),
        ("yg ~ x + (1 | g/inner)", {}, "case"),
        ("yg ~ x + (1 | g)", {"cluster": "unit"}, "cluster"),
        ("y ~ x", {"survey": clmpy.Survey("w", cluster="g", domain=SURVEYED.x > -1)}, "cluster"),
        ("yg ~ x + (1 | g)", {"survey": clmpy.Survey("w", cluster="unit")}, "cluster"),
    ],
)
def test_a_statistic_sees_the_refit_of_the_same_resample(formula, options, kind, monkeypatch):
    monkeypatch.setattr("clmpy.resampling.schemes._merged", lambda rows, by_level: rows)
    fit = (clmm if "|" in formula else clm)(formula, SURVEYED, **options)

    def statistic(refit):
        assert str(refit.summary()) and len(refit.marginal_effects("x"))
        return all_parameters(refit)

    plain, own = (fit.bootstrap(3, kind, seed=0, statistic=s) for s in (None, statistic))
    assert_allclose(own.draws, plain.draws, atol=2e-3)
    assert own.estimates.index.equals(plain.estimates.index)


def test_a_statistic_averages_over_the_resampled_rows():
    data = ratings(400).assign(arm=lambda d: d["g"] % 2, x=lambda d: d["x"].round())
    fit = clm("y ~ x + arm", data)

    def statistic(refit):
        x = refit.model_matrices()["location"]["x"]
        assert x.equals(data.loc[x.index, "x"])
        rows = data.loc[refit.simulate().index]  # each as often as it was drawn
        by_hand = [refit.predict(rows.assign(arm=a), "mean").mean() for a in (0, 1)]
        effect = refit.marginal_effects("arm").query("which == 'mean'")["estimate"].item()
        assert effect == pytest.approx(by_hand[1] - by_hand[0])
        return {"effect": effect, "mean of x": rows["x"].mean()}

    result = fit.bootstrap(60, "case", seed=0, statistic=statistic)
    delta = fit.marginal_effects("arm").query("which == 'mean'")["std_error"].item()
    assert_allclose(result.bse, [delta, data["x"].sem()], rtol=0.25)


def test_a_statistic_that_some_resamples_lack():
    fit = clm("y ~ x", rare_ends())
    with pytest.warns(ClmWarning, match=r"no value of '0\|1', '3\|4'"):
        draws = fit.bootstrap(30, "case", seed=0, statistic=all_parameters).draws
    assert draws["x"].count() == 30
    for statistic in (lambda f: f.params["3|4"], lambda f: f.params.to_numpy()):
        with pytest.warns(ClmWarning, match="had no value of the statistic"):
            assert (
                fit.bootstrap(30, "case", seed=0, statistic=statistic).draws.notna().all(axis=None)
            )


def test_a_statistic_must_be_a_function_that_returns_numbers():
    fit = clm("rating ~ temp", WINE)
    for statistic in ("llf", lambda f: f.tidy(), lambda f: None, lambda f: f.formula):
        with pytest.raises(ClmError, match="statistic= must"):
            fit.bootstrap(2, statistic=statistic)
    assert "statistic" in repr(fit.bootstrap(3, seed=0, statistic=lambda f: f.llf))


@pytest.mark.parametrize("nominal", [None, "side"])
@pytest.mark.filterwarnings("ignore::clmpy.ClmWarning")
def test_a_resample_without_an_inner_level_is_kept(nominal):
    data = ratings(300).assign(y=lambda d: 2 * d["y"], side=np.arange(300) % 2)
    data.loc[:1, "y"] = 3
    fit = clm("y ~ x", data, nominal=nominal)
    result = fit.bootstrap(120, "case", seed=0)
    assert not result.infinite_thresholds
    closed = result.draws[result.draws["2|3"] == result.draws["3|4"]]
    assert len(closed) == pytest.approx(120 / np.e**2, rel=0.5)
    assert ((closed.mean() - fit.params).abs() < fit.bse).all()


def test_resampling_arguments_are_checked():
    fit = clm("Sat ~ Infl", HOUSING, weights="Freq")
    assert len(fit.bootstrap(5, seed=np.random.RandomState(0)).draws) == 5
    for n_jobs in (0, 1.5, "all"):
        with pytest.raises(ClmError, match="n_jobs="):
            fit.bootstrap(5, n_jobs=n_jobs)


def test_a_bootstrap_with_no_proper_refit_is_refused(monkeypatch):
    monkeypatch.setattr(batched, "_ITERATIONS", 0)
    monkeypatch.setattr("clmpy.resampling.bootstrap._refit", lambda *_: (np.nan, "were separated"))
    with pytest.raises(ClmError, match=r"No resample .* 5 were separated"):
        clm("rating ~ temp", WINE).bootstrap(5)


def test_lipsitz_says_when_there_is_nothing_to_test():
    row = clmm("rating ~ temp + (1 | judge)", WINE).goodness_of_fit().loc["Lipsitz"]
    assert "too few values" in row["note"]


def test_bootstrap_p_value_is_near_the_chi_square_where_that_holds():
    data = ratings(300).assign(noise=np.random.default_rng(4).normal(size=300))
    small, large = clm("y ~ x", data), clm("y ~ x + noise", data)
    p_value = clmpy.bootstrap_anova(large, small, n=400, seed=0)["p_value"].iloc[1]
    assert p_value == pytest.approx(clmpy.anova(small, large)["p_value"].iloc[1], abs=0.07)
    with pytest.raises(ClmError, match="not nested"):
        clmpy.bootstrap_anova(small, clm("y ~ noise + I(noise^2)", data))


@pytest.mark.parametrize(
    ("formula", "options"), [("y ~ x", {}), ("y ~ x", {"guessing": 0.01}), ("yg ~ x + (1 | g)", {})]
)
def test_residuals_follow_their_law_under_the_true_model(formula, options):
    fit = (clmm if "|" in formula else clm)(formula, ratings(), **options)
    for kind, law in [("surrogate", "logistic"), ("quantile", "norm"), ("uniform", "uniform")]:
        assert stats.kstest(fit.residuals(kind, seed=0), law).pvalue > 0.05


def test_residuals_and_lipsitz_show_a_missed_quadratic_term():
    data = ratings(curve=0.6)
    wrong, right = clm("y ~ x", data), clm("y ~ x + I(x^2)", data)
    trend = [stats.pearsonr(fit.residuals(seed=0), data["x"] ** 2).pvalue for fit in (wrong, right)]
    assert trend[0] < 1e-10 < 0.05 < trend[1]
    lipsitz = [fit.goodness_of_fit().loc["Lipsitz", "p_value"] for fit in (wrong, right)]
    assert lipsitz[0] < 1e-10 < 0.05 < lipsitz[1]


def test_lipsitz_is_the_likelihood_ratio_for_score_deciles():
    data = ratings(600)
    fit = clmm("yg ~ x + (1 | g)", data)
    wider = clmm("yg ~ x + decile + (1 | g)", data.assign(decile=pd.qcut(data["x"], 10)))
    row = fit.goodness_of_fit().loc["Lipsitz"]
    assert (row["df"], row["statistic"]) == (9, pytest.approx(2 * (wider.llf - fit.llf), abs=1e-4))


def test_goodness_of_fit_where_patterns_repeat():
    fit = clm("rating ~ temp * contact", WINE)
    table, cells = fit.goodness_of_fit(), [WINE["temp"], WINE["contact"]]
    assert table.loc["Deviance", "statistic"] == pytest.approx(4.8012, abs=1e-4)
    observed = pd.crosstab(cells, WINE["rating"])
    expected = fit.predict().groupby(cells, observed=True).sum()
    pearson = stats.chisquare(observed.to_numpy().ravel(), expected.to_numpy().ravel()).statistic
    assert table.loc["Pearson", ["df", "statistic"]].tolist() == [9, pytest.approx(pearson)]
    null = clm("rating ~ 1", WINE).llf
    assert table.loc["McFadden R²", "estimate"] == pytest.approx(1 - fit.llf / null)
    assert table.loc["Cox-Snell R²", "estimate"] == pytest.approx(
        1 - np.exp(-34.606 / 72), abs=1e-5
    )


@pytest.mark.parametrize(
    "run",
    [
        lambda fit, seed: fit.bootstrap(5, seed=seed).draws,
        lambda fit, seed: fit.simulate(2, seed=seed),
        lambda fit, seed: fit.residuals(seed=seed),
    ],
)
def test_the_state_of_a_generator_decides_the_draws(run):
    fit = clm("Sat ~ Infl", datasets.load_housing(), weights="Freq")
    used, restored = np.random.default_rng(1), np.random.default_rng(2)
    used.random()
    restored.bit_generator.state = used.bit_generator.state
    first = run(fit, used)
    assert first.equals(run(fit, restored))
    assert not first.equals(run(fit, used))
    assert not first.equals(run(fit, np.random.default_rng(1)))


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_the_multiprocessing_backend_gives_the_same_draws():
    fit = clm("Sat ~ Infl", datasets.load_housing(), weights="Freq")
    with joblib.parallel_config("multiprocessing"):
        draws = fit.bootstrap(300, seed=1, n_jobs=2).draws
    assert draws.equals(fit.bootstrap(300, seed=1).draws)


def test_progress_is_shown_only_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    fit = clm("Sat ~ Infl", datasets.load_housing(), weights="Freq")
    monkeypatch.setattr("clmpy.resampling.bootstrap.QUIET_SECONDS", 0)
    for stream in (None, log := io.StringIO(), terminal := Terminal()):
        monkeypatch.setattr("sys.stderr", stream)
        fit.bootstrap(5, seed=1)
    assert not log.getvalue() and "Resampling" in terminal.getvalue()


def test_pseudo_r_squared_does_not_credit_the_random_effects():
    fit = clmm("rating ~ contact + (1 | judge)", WINE)
    null = clmm("rating ~ 1 + (1 | judge)", WINE).llf
    cox_snell = 1 - np.exp(2 * (null - fit.llf) / 72)
    expected = [1 - fit.llf / null, cox_snell, cox_snell / (1 - np.exp(2 * null / 72))]
    assert fit.goodness_of_fit()["estimate"].iloc[:3].tolist() == pytest.approx(expected)


def test_sparse_cells_get_no_chi_square_p_value():
    p_values = clm("rating ~ temp + contact", WINE).goodness_of_fit()["p_value"]
    assert p_values.dropna().index.tolist() == ["Lipsitz"]
    continuous = clm("y ~ f", {"y": np.sin(np.arange(90)), "f": list("abc") * 30})
    assert "Pearson" not in continuous.goodness_of_fit().index
    assert continuous.anode()["df"].to_dict() == {"Total": 2, "Treatment": 2, "f": 2}
