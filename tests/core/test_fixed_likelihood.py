from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clmpy.likelihood import bounds, fixed
from clmpy.likelihood.conditional import Conditional
from clmpy.likelihood.fixed import FixedLikelihood
from clmpy.numerics import information
from tests import oracles
from tests.core.problems import LINKS, as_oracle, problem

CASES = [
    *({"link": link} for link in LINKS),
    *({"threshold": name} for name in ("equidistant", "symmetric", "symmetric2")),
    {"guessing": 0.1},
    {"guessing": None},
    {"guessing": None, "link": "t"},
    {"guessing": None, "full": False},
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_value_gradient_and_information(case):
    model, rows, x = problem(**case)
    objective = FixedLikelihood(model, rows)
    point = objective(x, information=True)
    assert_allclose(point.value, oracles.loglik(*as_oracle(model, rows, x)), rtol=1e-12)
    assert_allclose(point.gradient, oracles.gradient(lambda x: objective(x).value, x), atol=1e-7)
    hessian = oracles.gradient(lambda x: objective(x).gradient, x)
    assert_allclose(point.information, -hessian, atol=1e-6)


def test_batches_and_threads_change_nothing(monkeypatch):
    model, rows, x = problem()
    whole = FixedLikelihood(model, rows)(x, information=True)
    monkeypatch.setattr(fixed, "BATCH_ROWS", 11)
    one, three = (FixedLikelihood(model, rows, threads)(x, True) for threads in (1, 3))
    assert one.value == three.value
    assert (one.information == three.information).all()
    assert_allclose(one.information, whole.information, rtol=1e-12, atol=1e-12)


def test_crossed_thresholds_are_impossible():
    model, rows, x = problem()
    x[1] = x[2] + 1
    assert FixedLikelihood(model, rows)(x).value == -np.inf


def test_gradient_by_group_is_each_groups_own_gradient():
    model, rows, x = problem(link="t", threshold="symmetric", guessing=None)
    group = np.arange(len(rows), dtype=np.int32) % 3
    slopes = Conditional.at(model, rows, x).row_gradient()
    found = bounds.gradient_by_group(model, rows, slopes, group, 3, np.ones(len(rows)))
    for g in range(3):
        alone = FixedLikelihood(model, rows.take(np.flatnonzero(group == g)))
        assert_allclose(found[g], alone(x).gradient, atol=1e-10)


def test_banded_information_acts_like_the_dense_one(monkeypatch):
    model, rows, x = problem(full=False)
    rows = replace(rows, scale=rows.location[:1])
    model, x = replace(model, n_scale=1), np.append(x, 0.0)
    full = FixedLikelihood(model, rows)(x, True).information
    monkeypatch.setattr("clmpy.likelihood.model.BANDED_FROM", 1)
    banded = FixedLikelihood(replace(model), rows)(x, True).information
    assert isinstance(banded, information.Bordered)
    assert_allclose(information.dense(banded), full)
    assert_allclose(information.newton_step(banded, x)[0], np.linalg.solve(full, x))
    covariance = information.invert(banded)
    assert_allclose(covariance.times(np.eye(x.size)), np.linalg.inv(full), atol=1e-12)
    assert_allclose(covariance.variances(), np.linalg.inv(full).diagonal())
