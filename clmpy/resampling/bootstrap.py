"""The bootstrap of a fit's parameters."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.errors import ClmError, warn
from clmpy.fitting.batched import batched_refits, can_batch
from clmpy.fitting.estimation import estimate
from clmpy.fitting.fit import Fit
from clmpy.fitting.warm_starts import same_estimates
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats
from clmpy.numerics.normal import critical_value
from clmpy.report.document import Document, Printable
from clmpy.report.tables import Table
from clmpy.resampling.answers import answer_counts
from clmpy.resampling.parallel import in_chunks
from clmpy.resampling.schemes import Scheme, scheme_for

_STACKED_ROWS = 18_000
_MANY_FAILURES = 0.1
_MOST_RATINGS = 20  # a response with more levels is a measurement, whose extremes are rare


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
        """Give percentile intervals.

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
    """Say which resamples failed."""
    causes = ", ".join(f"{count:,} {cause}" for cause, count in failures.items())
    return f"Resamples left out: {causes or 'none'}."


def bootstrap(analysis: Analysis, n: int, kind: str, seed: Any, n_jobs: int | None) -> Bootstrap:
    """Resample, refit, and keep the proper fits."""
    fit, parameters = analysis.fit, analysis.parameters
    answer_counts(analysis, "The bootstrap")
    if not fit.converged:
        raise ClmError("The bootstrap needs a fit that converged. See convergence().")
    stacked = can_batch(fit)
    work = partial(_refits, fit, scheme_for(fit, kind), stacked)
    size = max(1, min(_STACKED_ROWS // len(fit.scaled_rows), 250 if stacked else 10))
    chunks = in_chunks(work, n, size, seed, n_jobs, fit.options.control.progress)
    causes = [cause for _, own in chunks for cause in own]
    draws = pd.DataFrame(np.concatenate([values for values, _ in chunks]), columns=parameters.names)
    draws = draws.iloc[[not cause for cause in causes], parameters.order]
    estimates = pd.Series(fit.estimates, parameters.names).iloc[parameters.order]
    result = Bootstrap(draws, dict(Counter(filter(None, causes))), estimates, kind)
    if draws.empty:
        raise ClmError(
            f"No resample gave a proper fit. {left_out(result.failures)} Merge rare levels, or "
            "use conf_int(method='profile')."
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
    needs_ends = thresholds.flexible and (placed.size <= _MOST_RATINGS or len(rows.nominal) > 1)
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
        # An inner level that nobody chose has its two cut-points in one place.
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
