"""The cells of a reference grid, as the groups that an anchored fit compares."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from clmpy.design.columns import as_factor, label
from clmpy.design.design import Design
from clmpy.design.new_rows import encode_columns
from clmpy.effects.grid import Grid, reference_grid
from clmpy.effects.inputs import column_names, input_columns, sample_weights
from clmpy.errors import ClmError
from clmpy.inference.anchoring.anchors import Anchoring, is_number
from clmpy.inference.anchoring.groups import Groups
from clmpy.likelihood.rows import Rows

MAX_GROUPS = 50


def groups_of(anchoring: Anchoring, by: Any, versus: Any) -> Groups:
    """Read `by=` as the cells of a reference grid; with no columns, there is one group."""
    if not (versus is None or is_number(versus)):
        raise ClmError(f"versus= must be a number on the rating metric, not {versus!r}.")
    design = anchoring.analysis.design
    inputs, weights = anchoring.analysis.population(
        input_columns(design, slopes=False), sample_weights(design), jointly=False
    )
    factors = {name: as_factor(inputs[name]) for name in column_names(design, by, inputs)}
    levels = {name: factor.levels for name, factor in factors.items()}
    if (count := math.prod(map(len, levels.values()))) > MAX_GROUPS:
        raise ClmError(
            f"by={by!r} makes at least {count:,} groups, and every pair is compared; the limit "
            f"is {MAX_GROUPS}. Merge levels, or use marginal_means()."
        )
    grid = reference_grid(inputs, weights, list(factors), levels, False)
    labels = [", ".join(map(label, cell)) or "all" for cell in grid.cells().to_numpy(dtype=object)]
    members = np.zeros(weights.size, dtype=np.intp)
    for factor in reversed(factors.values()):
        members = members * len(factor.levels) + factor.codes
    return Groups(anchoring, labels, cell_rows(design, grid), members, grid.others, versus)


def cell_rows(design: Design, grid: Grid) -> Rows:
    """Average the design within each cell of a grid."""
    size = grid.n_cells * grid.weights.size
    rows, _ = encode_columns(design, grid.columns(np.arange(size)), size, False, False)
    averages: dict[str, Any] = {
        part: lines.reshape(*lines.shape[:-1], grid.n_cells, grid.weights.size) @ grid.weights
        for part in ("location", "scale", "offset", "scale_offset")
        if (lines := getattr(rows, part)) is not None
    }
    return replace(rows.take(slice(grid.n_cells)), **averages)
