"""What the random effects add to each row's location."""

from dataclasses import dataclass
from numbers import Real
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from clmpy.errors import ClmError, check_choice
from clmpy.fitting.task import Task
from clmpy.likelihood.rows import Rows
from clmpy.mixed.posterior import shift_variances
from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.unlocked import cached_property
from clmpy.prediction.tangents import Factored, Linearised, Moving


@dataclass(frozen=True)
class Treatment:
    """How random effects enter a prediction."""

    random: str = "zero"
    unseen: str = "raise"
    percentile: float | None = None

    def __post_init__(self) -> None:
        check_choice("random", self.random, ["conditional", "zero", "marginal"])
        check_choice("unseen", self.unseen, ["raise", "marginal"])
        if self.percentile is None:
            return
        if not (isinstance(self.percentile, Real) and 0 < self.percentile < 1):
            raise ClmError(
                f"percentile= must lie between 0 and 1, as 0.95 does: {self.percentile}."
            )
        if self.random == "marginal":
            raise ClmError("percentile= picks one group, and random='marginal' averages over all.")

    @property
    def needs_groups(self) -> bool:
        """Whether rows must say which groups they are in."""
        return self.random == "conditional" and self.percentile is None

    @property
    def needs_slopes(self) -> bool:
        """Whether the random slopes' variables matter."""
        return self.random != "zero" or self.percentile is not None

    @property
    def note(self) -> str:
        """A sentence for tables and captions."""
        if self.percentile is not None:
            return f"Random effects are at their {self.percentile:g} quantile."
        return {
            "conditional": "Random effects are at their conditional modes.",
            "zero": "Random effects are at zero (the median group).",
            "marginal": "Predictions are averaged over the random effects (the population).",
        }[self.random]


class Location(NamedTuple):
    """Each row's latent value, and the sd of the normal shift that is integrated over."""

    mean: Floats
    tangents: Factored
    sd: tuple[Floats, Factored] | None = None


class Locator:
    """Gives locations for batches of rows in the caller's units."""

    def __init__(self, at: Linearised, treatment: Treatment) -> None:
        self.at, self._treatment = at, treatment
        self._mixed = bool(at.fit.model.blocks) and treatment.needs_slopes
        self._conditional = self._mixed and treatment.needs_groups
        if self._conditional:
            _ = self._modes  # before any threads ask for them

    @property
    def integrates(self) -> bool:
        """Whether every row is averaged over the random effects."""
        return self._mixed and self._treatment.random == "marginal"

    def __call__(self, rows: Rows) -> Location:
        """Locate the rows."""
        value = self.at.location.value @ rows.location
        tangents = Factored(rows.location, self.at.location.tangents)
        if rows.offset is not None:
            value += rows.offset
        if not self._mixed:
            return Location(value, tangents)
        unknown = rows.effects
        if self._conditional:
            known, by_row = self._known_effects(rows), tangents.by_row()
            unknown = rows.effects - known
            for codes, effects, modes in zip(
                rows.groups, self.at.fit.model.effects_of, self._modes, strict=True
            ):
                value += np.einsum("xi,ix->i", known[effects], modes.value[codes])
                by_row += np.einsum("xi,ixr->ir", known[effects], modes.tangents[codes])
            tangents = Factored(by_row.T, np.eye(self.at.n_directions))
        if not unknown.any():
            return Location(value, tangents)
        loadings = self.at.root.value.T @ unknown
        sd = np.sqrt(np.einsum("yi,yi->i", loadings, loadings))
        row, column = np.indices(self.at.root.value.shape).reshape(2, -1)
        by_entry = unknown[row] * (loadings / np.maximum(sd, 1e-300))[column]
        moves = self.at.root.tangents[row, column]
        if self._treatment.percentile is None:
            return Location(value, tangents, (sd, Factored(by_entry, moves)))
        z = NormalDist().inv_cdf(self._treatment.percentile)
        columns = np.concatenate([tangents.columns, z * by_entry])
        return Location(value + z * sd, Factored(columns, np.concatenate([tangents.moves, moves])))

    def own_variance(self, rows: Rows) -> Floats:
        """Give the variance of each row's known groups' effects, given the answers."""
        fit = self.at.fit
        if not self._conditional:
            return np.zeros(len(rows))
        effects = fit.coordinates.effects @ self._known_effects(rows)
        modes = [part.modes for part in fit.group_effects]
        answers = _bearing_on(rows.groups, fit.task)
        variances = shift_variances(fit.model, answers, fit.x, modes, rows.groups, effects)
        return variances * fit.coordinates.unit(fit.x) ** 2

    def _known_effects(self, rows: Rows) -> Floats:
        known = np.empty_like(rows.effects)
        for codes, effects in zip(rows.groups, self.at.fit.model.effects_of, strict=True):
            known[effects] = rows.effects[effects] * (codes >= 0)
        return known

    @cached_property
    def _modes(self) -> list[Moving]:
        """Each factor's modes in the caller's units. They move with the parameters too."""
        fit, directions = self.at.fit, self.at.directions
        modes = [part.modes for part in fit.reported_effects]
        if not directions.size:
            return [Moving(value, np.empty((*value.shape, 0))) for value in modes]
        slopes = fit.mode_slopes
        return [Moving(value, s @ directions) for value, s in zip(modes, slopes, strict=True)]


def _bearing_on(groups: Codes, task: Task) -> Rows:
    """Keep the outermost groups that hold some of these. The others say nothing about them."""
    assert task.grouping
    rows = task.rows
    if task.grouping.outermost is None:
        return rows
    outer = rows.groups[task.grouping.outermost]
    wanted = np.zeros(outer.max() + 1, dtype=bool)
    wanted[outer[0]] = True  # so that there are rows, even if no group is known
    for asked, known in zip(groups, rows.groups, strict=True):
        is_asked = np.zeros(max(asked.max(), known.max()) + 2, dtype=bool)
        is_asked[asked] = True
        wanted[outer[is_asked[known]]] = True
    return rows.take(np.flatnonzero(wanted[outer]))
