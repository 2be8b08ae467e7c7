"""Sandwich covariances against numerical scores, and their use by every test and interval."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clmpy import ClmError, clm, clmm, datasets
from tests import oracles
from tests.panels import covariance_of, full_covariance, oracle_of, panel, rows_of

DATA = panel(12, 12, sd=(1.5, 1.0), seed=2).assign(w=lambda d: 1.0 + d["h"] % 3)


def sandwich(scores, bread):
    return bread @ scores.T @ scores @ bread


@pytest.mark.parametrize(
    "options",
    [{"scale": "f"}, {"nominal": "f"}, {"link": "log-gamma"}, {"guessing": True}],
    ids=str,
)
def test_fixed_fits_count_weights_as_rows(options):
    data = panel(30, sd=(0.5, 0), guessing=0.2).assign(w=lambda d: 1.0 + d["h"] % 3)
    fit = clm("y ~ x", data, weights="w", cov_type="robust", **options)
    shared = {key: options[key] for key in ("link", "guessing") if key in options}
    model, weights = oracle_of(fit, data["y"], **shared), data["w"].to_numpy()
    scores = oracles.gradient(lambda p: oracles.row_loglik(model, p), fit.params)
    information = -oracles.hessian(lambda p: weights @ oracles.row_loglik(model, p), fit.params)
    bread, members = np.linalg.inv(information), np.eye(30)[data["g"]]
    expected = sandwich(scores * np.sqrt(weights)[:, None], bread)
    assert_allclose(fit.cov_params(), expected, 1e-4, 1e-7)
    expected = sandwich(members.T * weights @ scores, bread)
    assert_allclose(fit.update(data=data, cluster="g").cov_params(), expected, 1e-4, 1e-7)


def by_laplace(terms):
    def loglik(model, rows, fixed, random):
        return oracles.laplace(model, fixed, *oracles.random_design(terms(rows, random))).loglik

    return loglik


MIXED = {
    "(1 | g)": (15, "g", lambda m, d, p, sd: oracles.integrate_scalar(m, p, d["g"], *sd, 1, 161)),
    "(1 + x | g)": (
        1,
        "g",
        by_laplace(lambda d, p: [(d["g"], d.assign(i=1)[["i", "x"]], covariance_of(*p))]),
    ),
    "(1 | g) + (0 + x | site)": (
        1,
        "site",
        by_laplace(lambda d, p: [(d["g"], None, p[0] ** 2), (d["site"], d["x"], p[1] ** 2)]),
    ),
}


@pytest.mark.parametrize("random", MIXED)
def test_mixed_fits_against_numerical_scores(random):
    nodes, outermost, loglik = MIXED[random]
    data = DATA.assign(pair=DATA[outermost] // 2)
    plain = clmm(f"y ~ x + {random}", data, scale="f", weights="w", nAGQ=nodes)
    model, n = oracle_of(plain, data["y"], weights=data["w"]), len(plain.params)
    assert plain.varcorr()["sd"].min() > 0.1
    units = [(rows_of(model, rows.index), rows) for _, rows in data.groupby(outermost)]
    scores = oracles.gradient(
        lambda p: np.array([loglik(*unit, p[:n], p[n:]) for unit in units]),
        plain.tidy()["estimate"],
    )
    bread = full_covariance(plain)
    for changes, sums in [
        ({"cov_type": "robust"}, scores),
        ({"cluster": outermost}, scores),
        ({"cluster": "pair"}, scores[::2] + scores[1::2]),
    ]:
        errors = plain.update(data=data, **changes).tidy()["std_error"]
        assert_allclose(errors, np.sqrt(np.diag(sandwich(sums, bread))), 1e-3)


def test_a_boundary_fit_has_the_clustered_errors_of_the_fixed_fit():
    data = panel(8, 6, sd=(0, 0), seed=1)
    fit = clmm("y ~ x + (1 | g)", data, cov_type="robust")
    assert fit.varcorr()["sd"].item() == 0
    assert_allclose(fit.bse, clm("y ~ x", data, cluster="g").bse, 1e-4)


def test_rows_without_weight_make_no_clusters():
    data = DATA.assign(w=1.0 * (DATA["g"] % 4 > 0))
    for fitter, terms in [(clm, "x"), (clmm, "x + (1 | g)")]:
        fit = fitter(f"y ~ {terms}", data, weights="w", cluster="g")
        assert_allclose(fit.bse, fitter(f"y ~ {terms}", data[data["w"] > 0], cluster="g").bse, 1e-5)
        assert "9 clusters" in str(fit.summary())


@pytest.mark.parametrize(
    ("random", "options", "message"),
    [
        ("(1 | g) + (1 | h)", {"cov_type": "robust"}, "crossed"),
        ("(1 | site / g)", {"cluster": "g"}, "outermost"),
        ("(1 | g)", {"cluster": "h"}, "outermost"),
    ],
)
def test_clusters_must_be_independent(random, options, message):
    with pytest.raises(ClmError, match=message):
        clmm(f"y ~ x + {random}", DATA, **options)


@pytest.mark.parametrize(("fitter", "random"), [(clm, ""), (clmm, " + (1 | g)")])
def test_every_test_defaults_to_wald_on_the_fits_covariance(fitter, random):
    fit = fitter(f"y ~ x + f{random}", DATA, cluster="g")
    for table in (fit.anova(), fit.anova(3), fit.drop1(), fit.wald_test("f")):
        assert table.loc["f", "statistic"] == pytest.approx(fit.tvalues["f[T.b]"] ** 2)
        assert "Wald tests, cluster covariance" in str(table)
    nominal = fit.update(nominal="f").wald_test("1|2.f[T.b] = 2|3.f[T.b] = 3|4.f[T.b]")
    for found, expected in [
        (fit.add1("x:f").loc["x:f"], fit.update(". ~ . + x:f").tvalues["x:f[T.b]"] ** 2),
        (fit.scale_test().loc["x"], fit.update(scale="x").tvalues["scale.x"] ** 2),
        (fit.nominal_test().loc["f"], nominal["statistic"].item()),
    ]:
        assert found["statistic"] == pytest.approx(expected, rel=1e-3)
    latent = fit.predict_ci({"x": [1], "f": ["a"]}, "latent", random="zero")
    assert latent["std_error"].item() == pytest.approx(fit.bse["x"])


@pytest.mark.parametrize(
    "call",
    [
        lambda fit: fit.anode(),
        lambda fit: fit.anova(test="LR"),
        lambda fit: fit.drop1("LR"),
        lambda fit: fit.nominal_test("LR"),
        lambda fit: fit.step(),
        lambda fit: fit.profile(),
        lambda fit: fit.conf_int(method="profile"),
    ],
)
def test_likelihood_methods_are_refused_with_the_reason(call):
    with pytest.raises(ClmError, match="takes the likelihood to be right"):
        call(clm("y ~ x", DATA, cov_type="robust"))


def test_a_test_needs_more_clusters_than_degrees_of_freedom():
    row = clm("Sat ~ Type", datasets.load_housing(), weights="Freq", cluster="Infl").anova().iloc[0]
    assert np.isnan(row["p_value"]) and "too few clusters" in row["note"]
