"""A probit fit, read as a Thurstonian model.

A `Function` takes the optimiser's parameters, real or complex, alone or stacked, so that the core
can differentiate and profile it.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from clmpy.analysis import Analysis
from clmpy.design.coding import Coding, reference_mix
from clmpy.design.columns import Factor
from clmpy.design.terms import Variable
from clmpy.errors import ClmError
from clmpy.inference.profiles import Profiler
from clmpy.numerics.arrays import Floats
from clmpy.prediction.predictor import Linearised
from clmpy.results.notes import warnings_of
from clmpy.sensory.estimands import LINE, Estimand, Scale

MAX_LEVELS = 2_000
Function = Callable[[Any], Any]


class Condition(NamedTuple):
    """One row of the design."""

    location: Floats
    scale: Floats
    nominal: Floats
    effects: Floats


class ProbitFit:
    """Functions of a fit's parameters, with their standard errors and profiles."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.fit, self.design = analysis, analysis.fit, analysis.design
        family = self.fit.model.family
        if family.link.name != "probit":
            raise ClmError(
                f"d-prime assumes normal percepts, but this fit has the {family.link.name} link. "
                "Refit with link='probit'."
            )
        if family.guessing != 0:
            raise ClmError("A Thurstonian model has no guessing rate. Refit without guessing=.")
        if not self.fit.at_supremum:
            raise ClmError("d-prime needs a fit that reached its maximum. See convergence().")
        if (count := len(self.design.observations.response.levels)) > MAX_LEVELS:
            raise ClmError(
                f"The response has {count:,} levels, and the limit for d-prime is "
                f"{MAX_LEVELS:,}. Round the response."
            )
        self.layout = self.fit.full_model.layout
        self.linearised = Linearised.of(self.fit)
        self._profiler = Profiler(analysis)
        self.robust = self.fit.options.cov_type != "nonrobust"

    def estimand(
        self, function: Function, scale: Scale = LINE, null: float | None = None
    ) -> Estimand:
        """Estimate a function of the parameters."""
        fit, measure = self.fit, partial(self._measure, function)
        value = float(function(fit.x))
        on_edge = value <= scale.low + 1e-8
        profiler = cache(lambda: self._profiler.of(measure, scale.low, is_interior=not on_edge))
        found = Estimand(value, math.nan, None if self.robust else profiler, scale, null)
        if on_edge:
            return replace(found, value=scale.low, note="on the boundary")
        if not math.isnan(error := self.error(function)):
            return replace(found, error=error)
        if fit.diverged and not self.robust:
            # It runs off to infinity if its profile falls on the other side alone.
            ends = [profiler().limit(1.0, side) for side in (-1, 1)]
            if len(open_ends := [end for end in ends if math.isinf(end)]) == 1:
                return replace(found, value=open_ends[0], note="runs to infinity")
        return replace(found, value=math.nan, note="undetermined")

    def error(self, function: Function) -> float:
        """Give the standard error, or NaN if the function has no one finite estimate."""
        at, gradient = self.linearised, self._measure(function, self.fit.x)[1]
        tangents = gradient @ at.directions
        free = at.undetermined(tangents, float(np.linalg.norm(gradient)))
        return math.nan if free else math.sqrt(at.variance(tangents))

    def linear(self, part: str, weights: Floats) -> Function:
        """Give a weighted sum of the location, scale or threshold parameters."""
        block = getattr(self.layout, part)
        return lambda x: self.fit.to_reported(x)[..., block] @ weights

    def condition(self, given: Mapping[Variable, int]) -> Condition:
        """Take some predictors from the given rows of the data, and the rest at their origin."""
        design = self.design
        values = {}
        for variable, column in design.observations.predictors.items():
            if not isinstance(column, Factor):
                lines = np.atleast_2d(column)
                at_origin = design.scale.centres.get(variable, np.zeros(len(lines)))
                values[variable] = lines[:, given[variable]] if variable in given else at_origin
            elif variable in given:
                values[variable] = np.eye(1, len(column.levels), column.codes[given[variable]])[0]
            else:
                values[variable] = self.origin(variable)
        location, scale, nominal, *effects = (coding.row(values) for coding in self._codings())
        return Condition(location, scale, nominal, np.concatenate([np.empty(0), *effects]))

    def origin(self, variable: Variable) -> Floats:
        """Give the mix of a factor's levels at which its contrasts are zero, or its first level."""
        factor = self.design.observations.predictors[variable]
        assert isinstance(factor, Factor)
        return reference_mix(self._codings(), variable, len(factor.levels))

    def described_origin(self, variables: list[Variable]) -> str:
        """Say where `condition` holds these predictors."""
        return ", ".join(self._described(variable) for variable in variables)

    def notes(self) -> Iterator[str]:
        """Yield what a reader should know of the fit itself."""
        yield f"Probit fit of {self.analysis.nobs:,.10g} answers: {self.analysis.description}."
        yield from map(str, warnings_of(self.analysis))
        if (self.design.observations.weights % 1).any():
            yield "The weights are fractional, yet errors, limits and tests take them for counts."

    def _measure(self, function: Function, x: Floats) -> tuple[float, Floats]:
        return float(function(x)), self.fit.scaling.jvp(x, np.eye(x.size), function)

    def _described(self, variable: Variable) -> str:
        column = self.design.observations.predictors[variable]
        if not isinstance(column, Factor):
            centre = self.design.scale.centres.get(variable, [0])
            return f"{variable.name} = {', '.join(f'{value:g}' for value in centre)}"
        if (mix := self.origin(variable)).max() < 1:
            return f"the average over {variable.name}"
        return f"{variable.name} = {column.levels[mix.argmax()]!r}"

    def _codings(self) -> list[Coding]:
        return [self.design.location, self.design.scale, self.design.nominal, *self.design.random]
