"""The response and the order of its levels."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from clmpy.design.columns import Column, Factor, as_factor, label, number, plain
from clmpy.design.suspect_levels import nonresponse_warning, without_nonresponse
from clmpy.design.terms import Variable
from clmpy.errors import ClmError, quote
from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.unlocked import cached_property

_FEW_LEVELS = 1_000
_NUMBER_IN_LABEL = re.compile(r"(?<![\w.])-?\d+(?![\w%]|\.\d)")


@dataclass(frozen=True)
class Response:
    """The levels, lowest first, whether used or not."""

    variable: Variable
    levels: list[Any]
    declared: bool  # by levels= or an ordered column, so no level is absent unawares
    listed: bool = False  # by levels=
    warning: str | None = None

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
        """A numeric response's own values, also if its ends have labels; otherwise 1 to K."""
        values = self._numbers
        return np.arange(1.0, len(values) + 1) if None in values else np.array(values)

    @cached_property
    def _numbers(self) -> list[float | None]:
        values = [number(level) for level in self.levels]
        return _labelled_values(self.levels, values) if None in values else values

    @cached_property
    def is_numeric(self) -> bool:
        """Whether the scores are the response's own numbers, in rising or falling order."""
        return None not in self._numbers and self.later != "later"

    @cached_property
    def later(self) -> str:
        """What a later level is in print: "higher", but "lower" if the numbers are reversed."""
        gaps = np.diff(self.scores)
        return "higher" if (gaps > 0).all() else "lower" if (gaps < 0).all() else "later"

    @property
    def up_to(self) -> str:
        """The relation in a cumulative probability, P(Y ≤ level), as it is true of the numbers."""
        return {"higher": "≤", "lower": "≥", "later": "at or before"}[self.later]

    @property
    def from_on(self) -> str:
        """As `up_to`, for the probability of exceedance, P(Y ≥ level)."""
        return {"higher": "≥", "lower": "≤", "later": "at or after"}[self.later]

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
    """Choose the order: as listed, as declared, or by number. Words are never sorted."""
    name, listed = variable.name, levels is not None
    if not isinstance(column, Factor) and column.ndim > 1:
        raise ClmError(f"The response {name} must be one column. Give counts as weights=.")
    numeric = not isinstance(column, Factor)
    column = column if isinstance(column, Factor) else _by_number(name, column)
    if not listed:
        column = without_nonresponse(
            variable, column if numeric or column.declared else column.compact()
        )
    if not (listed or numeric) and column.levels in ([False, True], ["False", "True"]):
        levels = column.levels
    elif not (listed or numeric or column.ordered):
        column = _text_by_number(name, column)
    if levels is not None:
        column, unlisted = _rounded_levels(column).matched(_listed(levels))
        if unlisted:
            raise ClmError(
                f"{name!r} holds {quote(unlisted)}, which levels= does not list. List every "
                "level, or make those cells missing."
            )
    if len(column.levels) == 1:
        raise ClmError(f"Every response in {name!r} is {column.levels[0]!r}: nothing varies.")
    warning = None if listed else nonresponse_warning(variable, column)
    declared = levels is not None or column.ordered
    return Response(variable, column.levels, declared, listed, warning), column.codes


def _labelled_values(levels: list[Any], values: list[float | None]) -> list[float | None]:
    """Fill in the numbers that labels replace, on a scale such as "Never", 1, 2, 3, "Always"."""
    known = {k: value for k, value in enumerate(values) if value is not None}
    steps = np.diff([*known.values()]) / np.diff([*known])
    step = -1 if steps.size and steps[0] < 0 else 1
    if not known or (steps.size and (steps * step).min() != 1):
        return values
    filled = list(values)
    for k in set(range(len(values))) - set(known):
        if k - 1 in known and known.get(k + 1) == known[k - 1] + 2 * step:  # a labelled midpoint
            filled[k] = known[k - 1] + step
        elif k in (0, len(values) - 1) and (inner := k - 1 if k else 1) in known:
            outward = step * (k - inner)
            # A label such as "10 - Always" has its number, even if no row has the 9.
            written = [float(text) for text in _NUMBER_IN_LABEL.findall(label(levels[k]))]
            own = len(written) == 1 and (written[0] - known[inner]) * outward > 0
            filled[k] = written[0] if own else known[inner] + outward
    return filled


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


def _rounded_levels(factor: Factor) -> Factor:
    """Merge numbers that differ by rounding error, as means of items do: 0.1 + 0.2 is 0.3."""
    code_of: dict[Any, int] = {}
    codes = [code_of.setdefault(plain(_rounded(level)), len(code_of)) for level in factor.levels]
    return factor.recoded(codes, [*code_of])


def _by_number(name: str, values: Floats) -> Factor:
    factor = as_factor(values)
    if np.isinf([factor.levels[0], factor.levels[-1]]).any():
        raise ClmError(f"The response {name!r} has infinite values. Correct or drop those rows.")
    if len(factor.levels) > _FEW_LEVELS or all(type(level) is int for level in factor.levels):
        return factor
    return _rounded_levels(factor)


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
