"""What to fit: arrays in the caller's units, and the choices that make a model of them."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from clmpy.errors import ClmError
from clmpy.fitting.control import Control
from clmpy.fitting.coordinates import Coordinates
from clmpy.fitting.task import Task
from clmpy.likelihood.family import Family
from clmpy.likelihood.model import Block, Model
from clmpy.likelihood.rows import Rows
from clmpy.likelihood.thresholds import Thresholds
from clmpy.links import Link
from clmpy.mixed.grouping import Grouping
from clmpy.numerics.arrays import Codes, Indices

MAX_NODES, MAX_GRID, MAX_DIMENSIONS = 100, 20_000, 4
MAX_PARAMETERS, MAX_MIXED_PARAMETERS, MAX_STRUCTURED_LEVELS = 5_000, 2_000, 2_000

CovType = Literal["nonrobust", "robust", "cluster"]


@dataclass(frozen=True)
class Choices:
    """A model's options apart from its terms."""

    link: Link
    threshold: str = "flexible"
    guessing: float | None = 0.0  # None if estimated
    nodes: int | Literal["auto"] = 1
    cov_type: CovType = "nonrobust"
    control: Control = Control()


@dataclass(frozen=True)
class Problem:
    """Rows, some of which may have no weight, and the model for them."""

    rows: Rows
    n_levels: int  # used or not
    choices: Choices
    blocks: tuple[Block, ...] = ()
    cluster: Codes | None = None

    def prepare(self) -> tuple[Task, Coordinates, Indices]:
        """Give the optimiser's task, the way back from it, and the levels that have a place."""
        rows, choices = self.rows.counted(), self.choices
        used = np.zeros(self.n_levels, dtype=bool)
        used[rows.level] = True
        if used.sum() < 2:
            raise ClmError("Every answer is at the same level, so there is nothing to model.")
        if choices.threshold != "flexible":
            used[:] = True
        elif not used.all():
            rows = replace(rows, level=(used.cumsum(dtype=np.int32) - np.int32(1))[rows.level])
        full = Model(
            Thresholds(choices.threshold, int(used.sum()) - 1),
            Family(choices.link, choices.guessing, self.n_levels),
            len(rows.nominal),
            len(rows.location),
            len(rows.scale),
            self.blocks,
        )
        check_size(full)
        grouping, nodes = None, 1
        if self.blocks:
            grouping = Grouping.of(rows.groups, [len(effects) for effects in full.effects_of])
            nodes = 1 if choices.nodes == "auto" else choices.nodes
            check_nodes(full, grouping, choices.nodes)
        threads = choices.control.threads
        coordinates = Coordinates.of(full, rows, threads)
        task = Task(coordinates.model, coordinates.rows(rows), grouping, nodes, threads)
        return task, coordinates, np.flatnonzero(used)


def check_nodes(model: Model, grouping: Grouping, nodes: int | Literal["auto"]) -> None:
    """Refuse quadrature where it cannot be used."""
    count = 1 if nodes == "auto" else min(abs(nodes), 10**9)
    if nodes != 1 and (reason := obstacle_to_quadrature(model, grouping, count)):
        raise ClmError(f"nAGQ={nodes!r} is not possible: {reason}.")


def obstacle_to_quadrature(model: Model, grouping: Grouping, nodes: int) -> str | None:
    """Say why a rule with this many nodes in each dimension cannot be used, if it cannot."""
    if grouping.crossed:
        return (
            "the grouping factors are crossed, so the likelihood does not split into small "
            "integrals. Use nAGQ=1 (Laplace)"
        )
    if model.n_effects > MAX_DIMENSIONS:
        return (
            f"a row has {model.n_effects} random effects, and quadrature takes at most "
            f"{MAX_DIMENSIONS}. Use nAGQ=1 (Laplace)"
        )
    if abs(nodes) > (most := min(MAX_NODES, int(MAX_GRID ** (1 / model.n_effects)))):
        grid = abs(nodes) ** model.n_effects
        return (
            f"that is {grid:,} nodes and {24e-6 * model.n_effects * grid:,.2f} MB for each group. "
            f"This model allows at most {most}; nAGQ='auto' finds how many are needed"
        )
    return None


def check_size(model: Model) -> None:
    """Refuse a model with too many parameters."""
    thresholds = model.thresholds
    levels = thresholds.n_cuts + 1
    if not thresholds.flexible and levels * model.n_nominal > MAX_STRUCTURED_LEVELS:
        raise ClmError(
            f"Structured thresholds allow {MAX_STRUCTURED_LEVELS // model.n_nominal:,} levels "
            f"here, and the response has {levels:,}. Round it, or use threshold='flexible'."
        )
    # With guessing, cut-points may meet, and a search that ties them writes the band out in full.
    stays_banded = model.banded and model.family.guessing == 0
    most = MAX_MIXED_PARAMETERS if model.blocks else MAX_PARAMETERS
    if model.size > most and not stays_banded:
        raise ClmError(
            f"With {levels:,} response levels, this model has {model.size:,} parameters and would "
            f"need {40e-9 * model.size**2:,.1f} GB; the limit is {most:,}. Drop terms or random "
            "slopes, or round the response."
        )
