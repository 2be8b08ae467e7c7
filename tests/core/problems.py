"""Small random problems in array form, for testing the likelihoods directly."""

import numpy as np

from clmpy import links
from clmpy.likelihood.family import Family
from clmpy.likelihood.model import Block, Model
from clmpy.likelihood.rows import Rows
from clmpy.likelihood.thresholds import Thresholds
from tests import oracles

LINKS = ["logit", "probit", "cloglog", "loglog", "cauchit", "aranda-ordaz", "log-gamma", "t"]
N_LEVELS = 5


def problem(
    link="logit", threshold="flexible", guessing=0.0, groups=(), widths=(), n=60, full=True
):
    """A model, its rows and a parameter vector. `widths` lists (factor, effects) per block."""
    rng = np.random.default_rng(1)
    ends = np.cumsum([0] + [width for _, width in widths])
    blocks = tuple(Block(f, slice(*ends[k : k + 2])) for k, (f, _) in enumerate(widths))
    effects = rng.normal(size=(ends[-1], n))
    effects[ends[:-1]] = 1 + 0.1 * effects[ends[:-1]]
    rows = Rows(
        level=rng.integers(N_LEVELS, size=n, dtype=np.int32),
        weights=rng.uniform(0.5, 1.5, n),
        nominal=np.vstack([np.ones(n), rng.uniform(-1, 1, (2 * full, n))]),
        location=rng.normal(size=(2, n)),
        scale=rng.normal(size=(2 * full, n)),
        offset=rng.normal(0, 0.2, n),
        scale_offset=rng.normal(0, 0.1, n) if full else None,
        effects=effects,
        groups=np.array(groups, dtype=np.int32).reshape(-1, n),
    )
    thresholds = Thresholds(threshold, N_LEVELS - 1)
    family = Family(links.get(link), guessing, N_LEVELS)
    model = Model(thresholds, family, len(rows.nominal), 2, len(rows.scale), blocks)
    x = rng.uniform(-0.1, 0.1, model.size)
    x[: thresholds.size] += thresholds.nearest(np.array([-1.5, -0.5, 0.5, 1.5]))
    x[model.layout.family] += 0.4
    x[model.layout.random] += 0.2 + 0.3 * model.cov_diagonal
    return model, rows, x


def as_oracle(model, rows, x):
    """The same model and fixed parameters for `tests.oracles`."""
    family, free = model.family, x[model.layout.family]
    oracle = oracles.Model(
        rows.level,
        N_LEVELS,
        rows.location.T,
        rows.scale.T,
        rows.nominal[1:].T,
        rows.weights,
        rows.offset,
        0.0 if rows.scale_offset is None else rows.scale_offset,
        family.link.name,
        model.thresholds.structure,
        getattr(family.link_at(free), "shape", None),
        family.guessing_at(free),
    )
    return oracle, x[: model.layout.family.start]
