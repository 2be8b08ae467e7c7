"""Making sure that a parameter means the same in every imputation's fit.

What the caller chose must agree. What a fit took from its own data (knots, centres) is estimated
again from all the imputations together, and the fits are repeated with it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from clmpy.analysis import Analysis, analyse
from clmpy.design.columns import Column, Factor, same_values, take
from clmpy.design.design import make_design
from clmpy.design.expressions import Expression
from clmpy.design.observations import Observations
from clmpy.design.reading import extend
from clmpy.design.terms import Variable
from clmpy.errors import ClmError, quote
from clmpy.results.notes import failure_of

_CHOICES: dict[str, Callable[[Analysis], Any]] = {
    "formula": lambda analysis: analysis.description,
    "link": lambda analysis: str(analysis.fit.options.link),
    "threshold": lambda analysis: analysis.fit.options.threshold,
    "guessing": lambda analysis: analysis.fit.options.guessing,
    "nAGQ": lambda analysis: getattr(rule := analysis.fit.options.rule, "nAGQ", rule),
    "cov_type": lambda analysis: analysis.fit.options.cov_type,
    "small_sample": lambda analysis: analysis.fit.options.small_sample,
    "their design": lambda analysis: _design_arguments(analysis.design.observations),
}
_COUNTED_THRESHOLDS = 10
_SAME_LEVELS = "Give the column the same categories in each, and merge a level that is this rare."


@dataclass(frozen=True)
class Imputations:
    """Converged fits of one model, in one parametrisation. Build them with `of`."""

    analyses: list[Analysis]
    notes: list[str]

    @classmethod
    def of(cls, analyses: Sequence[Analysis]) -> "Imputations":
        """Check the fits, and refit those whose columns depend on their own data."""
        for name, choice in _CHOICES.items():
            require_same(name, map(choice, analyses), "Fit the same model to each imputation.")
        _require_converged(analyses)
        _require_same_response(analyses)
        recoded, names = _with_common_transforms(analyses)
        notes = []
        if names:
            notes.append(
                f"The constants of {quote(names)} differed between imputations. They were "
                "estimated from all the imputations together, and the fits were repeated."
            )
        aligned = in_common_parameters(recoded)
        _require_converged(aligned)
        return cls(aligned, notes)

    @property
    def first(self) -> Analysis:
        """The fit that supplies the names and the layout, which all share."""
        return self.analyses[0]

    @property
    def nobs(self) -> float:
        """The mean number of observations, which varies if a subset depends on imputed values."""
        mean = float(np.mean([analysis.nobs for analysis in self.analyses]))
        return int(mean) if mean.is_integer() else mean

    @property
    def residual_df(self) -> float:
        """The complete-data df of an estimate that has no `den_df` of its own."""
        return residual_df(self.analyses)

    @property
    def note(self) -> str:
        """The sentence under every table."""
        return f"Pooled over {len(self.analyses)} imputations."


def residual_df(analyses: Sequence[Analysis]) -> float:
    """Return the number of observations less that of parameters.

    A continuous response has a threshold for each observation. Like the baseline of a Cox model,
    those cost the other estimates next to nothing, so no more count than a rating scale has.
    """
    model, nobs = analyses[0].fit.model, np.mean([analysis.nobs for analysis in analyses])
    return max(float(nobs) - model.size + max(model.thresholds.size - _COUNTED_THRESHOLDS, 0), 1)


def require_same(what: str, values: Any, advice: str) -> None:
    """Refuse the first fit whose value is not that of the first fit."""
    first, *others = values
    for k, value in enumerate(others, start=1):
        if value == first:
            continue
        detail = f"fits[0] has {first!r}, and fits[{k}] has {value!r}"
        if isinstance(value, list):
            for own, other, place in [(first, value, k), (value, first, 0)]:
                if lacking := [item for item in own if item not in other]:
                    detail = f"fits[{place}] lacks {quote(lacking)}, which fits[{k - place}] has"
        raise ClmError(f"The fits differ in {what}: {detail}. {advice}")


def in_common_parameters(analyses: Sequence[Analysis]) -> list[Analysis]:
    """Refuse fits whose columns differ, and give the others one origin of the scale."""
    designs = [analysis.design for analysis in analyses]
    for variable in designs[0].formulas.predictors():
        columns = [design.observations.examples.predictors[variable] for design in designs]
        require_same(f"the levels of {variable.name!r}", map(_levels, columns), _SAME_LEVELS)
    advice = "Code the factors alike in each imputation."
    require_same("their parameters", (a.parameters.names for a in analyses), advice)
    for part in ("location", "scale", "nominal"):
        for pieces in zip(*(getattr(design, part).pieces for design in designs), strict=True):
            contrasts = (tuple(c.tolist() for _, c in p.parts if c is not None) for p in pieces)
            require_same(f"the contrasts of {pieces[0].term.name!r}", contrasts, advice)
    require_same(
        "their aliased columns",
        ([a.parameters.names[j] for j in np.flatnonzero(a.fit.aliased)] for a in analyses),
        "Merge sparse levels, or leave that term out.",
    )
    return _with_common_origin(analyses)


def _design_arguments(seen: Observations) -> list[str]:
    """List the parts of a survey design. Their columns may be named by imputation."""
    survey = seen.examples.sample.survey
    return list(survey.names) if survey else []


def _levels(column: Column) -> list[Any] | str:
    return list(column.levels) if isinstance(column, Factor) else "numbers"


def _require_converged(analyses: Sequence[Analysis]) -> None:
    for k, analysis in enumerate(analyses):
        if failure := failure_of(analysis):
            raise ClmError(f"fits[{k}] has not converged, so it cannot be pooled. {failure}")


def _require_same_response(analyses: Sequence[Analysis]) -> None:
    responses = [analysis.design.observations.response for analysis in analyses]
    name = responses[0].name
    advice = "Impute only values that were observed, or merge a rare level with its neighbour."
    require_same(f"the levels of {name!r}", (list(r.levels) for r in responses), advice)
    used = ([responses[0].levels[k] for k in a.fit.placed_levels] for a in analyses)
    require_same(f"the levels of {name!r} that occur", used, advice)


def _with_common_origin(analyses: Sequence[Analysis]) -> list[Analysis]:
    """Centre a scale column at one value, since the latent unit is the sd there."""
    own = [analysis.design.scale.centres for analysis in analyses]
    centres = {}
    for variable in dict.fromkeys(v for found in own for v in found):
        values = np.array([found[variable] for found in own if variable in found])
        centres[variable] = values.sum(axis=0) / np.count_nonzero(values, axis=0).clip(1)

    def recentred(analysis: Analysis) -> Analysis:
        design, found = analysis.design, analysis.design.scale.centres
        if all(v in found and np.allclose(found[v], c, 1e-12, 0) for v, c in centres.items()):
            return analysis
        scale = design.scale.centred(centres, design.observations.examples.predictors)
        return analyse(replace(design, scale=scale), analysis.fit.options)

    return [*map(recentred, analyses)]


def _with_common_transforms(analyses: Sequence[Analysis]) -> tuple[list[Analysis], list[str]]:
    """Refit with one set of constants for each transform; also return the transforms' names."""
    if not all(analysis.design.in_memory for analysis in analyses):  # there, none are estimated
        return list(analyses), []
    seen, formulas = [a.design.observations for a in analyses], analyses[0].formulas
    variables = [v for v in formulas.predictors() if not v.is_column and _differs(v, seen)]
    if not variables:
        return list(analyses), []
    common = {variable: _fitted_to_all(variable, seen) for variable in variables}
    refits = []
    for analysis, own in zip(analyses, seen, strict=True):
        again = extend(replace(own, expressions={**own.expressions, **common}), formulas, None, {})
        design = make_design(replace(again, warnings=own.warnings), formulas)
        refits.append(analyse(design, analysis.fit.options))
    return refits, [variable.name for variable in variables]


