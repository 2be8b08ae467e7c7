"""Do intervals cover, and do tests hold their level? A seeded study on simulated ratings.

The latent value is 0.8 x + 0.5 arm + random effects + logistic noise, cut into four levels. `x`
varies within groups, and `arm` between the outermost ones. `z` has no effect.
"""

import argparse
import warnings
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import clmpy
from benchmarks import page
from benchmarks.report import markdown

CUTS, NOMINAL, SCALE = np.array([-1.0, 0.3, 1.5]), np.array([0.3, 0.0, -0.3]), 0.3
TESTS = ("LR, z", "LR, arm", "variance", "nominal", "scale")


@dataclass(frozen=True)
class Cell:
    """`groups` × `size` rows. A second factor `h` is nested in `g` unless `crossed`."""

    groups: int
    size: int
    random: str = ""
    sd: float = 1.0
    crossed: bool = False
    options: dict[str, Any] = field(default_factory=dict)


BOTH = {"scale": "u", "nominal": "v"}
CELLS = {
    "fixed, 100 rows": Cell(10, 10),
    "fixed, 1,000 rows": Cell(50, 20),
    "fixed, scale and nominal, 600 rows": Cell(30, 20, options=BOTH),
    "50 groups of 20": Cell(50, 20, "(1 | g)"),
    "50 groups of 20, scale and nominal": Cell(50, 20, "(1 | g)", options=BOTH),
    "50 groups of 20, with slopes": Cell(50, 20, "(1 + x | g)"),
    "40 × 4 nested groups of 6": Cell(40, 24, "(1 | g) + (1 | h)"),
    "40 × 25 crossed": Cell(40, 25, "(1 | g) + (1 | h)", crossed=True),
    "6 groups of 30": Cell(6, 30, "(1 | g)"),
    "300 pairs, sd 2, Laplace": Cell(300, 2, "(1 | g)", sd=2),
    "300 pairs, sd 2, 11 nodes": Cell(300, 2, "(1 | g)", sd=2, options={"nAGQ": 11}),
}


def simulate(cell: Cell, rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Give the data, and the first row's true probabilities in the median group and in its own."""
    n = cell.groups * cell.size
    g, place = np.divmod(np.arange(n), cell.size)
    h = place if cell.crossed else g * 4 + place % 4
    frame = pd.DataFrame({name: rng.normal(size=n) for name in "xzu"})
    frame = frame.assign(g=g, h=h, arm=g % 2, v=rng.integers(2, size=n))
    frame = frame.assign(sham_arm=g // 2 % 2, sham_group=g * 2 + place % 2 if cell.random else g)
    shift = rng.normal(0, cell.sd, cell.groups)[g] * bool(cell.random)
    shift += rng.normal(0, 0.7, h.max() + 1)[h] * ("h" in cell.random)
    shift += rng.normal(0, 0.5, cell.groups)[g] * frame["x"].to_numpy() * ("x" in cell.random)
    both = "scale" in cell.options
    bounds = (
        CUTS
        + both * np.outer(frame["v"], NOMINAL)
        - (0.8 * frame["x"].to_numpy() + 0.5 * (g % 2))[:, None]
    )
    sd = np.exp(both * SCALE * frame[["u"]].to_numpy())
    median, own = (1 / (1 + np.exp((b - bounds) / sd)) for b in (0, shift[:, None]))
    frame["y"] = (rng.random((n, 1)) > own).sum(axis=1)
    return frame, *(np.diff(below[0], prepend=0, append=1) for below in (median, own))


def replicate(cell: Cell, seed: list[int]) -> dict[str, float]:
    frame, median, own = simulate(cell, np.random.default_rng(seed))
    formula = " + ".join(filter(None, ["y ~ x + arm", cell.random]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", clmpy.ClmWarning)
        fit = (clmpy.clmm if cell.random else clmpy.clm)(formula, frame, **cell.options)
        if not fit.converged:
            return {"failed": 1}
        truth = {"x": 0.8, "arm": 0.5} | ({"sd(Intercept|g)": cell.sd} if cell.random else {})
        result = {"failed": 0.0}
        for method in ("Wald", "profile"):
            limits = fit.conf_int(method=method.lower(), params=list(truth))
            for name, value in truth.items():
                result[f"{method}, {name[:3].rstrip('(')}"] = covers(limits.loc[name], value)
        result["probability"] = covers(fit.predict_ci(frame[:1], random="zero").iloc[1], median[1])
        if cell.random:
            result["in own group"] = covers(fit.predict_ci(frame[:1]).iloc[1], own[1])
        larger = {
            "LR, z": {"formula": ". ~ . + z"},
            "LR, arm": {"formula": ". ~ . + sham_arm"},
            "variance": {"formula": ". ~ . + (1 | sham_group)"},
            "nominal": {"nominal": ". + arm"},
            "scale": {"scale": ". + x"},
        }
        for name, change in larger.items():
            if name != "variance" or cell.size > 2:  # a pair has no room for a further factor
                table = clmpy.anova(fit, fit.update(data=frame, **change))
                p_value = table["p_value"].iloc[1]
                result[name] = np.nan if np.isnan(p_value) else p_value < 0.05
        result["told"] = any("nAGQ='auto'" in note or "With only" in note for note in fit.notes)
    return result


def covers(limits: pd.Series, value: float) -> bool:
    return bool(limits["lower"] <= value <= limits["upper"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("--n", type=int, default=1000, help="replicates in each cell")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--write", action="store_true", help="update docs/calibration.md")
    args = parser.parse_args()
    rates = pd.DataFrame(
        {
            name: pd.DataFrame(
                Parallel(args.jobs)(
                    delayed(replicate)(cell, [args.seed, k, r]) for r in range(args.n)
                )
            )
            .astype(float)
            .mean()
            for k, (name, cell) in enumerate(CELLS.items())
        }
    ).T
    judged = rates.drop(columns=["failed", "told"])
    # Bonferroni's bound makes the band hold for all the figures at once.
    band = NormalDist().inv_cdf(1 - 0.025 / judged.count().sum()) * (0.05 * 0.95 / args.n) ** 0.5

    def shown(column: str, rate: float) -> str:
        miss = rate - (0.05 if column in TESTS else 0.95)
        outside = column in judged and (miss > band or (miss < -band and column != "variance"))
        return "" if np.isnan(rate) else f"**{100 * rate:.1f}**" if outside else f"{100 * rate:.1f}"

    sections = {
        "coverage": sorted(set(judged) - set(TESTS), key=str.lower),
        "level": [*TESTS, "told", "failed"],
    }
    for section, columns in sections.items():
        table = [
            {"Design": name} | {c: shown(c, row[c]) for c in columns}
            for name, row in rates.iterrows()
        ]
        print(markdown(table), end="\n\n")
        if args.write:
            page.write(section, table, "calibration.md")
    print(f"Bold figures lie more than {100 * band:.1f} points from nominal.")


if __name__ == "__main__":
    main()
