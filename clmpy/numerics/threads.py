"""Running batches on threads. Batches are fixed beforehand, so thread count changes no result."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numba
import numpy as np
from threadpoolctl import ThreadpoolController

Batch = TypeVar("Batch")
Result = TypeVar("Result")


def map_batches(
    function: Callable[[Batch], Result], batches: Sequence[Batch], threads: int | None
) -> list[Result]:
    """Apply a function to each batch, in order, with NumPy's floating-point warnings off.

    A trial step may overflow; the optimiser rejects it by its value.
    """

    def quietly(batch: Batch) -> Result:
        with np.errstate(all="ignore"):
            return function(batch)

    if len(batches) == 1:
        return [quietly(batches[0])]
    # Numba's count follows CPU affinity, and the limit that joblib sets in its workers.
    workers = _workers(os.getpid(), threads or numba.config.NUMBA_NUM_THREADS)
    with _blas(os.getpid()).on_one_thread():
        return list(workers.map(quietly, batches))


def even_slices(length: int, most: int) -> list[slice]:
    """Cut a range into equal slices of at most `most`: one, or an even number of them."""
    count = 1 if length <= most else 2 * -(-length // (2 * most))
    return [slice(length * k // count, length * (k + 1) // count) for k in range(count)]


@functools.cache
def _workers(_process: int, threads: int) -> ThreadPoolExecutor:
    """One pool per process, since threads do not survive a fork."""
    return ThreadPoolExecutor(threads, thread_name_prefix="clmpy")


class _Blas:
    """Holds BLAS to one thread for as long as any fit is running batches."""

    def __init__(self) -> None:
        self._controller = ThreadpoolController()
        self._lock = threading.Lock()
        self._users = 0
        self._limit: Any = None

    @contextlib.contextmanager
    def on_one_thread(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._limit = self._controller.limit(limits=1, user_api="blas")
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    self._limit.restore_original_limits()


@functools.cache
def _blas(_process: int) -> _Blas:
    return _Blas()
