"""Predictions for the fit's own rows or for new ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.new_rows import Encoded, new_rows, own_rows
from clmpy.errors import ClmError, check_choice, quote, warn
from clmpy.likelihood.row_kernel import LOG_P
from clmpy.likelihood.rows import Rows
from clmpy.numerics.arrays import Floats, Indices, Mask
from clmpy.numerics.normal import critical_value
from clmpy.numerics.threads import even_slices, map_batches
from clmpy.prediction.outcomes import PROBABILITIES, Outcomes
from clmpy.prediction.predictor import Linearised, LinearPredictor, Location, RandomMode
from clmpy.prediction.probabilities import (
    Distribution,
    OwnLevel,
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
QUANTITIES = (*PROBABILITIES, "mean", "quantile", "latent")
_FEWER = "predict for fewer rows, or use level=, which='quantile' or 'latent'"
_FRACTIONS = np.array([-1, -0.7, -0.35, 0.35, 0.7, 1])  # of the location's interval


def predict(
    analysis: Analysis, data: Any, which: str, mode: RandomMode, level: Any = None, q: Any = None
) -> Any:
    """Return a table of probabilities or of several quantiles, or else a Series."""
    check_choice("which", which, [*QUANTITIES, "class"])
    response = analysis.design.observations.response
    outcomes = Outcomes.of(response, which, level, q)
    encoded = rows_to_predict(analysis, data, mode, outcomes.codes.size)
    at = Linearised.of(analysis.fit, tangents=False)
    predictor, scores = LinearPredictor(at, mode), response.scores
    cost = 4 if which in PROBABILITIES else 1
    check_cost(predictor, len(encoded.rows), _FEWER, cost, outcomes.width)

    def compute(part: slice) -> tuple[Floats, Mask]:
        rows = encoded.rows.take(part)
        if which == "latent":
            return predictor(rows).mean[:, None], np.zeros(len(rows), dtype=bool)
        if which == "quantile":
            return _quantiles(predictor, rows, outcomes)
        distribution = Distribution(at, rows, predictor(rows), outcomes.levels)
        if which == "class":  # a tie goes to the earlier level
            modal = distribution.probabilities().round(12).argmax(axis=1)
            return modal[:, None].astype(float), distribution.crossed
        return distribution.quantity(which, scores)[:, outcomes.columns], distribution.crossed

    values = by_row(analysis, encoded, compute, outcomes.width)
    if which == "class":
        codes = np.nan_to_num(values[:, 0], nan=-1).astype(int)
        classes = pd.Categorical.from_codes(codes, response.levels, ordered=True)
        return pd.Series(classes, encoded.index, name=response.name)
    return wide_table(encoded.index, outcomes, values, several=pd.api.types.is_list_like(q))


def wide_table(index: pd.Index, outcomes: Outcomes, values: Floats, several: bool) -> Any:
    """Lay out (rows, outcomes) values: a frame for probabilities or `several`, else a Series."""
    if several or outcomes.which in PROBABILITIES:
        return pd.DataFrame(values, index, outcomes.labels, copy=False)
    return pd.Series(values[:, 0], index, name=outcomes.which)


def _quantiles(predictor: LinearPredictor, rows: Rows, outcomes: Outcomes) -> tuple[Floats, Mask]:
    """Return each row's quantiles, and whether its cut-points cross."""
    n, count = len(rows), len(outcomes.labels)
    repeated = rows.take(np.arange(n).repeat(count))
    location = predictor(repeated)

    def at_levels(levels: Indices) -> OwnLevel:
        return OwnLevel(predictor.at, repeated, location, levels.reshape(-1, 1))

    found = outcomes.quantile_levels(lambda own: at_levels(own).below.reshape(own.shape), n)
    return outcomes.scores[found[..., 0]], at_levels(found).crossed[::count]


