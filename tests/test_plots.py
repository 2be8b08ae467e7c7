import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import trapezoid

from clmpy import ClmError, clm, clmm, datasets, plots, pool

WINE, HOUSING = datasets.load_wine(), datasets.load_housing()
RNG = np.random.default_rng(0)
N = 4000
DATA = pd.DataFrame(
    {"x": RNG.normal(size=N), "arm": RNG.choice(["a", "b"], N), "g": np.arange(N) % 50}
)
DATA["score"] = DATA.eval("x + 0.5 * x**2") + RNG.logistic(size=N)
DATA["y"] = np.digitize(DATA["score"], [-1, 0.5, 2])


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def wine():
    return clm("rating ~ temp + contact", WINE)


@pytest.fixture(scope="module")
def mixed():
    return clmm("rating ~ temp + contact + (1 | judge)", WINE)


def heights(axis):
    return np.array([[bar.get_height() for bar in bars] for bars in axis.containers])


def words(texts):
    return [text.get_text() for text in texts]


def test_importing_loads_no_matplotlib():
    code = "import sys, clmpy; clmpy.plots; print('matplotlib' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_bars_are_the_predicted_probabilities_of_their_panel(mixed):
    figure = plots.probabilities(mixed, "temp", by="contact", random="marginal")
    for axis, contact in zip(figure.axes, ["no", "yes"], strict=True):
        expected = mixed.predict({"temp": ["cold", "warm"], "contact": contact}, random="marginal")
        assert axis.get_title() == f"contact: {contact}"
        assert_allclose(heights(axis).T, expected)
    assert words(figure.legends[0].get_texts()) == list("12345")


def test_curves_and_bands_are_the_predictions():
    fit = clm("y ~ bs(x, df=4) + arm", DATA)
    axis = plots.probabilities(fit, "x", at={"arm": "b"})
    for level, (line, band) in enumerate(zip(axis.lines, axis.collections, strict=True)):
        table = fit.predict_ci({"x": line.get_xdata(), "arm": "b"}).query(f"level == {level}")
        assert_allclose(line.get_ydata(), table["estimate"], atol=1e-12)
        assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(table["upper"].max())


def test_means_are_dodged_by_the_second_factor_and_panelled_by_the_rest():
    means = clm("Sat ~ Infl * Type + Cont", HOUSING, weights="Freq").marginal_means(
        ["Infl", "Type"], by="Cont", which="mean"
    )
    axis = means.plot().axes[1]
    drawn = np.concatenate([line.get_xydata() for line in axis.lines])
    assert_allclose(drawn[:, 1], means.table.query("Cont == 'High'")["estimate"])
    assert np.unique(drawn[:, 0]).size == 12


def test_an_empty_cell_is_marked():
    fit = clm("rating ~ temp * contact", WINE.query("temp == 'cold' or contact == 'no'"))
    assert words(plots.marginal_means(fit, "temp", "contact").texts) == ["n.e."]
    assert words(plots.probabilities(fit, "temp", "contact").axes[1].texts) == ["n.e."]
    assert words(plots.latent(fit).texts) == ["not estimable"]
    assert words(plots.coefficients(fit).texts) == ["aliased"]


def test_observed_and_fitted_proportions_count_the_weights():
    fit = clm("Sat ~ Infl + Type", HOUSING, weights="Freq")
    axis = plots.observed(fit, HOUSING["Cont"]).axes[0]
    low = HOUSING[HOUSING["Cont"] == "Low"]
    counts = low.groupby("Sat", observed=True)["Freq"].sum()
    assert_allclose(heights(axis)[0], counts / counts.sum())
    assert_allclose(axis.lines[0].get_ydata(), np.average(fit.predict(low), 0, low["Freq"]))


