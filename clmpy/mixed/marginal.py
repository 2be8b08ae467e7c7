"""The objective of a mixed model: a sum over batches that share no group."""

from typing import NamedTuple

import numpy as np

from clmpy.errors import ClmError
from clmpy.likelihood import bounds as chain
from clmpy.likelihood.bounds import Slopes
from clmpy.likelihood.conditional import Conditional
from clmpy.likelihood.fixed import BATCH_ROWS
from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.mixed.cholesky import Factor
from clmpy.mixed.grouping import Grouping
from clmpy.mixed.laplace import follow_mode, laplace
from clmpy.mixed.location_block import location_information
from clmpy.mixed.modes import Integrand, Mode, find_mode
from clmpy.mixed.pattern import Pattern
from clmpy.mixed.quadrature import Quadrature
from clmpy.mixed.scoring import approximate_information
from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.indexed import scatter
from clmpy.numerics.objective import Evaluation, add_up, impossible
from clmpy.numerics.threads import even_slices, map_batches

MAX_CROSSED = 15_000  # effects in the dense block
_BLOCK_FROM = 4  # location columns


class GroupEffects(NamedTuple):
    """The conditional distribution of one factor's effects, on the scale of `Rows.effects`."""

    modes: Floats  # (groups, q)
    covariances: Floats  # (groups, q, q), with the parameters held fixed


class Derivatives(NamedTuple):
    """A batch's log-likelihood, with its derivatives row by row."""

    value: float
    slopes: Slopes
    by_loading: Floats


