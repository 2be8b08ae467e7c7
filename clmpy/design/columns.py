"""Columns in one normal form, whatever their storage: a numeric array, or a `Factor`."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from clmpy.errors import ClmError, quote
from clmpy.numerics.arrays import Codes, Floats, Indices, Mask

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_NUMBER_WITH_MARKS = re.compile(r"[+\-−]?[$€£]?\s?[\d.,'’\s]*\d\s?[%$€£]?")
_MISSING_MARKER = re.compile(r"(?i)\W+|\.[a-z]|#.*|n[./]?[ad]\.?|nan|null|none|missing|[+-]?inf")
_ZERO_PADDED = re.compile(r"0[0-9]+")
_INVISIBLE = str.maketrans("\xa0\u202f", "  ", "\0\u200b\ufeff")


@dataclass(frozen=True)
class Factor:
    """A categorical column: `codes` (n,) index `levels`, and -1 is missing."""

    codes: Codes
    levels: list[Any]
    declared: bool = False  # the caller asked for a factor, with these levels
    ordered: bool = False
    contrast: Any = None

    def __len__(self) -> int:
        return self.codes.size

    def recoded(self, new_code: Sequence[int] | Indices, levels: list[Any]) -> "Factor":
        """Return the factor with old code k replaced by `new_code[k]`."""
        table = np.array([*new_code, -1], dtype=np.int32)
        return replace(self, codes=table.take(self.codes), levels=levels)

    def compact(self) -> "Factor":
        """Drop the levels that do not occur."""
        occurs = np.zeros(len(self.levels) + 1, dtype=bool)
        occurs[self.codes] = True
        if occurs[:-1].all():
            return self
        levels = [level for level, used in zip(self.levels, occurs, strict=False) if used]
        return self.recoded(occurs[:-1].cumsum() - 1, levels)

    def matched(self, levels: list[Any]) -> tuple["Factor", list[Any]]:
        """Recode to other levels by label, and list those here that have no match."""
        own, code_of = self.compact(), {label(level): code for code, level in enumerate(levels)}
        if not all(label(level) in code_of for level in own.levels):  # try looser spellings too
            for spelling in (lambda level: tidy(label(level)), _value):
                code_of = {spelling(level): code for code, level in enumerate(levels)} | code_of
        codes = [
            code_of[text] if (text := label(level)) in code_of else code_of.get(_value(level), -1)
            for level in own.levels
        ]
        unmatched = [level for level, code in zip(own.levels, codes, strict=True) if code < 0]
        return own.recoded(codes, levels), unmatched


Column: TypeAlias = NDArray[Any] | Factor  # an array is float or integer, and may be (k, n)


class Extent(NamedTuple):
    """The range and weighted mean of a numeric column, over rows of positive weight."""

    low: Floats
    high: Floats
    mean: Floats
    weight: float

    @classmethod
    def of(cls, column: NDArray[Any], weights: Floats) -> "Extent":
        """Summarise a column, some of whose rows must have weight."""
        matrix, total = np.atleast_2d(column), weights.sum()
        counted = matrix if weights.all() else matrix[:, weights > 0]
        low, high = counted.min(axis=1).astype(float), counted.max(axis=1).astype(float)
        # Not BLAS, whose threads would go on spinning on the cores that the fit needs next.
        return cls(low, high, np.einsum("...i,i", matrix, weights / total), total)

    def joined(self, other: "Extent") -> "Extent":
        """Summarise two sets of rows together."""
        total = self.weight + other.weight
        mean = self.mean + (other.mean - self.mean) * (other.weight / total)
        return Extent(
            np.minimum(self.low, other.low), np.maximum(self.high, other.high), mean, total
        )


def label(level: Any) -> str:
    """Write a level as text; whole numbers have no decimal point."""
    return level if type(level) is str else str(level if type(level) is int else plain(level))


def tidy(text: str) -> str:
    """Strip outer spaces, replace invisible characters, and normalise to Unicode NFC."""
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFC", text.translate(_INVISIBLE))
    return text.strip()


def plain(level: Any) -> Any:
    """Turn a NumPy scalar into Python's, and a whole float into an integer."""
    level = level.item() if isinstance(level, np.number | np.bool_ | np.str_) else level
    whole = isinstance(level, float) and level.is_integer() and abs(level) < 1e15
    return int(level) if whole else level


