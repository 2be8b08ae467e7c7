"""Comparing fits, and deriving one from another."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from clmpy import ClmError, CLMMResult, CLMResult, anova, clm, clmm, links
from tests.panels import panel

DATA = panel(20, 15, sd=(1.0, 0.7), df=3, guessing=0.05, seed=2).assign(
    flipped=lambda d: 1 - d["b"], twin=lambda d: "g" + d["g"].astype(str)
)


def fitted(model):
    terms, options = (model, {}) if isinstance(model, str) else model
    return (clmm if "|" in terms else clm)(f"y ~ {terms}", DATA, small_sample=False, **options)


@pytest.mark.parametrize(
    ("smaller", "larger", "df", "mixture"),
    [
        ("x", "x + f", 1, False),
        ("I(x + 2 * b)", "x + f", 1, False),
        ("site", "C(site)", 5, False),
        ("x", "bs(x, df=4)", 3, False),
        ("f + offset(x)", "f + x", 1, False),
        ("x + f", ("x", {"nominal": "f"}), 2, False),
        ("x", ("x", {"scale": "f"}), 1, False),
        (("x", {"scale": "b"}), ("x + f", {"scale": "flipped"}), 1, False),
        (("x", {"threshold": "equidistant"}), "x", 1, False),
        (("x", {"threshold": "symmetric2"}), ("x", {"threshold": "symmetric"}), 1, False),
        ("x", ("x", {"link": "aranda-ordaz"}), 1, False),
        (("x", {"link": "probit"}), ("x", {"link": "log-gamma"}), 1, False),
        (("x", {"link": "cauchit"}), ("x", {"link": "t"}), 1, False),
        (("x", {"link": links.StudentT(df=30)}), ("x", {"link": "t"}), 1, False),
        (("x", {"guessing": 0.3}), ("x", {"guessing": True}), 1, False),
        ("x + (x || g)", "x + (x | g)", 1, False),
        ("x + (1 | g)", "x + f + (1 | twin)", 1, False),
        (("x", {"link": "probit"}), ("x", {"link": "t"}), 1, True),
        (("x", {"link": "probit"}), ("x", {"link": "probit", "guessing": True}), 1, True),
        ("x", ("x + (1 | g)", {"nAGQ": 5}), 1, True),
        ("x", "x + f + (1 | g)", 2, True),
        ("x + (1 | g)", "x + (x || g)", 1, True),
        ("x + (1 | g)", "x + (x | g)", 2, True),
        ("x + (1 | site)", "x + (1 | site / g)", 1, True),
    ],
    ids=str,
)
def test_nested_fits(smaller, larger, df, mixture):
    smaller, larger = fitted(smaller), fitted(larger)
    table, statistic = anova(larger, smaller), 2 * (larger.llf - smaller.llf)
    row, tails = table.iloc[1], stats.chi2.sf(statistic, [df, df - 1])
    assert table["llf"].tolist() == [smaller.llf, larger.llf]
    assert (row["df"], row["statistic"]) == (df, pytest.approx(statistic))
    assert statistic > 1e-4
    expected = np.nansum(tails) / 2 if mixture else tails[0]
    assert row["p_value"] == pytest.approx(expected, rel=1e-9, abs=0)
    assert ("mixture" in row["note"]) == mixture


@pytest.mark.parametrize(
    ("smaller", "larger"),
    [("x", "x + (x | g)"), (("x", {"link": "cloglog"}), ("x", {"link": "aranda-ordaz"}))],
    ids=str,
)
def test_other_boundaries_use_the_plain_chi_square_and_say_so(smaller, larger):
    row = anova(fitted(smaller), fitted(larger)).iloc[1]
    assert row["p_value"] == pytest.approx(stats.chi2.sf(row["statistic"], row["df"]), abs=0)
    assert "conservative" in row["note"]


@pytest.mark.parametrize(
    ("smaller", "larger"),
    [
        ("f", "x + h"),
        ("x", ("x + f", {"link": "probit"})),
        ("x", ("x", {"link": "t"})),
        ("f + offset(x)", "f + h"),
        (("x", {"scale": "f"}), "x + f + h"),
        (("x", {"nominal": "f"}), "x * f + h + site"),
        ("x", ("x + f + h", {"threshold": "equidistant"})),
        (("x", {"guessing": 0.1}), "x + f"),
        ("x + (1 | h)", "x + f + (1 | g)"),
        ("x + (1 | site)", "x + f + (1 | g)"),
        ("x + (x | g)", "x + f + h + (x || g)"),
        ("x + (1 | g)", "x + C(g)"),
        (("offset(x)", {"scale": "b"}), ("f + offset(x)", {"scale": "flipped"})),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::clmpy.ConvergenceWarning")
def test_fits_that_are_not_nested_get_criteria_but_no_p_value(smaller, larger):
    fits = fitted(smaller), fitted(larger)
    table = anova(*fits)
    assert table[["df", "statistic", "p_value"]].isna().all(axis=None)
    assert "not nested" in table["note"].iloc[1]
    assert_allclose(table[["aic", "bic"]], [[fit.aic, fit.bic] for fit in fits])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: clm("y ~ x + f", DATA.iloc[1:]), "different rows"),
        (lambda: clm("y ~ x + z", DATA.assign(z=DATA["h"].where(DATA.index > 0))), "1 dropped"),
        (lambda: clm("y ~ x + f", DATA, weights=1 + DATA["b"]), "different weights"),
        (lambda: clm("h ~ x + f", DATA), "responses differ"),
        (lambda: clm("y ~ x + f", DATA.assign(y=DATA["y"].clip(2))), "responses differ"),
        (lambda: clm("y ~ x + f", DATA, levels=[1, 3, 2, 4]), "different orders"),
        (lambda: clmm("y ~ x + f + (1 | g)", DATA, nAGQ=5), "one nAGQ"),
        (lambda: clm("y ~ x + f", DATA, cluster="g"), "wald_test"),
        (lambda: "y ~ x + f", "two or more fits"),
    ],
)
def test_fits_that_are_not_comparable_are_refused(other, message):
    with pytest.raises(ClmError, match=message):
        anova(fitted(("x + (1 | g)", {"nAGQ": 1})), other())


def test_the_order_of_rows_does_not_matter():
    shuffled = clm("y ~ f + C(h)", DATA.sample(frac=1, random_state=0))
    expected = anova(fitted("f"), fitted("f + C(h)"))["p_value"]
    assert_allclose(anova(fitted("f"), shuffled)["p_value"], expected, 1e-8)


def test_comparisons_in_a_loop_outlive_changes_to_the_frame():
    def fits(frame):
        for power in (2, 3):
            frame["z"] = frame["x"] ** power
            yield clm("y ~ x", frame), clm("y ~ x + z + I(h ** power)", frame)
        frame[["x", "y", "z", "h"]] = 0

    for power, (smaller, larger) in zip((2, 3), list(fits(DATA.copy())), strict=True):
        alone = fitted(f"x + I(x ** {power}) + I(h ** {power})")
        expected = 2 * (alone.llf - fitted("x").llf)
        assert anova(smaller, larger)["statistic"].iloc[1] == pytest.approx(expected)
        assert_allclose(larger.drop1()["statistic"], alone.drop1()["statistic"], 1e-6)
        assert larger.update(link="probit").llf == pytest.approx(alone.update(link="probit").llf)


@pytest.mark.parametrize(
    ("changes", "model"),
    [
        ({"formula": ". ~ . - f"}, ("x + (1 | g)", {"scale": "f"})),
        ({"formula": ". ~ . - (1 | g)"}, ("x + f", {"scale": "f"})),
        ({"formula": ". ~ . + h", "data": DATA}, ("x + f + h + (1 | g)", {"scale": "f"})),
        ({"scale": None, "link": "probit"}, ("x + f + (1 | g)", {"link": "probit"})),
        ({"scale": ". + x", "nAGQ": 3}, ("x + f + (1 | g)", {"scale": "f + x", "nAGQ": 3})),
        ({"cov_type": "robust"}, ("x + f + (1 | g)", {"scale": "f", "cov_type": "robust"})),
        ({"weights": "h", "data": DATA}, ("x + f + (1 | g)", {"scale": "f", "weights": "h"})),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_update_equals_a_new_fit(changes, model):
    found, expected = fitted(("x + f + (1 | g)", {"scale": "f"})).update(**changes), fitted(model)
    assert type(found) is (CLMMResult if "|" in model[0] else CLMResult)
    assert found.params.index.equals(expected.params.index)
    assert_allclose([found.params, found.bse], [expected.params, expected.bse], 1e-6)


def test_update_keeps_the_rows_and_the_chosen_nodes():
    gappy = DATA.assign(z=DATA["h"].where(DATA.index > 9))
    fit = clmm("y ~ x + z + (1 | g)", gappy, nAGQ="auto")
    smaller = fit.update(". ~ . - z")
    assert (smaller.nobs, smaller.nAGQ) == (290, fit.nAGQ)
    expected = fit.drop1().loc["z", "statistic"]
    assert anova(smaller, fit)["statistic"].iloc[1] == pytest.approx(expected, abs=1e-6)
    with pytest.raises(ClmError, match="'z' is missing in 10"):
        clm("y ~ x", gappy).update(". ~ . + z", gappy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"formula": DATA}, "data="),
        ({"formula": ". ~ . + f"}, "data="),
        ({"data": DATA[["y"]].iloc[:50]}, "no column 'x'"),
        ({"lnk": "probit"}, "'link'"),
        ({"nAGQ": 5}, "random terms"),
    ],
)
def test_update_refusals(changes, message):
    with pytest.raises(ClmError, match=message):
        fitted("x").update(**changes)
