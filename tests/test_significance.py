"""Every test and limit follows the fit's reference distribution."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import clmpy
from clmpy import clm, clmm, datasets, sensory
from clmpy.effects.contrasts import adjusted
from clmpy.fitting.fit import Fit
from clmpy.fitting.reference import Adjustment
from clmpy.significance import NullDistribution

WINE = datasets.load_wine()
FORMULA = "rating ~ temp + contact"
INFLATION, DF = 1.3, 5.0
CRITICAL = INFLATION * stats.t.isf(0.025, DF)
SAME_LIMITS = 2 * stats.norm.sf(CRITICAL)  # the alpha at which normal limits are as wide
N = DF * INFLATION**2  # a normal linear model of N observations has LR = N log(1 + Wald / N)
SAME_PROFILE_LIMITS = stats.chi2.sf(N * np.log1p(CRITICAL**2 / N), 1)


@dataclass
class Constant:
    """The same adjustment for everything."""

    inflation: float = INFLATION
    den_df: float = DF
    description = "Tests use a stand-in."
    no_test = "rests on one cluster"

    def each(self, gradients):
        return Adjustment(*np.outer([self.inflation, self.den_df], np.ones(len(gradients))))

    def joint(self, gradients):
        self.asked = gradients
        return Adjustment(np.array(self.inflation), np.array(self.den_df))


@pytest.fixture
def refer(monkeypatch):
    def to(reference):
        monkeypatch.setattr(Fit, "reference", reference)
        monkeypatch.setattr(Fit, "is_corrected", reference is not None)

    return to


@pytest.fixture(scope="module")
def mixed():
    return clmm(f"{FORMULA} + (1 | judge)", WINE, link="probit", small_sample=False)


def means(fit, which="latent", **options):
    return fit.marginal_means(["temp", "contact"], which=which, **options)


JOINT = {
    "anova": lambda f: f.anova(),
    "type 3": lambda f: f.update(". ~ . + temp:contact").anova(3),
    "Wald anova": lambda f: f.anova(test="Wald"),
    "drop1": lambda f: f.drop1(),
    "add1": lambda f: f.add1("temp:contact"),
    "nominal_test": lambda f: f.nominal_test(),
    "scale_test": lambda f: f.scale_test(),
    "anode": lambda f: f.anode().loc[["Treatment", "temp", "contact"]],
    "brant": lambda f: clm("rating ~ judge", WINE.astype({"judge": float})).brant_test(),
    "Lipsitz": lambda f: f.goodness_of_fit().loc[["Lipsitz"]],
    "wald_test": lambda f: f.wald_test(["temp", "contact"]),
    "two fits": lambda f: clmpy.anova(f.update(". ~ . - temp", WINE[::-1]), f).iloc[1:],
    "anchored": lambda f: f.anchored(metric=True).iloc[-1:],
}
WALD = {"Wald anova", "brant", "wald_test", "anchored"}
EACH = {
    "tidy": lambda f, alpha: f.tidy(alpha=alpha).iloc[:-1],
    "conf_int": lambda f, alpha: f.conf_int(alpha).iloc[:-1],
    "profile": lambda f, alpha: f.conf_int(alpha, "profile", "temp[T.warm]"),
    "means": lambda f, alpha: means(f, alpha=alpha).table.iloc[1:],  # the first is the origin
    "probabilities": lambda f, alpha: means(f, "prob", alpha=alpha).table,
    "contrasts": lambda f, alpha: means(f, "mean", alpha=alpha).contrasts(adjust="none"),
    "effects": lambda f, alpha: f.marginal_effects(alpha=alpha),
    "predict_ci": lambda f, alpha: f.predict_ci(alpha=alpha, random="marginal"),
    "latent": lambda f, alpha: f.predict_ci(WINE[2:4], "latent", alpha, random="zero"),
    "icc": lambda f, alpha: f.icc(alpha),
    "anchored": lambda f, alpha: f.anchored(alpha=alpha).iloc[:4],
    "groups": lambda f, alpha: f.anchored(by="temp", alpha=alpha),
    "d-prime": lambda f, alpha: sensory.a_not_a(f, product="temp", alpha=alpha).table.loc[
        ["d_prime"]
    ],
}
PROFILED = {"profile", "d-prime"}


@pytest.mark.parametrize("name", JOINT)
def test_joint_tests_are_scaled_f_tests(name, mixed, refer):
    refer(None)
    plain = JOINT[name](mixed)
    refer(reference := Constant())
    table = JOINT[name](mixed)
    assert "den_df" not in plain
    assert_allclose(table["statistic"], plain["statistic"])
    df = table["df"].to_numpy(float)
    wald = plain["statistic"] if name in WALD else N * np.expm1(plain["statistic"] / N)
    expected = stats.f.sf(wald / df / INFLATION**2, df, DF)
    assert_allclose(table["p_value"], expected, equal_nan=False)
    assert_allclose(table[["inflation", "den_df"]], [[INFLATION, DF]] * len(table))
    assert np.linalg.matrix_rank(reference.asked) == df[-1] or name == "brant"

    refer(Constant(np.nan, np.nan))
    table = JOINT[name](mixed)
    assert table["p_value"].isna().all()
    assert table["note"].str.startswith(Constant.no_test).all()


@pytest.mark.parametrize("name", EACH)
def test_estimates_get_scaled_t_tests_and_limits(name, mixed, refer):
    refer(None)
    plain = EACH[name](mixed, SAME_PROFILE_LIMITS if name in PROFILED else SAME_LIMITS)
    refer(Constant())
    table = EACH[name](mixed, 0.05)
    assert "den_df" not in plain
    same = plain.columns.intersection(["estimate", "std_error", "statistic", "lower", "upper"])
    assert_allclose(table[same], plain[same], rtol=1e-6, atol=1e-12)
    if "p_value" in plain:
        z = plain["statistic"]
        z = np.sqrt(N * np.expm1(z**2 / N)) if name in PROFILED else abs(z)
        assert_allclose(table["p_value"], 2 * stats.t.sf(z / INFLATION, DF))
    refer(Constant(np.nan, np.nan))
    if "estimate" not in plain:
        with pytest.warns(clmpy.ClmWarning, match=Constant.no_test):
            assert EACH[name](mixed, 0.05).isna().all(axis=None)
        return
    assert_allclose(table[["inflation", "den_df"]], [[INFLATION, DF]] * len(table))
    table = EACH[name](mixed, 0.05)
    assert table.filter(["p_value", "lower", "upper"]).isna().all(axis=None)
    assert (table["note"] == Constant.no_test).all()


def test_summary_and_tests_of_variances(mixed, refer):
    refer(None)
    plain = mixed.anode().loc["Var(judge)", "p_value"]
    refer(Constant())
    assert mixed.anode().loc["Var(judge)", "p_value"] == plain
    assert_allclose(mixed.pvalues, 2 * stats.t.sf(abs(mixed.tvalues) / INFLATION, DF))
    text = mixed.summary().as_text()
    assert all(part in text for part in ["P>|t|", " 5.0 ", Constant.description])


def test_the_reference_gets_whole_gradients(refer):
    """With three clusters the covariance has rank two, so its root does not span them."""
    fit, seen = clm(FORMULA, WINE, cluster=WINE["judge"].astype(int) % 3), []

    class Spy(Constant):
        def each(self, gradients):
            seen.append(gradients)
            return super().each(gradients)

    refer(Spy())
    fit.predict_ci(WINE[:1], "cumprob")
    inner, row = fit._analysis.fit, fit.model_matrices()["location"].iloc[0].to_numpy()

    def cumulative(x):
        reported = inner.to_reported(x)
        return special.expit(reported[:4] - reported[4:] @ row)

    steps = 1e-6 * np.eye(6)
    expected = [(cumulative(inner.x + h) - cumulative(inner.x - h)) / 2e-6 for h in steps]
    assert_allclose(seen[0], np.transpose(expected), atol=1e-8)


@pytest.mark.parametrize(
    "change", [{"formula": ". ~ . + temp:contact"}, {"nominal": "contact"}, {"scale": "temp"}]
)
def test_a_likelihood_ratio_asks_about_the_added_parameters(change, mixed, refer):
    larger = mixed.update(**change)
    refer(reference := Constant())
    test = clmpy.anova(mixed, larger).iloc[1]
    # The restrictions are linear in the reported parameters, and the smaller fit satisfies them.
    inner = larger._analysis.fit
    matrix = reference.asked @ np.linalg.pinv(inner.jvp(np.eye(inner.x.size)))
    values = mixed.tidy()["estimate"]
    shifted = {f"{cut}.contact[T.yes]": -values["contact[T.yes]"] for cut in values.index[:4]}
    point = [values.get(name, shifted.get(name, 0)) for name in larger.tidy().index]
    assert np.linalg.matrix_rank(matrix) == test["df"]
    assert_allclose(matrix @ point, 0, atol=1e-8)


@pytest.mark.parametrize("which", ["latent", "cumprob", "prob"])
def test_a_known_group_adds_variance_with_infinite_df(which, mixed, refer):
    predict = partial(mixed.predict_ci, WINE[2:3], which)
    refer(Constant())
    row = predict().iloc[0]
    share = (row["inflation"] ** 2 - 1) / (INFLATION**2 - 1)  # the parameters', of the variance
    assert 0 < share < 1
    assert_allclose(row["den_df"], DF * (row["inflation"] ** 2 / (share * INFLATION**2)) ** 2)
    refer(None)
    critical = row["inflation"] * stats.t.isf(0.025, row["den_df"])
    plain = predict(2 * stats.norm.sf(critical)).iloc[0]
    ends = ["std_error", "lower", "upper"]
    if which == "prob":  # its limits join those of the two parts, so they agree only roughly
        ours, theirs = (special.logit([r["lower"], r["upper"]]) for r in (row, plain))
        centre = special.logit(row["estimate"])
        assert_allclose(ours - centre, theirs - centre, rtol=0.05)
    else:
        assert_allclose([*row[ends]], [*plain[ends]])
    if which == "latent":
        assert_allclose((1 - share) * row["std_error"] ** 2, mixed.ranef()["std_error"][0] ** 2)


@pytest.mark.parametrize("n_means", [3, 6, 40])
def test_tukey_with_finite_df(n_means):
    pairs = n_means * (n_means - 1) // 2
    z, df = np.linspace(9, 0.5, pairs), np.geomspace(1.5, 3_000, pairs)
    null = NullDistribution(np.full(pairs, INFLATION), df, df > 0, "")
    p, multiplier = adjusted(z, "tukey", 0.05, null)
    some = np.unique(np.linspace(0, pairs - 1, 4).astype(int))
    tail = partial(stats.studentized_range.sf, k=n_means, df=df[some])
    assert_allclose(p[some], tail(z[some] / INFLATION * 2**0.5), rtol=1e-5, atol=1e-9)
    assert_allclose(tail(multiplier[some] / INFLATION * 2**0.5), 0.05, rtol=1e-4)
    assert_allclose(adjusted(z, "holm", 0.05, null)[1], INFLATION * stats.t.isf(0.025 / pairs, df))


def test_letters_follow_the_reference(mixed, refer):
    refer(None)
    assert means(mixed).letters()["letters"].nunique() > 1
    refer(Constant(10.0))
    assert (means(mixed).letters()["letters"] == "a").all()
