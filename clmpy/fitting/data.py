"""The rows of a problem, wherever they are: in memory, or in the partitions of a Dask frame."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from clmpy.fitting.survey_design import SurveyDesign
from clmpy.likelihood.fixed import FixedLikelihood
from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.mixed.banded import BandedLikelihood
from clmpy.mixed.grouping import Grouping
from clmpy.mixed.marginal import MarginalLikelihood
from clmpy.mixed.rules import Rule
from clmpy.mixed.solver import choose_solver
from clmpy.numerics.arrays import Floats, Mask
from clmpy.numerics.objective import Objective
from clmpy.numerics.threads import BATCH_ROWS, even_slices, map_batches
from clmpy.numerics.whitening import Reduction, Whitening, whiten_batches

_THINNING = 16  # a subsample's few extra iterations cost less than one pass over all the rows

Result = TypeVar("Result")
Columns = Callable[[Rows], list[Floats]]  # picks (k, n) blocks of columns from a batch


class Data(ABC):
    """Rows that are reached only by mapping a function over them and combining the results."""

    @property
    @abstractmethod
    def rows(self) -> Rows:
        """All the rows at once. Data that are not in memory refuse, with a `ClmError`."""

    @property
    @abstractmethod
    def template(self) -> Rows:
        """A few of the rows, which show what columns and offsets there are."""

    @abstractmethod
    def map(self, function: Callable[[Rows], Result]) -> list[Result]:
        """Apply a function to batches of rows, which may cut through groups."""

    @abstractmethod
    def map_parts(self, function: Callable[[Rows], Result]) -> list[Result]:
        """Apply a function to independent parts, each with whole groups and clusters."""

    @abstractmethod
    def transform(self, function: Callable[[Rows], Rows]) -> "Data":
        """Return the data with a function applied that treats each row on its own."""

    @abstractmethod
    def subsample(self, at_least: int) -> "Data | None":
        """Return a small share of the rows in memory, if that is at least so many."""

    @abstractmethod
    def grouping(self, model: Model) -> Grouping:
        """Find how the grouping factors lie in one another."""

    def with_solver(self, model: Model, grouping: Grouping, solver: str) -> Grouping:
        """Apply `Control.solver`. Only rows in memory can use the iterative one."""
        return grouping

    @abstractmethod
    def likelihood(self, model: Model, grouping: Grouping | None, rule: Rule | None) -> Objective:
        """Make the log-likelihood. A mixed one remembers its modes, so each search has its own."""

    def prepared(
        self, build: Callable[..., Any]
    ) -> Callable[[Callable[[Any], Result]], list[Result]]:
        """Return a map over `build(rows, threads)` of each part, which only memory keeps."""
        return partial(_map_prepared, self, build)

    @abstractmethod
    def map_survey(self, function: Callable[..., Result], survey: SurveyDesign) -> list[Result]:
        """Call `function(rows, their share of the design, threads)` on parts with whole units."""

    def sum(self, function: Callable[[Rows], Floats]) -> Floats:
        """Add up a function's results over the batches."""
        return reduce(np.add, self.map(function))

    def level_counts(self, n_levels: int) -> Floats:
        """Return the total weight at each response level."""
        return self.sum(lambda rows: np.bincount(rows.level, rows.weights, n_levels))

    def nominal_patterns(self) -> Floats:
        """Return (1 + r, m) nominal columns on which to check that the cut-points are in order."""
        return self.rows.nominal

    def whiten(self, columns: Columns, total: float, constant: bool, always: bool) -> Whitening:
        """Whiten some columns; `total` is the sum of the weights. See `whiten_batches`."""
        size = sum(map(len, columns(self.template)))
        return whiten_batches(
            lambda reduction: self.map(partial(_reduced, reduction, columns)),
            size,
            total,
            constant,
            always,
        )


def _map_prepared(
    data: Data, build: Callable[..., Any], function: Callable[[Any], Result]
) -> list[Result]:
    return data.map_parts(lambda rows: function(build(rows, 1)))


def _apply_to(prepared: Any, function: Callable[[Any], Result]) -> list[Result]:
    return [function(prepared)]


def _reduced(reduction: Reduction, columns: Columns, rows: Rows) -> Floats:
    return reduction(columns(rows), rows.weights)


