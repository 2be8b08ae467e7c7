"""The covariance under a survey design: by linearisation (Binder 1983), or from replicate weights.

With t the total of the weighted scores in a first-stage unit, and n units in a stratum, the
linearised covariance is A⁻¹ [Σ (1 - f) n / (n - 1) Σ (t - t̄)(t - t̄)′] A⁻¹, summed over strata.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.linalg import orth, svdvals

from clmpy.errors import ClmError
from clmpy.fitting.data import InMemory
from clmpy.fitting.diagnosis import diagnose
from clmpy.fitting.fit import Correction, Fit
from clmpy.fitting.reference import Adjustment, Reference
from clmpy.fitting.sandwich import from_meat, row_scores, score_function
from clmpy.fitting.search import search
from clmpy.fitting.survey_design import SurveyDesign
from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.mixed.rules import Rule
from clmpy.numerics.arrays import Codes, Floats
from clmpy.numerics.information import Covariance
from clmpy.numerics.newton import OptimizerOptions
from clmpy.numerics.products import scatter
from clmpy.numerics.threads import BATCH_ROWS, even_slices, map_batches

_NO_VARIANCE = 1e-4  # a design's standard error, over the model's, that is zero but for rounding
_MOST_UNMEASURED = 0.1  # of a contrast's variance: leaving it out takes 1.3 points off 95%
_MOST_CHECKED = 500  # parameters


@dataclass(frozen=True)
class _DesignReference(Reference):
    """t and F on the design's degrees of freedom, less one for each location column."""

    den_df: float
    root: Floats  # (p, r), of the model's covariance
    unmeasured: Floats  # (r, a): among its columns, the directions with no design variance

    description = "Tests and limits use the design's df, less the number of location columns."
    no_test = "This rests on too few first-stage units for a test. Merge rare levels or drop terms."

    def each(self, gradients: Floats) -> Adjustment:
        """See `Reference.each`."""
        if not self.unmeasured.size:
            return self._adjustment(np.zeros(len(gradients)))
        white = gradients @ self.root
        total = np.square(white).sum(axis=1).clip(1e-300)
        return self._adjustment(np.square(white @ self.unmeasured).sum(axis=1) / total)

    def joint(self, gradients: Floats) -> Adjustment:
        """See `Reference.joint`."""
        if not self.unmeasured.size:
            return self._adjustment(np.array(0.0))
        overlap = orth((gradients @ self.root).T).T @ self.unmeasured
        return self._adjustment(svdvals(overlap).max(initial=0) ** 2)

    def _adjustment(self, unmeasured_share: Floats) -> Adjustment:
        inflation = np.where((unmeasured_share > _MOST_UNMEASURED) | (self.den_df <= 0), np.nan, 1)
        return Adjustment(inflation, inflation * self.den_df)


def design_correction(fit: Fit, survey: SurveyDesign) -> Correction:
    """Refer tests to the design's df, and find the directions that a single unit determines.

    Every unit's score is zero along those, so the design's covariance leaves their variance out.
    Too few df and fully sampled strata make it singular too, and then they cannot be told apart.
    """
    root = unmeasured = np.empty((0, 0))
    if fit.x.size < min(survey.df, _MOST_CHECKED) and (survey.fractions < 1).all():
        root = fit.model_covariance.root
        if fit.model_covariance.band:
            values, vectors = np.linalg.eigh(fit.model_covariance.times(np.eye(fit.x.size)))
            root = vectors * np.sqrt(values.clip(0))
        vectors, ratios, _ = np.linalg.svd(np.linalg.pinv(root) @ fit.covariance.root, False)
        unmeasured = vectors[:, ratios < _NO_VARIANCE]
    return Correction(_DesignReference(survey.df - fit.model.n_location, root, unmeasured))


def survey_covariance(fit: Fit, survey: SurveyDesign) -> Covariance:
    """Return the design-based covariance of the internal parameters."""
    if survey.replicates is not None:
        return _from_replicates(fit, survey.of_weighted_rows())
    job = partial(_moments, fit.model, fit.rule, fit.x)
    products, totals = _added(fit.scaled_data.map_survey(job, survey))
    # A lonely unit is centred at the mean of all the units, which is zero at the maximum.
    centring = (survey.sizes > 1) * survey.factors / np.maximum(survey.sizes, 1)
    return from_meat(products - (totals.T * centring) @ totals, fit.model_covariance)


