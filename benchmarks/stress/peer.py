"""The same problems, fitted by R's ordinal in one batch process."""

import hashlib
import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks.stress.cases import PLAIN_LINKS, Case

SCRIPT = Path(__file__).with_name("peer.R")


def request(case: Case) -> dict | None:
    """Describe a case to R, or give None if R has no such model."""
    answered = case.frame.loc[case.frame["w"] > 0, "y"].nunique()
    drops_a_place = case.threshold != "flexible" and answered < case.n_levels
    if case.guessing or case.link == "t" or drops_a_place:
        return None
    if case.random and (case.scale or case.nominal or case.link not in PLAIN_LINKS):
        return None
    link = {"aranda-ordaz": "Aranda-Ordaz"}.get(case.link, case.link)
    if case.random == (("g", ("1",)),):  # for a lone intercept, clmm swaps these two
        link = {"cloglog": "loglog", "loglog": "cloglog"}.get(link, link)
    return {
        "data": case.frame[case.frame["w"] > 0].to_dict("list"),
        "formula": case.formula,
        "fixed": case.fixed_formula,
        "sides": {side: f"~ {text}" for side in ("scale", "nominal") if (text := vars(case)[side])},
        "options": {"link": link, "threshold": case.threshold}
        | ({"nAGQ": case.nodes} if case.random else {}),
    }


def fit_in_r(cases: list[Case], rscript: str) -> list[dict | None]:
    """Return R's reply to each case. Replies are kept in the temporary directory for a rerun."""
    requests = [request(case) for case in cases]
    lines = [json.dumps(entry) for entry in requests if entry]
    digest = hashlib.sha256("".join([rscript, SCRIPT.read_text(), *lines]).encode()).hexdigest()
    cache = Path(tempfile.gettempdir(), f"clmpy-stress-{digest[:16]}.jsonl")
    cache.touch()
    if waiting := lines[len(cache.read_text().splitlines()) :]:
        subprocess.run([rscript, SCRIPT, cache], input="\n".join(waiting), text=True, check=True)
    replies = map(json.loads, cache.read_text().splitlines())
    return [entry and next(replies) for entry in requests]
