"""Threshold structures: linear maps from parameters to cut-points."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from clmpy.errors import ClmError, check_choice
from clmpy.numerics.arrays import Floats
from clmpy.numerics.unlocked import cached_property

Columns = dict[str, Floats]  # each parameter's name, and what it adds to each cut-point


def _equidistant(n_cuts: int) -> Columns:
    return {"threshold.1": np.ones(n_cuts), "spacing": np.arange(float(n_cuts))}


def _mirrored_pairs(n_cuts: int, skip: int = 0) -> Columns:
    place = np.arange(n_cuts) - (n_cuts - 1) / 2
    distances = enumerate(place[place > 0][skip:], start=1)
    return {f"spacing.{k}": np.sign(place) * (np.abs(place) == d) for k, d in distances}


def _symmetric(n_cuts: int) -> Columns:
    if n_cuts % 2:
        return {"central": np.ones(n_cuts)} | _mirrored_pairs(n_cuts)
    above = (np.arange(n_cuts) >= n_cuts / 2).astype(float)
    return {"central.1": 1 - above, "central.2": above} | _mirrored_pairs(n_cuts, skip=1)


_STRUCTURES: dict[str, Callable[[int], Columns]] = {
    "equidistant": _equidistant,
    "symmetric": _symmetric,
    "symmetric2": _mirrored_pairs,
}


@dataclass(frozen=True)
class Thresholds:
    """A structure on `n_cuts` cut-points. Flexible thresholds are their own parameters."""

    structure: str
    n_cuts: int

    def __post_init__(self) -> None:
        check_choice("threshold", self.structure, ["flexible", *_STRUCTURES])
        if not self.flexible and self.n_cuts < 2:
            raise ClmError(
                f"threshold={self.structure!r} needs at least three response levels. "
                "Use threshold='flexible'."
            )

    @property
    def flexible(self) -> bool:
        """Whether every cut-point is free."""
        return self.structure == "flexible"

    @cached_property
    def names(self) -> list[str]:
        """The parameters of a structure that is not flexible."""
        return list(_STRUCTURES[self.structure](self.n_cuts))

    @cached_property
    def basis(self) -> Floats:
        """The (n_cuts, size) map."""
        if self.flexible:
            return np.eye(self.n_cuts)
        return np.column_stack(list(_STRUCTURES[self.structure](self.n_cuts).values()))

    @cached_property
    def size(self) -> int:
        """The number of parameters."""
        return self.n_cuts if self.flexible else self.basis.shape[1]

    @cached_property
    def shift(self) -> Floats | None:
        """The parameters that raise every cut-point by one, if the structure allows that."""
        ones = np.ones(self.n_cuts)
        nearest = self.nearest(ones).round(9)
        return nearest if self.flexible or np.allclose(self.cuts(nearest), ones) else None

    def cuts(self, parameters: Floats) -> Floats:
        """Map parameters, on the last axis, to cut-points."""
        return parameters if self.flexible else parameters @ self.basis.T

    def pull_back(self, by_cut: Floats) -> Floats:
        """Map derivatives in the cut-points, on the last axis, to those in the parameters."""
        return by_cut if self.flexible else by_cut @ self.basis

    def nearest(self, cuts: Floats) -> Floats:
        """Return the parameters whose cut-points come closest to these."""
        return cuts if self.flexible else np.linalg.lstsq(self.basis, cuts, rcond=None)[0]