def predict_ci(
    analysis: Analysis,
    data: Any,
    which: str,
    alpha: float,
    mode: RandomMode,
    level: Any = None,
    q: Any = None,
) -> pd.DataFrame:
    """Return predictions with standard errors and limits, as a long table."""
    if which == "class":
        raise ClmError("A class has no interval. Use which='prob' for how sure each class is.")
    check_choice("which", which, QUANTITIES)
    critical_value(alpha)  # for its check
    outcomes = Outcomes.of(analysis.design.observations.response, which, level, q)
    reference = analysis.fit.reference
    adjustment = [] if reference is None else ["den_df", "inflation"]
    names = ["estimate", "std_error", *adjustment, "lower", "upper"]
    encoded = rows_to_predict(analysis, data, mode, outcomes.codes.size * len(names))
    predictor = LinearPredictor(Linearised.of(analysis.fit), mode)
    # Each level's probability has its own tangents, and 16 of them cost as much as it does.
    cost = max(1, predictor.at.n_directions // 16)
    work = 5 if which == "mean" else 4 * (4 + cost)
    check_cost(predictor, len(encoded.rows), _FEWER, work, outcomes.width)
    conditional_variance = predictor.conditional_variance(encoded.rows)

    def compute(part: slice) -> tuple[Floats, Mask]:
        batch = _Intervals(
            predictor, encoded.rows.take(part), conditional_variance[part, None], alpha
        )
        if which == "latent":
            return batch.latent()
        return (
            batch.quantiles(outcomes) if which == "quantile" else batch.distribution(outcomes)[:2]
        )

    values = by_row(analysis, encoded, compute, outcomes.width * (1 if which == "mean" else cost))
    table = long_table(encoded.index, outcomes.labels, values, names)
    if which == "quantile":
        table = table.astype({"level": float}).rename(columns={"level": "q"})
    if reference is not None:
        untested = table["lower"].isna() & table["std_error"].notna()
        table["note"] = pd.Categorical.from_codes(untested.astype(np.int8), ["", reference.no_test])
    return table


@dataclass(frozen=True)
class _Intervals:
    """For a batch of rows: the (rows, outcomes, figures) values, and whose cut-points cross."""

    predictor: LinearPredictor
    rows: Rows
    own: Floats  # (rows, 1): the variance of the known groups' effects
    alpha: float

    def latent(self) -> tuple[Floats, Mask]:
        at, location = self.predictor.at, self.predictor(self.rows)
        value, tangents = location.mean[:, None], location.tangents.by_row()[:, None]
        null = at.null_distribution(tangents, self.own)
        critical = null.critical(self.alpha)
        error, *ends = limits(at, "latent", None, value, tangents, self.own, critical)
        figures = [value, error, *null.columns().values(), *ends]
        return np.stack(figures, axis=-1), np.zeros(len(self.rows), dtype=bool)

    def distribution(
        self, outcomes: Outcomes, kind: type[Distribution] = Distribution
    ) -> tuple[Floats, Mask, Floats]:
        """Also return the critical values."""
        at, rows, own, location = self.predictor.at, self.rows, self.own, self.predictor(self.rows)
        which, scores, columns = outcomes.which, outcomes.scores, outcomes.columns
        distribution = kind(at, rows, location, outcomes.levels)
        value, by_cut = distribution.quantity(which, scores)[:, columns], distribution.by_cut()
        tangents = distribution.tangents(which, scores)[:, columns]
        band = band_variance(at, *cut_slopes(at, outcomes, by_cut)) if at.band else 0.0
        of_group = own * on_scale(by_cut, which, scores)[:, columns] ** 2
        null = at.null_distribution(tangents, band if at.band else None)
        total = null.plus_known(lambda: at.variance(tangents) + band, of_group)
        critical = np.broadcast_to(total.critical(self.alpha), value.shape)
        if which == "prob" and own.any():
            t = critical / total.inflation  # both parts get this quantile, and one the inflation
            error, lower, upper = limits(
                at, which, scores, value, tangents, band, t * null.inflation
            )
            widest = np.fmax.reduce(t, axis=1, initial=critical_value(self.alpha))
            across = _across_interval(at, rows, location, widest * np.sqrt(own[:, 0]), outcomes)
            error, ends = np.sqrt(error**2 + of_group), _widened(value, lower, upper, across)
        else:
            error, *ends = limits(at, which, scores, value, tangents, band + of_group, critical)
        figures = [value, error, *total.columns().values(), *ends]
        return np.array(figures).transpose(1, 2, 0), distribution.crossed, critical

    def quantiles(self, outcomes: Outcomes) -> tuple[Floats, Mask]:
        """Invert the cumulative probabilities' limits."""
        n, count = len(self.rows), 3 * len(outcomes.labels)
        each = np.arange(n).repeat(count)
        repeated = _Intervals(self.predictor, self.rows.take(each), self.own[each], self.alpha)

        def cumulative(levels: Indices) -> tuple[Floats, Mask, Floats]:
            own = Outcomes("cumprob", outcomes.scores, levels=levels.reshape(-1, 1))
            figures, crossed, critical = repeated.distribution(own, OwnLevel)
            return (
                figures.reshape(*levels.shape, figures.shape[-1]),
                crossed,
                critical.reshape(levels.shape),
            )

        found = outcomes.quantile_limits(lambda own: cumulative(own)[0][..., [0, -2, -1]], n)
        cuts = outcomes.cut_above(found, self.predictor.at.fit.placed_levels)
        figures, crossed, critical = cumulative(cuts)
        figures, values = figures[:, :, 0], outcomes.scores[found]
        width = outcomes.interval_width(found)
        figures[..., 1] = np.where(
            np.isnan(figures[..., 1]), np.nan, width / (2 * critical[..., 0])
        )
        figures[..., -2:] = np.where(np.isnan(critical[..., :1]), np.nan, values[..., 1:])
        figures[..., 0] = values[..., 0]
        return figures, crossed[::count]


def long_table(
    index: pd.Index, levels: list[Any], values: Floats, names: Sequence[str]
) -> pd.DataFrame:
    """Lay out (rows, outcomes, figures) values as a long table. A mean has no level."""
    n, outcomes, _ = values.shape
    codes = np.empty((n, outcomes), dtype=np.int32)
    codes[:] = np.arange(outcomes) if outcomes == len(levels) else -1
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


def _across_interval(
    at: Linearised, rows: Rows, location: Location, half_width: Floats, outcomes: Outcomes
) -> Floats:
    """Return the probabilities at several locations, out to `half_width` on either side."""
    moved = (location._replace(mean=location.mean + part * half_width) for part in _FRACTIONS)
    each = [Distribution(at, rows, own, outcomes.levels).probabilities() for own in moved]
    return np.array(each)[:, :, outcomes.columns]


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


def rows_to_predict(analysis: Analysis, data: Any, mode: RandomMode, per_row: int) -> Encoded:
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
    if (cells := len(encoded.index) * per_row) > MAX_CELLS:
        raise ClmError(
            f"That table would need {8e-9 * cells:,.0f} GB. Predict fewer rows at a time, or ask "
            "for which='mean' or a few levels with level=."
        )
    return encoded


def check_cost(
    predictor: LinearPredictor, n_rows: int, advice: str, cost: float = 1, width: int | None = None
) -> None:
    """Refuse work that grows as rows × levels, where a response with many levels makes it slow.

    `cost` is the work for each row and level, relative to that of a predicted mean score.
    `width` is the number of levels that are computed, if not all.
    """
    n_levels = predictor.at.cut_index.size
    width = width or n_levels
    most = int(MAX_PROBABILITIES / (width * cost * (10 if predictor.integrates else 1)))
    if width > MANY_LEVELS and n_rows > most:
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
