"""The sandwich covariance as a sum over partitions, each of which holds whole clusters."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from clmpy.design.columns import as_factor
from clmpy.errors import ClmError
from clmpy.fitting.fit import Fit
from clmpy.fitting.robust import ONE_CLUSTER, independent_units, sandwich
from clmpy.numerics.arrays import Floats
from clmpy.numerics.information import Covariance
from clmpy.partitioned.likelihood import PartitionedTask, Recipe
from clmpy.partitioned.reader import Reader


def made_robust(fit: Fit) -> Fit:
    """Give a fit the robust covariance that its choices name."""
    task = fit.task
    assert isinstance(task, PartitionedTask) and task.partitions
    independent_units(fit.problem, task.without_random())  # which refuses a huge model
    clustered = fit.problem.choices.cov_type == "cluster"
    request = task.model, task.nodes, fit.x, fit.covariance, clustered
    covariances, counts = zip(*task.partitions.gather(_share, task.recipe, request), strict=True)
    if sum(counts) == 1:
        raise ClmError(ONE_CLUSTER)
    values, vectors = np.linalg.eigh(sum(covariances))
    covariance = Covariance(vectors * np.sqrt(values.clip(0)), fit.covariance.flat)
    return replace(fit, covariance=covariance, n_clusters=sum(counts) or None)


def _share(
    reader: Reader, frame: pd.DataFrame, recipe: Recipe, request: tuple[Any, ...]
) -> tuple[Floats, int]:
    """Give a partition's part of the covariance, and its number of clusters."""
    model, nodes, x, bread, clustered = request
    covariance, count = np.zeros((x.size, x.size)), 0
    for design in reader.designs(recipe.skeleton, frame, whole=clustered or bool(model.blocks)):
        task, seen, units = recipe.task(design.rows, model, nodes), design.observations, None
        if clustered and reader.cluster:
            units = as_factor(seen.sample.columns[reader.cluster]).codes[seen.weights > 0]
        elif task.grouping:
            units = task.rows.groups[task.grouping.outermost]
        if units is not None:
            units = np.unique(units, return_inverse=True)[1].astype(np.int32)
            count += int(units.max()) + 1
        root = sandwich(task, x, bread, units).root
        covariance += root @ root.T
    return covariance, count
