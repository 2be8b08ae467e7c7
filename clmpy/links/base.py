"""The base class of the links."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from clmpy.numerics.arrays import Floats

NO_LIFT = np.empty(0)


@dataclass(frozen=True, eq=False)
class Link(ABC):
    """The distribution F of the latent error.

    Attributes
    ----------
    name : str
        The name that `link=` accepts.
    """

    name: ClassVar[str]

    def cdf(self, t: ArrayLike) -> Floats:
        """Return F(t), accurate far into the lower tail."""
        tail = self._row(t, 0)
        return np.where(np.less(t, 0), tail, 1 - tail)[()]

    def sf(self, t: ArrayLike) -> Floats:
        """Return 1 - F(t), accurate far into the upper tail."""
        tail = self._row(t, 0)
        return np.where(np.less(t, 0), 1 - tail, tail)[()]

    def pdf(self, t: ArrayLike) -> Floats:
        """Return the density F′(t)."""
        return self._row(t, 1)[()]

    def ppf(self, p: ArrayLike) -> Floats:
        """Return the t at which F(t) = p."""
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            return self._quantile(np.asarray(p, dtype=float))[()]

    @property
    @abstractmethod
    def variance(self) -> float:
        """The variance of the distribution, which may be infinite."""

    @property
    @abstractmethod
    def log_concave(self) -> bool:
        """Whether the density is log-concave, so that a location-only likelihood is concave."""

    @abstractmethod
    def tails(self, t: Floats, lift: Floats) -> Floats:
        """Return the tail probability, f, f′/f and f″/f at t of shape (n,), as shape (4, n).

        The tail is F below zero and 1 - F from zero up. Unless `lift` is empty, the tail and f
        are scaled by exp(lift) against underflow. At ±∞ both are zero and the ratios are finite.
        """

    def write_tails(self, t: Floats, lift: Floats, out: Floats) -> None:
        """Write the result of `tails` into `out`."""
        out[:] = self.tails(t, lift)

    @abstractmethod
    def log_pdf(self, t: Floats) -> Floats:
        """Return log f at finite t, also where f underflows."""

    @abstractmethod
    def _quantile(self, p: Floats) -> Floats: ...

    def _row(self, t: ArrayLike, row: int) -> Floats:
        points = np.asarray(t, dtype=float)
        with np.errstate(all="ignore"):
            values = self.tails(points.ravel(), NO_LIFT)[row].reshape(points.shape)
        return np.where(np.isnan(points), np.nan, values)

    def __eq__(self, other: object) -> bool:
        # Tables are cached by link, so compare all attributes, not only dataclass fields.
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(type(self))

    def __str__(self) -> str:
        return self.name
