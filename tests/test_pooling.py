"""Pooling fits to multiply imputed data: against mice, by hand, and by its properties."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, logit

from clmpy import ClmError, ConvergenceWarning, Survey, clm, clmm, pool
from clmpy.pooling.rubin import d1, rubin

MICE = json.loads((Path(__file__).parent / "reference" / "pooling.json").read_text())["cases"]


def imputed(m=4, n=240, seed=0, sd=1.0):
    """Data sets that differ in a fifth of x, age and g."""
    rng = np.random.default_rng(seed)

    def draw(size):
        columns = rng.normal(size=size), rng.uniform(60, 80, size), rng.choice([*"abc"], size)
        return pd.DataFrame(dict(zip(["x", "age", "g"], columns, strict=True)))

    data = draw(n).assign(t=rng.integers(0, 2, n), id=np.arange(n) % 12)
    effects = sd * rng.normal(size=(2, 12))[:, data.id]
    latent = data.x * (1 + effects[1]) + (data.g == "b") + effects[0] + rng.logistic(size=n)
    data["y"] = np.digitize(latent, [-1, 0.3, 1.5]) + 1
    return [draw(n // 5).combine_first(data).astype(data.dtypes) for _ in range(m)]


SETS = imputed()
KINDS = {
    "fixed": lambda data: clm("y ~ x * g + t", data),
    "transformed": lambda data: clm("y ~ ns(x, 2) + g + t", data, scale="age"),
    "clustered": lambda data: clm("y ~ x + g + t", data, cluster="id"),
    "survey": lambda data: clm(
        "y ~ scale(x) + g + t", data.assign(w=1.5 + data.id % 5), survey=Survey("w", cluster="id")
    ),
    "mixed": lambda data: clmm("y ~ x + g + t + (1 | id)", data),
}


def tables(fit):
    return [
        fit.tidy(),
        fit.anova(test="Wald"),
        fit.anova(3, test="Wald"),
        fit.drop1(test="Wald"),
        fit.wald_test("g[T.b] = 1"),
        fit.predict_ci(SETS[0].tail(3), random="zero"),
        fit.marginal_means("g", which="mean").table,
        fit.marginal_means("g", which="prob").contrasts(),
        fit.marginal_effects(["x", "t"]),
    ]


def by_hand(values, errors, complete_df):
    """Return the estimate, standard error and df, as Barnard and Rubin write them."""
    m = len(values)
    between = (1 + 1 / m) * np.var(values, axis=0, ddof=1)
    total = np.mean(np.square(errors), axis=0) + between
    large = (m - 1) * (total / between) ** 2
    observed = (complete_df + 1) / (complete_df + 3) * complete_df * (1 - between / total)
    return np.mean(values, axis=0), np.sqrt(total), large * observed / (large + observed)


def column(frames, name):
    return np.array([frame[name] for frame in frames])


@pytest.mark.parametrize("case", MICE)
def test_estimates_and_d1_match_mice(case):
    pooled = pool(clm("y ~ x + g + z", pd.DataFrame(data)) for data in case["data"])
    table = pooled.tidy()
    assert [name.replace("[T.", "").rstrip("]") for name in table.index] == case["term"]
    for name in ("estimate", "std_error", "den_df", "fmi", "p_value", "lower", "upper"):
        assert_allclose(table[name], case[name], rtol=1e-5, atol=1e-7)
    assert_allclose(np.diag(pooled.cov_params()), np.square(case["std_error"]), rtol=1e-5)
    for terms, expected in case["D1"].items():
        rows = [pooled.wald_test(terms.split(", ")).iloc[0]]
        if "," not in terms:
            rows += [found.loc[terms] for found in (pooled.anova(), pooled.drop1())]
        for row in rows:
            found = [row.statistic / row.df, row.df, row.den_df, row.p_value]
            assert_allclose(found, list(expected.values()), rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_identical_fits_give_the_fit_itself(kind):
    fit = KINDS[kind](SETS[0])
    for own, pooled in zip(tables(fit), tables(pool([fit] * 3)), strict=True):
        for name in own.columns.intersection(["estimate", "std_error", "statistic", "inflation"]):
            known = own[name].notna() | (name != "inflation")
            assert_allclose(pooled[name][known], own[name][known], rtol=1e-7, atol=1e-12)
        df = own["den_df"] if "den_df" in own else pd.Series(np.nan, own.index)
        df = df.fillna(fit.nobs - fit.n_params)
        assert_allclose(pooled["den_df"], df * (df + 1) / (df + 3), rtol=1e-7)


@pytest.mark.parametrize("kind", KINDS)
def test_the_order_of_the_fits_does_not_matter(kind):
    fits = [*map(KINDS[kind], SETS)]
    for first, second in zip(tables(pool(fits)), tables(pool(fits[::-1])), strict=True):
        pd.testing.assert_frame_equal(first, second, rtol=1e-5)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(2, 30), st.integers(1, 5), st.floats(0.01, 5), st.floats(2, 1e4), st.integers(0))
def test_d1_is_a_proper_test_however_the_hypothesis_is_written(m, k, spread, df, seed):
    rng = np.random.default_rng(seed)
    values, change = 1 + spread * rng.normal(size=(m, k)), np.eye(k) + np.tri(k) * rng.random()
    rest = np.full(m, np.inf), np.ones(m), df
    statistic, null = d1(values, np.eye(k), *rest)
    other, other_null = d1(values @ change.T, change @ change.T, *rest)
    assert_allclose([other, other_null.den_df], [statistic, null.den_df], rtol=1e-8)
    assert 0 < null.den_df < df
    pooled = rubin([{"estimate": line, "std_error": np.ones(k)} for line in values], df)
    assert ((pooled.null.fmi > 0) & (pooled.null.fmi < 1) & (pooled.std_error > 1)).all()
    if k == 1:
        assert_allclose(pooled.test()["statistic"] ** 2, statistic)


def test_a_small_sample_correction_is_kept():
    fits = [*map(KINDS["clustered"], SETS)]
    own, table = [fit.tidy() for fit in fits], pool(fits).tidy()
    errors = column(own, "std_error") * column(own, "inflation")
    estimate, error, df = by_hand(
        column(own, "estimate"), errors, stats.hmean(column(own, "den_df"))
    )
    assert (table.inflation > 1.01).all()
    assert_allclose(table.upper, estimate + stats.t.ppf(0.975, df) * error)
    assert_allclose(pool(fits).anova().p_value[["x", "t"]], table.p_value[["x", "t"]], rtol=1e-2)


def test_derived_quantities_are_pooled_on_the_scale_of_their_limits():
    fits = [*map(KINDS["fixed"], SETS)]
    pooled, df = pool(fits), fits[0].nobs - fits[0].n_params
    for probabilities in (
        lambda fit: fit.predict_ci(SETS[0].tail(2)),
        lambda fit: fit.marginal_means("g", which="prob").table,
        lambda fit: fit.marginal_effects("t").tail(1),
    ):
        own, table = [*map(probabilities, fits)], probabilities(pooled)
        p = column(own, "estimate")
        estimate, error, den_df = by_hand(logit(p), column(own, "std_error") / (p - p * p), df)
        assert_allclose(table.estimate, expit(estimate))
        assert_allclose(table.lower, expit(estimate - stats.t.ppf(0.975, den_df) * error))
    for differences in (
        lambda fit: fit.marginal_effects(["x", "g"]),
        lambda fit: fit.marginal_means("g", which="mean").contrasts(adjust="none"),
    ):
        own, table = [*map(differences, fits)], differences(pooled)
        estimate, error, den_df = by_hand(column(own, "estimate"), column(own, "std_error"), df)
        assert_allclose(table.p_value, 2 * stats.t.sf(abs(estimate) / error, den_df))
        assert_allclose(table.upper, estimate + stats.t.ppf(0.975, den_df) * error)


def test_sds_and_correlations_are_pooled_on_the_log_and_atanh_scales():
    fits = [clmm("y ~ x + (x | id)", data, small_sample=False) for data in imputed(3, 480)]
    pooled = pool(fits)
    own, table = column([fit.tidy() for fit in fits], "estimate"), pooled.tidy()
    expected = [*stats.gmean(own[:, -3:-1]), np.tanh(np.arctanh(own[:, -1]).mean())]
    assert_allclose(table.estimate[-3:], expected)
    assert_allclose(pooled.varcorr().sd, expected[:2])
    assert_allclose(
        np.arctanh(table.iloc[-1][["lower", "upper"]].astype(float)).mean(), np.arctanh(expected[2])
    )


def test_the_limits_of_an_sd_allow_for_few_groups():
    fit = KINDS["mixed"](SETS[0])
    assert_allclose(pool([fit, fit]).conf_int().iloc[-1], fit.conf_int().iloc[-1], rtol=5e-3)


def test_an_sd_on_its_boundary_has_a_mean_and_a_note():
    # Each group gets an even share of every level, so the groups do not vary.
    even = SETS[0].sort_values("y").assign(id=np.arange(240) % 12)
    fits = [clmm("y ~ t + (1 | id)", data) for data in (SETS[0], even)]
    pooled = pool(fits)
    table = pooled.tidy()
    assert table.estimate.iloc[-1] == pytest.approx(fits[0].varcorr().sd.item() / 2)
    assert table.note.iloc[-1] == "on the boundary in 1 of 2 imputations"
    assert table.lower.isna().tolist() == [False] * 4 + [True]
    assert "plain mean" in " ".join(pooled.notes)


def test_a_transform_gets_the_constants_of_all_the_imputations():
    x = pd.concat(SETS).x
    found = pool(clm("y ~ scale(x)", data) for data in SETS)
    expected = pool(clm(f"y ~ I((x - {x.mean()}) / {x.std(ddof=0)})", data) for data in SETS)
    assert_allclose([found.params, found.bse], [expected.params, expected.bse], rtol=1e-6)
    assert "were repeated" in found.notes[-1]
    assert not expected.notes


@pytest.mark.parametrize("term", ["poly(x, 2)", "bs(x, df=4)", "rcs(x, 3)", "I(x > median(x))"])
def test_common_constants_are_those_of_one_sample(term):
    # A trace of noise makes the constants differ, and should change nothing else.
    fits = [clm(f"y ~ {term}", SETS[0].assign(x=SETS[0].x + 1e-5 * k)) for k in range(3)]
    assert_allclose(pool(fits).params, fits[0].params, rtol=1e-2)


def test_splines_get_common_knots():
    fits = [clm("y ~ ns(x, 3)", data) for data in SETS]
    pooled, new = pool(fits), {"x": [-1.0, 0.0, 1.5]}
    knots = pd.concat(SETS).x.quantile([0, 1 / 3, 2 / 3, 1]).tolist()
    term = "ns(x, knots=c({1}, {2}), Boundary.knots=c({0}, {3}))".format(*knots)
    expected = pool(clm(f"y ~ {term}", data) for data in SETS)
    assert_allclose(pooled.params, expected.params, rtol=1e-2)
    assert_allclose(pooled.predict(new), expected.predict(new), atol=1e-3)


def test_the_thresholds_of_a_continuous_response_do_not_use_up_the_df():
    fit = clm("y ~ x", SETS[0].assign(y=SETS[0].y + SETS[0].age / 100))
    assert fit.n_params == fit.nobs
    assert_allclose(pool([fit, fit]).conf_int().loc["x"], fit.conf_int().loc["x"], rtol=1e-2)
    assert pool([fit, fit]).anova().den_df["x"] > 200


def test_a_polynomial_is_tested_alike_in_any_basis():
    first, second = (
        pool(clm(f"y ~ poly(x, 2{raw})", d) for d in SETS) for raw in ("", ", raw=True")
    )
    assert_allclose(first.anova().p_value, second.anova().p_value, rtol=1e-6)


def test_a_scale_column_gets_one_centre():
    centre = pd.concat(SETS).age.mean()
    found = pool(clm("y ~ x", data, scale="age") for data in SETS)
    expected = pool(clm("y ~ x", data.assign(age=data.age - centre), scale="age") for data in SETS)
    assert_allclose(found.params, expected.params, rtol=1e-6)


def test_added_terms_are_tested_as_in_the_larger_model():
    pooled = pool(clm("y ~ x + g", data) for data in SETS)
    scale = pool(clm("y ~ x + g", data, scale="g") for data in SETS).anova()
    assert pooled.scale_test().p_value["g"] == pytest.approx(scale.p_value["scale.g"])
    nominal = pool(clm("y ~ g", data, nominal="x") for data in SETS)
    expected = nominal.wald_test("1|2.x = 2|3.x, 2|3.x = 3|4.x").p_value.item()
    assert pooled.nominal_test().p_value["x"] == pytest.approx(expected, rel=1e-5)


def test_fits_may_have_chosen_different_integration_rules():
    pairs = SETS[0].assign(id=np.arange(240) // 2, y=np.repeat(SETS[0].y[:120], 2).to_numpy())
    pairs.loc[::5, "y"] = 2
    fits = [clmm("y ~ t + (1 | id)", data) for data in (SETS[0], pairs)]
    assert fits[0].nAGQ != fits[1].nAGQ
    assert " or " in dict(pool(fits).summary().content.facts)["Integration"]


A, B = SETS[:2]
ORDERED = pd.CategoricalDtype([1, 2, 3, 4], ordered=True)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: clm("y ~ x", B), "differ in formula"),
        (lambda: clm("y ~ x + g", B, link="probit"), "link: fits.0. has 'logit'.*'probit'"),
        (lambda: clm("y ~ x + g", B, threshold="equidistant"), "differ in threshold"),
        (lambda: clm("y ~ x + g", B, cluster="id"), "differ in cov_type"),
        (lambda: clm("y ~ x + g", B[B.g != "c"]), "levels of 'g': fits.1. lacks 'c'"),
        (lambda: clm("y ~ x + g", B[B.y < 4]), "levels of 'y': fits.1. lacks 4"),
        (lambda: clm("y ~ x + g", B[B.y < 4].astype({"y": ORDERED})), "occur: fits.1. lacks 4"),
        (lambda: clm("y ~ x + g", B.assign(g=pd.Categorical(B.g, [*"cab"]))), "levels of 'g'"),
        (lambda: clm("y ~ x + g", B.assign(x=1.0 * (B.g == "b"))), r"aliased.*g\[T.b\]"),
        (lambda: B, "got a DataFrame"),
    ],
)
def test_different_fits_are_refused_by_name(other, message):
    with pytest.raises(ClmError, match=message):
        pool([clm("y ~ x + g", A), other()])


def test_transforms_that_cannot_be_shared_are_refused():
    with pytest.raises(ClmError, match="means something else"):
        pool([clm("y ~ I(x - x.mean())", data) for data in SETS])
    fits = []
    for data in SETS:
        centre = data.x.mean()  # noqa: F841
        fits.append(clm("y ~ I(x - centre)", data))
    with pytest.raises(ClmError, match="means something else"):
        pool(fits)


def test_too_few_and_unconverged_fits_are_refused():
    fit = clm("y ~ x", A)
    for fits in (fit, [fit], []):
        with pytest.raises(ClmError, match="two or more"):
            pool(fits)
    with pytest.warns(ConvergenceWarning):
        separated = clm("y ~ x", A.assign(x=A.y))
    with pytest.raises(ClmError, match=r"fits\[1\] has not converged"):
        pool([fit, separated])


def test_what_needs_a_likelihood_is_refused():
    pooled = pool(map(KINDS["fixed"], SETS))
    with pytest.raises(AttributeError, match="needs a likelihood"):
        pooled.aic  # noqa: B018
    for call in (lambda: pooled.anova(test="LR"), lambda: pooled.conf_int(method="profile")):
        with pytest.raises(ClmError, match="needs a likelihood"):
            call()


def test_the_result_prints_predicts_and_pickles():
    pooled = pickle.loads(pickle.dumps(pool(map(KINDS["transformed"], SETS))))
    assert "fmi" in pooled.summary().as_text()
    assert "Log-likelihood" not in pooled.summary().as_html()
    new = A.tail(3).assign(x=[0, np.nan, 1])
    assert pooled.predict(new).index.equals(new.index)
    assert_allclose(pooled.predict(new).sum(axis=1, skipna=False), [1, np.nan, 1], atol=5e-3)
    ratios = pooled.tidy(exponentiate=True).estimate
    assert ratios["t"] == pytest.approx(np.exp(pooled.params["t"]))
    assert pooled.marginal_means("g").letters().letters.str.len().all()
