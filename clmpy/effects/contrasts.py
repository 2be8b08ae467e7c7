"""Which cells to compare, as a matrix."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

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

    def coefficients(name: Any, line: Any) -> Floats:
        by_label = isinstance(line, Mapping | pd.Series)
        cells = unit[[place(cell) for cell in dict(line)]] if by_label else unit
        try:
            given = np.array([*dict(line).values()] if by_label else line, dtype=float)
        except (TypeError, ValueError):
            given = np.empty(0)
        if given.shape != (len(cells),) or not (np.isfinite(given).all() and given.any()):
            raise ClmError(
                f"The contrast {name!r} needs a number for each of {quote(labels)}, not all zero."
            )
        return given @ cells

    if control is not None and not (isinstance(method, str) and method == "control"):
        raise ClmError("control= goes with method='control'.")
    if isinstance(method, Mapping) and method:
        return [*map(str, method)], np.array([coefficients(*item) for item in method.items()])
    if not isinstance(method, str):
        raise ClmError("Give your own contrasts by name, as in {'trend': [-1, 0, 1]}.")
    check_choice("method", method, ["pairwise", "control"])
    base = 0 if control is None else place(control)
    against = [(cell, base) for cell in range(len(labels)) if cell != base]
    pairs = list(combinations(range(len(labels)), 2)) if method == "pairwise" else against
    names = [f"{labels[a]} {sign} {labels[b]}" for a, b in pairs]
    return names, np.array([unit[a] - unit[b] for a, b in pairs])
