"""clm against R's ordinal."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests import oracles, references
from tests.references import cases, is_approximate, is_exact, numbers


@cases("fixed", where=is_exact)
def test_fit_equals_r(case):
    fit = references.fit(case)
    assert fit.converged
    assert fit.llf == pytest.approx(case["llf"], abs=1e-6)
    assert_allclose(fit.params, numbers(case["params"]), rtol=0, atol=1e-6)
    assert_allclose(fit.bse, numbers(case["bse"]), rtol=1e-5)
    assert fit.n_params == case["n_params"]
    assert fit.nobs == pytest.approx(case["nobs"])
    deviance = -2 * case["llf"]
    assert fit.aic == pytest.approx(deviance + 2 * case["n_params"], abs=1e-5)
    assert fit.bic == pytest.approx(deviance + np.log(case["nobs"]) * case["n_params"], abs=1e-5)


@cases("fixed", where=is_approximate)
def test_fit_is_at_least_as_good_as_rs_approximate_one(case):
    fit = references.fit(case)
    model = references.oracle_model(case)
    assert fit.converged
    assert fit.llf == pytest.approx(oracles.loglik(model, fit.params.to_numpy()), abs=1e-6)
    assert fit.llf >= max(case["llf"], oracles.loglik(model, numbers(case["params"]))) - 1e-8
    assert_allclose(fit.params, numbers(case["params"]), rtol=0, atol=1e-3)
    assert_allclose(fit.bse, numbers(case["bse"]), rtol=1e-3)
    assert fit.n_params == case["n_params"]


@cases("fixed", where=lambda case: "link" not in case["kwargs"] or "probit" in case["id"])
def test_names_and_designs(case):
    fit = references.fit(case)
    design, model = case["design"], references.oracle_model(case)
    assert [str(level) for level in fit.levels] == design["levels"]
    assert fit.params.index.is_unique
    slopes = design["location"] + [f"scale.{name}" for name in design["scale"]]
    assert list(fit.params.index[len(fit.params) - len(slopes) :]) == slopes

    # The rows that a fit keeps are another test's concern.
    if (model.weights > 0).all():
        matrices = fit.model_matrices()
        for part in ("location", "scale", "nominal"):
            assert list(matrices[part].columns) == design[part]
            if design[part]:
                assert_array_equal(matrices[part].to_numpy(), getattr(model, part))


@cases("fixed", where=lambda case: "predictions" in case)
def test_predicted_probabilities(case):
    expected = case["predictions"]
    newdata = references.data(case["dataset"]).iloc[expected["rows"]]
    predicted = references.fit(case).predict(newdata.drop(columns=case["design"]["response"]))
    assert list(predicted.index) == expected["rows"]
    assert_allclose(predicted, expected["prob"], rtol=0, atol=1e-6)
