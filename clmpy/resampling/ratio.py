"""A parametric bootstrap of the likelihood-ratio test."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.errors import ClmError
from clmpy.fitting.estimation import estimate
from clmpy.fitting.problem import Problem
from clmpy.inference.comparison import aligned_rows, compare, is_nested_in
from clmpy.prediction.predictor import Linearised
from clmpy.report.tables import Table
from clmpy.resampling.answers import answer_counts, draw
from clmpy.resampling.bootstrap import left_out
from clmpy.resampling.parallel import in_chunks


def bootstrap_ratio(
    first: Analysis, second: Analysis, n: int, seed: Any, n_jobs: int | None
) -> pd.DataFrame:
    """Refer the likelihood ratio to those of answers drawn from the smaller fit."""
    table = pd.DataFrame(compare([first, second]))
    table = table.drop(columns=["den_df", "inflation"], errors="ignore")
    smaller, larger = sorted([first, second], key=lambda analysis: analysis.fit.model.size)
    if not is_nested_in(smaller, larger) or np.isnan(observed := table["statistic"].iloc[1]):
        raise ClmError(f"These fits have no likelihood ratio to bootstrap. {table['note'].iloc[1]}")
    answer_counts(smaller, "The bootstrap")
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
