"""The Markdown table: a row for each workload and peer."""

import math
from collections.abc import Mapping, Sequence

from tabulate import tabulate

from benchmarks.timing import Measurement
from benchmarks.workloads import CLMM, STAND_IN, Peer, Workload

LOGLIK_TOLERANCE = 1e-3  # a fit counts only if it is no further below the peer's


def rows(
    name: str, workload: Workload, seed: int, ours: Measurement, peers: Mapping[Peer, Measurement]
) -> list[dict[str, str]]:
    """Compare clmpy with each peer; with no peers, give clmpy's row alone."""
    result = []
    for peer, theirs in peers.items() or [(Peer(""), Measurement())]:
        if workload.function == "clmm":
            reference, source = mixed_reference(workload, seed, peers)
        else:
            reference, source = None if peer.is_workload else theirs.loglik, ""
        gap = None if ours.loglik is None or reference is None else ours.loglik - reference
        ratio = theirs.seconds / ours.seconds if theirs.seconds and ours.seconds else None
        if ratio and peer.is_workload:
            ratio = 1 / ratio

        problem = ours.problem
        if not problem and gap is not None and not gap >= -LOGLIK_TOLERANCE:
            problem = "log-likelihood too low"
        if not problem and (ours.peak_bytes or 0) > peer.max_bytes:
            problem = "over the memory limit"
        notes = [problem and f"clmpy {problem}", theirs.problem and f"peer {theirs.problem}"]
        notes.append(ours.note)
        if peer.name == STAND_IN and "nAGQ" in workload.options:
            notes.append("the stand-in uses Laplace")

        result.append(
            {
                "Workload": name,
                "clmpy s": figure(ours.seconds),
                "Peer": peer.name,
                "Peer s": figure(theirs.seconds),
                "Ratio": figure(ratio, "×"),
                "Target": verdict(peer, ratio, counts=not problem),
                "Log-likelihood, clmpy − peer": "" if gap is None else f"{gap:+.1e}{source}",
                "clmpy peak MB": f"{ours.peak_bytes / 1e6:,.0f}" if ours.peak_bytes else "",
                "Note": " ".join("; ".join(filter(None, notes)).split()).replace("|", r"\|"),
            }
        )
    return result


def mixed_reference(
    workload: Workload, seed: int, peers: Mapping[Peer, Measurement]
) -> tuple[float | None, str]:
    """Return the log-likelihood to reach, and its label. The stand-in's is not comparable."""
    for peer, theirs in peers.items():
        if peer.name == CLMM and theirs.loglik is not None:
            return theirs.loglik, " (clmm)"
    if workload.recorded and workload.recorded.seed in (None, seed):
        return workload.recorded.loglik, f" (recorded {workload.recorded.source})"
    return None, ""


def verdict(peer: Peer, ratio: float | None, counts: bool) -> str:
    if peer.target is None:
        return ""
    target = f"{'at most ' * peer.is_workload}{peer.target:g}×"
    if math.isfinite(peer.max_bytes):
        target += f" in {peer.max_bytes / 1e9:g} GB"
    if ratio is None:
        return target
    reached = ratio <= peer.target if peer.is_workload else ratio >= peer.target
    return f"{target} {'met' if counts and reached else 'MISSED'}"


def figure(value: float | None, unit: str = "") -> str:
    """Return three significant digits, or all the digits before the point."""
    if value is None:
        return ""
    return (f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}") + unit


def markdown(table: Sequence[Mapping[str, str]]) -> str:
    return tabulate(table, headers="keys", tablefmt="github", disable_numparse=True)
