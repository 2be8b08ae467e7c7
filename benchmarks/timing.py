"""The timing method, the same for clmpy and every peer: one warm-up, repeats, the median.

Each contender runs in a process of its own (`worker.py` or `worker.R`). For every line on its
standard input it makes one timed call and answers with a line of `REPLY` and a JSON object:
`seconds`, `loglik`, `converged` and perhaps `peak_bytes` and `note`, or else `unable` with a
message.
"""

import json
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
REPLY = "reply: "

# Repeat until both minimums are reached, or the budget is spent.
MIN_REPEATS = 5
MIN_SECONDS = 2.0
BUDGET_SECONDS = 15.0
# A peer's first call of this length has nothing to gain from a warm-up, and is its only one.
SINGLE_CALL_SECONDS = 20.0


@dataclass(frozen=True)
class Measurement:
    """One contender's result; without `seconds`, `problem` says why there is none."""

    seconds: float | None = None
    loglik: float | None = None
    peak_bytes: int | None = None
    problem: str = ""
    note: str = ""


class NoTimingError(Exception):
    """The worker refused the job or ran over the cap."""


def measure(command: Sequence[str], *, is_peer: bool, cap: float) -> Measurement:
    """Start a worker and time it. A peer is stopped when one call takes over `cap` seconds."""
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            command,
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            bufsize=0,
        ) as worker,
    ):
        try:
            replies = repeat(lambda: request(worker, cap if is_peer else None), is_peer)
        except NoTimingError as error:
            return Measurement(problem=str(error))
        except (EOFError, BrokenPipeError):
            status = worker.wait()
            errors.seek(0)
            last_line = errors.read().strip().rpartition("\n")[2]
            return Measurement(problem=f"failed: {last_line or f'exit status {status}'}")
        finally:
            worker.kill()
    return Measurement(
        seconds=median(reply["seconds"] for reply in replies),
        loglik=replies[-1]["loglik"],
        peak_bytes=replies[-1].get("peak_bytes"),
        problem="" if all(reply["converged"] for reply in replies) else "unconverged",
        note=replies[-1].get("note", ""),
    )


def repeat(call: Callable[[], dict[str, Any]], is_peer: bool) -> list[dict[str, Any]]:
    """Warm up, then return the replies that count."""
    warm_up = call()
    if is_peer and warm_up["seconds"] >= SINGLE_CALL_SECONDS:
        return [warm_up]
    replies = []
    start = time.monotonic()
    while True:
        replies.append(call())
        spent = time.monotonic() - start
        if spent >= BUDGET_SECONDS or (len(replies) >= MIN_REPEATS and spent >= MIN_SECONDS):
            return replies


def request(worker: subprocess.Popen[bytes], cap: float | None) -> dict[str, Any]:
    """Ask for one timed call, passing over whatever else the worker prints."""
    assert worker.stdin and worker.stdout
    start = time.monotonic()
    watchdog = threading.Timer(cap or 0, worker.kill)
    if cap:
        watchdog.start()
    try:
        worker.stdin.write(b"\n")
        for line in worker.stdout:
            if text := line.decode(errors="replace").partition(REPLY)[2]:
                reply = json.loads(text)
                if "unable" in reply:
                    raise NoTimingError(f"unable: {reply['unable']}")
                return reply
    finally:
        watchdog.cancel()
    if cap and time.monotonic() - start >= cap:
        raise NoTimingError(f"over the cap of {cap:g} s")
    raise EOFError
