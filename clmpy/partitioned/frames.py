"""The partitions of a Dask frame, and passes over them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import dask
import pandas as pd
from dask.dataframe.utils import make_meta

from clmpy.design.terms import Term, Variable
from clmpy.errors import ClmError
from clmpy.fitting.sandwich import CUTS_THROUGH
from clmpy.numerics.threads import idle_blas
from clmpy.numerics.unlocked import cached_property
from clmpy.partitioned.reader import Reader

_KEY = "clmpy.group"


@dataclass(frozen=True)
class Partitions:
    """A frame's columns in use. Each partition holds whole clusters and outermost groups."""

    origin: Any  # the caller's frame, with all its columns
    frame: Any
    reader: Reader
    response: Variable
    levels: Any  # as the caller listed them
    outermost: Term | None = None
    n_rows: int = 0  # that are complete
    answers: int = 0  # a hash of theirs, with the weights

    @cached_property
    def parts(self) -> list[Any]:
        """The delayed pandas frames."""
        return self.frame.to_delayed()

    def gather(
        self, function: Callable[..., Any], *arguments: Any, only: slice = slice(None)
    ) -> list[Any]:
        """Collect `function(reader, frame, *arguments)` from the partitions that give no None."""
        results = dask.compute(*self.map(function, *arguments, only=only))
        return [result for result in results if result is not None]

    def map(
        self, function: Callable[..., Any], *arguments: Any, only: slice = slice(None)
    ) -> list[Any]:
        """Give the delayed `function(reader, frame, *arguments)` for each partition."""
        # A task of its own, so that the arguments go to each worker once.
        call = dask.delayed((self.reader, function, arguments), traverse=False)
        return [dask.delayed(_visit)(part, call) for part in self.parts[only]]

    def shuffled(self, groups: list[Term]) -> "Partitions":
        """Bring each cluster, or else each outermost group, into one partition."""
        reader, frame = self.reader, self.frame
        clusters = [Term.of([Variable.column(reader.cluster)])] if reader.cluster else []
        if not (terms := {*groups, *clusters}):
            return self
        outermost = (
            self._outermost(groups, clusters) if len(terms) > 1 else next(iter(groups), None)
        )
        key = outermost if outermost and not clusters else clusters[0]

        def keyed(part: pd.DataFrame) -> pd.DataFrame:
            keys = reader.group_keys(part, [key])
            return part.assign(**{_KEY: keys.to_numpy()[:, 0]})

        frame = frame.map_partitions(keyed, meta=keyed(make_meta(frame))).shuffle(on=_KEY)
        return replace(self, frame=frame.persist(), outermost=outermost)

    def _outermost(self, groups: list[Term], clusters: list[Term]) -> Term:
        """Find the factor that holds all the others, and check that the clusters hold it."""
        terms = list(dict.fromkeys(groups + clusters))
        meta = self.reader.group_keys(make_meta(self.frame), terms)
        keys = self.frame.map_partitions(self.reader.group_keys, terms, meta=meta)
        cells = keys.drop_duplicates().persist()
        (counts,) = dask.compute({term.name: cells[term.name].nunique() for term in terms})
        outermost = min(groups, key=lambda group: counts[group.name])

        def is_nested(inner: str, outer: str) -> bool:
            return inner == outer or len(cells[[inner, outer]].drop_duplicates()) == counts[inner]

        for inner in groups:
            if not is_nested(inner.name, outermost.name):
                raise ClmError(
                    f"{inner.name!r} and {outermost.name!r} are crossed, which ties all the rows "
                    "together, so the fit cannot be done by partition. Use a frame in memory."
                )
        if clusters and not is_nested(outermost.name, clusters[0].name):
            raise ClmError(CUTS_THROUGH)
        return outermost


def _visit(frame: pd.DataFrame, call: tuple[Any, ...]) -> Any:
    reader, function, arguments = call
    with idle_blas(True):  # Dask supplies the parallelism
        return function(reader, frame, *arguments)
