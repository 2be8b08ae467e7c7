"""Brant's test that effects are parallel."""

from dataclasses import replace

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.errors import ClmError
from clmpy.fitting.estimation import estimate
from clmpy.fitting.fit import Fit
from clmpy.fitting.problem import MAX_PARAMETERS, ModelOptions, Problem
from clmpy.fitting.sandwich import independent_units
from clmpy.inference.tests import Test, tabulated, wald_note
from clmpy.numerics.arrays import Floats
from clmpy.numerics.products import scatter
from clmpy.report.tables import Table
from clmpy.significance import NullDistribution


def brant_test(analysis: Analysis) -> pd.DataFrame:
    """Compare the slopes of separate binary fits, one at each threshold (Brant 1990)."""
    fit, model, rows = analysis.fit, analysis.fit.model, analysis.fit.scaled_rows
    _check_brant(fit)
    cuts = np.unique(rows.level)[:-1]
    options = ModelOptions(fit.link, control=fit.options.control)
    splits = [
        estimate(Problem.of(replace(rows, level=(rows.level > cut).astype(np.int32)), 2, options))
        for cut in cuts
    ]
    # From each split to the next: the slopes' changes, and their covariance in (p, p) blocks.
    changes = np.diff([split.estimates[1:] for split in splits], axis=0)
    blocks = _joint_covariance(fit, splits).reshape(cuts.size, model.n_location, cuts.size, -1)
    covariance = np.diff(np.diff(blocks, axis=0), axis=2).transpose(0, 2, 1, 3)
    # The binary fits ran on the fit's internal columns; this turns their slopes into the caller's.
    to_caller = fit.scaling.mean.forward[1:, 1:].T

    def test(lines: Floats) -> Test:
        lines = lines[lines.any(axis=1)]
        df, padded = len(lines) * len(changes), np.pad(lines, [(0, 0), (1, 0)])
        if not df:
            return Test(0, note="It is aliased, so there is nothing to test.")
        for split, cut in zip(splits, cuts, strict=True):
            if not (split.at_supremum and split.determines(padded).all()):
                name = analysis.parameters.cut_names[cut]
                return Test(df, note=f"The binary fit at {name} is separated. Use nominal_test().")
        if fit.n_clusters and df >= fit.n_clusters:
            return Test(df, note=f"There are too few clusters for a test on {df} df.")
        basis = np.linalg.qr(lines.T)[0]
        distance = (changes @ basis).ravel()
        spread = (basis.T @ covariance @ basis).transpose(0, 2, 1, 3).reshape(df, df)
        statistic = float(distance @ np.linalg.solve(spread, distance))
        if statistic < 0:
            return Test(
                df, note="The binary fits cross, which voids this test. Use nominal_test()."
            )
        # The changes are no parameters of the fit. They rest on the same clusters as its slopes.
        location = model.layout.location
        slopes = np.pad(basis.T, [(0, 0), (location.start, model.size - location.stop)])
        return Test.of(df, statistic, null=NullDistribution.joint(fit, lambda: slopes))

    tests = {"Omnibus": test(np.eye(model.n_location))}
    for term in analysis.formulas.location.terms:
        tests[term.name] = test(to_caller[analysis.design.location.columns_of(term)])
    title = f"Brant's test of parallel effects: {analysis.formulas}"
    return Table.of(tabulated(tests, fit), title, [wald_note(analysis)])


def _check_brant(fit: Fit) -> None:
    if fit.options.cov_type == "survey":
        raise ClmError(
            "Brant's test does not allow for a survey design. Use nominal_test(), which does."
        )
    model, full = fit.model, fit.full_model
    scaled = full.n_scale or fit.scaled_rows.scale_offset is not None
    if model.blocks or scaled or full.n_nominal > 1 or model.family.guessing != 0:
        raise ClmError(
            "Brant's test needs plain binary fits of independent rows, so it cannot keep "
            "random, scale or nominal terms, or guessing. Use nominal_test(), which keeps them."
        )
    if np.unique(fit.scaled_rows.level).size < 3 or not model.n_location:
        raise ClmError("Brant's test needs a location term and at least three response levels.")
    if model.thresholds.n_cuts > 100 or model.thresholds.n_cuts * model.n_location > MAX_PARAMETERS:
        raise ClmError("Brant's test takes too many binary fits here. Round the response.")


def _joint_covariance(fit: Fit, splits: list[Fit]) -> Floats:
    """Return the covariance of all the slopes, from that of the binary fits' scores."""
    rows = fit.scaled_rows
    columns = np.concatenate([-rows.nominal, rows.location])
    higher, lower, influence = [], [], []
    for split in splits:
        t = -(split.estimates @ columns + (0 if rows.offset is None else rows.offset))
        above, below, density = fit.link.sf(t), fit.link.cdf(t), fit.link.pdf(t)
        gain = density / np.maximum(above * below, 1e-300)  # score = gain × (y - above) × x
        information = (columns * (rows.weights * gain * density)) @ columns.T
        influence.append(np.linalg.pinv(information, 1e-10, hermitian=True)[1:] @ (columns * gain))
        higher.append(above)
        lower.append(below)
    if fit.options.cov_type == "nonrobust":
        # Two splits covary by P(below the earlier) P(above the later).
        earlier, later = (
            np.concatenate([line * p for line, p in zip(influence, shares, strict=True)])
            for shares in (rows.weights * lower, higher)
        )
        products = earlier @ later.T
        return np.triu(products) + np.triu(products, 1).T
    residuals = (s.rows.level - above for s, above in zip(splits, higher, strict=True))
    scores = np.concatenate([line * r for line, r in zip(influence, residuals, strict=True)])
    if (clusters := independent_units(fit.scaled_rows, fit.grouping)) is None:
        return (scores * rows.weights) @ scores.T
    scatter(clusters, scores, rows.weights, sums := np.zeros((clusters.max() + 1, len(scores))))
    return sums.T @ sums
