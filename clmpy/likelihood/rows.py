"""The numbers that a model is fitted to."""

from dataclasses import dataclass, fields, replace

import numpy as np

from clmpy.numerics.arrays import Codes, Floats, Indices


@dataclass(frozen=True)
class Rows:
    """A batch of n rows. Designs hold one predictor to a line, so each is contiguous."""

    level: Codes  # (n,) the response level, from 0
    weights: Floats  # (n,)
    nominal: Floats  # (1 + r, n): ones for the thresholds themselves, then the nominal columns
    location: Floats  # (p, n)
    scale: Floats  # (s, n)
    offset: Floats | None
    scale_offset: Floats | None
    effects: Floats  # (Q, n): what each random effect multiplies
    groups: Codes  # (F, n): the row's group under each grouping factor
    cluster: Codes | None = None  # (n,), for a clustered covariance
    # (F, n): how many times the row's group counts within the groups around it. A problem is stated
    # with `weights` within the innermost groups, and scaled with the overall ones.
    group_weights: Floats | None = None

    def __len__(self) -> int:
        return self.weights.size

    def weighted(self) -> "Rows":
        """Leave out the rows that have no weight."""
        return self if self.weights.all() else self.take(np.flatnonzero(self.weights))

    def with_overall_weights(self) -> "Rows":
        """Multiply the rows' weights by those of their groups."""
        if self.group_weights is None:
            return self
        return replace(self, weights=self.weights * self.group_weights.prod(axis=0))

    def without_group_weights(self) -> "Rows":
        """Undo `with_overall_weights`, and count each group once."""
        if self.group_weights is None:
            return self
        weights = self.weights / self.group_weights.prod(axis=0)
        return replace(self, weights=weights, group_weights=None)

    def take(self, which: slice | Indices) -> "Rows":
        """Select rows: views for a slice, and copies otherwise."""
        if isinstance(which, slice) and which == slice(None):
            return self
        arrays = (getattr(self, field.name) for field in fields(self))
        if isinstance(which, slice):
            return Rows(*(None if a is None else a[..., which] for a in arrays))  # type: ignore[arg-type]
        return Rows(*(None if a is None else a.take(which, axis=-1) for a in arrays))  # type: ignore[arg-type]
