"""Degree of difference: how different the two samples of a pair seem.

The perceived difference is N(0, 2) for same pairs and N(d′, 2) for different ones, and the
rating is the number of criteria τ that its absolute value exceeds. x is (τ₁, τ₂, ..., d′).
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from clmpy.errors import ClmError
from clmpy.numerics.arrays import Floats
from clmpy.sensory.counts import read_groups
from clmpy.sensory.estimands import NORMAL, POSITIVE, ROOT_2, Estimand, NormalMultinomial, maximum
from clmpy.sensory.figures import Diagram, Percept, with_d_prime
from clmpy.sensory.results import ThurstonianResult

MAX_RATINGS = 200
_STARTS = (1.0, 3.0)  # of d′


class DegreeOfDifferenceResult(ThurstonianResult):
    """The result of `degree_of_difference`.

    Attributes
    ----------
    llf : float
        The log-likelihood.
    """

    _title = "Degree-of-difference Thurstonian model"

    def __init__(self, *common: Any, llf: float) -> None:
        super().__init__(*common)
        self.llf = llf


def degree_of_difference(
    same: Any, different: Any = None, *, alpha: float = 0.05
) -> DegreeOfDifferenceResult:
    """Estimate d-prime from ratings of how different the samples of a pair are.

    The model is a folded normal distribution, fitted by maximum likelihood. Responses are assumed
    independent. For a replicated panel, see also `panel_tests`.

    Parameters
    ----------
    same, different : list, Series or dict
        The count of each rating for pairs of one product and for pairs of two, from "no
        difference" up. Or give one table, with the same pairs in its first row. Two ratings
        make a same-different test.
    alpha : float
        The profile intervals have the confidence level 1 - alpha.

    Returns
    -------
    DegreeOfDifferenceResult
        Its `table` has the rows `d_prime`, which is never negative, and a criterion such as
        ``tau[1|2]`` between each two ratings that were used.

    Examples
    --------
    >>> result = degree_of_difference([25, 22, 33, 20], [18, 22, 30, 30])
    >>> result.table.loc["d_prime", ["estimate", "lower", "upper"]].astype(float).round(3).tolist()
    [0.952, 0.0, 1.474]
    """
    counts = read_groups(same, different, ("same", "different"))
    if len(counts.rows) != 2:
        raise ClmError(
            f"The table has {len(counts.rows)} rows. Give two, the same pairs and then the "
            "different ones, with a column for each rating."
        )
    used = np.flatnonzero(counts.values.sum(axis=0)).tolist()
    if len(used) > MAX_RATINGS:
        raise ClmError(
            f"Each criterion is profiled, and {len(used):,} ratings were used; the limit is "
            f"{MAX_RATINGS}. Merge neighbouring ratings."
        )
    levels = [counts.labels[k] for k in used]
    (*taus, d_prime), llf = _fit(counts.values[:, used])
    rows = {"d_prime": replace(d_prime, null=0.0)}
    rows |= {f"tau[{levels[k]}|{levels[k + 1]}]": tau for k, tau in enumerate(taus)}
    criteria = np.array([tau.value for tau in taus])
    diagram = Diagram(
        [Percept(counts.rows[0], 0, ROOT_2), Percept(counts.rows[1], d_prime.value, ROOT_2)],
        np.r_[-criteria[::-1], criteria],
        levels[:0:-1] + levels,
        with_d_prime("Perceived difference within a pair", d_prime.value),
    )
    notes = [f"{counts} The pairs of one product are the first."]
    return DegreeOfDifferenceResult(rows, ["d_prime"], [diagram], notes, alpha, "profile", llf=llf)


def _folded_normal(counts: Floats) -> NormalMultinomial:
    """P(Y ≤ j) is Φ((τⱼ - d′)/√2) - Φ((-τⱼ - d′)/√2), with d′ = 0 for the same pairs."""
    n_cuts = counts.shape[1] - 1
    cells = np.eye(n_cuts + 1, n_cuts) - np.eye(n_cuts + 1, n_cuts, -1)
    signs, taus = np.hstack([cells, -cells]), np.vstack([np.eye(n_cuts), -np.eye(n_cuts)])
    bounds = np.column_stack([np.vstack([taus, taus]), np.repeat([0, -1], 2 * n_cuts)]) / ROOT_2
    last = np.tile(np.eye(n_cuts + 1)[-1], 2)
    return NormalMultinomial(counts.ravel(), last, block_diag(signs, signs), bounds)


def _fit(counts: Floats) -> tuple[list[Estimand], float]:
    """Return the criteria and d′, and the log-likelihood, for ratings that were all used."""
    likelihood, pooled = _folded_normal(counts), counts.sum(axis=0).cumsum()
    null = np.append(ROOT_2 * NORMAL.ppf((1 + pooled[:-1] / pooled[-1]) / 2), 0.0)
    x, llf = null, likelihood(null).value
    for start in _STARTS:  # d′ = 0 is always stationary, and need not be the only maximum
        result = maximum(likelihood, np.append(null[:-1] + start / 4, start))
        if result and result.value > llf + 1e-12 * likelihood.size:
            x, llf = np.abs(result.x), result.value
    # If no different pair is rated below any same pair, the criteria above the same pairs'
    # highest rating diverge with d′.
    highest = np.flatnonzero(counts[0])[-1]
    diverged = (np.arange(x.size) >= highest) & (not counts[1, :highest].any())
    errors = np.full(x.size, np.nan)
    if diverged.any():
        below = counts[0].cumsum()[:highest] / counts[0].sum()
        density = ROOT_2 * NORMAL.pdf(x[:highest] / ROOT_2)
        errors[:highest] = np.sqrt(below * (1 - below) / counts[0].sum()) / density
    elif x[-1]:
        errors = likelihood.errors(x)
    else:
        errors[:-1] = likelihood.without(-1).errors(x[:-1])
    estimands = [likelihood.estimand(x, j, errors[j], 0.5, POSITIVE) for j in range(x.size)]
    for j in np.flatnonzero(diverged):
        estimands[j] = replace(estimands[j], value=math.inf, note="diverges to infinity")
    if not x[-1]:
        estimands[-1] = replace(estimands[-1], note="on the boundary")
    return estimands, llf
