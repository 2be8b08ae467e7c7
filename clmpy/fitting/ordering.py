"""Keeping the cut-points in order on every row.

An observed level holds its own cut-points apart. Nominal effects, guessing and unused levels
escape that, and then the maximum may lie where two cut-points meet.
"""

from dataclasses import replace

import numpy as np

from clmpy.fitting.task import Task
from clmpy.numerics.arrays import Floats, Indices
from clmpy.numerics.objective import Objective
from clmpy.numerics.optimiser import Search, maximise
from clmpy.numerics.wrappers import Penalised, barrier

_TOUCHING = 1e-5


def narrowest_gaps(task: Task, x: Floats) -> tuple[Floats, Indices]:
    """Give each gap between cut-points at its narrowest, and the row where that is."""
    gaps = np.diff(task.model.cut_table(x), axis=1)
    if len(gaps) == 1:
        return gaps[0], np.zeros(gaps.shape[1], dtype=np.intp)
    rows = np.array([(gap @ task.rows.nominal).argmin() for gap in gaps.T], dtype=np.intp)
    return (gaps * task.rows.nominal[:, rows]).sum(axis=0), rows


def in_order(task: Task, x: Floats) -> bool:
    """Say whether the cut-points are clear of one another."""
    model = task.model
    if model.n_nominal == 1 and model.thresholds.flexible and model.family.guessing == 0:
        return True
    return bool(narrowest_gaps(task, x)[0].min(initial=1) > _TOUCHING)


def ordered_maximum(
    task: Task, objective: Objective, inside: Floats, outside: Floats, search: Search
) -> tuple[Floats, Floats]:
    """Climb behind a fading barrier from a point `inside`; `outside` is where a free search went.

    Only the rows where a gap was ever narrowest are constrained. Gives the point reached and the
    constraints, as rows g with g @ x = 0, that hold it there.
    """
    model, x = task.model, outside
    steps = np.diff(model.thresholds.basis, axis=0)
    constraints = np.empty((0, model.size))
    for _ in range(30):
        nominal = task.rows.nominal[:, narrowest_gaps(task, x)[1]]
        added = np.zeros((len(steps), model.size))
        added[:, model.layout.thresholds] = np.einsum("ag,gm->gam", nominal, steps).reshape(
            len(steps), -1
        )
        constraints, x = np.unique(np.vstack([constraints, added]), axis=0), inside
        for strength in 10.0 ** -np.arange(3, 12):
            walled = Penalised(objective, barrier(constraints, strength * objective.size))
            loose = replace(search, tolerance=strength / (10 if walled.exact_information else 1e4))
            if (start := walled(x, information=True)).value > -np.inf:
                x = maximise(walled, start, loose, confirm=False).x
        if narrowest_gaps(task, x)[0].min() > -1e-12:
            break
    return x, constraints[constraints @ x < _TOUCHING]
