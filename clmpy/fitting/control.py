"""The caller's settings for the optimizer, and the progress display."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

from clmpy.errors import ClmError

DEFAULT_TOLERANCE = 1e-13
QUIET_SECONDS = 3.0


@dataclass(frozen=True, kw_only=True)
class Control:
    """Settings for the optimizer.

    Parameters
    ----------
    tolerance : float
        The search stops when the Newton decrement g′H⁻¹g, which is twice the log-likelihood
        still to be gained, falls below this amount per observation.
    max_iterations : int
        The most steps to take. A fit that runs out of them is marked as not converged.
    n_starts : int, optional
        How many sets of starting values to try, for the model and for each simpler one that it
        starts from. A heavy-tailed link, an estimated shape and guessing can make local maxima,
        and by default get six, or two in a mixed model. Plain quadrature gets six, and any other
        model one. It has no effect on a concave likelihood, or if `start=` leads to a maximum.
    solver : {"auto", "exact", "iterative"}
        How a `clmm` with crossed factors solves for their effects. By default it is exact, unless
        they have more than 1,500 effects apart from the largest factor's. Then it is iterative,
        unless that proves inaccurate and the exact solver is possible.
    threads : int, optional
        How many threads share the rows of a large data set. By default, one for each core,
        or just one in a worker process.
    progress : bool
        Whether a fit shows its progress once it has run for three seconds, in a terminal or a
        notebook.
    """

    tolerance: float = DEFAULT_TOLERANCE
    max_iterations: int = 500
    n_starts: int | None = None
    threads: int | None = None
    solver: Literal["auto", "exact", "iterative"] = "auto"
    progress: bool = True

    def __post_init__(self) -> None:
        if not (isinstance(self.tolerance, Real) and 1e-20 <= self.tolerance <= 1e-4):
            raise ClmError(f"tolerance must be from 1e-20 to 1e-4, not {self.tolerance!r}.")
        if not (isinstance(self.max_iterations, Integral) and self.max_iterations >= 0):
            raise ClmError(f"max_iterations must be a whole number, not {self.max_iterations!r}.")
        if self.solver not in ("auto", "exact", "iterative"):
            raise ClmError(f"solver must be 'auto', 'exact' or 'iterative', not {self.solver!r}.")
        for name, count in [("n_starts", self.n_starts), ("threads", self.threads)]:
            if not (count is None or (isinstance(count, Integral) and count > 0)):
                raise ClmError(f"{name} must be a whole number above 0, not {count!r}.")


@contextlib.contextmanager
def progress(control: Control) -> Iterator[Callable[[float], None]]:
    """Return a function to call with each step's log-likelihood; it is silent at first."""
    start, bar, steps = time.monotonic(), None, 0

    def report(loglik: float) -> None:
        nonlocal bar, steps
        steps += 1
        due = bar is None and control.progress and time.monotonic() - start >= QUIET_SECONDS
        if due and is_interactive():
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


def is_interactive() -> bool:
    """Return whether stderr is a terminal or a notebook, where a progress bar can be redrawn."""
    stream = sys.stderr
    return type(stream).__module__.startswith("ipykernel") or (bool(stream) and stream.isatty())
