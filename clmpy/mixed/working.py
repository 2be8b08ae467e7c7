"""The working linear model: a mixed model with each row's curvature held at its fitted value.

The information of the thresholds and slopes is then a function of Λ alone,

    J = J₀ - G′Λ H⁻¹ Λ′G,    ∂J = -(R′ ∂Λ B + B′ ∂Λ′ R),

where J₀ is their information given the random effects, G their cross-information with those
effects, B = H⁻¹Λ′G and R = G - Z′WZΛB.
"""

from dataclasses import replace

import numpy as np

from clmpy.likelihood.conditional import Conditional
from clmpy.likelihood.family import Family
from clmpy.likelihood.model import Model
from clmpy.likelihood.row_kernel import SECOND
from clmpy.likelihood.rows import Rows
from clmpy.links import Logit
from clmpy.mixed.grouping import Grouping
from clmpy.mixed.information import joint_information
from clmpy.mixed.marginal import Batch, MarginalLikelihood
from clmpy.mixed.rules import Laplace
from clmpy.mixed.solver import solver_for
from clmpy.numerics.arrays import Floats
from clmpy.numerics.threads import map_batches


class WorkingModel:
    """The working model of whole groups of rows, at the modes for the parameters `x`.

    The coefficients of a `basis` replace the thresholds, as in `gradient_by_group`.
    """

    def __init__(
        self,
        model: Model,
        grouping: Grouping,
        x: Floats,
        rows: Rows,
        threads: int | None = None,
        *,
        basis: Floats | None = None,
    ) -> None:
        self._threads = threads
        likelihood = MarginalLikelihood(model, rows, grouping, Laplace(), threads)
        self._batches = likelihood.map(lambda batch: _WorkingBatch(batch, x, basis))

    def information(self, cov_factor: Floats) -> Floats:
        """Return J, then its derivative in each entry of Λ, as (1 + m, p, p)."""
        parts = map_batches(lambda b: b.information(cov_factor), self._batches, self._threads)
        return np.sum(parts, axis=0)

    def log_determinant_gradient(self, cov_factor: Floats) -> Floats:
        """Return the derivatives of ½ log|H| in the entries of Λ."""
        parts = map_batches(
            lambda b: b.log_determinant_gradient(cov_factor), self._batches, self._threads
        )
        return np.sum(parts, axis=0)


class _WorkingBatch:
    def __init__(self, batch: Batch, x: Floats, basis: Floats | None) -> None:
        self._model, self._pattern = model, pattern = batch.model, batch.pattern
        self._effects = np.ascontiguousarray(batch.rows.effects)
        integrand, mode = batch.mode_at(x)
        point = mode.point if mode else integrand.at(np.zeros(pattern.size))
        # Under heavy tails an outlier has a negative curvature. It counts as no information.
        # Under heavy tails an outlier has a negative curvature. It counts as no information.
        self._weights = np.maximum(point.curvature, 0)
        # The terms are given, so the family plays no part.
        linear = replace(model, family=Family(Logit(), 0.0, 1), n_scale=0, blocks=())

        def rows_of(part: slice) -> tuple[Conditional, Floats]:
            given = integrand.conditional(point, part)
            (terms := given.terms.copy())[SECOND] *= self._weights[part] > 0
            given = Conditional(linear, given.rows, x, given.bounds, given.inv_scale, terms)
            return given, given.rows.effects

        self._conditional, self._cross = joint_information(linear, pattern, rows_of, basis)

    def information(self, cov_factor: Floats) -> Floats:
        model, pattern, cross = self._model, self._pattern, self._cross
        loadings = cov_factor.T @ self._effects
        solver = solver_for(pattern, loadings, self._weights)
        entries = [
            (self._columns(row), self._columns(column), cov_factor[row, column])
            for row, column in zip(*model.cov_entries, strict=True)
        ]
        scaled = np.zeros_like(cross)  # G′Λ
        for row, column, value in entries:
            scaled[:, column] += value * cross[:, row]
        solved = np.array([solver.solve(line) for line in scaled])  # B′
        fitted = (self._weights * pattern.times(loadings, line) for line in solved)
        rest = cross - [pattern.transposed_times(self._effects, line) for line in fitted]  # R′
        halves = np.array([rest[:, row] @ solved[:, column].T for row, column, _ in entries])
        matrix = self._conditional - scaled @ solved.T
        return np.concatenate([matrix[None], -halves - halves.transpose(0, 2, 1)])

    def log_determinant_gradient(self, cov_factor: Floats) -> Floats:
        loadings = cov_factor.T @ self._effects
        projected = solver_for(self._pattern, loadings, self._weights).inverse_rows(loadings)
        return (self._effects * self._weights @ projected.T)[self._model.cov_entries]

    def _columns(self, effect: int) -> slice:
        """Return the entries of b that hold one effect of every group."""
        f, own = next(pair for pair in enumerate(self._model.effects_of) if effect in pair[1])
        span = self._pattern.span[f]
        return slice(span.start + own.index(effect), span.stop, len(own))
