"""Wald tests between two designs, read from what their columns span, however they are coded."""

from functools import partial

import numpy as np
from scipy.linalg import null_space

from clmpy.analysis import Analysis
from clmpy.design.design import Design
from clmpy.inference.tests import Test, wald
from clmpy.numerics.arrays import Floats
from clmpy.numerics.whitening import whiten


def wald_between(analysis: Analysis, part: str, inner: Design, outer: Design) -> Test:
    """Test that the fit has nothing in what `outer` spans, in one part, beyond `inner`."""
    rows, smaller, larger = analysis.rows_beside(inner, outer)
    full, new = analysis.fit.full_model, partial(beyond, analysis, rows.weights)
    layout, shift, size = full.layout, full.thresholds.shift, full.thresholds.size

    def placed(lines: Floats, where: slice) -> Floats:
        return np.pad(lines, [(0, 0), (where.start, full.size - where.stop)])

    matrix = np.empty((0, full.size))
    if part == "nominal":
        lines = new([smaller.nominal], [larger.nominal], True) @ rows.nominal.T
        across = np.eye(size) if shift is None else null_space(shift[None]).T
        matrix = placed(np.kron(lines, across), layout.thresholds)
    if part == "scale":
        lines = new([rows.nominal[:1], smaller.scale], [larger.scale], True)
        matrix = placed(lines @ rows.scale.T, layout.scale)
    elif shift is None:
        lines = new([smaller.location], [larger.location], False)
        matrix = np.vstack([matrix, placed(lines @ rows.location.T, layout.location)])
    else:
        # A shift of all thresholds together may come from nominal and location columns alike.
        lines = new([smaller.nominal, smaller.location], [getattr(larger, part)], True)
        shifts = placed(lines @ rows.location.T, layout.location)
        if part == "nominal":
            mean_cut = full.thresholds.basis.mean(axis=0)
            shifts -= placed(np.kron(lines @ rows.nominal.T, mean_cut), layout.thresholds)
        matrix = np.vstack([matrix, shifts])
    matrix[:, analysis.fit.aliased] = 0
    return wald(analysis, matrix)


def beyond(
    analysis: Analysis, weights: Floats, base: list[Floats], added: list[Floats], ones: bool
) -> Floats:
    """Give weighted lines that span what `added` has at right angles to `base`.

    `ones` says that the first line of `base` is all ones.
    """
    parts = [*base, *added]
    white = whiten(parts, weights, ones, True, analysis.fit.options.control.threads)
    return white.forward[white.kept[: sum(map(len, base))].sum() :] @ np.vstack(parts) * weights
