import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from maketables import ETable
from numpy.testing import assert_allclose
from statsmodels.iolib.summary2 import summary_col

from clmpy import ClmError, Survey, clm, clmm, datasets, pool
from clmpy.report.tables import numbers

WINE = datasets.load_wine()
FORMULA = "rating ~ temp + contact"
CELLS = {"temp": ["cold", "warm"], "contact": "no"}


@pytest.fixture(scope="module")
def mixed():
    return clmm(f"{FORMULA} + (1 | judge)", WINE)


@pytest.fixture(scope="module")
def pooled():
    other = WINE.assign(rating=WINE["rating"].mask(WINE.index < 3, 4))
    return pool([clm(FORMULA, data) for data in (WINE, other)])


def rows(summary):
    """Return the cells of the coefficient table by name; a heading has none."""
    return {row[0].strip(): row[1:] for row in summary.content.grids[0].rows}


@pytest.mark.parametrize("link", ["cloglog", "loglog"])
def test_hazard_ratios_are_ratios_of_the_predicted_cumulative_hazards(link):
    def ratios(fit):
        below = fit.predict(CELLS, "cumprob").to_numpy()[:, :-1]
        cold, warm = -np.log(1 - below if link == "cloglog" else below)
        return warm / cold

    fit = clm(FORMULA, WINE, link=link)
    row = fit.tidy(exponentiate=True).loc["temp[T.warm]"]
    assert_allclose(ratios(fit), row["estimate"])
    contrast = fit.marginal_means("temp").contrasts(reverse=True, exponentiate=True)
    figures = ["estimate", "std_error", "statistic", "lower", "upper"]
    assert_allclose(contrast[figures].iloc[0], row[figures].tolist())
    assert str(contrast).startswith("Hazard ratios") and contrast["contrast"][0] == "warm / cold"
    assert row["lower"] < row["estimate"] < row["upper"]
    assert np.sign(row["statistic"]) == np.sign(np.log(row["estimate"]))
    assert row["note"] == ("sign reversed" if link == "cloglog" else "")
    text = " ".join(str(fit.summary(exponentiate=True)).split())
    assert (
        f"hazard ratios of stopping at a level, starting from {1 + 4 * (link == 'loglog')}" in text
    )

    merged = WINE.assign(rating=WINE["rating"].astype(int).clip(2, 4))
    nominal = clm("rating ~ contact", merged, nominal="temp", link=link)
    assert_allclose(ratios(nominal), nominal.tidy(True).query("role == 'nominal'")["estimate"])


def test_an_exponentiated_table_marks_what_was_left_and_what_was_reversed():
    fit = clmm("rating ~ temp + (1 | judge)", WINE, nominal="contact")
    assert dict(fit.tidy(exponentiate=True)[["role", "note"]].to_numpy()) == {
        "threshold": "not exponentiated",
        "nominal": "sign reversed",
        "location": "",
        "sd": "not exponentiated",
    }
    table = rows(fit.summary(exponentiate=True, digits=2))
    assert [name for name, cells in table.items() if not cells] == [
        "Location (odds ratios)",
        "Nominal (odds ratios; sign reversed: exp(-coef))",
        "Thresholds (not exponentiated)",
    ]
    assert table["temp[T.warm]"][0] == f"{np.exp(fit.params['temp[T.warm]']):.2f}"
    assert table["1|2"][0] == f"{fit.params['1|2']:.2f}"


def test_tidy_takes_profile_limits(mixed, pooled):
    table, limits = mixed.tidy(method="profile"), mixed.conf_int(method="profile")
    assert_allclose(table[["lower", "upper"]], limits)
    assert "profile likelihood" in table.as_text() and r"\toprule" in table.as_latex()
    fit = clm(FORMULA, WINE, link="cloglog")
    ratios = fit.tidy(True, method="profile").loc["temp[T.warm]", ["upper", "lower"]]
    assert_allclose(ratios.tolist(), np.exp(-fit.conf_int(method="profile").loc["temp[T.warm]"]))
    for refused in (pooled, fit.update(cluster="judge", data=WINE)):
        with pytest.raises(ClmError, match="profile"):
            refused.tidy(method="profile")


def test_many_thresholds_keep_their_wald_limits():
    x, noise = np.random.default_rng(0).normal(size=(2, 250))
    fit = clm("y ~ x", {"x": x, "y": x + noise})
    limits = fit.tidy(method="profile")[["lower", "upper"]]
    assert_allclose(limits[:-1], fit.conf_int()[:-1])
    assert_allclose(limits[-1:], fit.conf_int(method="profile", params="x"))


@pytest.mark.parametrize(
    ("term", "short", "readable"),
    [
        ("C(temp, Treatment(reference='warm'))", "temp[T.cold]", "Heat: cold"),
        ("relevel(temp, ref='warm')", "temp[T.cold]", "Heat: cold"),
        ("C(temp, Poly)", "temp.Linear", "Heat: Linear"),
        (
            "C(temp, Sum) * contact",
            "temp[S.cold]:contact[T.yes]",
            "Heat: cold vs mean × contact: yes",
        ),
        ("C(temp == 'warm')", "C(temp == 'warm')[T.True]", "C(temp == 'warm'): True"),
    ],
)
def test_coded_contrasts_print_under_their_column(term, short, readable):
    fit = clm(f"rating ~ {term}", WINE)
    assert rows(fit.summary())[short][0] == f"{fit.params.iloc[-1]:.4f}"
    assert readable in rows(fit.summary(labels={"temp": "Heat"}))
    assert fit.params.index[-1].startswith(term.split(" * ")[0])


