"""The functions that a formula can call without importing them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import patsy

from clmpy.design.columns import Factor, as_factor, plain, read_column
from clmpy.errors import ClmError, quote
from clmpy.numerics.arrays import Floats


def categorical(data: Any, contrast: Any = None, levels: Sequence[Any] | None = None) -> Factor:
    """``C(x, contrast, levels)``: treat values as levels."""
    factor = data if isinstance(data, Factor) else as_factor(read_column("C()", data))
    if levels is not None:
        factor, unlisted = factor.matched([plain(level) for level in levels])
        if unlisted:
            raise ClmError(f"levels= leaves out {quote(unlisted)}")
    return replace(factor, declared=True, contrast=contrast)


class OrthogonalPolynomial:
    """``poly(x, degree)``: polynomials that are orthonormal over the rows of the fit."""

    def memorize_chunk(self, x: Any, degree: int = 1) -> None:
        """Learn the three-term recurrence."""
        x = np.asarray(x, dtype=float)
        if not 1 <= degree < np.unique(x).size:
            raise ClmError("the degree must be at least 1, and below the number of distinct values")
        self.centres: list[float] = []
        self.norms = [x.size**0.5]
        before, last = np.zeros(x.size), np.full(x.size, 1 / self.norms[0])
        for _ in range(degree):
            self.centres.append(x @ last**2)
            following = (x - self.centres[-1]) * last - self.norms[-1] * before
            self.norms.append(np.linalg.norm(following))
            before, last = last, following / self.norms[-1]

    def memorize_finish(self) -> None:
        """Do nothing: one chunk holds every row."""

    def transform(self, x: Any, degree: int = 1) -> Floats:
        """Give a column for each degree."""
        x = np.asarray(x, dtype=float)
        columns = [np.zeros(x.size), np.full(x.size, 1 / self.norms[0])]
        for k, centre in enumerate(self.centres):
            columns.append(
                ((x - centre) * columns[-1] - self.norms[k] * columns[-2]) / self.norms[k + 1]
            )
        return np.column_stack(columns[2:])


class Remembered:
    """One use of a stateful transform: it learns from the first call, and then keeps to that.

    Only the transform's attributes are kept, since patsy's objects refuse to pickle.
    """

    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._state: dict[str, Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Transform."""
        transform = self._kind()
        if self._state is None:
            transform.memorize_chunk(*args, **kwargs)
            transform.memorize_finish()
            self._state = vars(transform)
        vars(transform).update(self._state)
        return transform.transform(*args, **kwargs)


def identity(x: Any) -> Any:
    """``I(x)``: shield arithmetic from the formula's operators."""
    return x


_FROM_NUMPY = ("abs", "cos", "exp", "expm1", "log", "log10", "log1p", "log2", "sin", "sqrt")
_FROM_PATSY = (
    *("bs", "cc", "center", "cr", "scale", "standardize", "te"),
    *("ContrastMatrix", "Diff", "Helmert", "Poly", "Sum", "Treatment"),
)
FUNCTIONS: dict[str, Any] = {
    **{name: getattr(np, name) for name in _FROM_NUMPY},
    **{name: getattr(patsy, name) for name in _FROM_PATSY},
    **dict.fromkeys(["C", "factor", "as.factor"], categorical),
    "I": identity,
    "poly": patsy.stateful_transform(OrthogonalPolynomial),
}
FALLBACKS: dict[str, Any] = {"np": np, "pd": pd, "pi": np.pi, "TRUE": True, "FALSE": False}
