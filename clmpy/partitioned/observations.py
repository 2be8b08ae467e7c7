"""A Dask frame as `Observations`: reading it, reading it again, and aligning two fits of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dask.dataframe.utils import make_meta

from clmpy.design.columns import Extent
from clmpy.design.design import Design, make_design
from clmpy.design.observations import LARGE_WEIGHT, Observations, RemoteObservations
from clmpy.design.reading import read_names, resolve_names
from clmpy.design.source import Source, is_partitioned
from clmpy.design.terms import Formulas, Term, Variable
from clmpy.errors import ClmError, check_choice
from clmpy.fitting.data import Data, SideBySide
from clmpy.fitting.survey_design import SurveyDesign
from clmpy.partitioned.data import PartitionedData
from clmpy.partitioned.partitions import Partitions, Reader
from clmpy.partitioned.scan import scan
from clmpy.partitioned.survey import scan_survey


def read_frame(
    texts: tuple[str, str | None, str | None],
    data: Any,
    namespace: Mapping[str, Any],
    *,
    weights: Any,
    cluster: Any,
    levels: Any,
    missing: str,
) -> tuple[Formulas, Observations]:
    """Do for a Dask frame what `read_data` does in memory."""
    check_choice("missing", missing, ["drop", "raise"])
    source = Source(make_meta(data))
    formulas, expressions, names = read_names(texts, source, namespace, [weights, cluster])
    reader = Reader(names, expressions, weights, cluster, missing)
    return formulas, PartitionedObservations(formulas, data, reader, levels)


class PartitionedObservations(RemoteObservations):
    """The complete rows of a Dask frame."""

    def __init__(self, formulas: Formulas, frame: Any, reader: Reader, levels: Any) -> None:
        self._frame, self._levels = frame.copy(), levels  # with all its columns, for `read_again`
        self._formulas, partitions = formulas, Partitions.of(frame, reader)
        designs: dict[tuple[Term, ...], SurveyDesign] = {}
        n_outside = 0
        if survey := reader.survey:
            if formulas.groups or survey.group_weights or survey.replicates is not None:
                raise ClmError(
                    "On a Dask frame, sampling weights go with neither random terms nor "
                    "replicates. Use clm with cluster= and strata=, or a frame in memory."
                )
            reader, designs[()], n_outside = scan_survey(partitions)
            partitions = replace(partitions, reader=reader)
        self._scan = scan(partitions, formulas, levels, n_outside)
        self.partitions = partitions.shuffled(formulas.groups)
        super().__init__(self._scan.examples)
        for seen in (self, self.examples):
            seen.survey_designs.update(designs)

    @property
    def weighting(self) -> dict[str, Any]:
        """See `Observations.weighting`."""
        reader = self.partitions.reader
        return {"weights": reader.weights, "cluster": reader.cluster}

    @property
    def has_fractional_weights(self) -> bool:
        """See `Observations.has_fractional_weights`."""
        return self._scan.fractional

    @property
    def weights_look_sampled(self) -> bool:
        """See `Observations.weights_look_sampled`. It goes by the first partition."""
        if self._scan.level_counts.sum() < LARGE_WEIGHT * self._scan.n_rows:
            return False
        job = partial(
            _look_sampled, self.partitions.reader, make_design(self.examples, self._formulas)
        )
        return any(self.partitions.map(job, only=slice(1)))

    def extent(self, variable: Variable) -> Extent | None:
        """See `Observations.extent`."""
        return self._scan.extents.get(variable)

    def map(self, design: Design, function: Callable[[Design], Any], whole: bool) -> list[Any]:
        """See `Design.map`."""
        return self.partitions.map_batches([design.examples], function, whole)

    def data(self, design: Design, clustered: bool) -> Data:
        """See `Design.data`."""
        found = self._scan
        return PartitionedData(
            self.partitions, design.examples, found.level_counts, found.n_rows, clustered
        )

    def side_by_side(self, designs: Sequence[Design]) -> SideBySide:
        """See `RemoteObservations.side_by_side`."""
        owners = [self._comparable(design.observations) for design in designs]
        examples, readers = [d.examples for d in designs], [o.partitions.reader for o in owners]
        partitions = self._holding(owners)

        def map_rows(function: Callable[..., Any]) -> list[Any]:
            return partitions.map_batches(examples, partial(_on_rows, function), readers=readers)

        common = slice(min(len(d.rows) for d in examples))  # two scans find different examples
        templates = [d.rows.take(common) for d in examples]
        return SideBySide(templates, self._scan.level_counts.sum(), map_rows)

    def same_groups(self, term: Term, other: Observations, other_term: Term) -> bool:
        """See `RemoteObservations.same_groups`."""
        if term == other_term:
            return True
        counts, count_pairs = self._holding([self._comparable(other)]).count([term, other_term])
        return counts[term] == counts[other_term] == count_pairs(term, other_term)

    def read_again(
        self,
        formulas: Formulas,
        data: Any,
        namespace: Mapping[str, Any],
        changes: Mapping[str, Any],
        any_rows: bool,
    ) -> Observations:
        """See `RemoteObservations.read_again`. `changes` may give weights, cluster or levels."""
        if not (data is None or is_partitioned(data)):
            raise ClmError("This fit's rows are in a Dask frame, so data= must be one too.")
        frame, old = self._frame if data is None else data, self.partitions.reader
        same_rows = self._is_in(frame, [self.response.variable] if any_rows else None)
        if not (same_rows or any_rows):
            raise ClmError(
                "In data=, the rows differ from the fit's. Pass the original frame with "
                "the new columns added, or fit anew."
            )
        known = old.expressions if same_rows else {}
        expressions, names = resolve_names(formulas, known, Source(make_meta(frame)), namespace)
        if same_rows:  # the old columns are read too, since their missing values chose the rows
            names += old.all_names
        arguments = {name: changes[name] for name in ("weights", "cluster") if name in changes}
        reader = replace(old, names=names, expressions=expressions, **arguments)
        same_response = formulas.response == self.response.variable
        levels = changes.get("levels", self._levels if same_response else None)
        result = PartitionedObservations(formulas, frame, reader, levels)
        if same_rows and result._scan.n_rows != self._scan.n_rows:
            raise ClmError(
                f"The fit has {self._scan.n_rows:,} rows, and these {result._scan.n_rows:,} "
                "complete ones are not the same, so the two fits could not be compared. If a new "
                "column has missing values, drop those rows and fit both models anew."
            )
        return result

    def _is_in(self, frame: Any, variables: list[Variable] | None = None) -> bool:
        """Return whether a frame has these rows, going by some variables or else all columns."""
        if frame.expr._name == self._frame.expr._name:  # Dask's token of the same computation
            return True
        reader = self.partitions.reader
        if not set(reader.all_names) <= set(Source(make_meta(frame)).names):
            return False
        variables = variables or [Variable.column(name) for name in reader.all_names]
        return Partitions.of(frame, reader).checksum(variables) == self.partitions.checksum(
            variables
        )

    def _comparable(self, other: Observations) -> "PartitionedObservations":
        if not isinstance(other, PartitionedObservations):
            raise ClmError("A fit to a Dask frame can be compared only with others of its kind.")
        first, second = (
            (each._scan.n_rows, each._scan.checksum, each.response.labels) for each in (self, other)
        )
        if first != second:
            raise ClmError(
                "The fits use different rows, weights or responses, so they are not comparable."
            )
        return other

    def _holding(self, others: Sequence["PartitionedObservations"]) -> Partitions:
        """Return partitions that have the columns of these observations and of the others."""
        if all(other is self for other in others):
            return self.partitions
        everyone = list(dict.fromkeys([self, *others]))
        readers = [each.partitions.reader for each in everyone]
        joint = replace(
            readers[0],
            names=[name for reader in readers for name in reader.all_names],
            expressions={v: e for reader in readers for v, e in reader.expressions.items()},
        )
        for owner in everyone:
            if all(each._is_in(owner._frame) for each in everyone):
                return Partitions.of(owner._frame, joint)
        raise ClmError(
            "The fits come from Dask frames with different columns, so their rows cannot be "
            "matched. Fit both to one frame that has all the columns."
        )


def _look_sampled(reader: Reader, examples: Design, frame: Any) -> bool:
    design = reader.design(examples, frame)
    return bool(design and design.observations.weights_look_sampled)


def _on_rows(function: Callable[..., Any], *designs: Design) -> Any:
    return function(*(design.rows for design in designs))
