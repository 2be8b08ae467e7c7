"""Every feature, on a small and a large input, fixed and mixed, beside R where R has it."""

import json
import subprocess
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import matplotlib
import numpy as np
import pandas as pd

import clmpy
from benchmarks import data
from benchmarks.features import FEATURES, Feature
from benchmarks.report import figure

SMALL, LARGE = (400, 25), (60_000, 3_000)  # rows and groups
RANDOM = {"clm": "", "clmm": " + (1 | g)"}
RULE: dict[str, dict[str, Any]] = {"clm": {}, "clmm": {"nAGQ": 1}}  # Laplace, as in R
SECONDS = 0.25  # repeat each call for about this long


def make_data(rng: np.random.Generator, n: int, groups: int) -> pd.DataFrame:
    frame, _ = data.covariates(rng, n, 50)
    eta = frame[["x0", "x1", "x2"]].to_numpy() @ [0.8, -0.5, 0.3]
    eta += data.add_factor(rng, frame, "f0", 3, 0.5) + data.add_factor(rng, frame, "g", groups, 0.8)
    frame = data.rate(rng, frame.assign(w=rng.integers(1, 4, n), ones=1.0), eta)
    product = np.where(frame["x0"] > 0, "test", "reference")
    return frame.assign(product=product, preference=np.digitize(frame["y"], [3, 4]))


def time_clmpy(feature: Feature, model: str, frame: pd.DataFrame) -> float:
    """Return the median after a warm-up. Each call gets a new fit, so it finds nothing stored."""
    times: list[float] = []
    options, began = {**RULE[model], **feature.options}, perf_counter()
    while len(times) < 2 or perf_counter() - began < SECONDS:
        start = perf_counter()
        fit = getattr(clmpy, model)(feature.terms + RANDOM[model], frame, **options)
        _ = fit.bse
        if feature.call:
            subject = feature.prepare(fit, frame) if feature.prepare else fit
            start = perf_counter()
            feature.call(subject, frame)
        times.append(perf_counter() - start)
    return median(times[1:])


def time_r(
    features: Mapping[str, Feature], model: str, frame: pd.DataFrame, rscript: str
) -> dict[str, float]:
    jobs: dict[str, Any] = {
        name: {
            "model": model,
            "formula": f.terms + RANDOM[model],
            "options": f.options,
            "task": f.r,
        }
        for name, f in features.items()
        if f.r and (model == "clm" or f.r_mixed)
    }
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(csv := Path(folder, "data.csv"), index=False)
        (job_file := Path(folder, "jobs.json")).write_text(json.dumps(jobs))
        command = [rscript, Path(__file__).with_suffix(".R"), csv, job_file, str(SECONDS)]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def column(model: str, shape: tuple[int, int], seed: int, rscript: str | None) -> dict[str, str]:
    """Return the cells of one model on one input. R's clmm is too slow for the large one."""
    frame = make_data(np.random.default_rng(seed), *shape)
    features = {
        f"{section}: {name}": feature
        for section, members in FEATURES.items()
        for name, feature in members.items()
        if model in feature.models and (shape == SMALL or model in feature.large)
    }
    cells, theirs = {}, {}
    if rscript and (model == "clm" or shape == SMALL):
        theirs = time_r(features, model, frame, rscript)
    for name, feature in features.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            seconds = time_clmpy(feature, model, frame)
        cells[name] = figure(1000 * seconds) + "*" * bool(caught)
        if name in theirs:
            ratio = figure(theirs[name] / seconds, "×") if theirs[name] else "R fails"
            cells[name] += f" ({ratio})"
    return cells


def table(seed: int, rscript: str | None) -> list[dict[str, str]]:
    """Return a row for each feature, under its section's heading."""
    matplotlib.use("agg")
    columns = {
        f"{model}, {shape[0]:,} rows": column(model, shape, seed, rscript)
        for model in RANDOM
        for shape in (SMALL, LARGE)
    }
    rows = []
    for section, members in FEATURES.items():
        rows.append({"Feature": f"**{section}**"})
        for name in members:
            cells = {title: own.get(f"{section}: {name}", "") for title, own in columns.items()}
            rows.append({"Feature": name} | cells)
    return rows