def test_many_groups_give_a_scatter_and_an_unnamed_caterpillar():
    fit = clmm(
        "y ~ arm + (1 | g)", DATA.assign(y=DATA["y"].mask(DATA["g"] < 9, 3 - DATA["y"] // 2))
    )
    lowest = plots.observed(fit, "g").lines[0]
    assert_allclose(lowest.get_xdata(), fit.predict()[0].groupby(DATA["g"]).mean())
    assert_allclose(
        lowest.get_ydata(), (DATA["y"] == 0).groupby(DATA["g"]).mean() * (np.arange(50) > 8)
    )
    assert (
        plots.random_effects(fit, ax=plt.subplots(figsize=(3, 3))[1]).get_ylabel() == "g, by rank"
    )


def test_latent_areas_are_the_probabilities():
    fit = clm("rating ~ temp", WINE, scale="temp", link="probit")
    axis = plots.latent(fit)
    for row, line in enumerate(axis.lines):
        x, y = line.get_xdata(), line.get_ydata() + row
        below = [
            trapezoid(y[x <= cut], x[x <= cut]) / trapezoid(y, x)
            for cut in fit.thresholds["estimate"]
        ]
        expected = fit.predict({"temp": [["cold", "warm"][row]]}, "cumprob")
        assert_allclose(below, expected.iloc[0, :-1], atol=3e-3)


def test_the_caterpillar_is_sorted_and_named(mixed):
    axis, table = plots.random_effects(mixed), mixed.ranef().sort_values("estimate")
    assert_allclose(axis.lines[0].get_xdata(), table["estimate"])
    assert words(axis.get_yticklabels()) == [*map(str, table["level"])]


def test_the_forest_shows_odds_ratios_on_a_log_axis(wine):
    axis = plots.coefficients(wine, exponentiate=True)
    limits = np.array(axis.collections[0].get_segments())[:, :, 0]
    assert_allclose(limits, np.exp(wine.conf_int().iloc[4:]))
    assert axis.get_xscale() == "log"


def test_the_trend_shows_a_missed_quadratic_term():
    wrong, right = (
        plots.residuals(clm(formula, DATA), "x", seed=0).lines
        for formula in ("y ~ x", "y ~ x + I(x^2)")
    )
    trend = wrong[0].get_ydata()
    assert min(trend[0], trend[-1]) > 0.5 > -0.1 > trend[50]
    assert np.abs(right[0].get_ydata()).max() < 0.25
    assert len(wrong[1].get_xdata()) < N


def test_a_thinned_qq_plot_keeps_the_extremes():
    fit = clm("y ~ x", DATA)
    drawn, values = plots.qq(fit, seed=1).lines[-1].get_ydata(), fit.residuals("quantile", 1)
    assert len(drawn) < N
    assert_allclose([drawn[:5], drawn[-5:]], [values.nsmallest(5), values.nlargest(5)[::-1]])


def test_residuals_follow_their_rows_through_weights_and_missing_values():
    data = HOUSING.assign(Infl=HOUSING["Infl"].mask(HOUSING.index < 5), Freq=HOUSING["Freq"] % 7)
    fit = clm("Sat ~ Infl", data, weights="Freq")
    values = fit.residuals("quantile", seed=0)
    means = values.groupby(data["Type"][values.index].array, observed=True).mean()
    assert_allclose(plots.residuals(fit, data["Type"][::-1], seed=0).lines[0].get_ydata(), means)


def test_many_levels_are_thinned_or_merged():
    fit = clm("score ~ x + arm", DATA[:300])
    curves = plots.probabilities(fit, "x")
    assert (len(curves.lines), curves.get_ylabel()) == (9, "Cumulative probability")
    assert heights(plots.observed(fit, "arm").axes[0]).shape == (1, 8)
    assert len(plots.latent(fit).figure.legends[0].get_texts()) == 12


def test_labels_stay_text():
    names = {1: "_low", 2: r"$\bad{$", 3: "$5 to $9", 4: "a_b", 5: "50%"}
    data = pd.DataFrame(
        {
            "$y^$": WINE["rating"].cat.rename_categories(names),
            "$_$": WINE["temp"].cat.rename_categories(["_cold", "$^$"]),
            "$g_$": "$_" + WINE["judge"].astype(str) + "_$",
        }
    )
    fit = clmm("`$y^$` ~ `$_$` + (1 | `$g_$`)", data)
    bars = plots.probabilities(fit, "$_$")
    shown = words(bars.figure.legends[0].get_texts())
    assert [label.replace(r"\$", "$") for label in shown] == [*names.values()]
    others = plots.latent, plots.coefficients, plots.random_effects, plots.diagnostics
    for drawn in (
        bars,
        plots.observed(fit, "$_$"),
        plots.stacked(fit, "$_$"),
        *(plot(fit) for plot in others),
    ):
        drawn.figure.canvas.draw()  # as mathematics, these labels would not parse


def test_every_plot_draws_on_the_callers_axes(mixed):
    figure, axes = plt.subplots(3, 3)
    calls = [
        (plots.probabilities, "temp"),
        (plots.marginal_means, "temp", "contact"),
        (plots.observed, "judge"),
        (plots.profiles, "temp[T.warm]"),
        (plots.slices, "temp[T.warm]"),
        *zip([plots.latent, plots.coefficients, plots.random_effects, plots.residuals]),
    ]
    size = tuple(figure.get_size_inches())
    for axis, (plot, *arguments) in zip(axes.flat, calls, strict=True):
        assert plot(mixed, *arguments, ax=axis) is axis
        assert axis.has_data()
    assert (len(plt.get_fignums()), tuple(figure.get_size_inches())) == (1, size)


def test_refusals(wine):
    for message, call in {
        "needs a fit": lambda: plots.latent(WINE),
        "no random effects": lambda: plots.random_effects(wine),
        "pass it as a Series": lambda: plots.residuals(wine, "judge"),
        "each row of the fit": lambda: plots.observed(wine, WINE["judge"][:9]),
        "Did you mean 'temp'": lambda: plots.probabilities(wine, "tmp"),
        "2 panels": lambda: plots.probabilities(wine, "temp", "contact", ax=plt.gca()),
        "no location": lambda: plots.coefficients(clm("rating ~ 1", WINE)),
    }.items():
        with pytest.raises(ClmError, match=message):
            call()


def test_a_caption_says_what_is_averaged_over(mixed):
    for axis in (plots.probabilities(mixed, "temp"), plots.latent(mixed, "temp")):
        caption = " ".join(axis.figure.get_supxlabel().split())
        assert "Averaged over contact with equal weights. Random effects are at zero" in caption
    axis = plots.probabilities(mixed, "temp", random="marginal", ax=plt.subplots()[1])
    assert "(the population)" in " ".join(axis.texts[0].get_text().split())
    assert "Subject-specific" in plots.coefficients(mixed, exponentiate=True).get_xlabel()


@pytest.mark.parametrize("options", [{}, {"guessing": 0.01}])
def test_the_deciles_drawn_are_those_of_the_whole_table(options):
    data = DATA[:300].assign(score=DATA["score"][:300].rank() // (10 if options else 1))
    levels = sorted(set(data["score"]), reverse=True)
    fit = clm("score ~ x + arm", data, levels=levels, **options)
    axis = plots.probabilities(fit, "arm")
    legend, table = axis.figure.legends[0], fit.marginal_means("arm", which="cumprob").table
    assert legend.get_title().get_text() == "score ≥"
    for name, line, bars in zip(legend.get_texts(), axis.lines, axis.collections, strict=True):
        own = table[table["level"] == int(name.get_text())]
        assert_allclose(line.get_ydata(), own["estimate"])
        assert_allclose(np.array(bars.get_segments())[:, :, 1], own[["lower", "upper"]])


def widths(axis):
    return np.array([[bar.get_width() for bar in bars] for bars in axis.containers]).T / 100


def test_stacked_bars_are_each_groups_shares():
    fit = clm("Sat ~ Infl + Type", HOUSING, weights="Freq")
    counts = HOUSING.pivot_table("Freq", "Type", "Sat", "sum", observed=True)
    axis = plots.stacked(fit, "Type", observed=True)
    assert_allclose(widths(axis), counts.div(counts.sum(axis=1), axis=0))
    assert words(axis.get_yticklabels())[0] == "Tower\n(n = 400)"
    totals = (
        fit.predict().mul(HOUSING["Freq"], axis=0).groupby(HOUSING["Type"], observed=True).sum()
    )
    assert_allclose(widths(plots.stacked(fit, "Type")), totals.div(counts.sum(axis=1), axis=0))


def test_diverging_bars_are_centred_on_the_middle_of_the_scale(wine):
    for bar in plots.stacked(wine, "temp", diverging=True).containers[2]:
        assert bar.get_x() == pytest.approx(-bar.get_width() / 2)
    even = plots.stacked(clm("y ~ arm", DATA), "arm", diverging=True)
    assert [bar.get_x() for bar in even.containers[2]] == [0, 0]


def test_stacked_bars_of_survey_and_pooled_fits():
    data = DATA[:200].assign(w=np.exp(DATA["x"] / 2))
    fit = clm("y ~ arm", data, weights="w", weight_type="sampling")
    shares = pd.crosstab(data["arm"], data["y"], data["w"], aggfunc="sum", normalize="index")
    assert_allclose(widths(plots.stacked(fit, "arm", observed=True)), shares)
    fits = [clm("y ~ arm + x", DATA[start : start + 200].reset_index()) for start in (0, 200)]
    each = [widths(plots.stacked(fit, "arm")) for fit in fits]
    assert_allclose(widths(plots.stacked(pool(fits), "arm")), np.mean(each, axis=0))
    with pytest.raises(ClmError, match="differ between the imputations"):
        plots.stacked(pool(fits), "x")


@pytest.fixture(scope="module")
def panel():
    rng, names = (
        np.random.default_rng(1),
        [f"Salted caramel $_{k}_$, new recipe" for k in range(14)],
    )
    data = pd.DataFrame({"product": np.repeat(names, 100), "id": np.arange(1400) % 100})
    latent = rng.normal(size=14).repeat(100) + rng.normal(size=100)[data["id"]]
    data["liking"] = np.digitize(latent + rng.logistic(size=1400), np.linspace(-3, 3, 8))
    data["region"] = np.where(data["id"] < 50, "North and Midlands", "South")
    return clmm("liking ~ product + region + (1 | id)", data)


def test_names_are_all_there_and_apart_at_a_columns_width(panel):
    for count, axis in [
        (100, plots.random_effects(panel)),
        (14, plots.stacked(panel, "product", diverging=True)),
        (14, plots.probabilities(panel, "product")),
        (14, plots.marginal_means(panel, "product", "region")),
        (14, plots.marginal_means(panel, "product", letters=True)),
    ]:
        axis.figure.set_figwidth(3.4)
        axis.figure.canvas.draw()
        places = axis.transData.transform([(0, y) for y in axis.get_yticks()])[:, 1]
        label = axis.get_yticklabels()[0]
        points = label.get_size() * (label.get_text().count("\n") + 1)
        assert (
            len(places) == count and abs(np.diff(places)).min() * 72 / axis.figure.dpi > points - 1
        )
        assert axis.get_position().width > 0.3
        assert all(box.get_window_extent().x0 >= 0 for box in axis.figure.legends)


def test_many_bars_of_probabilities_are_stacked(panel):
    table = panel.marginal_means("product", which="prob").table
    assert_allclose(widths(plots.probabilities(panel, "product")).T.ravel(), table["estimate"])


def test_an_interaction_has_lines_and_a_single_series_has_none(wine, panel):
    assert plots.marginal_means(wine, "temp", "contact").lines[0].get_linestyle() == "-"
    assert plots.marginal_means(wine, "temp").lines[0].get_linestyle() == "None"
    means = panel.marginal_means("product", "region")
    drawn = np.concatenate([line.get_xdata() for line in means.plot().lines])
    assert_allclose(drawn, means.table["estimate"])


def test_sorted_means_keep_their_names_and_letters(panel):
    means = panel.marginal_means("product", "region", which="mean")
    axis = means.plot(letters="holm").axes[1]
    table = means.letters("holm").query("region == 'South'").sort_values("estimate")[::-1]
    assert_allclose(axis.lines[0].get_xdata(), table["estimate"])
    assert words(axis.texts) == table["letters"].tolist()
    names = [" ".join(name.replace("\\", "").split()) for name in words(axis.get_yticklabels())]
    assert names == table["product"].tolist()
    with pytest.raises(ClmError, match="one mean for each cell"):
        plots.marginal_means(panel, "product", which="prob", letters=True)


def test_the_forest_has_labels_and_names_hazard_ratios():
    fit = clm("rating ~ C(temp, Sum) + contact", WINE, link="cloglog")
    axis = plots.coefficients(fit, exponentiate=True, labels={"contact": "Skins"})
    assert words(axis.get_yticklabels()) == ["temp: cold vs mean", "Skins: yes"]
    assert axis.get_xlabel().startswith("Hazard ratio")
    assert_allclose(axis.lines[0].get_xdata(), np.exp(-fit.params.iloc[4:]))
    pooled = pool([fit, fit.update(data=WINE[2:])])
    assert_allclose(plots.coefficients(pooled).lines[0].get_xdata(), pooled.params.iloc[4:])


def test_a_pooled_fit_is_shown_the_plots_that_take_it(wine):
    with pytest.raises(ClmError, match=r"marginal_means\(...\).plot"):
        plots.marginal_means(pool([wine, wine]), "temp")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"which": "exceedance", "level": 2}, "P(response ≤ 2)"),
        ({"which": "cumprob", "level": 2}, "P(response ≥ 2)"),
        ({"which": "prob", "level": 2}, "P(response = 2)"),
        ({"which": "quantile"}, "Median response"),
        ({"which": "quantile", "q": 0.25}, "0.25 quantile of response"),
    ],
)
def test_the_axis_names_a_single_level_or_quantile(options, expected):
    data = DATA[:200].assign(response=lambda d: (5 * d["score"]).round().astype(int))
    fit = clm("response ~ arm", data, levels=sorted({*data["response"]}, reverse=True))
    means = fit.marginal_means("arm", **options)
    assert means.plot(letters=True).get_xlabel() == expected
    axis = means.plot()
    assert axis.get_ylabel() == expected and not axis.get_legend() and not axis.figure.legends


def test_many_chosen_levels_or_quantiles_are_spread_over_their_range():
    fit = clm("score ~ arm", DATA[:300].assign(score=lambda d: d["score"] - 100))
    for options in (
        {"which": "quantile", "q": np.arange(1, 20) / 20},
        {"which": "exceedance", "level": np.arange(-96, -103, -0.5)},
    ):
        legend = fit.marginal_means("arm", **options).plot().figure.legends[0]
        assert len(legend.get_texts()) >= 6
