"""Tests of terms and of assumptions, against R, separate fits and plain formulas."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from clmpy import ClmError, ConvergenceWarning, clm, clmm, datasets
from tests.panels import panel

WINE, SOUP, HOUSING = datasets.load_wine(), datasets.load_soup(), datasets.load_housing()
FIGURES = ["df", "statistic", "p_value"]


def quadratic_form(fit, names):
    estimates = fit.params[names].to_numpy()
    return estimates @ np.linalg.solve(fit.cov_params().loc[names, names], estimates)


@pytest.mark.parametrize(
    ("kind", "plain", "scaled"),
    [
        (
            1,
            [166.007332, 9.8167456, 10.7647285, 0.436930209, 1.63200821, 10.2061892],
            [116.677128, 1.50373022, 0.713659874],
        ),
        (
            2,
            [166.089236, 9.75853804, 10.8667143, 0.443759057, 1.69522215, 10.2061892],
            [116.651871, 1.50373022, 0.713659874],
        ),
    ],
)
def test_wald_types_1_and_2_equal_rs_for_factors(kind, plain, scaled):
    """The figures are from anova(fit, type=) in R's ordinal 2025.12."""
    fit = clm("SURENESS ~ PROD * DAY + SOUPTYPE * GENDER", SOUP)
    assert_allclose(fit.anova(kind, "Wald")["statistic"], plain, rtol=0, atol=1e-5)
    fit = clm("SURENESS ~ PROD * SOUPFREQ", SOUP, scale="PROD", link="probit")
    assert_allclose(fit.anova(kind, "Wald")["statistic"].iloc[:3], scaled, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("fitter", "random"), [(clm, ""), (clmm, " + (1 | g)")])
def test_likelihood_ratios_equal_those_of_separate_fits(fitter, random):
    data = panel().assign(s=lambda d: 2 * d["b"] - 1)  # f under sum-to-zero coding
    terms = ["1", "x", "f", "x + f", "x * f", "s + I(x * s)", "x + I(x * s)"]
    null, x, f, both, full, no_x, no_f = (
        2 * fitter(f"y ~ {part}{random}", data).llf for part in terms
    )
    fit = fitter(f"y ~ x * f{random}", data, small_sample=False)
    for kind, expected in {
        1: [x - null, both - x, full - both],
        2: [both - f, both - x, full - both],
        3: [full - no_x, full - no_f, full - both],
    }.items():
        table = fit.anova(kind)
        assert_allclose(table["statistic"], expected, atol=1e-5)
        assert_allclose(table["p_value"], stats.chi2.sf(expected, 1), 1e-4)


@pytest.mark.parametrize("test", ["LR", "Wald"])
@pytest.mark.parametrize("coding", ["Sum", "Helmert", "Poly", "Treatment(1)"])
def test_type_3_does_not_depend_on_the_contrasts(test, coding):
    plain, coded = (
        clm(f"Sat ~ {a} * {b}", HOUSING, weights="Freq", scale=a).anova(3, test)
        for a, b in [("Infl", "Type"), (f"C(Infl, {coding})", f"C(Type, {coding})")]
    )
    assert_allclose(coded[FIGURES], plain[FIGURES], 1e-6)


@pytest.mark.parametrize("test", ["LR", "Wald"])
@pytest.mark.parametrize("kind", [1, 2, 3])
def test_no_type_depends_on_aggregation(kind, test):
    expanded = HOUSING.loc[HOUSING.index.repeat(HOUSING["Freq"])]
    weighted, repeated = (
        clm("Sat ~ Infl * Type", data, weights=weights, nominal="Cont", scale="Infl")
        for data, weights in [(HOUSING, "Freq"), (expanded, None)]
    )
    assert_allclose(weighted.anova(kind, test)[FIGURES], repeated.anova(kind, test)[FIGURES], 1e-6)


@pytest.mark.parametrize("test", ["LR", "Wald"])
def test_type_2_does_not_depend_on_a_covariates_origin(test):
    data = panel()
    plain, moved = (
        clm("y ~ x * f", rows).anova(2, test) for rows in (data, data.assign(x=data["x"] + 2000))
    )
    assert_allclose(moved[FIGURES], plain[FIGURES], 1e-5)


