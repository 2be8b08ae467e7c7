"""A fit to a Dask frame, and its refits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from clmpy.analysis.analysis import Analysis, check_places, solved
from clmpy.design.columns import Column
from clmpy.design.design import Design
from clmpy.errors import ClmError
from clmpy.fitting.coordinates import Coordinates
from clmpy.fitting.fit import Fit
from clmpy.fitting.problem import Choices, Problem, check_nodes
from clmpy.fitting.solve import Starter
from clmpy.fitting.task import Task
from clmpy.inference.comparison import options_within
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats, Indices
from clmpy.partitioned.frames import Partitions
from clmpy.partitioned.likelihood import PILOT_ROWS, PartitionedTask, Recipe, pilot_start
from clmpy.partitioned.margins import margins
from clmpy.partitioned.reader import Reader
from clmpy.partitioned.robust import made_robust
from clmpy.partitioned.sketch import Sketch, side_by_side


@dataclass(frozen=True)
class PartitionedAnalysis(Analysis):
    """An analysis whose design is a skeleton."""

    partitions: Partitions
    sketch: Sketch

    def _total_weight(self) -> float:
        return float(self.sketch.counts.sum())

    @property
    def group_counts(self) -> list[int]:
        """How many groups each factor has."""
        return self.sketch.n_groups

    def reanalyse(self, design: Design, errors: bool = False) -> Analysis:
        """Fit another design of the same rows."""
        return analyse_partitions(design, self.partitions, self.settled_choices, None, errors)

    def rows_beside(self, *designs: Design) -> list[Rows]:
        """Give stand-ins with the joint moments of this design and the others."""
        return side_by_side(self.partitions, [self.design, *designs])

    def population(
        self, columns: dict[str, Column], weights: Floats, jointly: bool
    ) -> tuple[dict[str, Column], Floats]:
        """Give stand-ins with each column's distribution."""
        if jointly:
            refuse("weights='proportional'")
        return margins(self.partitions, columns)

    def on_a_partition(self, function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
        """Make `function(local, *arguments)`, with this fit on some rows, a job for `Partitions`.

        A partition with no rows gives None.
        """
        task = self.fit.task
        assert isinstance(task, PartitionedTask) and task.recipe
        return partial(_on_partition, task.recipe, self.detached().fit, function, arguments)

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
    if not (starter or design.blocks) and partitions.n_rows > PILOT_ROWS:
        starter = pilot_start
    plain, origin = replace(choices, cov_type="nonrobust"), (design, partitions, sketch)
    problem = _Problem(sketch.rows, sketch.counts.size, plain, design.blocks, None, origin)
    fit = solved(design, problem, starter, errors)
    fit = replace(fit, problem=replace(problem, choices=choices))
    robust = errors and choices.cov_type != "nonrobust"
    return PartitionedAnalysis(design, made_robust(fit) if robust else fit, partitions, sketch)


def refuse(what: str) -> NoReturn:
    """Refuse what cannot be done by partition."""
    raise ClmError(f"{what} needs the rows in memory, not in a Dask frame.")


def is_nested_in(smaller: Analysis, larger: Analysis) -> bool:
    """Judge nesting by the terms' names, since the rows are not here."""
    if not (isinstance(smaller, PartitionedAnalysis) and isinstance(larger, PartitionedAnalysis)):
        raise ClmError("A fit to a Dask frame can be compared only with others of its kind.")
    first, second = (
        (a.partitions.n_rows, a.partitions.answers, a.design.observations.response.labels)
        for a in (smaller, larger)
    )
    if first != second:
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


def _on_partition(
    recipe: Recipe,
    fit: Fit,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    reader: Reader,
    frame: pd.DataFrame,
) -> Any:
    if (design := reader.design(recipe.skeleton, frame)) is None:
        return None
    task = recipe.task(design.rows, fit.model, fit.task.nodes)
    local = replace(fit, problem=replace(fit.problem, rows=design.rows), task=task)
    return function(Analysis(design, local), *arguments)
