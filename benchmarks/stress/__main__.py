"""Fit seeded small, awkward problems with clmpy and with R, and check every clmpy fit.

Prints each fault, then Markdown tables of how the fits ended and of the faults by kind. Run it
from a checkout, since the checks use tests/oracles.py. R needs ordinal and jsonlite.
"""

import argparse
import contextlib
import shutil
import statistics
import sys
import time
import warnings
from collections import Counter

from joblib import Parallel, delayed

from benchmarks.stress.cases import Case, make_case
from benchmarks.stress.checks import Fault, faults, outcome
from benchmarks.stress.peer import fit_in_r
from clmpy import ClmError, ClmWarning

OUTCOMES = (
    "converged",
    "separated, with a warning",
    "unidentified, with a warning",
    "gave up, with a warning",
    "refused, with the reason",
    "traceback",
)
R_OUTCOMES = ("converged", "no standard errors, or not converged", "error", "not run")
SOUND_REFUSALS = ("same level", "one level", "Leave it out", "Centre the scale terms")
FAULTS = (
    "traceback",
    "needless refusal",
    "stray warning",
    "unexplained NaN",
    "improper probabilities",
    "wrong likelihood",
    "false convergence",
    "short of the supremum",
    "below R",
    "beaten by a nested model",
    "too slow",
)
MOST_SECONDS = 2.0


def examine(case: Case, reply: dict | None) -> tuple[str, list[Fault]]:
    """Return how clmpy's fit ended, and its faults."""
    try:
        try:
            fit, caught = case.fit()
        except ClmError as error:
            sound = any(reason in str(error) for reason in SOUND_REFUSALS)
            return "refused, with the reason", [] if sound else [("needless refusal", str(error))]
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            warnings.simplefilter("ignore", ClmWarning)
            return outcome(fit), list(faults(case, fit, caught, reply))
    except Exception as error:
        return "traceback", [("traceback", repr(error))]


def examine_and_time(case: Case, reply: dict | None) -> tuple[str, list[Fault], float]:
    """Add the processor time of a second fit, by when its kernels are compiled."""
    ending, found = examine(case, reply)
    start = time.process_time()
    with contextlib.suppress(Exception):  # `examine` has reported it
        case.fit()
    if (seconds := time.process_time() - start) > MOST_SECONDS:
        found.append(("too slow", f"{seconds:.1f} s"))
    return ending, found, seconds


def r_outcome(reply: dict | None) -> str:
    if reply is None or "error" in reply:
        return "error" if reply else "not run"
    return R_OUTCOMES[not reply["converged"]]


def print_table(header: list[str], rows: list[list]) -> None:
    print()
    for row in [header, ["---", *["---:"] * len(header[1:])], *rows]:
        print("|", " | ".join(map(str, row)), "|")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stress", description=__doc__)
    parser.add_argument("--n", type=int, default=2000, help="problems (default: 2000)")
    parser.add_argument("--seed", type=int, default=1, help="default: 1")
    parser.add_argument("--rscript", default="Rscript", metavar="PATH", help="default: from PATH")
    arguments = parser.parse_args()
    cases = [make_case(arguments.seed, index) for index in range(arguments.n)]
    if rscript := shutil.which(arguments.rscript):
        replies = fit_in_r(cases, rscript)
    else:
        print(f"{arguments.rscript} was not found, so nothing is compared with R.")
        replies = [None] * len(cases)

    endings, kinds, times = Counter(), Counter(), []
    verdicts = Parallel(-1, return_as="generator")(map(delayed(examine_and_time), cases, replies))
    for index, (case, reply, (ending, found, seconds)) in enumerate(
        zip(cases, replies, verdicts, strict=True)
    ):
        endings[ending, r_outcome(reply)] += 1
        times.append(seconds)
        kinds.update({kind for kind, _ in found})
        for kind, details in found:
            print(f"{index}: {kind} ({details}): {case}; {ending}", flush=True)
    print_table(
        ["clmpy", *(f"R: {theirs}" for theirs in R_OUTCOMES)],
        [[ours, *(endings[ours, theirs] for theirs in R_OUTCOMES)] for ours in OUTCOMES],
    )
    print_table(["Fault", "Fits"], [[kind, kinds[kind]] for kind in FAULTS])
    print(f"\nSeconds for a fit: median {statistics.median(times):.3f}, most {max(times):.2f}.")
    return int(bool(kinds))


if __name__ == "__main__":
    sys.exit(main())
