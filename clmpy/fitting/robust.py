"""Sandwich covariances: A⁻¹ (Σ s s′) A⁻¹, with no small-sample factor."""

import numpy as np

from clmpy.errors import ClmError
from clmpy.fitting.problem import MAX_PARAMETERS, Problem
from clmpy.fitting.task import Task
from clmpy.likelihood import bounds as chain
from clmpy.likelihood.fixed import FixedLikelihood
from clmpy.likelihood.rows import Rows
from clmpy.mixed.grouping import is_nested
from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.information import Covariance
from clmpy.numerics.threads import map_batches

CUTS_THROUGH = (
    "cluster= cuts through the groups of a random term. Cluster by the outermost grouping factor, "
    "or by something coarser."
)
ONE_CLUSTER = "There is only one cluster, and a clustered covariance needs many."


def independent_units(problem: Problem, task: Task) -> Codes | None:
    """Give the cluster of each of the task's rows, or None if each answer stands alone."""
    if task.model.size > MAX_PARAMETERS:
        raise ClmError(
            f"A robust covariance allows {MAX_PARAMETERS:,} parameters. Round the response."
        )
    clusters = None if problem.cluster is None else problem.cluster[problem.rows.weights > 0]
    if task.grouping:
        if task.grouping.outermost is None:
            raise ClmError(
                "A robust covariance needs independent clusters, but crossed grouping factors tie "
                "all the rows together. Use cov_type='nonrobust'."
            )
        groups = task.rows.groups[task.grouping.outermost]
        if clusters is not None and not is_nested(groups, clusters):
            raise ClmError(CUTS_THROUGH)
        clusters = groups if clusters is None else clusters
    if clusters is None:
        return None
    clusters = np.unique(clusters, return_inverse=True)[1].astype(np.int32)
    if not clusters.any():
        raise ClmError(ONE_CLUSTER)
    return clusters


def sandwich(task: Task, x: Floats, bread: Covariance, clusters: Codes | None) -> Covariance:
    """Give the robust covariance. A weight counts rows, so each of them has its own score."""
    objective = task.objective()
    if not isinstance(objective, FixedLikelihood):
        assert clusters is not None and task.grouping and task.grouping.outermost is not None
        groups = task.rows.groups[task.grouping.outermost]
        cluster_of_group = np.zeros(groups.max() + 1, dtype=np.int32)
        cluster_of_group[groups] = clusters
        scores = objective.scores(x, task.grouping.outermost, cluster_of_group)
        meat = scores.T @ scores
    elif clusters is not None:
        rows, slopes = task.rows, objective.conditional(task.rows, x).slopes()
        count = int(clusters.max()) + 1
        scores = chain.gradient_by_group(task.model, rows, slopes, clusters, count, rows.nominal[0])
        meat = scores.T @ scores
    else:

        def batch_meat(rows: Rows) -> Floats:
            slopes, each = (
                objective.conditional(rows, x).slopes(),
                np.arange(len(rows), dtype=np.int32),
            )
            s = chain.gradient_by_group(
                task.model, rows, slopes, each, len(rows), rows.weights**-0.5
            )
            return s.T @ s

        meat = np.sum(map_batches(batch_meat, objective.batches, task.threads), axis=0)
    values, vectors = np.linalg.eigh(meat)
    return Covariance(bread.times(vectors * np.sqrt(np.maximum(values, 0))), bread.flat)
