import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from clmpy import ClmError, clm, clmm, datasets
from clmpy.effects.contrasts import adjusted, letter_groups
from tests import references
from tests.references import cases

WINE, HOUSING = datasets.load_wine(), datasets.load_housing()


@cases("inference", "marginal_means")
def test_means_and_tukey_contrasts_equal_emmeans(case):
    fit, within = references.fit(case), 1e-3 if "|" in case["formula"] else 1e-6
    means = fit.marginal_means(
        case["factors"], case["by"], case["at"], case["which"], weights=case["weights"]
    )
    centre = fit.thresholds["estimate"].mean() if case["which"] == "latent" else 0
    for name in case["factors"]:
        assert means.table[name].astype(str).tolist() == case["means"][name]
    assert_allclose(means.table["estimate"] - centre, case["means"]["estimate"], atol=within)
    if case["which"] != "latent":  # emmeans' centring adds the thresholds' error
        assert_allclose(means.table["std_error"], case["means"]["std_error"], atol=within)
    contrasts = means.contrasts()
    for name in ("estimate", "std_error", "p_value", "lower", "upper"):
        assert_allclose(contrasts[name], case["contrasts"][name], atol=within, err_msg=name)


@pytest.mark.parametrize("which", ["latent", "prob", "mean"])
@pytest.mark.parametrize("random", ["zero", "marginal"])
def test_a_cell_with_nothing_to_average_is_a_prediction(which, random):
    fit = clmm("rating ~ temp + (1 | judge)", WINE, scale="temp", guessing=0.02)
    ours = fit.marginal_means("temp", which=which, random=random).table
    predicted = fit.predict_ci({"temp": ["cold", "warm"]}, which, random=random)
    columns = ["estimate", "std_error", "lower", "upper"]
    assert_allclose(ours.sort_values("temp", kind="stable")[columns], predicted[columns], atol=1e-9)


@pytest.mark.parametrize("which", ["prob", "mean"])
def test_many_levels_keep_the_thresholds_uncertainty(which):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"arm": rng.choice(["a", "b"], 200), "y": rng.normal(size=200)})
    fit = clm("y ~ arm", data)
    ours = fit.marginal_means("arm", which=which).table.sort_values("arm", kind="stable")
    assert_allclose(ours["std_error"], fit.predict_ci({"arm": ["a", "b"]}, which)["std_error"])


def test_control_and_custom_contrasts_and_odds_ratios():
    fit = clm("Sat ~ Infl + Type + Cont", HOUSING, weights="Freq")
    means = fit.marginal_means("Infl")
    control = means.contrasts("control", "none")
    assert control["contrast"].tolist() == ["Medium - Low", "High - Low"]
    assert_allclose(control["p_value"], fit.pvalues[["Infl[T.Medium]", "Infl[T.High]"]])
    custom = means.contrasts({"trend": [-1, 0, 1], "top": {"High": 1, "Low": -1}})
    assert_allclose(custom["estimate"], fit.params["Infl[T.High]"])
    ratios = means.contrasts("control", "none", control="Low", exponentiate=True)
    expected = fit.tidy(exponentiate=True).loc[["Infl[T.Medium]", "Infl[T.High]"]]
    assert_allclose(
        ratios[["estimate", "lower", "upper"]], expected[["estimate", "lower", "upper"]]
    )
    with pytest.raises(ClmError, match="logit"):
        fit.update(link="probit").marginal_means("Infl").contrasts(exponentiate=True)


def test_adjustments():
    z = np.array([2.5, -1.0, 3.1, 0.2, 2.0, 4.0])
    p = 2 * stats.norm.sf(np.abs(z))
    assert_allclose(adjusted(z, "bonferroni", 0.05)[0], np.minimum(6 * p, 1))
    assert_allclose(adjusted(z, "holm", 0.05)[0], p * [4, 2, 5, 1, 3, 6])
    tukey, reach = adjusted(z, "tukey", 0.05)
    assert_allclose(tukey, stats.studentized_range.sf(np.abs(z) * 2**0.5, 4, np.inf), rtol=1e-7)
    assert_allclose(reach * 2**0.5, 3.633, atol=5e-4)  # the tabled q(0.05; 4, ∞)


