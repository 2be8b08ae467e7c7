"""Running batches on threads. Batches are fixed beforehand, so thread count changes no result."""

import contextlib
import functools
import os
import threading
from collections import deque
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

    # Numba's count follows CPU affinity, and the limit that joblib sets in its workers.
    threads = threads or numba.config.NUMBA_NUM_THREADS
    if len(batches) == 1 or threads == 1:
        return [quietly(batch) for batch in batches]
    waiting, results = deque(enumerate(batches)), {}

    def work() -> None:
        while task := _next(waiting):
            results[task[0]] = quietly(task[1])

    # The caller works too, so a helper that is slow to wake costs nothing.
    pool = _helpers(os.getpid(), threads - 1)
    with _blas(os.getpid()).on_one_thread():
        helpers = [pool.submit(work) for _ in range(min(threads, len(batches)) - 1)]
        try:
            work()
        finally:
            waiting.clear()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return [results[k] for k in range(len(batches))]


def _next(waiting: deque[tuple[int, Batch]]) -> tuple[int, Batch] | None:
    with contextlib.suppress(IndexError):
        return waiting.popleft()
    return None


def even_slices(length: int, most: int) -> list[slice]:
    """Cut a range into equal slices of at most `most`: one, or an even number of them."""
    count = 1 if length <= most else 2 * -(-length // (2 * most))
    return [slice(length * k // count, length * (k + 1) // count) for k in range(count)]


@functools.cache
def _helpers(_process: int, threads: int) -> ThreadPoolExecutor:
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
