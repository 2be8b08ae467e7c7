"""A design with its fit: names for the parameters, and refits."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from clmpy.design.design import Design, make_design
from clmpy.design.terms import Formulas, Term
from clmpy.errors import ClmError, suggest
from clmpy.fitting.estimation import Starter, estimate
from clmpy.fitting.fit import Fit
from clmpy.fitting.problem import ModelOptions, Problem, ScaledProblem, check_size
from clmpy.fitting.scaling import CollinearEffectsError
from clmpy.fitting.starts import thresholds_only
from clmpy.fitting.survey_design import SurveyDesign
from clmpy.fitting.warm_starts import projected
from clmpy.likelihood.family import Family
from clmpy.likelihood.model import Model
from clmpy.likelihood.thresholds import Thresholds
from clmpy.numerics.arrays import Floats, Indices
from clmpy.numerics.unlocked import cached_property


@dataclass(frozen=True)
class Parameters:
    """Labels in the layout of the full model."""

    design: Design
    model: Model
    placed_levels: Indices

    @cached_property
    def cut_names(self) -> list[str]:
        """Such as ``1|2``."""
        labels = self.design.observations.response.labels
        return [*map("|".join, pairwise(labels[k] for k in self.placed_levels.tolist()))]

    @cached_property
    def names(self) -> list[str]:
        """A unique name for each parameter."""
        design, model = self.design, self.model
        thresholds = self.cut_names if model.thresholds.flexible else model.thresholds.names
        names = [
            *thresholds,
            *(f"{cut}.{column}" for column in design.nominal.names[1:] for cut in thresholds),
            *design.location.names,
            *(f"scale.{column}" for column in design.scale.names),
            *(block.name for block in model.parameters if block.name),
        ]
        for row, column in zip(*model.cov_entries, strict=True):
            (group, term), other = design.effects[row], design.effects[column].term
            names.append(f"sd({term}|{group})" if row == column else f"cor({other},{term}|{group})")
        if len(set(names)) < len(names):  # a column may be called "spacing" or "guessing"
            counts, location = Counter(names), model.layout.location
            for j in [*range(location.start, location.stop), *range(len(names))]:
                while counts[names[j]] > 1:
                    counts[names[j]] -= 1
                    names[j] = f"`{names[j]}`"
                    counts[names[j]] += 1
        return names

    @cached_property
    def roles(self) -> np.ndarray:
        """threshold, nominal, location, scale, link, guessing, sd or cor."""
        model, roles = self.model, self.model.by_parameter("role", object)
        roles[model.layout.random] = np.where(model.cov_diagonal, "sd", "cor")
        return roles

    @property
    def infinite_boundary(self) -> list[str]:
        """The name of the link's shape, if its boundary is at infinity."""
        shaped = self.model.family.shaped
        return [self.names[self.model.layout.family.start]] if shaped and shaped.power < 0 else []

    @property
    def fixed(self) -> slice:
        """All but the variance components."""
        return slice(self.model.layout.random.start)

    @cached_property
    def order(self) -> Indices:
        """The order for tables: in each random term, the sds come before the correlations."""
        model, (row, column) = self.model, self.model.cov_entries
        block = np.searchsorted([effects.stop for _, effects in model.blocks], row, side="right")
        random = model.layout.random.start + np.lexsort((row, column, row != column, block))
        return np.concatenate([np.arange(model.layout.random.start), random])

    def of_term(self, part: str, term: Term) -> Indices:
        """Return the indices of a location, scale or nominal term's parameters."""
        columns = np.array(getattr(self.design, part).columns_of(term), dtype=np.intp)
        if part != "nominal":
            return columns + getattr(self.model.layout, part).start
        size = self.model.thresholds.size
        return (columns[:, None] * size + np.arange(size)).ravel()


