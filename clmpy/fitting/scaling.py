"""Scaling: the map between the optimizer's internal parameters and those that are reported.

Internally, columns are orthonormal and aliased ones are gone. A reported vector has the layout of
the full model in the caller's units; the places of Λ hold sds (diagonal) and correlations.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from clmpy.errors import ClmError
from clmpy.fitting.data import Columns, Data
from clmpy.likelihood.model import Model
from clmpy.likelihood.parameters import ParameterBlock
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats, Mask
from clmpy.numerics.unlocked import cached_property
from clmpy.numerics.whitening import Whitening

_IMAGINARY_STEP = 1e-30  # of the complex-step derivative, which has no cancellation
_LARGEST_EXPONENT = 250  # of the latent unit, so that a variance in that unit stays finite


class CollinearEffectsError(ClmError):
    """A random term's columns are linearly dependent. `effect` is the first that adds nothing."""

    def __init__(self, effect: int) -> None:
        super().__init__(effect)
        self.effect = effect


@dataclass(frozen=True)
class Scaling:
    """A change of variables that leaves the likelihood as it is."""

    full: Model
    mean: Whitening  # of the nominal and location columns together
    spread: Whitening  # of a line of ones and the scale columns
    log_unit: float  # taken out of the scale offset
    effects: Floats  # whitened random-effect columns = this @ columns

    @classmethod
    def of(cls, full: Model, data: Data, total: float) -> "Scaling":
        """Choose the scaling for rows whose weights are positive, and sum to `total`."""
        template = data.template
        # Newton's method on a concave likelihood ignores units. BFGS and multi-start do not.
        units_matter = bool(full.blocks) or not full.family.unimodal

        def whitened(columns: Columns, constant: bool, always: bool = units_matter) -> Whitening:
            return data.whiten(columns, total, constant, always)

        if full.thresholds.shift is None:  # nothing absorbs a shift, so the origin must stay
            nominal = whitened(lambda rows: [rows.nominal], True)
            mean = _side_by_side(nominal, whitened(lambda rows: [rows.location], False))
        else:
            mean = whitened(lambda rows: [rows.nominal, rows.location], True)
        # The bound on scale effects needs standardized columns, even if they are well scaled.
        spread, log_unit = whitened(lambda rows: [rows.nominal[:1], rows.scale], True, True), 0.0
        if template.offset is not None and not spread.identity:  # the offset fixes the latent unit
            kept = spread.kept[1:, None]
            uncentred = whitened(lambda rows: [rows.scale * kept], False, True)
            spread = _side_by_side(Whitening.none(1), uncentred)
        elif template.offset is None and template.scale_offset is not None:
            log_unit = float(data.sum(lambda rows: rows.weights @ rows.scale_offset) / total)
        effects = np.zeros((full.n_effects, full.n_effects))
        for _, block in full.blocks:
            intercept = all(data.map(partial(_is_intercept, block.start)))
            if intercept and block.stop == block.start + 1:
                effects[block, block] = 1
                continue
            white = whitened(partial(_effects, block), intercept)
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

    def scale_rows(self, rows: Rows) -> Rows:
        """Bring rows in the caller's units to the internal columns."""
        changes: dict[str, Any] = {}
        if not self.mean.identity:
            nominal, coupling, location = self._mean_blocks(self.mean.forward)
            if len(rows.nominal) > 1:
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
        if not np.array_equal(self.effects, np.eye(len(rows.effects))):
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
        """Return the caller's latent units per internal unit, with a last axis of length one.

        It is NaN where it, or its square, would be beyond floating point.
        """
        centring = x[..., self.model.layout.scale] @ self.spread.forward[1:, :1]
        exponent = self.log_unit - centring
        return np.exp(np.where(np.abs(exponent.real) < _LARGEST_EXPONENT, exponent, np.nan))

    def covariance_root(self, x: Floats) -> Floats:
        """Return a square root of the random effects' covariance, in the caller's units."""
        return self.effects.T @ self.model.cov_factor(x) * self.unit(x)[..., None]

    def to_reported(self, x: Floats) -> Floats:
        """Map an internal vector, or a stack of them, real or complex. Aliased places get zero."""
        inner, outer, model = self.model.layout, self.full.layout, self.model
        if self.mean.identity and self.spread.identity and not self.log_unit:
            result = x.copy()
        else:
            result = np.empty((*x.shape[:-1], self.full.size), dtype=x.dtype)
            unit = self.unit(x)
            table, slopes = self._mix(x, model, *self._mean_blocks(self.mean.forward))
            result[..., outer.thresholds], result[..., outer.location] = table * unit, slopes * unit
            result[..., outer.scale] = x[..., inner.scale] @ self.spread.forward[1:, 1:]
        with np.errstate(all="ignore"):  # on a boundary, df is infinite and a correlation undefined
            for block, place in self._transformed:
                result[..., place] = block.to_reported(x[..., block.at.start])
            if model.blocks:
                root, (row, column) = self.covariance_root(x), model.cov_entries
                sd = np.sqrt((root * root).sum(axis=-1))
                unit_rows = root / sd[..., None]
                correlation = (unit_rows[..., row, :] * unit_rows[..., column, :]).sum(axis=-1)
                result[..., outer.random] = np.where(row == column, sd[..., row], correlation)
        return result

    def jvp(
        self, x: Floats, directions: Floats, function: Callable[[Any], Any] | None = None
    ) -> Floats:
        """Differentiate `to_reported`, or a function like it, along each column, onto a last axis.

        The complex-step derivative (Squire and Trapp 1998) is exact to rounding, so each map is
        written once.
        """
        moved = (function or self.to_reported)(x + (_IMAGINARY_STEP * 1j) * directions.T)
        return np.moveaxis(moved.imag, 0, -1) / _IMAGINARY_STEP

    def to_internal(self, reported: Floats) -> Floats:
        """Invert `to_reported`."""
        inner, outer = self.model.layout, self.full.layout
        x = np.empty(self.model.size)
        x[inner.scale] = self.spread.backward[1:, 1:] @ reported[outer.scale]
        unit = self.unit(x)
        blocks = self._mean_blocks(self.mean.backward, transposed=True)
        table, slopes = self._mix(reported, self.full, *blocks)
        x[inner.thresholds], x[inner.location] = table / unit, slopes / unit
        for block, place in self._transformed:
            x[block.at] = block.to_internal(reported[place])
        if self.model.blocks:
            lower = self.full.cov_factor(reported)
            sd, below = lower.diagonal() / unit, np.tril(lower, -1)
            white = np.linalg.solve(self.effects.T, np.diag(sd))
            identity = np.eye(sd.size)
            covariance = white @ (below + below.T + identity) @ white.T
            root = np.linalg.cholesky(covariance + 1e-12 * (1 + covariance.max()) * identity)
            x[inner.random] = root[self.model.cov_entries]
        return x

    @cached_property
    def _transformed(self) -> list[tuple[ParameterBlock, int]]:
        """The lone parameters that have a transform of their own, with their reported places."""
        offset = self.full.size - self.model.size  # aliased columns all come before them
        return [(block, block.at.start + offset) for block in self.model.parameters if block.name]

    def _mean_blocks(self, matrix: Floats, transposed: bool = False) -> tuple[Floats, ...]:
        """Split into the nominal block, the one that ties location to it, and location's."""
        inner, outer = self.model.n_nominal, self.full.n_nominal
        if transposed:
            matrix, inner, outer = matrix.T, outer, inner
        return matrix[:inner, :outer], matrix[inner:, :outer], matrix[inner:, outer:]

    @staticmethod
    def _mix(x: Floats, model: Model, *blocks: Floats) -> tuple[Floats, Floats]:
        """Rewrite thresholds and slopes for other columns; the thresholds absorb any shift."""
        nominal, coupling, location = blocks
        stack, slopes = x.shape[:-1], x[..., model.layout.location]
        table = x[..., model.layout.thresholds].reshape(*stack, len(nominal), model.thresholds.size)
        table = nominal.T @ table
        if (shift := model.thresholds.shift) is not None:
            table -= (slopes @ coupling)[..., None] * shift
        return table.reshape(*stack, table.shape[-2] * table.shape[-1]), slopes @ location


def _is_intercept(effect: int, rows: Rows) -> bool:
    return bool((rows.effects[effect] == 1).all())


def _effects(block: slice, rows: Rows) -> list[Floats]:
    return [rows.effects[block]]


def _side_by_side(first: Whitening, second: Whitening) -> Whitening:
    return Whitening(
        block_diag(first.forward, second.forward),
        block_diag(first.backward, second.backward),
        np.concatenate([first.kept, second.kept]),
        first.identity and second.identity,
    )
