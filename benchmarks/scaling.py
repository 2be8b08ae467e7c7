"""How time and memory grow with the rows. Each size runs in a process of its own."""

import os
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from statistics import median
from time import perf_counter

import numpy as np
import pandas as pd

import clmpy
from benchmarks import data
from benchmarks.report import figure
from benchmarks.workloads import xs


def crossed(rng: np.random.Generator, n: int) -> pd.DataFrame:
    frame, eta = data.covariates(rng, n, 3)
    eta += data.add_factor(rng, frame, "a", 6_000, 0.8) + data.add_factor(
        rng, frame, "b", 3_700, 0.6
    )
    return data.rate(rng, frame, eta)


CONTROL = clmpy.Control(progress=False, threads=os.cpu_count())  # a child would take one thread
MODELS = {
    "clm, 10 columns": (xs(10), data.dense, (10**5, 10**6, 10**7)),
    "clm, a level for each row": (xs(5), lambda rng, n: data.dense(rng, n, 5, n), (10**4, 10**5)),
    "clmm, 20 rows a group": (
        xs(5) + " + (1 | g)",
        lambda rng, n: data.grouped(rng, n, n // 20),
        (10**4, 10**5, 10**6),
    ),
    "clmm, 6,000 × 3,700 crossed": (xs(3) + " + (1 | a) + (1 | b)", crossed, (10**6,)),
}


def measure(name: str, n: int, seed: int) -> tuple[float, int]:
    """Return the median seconds, and the most memory that a fit allocates beyond the frame."""
    formula, make_data, _ = MODELS[name]
    frame = make_data(np.random.default_rng(seed), n).copy()
    function, control = partial(clmpy.clmm, nAGQ=1) if "|" in formula else clmpy.clm, CONTROL
    function(formula, frame[:2000], control=control)  # load the kernels
    times = []
    while not times or (sum(times) < 2 and len(times) < 9):
        start = perf_counter()
        assert function(formula, frame, control=control).converged
        times.append(perf_counter() - start)
    tracemalloc.start()
    function(formula, frame, control=control)
    return median(times), tracemalloc.get_traced_memory()[1]


def table(seed: int) -> list[dict[str, str]]:
    rows = []
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, (_, _, sizes) in MODELS.items():
            last = None
            for n in sizes:
                seconds, peak = pool.submit(measure, name, n, seed).result()
                growth = last and f"{seconds / last[0]:.1f}× time, {peak / last[1]:.1f}× memory"
                cells = {"Rows": f"{n:,}", "Seconds": figure(seconds), "MB": figure(peak / 1e6)}
                rows.append({"Model": name, **cells, "For ten times the rows": growth or ""})
                last = seconds, peak
    return rows
