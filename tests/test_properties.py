"""Properties that hold of every fit, on generated data and models."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from clmpy import ClmWarning, clm, clmm

MIRRORS = {"logit": "logit", "probit": "probit", "cloglog": "loglog", "loglog": "cloglog"}
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
concave_links = st.sampled_from(list(MIRRORS))
structures = st.sampled_from(["flexible", "equidistant", "symmetric", "symmetric2"])
formulas = st.sampled_from(["y ~ 1", "y ~ x + arm", "y ~ x * arm", "y ~ x + (1 | g)"])


@st.composite
def frames(draw):
    """Small data in which every level is used."""
    rng = np.random.default_rng(draw(st.integers(0, 10_000)))
    n, n_levels, effect = (
        draw(st.integers(20, 60)),
        draw(st.integers(3, 6)),
        draw(st.integers(0, 2)),
    )
    row = np.arange(n)
    data = pd.DataFrame({"x": rng.normal(size=n), "arm": np.where(row % 2, "a", "b"), "g": row % 5})
    latent = effect * data["x"] + rng.normal(size=5)[data["g"]] + rng.logistic(size=n)
    return data.assign(y=1 + latent.argsort().argsort() * n_levels // n, w=rng.integers(1, 4, n))


def fit(formula, data, **options):
    with warnings.catch_warnings(action="ignore", category=ClmWarning):
        return (clmm if "|" in formula else clm)(formula, data, **options)


@quick
@given(frames(), formulas, concave_links, structures)
def test_weights_equal_repeated_rows(data, formula, link, threshold):
    weighted = fit(formula, data, weights="w", link=link, threshold=threshold)
    repeated = fit(formula, data.loc[data.index.repeat(data["w"])], link=link, threshold=threshold)
    assert weighted.converged == repeated.converged
    assert weighted.bic == pytest.approx(repeated.bic, abs=1e-6)
    assume(weighted.converged)
    assert_allclose(weighted.params, repeated.params, atol=1e-5)
    assert_allclose(weighted.bse, repeated.bse, rtol=1e-3)


@quick
@given(frames(), formulas, concave_links, structures)
def test_reversing_the_levels_mirrors_the_fit(data, formula, link, threshold):
    forward = fit(formula, data, link=link, threshold=threshold)
    levels = forward.levels[::-1]
    backward = fit(formula, data, link=MIRRORS[link], threshold=threshold, levels=levels)
    assert backward.llf == pytest.approx(forward.llf, abs=1e-6)
    assume(forward.converged)
    assert_allclose(backward.predict().iloc[:, ::-1], forward.predict(), atol=1e-5)
    assert_allclose(
        backward.thresholds["estimate"][::-1], -forward.thresholds["estimate"], atol=1e-4
    )


@quick
@given(frames(), concave_links, structures, st.sampled_from([1, 5]))
def test_zero_variance_equals_clm(data, link, threshold, nodes):
    # Groups that are copies of one another differ by less than chance would have it.
    copies = pd.concat([data.assign(g=g) for g in range(3)], ignore_index=True)
    threshold = threshold.removesuffix("2")  # there, a group effect could stand in for the centre
    plain = fit("y ~ x", copies, link=link, threshold=threshold)
    assume(plain.converged)
    mixed = fit("y ~ x + (1 | g)", copies, link=link, threshold=threshold, nAGQ=nodes)
    assert mixed.converged and mixed.varcorr()["sd"].iloc[0] == 0
    assert mixed.llf == pytest.approx(plain.llf, abs=1e-7)
    assert_allclose(mixed.params, plain.params, atol=1e-5)
    assert_allclose(mixed.bse, plain.bse, rtol=1e-3)


@quick
@given(
    frames(),
    formulas,
    st.sampled_from([*MIRRORS, "cauchit"]),
    structures,
    st.sampled_from(
        [{}, {"scale": "arm"}, {"nominal": "arm"}, {"nominal": "x"}, {"guessing": 0.2}]
    ),
)
def test_probabilities_are_proper(data, formula, link, threshold, options):
    probabilities = fit(formula, data, link=link, threshold=threshold, **options).predict()
    assert (probabilities.to_numpy() >= 0).all()
    assert_allclose(probabilities.sum(axis=1), 1, atol=1e-12)
