"""What to fit: as the caller states it, and scaled for the optimizer."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from clmpy.errors import ClmError
from clmpy.fitting.control import Control
from clmpy.fitting.data import Data, InMemory
from clmpy.fitting.scaling import Scaling
from clmpy.fitting.survey_design import SurveyDesign
from clmpy.likelihood.family import Family
from clmpy.likelihood.model import Block, Model
from clmpy.likelihood.rows import Rows
from clmpy.likelihood.thresholds import Thresholds
from clmpy.links import Link
from clmpy.mixed.grouping import Grouping
from clmpy.mixed.rules import Laplace, Rule
from clmpy.numerics.arrays import Floats, Indices
from clmpy.numerics.objective import Objective, Penalized, Penalty

MAX_PARAMETERS, MAX_MIXED_PARAMETERS, MAX_STRUCTURED_LEVELS = 5_000, 2_000, 2_000

CovType = Literal["nonrobust", "robust", "cluster", "survey"]


@dataclass(frozen=True)
class ModelOptions:
    """A model's options apart from its terms."""

    link: Link
    threshold: str = "flexible"
    guessing: float | None = 0.0  # None if estimated
    rule: Rule | Literal["auto", "ep"] | None = None  # unless it is a rule, see `integration`
    cov_type: CovType = "nonrobust"
    control: Control = Control()
    small_sample: bool = False
    weight_type: Literal["frequency", "sampling"] | None = None  # as the caller gave it
    fallback: Literal["merged", "exact"] | None = None  # replaces a solver that fell short


@dataclass(frozen=True)
class ScaledProblem:
    """A problem as the optimizer sees it.

    Its columns are standardized, and it has no aliased column and no row of zero weight. Under
    flexible thresholds it has no unused response level either.
    """

    model: Model
    data: Data
    counts: Floats  # the weight at each of the model's levels
    scaling: Scaling  # the map to the parameters that are reported
    placed_levels: Indices  # the declared levels that the model's levels stand for
    grouping: Grouping | None = None  # this and the rule are None without random effects
    rule: Rule | None = None
    penalty: Penalty | None = None  # added to the log-likelihood

    @property
    def may_have_two_modes(self) -> bool:
        """Whether a group's effect can have two modes, which breaks a rule centred on one."""
        return bool(self.rule and self.rule.needs_mode and not self.model.family.log_concave)

    def likelihood(self) -> Objective:
        """Make the log-likelihood, with any penalty."""
        objective = self.data.likelihood(self.model, self.grouping, self.rule)
        return Penalized(objective, self.penalty) if self.penalty else objective

    def on_rows(self, rows: Rows) -> "ScaledProblem":
        """Scale other rows in the same way. They may use only the levels that have a place."""
        data = InMemory(self.scaling.scale_rows(_placed(self.placed_levels, rows)), threads=1)
        return replace(self, data=data, grouping=self.grouping and data.grouping(self.model))

    def without_random(self) -> "ScaledProblem":
        """Set the random effects to zero."""
        return replace(self, model=replace(self.model, blocks=()), grouping=None, rule=None)

    def without_scale(self) -> "ScaledProblem":
        """Set the scale effects to zero."""
        data = self.data.transform(lambda rows: replace(rows, scale=rows.scale[:0]))
        return replace(self, model=replace(self.model, n_scale=0), data=data)

    def with_family(self, family: Family) -> "ScaledProblem":
        """Use another link or guessing rate."""
        return replace(self, model=replace(self.model, family=family))


@dataclass(frozen=True)
class Problem:
    """Data in the caller's units, and the model for them."""

    data: Data
    n_levels: int  # used or not
    options: ModelOptions
    blocks: tuple[Block, ...] = ()
    survey: SurveyDesign | None = None

    @classmethod
    def of(
        cls, rows: Rows, n_levels: int, options: ModelOptions, blocks: tuple[Block, ...] = ()
    ) -> "Problem":
        """State a problem for rows in memory."""
        return cls(InMemory(rows, options.control.threads), n_levels, options, blocks)

    def with_rows(self, rows: Rows) -> "Problem":
        """State the same model for other rows in memory."""
        return self.of(rows, self.n_levels, self.options, self.blocks)

    def scaled(self) -> ScaledProblem:
        """Check the problem's size, and scale it."""
        options, template = self.options, self.data.template
        weighted = template.group_weights is not None
        overall = self.data.transform(Rows.with_overall_weights) if weighted else self.data
        counts = overall.level_counts(self.n_levels)
        if np.count_nonzero(counts) < 2:
            raise ClmError("Every response is at the same level, so there is nothing to model.")
        placed = (
            np.flatnonzero(counts) if options.threshold == "flexible" else np.arange(counts.size)
        )
        data = self.data.transform(partial(_placed, placed))
        full = Model(
            Thresholds(options.threshold, placed.size - 1),
            Family(options.link, options.guessing, self.n_levels),
            len(template.nominal),
            len(template.location),
            len(template.scale),
            self.blocks,
        )
        check_size(full)
        grouping = data.grouping(full) if self.blocks else None
        solver = options.fallback or options.control.solver
        grouping = grouping and data.with_solver(full, grouping, solver)
        rule = _first_rule(options, full, grouping) if grouping else None
        scaling = Scaling.of(full, data, float(counts.sum()))
        data = data.transform(scaling.scale_rows)
        return ScaledProblem(scaling.model, data, counts[placed], scaling, placed, grouping, rule)


def _placed(levels: Indices, rows: Rows) -> Rows:
    """Drop the rows of no overall weight, and number the levels by their place in `levels`."""
    rows = rows.with_overall_weights().weighted()
    if levels[-1] == levels.size - 1:
        return rows
    return replace(rows, level=np.searchsorted(levels, rows.level).astype(np.int32))


def _first_rule(options: ModelOptions, model: Model, grouping: Grouping) -> Rule:
    """Return the rule to start with, or refuse one that cannot be used."""
    if not isinstance(rule := options.rule, Rule):
        return Laplace()
    if reason := rule.obstacle(model, grouping):
        raise ClmError(f"nAGQ={rule.nAGQ!r} is not possible: {reason}.")
    return rule


def check_size(model: Model) -> None:
    """Refuse a model with too many parameters."""
    thresholds = model.thresholds
    levels = thresholds.n_cuts + 1
    if not thresholds.flexible and levels * model.n_nominal > MAX_STRUCTURED_LEVELS:
        raise ClmError(
            f"Structured thresholds allow {MAX_STRUCTURED_LEVELS // model.n_nominal:,} levels "
            f"here, and the response has {levels:,}. Round it, or use threshold='flexible'."
        )
    most = MAX_MIXED_PARAMETERS if model.blocks else MAX_PARAMETERS
    if model.size > most and not model.banded:
        raise ClmError(
            f"With {levels:,} response levels, this model has {model.size:,} parameters and would "
            f"need {40e-9 * model.size**2:,.1f} GB; the limit is {most:,}. Drop terms or random "
            "slopes, or round the response."
        )
