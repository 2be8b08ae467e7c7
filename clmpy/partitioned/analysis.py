"""A fit to a Dask frame, and its refits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from clmpy.analysis.analysis import Analysis, check_places, solved
from clmpy.design.design import Design, make_design
from clmpy.design.terms import Formulas
from clmpy.errors import ClmError
from clmpy.fitting.coordinates import Coordinates
from clmpy.fitting.problem import Choices, Problem, check_nodes
from clmpy.fitting.solve import Starter
from clmpy.fitting.task import Task
from clmpy.inference.comparison import options_within
from clmpy.numerics.arrays import Indices
from clmpy.partitioned.frames import Partitions, Reader
from clmpy.partitioned.likelihood import PILOT_ROWS, PartitionedTask, Recipe, pilot_start
from clmpy.partitioned.sketch import Sketch


@dataclass(frozen=True)
class PartitionedAnalysis(Analysis):
    """An analysis whose design is a skeleton."""

    partitions: Partitions
    sketch: Sketch

    @property
    def nobs(self) -> float:
        """The number of answers: the sum of the weights."""
        total = float(self.sketch.counts.sum())
        return int(total) if total.is_integer() else total

    @property
    def group_counts(self) -> list[int]:
        """How many groups each factor has."""
        return self.sketch.n_groups

    def refit(self, formulas: Formulas, errors: bool = False) -> Analysis:
        """Fit other terms to the same rows."""
        design = make_design(self.design.observations, formulas)
        return analyse_partitions(design, self.partitions, self.settled_choices, None, errors)

    def on_partitions(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Give the delayed `function(local, *arguments)`, with this fit on each partition's rows.

        A partition with no rows gives None.
        """
        task = self.fit.task
        assert isinstance(task, PartitionedTask)
        request = task.recipe, self.detached().fit, function, arguments
        return self.partitions.map(_on_partition, request)

    def detached(self) -> Analysis:
        """Give the fit without its frame: enough to predict for new rows of no known group."""
        fit = self.fit
        problem = Problem(
            fit.problem.rows, fit.problem.n_levels, fit.problem.choices, fit.problem.blocks
        )
        return Analysis(
            self.design,
            replace(
                fit, problem=problem, task=Task(fit.model, fit.task.rows, nodes=fit.task.nodes)
            ),
        )


def analyse_partitions(
    design: Design,
    partitions: Partitions,
    choices: Choices,
    starter: Starter | None = None,
    errors: bool = True,
) -> PartitionedAnalysis:
    """Fit a skeleton's design to all the partitions."""
    check_places(design, choices)
    sketch, seen = Sketch.of(partitions, design), design.observations
    for term, count in zip(design.formulas.groups, sketch.n_groups, strict=True):
        if count in (1, sketch.counts.sum()):
            raise ClmError(f"{term.name!r} needs several groups, with repeated answers in some.")
    # The skeleton's examples share their level's count, so that unused levels are reported.
    seen = replace(seen, weights=sketch.counts[seen.level] / np.bincount(seen.level)[seen.level])
    design = replace(design, observations=seen)
    if not (starter or design.blocks) and partitions.fingerprint[0] > PILOT_ROWS:
        starter = pilot_start
    problem = _Problem(
        sketch.rows, sketch.counts.size, choices, design.blocks, None, (design, partitions, sketch)
    )
    return PartitionedAnalysis(design, solved(design, problem, starter, errors), partitions, sketch)


def is_nested_in(smaller: Analysis, larger: Analysis) -> bool:
    """Judge nesting by the terms' names, since the rows are not here."""
    if not (isinstance(smaller, PartitionedAnalysis) and isinstance(larger, PartitionedAnalysis)):
        raise ClmError("A fit to a Dask frame can be compared only with others of its kind.")
    responses = [a.design.observations.response.labels for a in (smaller, larger)]
    if (
        smaller.partitions.fingerprint != larger.partitions.fingerprint
        or responses[0] != responses[1]
    ):
        raise ClmError(
            "The fits use different rows, weights or responses, so they are not comparable."
        )
    small, large = smaller.formulas, larger.formulas
    shifts = large.nominal.terms if larger.fit.model.thresholds.shift is not None else ()
    inner, outer = (
        [set(a.design.effects[own]) for _, own in a.design.blocks] for a in (smaller, larger)
    )
    return (
        options_within(smaller, larger)
        and set(small.location.terms) <= {*large.location.terms, *shifts}
        and set(small.scale.terms) <= set(large.scale.terms)
        and set(small.nominal.terms) <= set(large.nominal.terms)
        and set(small.location.offsets) == set(large.location.offsets)
        and set(small.scale.offsets) == set(large.scale.offsets)
        and all(any(block <= other for other in outer) for block in inner)
    )


@dataclass(frozen=True)
class _Problem(Problem):
    origin: Any = None  # the skeleton, the partitions and the sketch

    def prepare(self) -> tuple[Task, Coordinates, Indices]:
        design, partitions, sketch = self.origin
        task, coordinates, placed = super().prepare()
        if sketch.grouping:
            check_nodes(coordinates.full, sketch.grouping, self.choices.nodes)
        # The order of thresholds is checked on the task's nominal columns, so those must be real.
        real = self.rows.take(np.zeros(sketch.nominal.shape[1], dtype=np.intp))
        nominal = coordinates.rows(replace(real, nominal=sketch.nominal)).nominal
        n = len(task.rows)
        place = np.arange(max(n, nominal.shape[1]))
        rows = task.rows.take(place % n)
        rows = replace(
            rows, weights=rows.weights * (place < n), nominal=nominal[:, place % nominal.shape[1]]
        )
        recipe = Recipe(design, coordinates, placed)
        return (
            PartitionedTask(task.model, rows, sketch.grouping, task.nodes, 1, partitions, recipe),
            coordinates,
            placed,
        )


def _on_partition(reader: Reader, frame: pd.DataFrame, request: tuple[Any, ...]) -> Any:
    recipe, fit, function, arguments = request
    if (design := reader.design(recipe.skeleton, frame)) is None:
        return None
    task = recipe.task(design.rows, fit.model, fit.task.nodes)
    local = replace(fit, problem=replace(fit.problem, rows=design.rows), task=task)
    return function(Analysis(design, local), *arguments)
