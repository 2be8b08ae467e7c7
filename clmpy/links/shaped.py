"""What the links with a shape parameter share. The shape is estimated unless it is given."""

import functools
from abc import abstractmethod
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np

from clmpy.errors import ClmError
from clmpy.links.base import NO_LIFT, Link
from clmpy.links.tabulated import GRID, fill_tails
from clmpy.numerics.arrays import Floats


@dataclass(frozen=True)
class ShapedLink(Link):
    """A family of links. The optimiser moves a free number, and the shape is a function of it.

    A shape with a boundary depends on the free number's square, so the boundary is an ordinary
    point at zero.
    """

    parameter: ClassVar[str]
    has_boundary: ClassVar[bool]
    regular_boundary: ClassVar[bool] = False  # a test of it takes an even mixture of chi-squares
    named_members: ClassVar[dict[float, Link]]  # by free number
    _valid: ClassVar[str]

    def __post_init__(self) -> None:
        shape = self.shape
        if shape is not None and not (isinstance(shape, Real) and self._allows(float(shape))):
            raise ClmError(
                f"The {self.name} link's {self.parameter} must be {self._valid}, not {shape!r}."
            )

    @property
    @abstractmethod
    def shape(self) -> float | None:
        """The shape, or None if it is to be estimated."""

    @staticmethod
    @abstractmethod
    def shape_at(free: Any) -> Any:
        """Map free numbers, real or complex, to shapes."""

    @staticmethod
    @abstractmethod
    def free_at(shape: float) -> float:
        """Map a shape to a free number."""

    def at(self, free: float) -> Self:
        """Give the member of the family at a free number."""
        with np.errstate(divide="ignore", over="ignore"):
            return type(self)(float(self.shape_at(np.float64(free))))  # type: ignore[call-arg]

    def tails(self, t: Floats, lift: Floats) -> Floats:
        """See `Link.tails`."""
        if t.size <= GRID.size or lift.size:
            return self._direct(t, lift)
        rows = np.empty((4, t.size))
        rows[1], (rows[2], rows[3]) = np.exp(self.log_pdf(t)), self._log_pdf_derivatives(t)
        rows[3] += rows[2] * rows[2]
        fill_tails(t, _table(self), rows)
        if (rest := np.flatnonzero(np.isnan(rows[0]))).size:
            rows[:, rest] = self._direct(t[rest], lift)
        return rows

    def _direct(self, t: Floats, lift: Floats) -> Floats:
        out, finite = np.zeros((4, t.size)), np.flatnonzero(np.isfinite(t))
        t, raised = t[finite], lift[finite] if lift.size else 0.0
        log_pdf, (slope, bend) = self.log_pdf(t), self._log_pdf_derivatives(t)
        tail, density = self._tail(t), np.exp(log_pdf + raised)
        if (far := tail < 1e-290).any():  # two terms of the expansion of tail / density
            ratio = 1 / np.abs(slope - bend / slope)
            tail = np.where(far, density * ratio, tail * np.exp(raised))
        elif lift.size:
            tail = tail * np.exp(raised)
        rows = np.array([tail, density, slope, slope * slope + bend])
        rows[2:, density == 0] = 0
        rows[0, np.isnan(tail) & (density == 0)] = 0
        out[:, finite] = rows
        return out

    @abstractmethod
    def _allows(self, shape: float) -> bool: ...

    @abstractmethod
    def _tail(self, t: Floats) -> Floats: ...

    @abstractmethod
    def _log_pdf_derivatives(self, t: Floats) -> tuple[Floats, Floats]: ...

    @property
    def _known(self) -> float:
        if self.shape is None:
            raise ClmError(
                f"This {self.name} link has no {self.parameter} yet. Give it one, or take the "
                "fitted link from `fit.link`."
            )
        return self.shape

    def __str__(self) -> str:
        return self.name + ("" if self.shape is None else f" ({self.parameter} {self.shape:.4g})")


@functools.lru_cache(maxsize=16)
def _table(link: ShapedLink) -> Floats:
    return link.tails(GRID, NO_LIFT)


def scipy_special() -> Any:
    """Import `scipy.special` on use, since it would slow every start."""
    from scipy import special

    return special
