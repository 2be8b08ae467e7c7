"""The oracles and R were written apart, so each vouches for the other. Neither needs clmpy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from tests import oracles, references
from tests.references import cases, is_exact, numbers


def link_of(case):
    return case["kwargs"].get("link", "logit")


def slack(case):
    """R loses up to 1 / (pi 1e5) of the outer levels' probability under cauchit."""
    return 1e-5 * case.get("nobs", 72) if link_of(case) == "cauchit" else 0


def named(*ids):
    return lambda case: case["id"] in ids


def inverse_information(model, params):
    return np.linalg.inv(-oracles.hessian(lambda x: oracles.loglik(model, x), params))


@pytest.mark.parametrize(
    ("link", "shape", "distribution"),
    [
        ("logit", None, stats.logistic()),
        ("probit", None, stats.norm()),
        ("cloglog", None, stats.gumbel_l()),
        ("loglog", None, stats.gumbel_r()),
        ("cauchit", None, stats.cauchy()),
        ("t", 1, stats.cauchy()),
        ("t", np.inf, stats.norm()),
        ("aranda-ordaz", 1, stats.logistic()),
        ("aranda-ordaz", 0, stats.gumbel_l()),
        ("log-gamma", 1, stats.gumbel_l()),
        ("log-gamma", 0, stats.norm()),
        ("log-gamma", -1, stats.gumbel_r()),
    ],
)
def test_both_tails_of_each_link(link, shape, distribution):
    t = np.array([-30, -5, -1, 0, 0.5, 5, 30])
    assert_allclose(oracles.cdf(t, link, shape), distribution.cdf(t), rtol=1e-11)
    assert_allclose(oracles.sf(t, link, shape), distribution.sf(t), rtol=1e-11)


def test_guessing_mixes_in_uniform_answers():
    plain = oracles.probabilities(oracles.Model([0], 3), [-1, 2])
    mixed = oracles.probabilities(oracles.Model([0], 3, guessing=True), [-1, 2, 0.3])
    assert_allclose(mixed, 0.7 * plain + 0.1)


@cases("fixed")
def test_fixed_loglik(case):
    value = oracles.loglik(references.oracle_model(case), numbers(case["params"]))
    assert value == pytest.approx(case["llf"], abs=1e-8 + slack(case))


@cases("fixed", where=named("wine-everything", "housing-symmetric-scale-nominal"))
def test_numerical_derivatives_give_rs_maximum_and_errors(case):
    model, params = references.oracle_model(case), numbers(case["params"])
    assert_allclose(oracles.gradient(lambda x: oracles.loglik(model, x), params), 0, atol=1e-7)
    assert_allclose(np.sqrt(np.diag(inverse_information(model, params))), case["bse"], rtol=1e-6)


@cases("fixed", where=lambda case: "predictions" in case and "scale-nominal" in case["id"])
def test_probabilities(case):
    expected = case["predictions"]
    predicted = oracles.probabilities(references.oracle_model(case), numbers(case["params"]))
    assert_allclose(predicted[expected["rows"]], expected["prob"], atol=1e-12)


@cases("mixed")
def test_mixed_loglik(case):
    value = references.oracle_mixed_loglik(case, case["params"], case["random"])
    assert value == pytest.approx(case["llf"], abs=2e-6 + slack(case))


@cases("mixed", where=lambda case: "ranef" in case and is_exact(case))
def test_conditional_modes(case):
    def in_oracle_order(key):
        tables = [numbers(term[key])[np.argsort(term["levels"])] for term in case["ranef"]]
        return np.concatenate([table.ravel() for table in tables])

    _, modes, sds = references.oracle_laplace(case, case["params"], case["random"])
    assert_allclose(modes, in_oracle_order("estimate"), atol=1e-6)
    assert_allclose(sds, np.sqrt(in_oracle_order("cond_var")), atol=1e-4)


@cases("mixed", where=named("wine-logit-scale", "wine-probit-nominal", "wine-cloglog-scale"))
def test_brute_force_integrals_equal_rs_quadrature(case):
    model, params = references.oracle_model(case), case["params"]
    judge, (sd,) = references.group_labels(case, "judge"), case["random"][0]["sd"]
    # Two effects that enter alike add their variances, so each integrator can do this model.
    twice = np.ones((len(judge), 2))
    covariance = sd**2 * np.array([[0.5, 0.1], [0.1, 0.3]])
    values = [
        oracles.integrate_scalar(model, params, judge, sd),
        oracles.integrate_pair(model, params, judge, twice, covariance, points=81),
        oracles.integrate_nested(model, params, judge, judge, 0.6 * sd, 0.8 * sd, points=81),
    ]
    assert_allclose(values, case["llf"], rtol=0, atol=1e-6)


@cases("inference", "sandwich", where=named("wine", "wine-cloglog"))
def test_sandwich_errors_have_no_small_sample_factor(case):
    model, params = references.oracle_model(case), numbers(case["params"])
    scores = oracles.gradient(lambda x: oracles.row_loglik(model, x), params)
    influence = scores @ inverse_information(model, params)
    labels = references.group_labels(case, case["cluster"])
    by_cluster = [influence[labels == label].sum(axis=0) for label in np.unique(labels)]
    assert_allclose(np.linalg.norm(influence, axis=0), case["robust_bse"], rtol=1e-6)
    assert_allclose(np.linalg.norm(by_cluster, axis=0), case["cluster_bse"], rtol=1e-6)
