"""A cheap likeness of the marginal information, from which the optimiser starts."""

from dataclasses import replace

import numpy as np

from clmpy.likelihood import bounds as chain
from clmpy.likelihood.conditional import Conditional
from clmpy.mixed.modes import Integrand, Mode
from clmpy.numerics.arrays import Floats
from clmpy.numerics.information import dense


def approximate_information(integrand: Integrand, mode: Mode) -> Floats:
    """Give the curvature of the integrand's top, as if H stood still.

    Each entry of Λ enters as one more location column, its working variate (Ȧb + AȦ′g) / √2.
    That yields the average of observed and expected information, as in linear mixed models.
    """
    model, rows, pattern, point = integrand.model, integrand.rows, integrand.pattern, mode.point
    row, column = model.factor_entries
    scores = pattern.transposed_times(np.ascontiguousarray(rows.effects), mode.slope)
    variates = rows.effects[row] * point.b[pattern.column[column]]
    variates += integrand.loadings[column] * scores[pattern.column[row]]

    layout = model.layout
    order = np.r_[: layout.scale.start, layout.random, layout.scale.start : layout.random.start]
    wide = replace(model, n_location=model.n_location + row.size, blocks=())
    rows = replace(rows, location=np.vstack([rows.location, variates * 0.5**0.5]))
    given = Conditional(
        wide, rows, integrand.x[order], point.bounds, integrand.precision, point.terms
    )
    slopes = given.slopes(1)
    coupling = sum(
        chain.gradient_by_group(wide, rows, slopes, column, pattern.size, loading)
        for column, loading in zip(pattern.column, integrand.loadings, strict=True)
    )
    absorbed = mode.factor.half_solve(np.ascontiguousarray(np.transpose(coupling)))
    back = np.argsort(order)
    return (dense(given.information()) - absorbed @ absorbed.T)[back][:, back]
