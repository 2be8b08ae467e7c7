"""Tests for replicated degree-of-difference panels. All panels here are simulated."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from clmpy import ClmError, anova, clm, clmm, datasets
from clmpy.sensory import panel_tests, stuart_maxwell

FORMULA = "rating ~ pair + (1 | assessor)"


def simulated_panel(rng, d_prime=0.0, assessors=25, replicates=4):
    """Draw from the folded normal, not the CLMM, with each assessor's criteria stretched."""
    assessor = np.arange(assessors).repeat(2 * replicates)
    pair = np.tile([0, 1], assessors * replicates)
    seen = np.abs(rng.normal(d_prime * pair, np.sqrt(2)))
    criteria = np.exp(rng.normal(0, 0.6, assessors))[assessor, None] * [0.8, 1.9]
    return {
        "assessor": assessor,
        "pair": pair,
        "rating": 1 + (seen[:, None] > criteria).sum(axis=1),
    }


def rejection_rates(panels, seed, d_prime=0.0):
    """Return the share of simulated panels in which each test rejects at 5%."""
    rng = np.random.default_rng(seed)
    fits = (clmm(FORMULA, simulated_panel(rng, d_prime), link="probit") for _ in range(panels))
    p_values = pd.DataFrame([panel_tests(fit)["p_value"] for fit in fits])
    assert p_values.notna().all(axis=None)
    return (p_values < 0.05).mean()


def test_the_clmm_test_holds_its_level_on_simulated_panels():
    rates = rejection_rates(400, seed=1)
    low, high = np.divide(stats.binom.interval(0.99, 400, 0.05), 400)
    assert low <= rates["CLMM"] <= high
    assert rates["Stuart-Maxwell"] <= high


def test_pearson_matches_the_published_figure():
    counts = datasets.load_degree_of_difference()
    answers = counts.loc[counts.index.repeat(counts["count"])]
    # Pearson's test pools the assessors, so any labels for them give the same statistic.
    fit = clmm(FORMULA, answers.assign(assessor=np.arange(200) % 2), link="probit")
    test = panel_tests(fit).loc["Pearson"]
    assert (test["df"], round(test["statistic"], 2), round(test["p_value"], 3)) == (2, 6.49, 0.039)


def test_the_three_tests_match_their_definitions():
    data = pd.DataFrame(simulated_panel(np.random.default_rng(2), 1.5))
    fit = clmm(FORMULA, data, link="probit", nAGQ=7)
    found = panel_tests(fit)["statistic"]
    pooled = stats.chi2_contingency(pd.crosstab(data["pair"], data["rating"]))
    assert found["Pearson"] == pytest.approx(pooled.statistic)
    ratio = anova(fit.update(". ~ . - pair"), fit)["statistic"].iloc[1]
    assert found["CLMM"] == pytest.approx(ratio, abs=1e-6)
    by_assessor = pd.crosstab([data["assessor"], data["pair"]], data["rating"]).to_numpy()
    d = (by_assessor[::2] - by_assessor[1::2])[:, :-1]
    assert found["Stuart-Maxwell"] == pytest.approx(d.sum(0) @ np.linalg.solve(d.T @ d, d.sum(0)))
    merged = data.value_counts().reset_index()
    weighted = clmm(FORMULA, merged, link="probit", nAGQ=7, weights="count")
    np.testing.assert_allclose(panel_tests(weighted)["statistic"], found, atol=1e-6)


def test_one_replicate_gives_the_classic_test_and_lone_answers_are_left_out():
    data = pd.DataFrame(simulated_panel(np.random.default_rng(3), 1.5, 60, replicates=1))[1:]
    wide = data.pivot(index="assessor", columns="pair", values="rating")
    classic = stuart_maxwell(pd.crosstab(wide[0], wide[1]))
    test = panel_tests(clmm(FORMULA, data, link="probit")).loc["Stuart-Maxwell"]
    assert test["statistic"] == pytest.approx(classic["statistic"].item())
    assert "Left out" in test["note"]


def test_stuart_maxwell_matches_the_closed_forms():
    n = np.array([[20, 10, 5], [3, 30, 15], [0, 5, 40]])
    d, opposite = n.sum(1) - n.sum(0), ((n + n.T) / 2)[[1, 0, 0], [2, 2, 1]]
    expected = opposite @ d**2 / (2 * opposite @ np.roll(opposite, 1))
    test = stuart_maxwell(n).iloc[0]
    assert (test["df"], test["statistic"]) == (2, pytest.approx(expected))
    assert test["p_value"] == pytest.approx(stats.chi2.sf(expected, 2))
    mcnemar = stuart_maxwell([[9, 12, 0], [4, 7, 0], [0, 0, 5]]).iloc[0]
    assert (mcnemar["df"], mcnemar["statistic"]) == (1, pytest.approx((12 - 4) ** 2 / 16))
    assert stuart_maxwell(np.eye(3))["p_value"].item() == 1


def test_stuart_maxwell_matches_ratings_by_label():
    table = pd.crosstab([1, 1, 1, 2, 2], [2, 2, 3, 3, 2])
    square = [[0, 2, 1], [0, 1, 1], [0, 0, 0]]
    assert stuart_maxwell(table)["statistic"].item() == stuart_maxwell(square)["statistic"].item()


def test_refusals():
    wine = datasets.load_wine()
    for call, message in [
        (lambda: stuart_maxwell([[45, 40, 15], [36, 34, 30]]), "square"),
        (lambda: panel_tests(clm("rating ~ temp", wine)), "mixed fit"),
        (lambda: panel_tests(clmm("rating ~ temp + contact + (1 | judge)", wine)), "only fixed"),
        (lambda: panel_tests(clmm("rating ~ bottle + (1 | judge)", wine)), "two levels"),
    ]:
        with pytest.raises(ClmError, match=message):
            call()
