"""Log-posterior densities, and sampling them with nutpie's NUTS (Hoffman and Gelman 2014)."""

import importlib
import math
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from clmpy.bayes.priors import Parametrisation
from clmpy.errors import ClmError, check_count
from clmpy.fitting.control import is_interactive
from clmpy.fitting.fit import Fit
from clmpy.inference.anchoring import is_number
from clmpy.likelihood import bounds as chain
from clmpy.mixed.modes import Integrand
from clmpy.mixed.pattern import Pattern
from clmpy.mixed.rules import Laplace
from clmpy.numerics.arrays import Floats, Indices
from clmpy.numerics.information import dense, made_definite
from clmpy.numerics.newton import OptimizerOptions, maximize
from clmpy.numerics.objective import Evaluation, Objective, impossible
from clmpy.resampling.simulation import generator

_DECREMENT, _MAX_ITERATIONS = 1e-8, 500
_DISPERSION = 1.5  # of the chains' starts, in posterior sds
_ARVIZ_NAMES = {"logp": "lp", "depth": "tree_depth", "mean_tree_accept": "acceptance_rate"}


class NormalApproximation(NamedTuple):
    """The normal approximation at the posterior mode: u = mode + root @ z, with z ~ N(0, I)."""

    mode: Floats
    value: float  # the log-posterior there
    root: Floats  # upper triangular; root @ root.T is the covariance


class MarginalPosterior(Objective):
    """The log-posterior of u, with any random effects integrated out. Not thread-safe."""

    exact_information = False
    size = 0.0

    def __init__(self, parametrisation: Parametrisation, likelihood: Objective) -> None:
        self._parametrisation, self._likelihood = parametrisation, likelihood
        self.size = self._likelihood.size

    def __call__(self, x: Floats, information: bool = False) -> Evaluation:
        """Return the log-posterior and its gradient at u = `x`."""
        with np.errstate(all="ignore"):
            internal, log_prior, vjp = self._parametrisation(x)
            if not _is_finite(internal, log_prior):
                return impossible(x)
            point = self._likelihood(internal)
            return Evaluation(x, point.value + log_prior, vjp(point.gradient))

    def approximation(self) -> NormalApproximation:
        """Find the mode. The priors are proper, so it exists even under separation."""
        if not (start := self(self._parametrisation.start)).value > -np.inf:
            raise ClmError(
                "Some responses have probability zero where the search for the posterior's mode "
                "starts. Check the units of any offset, and the range of the prior on sigma."
            )
        options = OptimizerOptions(_DECREMENT / self.size, _MAX_ITERATIONS, hessian=False)
        optimum = maximize(self, start.x, options, information=self._information(start.x))
        assert optimum
        root = np.linalg.inv(np.linalg.cholesky(self._information(optimum.x))).T
        return NormalApproximation(optimum.x, optimum.value, root)

    def _information(self, u: Floats) -> Floats:
        return made_definite(dense(self.observed_information(u)))


class JointPosterior:
    """The log-posterior of (u, b), where the random effects are Λb and b ~ N(0, I).

    Nothing is integrated, so it is exact for any link and for crossed factors too.
    """

    def __init__(self, parametrisation: Parametrisation, fit: Fit) -> None:
        assert fit.grouping
        self._parametrisation, self._rows = parametrisation, fit.scaled_rows
        self.pattern = Pattern(self._rows.groups, fit.model.effects_of, fit.grouping)

    def __call__(self, x: Floats) -> Evaluation:
        """Return the log-posterior and its gradient at x = (u, b)."""
        model, rows, pattern = self._parametrisation.model, self._rows, self.pattern
        b = x[model.size :]
        with np.errstate(all="ignore"):
            internal, log_prior, vjp = self._parametrisation(x[: model.size])
            if not _is_finite(internal, log_prior):
                return impossible(x)
            integrand = Integrand.of(model, rows, pattern, internal)
            point = integrand.at(b)
            given = integrand.conditional(point)
            gradient, slope = chain.gradient(model, rows, given.row_gradient()), point.slope
            loading_gradient = slope * b[pattern.column]
            gradient[model.layout.random] = (rows.effects @ loading_gradient.T)[model.cov_entries]
            b_gradient = pattern.transposed_times(integrand.loadings, slope) - b
            return Evaluation(
                x, point.value + log_prior, np.concatenate([vjp(gradient), b_gradient])
            )


