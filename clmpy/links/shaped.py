"""What the links with a shape parameter share. The shape is estimated unless it is given."""

from abc import abstractmethod
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np

from clmpy.errors import ClmError
from clmpy.links.base import Link
from clmpy.links.tabulated import TabulatedLink


@dataclass(frozen=True)
class ShapedLink(TabulatedLink):
    """A family of links, whose one field is the shape.

    The optimizer moves an unconstrained parameter, `free`, and the shape is a power of it. With the
    power 1 it may be any number. With 2 it has a boundary at 0, and with -2 at infinity, and either
    is then an interior point, where `free` is zero.
    """

    parameter: ClassVar[str]  # the shape's name
    power: ClassVar[int]
    named_members: ClassVar[dict[float, Link]]  # by `free`; a search starts from the first
    bound: ClassVar[float] = 10.0  # on `free`; beyond it the link hardly differs from its limit
    regular_boundary: ClassVar[bool] = False  # a test of it takes an even mixture of chi-squares
    prior_mean: ClassVar[float] = 0.0  # of the shape, or of its log if it has a boundary
    _valid: ClassVar[str]  # what `_allows`, in words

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

    @property
    def has_boundary(self) -> bool:
        """Whether the shape is never negative."""
        return self.power != 1

    def shape_at(self, free: Any) -> Any:
        """Map unconstrained parameters, real or complex, to shapes."""
        return free**self.power

    def free_at(self, shape: float) -> float:
        """Map a shape to the unconstrained parameter."""
        return shape ** (1 / self.power)

    def at(self, free: float) -> Self:
        """Return the member of the family at a value of the unconstrained parameter."""
        with np.errstate(divide="ignore", over="ignore"):
            return type(self)(float(self.shape_at(np.float64(free))))  # type: ignore[call-arg]

    @abstractmethod
    def _allows(self, shape: float) -> bool: ...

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


def scipy_special() -> Any:
    """Import `scipy.special` on use, since it would slow every start."""
    from scipy import special

    return special