def _moments(
    model: Model,
    rule: Rule | None,
    x: Floats,
    rows: Rows,
    survey: SurveyDesign,
    threads: int | None,
) -> tuple[Floats, Floats]:
    """Return Σ factor × t t′ over whole units, and the (strata, p) sums of t."""
    survey = survey.of_weighted_rows()
    stratum, factors = survey.stratum, survey.factors
    if survey.clustered:
        scores = _totals(model, rule, x, rows, survey, survey.unit, stratum.size)
        return _unit_moments(scores, stratum, factors)
    stratum = stratum if stratum.size == survey.unit.size else stratum.take(survey.unit)
    if survey.row is not None:  # each member of a merged row is a unit, with the same score
        squares = survey.by_row(factors.take(stratum) * survey.weights**2)
        scores = row_scores(model, x, rows, np.sqrt(squares) / rows.weights)
        return scores.T @ scores, _totals(model, rule, x, rows, survey, stratum, factors.size)

    def of_batch(part: slice) -> tuple[Floats, Floats]:
        batch = rows.take(part)
        return _unit_moments(row_scores(model, x, batch, batch.nominal[0]), stratum[part], factors)

    return _added(map_batches(of_batch, even_slices(len(rows), BATCH_ROWS), threads))


def _unit_moments(scores: Floats, stratum: Codes, factors: Floats) -> tuple[Floats, Floats]:
    totals = np.zeros((factors.size, scores.shape[1]))
    scatter(stratum, scores.T, np.ones(stratum.size), totals)
    scores *= np.sqrt(factors).take(stratum)[:, None]
    return scores.T @ scores, totals


def _added(parts: list[tuple[Floats, Floats]]) -> tuple[Floats, Floats]:
    products, totals = (np.sum(part, axis=0) for part in zip(*parts, strict=True))
    return products, totals


def _totals(
    model: Model,
    rule: Rule | None,
    x: Floats,
    rows: Rows,
    survey: SurveyDesign,
    codes: Codes,
    count: int,
) -> Floats:
    """Sum the weighted scores into (count, p), by a code for each sampled row."""
    if survey.row is not None and not rule:  # a merged row may have members in several units
        from scipy.sparse import coo_array  # on use: it is slow to load

        members = coo_array((survey.weights, (codes, survey.row)), (count, len(rows)))
        return members @ row_scores(model, x, rows, 1 / rows.weights)
    if survey.row is not None:
        codes, members = np.empty(len(rows), dtype=np.int32), codes
        codes[survey.row] = members
    scores = score_function(model, rule, rows, codes)(x)
    return np.pad(scores, [(0, count - len(scores)), (0, 0)])


def _from_replicates(fit: Fit, survey: SurveyDesign) -> Covariance:
    """Refit under each replicate's weights, and sum the squares about the replicates' mean."""
    assert survey.replicates is not None
    rows, control = fit.scaled_rows, fit.options.control
    options = OptimizerOptions(control.tolerance * 1e-2, control.max_iterations)
    full, estimates = survey.by_row(survey.weights), []
    for number, weights in enumerate(survey.replicates, 1):
        ratio = survey.by_row(weights) / full
        own = replace(rows, weights=rows.weights * ratio)
        if fit.grouping:
            by_group = (
                np.ones(rows.groups.shape) if own.group_weights is None else own.group_weights
            )
            own = replace(own, group_weights=by_group.copy())
            own.group_weights[fit.grouping.outermost] *= ratio  # type: ignore[index]
        data = InMemory(own.weighted(), control.threads)
        problem = replace(fit.scaled, data=data, counts=data.level_counts(fit.scaled.counts.size))
        with np.errstate(all="ignore"):
            result = search(problem, options, 1, fit.x)[0] if ratio.any() else None
            found = result and diagnose(problem, result, False)
        if not found or (fit.converged and found.status != "converged"):
            raise ClmError(
                f"The model cannot be estimated under replicate {number}, whose weights probably "
                "leave out a rare level of the response or of a factor. Merge the rare levels."
            )
        estimates.append(found.x)
    deviations = (estimates - np.mean(estimates, axis=0)).T * np.sqrt(survey.scale)
    return Covariance(deviations, fit.model_covariance.flat)
