"""What a mixed fit's defaults cost: choosing the rule, and the allowance for few groups."""

from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

import clmpy
from benchmarks import calibration
from benchmarks.report import figure
from benchmarks.workloads import FITS

MOST_IF_KEPT, MOST_IF_SWITCHED, MOST_FOR_TESTS = 1.5, 10, 3
WORKLOADS = ("wine", "soup", "50k", "crossed", "slopes", "nested", "insteval")
DESIGNS = ("6 groups of 30", "300 pairs", "1,000 items", "300 × 4")


def seconds(fit: Callable[[], Any]) -> tuple[float, float, Any]:
    """Return the median times of a fit and of its first p-values, and the fit."""
    times: list[tuple[float, float]] = []
    while len(times) < 2 or (np.sum(times) < 1 and len(times) < 30):
        start, result = perf_counter(), fit()
        _, fitted = result.bse, perf_counter()
        _ = result.pvalues
        times.append((fitted - start, perf_counter() - fitted))
    return *map(median, zip(*times[1:], strict=True)), result


def judged(ratio: float, most: float) -> str:
    return figure(ratio, "×") + ("" if ratio <= most else f" (over {most:g}×)")


def table(seed: int) -> list[dict[str, str]]:
    rng, fits = np.random.default_rng(seed), {}
    for name in WORKLOADS:
        workload = FITS[f"clmm_{name}"]
        arguments = workload.formula, workload.make_data(rng)
        fits[f"clmm_{name}"] = partial(clmpy.clmm, *arguments, **workload.options)
    for name, cell in calibration.CELLS.items():
        if name.startswith(DESIGNS):
            frame = calibration.simulate(cell, rng)[0]
            fits[name] = partial(clmpy.clmm, f"y ~ x + arm + {cell.random}", frame)
    rows = []
    for name, fit in fits.items():
        laplace = seconds(partial(fit, nAGQ=1, small_sample=False))[0]
        default, tests, result = seconds(fit)
        most = MOST_IF_KEPT if result.nAGQ == 1 else MOST_IF_SWITCHED
        rows.append(
            {
                "Design": name,
                "nAGQ=1, s": figure(laplace),
                "Rule chosen": str(result.nAGQ),
                "Default fit / that": judged(default / laplace, most),
                "Small-sample correction / default fit": judged(tests / default, MOST_FOR_TESTS),
            }
        )
    return rows
