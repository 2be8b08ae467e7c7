"""Time a new process that imports clmpy, then fits and prints the two wine models.

The baseline is a process that only imports clmpy's dependencies. The two take turns, after one
warm-up each, and their medians are compared. A first run has an empty NUMBA_CACHE_DIR, and so
compiles.
"""

import compileall
import os
import subprocess
import sys
import tempfile
from statistics import median
from time import perf_counter

from benchmarks.report import figure
from benchmarks.timing import ROOT

BASELINE = "import pandas, patsy, numba, scipy.linalg"
MAIN_JOB = """
import clmpy
wine = clmpy.datasets.load_wine()
print(clmpy.clm("rating ~ contact + temp", data=wine).summary())
print(clmpy.clmm("rating ~ contact + temp + (1 | judge)", data=wine).summary())
"""


def time_process(code: str, empty_cache: bool = False) -> float:
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | ({"NUMBA_CACHE_DIR": cache} if empty_cache else {})
        command = [sys.executable, "-c", code]
        start = perf_counter()
        subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.DEVNULL, check=True)
        return perf_counter() - start


def compare(label: str, limit: float, repeats: int, empty_cache: bool) -> dict[str, str]:
    pairs = [(time_process(BASELINE), time_process(MAIN_JOB, empty_cache)) for _ in range(repeats)]
    baseline, ours = map(median, zip(*pairs, strict=True))
    return {
        "Start": label,
        "clmpy s": figure(ours),
        "Imports alone s": figure(baseline),
        "Ratio": figure(ours / baseline, "×"),
        "Target": f"at most {limit:g}×, {'met' if ours <= limit * baseline else 'MISSED'}",
    }


def table() -> list[dict[str, str]]:
    compileall.compile_dir(ROOT / "clmpy", quiet=1)  # as pip does on installing
    time_process(BASELINE)
    time_process(MAIN_JOB)
    warm = compare("warm", limit=1.9, repeats=25, empty_cache=False)
    return [warm, compare("first run", limit=15, repeats=3, empty_cache=True)]
