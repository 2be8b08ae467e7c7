"""Mixed fits of a continuous response, against the full Hessian and the true parameters."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from clmpy import ConvergenceWarning, anova, clmm
from clmpy.numerics.information import Bordered, Tridiagonal, dense, invert, newton_step


def measurements(n, groups, sd=1.0, extras=1.0, seed=0):
    """`z` varies between the groups `g`, which are crossed with `h`, and hold the nested `k`."""
    rng = np.random.default_rng(seed)
    g, h, k = (rng.integers(count, size=n) for count in (groups, 12, 3))
    x, w = rng.normal(size=(2, n))
    z, intercept, slope = rng.normal(size=(3, groups))[:, g]
    extra = 0.5 * rng.normal(size=12)[h] + 0.6 * slope * x
    y = x + 0.5 * z + sd * intercept + extras * extra + rng.logistic(size=n)
    return pd.DataFrame({"y": y, "x": x, "z": z, "w": w, "g": g, "h": h, "k": k})


@pytest.mark.parametrize(
    ("random", "groups", "sd", "options"),
    [
        ("(1 | g)", 6, 1, {}),
        ("(1 | g)", 20, 8, {}),
        ("(1 | g)", 10, 50, {"nAGQ": 1}),
        ("(1 | g)", 100, 2, {}),
        ("(1 | k)", 20, 0, {}),
        ("(1 + x | g)", 20, 1, {}),
        ("(1 | g) + (1 | h)", 20, 1, {}),
        ("(1 | g) + (1 | h)", 20, 1, {"nAGQ": "ep"}),
        ("(1 | g/k)", 20, 1, {"nAGQ": 5}),
        ("(1 | g)", 20, 1, {"nAGQ": -15}),
        ("(1 | g)", 20, 1, {"scale": "~ w", "link": "probit"}),
        ("(1 | g)", 20, 1, {"link": "cauchit"}),
        ("(1 | g)", 20, 1, {"cov_type": "robust"}),
    ],
)
def test_agrees_with_the_full_hessian(monkeypatch, random, groups, sd, options):
    data = measurements(200, groups, sd)

    def results():
        result = clmm(f"y ~ x + z + {random}", data, **options)
        return result, result.tidy(), result.predict_ci(data[:3], "cumprob", random="conditional")

    banded, found, predicted = results()
    monkeypatch.setattr("clmpy.likelihood.model.BANDED_FROM", 1000)
    full, expected, wanted = results()
    assert banded._analysis.fit.model.banded and not full._analysis.fit.model.banded
    assert banded.converged and banded.nAGQ == full.nAGQ
    assert banded.llf == pytest.approx(full.llf, abs=1e-7)
    assert_allclose(found["estimate"], expected["estimate"], rtol=1e-5, atol=1e-5)
    assert_allclose(found["std_error"][:199], expected["std_error"][:199], rtol=2e-3)
    assert_allclose(found["std_error"][199:], expected["std_error"][199:], rtol=2e-4)
    assert_allclose(found["inflation"], expected["inflation"], rtol=2e-3)
    assert_allclose(found["den_df"][199:], expected["den_df"][199:], rtol=2e-3)
    widths = [(table["upper"] - table["lower"])[:201] for table in (found, expected)]
    assert_allclose(*widths, rtol=1e-2)
    assert_allclose(predicted["std_error"], wanted["std_error"], rtol=1.5e-2, atol=1e-12)
    assert_allclose(predicted["upper"], wanted["upper"], atol=5e-3)


def test_tests_and_profiles_agree_with_the_full_hessian(monkeypatch):
    data = measurements(160, 10)

    def results():
        result = clmm("y ~ x + z + (1 | g)", data)
        limits = result.conf_int(method="profile", params=list(result.tidy().index[[80, -2, -1]]))
        return np.concatenate([limits.to_numpy().ravel(), np.log(result.drop1()["p_value"][-2:])])

    found = results()
    monkeypatch.setattr("clmpy.likelihood.model.BANDED_FROM", 1000)
    assert_allclose(found, results(), rtol=2e-3, atol=2e-3)


def test_recovers_the_truth_in_linear_memory():
    data = measurements(20_000, 1_000, extras=0)
    clmm("y ~ x + z + (1 | g)", data[:300]).summary()  # compiling takes memory too
    tracemalloc.start()
    try:
        result = clmm("y ~ x + z + (1 | g)", data)
        table = result.tidy()
        result.predict_ci(data[:2], "mean", random="conditional")
        anova(result, clmm("y ~ x + (1 | g)", data))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 20_000 * 1_000  # one array of levels × groups
    ordered = np.sort(data["y"])  # the latent values are the responses
    truth = np.r_[(ordered[1:] + ordered[:-1]) / 2, 1, 0.5, 1]
    errors = np.abs(table["estimate"] - truth) / table["std_error"]
    assert result.converged and errors[-3:].max() < 3 and errors[100:-100].max() < 4


def test_a_response_that_is_constant_within_groups_diverges():
    data = measurements(600, 200)
    with pytest.warns(ConvergenceWarning):
        result = clmm("y ~ x + (1 | g)", data.assign(y=data["z"]), nAGQ=1)
    assert not result.converged


def test_information_with_a_basis_against_dense_algebra():
    """The information is exact wherever it differs from the band only along the basis."""
    rng = np.random.default_rng(0)
    band = Tridiagonal(rng.uniform(5, 6, 9), rng.normal(size=8))
    basis, edge, gradient = rng.normal(size=(9, 3)), rng.normal(size=(9, 2)), rng.normal(size=11)
    absorbed = band.dense() @ basis @ rng.normal(size=3) / 100
    absorbed = np.outer(absorbed, band.dense() @ basis[:, 0]) / 10
    matrix = np.block([[band.dense() - absorbed - absorbed.T, edge], [edge.T, 9 * np.eye(2)]])
    directions = np.block([[basis, np.zeros((9, 2))], [np.zeros((2, 3)), np.eye(2)]])
    columns = matrix @ directions
    information = Bordered(band, columns[:9], directions.T @ columns, basis)
    covariance, inverse = invert(information), np.linalg.inv(matrix)
    assert_allclose(dense(information), matrix, atol=1e-12)
    assert_allclose(newton_step(information, gradient)[0], inverse @ gradient)
    assert_allclose(covariance.times(np.eye(11)), inverse, atol=1e-12)
    assert_allclose(covariance.variances(), inverse.diagonal())
