"""A search that leaves some directions alone."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import null_space

from clmpy.numerics.arrays import Floats
from clmpy.numerics.objective import Objective
from clmpy.numerics.optimiser import Optimum, Search, maximise
from clmpy.numerics.wrappers import Restricted


@dataclass(frozen=True)
class Stop:
    """Where a search on a plane stopped."""

    x: Floats
    optimum: Optimum  # in the plane's coordinates
    plane: Objective
    basis: Floats | None  # the plane's directions; None if it is the whole space
    tied: bool = False  # some cut-points are held together

    def lifted(self, directions: Floats) -> Floats:
        """Bring directions in the plane to the task's coordinates."""
        return directions if self.basis is None else self.basis @ directions


def search_plane(
    objective: Objective, x: Floats, held: Floats, search: Search, confirm: bool
) -> Stop | None:
    """Climb from `x` without changing `held` @ x; give None if `x` is impossible."""
    basis, origin = None, x
    if len(held):
        basis = _basis(held)
        x, origin = x @ basis, x - basis @ (x @ basis)
        objective = Restricted(objective, origin, basis)
        if room := search.room:
            search = replace(search, room=lambda v, step: room(origin + basis @ v, basis @ step))
        if drifts := search.drifts:
            search = replace(search, drifts=lambda v, steps: drifts(origin + basis @ v, steps))
    if not (start := objective(x, information=True)).value > -np.inf:
        return None
    optimum = maximise(objective, start, search, confirm)
    x = optimum.x if basis is None else origin + basis @ optimum.x
    return Stop(x, optimum, objective, basis)


def _basis(held: Floats) -> Floats:
    """Keep the axes that are not involved, since their curvatures may be worlds apart."""
    involved = held.any(axis=0)
    mixed = null_space(held[:, involved], rcond=1e-9)
    axes = np.eye(involved.size)
    return np.hstack([axes[:, involved] @ mixed, axes[:, ~involved]])
