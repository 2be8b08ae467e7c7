"""Do intervals cover under informative, stratified cluster sampling? A seeded study.

The latent value is 0.8 x + 0.5 arm + an effect of the cluster + noise, cut into four levels. `x`
varies within clusters, and `arm` between them. Clusters are drawn in four strata at unequal rates,
and then rows within them. At both stages the chance of selection depends on the response's random
part, so the unweighted fit is biased.
"""

import argparse
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import special

import clmpy
from benchmarks import page
from benchmarks.calibration import CUTS, LEAST_LEVEL, MOST_LEVEL, covers
from benchmarks.report import markdown

STRATUM_WEIGHTS, CLUSTERS_PER_STRATUM = np.array([1, 1.5, 2, 3]), 25
CORRELATION = 0.25  # of a cluster's errors, in the fixed model
LEAST_COVERAGE, TESTS = 0.92, ("z", "nominal", "scale")


class Design(NamedTuple):
    mixed: bool
    rows: int = 20  # in each cluster
    row_chance: float = 0.5  # of selection, where a row's error and its x differ in sign


DESIGNS = {
    "clm, 20 rows a cluster": Design(False),
    "clmm, 20 rows a group": Design(True),
    "clmm, 80 rows a group": Design(True, rows=80),
    "clmm, 20 rows drawn with equal chances": Design(True, row_chance=1),
}


def selected(chance: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the first `count` candidates in each line that pass selection with these chances."""
    return np.argsort(rng.random(chance.shape) >= chance, axis=1, kind="stable")[:, :count]


def simulate(design: Design, rng: np.random.Generator) -> pd.DataFrame:
    """Sample from an infinite population. A weight is the inverse of a chance of selection."""
    strata = STRATUM_WEIGHTS.size
    effect = rng.normal(size=(strata, 10 * CLUSTERS_PER_STRATUM))
    arm = rng.integers(2, size=effect.shape)
    chance = np.where((effect > 0) == (arm == 1), 1, 0.5)
    kept = selected(chance, CLUSTERS_PER_STRATUM, rng)
    effect, arm, chance = (
        np.take_along_axis(values, kept, 1).reshape(-1, 1) for values in (effect, arm, chance)
    )
    stratum = np.arange(strata).repeat(CLUSTERS_PER_STRATUM)[:, None]

    x, noise = rng.normal(size=(2, effect.size, 10 * design.rows))
    row_chance = np.where((noise > 0) == (x > 0), 1, design.row_chance)
    kept = selected(row_chance, design.rows, rng)
    x, noise, row_chance = (np.take_along_axis(v, kept, 1) for v in (x, noise, row_chance))
    if design.mixed:
        error = effect + special.logit(special.ndtr(noise))
    else:  # a Gaussian copula correlates a cluster's rows, and leaves each row's error logistic
        error = CORRELATION**0.5 * effect + (1 - CORRELATION) ** 0.5 * noise
        error = special.logit(special.ndtr(error))
    columns = {
        "y": np.digitize(0.8 * x + 0.5 * arm + error, CUTS),
        "x": x,
        "z": rng.normal(size=x.shape),
        "arm": arm,
        "stratum": stratum,
        "g": np.arange(effect.size)[:, None],
        "group_weight": STRATUM_WEIGHTS[stratum] / chance,
        "row_weight": 1 / row_chance,
    }
    frame = pd.DataFrame({k: np.broadcast_to(v, x.shape).ravel() for k, v in columns.items()})
    return frame.assign(weight=frame["group_weight"] * frame["row_weight"])


def replicate(design: Design, seed: list[int]) -> dict[str, float]:
    """Analyse one sample with its design, and with its clusters but no weights."""
    frame = simulate(design, np.random.default_rng(seed))
    truth, units = {"x": 0.8, "arm": 0.5}, {"cluster": "g", "strata": "stratum"}
    with warnings.catch_warnings(action="ignore", category=clmpy.ClmWarning):
        if design.mixed:
            formula, truth["sd(Intercept|g)"] = "y ~ x + arm + (1 | g)", 1.0
            survey = clmpy.Survey("row_weight", group_weights={"g": "group_weight"}, **units)
            fit = clmpy.clmm(formula, frame, survey=survey)
            plain = clmpy.clmm(formula, frame, small_sample=False)
        else:
            fit = clmpy.clm("y ~ x + arm", frame, survey=clmpy.Survey("weight", **units))
            plain = clmpy.clm("y ~ x + arm", frame, cluster="g", small_sample=False)
        limits, unweighted = fit.conf_int(), plain.conf_int()
        result = {name.split("(")[0]: covers(limits.loc[name], truth[name]) for name in truth}
        result["bias of x"] = fit.params["x"] / truth["x"] - 1
        predicted = fit.predict_ci({"x": [1.0], "arm": [1]}, random="zero")
        second = np.diff(special.expit(CUTS - truth["x"] - truth["arm"]))[0]
        result["probability"] = covers(predicted.iloc[1], second)
        result["z"] = fit.add1("z", frame)["p_value"].iloc[0] < 0.05
        result["nominal"] = fit.nominal_test().loc["arm", "p_value"] < 0.05
        result["scale"] = fit.scale_test().loc["x", "p_value"] < 0.05
    return result | {f"unweighted {n}": covers(unweighted.loc[n], truth[n]) for n in ("x", "arm")}


def shown(column: str, rate: float) -> str:
    """Format a percentage, in bold if it misses its target."""
    if np.isnan(rate):
        return ""
    if column == "bias of x":
        return f"{100 * rate:+.1f}"
    met = LEAST_LEVEL <= rate <= MOST_LEVEL if column in TESTS else rate >= LEAST_COVERAGE
    return f"{100 * rate:.1f}" if met else f"**{100 * rate:.1f}**"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.survey_calibration", description=__doc__
    )
    parser.add_argument("--n", type=int, default=500, help="replicates of each design")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--write", action="store_true", help="update docs/calibration.md")
    args = parser.parse_args()
    rates = {}
    for k, (name, design) in enumerate(DESIGNS.items()):
        tasks = (delayed(replicate)(design, [args.seed, k, r]) for r in range(args.n))
        rates[name] = pd.DataFrame(Parallel(args.jobs)(tasks)).mean()
    columns = ["x", "arm", "sd", "probability", *TESTS, "bias of x"]
    columns += ["unweighted x", "unweighted arm"]
    table = [
        {"Design": name} | {column: shown(column, own.get(column, np.nan)) for column in columns}
        for name, own in rates.items()
    ]
    print(markdown(table))
    if args.write:
        page.write("surveys", table, "calibration.md")


if __name__ == "__main__":
    main()
