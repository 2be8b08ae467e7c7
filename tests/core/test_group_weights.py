"""The pseudo-likelihood with a weight for each group: whole weights equal repeated groups."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clmpy import ClmError, clmm
from clmpy.fitting.estimation import estimate
from clmpy.mixed import rules


def fits(formula, nAGQ, **options):
    """Fit schools and classes with whole weights, and with each repeated that many times."""
    rng, row = np.random.default_rng(0), np.arange(240)
    data = {"school": row // 20, "room": row // 5, "x": rng.normal(size=240)}
    latent = rng.normal(size=12)[data["school"]] + rng.normal(size=48)[data["room"]]
    latent += data["x"] * rng.normal(1, 1, 48)[data["room"]] + rng.logistic(size=240)
    data["y"] = np.digitize(latent, [-1, 1])
    weights = {"school": rng.integers(0, 4, 12), "room": rng.integers(1, 4, 48)}
    if "school" not in formula:
        weights["school"][:] = 1
    weights = {name: values[data[name]] for name, values in weights.items()}
    i, a, b = np.transpose(
        [
            (i, a, b)
            for i in row
            for a in range(weights["school"][i])
            for b in range(weights["room"][i])
        ]
    )
    copies = {name: values[i] for name, values in data.items()}
    copies |= {"school": 4 * copies["school"] + a, "room": 16 * copies["room"] + 4 * a + b}

    plain = clmm(formula, data, nAGQ=1, **options)._analysis
    problem, groups = plain.fit.problem, plain.formulas.groups
    rows = replace(plain.fit.rows, group_weights=np.array([weights[g.name] for g in groups], float))
    rule = rules.rule_for(nAGQ) if isinstance(nAGQ, int) else nAGQ
    weighted = estimate(
        replace(problem.with_rows(rows), options=replace(problem.options, rule=rule))
    )
    return weighted, clmm(formula, copies, nAGQ=nAGQ, **options)._analysis.fit


@pytest.mark.parametrize("nAGQ", [1, 5, -15, None])
@pytest.mark.parametrize(
    ("terms", "options"),
    [("(1 | room)", {"scale": "x"}), ("(x | room)", {}), ("(1 | school) + (1 | room)", {})],
)
def test_whole_weights_equal_repeated_groups(terms, options, nAGQ, monkeypatch):
    monkeypatch.setattr(rules, "_CLOSED_FORM_FROM", 1)
    monkeypatch.setattr(rules, "_LOUIS_FROM", 1)
    weighted, repeated = fits(f"y ~ x + {terms}", nAGQ, **options)
    assert weighted.rule == repeated.rule
    assert weighted.loglik == pytest.approx(repeated.loglik, abs=1e-7)
    assert_allclose(weighted.estimates, repeated.estimates, atol=1e-5)
    assert_allclose(weighted.standard_errors, repeated.standard_errors, rtol=1e-3)


def test_expectation_propagation_is_refused():
    with pytest.raises(ClmError, match="takes no group weights"):
        fits("y ~ x + (1 | room)", "ep")