def test_cells_share_a_letter_unless_they_differ():
    assert letter_groups([0, 1, 2], [(0, 2)]) == {0: "a", 1: "ab", 2: "b"}
    means = clm("Sat ~ Infl + Type", HOUSING, weights="Freq").marginal_means("Type")
    letters = means.letters().set_index("Type")["letters"]
    for contrast, p in means.contrasts()[["contrast", "p_value"]].to_numpy():
        first, second = letters[contrast.split(" - ")]
        assert bool(set(first) & set(second)) == (p >= 0.05)


def test_an_empty_cell_is_marked_and_the_rest_keep_their_intervals():
    data = WINE[(WINE["temp"] == "cold") | (WINE["contact"] == "no")]
    fit = clm("rating ~ temp * contact", data)
    cells = fit.marginal_means(["temp", "contact"])
    assert cells.table["note"].tolist() == ["", "", "", "not estimable"]
    assert cells.table["upper"].isna().tolist() == [False, False, False, True]
    assert cells.contrasts()["p_value"].notna().sum() == 3
    assert fit.marginal_means("temp", which="mean").table["estimate"].isna().tolist() == [
        False,
        True,
    ]


def test_a_latent_contrast_is_estimable_where_the_empty_cell_cancels():
    data = HOUSING[(HOUSING["Type"] != "Tower") | (HOUSING["Cont"] == "Low")]
    fit = clm("Sat ~ Infl + Type * Cont", data, weights="Freq")
    means = fit.marginal_means("Infl")
    assert (means.table["note"] == "not estimable").all()
    control, names = means.contrasts("control", "none"), ["Infl[T.Medium]", "Infl[T.High]"]
    assert_allclose(control["estimate"], fit.params[names])
    assert_allclose(control["std_error"], fit.bse[names])
    by_type = fit.marginal_means("Type").contrasts()
    assert by_type["estimate"].isna().equals(by_type["contrast"].str.contains("Tower"))


@pytest.mark.filterwarnings("ignore::clmpy.ClmWarning")
def test_a_separated_cell_gives_no_confident_contrast():
    fit = clm(
        "rating ~ arm", WINE.assign(arm=WINE["temp"].astype(str).mask(WINE["rating"] == 5, "top"))
    )
    table = fit.marginal_means("arm", which="mean").contrasts()
    assert table["note"].tolist() == ["undetermined", "", "undetermined"]
    assert "infinite" in table.attrs["notes"][0]
    effects = fit.marginal_effects().query("which == 'mean'")
    assert effects["p_value"].isna().tolist() == [True, False]


def test_a_contrast_on_an_unused_level_says_why_it_has_no_test():
    fit = clm("rating ~ temp", WINE, levels=[0, 1, 2, 3, 4, 5])
    table = fit.marginal_means("temp", which="prob").contrasts()
    assert table["note"].tolist() == ["fixed by the model", *[""] * 5]


def test_letters_on_cumulative_probabilities():
    means = clm("rating ~ temp + contact", WINE).marginal_means("temp", "contact", which="cumprob")
    letters = means.letters()["letters"].to_numpy().reshape(-1, 2)
    assert (letters[:, 0] != letters[:, 1]).tolist() == (
        means.contrasts()["p_value"] < 0.05
    ).tolist()


