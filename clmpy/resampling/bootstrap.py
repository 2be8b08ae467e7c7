"""The bootstrap of a fit's parameters, and of a likelihood ratio."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.errors import ClmError, check_count, warn
from clmpy.fitting.batched import batched_refits, can_batch
from clmpy.fitting.control import QUIET_SECONDS, is_interactive
from clmpy.fitting.estimation import estimate
from clmpy.fitting.fit import Fit
from clmpy.fitting.problem import Problem
from clmpy.fitting.warm_starts import same_estimates
from clmpy.inference.comparison import aligned_rows, compare, is_nested_in, with_one_rule
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats
from clmpy.numerics.normal import critical_value
from clmpy.prediction.predictor import Linearised
from clmpy.report.document import Document, Printable
from clmpy.report.tables import Table
from clmpy.resampling.schemes import Scheme, scheme_for
from clmpy.resampling.simulation import draw, frequencies, generator

_STACKED_ROWS = 18_000
_MANY_FAILURES = 0.1
_MAX_RATINGS = 20  # a response with more levels is a measurement, whose extremes are rare
Result = TypeVar("Result")


@dataclass(frozen=True, repr=False)
class Bootstrap(Printable):
    """Estimates from refits of resampled data.

    Attributes
    ----------
    draws : DataFrame
        A row for each resample that gave a proper fit, by its number; a column for each
        parameter, sds and correlations included.
    failures : dict
        How many resamples were left out, by cause.
    estimates : Series
        The original fit's parameters.
    kind : str
        How the data were resampled.
    """

    draws: pd.DataFrame
    failures: dict[str, int]
    estimates: pd.Series
    kind: str

    @property
    def n_failed(self) -> int:
        """How many resamples were left out."""
        return sum(self.failures.values())

    @property
    def bse(self) -> pd.Series:
        """The sd of each parameter's draws; infinite if some are, as a t's df can be."""
        finite = self.draws.mask(np.isinf(self.draws))
        return finite.std().mask(np.isinf(self.draws).any(), np.inf)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return percentile intervals.

        Parameters
        ----------
        alpha : float
            The confidence level is 1 - alpha.

        Returns
        -------
        DataFrame
            `lower` and `upper`, by name.
        """
        critical_value(alpha)
        limits = self.draws.clip(-1e300, 1e300).quantile([alpha / 2, 1 - alpha / 2]).T
        limits = limits.mask(limits.abs() > 1e200, limits * np.inf)
        return limits.set_axis(["lower", "upper"], axis=1)

    def document(self) -> Document:
        """Lay out the estimates with their bootstrap errors and intervals."""
        table = pd.DataFrame({"estimate": self.estimates, "std_error": self.bse}).join(
            self.conf_int()
        )
        title = f"{self.kind.capitalize()} bootstrap, {len(self.draws) + self.n_failed:,} resamples"
        return Table.of(
            table, title, ["95% percentile intervals.", left_out(self.failures)]
        ).document()


def left_out(failures: dict[str, int]) -> str:
    """Describe the resamples that failed."""
    causes = ", ".join(f"{count:,} {cause}" for cause, count in failures.items())
    return f"Resamples left out: {causes or 'none'}."


