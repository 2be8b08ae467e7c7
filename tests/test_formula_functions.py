"""The functions and operators in formulas: against R, under weights, and on Dask frames."""

import json
import pickle

import numpy as np
import pandas as pd
import patsy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from clmpy import ClmError, clm, clmm
from clmpy.design import transforms
from tests.references import REFERENCE, cases

R = json.loads((REFERENCE / "formulas.json").read_text(encoding="utf-8"))
DATA = pd.DataFrame(R["data"])
COUNTS = DATA.assign(n=np.random.default_rng(0).integers(0, 4, len(DATA)) * (1 + (DATA.age > 60)))
COUNTS.loc[0, ["n", "age", "x", "f", "k"]] = [0, 400, -30.0, "_other", 1]
ROWS = COUNTS.loc[COUNTS.index.repeat(COUNTS.n)].reset_index(drop=True)
NEW = ROWS.iloc[[5, 50, 200]]


def assert_same(found, expected, tolerance=1e-7):
    assert found.llf == pytest.approx(expected.llf, abs=tolerance)
    assert list(found.params.index) == list(expected.params.index)
    assert_allclose(found.params, expected.params, rtol=100 * tolerance, atol=100 * tolerance)


def partitioned(frame):
    return pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=3)


@cases("formulas")
def test_formulas_mean_what_they_mean_in_r(case):
    mixed = "few" not in case
    parts = {part: case.get(part) for part in ("scale", "nominal")}
    fit = pickle.loads(pickle.dumps((clmm if mixed else clm)(case["formula"], DATA, **parts)))
    assert fit.llf == pytest.approx(case["llf"], abs=1e-3 if mixed else 1e-6)
    assert_allclose(fit.params, case["coefficients"], rtol=1e-5, atol=1e-3 if mixed else 1e-5)
    if not mixed:
        for row, level, p in zip(R["few"], *case["few"].values(), strict=True):
            assert fit.predict(DATA.iloc[[row]]).iloc[0, level] == pytest.approx(p, abs=1e-6)
    if "beyond" in case:
        assert_allclose(fit.predict(R["beyond"]), case["beyond"], atol=1e-6)


