"""The bootstrap of a fit's parameters, of any statistic, and of a likelihood ratio."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis, analyse
from clmpy.errors import ClmError, check_count, quote, warn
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
from clmpy.resampling.statistic import SampleRows, aligned, as_series

_STACKED_ROWS = 18_000
_MANY_FAILURES = 0.1
_NOT_FITTED = "could not be fitted"
Result = TypeVar("Result")


@dataclass(frozen=True, repr=False)
class Bootstrap(Printable):
    """Estimates from refits of resampled data.

    Attributes
    ----------
    draws : DataFrame
        A row for each resample that gave a proper fit, by its number; a column for each
        parameter, sds and correlations included, or for each value of the statistic.
    failures : dict
        How many resamples were left out, by cause.
    estimates : Series
        The original fit's parameters, or its statistic.
    kind : str
        How the data were resampled.
    infinite_thresholds : dict
        For each threshold, how many resamples had no response beyond it, if any.
    """

    draws: pd.DataFrame
    failures: dict[str, int]
    estimates: pd.Series
    kind: str
    infinite_thresholds: dict[str, int] = field(default_factory=dict)

    @property
    def n_failed(self) -> int:
        """How many resamples were left out."""
        return sum(self.failures.values())

    @property
    def bse(self) -> pd.Series:
        """The sd of each column of draws; infinite if some are, as a t's df can be.

        A threshold has the sd of its finite draws.
        """
        infinite = np.isinf(self.draws)
        unbounded = infinite.any() & ~self.draws.columns.isin(list(self.infinite_thresholds))
        return self.draws.mask(infinite).std().mask(unbounded, np.inf)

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
        table = pd.concat({"estimate": self.estimates, "std_error": self.bse}, axis=1)
        table[["lower", "upper"]] = self.conf_int().to_numpy()
        title = f"{self.kind.capitalize()} bootstrap, {len(self.draws) + self.n_failed:,} resamples"
        notes = ["95% percentile intervals.", left_out(self.failures)]
        if self.infinite_thresholds:
            notes.append(
                f"Infinite in resamples that lack an end level: {quote(self.infinite_thresholds)}. "
                "Those draws count in the limits, but not in std_error."
            )
        return Table.of(table, title, [*notes, *self._gaps(0)]).document()

    def _gaps(self, share: float) -> list[str]:
        """Describe the values that more than a share of the draws lack."""
        counts = np.isnan(self.draws.to_numpy()).sum(axis=0) * ~np.isnan(self.estimates.to_numpy())
        if not (lacking := counts > share * len(self.draws)).any():
            return []
        names = quote(self.draws.columns[lacking])
        return [
            f"Up to {counts.max():,} resamples have no value of {names}, whose standard errors and "
            "limits come from the others."
        ]


def left_out(failures: dict[str, int]) -> str:
    """Describe the resamples that failed."""
    causes = ", ".join(f"{count:,} {cause}" for cause, count in failures.items())
    return f"Resamples left out: {causes or 'none'}."


def bootstrap(
    analysis: Analysis,
    n: int,
    kind: str,
    seed: Any,
    n_jobs: int | None,
    statistic: Callable[[Analysis], Any] | None = None,
) -> Bootstrap:
    """Resample, refit, and keep the parameters or the statistic of each proper fit."""
    fit, parameters = analysis.fit, analysis.parameters
    frequencies(analysis, "The bootstrap")
    if not fit.converged:
        raise ClmError("The bootstrap needs a fit that converged. See convergence().")
    if statistic is None:
        stacked = can_batch(fit) and not (analysis.survey and fit.rule)  # no group weights there
        scheme = scheme_for(fit, kind, fit.rows.weighted(), analysis.survey, merge=True)
        estimates, order = pd.Series(fit.estimates, parameters.names), parameters.order
        work, n_rows = partial(_refits, fit, scheme, stacked), len(fit.scaled_rows)
    else:
        sample, stacked = SampleRows(analysis), False
        scheme = scheme_for(fit, kind, sample.rows, sample.survey, merge=False)
        estimates = as_series(statistic(analysis))
        order, n_rows = np.arange(estimates.size), len(sample.rows)
        redrawn = bool(fit.grouping) and kind != "parametric" and not analysis.survey
        work = partial(_statistics, fit, sample, scheme, redrawn, statistic, estimates.index)
    size = max(1, min(_STACKED_ROWS // n_rows, 250 if stacked else 10))
    chunks = in_chunks(work, n, size, seed, n_jobs, fit.options.control.progress)
    causes = [cause for _, own in chunks for cause in own]
    draws = pd.DataFrame(np.concatenate([values for values, _ in chunks]), columns=estimates.index)
    draws = draws.iloc[[not cause for cause in causes], order]
    counts = np.isinf(draws.to_numpy()[:, : 0 if statistic else fit.model.thresholds.size]).sum(0)
    infinite = {draws.columns[j]: int(counts[j]) for j in np.flatnonzero(counts)}
    failures = dict(Counter(filter(None, causes)))
    result = Bootstrap(draws, failures, estimates.iloc[order], kind, infinite)
    if draws.empty:
        method = "method='profile'" * (fit.options.cov_type == "nonrobust")
        raise ClmError(
            f"No resample gave a proper fit. {left_out(result.failures)} Merge rare levels, or "
            f"use conf_int({method})."
        )
    if result.n_failed > _MANY_FAILURES * n:
        warn(f"{left_out(result.failures)} That is enough of the {n:,} to bias the intervals.")
    for gap in result._gaps(_MANY_FAILURES):
        warn(f"{gap} That is enough to bias them.")
    return result


def _statistics(
    fit: Fit,
    sample: SampleRows,
    scheme: Scheme,
    redrawn: bool,
    statistic: Callable[[Analysis], Any],
    index: pd.Index,
    count: int,
    rng: np.random.Generator,
) -> tuple[Floats, list[str]]:
    """Compute a statistic from complete refits. `redrawn` says that groups may be drawn twice."""
    options = replace(fit.refit_options, control=replace(fit.options.control, progress=False))
    stack, values, causes = scheme(count, rng), np.full((count, index.size), np.nan), [""] * count
    for k in range(count):
        rows = stack.part(k)
        copy_of = rows.groups[fit.grouping.outermost] if fit.grouping and redrawn else None
        design = sample.design(rows, stack.source[stack.places(k)], copy_of)
        try:
            refit = analyse(design, options, same_estimates(fit))
        except ClmError:
            causes[k] = _NOT_FITTED
            continue
        try:
            causes[k] = _failure(fit, refit.fit)
            values[k] = np.nan if causes[k] else aligned(as_series(statistic(refit)), index)
        except (ClmError, KeyError) as error:  # this resample lacks what it needs
            causes[k] = f"had no value of the statistic ({str(error).split('. ')[0]})"
    return values, causes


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
    """Return the estimates in the fit's layout, or why there are none."""
    try:
        refit = estimate(fit.problem_for(rows), same_estimates(fit), errors=False)
    except ClmError:
        return np.nan, _NOT_FITTED
    if cause := _failure(fit, refit):
        return np.nan, cause
    placed, own = fit.placed_levels, refit.placed_levels
    if np.array_equal(own, placed):
        return refit.estimates, ""
    if not np.isin(own, placed).all():
        return np.nan, "used another set of levels"
    # An unused inner level has its two cut-points in one place. An unused end level has its one at
    # infinity, where nominal effects are undefined.
    cuts, others = np.split(refit.estimates, [refit.full_model.layout.thresholds.stop])
    table = np.pad(cuts.reshape(len(rows.nominal), -1), [(0, 0), (1, 1)], constant_values=np.nan)
    table[0, 0], table[0, -1] = -np.inf, np.inf
    return np.append(table[:, np.searchsorted(own, placed[:-1], side="right")], others), ""


def _failure(fit: Fit, refit: Fit) -> str:
    """Say why a refit is not a proper fit of the same model, if it is not."""
    sizes = ("n_nominal", "n_location", "n_scale")
    if any(getattr(refit.model, size) < getattr(fit.model, size) for size in sizes):
        return "lost a predictor's level or variation"
    if not refit.converged:
        return "were separated" if refit.diverged else "did not converge"
    return ""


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
