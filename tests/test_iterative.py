"""The iterative solver for large crossed designs, against the exact one."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from clmpy import ClmError, ClmWarning, Control, anova, clmm
from clmpy.mixed import pattern, solver
from clmpy.mixed.cycles import Cycles
from clmpy.mixed.grouping import Grouping
from clmpy.mixed.pattern import Pattern
from clmpy.mixed.solver import solver_for

EXACT, ITERATIVE = Control(solver="exact"), Control(solver="iterative")
CROSSED = "y ~ x + (1 | user) + (1 | item)"


def ratings(design="sparse", n=6_000, users=500, items=300, sd=1.0, seed=0):
    rng = np.random.default_rng(seed)
    user, item = rng.integers(users, size=n), rng.integers(items, size=n)
    if design == "skewed":
        user, item = (
            rng.choice(k, n, p=(share := rng.lognormal(0, 1.2, k)) / share.sum())
            for k in (users, items)
        )
    elif design == "no repeats":
        user, item = np.divmod(rng.choice(users * items, n, replace=False), items)
    elif design == "repeated":
        user, item = user[: n // 6].repeat(6), item[: n // 6].repeat(6)
    elif design in ("barely connected", "disconnected"):
        own = user * 30 // users * (items // 30) + rng.integers(items // 30, size=n)
        item = np.where(rng.random(n) < 0.01 * (design != "disconnected"), item, own)
    data = pd.DataFrame({"user": user, "item": item, "brand": item // 10})
    data["day"], data["x"], data["f"] = rng.integers(40, size=n), *rng.normal(size=(2, n))
    data["f"] = data["f"] > 0
    latent = 0.5 * data["x"] + rng.logistic(size=n)
    for name, own_sd in [("user", sd), ("item", 0.8), ("brand", 0.5), ("day", 0.4)]:
        latent += rng.normal(0, own_sd, data[name].max() + 1)[data[name]]
    latent += rng.normal(0, 0.4, users)[user] * data["x"]
    return data.assign(y=np.digitize(latent, [-1.5, 0, 1.5]))


def assert_agree(found, exact):
    found, exact = found._analysis.fit, exact._analysis.fit
    assert found.converged
    assert np.nanmax(np.abs(found.estimates - exact.estimates) / exact.standard_errors) < 0.05
    assert_allclose(found.standard_errors, exact.standard_errors, rtol=0.02)
    assert found.loglik == pytest.approx(exact.loglik, abs=0.05)


def both(formula, data, **options):
    options = {"nAGQ": 1} | options
    return [clmm(formula, data, control=control, **options) for control in (ITERATIVE, EXACT)]


def solvers(groups, effects_of, seed):
    """Return the iterative and the exact solver for random loadings and weights."""
    rng, groups = np.random.default_rng(seed), np.array(groups, dtype=np.int32)
    grouping = Grouping.of(groups, [*map(len, effects_of)])
    loadings = rng.normal(0.7, 0.3, (sum(map(len, effects_of)), groups.shape[1]))
    weights = rng.uniform(0.1, 0.5, groups.shape[1])
    return [
        solver_for(
            Pattern(groups, effects_of, replace(grouping, iterative=flag)), loadings, weights
        )
        for flag in (True, False)
    ]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(1, 2), st.booleans(), st.booleans())
def test_solves_gradient_and_cycles(seed, width, nested, third):
    rng, n = np.random.default_rng(seed), 1_500
    groups = [rng.integers(150, size=n), rng.integers(90, size=n)]
    groups += [groups[1] // 6] * nested + [rng.integers(20, size=n)] * third
    effects_of = [[*range(width)], *([width + k] for k in range(len(groups) - 1))]
    found, exact = solvers(groups, effects_of, seed)
    vector = rng.normal(size=found.pattern.size)
    assert_allclose(found.solve(vector), exact.solve(vector), atol=1e-6)

    # The variances are the exact derivatives of the approximate log-determinant.
    a, w = found.loadings, found.weights
    da, dw, projected = 1e-4 * rng.random(a.shape), 1e-4 * rng.random(n), found.inverse_rows(a)
    up, down = (solver_for(found.pattern, a + s * da, w + s * dw).log_determinant for s in (1, -1))
    derivative = (projected * a).sum(axis=0) @ dw + 2 * (projected * da).sum(axis=0) @ w
    assert (up - down) / 2 == pytest.approx(derivative, rel=1e-5)

    cycles = Cycles(found)
    estimates = found.log_determinant + cycles.short() + cycles.long(range(64))
    assert estimates.mean() == pytest.approx(exact.log_determinant, abs=estimates.std() / 2 + 0.005)


@pytest.mark.parametrize("design", ["sparse", "skewed", "no repeats"])
def test_designs(design):
    assert_agree(*both(CROSSED, ratings(design)))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (CROSSED + " + (1 | brand)", {}),
        ("y ~ x + (x | user) + (1 | item)", {}),
        (CROSSED, {"scale": "f", "link": "probit"}),
        (CROSSED, {"nominal": "f"}),
        (CROSSED, {"link": "cauchit"}),
        (CROSSED, {"nAGQ": "ep"}),
    ],
)
def test_models(formula, options):
    assert_agree(*both(formula, ratings(), **options))


def test_a_continuous_response():
    data = ratings(n=3_000, users=200, items=150)
    assert_agree(*both(CROSSED, data.assign(y=data["y"] + data.index % 60 / 60)))


@pytest.mark.parametrize("design", ["sparse", "repeated"])
def test_everything_after_the_fit(design):
    data = ratings(design, n=6_000 if design == "sparse" else 24_000)
    found, exact = both(CROSSED + " + f", data)
    assert "iterative (log-likelihood ±" in str(found.summary())
    for column, tolerance in [("inflation", 1e-3), ("den_df", 0.05), ("std_error", 0.02)]:
        ours, theirs = (fit.tidy()[column].clip(upper=5_000) for fit in (found, exact))
        assert_allclose(ours, theirs, rtol=tolerance)
    assert_allclose(found.ranef()["estimate"], exact.ranef()["estimate"], atol=1e-3)
    assert_allclose(found.ranef()["std_error"], exact.ranef()["std_error"], rtol=0.02)
    new = pd.concat([data[:200], data[:200].assign(item=data["item"][200:400].to_numpy())])
    ours, theirs = (fit.predict_ci(new, which="latent") for fit in (found, exact))
    assert_allclose(ours["std_error"], theirs["std_error"], rtol=0.02)
    assert_allclose(found.drop1()["statistic"], exact.drop1()["statistic"], atol=0.1)
    smaller = clmm("y ~ x + f + (1 | user)", data, nAGQ=1)
    ours, theirs = (anova(smaller, fit)["statistic"].iloc[1] for fit in (found, exact))
    assert ours == pytest.approx(theirs, abs=0.1)
    ours, theirs = (fit.conf_int(method="profile", params=["x"]) for fit in (found, exact))
    assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.parametrize("formula", [CROSSED, "y ~ x + (x | user) + (1 | item)"])
def test_a_pair_that_meets_often_keeps_its_errors(formula):
    data = ratings()
    data.loc[:29, ["user", "item"]] = 0
    found, exact = both(formula, data)
    assert_allclose(found.ranef()["std_error"], exact.ranef()["std_error"], rtol=0.02)
    ours, theirs = (fit.predict_ci(data[:60], which="latent") for fit in (found, exact))
    assert_allclose(ours["std_error"], theirs["std_error"], rtol=0.02)


def test_the_default_corrects_laplace():
    found, exact = both(CROSSED, ratings(n=4_000, users=2_000, items=150, sd=2.5), nAGQ=None)
    assert found.nAGQ == exact.nAGQ == "ep"
    assert_agree(found, exact)


@pytest.mark.parametrize(
    ("formula", "design", "used"),
    [
        (CROSSED, "sparse", "iterative"),
        (CROSSED + " + (1 | day)", "sparse", "iterative"),
        (CROSSED, "repeated", "iterative"),
        ("y ~ x + (x | user) + (1 | item)", "repeated", "exact"),
        (CROSSED, "barely connected", "exact"),
        (CROSSED, "disconnected", "exact"),
    ],
)
def test_the_default_is_exact_where_it_must_be(formula, design, used, monkeypatch):
    monkeypatch.setattr(solver, "ITERATIVE_FROM", 250)
    data = ratings(design)
    found = clmm(formula, data, nAGQ=1)
    assert dict(found.summary().content.facts)["Solver"].startswith(used)
    assert_agree(found, clmm(formula, data, nAGQ=1, control=EXACT))


def test_an_inaccurate_iterative_fit_says_so():
    with pytest.warns(ClmWarning, match="iterative solver is inaccurate.*standard errors"):
        clmm(CROSSED, ratings("barely connected"), nAGQ=1, control=ITERATIVE)


@pytest.mark.parametrize(("control", "nAGQ"), [(ITERATIVE, 1), (EXACT, 1), (ITERATIVE, "ep")])
def test_slices_and_threads_change_nothing(control, nAGQ, monkeypatch):
    data, formula = ratings(), "y ~ x + (x | user) + (1 | item)" if nAGQ == 1 else CROSSED
    whole = clmm(formula, data, scale="f", nAGQ=nAGQ, control=control)
    monkeypatch.setattr(pattern, "LONG_BATCH", 2_000)
    monkeypatch.setattr(pattern, "BATCH_ROWS", 700)
    one, three = (
        clmm(formula, data, scale="f", nAGQ=nAGQ, control=replace(control, threads=k))
        for k in (1, 3)
    )
    assert one.llf == three.llf == pytest.approx(whole.llf, abs=1e-6)
    assert_array_equal(one.params, three.params)
    assert_array_equal(one.bse, three.bse)
    assert_allclose(one.bse, whole.bse, rtol=1e-4)


@pytest.mark.parametrize("limit", ["MAX_LOADINGS", "MAX_COUPLINGS"])
def test_limits(limit, monkeypatch):
    monkeypatch.setattr(solver, limit, 1_000)
    with pytest.raises(ClmError, match="GB; the limit on their product is 1,000"):
        clmm(CROSSED, ratings(), control=ITERATIVE)


def test_an_unknown_solver_is_refused():
    with pytest.raises(ClmError, match="solver must be"):
        Control(solver="cg")