def _is_finite(internal: Floats, log_prior: float) -> bool:
    """Return whether a point is far from overflow, at which a link's shape would be invalid."""
    return bool(log_prior > -np.inf and internal @ internal < 1e100)


def import_extra(name: str) -> Any:
    """Import nutpie or arviz, or raise an error that says how to install them."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=FutureWarning, module="arviz")  # on import
            return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            'Posteriors need nutpie and ArviZ. In the clmpy folder: pip install ".[bayes]"'
        ) from error


@dataclass(frozen=True)
class Settings:
    """The sampler's settings, validated."""

    draws: int
    chains: int
    tune: int
    target_accept: float

    def __post_init__(self) -> None:
        for name, least in [("draws", 10), ("chains", 1), ("tune", 20)]:
            check_count(name, getattr(self, name), least)
        if not (is_number(self.target_accept) and 0 < self.target_accept < 1):
            raise ClmError(f"target_accept= must lie between 0 and 1, not {self.target_accept!r}.")


@dataclass(frozen=True)
class Draws:
    """The draws of all chains, concatenated."""

    x: Floats  # (draws, parameters), the fit's internal parameters
    b: list[Floats]  # by grouping factor, (draws, groups, q)
    members: list[Indices]  # those groups' codes
    statistics: dict[str, Any]  # the sampler's, each (chains, draws)


def sample(fit: Fit, parametrisation: Parametrisation, settings: Settings, seed: Any) -> Draws:
    """Sample by NUTS, in coordinates z that whiten the normal approximation at the mode.

    NUTS then needs few steps for a draw, and little tuning.
    """
    rng, size = generator(seed), fit.model.size
    marginal = MarginalPosterior(parametrisation, fit.likelihood(fit.rule and Laplace()))
    mode, at_mode, root = marginal.approximation()
    joint = JointPosterior(parametrisation, fit) if fit.model.blocks else None

    def log_density(z: Floats) -> tuple[float, Floats]:
        u = mode + root @ z[:size]
        _, value, gradient, _ = joint(np.concatenate([u, z[size:]])) if joint else marginal(u)
        gradient[:size] = gradient[:size] @ root
        return (float(value - at_mode) if math.isfinite(value) else -math.inf), gradient

    n_effects = joint.pattern.size if joint else 0
    z, statistics = _nuts(log_density, size + n_effects, settings, rng, fit)
    x = np.array([parametrisation(u).x for u in mode + z[:, :size] @ root.T])
    if not joint:
        return Draws(x, [], [], statistics)
    members, span = list(joint.pattern.members), joint.pattern.span
    b = [z[:, size:][:, span[f]].reshape(len(z), own.size, -1) for f, own in enumerate(members)]
    return Draws(x, b, members, statistics)


def _nuts(
    log_density: Any, size: int, settings: Settings, rng: np.random.Generator, fit: Fit
) -> tuple[Floats, dict[str, Any]]:
    nutpie = import_extra("nutpie")
    model = nutpie.compiled_pyfunc.from_pyfunc(
        size,
        lambda: log_density,
        lambda *_seeds: lambda z: {"z": z.copy()},
        [np.dtype(float)],
        [(size,)],
        ["z"],
        make_initial_point_fn=lambda seed: generator(seed).normal(0, _DISPERSION, size),
    )
    sampler = nutpie.sample(
        model,
        draws=int(settings.draws),
        tune=int(settings.tune),
        chains=int(settings.chains),
        target_accept=float(settings.target_accept),
        seed=int(rng.integers(2**63)),
        cores=1,  # chains would only contend for the GIL; large data are threaded by rows
        save_warmup=False,
        progress_bar=fit.options.control.progress and is_interactive(),
        blocking=False,  # a blocking call returns an interrupted run as if it were complete
    )
    try:
        trace = sampler.wait()
    except KeyboardInterrupt:
        sampler.cancel()
        raise
    recorded = trace["sample_stats"].data_vars.items()
    statistics = {_ARVIZ_NAMES.get(name, name): v.to_numpy() for name, v in recorded if v.ndim == 2}
    return trace["posterior"]["z"].to_numpy().reshape(-1, size), statistics
