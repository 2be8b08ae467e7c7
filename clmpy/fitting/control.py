"""The caller's settings for the optimiser, and the progress display."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral, Real

from clmpy.errors import ClmError

TIGHT = 1e-13
QUIET_SECONDS = 3.0


@dataclass(frozen=True, kw_only=True)
class Control:
    """Settings for the optimiser.

    Parameters
    ----------
    tolerance : float
        The search stops when the Newton decrement g′H⁻¹g, which is twice the log-likelihood
        still to be gained, falls below this amount per observation.
    max_iterations : int
        The most steps to take. A fit that runs out of them is marked as not converged.
    threads : int, optional
        How many threads share the rows of a large data set. By default, one for each core,
        or just one in a worker process.
    progress : bool
        Whether a fit shows its progress once it has run for three seconds.
    """

    tolerance: float = TIGHT
    max_iterations: int = 500
    threads: int | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        if not (isinstance(self.tolerance, Real) and 1e-20 <= self.tolerance <= 1e-4):
            raise ClmError(f"tolerance must be from 1e-20 to 1e-4, not {self.tolerance!r}.")
        if not (isinstance(self.max_iterations, Integral) and self.max_iterations >= 0):
            raise ClmError(f"max_iterations must be a whole number, not {self.max_iterations!r}.")
        if not (self.threads is None or (isinstance(self.threads, Integral) and self.threads > 0)):
            raise ClmError(f"threads must be a whole number above 0, not {self.threads!r}.")


@contextlib.contextmanager
def progress(control: Control) -> Iterator[Callable[[float], None]]:
    """Give a function to call with each step's log-likelihood; it is silent at first."""
    start, bar, steps = time.monotonic(), None, 0

    def report(loglik: float) -> None:
        nonlocal bar, steps
        steps += 1
        if bar is None and control.progress and time.monotonic() - start >= QUIET_SECONDS:
            from tqdm import tqdm  # on use: most fits never need it

            bar = tqdm(desc="Fitting", unit=" steps", initial=steps - 1, leave=False)
        if bar is not None:
            bar.set_postfix_str(f"log-likelihood {loglik:.4f}", refresh=False)
            bar.update()

    try:
        yield report
    finally:
        if bar is not None:
            bar.close()