def test_own_contrasts_are_read_by_label_and_checked():
    fit = clm("Sat ~ Infl", HOUSING, weights="Freq")
    means = fit.marginal_means(pd.Index(["Infl"]))
    table = means.contrasts({"top": pd.Series({"High": 1, "Medium": 0, "Low": -1})})
    assert_allclose(table["estimate"], fit.params["Infl[T.High]"])
    for line in ([1, "x", 0], [1, np.nan, 0], [0, 0, 0], [1, [1], 0], [1, -1], {"Low": "x"}, {}):
        with pytest.raises(ClmError, match="needs a number for each"):
            means.contrasts({"mine": line})
    with pytest.raises(ClmError, match="by name"):
        means.contrasts([1, -1, 0])
    with pytest.raises(ClmError, match="sum to zero"):
        means.contrasts({"sum": [0, 1, 1]}, exponentiate=True)
    with pytest.raises(ClmError, match="goes with"):
        means.contrasts({"top": [-1, 0, 1]}, control="Low")


def test_a_column_called_contrast_stays_apart():
    fit = clm("rating ~ temp + contrast", WINE.rename(columns={"contact": "contrast"}))
    assert fit.marginal_means("temp", "contrast").contrasts().columns.is_unique


def test_weights_equal_repeated_rows():
    data = HOUSING.assign(x=np.arange(72) % 5)
    tables = [
        clm("Sat ~ Infl + Type + x", frame, weights=weights)
        .marginal_means("Infl", which="prob", weights="proportional")
        .table[["estimate", "std_error"]]
        for frame, weights in [(data, "Freq"), (data.loc[data.index.repeat(data["Freq"])], None)]
    ]
    assert_allclose(*tables, rtol=1e-6)


def test_the_table_says_what_it_shows():
    fit = clmm("rating ~ temp + contact + (1 | judge)", WINE)
    text = " ".join(repr(fit.marginal_means("temp", which="mean", random="marginal")).split())
    assert "mean-score scale" in text
    assert "Averaged over contact with equal weights" in text
    assert "averaged over the random effects" in text


def test_refusals():
    fit = clm("rating ~ temp + log(x)", WINE.assign(x=np.arange(1, 73)), nominal="contact")
    with pytest.raises(ClmError, match="Did you mean 'temp'"):
        fit.marginal_means("tmp")
    with pytest.raises(ClmError, match="latent scale would hide"):
        fit.marginal_means("contact")
    with pytest.raises(ClmError, match="'x' is continuous"):
        fit.marginal_means("x")
    with pytest.raises(ClmError, match="no level 'hot'"):
        fit.marginal_means("temp", at={"temp": "hot"})
    with pytest.raises(ClmError, match="not a predictor"):  # it would be taken for x = 1
        fit.marginal_means("temp", at={"log(x)": 1})
    with pytest.raises(ClmError, match="flat list"):
        fit.marginal_means(["temp", ["contact"]])
    at = fit.marginal_means("x", at={"x": [1, np.e]}).contrasts()
    assert_allclose(at["estimate"], -fit.params["log(x)"])


@pytest.fixture(scope="module")
def ages():
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"age": rng.integers(20, 80, 500), "f": rng.choice([*"abc"], 500)})
    data = data.assign(z=rng.normal(size=500), g=np.arange(500) % 10, old=data["age"] > 60)
    latent = data["old"] * (data["f"] == "b") + data["age"] / 50 + rng.logistic(size=500)
    return data.assign(y=np.digitize(latent, [0, 1, 2]), both=data["old"] & (data["z"] > 0))


@pytest.mark.parametrize("weights", ["equal", "proportional"])
@pytest.mark.parametrize(
    ("term", "column", "rest"),
    [
        ("C(age > 60)", "old", ""),
        ("cut(age, c(0, 60, 100))", "old", ""),
        ("ifelse(age > 60, 1, 0)", "old", "+ age"),
        ("I((age > 60) & (z > 0))", "both", "+ (1 | g)"),
    ],
)
def test_a_factor_made_in_the_formula_is_averaged_like_a_column(ages, term, column, rest, weights):
    model = clmm if "|" in rest else clm
    made, given = (model(f"y ~ f * {name} {rest}", ages) for name in (term, column))
    figures = ["estimate", "std_error"]
    for ours, theirs in [("f", "f"), (term, column)]:
        assert_allclose(
            made.marginal_means(ours, which="prob", weights=weights).table[figures],
            given.marginal_means(theirs, which="prob", weights=weights).table[figures],
            atol=1e-6,
        )
    assert_allclose(
        made.marginal_effects(term)[figures], given.marginal_effects(column)[figures], atol=1e-6
    )
    assert f"Averaged over {term}" in made.marginal_means("f").table.attrs["notes"][0]
    assert_allclose(made.anchored(by="f")[figures], given.anchored(by="f")[figures], atol=1e-6)


