"""Results of fits to a Dask frame: the same, less what would need all the rows in one place."""

from collections.abc import Mapping
from typing import Any, NoReturn

import dask
import pandas as pd

from clmpy.analysis.analysis import given_start
from clmpy.design.design import make_design
from clmpy.errors import ClmError
from clmpy.fitting.problem import Choices
from clmpy.inference.variances import conditional_modes
from clmpy.models.results import CLMMResult, CLMResult, Result
from clmpy.partitioned.analysis import PartitionedAnalysis, analyse_partitions, is_nested_in
from clmpy.partitioned.frames import read_frame
from clmpy.partitioned.prediction import lazily, predicted
from clmpy.prediction.predict import fitted_values
from clmpy.prediction.shifts import Treatment

_IN_MEMORY_ONLY = (
    *("add1", "anchored", "anode", "bootstrap", "brant_test", "goodness_of_fit", "icc"),
    *("marginal_effects", "marginal_means", "model_matrices", "residuals", "simulate"),
    *("step", "update"),
)


def _refuse(what: str) -> NoReturn:
    raise ClmError(f"{what} needs the rows in memory, not in a Dask frame.")


class PartitionedResult(Result):
    """What a fit to a Dask frame does differently."""

    _analysis: PartitionedAnalysis
    _partitioned = True

    def __getattribute__(self, name: str) -> Any:
        if name in _IN_MEMORY_ONLY:
            return lambda *_args, **_options: _refuse(f"{name}()")
        return super().__getattribute__(name)

    @property
    def fittedvalues(self) -> Any:
        """Each row's probability of its observed level, as a lazy Dask Series."""
        return lazily(self._analysis, pd.Series(dtype=float), fitted_values)

    def _in_memory(self, purpose: str) -> NoReturn:
        _refuse(purpose)

    def _nesting(self) -> Any:
        return is_nested_in

    def _predicted(self, predictor: Any, data: Any, treatment: Treatment) -> Any:
        return predicted(self._analysis, data, treatment, predictor)

    def anova(self, type: int = 2, test: str | None = None) -> pd.DataFrame:
        """Test each term by likelihood ratio, of type 1 or 2."""
        if type == 3 or test == "Wald":
            _refuse("A type 3 or Wald test of terms")
        return super().anova(type, test)

    def drop1(self, test: str | None = None) -> pd.DataFrame:
        """Test each location term that no other contains, by likelihood ratio."""
        return super().drop1(_ratio_only(test))

    def nominal_test(self, test: str | None = None) -> pd.DataFrame:
        """Test whether each term acts alike on all thresholds, by likelihood ratio."""
        return super().nominal_test(_ratio_only(test))

    def scale_test(self, test: str | None = None) -> pd.DataFrame:
        """Test whether each location term changes the scale too, by likelihood ratio."""
        return super().scale_test(_ratio_only(test))


class PartitionedCLMResult(PartitionedResult, CLMResult):
    """A cumulative link model fitted to a Dask frame."""


class PartitionedCLMMResult(PartitionedResult, CLMMResult):
    """A cumulative link mixed model fitted to a Dask frame."""

    def ranef(self) -> pd.DataFrame:
        """Tabulate the conditional modes, partition by partition."""
        return pd.concat(
            dask.compute(*self._analysis.on_partitions(conditional_modes)), ignore_index=True
        )


def fit_partitions(
    texts: tuple[str, str | None, str | None],
    frame: Any,
    namespace: Mapping[str, Any],
    choices: Choices,
    *,
    start: Any,
    **reading: Any,
) -> CLMResult | CLMMResult:
    """Fit `clm` or `clmm` to a Dask frame."""
    if choices.cov_type != "nonrobust":
        _refuse(f"cov_type={choices.cov_type!r}")
    formulas, seen, partitions = read_frame(texts, frame, namespace, **reading)
    design = make_design(seen, formulas)
    starter = None if start is None else given_start(design, start)
    analysis = analyse_partitions(design, partitions, choices, starter)
    return (PartitionedCLMMResult if design.blocks else PartitionedCLMResult)(analysis)


def _ratio_only(test: str | None) -> str | None:
    return _refuse("A Wald test of terms") if test == "Wald" else test
