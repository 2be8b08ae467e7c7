"""Keeping a pass over a partition from asking the system for memory, which costs more than it."""

import contextlib
from collections.abc import Iterator

import numpy as np
import pandas as pd

PIECE_ROWS = 64_000
_BLOCK, _BLOCKS = 120_000, 250  # bytes, just short of what glibc maps by itself; 30 MB in all


def pieces(frame: pd.DataFrame, at_least: int = 0) -> Iterator[pd.DataFrame]:
    """Cut a partition into views, so that no copy of it is ever whole."""
    step = max(PIECE_ROWS, at_least)
    return (frame.iloc[start : start + step] for start in range(0, len(frame), step))


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    """Leave a gap in the heap, from which each piece takes the pages that the last one freed.

    Dask sets MALLOC_TRIM_THRESHOLD_ in its workers. glibc then maps every large array afresh
    unless the heap has a gap for it, and the page faults take twice as long as the arithmetic.
    The gap closes with its last block, so the worker is left as it was.
    """
    blocks = [np.empty(_BLOCK, dtype=np.uint8) for _ in range(_BLOCKS)]
    del blocks[:-1]
    yield