def test_a_factor_made_in_the_formula_follows_chosen_values(ages):
    fit = clm("y ~ f * I(age > 60)", ages)
    table = fit.marginal_means("f", at={"age": 70}, which="mean").table
    assert_allclose(table["estimate"], fit.predict({"f": [*"abc"], "age": 70}, "mean"))
    with pytest.raises(ClmError, match="Choose values"):
        clm("y ~ f + I((age > 60) & (f == 'b'))", ages).marginal_means("f")


def test_a_factor_made_in_the_formula_is_averaged_on_dask(ages):
    frame = pytest.importorskip("dask.dataframe").from_pandas(ages, npartitions=2)
    formula = "y ~ f * cut(age, c(0, 40, 60, 100)) + I(1 * (z > 1)) + log(age)"
    tables = [clm(formula, d).marginal_means("f", which="mean").table for d in (frame, ages)]
    assert_allclose(*(table[["estimate", "std_error"]] for table in tables), rtol=1e-5)


def test_a_mixed_odds_ratio_is_subject_specific():
    fit = clmm("rating ~ temp + (1 | judge)", WINE)
    ratios = fit.marginal_means("temp").contrasts("control", exponentiate=True)
    assert ratios.attrs["title"] == "Subject-specific odds ratios of a higher rating"
    assert_allclose(ratios["estimate"], np.exp(fit.params["temp[T.warm]"]))
    population = fit.marginal_means("temp", random="marginal")
    assert "population" not in population.contrasts().attrs["notes"][0]
    with pytest.raises(ClmError, match="population odds ratio"):
        population.contrasts(exponentiate=True)


def test_labels_follow_the_order_of_the_levels():
    fit = clm("rating ~ temp", WINE, levels=[5, 4, 3, 2, 1])
    table = fit.marginal_means("temp", which="cumprob").table
    assert table.attrs["title"].endswith("P(Y ≥ level)")
    cold = fit.predict({"temp": ["cold"]})
    assert_allclose(table.query("level == 4")["estimate"].iloc[0], cold[4] + cold[5])
    assert "of a lower rating" in str(fit.marginal_means("temp").contrasts(exponentiate=True))
    assert "temp = warm is lower than" in fit.marginal_effects().attrs["notes"][0]
    assert "5 > 4 > 3" in str(fit.summary())
    assert "effect lowers ratings" in str(fit.summary())
    shuffled = clm("rating ~ temp", WINE, levels=[2, 1, 3, 4, 5])
    assert "favours later levels" in str(shuffled.summary())
    assert "at or before level" in str(shuffled.marginal_means("temp", which="cumprob"))


@pytest.mark.parametrize("method", ["tukey", "sidak", "holm", "bonferroni"])
def test_families_are_adjusted_one_by_one(method):
    z = np.array([[2.5, -1.0, 3.1], [2.0, np.nan, np.nan], [np.nan, 0.3, 2.2]])
    p, multipliers = adjusted(z, method, 0.05)
    for family, own, multiplier in zip(z, p, multipliers, strict=True):
        alone = adjusted(family[np.isfinite(family)], method, 0.05)
        assert_allclose(
            [*own[np.isfinite(family)], *multiplier[np.isfinite(family)]], np.concatenate(alone)
        )
    assert_allclose(p[1, 0], 2 * stats.norm.sf(2))