class MarginalLikelihood:
    """The log-likelihood by Laplace's method (one node) or quadrature, with its exact gradient.

    A negative count of nodes means the rule that is not adaptive. An instance remembers its last
    modes, so one thread at a time may call it.
    """

    exact_information = False

    def __init__(
        self, model: Model, rows: Rows, grouping: Grouping, nodes: int, threads: int | None = None
    ) -> None:
        self.model, self.threads, self._nodes = model, threads, nodes
        self.size = float(rows.weights.sum())
        grid = abs(nodes) ** model.n_effects
        slices = even_slices(len(rows), max(BATCH_ROWS * 10 // max(grid, 10), 100))
        self.batches = map_batches(
            lambda part: Batch(model, rows.take(part), grouping, nodes),
            grouping.batches(rows.groups, len(slices)),
            threads,
        )

    def __call__(self, x: Floats, information: bool = False) -> Evaluation:
        """Evaluate at `x`. The information is only a likeness."""
        parts = map_batches(lambda b: b.evaluate(x, information), self.batches, self.threads)
        total = add_up(parts)
        if total.information is not None:
            # The likeness vanishes with a variance; near zero, the curvature is slope / distance.
            random = np.arange(x.size)[self.model.layout.random]
            pivots = random[np.equal(*self.model.factor_entries)]
            pull = -total.gradient[pivots] * x[pivots] / (x[pivots] ** 2 + 1e-12)
            total.information[pivots, pivots] += np.maximum(pull, 0)
        return total

    def known_block(self, x: Floats) -> tuple[slice, Floats] | None:
        """Give a diagonal block of the exact information, where that beats differencing."""
        if self._nodes != 1 or self.model.n_location < _BLOCK_FROM:
            return None

        def share(batch: Batch) -> Floats | None:
            integrand, mode = batch.settle(x)
            return location_information(integrand, mode) if mode else None

        parts = [p for p in map_batches(share, self.batches, self.threads) if p is not None]
        complete = len(parts) == len(self.batches)
        return (self.model.layout.location, np.sum(parts, axis=0)) if complete else None

    def group_effects(self, x: Floats, n_groups: list[int]) -> list[GroupEffects]:
        """Give each factor's conditional modes; a group without rows keeps its prior."""
        result, root = [], self.model.factor(x)
        parts = map_batches(lambda batch: batch.posterior(x), self.batches, self.threads)
        for f, effects in enumerate(self.model.effects_of):
            q = len(effects)
            modes, spreads = np.zeros((n_groups[f], q)), np.tile(np.eye(q), (n_groups[f], 1, 1))
            below, column = np.tril_indices(q)
            for batch, (b, inverse) in zip(self.batches, parts, strict=True):
                members, span = batch.pattern.members[f], batch.pattern.span[f]
                modes[members] = b[span].reshape(-1, q)
                slots = batch.pattern.diagonal[span].reshape(-1, q)[:, column] + (below - column)
                spreads[members[:, None], below, column] = inverse[slots]
                spreads[members[:, None], column, below] = inverse[slots]
            own = root[np.ix_(effects, effects)]
            result.append(GroupEffects(modes @ own.T, own @ spreads @ own.T))
        return result

    def scores(self, x: Floats, factor: int, cluster_of_group: Codes) -> Floats:
        """Give the gradient of each cluster, a union of groups of the outermost factor."""
        n_clusters = int(cluster_of_group.max()) + 1
        result = np.zeros((n_clusters, self.model.size))
        for batch in self.batches:
            found, cluster = (
                batch.derivatives(*batch.settle(x)),
                cluster_of_group[batch.rows.groups[factor]],
            )
            result += batch.gradient_by_unit(found, cluster, n_clusters)
        return result


class Batch:
    """Whole groups of rows, with the last mode found for them."""

    def __init__(self, model: Model, rows: Rows, grouping: Grouping, nodes: int) -> None:
        self.model, self.rows, self._adaptive = model, rows, nodes > 0
        widths = [len(effects) for effects in model.effects_of]
        crossed = sum(np.unique(rows.groups[f]).size * widths[f] for f in grouping.crossed)
        if crossed > MAX_CROSSED:
            raise ClmError(
                f"Apart from the largest grouping factor, the crossed factors have {crossed:,} "
                f"random effects, which would need {3 * 8e-9 * crossed**2:,.0f} GB; the limit is "
                f"{MAX_CROSSED:,}. Drop a random slope or a factor, or fit fewer groups."
            )
        self.pattern = Pattern(rows.groups, model.effects_of, grouping)
        chain_widths = [widths[f] for f in grouping.chain]
        self._rule = None if nodes == 1 else Quadrature(self.pattern, chain_widths, abs(nodes))
        self._x: Floats | float = np.inf
        self._b = np.zeros(self.pattern.size)
        self._factor: Factor | None = None

    def settle(self, x: Floats) -> tuple[Integrand, Mode | None]:
        """Find the mode at `x`."""
        integrand = Integrand.of(self.model, self.rows, self.pattern, x)
        return integrand, self.mode_of(integrand)

    def mode_of(self, integrand: Integrand) -> Mode | None:
        """Find the mode, starting from the last one."""
        near = bool(np.abs(integrand.x - self._x).max() < 1e-3)
        if mode := find_mode(integrand, self._b, self._factor, near):
            self._x, self._b, self._factor = integrand.x, mode.point.b + mode.step, mode.factor
        return mode

    def gradient_by_unit(self, found: Derivatives, unit: Codes, n_units: int) -> Floats:
        """Sum the gradient within units, each of which holds whole groups."""
        model, rows, (row, column) = self.model, self.rows, self.model.factor_entries
        result = chain.gradient_by_group(model, rows, found.slopes, unit, n_units, rows.nominal[0])
        by_entry = rows.effects[row] * found.by_loading[column]
        scatter(unit, by_entry, rows.nominal[0], result[:, model.layout.random])
        return result

    def derivatives(self, integrand: Integrand, mode: Mode | None) -> Derivatives:
        """Integrate, about the mode if the rule is adaptive."""
        if self._rule and not self._adaptive:
            return Derivatives(*self._rule.integrate(integrand, None)[:3])
        assert mode is not None
        point = mode.point
        rows = Conditional(
            self.model, self.rows, integrand.x, point.bounds, integrand.precision, point.terms
        )
        rule = self._rule
        held = rule.integrate(integrand, mode) if rule else laplace(integrand, mode, rows)
        return Derivatives(*follow_mode(integrand, mode, rows, held))

    def evaluate(self, x: Floats, information: bool) -> Evaluation:
        """Give the batch's share of the objective."""
        model, rows = self.model, self.rows
        if self._adaptive or information:
            integrand, mode = self.settle(x)
            if mode is None:
                return impossible(x)
        else:
            integrand, mode = Integrand.of(model, rows, self.pattern, x), None
        value, slopes, by_loading = self.derivatives(integrand, mode)
        gradient = chain.gradient(model, rows, slopes)
        gradient[model.layout.random] = (rows.effects @ by_loading.T)[model.factor_entries]
        likeness = approximate_information(integrand, mode) if information and mode else None
        return Evaluation(x, value, gradient, likeness)

    def posterior(self, x: Floats) -> tuple[Floats, Floats]:
        """Give the mode of b and the stored entries of H⁻¹."""
        _, mode = self.settle(x)
        if mode is None:  # deep in a tail, as after a runaway: follow it out from the origin
            for share in np.geomspace(1e-4, 1, 100):
                _, mode = self.settle(share * x)
        if mode is None:
            return np.full(self.pattern.size, np.nan), np.full(self.pattern.n_stored, np.nan)
        return self._b, mode.factor.inverse()
