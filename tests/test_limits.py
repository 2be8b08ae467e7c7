"""A model that is too large is refused before its arrays are allocated."""

import importlib
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from clmpy import ClmError, clm, clmm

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
            "item": random.permutation(rows // 2),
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
        ("x ~ y + (1 | judge)", {}, "40,000 response levels.* GB"),
        ("x ~ 1", {"nominal": "y"}, "40,000 response levels.* GB"),
        ("y ~ (1 | pair) + (1 | item)", {}, "20,000 random effects.* GB"),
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
