"""From terms to the columns of a design matrix. patsy decides how each factor is coded."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import patsy

from clmpy.design.columns import Column, Factor
from clmpy.design.limits import check_width, memory
from clmpy.design.patsy_internals import contrast_matrix, factor_codings
from clmpy.design.terms import Term, Variable
from clmpy.errors import ClmError, quote
from clmpy.numerics.arrays import Floats

MAX_FACTORS = 12  # in one interaction


class Piece(NamedTuple):
    """A product of variables. A factor comes with its (columns, levels) contrasts."""

    term: Term
    parts: tuple[tuple[Variable, Floats | None], ...]
    columns: slice


@dataclass(frozen=True)
class Coding:
    """One design matrix: chosen on the fit's rows, and then applied to any."""

    names: list[str]
    pieces: list[Piece]
    ones: bool  # whether a line of ones comes first
    centres: Mapping[Variable, Floats] = field(default_factory=dict, kw_only=True)
    shift: Floats | None = field(default=None, kw_only=True)  # subtracted from the columns

    def columns_of(self, term: Term) -> list[int]:
        """List a term's columns."""
        spans = (piece.columns for piece in self.pieces if piece.term == term)
        return [column for span in spans for column in range(span.start, span.stop)]

    @property
    def plain_variables(self) -> list[Variable]:
        """The numeric variables that are the matrix's columns as they stand; else none."""
        parts = [part for piece in self.pieces for part in piece.parts]
        plain = len(parts) == len(self.pieces) and all(contrasts is None for _, contrasts in parts)
        return [v for v, _ in parts] if plain and not self.ones and self.shift is None else []

    def matrix(self, values: Mapping[Variable, Column], n: int) -> Floats:
        """Return the (columns, n) design."""
        try:
            return self._filled(np.empty((len(self.names), n)), values)
        except MemoryError:
            raise ClmError(
                f"A design of {len(self.names):,} columns and {n:,} rows needs at least "
                f"{memory(8 * len(self.names) * n)}, which is more than is free. Merge levels, "
                "drop terms or use fewer rows."
            ) from None

    def row(self, values: Mapping[Variable, Floats]) -> Floats:
        """Code one row, in which a factor is a weighted mix of its levels."""
        row = np.ones(len(self.names))
        for piece in self.pieces:
            block = np.ones(1)
            for variable, contrasts in piece.parts:
                value = values[variable]
                block = np.outer(value if contrasts is None else contrasts @ value, block).ravel()
            row[piece.columns] = block
        return row if self.shift is None else row - self.shift

    def centred(
        self, centres: Mapping[Variable, Floats], values: Mapping[Variable, Column]
    ) -> "Coding":
        """Shift the columns to be zero at these centres, with the other variables at their origin.

        Each column moves by a constant. Centring a variable inside a product would instead change
        a model that lacks the product's margins.
        """
        at: dict[Variable, Floats] = {}
        for variable in {v for piece in self.pieces for v, _ in piece.parts}:
            if isinstance(column := values[variable], Factor):
                at[variable] = reference_mix([self], variable, len(column.levels))
            else:
                at[variable] = np.zeros(len(np.atleast_2d(column)))
        return replace(self, centres=centres, shift=self.row({**at, **centres}) - self.row(at))

    def _filled(self, result: Floats, values: Mapping[Variable, Column]) -> Floats:
        n = result.shape[1]
        result[: self.ones] = 1
        for term, parts, columns in self.pieces:
            block = None
            for variable, contrasts in parts:
                value: Any = values[variable]
                part = value.reshape(-1, n) if contrasts is None else contrasts.take(value.codes, 1)
                block = part if block is None else _products(term, part, block)
            result[columns] = block
        if self.shift is not None:
            result -= self.shift[:, None]
        return result


def reference_mix(codings: Sequence[Coding], variable: Variable, n_levels: int) -> Floats:
    """Return the mix of a factor's levels at which its contrasts are zero, or its first level."""
    first = np.eye(1, n_levels)[0]
    for own, contrasts in (part for c in codings for piece in c.pieces for part in piece.parts):
        if own == variable and contrasts is not None and len(contrasts) < n_levels:
            system = np.vstack([np.ones(n_levels), contrasts])
            return np.linalg.lstsq(system, first[: len(system)], rcond=None)[0].round(14)
    return first


