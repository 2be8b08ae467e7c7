"""Time clmpy beside its peers and print a Markdown table.

A time is the median, after one warm-up, from a fresh copy of a data frame to a converged fit
with standard errors. clmpy gets the frame as pandas.read_csv returns it; R gets factors. A
follow-up task, such as drop1, is timed from a new fit. Contenders run one after the other, each
in its own process and free to use every core. Peak memory is that of clmpy's whole process,
imports, the frame and its copy included (Linux only).

The ratio is the peer's time over clmpy's. It meets its target only if clmpy converged to a
log-likelihood no lower than the peer's, less 0.001. The stand-ins are the binomial fits of
glmmTMB, glmm and GPBoost with the same terms, on the response cut at its middle level: a smaller
job, whose log-likelihood is not comparable. Mixed fits are checked against clmm, or against a
recorded value, which holds for real data and for seed 1. Where the peer is another workload, the
ratio is this one's time over that one's, and the target is an upper limit.

With no NAME, every section runs. Needs the extra `bench`, and for the peers R with ordinal, rms,
glmmTMB, survey, emmeans, marginaleffects, jsonlite and data.table.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks import page, report
from benchmarks.timing import Measurement, measure
from benchmarks.worker import PYTHON_PEERS
from benchmarks.workloads import FITS, WORKLOADS, Peer

SECTIONS = ("fits", "tasks", "defaults", "width", "scaling", "startup", "partitions")
PYTHON_WORKER = (sys.executable, "-m", "benchmarks.worker")
R_WORKER = Path(__file__).resolve().with_name("worker.R")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"workloads, or of {', '.join(SECTIONS)}")
    add("--write", action="store_true", help="put each whole section into docs/performance.md")
    add("--seed", type=int, default=1, metavar="N", help="of the simulated data (default: 1)")
    add("--rscript", default="Rscript", metavar="PATH", help="default: Rscript from PATH")
    add("--slow-peers", action="store_true", help="add slow peers and those with no target")
    add(
        "--cap",
        type=float,
        default=300,
        metavar="SECONDS",
        help="stop a peer when one call, with its set-up, takes longer (default: 300; 0: never)",
    )
    add("--no-peers", action="store_true", help="time clmpy alone")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.names if name not in (*SECTIONS, *WORKLOADS)]:
        parser.error(f"no workload {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    return args


def measure_clmpy(name: str, csv: Path, args: argparse.Namespace) -> Measurement:
    """Write the workload's data, which its peers then read too, and time clmpy."""
    if not WORKLOADS[name].in_memory:
        WORKLOADS[name].make_data(np.random.default_rng(args.seed)).to_csv(csv, index=False)
    return measure([*PYTHON_WORKER, "clmpy", name, str(csv), str(args.seed)], is_peer=False, cap=0)


def measure_peer(peer: Peer, name: str, csv: Path, args: argparse.Namespace) -> Measurement:
    if peer.excuse:
        return Measurement(problem=peer.excuse)
    if peer.is_workload:
        return measure_clmpy(peer.name, csv.with_stem(peer.name), args)
    if peer.name in PYTHON_PEERS:
        command = [*PYTHON_WORKER, peer.name, name, str(csv), str(args.seed)]
        return measure(command, is_peer=True, cap=args.cap)
    if not (rscript := shutil.which(args.rscript)):
        return Measurement(problem=f"unable: {args.rscript} not found (see --rscript)")
    workload = WORKLOADS[name]
    job = {
        "peer": peer.name,
        "csv": str(csv),
        "formula": workload.formula,
        "options": workload.options,
        "survey": workload.survey,
        "task": workload.task and workload.task.r,
        "cores": os.cpu_count(),
    }
    job_file = csv.with_suffix(".json")
    job_file.write_text(json.dumps(job))
    command = [os.path.abspath(rscript), str(R_WORKER), str(job_file)]
    return measure(command, is_peer=True, cap=args.cap)


def run(name: str, csv: Path, args: argparse.Namespace) -> list[dict[str, str]]:
    workload = WORKLOADS[name]
    ours = measure_clmpy(name, csv, args)
    show_progress(name, "clmpy", ours)
    peers = {}
    for peer in workload.peers:
        wanted = args.slow_peers or (peer.target and not peer.slow)
        if peer.is_workload or (wanted and not args.no_peers):
            peers[peer] = measure_peer(peer, name, csv, args)
            show_progress(name, peer.name, peers[peer])
    return report.rows(name, workload, args.seed, ours, peers)


def show_progress(name: str, contender: str, result: Measurement) -> None:
    outcome = f"{report.figure(result.seconds, ' s')} {result.problem}".strip()
    print(f"{name}, {contender}: {outcome}", file=sys.stderr)


def workload_table(names: list[str], args: argparse.Namespace) -> list[dict[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        return [row for name in names for row in run(name, Path(folder, "data.csv"), args)]


def section_table(section: str, args: argparse.Namespace) -> list[dict[str, str]]:
    if section in ("fits", "tasks"):
        return workload_table([n for n in WORKLOADS if (n in FITS) == (section == "fits")], args)
    rscript = None if args.no_peers else shutil.which(args.rscript)
    arguments = {"width": (args.seed, rscript), "startup": ()}.get(section, (args.seed,))
    return import_module(f"benchmarks.{section}").table(*arguments)


def main() -> None:
    args = parse_arguments()
    if chosen := [name for name in args.names if name in WORKLOADS]:
        print(report.markdown(workload_table(chosen, args)))
    for section in [name for name in args.names or SECTIONS if name in SECTIONS]:
        table = section_table(section, args)
        print(f"\n{section}\n\n{report.markdown(table)}", flush=True)
        if args.write:
            page.write(section, table)
            if section == "fits":
                page.chart(table)


if __name__ == "__main__":
    main()
