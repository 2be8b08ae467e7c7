"""The likelihood as a sum over partitions. Workers keep nothing, so a lost one costs only time."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from clmpy.design.design import Design
from clmpy.fitting.ascent import ascend
from clmpy.fitting.coordinates import Coordinates
from clmpy.fitting.task import Task, columns_for
from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.mixed.grouping import Grouping
from clmpy.numerics.arrays import Floats, Indices
from clmpy.numerics.objective import Evaluation, add_up
from clmpy.numerics.optimiser import Search, differenced_information
from clmpy.partitioned.frames import Partitions
from clmpy.partitioned.reader import Reader

PILOT_ROWS = 100_000


@dataclass(frozen=True)
class Recipe:
    """How a worker turns its partition into a task."""

    skeleton: Design
    coordinates: Coordinates
    placed_levels: Indices

    def task(self, rows: Rows, model: Model, nodes: int) -> Task:
        """Make the task of a model, which may be a simpler one within the design."""
        if not rows.weights.any():  # a task needs a row; this one leaves its groups at their prior
            lowest = self.placed_levels[:1].astype(np.int32)
            rows = replace(rows.take(np.arange(1)), level=lowest, weights=np.array([1e-100]))
        rows = self.coordinates.rows(rows.counted())
        level = rows.level
        if self.placed_levels[-1] >= self.placed_levels.size:
            level = np.searchsorted(self.placed_levels, level).astype(np.int32)
        rows = columns_for(model, replace(rows, level=level))
        widths = [len(effects) for effects in model.effects_of]
        grouping = Grouping.of(rows.groups, widths) if model.blocks else None
        return Task(model, rows, grouping, nodes, threads=1)  # Dask supplies the parallelism


@dataclass(frozen=True)
class PartitionedTask(Task):
    """A task whose `rows` are only a sketch."""

    partitions: Partitions | None = None
    recipe: Recipe | None = None

    @property
    def n_rows(self) -> int:
        """How many rows the partitions hold."""
        assert self.partitions
        return self.partitions.n_rows

    def objective(self) -> Any:
        """Make the log-likelihood."""
        return _Likelihood(self)


class _Likelihood:
    def __init__(self, task: PartitionedTask) -> None:
        self._task = task
        self.exact_information, self.size = not task.model.blocks, float(task.rows.weights.sum())

    def __call__(self, x: Floats, information: bool = False) -> Evaluation:
        return add_up(self._gather(x, information, False))

    def known_block(self, x: Floats) -> tuple[slice, Floats]:
        """Let each partition difference its own gradient, so that the whole takes one pass."""
        return slice(0, x.size), np.sum(self._gather(x, False, True), axis=0)

    def _gather(self, x: Floats, information: bool, hessian: bool) -> list[Any]:
        task = self._task
        assert task.partitions
        request = task.model, task.nodes, x, information, hessian
        return task.partitions.gather(_evaluate, task.recipe, request)


def _evaluate(reader: Reader, frame: pd.DataFrame, recipe: Recipe, request: tuple[Any, ...]) -> Any:
    model, nodes, x, information, hessian = request
    found: list[Any] = []
    for design in reader.designs(recipe.skeleton, frame, whole=bool(model.blocks)):
        objective = recipe.task(design.rows, model, nodes).objective()
        if model.blocks:
            objective(x)  # find the modes, which the next visit sharpens
        found.append(
            differenced_information(objective, x) if hessian else objective(x, information)
        )
    return (sum if hessian else add_up)(found) if found else None


def pilot_start(task: Task, _coordinates: Coordinates, _placed: Indices) -> Floats | None:
    """Start from a fit to a large sample of the first partition, if it has a clear maximum."""
    assert isinstance(task, PartitionedTask) and task.partitions
    return next(iter(task.partitions.gather(_pilot, task.recipe, task.model, only=slice(1))), None)


def _pilot(reader: Reader, frame: pd.DataFrame, recipe: Recipe, model: Model) -> Floats | None:
    if len(frame) < PILOT_ROWS:
        return None
    design = reader.design(recipe.skeleton, frame.iloc[:: len(frame) // PILOT_ROWS])
    if design is None or not design.rows.weights.any():
        return None
    task = recipe.task(design.rows, model, 1)
    if not np.bincount(task.rows.level, minlength=model.thresholds.n_cuts + 1).all():
        return None
    with np.errstate(all="ignore"):
        summit = ascend(task, Search(1e-7, 30), None, confirm=False)
    sound = summit and summit.proper and np.abs(summit.optimum.step).max() < 0.01
    return summit.x if summit and sound else None
