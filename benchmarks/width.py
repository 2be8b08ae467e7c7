"""Every feature, on a small and a large input, fixed and mixed, beside R where R has it."""

import json
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

import clmpy
from benchmarks import data
from benchmarks.report import figure

SIZES = {"small": (400, 25), "large": (60_000, 3_000)}  # rows and groups
TERMS = "y ~ x0 + x1 + x2 + f0"
SECONDS = 0.5  # repeat each call for about this long


@dataclass(frozen=True)
class Feature:
    """A fit with `options`; or with `call`, something done to a new fit of the plain model."""

    options: Mapping[str, Any] = field(default_factory=dict)
    call: Callable[[Any, pd.DataFrame], object] | None = None
    r: str = "fit"  # the same in R; empty if R has no such thing
    r_mixed: bool = True
    terms: str = TERMS


def after(call: Callable[[Any, pd.DataFrame], object], r: str = "", mixed: bool = False) -> Feature:
    return Feature(call=call, r=r, r_mixed=mixed)


FEATURES = {
    **{
        link: Feature({"link": link})
        for link in ("logit", "probit", "cloglog", "loglog", "cauchit")
    },
    **{link: Feature({"link": link}, r_mixed=False) for link in ("aranda-ordaz", "log-gamma")},
    "t": Feature({"link": "t"}, r=""),
    "guessing": Feature({"guessing": True}, r=""),
    **{kind: Feature({"threshold": kind}) for kind in ("equidistant", "symmetric")},
    "weights": Feature({"weights": "w"}),
    "scale and nominal": Feature({"scale": "~ x0", "nominal": "~ f0"}, r_mixed=False),
    "robust covariance": Feature({"cov_type": "robust"}, r=""),
    "50 fixed effects": Feature(
        terms="y ~ " + " + ".join(f"x{j}" for j in range(50)), r_mixed=False
    ),
    "summary": after(lambda f, _: str(f.summary()), "capture.output(summary(fit))", True),
    "predict": after(lambda f, d: f.predict(d), "predict(fit, new)"),
    "predict, one row": after(lambda f, d: f.predict(d.iloc[:1]), "predict(fit, new[1, ])"),
    "predict_ci": after(lambda f, d: f.predict_ci(d), "predict(fit, new, interval = TRUE)"),
    "predict_ci, one row": after(
        lambda f, d: f.predict_ci(d.iloc[:1]), "predict(fit, new[1, ], interval = TRUE)"
    ),
    "anode": after(lambda f, _: f.anode()),
    "anova, type 3": after(lambda f, _: f.anova(type=3)),
    "drop1": after(lambda f, _: f.drop1(), 'drop1(fit, test = "Chisq")', True),
    "nominal_test": after(lambda f, _: f.nominal_test(), "nominal_test(fit)"),
    "scale_test": after(lambda f, _: f.scale_test(), "scale_test(fit)"),
    "profile intervals": after(lambda f, _: f.conf_int(method="profile"), "confint(fit)"),
    "marginal_means": after(
        lambda f, _: f.marginal_means("f0", which="prob").contrasts(),
        'summary(pairs(emmeans::emmeans(fit, ~ f0 | y, mode = "prob")))',
        True,
    ),
    "marginal_effects": after(lambda f, _: f.marginal_effects()),
    "residuals": after(lambda f, _: f.residuals(seed=0)),
    "goodness_of_fit": after(lambda f, _: f.goodness_of_fit()),
    "simulate, 10 sets": after(lambda f, _: f.simulate(10, seed=0)),
    "bootstrap, 20 refits": after(lambda f, _: f.bootstrap(20, seed=0)),
    "anchored": after(lambda f, _: f.anchored()),
}


def make_data(rng: np.random.Generator, n: int, groups: int) -> pd.DataFrame:
    frame, _ = data.covariates(rng, n, 50)
    eta = frame[["x0", "x1", "x2"]].to_numpy() @ [0.8, -0.5, 0.3]
    eta += data.add_factor(rng, frame, "f0", 3, 0.5) + data.add_factor(rng, frame, "g", groups, 0.8)
    return data.rate(rng, frame.assign(w=rng.integers(1, 4, n)), eta)


def time_clmpy(feature: Feature, formula: str, frame: pd.DataFrame) -> float:
    function, times = clmpy.clmm if "|" in formula else clmpy.clm, []
    began = perf_counter()
    while len(times) < 2 or perf_counter() - began < SECONDS:
        start = perf_counter()
        fit = function(formula, frame, **feature.options)
        _ = fit.bse
        if feature.call:
            start = perf_counter()
            feature.call(fit, frame)
        times.append(perf_counter() - start)
    return median(times[1:])


def time_r(jobs: Mapping[str, Any], frame: pd.DataFrame, rscript: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(csv := Path(folder, "data.csv"), index=False)
        Path(folder, "jobs.json").write_text(json.dumps(jobs))
        command = [rscript, Path(__file__).with_suffix(".R"), csv, Path(folder, "jobs.json")]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def table(seed: int, rscript: str | None) -> list[dict[str, str]]:
    """Give a row for each feature. R's clmm is too slow to run on the large input."""
    rows = {name: {"Feature": name} for name in FEATURES}
    for function, random in [("clm", ""), ("clmm", " + (1 | g)")]:
        for size, shape in SIZES.items():
            frame = make_data(np.random.default_rng(seed), *shape)
            jobs = {
                name: {
                    "model": function,
                    "formula": f.terms + random,
                    "options": f.options,
                    "task": f.r,
                }
                for name, f in FEATURES.items()
                if f.r and (not random or (f.r_mixed and size == "small"))
            }
            theirs = time_r(jobs, frame, rscript) if rscript and jobs else {}
            for name, feature in FEATURES.items():
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    seconds = time_clmpy(feature, feature.terms + random, frame)
                cell = figure(1000 * seconds) + "*" * bool(caught)
                if name in theirs:
                    cell += (
                        f" ({figure(theirs[name] / seconds, '×')})"
                        if theirs[name]
                        else " (R fails)"
                    )
                rows[name][f"{function}, {shape[0]:,} rows"] = cell
    return list(rows.values())
