"""Sampled posteriors, against numerical integration and the fits' own predictions."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import special, stats

from clmpy import ClmError, ClmWarning, bayes, clm, clmm
from clmpy.bayes.sampling import import_extra
from tests.test_anchored import TWO_GROUPS, counted, simulated

RATERS = np.array([[9, 5, 1], [2, 8, 5], [5, 7, 3], [1, 4, 10], [4, 9, 2], [7, 6, 2]])


@pytest.fixture(scope="module")
def two_groups():
    fit = clm("y ~ g", counted(**TWO_GROUPS), scale="g", weights="n", link="probit")
    return fit, bayes.posterior(fit, seed=1)


@pytest.fixture(scope="module")
def hierarchical():
    data = counted(**dict(zip("abcdef", RATERS, strict=True)))
    fit = clmm("y ~ 1 + (1 | g)", data, weights="n", link="probit")
    return bayes.posterior(fit, 1500, priors={"sd": 0.5}, seed=1)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def likelihood(counts, cuts, mean, sigma):
    below = [0, *(special.ndtr((cut - mean) / sigma) for cut in cuts), 1]
    result = 1
    for k, count in enumerate(counts):
        result = result * (below[k + 1] - below[k]) ** count
    return result


def assert_moments(table, density, values):
    """Check means and sds against a density on a grid, within Monte Carlo error."""
    weights = density / density.sum()
    for name, value in values.items():
        row, mean = table.loc[name], (weights * value).sum()
        sd = np.sqrt((weights * (value - mean) ** 2).sum())
        assert abs(row["estimate"] - mean) < 4 * sd / np.sqrt(row["ess"])
        assert_allclose(row["std_error"], sd, rtol=0.08)


def test_a_small_posterior_agrees_with_numerical_integration():
    counts = [6, 9, 2, 5]
    mean, sigma, cut = np.ix_(*np.linspace([-3, 0.3, 1.5], [7, 8, 3.5], 61).T)
    density = likelihood(counts, [1.5, cut, 3.5], mean, sigma)
    density = density * stats.norm.pdf(mean, 2.5, 4) * stats.norm.pdf(cut, 2.5, 2)
    fit = clm("y ~ 1", counted(A=counts), weights="n", link="probit")
    table = bayes.posterior(fit, seed=1).summary()
    assert list(table.index) == list(fit.anchored().index)
    assert_moments(table, density, {"Intercept": mean, "sigma": sigma, "2|3": cut})


def test_a_hierarchical_posterior_agrees_with_numerical_integration(hierarchical):
    grids = np.linspace([0.5, 0.4, 0.03], [3.5, 1.4, 1.77], 30).T
    mean, sigma, sd = np.ix_(*grids)
    b = np.linspace(-5, 5, 61)[:, None, None, None]
    integrands = [
        likelihood(n, [1.5, 2.5], mean + sd * b, sigma) * stats.norm.pdf(b) for n in RATERS
    ]
    density = np.prod(np.sum(integrands, axis=1), axis=0)
    density *= stats.norm.pdf(mean, 2, 3) * stats.norm.pdf(sd, 0, 0.5)
    values = {"Intercept": mean, "sigma": sigma, "sd(Intercept|g)": sd}
    assert_moments(hierarchical.summary(), density, values)

    rater = integrands[3] / integrands[3].sum(axis=0) * density / density.sum()
    own = hierarchical.predict_hdi({"g": ["d"]}, "latent")
    assert_allclose(own["estimate"], (rater * (mean + sd * b)).sum(), atol=0.02)


def test_a_new_group_is_averaged_over(hierarchical):
    draws = hierarchical.draws()
    total = np.hypot(draws["sigma"], draws["sd(Intercept|g)"])
    table = hierarchical.predict_hdi({"g": ["new"]}, unseen="marginal")
    assert_allclose(table["estimate"][0], stats.norm.cdf(1.5, draws["Intercept"], total).mean())
    with pytest.raises(ClmError, match="has not seen"):
        hierarchical.predict_hdi({"g": ["new"]})


def test_groups_and_predictions_follow_from_the_draws(two_groups):
    fit, found = two_groups
    draws, groups = found.draws(), found.summary(by="g", versus=1)
    assert (np.diff(draws.filter(like="|")) > 0).all()
    assert groups.index.equals(fit.anchored(by="g", versus=1).index)
    mean, sigma = (
        draws["Intercept"] + draws["g[T.B]"],
        draws["sigma"] * np.exp(draws["scale.g[T.B]"]),
    )
    assert_allclose(groups.loc[("effect_size", "B vs 1"), "estimate"], ((mean - 1) / sigma).mean())

    new = pd.DataFrame({"g": ["B", None]}, ["kept", "missing"])
    table, top = found.predict_hdi(new, alpha=0.2), stats.norm.sf(4.5, mean, sigma)
    assert table[["row", "level"]].equals(fit.predict_ci(new)[["row", "level"]])
    expected = [top.mean(), top.std(ddof=1), *import_extra("arviz").hdi(top, 0.8)]
    assert_allclose(table.iloc[4, 2:].astype(float), expected)
    assert table["estimate"][5:].isna().all()


def test_arviz_takes_the_draws(two_groups):
    table, data = two_groups[1].summary().dropna(), two_groups[1].to_arviz()
    arviz = import_extra("arviz")
    theirs = arviz.summary(data, round_to="none").loc[table.index]
    ours = table[["estimate", "std_error", "ess", "r_hat"]]
    assert_allclose(ours, theirs[["mean", "sd", "ess_bulk", "r_hat"]])
    limits = [arviz.hdi(data.posterior[name].to_numpy().ravel(), 0.95) for name in table.index]
    assert_allclose(table[["lower", "upper"]], limits)
    for name in ["diverging", "energy", "lp", "tree_depth", "acceptance_rate"]:
        assert data.sample_stats[name].shape == (4, 1000)


def test_large_data_leave_little_to_the_prior():
    data = simulated(1000).assign(year=lambda d: 2000 + 10 * d["x"])
    fit = clm("y ~ year + g", data, scale="g", link="probit", guessing=0.02)
    found, table = bayes.posterior(fit, 700, 2, seed=1, anchors=(0, 100)), fit.anchored((0, 100))
    gaps = (found.summary()["estimate"] - table["estimate"]) / table["std_error"]
    assert gaps.abs().max() < 0.4
    assert_allclose(found.summary()["std_error"], table["std_error"], rtol=0.15)


def test_a_poor_run_warns_and_a_seed_repeats_it(two_groups):
    runs = []
    for _ in range(2):
        with pytest.warns(ClmWarning) as caught:
            runs.append(bayes.posterior(two_groups[0], 60, 1, seed=3, target_accept=0.2))
    assert ["diverged" in str(w.message) for w in caught] == [True, False]
    assert "have not mixed" in str(runs[0].summary())
    assert runs[0].draws().equals(runs[1].draws())


def test_plots(two_groups):
    found = two_groups[1]
    assert len(found.plot().axes) == 6
    axis = found.plot("effect_size", by="g")
    limits = found.summary(by="g").loc[("effect_size", "A - B"), ["lower", "upper"]]
    assert_allclose(axis.lines[0].get_xdata(), limits.astype(float))
    axis = found.plot_probabilities("g").axes[1]
    assert_allclose([bar.get_height() for bar in axis.patches], np.divide(TWO_GROUPS["B"], 44))
    assert_allclose(
        axis.lines[0].get_ydata(), found.predict_hdi({"g": ["B"]})["estimate"], atol=0.01
    )


def test_cut_lines_lie_where_the_mean_meets_the_cut_point():
    data = simulated(150).assign(v=np.linspace(0, 1, 150))
    found = bayes.posterior(clm("y ~ x + v", data), chains=2, seed=1)
    x, v = found.plot_cuts("x", "v").collections[0].get_paths()[1].vertices.T
    p = found.summary()["estimate"]
    assert_allclose(p["Intercept"] + p["x"] * x + p["v"] * v, p["2|3"])
    assert len(found.plot_probabilities("x").axes) == 4


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"cov_type": "robust"}, {}, "takes the likelihood to be right"),
        ({"nominal": "g"}, {}, "nominal effects"),
        ({}, {"draws": 0.5}, "whole number"),
        ({}, {"seed": "one"}, "whole number"),
        ({}, {"target_accept": 1}, "between 0 and 1"),
    ],
)
def test_refusals(options, arguments, message):
    with pytest.raises(ClmError, match=message):
        bayes.posterior(clm("y ~ x", simulated(), **options), **arguments)


def test_the_extra_is_optional(two_groups, monkeypatch):
    code = "import sys, clmpy; assert not {'clmpy.bayes', 'nutpie', 'arviz'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    monkeypatch.setitem(sys.modules, "nutpie", None)
    with pytest.raises(ImportError, match=r"pip install .*\[bayes\]"):
        bayes.posterior(two_groups[0])
