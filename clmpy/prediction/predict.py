"""Predictions for the fit's own rows or for new ones."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.new_rows import Encoded, new_rows, own_rows
from clmpy.errors import ClmError, check_choice, quote, warn
from clmpy.likelihood.row_kernel import LOG_P
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats, Mask
from clmpy.numerics.normal import critical_value
from clmpy.numerics.threads import even_slices, map_batches
from clmpy.prediction.outcomes import Outcomes
from clmpy.prediction.predictor import Linearised, LinearPredictor, Location, RandomMode
from clmpy.prediction.probabilities import (
    Distribution,
    band_variance,
    cut_slopes,
    inverse_scale,
    limits,
    observed_bounds,
    on_scale,
)

BATCH_CELLS = 40_000  # rows × levels
MAX_CELLS = 1e9  # numbers in a table
MAX_PROBABILITIES, MANY_LEVELS = 1_000_000_000, 200
_FEWER = "predict for fewer rows, or use which='latent'"
_FRACTIONS = np.array([-1, -0.7, -0.35, 0.35, 0.7, 1])  # of the location's interval


def predict(analysis: Analysis, data: Any, which: str, mode: RandomMode) -> Any:
    """Return a table of probabilities, or a Series of classes, mean scores or latent values."""
    check_choice("which", which, ["prob", "cumprob", "class", "mean", "latent"])
    response = analysis.design.observations.response
    encoded = rows_to_predict(analysis, data, mode, which)
    at = Linearised.of(analysis.fit, tangents=False)
    predictor = LinearPredictor(at, mode)
    if which != "latent":
        check_cost(predictor, len(encoded.rows), _FEWER, 1 if which in ("mean", "class") else 4)

    def compute(part: slice) -> tuple[Floats, Mask]:
        rows = encoded.rows.take(part)
        if which == "latent":
            return predictor(rows).mean[:, None], np.zeros(len(rows), dtype=bool)
        distribution = Distribution(at, rows, predictor(rows))
        if which == "class":  # a tie goes to the earlier level
            modal = distribution.probabilities().round(12).argmax(axis=1)
            return modal[:, None].astype(float), distribution.crossed
        return distribution.quantity(which, response.scores), distribution.crossed

    values = by_row(analysis, encoded, compute, 1 if which == "latent" else len(response.levels))
    if which in ("prob", "cumprob"):
        return pd.DataFrame(values, encoded.index, response.levels, copy=False)
    if which == "class":
        codes = np.nan_to_num(values[:, 0], nan=-1).astype(int)
        classes = pd.Categorical.from_codes(codes, response.levels, ordered=True)
        return pd.Series(classes, encoded.index, name=response.name)
    return pd.Series(values[:, 0], encoded.index, name=which)


def predict_ci(
    analysis: Analysis, data: Any, which: str, alpha: float, mode: RandomMode
) -> pd.DataFrame:
    """Return predictions with standard errors and limits, as a long table."""
    if which == "class":
        raise ClmError("A class has no interval. Use which='prob' for how sure each class is.")
    check_choice("which", which, ["prob", "cumprob", "mean", "latent"])
    response, z = analysis.design.observations.response, critical_value(alpha)
    reference = analysis.fit.reference
    adjustment = [] if reference is None else ["den_df", "inflation"]
    names = ["estimate", "std_error", *adjustment, "lower", "upper"]
    encoded = rows_to_predict(analysis, data, mode, which, len(names))
    at = Linearised.of(analysis.fit)
    predictor, scores = LinearPredictor(at, mode), response.scores
    # Each level's probability has its own tangents, and 16 of them cost as much as it does.
    cost = max(1, at.n_directions // 16)
    if which != "latent":
        check_cost(predictor, len(encoded.rows), _FEWER, 5 if which == "mean" else 4 * (4 + cost))
    conditional_variance = predictor.conditional_variance(encoded.rows)

    def compute(part: slice) -> tuple[Floats, Mask]:
        rows = encoded.rows.take(part)
        location, own = predictor(rows), conditional_variance[part, None]
        if which == "latent":
            value, tangents = location.mean[:, None], location.tangents.by_row()[:, None]
            null = at.null_distribution(tangents, own)
            error, *ends = limits(at, which, scores, value, tangents, own, null.critical(alpha))
            figures = [value, error, *null.columns().values(), *ends]
            return np.stack(figures, axis=-1), np.zeros(len(rows), dtype=bool)
        distribution = Distribution(at, rows, location)
        value, by_cut = distribution.quantity(which, scores), distribution.by_cut()
        tangents = distribution.tangents(which, scores)
        band = (
            band_variance(at, *cut_slopes(at, Outcomes.of(response, which), by_cut))
            if at.band
            else 0.0
        )
        of_group = own * on_scale(by_cut, which, scores) ** 2
        null = at.null_distribution(tangents, band if at.band else None)
        total = null.plus_known(lambda: at.variance(tangents) + band, of_group)
        critical = total.critical(alpha)
        if which == "prob" and own.any():
            t = critical / total.inflation  # both parts get this quantile, and one the inflation
            error, lower, upper = limits(
                at, which, scores, value, tangents, band, t * null.inflation
            )
            widest = np.fmax.reduce(np.broadcast_to(t, value.shape), axis=1, initial=z)
            across = _across_interval(at, rows, location, widest * np.sqrt(own[:, 0]))
            error, ends = np.sqrt(error**2 + of_group), _widened(value, lower, upper, across)
        else:
            error, *ends = limits(at, which, scores, value, tangents, band + of_group, critical)
        figures = [value, error, *total.columns().values(), *ends]
        return np.array(figures).transpose(1, 2, 0), distribution.crossed

    width = cost if which == "latent" else len(response.levels) * (1 if which == "mean" else cost)
    values = by_row(analysis, encoded, compute, width)
    table = long_table(encoded.index, response.levels, values, names)
    if reference is not None:
        untested = table["lower"].isna() & table["std_error"].notna()
        table["note"] = pd.Categorical.from_codes(untested.astype(np.int8), ["", reference.no_test])
    return table


def long_table(
    index: pd.Index, levels: list[Any], values: Floats, names: Sequence[str]
) -> pd.DataFrame:
    """Lay out (rows, outcomes, figures) values as a long table. A lone outcome has no level."""
    n, outcomes, _ = values.shape
    codes = np.empty((n, outcomes), dtype=np.int32)
    codes[:] = np.arange(outcomes) if outcomes > 1 else -1
    kind = pd.CategoricalDtype(levels, ordered=True)
    columns = {
        "row": index.to_flat_index().repeat(outcomes),
        "level": pd.Categorical.from_codes(codes.ravel(), dtype=kind, validate=False),
    }
    figures = {name: values[:, :, k].ravel() for k, name in enumerate(names)}
    return pd.DataFrame(columns | figures, copy=False)


def _widened(value: Floats, lower: Floats, upper: Floats, across: Floats) -> list[Floats]:
    """Add a group's own uncertainty to a probability's limits, on the logit scale.

    A middle level's probability rises and then falls with the location, so its slope says too
    little. `across` holds its values at `_FRACTIONS` of the location's interval. The limits
    are its extremes on the ellipse that joins that interval with the parameters'.
    """

    def logit(p: Floats) -> Floats:
        return np.log(p / (1 - p))

    ends, left_over = [], np.sqrt(1 - _FRACTIONS**2)[:, None, None]
    with np.errstate(all="ignore"):
        centre = logit(value)
        for side, limit in [(-1, lower), (1, upper)]:
            own, rest = side * (logit(across) - centre), np.abs(logit(limit) - centre)
            straight = np.hypot(own.max(axis=0).clip(0), rest)  # exact where the logit is linear
            width = np.fmax(straight, (own + left_over * rest).max(axis=0))
            ends.append(
                np.where(np.isfinite(centre), 1 / (1 + np.exp(-centre - side * width)), limit)
            )
    return ends


def _across_interval(at: Linearised, rows: Rows, location: Location, half_width: Floats) -> Floats:
    """Return the probabilities at several locations, out to `half_width` on either side."""
    moved = (location.mean + fraction * half_width for fraction in _FRACTIONS)
    return np.array(
        [Distribution(at, rows, location._replace(mean=m)).probabilities() for m in moved]
    )


def fitted_values(analysis: Analysis) -> pd.Series:
    """Return each row's probability of its observed level, with groups at their modes."""
    encoded, at = own_rows(analysis.design), Linearised.of(analysis.fit, tangents=False)
    rows, family = encoded.rows, analysis.fit.model.family
    bounds = observed_bounds(at, rows, LinearPredictor(at, RandomMode("conditional"))(rows))
    with np.errstate(all="ignore"):
        terms = family.terms(at.free.value, bounds, inverse_scale(at, rows), np.ones(len(rows)))
    values = np.exp(terms[LOG_P])
    values = values if encoded.row_of is None else np.append(values, np.nan)[encoded.row_of]
    return pd.Series(values, encoded.index)


