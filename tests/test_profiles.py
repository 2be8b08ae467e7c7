"""Profile limits and curves, against a general optimiser on the oracles' likelihoods."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import optimize, stats

from clmpy import ClmError, ConvergenceWarning, clm, clmm, datasets
from tests import oracles
from tests.panels import covariance_of, oracle_of, panel

WINE = datasets.load_wine()
DROP = stats.chi2.ppf(0.95, 1) / 2
unadjusted = partial(clmm, nAGQ=1, small_sample=False)
ARMS = pd.DataFrame(
    {
        "arm": ["a"] * 10 + ["b"] * 10,
        "y": [1, 1, 1, 2, 2, 2, 2, 3, 3, 3] + [3] * 10,
        "x": np.random.default_rng(1).normal(size=20),
        "g": np.arange(20) % 5,
    }
)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def drop_at(fit, loglik, name, value, start=None, bounds=None):
    """How far the likelihood falls with one parameter held and the others maximised."""
    start = fit.tidy()["estimate"].fillna(0) if start is None else start
    others, place = start.drop(name), start.index.get_loc(name)

    def loss(free):
        with np.errstate(invalid="ignore"):  # thresholds out of order
            return np.fmin(fit.llf - loglik(np.insert(free, place, value)), 1e3)

    limits = [(bounds or {}).get(other, (None, None)) for other in others.index]
    options = {"ftol": 1e-9, "eps": 1e-6, "maxiter": 300}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Values in x were outside")  # older SciPy says it clips
        return optimize.minimize(loss, others, method="SLSQP", bounds=limits, options=options).fun


def assert_limits_hold(fit, loglik, names, **search):
    for name, limits in fit.conf_int(method="profile", params=names).iterrows():
        for value in limits:
            assert drop_at(fit, loglik, name, value, **search) == pytest.approx(DROP, abs=2e-4)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"scale": "temp"}, ["1|2", "temp[T.warm]", "scale.temp[T.warm]"]),
        ({"nominal": "contact", "threshold": "equidistant"}, ["spacing.contact[T.yes]", "spacing"]),
        ({"link": "log-gamma"}, ["link.lambda", "temp[T.warm]"]),
        ({"link": "cauchit"}, ["temp[T.warm]"]),
    ],
    ids=str,
)
def test_limits_on_wine(options, names):
    fit = clm("rating ~ temp + contact", WINE, **options)
    shared = {key: options[key] for key in ("link", "threshold") if key in options}
    model = oracle_of(fit, WINE["rating"], **shared)
    assert_limits_hold(fit, lambda params: oracles.loglik(model, params), names)


@pytest.mark.parametrize(
    ("options", "truth", "name", "least"),
    [
        ({"link": "t"}, {"df": 2}, "link.df", 0.2),
        ({"link": "aranda-ordaz"}, {}, "link.lambda", 1e-3),
        ({"guessing": True}, {"guessing": 0.2}, "guessing", 0),
    ],
    ids=["t", "aranda-ordaz", "guessing"],
)
def test_limits_with_a_shape_or_guessing(options, truth, name, least):
    data = panel(60, sd=(0, 0), **truth)
    fit = clm("y ~ x + f", data, **options)
    model = oracle_of(fit, data["y"], **options)
    bounds = {name: (least, None)}
    assert_limits_hold(fit, lambda p: oracles.loglik(model, p), [name, "x"], bounds=bounds)


@pytest.mark.parametrize(
    ("options", "name", "end"),
    [({"link": "t"}, "link.df", np.inf), ({"guessing": True}, "guessing", 0)],
    ids=["t", "guessing"],
)
def test_a_family_parameter_on_its_boundary_has_one_limit_there(options, name, end):
    fit = clm("rating ~ temp + contact", WINE, **options)
    model, limits = oracle_of(fit, WINE["rating"], **options), fit.conf_int().loc[name].tolist()
    assert fit.params[name] == end
    limits.remove(end)
    drop = drop_at(fit, lambda params: oracles.loglik(model, params), name, limits[0])
    assert drop == pytest.approx(DROP, abs=2e-4)


def test_limits_of_an_sd_beside_a_scale_effect():
    fit = unadjusted("rating ~ temp + contact + (1 | judge)", WINE, scale="temp", nAGQ=15)
    model = oracle_of(fit, WINE["rating"])

    def loglik(params):
        return oracles.integrate_scalar(model, params[:-1], WINE["judge"], params[-1], points=121)

    assert_limits_hold(fit, loglik, ["sd(Intercept|judge)", "temp[T.warm]"])


def slope_likelihood(fit, data):
    model, columns = oracle_of(fit, data["y"]), data.assign(one=1)[["one", "x"]]

    def loglik(params):
        design = oracles.random_design([(data["g"], columns, covariance_of(*params[-3:]))])
        return oracles.laplace(model, params[:-3], *design).loglik

    return loglik


def test_limits_of_a_slopes_sd_and_a_correlation():
    data = panel(10, 24, sd=(1.5, 1.2), seed=4).assign(y=lambda d: 1 + (d["y"] > 2))
    fit, cor = unadjusted("y ~ x + (1 + x | g)", data), "cor(Intercept,x|g)"
    assert_limits_hold(fit, slope_likelihood(fit, data), ["sd(x|g)", cor], bounds={cor: (-1, 1)})


def test_a_perfect_correlation_has_one_limit_there():
    data = panel(10, 24, sd=(1.5, 1.2), cor=1, seed=4).assign(y=lambda d: 1 + (d["y"] > 2))
    fit, cor = unadjusted("y ~ x + (1 + x | g)", data), "cor(Intercept,x|g)"
    lower, upper = fit.conf_int().loc[cor]
    assert fit.tidy().loc[cor, "estimate"] == upper == 1
    assert drop_at(fit, slope_likelihood(fit, data), cor, lower) == pytest.approx(DROP, abs=2e-4)


def test_zero_variances_leave_any_correlation_open():
    fit = clmm("y ~ x + f + (1 + x | g)", panel(sd=(0, 0), seed=4))
    limits = fit.conf_int(method="profile")
    assert limits.loc["cor(Intercept,x|g)"].tolist() == [-1, 1]
    assert limits.loc["sd(x|g)", "lower"] == 0 < limits.loc["sd(x|g)", "upper"] < 1


def test_a_zero_sd_and_its_share_have_profiled_upper_limits():
    data, name = panel(8, 6, sd=(0, 0), seed=1), "sd(Intercept|g)"
    fit = unadjusted("y ~ x + (1 | g)", data, nAGQ=15)
    model, (lower, upper) = oracle_of(fit, data["y"]), fit.conf_int().loc[name]

    def loglik(params):
        return oracles.integrate_scalar(model, params[:-1], data["g"], params[-1], points=121)

    assert fit.varcorr()["sd"].item() == lower == 0
    assert drop_at(fit, loglik, name, upper) == pytest.approx(DROP, abs=2e-4)
    share = fit.icc().loc["g", ["lower", "upper"]].tolist()
    assert_allclose(share, [0, upper**2 / (upper**2 + np.pi**2 / 3)], atol=1e-5)


@pytest.mark.parametrize("side", [1, -1])
def test_separation_gives_a_one_sided_limit_and_keeps_the_others(side):
    data = ARMS.assign(y=2 + side * (ARMS["y"] - 2))
    with pytest.warns(ConvergenceWarning, match="arm"):
        fit = clm("y ~ arm + x", data)
    model = oracle_of(fit, data["y"])
    finite, endless = fit.conf_int(method="profile").loc["arm[T.b]"].tolist()[::side]
    assert endless == side * np.inf
    drop = drop_at(fit, lambda params: oracles.loglik(model, params), "arm[T.b]", finite)
    assert drop == pytest.approx(DROP, abs=2e-4)
    assert_limits_hold(fit, lambda params: oracles.loglik(model, params), ["1|2", "x"])


def test_separation_in_a_mixed_fit_gives_a_one_sided_limit():
    with pytest.warns(ConvergenceWarning, match="arm"):
        fit = clmm("y ~ arm + x + (1 | g)", ARMS, nAGQ=15)
    model, (lower, upper) = oracle_of(fit, ARMS["y"]), fit.conf_int(0.05, "profile").loc["arm[T.b]"]

    def loglik(params):
        return oracles.integrate_scalar(model, params[:-1], ARMS["g"], params[-1], points=121)

    start = fit.tidy()["estimate"] + [0, 0, 0, 0, 0.3]
    assert upper == np.inf
    assert drop_at(fit, loglik, "arm[T.b]", lower, start) == pytest.approx(DROP, abs=2e-4)


def test_separation_of_a_nominal_effect_gives_one_sided_limits():
    with pytest.warns(ConvergenceWarning, match="temp"):
        fit = clm("rating ~ contact", WINE, nominal="temp")
    model, limits = oracle_of(fit, WINE["rating"]), fit.conf_int(method="profile")
    start = pd.Series([-1, 1, 3, 6, -5, -2, -2, -1, 1.5], fit.params.index)
    for name, finite, endless in [
        ("1|2.temp[T.warm]", "upper", "lower"),
        ("4|5.temp[T.warm]", "upper", "lower"),
        ("4|5", "lower", "upper"),
    ]:
        assert np.isinf(limits.loc[name, endless])
        value = limits.loc[name, finite]
        drop = drop_at(fit, lambda params: oracles.loglik(model, params), name, value, start)
        assert drop == pytest.approx(DROP, abs=2e-4)


def test_limits_follow_a_columns_units():
    data = panel()
    plain = clm("y ~ x + f", data).conf_int(method="profile")
    moved = clm("y ~ x + f", data.assign(x=5e4 + 1e3 * data["x"])).conf_int(method="profile")
    assert_allclose(1e3 * moved.loc["x"], plain.loc["x"], rtol=1e-6)
    assert_allclose(moved.loc["f[T.b]"], plain.loc["f[T.b]"], rtol=1e-6)


def test_a_profile_curve_holds_the_maximised_likelihood():
    fit = clm("rating ~ temp + contact", WINE)
    model, curve = oracle_of(fit, WINE["rating"]), fit.profile("temp[T.warm]", alpha=0.01).table
    assert_allclose(curve["statistic"].iloc[[0, -1]], stats.norm.ppf([0.005, 0.995]), atol=1e-3)
    assert curve["statistic"].is_monotonic_increasing
    for _, point in curve.iloc[::8].iterrows():
        drop = drop_at(fit, lambda p: oracles.loglik(model, p), "temp[T.warm]", point["value"])
        assert point["llf"] == pytest.approx(fit.llf - drop, abs=1e-6)


def test_a_separated_curve_is_fine_where_it_bends():
    with pytest.warns(ConvergenceWarning):
        curves = clm("y ~ arm + x", ARMS).profile("arm[T.b]")
    assert curves.table["statistic"].diff().max() < 0.45
    values, heights = curves.plot().lines[0].get_data()
    assert heights[0] < 0.01 and heights[-1] > 0.999 and values[-1] < 20


def test_a_correlations_curve_falls_no_further_than_with_an_sd_at_zero():
    fit = unadjusted("y ~ x + f + (1 + x | g)", panel(9, 5, sd=(0.8, 0.4), df=4, seed=13))
    floor = max(fit.update(f". ~ x + f + {term}").llf for term in ["(1 | g)", "(0 + x | g)"])
    curve = fit.profile("cor(Intercept,x|g)").table
    assert curve["llf"].min() == pytest.approx(floor, abs=1e-3)


def test_a_slice_holds_the_other_parameters():
    fit = clmm("rating ~ temp + contact + (1 | judge)", WINE, scale="temp", nAGQ=15)
    model, table = oracle_of(fit, WINE["rating"]), fit.slice(width=1, points=3).table
    assert table["parameter"].unique().tolist() == list(fit.tidy().index)
    for _, point in table.iterrows():
        params = fit.tidy()["estimate"]
        params[point["parameter"]] = point["value"]
        *fixed, sd = params
        exact = oracles.integrate_scalar(model, fixed, WINE["judge"], sd, points=201)
        assert point["llf"] == pytest.approx(exact, abs=1e-6)
        assert point["quadratic"] == pytest.approx(exact, abs=0.2)


def test_plots_have_a_labelled_panel_for_each_parameter():
    fit = clm("rating ~ temp + contact", WINE, link="t")
    figure = fit.profile().plot()
    assert [axis.get_xlabel() for axis in figure.axes] == list(fit.params.index)
    assert figure.axes[-1].get_xscale() == "log"
    own = pyplot.subplots()[1]
    assert fit.slice("1|2").plot(ax=own) is own
    with pytest.raises(ClmError, match="6 panels"):
        fit.slice().plot(ax=own)


def test_an_aliased_parameter_has_no_curve():
    fit = clm("y ~ b + f", panel())
    assert "f[T.b]" not in set(fit.profile().table["parameter"])
    with pytest.raises(ClmError, match="no estimate"):
        fit.profile("f[T.b]")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.profile("temp"), r"temp\[T.warm\]"),
        (lambda fit: fit.conf_int(params=3), "list of strings"),
        (lambda fit: fit.conf_int(alpha=95), "between 0 and 1"),
        (lambda fit: fit.conf_int(method="profil"), "'profile'"),
        (lambda fit: fit.slice(points=0), "points="),
        (lambda fit: fit.slice(width=-1), "width="),
        (lambda fit: fit.slice("guessing"), r"profile\(\)"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ClmError, match=message):
        call(clm("rating ~ temp + contact", WINE, guessing=True))
