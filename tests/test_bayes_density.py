"""The log-posterior and the marginal likelihoods, which need no sampler."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from clmpy import ClmError, bayes, clm, clmm
from clmpy.bayes.priors import Parametrisation, with_defaults
from clmpy.bayes.sampling import JointPosterior, MarginalPosterior
from clmpy.inference.anchoring import Anchoring
from tests import oracles
from tests.test_anchored import WINE, counted, simulated

DATA = simulated().assign(
    id=np.arange(400) % 20,
    item=np.arange(400) // 80,
    v=np.random.default_rng(2).normal(size=400),
)
DATA["x"] += np.cos(DATA["id"]) + DATA["x"] * np.sin(DATA["id"]) / 2


def parametrisation_of(fit, priors=None):
    anchoring = Anchoring.of(fit._analysis, None)
    return anchoring, Parametrisation(anchoring, with_defaults(priors, anchoring))


def assert_prior_is(fit, log_density):
    """Compare with a density of the anchored parameters, through a numerical Jacobian."""
    anchoring, parametrisation = parametrisation_of(fit)

    def anchored(u):
        return anchoring(fit._analysis.fit.to_reported(parametrisation(u).x))[~anchoring.pinned]

    gaps = []
    for u in parametrisation.start + np.random.default_rng(0).normal(
        0, 0.7, (4, parametrisation.start.size)
    ):
        jacobian = [(anchored(u + h) - anchored(u - h)) / 2e-6 for h in 1e-6 * np.eye(u.size)]
        p = pd.Series(anchored(u), anchoring.index[~anchoring.pinned])
        gaps.append(parametrisation(u).log_prior - np.linalg.slogdet(jacobian)[1] - log_density(p))
    assert np.ptp(gaps) < 1e-6


def books_prior(p):
    """For K = 5 and the one predictor x."""
    x, normal = DATA["x"], stats.norm.logpdf
    means = normal(p["Intercept"] + p["x"] * x.mean(), 3, 5) + normal(p["x"] * x.std(ddof=0), 0, 5)
    return means + normal(p[["2|3", "3|4"]], [2.5, 3.5], 2).sum()


@pytest.mark.filterwarnings("ignore::clmpy.ClmWarning")
def test_the_prior_with_t_and_guessing():
    def log_density(p):
        df = stats.lognorm.logpdf(p["link.df"], 1, scale=10)
        return books_prior(p) + df + stats.beta.logpdf(p["guessing"], 1, 9)

    assert_prior_is(clm("y ~ x", DATA, link="t", guessing=True), log_density)


def test_each_group_has_a_uniform_sigma():
    def log_density(p):  # the Jacobian from sigma and two log ratios to three sigmas
        return books_prior(p) + 2 * np.log(p["sigma"]) + p.filter(like="scale.").sum()

    assert_prior_is(clm("y ~ x", DATA, scale="g"), log_density)


def test_a_scale_covariate_has_a_normal_prior():
    def log_density(p):  # sigma is uniform at the covariate's mean
        effect, v = p["scale.v"], DATA["v"]
        return books_prior(p) + stats.norm.logpdf(effect * v.std(ddof=0)) + effect * v.mean()

    assert_prior_is(clm("y ~ x", DATA, scale="v"), log_density)


def test_random_effects_are_half_normal_and_lkj():
    data = DATA.assign(z=stats.zscore(DATA["x"]))

    def log_density(p):
        sds = stats.halfnorm.logpdf(p.filter(like="sd("), scale=2.5).sum()
        return books_prior(p) + sds + np.log1p(-(p["cor(Intercept,z|id)"] ** 2))

    assert_prior_is(clmm("y ~ x + (1 + z | id)", data), log_density)


@pytest.mark.filterwarnings("ignore::clmpy.ClmWarning")
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x * g", {"scale": "g", "guessing": True, "link": "t"}),
        ("y ~ x + offset(v / 4)", {"scale": "v", "link": "aranda-ordaz", "threshold": "symmetric"}),
        ("y ~ x", {"link": "log-gamma", "threshold": "symmetric2"}),
        ("y ~ x + (1 + x | id) + (1 | item)", {"scale": "g", "threshold": "equidistant"}),
    ],
)
def test_gradients(formula, options):
    fit = (clmm if "|" in formula else clm)(formula, DATA, **options)
    parametrisation, inner = parametrisation_of(fit)[1], fit._analysis.fit
    density = (
        JointPosterior(parametrisation, inner)
        if inner.grouping
        else MarginalPosterior(parametrisation, inner.likelihood())
    )
    u = np.r_[parametrisation.start, np.zeros(density.pattern.size if inner.grouping else 0)]
    u += np.random.default_rng(0).normal(0, 0.3, u.size)
    expected = oracles.gradient(lambda u: density(u).value, u)
    assert_allclose(density(u).gradient, expected, rtol=1e-6, atol=1e-6)


def test_inclusion_agrees_with_numerical_integration():
    counts = np.array([[7, 4, 2], [2, 5, 6]])
    fit = clm("y ~ g", counted(A=counts[0], B=counts[1]), weights="n", link="probit")
    mean, slope, log_sigma = np.ix_(*np.linspace([-8, -10, -2.5], [12, 10, np.log(30)], 121).T)

    def integral(slope):
        density = stats.norm.pdf(mean, 2, 3) * np.exp(log_sigma)
        for z, (low, middle, high) in zip([-1, 1], counts, strict=True):
            a, b = (
                special.ndtr((cut - mean - z * slope) / np.exp(log_sigma)) for cut in (1.5, 2.5)
            )
            density = density * a**low * (b - a) ** middle * (1 - b) ** high
        return density.sum(axis=(0, 2))

    factor = integral(slope) @ stats.norm.pdf(slope.ravel(), 0, 3) * 20 / 120 / integral(0)[0]
    row = bayes.inclusion(fit, draws=8000, priors={"inclusion": 0.4}, seed=1).loc["g"]
    assert_allclose(row["prior"], 0.4)
    assert abs(row["estimate"] - factor / (factor + 1.5)) < 3 * row["std_error"] < 0.02


def test_inclusion_keeps_margins_and_ignores_origin_and_coding():
    data = simulated(80)
    moved = data.assign(x=1900 + 10 * data["x"], g=pd.Categorical(data["g"], list("cab")))
    first, second = (
        bayes.inclusion(clm("y ~ x * g", d), seed=1, models=True) for d in (data, moved)
    )
    assert set(first.index) == {"1", "x", "g", "x + g", "x + g + x:g"}
    assert_allclose(first["estimate"].sum(), 1)
    assert_allclose(np.log(first["estimate"]), np.log(second["estimate"]), atol=0.1)


def test_inclusion_in_a_mixed_fit():
    fit = clmm("rating ~ temp * contact + (1 | judge)", WINE)
    table = bayes.inclusion(fit, draws=200, seed=1)
    assert_allclose(table["prior"], [0.6, 0.6, 0.2])
    assert list(table["estimate"].round()) == [1, 1, 0]


def test_inclusion_has_a_limit():
    data = DATA.assign(**{f"x{k}": np.sin(k * DATA["v"]) for k in range(1, 12)})
    fit = clm("y ~ " + " + ".join(data.columns[-11:]), data)
    with pytest.raises(ClmError, match="more than 1,024 sub-models"):
        bayes.inclusion(fit)


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"slopes": 1}, "Did you mean 'slope'"),
        ({"slope": 0}, "above 0"),
        ({"sigma": (2, 1)}, "low < high"),
        ({"intercept": 3}, r"\(mean, sd\)"),
        ({"inclusion": 1}, "below 1"),
        ("wide", "must be a bayes.Priors"),
    ],
)
def test_bad_priors_are_refused(priors, message):
    with pytest.raises(ClmError, match=message):
        bayes.inclusion(clm("y ~ x", DATA), priors=priors)
