"""Marginal means: predictions averaged over a reference grid, and their contrasts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.design.reading import source_columns
from clmpy.design.response import Response
from clmpy.effects.averages import (
    Averages,
    Figures,
    average_for,
    convergence_notes,
    exponentiated,
    in_range,
)
from clmpy.effects.contrasts import (
    ADJUSTMENTS,
    adjusted,
    check_dunnett,
    contrast_matrix,
    letter_groups,
)
from clmpy.effects.grid import Grid, grid_columns, nesting_notes, reference_grid
from clmpy.effects.inputs import chosen_values, column_names
from clmpy.effects.population import Population, population_note
from clmpy.errors import ClmError, check_choice, quote
from clmpy.inference.estimates import Ratio
from clmpy.numerics.arrays import Floats
from clmpy.numerics.normal import critical_value
from clmpy.numerics.unlocked import cached_property
from clmpy.prediction.outcomes import Outcomes
from clmpy.prediction.predict import check_cost
from clmpy.prediction.predictor import Linearised, LinearPredictor, RandomMode
from clmpy.report.drawing import MOST_LEVELS
from clmpy.report.tables import Table

MAX_CELLS, MAX_TABLE, MAX_DERIVATIVES = 100_000, 2_000_000, 200_000_000
_COMPARED = {"difference": "Contrasts", "ratio": "Ratios", "odds_ratio": "Odds ratios"}
_SCALES = {
    "latent": "the latent scale",
    "prob": "the probability scale",
    "cumprob": "the scale of P(Y {0} level)",
    "exceedance": "the scale of P(Y {1} level)",
    "mean": "the mean-score scale",
    "quantile": "the scale of the response's quantiles",
}


def marginal_means(
    analysis: Analysis,
    factors: Any,
    by: Any,
    at: Mapping[str, Any] | None,
    which: str,
    weights: str = "equal",
    random: str = "zero",
    alpha: float = 0.05,
    level: Any = None,
    q: Any = None,
) -> "MarginalMeans":
    """Average the predictions over a reference grid, or over the observed rows."""
    check_choice("which", which, _SCALES)
    check_choice("weights", weights, ["equal", "proportional", "observed"])
    check_choice("random", random, ["zero", "marginal"])
    critical_value(alpha)
    design, mode = analysis.design, RandomMode(random)
    known = grid_columns(design.examples, mode.needs_slopes)
    by = column_names(design, by, known)
    factors = [name for name in column_names(design, factors, known) if name not in by]
    values = chosen_values(design, at, known)
    if which == "latent":
        require_location(analysis, factors)
    outcomes = Outcomes.of(design.observations.response, which, level, q, constant=False)
    predictor = LinearPredictor(Linearised.of(analysis.fit), mode)
    if weights == "observed":
        rows = Population.of(design, predictor, mode.needs_slopes)
        grid = rows.grid(factors + by, values)
        rows.check_cost(outcomes, 2 * grid.n_cells * grid.weights.size)
        cells: Iterator[Averages] = (
            rows.in_cell(grid, k).average(outcomes, alpha) for k in range(grid.n_cells)
        )
        notes = [population_note(analysis), *grid.describe()]
    else:
        proportional = weights == "proportional"
        grid = reference_grid(analysis, factors + by, values, proportional, mode.needs_slopes)
        n_rows = grid.n_cells * grid.weights.size
        check_cost(predictor, n_rows, "fix some factors with at=", 2, outcomes.width)
        cells, notes = _cell_averages(predictor, grid, outcomes, alpha), grid.describe(weights)
    if grid.n_cells > MAX_CELLS:
        raise ClmError(
            f"That is {grid.n_cells:,} cells; the limit is {MAX_CELLS:,}. Ask for fewer."
        )
    _check_size(predictor.at, grid.n_cells, outcomes)
    if which == "mean":  # cell by cell, so that the levels' tangents are never all held
        cells = (cell.to(outcomes) for cell in cells)
    if analysis.fit.model.blocks and which == "latent":
        notes.append("Differences are conditional on the random effects (subject-specific).")
    elif analysis.fit.model.blocks:
        notes.append(mode.note)
    notes += convergence_notes(analysis.fit)
    averages = Averages.stack(cells)
    if weights == "observed" and averages.invalid[:, 0].any():
        notes += nesting_notes(design, mode.needs_slopes, grid.values)
    return MarginalMeans(
        factors, by, which, analysis, grid.cells(), averages, outcomes, random, alpha, notes
    )


def _cell_averages(
    predictor: LinearPredictor, grid: Grid, outcomes: Outcomes, alpha: float
) -> Iterator[Averages]:
    size = grid.weights.size
    step = max(1, 10_000 // size)  # small cells are encoded many at a time
    for first in range(0, grid.n_cells, step):
        stop = min(first + step, grid.n_cells)
        rows = grid.rows(first, stop)
        for k, weights in enumerate(grid.cell_weights(first, stop)):
            own = rows.take(slice(k * size, (k + 1) * size))
            yield average_for(predictor, own.take, weights, outcomes, alpha)


def _check_size(at: Linearised, count: int, outcomes: Outcomes) -> None:
    """Refuse means or contrasts whose table or derivatives would be too large."""
    n_levels = at.cut_index.size
    rows = count * outcomes.codes.size
    by_cut = rows * n_levels if outcomes.which == "quantile" else count * outcomes.width
    derivatives = rows * at.n_directions + by_cut
    if rows > MAX_TABLE or derivatives > MAX_DERIVATIVES:
        raise ClmError(
            f"With {n_levels:,} response levels, that table has {rows:,} rows and needs "
            f"{derivatives:,} derivatives; the limits are {MAX_TABLE:,} and {MAX_DERIVATIVES:,}. "
            "Ask for fewer cells, use level=, which='latent' or 'mean', or round the response."
        )


def require_location(analysis: Analysis, factors: Sequence[str]) -> None:
    """Refuse the latent scale for factors whose effect it does not show."""
    formulas, expressions = analysis.formulas, analysis.design.observations.expressions
    location, nominal = (
        {*source_columns(own, expressions), *(v.name for v in expressions if v in own)}
        for side in (formulas.location, formulas.nominal)
        for own in [[*side.offsets, *(v for term in side.terms for v in term.variables)]]
    )
    if hidden := [name for name in factors if name in nominal or name not in location]:
        raise ClmError(
            f"The effect of {quote(hidden)} is not a shift in location, so the latent scale would "
            "hide it. Use which='prob', 'cumprob' or 'mean'."
        )


@dataclass(frozen=True, repr=False)
class MarginalMeans:
    """Predictions averaged over a reference grid, from `marginal_means`.

    Attributes
    ----------
    factors, by : list of str
        The columns whose levels are compared, and those within which that is done.
    which : str
        The scale.
    """

    factors: list[str]
    by: list[str]
    which: str
    _analysis: Analysis
    _cells: pd.DataFrame
    _averages: Averages  # cumulative, for any kind of probability
    _outcomes: Outcomes
    _random: str
    _alpha: float
    _notes: list[str]

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each cell, and for probabilities each `level` of the response.

        It has `estimate`, `std_error`, `lower`, `upper` and a `note` where a cell is not
        estimable. Limits of probabilities and mean scores are formed on the logit scale.
        """
        quantity = self._quantity
        figures = quantity.annotate(quantity.limits(self._alpha))
        origin = "Zero is the origin of the thresholds, so compare cells by their contrasts."
        notes = [origin] if self.which == "latent" else []
        return self._tabulate(self._cells, figures, f"Marginal means on {self._scale}", notes)

    def contrasts(
        self,
        method: str | Mapping[str, Any] = "pairwise",
        adjust: str = "tukey",
        *,
        control: Any = None,
        comparison: str = "difference",
        reverse: bool = False,
        exponentiate: bool = False,
    ) -> pd.DataFrame:
        """Compare the cells, within each level of `by` and of the response.

        Parameters
        ----------
        method : {"pairwise", "control", "effect", "interaction"} or dict
            Each earlier cell minus each later one; each cell minus the control; each cell minus
            the average of all; differences of differences, for a pair of levels of each factor;
            or names with coefficients, as a list in the order of the cells or as a dict by label.
        adjust : {"tukey", "dunnett", "sidak", "holm", "bonferroni", "fdr", "none"}
            For p-values and intervals. Tukey's method needs all pairs, and otherwise gives way
            to Šidák's. Dunnett's uses the contrasts' multivariate t distribution, and serves any
            `method`. Holm's, and Benjamini and Hochberg's "fdr", take Bonferroni's intervals.
        control : label, optional
            The control cell; by default the first.
        comparison : {"difference", "ratio", "odds_ratio"}
            Ratios of probabilities or mean scores, and odds ratios of probabilities, are tested
            on the log scale.
        reverse : bool
            Turn each pair round: the later cell minus the earlier, or the control minus each cell.
        exponentiate : bool
            Return odds or hazard ratios from the latent scale, as the fit's `tidy` does. In a
            mixed fit they are subject-specific, so ``random="marginal"`` is refused.

        Returns
        -------
        DataFrame
            `contrast`, `estimate`, `std_error`, `statistic`, `p_value`, `lower`, `upper`, `note`.
        """
        check_choice("adjust", adjust, ADJUSTMENTS)
        check_choice("comparison", comparison, _COMPARED)
        ratios = exponentiate or comparison != "difference"
        sign = "/" if ratios else "-"
        names, matrix = contrast_matrix(self._compared, method, control, sign, reverse)
        ratio = self._ratio() if exponentiate else None
        if ratios and (np.abs(matrix.sum(axis=1)) > 1e-9 * np.abs(matrix).sum(axis=1)).any():
            raise ClmError("A ratio needs a contrast whose coefficients sum to zero.")
        if adjust == "tukey" and not (isinstance(method, str) and method == "pairwise"):
            adjust = "sidak"
        figures = self._test(ratio.sign * matrix if ratio else matrix, adjust, comparison)
        figures = exponentiated(figures) if ratios else figures
        keys = self._cells.iloc[:: len(self._compared)][self.by]
        keys = keys.iloc[np.arange(len(keys)).repeat(len(names))].reset_index(drop=True)
        keys = keys.rename(columns={"contrast": "`contrast`"})
        keys.insert(0, "contrast", names * (len(keys) // len(names)))
        note = f"Adjustment for each family of {len(names)} contrasts: {ADJUSTMENTS[adjust]}."
        notes = [note] if len(names) > 1 else []
        title = f"{_COMPARED[comparison]} on {self._scale}"
        if ratio:
            title = f"{(ratio.qualifier + ratio.name()).capitalize()} of {ratio.event}"
        return self._tabulate(keys, figures, title, notes)

    def letters(self, adjust: str = "tukey") -> pd.DataFrame:
        """Add `letters` to the table: cells that share one were not shown to differ.

        Parameters
        ----------
        adjust : str
            As in `contrasts`.

        Returns
        -------
        DataFrame
        """
        check_choice("adjust", adjust, ADJUSTMENTS)
        size, table = len(self._compared), pd.DataFrame(self.table)
        pairs = list(combinations(range(size), 2))
        figures = self._test(contrast_matrix(self._compared, "pairwise")[1], adjust)
        p, lower, why = (figures[k].T.reshape(-1, len(pairs)) for k in ("p_value", "lower", "note"))
        differ = p < self._alpha
        known = table["std_error"].notna() & table["lower"].notna()
        estimates = table["estimate"].where(known).to_numpy().reshape(-1, size)
        if (untested := np.isnan(lower) & np.isfinite(estimates)[:, pairs].all(axis=-1)).any():
            raise ClmError(
                f"Letters need a test of every pair, and some have none ({why[untested][0]}). See "
                "contrasts(); for the quantiles of a short scale, use which='exceedance' instead."
            )

        @cache  # many levels of the response have the same pattern
        def display(ranking: tuple[int, ...], different: tuple[int, ...]) -> list[str]:
            found = letter_groups([*ranking], (pairs[k] for k in different))
            return [found.get(cell, "") for cell in range(size)]

        letters, counts = [], np.isfinite(estimates).sum(axis=1)
        for ranking, count, own in zip(np.argsort(estimates).tolist(), counts, differ, strict=True):
            letters += display(tuple(ranking[:count]), tuple(np.flatnonzero(own).tolist()))
        table.insert(table.shape[1] - 1, "letters", letters, allow_duplicates=True)
        note = (
            f"Cells that share a letter do not differ at {self._alpha:g} ({ADJUSTMENTS[adjust]})."
        )
        return Table.of(table, self.table.attrs["title"], [*self.table.attrs["notes"], note])

    def plot(self, ax: Any = None, *, letters: bool | str = False) -> Any:
        """Draw the means with their intervals, along the first factor.

        Probabilities get a colour for each level of the response, and a panel for each
        combination of the other factors and `by`. On the other scales the second factor, or
        `by`, gets the colours. With more than 12 levels, a few cumulative probabilities stand in
        for them all. A cell that is not estimable is marked "n.e.". A caption says what is
        averaged over.

        Parameters
        ----------
        ax : Axes or array of Axes, optional
            Where to draw: one for each panel.
        letters : bool or str
            Sort the cells, and write their `letters`: Tukey's, or by the adjustment named.

        Returns
        -------
        Axes or Figure
        """
        from clmpy.report.means import draw_letters, draw_means

        response = self._response
        labels = response.name, response.from_on if self.which == "exceedance" else response.up_to
        if letters:
            table = self.letters() if letters is True else self.letters(letters)
            notes, by = [*self._notes, table.attrs["notes"][-1]], self._cells[self.by]
            return draw_letters(table, self._compared, by, self.which, *labels, notes, ax)
        means = self
        if self.which == "prob" and self._outcomes.needs_all and len(response.levels) > MOST_LEVELS:
            cumulative = Outcomes.of(response, "cumprob", constant=False)
            means = replace(self, which="cumprob", _outcomes=cumulative)
        return draw_means(means.table, self._cells, means.which, *labels, self._notes, ax)

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str:
        return self.table._repr_html_()

    @property
    def _response(self) -> Response:
        return self._analysis.design.observations.response

    @property
    def _scale(self) -> str:
        return _SCALES[self.which].format(self._response.up_to, self._response.from_on)

    @property
    def _quantity(self) -> Averages:
        return self._averages.to(self._outcomes)

    @cached_property
    def _compared(self) -> pd.DataFrame:
        """The cells of one family; the first factor runs fastest."""
        return self._cells[self.factors].drop_duplicates()

    def _test(self, matrix: Floats, adjust: str, comparison: str = "difference") -> Figures:
        """Test the contrasts. A family is those at one level of `by` and of the response."""
        count = len(self._cells) // matrix.shape[1]
        _check_size(self._averages.at, count * len(matrix), self._outcomes)
        contrasts = self._quantity.compare(matrix, comparison)
        figures = contrasts.wald_test()
        value, error = figures["estimate"], figures["std_error"]

        def by_family(array: Floats) -> Floats:
            return array.reshape(count, len(matrix), -1).swapaxes(1, 2)

        z = by_family(figures["statistic"])
        null, covariance = contrasts.null.map(by_family), None
        if adjust == "dunnett":
            check_dunnett(z)
            covariance = self._covariance(matrix, comparison, by_family(error) ** 2)
        p, multiplier = (
            np.broadcast_to(part, z.shape).swapaxes(1, 2).reshape(value.shape)
            for part in adjusted(z, adjust, self._alpha, null, covariance)
        )
        ends = {"lower": value - multiplier * error, "upper": value + multiplier * error}
        if comparison == "difference":
            ends = in_range(ends, contrasts, matrix)
        return contrasts.annotate(figures | {"p_value": p} | ends)

    def _covariance(self, matrix: Floats, comparison: str, variances: Floats) -> Floats:
        """Return each family's covariance, as cov(a, b) = (var a + var b - var(a - b)) / 2.

        That needs only standard errors, and so serves pooled fits and banded covariances too.
        """
        a, b = np.triu_indices(len(matrix))
        _check_size(self._averages.at, len(variances) * a.size, self._outcomes)
        errors = self._quantity.compare(matrix[a] - matrix[b], comparison).wald_test()["std_error"]
        apart = errors.reshape(len(variances), a.size, -1).swapaxes(1, 2) ** 2
        result = np.empty((*variances.shape, len(matrix)))
        result[..., a, b] = result[..., b, a] = variances[..., a] + variances[..., b] - apart
        return np.nan_to_num(result / 2)

    def _tabulate(
        self, keys: pd.DataFrame, figures: Figures, title: str, notes: list[str]
    ) -> pd.DataFrame:
        """Lay (cells, outcomes) arrays out as rows, with the cells running fastest."""
        codes, shown = self._outcomes.codes, self._outcomes.codes.size
        table = pd.DataFrame({name: array.T.ravel() for name, array in figures.items()})
        if codes[0] >= 0:
            table.insert(0, *self._outcomes.key_column(codes.repeat(len(keys))))
        keys = keys.iloc[np.tile(np.arange(len(keys)), shown)].reset_index(drop=True)
        keys.columns = [f"`{name}`" if name in table else name for name in keys.columns]
        notes = [*self._notes, f"Intervals are {100 * (1 - self._alpha):g}%.", *notes]
        return Table.of(pd.concat([keys, table], axis=1), title, [" ".join(notes)])

    def _ratio(self) -> Ratio:
        """Return the ratio that a latent contrast stands for, or refuse."""
        if self.which != "latent" or self._analysis.formulas.scale:
            raise ClmError(
                "exponentiate=True needs which='latent' and the logit, cloglog or loglog link, "
                "without scale terms. Otherwise compare probabilities, with which='cumprob'."
            )
        ratio = Ratio.of(self._analysis)
        if self._random == "marginal" and self._analysis.fit.model.blocks:
            raise ClmError(
                f"The population {ratio.kind} ratio is nearer to 1 than the subject-specific one, "
                "and differs between cut-points. For the population, use which='cumprob' with "
                "comparison='odds_ratio'; for the subject-specific ratio, random='zero'."
            )
        return ratio
