"""Expectation propagation against other integrals, and the default choice of a rule."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

from clmpy import ClmError, ClmWarning, anova, clm, clmm, datasets
from clmpy.fitting.integration import laplace_error
from clmpy.mixed import propagation
from clmpy.mixed.grouping import Grouping
from clmpy.mixed.marginal import MarginalLikelihood
from clmpy.mixed.rules import AdaptiveQuadrature, ExpectationPropagation, Laplace
from tests import oracles
from tests.core.problems import LINKS, problem
from tests.core.test_marginal_likelihood import STRUCTURES

NESTED, CROSSED = "y ~ x + (1 | g)", "y ~ x + (1 | g) + (1 | h)"
RARE = 4.4  # a lowest cut-point that leaves about 9% of the responses above it


def ratings(groups, size, raters=0, sd=2.0, lowest=-1.0, seed=0):
    """Groups of `size` rows, each from another of the raters."""
    rng = np.random.default_rng(seed)
    g = np.arange(groups).repeat(size)
    h = np.argsort(rng.random((groups, max(raters, size))))[:, :size].ravel()
    x = rng.normal(size=g.size)
    latent = 0.8 * x + rng.normal(0, sd, groups)[g] + rng.logistic(size=g.size)
    latent += rng.normal(0, 0.9, raters)[h] if raters else 0
    return pd.DataFrame({"x": x, "g": g, "h": h, "y": np.digitize(latent - lowest, [0, 1.3, 2.5])})


def likelihood(model, rows, rule):
    return MarginalLikelihood(model, rows, Grouping.of(rows.groups, model.widths), rule)


def distance(fit, reference):
    """The largest difference between two fits' estimates, in the second's standard errors."""
    ours, theirs = fit.tidy(), reference.tidy()
    return ((ours["estimate"] - theirs["estimate"]) / theirs["std_error"]).abs().max()


class TestGradient:
    @staticmethod
    def check(model, rows, x):
        objective = likelihood(model, rows, ExpectationPropagation())
        for _ in range(3):  # each evaluation refines the sites
            gradient = objective(x).gradient
        numerical = oracles.gradient(lambda x: objective(x).value, x, 1e-5)
        assert_allclose(gradient, numerical, atol=2e-7)

    @pytest.mark.parametrize("structure", STRUCTURES)
    def test_each_structure(self, structure):
        self.check(*problem(**STRUCTURES[structure]))

    @pytest.mark.parametrize("link", LINKS)
    def test_each_link_with_guessing_scale_and_nominal_effects(self, link):
        self.check(*problem(link, "equidistant", guessing=None, **STRUCTURES["crossed"]))


@pytest.mark.parametrize("link", ["logit", "probit"])
@pytest.mark.parametrize("structure", ["intercept", "slope", "three levels", "nested slopes"])
def test_the_uncorrected_value_is_far_closer_to_quadrature_than_laplaces(structure, link):
    model, rows, x = problem(link, **STRUCTURES[structure])
    rules = AdaptiveQuadrature(9), ExpectationPropagation(sweeps=40), Laplace()
    exact, ours, laplace = (likelihood(model, rows, rule)(x).value for rule in rules)
    assert abs(ours - exact) < min(0.01, 0.35 * abs(laplace - exact))


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("structure", ["intercept", "nested"])
def test_the_correction_leaves_only_the_error_of_quadrature(structure, link):
    model, rows, x = problem(link, **STRUCTURES[structure])
    rules = AdaptiveQuadrature(31), ExpectationPropagation()
    exact, ours = (likelihood(model, rows, rule)(x).value for rule in rules)
    assert ours == pytest.approx(exact, abs=0.01 if link == "cauchit" else 1e-3)


def test_weights_count_repeated_rows():
    model, rows, x = problem(**STRUCTURES["crossed slopes"])
    counts = np.arange(len(rows)) % 3 + 1
    weighted = replace(rows, weights=counts.astype(float))
    repeated = replace(rows, weights=np.ones(len(rows))).take(np.arange(len(rows)).repeat(counts))
    one, other = (likelihood(model, r, ExpectationPropagation())(x) for r in (weighted, repeated))
    assert one.value == pytest.approx(other.value, abs=1e-7)
    assert_allclose(one.gradient, other.gradient, atol=1e-3)


@pytest.mark.parametrize(
    ("formula", "data", "most"),
    [
        (NESTED, ratings(300, 2), 0.25),
        (NESTED, ratings(300, 4, sd=2.5, lowest=RARE), 0.5),
        (
            "y ~ x + (1 | g) + (0 + x | g) + (1 | school)",
            ratings(60, 4).eval("school = g // 5"),
            0.25,
        ),
    ],
    ids=["pairs", "rare", "three effects"],
)
def test_estimates_agree_with_quadrature(formula, data, most):
    fit, exact = (
        clmm(formula, data, nAGQ="ep"),
        clmm(formula, data, nAGQ=21 if formula == NESTED else 9),
    )
    assert fit.converged and fit.nAGQ == "ep" and distance(fit, exact) < most
    assert_allclose(fit.bse, exact.bse, rtol=0.02)


def importance_sampled(data, fit, draws=300):
    """The crossed logit likelihood: raters' effects by importance sampling, groups' on a grid."""
    g, h, y, x = (data[name].to_numpy() for name in "ghyx")
    nodes, log_weights = np.linspace(-5, 5, 25), -(np.linspace(-5, 5, 25) ** 2) / 2
    log_weights -= special.logsumexp(log_weights)
    raters = fit.ranef().query("group == 'h'")
    z = np.random.default_rng(1).standard_normal((draws // 2, len(raters)))
    z, spread = np.vstack([z, -z]), 1.15 * raters["std_error"].to_numpy()
    effects = raters["estimate"].to_numpy() + spread * z
    log_proposal = -(z**2 / 2 + np.log(spread)).sum(axis=1)

    def loglik(p):
        cuts = np.r_[-np.inf, p[:3], np.inf]
        location = (p[3] * x + effects[:, h])[:, :, None] + p[4] * nodes
        rows = special.expit(cuts[y + 1, None] - location) - special.expit(cuts[y, None] - location)
        groups = rows.reshape(draws, g.max() + 1, -1, nodes.size).prod(axis=2) @ np.exp(log_weights)
        prior = -((effects / p[5]) ** 2 / 2 + np.log(p[5])).sum(axis=1)
        return special.logsumexp(np.log(groups).sum(axis=1) + prior - log_proposal) - np.log(draws)

    return loglik


@pytest.mark.parametrize(
    ("data", "most"),
    [(ratings(150, 2, raters=5), 0.25), (ratings(120, 4, raters=6, sd=2.5, lowest=RARE), 0.5)],
    ids=["pairs", "rare"],
)
def test_crossed_estimates_agree_with_importance_sampling(data, most):
    fit = clmm(CROSSED, data)
    table, loglik = fit.tidy(), importance_sampled(data, fit)
    estimate, error = table["estimate"].to_numpy(), table["std_error"].to_numpy()
    best = optimize.minimize(lambda u: -loglik(estimate + error * u / 4), 0 * error, tol=0.01)
    assert fit.nAGQ == "ep" and np.abs(best.x / 4).max() < most
    assert fit.llf == pytest.approx(loglik(estimate), abs=0.2)
    assert distance(clmm(CROSSED, data, nAGQ=1), fit) > most


class TestDefault:
    def test_the_wine_fit_is_rs(self):
        wine, formula = datasets.load_wine(), "rating ~ temp + contact + (1 | judge)"
        fit, laplace = clmm(formula, wine), clmm(formula, wine, nAGQ=1, small_sample=False)
        assert fit.nAGQ == 1 and fit.llf == laplace.llf
        assert fit.params.equals(laplace.params) and fit.bse.equals(laplace.bse)
        assert fit.drop1()["statistic"].equals(laplace.drop1()["statistic"])

    def test_pairs_get_quadrature(self):
        data = ratings(300, 2)
        fit, exact = clmm(NESTED, data), clmm(NESTED, data, nAGQ=41)
        assert fit.nAGQ > 1 and fit.llf == pytest.approx(exact.llf, abs=3e-3)
        assert distance(fit, exact) < 0.01
        assert "adaptive Gauss-Hermite" in str(fit.summary())

    @pytest.mark.parametrize(
        ("formula", "data"),
        [(NESTED, ratings(200, 5, sd=1)), (CROSSED, ratings(200, 5, raters=12, sd=1))],
        ids=["nested", "crossed"],
    )
    def test_the_check_predicts_the_move(self, formula, data):
        laplace = clmm(formula, data, nAGQ=1)
        moved = distance(clmm(formula, data, nAGQ="auto"), laplace)
        assert laplace_error(laplace._analysis.fit) == pytest.approx(moved, rel=0.15)

    def test_five_effects_on_a_row(self):
        data = ratings(80, 8).assign(**{f"z{k}": np.cos(k * np.arange(640)) for k in (1, 2, 3)})
        assert clmm("y ~ x + (x + z1 + z2 + z3 || g)", data, nAGQ="auto").nAGQ == "ep"

    def test_anova_brings_chosen_rules_together(self):
        data = ratings(300, 2, raters=10)
        nested, crossed = clmm(NESTED, data), clmm(CROSSED, data)
        table = anova(clm("y ~ x", data), nested, crossed)
        assert (nested.nAGQ > 1, crossed.nAGQ) == (True, "ep")
        assert "expectation propagation" in str(table)
        assert table["statistic"][2] == pytest.approx(2 * (crossed.llf - nested.llf), abs=0.01)
        assert anova(nested, clmm(CROSSED, data, nAGQ=1))["llf"][0] == pytest.approx(
            clmm(NESTED, data, nAGQ=1).llf
        )
        with pytest.raises(ClmError, match="different integration rules"):
            anova(clmm(NESTED, data, nAGQ=7), clmm(CROSSED, data, nAGQ=1))

    def test_a_variance_of_zero_inside_small_groups_changes_nothing(self):
        data = ratings(150, 4, raters=10, sd=2.5, lowest=RARE, seed=2).eval("half = 2 * g + h % 2")
        fit = clmm(CROSSED, data)
        table = anova(fit, fit.update(". ~ . + (1 | half)", data))
        assert table["llf"][1] > table["llf"][0] - 0.05


def test_everything_after_the_fit_works():
    data = ratings(150, 2, raters=6)
    fit = clmm(CROSSED, data, scale="x")
    assert fit.nAGQ == "ep" and pickle.loads(pickle.dumps(fit)).pvalues.equals(fit.pvalues)
    wald, profile = (fit.conf_int(method=m, params="x").iloc[0] for m in ("wald", "profile"))
    assert_allclose(profile, wald, atol=0.4 * fit.bse["x"])
    reduced = clmm("y ~ (1 | g) + (1 | h)", data, scale="x", nAGQ="ep")
    assert fit.drop1()["statistic"]["x"] == pytest.approx(2 * (fit.llf - reduced.llf), abs=1e-3)
    assert fit.ranef()["std_error"].gt(0).all()
    assert_allclose(fit.predict().sum(axis=1), 1)
    assert fit.predict_ci(data[:3]).eval("lower < estimate < upper").all()


def test_a_last_iterate_is_never_a_fit(monkeypatch):
    monkeypatch.setattr(propagation, "_MAX_SWEEPS", 2)
    data = ratings(150, 2, raters=6)
    with pytest.raises(ClmError, match="did not converge"):
        clmm(CROSSED, data, nAGQ="ep")
    with pytest.warns(ClmWarning, match="estimates are Laplace's"):
        assert clmm(CROSSED, data).nAGQ == 1