@cases("formulas", "knots")
def test_rcs_has_the_default_knots_of_rms(case):
    state = transforms.State({}, np.array(case["counts"], dtype=float))
    basis = transforms.rcs(state, case["values"], case["size"])
    assert_allclose(np.unique(state.constants["knots"]), case["knots"])
    assert_allclose(basis[:, 0], case["values"])


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("factor(f, exclude='a')", "argument exclude= is not supported"),
        ("factor(f, c('a', 'b'))", "levels= leaves out 'c'"),
        ("factor(f, labels=c('a', 'b'))", "labels= has 2 entries for 3"),
        ("poly(x, z, degree=2)", "one variable"),
        ("poly(x, 2, coefs=1)", "coefs= is not supported"),
        ("bs(x, 4, warn.outside=FALSE)", r"warn\.outside= is not supported"),
        ("bs(age, 4, Boundary.knots=c(30, 60))", "outside the range"),
        ("ns(age, knots=100)", "between the boundary knots"),
        ("ns(age, 2.5)", "df must be a whole number"),
        ("ns(factor(f), 2)", "needs numbers"),
        ("rcs(k, 3)", "3 distinct knots"),
        ("relevel(f, 'bb')", "Did you mean 'b'"),
        ("relevel(k, 2)", "ref='2'"),
        ("cut(age, c(30, 50, 99))", "undefined in"),
        ("cut(age, c(0, 50, 50, 99))", "not distinct"),
        ("as.numeric(f)", "must be numeric"),
        ("I(x - mean(x, trim=0.1))", "trim= is not supported"),
        ("I(x - quantile(x, 0.5, type=1))", "type= is not supported"),
        ("I(f & flag)", "true or false"),
        ("I(x:z)", r"for a product use \*"),
        ("I([mean(pair) for pair in zip(x, z)])", "in a loop"),
        ("standardize(age, center=40)", r"use scale\(\)"),
        ("age > 50", "its own brackets"),
        ("(x > 0 | g)", "its own brackets"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(term, message):
    with pytest.raises(ClmError, match=message):
        clm(f"y ~ {term}", DATA)


@pytest.mark.parametrize(
    "term",
    [
        "scale(age)",
        "scale(age, ddof=1)",
        "scale(age, center=False, rescale=False)",
        "standardize(age, False, True, 1)",
        "center(bs(x, df=3))",
        "bs(x, 5, None, 2, False, -9, 9)",
        "bs(x, knots=[0], lower_bound=-9)",
        "cc(age, df=3, constraints='center')",
        "cr(age, knots=[40], constraints=[[1, 0, 0]])",
        "cr(age, df=2, constraints=[[1, 0, 0]], upper_bound=60)",
        "I((x > 0) & ~(z > 0) | (f == 'a'))",
        "I(age.astype(int) & 6)",
        "I(f.map({'a': 1, 'b': 5, 'c': 2}))",
        "I(f.str[0:1] != 'a')",
    ],
)
def test_python_spellings_mean_what_they_mean_in_patsy(term):
    found = clm(f"y ~ {term}", DATA).model_matrices()["location"]
    assert_allclose(found, np.asarray(patsy.dmatrix(term, DATA))[:, 1:], atol=1e-10)


@pytest.mark.parametrize(
    "term", ["I([x > 0 and z or 2 for x, z in zip(a, b)])", "I(a.map(lambda v: v % 1 * 1e-1))"]
)
def test_pythons_own_operators_are_left_alone(term):
    data = DATA.assign(a=DATA.x, b=DATA.z)
    found = clm(f"y ~ {term}", data).model_matrices()["location"]
    assert_allclose(found.iloc[:, 0], eval(term[1:], {"a": data.a, "b": data.b}))


def test_factor_still_takes_a_contrast():
    found, expected = (clm(f"y ~ {name}(f, Sum)", DATA) for name in ("factor", "C"))
    assert_allclose(found.params, expected.params)


def test_the_callers_function_comes_before_one_of_rs():
    cut, c = np.tanh, 3.0  # noqa: F841
    found = clm("y ~ cut(x / c) + I(k %in% c(2, 5))", DATA)
    assert found.llf == pytest.approx(clm("y ~ np.tanh(x / 3) + I(k < 10)", DATA).llf)


def test_conditions_in_random_terms():
    found = clmm("y ~ x + (1 + (z > 0 & flag) || cut(g, 0:10 * 2))", DATA)
    data = DATA.assign(both=(DATA.z > 0) & DATA.flag, pair=(DATA.g + 1) // 2)
    expected = clmm("y ~ x + (1 + both || pair)", data)
    assert found.llf == pytest.approx(expected.llf)
    assert_allclose(found.predict(DATA[:2]), expected.predict(data[:2]), atol=1e-6)


@pytest.mark.parametrize(
    "term",
    [
        *("center(age)", "standardize(age)", "scale(age)", "scale(age, scale=TRUE)"),
        *("poly(age, 3)", "bs(age, 5)", "ns(age, 4)", "rcs(age, 4)", "cut(age, 3)"),
        *("cr(age, df=3, constraints='center')", "cc(age, df=3, constraints='center')"),
        "te(cr(age, df=3), cr(z, df=3), constraints='center')",
        "cut(age, quantile(age), include.lowest=TRUE)",
        "I((age - mean(age)) / sd(age) + (x > median(x)) - mean(z[t == 1]))",
        *("as.numeric(factor(f))", "relevel(factor(k), 2)", "factor(f, labels=1:3)"),
        *("C(f, Sum)", "patsy.bs(z, df=4, lower_bound=-9, upper_bound=9)"),
    ],
)
def test_counts_give_the_fit_of_the_rows_they_count(term):
    found, expected = clm(f"y ~ {term}", COUNTS, weights="n"), clm(f"y ~ {term}", ROWS)
    assert_same(found, expected)
    assert_allclose(found.predict(NEW), expected.predict(NEW), atol=1e-6)


def test_counts_in_every_part_and_after_an_update():
    formula = "cut(y, quantile(y, c(0, 0.3, 1)), include.lowest=TRUE) ~ ns(age, 2)"
    assert_same(clm(formula, COUNTS).update(data=COUNTS, weights="n"), clm(formula, ROWS))
    formula, parts = "y ~ ns(age, 2) + (0 + scale(x) | g)", {"scale": "center(z)"}
    parts["nominal"] = "center(t)"
    found = clmm(formula, COUNTS, weights=COUNTS.n.clip(1), **parts).update(weights=COUNTS.n)
    assert_same(found, clmm(formula, ROWS, **parts), 1e-6)


def test_the_scale_of_fractional_weights_changes_no_transform():
    one, other = (transforms.frequencies(COUNTS.n.to_numpy() / size) for size in (7, 7000))
    assert_allclose(one, other)
    assert one[one > 0].mean() == pytest.approx(1)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(0, 5)), max_size=9), st.floats(0, 1))
