"""A new link or threshold structure, written in one place, serves every part of the package."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import special, stats

from clmpy import anova, bayes, clm, clmm, links, plots
from clmpy.likelihood import thresholds
from clmpy.links.shaped import ShapedLink, TabulatedLink


class Secant(TabulatedLink):
    """The hyperbolic secant distribution."""

    name, variance, log_concave = "secant", np.pi**2 / 4, True

    def log_pdf(self, t):
        return np.log(2 / np.pi) - np.logaddexp(t, -t)

    def _tail(self, t):
        return 2 / np.pi * np.arctan(np.exp(-np.abs(t)))

    def _log_pdf_derivatives(self, t):
        return -np.tanh(t), np.tanh(t) ** 2 - 1

    def _quantile(self, p):
        return stats.hypsecant.ppf(p)


@dataclass(frozen=True)
class Skewed(ShapedLink):
    """The logistic distribution function, to the power exp(skew)."""

    skew: float | None = None
    name, parameter, power, log_concave = "skewed", "skew", 1, True
    named_members, _valid = {0: links.Logit()}, "finite"

    @property
    def shape(self):
        return self.skew

    @property
    def variance(self):
        return stats.genlogistic.var(np.exp(self._known))

    def log_pdf(self, t):
        return self._known + np.exp(self._known) * special.log_expit(t) + special.log_expit(-t)

    def _allows(self, shape):
        return np.isfinite(shape)

    def _tail(self, t):
        log_cdf = np.exp(self._known) * special.log_expit(t)
        return np.where(t < 0, np.exp(log_cdf), -np.expm1(log_cdf))

    def _log_pdf_derivatives(self, t):
        c, above = np.exp(self._known), special.expit(-t)
        return (c + 1) * above - 1, -(c + 1) * above * special.expit(t)

    def _quantile(self, p):
        return stats.genlogistic.ppf(p, np.exp(self._known))


class Wide(Secant):
    """A link with a setting of its own, which is no field of a dataclass."""

    def __init__(self, width):
        self.width = width

    def log_pdf(self, t):
        return super().log_pdf(t / self.width) - np.log(self.width)

    def _tail(self, t):
        return super()._tail(t / self.width)

    def _log_pdf_derivatives(self, t):
        slope, bend = super()._log_pdf_derivatives(t / self.width)
        return slope / self.width, bend / self.width**2


def test_links_that_differ_in_a_setting_do_not_share_a_table():
    t = np.linspace(-5, 5, 2001)
    for width in (1, 2):
        assert_allclose(Wide(width).cdf(t), stats.hypsecant.cdf(t, scale=width), rtol=1e-9)
    assert Wide(1) == Wide(1) != Wide(2)


def powers(*degrees):
    return lambda n_cuts: {f"power.{d}": np.arange(-1.0, n_cuts - 1) ** d for d in degrees}


STRUCTURES = {"quadratic": powers(0, 1, 2), "ray": powers(1), "second at zero": powers(1, 2)}


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 1500
    x, g = rng.normal(size=n), rng.integers(15, size=n)
    latent = x + 0.5 * np.cos(g) + rng.logistic(size=n)
    return pd.DataFrame({"y": np.digitize(latent, [-1, 0, 1, 2, 3]), "x": x, "g": g})


@pytest.mark.filterwarnings("ignore:The chains have not mixed")
@pytest.mark.parametrize(
    ("link", "threshold"),
    [(Secant(), "flexible"), (Skewed(), "flexible"), *(("logit", name) for name in STRUCTURES)],
    ids=str,
)
def test_an_addition_works_throughout(link, threshold, data, monkeypatch):
    monkeypatch.setattr(thresholds, "_STRUCTURES", STRUCTURES)
    fit = clm("y ~ x", data, link=link, threshold=threshold)
    error = stats.genlogistic(np.exp(fit.params.get("link.skew", 0)))
    cdf = stats.hypsecant.cdf if link == Secant() else error.cdf
    cuts, shift = fit.thresholds["estimate"].to_numpy(), fit.params["x"] * data[["x"]].to_numpy()
    expected = np.diff(cdf(cuts - shift), prepend=0, append=1)
    assert_allclose(fit.predict(), expected, rtol=1e-9)
    assert_allclose(fit.llf, np.log(expected[data.index, data["y"]]).sum())

    mixed = clmm("y ~ x + (1 | g)", data, link=link, threshold=threshold, nAGQ=3)
    assert fit.converged and mixed.converged and anova(fit, mixed)["p_value"].iloc[1] < 1e-3
    assert f"{link}" in mixed.summary().as_text()
    assert mixed.predict_ci(data[:3], random="marginal")["std_error"].gt(0).all()
    assert_allclose(fit.conf_int(method="profile").loc["x"], fit.conf_int().loc["x"], atol=0.05)
    assert len(fit.profile().plot().axes) == len(fit.params)
    assert plots.latent(fit).has_data() and plots.qq(fit, seed=0).has_data()
    pyplot.close("all")

    table, found = fit.anchored(), bayes.posterior(fit, 300, 1, seed=0).summary()
    free = table["note"] != "pinned"
    assert list(found["note"] != "pinned") == list(free)
    assert_allclose(found["estimate"][~free], table["estimate"][~free])
    assert ((found["estimate"] - table["estimate"]) / table["std_error"])[free].abs().max() < 0.6
    assert_allclose(found["std_error"][free], table["std_error"][free], rtol=0.4)
