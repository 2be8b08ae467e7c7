"""Compare effective samples per CPU second with JAGS, on the same model and priors.

The data are simulated at the size and the estimates of two examples in Kruschke's chapter 23.
`happiness` has round amounts, as the survey does, so that many rows repeat; in `distinct` none do.
The effective sample size is ArviZ's bulk one, for the parameter where it is smallest.

clmpy's time is the median of three runs, after a warm-up, and covers the fit, tuning, four chains
of 1,000 draws and the diagnostics. JAGS runs one chain, and only its kept draws are timed. The
gap is the largest difference in a posterior mean, in Monte Carlo errors.

Needs the extras bayes and bench, JAGS, and R with rjags.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from time import process_time
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.report import figure, markdown, verdict
from clmpy import Control, bayes, clm
from clmpy.bayes.summaries import diagnose

R_SCRIPT = Path(__file__).resolve().with_suffix(".R")


def movies(rng: np.random.Generator) -> pd.DataFrame:
    year, length = rng.normal([1964, 93], 18, (100, 2)).round().T
    latent = rng.normal(63.03 - 0.03225 * year + 0.0409 * length, 1.22)
    y = 1 + np.searchsorted([1.5, 2.41, 3.24, 4.25, 5.55, 6.5], latent)
    y[latent.argmax()] = 7  # the top level is rare, and both samplers need the same K
    return pd.DataFrame({"y": y, "year": year, "length": length})


def happiness(rng: np.random.Generator, rounded: bool) -> pd.DataFrame:
    assets = rng.lognormal(9.2, 1.1, 6759)
    assets = assets.round(-3) if rounded else assets
    latent = rng.normal(3.157 + 4.18e-6 * assets, 0.854)
    return pd.DataFrame(
        {"y": 1 + np.searchsorted([1.5, 2.24, 3.10, 4.5], latent), "assets": assets}
    )


class Case(NamedTuple):
    simulate: Callable[[np.random.Generator], pd.DataFrame]
    jags_iterations: int
    target: float


CASES = {
    "movies": Case(movies, 10_000, 30),
    "happiness": Case(partial(happiness, rounded=True), 2_000, 100),
    "distinct": Case(partial(happiness, rounded=False), 600, 100),
}


def run_clmpy(data: pd.DataFrame, seed: int) -> tuple[float, pd.DataFrame]:
    start = process_time()
    formula = "y ~ " + " + ".join(data.columns.drop("y"))
    fit = clm(formula, data, link="probit", control=Control(progress=False))
    table = bayes.posterior(fit, seed=seed).summary().dropna()
    return table["ess"].min() / (process_time() - start), table


def run_jags(
    data: pd.DataFrame, iterations: int, seed: int, rscript: str
) -> tuple[float, pd.DataFrame]:
    with tempfile.TemporaryDirectory() as folder:
        given, kept = Path(folder, "data.csv"), Path(folder, "draws.csv")
        data.to_csv(given, index=False)
        command = [rscript, R_SCRIPT, given, kept, str(iterations), str(seed)]
        seconds = float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        draws = pd.read_csv(kept).to_numpy()
    table = diagnose(draws, 1).assign(estimate=draws.mean(axis=0))
    return table["ess"].min() / seconds, table


def compare(name: str, seed: int, rscript: str) -> dict[str, str]:
    case = CASES[name]
    data = case.simulate(np.random.default_rng(seed))
    runs = [run_clmpy(data, seed + k) for k in range(4)][1:]
    rate, ours = median(rate for rate, _ in runs), runs[-1][1].reset_index()
    their_rate, theirs = run_jags(data, case.jags_iterations, seed, rscript)
    error = ours["std_error"] * np.sqrt(1 / ours["ess"] + 1 / theirs["ess"])
    gap = ((ours["estimate"] - theirs["estimate"]).abs() / error).max()
    return {
        "Data": name,
        "Rows": f"{len(data):,}",
        "Distinct rows": f"{len(data.drop_duplicates()):,}",
        "clmpy ESS/s": figure(rate),
        "JAGS ESS/s": figure(their_rate),
        "Ratio": figure(rate / their_rate, "×"),
        "Target": verdict(case.target, rate / their_rate, counts=gap < 4),
        "Gap": f"{gap:.1f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.posterior", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(CASES)}")
    parser.add_argument("--seed", type=int, default=1, metavar="N", help="default: 1")
    parser.add_argument("--rscript", default="Rscript", metavar="PATH", help="an R with rjags")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"unknown data: {', '.join(sorted(unknown))}")
    names = arguments.names or CASES
    print(markdown([compare(name, arguments.seed, arguments.rscript) for name in names]))


if __name__ == "__main__":
    main()