@dataclass(frozen=True)
class Analysis:
    """A design and its fit: the input to inference, prediction and reports."""

    design: Design
    fit: Fit

    @cached_property
    def parameters(self) -> Parameters:
        """Names and roles."""
        return Parameters(self.design, self.fit.full_model, self.fit.placed_levels)

    @property
    def formulas(self) -> Formulas:
        """The terms."""
        return self.design.formulas

    @property
    def description(self) -> str:
        """All the formulas, on one line."""
        sides = {"scale": self.formulas.scale, "nominal": self.formulas.nominal}
        others = (f"{name} ~ {side}" for name, side in sides.items() if side)
        return "; ".join([str(self.formulas), *others])

    @property
    def survey(self) -> SurveyDesign | None:
        """The sampling design, if there are sampling weights."""
        return self.design.survey

    @property
    def nobs(self) -> float:
        """The number of observations: the sum of the frequencies, or a survey's number of rows."""
        if self.survey:
            return self.survey.n_rows
        return int(total) if (total := float(self.fit.level_counts.sum())).is_integer() else total

    @property
    def group_counts(self) -> list[int]:
        """How many groups each factor has."""
        return [count for count, _ in self.design.count_groups()]

    @property
    def aic(self) -> float:
        """Akaike's criterion."""
        return 2 * self.fit.model.size - 2 * self.fit.loglik

    @property
    def bic(self) -> float:
        """Schwarz's criterion."""
        return float(np.log(self.nobs)) * self.fit.model.size - 2 * self.fit.loglik

    def refit(self, formulas: Formulas, errors: bool = False) -> "Analysis":
        """Fit other terms to the stored variables, starting from this fit."""
        return self.reanalyse(make_design(self.design.observations, formulas), errors)

    def reanalyse(self, design: Design, errors: bool = False) -> "Analysis":
        """Fit another design of the same rows."""
        return analyse(design, self.fit.refit_options, self.starter(design), errors)

    def starter(self, design: Design) -> Starter | None:
        """Start a model of the same observations near this fit, if the rows are in memory."""
        if not design.in_memory:
            return None
        known = {effect: k for k, effect in enumerate(self.design.effects)}
        return projected(self.fit, [known.get(effect) for effect in design.effects])


def analyse(
    design: Design, options: ModelOptions, starter: Starter | None = None, errors: bool = True
) -> Analysis:
    """Fit a design."""
    _check_places(design, options)
    _check_size(design, options)
    _check_groups(design)
    data = design.data(options.cov_type == "cluster", options.control.threads)
    n_levels = len(design.observations.response.levels)
    problem = Problem(data, n_levels, options, design.blocks, design.survey)
    try:
        return Analysis(design, estimate(problem, starter, errors))
    except CollinearEffectsError as error:
        group, term = design.effects[error.effect]
        raise ClmError(
            f"The random effect {term!r} on {group!r} is constant, or a combination of the "
            "effects before it, so it has no variance of its own. Leave it out."
        ) from None


def _check_places(design: Design, options: ModelOptions) -> None:
    """Refuse options that depend on the levels' places, where those are in doubt."""
    response = design.observations.response
    if options.threshold != "flexible" and len(response.levels) > 2:
        response.require_places(f"threshold={options.threshold!r}")
    if options.guessing != 0 and len(response.levels) > 2:
        response.require_places("guessing")


def given_start(design: Design, start: Any) -> Starter:
    """Read `start=`: values by name, or in the order of `params` or of `conf_int()`."""

    def starter(problem: ScaledProblem) -> Floats:
        parameters = Parameters(design, problem.scaling.full, problem.placed_levels)
        names = [parameters.names[j] for j in parameters.order]
        values = dict(start) if isinstance(start, Mapping | pd.Series) else None
        if values is None and np.shape(start) not in [(len(names),), (parameters.fixed.stop,)]:
            raise ClmError(
                f"start= needs {parameters.fixed.stop} values, in the order of `params`, or a "
                f"dict by name. Its shape is {np.shape(start)}."
            )
        reported = problem.scaling.to_reported(thresholds_only(problem))
        place = {name: j for j, name in enumerate(parameters.names)}
        try:
            for name, value in (
                zip(names, start, strict=False) if values is None else values.items()
            ):
                if name not in place:
                    raise ClmError(f"there is no parameter {name!r}. {suggest(name, names)}")
                reported[place[name]] = 0 if np.isnan(value) else value
            with np.errstate(all="ignore"):
                x = problem.scaling.to_internal(reported)
            possible = np.isfinite(x).all() and problem.likelihood()(x).value > -np.inf
        except (TypeError, ValueError) as error:
            raise ClmError(f"start= cannot be used: {str(error).rstrip('.')}.") from None
        if not possible:
            raise ClmError(
                "start= gives some rows a probability of zero. The thresholds must "
                "increase, and each value must be in its range. Or leave start= out."
            )
        return x

    return starter


def _check_size(design: Design, options: ModelOptions) -> None:
    """Refuse a wide nominal or random part before its columns are built."""
    if len(design.nominal.names) > 10 or len(design.effects) > 10:
        seen = design.observations.examples
        count = len(seen.response.levels)
        placed = np.unique(seen.level).size if options.threshold == "flexible" else count
        r, p, s = (len(part.names) for part in (design.nominal, design.location, design.scale))
        family = Family(options.link, options.guessing, count)
        check_size(Model(Thresholds(options.threshold, placed - 1), family, r, p, s, design.blocks))


def _check_groups(design: Design) -> None:
    for term, (count, singles) in zip(design.formulas.groups, design.count_groups(), strict=True):
        if count < 2:
            raise ClmError(
                f"{term.name!r} has only one group, so it has no variance. Leave it out."
            )
        if singles == count:
            raise ClmError(
                f"Each group of {term.name!r} has a single observation, so its variance cannot be "
                "told from the error's. Leave it out, or group by something that repeats."
            )
