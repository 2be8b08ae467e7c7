"""Do intervals cover, and do tests hold their level? A seeded study on simulated ratings.

The latent value is 0.8 x + 0.5 arm + random effects + logistic noise, cut into four levels. `x`
varies within groups, and `arm` between them. `z` and `sham`, a second arm, have no effect. Each
data set is fitted with the defaults, and with R's: nAGQ=1 and small_sample=False.
"""

import argparse
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import special

import clmpy
from benchmarks import page
from benchmarks.report import markdown

CUTS, NOMINAL, SCALE = np.array([-1.0, 0.3, 1.5]), np.array([0.3, 0.0, -0.3]), 0.3
INTERCEPT, TWO_FACTORS = "(1 | g)", "(1 | g) + (1 | h)"
INTERVALS = ("Wald x", "Wald arm", "Wald sd", "profile x", "profile arm", "profile sd")
PREDICTIONS = ("probability", "in own group")
TESTS = ("z", "sham", "variance", "nominal", "scale")
MOST_LEVEL, LEAST_LEVEL = 0.075, 0.025


@dataclass(frozen=True)
class Cell:
    """`groups` × `size` rows. A second factor `h` is nested in `g`, unless it has `raters`."""

    groups: int
    size: int
    random: str = ""
    sd: float = 1.0
    unequal: bool = False  # sizes run from a fifth of `size` to nine fifths
    raters: int = 0  # each group meets `size` of so many levels of h
    between: str = "g"  # the factor between whose levels the arms vary
    treated: int = 0  # how many of those are in each arm; by default, half
    lowest_cut: float = CUTS[0]
    options: dict[str, Any] = field(default_factory=dict)
    least_coverage: float = 0.92
    share: float = 1.0  # of the replicates; less for a slow design


BOTH, CLUSTERED = {"scale": "u", "nominal": "v"}, {"cluster": "g"}
CELLS = {
    "fixed, 100 rows": Cell(10, 10),
    "fixed, 1,000 rows": Cell(50, 20),
    "fixed, scale and nominal, 600 rows": Cell(30, 20, options=BOTH),
    "50 groups of 20": Cell(50, 20, INTERCEPT),
    "50 groups of 20, scale and nominal": Cell(50, 20, INTERCEPT, options=BOTH),
    "50 groups of 20, with slopes": Cell(50, 20, "(1 + x | g)"),
    "40 × 4 nested groups of 6": Cell(40, 24, TWO_FACTORS),
    "40 × 25 crossed": Cell(40, 25, TWO_FACTORS, raters=25),
    **{
        f"{groups} groups of {'6 to 54' if unequal else 30}": Cell(
            groups, 30, INTERCEPT, unequal=unequal
        )
        for groups in (6, 8, 12)
        for unequal in (False, True)
    },
    "8 groups of 30, with slopes": Cell(8, 30, "(1 + x | g)"),
    "30 subjects × 8 items, arm by item": Cell(30, 8, TWO_FACTORS, raters=8, between="h"),
    "300 pairs, sd 2": Cell(300, 2, INTERCEPT, sd=2),
    "1,000 items × 2 of 20 raters, sd 2": Cell(1000, 2, TWO_FACTORS, sd=2, raters=20, share=0.5),
    "300 × 4 of 30 items, sd 2.5, 9% rare": Cell(
        300, 4, TWO_FACTORS, sd=2.5, raters=30, lowest_cut=4.6, least_coverage=0.9, share=0.5
    ),
    "10 clusters of 30": Cell(10, 30, options=CLUSTERED),
    "3 treated clusters of 40": Cell(40, 30, treated=3, options=CLUSTERED),
}


