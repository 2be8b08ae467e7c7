"""The response and the order of its levels."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from clmpy.design.columns import Column, Factor, as_factor, as_numbers, label, number, plain
from clmpy.errors import ClmError, quote
from clmpy.numerics.arrays import Codes, Floats


@dataclass(frozen=True)
class Response:
    """The levels, lowest first, whether used or not."""

    name: str
    levels: list[Any]
    declared: bool  # the caller listed the levels, so none is absent unawares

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


def read_response(name: str, column: Column, levels: Any) -> tuple[Response, Codes]:
    """Settle the order: as listed, as declared, or by number. Words are never sorted."""
    if not isinstance(column, Factor) and column.ndim > 1:
        raise ClmError(f"The response {name} must be one column. Give counts as weights=.")
    if levels is not None:
        factor, unlisted = as_factor(column).matched(_listed(levels))
        if unlisted:
            raise ClmError(
                f"{name!r} holds {quote(unlisted)}, which levels= does not list. List every "
                "level, or make those cells missing."
            )
        return Response(name, factor.levels, declared=True), factor.codes
    if isinstance(column, Factor):
        if column.ordered or column.levels in ([False, True], ["False", "True"]):
            return Response(name, column.levels, declared=True), column.codes
        column = _numbers(name, column.compact())
    factor = as_factor(column)
    if np.isinf([factor.levels[0], factor.levels[-1]]).any():
        raise ClmError(f"The response {name!r} has infinite values. Correct or drop those rows.")
    return Response(name, factor.levels, declared=False), factor.codes


def _listed(levels: Any) -> list[Any]:
    if isinstance(levels, str | set | frozenset) or not isinstance(levels, Iterable):
        raise ClmError("levels= must be a list of the response's levels, lowest first.")
    listed = [plain(level) for level in levels]
    if len({label(level) for level in listed}) < len(listed):
        raise ClmError(f"levels= repeats a level: {quote(listed)}. List each once.")
    return listed


def _numbers(name: str, factor: Factor) -> Floats:
    words = [level for level in factor.levels if number(level) is None]
    if not words or len(factor.levels) == 1:
        return np.zeros(len(factor)) if words else as_numbers(name, factor)
    if len(words) < len(factor.levels):
        raise ClmError(
            f"The response {name!r} holds numbers, but also {quote(words)}. Correct those cells "
            "or make them missing, or give the order of all levels with levels=[...]."
        )
    raise ClmError(
        f"The response {name!r} is text with no declared order. Pass levels=[{quote(words, 12)}] "
        "rearranged from lowest to highest, or make the column an ordered categorical."
    )
