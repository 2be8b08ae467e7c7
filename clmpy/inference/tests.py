"""Likelihood-ratio and Wald tests, as rows of a table."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import null_space

from clmpy.analysis import Analysis
from clmpy.design.design import Design
from clmpy.errors import ClmError, NotInMemoryError
from clmpy.fitting.data import SideBySide
from clmpy.fitting.fit import Fit
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats
from clmpy.significance import ASYMPTOTIC, NullDistribution, reported_gradients


class Test(NamedTuple):
    """A test by a χ² statistic. Where a number is NaN, the note says why."""

    df: float = np.nan
    statistic: float = np.nan
    p_value: float = np.nan
    note: str = ""
    den_df: float = np.nan
    inflation: float = np.nan

    @classmethod
    def of(
        cls, df: float, statistic: float, note: str = "", null: NullDistribution = ASYMPTOTIC
    ) -> "Test":
        """Refer a Wald statistic to its null distribution."""
        p_value = null.chi_square_tail(statistic, df)
        note = " ".join(filter(None, [str(null.noted("")), note]))
        return cls(df, statistic, p_value, note, *map(float, null.columns().values()))


def tabulated(tests: Mapping[str, Test], *fits: Fit) -> pd.DataFrame:
    """Return a row for each test, with `den_df` and `inflation` if a fit has a reference."""
    has_df = any(test.den_df > 0 for test in tests.values())
    adjusted = ["den_df", "inflation"] * (has_df or any(fit.is_corrected for fit in fits))
    names = ["df", "statistic", *adjusted, "p_value", "note"]
    columns = {name: [getattr(test, name) for test in tests.values()] for name in names}
    return pd.DataFrame(columns, list(tests))


def attempted(test: Callable[[], Test]) -> Test:
    """Run a test, and turn a `ClmError` into a row with its message as the note."""
    try:
        return test()
    except NotInMemoryError:
        raise
    except ClmError as error:
        return Test(note=str(error))


def refuse_survey(
    analysis: Analysis, what: str, instead: str, error: type[ClmError] = ClmError
) -> None:
    """Refuse a method that needs a true likelihood, if the fit has a survey design."""
    if analysis.survey:
        raise error(
            f"{what} needs a true likelihood, and a fit with sampling weights has only a "
            f"pseudo-likelihood. Use {instead}."
        )


def require_likelihood(analysis: Analysis, what: str, instead: str) -> None:
    """Refuse a likelihood-based method under a robust covariance, or short of the maximum."""
    refuse_survey(analysis, what, instead)
    if (cov_type := analysis.fit.options.cov_type) != "nonrobust":
        raise ClmError(
            f"{what} takes the likelihood to be right, which cov_type={cov_type!r} does not "
            f"assume. Use {instead}, or refit with cov_type='nonrobust'."
        )
    if not analysis.fit.at_supremum:
        raise ClmError(f"{what} needs a fit that reached its maximum. See convergence().")


def identified(analysis: Analysis) -> int:
    """Count the identifiable parameters."""
    fit, model = analysis.fit, analysis.fit.model
    count = model.size - (0 if fit.diverged else fit.covariance.flat.shape[1])
    return min(count, model.thresholds.n_cuts) if _is_one_multinomial(fit) else count


def _is_one_multinomial(fit: Fit) -> bool:
    """Return whether the model has thresholds only, so no shape or guessing is identifiable."""
    model, rows = fit.model, fit.scaled_data.template
    constant = model.n_nominal == 1 and not (model.n_location or model.n_scale or model.blocks)
    return constant and rows.offset is None and rows.scale_offset is None


def likelihood_ratio(
    smaller: Analysis, larger: Analysis, aligned: Callable[[], SideBySide] | None = None
) -> Test:
    """Compare nested fits, allowing for a parameter that the smaller has on its boundary.

    `aligned` returns the two models' columns row for row, if their designs do not hold them so.
    """
    fits, df = (smaller.fit, larger.fit), identified(larger) - identified(smaller)
    if not all(fit.at_supremum for fit in fits):
        return Test(df, note="One of the two fits did not converge.")
    statistic = 2 * (larger.fit.loglik - smaller.fit.loglik)
    if df <= 0:
        return Test(0, note="The two models are the same, so there is nothing to test.")
    if statistic < -1e-4 - 1e-8 * smaller.nobs:
        return Test(df, note="The smaller model fits better, so the larger is at a local maximum.")
    statistic = statistic if statistic > 1e-9 * smaller.nobs else 0.0
    halves, others = _boundaries(smaller, larger)
    notes = []
    if mixture := (halves, others) == (1, 0):
        notes.append(
            f"Boundary test, against an even mixture of chi-squares on {df - 1} and {df} df."
        )
    elif halves or others:
        notes.append("The smaller model is on a boundary, so this p-value is conservative.")
    if any(fit.diverged and not _is_one_multinomial(fit) for fit in fits):
        notes.append("Separation: some estimates are infinite, but the likelihood ratio holds.")
    if any(fit.tied for fit in fits):
        notes.append("Thresholds would cross and were held together, so the test is approximate.")

    def gradients() -> Floats:
        designs = aligned() if aligned else smaller.design.beside(larger.design)
        return _restrictions(larger.fit, designs) @ reported_gradients(larger.fit)

    # Only a test of regression coefficients is adjusted: none of variances or of the link.
    inner, outer = (fit.model.size - fit.model.layout.family.start for fit in fits)
    null = NullDistribution.joint(larger.fit, gradients) if inner == outer else ASYMPTOTIC
    test = Test.of(df, float(null.as_wald(statistic)), " ".join(notes), null)
    test = test._replace(statistic=statistic)
    if mixture:
        return test._replace(p_value=(test.p_value + null.chi_square_tail(statistic, df - 1)) / 2)
    return test


def _boundaries(smaller: Analysis, larger: Analysis) -> tuple[int, int]:
    """Count the added parameters that start at a boundary: with a known mixture, and without."""
    small, large = smaller.fit.model.family, larger.fit.model.family
    halves = larger.fit.model.n_effects - smaller.fit.model.n_effects
    halves += large.guessing is None and small.guessing == 0
    link = large.shaped
    if link and link.has_boundary and small.link in (link.named_members.get(0), link.at(0)):
        return (halves + 1, 0) if link.regular_boundary else (halves, 1)
    return halves, 0


def wald(analysis: Analysis, matrix: Floats, value: Floats | float = 0.0) -> Test:
    """Test matrix @ parameters = value, under the fit's own covariance."""
    fit, df = analysis.fit, len(matrix)
    if not df:
        return Test(0, note="The other terms already cover it, so there is nothing to test.")
    if not fit.at_supremum:
        return Test(df, note="The fit did not converge.")
    if not fit.determines(matrix).all():
        other = " A likelihood-ratio test may still hold." * (fit.options.cov_type == "nonrobust")
        return Test(df, note=f"It has no standard error.{other}")
    covariance = matrix @ fit.reported_covariance.times(matrix.T)
    unit = np.sqrt(covariance.diagonal()) + 1e-300
    values, vectors = np.linalg.eigh(covariance / unit / unit[:, None])
    if values[0] < 1e-12 or (fit.n_clusters and df >= fit.n_clusters):
        reason = "There are too few clusters" if fit.n_clusters else "The covariance is singular"
        return Test(df, note=f"{reason} for a test on {df} df.")
    distance = (matrix @ np.nan_to_num(fit.estimates) - value) / unit @ vectors
    statistic = float(distance**2 @ (1 / values))
    null = NullDistribution.joint(fit, lambda: matrix @ reported_gradients(fit))
    return Test.of(df, statistic, null=null)


