"""Running resamples on joblib, with the same result for any number of workers."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from clmpy.errors import ClmError, check_count
from clmpy.fitting.control import QUIET_SECONDS
from clmpy.resampling.answers import generator

Result = TypeVar("Result")


def in_chunks(
    work: Callable[[int, np.random.Generator], Result],
    n: int,
    size: int,
    seed: Any,
    n_jobs: int | None,
    progress: bool,
) -> list[Result]:
    """Call `work(count, rng)` for fixed chunks, each with a random stream of its own."""
    from joblib import Parallel, delayed  # on use: importing them slows every start
    from tqdm import tqdm

    check_count("n", n, 1)
    if not (n_jobs is None or (isinstance(n_jobs, Integral) and n_jobs)):
        raise ClmError(f"n_jobs= must be a number of workers, or -1 for all, not {n_jobs!r}.")
    counts = [min(size, n - start) for start in range(0, n, size)]
    tasks = map(delayed(work), counts, generator(seed).spawn(len(counts)))
    results = []
    with tqdm(
        total=n, desc="Resampling", delay=QUIET_SECONDS, leave=False, disable=not progress
    ) as bar:
        for count, result in zip(
            counts, Parallel(n_jobs, return_as="generator")(tasks), strict=True
        ):
            results.append(result)
            bar.update(count)
    return results
