"""What the integration rules need of H = A′WA + I, however it is solved."""

from dataclasses import replace
from typing import Protocol

from clmpy.errors import ClmError
from clmpy.likelihood.model import Model
from clmpy.mixed.cholesky import Cholesky
from clmpy.mixed.grouping import Grouping, count_groups
from clmpy.mixed.iterative import Iterative, Merged
from clmpy.mixed.pattern import Pattern
from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.objective import DIFFERENCE_STEP

ITERATIVE_FROM = 1_500  # crossed effects; with fewer, the exact factor costs little more
MAX_LOADINGS, MAX_COUPLINGS = 200_000_000, 500_000_000  # rows × effects; effects × parameters


class Solver(Protocol):
    """H for one batch, ready for solves."""

    definite: bool  # if not, nothing else means anything; an iterative solve may find that out

    @property
    def log_determinant(self) -> float:
        """log|H|."""

    def solve(self, vector: Floats, rough: bool = False) -> Floats:
        """Return H⁻¹ times a vector; if `rough`, three digits are enough."""

    def inverse_form(self, lines: Floats) -> Floats:
        """Return V H⁻¹V′ for a (k, size) matrix V, which may be overwritten."""

    def inverse_rows(self, loadings: Floats) -> Floats:
        """Return H⁻¹aᵢ at each row's own effects, as (Q, n). Its product with aᵢ is aᵢ′H⁻¹aᵢ."""

    def inverse_blocks(self) -> list[Floats]:
        """Return each factor's (groups, q, q) diagonal blocks of H⁻¹."""


def solver_for(pattern: Pattern, loadings: Floats, weights: Floats) -> Solver:
    """Prepare H for the loadings A and the diagonal of W."""
    if not pattern.grouping.iterative:
        return Cholesky(pattern, loadings, weights)
    return (Merged if pattern.grouping.merged else Iterative)(pattern, loadings, weights)


def difference_step(grouping: Grouping) -> float:
    """Return the step for differences of a gradient. An iterative one is good to about 1e-8."""
    return 1e-4 if grouping.iterative else DIFFERENCE_STEP


def choose_solver(model: Model, groups: Codes, grouping: Grouping, wanted: str) -> Grouping:
    """Turn the iterative solver on if it is `wanted`, or if "auto" finds the exact one slow."""
    if not grouping.crossed or wanted == "exact":
        return grouping
    if wanted == "auto" and grouping.dense_size(groups, model.widths) <= ITERATIVE_FROM:
        return grouping
    n, n_parameters = groups.shape[1], model.size - model.banded * model.thresholds.size
    if n * model.n_effects > MAX_LOADINGS:
        raise ClmError(
            f"{n:,} rows with {model.n_effects} crossed random effects on each would need "
            f"{8e-9 * n * (20 + 6 * model.n_effects):,.0f} GB; the limit on their product is "
            f"{MAX_LOADINGS:,}. Drop a random slope or a factor, or fit fewer groups."
        )
    size = sum(
        count * width for count, width in zip(count_groups(groups), model.widths, strict=True)
    )
    if size * n_parameters > MAX_COUPLINGS:
        raise ClmError(
            f"{size:,} crossed random effects with {n_parameters:,} parameters would need "
            f"{40e-9 * size * n_parameters:,.0f} GB; the limit on their product is "
            f"{MAX_COUPLINGS:,}. Drop terms, round the response, or fit fewer groups."
        )
    return replace(grouping, iterative=True, merged=wanted == "merged")
