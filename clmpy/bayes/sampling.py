"""Handing a log-posterior to nutpie's NUTS."""

import importlib
import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from clmpy.bayes.density import Joint, Marginal
from clmpy.bayes.space import Space
from clmpy.errors import ClmError, check_count
from clmpy.fitting.fit import Fit
from clmpy.inference.anchoring.anchors import is_number
from clmpy.mixed.rules import Laplace
from clmpy.numerics.arrays import Floats, Indices
from clmpy.resampling.answers import generator
from clmpy.resampling.parallel import is_interactive

_DISPERSION = 1.5  # of the chains' starts, in posterior sds
_ARVIZ_NAMES = {"logp": "lp", "depth": "tree_depth", "mean_tree_accept": "acceptance_rate"}


def extra(name: str) -> Any:
    """Import nutpie or arviz, or say how to install them."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=FutureWarning, module="arviz")  # its news
            return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            'Posteriors need nutpie and ArviZ. In the clmpy folder: pip install ".[bayes]"'
        ) from error


@dataclass(frozen=True)
class Settings:
    """How long and how carefully to sample."""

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
    """The chains, one after another."""

    x: Floats  # (draws, parameters), in the fit's coordinates inside
    b: list[Floats]  # by grouping factor, (draws, groups, q)
    members: list[Indices]  # those groups' codes
    statistics: dict[str, Any]  # the sampler's, each (chains, draws)


def sample(fit: Fit, space: Space, settings: Settings, seed: Any) -> Draws:
    """Sample in coordinates in which the normal curve at the mode is standard.

    NUTS then needs few steps for a draw, and little tuning.
    """
    rng, size = generator(seed), fit.model.size
    marginal = Marginal(space, fit.likelihood(fit.rule and Laplace()))
    mode, top, root = marginal.peak()
    joint = Joint(space, fit) if fit.model.blocks else None

    def log_density(z: Floats) -> tuple[float, Floats]:
        u = mode + root @ z[:size]
        _, value, gradient, _ = joint(np.concatenate([u, z[size:]])) if joint else marginal(u)
        gradient[:size] = gradient[:size] @ root
        return (float(value - top) if math.isfinite(value) else -math.inf), gradient

    n_effects = joint.pattern.size if joint else 0
    z, statistics = _nuts(log_density, size + n_effects, settings, rng, fit)
    x = np.array([space(u).x for u in mode + z[:, :size] @ root.T])
    if not joint:
        return Draws(x, [], [], statistics)
    members, span = list(joint.pattern.members), joint.pattern.span
    b = [z[:, size:][:, span[f]].reshape(len(z), own.size, -1) for f, own in enumerate(members)]
    return Draws(x, b, members, statistics)


def _nuts(
    log_density: Any, size: int, settings: Settings, rng: np.random.Generator, fit: Fit
) -> tuple[Floats, dict[str, Any]]:
    nutpie = extra("nutpie")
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
        blocking=False,  # blocking, it would pass off an interrupted run as a whole one
    )
    try:
        trace = sampler.wait()
    except KeyboardInterrupt:
        sampler.cancel()
        raise
    recorded = trace["sample_stats"].data_vars.items()
    statistics = {_ARVIZ_NAMES.get(name, name): v.to_numpy() for name, v in recorded if v.ndim == 2}
    return trace["posterior"]["z"].to_numpy().reshape(-1, size), statistics
