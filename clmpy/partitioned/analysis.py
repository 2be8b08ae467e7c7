"""A fit to a Dask frame, and its refits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis, check_places, naming_effects
from clmpy.design.columns import Column
from clmpy.design.design import Design
from clmpy.errors import ClmError
from clmpy.fitting.estimation import Starter, estimate
from clmpy.fitting.fit import Fit
from clmpy.fitting.problem import ModelOptions, Problem
from clmpy.inference.comparison import options_within
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats
from clmpy.partitioned.data import PartitionedData, refuse
from clmpy.partitioned.frames import Partitions
from clmpy.partitioned.margins import margins
from clmpy.partitioned.reader import Reader
from clmpy.partitioned.sketch import side_by_side


@dataclass(frozen=True)
class PartitionedAnalysis(Analysis):
    """An analysis whose design is a skeleton."""

    partitions: Partitions
    n_groups: list[int]

    @property
    def group_counts(self) -> list[int]:
        """How many groups each factor has."""
        return self.n_groups

    def reanalyse(self, design: Design, errors: bool = False) -> Analysis:
        """Fit another design of the same rows."""
        return analyse_partitions(design, self.partitions, self.fit.refit_options, None, errors)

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
        return partial(_on_partition, self.design, self.detached().fit, function, arguments)

    def detached(self) -> Analysis:
        """Give the fit without its frame: enough to predict for new rows of no known group."""
        return Analysis(self.design, _on_rows(self.fit, self.design.rows))


def analyse_partitions(
    design: Design,
    partitions: Partitions,
    choices: ModelOptions,
    starter: Starter | None = None,
    errors: bool = True,
) -> PartitionedAnalysis:
    """Fit a skeleton's design to all the partitions."""
    check_places(design, choices)
    data = PartitionedData.of(partitions, design, choices.cov_type == "cluster")
    n_groups = data.group_counts() if design.blocks else []
    for term, count in zip(design.formulas.groups, n_groups, strict=True):
        if count in (1, data.counts.sum()):
            raise ClmError(f"{term.name!r} needs several groups, with repeated answers in some.")
    with naming_effects(design):
        fit = estimate(Problem(data, data.counts.size, choices, design.blocks), starter, errors)
    return PartitionedAnalysis(design, fit, partitions, n_groups)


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


def _on_partition(
    skeleton: Design,
    fit: Fit,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    reader: Reader,
    frame: pd.DataFrame,
) -> Any:
    if (design := reader.design(skeleton, frame)) is None:
        return None
    return function(Analysis(design, _on_rows(fit, design.rows)), *arguments)


def _on_rows(fit: Fit, rows: Rows) -> Fit:
    """Give a fit some rows. It needs one of positive weight, so a negligible one may be made."""
    counted = rows.weights * np.isin(rows.level, fit.placed_levels)
    if not counted.any():
        counted[0], rows = (
            1e-100,
            replace(rows, level=np.full_like(rows.level, fit.placed_levels[0])),
        )
    return fit.on_rows(replace(rows, weights=counted))
