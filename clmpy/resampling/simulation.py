"""Simulated responses and randomized residuals."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.columns import plain
from clmpy.design.new_rows import planned_rows
from clmpy.errors import ClmError, check_choice, check_count
from clmpy.likelihood.rows import Rows
from clmpy.links import Probit
from clmpy.numerics.arrays import Codes, Floats, Indices
from clmpy.prediction.predictor import Linearised, LinearPredictor, RandomMode
from clmpy.prediction.probabilities import Distribution, inverse_scale, observed_bounds

MAX_DRAWS = 500_000_000
_MANY_LEVELS = 100


def generator(seed: Any) -> np.random.Generator:
    """Read `seed=`."""
    if isinstance(seed, np.random.RandomState):  # NumPy 1 cannot make a Generator of it
        seed = seed.randint(2**31)
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise ClmError(
            f"seed= must be a whole number or a NumPy Generator, not {seed!r}."
        ) from None


def frequencies(analysis: Analysis, what: str) -> Indices:
    """Return how many observations each of the sample's rows is; fractions are refused."""
    sample = analysis.design.observations.sample
    if sample.weights is None:
        return np.ones(len(sample), dtype=np.int64)
    if analysis.survey:
        return (sample.weights > 0).astype(np.int64)
    if (sample.weights % 1).any():
        raise ClmError(f"{what} needs weights that are whole numbers of observations.")
    return sample.weights.astype(np.int64)


def sample_rows(analysis: Analysis, what: str) -> Rows:
    """Return the sample's rows, with duplicates not merged."""
    rows, row_of = analysis.design.rows, analysis.design.observations.row_of
    weights = frequencies(analysis, what).astype(float)
    return replace(rows if row_of is None else rows.take(row_of), weights=weights)


def copies(rows: Rows, count: int) -> Rows:
    """Repeat the rows, with groups of its own for each copy."""
    stack = rows.take(np.tile(np.arange(len(rows)), count))
    copy = np.arange(count, dtype=np.int32).repeat(len(rows))
    return replace(stack, groups=stack.groups + copy * (rows.groups.max(axis=1, keepdims=True) + 1))


def draw(at: Linearised, rows: Rows, rng: np.random.Generator) -> tuple[Indices, Codes, Floats]:
    """Draw new effects for the groups, then as many responses as each row's weight.

    Return the row, level and count of each distinct outcome, in the order of the rows.
    """
    fit, n = at.fit, len(rows)
    location = LinearPredictor(at, RandomMode())(rows)
    mean, loadings = location.mean, at.root.value.T @ rows.effects
    for codes, effects in zip(rows.groups, fit.model.effects_of, strict=True):
        draws = rng.standard_normal((len(effects), codes.max() + 1))
        mean = mean + np.einsum("xi,xi->i", loadings[effects], draws[:, codes])
    n_levels = fit.placed_levels.size
    singly = rows.weights.max() <= 1 or n_levels > max(_MANY_LEVELS, rows.weights.mean())
    if len(rows.nominal) > 1 or not singly:
        with np.errstate(all="ignore"):
            given = location._replace(mean=mean)
            shares = Distribution(at, rows, given).probabilities()
        counts = rng.multinomial(
            rows.weights.astype(np.int64), shares / shares.sum(axis=1, keepdims=True)
        )
        row, level = np.nonzero(counts)
        return row, level.astype(np.int32), counts[row, level].astype(float)
    # Cutting latent draws takes time in proportion to the observations, however many the levels.
    row = np.arange(n).repeat(rows.weights.clip(min=1).astype(np.intp))
    error, inv_scale = fit.link.ppf(rng.random(row.size)), inverse_scale(at, rows)
    latent = mean[row] + (error if inv_scale is None else error / inv_scale[row])
    level = fit.placed_levels[np.searchsorted(at.cuts.value[0], latent)].astype(np.intp)
    if rate := fit.model.family.guessing_at(at.free.value):
        guessed = rng.random(row.size) < rate
        level = np.where(guessed, rng.integers(fit.n_levels, size=row.size), level)
    kept = rows.weights[row] > 0
    return row[kept], level[kept].astype(np.int32), np.ones(np.count_nonzero(kept))