def rows_to_predict(
    analysis: Analysis, data: Any, mode: RandomMode, which: str, figures: int = 1
) -> Encoded:
    """Encode the new rows or the fit's own; refuse unseen groups and huge tables."""
    design = analysis.design
    if isinstance(data, str):
        raise ClmError(f"The first argument is the new data. Did you mean which={data!r}?")
    if data is None:
        encoded = own_rows(design)
    else:
        encoded = new_rows(design, data, mode.needs_slopes, mode.needs_groups)
    if encoded.unseen and mode.unseen == "raise":
        group, unknown = next(iter(encoded.unseen.items()))
        raise ClmError(
            f"The fit has not seen these groups of {group!r}: {quote(unknown)}. Correct them, "
            "or pass unseen='marginal' to average over the effects of new groups."
        )
    cells = len(encoded.index) * len(design.observations.response.levels) * figures
    if which in ("prob", "cumprob") and cells > MAX_CELLS:
        raise ClmError(
            f"That table would need {8e-9 * cells:,.0f} GB. Predict fewer rows at a time, or ask "
            "for which='mean'."
        )
    return encoded


def check_cost(predictor: LinearPredictor, n_rows: int, advice: str, cost: float = 1) -> None:
    """Refuse work that grows as rows × levels, where a response with many levels makes it slow.

    `cost` is the work for each row and level, relative to that of a predicted mean score.
    """
    n_levels = predictor.at.cut_index.size
    most = int(MAX_PROBABILITIES / (n_levels * cost * (10 if predictor.integrates else 1)))
    if n_levels > MANY_LEVELS and n_rows > most:
        raise ClmError(
            f"This needs the probabilities of {n_levels:,} response levels in each of {n_rows:,} "
            f"rows; with so many levels, the limit is {most:,} rows. Round the response to "
            f"{MANY_LEVELS} values or fewer, or {advice}."
        )