def test_type_3_keeps_the_reference_cell_where_nothing_absorbs_a_constant():
    """With cells 0, a, b and a + b + ab, the first factor has no effect if 2a + ab = 0."""
    data = panel().assign(c=lambda d: 1.0 * (d["h"] > 2), k=lambda d: d["c"].map({0: "p", 1: "q"}))
    fit = clm("y ~ f * k", data, threshold="symmetric2")
    held = clm("y ~ c + I(b - 2 * b * c)", data, threshold="symmetric2")
    assert fit.anova(3).loc["f", "statistic"] == pytest.approx(2 * (fit.llf - held.llf))
    direct = fit.wald_test("2 * f[T.b] + f[T.b]:k[T.q] = 0")["statistic"].item()
    assert fit.anova(3, "Wald").loc["f", "statistic"] == pytest.approx(direct)
    fit = clm("y ~ offset(x)", data, scale="f * k")
    held = clm("y ~ offset(x)", data, scale="c + I(b - 2 * b * c)")
    assert fit.anova(3).loc["scale.f", "statistic"] == pytest.approx(2 * (fit.llf - held.llf))


@pytest.mark.parametrize("location", ["PROD", "PRODID"])
def test_a_nominal_wald_test_leaves_the_shift_that_location_covers(location):
    fit = clm(f"SURENESS ~ {location}", SOUP, nominal="PROD")
    names = [name for name in fit.params.index if ".PROD" in name]
    equal = fit.wald_test([f"{names[0]} = {name}" for name in names[1:]]).iloc[0]
    assert equal["df"] == fit.anova().loc["nominal.PROD", "df"] == 4
    for kind in (1, 2, 3):
        row = fit.anova(kind, "Wald").loc["nominal.PROD"]
        assert_allclose(row[FIGURES].tolist(), equal[FIGURES].tolist())
    row = clm(f"SURENESS ~ {location}", SOUP, scale="PROD").nominal_test("Wald").loc["PROD"]
    assert row["df"] == 4


def test_wald_rows_of_other_parts_are_plain_quadratic_forms():
    fit = clm("SURENESS ~ PROD", SOUP, nominal="DAY", scale="SOUPTYPE")
    table = fit.anova(test="Wald")
    for row, mark in [("nominal.DAY", ".DAY"), ("scale.SOUPTYPE", "scale."), ("PROD", "PROD")]:
        names = [name for name in fit.params.index if mark in name]
        assert table.loc[row, "df"] == len(names)
        assert table.loc[row, "statistic"] == pytest.approx(quadratic_form(fit, names))


def test_single_changes_of_a_mixed_fit_keep_its_random_terms():
    data = panel()
    fit = clmm("y ~ x + f + (1 | g)", data, nAGQ=5)
    for table, term, other, names in [
        (fit.add1, "x:f", {"formula": ". ~ . + x:f"}, ["x:f[T.b]"]),
        (fit.scale_test, "x", {"scale": "x"}, ["scale.x"]),
    ]:
        scope, larger = [".^2"] * (term == "x:f"), fit.update(**other)
        assert table(*scope).loc[term, "llf"] == pytest.approx(larger.llf, abs=1e-6)
        statistic = table(*scope, test="Wald").loc[term, "statistic"]
        assert statistic == pytest.approx(quadratic_form(larger, names), rel=1e-3)
    nominal = clmm("y ~ x + (1 | g)", data, nominal="f", nAGQ=5)
    row = fit.nominal_test().loc["f"]
    assert (row["df"], row["llf"]) == (2, pytest.approx(nominal.llf, abs=1e-6))


def test_a_row_that_cannot_be_computed_gives_its_reason():
    data = WINE[(WINE["temp"] == "cold") | (WINE["contact"] == "no")]
    for test in ("LR", "Wald"):
        row = clm("rating ~ temp * contact", data).anova(test=test).loc["temp:contact"]
        assert row["df"] == 0 and "nothing to test" in row["note"]
    arms = {"arm": ["a"] * 9 + ["b"] * 9, "y": [1, 2, 3] * 3 + [3] * 9}
    with pytest.warns(ConvergenceWarning):
        fit = clm("y ~ arm", arms)
    null = 6 * np.log(1 / 6) + 12 * np.log(2 / 3)
    assert fit.anova().loc["arm", "statistic"] == pytest.approx(2 * (9 * np.log(1 / 3) - null))
    assert "no standard error" in fit.anova(test="Wald").loc["arm", "note"]
    assert "separated" in clm("rating ~ temp", WINE).brant_test().loc["temp", "note"]


