"""The process that times clmpy or a Python peer on one workload; `timing.py` drives it.

Usage: python -m benchmarks.worker CONTENDER WORKLOAD CSV SEED
"""

import json
import re
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.timing import REPLY
from benchmarks.workloads import GLMM, GPBOOST, STATSMODELS, WORKLOADS, Workload


def time_clmpy(workload: Workload, frame: pd.DataFrame) -> dict[str, Any]:
    import clmpy

    function = getattr(clmpy, workload.function)
    design = {"survey": clmpy.Survey(**workload.survey)} if workload.survey else {}
    try:
        start = perf_counter()
        fit = function(workload.formula, data=frame, **workload.arguments, **design)
        _ = fit.bse
        if workload.task:  # always from a new fit, which can hold no cached answer
            start = perf_counter()
            workload.task.python(fit)
        seconds = perf_counter() - start
    except clmpy.ClmError as error:
        return {"unable": str(error)}
    reply = {"seconds": seconds, "loglik": float(fit.llf), "converged": bool(fit.converged)}
    if truth := frame.attrs.get("truth"):
        # Limits at one standard error, since `bse` leaves out the sds.
        limits = fit.conf_int(alpha=0.3173, method="wald", params=list(truth))
        errors = (limits["upper"] - limits["lower"]) / 2
        distance = ((limits.mean(axis=1) - pd.Series(truth)) / errors).abs().max()
        reply["note"] = f"slopes and sds within {distance:.2f} standard errors of the truth"
    return reply


def upper_half(y: pd.Series) -> pd.Series:
    """Return the stand-ins' response: 1 from the middle level up, as in worker.R."""
    return (y >= np.median(y.unique())).astype(float)


def time_glmm(workload: Workload, frame: pd.DataFrame) -> dict[str, Any]:
    import glmm

    frame["y"] = upper_half(frame["y"])
    start = perf_counter()
    fit = glmm.fit(frame, workload.formula, "binomial")
    return {"seconds": perf_counter() - start, "loglik": None, "converged": bool(fit.converged)}


def time_gpboost(workload: Workload, frame: pd.DataFrame) -> dict[str, Any]:
    """Fit numeric covariates and random intercepts, from arrays and without standard errors."""
    from gpboost import GPModel

    groups = re.findall(r"\(1 \| (\w+)\)", workload.formula)
    covariates = re.findall(r"[~+] (\w+)", workload.formula)
    codes = np.column_stack([pd.factorize(frame[name])[0] for name in groups])
    x, y = (
        np.column_stack([np.ones(len(frame)), frame[covariates]]),
        upper_half(frame["y"]).to_numpy(),
    )
    start = perf_counter()
    model = GPModel(
        group_data=codes, likelihood="bernoulli_logit", matrix_inversion_method="iterative"
    )
    model.fit(y, x)
    return {"seconds": perf_counter() - start, "loglik": None, "converged": True}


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


PYTHON_PEERS = {STATSMODELS: time_statsmodels, GLMM: time_glmm, GPBOOST: time_gpboost}


def peak_bytes() -> int | None:
    """Return this process's peak resident memory, on Linux.

    `resource.getrusage` will not do: its figure starts from the parent's.
    """
    status = Path("/proc/self/status")
    match = status.exists() and re.search(r"VmHWM:\s*(\d+) kB", status.read_text())
    return 1024 * int(match[1]) if match else None


def main(contender: str, name: str, csv: str, seed: str) -> None:
    time_once = PYTHON_PEERS.get(contender, time_clmpy)
    workload, rng = WORKLOADS[name], np.random.default_rng(int(seed))
    frame = workload.make_data(rng) if workload.in_memory else pd.read_csv(csv)
    for _ in sys.stdin:
        reply = time_once(workload, frame.copy(deep=not workload.in_memory))
        print(REPLY + json.dumps(reply | {"peak_bytes": peak_bytes()}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
