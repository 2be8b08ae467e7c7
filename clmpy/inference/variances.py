"""The random effects: their covariances, conditional modes and share of the latent variance."""

import numpy as np
import pandas as pd

from clmpy.analysis.analysis import Analysis
from clmpy.design.columns import label
from clmpy.errors import ClmError
from clmpy.likelihood import bounds as chain
from clmpy.numerics.arrays import Floats
from clmpy.numerics.normal import critical_value


def covariances(analysis: Analysis) -> dict[str, pd.DataFrame]:
    """Give the covariance matrix of each grouping factor's effects."""
    fit, effects = analysis.fit, analysis.design.effects
    root, result = fit.coordinates.covariance_root(fit.x), {}
    for own in fit.model.effects_of:
        terms = [effects[k].term for k in own]
        result[effects[own[0]].group] = pd.DataFrame(root[own] @ root[own].T, terms, terms)
    return result


def variance_table(analysis: Analysis) -> pd.DataFrame:
    """Tabulate variances, sds and correlations by group and term."""
    fit, effects = analysis.fit, analysis.design.effects
    lower = fit.coordinates.full.factor(fit.estimates)
    sd = lower.diagonal()
    columns = {"variance": sd**2, "sd": sd}
    for row, column in zip(*fit.model.factor_entries, strict=True):
        if row != column:
            name = f"cor({effects[column].term})"
            columns.setdefault(name, np.full(sd.size, np.nan))[row] = lower[row, column]
    return pd.DataFrame(columns, pd.MultiIndex.from_tuples(effects, names=["group", "term"]))


def conditional_modes(analysis: Analysis) -> pd.DataFrame:
    """Tabulate each group's effects, with their sd given the answers and the parameters."""
    fit, design, tables = analysis.fit, analysis.design, []
    reported = fit.reported_effects(fit.x, fit.group_effects)
    for own, factor, effects in zip(fit.model.effects_of, design.groups, reported, strict=True):
        levels = [":".join(map(label, v)) if isinstance(v, tuple) else v for v in factor.levels]
        columns = {
            "group": design.effects[own[0]].group,
            "level": np.tile(np.array(levels, dtype=object), len(own)),
            "term": np.repeat([design.effects[k].term for k in own], len(levels)),
            "estimate": effects.modes.T.ravel(),
            "std_error": np.sqrt(np.einsum("gxx->xg", effects.covariances).clip(0)).ravel(),
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def intraclass_correlations(analysis: Analysis, alpha: float) -> pd.DataFrame:
    """Give each grouping factor's share of the latent variance, averaged over the rows."""
    fit, model, rows = analysis.fit, analysis.fit.model, analysis.fit.task.rows
    if not np.isfinite(fit.link.variance):
        raise ClmError(
            f"The {fit.link} link has no finite variance, so there is no intraclass correlation. "
            "See varcorr() for the sds."
        )
    weights = rows.weights / rows.weights.sum()
    moments = (rows.effects * weights) @ rows.effects.T

    def shares(x: Floats) -> Floats:
        root, precision = model.factor(x), chain.precision(model, rows, x)
        by_effect = ((root @ root.T) * moments).sum(axis=1)
        by_factor = np.array([by_effect[own].sum() for own in model.effects_of])
        error = model.family.link_at(x[model.layout.family]).variance
        error *= 1 if precision is None else weights @ precision**-2
        return by_factor / (by_factor.sum() + error)

    share, step = shares(fit.x), 1e-5
    moves = [shares(fit.x + step * d) - shares(fit.x - step * d) for d in fit.covariance.root.T]
    error = np.where(share > 0, np.linalg.norm(moves, axis=0) / (2 * step), np.nan)
    odds = np.exp(-critical_value(alpha) * error / np.maximum(share * (1 - share), 1e-300))
    columns = {
        "estimate": share,
        "std_error": error,
        "lower": share * odds / (share * odds + 1 - share),
        "upper": share / (share + (1 - share) * odds),
        "note": np.where(share > 0, "", "on the boundary"),
    }
    names = [term.name for term in analysis.formulas.groups]
    return pd.DataFrame(columns, pd.Index(names, name="group"))