def simulate(cell: Cell, rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Return the data, and the first row's true probabilities in the median group and its own."""
    sizes = np.linspace(0.2, 1.8, cell.groups) if cell.unequal else np.ones(cell.groups)
    g = np.arange(cell.groups).repeat(rng.permutation(np.rint(cell.size * sizes).astype(int)))
    n, place = g.size, np.arange(g.size) - g.searchsorted(g)
    h = g * 4 + place % 4
    if cell.raters:
        h = np.argsort(rng.random((cell.groups, cell.raters)))[:, : cell.size].ravel()
    frame = pd.DataFrame({name: rng.normal(size=n) for name in "xzu"})
    frame = frame.assign(g=g, h=h, v=rng.integers(2, size=n))
    unit = frame[cell.between]
    arm, sham = (
        (unit % 2, unit // 2 % 2)
        if not cell.treated
        else (unit // cell.treated == k for k in (0, 1))
    )
    frame = frame.assign(arm=arm * 1, sham=sham * 1, half=g * 2 + place % 2 if cell.random else g)
    shift = rng.normal(0, cell.sd, cell.groups)[g] * bool(cell.random)
    shift += rng.normal(0, 0.7, h.max() + 1)[h] * ("h" in cell.random)
    shift += rng.normal(0, 0.5, cell.groups)[g] * frame["x"].to_numpy() * ("x" in cell.random)
    both = "scale" in cell.options
    cuts = CUTS - CUTS[0] + cell.lowest_cut + both * np.outer(frame["v"], NOMINAL)
    bounds = cuts - (0.8 * frame["x"] + 0.5 * frame["arm"]).to_numpy()[:, None]
    sd = np.exp(both * SCALE * frame[["u"]].to_numpy())
    median, own = (special.expit((bounds - b) / sd) for b in (0, shift[:, None]))
    # A Gaussian copula correlates a cluster's rows, and leaves each row's own model as it is.
    correlation = 0.25 * ("cluster" in cell.options)
    noise = correlation**0.5 * rng.normal(size=cell.groups)[g]
    noise += (1 - correlation) ** 0.5 * rng.normal(size=n)
    frame["y"] = (special.ndtr(noise)[:, None] > own).sum(axis=1)
    return frame, *(np.diff(below[0], prepend=0, append=1) for below in (median, own))


def replicate(cell: Cell, seed: list[int]) -> dict[str, float]:
    """Analyse one data set both ways. A missing limit does not cover, nor a missing test reject."""
    frame, median, own = simulate(cell, np.random.default_rng(seed))
    formula = " + ".join(filter(None, ["y ~ x + arm", cell.random]))
    function, clustered = clmpy.clmm if cell.random else clmpy.clm, "cluster" in cell.options
    truth = {"x": 0.8, "arm": 0.5} | ({"sd(Intercept|g)": cell.sd} if cell.random else {})

    def coverage(fit: Any, method: str, prefix: str = "") -> dict[str, bool]:
        limits = fit.conf_int(method=method.lower(), params=list(truth))
        return {
            f"{prefix}{method} {name.split('(')[0]}": covers(limits.loc[name], value)
            for name, value in truth.items()
        }

    with warnings.catch_warnings(action="ignore", category=clmpy.ClmWarning):
        fit = function(formula, frame, **cell.options)
        if not fit.converged:
            return {"failed": 1}
        result = {"failed": 0.0, "power": fit.pvalues["arm"] < 0.05} | coverage(fit, "Wald")
        result |= {} if clustered else coverage(fit, "profile")
        result["probability"] = covers(fit.predict_ci(frame[:1], random="zero").iloc[1], median[1])
        if cell.random:
            result["in own group"] = covers(fit.predict_ci(frame[:1]).iloc[1], own[1])
            result["switched"] = fit.nAGQ != 1
        result |= (fit.add1("z + sham", frame)["p_value"] < 0.05).to_dict()
        result["nominal"] = fit.nominal_test().loc["arm", "p_value"] < 0.05
        result["scale"] = fit.scale_test().loc["x", "p_value"] < 0.05
        if cell.size > 4 and not clustered:  # a smaller group has no room for a further factor
            larger = fit.update(". ~ . + (1 | half)", frame)
            result["variance"] = clmpy.anova(fit, larger)["p_value"].iloc[1] < 0.05

        like_r = fit.update(small_sample=False, **({"nAGQ": 1} if cell.random else {}))
        result |= coverage(like_r, "Wald", "R ") | {"R power": like_r.pvalues["arm"] < 0.05}
        if like_r.converged:
            result["R sham"] = like_r.add1("sham", frame)["p_value"].iloc[0] < 0.05
    return result


def covers(limits: pd.Series, value: float) -> bool:
    return bool(limits["lower"] <= value <= limits["upper"])


def misses(cell: Cell, column: str, rate: float) -> bool:
    """Say whether a rate is outside its target. A variance's test may be conservative."""
    column = column.removeprefix("R ")
    if column in TESTS:
        return rate > MOST_LEVEL or (rate < LEAST_LEVEL and column != "variance")
    return column in INTERVALS + PREDICTIONS and rate < cell.least_coverage


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of the names of the designs to run")
    parser.add_argument("--n", type=int, default=1000, help="replicates of each design")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--write", action="store_true", help="update docs/calibration.md")
    args = parser.parse_args()
    rates = {}
    for k, (name, cell) in enumerate(CELLS.items()):
        if not args.only or any(part in name for part in args.only):
            seeds = ([args.seed, k, r] for r in range(round(args.n * cell.share)))
            found = Parallel(args.jobs)(delayed(replicate)(cell, seed) for seed in seeds)
            rates[name] = pd.DataFrame(found).astype(float).mean()
            print(name, (100 * rates[name]).round(1).to_dict(), flush=True)

    def shown(name: str, column: str) -> str:
        if np.isnan(rate := rates[name].get(column, np.nan)):
            return ""
        return f"**{100 * rate:.1f}**" if misses(CELLS[name], column, rate) else f"{100 * rate:.1f}"

    compared = ("sham", "Wald arm", "Wald sd", "power")
    sections = {
        "beside R": [f"{prefix}{column}" for column in compared for prefix in ("", "R ")],
        "coverage": [c for c in INTERVALS + PREDICTIONS if c not in compared],
        "level": [*(c for c in TESTS if c not in compared), "switched", "failed"],
    }
    for section, columns in sections.items():
        table = [{"Design": name} | {c: shown(name, c) for c in columns} for name in rates]
        print(markdown(table), end="\n\n")
        if args.write:
            page.write(section, table, "calibration.md")


if __name__ == "__main__":
    main()
