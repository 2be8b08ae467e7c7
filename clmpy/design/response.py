"""The response and the order of its levels."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from clmpy.design.columns import Column, Factor, as_factor, label, number, plain
from clmpy.design.terms import Variable
from clmpy.errors import ClmError, quote
from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.unlocked import cached_property

_FEW_LEVELS = 1_000


@dataclass(frozen=True)
class Response:
    """The levels, lowest first, whether used or not."""

    variable: Variable
    levels: list[Any]
    declared: bool  # the caller listed the levels, so none is absent unawares

    @property
    def name(self) -> str:
        """The response as typed."""
        return self.variable.name

    @cached_property
    def labels(self) -> list[str]:
        """The levels as text."""
        return [label(level) for level in self.levels]

    @cached_property
    def scores(self) -> Floats:
        """A numeric response's own values, and otherwise 1 to K."""
        values = [number(level) for level in self.levels]
        return np.arange(1.0, len(values) + 1) if None in values else np.array(values)

    def require_places(self, purpose: str) -> None:
        """Refuse uneven numbers, where a gap may hide a level that nobody used."""
        gaps = np.diff(self.scores)
        if not self.declared and not np.allclose(gaps, gaps[0], rtol=1e-6, atol=0):
            raise ClmError(
                f"The values of {self.name!r} are unevenly spaced ({quote(self.levels)}), and "
                f"{purpose} depends on whether the gaps are unused levels. List all the levels "
                "with levels=[...]."
            )


def read_response(variable: Variable, column: Column, levels: Any) -> tuple[Response, Codes]:
    """Settle the order: as listed, as declared, or by number. Words are never sorted."""
    name = variable.name
    if not isinstance(column, Factor) and column.ndim > 1:
        raise ClmError(f"The response {name} must be one column. Give counts as weights=.")
    if not isinstance(column, Factor):
        column = _by_number(name, column)
    elif levels is None and column.levels in ([False, True], ["False", "True"]):
        levels = column.levels
    elif levels is None and not column.ordered:
        column = _text_by_number(name, column)
    if levels is not None:
        column, unlisted = column.matched(_listed(levels))
        if unlisted:
            raise ClmError(
                f"{name!r} holds {quote(unlisted)}, which levels= does not list. List every "
                "level, or make those cells missing."
            )
    if len(column.levels) == 1:
        raise ClmError(f"Every answer in {name!r} is {column.levels[0]!r}: nothing varies.")
    return Response(variable, column.levels, levels is not None or column.ordered), column.codes


def _listed(levels: Any) -> list[Any]:
    if isinstance(levels, str | set | frozenset) or not isinstance(levels, Iterable):
        raise ClmError("levels= must be a list of the response's levels, lowest first.")
    listed = [plain(_rounded(level)) for level in levels]
    if any(pd.isna(level) is True for level in listed):
        raise ClmError("levels= lists a missing value. Leave it out: such rows are dropped.")
    distinct = {label(level) if number(level) is None else number(level) for level in listed}
    if len(distinct) < len(listed):
        raise ClmError(f"levels= repeats a level: {quote(listed)}. List each once.")
    return listed


def _rounded(level: Any) -> Any:
    return float(f"{level:.13g}") if isinstance(level, float) and level % 1 else level


def _by_number(name: str, values: Floats) -> Factor:
    factor = as_factor(values)
    if np.isinf([factor.levels[0], factor.levels[-1]]).any():
        raise ClmError(f"The response {name!r} has infinite values. Correct or drop those rows.")
    if len(factor.levels) > _FEW_LEVELS or all(type(level) is int for level in factor.levels):
        return factor
    # Averaging items leaves rounding errors, and 0.1 + 0.2 is the same answer as 0.3.
    merged = as_factor(np.array([_rounded(level) for level in factor.levels]))
    return factor.recoded(merged.codes.tolist(), merged.levels)


def _text_by_number(name: str, factor: Factor) -> Factor:
    if not factor.declared or None in map(number, factor.levels):
        factor = factor.compact()
    words = [level for level in factor.levels if number(level) is None]
    if not words:
        order = _by_number(name, np.array([number(level) for level in factor.levels]))
        return factor.recoded(order.codes.tolist(), order.levels)
    if len(factor.levels) == 1:
        return factor
    if len(words) < len(factor.levels):
        raise ClmError(
            f"The response {name!r} holds numbers, but also {quote(words)}. Correct those cells "
            "or make them missing, or give the order of all levels with levels=[...]."
        )
    raise ClmError(
        f"The response {name!r} is text with no declared order. Pass levels=[{quote(words, 12)}] "
        "rearranged from lowest to highest, or make the column an ordered categorical."
    )
