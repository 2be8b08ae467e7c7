"""The random effects: their covariances, conditional modes and share of the latent variance."""

from collections.abc import Callable
from functools import partial
from itertools import compress

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.columns import label
from clmpy.errors import ClmError
from clmpy.fitting.fit import Fit
from clmpy.likelihood import bounds as chain
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats
from clmpy.significance import NullDistribution

_STEP = 1e-5


def covariances(analysis: Analysis) -> dict[str, pd.DataFrame]:
    """Return the covariance matrix of each grouping factor's effects."""
    fit, effects = analysis.fit, analysis.design.effects
    root, result = fit.scaling.covariance_root(fit.x), {}
    for own in fit.model.effects_of:
        terms = [effects[k].term for k in own]
        result[effects[own[0]].group] = pd.DataFrame(root[own] @ root[own].T, terms, terms)
    return result


def variance_table(analysis: Analysis, estimates: Floats | None = None) -> pd.DataFrame:
    """Tabulate variances, sds and correlations by group and term."""
    index = pd.MultiIndex.from_tuples(analysis.design.effects, names=["group", "term"])
    return pd.DataFrame(variance_columns(analysis, estimates), index)


def variance_columns(analysis: Analysis, estimates: Floats | None = None) -> dict[str, Floats]:
    """Return each random effect's variance and sd, and its correlation with each earlier one."""
    fit, effects = analysis.fit, analysis.design.effects
    lower = fit.full_model.cov_factor(fit.estimates if estimates is None else estimates)
    sd = lower.diagonal()
    columns = {"variance": sd**2, "sd": sd}
    for row, column in zip(*fit.model.cov_entries, strict=True):
        if row != column:
            name = f"cor({effects[column].term})"
            columns.setdefault(name, np.full(sd.size, np.nan))[row] = lower[row, column]
    return columns


def conditional_modes(analysis: Analysis) -> pd.DataFrame:
    """Tabulate each group's effects, with their sd given the data and the parameters."""
    fit, design, tables = analysis.fit, analysis.design, []
    reported = fit.reported_effects
    for own, factor, effects in zip(fit.model.effects_of, design.groups, reported, strict=True):
        used = np.bincount(factor.codes, design.observations.weights) > 0
        levels = [
            ":".join(map(label, v)) if isinstance(v, tuple) else v
            for v in compress(factor.levels, used)
        ]
        columns = {
            "group": design.effects[own[0]].group,
            "level": np.tile(np.array(levels, dtype=object), len(own)),
            "term": np.repeat([design.effects[k].term for k in own], len(levels)),
            "estimate": effects.modes[used].T.ravel(),
            "std_error": np.sqrt(np.einsum("gxx->xg", effects.covariances[used]).clip(0)).ravel(),
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def intraclass_correlations(analysis: Analysis, alpha: float) -> pd.DataFrame:
    """Return each grouping factor's share of the latent variance, averaged over the rows."""
    fit, model, data = analysis.fit, analysis.fit.model, analysis.fit.scaled_data
    if not np.isfinite(fit.link.variance):
        raise ClmError(
            f"The {fit.link} link has no finite variance, so there is no intraclass correlation. "
            "See varcorr() for the sds."
        )
    total = fit.level_counts.sum()
    moments = data.sum(lambda rows: (rows.effects * rows.weights) @ rows.effects.T) / total
    scaled = model.n_scale or data.template.scale_offset is not None

    def total_variance(x: Floats, rows: Rows) -> Floats:
        return rows.weights @ np.asarray(chain.inv_scale(model, rows, x)) ** -2

    def shares(x: Floats) -> Floats:
        root = model.cov_factor(x)
        by_effect = ((root @ root.T) * moments).sum(axis=1)
        by_factor = np.array([by_effect[own].sum() for own in model.effects_of])
        error = model.family.link_at(x[model.layout.family]).variance
        error *= float(data.sum(partial(total_variance, x))) / total if scaled else 1
        return by_factor / (by_factor.sum() + error)

    def slopes(function: Callable[[Floats], Floats], x: Floats) -> Floats:
        """Differentiate onto a last axis; thresholds and location play no part."""
        first = model.layout.scale.start
        moves = _STEP * np.eye(x.size - first, x.size, first)
        found = np.array([function(x + move) - function(x - move) for move in moves]).T
        return np.pad(found / (2 * _STEP), [(0, 0), (first, 0)])

    def root_share(x: Floats, factor: int) -> tuple[float, Floats]:
        return shares(x)[factor] ** 0.5, slopes(lambda at: shares(at) ** 0.5, x)[factor]

    def with_errors(source: Fit) -> tuple[Floats, Floats, Floats]:
        share, jacobian = shares(source.x), slopes(shares, source.x)
        undetermined = np.abs(jacobian @ source.covariance.flat).sum(axis=1) > 1e-3 * share
        error = np.linalg.norm(jacobian @ source.covariance.root, axis=1)
        return share, np.where((share == 0) | undetermined, np.nan, error), jacobian

    share, error, _ = with_errors(fit)
    undetermined = (share > 0) & np.isnan(error)
    adjusted = fit.for_variances  # the limits come from the adjusted likelihood
    centre, spread, jacobian = with_errors(adjusted)
    null = NullDistribution.each(
        adjusted, lambda: jacobian @ adjusted.axes * np.isfinite(spread)[:, None]
    )
    z = np.broadcast_to(null.critical(alpha), share.shape)
    odds = np.exp(-z * spread / np.maximum(centre * (1 - centre), 1e-300))
    lower = centre * odds / (centre * odds + 1 - centre)
    upper = centre / (centre + (1 - centre) * odds)
    if fit.at_supremum and fit.options.cov_type == "nonrobust":
        for factor in np.flatnonzero(share * centre == 0).tolist():  # a boundary is profiled
            from clmpy.inference.profiles import Profiler  # on use: a summary does not need it

            measure, inside = partial(root_share, factor=factor), centre[factor] > 0
            profile = Profiler(analysis).for_variances.of(measure, 0, 1, inside)
            lower[factor], upper[factor] = 0, profile.limit(z[factor], 1) ** 2
    columns = {
        "estimate": share,
        "std_error": error,
        **null.columns(),
        "lower": lower,
        "upper": upper,
        "note": null.noted(
            np.select([share == 0, undetermined], ["on the boundary", "undetermined"], "")
        ),
    }
    names = [term.name for term in analysis.formulas.groups]
    return pd.DataFrame(columns, pd.Index(names, name="group"))
