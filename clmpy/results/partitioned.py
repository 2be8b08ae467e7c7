"""Results of fits to a Dask frame: the same, less what would need all the rows in one place."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import pandas as pd

from clmpy.analysis import Analysis, given_start
from clmpy.design.design import Design, make_design
from clmpy.design.terms import Formulas
from clmpy.errors import ClmError
from clmpy.fitting.problem import ModelOptions
from clmpy.partitioned.analysis import PartitionedAnalysis, analyse_partitions, is_nested_in
from clmpy.partitioned.data import refuse
from clmpy.partitioned.frames import Partitions
from clmpy.partitioned.prediction import gathered_modes, lazily, predicted
from clmpy.partitioned.survey import read_again, read_frame
from clmpy.prediction.predict import fitted_values
from clmpy.prediction.predictor import RandomMode
from clmpy.results.arguments import callers_namespace
from clmpy.results.notes import notes_of
from clmpy.results.results import CLMMResult, CLMResult, Result
from clmpy.results.updating import revised

_SAME_FIT = 1e-3  # in the log-likelihood


def _refused(name: str) -> Callable[..., NoReturn]:
    def method(*_arguments: Any, **_options: Any) -> NoReturn:
        """Not available for a fit to a Dask frame."""
        refuse(f"{name}()")

    return method


class PartitionedResult(Result):
    """What a fit to a Dask frame does differently."""

    _analysis: PartitionedAnalysis
    _partitioned = True

    bootstrap = _refused("bootstrap")
    brant_test = _refused("brant_test")
    goodness_of_fit = _refused("goodness_of_fit")
    marginal_effects = _refused("marginal_effects")
    model_matrices = _refused("model_matrices")
    residuals = _refused("residuals")
    simulate = _refused("simulate")

    @property
    def fittedvalues(self) -> Any:
        """Each row's probability of its observed level, as a lazy Dask Series."""
        return lazily(self._analysis, pd.Series(dtype=float), fitted_values)

    def update(self, formula: str | None = None, data: Any = None, **changes: Any) -> Any:
        """Refit with changes, or on other data. Any column of the fit's frame may be used."""
        formulas, choices = revised(self._analysis, formula, changes)
        known = self._analysis.partitions
        seen, partitions = read_again(
            known, formulas, data, callers_namespace(), changes, any_rows=True
        )
        return _fitted(make_design(seen, formulas), partitions, choices, changes.get("start"))

    def anchored(self, anchors: tuple[float, float] | None = None, **options: Any) -> pd.DataFrame:
        """Express the fit on the metric of the levels, as in memory but without `metric`."""
        if options.get("metric"):
            refuse("metric=True")
        return super().anchored(anchors, **options)

    def _in_memory(self, purpose: str) -> NoReturn:
        refuse(purpose)

    def _nesting(self) -> Any:
        return is_nested_in

    def _predicted(self, predictor: Any, data: Any, mode: RandomMode) -> Any:
        return predicted(self._analysis, data, mode, predictor)

    def _observing(self, wide: Formulas, data: Any, namespace: Mapping[str, Any]) -> Analysis:
        analysis = self._analysis
        seen, partitions = read_again(analysis.partitions, wide, data, namespace, {})
        design = make_design(seen, analysis.formulas)
        again = analyse_partitions(design, partitions, analysis.fit.refit_options, errors=False)
        if data is not None and abs(again.fit.loglik - analysis.fit.loglik) > _SAME_FIT:
            raise ClmError(
                "The model fits data= differently, so its rows differ from the fit's. Pass the "
                "original frame with the new columns added, or fit anew."
            )
        return again


class PartitionedCLMResult(PartitionedResult, CLMResult):
    """A cumulative link model fitted to a Dask frame."""

    anode = _refused("anode")  # it counts covariate patterns, which a mixed fit's does not


class PartitionedCLMMResult(PartitionedResult, CLMMResult):
    """A cumulative link mixed model fitted to a Dask frame."""

    def __init__(self, analysis: Analysis) -> None:
        super().__init__(analysis)
        # The notes take a pass over the partitions, which may be gone when a summary is printed.
        self._fit_notes = list(notes_of(analysis))

    def ranef(self) -> pd.DataFrame:
        """Tabulate the conditional modes, in the order of a fit in memory."""
        return gathered_modes(self._analysis)

    def icc(self, alpha: float = 0.05) -> pd.DataFrame:
        """Give each factor's share of the latent variance, if the error's is the same for all."""
        if self._analysis.formulas.scale:
            refuse("With scale effects, icc()")
        return super().icc(alpha)


def fit_partitions(
    texts: tuple[str, str | None, str | None],
    frame: Any,
    namespace: Mapping[str, Any],
    choices: ModelOptions,
    *,
    start: Any,
    **reading: Any,
) -> CLMResult | CLMMResult:
    """Fit `clm` or `clmm` to a Dask frame."""
    formulas, seen, partitions = read_frame(texts, frame, namespace, **reading)
    return _fitted(make_design(seen, formulas), partitions, choices, start)


def _fitted(
    design: Design, partitions: Partitions, choices: ModelOptions, start: Any
) -> CLMResult | CLMMResult:
    starter = None if start is None else given_start(design, start)
    analysis = analyse_partitions(design, partitions, choices, starter)
    return (PartitionedCLMMResult if design.blocks else PartitionedCLMResult)(analysis)