def simulate(analysis: Analysis, n: int, seed: Any, newdata: Any = None) -> pd.DataFrame:
    """Return n columns of simulated responses; a row of weight w appears w times."""
    check_count("n", n, 1)
    at, seen = Linearised.of(analysis.fit, tangents=False), analysis.design.observations
    if newdata is None:
        rows, index = sample_rows(analysis, "Simulation"), seen.sample.index
    else:
        planned = planned_rows(analysis.design, newdata)
        rows, index = planned.rows, planned.index
        _check_planned(at, rows, index)
    rng = generator(seed)
    if (total := n * int(rows.weights.sum())) > MAX_DRAWS:
        raise ClmError(
            f"That is {total:,} responses; the limit is {MAX_DRAWS:,}. Ask for fewer at a time."
        )
    step = max(1, 100_000 // len(rows))
    kind, columns = pd.CategoricalDtype(seen.response.levels, ordered=True), []
    for start in range(0, n, step):
        row, level, count = draw(at, copies(rows, size := min(step, n - start)), rng)
        row, level = row.repeat(count.astype(np.int64)), level.repeat(count.astype(np.int64))
        if row.size > size * np.count_nonzero(rows.weights):  # a row's draws came out sorted
            level = level[np.argsort(row + rng.random(row.size) / 2)]
        columns += [
            pd.Categorical.from_codes(codes, dtype=kind) for codes in level.reshape(size, -1)
        ]
    return pd.DataFrame(dict(enumerate(columns)), index.repeat(rows.weights.astype(np.int64)))


def _check_planned(at: Linearised, rows: Rows, index: pd.Index) -> None:
    """Refuse rows in which the fit gives the response no distribution."""
    faults = {"depend on an aliased parameter, as an empty cell does": ~at.estimable(rows)}
    if len(rows.nominal) > 1:
        with np.errstate(all="ignore"):
            distribution = Distribution(at, rows, LinearPredictor(at, RandomMode())(rows))
        faults["have nominal effects that make the thresholds cross"] = distribution.crossed
    for fault, mask in faults.items():
        if mask.any():
            raise ClmError(
                f"{mask.sum():,} rows of newdata {fault}, the first at index "
                f"{plain(index[mask.argmax()])!r}. Drop those rows, or simplify the model."
            )


def residuals(analysis: Analysis, kind: str, seed: Any) -> pd.Series:
    """Draw each observation's probability integral transform, and map it to a residual."""
    check_choice("kind", kind, ["surrogate", "quantile", "uniform"])
    fit, rows, seen = analysis.fit, analysis.design.rows, analysis.design.observations
    counts = frequencies(analysis, "A residual")
    if counts.sum() > MAX_DRAWS:
        raise ClmError(f"Each observation gets a residual, and the limit is {MAX_DRAWS:,}.")
    at = Linearised.of(fit, tangents=False)
    bounds = observed_bounds(at, rows, LinearPredictor(at, RandomMode("conditional"))(rows))
    inv_scale = inverse_scale(at, rows)
    ends = fit.link.cdf(bounds if inv_scale is None else bounds * inv_scale)
    if rate := fit.model.family.guessing_at(at.free.value):
        levels_below = np.array([rows.level + 1, rows.level])
        ends = (1 - rate) * ends + rate * levels_below / fit.n_levels
    upper, lower = (ends if seen.row_of is None else ends[:, seen.row_of]).repeat(counts, axis=1)
    share = (lower + (upper - lower) * generator(seed).random(upper.size)).clip(1e-300, 1 - 1e-16)
    values = (
        share if kind == "uniform" else (Probit() if kind == "quantile" else fit.link).ppf(share)
    )
    return pd.Series(values, seen.sample.index.repeat(counts), name=f"{kind} residual")