def number(level: Any) -> float | None:
    """Return a level as a number, parsing text, or None if it is not one."""
    if isinstance(level, str):
        # Most labels start with a letter, which is quicker to see than a failed match.
        return None if level[:1].isalpha() or not _NUMBER.fullmatch(level.strip()) else float(level)
    is_number = isinstance(level, Real) or type(level).__name__ == "Decimal"
    return float(level) if is_number and not isinstance(level, bool) else None


def read_column(name: str, values: Any) -> Column:
    """Normalise a Series or an array. Numbers may still share the caller's memory."""
    if type(values) is not np.ndarray and not isinstance(values, pd.Series):
        values = pd.Series(values)
    if isinstance(values.dtype, pd.ArrowDtype) and hasattr(values.dtype.pyarrow_dtype, "ordered"):
        values = values.array.__arrow_array__().to_pandas()  # a dictionary, as a categorical
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        codes = values.array.codes.astype(np.int32)
        levels = [plain(level) for level in dtype.categories.tolist()]
        return Factor(codes, levels, declared=True, ordered=bool(dtype.ordered))
    if dtype.kind in "fiu" and isinstance(dtype, np.dtype):
        array = values if isinstance(values, np.ndarray) else values.to_numpy()
        # pandas cannot factorize integers in a foreign byte order, as binary files give them.
        native = array.dtype if dtype.isnative else dtype.newbyteorder()
        return array.astype(float if dtype.kind == "f" else native, copy=False)
    if dtype.kind in "fiu":
        floats = values.to_numpy(dtype=float, na_value=np.nan)
        if dtype.kind == "f" or not (np.abs(floats) >= 2**53).any():  # long IDs stay exact
            return floats
    array = values if isinstance(values, np.ndarray) else values.array
    if type(array) is pd.arrays.NumpyExtensionArray:  # which pandas 2 warns of factorizing
        array = np.asarray(array)
    try:
        codes, found = pd.factorize(array)
    except (TypeError, NotImplementedError):
        # read_stata(convert_missing=True) keeps Stata's . and .a to .z as unhashable objects.
        tagged = [type(value).__name__ == "StataMissingValue" for value in array]
        if any(tagged):
            return read_column(name, pd.Series(array).mask(tagged).infer_objects())
        raise ClmError(
            f"The column {name!r} holds lists or other containers. Give it one value per row."
        ) from None
    levels = [tidy(v) if isinstance(v, str) else plain(v) for v in found.tolist()]
    labels = [*map(label, levels)]
    distinct = dict(zip(labels, levels, strict=True))
    distinct.pop("", None)
    order = _sorted_labels(distinct)
    code_of = dict(zip(order, range(len(order)), strict=True))
    new_codes = [code_of.get(text, -1) for text in labels]
    return Factor(codes, levels).recoded(new_codes, [distinct[text] for text in order])


def take(column: Column, rows: Indices | slice) -> Column:
    """Select rows."""
    if isinstance(column, Factor):
        return replace(column, codes=column.codes[rows])
    return column[..., rows] if isinstance(rows, slice) else column.take(rows, axis=-1)


def same_values(first: Column, second: Column) -> bool:
    """Return whether two columns hold the same values, however they are stored."""
    if not (isinstance(first, Factor) or isinstance(second, Factor)):
        return np.array_equal(first, second, equal_nan=True)
    known = as_factor(first)
    return np.array_equal(as_factor(second).matched(known.levels)[0].codes, known.codes)


def missing(column: Column) -> Mask | None:
    """Mark the missing rows, or return None if there are none."""
    if isinstance(column, Factor):
        return column.codes < 0 if column.codes.min(initial=0) < 0 else None
    if column.dtype.kind != "f" or not np.isnan(column.min(initial=0)):
        return None
    return np.isnan(np.atleast_2d(column)).any(axis=0)


