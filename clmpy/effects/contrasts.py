"""Which cells to compare, as a matrix."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np

from clmpy.design.columns import label
from clmpy.errors import ClmError, check_choice, quote, suggest
from clmpy.numerics.arrays import Floats

MAX_CONTRASTED = 200


def contrast_matrix(
    labels: list[str], method: Any, control: Any = None, sign: str = "-"
) -> tuple[list[str], Floats]:
    """Give each contrast's name and its coefficients on the cells."""

    def place(cell: Any) -> int:
        text = " ".join(map(label, cell)) if isinstance(cell, tuple) else label(cell)
        if text not in labels:
            raise ClmError(f"There is no cell {text!r}. {suggest(text, labels)}")
        return labels.index(text)

    if not 2 <= len(labels) <= MAX_CONTRASTED:
        raise ClmError(
            f"Contrasts need from 2 to {MAX_CONTRASTED} cells, and there are {len(labels)}."
        )
    unit = np.eye(len(labels))
    if isinstance(method, Mapping) and method:
        lines = [
            sum(c * unit[place(cell)] for cell, c in line.items())
            if isinstance(line, Mapping)
            else line
            for line in method.values()
        ]
        if any(np.shape(line) != (len(labels),) for line in lines):
            raise ClmError(f"Each contrast needs a coefficient for each of {quote(labels)}.")
        return [*map(str, method)], np.array(lines, dtype=float)
    check_choice("method", method, ["pairwise", "control"])
    if method == "pairwise" and control is not None:
        raise ClmError("control= goes with method='control'.")
    base = 0 if control is None else place(control)
    against = [(cell, base) for cell in range(len(labels)) if cell != base]
    pairs = list(combinations(range(len(labels)), 2)) if method == "pairwise" else against
    names = [f"{labels[a]} {sign} {labels[b]}" for a, b in pairs]
    return names, np.array([unit[a] - unit[b] for a, b in pairs])
