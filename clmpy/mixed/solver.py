"""What the integration rules need of H = A′WA + I, however it is solved."""

from typing import Protocol

from clmpy.mixed.cholesky import Cholesky
from clmpy.mixed.pattern import Pattern
from clmpy.numerics.arrays import Floats


class Solver(Protocol):
    """H for one batch, ready for solves."""

    definite: bool  # if not, nothing else means anything

    @property
    def log_determinant(self) -> float:
        """log|H|."""

    def solve(self, vector: Floats) -> Floats:
        """Return H⁻¹ times a vector."""

    def inverse_form(self, lines: Floats) -> Floats:
        """Return V H⁻¹V′ for a (k, size) matrix V, which may be overwritten."""

    def inverse_rows(self, loadings: Floats) -> Floats:
        """Return H⁻¹aᵢ at each row's own effects, as (Q, n). Its product with aᵢ is aᵢ′H⁻¹aᵢ."""


def solver_for(pattern: Pattern, loadings: Floats, weights: Floats) -> Solver:
    """Prepare H for the loadings A and the diagonal of W."""
    return Cholesky(pattern, loadings, weights)
