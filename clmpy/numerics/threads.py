"""Running batches on threads. Batches are fixed beforehand, so thread count changes no result."""

import contextlib
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from threadpoolctl import ThreadpoolController

BATCH_ROWS = 32_000  # enough to hide Python's share and the waking of threads

Batch = TypeVar("Batch")
Result = TypeVar("Result")


def map_batches(
    function: Callable[[Batch], Result], batches: Sequence[Batch], threads: int | None
) -> list[Result]:
    """Apply a function to each batch, in order, with NumPy's floating-point warnings off.

    A trial step may overflow; the optimizer rejects it by its value.
    """

    def quietly(batch: Batch) -> Result:
        with np.errstate(all="ignore"):
            return function(batch)

    threads = threads or _default_threads()
    if threads == 1:
        with _blas().on_one_thread():
            return [quietly(batch) for batch in batches]
    if len(batches) == 1:  # BLAS may use the cores instead
        return [quietly(batches[0])]
    waiting, results = deque(enumerate(batches)), {}

    def work() -> None:
        with _blas().on_one_thread():
            while task := _next(waiting):
                results[task[0]] = quietly(task[1])

    # The caller works too, so a helper that is slow to wake costs nothing.
    pool, helpers = _helpers(os.getpid(), threads - 1), []
    with _blas().on_one_thread():
        with contextlib.suppress(RuntimeError):  # pools take no work once the main thread has ended
            for _ in range(min(threads, len(batches)) - 1):
                helpers.append(pool.submit(work))
        try:
            work()
        finally:
            waiting.clear()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return [results[k] for k in range(len(batches))]


def idle_blas(wanted: bool) -> contextlib.AbstractContextManager[None]:
    """Hold BLAS to one thread between batches too: its others spin on the cores that ours need."""
    return _blas().on_one_thread() if wanted else contextlib.nullcontext()


def idle_numpy_blas() -> contextlib.AbstractContextManager[None]:
    """Leave the cores to SciPy's LAPACK. NumPy's wheel has another BLAS, whose threads spin."""
    return _blas().on_one_thread(folder="numpy")


def _next(waiting: deque[tuple[int, Batch]]) -> tuple[int, Batch] | None:
    with contextlib.suppress(IndexError):
        return waiting.popleft()
    return None


def even_slices(length: int, most: int) -> list[slice]:
    """Cut a range into equal slices of at most `most`: one, or an even number of them."""
    count = 1 if length <= most else 2 * -(-length // (2 * most))
    return [slice(length * k // count, length * (k + 1) // count) for k in range(count)]


def _default_threads() -> int:
    """Return one thread for each core, or just one in a worker, whose siblings have the others."""
    multiprocessing = sys.modules.get("multiprocessing")  # a worker has imported it
    # Another thread may be importing it just now, and then the function is not there yet.
    in_worker = getattr(multiprocessing, "parent_process", lambda: None)()
    # Numba's count follows CPU affinity, and this variable, which joblib sets in its workers.
    if in_worker and "NUMBA_NUM_THREADS" not in os.environ:
        return 1
    return numba.config.NUMBA_NUM_THREADS


@functools.cache
def _helpers(_process: int, threads: int) -> ThreadPoolExecutor:
    """One pool per process, since threads do not survive a fork."""
    return ThreadPoolExecutor(threads, thread_name_prefix="clmpy")


class _Blas:
    """Holds BLAS to one thread while batches run.

    Its count belongs to the process or to each thread, depending on the library, and only the
    thread that lowered it can be sure to raise it again. So each thread lowers what it finds
    above one, and gives back just that.
    """

    def __init__(self) -> None:
        self._controller = ThreadpoolController().select(user_api="blas")
        self._lock = threading.Lock()

    def on_one_thread(self, folder: str = "") -> contextlib.AbstractContextManager[Any]:
        """Limit every library, or those in a folder whose name starts with `folder`."""
        with self._lock:  # or one thread could take another's limit for the count to give back
            libraries = self._controller.lib_controllers
            paths = [each.filepath for each in libraries if each.get_num_threads() != 1]
            if paths := [path for path in paths if Path(path).parent.name.startswith(folder)]:
                return self._controller.select(filepath=paths).limit(limits=1)
        return contextlib.nullcontext()


_BLAS_BY_PROCESS: dict[int, _Blas] = {}  # a fork may copy a lock that is held


def _blas() -> _Blas:
    # Unlike functools.cache, setdefault gives the same lock to threads that come at once.
    process = os.getpid()
    return _BLAS_BY_PROCESS.get(process) or _BLAS_BY_PROCESS.setdefault(process, _Blas())