def _products(term: Term, outer: Floats, inner: Floats) -> Floats:
    """Multiply every line of one (k, n) block by every line of another."""
    try:
        with np.errstate(over="raise"):
            return (outer[:, None] * inner).reshape(-1, inner.shape[1])
    except FloatingPointError:
        raise ClmError(f"The product {term.name} overflows. Rescale its columns.") from None


def make_coding(
    terms: tuple[Term, ...],
    values: Mapping[Variable, Column],
    n: int,
    *,
    intercept: bool = True,
    ones: bool = False,
    sum_to_zero: bool = False,
) -> Coding:
    """Code the terms as if after an intercept, or with none. `ones` puts that intercept in."""
    factors = frozenset(v for t in terms for v in t.variables if isinstance(values[v], Factor))
    plan = _plan(terms, factors, intercept)
    _check_size(plan, values, n)
    names = ["Intercept"] if ones else []
    pieces = []
    for term, codings in plan:
        coded = [_code(v, values[v], full, sum_to_zero) for v, full in codings]
        labels = [":".join(parts[::-1]) for parts in product(*(c[1] for c in reversed(coded)))]
        parts = tuple((v, contrasts) for (v, _), (contrasts, _) in zip(codings, coded, strict=True))
        if labels:
            pieces.append(Piece(term, parts, slice(len(names), len(names) + len(labels))))
        names += labels
    return Coding(names, pieces, ones)


Plan = Sequence[tuple[Term, tuple[tuple[Variable, bool], ...]]]


@functools.lru_cache(maxsize=256)
def _cached_plan(
    orders: tuple[tuple[Variable, ...], ...], factors: frozenset[Variable], intercept: bool
) -> list[tuple[int, tuple[tuple[int, bool], ...]]]:
    spanned: dict[frozenset[Variable], set[Any]] = {frozenset(): set()}
    if intercept:
        factor_codings([], set(), spanned[frozenset()])
    plan = []
    for k, variables in enumerate(orders):
        numeric = frozenset(variables) - factors
        if len(variables) - len(numeric) > MAX_FACTORS:
            raise ClmError(f"An interaction may have at most {MAX_FACTORS} factors. Use fewer.")
        for full in factor_codings(variables, numeric, spanned.setdefault(numeric, set())):
            present = [(j, v) for j, v in enumerate(variables) if v in numeric or v in full]
            plan.append((k, tuple((j, full.get(v, True)) for j, v in present)))
    return plan


def _plan(terms: tuple[Term, ...], factors: frozenset[Variable], intercept: bool) -> Plan:
    """List each term's pieces: their variables, and whether a factor keeps all its levels."""
    places = _cached_plan(tuple(term.variables for term in terms), factors, intercept)
    return [
        (terms[k], tuple((terms[k].variables[j], full) for j, full in codings))
        for k, codings in places
        if codings  # otherwise it is the constant that a factor supplies when there is no intercept
    ]


def _code(
    variable: Variable, column: Column, full: bool, sum_to_zero: bool
) -> tuple[Floats | None, list[str]]:
    name = variable.name
    if not isinstance(column, Factor):
        return None, [name] if column.ndim == 1 else [f"{name}[{j}]" for j in range(len(column))]
    contrast = patsy.Sum if sum_to_zero else column.contrast
    try:
        coded = contrast_matrix(contrast, column.levels, full)
    except (patsy.PatsyError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise ClmError(
            f"The contrasts of {name} cannot be built: {error}. Give Treatment(reference), Sum, "
            f"Helmert, Diff, Poly or a matrix, for the levels {quote(column.levels)}."
        ) from None
    if len(coded.matrix) != len(column.levels):
        raise ClmError(
            f"The contrasts of {name} need a row for each of {len(column.levels)} levels."
        )
    if contrast is not None and not np.isfinite(coded.matrix).all():
        raise ClmError(f"The contrasts of {name} hold missing or infinite values. Correct them.")
    contrasts = np.array(coded.matrix.T, dtype=float, order="C")
    return contrasts, [name + suffix for suffix in coded.column_suffixes]


def _check_size(plan: Plan, values: Mapping[Variable, Column], n: int) -> None:
    def width(column: Column, full: bool) -> int:
        return len(column.levels) - (not full) if isinstance(column, Factor) else column.size // n

    widths = [math.prod(width(values[v], full) for v, full in codings) for _, codings in plan]
    if widths:
        widest = plan[widths.index(max(widths))][0].name
        check_width(
            f"The design, whose widest term is {widest!r},",
            sum(widths),
            n,
            "Merge levels or drop terms. An ID belongs in a random term of clmm, as in (1 | id).",
        )
