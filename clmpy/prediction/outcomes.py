"""What is asked of the response's distribution: `which=`, `level=` and `q=`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from clmpy.design.columns import label, number
from clmpy.design.response import Response
from clmpy.errors import ClmError, quote, suggest
from clmpy.numerics.arrays import Floats, Indices

PROBABILITIES = ("prob", "cumprob", "exceedance")
_TIE = 1e-9  # a cumulative probability this close to q reaches it


@dataclass(frozen=True)
class Outcomes:
    """A quantity, with the levels or the quantiles at which it is wanted."""

    which: str
    scores: Floats
    labels: list[Any] = field(default_factory=list)  # levels, numbers or values of q
    levels: Indices | None = None  # whose cumulative probabilities are needed, if not all
    columns: Indices | slice = field(default_factory=lambda: slice(None))  # wanted among those

    @classmethod
    def of(
        cls, response: Response, which: str, level: Any = None, q: Any = None, constant: bool = True
    ) -> "Outcomes":
        """Read the arguments. Without `constant`, the probability that is always 1 is left out."""
        check_used([which], level, q)
        scores = response.scores
        if which == "quantile":
            return cls(which, scores, _read_q(response, 0.5 if q is None else q))
        if level is None:
            varying = {"cumprob": slice(-1), "exceedance": slice(1, None)}
            kept = slice(None) if constant else varying.get(which, slice(None))
            return cls(which, scores, response.levels, None, kept)
        labels, first, last = _read_levels(response, level, exact=which == "prob")
        needed = {"prob": [first - 1, last], "cumprob": [last], "exceedance": [first - 1]}[which]
        levels = np.unique(needed)  # -1 stands before the first level
        columns = levels.searchsorted(needed[-1]) + (which == "exceedance")
        return cls(which, scores, labels, np.append(levels, scores.size - 1), columns)

    @property
    def needs_all(self) -> bool:
        """Whether every level's cumulative probability is needed."""
        return self.levels is None and self.which not in ("latent", "quantile")

    @property
    def width(self) -> int:
        """The number of values that are computed at a time for each row."""
        if self.levels is not None:
            return self.levels.size
        return {"latent": 1, "quantile": 6 * len(self.labels)}.get(self.which, self.scores.size)

    @property
    def codes(self) -> Indices:
        """Each outcome's place in `labels`; -1 for a lone outcome, such as the mean."""
        if self.which not in (*PROBABILITIES, "quantile"):
            return np.array([-1])
        places = np.arange(len(self.labels))
        return places[self.columns] if self.levels is None else places

    @property
    def falling(self) -> bool:
        """Whether the levels run from high numbers to low ones."""
        return self.scores[0] > self.scores[-1]

    def cut_above(self, levels: Indices, placed: Indices) -> Indices:
        """Return the levels whose cut-points lie just above these in value, or else the nearest."""
        return (levels - self.falling).clip(placed[0], placed[-2])

    def key_column(self, codes: Indices) -> tuple[str, Any]:
        """Return the name and values of the column that says which outcome each row is."""
        if self.which == "quantile":
            return "q", np.array(self.labels)[codes]
        return "level", pd.Categorical.from_codes(codes, self.labels, ordered=True)

    def quantile_limits(self, figures: Callable[[Indices], Floats], n: int) -> Indices:
        """Return the (n, quantiles, 3) levels of each quantile and of its lower and upper limit.

        `figures` gives the cumulative probability at each level, its lower and its upper limit, on
        a last axis. The quantile's limits are where those reach q.
        """
        order = [0, 1, 2] if self.falling else [0, 2, 1]
        return self.quantile_levels(lambda levels: figures(levels)[:, :, [0, 1, 2], order], n, 3)

    def interval_width(self, levels: Indices) -> Floats:
        """Return the width between `quantile_limits`, with a continuity correction of one step.

        Woodruff's (1952) standard error is this over twice the critical value.
        """
        steps = np.abs(levels[..., 2] - levels[..., 1]).clip(1)
        return (self.scores[levels[..., 2]] - self.scores[levels[..., 1]]) * (1 + 1 / steps)

    def quantile_levels(
        self, cumulative: Callable[[Indices], Floats], n: int, copies: int = 1
    ) -> Indices:
        """Return the (n, quantiles, copies) first levels at which `cumulative` reaches each q.

        Bisection needs only log₂ K evaluations, each at one level for each entry.
        """
        q = np.array(self.labels)[:, None]
        target = 1 - q + _TIE if self.falling else q - _TIE
        low = np.zeros((n, q.size, copies), dtype=np.intp)
        high = low + self.scores.size - 1
        while (low < high).any():
            middle = (low + high) // 2
            reached = cumulative(middle) >= target
            high = np.where(reached, middle, high)
            low = np.where(reached, low, np.minimum(middle + 1, high))
        return low


def check_used(which: Sequence[str], level: Any, q: Any) -> None:
    """Refuse a `level=` or a `q=` that none of the quantities would use."""
    if level is not None and not {*which} & {*PROBABILITIES}:
        raise ClmError("level= goes with which='prob', 'cumprob' or 'exceedance'.")
    if q is not None and "quantile" not in which:
        raise ClmError("q= goes with which='quantile'.")


def _read_q(response: Response, q: Any) -> list[float]:
    if not response.is_numeric:
        raise ClmError(
            f"Quantiles need a response whose levels are numbers in order, and {response.name!r} "
            f"has {quote(response.levels)}. Use which='cumprob' or 'exceedance'."
        )
    given: list[Any] = [number(value) for value in (q if is_list_like(q) else [q])]
    if not given or not all(value is not None and 0 < value < 1 for value in given):
        raise ClmError(f"q= must lie between 0 and 1, as 0.5 does for the median: {q!r}.")
    return [*dict.fromkeys(map(float, given))]


def _read_levels(response: Response, level: Any, exact: bool) -> tuple[list[Any], Indices, Indices]:
    """Return the values, with the first level at or after each, and the last at or before it."""
    given = [*level] if is_list_like(level) else [level]
    if not given:
        raise ClmError("level= is empty. Give one or more levels, or leave it out for all.")
    place = {text: k for k, text in enumerate(response.labels)}
    sign, found = -1 if response.later == "lower" else 1, {}
    ascending = sign * response.scores
    for value in given:
        first = last = place.get(label(value), -1)
        if first < 0:
            if not response.is_numeric or (x := number(value)) is None or np.isnan(x):
                raise ClmError(
                    f"{response.name!r} has no level {value!r}. {suggest(value, response.levels)}"
                )
            value, slack = value if value == x else x, 1e-12 * abs(x) if np.isfinite(x) else 0
            first = int(ascending.searchsorted(sign * x - slack))
            last = int(ascending.searchsorted(sign * x + slack, side="right")) - 1
        if exact and first != last:
            raise ClmError(
                f"{response.name!r} has no level {value!r}. For the chance of a range of values, "
                "use which='cumprob' or 'exceedance'."
            )
        found[response.levels[first] if first == last else value] = first, last
    firsts, lasts = np.array([*found.values()]).T
    return [*found], firsts, lasts