@dataclass(frozen=True)
class SideBySide:
    """Several designs of the same rows. Functions take one `Rows` for each design."""

    templates: Sequence[Rows]
    total: float  # of the weights
    map: Callable[[Callable[..., Any]], list[Any]]  # applies a function to each batch

    @classmethod
    def of(cls, designs: Sequence[Rows], threads: int | None = None) -> "SideBySide":
        """Align designs that are in memory."""

        def map_rows(function: Callable[..., Result]) -> list[Result]:
            slices = even_slices(len(designs[0]), BATCH_ROWS)
            return map_batches(lambda s: function(*(d.take(s) for d in designs)), slices, threads)

        return cls(designs, float(designs[0].weights.sum()), map_rows)

    def orthogonalize(
        self, columns: Callable[..., list[Floats]], constant: bool
    ) -> tuple[Floats, Mask]:
        """Return R in the weighted QR decomposition of some columns, and which are not aliased.

        `columns` picks blocks from any of the designs; `constant` says that the first column is
        all ones. Designs share most columns, and without the copies one pass is usually enough.
        """
        lines = [*chain(*columns(*self.templates))]
        probe, first = np.sqrt(np.arange(len(self.templates[0])) + 2.0), dict[float, int]()
        # Not BLAS: waking its threads for each line takes far longer than the sum.
        keys = (float(np.einsum("i,i", line, probe)) for line in lines)
        original = [first.setdefault(key, j) for j, key in enumerate(keys)]
        try:
            return self._factor(columns, constant, original)
        except _NotCopiesError:
            return self._factor(columns, constant, [*range(len(lines))])

    def _factor(
        self, columns: Callable[..., list[Floats]], constant: bool, original: list[int]
    ) -> tuple[Floats, Mask]:
        distinct, place = np.unique(np.array(original, dtype=int), return_inverse=True)

        def over_batches(reduction: Reduction) -> list[Floats]:
            results = self.map(partial(_reduced_once, reduction, columns, original))
            if any(result is None for result in results):
                raise _NotCopiesError
            return results

        white = whiten_batches(over_batches, distinct.size, self.total, constant, True)
        return white.backward[:, place], np.isin(range(len(original)), distinct[white.kept])


class _NotCopiesError(Exception):
    """Columns that are equal in the templates differ in other rows."""


def _reduced_once(
    reduction: Reduction, columns: Callable[..., list[Floats]], original: list[int], *rows: Rows
) -> Floats | None:
    """Reduce the distinct columns, or return None if a supposed copy differs from its original."""
    lines = [*chain(*columns(*rows))]
    if not all(j == k or (lines[j] == lines[k]).all() for j, k in enumerate(original)):
        return None
    return reduction([np.array([lines[k] for k in sorted({*original})])], rows[0].weights)


@dataclass(frozen=True)
class InMemory(Data):
    """Rows in memory, shared among threads."""

    _rows: Rows
    threads: int | None = None

    @property
    def rows(self) -> Rows:
        """See `Data.rows`."""
        return self._rows

    template = rows

    def map(self, function: Callable[[Rows], Result]) -> list[Result]:
        """See `Data.map`."""
        if len(self.rows) <= BATCH_ROWS:
            with np.errstate(all="ignore"):
                return [function(self.rows)]
        batches = [self.rows.take(part) for part in even_slices(len(self.rows), BATCH_ROWS)]
        return map_batches(function, batches, self.threads)

    def map_parts(self, function: Callable[[Rows], Result]) -> list[Result]:
        """See `Data.map_parts`."""
        return [function(self.rows)]

    def map_survey(self, function: Callable[..., Result], survey: SurveyDesign) -> list[Result]:
        """See `Data.map_survey`."""
        return [function(self.rows, survey, self.threads)]

    def prepared(
        self, build: Callable[..., Any]
    ) -> Callable[[Callable[[Any], Result]], list[Result]]:
        """See `Data.prepared`."""
        return partial(_apply_to, build(self.rows, self.threads))

    def transform(self, function: Callable[[Rows], Rows]) -> Data:
        """See `Data.transform`."""
        return InMemory(function(self.rows), self.threads)

    def subsample(self, at_least: int) -> Data | None:
        """See `Data.subsample`. It has one row at random from each run of consecutive rows."""
        if (count := len(self.rows) // _THINNING) < at_least:
            return None
        chosen = np.arange(count) * _THINNING + np.random.default_rng(0).integers(
            0, _THINNING, count
        )
        return InMemory(self.rows.take(chosen), self.threads)

    def grouping(self, model: Model) -> Grouping:
        """See `Data.grouping`."""
        return Grouping.of(self.rows.groups, model.widths)

    def with_solver(self, model: Model, grouping: Grouping, solver: str) -> Grouping:
        """See `Data.with_solver`."""
        return choose_solver(model, self.rows.groups, grouping, solver)

    def likelihood(self, model: Model, grouping: Grouping | None, rule: Rule | None) -> Objective:
        """See `Data.likelihood`."""
        if grouping is None or rule is None:
            return FixedLikelihood(model, self.rows, self.threads)
        kind = BandedLikelihood if model.banded else MarginalLikelihood
        return kind(model, self.rows, grouping, rule, self.threads)