def test_labels_reach_every_part_and_stay_text(mixed, pooled):
    labels = {"temp": r"<b>\1 & 5%", "contact[T.yes]": "Skins", "1|2": "First", "judge": "Taster"}
    labels |= {"rating": "Bitterness", "absent": "Ignored"}
    for fit in (mixed, pooled):
        summary = fit.summary(labels=labels)
        assert {r"<b>\1 & 5%: warm", "Skins", "First"} <= set(rows(summary))
        assert dict(summary.content.facts)["Response"] == "Bitterness"
        assert "<b>" not in summary.as_html() and r"\& 5\%" in summary.as_latex()
    assert mixed.summary(labels=labels).content.grids[1].rows[0][0] == "Taster"
    for options in ({"labels": ["a"]}, {"digits": -1}, {"digits": 2.5}, {"digits": 10**6}):
        with pytest.raises(ClmError, match=next(iter(options))):
            mixed.summary(**options)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=6))
def test_a_column_has_one_format(values):
    shapes = {re.sub(r"^-?\d+|(?<=e).*", "", cell) for cell in numbers(values)}
    assert len({(len(shape), "e" in shape) for shape in shapes}) == 1


def test_a_small_effect_keeps_its_digits():
    fit = clm("rating ~ temp + x", WINE.assign(x=pd.Series(range(72)) * 100.0))
    table = rows(fit.summary())
    assert float(table["x"][1]) == pytest.approx(fit.bse["x"], rel=0.05)
    assert len({len(c.split(".")[1]) for row in table.values() for c in row[:2] + row[4:]}) == 1


@pytest.fixture(scope="module")
def fits(mixed, pooled):
    survey = clm(FORMULA, WINE, weights=np.linspace(1, 2, 72), weight_type="sampling")
    return [clm("rating ~ temp", WINE), survey, pooled, mixed]


def test_maketables_sets_summaries_side_by_side(fits, mixed):
    labels = {"temp": "<b>Heat [C]: crush", "rating": "Bitterness"}
    summaries = [fit.summary(exponentiate=True, labels=labels) for fit in fits]
    table = ETable(summaries, coef_fmt="b:.2f (ci95l:.2f, ci95u:.2f)")
    cells = table.df.droplevel(0)["Bitterness"]
    for fit, cell in zip(fits, cells.loc["<b>Heat [C]: crush: warm"], strict=True):
        row = fit.tidy(exponentiate=True).loc["temp[T.warm]"]
        assert cell == "{estimate:.2f} ({lower:.2f}, {upper:.2f})".format(**row)
    assert cells.loc["AIC"].tolist() == [f"{fits[0].aic:.3f}", "-", "-", f"{mixed.aic:.3f}"]
    assert cells.loc["sd(Intercept|judge)"].iloc[-1] == f"{mixed.varcorr()['sd'].item():.3f}"
    assert "1|2 (not exponentiated)" in cells.index
    assert "judge (9)" in table.make(type="tex")
    assert "&lt;b&gt;Heat" in table.make(type="gt").as_raw_html()
    assert "Bitterness" in table.make(type="docx").tables[0].rows[0].cells[1].text


def test_maketables_takes_bare_fits_for_statsmodels_results(fits):
    cells = ETable(fits, model_stats=["aic"]).df.droplevel(0)["rating"]
    assert cells.loc["AIC"].tolist()[:3] == [f"{fits[0].aic:.3f}", "-", "-"]


def test_summary_col(fits, mixed):
    table = summary_col(fits[:3], info_dict={"AIC": lambda fit: f"{fit.aic:.1f}"}).tables[0]
    assert table.loc["temp[T.warm]"].tolist() == [
        f"{f.params['temp[T.warm]']:.4f}" for f in fits[:3]
    ]
    assert table.loc["AIC"].tolist() == [f"{fits[0].aic:.1f}", "", ""]
    table = summary_col([fit.summary().as_statsmodels() for fit in fits]).tables[0]
    assert table.loc["temp[T.warm]"].iloc[-1] == f"{mixed.params['temp[T.warm]']:.4f}"
    assert table.loc["Groups"].tolist() == ["", "", "", "judge (9)"]


def test_hazard_ratios_are_those_of_a_person_period_regression():
    periods = pd.concat(
        WINE.assign(period=k, stops=1.0 * (WINE["rating"] == k))[WINE["rating"] >= k]
        for k in range(1, 5)
    ).reset_index()
    family = sm.families.Binomial(sm.families.links.CLogLog())
    glm = sm.formula.glm("stops ~ C(period) + temp + contact", periods, family=family)
    expected = glm.fit(method="newton", disp=False)
    table = clm(FORMULA, WINE, link="cloglog").tidy(exponentiate=True).iloc[4:]
    assert_allclose(table["estimate"], np.exp(expected.params[table.index]), 1e-5)
    assert_allclose(table[["lower", "upper"]], np.exp(expected.conf_int().loc[table.index]), 1e-4)


def test_a_fact_too_long_for_its_column_gets_a_line_of_its_own():
    data = WINE.assign(w=1.0, the_primary_sampling_unit=WINE["judge"])
    fit = clm(FORMULA, data, survey=Survey("w", cluster="the_primary_sampling_unit"))
    lines = fit.summary().as_text().splitlines()
    assert "First-stage units:  9 (the_primary_sampling_unit)" in lines
    assert max(map(len, lines)) == len(lines[1])
