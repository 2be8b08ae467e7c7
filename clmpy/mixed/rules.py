"""Integration rules: the ways to integrate the random effects out of the likelihood."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar

from clmpy.errors import ClmError
from clmpy.likelihood.model import Model
from clmpy.mixed.grouping import Grouping
from clmpy.mixed.information import location_information
from clmpy.mixed.laplace import laplace
from clmpy.mixed.modes import Integral, Integrand, Mode
from clmpy.mixed.pattern import Pattern
from clmpy.mixed.propagation import CORRECTION_NODES, CorrectedPropagation, Propagation
from clmpy.mixed.quadrature import Quadrature
from clmpy.numerics.arrays import Codes, Floats

MAX_NODES, MAX_GRID, MAX_DIMENSIONS = 100, 20_000, 4
_CLOSED_FORM_FROM, _LOUIS_FROM = 4, 8  # location columns; fewer are quicker to difference

# A rule set up for one batch. It returns None if it fails, and gets no mode unless it needs one.
Integrator = Callable[[Integrand, Mode], Integral | None]
ClosedForm = Callable[[Integrand, Mode], Floats]


class Rule(ABC):
    """An integration rule. It prints as the summary names it."""

    needs_mode: ClassVar[bool] = True

    @property
    @abstractmethod
    def nAGQ(self) -> int | str:
        """The value of `nAGQ=` that chooses this rule."""

    @abstractmethod
    def integrator(
        self, model: Model, groups: Codes, pattern: Pattern, grouping: Grouping
    ) -> Integrator:
        """Set the rule up for a batch."""

    def n_points(self, model: Model) -> int:
        """Return at how many values of the random effects each row is evaluated."""
        return 1

    def closed_form(self, model: Model, grouping: Grouping) -> ClosedForm | None:
        """Return a formula for the location parameters' information, if it beats differences."""
        return None

    def obstacle(self, model: Model, grouping: Grouping) -> str | None:
        """Say why the rule cannot be used for this model, if it cannot."""
        return None


@dataclass(frozen=True)
class Laplace(Rule):
    """Laplace's approximation, with the observed curvature at the joint mode."""

    nAGQ: ClassVar[int] = 1

    def integrator(
        self, model: Model, groups: Codes, pattern: Pattern, grouping: Grouping
    ) -> Integrator:
        """See `Rule.integrator`."""
        return laplace

    def closed_form(self, model: Model, grouping: Grouping) -> ClosedForm | None:
        """See `Rule.closed_form`."""
        wide = model.n_location >= _CLOSED_FORM_FROM
        return location_information if wide and not grouping.iterative else None

    def __str__(self) -> str:
        return "Laplace approximation"


@dataclass(frozen=True)
class _GaussHermite(Rule):
    nodes: int  # in each dimension

    def n_points(self, model: Model) -> int:
        return self.nodes**model.n_effects

    def obstacle(self, model: Model, grouping: Grouping) -> str | None:
        if grouping.crossed:
            return (
                "the grouping factors are crossed, so the likelihood does not split into small "
                "integrals. Use nAGQ='auto' or 'ep'"
            )
        if model.n_effects > MAX_DIMENSIONS:
            return (
                f"a row has {model.n_effects} random effects, and quadrature takes at most "
                f"{MAX_DIMENSIONS}. Use nAGQ='auto' or 'ep'"
            )
        if self.nodes > (most := min(MAX_NODES, int(MAX_GRID ** (1 / model.n_effects)))):
            grid = min(self.nodes, 10**9) ** model.n_effects
            return (
                f"that is {grid:,} nodes and {24e-6 * model.n_effects * grid:,.2f} MB for each "
                f"group. This model allows at most {most}; nAGQ='auto' finds how many are needed"
            )
        return None

    def _quadrature(self, model: Model, pattern: Pattern, grouping: Grouping) -> Quadrature:
        return Quadrature(pattern, [model.widths[f] for f in grouping.chain], self.nodes)


@dataclass(frozen=True)
class AdaptiveQuadrature(_GaussHermite):
    """Gauss-Hermite quadrature, centred and scaled at each group's mode (Liu and Pierce 1994)."""

    @property
    def nAGQ(self) -> int:
        """See `Rule.nAGQ`."""
        return self.nodes

    def integrator(
        self, model: Model, groups: Codes, pattern: Pattern, grouping: Grouping
    ) -> Integrator:
        """See `Rule.integrator`."""
        return self._quadrature(model, pattern, grouping).adaptive

    def closed_form(self, model: Model, grouping: Grouping) -> ClosedForm | None:
        """See `Rule.closed_form`."""

        def louis(integrand: Integrand, mode: Mode) -> Floats:
            quadrature = self._quadrature(model, integrand.pattern, grouping)
            return quadrature.location_information(integrand, mode)

        return louis if model.n_location >= _LOUIS_FROM and len(grouping.chain) == 1 else None

    def __str__(self) -> str:
        return f"adaptive Gauss-Hermite, {self.nodes} nodes"


@dataclass(frozen=True)
class PlainQuadrature(_GaussHermite):
    """Gauss-Hermite quadrature with the same nodes for every group."""

    needs_mode = False

    @property
    def nAGQ(self) -> int:
        """See `Rule.nAGQ`."""
        return -self.nodes

    def integrator(
        self, model: Model, groups: Codes, pattern: Pattern, grouping: Grouping
    ) -> Integrator:
        """See `Rule.integrator`."""
        return self._quadrature(model, pattern, grouping).plain

    def __str__(self) -> str:
        return f"plain Gauss-Hermite, {self.nodes} nodes"


@dataclass(frozen=True)
class ExpectationPropagation(Rule):
    """Expectation propagation, corrected by quadrature where the innermost groups allow that."""

    sweeps: int | None = None  # if given, so many sweeps and no correction: a cheap, rough value
    nAGQ: ClassVar[str] = "ep"

    def integrator(
        self, model: Model, groups: Codes, pattern: Pattern, grouping: Grouping
    ) -> Integrator:
        """See `Rule.integrator`."""
        if pattern.copies is not None:
            raise ClmError(
                "Expectation propagation takes no group weights. Use quadrature, which allows "
                f"{MAX_DIMENSIONS} random effects on a row, or nAGQ=1 for Laplace's approximation."
            )
        depths = accumulate(model.widths[f] for f in grouping.chain)
        inner = [
            f for f, depth in zip(grouping.chain, depths, strict=True) if depth in CORRECTION_NODES
        ]
        if self.sweeps or not inner:
            return Propagation(self.sweeps)
        return CorrectedPropagation(groups[inner], [model.effects_of[f] for f in inner])

    def __str__(self) -> str:
        return "expectation propagation"


def rule_for(nAGQ: int) -> Rule:
    """Return the rule that a number of nodes stands for."""
    if nAGQ == 1:
        return Laplace()
    return AdaptiveQuadrature(nAGQ) if nAGQ > 0 else PlainQuadrature(-nAGQ)
