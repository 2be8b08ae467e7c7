"""The base classes of the Thurstonian models' results."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from clmpy.errors import ClmError, check_choice
from clmpy.numerics.normal import critical_value
from clmpy.numerics.unlocked import cached_property
from clmpy.report.document import Document, Printable
from clmpy.report.tables import Table
from clmpy.sensory import figures
from clmpy.sensory.estimands import Estimand
from clmpy.sensory.fits import Panel
from clmpy.significance import ASYMPTOTIC

_ALTERNATIVES = {"two-sided": "differs from", "greater": "is above", "less": "is below"}
_FAILED = "A refit along the profile did not converge."


class ThurstonianResult(Printable):
    """Estimates on the d-prime scale, with their tests and plots."""

    _title: ClassVar[str]

    def __init__(
        self,
        rows: Mapping[str, Estimand],
        d_primes: Iterable[str],
        diagrams: Iterable[figures.Diagram],
        notes: Iterable[str],
        alpha: float,
        method: str,
    ) -> None:
        self._rows, self._diagrams, self._notes = rows, list(diagrams), list(notes)
        self._d_primes = {name: rows[name] for name in d_primes}
        critical_value(alpha)  # for its check
        self._alpha, self._method = alpha, method

    @cached_property
    def table(self) -> Table:
        """By name: `estimate`, `std_error`, `lower`, `upper`, `statistic`, `p_value`, `note`."""
        columns = ["estimate", "std_error", "lower", "upper", "statistic", "p_value", "note"]
        frame = pd.DataFrame(map(self._line, self._rows.values()), list(self._rows), columns)
        kind = "Profile" if self._method == "profile" else "Wald"
        tested = [row for row in self._rows.values() if row.null is not None]
        sides = {"one-sided" if row.null == row.scale.low else "two-sided" for row in tested}
        sided = sides.pop() if len(sides) == 1 else "two-sided (one-sided for an sd)"
        how = (
            f"{kind} limits, {100 * (1 - self._alpha):g}%. The statistic is "
            f"{self._statistic_name} against no difference; p-values are {sided}."
        )
        return Table.of(
            _with_adjustments(frame, self._rows.values()), self._title, [*self._notes, how]
        )

    def difference_test(self, d_prime: float = 0.0, alternative: str | None = None) -> Table:
        """Test each d-prime against a stated value.

        Parameters
        ----------
        d_prime : float
            The value under the null hypothesis.
        alternative : {"two-sided", "greater", "less"}, optional
            By default two-sided, but "greater" for a degree of difference, which has no sign.

        Returns
        -------
        DataFrame
            For each d-prime: `estimate`, the signed `statistic`, `p_value` and `note`.
        """
        low = next(iter(self._d_primes.values())).scale.low
        if alternative is None:
            alternative = "greater" if low == 0 else "two-sided"
        check_choice("alternative", alternative, _ALTERNATIVES)
        if not (isinstance(d_prime, Real) and math.isfinite(d_prime) and d_prime >= low):
            least = ", zero or more" if low == 0 else ""
            raise ClmError(f"d_prime= must be a finite number{least}, not {d_prime!r}.")
        if d_prime == low and alternative == "less":
            raise ClmError("This d-prime cannot be below zero. Use similarity_test(bound).")
        tests = [self._test(row, d_prime, alternative) for row in self._d_primes.values()]
        claim = f"d-prime {_ALTERNATIVES[alternative]} {d_prime:g}"
        return self._tabulated(tests, "Difference test", claim)

    def similarity_test(self, bound: float) -> Table:
        """Test for a d-prime nearer to zero than `bound`, by two one-sided tests.

        Parameters
        ----------
        bound : float
            The smallest d-prime that would matter. Choose it before seeing the data.

        Returns
        -------
        DataFrame
            For each d-prime: `estimate`, the `statistic` and `p_value` of the side that is less
            clear, and `note`. A small p-value shows similarity.
        """
        if not (isinstance(bound, Real) and 0 < bound < math.inf):
            raise ClmError(f"bound must be a d-prime above zero, such as 0.5, not {bound!r}.")
        tests = []
        for row in self._d_primes.values():
            sides = [self._test(row, bound, "less")]
            if row.scale.low < 0:
                sides.append(self._test(row, -bound, "greater"))
            tests.append(sides[np.argmax([p_value for _, p_value in sides])])
        return self._tabulated(tests, "Similarity test", f"d-prime is within {bound:g} of zero")

    def plot(self, ax: Any = None) -> Any:
        """Draw the perceptual distributions, and the criteria that divide them into levels.

        Parameters
        ----------
        ax : Axes or array of Axes, optional
            Where to draw.

        Returns
        -------
        Axes or Figure
        """
        return figures.distributions(self._diagrams, ax)

    def document(self) -> Document:
        """Show the table."""
        return self.table.document()

    @property
    def _statistic_name(self) -> str:
        return "the signed likelihood root" if self._method == "profile" else "Wald's z"

    def _line(self, row: Estimand) -> tuple[Any, ...]:
        limits = row.limits(self._alpha, self._method)
        test = (math.nan, math.nan) if row.null is None else self._test(row, row.null, "two-sided")
        profiled = [*limits, *test[: row.null is not None and self._method == "profile"]]
        note = _FAILED if row.profiler and np.isnan(profiled).any() else row.note
        note = str(row.distribution.noted("")) or note
        return (row.estimate, row.std_error, *limits, *test, note)

    def _test(self, row: Estimand, null: float, alternative: str) -> tuple[float, float]:
        z = row.statistic(null, self._method)
        if math.isnan(z):
            return z, z
        if null == row.scale.low:  # the root is then zero in half of all samples
            return z, float(ASYMPTOTIC.two_sided(z)) / 2 if z > 0 else 1.0
        tail = row.p_value(z, self._method) / 2
        above, below = (tail, 1 - tail) if z > 0 else (1 - tail, tail)
        if math.isnan(row.value) and abs(z) < 1e-3:  # the data hold no evidence either way
            return 0.0, 1.0
        return z, {"greater": above, "less": below}.get(alternative, 2 * min(above, below))

    def _tabulated(self, tests: list[tuple[float, float]], title: str, claim: str) -> Table:
        rows = [
            (
                row.estimate,
                z,
                p_value,
                _FAILED
                if row.profiler and math.isnan(z)
                else str(row.distribution.noted(row.note)),
            )
            for row, (z, p_value) in zip(self._d_primes.values(), tests, strict=True)
        ]
        frame = pd.DataFrame(rows, [*self._d_primes], ["estimate", "statistic", "p_value", "note"])
        note = f"Alternative: {claim}. The statistic is {self._statistic_name}."
        return Table.of(_with_adjustments(frame, self._d_primes.values()), title, [note])


class PanelResult(ThurstonianResult):
    """A result with estimates for individual respondents, if it comes from a mixed fit."""

    def __init__(self, *common: Any, panel: Panel | None = None) -> None:
        super().__init__(*common)
        self._panel = panel

    def respondents(self) -> pd.DataFrame:
        """Estimate each respondent's d-prime, and in A-not-A their use of the scale.

        The estimates are conditional modes, so they are shrunk toward the panel's mean. Their
        errors allow for the uncertainty in the fit's parameters.

        Returns
        -------
        DataFrame
            A long table: `respondent`, `term`, `estimate`, `std_error`, `lower` and `upper`.
        """
        return self._varying().table(self._alpha)

    def respondent_range(self, share: float = 0.95) -> pd.DataFrame:
        """Return the central range that holds a given proportion of the population's values.

        It is the mean ± z sd at the estimates, and not a confidence interval.

        Parameters
        ----------
        share : float
            Between 0 and 1.

        Returns
        -------
        DataFrame
            For each `term` of `respondents`: the mean as `estimate`, `lower` and `upper`.
        """
        if not (isinstance(share, Real) and 0 < share < 1):
            raise ClmError(f"share must lie between 0 and 1, as 0.95 does, not {share!r}.")
        names, z = list(self._varying().quantities), critical_value(1 - share)
        mean = np.array([self._rows[name].value if name in self._rows else 0.0 for name in names])
        reach = z * np.array([self._rows[f"sd_{name}"].value for name in names])
        return pd.DataFrame({"estimate": mean, "lower": mean - reach, "upper": mean + reach}, names)

    def plot_respondents(self, ax: Any = None) -> Any:
        """Draw the individual estimates in order, with limits: a panel for each term.

        Parameters
        ----------
        ax : Axes or array of Axes, optional
            Where to draw.

        Returns
        -------
        Axes or Figure
        """
        means = self.respondent_range()["estimate"]
        return figures.respondents(self.respondents(), means, self._varying().name, ax)

    def _varying(self) -> Panel:
        if not (self._panel and self._panel.quantities):
            raise ClmError(
                "Individual estimates need a clmm fit in which they vary, with a term such as "
                "(1 | consumer) for 2-AC or (1 + product | assessor) for A-not-A."
            )
        return self._panel


def resolve_method(method: str | None, robust: bool = False) -> str:
    """Choose between profile and Wald inference. A robust covariance requires Wald."""
    check_choice("method", "wald" if method is None else method, ["profile", "wald"])
    if robust and method == "profile":
        raise ClmError(
            "A profile takes the likelihood to be right, which a robust or survey covariance does "
            "not assume. Use method='wald'."
        )
    return method or ("wald" if robust else "profile")


def _with_adjustments(frame: pd.DataFrame, rows: Iterable[Estimand]) -> pd.DataFrame:
    """Insert `den_df` and `inflation`, if any row has a small-sample reference."""
    adjustments = [row.distribution.columns() for row in rows]
    for name, values in pd.DataFrame(adjustments, frame.index, dtype=float).items():
        frame.insert(frame.columns.get_loc("p_value"), name, values)
    return frame
