"""Log-posteriors: a prior, plus the fit's likelihood with its random effects integrated or not."""

from typing import NamedTuple

import numpy as np

from clmpy.bayes.space import Space
from clmpy.errors import ClmError
from clmpy.fitting.fit import Fit
from clmpy.likelihood import bounds as chain
from clmpy.mixed.modes import Integrand
from clmpy.mixed.pattern import Pattern
from clmpy.numerics.arrays import Floats
from clmpy.numerics.information import dense, made_definite
from clmpy.numerics.newton import OptimizerOptions, maximize
from clmpy.numerics.objective import Evaluation, Objective, impossible

_DECREMENT, _MAX_ITERATIONS = 1e-8, 500


class Peak(NamedTuple):
    """The normal curve that matches a density at its mode: u = mode + root @ standard normals."""

    mode: Floats
    value: float
    root: Floats  # triangular


class Marginal(Objective):
    """The log-posterior of the parameters alone, as an `Objective` of u. For one thread only."""

    exact_information = False
    size = 0.0

    def __init__(self, space: Space, likelihood: Objective) -> None:
        self._space, self._likelihood = space, likelihood
        self.size = self._likelihood.size

    def __call__(self, x: Floats, information: bool = False) -> Evaluation:
        """Evaluate at a point of the space."""
        with np.errstate(all="ignore"):
            inside, log_prior, pull = self._space(x)
            if not _usable(inside, log_prior):
                return impossible(x)
            point = self._likelihood(inside)
            return Evaluation(x, point.value + log_prior, pull(point.gradient))

    def peak(self) -> Peak:
        """Find the mode. The priors make sure of one, even where the likelihood has none."""
        if not (start := self(self._space.start)).value > -np.inf:
            raise ClmError(
                "Some answers have probability zero where the search for the posterior's mode "
                "starts. Check the units of any offset, and the range of the prior on sigma."
            )
        options = OptimizerOptions(_DECREMENT / self.size, _MAX_ITERATIONS, hessian=False)
        optimum = maximize(self, start.x, options, information=self._curvature(start.x))
        assert optimum
        root = np.linalg.inv(np.linalg.cholesky(self._curvature(optimum.x))).T
        return Peak(optimum.x, optimum.value, root)

    def _curvature(self, u: Floats) -> Floats:
        return made_definite(dense(self.observed_information(u)))


class Joint:
    """The log-posterior of u followed by the standard normal b behind the random effects.

    Nothing is integrated, so it is exact for any link and for crossed factors too.
    """

    def __init__(self, space: Space, fit: Fit) -> None:
        assert fit.grouping
        self._space, self._rows = space, fit.scaled_rows
        self.pattern = Pattern(self._rows.groups, fit.model.effects_of, fit.grouping)

    def __call__(self, x: Floats) -> Evaluation:
        """Evaluate at a point of the space with its b."""
        model, rows, pattern = self._space.model, self._rows, self.pattern
        b = x[model.size :]
        with np.errstate(all="ignore"):
            inside, log_prior, pull = self._space(x[: model.size])
            if not _usable(inside, log_prior):
                return impossible(x)
            integrand = Integrand.of(model, rows, pattern, inside)
            point = integrand.at(b)
            given = integrand.conditional(point)
            gradient, slope = chain.gradient(model, rows, given.row_gradient()), point.slope()
            by_loading = slope * b[pattern.column]
            gradient[model.layout.random] = (rows.effects @ by_loading.T)[model.cov_entries]
            by_b = pattern.transposed_times(integrand.loadings, slope) - b
            return Evaluation(x, point.value + log_prior, np.concatenate([pull(gradient), by_b]))


def _usable(inside: Floats, log_prior: float) -> bool:
    """Say whether a point is short of overflow, where a link's shape would be refused."""
    return bool(log_prior > -np.inf and inside @ inside < 1e100)
