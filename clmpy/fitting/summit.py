"""One search from one start, and what the ground is like where it ends."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import null_space

from clmpy.fitting.control import TIGHT
from clmpy.fitting.ordering import in_order, ordered_maximum
from clmpy.fitting.starts import thresholds_only
from clmpy.fitting.task import Task
from clmpy.numerics.arrays import Floats, Indices
from clmpy.numerics.information import Covariance, Information, invert, plus_trailing
from clmpy.numerics.objective import Objective
from clmpy.numerics.optimiser import Optimum, Search, maximise
from clmpy.numerics.wrappers import Restricted

_NEAR_BOUNDARY = 3e-3
_CHEAP_ROWS = 2_000  # below this, the information is worth taking again after the last step


@dataclass(frozen=True)
class Summit:
    """The end of a search, in the task's coordinates."""

    x: Floats
    optimum: Optimum  # in the coordinates of `basis`, if there is one
    covariance: Covariance
    basis: Floats | None  # the directions in which the search was free to move
    runaway: bool  # the likelihood keeps rising along the covariance's flat directions
    tied: bool  # some cut-points are held together
    on_boundary: Indices  # entries of x that are exactly zero

    @property
    def value(self) -> float:
        """The log-likelihood."""
        return self.optimum.value


def climb(
    task: Task,
    objective: Objective,
    x: Floats,
    search: Search,
    confirm: bool = True,
    runaway: Floats | None = None,
) -> Summit | None:
    """Search from `x`, or give None if it is impossible.

    The columns of `runaway` are directions known to lead uphill for ever, and `x` is far along
    them already: the search leaves them alone.
    """
    held = np.empty((0, x.size)) if runaway is None else runaway.T
    if not (found := _search(objective, x, held, search, confirm)):
        return None
    if tied := not in_order(task, found[0]):
        x, ties = ordered_maximum(task, objective, thresholds_only(task), found[0], search)
        if not (found := _search(objective, x, np.vstack([held, ties]), search, confirm)):
            return None
        tied = bool(len(ties))
    x, optimum, plane, basis = found
    x, on_boundary = _snapped(task, objective, x, optimum.value)
    rough = np.abs(optimum.step).max(initial=0) > 1e-8 and len(task.rows) < _CHEAP_ROWS
    if confirm and rough and optimum.settled and plane.exact_information:
        optimum = replace(optimum, information=plane(optimum.x, information=True).information)
    covariance = _covariance(plane, optimum, on_boundary, basis)
    rises = bool(len(held)) or _keeps_rising(objective, x, optimum.value, covariance.flat)
    if len(held):
        covariance = replace(covariance, flat=np.hstack([covariance.flat, held.T]))
    return Summit(x, optimum, covariance, basis, rises, tied, on_boundary)


def _search(
    objective: Objective, x: Floats, held: Floats, search: Search, confirm: bool
) -> tuple[Floats, Optimum, Objective, Floats | None] | None:
    basis, origin = None, x
    if len(held):
        basis = null_space(held, rcond=1e-9)
        x, origin = x @ basis, x - basis @ (x @ basis)
        objective = Restricted(objective, origin, basis)
    if not (start := objective(x, information=True)).value > -np.inf:
        return None
    optimum = maximise(objective, start, search, confirm)
    if confirm and search.tolerance > TIGHT and not optimum.settled:
        tight = replace(search, tolerance=TIGHT)  # only that shows whether the top is ever reached
        optimum = maximise(objective, objective(optimum.x, information=True), tight)
    return optimum.x if basis is None else origin + basis @ optimum.x, optimum, objective, basis


def boundary_candidates(task: Task, x: Floats) -> Indices:
    """List the entries near a boundary: a squared family parameter, or a column of Λ."""
    model, near = task.model, np.abs(x) < _NEAR_BOUNDARY
    layout, (row, column) = model.layout, model.factor_entries
    near[: layout.family.start] = False
    if model.family.shaped and not model.family.shaped.has_boundary:
        near[layout.family.start] = False
    near[layout.random] &= near[layout.random][row == column][column]
    return np.flatnonzero(near)


def _snapped(task: Task, objective: Objective, x: Floats, value: float) -> tuple[Floats, Indices]:
    """Put entries that have all but reached their boundary on it."""
    entries: Indices = np.arange(0)
    if task.model.layout.family.start < x.size:
        candidates = boundary_candidates(task, x)
        for entries in (candidates, candidates[np.abs(x[candidates]) < 1e-5]):
            trial = x.copy()
            trial[entries] = 0
            tiny = np.abs(x[entries]).max(initial=0) < 1e-5
            if tiny or objective(trial).value >= value - 1e-12 * objective.size:
                return trial, entries
    return x, entries


def _covariance(
    objective: Objective, optimum: Optimum, on_boundary: Indices, basis: Floats | None
) -> Covariance:
    """Invert the information. A parameter on its boundary is uncorrelated with the rest."""

    def inverse(information: Information, floor: float, noise: float) -> Covariance:
        if on_boundary.size:
            first = on_boundary[0]
            across = (np.eye(optimum.x.size - first) if basis is None else basis[first:])[
                on_boundary - first
            ]
            information = plus_trailing(information, objective.size * across.T @ across)
        return invert(information, floor, noise)

    floor = 0.0 if optimum.settled else 1e-9 * objective.size
    covariance = inverse(optimum.information, floor, 1e-6 if objective.exact_information else 1e-5)
    if covariance.flat.size and optimum.settled and objective.exact_information:
        # A ridge shows its flatness only from the very top; a narrow peak keeps its curvature.
        covariance = inverse(objective(optimum.x, information=True).information, 0.0, 1e-11)
    if basis is None:
        return covariance
    return Covariance(basis @ covariance.root, basis @ covariance.flat)


def _keeps_rising(objective: Objective, x: Floats, value: float, flat: Floats) -> bool:
    """Tell a slope that runs out to infinity from a ridge: it falls inward, and not outward."""
    if not flat.size:
        return False
    travelled = flat @ (x @ flat)
    slack = 1e-6 * objective.size
    inward, outward = (objective(x + share * travelled).value for share in (-1, 0.1))
    return inward < value - 100 * slack and outward > value - slack