def test_weighted_quantiles_are_those_of_the_repeated_rows(pairs, p):
    x, counts = np.array([(0, 1), *pairs]).T
    found = transforms.quantile(transforms.State({}, counts.astype(float)), x, p)
    assert found == pytest.approx(np.quantile(x.repeat(counts), p), abs=1e-9)


@pytest.mark.parametrize("term", ["I(z - z.mean())", "I(z / np.std(z))", "pd.qcut(z, 3)"])
def test_reductions_that_ignore_the_weights_are_refused(term):
    with pytest.raises(ClmError, match="ignore their weights"):
        clm(f"y ~ {term}", COUNTS, weights="n")


@pytest.mark.parametrize("factor", ["f", "C(k)", "cut(age, c(0, 50, 100, 500))"])
@pytest.mark.parametrize("random", ["", " + (1 | g)"])
def test_a_level_without_weight_counts_for_nothing(factor, random):
    formula, fit = f"y ~ flag * {factor}{random}", clmm if random else clm
    found, expected = fit(formula, COUNTS, weights="n"), fit(formula, ROWS)
    assert_same(found, expected, 1e-6)
    for table in (
        lambda fit: fit.anova(type=3, test="Wald"),
        lambda fit: fit.anova(type=3),
        lambda fit: fit.marginal_means("flag").contrasts(),
        lambda fit: fit.marginal_effects("flag"),
    ):
        one, other = (table(each).select_dtypes("number") for each in (found, expected))
        assert_allclose(one, other, rtol=1e-4, atol=1e-5)
    assert found.predict().isna().any(axis=1).tolist() == [True] + [False] * (len(DATA) - 1)
    assert found.fittedvalues.isna().tolist() == [True] + [False] * (len(DATA) - 1)


def test_a_zero_weight_outlier_leaves_a_splines_effects_alone():
    found, expected = (
        clm("y ~ bs(age, 4) + f", COUNTS.assign(f=DATA.f), weights="n"),
        clm("y ~ bs(age, 4) + f", ROWS),
    )
    one, other = (fit.marginal_effects("f")["estimate"] for fit in (found, expected))
    assert_allclose(one, other, atol=1e-6)


@pytest.mark.parametrize(
    "formula",
    [
        "ordered(y, 4:1) ~ scale(z, 1, 2) + poly(dose, 2, raw=TRUE) + (z > 0 & flag)",
        "y ~ ns(age, knots=50, Boundary.knots=c(20, 80)) + rcs(z, c(-1, 0, 1))",
        "y ~ cut(z, c(-Inf, 0, Inf)) + ifelse(g %in% 1:5, 'p', 'q') + as.numeric(flag)",
        "y ~ t * relevel(f, 'b') + factor(k)",
    ],
)
def test_dask_fits_take_what_needs_no_other_rows(formula):
    found, expected = clm(formula, partitioned(COUNTS), weights="n"), clm(formula, ROWS)
    assert_same(found, expected)
    one, other = (
        fit.anova(type=3, test="Wald").select_dtypes("number") for fit in (found, expected)
    )
    assert_allclose(one, other, rtol=1e-4)
    assert_allclose(found.predict(NEW), expected.predict(NEW), atol=1e-6)


def test_a_level_without_weight_counts_for_nothing_in_a_dask_fit():
    found, expected = (clm("y ~ f * t", d, weights="n") for d in (partitioned(COUNTS), COUNTS))
    one, other = (fit.marginal_means("f").contrasts()["estimate"] for fit in (found, expected))
    assert_allclose(one, other, atol=1e-6)
    assert_allclose(found.predict().compute(), expected.predict(), atol=1e-6)


@pytest.mark.parametrize(
    "term",
    [
        *("ns(age, 3)", "rcs(age)", "cut(age, 3)", "I(x - mean(x))", "scale(x, 1)"),
        *("as.numeric(factor(f))", "factor(f, labels=1:3)", "patsy.center(x)"),
    ],
)
def test_dask_fits_refuse_what_needs_all_the_rows(term):
    with pytest.raises(ClmError, match="learns from all the rows"):
        clm(f"y ~ {term}", partitioned(DATA))


@pytest.mark.parametrize("condition", ["f %in% c('a', 'c')", "x > 0 | z > 0", "!flag"])
def test_brackets_are_enough_for_a_condition(condition):
    bare, protected = (clm(f"y ~ {prefix}({condition})", DATA) for prefix in ("", "I"))
    assert_allclose(bare.params, protected.params)
    assert_same(bare.update(bare.formula), bare)
