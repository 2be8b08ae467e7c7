from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clmpy.mixed import marginal, quadrature, rules, storage
from clmpy.mixed.grouping import Grouping
from clmpy.mixed.marginal import MarginalLikelihood
from clmpy.mixed.posterior import group_effects
from clmpy.mixed.rules import rule_for
from tests import oracles
from tests.core.problems import LINKS, as_oracle, problem

ROW = np.arange(60)
OUTER, INNER, TINY, ACROSS = ROW // 15, ROW // 5, ROW // 5 * 2 + ROW % 2, ROW % 7
NESTED = {
    "intercept": {"groups": [INNER], "widths": [(0, 1)]},
    "slope": {"groups": [INNER], "widths": [(0, 2)]},
    "independent slope": {"groups": [INNER], "widths": [(0, 1), (0, 1)]},
    "nested": {"groups": [OUTER, INNER], "widths": [(0, 1), (1, 1)]},
    "three levels": {"groups": [INNER, TINY, OUTER], "widths": [(0, 1), (1, 1), (2, 1)]},
    "nested slopes": {"groups": [OUTER, INNER], "widths": [(0, 2), (1, 1), (1, 1)]},
}
STRUCTURES = NESTED | {
    "crossed": {"groups": [ACROSS, INNER], "widths": [(0, 1), (1, 1)]},
    "crossed slopes": {"groups": [ACROSS, INNER], "widths": [(0, 2), (1, 3), (0, 1)]},
    "partly crossed": {
        "groups": [ACROSS, INNER, OUTER, ROW % 2],
        "widths": [(0, 1), (1, 2), (2, 1), (3, 2)],
    },
    "crossed within": {
        "groups": [OUTER, INNER, OUTER * 2 + ROW % 2],
        "widths": [(0, 1), (1, 1), (2, 2)],
    },
}


def likelihood(model, rows, nodes=1):
    grouping = Grouping.of(rows.groups, model.widths)
    return MarginalLikelihood(model, rows, grouping, rule_for(nodes))


def dense_laplace(model, rows, x):
    covariance = model.cov_factor(x) @ model.cov_factor(x).T
    terms = [
        (rows.groups[f], rows.effects[own].T, covariance[np.ix_(own, own)])
        for f, own in enumerate(model.effects_of)
    ]
    return oracles.laplace(*as_oracle(model, rows, x), *oracles.random_design(terms))


def exact_gradient(objective, x):
    objective(x)  # the second visit starts from the first one's modes
    return objective(x).gradient


def assert_exact_gradient(objective, x):
    exact = exact_gradient(objective, x)
    assert_allclose(exact, oracles.gradient(lambda x: objective(x).value, x, 1e-4), atol=2e-7)


@pytest.mark.parametrize("blas_advantage", [0, 1e9])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_laplace_for_each_structure(structure, blas_advantage, monkeypatch):
    monkeypatch.setattr(storage, "_BLAS_ADVANTAGE", blas_advantage)
    model, rows, x = problem(**STRUCTURES[structure])
    objective, expected = likelihood(model, rows), dense_laplace(model, rows, x)
    assert_allclose(objective(x).value, expected.loglik, atol=1e-8)
    assert_exact_gradient(objective, x)
    grouping, counts = Grouping.of(rows.groups, model.widths), list(rows.groups.max(axis=1) + 1)
    effects = group_effects(model, rows, grouping, x, counts, None)
    modes = np.concatenate([part.modes.ravel() for part in effects])
    variances = np.concatenate([np.einsum("gxx->gx", part[1]).ravel() for part in effects])
    assert_allclose(modes, expected.modes, atol=1e-8)
    assert_allclose(variances, expected.sds**2, atol=1e-8)


@pytest.mark.parametrize("nodes", [1, 4, -4])
@pytest.mark.parametrize("link", LINKS)
def test_gradient_for_each_link(link, nodes):
    model, rows, x = problem(link, "equidistant", guessing=None, **STRUCTURES["slope"])
    assert_exact_gradient(likelihood(model, rows, nodes), x)


@pytest.mark.parametrize("nodes", [2, 3, -3])
@pytest.mark.parametrize("structure", NESTED)
def test_quadrature_gradient_for_each_structure(structure, nodes):
    model, rows, x = problem(**NESTED[structure])
    assert_exact_gradient(likelihood(model, rows, nodes), x)


