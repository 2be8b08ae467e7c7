"""A model that is too large is refused before its arrays are allocated."""

import importlib
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import clmpy
from clmpy import ClmError, Control, clm, clmm

N = 40_000


@pytest.fixture(scope="module")
def data():
    random, rows = np.random.default_rng(0), np.arange(N)
    frame = pd.DataFrame(
        {
            "y": random.integers(0, 3, N),
            "x": random.normal(size=N),
            "id": rows,
            "pair": rows // 2,
            "next": np.roll(rows // 2, 1),  # links each pair to the next
            "hundred": rows % 100,
            "judge": rows // 400,
        }
    )
    clmm("y ~ x + (1 | hundred)", frame[:500])  # compile outside the measurement
    return frame


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ C(id)", {}, "like an ID.* 13 GB"),
        ("y ~ C(pair)", {}, r"'C\(pair\)'.* 19,999 columns.* 16 GB"),
        ("y ~ C(hundred) * C(judge)", {}, "9,999 columns.* GB"),
        ("y ~ x", {"scale": "C(pair)"}, "19,999 columns.* GB"),
        ("y ~ x", {"nominal": "C(pair)"}, "19,999 columns.* GB"),
        ("y ~ (C(pair) | judge)", {}, "19,999 columns.* GB"),
        ("y ~ bs(x, df=100000)", {}, "100,000 columns.* GB"),
        ("y ~ poly(x, 5000)", {}, "5,000 columns.* GB"),
        ("x ~ (1 | judge)", {"nominal": "y"}, "40,000 response levels.* GB"),
        ("x ~ 1", {"nominal": "y"}, "40,000 response levels.* GB"),
        (
            "y ~ (1 | pair) + (1 | next)",
            {"control": Control(solver="exact")},
            "20,000 random effects.* GB",
        ),
        ("y ~ (1 | judge)", {"nAGQ": 1000}, "1,000 nodes.* MB"),
        ("y ~ (x + id | judge)", {"nAGQ": 100}, "1,000,000 nodes.* MB"),
    ],
)
def test_large_models_are_refused_with_the_memory_they_need(data, formula, options, message):
    tracemalloc.start()
    try:
        with pytest.raises(ClmError, match=message):
            (clmm if "|" in formula else clm)(formula, data, **options)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50e6


FORMULAS = {
    "longer than 200,000 characters": "x + " * 60_000 + "x",
    "more than 5,000 terms": "*".join(f"x{k}" for k in range(40)),
    "nested more than 50 deep": "(" * 2000 + "x" + ")" * 2000,
    "at most 12 factors": ":".join(f"C(hundred + {k})" for k in range(13)),
    "cannot be computed": "I(" + "x + " * 10_000 + "x)",
}


@pytest.mark.parametrize("message", FORMULAS)
def test_large_formulas_are_refused(data, message):
    with pytest.raises(ClmError, match=message):
        clm(f"y ~ {FORMULAS[message]}", data[:200])


def test_a_thousand_terms_are_within_the_limits():
    random = np.random.default_rng(0)
    wide = pd.DataFrame(random.normal(size=(3000, 1000))).add_prefix("x")
    fit = clm("y ~ " + " + ".join(wide.columns), wide.assign(y=random.integers(0, 4, 3000)))
    assert fit.converged
    assert fit.n_params == 1003


def test_the_manual_states_the_limits_in_the_source():
    page = (Path(__file__).parents[1] / "docs" / "limits.md").read_text(encoding="utf-8")
    rows = re.findall(r"\| ([\d,]+)( GB)? \|.*`([\w.]+)\.(MAX_\w+)` \|", page)
    assert len(rows) == page.count("MAX_") > 10
    for stated, gigabytes, module, name in rows:
        actual = getattr(importlib.import_module(f"clmpy.{module}"), name)
        assert actual == int(stated.replace(",", "")) * (1e9 if gigabytes else 1), name


def ranked(n, **options):
    """Fit a response with a level for each row."""
    rng = np.random.default_rng(0)
    f = np.arange(n) % 2
    y = (f + rng.normal(size=n)).argsort().argsort()
    return clm("y ~ f", {"y": y, "f": f}, link="probit", **options)


@pytest.mark.parametrize(
    ("n", "call", "advice"),
    [
        (300, lambda fit: fit.nominal_test(), "fewer levels"),
        (300, lambda fit: fit.profile(), "params="),
        (300, lambda fit: fit.slice(), "params="),
        (300, lambda fit: fit.conf_int(method="profile"), "params="),
        (300, lambda fit: clmpy.bayes.posterior(fit), "Round the response"),
        (300, lambda fit: clmpy.bayes.inclusion(fit), "Round the response"),
        (300, lambda _: clmpy.sensory.degree_of_difference([1] * 300, [2] * 300), "Merge"),
        (3000, lambda fit: clmpy.sensory.a_not_a(fit), "Round the response"),
    ],
)
def test_methods_that_visit_each_threshold_refuse_many_levels(n, call, advice):
    with pytest.raises(ClmError, match=advice):
        call(ranked(n))


def test_a_nominal_effect_needs_observations_for_its_parameters():
    row = ranked(100).nominal_test().loc["f"]
    assert np.isnan(row["p_value"]) and "too few for 198" in row["note"]


def test_many_levels_with_weights_are_simulated_without_a_table_of_probabilities():
    n = 6000
    fit = ranked(n, weights=np.arange(n) % 3 + 1)
    tracemalloc.start()
    simulated = fit.simulate(1, seed=0)[0].astype(int)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(simulated) == 2 * n and peak < 50e6
    means = simulated.groupby(simulated.index % 2).mean()
    expected = fit.predict({"f": [0, 1]}, which="mean")
    assert means.tolist() == pytest.approx(expected.tolist(), abs=80)  # four standard errors


@pytest.mark.parametrize(("n", "kind"), [(200, "parametric"), (5100, "case")])
def test_a_continuous_response_keeps_the_resamples_that_lack_its_extremes(n, kind):
    fit = ranked(n)
    result = fit.bootstrap(40, kind=kind, seed=0)
    assert result.n_failed == 0
    assert result.bse["f"] == pytest.approx(fit.bse["f"], rel=0.35)  # three standard errors
    limits = result.conf_int().loc[fit.thresholds.index]
    assert (limits.iloc[0, 0], limits.iloc[-1, 1]) == (-np.inf, np.inf)
    assert np.isfinite(limits.iloc[n // 2]).all()


def test_the_nominal_test_of_a_mixed_fit_takes_fewer_levels():
    rng, g = np.random.default_rng(0), np.arange(600) % 20
    x = rng.normal(size=600)
    y = (x + rng.normal(size=20)[g] + rng.logistic(size=600)).argsort().argsort() // 10
    with pytest.raises(ClmError, match="60 levels; the limit is 50"):
        clmm("y ~ x + (1 | g)", {"y": y, "x": x, "g": g}).nominal_test()