def as_factor(column: Column) -> Factor:
    """Treat each distinct value as a level."""
    if isinstance(column, Factor):
        return column
    codes: Indices
    if column.size < 200 and column.dtype.kind != "f":  # pandas' overhead would dominate
        values = np.array(sorted(set(column.tolist())), dtype=column.dtype)
        codes = values.searchsorted(column)
    elif column.dtype.kind in "iu" and (ranked := _factorize_integers(column)):
        codes, values = ranked
    else:
        codes, values = pd.factorize(column, sort=True)
    levels = values.tolist()
    levels = [*map(plain, levels)] if values.dtype.kind == "f" else levels
    return Factor(codes.astype(np.int32, copy=False), levels)


def _factorize_integers(integers: Indices) -> tuple[Codes, Indices] | None:
    """Factorize by lookup table if the range is short. Hashing takes 5 times the memory."""
    low = integers.min()
    if (span := int(integers.max()) - int(low) + 1) > min(integers.size, 2**31):
        return None
    # Both casts may overflow, but modulo 2³² the small difference is still exact.
    codes = np.subtract(integers, low, dtype=np.int32, casting="unsafe")
    occurs = np.zeros(span, dtype=bool)
    occurs[codes] = True
    values = np.flatnonzero(occurs).astype(integers.dtype) + low
    return (codes if occurs.all() else (occurs.cumsum(dtype=np.int32) - 1)[codes]), values


def as_numbers(name: str, column: Column) -> Floats:
    """Return floats, or refuse the cells that are not numbers."""
    if not isinstance(column, Factor):
        return column.astype(float, copy=False)
    column = column.compact()
    values = [float(v) if isinstance(v, bool) else number(v) for v in column.levels]
    if non_numeric := [
        level for level, value in zip(column.levels, values, strict=True) if value is None
    ]:
        raise ClmError(
            f"{name!r} must be numeric, but it holds {quote(non_numeric)}. Correct those cells."
        )
    return np.array([*values, np.nan]).take(column.codes)


def infer_type(name: str, column: Column, strict: bool = True) -> Column:
    """Convert text that is all numeric to numbers. If `strict`, refuse mostly numeric text."""
    if not isinstance(column, Factor) or column.declared:
        return column if isinstance(column, Factor) else as_numbers(name, column)
    column = column.compact()
    non_numeric = [level for level in column.levels if number(level) is None]
    if not non_numeric:
        if strict and (padded := [v for v in column.levels if _ZERO_PADDED.fullmatch(str(v))]):
            raise ClmError(
                f"{name!r} holds numbers with leading zeros, such as {quote(padded, 3)}, which "
                f"look like IDs or codes. Write C({name}) for a factor or (1 | {name}) for groups, "
                "or convert it with pandas.to_numeric for a slope."
            )
        return as_numbers(name, column)
    if not strict:
        return column
    if any(hasattr(level, "isoformat") for level in non_numeric):
        raise ClmError(
            f"{name!r} holds dates or times. Convert it to a number, such as days since the "
            f"start, or write C({name}) to treat each as a level."
        )
    words = [level for level in non_numeric if not _NUMBER_WITH_MARKS.fullmatch(str(level))]
    n_numbers = len(column.levels) - len(words)
    if n_numbers >= max(1, sum(not _MISSING_MARKER.fullmatch(str(w)) for w in words)):
        raise ClmError(
            f"{name!r} looks numeric, but it also holds {quote(words or non_numeric)}. Correct "
            "those cells or make them missing (read_csv has decimal=, thousands= and na_values=). "
            f"If it is a factor, write C({name})."
        )
    return column


def _value(level: Any) -> Any:
    return level if (value := number(level)) is None or abs(value) >= 2**53 else value


def _sorted_labels(level_of: dict[str, Any]) -> list[str]:
    """Return the labels of numbers by value, and then the others alphabetically."""
    texts = sorted(level_of)
    numbers = {text: value for text in texts if (value := number(level_of[text])) is not None}
    return sorted(numbers, key=numbers.__getitem__) + [t for t in texts if t not in numbers]
