"""What width.py times: every public function and result method, with its twin in R."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from matplotlib import pyplot

import clmpy
from clmpy import bayes, plots, sensory
from clmpy.sklearn import CumulativeLinkClassifier

Step = Callable[[Any, pd.DataFrame], Any]

COVARIATES = [f"x{j}" for j in range(50)]
FIXED, MIXED = ("clm",), ("clmm",)
PROBIT = {"link": "probit"}


@dataclass(frozen=True)
class Feature:
    """Something to time: a `call` on a new fit and its frame or, with no call, the fit itself."""

    call: Step | None = None
    r: str = ""  # the same in R, where "fit" times the fit; empty if R has no such thing
    r_mixed: bool = False
    terms: str = "y ~ x0 + x1 + x2 + f0"
    options: Mapping[str, Any] = field(default_factory=dict)
    prepare: Step | None = None  # untimed: what the call gets in place of the fit
    models: tuple[str, ...] = FIXED + MIXED
    large: tuple[str, ...] = FIXED + MIXED  # the models that get the large input too


def fitted(r: str = "fit", r_mixed: bool = True, **options: Any) -> Feature:
    return Feature(r=r, r_mixed=r_mixed, options=options)


def reading(*names: str) -> Step:
    return lambda fit, _: [getattr(fit, name) for name in names]


def drawn(plot: Callable[[Any], Any], **settings: Any) -> Feature:
    """Time a figure up to its pixels, since the choice of artists decides what those cost."""

    def call(subject: Any, _: pd.DataFrame) -> None:
        figure = plot(subject).figure
        figure.canvas.draw()
        pyplot.close(figure)

    return Feature(call, **settings)


def without_f0(fit: Any, _: pd.DataFrame) -> tuple[Any, Any]:
    return fit.update(". ~ . - f0"), fit


def classifier(_: Any, frame: pd.DataFrame) -> CumulativeLinkClassifier:
    return CumulativeLinkClassifier().fit(frame[COVARIATES[:3]], frame["y"])


def posterior(fit: Any, _: pd.DataFrame) -> bayes.Posterior:
    return bayes.posterior(fit, draws=100, chains=1, seed=0)


def crosstab(row: str, column: str = "y") -> Step:
    return lambda _, frame: pd.crosstab(frame[row], frame[column])


FITS = {
    **{link: fitted(link=link) for link in ("logit", "probit", "cloglog", "loglog", "cauchit")},
    **{link: fitted(r_mixed=False, link=link) for link in ("aranda-ordaz", "log-gamma")},
    "t": fitted("", link="t"),
    "guessing": fitted("", guessing=True),
    **{kind: fitted(threshold=kind) for kind in ("equidistant", "symmetric")},
    "weights": fitted(weights="w"),
    "scale and nominal": fitted(r_mixed=False, scale="~ x0", nominal="~ f0"),
    "robust covariance": fitted("", cov_type="robust"),
    "clustered covariance": fitted("", cluster="g"),
    "survey design": fitted("", survey=clmpy.Survey("ones", cluster="g")),
    "50 fixed effects": Feature(r="fit", terms="y ~ " + " + ".join(COVARIATES)),
    "7 nodes": Feature(r="fit", r_mixed=True, options={"nAGQ": 7}, models=MIXED),
    "nAGQ auto": Feature(options={"nAGQ": "auto"}, models=MIXED),
    "update": Feature(without_f0, "update(fit, . ~ . - f0)", True),
}

_SCALARS = ("llf", "aic", "bic", "nobs", "n_params", "levels", "converged", "formula", "link")
ESTIMATES = {
    "summary": Feature(lambda f, _: str(f.summary()), "capture.output(summary(fit))", True),
    "summary, HTML and LaTeX": Feature(lambda f, _: ((s := f.summary()).as_html(), s.as_latex())),
    "params and the other attributes": Feature(
        reading("params", "bse", "tvalues", "pvalues", "thresholds", "notes", *_SCALARS)
    ),
    "tidy": Feature(lambda f, _: f.tidy(exponentiate=True)),
    "cov_params, conf_int": Feature(lambda f, _: (f.cov_params(), f.conf_int())),
    "vif": Feature(lambda f, _: f.vif()),
    "pool of 5 fits, tidy": Feature(
        lambda fits, _: clmpy.pool(fits).tidy(),
        prepare=lambda f, d: [
            f.update(data=d.assign(x0=d["x0"] + d[x] / 9)) for x in COVARIATES[3:8]
        ],
    ),
    "model_matrices": Feature(lambda f, _: f.model_matrices()),
    "convergence": Feature(lambda f, _: f.convergence(), "convergence(fit)"),
    "varcorr, cov_re, icc": Feature(lambda f, _: (f.varcorr(), f.cov_re, f.icc()), models=MIXED),
    "ranef": Feature(lambda f, _: f.ranef(), models=MIXED),
    "anchored": Feature(lambda f, _: f.anchored()),
    "anchored, by group": Feature(lambda f, _: f.anchored(by="f0", metric=True)),
}

PREDICTIONS = {
    "fittedvalues": Feature(reading("fittedvalues")),
    "predict": Feature(lambda f, d: f.predict(d), "predict(fit, new)"),
    "predict, one row": Feature(lambda f, d: f.predict(d.iloc[:1]), "predict(fit, new[1, ])"),
    "predict, marginal": Feature(lambda f, d: f.predict(d, random="marginal"), models=MIXED),
    "predict_ci": Feature(lambda f, d: f.predict_ci(d), "predict(fit, new, interval = TRUE)"),
    "predict_ci, one row": Feature(
        lambda f, d: f.predict_ci(d.iloc[:1]), "predict(fit, new[1, ], interval = TRUE)"
    ),
    "marginal_means, contrasts": Feature(
        lambda f, _: f.marginal_means("f0", which="prob").contrasts(),
        'summary(pairs(emmeans::emmeans(fit, ~ f0 | y, mode = "prob")))',
        True,
    ),
    "marginal_means, letters": Feature(lambda f, _: f.marginal_means("f0").letters()),
    "marginal_means, observed weights, Dunnett": Feature(
        lambda f, _: f.marginal_means("f0", weights="observed").contrasts(adjust="dunnett")
    ),
    "marginal_effects": Feature(lambda f, _: f.marginal_effects()),
    "marginal_effects, risk ratios by group": Feature(
        lambda f, _: f.marginal_effects(
            "f0", at={"x0": [-1, 1]}, which="exceedance", level=4, comparison="ratio"
        )
    ),
    "predict_ci, median": Feature(lambda f, d: f.predict_ci(d, which="quantile", q=0.5)),
}

TESTS = {
    "anova of two fits": Feature(lambda fits, _: clmpy.anova(*fits), prepare=without_f0),
    "anode": Feature(lambda f, _: f.anode()),
    "anova, type 3": Feature(lambda f, _: f.anova(type=3)),
    "drop1": Feature(lambda f, _: f.drop1(), 'drop1(fit, test = "Chisq")', True),
    "add1": Feature(lambda f, d: f.add1("x3 + x4", d), 'add1(fit, ~ . + x3 + x4, test = "Chisq")'),
    "step": Feature(lambda f, d: f.step("x3 + x4", d), "step(fit, ~ . + x3 + x4, trace = 0)"),
    "nominal_test": Feature(lambda f, _: f.nominal_test(), "nominal_test(fit)"),
    "scale_test": Feature(lambda f, _: f.scale_test(), "scale_test(fit)"),
    "brant_test": Feature(lambda f, _: f.brant_test(), models=FIXED),
    "wald_test": Feature(lambda f, _: f.wald_test("x0 = x1")),
    "wald_test, a function": Feature(lambda f, _: f.wald_test(lambda p: p["x0"] / p["x1"])),
    "goodness_of_fit": Feature(lambda f, _: f.goodness_of_fit()),
    "profile intervals": Feature(lambda f, _: f.conf_int(method="profile"), "confint(fit)"),
    "profile": Feature(lambda f, _: f.profile("x0"), 'profile(fit, which.beta = "x0")'),
    "slice": Feature(lambda f, _: f.slice("x0"), 'slice(fit, "x0", grid = 41)'),
}

RESAMPLING = {
    "residuals": Feature(lambda f, _: f.residuals(seed=0)),
    "simulate, 10 sets": Feature(lambda f, _: f.simulate(10, seed=0)),
    "bootstrap, 20 refits": Feature(lambda f, _: f.bootstrap(20, seed=0).conf_int()),
    "bootstrap, 20 of cases": Feature(lambda f, _: f.bootstrap(20, "case", seed=0).conf_int()),
    "bootstrap, 20 of a statistic": Feature(
        lambda f, _: f.bootstrap(20, seed=0, statistic=lambda each: each.llf).conf_int()
    ),
    "bootstrap_anova, 20 sets": Feature(
        lambda fits, _: clmpy.bootstrap_anova(*fits, 20, seed=0), prepare=without_f0
    ),
}

PLOTS = {
    "coefficients": drawn(plots.coefficients),
    "probabilities": drawn(lambda f: plots.probabilities(f, "x0")),
    "marginal_means": drawn(lambda f: plots.marginal_means(f, "f0")),
    "observed": drawn(lambda f: plots.observed(f, "f0")),
    "stacked": drawn(lambda f: plots.stacked(f, "f0")),
    "latent": drawn(lambda f: plots.latent(f, "f0")),
    "profiles": drawn(lambda f: plots.profiles(f, "x0")),
    "slices": drawn(lambda f: plots.slices(f, "x0")),
    "random_effects": drawn(plots.random_effects, models=MIXED),
    "qq": drawn(lambda f: plots.qq(f, seed=0)),
    "residuals": drawn(lambda f: plots.residuals(f, seed=0)),
    "diagnostics": drawn(lambda f: plots.diagnostics(f, seed=0)),
}

_TWO_AC: dict[str, Any] = {"terms": "preference ~ 1", "options": PROBIT}
_PAIRS: dict[str, Any] = {"terms": "y ~ product", "options": PROBIT}
_SURENESS = _PAIRS | {"prepare": lambda f, _: sensory.a_not_a(f)}
SENSORY = {
    "two_ac, counts": Feature(
        lambda counts, _: sensory.two_ac(counts),
        prepare=lambda _, d: d["preference"].value_counts().sort_index().tolist(),
        models=FIXED,
    ),
    "a_not_a, counts": Feature(
        lambda table, _: sensory.a_not_a(table, unequal_variance=True),
        prepare=crosstab("product"),
        models=FIXED,
    ),
    "degree_of_difference": Feature(
        lambda table, _: sensory.degree_of_difference(table),
        prepare=crosstab("product"),
        models=FIXED,
    ),
    "stuart_maxwell": Feature(
        lambda table, _: sensory.stuart_maxwell(table),
        prepare=crosstab("w", "preference"),
        models=FIXED,
    ),
    "two_ac of a fit": Feature(lambda f, _: sensory.two_ac(f), **_TWO_AC),
    "a_not_a of a fit": Feature(lambda f, _: sensory.a_not_a(f), **_PAIRS),
    "panel_tests": Feature(lambda f, _: sensory.panel_tests(f), models=MIXED, **_PAIRS),
    "difference_test, similarity_test, roc": Feature(
        lambda r, _: (r.difference_test(0.1), r.similarity_test(1), r.roc()), **_SURENESS
    ),
    "respondents, respondent_range": Feature(
        lambda r, _: (r.respondents(), r.respondent_range()), models=MIXED, **_SURENESS
    ),
    "plot": drawn(lambda r: r.plot(), **_SURENESS),
    "plot_roc": drawn(lambda r: r.plot_roc(), **_SURENESS),
    "plot_respondents": drawn(lambda r: r.plot_respondents(), models=MIXED, **_SURENESS),
}

_SAMPLED: dict[str, Any] = {"prepare": posterior, "large": FIXED}
BAYES = {
    "posterior": Feature(posterior, large=FIXED),
    "inclusion": Feature(lambda f, _: bayes.inclusion(f, 100, seed=0), models=FIXED, large=()),
    "summary, draws": Feature(lambda p, _: (p.summary(), p.draws()), **_SAMPLED),
    "predict_hdi, 100 rows": Feature(lambda p, d: p.predict_hdi(d.iloc[:100]), **_SAMPLED),
    "to_arviz": Feature(lambda p, _: p.to_arviz(), **_SAMPLED),
    "plot": drawn(lambda p: p.plot(["x0"]), **_SAMPLED),
    "plot_probabilities": drawn(lambda p: p.plot_probabilities("f0"), **_SAMPLED),
    "plot_cuts": drawn(lambda p: p.plot_cuts("x0", "x1"), **_SAMPLED),
}

SKLEARN = {
    "fit": Feature(classifier, models=FIXED),
    "predict_proba, predict": Feature(
        lambda c, d: (c.predict_proba(x := d[COVARIATES[:3]]), c.predict(x)),
        prepare=classifier,
        models=FIXED,
    ),
}

FEATURES = {
    "Fits": FITS,
    "Estimates": ESTIMATES,
    "Predictions": PREDICTIONS,
    "Tests and profiles": TESTS,
    "Resampling": RESAMPLING,
    "Plots, rendered": PLOTS,
    "Sensory": SENSORY,
    "Bayes, one chain of 100 draws": BAYES,
    "scikit-learn": SKLEARN,
}