@pytest.mark.parametrize("link", LINKS)
def test_quadrature_equals_brute_force(link):
    model, rows, x = problem(link, **STRUCTURES["intercept"])
    exact = oracles.integrate_scalar(*as_oracle(model, rows, x), INNER, x[-1], rows.effects[0])
    assert_allclose(likelihood(model, rows, 40)(x).value, exact, atol=1e-7, rtol=0)
    assert_allclose(likelihood(model, rows, -80)(x).value, exact, atol=1e-7, rtol=0)


def test_vector_quadrature_equals_brute_force():
    model, rows, x = problem(**STRUCTURES["slope"])
    covariance = model.cov_factor(x) @ model.cov_factor(x).T
    exact = oracles.integrate_pair(*as_oracle(model, rows, x), INNER, rows.effects.T, covariance)
    assert_allclose(likelihood(model, rows, 15)(x).value, exact, atol=1e-7, rtol=0)


def test_nested_quadrature_equals_brute_force():
    model, rows, x = problem(**STRUCTURES["nested"])
    rows = replace(rows, effects=np.ones_like(rows.effects))
    exact = oracles.integrate_nested(*as_oracle(model, rows, x), OUTER, INNER, *x[-2:])
    assert_allclose(likelihood(model, rows, 15)(x).value, exact, atol=1e-7, rtol=0)


@pytest.mark.parametrize(("structure", "nodes"), [("crossed within", 1), ("nested", 3)])
def test_batches_and_slabs_change_nothing(structure, nodes, monkeypatch):
    model, rows, x = problem("t", **STRUCTURES[structure])
    whole = likelihood(model, rows, nodes)(x, information=True)
    monkeypatch.setattr(marginal, "even_slices", lambda *_: [None] * 3)
    monkeypatch.setattr(quadrature, "SLAB", 40)
    monkeypatch.setattr(quadrature, "_KEPT", 0)
    objective = likelihood(model, rows, nodes)
    parts = objective(x, information=True)
    assert len(objective.batches) == 3
    assert_allclose(parts.value, whole.value, rtol=1e-12)
    assert_allclose(parts.gradient, whole.gradient, atol=1e-6)
    assert_allclose(parts.information, whole.information, atol=1e-3)


@pytest.mark.parametrize("link", ["logit", "cloglog", "t"])
@pytest.mark.parametrize("structure", ["intercept", "nested slopes", "partly crossed"])
def test_location_block_equals_differences_of_the_gradient(structure, link, monkeypatch):
    monkeypatch.setattr(rules, "_CLOSED_FORM_FROM", 1)
    model, rows, x = problem(link, **STRUCTURES[structure])
    objective = likelihood(model, rows)
    hessian = oracles.gradient(lambda x: exact_gradient(objective, x), x)
    assert_allclose(objective.observed_information(x), -hessian, rtol=1e-4, atol=1e-3)
    place, block = model.layout.location, objective._location_information(x)
    assert_allclose(block, -hessian[place, place], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("nodes", "accepted"), [(2, False), (21, True)])
@pytest.mark.parametrize("structure", ["intercept", "slope"])
def test_louis_formula_is_used_where_the_nodes_suffice(structure, nodes, accepted, monkeypatch):
    monkeypatch.setattr(rules, "_LOUIS_FROM", 1)
    model, rows, x = problem(**STRUCTURES[structure])
    objective = likelihood(model, rows, nodes)
    hessian = oracles.gradient(lambda x: exact_gradient(objective, x), x)
    assert_allclose(objective.observed_information(x), -hessian, rtol=1e-4, atol=1e-3)
    assert (objective._location_information(x) is not None) == accepted


def test_cluster_scores_are_each_clusters_own_gradient():
    model, rows, x = problem(**STRUCTURES["nested slopes"])
    scores = likelihood(model, replace(rows, cluster=np.int32([0, 1, 1, 0])[OUTER])).scores(x)
    middle = likelihood(model, rows.take(ROW[15:45]))
    assert_allclose(scores[1], middle(x).gradient, atol=1e-6)