@pytest.mark.parametrize("options", [{"link": "log-gamma"}, {"link": "t"}, {"guessing": True}])
def test_anode_counts_a_shape_or_guessing_only_where_it_is_identified(options):
    data = panel(60, sd=(0, 0), df=3, guessing=0.1)
    fit, counts = clm("y ~ x + f", data, **options), data["y"].value_counts()
    total = fit.anode().loc["Total"]
    assert (total["df"], total["note"]) == (3, "")
    assert total["statistic"] == pytest.approx(2 * (fit.llf - counts @ np.log(counts / 600)))


def test_anode_adds_up_on_weighted_rows():
    table = clm("Sat ~ Infl + Type + Cont", HOUSING, weights="Freq").anode()
    counts = HOUSING.pivot_table("Freq", ["Infl", "Type", "Cont"], "Sat", observed=True)
    independence = stats.chi2_contingency(counts, lambda_="log-likelihood")
    figures = table[["df", "statistic"]]
    assert_allclose(figures.loc["Total"], [independence.dof, independence.statistic])
    assert_allclose(figures.loc["Treatment"] + figures.loc["Residual"], figures.loc["Total"])


def test_step_takes_rs_path():
    """The figures are from step() on fits of R's ordinal 2025.12."""
    backward = clm("SURENESS ~ PROD * DAY * GENDER + COLD", SOUP).step()
    assert backward.formula == "SURENESS ~ PROD + DAY + GENDER + COLD + PROD:GENDER"
    assert backward.aic == pytest.approx(5383.324498, abs=1e-5)
    forward = clm("SURENESS ~ 1", SOUP).step("(PROD + DAY + GENDER + SOUPTYPE + COLD)^2", SOUP)
    assert forward.formula == "SURENESS ~ PROD + DAY + SOUPTYPE + COLD"
    assert_allclose(forward.bse, clm(forward.formula, SOUP).bse, 1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_step_ends_where_fitting_every_move_does(seed):
    rng = np.random.default_rng(seed)
    data = {f"x{j}": rng.normal(size=150) for j in range(7)} | {"f": rng.choice([*"abcd"], 150)}
    data["x6"] = data["x0"] + data["x1"] + rng.normal(0, 0.3, 150)
    data["y"] = np.digitize(data["x0"] + data["x1"] / 2 + rng.logistic(size=150), [-1, 0, 1])
    scope = set(data) - {"y"}

    def aic(terms):
        return clm("y ~ " + " + ".join(["1", *terms]), data).aic

    terms = scope - {"x0", "x1"}
    chosen = clm("y ~ " + " + ".join(sorted(terms)), data).step("x0 + x1", data)
    while aic(rival := min((terms ^ {term} for term in scope), key=aic)) < aic(terms):
        terms = rival
    assert set(chosen.formula.removeprefix("y ~ ").split(" + ")) == terms


def test_step_never_adds_an_interaction_without_its_margins():
    data = panel()
    assert clm("y ~ x", data).step("x:f", data).formula == "y ~ x + f"
    fit = clmm("y ~ x * f + C(h) + (1 | g)", data)
    assert fit.step(criterion="bic").formula == "y ~ x + f + (1 | g)"
    assert fit.step(direction="forward").formula == fit.formula


def test_wald_test_reads_equations_matrices_and_terms():
    fit = clm("SURENESS ~ PROD * DAY + SOUPTYPE", SOUP)
    names = [name for name in fit.params.index if name.startswith("SOUPTYPE")]
    matrix = np.array([fit.params.index == name for name in names], dtype=float)
    for hypothesis in ["SOUPTYPE", names, matrix, np.vstack([matrix, matrix.sum(axis=0)])]:
        row = fit.wald_test(hypothesis).iloc[0]
        assert (row["df"], row["statistic"]) == (2, pytest.approx(quadratic_form(fit, names)))
    joint = fit.wald_test(["PROD", "PROD:DAY"])
    expected = quadratic_form(fit, ["PROD[T.Test]", "PROD[T.Test]:DAY[T.2]"])
    assert joint["statistic"].item() == pytest.approx(expected)
    assert "coding" in str(fit.wald_test("PROD")) and "coding" not in str(joint)
    row = fit.wald_test("PROD[T.Test] = 1").iloc[0]
    assert row["estimate"] == pytest.approx(fit.params["PROD[T.Test]"] - 1)
    assert row["statistic"] == pytest.approx((row["estimate"] / fit.bse["PROD[T.Test]"]) ** 2)


def plain_brant(y, x, columns, cluster=None):
    """Brant's (1990) statistic for some columns, from logistic regressions by Newton's method."""
    x, fits = np.column_stack([np.ones(len(x)), x]), []
    for cut in np.unique(y)[:-1]:
        beta = np.zeros(x.shape[1])
        for _ in range(20):
            p = special.expit(x @ beta)
            inverse = np.linalg.inv(x.T @ (x * (p * (1 - p))[:, None]))
            beta = beta + inverse @ x.T @ ((y > cut) - p)
        fits.append((beta[columns], p, (x @ inverse)[:, columns], (y > cut) - p))
    if cluster is None:
        covariance = np.block(
            [
                [a.T @ (b * (np.minimum(p, q) - p * q)[:, None]) for _, q, b, _ in fits]
                for _, p, a, _ in fits
            ]
        )
    else:
        scores = np.hstack([a * residual[:, None] for _, _, a, residual in fits])
        sums = pd.DataFrame(scores).groupby(cluster).sum().to_numpy()
        covariance = sums.T @ sums
    against_first = np.column_stack([np.ones(len(fits) - 1), -np.eye(len(fits) - 1)])
    contrast = np.kron(against_first, np.eye(len(columns)))
    distance = contrast @ np.concatenate([fit[0] for fit in fits])
    return len(contrast), distance @ np.linalg.solve(contrast @ covariance @ contrast.T, distance)


@pytest.mark.parametrize("cluster", [None, "g"])
def test_brant_equals_a_plain_implementation(cluster):
    data = panel(40).assign(x=lambda d: 1000 + 50 * d["x"], k=lambda d: d["h"] % 3)
    fit = clm("y ~ x + C(k) + f", data, cluster=cluster)
    table, x = fit.brant_test(), fit.model_matrices()["location"].to_numpy()
    for name, columns in {"Omnibus": [1, 2, 3, 4], "x": [1], "C(k)": [2, 3], "f": [4]}.items():
        expected = plain_brant(data["y"].to_numpy(), x, columns, cluster and data[cluster])
        assert_allclose(table.loc[name, ["df", "statistic"]].tolist(), expected, 1e-6)


@pytest.mark.parametrize("cov_type", ["nonrobust", "robust"])
def test_brant_counts_weights_as_rows(cov_type):
    rows = HOUSING.loc[HOUSING.index.repeat(HOUSING["Freq"])]
    weighted = clm("Sat ~ Infl + Cont", HOUSING, weights="Freq", cov_type=cov_type).brant_test()
    repeated = clm("Sat ~ Infl + Cont", rows, cov_type=cov_type).brant_test()
    assert_allclose(weighted[FIGURES], repeated[FIGURES], 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.anova("II"), "1, 2, 3"),
        (lambda fit: fit.drop1("Chisq"), "'LR', 'Wald'"),
        (lambda fit: fit.add1("temp"), "no term that the model lacks"),
        (lambda fit: fit.add1("contact"), "data="),
        (lambda fit: fit.add1(3), "list of strings"),
        (lambda fit: fit.add1("(1 | bottle)"), "clmpy.anova"),
        (lambda fit: fit.brant_test(), "nominal_test"),
        (lambda fit: fit.wald_test("heat = 0"), "cannot be read"),
        (lambda fit: fit.wald_test("temp[T.warm] = 0, temp[T.warm] = 1"), "contradict"),
        (lambda fit: fit.wald_test([0, 0, 0, 1, np.nan]), "finite"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ClmError, match=message):
        call(clmm("rating ~ temp + (1 | judge)", WINE))


@pytest.mark.parametrize("nAGQ", [None, "auto", 3])
def test_the_fit_that_step_returns_keeps_the_option_for_its_rule(nAGQ):
    fit = clmm("y ~ x * f + (1 | g)", panel(60, 2, sd=(3, 0)), nAGQ=nAGQ)
    chosen = fit.step()
    assert chosen.n_params < fit.n_params
    assert chosen._analysis.fit.options == fit._analysis.fit.options
    assert chosen.nAGQ == fit.update(chosen.formula).nAGQ > 1