def bootstrap(analysis: Analysis, n: int, kind: str, seed: Any, n_jobs: int | None) -> Bootstrap:
    """Resample, refit, and keep the proper fits."""
    fit, parameters = analysis.fit, analysis.parameters
    frequencies(analysis, "The bootstrap")
    if not fit.converged:
        raise ClmError("The bootstrap needs a fit that converged. See convergence().")
    stacked = can_batch(fit) and not (analysis.survey and fit.rule)  # no group weights there
    work = partial(_refits, fit, scheme_for(fit, kind, analysis.survey), stacked)
    size = max(1, min(_STACKED_ROWS // len(fit.scaled_rows), 250 if stacked else 10))
    chunks = in_chunks(work, n, size, seed, n_jobs, fit.options.control.progress)
    causes = [cause for _, own in chunks for cause in own]
    draws = pd.DataFrame(np.concatenate([values for values, _ in chunks]), columns=parameters.names)
    draws = draws.iloc[[not cause for cause in causes], parameters.order]
    estimates = pd.Series(fit.estimates, parameters.names).iloc[parameters.order]
    result = Bootstrap(draws, dict(Counter(filter(None, causes))), estimates, kind)
    if draws.empty:
        method = "method='profile'" * (fit.options.cov_type == "nonrobust")
        raise ClmError(
            f"No resample gave a proper fit. {left_out(result.failures)} Merge rare levels, or "
            f"use conf_int({method})."
        )
    if result.n_failed > _MANY_FAILURES * n:
        warn(f"{left_out(result.failures)} That is enough of the {n:,} to bias the intervals.")
    return result


def _refits(
    fit: Fit, scheme: Scheme, stacked: bool, count: int, rng: np.random.Generator
) -> tuple[Floats, list[str]]:
    stack = scheme(count, rng)
    values, causes = np.full((count, fit.estimates.size), np.nan), [""] * count
    if stacked:
        with np.errstate(all="ignore"):
            values = batched_refits(fit, stack.rows, stack.resample)
    for k in np.flatnonzero(np.isnan(values[:, 0])).tolist():
        values[k], causes[k] = _refit(fit, stack.part(k))
    return values, causes


def _refit(fit: Fit, rows: Rows) -> tuple[Floats | float, str]:
    placed, thresholds, used = fit.placed_levels, fit.model.thresholds, np.unique(rows.level)
    # Without an end level, a flexible threshold is infinite. Most resamples of a measurement
    # lack one, so those are kept.
    needs_ends = thresholds.flexible and (placed.size <= _MAX_RATINGS or len(rows.nominal) > 1)
    if used.size < 2 or (needs_ends and (used[0] > placed[0] or used[-1] < placed[-1])):
        return np.nan, "lost a response level"
    try:
        refit = estimate(fit.problem_for(rows), same_estimates(fit), errors=False)
    except ClmError:
        return np.nan, "could not be fitted"
    places, infinite = np.arange(refit.estimates.size), np.zeros(fit.estimates.size)
    if not np.array_equal(refit.placed_levels, placed):
        if not (thresholds.flexible and np.isin(refit.placed_levels, placed).all()):
            return np.nan, "used another set of levels"
        # An unused inner level has its two cut-points in one place.
        cuts, others = np.split(places, [refit.full_model.layout.thresholds.stop])
        own = np.searchsorted(refit.placed_levels, placed[:-1], side="right") - 1
        last = refit.placed_levels.size - 2
        infinite[: own.size] = np.select([own < 0, own > last], [-np.inf, np.inf])
        places = np.append(cuts.reshape(len(rows.nominal), -1)[:, own.clip(0, last)], others)
    if (refit.aliased[places] > fit.aliased).any():
        return np.nan, "lost a predictor's level or variation"
    if not refit.converged:
        return np.nan, "were separated" if refit.diverged else "did not converge"
    return refit.estimates[places] + infinite, ""


def bootstrap_ratio(
    first: Analysis, second: Analysis, n: int, seed: Any, n_jobs: int | None
) -> pd.DataFrame:
    """Refer the likelihood ratio to those of responses drawn from the smaller fit."""
    table = pd.DataFrame(compare([first, second]))
    table = table.drop(columns=["den_df", "inflation"], errors="ignore")
    smaller, larger = sorted(
        with_one_rule([first, second])[0], key=lambda analysis: analysis.fit.model.size
    )
    if not is_nested_in(smaller, larger) or np.isnan(observed := table["statistic"].iloc[1]):
        raise ClmError(f"These fits have no likelihood ratio to bootstrap. {table['note'].iloc[1]}")
    frequencies(smaller, "The bootstrap")
    problems = [
        replace(analysis.fit.problem_for(rows), n_levels=smaller.fit.n_levels)
        for analysis, rows in zip((smaller, larger), aligned_rows(smaller, larger), strict=True)
    ]
    work = partial(_ratios, Linearised.of(smaller.fit, tangents=False), problems)
    progress = smaller.fit.options.control.progress
    ratios = np.concatenate(in_chunks(work, n, 10, seed, n_jobs, progress))
    count = int(np.isfinite(ratios).sum())
    p_value = (1 + np.sum(ratios >= observed - 1e-6)) / (1 + count) if count else np.nan
    table["p_value"], table["note"] = [np.nan, p_value], ["", f"{count:,} resamples"]
    note = "The p-value is the share of simulated likelihood ratios that reach the observed one."
    failures = +Counter({"did not converge": n - count})
    return Table.of(table, "Parametric bootstrap test", [f"{note} {left_out(failures)}"])


def _ratios(
    at: Linearised, problems: list[Problem], count: int, rng: np.random.Generator
) -> list[float]:
    def ratio() -> float:
        row, level, weights = draw(at, problems[0].data.rows, rng)
        resampled = (
            p.with_rows(replace(p.data.rows.take(row), level=level, weights=weights))
            for p in problems
        )
        try:
            small, large = (estimate(problem, errors=False) for problem in resampled)
        except ClmError:
            return np.nan
        # A lost level or a separated fit still has a likelihood, and so a ratio.
        return (
            2 * (large.loglik - small.loglik) if small.at_supremum and large.at_supremum else np.nan
        )

    return [ratio() for _ in range(count)]


def in_chunks(
    work: Callable[[int, np.random.Generator], Result],
    n: int,
    size: int,
    seed: Any,
    n_jobs: int | None,
    progress: bool,
) -> list[Result]:
    """Call `work(count, rng)` for fixed chunks, each with a random stream of its own."""
    from joblib import Parallel, delayed  # on use: importing them slows every start
    from tqdm import tqdm

    check_count("n", n, 1)
    if not (n_jobs is None or (isinstance(n_jobs, Integral) and n_jobs)):
        raise ClmError(f"n_jobs= must be a number of workers, or -1 for all, not {n_jobs!r}.")
    counts = [min(size, n - start) for start in range(0, n, size)]
    rng = generator(seed)
    if not isinstance(seed, Integral):  # `spawn` ignores a generator's state
        rng = generator(rng.integers(2**63, size=2))
    streams = rng.spawn(len(counts))
    hidden = not (progress and is_interactive())
    with tqdm(total=n, desc="Resampling", delay=QUIET_SECONDS, leave=False, disable=hidden) as bar:

        def tasks() -> Iterator[Any]:
            # Progress is counted at dispatch, since not every backend can yield its results.
            for count, stream in zip(counts, streams, strict=True):
                yield delayed(work)(count, stream)
                bar.update(count)

        return Parallel(n_jobs)(tasks())
