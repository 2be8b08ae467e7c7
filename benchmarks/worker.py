"""The process that times clmpy or statsmodels on one workload; `timing.py` drives it.

Usage: python -m benchmarks.worker CONTENDER WORKLOAD CSV
"""

import json
import re
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

import pandas as pd

from benchmarks.timing import REPLY
from benchmarks.workloads import STATSMODELS, WORKLOADS, Workload


def time_clmpy(workload: Workload, frame: pd.DataFrame) -> dict[str, Any]:
    import clmpy

    function = getattr(clmpy, workload.function)
    try:
        start = perf_counter()
        fit = function(workload.formula, data=frame, **workload.arguments)
        _ = fit.bse
        if workload.task:  # always from a new fit, which can hold no cached answer
            start = perf_counter()
            workload.task.python(fit)
        seconds = perf_counter() - start
    except clmpy.ClmError as error:
        return {"unable": str(error)}
    return {"seconds": seconds, "loglik": float(fit.llf), "converged": bool(fit.converged)}


def time_statsmodels(workload: Workload, frame: pd.DataFrame) -> dict[str, Any]:
    from statsmodels.miscmodels.ordinal_model import OrderedModel

    link = workload.options.get("link", "logit")
    start = perf_counter()
    model = OrderedModel.from_formula(workload.formula, frame, distr=link)
    fit = model.fit(method="bfgs", maxiter=1000, disp=False)
    _ = fit.bse
    seconds = perf_counter() - start
    converged = bool(fit.mle_retvals["converged"])
    return {"seconds": seconds, "loglik": float(fit.llf), "converged": converged}


def peak_bytes() -> int | None:
    """Return this process's peak resident memory, on Linux.

    `resource.getrusage` will not do: its figure starts from the parent's.
    """
    status = Path("/proc/self/status")
    match = status.exists() and re.search(r"VmHWM:\s*(\d+) kB", status.read_text())
    return 1024 * int(match[1]) if match else None


def main(contender: str, name: str, csv: str) -> None:
    time_once = time_statsmodels if contender == STATSMODELS else time_clmpy
    frame = pd.read_csv(csv)
    for _ in sys.stdin:
        reply = time_once(WORKLOADS[name], frame.copy())
        print(REPLY + json.dumps(reply | {"peak_bytes": peak_bytes()}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
