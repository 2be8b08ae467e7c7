"""Links that are written as NumPy formulas, and need no kernel of their own.

Their tail areas may cost a hundred nanoseconds each, so long arrays take them from a table. From
the nearest entry, the density is integrated by Hermite's two-point rule, which uses it and two of
its derivatives at each end. The row kernel needs those anyway.
"""

import functools
from abc import abstractmethod

import numpy as np

from clmpy.links.base import NO_LIFT, Link
from clmpy.numerics.arrays import Floats
from clmpy.numerics.compiled import MATRIX, OUT_MATRIX, VECTOR, kernel

_PER_UNIT, _SIDE = 64, 640
# The lower side first. It starts just below zero, where the tail is still F.
_GRID = np.concatenate([-np.arange(_SIDE) / _PER_UNIT - 1e-300, np.arange(_SIDE) / _PER_UNIT])


class TabulatedLink(Link):
    """A link from its log-density, two derivatives of that, its tail area and its quantile."""

    def tails(self, t: Floats, lift: Floats) -> Floats:
        """See `Link.tails`."""
        if t.size <= _GRID.size or lift.size:
            return self._direct(t, lift)
        rows = np.empty((4, t.size))
        rows[1], (rows[2], rows[3]) = np.exp(self.log_pdf(t)), self._log_pdf_derivatives(t)
        rows[3] += rows[2] * rows[2]
        _fill_tails(t, _table(self), rows)
        if (rest := np.flatnonzero(np.isnan(rows[0]))).size:
            rows[:, rest] = self._direct(t[rest], lift)
        return rows

    def _direct(self, t: Floats, lift: Floats) -> Floats:
        out, finite = np.zeros((4, t.size)), np.flatnonzero(np.isfinite(t))
        t, raised = t[finite], lift[finite] if lift.size else 0.0
        log_pdf, (slope, curvature) = self.log_pdf(t), self._log_pdf_derivatives(t)
        tail, density = self._tail(t), np.exp(log_pdf + raised)
        if (far := tail < 1e-290).any():  # two terms of the expansion of tail / density
            ratio = 1 / np.abs(slope - curvature / slope)
            tail = np.where(far, density * ratio, tail * np.exp(raised))
        elif lift.size:
            tail = tail * np.exp(raised)
        rows = np.array([tail, density, slope, slope * slope + curvature])
        rows[2:, density == 0] = 0
        rows[0, np.isnan(tail) & (density == 0)] = 0
        out[:, finite] = rows
        return out

    @abstractmethod
    def _tail(self, t: Floats) -> Floats:
        """Return F below zero, and 1 - F from zero up."""

    @abstractmethod
    def _log_pdf_derivatives(self, t: Floats) -> tuple[Floats, Floats]:
        """Return the first and the second."""


@functools.lru_cache(maxsize=16)
def _table(link: TabulatedLink) -> Floats:
    return link.tails(_GRID, NO_LIFT)


@kernel(VECTOR, MATRIX, OUT_MATRIX)
def _fill_tails(t: Floats, table: Floats, rows: Floats) -> None:
    """Fill in the first of the four rows of `Link.tails`; NaN where the table cannot serve."""
    for i in range(t.size):
        rows[0, i] = np.nan
        if np.isinf(t[i]):
            rows[0, i] = rows[1, i] = rows[2, i] = rows[3, i] = 0
        elif abs(t[i]) * _PER_UNIT < _SIDE - 1:
            steps = int(abs(t[i]) * _PER_UNIT + 0.5)
            k, side = (steps, -1.0) if t[i] < 0 else (steps + _SIDE, 1.0)
            h = t[i] - side * steps / _PER_UNIT
            f0, f1 = table[1, k], rows[1, i]
            if f0 > 1e-200 and h * h * (table[2, k] ** 2 + abs(table[3, k])) < 0.004:
                slopes = f0 * table[2, k] - f1 * rows[2, i]
                curvatures = f0 * table[3, k] + f1 * rows[3, i]
                rows[0, i] = table[0, k] - side * h * (
                    (f0 + f1) / 2 + h * (slopes + h * curvatures / 12) / 10
                )