def by_row(
    analysis: Analysis,
    encoded: Encoded,
    compute: Callable[[slice], tuple[Floats, Mask]],
    width: int,
) -> Floats:
    """Compute in batches, and return NaN, with the reason, where there is no prediction."""
    fit, rows, row_of = analysis.fit, encoded.rows, encoded.row_of
    slices = even_slices(len(rows), max(2, BATCH_CELLS // width))
    ((values, crossed),) = map_batches(compute, [slice(2) if slices[1:] else slices[0]], None)
    if slices[1:]:  # filled in place, so that the table is held only once
        values, crossed = np.empty((len(rows), *values.shape[1:])), np.empty(len(rows), dtype=bool)

        def fill(part: slice) -> None:
            values[part], crossed[part] = compute(part)

        map_batches(fill, slices, fit.options.control.threads)
    reasons = {
        "the nominal effects put the thresholds out of order there": crossed,
        "they depend on a parameter that is not estimable, as an empty cell does": (
            ~fit.estimable(rows)
        ),
    }
    for reason, mask in reasons.items():
        if mask.any():
            values[mask] = np.nan
            labels = encoded.index[mask if row_of is None else np.append(mask, False)[row_of]]
            warn(f"The rows {quote(labels.tolist())} are predicted as NaN: {reason}.")
    if row_of is None:
        return values
    values = values.take(row_of, axis=0)
    values[row_of < 0] = np.nan
    return values
