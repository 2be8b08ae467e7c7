"""Tests, intervals and robust errors against R's ordinal and sandwich."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import clmpy
from tests import references
from tests.references import cases, numbers


def tolerance(case, fixed):
    return 1e-3 if "|" in case["formula"] else fixed


def assert_term_tests_equal(table, case):
    assert {"df", "statistic", "p_value", "note"} <= set(table.columns)
    assert list(table.index) == case["terms"]
    for i, term in enumerate(case["terms"]):
        row, within = table.loc[term], tolerance(case, 1e-5)
        if term in case.get("separated", []):
            assert row["note"]
            within = 1e-3
        assert row["df"] == case["df"][i]
        assert row["statistic"] == pytest.approx(case["statistic"][i], abs=within)
        assert row["p_value"] == pytest.approx(case["p_value"][i], rel=100 * within, abs=0)


@cases("inference", "drop1")
def test_drop1(case):
    assert_term_tests_equal(references.fit(case).drop1(), case)


@cases("inference", "add1")
def test_add1(case):
    extra = {"data": references.data(case["dataset"])} if case["new_columns"] else {}
    assert_term_tests_equal(references.fit(case).add1(case["scope"], **extra), case)


@cases("inference", "nominal_test")
def test_nominal_test(case):
    assert_term_tests_equal(references.fit(case).nominal_test(), case)


@cases("inference", "scale_test")
def test_scale_test(case):
    assert_term_tests_equal(references.fit(case).scale_test(), case)


@cases("inference", "type3")
def test_type_3_wald_tests_equal_rs_under_sum_coding(case):
    table = references.fit(case).anova(type=3, test="Wald")
    assert_term_tests_equal(table[~table.index.str.startswith("scale.")], case)  # R has no such row


@cases("inference", "anova")
def test_anova_of_fits(case):
    fits = [references.fit(model) for model in case["models"]]
    table = clmpy.anova(*reversed(fits))
    assert len(table) == len(fits)
    within = tolerance(case["models"][-1], 1e-5)
    # R makes no allowance for a variance's boundary.
    p_values = numbers(case["p_value"]) / (2 if case["id"] == "variance" else 1)
    tests = table.iloc[1:]
    assert list(tests["df"]) == case["df"][1:]
    assert_allclose(tests["statistic"], case["statistic"][1:], rtol=0, atol=within)
    assert_allclose(tests["p_value"], p_values[1:], rtol=100 * within)


@cases("inference", "profile")
def test_profile_limits(case):
    limits = references.fit(case).conf_int(alpha=case["alpha"], method="profile")
    for side in ("lower", "upper"):
        ours = limits.loc[case["names"], side]
        assert_allclose(ours, case[side], rtol=0, atol=tolerance(case, 1e-4))


@cases("inference", "sandwich")
def test_robust_errors(case):
    assert_allclose(references.fit(case, cov_type="robust").bse, case["robust_bse"], rtol=1e-5)


@cases("inference", "sandwich")
def test_clustered_errors(case):
    fit = references.fit(case, cluster=case["cluster"])
    assert_allclose(fit.bse, case["cluster_bse"], rtol=1e-5)


def predicted_matrices(case, which):
    """Each column of `predict_ci` as a matrix of rows by levels."""
    newdata = references.data(case["dataset"]).iloc[case["rows"]]
    table = references.fit(case).predict_ci(newdata, which=which)
    table = table.astype({"level": str}).set_index(["row", "level"])
    keys = [(row, level) for row in case["rows"] for level in case["design"]["levels"]]
    assert len(table) == len(keys)
    return {
        name: table.loc[keys, name].to_numpy(dtype=float).reshape(len(case["rows"]), -1)
        for name in ("estimate", "std_error", "lower", "upper")
    }


@cases("inference", "predict")
def test_probability_intervals(case):
    ours = predicted_matrices(case, "prob")
    for name, expected in case["prob"].items():
        assert_allclose(ours[name], expected, rtol=0, atol=1e-6, err_msg=name)


@cases("inference", "predict")
def test_cumulative_probability_intervals(case):
    ours = predicted_matrices(case, "cumprob")
    for name, expected in case["cumprob"].items():
        assert_allclose(ours[name], expected, rtol=0, atol=1e-6, err_msg=name)
    assert np.all((ours["lower"] >= 0) & (ours["lower"] <= ours["upper"]) & (ours["upper"] <= 1))


@cases("fixed", where=lambda case: "std_error" in case.get("predictions", {}))
def test_probability_errors_across_links_and_thresholds(case):
    expected = case["predictions"]
    ours = predicted_matrices(case | {"rows": expected["rows"]}, "prob")
    assert_allclose(ours["std_error"], expected["std_error"], rtol=1e-5, atol=1e-9)
