"""A probit fit as a Thurstonian model, and the variation between its respondents.

A `Function` takes the internal parameters, real or complex, as one vector or a stack of them, so
that it can be differentiated by the complex step and profiled.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.coding import Coding, reference_mix
from clmpy.design.columns import Factor, label
from clmpy.design.terms import Variable
from clmpy.errors import ClmError, check_choice
from clmpy.inference.profiles import Profiler
from clmpy.numerics.arrays import Floats
from clmpy.prediction.predictor import Linearised
from clmpy.results.notes import warnings_of
from clmpy.sensory.estimands import IDENTITY, POSITIVE, Estimand, Scale
from clmpy.significance import NullDistribution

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
        self, function: Function, scale: Scale = IDENTITY, null: float | None = None
    ) -> Estimand:
        """Estimate a function of the parameters."""
        fit, measure = self.fit, partial(self._value_and_gradient, function)
        value = float(function(fit.x))
        on_boundary = value <= scale.low + 1e-8
        profiler = cache(lambda: self._profiler.of(measure, scale.low, is_interior=not on_boundary))
        found = Estimand(value, math.nan, None if self.robust else profiler, scale, null)
        if on_boundary:
            return replace(found, value=scale.low, note="on the boundary")
        if not math.isnan(error := self.error(function)):
            distribution = NullDistribution.each(fit, lambda: measure(fit.x)[1] @ fit.axes)
            return replace(found, error=error, distribution=distribution)
        if fit.diverged and not self.robust:
            # The estimate is infinite if exactly one of its profile limits is.
            ends = [profiler().limit(1.0, side) for side in (-1, 1)]
            if len(open_ends := [end for end in ends if math.isinf(end)]) == 1:
                return replace(found, value=open_ends[0], note="diverges to infinity")
        return replace(found, value=math.nan, note="undetermined")

    def error(self, function: Function) -> float:
        """Return the delta-method standard error; NaN unless the estimate is finite and unique."""
        at, gradient = self.linearised, self._value_and_gradient(function, self.fit.x)[1]
        tangents = gradient @ at.directions
        free = at.undetermined(tangents, float(np.linalg.norm(gradient)))
        return math.nan if free else math.sqrt(at.variance(tangents))

    def linear(self, part: str, weights: Floats) -> Function:
        """Return a weighted sum of the location, scale or threshold parameters."""
        block = getattr(self.layout, part)
        return lambda x: self.fit.to_reported(x)[..., block] @ weights

    def condition(self, given: Mapping[Variable, int]) -> Condition:
        """Return the design row with `given` predictors from those rows, others at their origin."""
        design = self.design
        values = {}
        for variable, column in design.observations.predictors.items():
            if not isinstance(column, Factor):
                matrix = np.atleast_2d(column)
                at_origin = design.scale.centres.get(variable, np.zeros(len(matrix)))
                values[variable] = matrix[:, given[variable]] if variable in given else at_origin
            elif variable in given:
                values[variable] = np.eye(1, len(column.levels), column.codes[given[variable]])[0]
            else:
                values[variable] = self.origin(variable)
        location, scale, nominal, *effects = (coding.row(values) for coding in self._codings())
        return Condition(location, scale, nominal, np.concatenate([np.empty(0), *effects]))

    def origin(self, variable: Variable) -> Floats:
        """Return the level weights at which a factor's contrasts are zero, or its first level's."""
        factor = self.design.observations.predictors[variable]
        assert isinstance(factor, Factor)
        return reference_mix(self._codings(), variable, len(factor.levels))

    def described_origin(self, variables: list[Variable]) -> str:
        """Describe the values at which `condition` holds these predictors."""
        return ", ".join(self._described(variable) for variable in variables)

    def notes(self) -> Iterator[str]:
        """Yield notes on the underlying fit, with its warnings."""
        yield f"Probit fit of {self.analysis.nobs:,.10g} responses: {self.analysis.description}."
        yield from map(str, warnings_of(self.analysis))
        if self.analysis.survey:
            yield "Errors, limits and tests follow the survey design."
        elif (self.design.observations.weights % 1).any():
            yield "The weights are fractional, but errors, limits and tests treat them as counts."

    def _value_and_gradient(self, function: Function, x: Floats) -> tuple[float, Floats]:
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


class RandomQuantity(NamedTuple):
    """A quantity whose value for one respondent is mean + unit × (loading @ random effects)."""

    mean: Function
    unit: Function
    loading: Floats


class Panel:
    """One grouping factor of a mixed fit, and the quantities that vary over it."""

    def __init__(self, probit: ProbitFit, respondent: str | None) -> None:
        names = [group.name for group in probit.analysis.formulas.groups]
        self.name = names[0] if respondent is None else respondent
        check_choice("respondent", self.name, names)
        self._probit, self._grouping = probit, names.index(self.name)
        self._others = [name for name in names if name != self.name]
        self._effects = probit.fit.model.effects_of[self._grouping]
        self.quantities: dict[str, RandomQuantity] = {}

    @classmethod
    def of(cls, probit: ProbitFit, respondent: str | None) -> "Panel | None":
        """Find the respondents, who are by default the first grouping factor."""
        if probit.fit.model.blocks:
            return cls(probit, respondent)
        refuse_respondent(respondent)
        return None

    def add(self, name: str, quantity: RandomQuantity) -> dict[str, Estimand]:
        """Register a quantity and return the row of its sd, unless it has no random effect."""
        loading = quantity.loading[self._effects]
        if not loading.any():
            return {}
        self.quantities[name] = quantity._replace(loading=loading)

        def sd(x: Any) -> Any:
            spread = loading @ self._probit.fit.scaling.covariance_root(x)[..., self._effects, :]
            return quantity.unit(x) * np.sqrt((spread * spread).sum(axis=-1))

        # With several effects, a zero sd also removes correlations: `anova` tests that.
        null = 0.0 if len(self._effects) == 1 else None
        found, fit = self._probit.estimand(sd, POSITIVE, null), self._probit.fit
        if fit.for_variances is not fit and fit.for_variances.at_supremum:
            adjusted = ProbitFit(replace(self._probit.analysis, fit=fit.for_variances))
            found = replace(found, adjusted=adjusted.estimand(sd, POSITIVE))
        return {f"sd_{name}": found}

    def table(self, alpha: float) -> pd.DataFrame:
        """Tabulate individual estimates, with errors that include parameter uncertainty."""
        return pd.concat(
            [self._individual_estimates(name, alpha) for name in self.quantities], ignore_index=True
        )

    def notes(self) -> Iterator[str]:
        """Yield notes that name the respondents' grouping factor."""
        yield f"Estimates are for the median {self.name!r}."
        if self._others:
            yield (
                f"The sds are between levels of {self.name!r}, and leave out the effects on "
                f"{', '.join(map(repr, self._others))}. respondent= chooses another factor."
            )

    def _individual_estimates(self, name: str, alpha: float) -> pd.DataFrame:
        fit, at, quantity = self._probit.fit, self._probit.linearised, self.quantities[name]
        effects = fit.reported_effects[self._grouping]
        modes, slopes = (
            effects.modes @ quantity.loading,
            quantity.loading @ fit.mode_jacobians[self._grouping] @ fit.axes.T,
        )

        def individual(x: Any) -> Any:
            moved = modes + (x - fit.x) @ slopes.T
            return (
                np.expand_dims(quantity.mean(x), -1) + np.expand_dims(quantity.unit(x), -1) * moved
            )

        conditional_variance = quantity.unit(fit.x) ** 2 * (
            effects.covariances @ quantity.loading @ quantity.loading
        )
        tangents = fit.jvp(at.directions, individual)
        value = np.where(at.undetermined(tangents, 1.0), np.nan, individual(fit.x))
        if np.isnan(value).all():
            raise ClmError(f"The fit does not determine {name}, or its individual values.")
        error = np.sqrt(at.variance(tangents) + conditional_variance.clip(0))
        null = at.null_distribution(tangents, conditional_variance.clip(0))
        z = null.critical(alpha)
        levels = self._probit.design.groups[self._grouping].levels
        columns = {
            "respondent": [":".join(map(label, v)) if isinstance(v, tuple) else v for v in levels],
            "term": name,
            "estimate": value,
            "std_error": error,
            **null.columns(),
            "lower": value - z * error,
            "upper": value + z * error,
        }
        return pd.DataFrame(columns)


def refuse_respondent(respondent: str | None) -> None:
    """Refuse `respondent=` where there are no random effects."""
    if respondent is not None:
        raise ClmError(f"respondent= needs a clmm fit, with a term such as (1 | {respondent}).")
