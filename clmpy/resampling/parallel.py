"""Running resamples on joblib, with the same result for any number of workers."""

from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from clmpy.errors import ClmError, check_count
from clmpy.fitting.control import QUIET_SECONDS, is_interactive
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
    rng = generator(seed)
    if not isinstance(seed, Integral):  # `spawn` ignores a generator's state
        rng = generator(rng.integers(2**63, size=2))
    streams = rng.spawn(len(counts))
    hidden = not (progress and is_interactive())
    with tqdm(total=n, desc="Resampling", delay=QUIET_SECONDS, leave=False, disable=hidden) as bar:

        def tasks() -> Iterator[Any]:
            # Progress is counted at dispatch, since not every backend can yield its results.
            for count, stream in zip(counts, streams, strict=True):
                yield delayed(work)(count, stream)
                bar.update(count)

        return Parallel(n_jobs)(tasks())