def wald_between(analysis: Analysis, smaller: Design, larger: Design) -> Test:
    """Test that the fit has nothing in what one design spans beyond another."""
    return wald(analysis, restrictions_between(analysis, smaller, larger))


def restrictions_between(analysis: Analysis, smaller: Design, larger: Design) -> Floats:
    """Return the matrix of the hypothesis that `wald_between` tests."""
    designs = smaller.beside(larger, analysis.design, threads=analysis.fit.options.control.threads)
    return _restrictions(analysis.fit, designs)


def wald_note(analysis: Analysis) -> str:
    """Name the covariance behind a table's Wald tests."""
    if analysis.survey and analysis.fit.options.small_sample:
        return "Wald tests under the survey design: F is statistic / df, on df and den_df."
    return f"Wald tests, {analysis.fit.options.cov_type} covariance."


def _restrictions(fit: Fit, designs: SideBySide) -> Floats:
    """Return the (q, parameters) L for which L @ estimates = 0 reduces a design to a smaller one.

    `designs` starts with the smaller and the larger, and ends with the fit's own. L depends on
    what the columns span, not on their coding.
    """
    full = fit.full_model
    layout, thresholds = full.layout, full.thresholds

    def added(parts: list[str], ones: bool) -> Floats:
        """Return the fit's columns of some parts, along the directions that the larger adds."""

        def columns(*rows: Rows) -> tuple[list[Floats], ...]:
            old, new, own = ([getattr(rows[k], part) for part in parts] for k in (0, 1, -1))
            constant = [rows[0].nominal[:1]] if parts == ["scale"] else []
            return [*constant, *old], new, own

        return orthogonal_coordinates(designs, columns, ones)

    def placed(lines: Floats, where: slice) -> Floats:
        return np.pad(lines, [(0, 0), (where.start, full.size - where.stop)])

    shift, blocks = thresholds.shift, [placed(added(["scale"], True), layout.scale)]
    # A shift of all thresholds together may come from nominal and location columns alike.
    lines = added(["location"], False) if shift is None else added(["nominal", "location"], True)
    shifts, location = np.split(lines, [lines.shape[1] - full.n_location], axis=1)
    blocks.append(placed(location, layout.location))
    if len(nominal := added(["nominal"], True)):
        across = np.eye(thresholds.size) if shift is None else null_space(shift[None]).T
        blocks.append(placed(np.kron(nominal, across), layout.thresholds))
        if shift is not None:
            blocks[1] -= placed(np.kron(shifts, thresholds.basis.mean(axis=0)), layout.thresholds)
    matrix = np.vstack(blocks)
    matrix[:, fit.aliased] = 0
    return matrix


def orthogonal_coordinates(
    designs: SideBySide, columns: Callable[..., tuple[list[Floats], ...]], ones: bool
) -> Floats:
    """Return some columns' coordinates in the part of one span that is orthogonal to another.

    `columns` picks (base, added, targets) from the designs. The result has a line for each
    direction that `added` has beyond `base`, and a column for each target. `ones` says that
    `base` starts with a constant.
    """
    start, count, width = (sum(map(len, blocks)) for blocks in columns(*designs.templates))
    if not count:
        return np.empty((0, width))
    factor, kept = designs.orthogonalize(lambda *rows: [*chain(*columns(*rows))], ones)
    return factor[kept[:start].sum() : kept[: start + count].sum(), start + count :]