def _by_row(variable: Variable, seen: Observations) -> Column:
    column = seen.predictors[variable]
    return column if seen.row_of is None else take(column, seen.row_of)


def _differs(variable: Variable, seen: Sequence[Observations]) -> bool:
    """Return whether an expression is another function of its columns in some imputation."""
    values, first = [_by_row(variable, own) for own in seen], seen[0].expressions[variable]
    if all(len(own.sample) == len(seen[0].sample) for own in seen) and all(
        same_values(values[0], column) for column in values[1:]
    ):
        return False
    return not all(
        first.reproduces(own.sample.columns, rows, take(column, rows))
        for own, column in zip(seen, values, strict=True)
        for rows in _halves(own)
    )


def _halves(seen: Observations) -> Iterator[Any]:
    """Split the rows that count, so that a reduction such as x.mean() shows itself."""
    weights = seen.sample.weights
    rows = np.arange(len(seen.sample)) if weights is None else np.flatnonzero(weights)
    yield from (rows[::2], rows[1::2])


def _fitted_to_all(variable: Variable, seen: Sequence[Observations]) -> Expression:
    """Estimate an expression's constants from the imputations, stacked."""
    first, samples = seen[0].expressions[variable], [own.sample for own in seen]
    table: dict[str, Column] = {}
    for name in first.columns.values():
        parts: list[Any] = [sample.columns[name] for sample in samples]
        require_same(f"the levels of {name!r}", map(_levels, parts), _SAME_LEVELS)
        if isinstance(parts[0], Factor):
            table[name] = replace(parts[0], codes=np.concatenate([part.codes for part in parts]))
        else:
            table[name] = np.concatenate(parts)
    weights = np.concatenate([np.ones(len(s)) if s.weights is None else s.weights for s in samples])
    common, values = first.fit(table, weights.size, weights, copies=len(seen))
    rows = np.arange(len(samples[0]))
    # Neither x.mean() nor a value that the caller computed for each imputation can be shared.
    if not common.reproduces(table, rows[::2], take(values, rows[::2])) or any(
        _as_text(own.expressions[variable]) != _as_text(first) for own in seen
    ):
        raise ClmError(
            f"{variable.name} means something else in each imputation. Write its constants as "
            "numbers, or use mean(), sd(), median() or quantile(), which pool() can share."
        )
    return replace(common, pinned=True)


def _as_text(expression: Expression) -> list[str]:
    """Describe the caller's values that an expression holds."""
    return [repr(value) for value in expression.scope.values() if not callable(value)]
