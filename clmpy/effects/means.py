"""Marginal means and their contrasts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from clmpy.analysis.analysis import Analysis
from clmpy.design.columns import label
from clmpy.effects.averages import Averages
from clmpy.effects.contrasts import contrast_matrix
from clmpy.effects.multiplicity import ADJUSTMENTS, adjusted, letter_groups
from clmpy.errors import ClmError, check_choice
from clmpy.numerics.arrays import Floats
from clmpy.numerics.normal import critical_value
from clmpy.numerics.unlocked import cached_property
from clmpy.prediction.intervals import limits
from clmpy.prediction.tangents import Linearised
from clmpy.report.drawing import MOST_LEVELS
from clmpy.report.tables import Table

SCALES = {
    "latent": "the latent scale",
    "prob": "the probability scale",
    "cumprob": "the scale of P(Y ≤ level)",
    "mean": "the mean-score scale",
}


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
    _at: Linearised
    _cells: pd.DataFrame
    _averages: Averages
    _alpha: float
    _notes: list[str]

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each cell, and for probabilities each `level` of the response.

        It has `estimate`, `std_error`, `lower`, `upper` and a `note` where a cell is not
        estimable. Limits of probabilities and mean scores are formed on the logit scale.
        """
        value, tangents, extra = self._averages.measured(self._at, self.which, self._scores)
        z = critical_value(self._alpha)
        error, lower, upper = limits(self._at, self.which, self._scores, value, tangents, extra, z)
        figures = {"estimate": value, "std_error": error, "lower": lower, "upper": upper}
        origin = "Zero is the origin of the thresholds, so compare cells by their contrasts."
        notes = [origin] if self.which == "latent" else []
        return self._tabulated(self._cells, self._averages, figures, "Marginal means", notes)

    def contrasts(
        self,
        method: str | Mapping[str, Any] = "pairwise",
        adjust: str = "tukey",
        *,
        control: Any = None,
        exponentiate: bool = False,
    ) -> pd.DataFrame:
        """Compare the cells, within each level of `by` and of the response.

        Parameters
        ----------
        method : {"pairwise", "control"} or dict
            Each earlier cell minus each later one; each cell minus the control; or names with
            coefficients, as a list in the order of the cells or as a dict by label.
        adjust : {"tukey", "sidak", "holm", "bonferroni", "none"}
            For p-values and intervals. Tukey's method needs all pairs, and otherwise gives way
            to Šidák's. Holm's has no intervals, and takes Bonferroni's.
        control : label, optional
            The control cell; by default the first.
        exponentiate : bool
            Give odds ratios of a higher rating. For the latent scale of a logit model.

        Returns
        -------
        DataFrame
            `contrast`, `estimate`, `std_error`, `statistic`, `p_value`, `lower`, `upper`, `note`.
        """
        check_choice("adjust", adjust, ADJUSTMENTS)
        names, matrix = contrast_matrix(self._labels, method, control, "/" if exponentiate else "-")
        if adjust == "tukey" and not (isinstance(method, str) and method == "pairwise"):
            adjust = "sidak"
        averages, figures = self._contrasted(matrix, adjust)
        if exponentiate:
            self._require_log_odds(matrix)
            with np.errstate(over="ignore"):
                figures |= {name: np.exp(figures[name]) for name in ("estimate", "lower", "upper")}
            figures["std_error"] *= figures["estimate"]
        keys = self._cells.iloc[:: len(self._labels)][self.by]
        keys = keys.iloc[np.arange(len(keys)).repeat(len(names))].reset_index(drop=True)
        keys = keys.rename(columns={"contrast": "`contrast`"})
        keys.insert(0, "contrast", names * (len(keys) // len(names)))
        note = f"Adjustment for each family of {len(names)} contrasts: {adjust.capitalize()}."
        notes = [note] if len(names) > 1 else []
        title = "Odds ratios of a higher rating" if exponentiate else "Contrasts"
        return self._tabulated(keys, averages, figures, title, notes)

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
        size, table = len(self._labels), pd.DataFrame(self.table)
        pairs = list(combinations(range(size), 2))
        _, figures = self._contrasted(contrast_matrix(self._labels, "pairwise")[1], adjust)
        families = figures["p_value"].T.reshape(-1, len(pairs))[: len(table) // size]
        estimates = table["estimate"].where(table["std_error"].notna()).to_numpy().reshape(-1, size)
        letters = []
        for p, estimate in zip(families, estimates, strict=True):
            ranking = np.argsort(estimate)[: np.isfinite(estimate).sum()].tolist()
            found = letter_groups(ranking, (pairs[k] for k in np.flatnonzero(p < self._alpha)))
            letters += [found.get(cell, "") for cell in range(size)]
        table.insert(table.shape[1] - 1, "letters", letters, allow_duplicates=True)
        note = (
            f"Cells that share a letter do not differ at {self._alpha:g} ({adjust.capitalize()})."
        )
        return Table.of(table, self.table.attrs["title"], [*self.table.attrs["notes"], note])

    def plot(self, ax: Any = None) -> Any:
        """Draw the means with their intervals, along the first factor.

        Probabilities get a colour for each level of the response, and a panel for each
        combination of the other factors and `by`. On the other scales the second factor, or
        `by`, gets the colours. With more than 12 levels, a few cumulative probabilities stand in
        for them all. A cell that is not estimable is marked "n.e.".

        Parameters
        ----------
        ax : Axes or array of Axes, optional
            Where to draw: one for each panel.

        Returns
        -------
        Axes or Figure
        """
        from clmpy.report.means import draw_means

        response = self._analysis.design.observations.response
        crowded = self.which == "prob" and len(response.levels) > MOST_LEVELS
        means = replace(self, which="cumprob") if crowded else self
        return draw_means(means.table, self._cells, means.which, response.name, ax)

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str:
        return self.table._repr_html_()

    @property
    def _scores(self) -> Floats:
        return self._analysis.design.observations.response.scores

    @cached_property
    def _labels(self) -> list[str]:
        own = self._cells[self.factors].drop_duplicates()
        return [" ".join(map(label, cell)) for cell in own.itertuples(index=False)]

    def _contrasted(self, matrix: Floats, adjust: str) -> tuple[Averages, dict[str, Floats]]:
        at, size = self._at, matrix.shape[1]
        starts = range(0, len(self._cells), size)
        averages = Averages.stacked([self._averages[s : s + size].combined(matrix) for s in starts])
        value, tangents, extra = averages.measured(at, self.which, self._scores)
        if self.which == "latent":
            averages, unit = averages.judged_as_linear(at.fit), at.fit.coordinates.unit(at.fit.x)
            void = at.undetermined(tangents, unit)
        else:  # a probability at 0 or 1 has no tangents, yet is not known for certain
            loose, unit = self._averages.undetermined(at, self.which, self._scores), np.ones(1)
            void = np.concatenate([(matrix != 0) @ loose[s : s + size] for s in starts])
        void |= averages.problem.any(axis=1, keepdims=True)
        error = np.where(void, np.nan, np.sqrt(at.variance(tangents) + extra))
        z = value / np.where(error > 1e-12 * unit, error, np.nan)
        p, reach = np.empty_like(z), np.empty_like(z)
        for start in range(0, len(z), len(matrix)):
            for outcome in range(z.shape[1]):
                family = slice(start, start + len(matrix)), outcome
                p[family], reach[family] = adjusted(z[family], adjust, self._alpha)
        figures = {"estimate": value, "std_error": error, "statistic": z, "p_value": p}
        return averages, figures | {"lower": value - reach * error, "upper": value + reach * error}

    def _tabulated(
        self,
        keys: pd.DataFrame,
        averages: Averages,
        figures: Mapping[str, Floats],
        title: str,
        notes: list[str],
    ) -> pd.DataFrame:
        """Lay (cells, outcomes) arrays out as rows, with the cells running fastest."""
        levels = self._analysis.design.observations.response.levels
        shown = {"prob": len(levels), "cumprob": len(levels) - 1}.get(self.which, 1)
        void = averages.problem.any(axis=1, keepdims=True)
        columns = {name: np.where(void, np.nan, array) for name, array in figures.items()}
        columns["note"] = averages.notes(figures)
        table = pd.DataFrame({name: array[:, :shown].T.ravel() for name, array in columns.items()})
        if self.which in ("prob", "cumprob"):
            codes = np.arange(shown).repeat(len(keys))
            table.insert(0, "level", pd.Categorical.from_codes(codes, levels, ordered=True))
        keys = keys.iloc[np.tile(np.arange(len(keys)), shown)].reset_index(drop=True)
        keys.columns = [f"`{name}`" if name in table else name for name in keys.columns]
        title += " on " + SCALES[self.which] if not title.startswith("Odds") else ""
        notes = [*self._notes, f"Intervals are {100 * (1 - self._alpha):g}%.", *notes]
        return Table.of(pd.concat([keys, table], axis=1), title, [" ".join(notes)])

    def _require_log_odds(self, matrix: Floats) -> None:
        plain = self._analysis.fit.model.family.log_odds
        if self.which != "latent" or not plain or self._analysis.formulas.scale:
            raise ClmError(
                "Odds ratios need which='latent' and the logit link, without scale terms or "
                "guessing. Otherwise compare probabilities, with which='cumprob'."
            )
        if (np.abs(matrix.sum(axis=1)) > 1e-9 * np.abs(matrix).sum(axis=1)).any():
            raise ClmError("An odds ratio needs a contrast whose coefficients sum to zero.")
