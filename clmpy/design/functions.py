"""The functions that a formula can call without importing them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import patsy

from clmpy.design.columns import Factor, as_factor, plain, read_column
from clmpy.design.limits import check_width
from clmpy.errors import ClmError, quote
from clmpy.numerics.arrays import Floats


class Portable:
    """A contrast as its class and attributes, since patsy's objects refuse to pickle."""

    def __init__(self, contrast: Any) -> None:
        self._kind, self._state = type(contrast), dict(vars(contrast))

    @classmethod
    def if_needed(cls, value: Any) -> Any:
        """Wrap one of patsy's contrasts, and leave anything else as it is."""
        return cls(value) if type(value).__module__ == "patsy.contrasts" else value

    def restored(self) -> Any:
        """Give the contrast back."""
        contrast = object.__new__(self._kind)
        vars(contrast).update(self._state)
        return contrast


def categorical(data: Any, contrast: Any = None, levels: Sequence[Any] | None = None) -> Factor:
    """``C(x, contrast, levels)``: treat values as levels."""
    factor = data if isinstance(data, Factor) else as_factor(read_column("C()", data))
    if levels is not None:
        factor, unlisted = factor.matched([plain(level) for level in levels])
        if unlisted:
            raise ClmError(f"levels= leaves out {quote(unlisted)}")
        factor = replace(factor, ordered=True)
    return replace(factor, declared=True, contrast=Portable.if_needed(contrast))


def logarithm(x: Any, base: Any = None) -> Any:
    """``log(x, base)``. NumPy would take a second argument for a place to write to."""
    return np.log(x) if base is None else np.log(x) / np.log(base)


class OrthogonalPolynomial:
    """``poly(x, degree)``: polynomials that are orthonormal over the rows of the fit."""

    def memorize_chunk(self, x: Any, degree: int = 1) -> None:
        """Learn the three-term recurrence."""
        x = np.asarray(x, dtype=float)
        if not isinstance(degree, int | np.integer) or not 1 <= degree < np.unique(x).size:
            raise ClmError("the degree must be from 1 to below the number of distinct values")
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
            _check_basis(args, kwargs)
            transform.memorize_chunk(*args, **kwargs)
            transform.memorize_finish()
            self._state = vars(transform)
        vars(transform).update(self._state)
        try:
            return transform.transform(*args, **kwargs)
        except NotImplementedError:  # how patsy's bs() declines to extrapolate
            raise ClmError(
                "some values are outside the range of the fit. Widen it with lower_bound= and "
                "upper_bound=, or use cr(), which continues in a straight line"
            ) from None


def _check_basis(args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Refuse a huge spline or polynomial. A tensor product multiplies its parts' widths."""
    sizes = [*args[1:2], kwargs.get("df"), kwargs.get("degree")]
    width = max((int(size) for size in sizes if isinstance(size, Integral)), default=1)
    parts = [np.shape(part) for part in args if np.ndim(part)]
    if parts:
        width *= math.prod(shape[1] for shape in parts if shape[1:])
        check_width("it", width, parts[0][0], "Ask for fewer")


def identity(x: Any) -> Any:
    """``I(x)``: shield arithmetic from the formula's operators."""
    return x


_FROM_NUMPY = ("abs", "cos", "exp", "expm1", "log10", "log1p", "log2", "sin", "sqrt")
_FROM_PATSY = (
    *("bs", "cc", "center", "cr", "scale", "standardize", "te"),
    *("ContrastMatrix", "Diff", "Helmert", "Poly", "Sum", "Treatment"),
)
FUNCTIONS: dict[str, Any] = {
    **{name: getattr(np, name) for name in _FROM_NUMPY},
    **{name: getattr(patsy, name) for name in _FROM_PATSY},
    **dict.fromkeys(["C", "factor", "as.factor", "ordered"], categorical),
    "I": identity,
    "log": logarithm,
    "poly": patsy.stateful_transform(OrthogonalPolynomial),
}
FALLBACKS: dict[str, Any] = {"np": np, "pd": pd, "pi": np.pi, "TRUE": True, "FALSE": False}
INSTEAD_OF_R = {
    "as.numeric": "pd.to_numeric(x)",
    "c": "[1, 2, 3]",
    "contr.helmert": "C(x, Helmert)",
    "contr.poly": "C(x, Poly)",
    "contr.sum": "C(x, Sum)",
    "cut": "pd.cut(x, [0, 10, 20])",
    "ifelse": "np.where(test, yes, no)",
    "ns": "cr(x, df=3, constraints='center')",
    "relevel": "C(x, Treatment('level'))",
}
