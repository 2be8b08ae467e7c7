"""clmm against R's clmm and clmm2."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests import references
from tests.references import cases, is_approximate, is_exact, numbers


def random_terms(fit, case):
    """The fit's sds and correlations, laid out like the case's."""
    table = fit.varcorr()
    assert len(table) == sum(len(term["terms"]) for term in case["random"])
    result = []
    for term in case["random"]:
        group, names = term["group"], term["terms"]
        cor = np.eye(len(names))
        for i, j in zip(*np.tril_indices(len(names), -1), strict=True):
            cor[i, j] = cor[j, i] = table[f"cor({names[j]})"].loc[group, names[i]]
        sd = [table["sd"].loc[group, name] for name in names]
        result.append(term | {"sd": sd, "cor": cor})
    return result


def assert_estimates_close(fit, case, tolerance):
    assert fit.n_params == case["n_params"]
    assert_allclose(fit.params, case["params"], rtol=0, atol=tolerance)
    assert_allclose(fit.bse, case["bse"], rtol=tolerance)
    for ours, theirs in zip(random_terms(fit, case), case["random"], strict=True):
        assert_allclose(ours["sd"], theirs["sd"], rtol=0, atol=tolerance)
        assert_allclose(ours["cor"], theirs["cor"], rtol=0, atol=tolerance)


def oracle_loglik_at_estimates(fit, case):
    return references.oracle_mixed_loglik(case, fit.params.to_numpy(), random_terms(fit, case))


@cases("mixed", where=is_exact)
def test_fit_equals_r(case):
    fit = references.fit(case)
    assert fit.converged
    assert fit.llf == pytest.approx(case["llf"], abs=1e-3)
    assert_estimates_close(fit, case, 1e-3)
    assert fit.llf == pytest.approx(oracle_loglik_at_estimates(fit, case), abs=1e-6)


@cases("mixed", where=is_approximate)
def test_fit_is_at_least_as_good_as_rs_approximate_one(case):
    fit = references.fit(case)
    at_rs_estimates = references.oracle_mixed_loglik(case, case["params"], case["random"])
    assert fit.converged
    assert fit.llf == pytest.approx(oracle_loglik_at_estimates(fit, case), abs=1e-6)
    assert fit.llf >= max(case["llf"], at_rs_estimates) - 1e-6
    assert_estimates_close(fit, case, 1e-2)


@cases("mixed", where=lambda case: "ranef" in case and is_exact(case))
def test_conditional_modes(case):
    table = references.fit(case).ranef()
    table = table.astype({"level": str}).set_index(["group", "level", "term"])
    assert len(table) == sum(np.size(term["estimate"]) for term in case["ranef"])
    for term in case["ranef"]:
        keys = [(term["group"], level, name) for level in term["levels"] for name in term["terms"]]
        rows = table.loc[keys]
        sds = np.sqrt(numbers(term["cond_var"]))
        assert_allclose(rows["estimate"], np.ravel(term["estimate"]), rtol=0, atol=1e-3)
        assert_allclose(rows["std_error"], sds.ravel(), rtol=0, atol=1e-3)
