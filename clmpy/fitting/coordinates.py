"""The optimiser's coordinates, and the map from them to the parameters that are reported.

Inside, columns are orthonormal and aliased ones are gone. A reported vector has the layout of the
full model in the caller's units; the places of Λ hold sds (diagonal) and correlations.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from clmpy.errors import ClmError
from clmpy.fitting.whitening import Whitening, whiten
from clmpy.likelihood.family import free_at_guessing, guessing_at
from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats, Mask
from clmpy.numerics.unlocked import cached_property

_IMAGINARY_STEP = 1e-30
_LARGEST_EXPONENT = 250


class CollinearEffectsError(ClmError):
    """A random term's columns are linearly dependent. `effect` is the first that adds nothing."""

    def __init__(self, effect: int) -> None:
        super().__init__(effect)
        self.effect = effect


@dataclass(frozen=True)
class Coordinates:
    """A change of coordinates that leaves the likelihood as it is."""

    full: Model
    mean: Whitening  # of the nominal and location columns together
    spread: Whitening  # of a line of ones and the scale columns
    log_unit: float  # taken out of the scale offset
    effects: Floats  # white effects = this @ effects

    @classmethod
    def of(cls, full: Model, rows: Rows, threads: int | None) -> "Coordinates":
        """Choose coordinates for rows of positive weight."""

        def whitened(*parts: Floats, constant: bool) -> Whitening:
            return whiten(parts, rows.weights, constant, bool(full.blocks), threads)

        if full.thresholds.shift is None:  # nothing absorbs a shift, so the origin must stay
            nominal = whitened(rows.nominal, constant=True)
            mean = _side_by_side(nominal, whitened(rows.location, constant=False))
        else:
            mean = whitened(rows.nominal, rows.location, constant=True)
        spread, log_unit = whitened(rows.nominal[:1], rows.scale, constant=True), 0.0
        if rows.offset is not None and not spread.identity:  # the offset fixes the latent unit
            uncentred = whitened(rows.scale * spread.kept[1:, None], constant=False)
            spread = _side_by_side(Whitening.none(1), uncentred)
        elif rows.offset is None and rows.scale_offset is not None:
            log_unit = float(np.average(rows.scale_offset, weights=rows.weights))
        effects = np.zeros((full.n_effects, full.n_effects))
        for _, block in full.blocks:
            columns = rows.effects[block]
            white = whitened(columns, constant=bool((columns[0] == 1).all()))
            if not white.kept.all():
                raise CollinearEffectsError(block.start + int(white.kept.argmin()))
            effects[block, block] = white.forward
        return cls(full, mean, spread, log_unit, effects)

    @cached_property
    def model(self) -> Model:
        """The model without its aliased columns."""
        full, kept = self.full, self.mean.kept
        if kept.all() and self.spread.kept.all():
            return full
        return replace(
            full,
            n_nominal=int(kept[: full.n_nominal].sum()),
            n_location=int(kept[full.n_nominal :].sum()),
            n_scale=int(self.spread.kept.sum()) - 1,
        )

    @cached_property
    def aliased(self) -> Mask:
        """The reported parameters that have no estimate."""
        full, mask = self.full, np.zeros(self.full.size, dtype=bool)
        if self.model is not full:
            nominal, location = np.split(~self.mean.kept, [full.n_nominal])
            mask[full.layout.thresholds] = nominal.repeat(full.thresholds.size)
            mask[full.layout.location], mask[full.layout.scale] = location, ~self.spread.kept[1:]
        return mask

    def rows(self, rows: Rows) -> Rows:
        """Bring rows in the caller's units inside."""
        changes: dict[str, Any] = {}
        if not self.mean.identity:
            nominal, coupling, location = self._mean_blocks(self.mean.forward)
            changes["nominal"] = nominal @ rows.nominal
            changes["nominal"][0] = 1
            changes["location"] = location @ rows.location
            for line, weights in zip(changes["location"], coupling, strict=True):
                line += weights @ rows.nominal if weights.size > 1 else weights[0]
        if not self.spread.identity:
            forward = self.spread.forward[1:]
            changes["scale"] = forward[:, 1:] @ rows.scale + forward[:, :1]
        if self.log_unit and rows.scale_offset is not None:
            changes["scale_offset"] = rows.scale_offset - self.log_unit
        if len(rows.effects):
            changes["effects"] = self.effects @ rows.effects
        return replace(rows, **changes) if changes else rows

    def estimable(self, rows: Rows) -> Mask:
        """Mark the rows whose prediction does not depend on an aliased parameter."""
        result = np.ones(len(rows), dtype=bool)
        for white, parts in [
            (self.mean, (rows.nominal, rows.location)),
            (self.spread, (rows.nominal[:1], rows.scale)),
        ]:
            if not white.kept.all():
                columns = np.concatenate(parts)
                relation = white.backward[:, ~white.kept].T @ white.forward
                size = np.abs(relation) @ np.abs(columns) + np.abs(columns[~white.kept])
                size += np.linalg.norm(white.backward[:, ~white.kept], axis=0)[:, None]
                result &= (np.abs(relation @ columns - columns[~white.kept]) <= 1e-6 * size).all(0)
        return result

    def unit(self, x: Floats) -> Floats:
        """Give the caller's latent units per unit inside, with a last axis of length one.

        It is NaN where it, or its square, would be beyond floating point.
        """
        centring = x[..., self.model.layout.scale] @ self.spread.forward[1:, :1]
        exponent = self.log_unit - centring
        return np.exp(np.where(np.abs(exponent.real) < _LARGEST_EXPONENT, exponent, np.nan))

    def covariance_root(self, x: Floats) -> Floats:
        """Give a square root of the random effects' covariance, in the caller's units."""
        return self.effects.T @ self.model.factor(x) * self.unit(x)[..., None]

    def report(self, x: Floats) -> Floats:
        """Map a vector inside, or a stack of them, real or complex. Aliased places get zero."""
        inner, outer, model = self.model.layout, self.full.layout, self.model
        if self.mean.identity and self.spread.identity and not self.log_unit:
            result = x.copy()
        else:
            result = np.empty((*x.shape[:-1], self.full.size), dtype=x.dtype)
            unit = self.unit(x)
            table, slopes = self._mix(x, model, *self._mean_blocks(self.mean.forward))
            result[..., outer.thresholds], result[..., outer.location] = table * unit, slopes * unit
            result[..., outer.scale] = x[..., inner.scale] @ self.spread.forward[1:, 1:]
        with np.errstate(all="ignore"):  # on a boundary, df is infinite and a correlation void
            if model.family.shaped:
                shape = model.family.shaped.shape_at(x[..., inner.family.start])
                result[..., outer.family.start] = shape
            if model.family.guessing is None:
                result[..., outer.family.stop - 1] = guessing_at(x[..., inner.family.stop - 1])
            if model.blocks:
                root, (row, column) = self.covariance_root(x), model.factor_entries
                sd = np.sqrt((root * root).sum(axis=-1))
                unit_rows = root / sd[..., None]
                correlation = (unit_rows[..., row, :] * unit_rows[..., column, :]).sum(axis=-1)
                result[..., outer.random] = np.where(row == column, sd[..., row], correlation)
        return result

    def push(
        self, x: Floats, directions: Floats, function: Callable[[Any], Any] | None = None
    ) -> Floats:
        """Differentiate `report`, or a function like it, along each column, onto a last axis.

        A complex step is exact to rounding, so each map is written once.
        """
        moved = (function or self.report)(x + (_IMAGINARY_STEP * 1j) * directions.T)
        return np.moveaxis(moved.imag, 0, -1) / _IMAGINARY_STEP

    def inside(self, reported: Floats) -> Floats:
        """Invert `report`."""
        inner, outer, family = self.model.layout, self.full.layout, self.model.family
        x = np.empty(self.model.size)
        x[inner.scale] = self.spread.backward[1:, 1:] @ reported[outer.scale]
        unit = self.unit(x)
        blocks = self._mean_blocks(self.mean.backward, transposed=True)
        table, slopes = self._mix(reported, self.full, *blocks)
        x[inner.thresholds], x[inner.location] = table / unit, slopes / unit
        if family.shaped:
            x[inner.family.start] = family.shaped.free_at(reported[outer.family.start])
        if family.guessing is None:
            rate = reported[outer.family.stop - 1]
            x[inner.family.stop - 1] = free_at_guessing(rate)
        if self.model.blocks:
            lower = self.full.factor(reported)
            sd, below = lower.diagonal() / unit, np.tril(lower, -1)
            white = np.linalg.solve(self.effects.T, np.diag(sd))
            identity = np.eye(sd.size)
            covariance = white @ (below + below.T + identity) @ white.T
            root = np.linalg.cholesky(covariance + 1e-12 * (1 + covariance.max()) * identity)
            x[inner.random] = root[self.model.factor_entries]
        return x

    def _mean_blocks(self, matrix: Floats, transposed: bool = False) -> tuple[Floats, ...]:
        """Split into the nominal block, the one that ties location to it, and location's."""
        inner, outer = self.model.n_nominal, self.full.n_nominal
        if transposed:
            matrix, inner, outer = matrix.T, outer, inner
        return matrix[:inner, :outer], matrix[inner:, :outer], matrix[inner:, outer:]

    @staticmethod
    def _mix(x: Floats, model: Model, *blocks: Floats) -> tuple[Floats, Floats]:
        """Rewrite thresholds and slopes for other columns; thresholds absorb what slopes shed."""
        nominal, coupling, location = blocks
        stack, slopes = x.shape[:-1], x[..., model.layout.location]
        table = x[..., model.layout.thresholds].reshape(*stack, len(nominal), model.thresholds.size)
        table = nominal.T @ table
        if (shift := model.thresholds.shift) is not None:
            table -= (slopes @ coupling)[..., None] * shift
        return table.reshape(*stack, table.shape[-2] * table.shape[-1]), slopes @ location


def _side_by_side(first: Whitening, second: Whitening) -> Whitening:
    return Whitening(
        block_diag(first.forward, second.forward),
        block_diag(first.backward, second.backward),
        np.concatenate([first.kept, second.kept]),
        first.identity and second.identity,
    )
