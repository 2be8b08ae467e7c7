"""Keeping Python's garbage collector off the objects that loading code creates."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Pause the collector, and then count what was made meanwhile as old.

    Imports make 100,000 objects that live for ever, and the collector would go over each thrice.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # or the program froze objects of its own
            gc.freeze()
            gc.unfreeze()
        gc.enable()
