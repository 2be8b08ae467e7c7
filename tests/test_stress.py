"""Problems from the stress run: the first few, and hard ones whose data are frozen.

In hard_problems.json, a fit that reaches a maximum or a supremum has its `loglik`. Any other ends
where rounding takes it, so it has a `floor`: the fit without its random or scale terms.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from benchmarks.stress.__main__ import examine
from benchmarks.stress.cases import Case, make_case
from benchmarks.stress.checks import Oracle, faults
from tests import oracles

HARD = json.loads(Path(__file__).with_name("hard_problems.json").read_text("utf-8"))


def frozen_case(problem):
    model = problem["model"]
    random = tuple((group, tuple(effects)) for group, effects in model["random"])
    terms = {"location": tuple(model["location"]), "random": random}
    return Case(pd.DataFrame(problem["data"]), **model | terms)


def check_laplace_at_reported_modes(oracle):
    """Check Laplace's formula for scalar random terms, where the oracle cannot find the modes.

    The formula is solved for the least curvature, since the value has a pole where that is zero.
    """
    fit, frame = oracle.fit, oracle.frame.assign(Intercept=1.0)
    columns, u = [], []
    for group, (effect,) in oracle.case.random:
        name = "Intercept" if effect == "1" else effect
        modes = fit.ranef().query("group == @group and term == @name").set_index("level").estimate
        sd = fit.cov_re[group].loc[name, name] ** 0.5
        columns += [(frame[group] == label) * frame[name] * sd for label in modes.index]
        u += list(modes / (sd or 1))
    a, u, params = np.column_stack(columns), np.array(u), fit.params.to_numpy()
    _, curvature = oracles._slope_and_curvature(oracle.model, params, a @ u)
    joint = oracles.row_loglik(oracle.model, params, a @ u).sum() - u @ u / 2
    least, *others = np.linalg.eigvalsh(np.eye(u.size) + a.T * curvature @ a)
    implied = np.exp(2 * (joint - fit.llf) - np.log(others).sum())
    assert implied == pytest.approx(least, rel=2e-3, abs=1e-3)


@pytest.mark.parametrize("index", range(20))
def test_the_first_problems(index):
    assert examine(make_case(1, index), None)[1] == []


@pytest.mark.filterwarnings("ignore::clmpy.ClmWarning")
@pytest.mark.parametrize("problem", HARD.values(), ids=HARD)
def test_hard_problems(problem):
    case, expected = frozen_case(problem), problem["expected"]
    fit, caught = case.fit()
    inner, oracle = fit._analysis.fit, Oracle(case, fit)
    assert inner.at_supremum == expected["at_supremum"]
    if "status" in expected:
        assert inner.status == expected["status"]
    if inner.at_supremum:
        assert fit.llf == pytest.approx(expected["loglik"], abs=1e-3)
    else:
        assert not fit.converged
        assert fit.llf >= expected["floor"]
    if np.isnan(independent := oracle.at_estimate()):
        with np.errstate(all="ignore"):
            check_laplace_at_reported_modes(oracle)
    else:
        assert fit.llf == pytest.approx(independent, abs=1e-3)
    assert list(faults(case, fit, caught, None)) == []
