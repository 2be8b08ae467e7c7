"""clm on a Dask cluster of two one-thread workers on this machine."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from time import perf_counter

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster, wait

import clmpy
from benchmarks.report import figure
from benchmarks.worker import peak_bytes
from benchmarks.workloads import xs

ROWS = 1_000_000  # in a partition
CONTROL = clmpy.Control(progress=False)


def partition(seed: int, number: int) -> pd.DataFrame:
    rng = np.random.default_rng([seed, number])
    frame = pd.DataFrame({f"x{j}": rng.standard_normal(ROWS) for j in range(10)})
    latent = frame.to_numpy() @ np.linspace(-0.3, 0.3, 10) + rng.logistic(size=ROWS)
    return frame.assign(y=1 + np.digitize(latent, [-1.5, -0.4, 0.4, 1.5]))


def timed(frame: object, repeats: int) -> tuple[float, float]:
    times = []
    for _ in range(repeats):
        start = perf_counter()
        fit = clmpy.clm(xs(10), frame, control=CONTROL)
        assert fit.converged
        times.append(perf_counter() - start)
    return median(times), fit.llf


@contextmanager
def warm_cluster(files: list[str], memory_limit: float | str) -> Iterator[Client]:
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 40}
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, memory_limit=memory_limit, **options
        ) as cluster,
        Client(cluster) as client,
    ):
        timed(dd.read_parquet(files[:2]), 1)  # the workers load their kernels
        yield client


def table(seed: int) -> list[dict[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, f"{number:02}.parquet")) for number in range(50)]
        for number, file in enumerate(files):
            partition(seed, number).to_parquet(file, compression=None, use_dictionary=False)
        in_memory, expected = timed(
            pd.concat(map(pd.read_parquet, files[:10]), ignore_index=True), 5
        )
        with warm_cluster(files, 1.5e9) as client:
            from_files = timed(dd.read_parquet(files), 1)[0]
            peak = max(client.run(peak_bytes).values())
        # With 1.5 GB, what Arrow keeps after reading would make the workers spill the held rows.
        with warm_cluster(files, "auto"):
            wait(held := dd.read_parquet(files[:10]).persist())
            persisted, loglik = timed(held, 5)
    return [
        {
            "50,000,000 × 10 from Parquet, s": figure(from_files),
            "A worker's peak MB": figure(peak / 1e6),
            "10,000,000 × 10 persisted, s": figure(persisted),
            "Against pandas (target: 3×)": f"{persisted / in_memory:.1f}× its {in_memory:.2f} s",
            "Log-likelihood, Dask − pandas": f"{loglik - expected:+.0e}",
        }
    ]
