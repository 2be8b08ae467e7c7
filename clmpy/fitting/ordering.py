"""Keeping the cut-points in order on every row.

An observed level holds its own cut-points apart. Nominal effects, guessing and unused levels
escape that, and then the maximum may lie where two cut-points meet.
"""

from dataclasses import replace

import numpy as np

from clmpy.fitting.plane import Stop, search_plane
from clmpy.fitting.starts import thresholds_only
from clmpy.fitting.task import Task
from clmpy.numerics.arrays import Floats
from clmpy.numerics.objective import Objective
from clmpy.numerics.optimiser import Search

# Tied cut-points stay this far apart, relative to the largest, so that rounding cannot cross them.
_MARGIN = 1e-12
_FARTHEST = 1e9  # beyond this, a search could gain by rounding the near cut-points out of order


def gaps(task: Task, x: Floats) -> Floats:
    """Give the (gaps, rows) distances between cut-points; one row stands for all if it can."""
    table = np.diff(task.model.cut_table(x), axis=1).T
    return table if task.model.n_nominal == 1 else table @ task.rows.nominal


def in_order(task: Task, x: Floats) -> bool:
    """Say whether the cut-points are clear of one another."""
    model = task.model
    if model.n_nominal == 1 and model.thresholds.flexible and model.family.guessing == 0:
        return True
    return bool(gaps(task, x).min(initial=np.inf) > 1e6 * _margin(task, x))


def search_in_order(
    task: Task, objective: Objective, x: Floats, held: Floats, search: Search, confirm: bool
) -> Stop | None:
    """As `search_plane`, but end with the cut-points in order."""
    if in_order(task, x):  # most searches never come near a wall, and need not watch for one
        stop = search_plane(objective, x, held, search, confirm)
        if stop is None or in_order(task, stop.x):
            return stop
    elif gaps(task, x).min() < 0:
        inside = thresholds_only(task)
        x = inside + (x - inside) * _room(task, inside, x - inside)
    return _along_walls(task, objective, x, held, search, confirm)


def _along_walls(
    task: Task, objective: Objective, x: Floats, held: Floats, search: Search, confirm: bool
) -> Stop | None:
    """The active-set method: tie cut-points when they meet, and free them when they pull apart.

    Every step is uphill. Each line of `ties` is a gap, as a linear function of x.
    """
    search = replace(
        search, room=lambda x, step: 0.0 if _reach(task, x) > _FARTHEST else _room(task, x, step)
    )
    ties, last = held[:0], False
    for _ in range(20 + 10 * x.size):
        if not (stop := search_plane(objective, x, np.vstack([held, ties]), search, last)):
            return None
        x, status = stop.x, stop.optimum.status
        if status == "blocked" and _reach(task, x) > _FARTHEST:
            break
        if status == "blocked":
            ties = np.vstack([ties, _first_wall(task, x, stop.lifted(stop.optimum.step))])
            continue
        if len(ties) and status != "iteration limit":
            lines = np.vstack([ties, held]).T
            pulls = np.linalg.lstsq(lines, objective(x).gradient, rcond=None)[0][: len(ties)]
            if pulls.max() > 1e-5 * objective.size:
                ties = np.delete(ties, pulls.argmax(), axis=0)
                continue
        if last == confirm:
            return replace(stop, tied=bool(len(ties)))
        last = True
    assert stop
    return replace(stop, optimum=replace(stop.optimum, status="stalled"), tied=True)


def _reach(task: Task, x: Floats) -> float:
    return float(np.abs(x[task.model.layout.thresholds]).max())


def _margin(task: Task, x: Floats) -> float:
    return _MARGIN * _reach(task, x)


def _shares(task: Task, x: Floats, step: Floats) -> Floats:
    """Give, for each gap on each row, the share of the step that closes it."""
    margin, closing = _margin(task, x) + _margin(task, step), -gaps(task, step)
    spare = gaps(task, x) - margin
    spare[spare < margin] = 0
    closes = closing > 1e-3 * _margin(task, step) + 1e-300
    return np.divide(spare, closing, out=np.full(spare.shape, np.inf), where=closes)


def _room(task: Task, x: Floats, step: Floats) -> float:
    return float(_shares(task, x, step).min(initial=1))


def _first_wall(task: Task, x: Floats, step: Floats) -> Floats:
    model, shares = task.model, _shares(task, x, step)
    # Of the gaps that are shut already, take the one that would be overrun furthest.
    gap, row = np.unravel_index(np.where(shares == 0, gaps(task, step), 0).argmin(), shares.shape)
    basis, wall = model.thresholds.basis, np.zeros(model.size)
    wall[model.layout.thresholds] = np.kron(task.rows.nominal[:, row], basis[gap + 1] - basis[gap])
    return wall
