"""Writing results into the docs."""

import re
from collections.abc import Mapping, Sequence

from benchmarks.report import markdown
from benchmarks.timing import ROOT
from benchmarks.workloads import CLM, CLMM, ORM, STAND_IN, SVYOLR

DOCS = ROOT / "docs"


def write(section: str, table: Sequence[Mapping[str, str]], name: str = "performance.md") -> None:
    """Replace the table between a section's markers."""
    start, end = f"<!-- {section} -->", f"<!-- end of {section} -->"
    pattern = re.compile(f"{start}.*{end}", re.DOTALL)
    text = pattern.sub(
        lambda _: f"{start}\n\n{markdown(table)}\n\n{end}", (DOCS / name).read_text("utf-8")
    )
    (DOCS / name).write_text(text, "utf-8")


def chart(table: Sequence[Mapping[str, str]]) -> None:
    """Draw each workload's ratio to its R peer, or to the fastest of several."""
    from matplotlib import pyplot

    ratios: dict[str, float] = {}
    for row in table:
        if row["Ratio"] and row["Peer"] in (CLM, CLMM, ORM, STAND_IN, SVYOLR):
            ratio = float(row["Ratio"].rstrip("×").replace(",", ""))
            ratios[row["Workload"]] = min(ratio, ratios.get(row["Workload"], ratio))
    figure, axis = pyplot.subplots(figsize=(7, 0.27 * len(ratios) + 0.8), layout="constrained")
    bars = axis.barh(list(ratios), [r - 1 for r in ratios.values()], left=1, color="#0072B2")
    axis.bar_label(bars, [f"{ratio:g}×" for ratio in ratios.values()], padding=3)
    axis.set(xscale="log", xlabel="Times faster than the R peer", ymargin=0.01)
    axis.set_xlim(1, 1.6 * max(ratios.values()))
    axis.xaxis.set_major_formatter("{x:g}")
    axis.invert_yaxis()
    axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "performance.png", dpi=110)
