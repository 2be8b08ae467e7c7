"""Tests for a clustered fit with few clusters: CR2, with Bell and McCaffrey's (2002) df.

In coordinates where the information is the identity, a cluster's own information is its leverage
L. The fit shrinks the cluster's score s by (I - L)^½, and CR2 undoes that. For a contrast g, with
u = (I - L)^-½ g, the model gives the clusters' terms u′s the covariances

    Γ = diag(u′Lu) - BB′,    where B has a line (Lu)′ for each cluster,

and their sum of squares has df = (tr Γ)² / ‖Γ‖².
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.linalg import block_diag

from clmpy.fitting.fit import Correction, Fit
from clmpy.fitting.reference import Adjustment, Reference, principal_contrasts, variances
from clmpy.fitting.sandwich import independent_units, score_function
from clmpy.likelihood.model import Model
from clmpy.likelihood.rows import Rows
from clmpy.mixed.grouping import Grouping
from clmpy.mixed.rules import Rule
from clmpy.numerics.arrays import Floats, Indices
from clmpy.numerics.information import invert, restricted
from clmpy.numerics.newton import free_directions
from clmpy.numerics.threads import even_slices

_STEP = 1e-5  # standard errors, for the differences of the scores
_WHOLE = 1 - 1e-3  # a leverage above this is 1: the cluster alone determines that direction
_SLIGHT = 0.02  # below this leverage, three terms of the series for (I - L)^-½ are good to 3e-6
_EXACT_CLUSTERS = 200  # in the df, those of less leverage than so many others count as equal
_KNOTS = 12  # among more thresholds, leverage is taken along so many smooth directions
_CELLS = 5_000_000  # numbers held at once


def few_clusters(fit: Fit) -> Correction:
    """Correct each cluster's score for its leverage."""
    assert fit.n_clusters
    count, identity = fit.n_clusters, np.eye(fit.x.size)
    root, bread = _leverage_root(fit), fit.model_covariance.times(identity)
    if not root.size:  # complete separation leaves nothing to test
        return Correction()
    # The clusters have equal leverage on the variances, the link's shape and guessing. A cluster's
    # own information about those is often negative, which gives others a leverage above 1.
    rest = bread - root @ root.T
    job = partial(_corrected, fit.model, fit.rule, fit.x, root, rest * (1 - 1 / count) ** -0.5)
    covariances, leverages = zip(*fit.scaled_data.map_parts(job), strict=True)
    leverage = _largest(np.concatenate(leverages))
    counts = np.ones(len(leverage))
    if others := count - len(leverage):
        mean = (np.eye(root.shape[1]) - leverage.sum(axis=0)) / others
        leverage, counts = np.concatenate([leverage, mean[None]]), np.append(counts, others)
    leverage = np.array([block_diag(own, 1 / count) for own in leverage])
    values, vectors = np.linalg.eigh(leverage)
    values, alone = values.clip(0), vectors.transpose(0, 2, 1)[values > _WHOLE]
    halves = vectors * (_inverse_root(values) * np.sqrt(values))[:, None]
    turns = np.sqrt(values)[:, :, None] * vectors.transpose(0, 2, 1)
    uncorrected, corrected = fit.covariance.times(identity), np.sum(covariances, axis=0)
    return Correction(
        _FewClusters(uncorrected, corrected, root, rest, halves, turns, counts, alone)
    )


def _leverage_root(fit: Fit) -> Floats:
    """Return (p, r) directions among the fixed parameters, in which the information is I."""
    model, n_thresholds = fit.model, fit.model.thresholds.size
    smooth = np.eye(n_thresholds)
    if n_thresholds > 2 * _KNOTS:  # piecewise linear in the thresholds' values
        cuts = fit.x[:n_thresholds]
        knots = np.quantile(cuts, np.linspace(0, 1, _KNOTS))
        smooth = np.column_stack([np.interp(cuts, knots, line) for line in np.eye(_KNOTS)])
    others = np.eye(model.size)[:, model.layout.location.start : model.layout.family.start]
    basis = np.kron(np.eye(model.n_nominal), smooth)
    basis = np.hstack([np.pad(basis, [(0, model.size - len(basis)), (0, 0)]), others])
    fixed = [fit.model_covariance.flat.T, fit.result.active]
    fixed.append(np.eye(model.size)[fit.diagnosis.on_boundary])
    lines = np.vstack(fixed) @ basis
    if (free := free_directions(lines[np.abs(lines).max(axis=1) > 1e-3])) is not None:
        basis = basis @ free
    return basis @ invert(restricted(fit.result.information, basis)).root


def _corrected(
    model: Model, rule: Rule | None, x: Floats, root: Floats, rest: Floats, rows: Rows
) -> tuple[Floats, Floats]:
    """Return whole clusters' share of the CR2 covariance, and the largest of their leverages."""
    units = independent_units(rows, Grouping.of(rows.groups, model.widths) if rule else None)
    assert units is not None
    size, count = root.shape[1], int(units.max()) + 1
    covariance, largest = np.zeros((x.size, x.size)), np.empty((0, size, size))
    for part in even_slices(count, max(_CELLS // (size * x.size), 1)):
        own: Indices = np.flatnonzero((units >= part.start) & (units < part.stop))
        if not own.size:
            continue
        scores_at = score_function(model, rule, rows.take(own), units[own] - np.int32(part.start))
        scores_at(x)  # a mixed likelihood is closer the second time
        scores = scores_at(x)
        changes = np.stack([(scores - scores_at(x + _STEP * d)) @ root for d in root.T], axis=1)
        leverage = (changes + changes.transpose(0, 2, 1)) / (2 * _STEP)
        white = (scores @ root)[:, :, None]
        corrected = white + leverage @ (white / 2 + leverage @ white * 3 / 8)
        large = np.einsum("cij,cij->c", leverage, leverage) > _SLIGHT**2
        values, vectors = np.linalg.eigh(leverage[large])
        along = vectors.transpose(0, 2, 1) @ white[large]
        corrected[large] = vectors @ (_inverse_root(values)[:, :, None] * along)
        influence = corrected[:, :, 0] @ root.T + scores @ rest
        covariance += influence.T @ influence
        largest = _largest(np.concatenate([largest, leverage]))
    return covariance, largest


def _largest(leverages: Floats) -> Floats:
    return leverages[np.argsort(-np.einsum("cii->c", leverages), kind="stable")[:_EXACT_CLUSTERS]]


def _inverse_root(leverages: Floats) -> Floats:
    """Return (1 - l)^-½, and zero where one cluster fits a direction exactly."""
    return np.where(leverages > _WHOLE, 0, (1 - leverages.clip(0, _WHOLE)) ** -0.5)


@dataclass(frozen=True)
class _FewClusters(Reference):
    uncorrected: Floats  # (p, p): the fit's covariance
    corrected: Floats  # (p, p): CR2
    root: Floats  # (p, r)
    rest: Floats  # (p, p): the model's covariance beyond root root′, which makes a last coordinate
    halves: Floats  # (c, r + 1, r + 1): g′ halves is (L^½ u)′ in the eigenvectors of L
    turns: Floats  # (c, r + 1, r + 1): which turn that into (Lu)′
    counts: Floats  # (c,): how many clusters each stands for
    alone: Floats  # (a, r + 1): the directions that one cluster determines

    description = (
        "Tests and limits allow for the number of clusters: CR2, with Bell and McCaffrey's df."
    )
    no_test = "This rests on a single cluster, so it has no clustered test."

    def each(self, gradients: Floats) -> Adjustment:
        beyond = np.sqrt(variances(gradients, self.rest).clip(0))
        white = np.column_stack([gradients @ self.root, beyond])
        with np.errstate(divide="ignore", invalid="ignore"):
            white /= np.linalg.norm(white, axis=1, keepdims=True)
            parts = even_slices(len(white), max(_CELLS // (10 * self.halves[:, 0].size), 1))
            den_df = np.concatenate([self._degrees_of_freedom(white[part]) for part in parts])
            ratio = variances(gradients, self.corrected) / variances(gradients, self.uncorrected)
        missing = np.where(np.square(white @ self.alone.T).sum(axis=1) > 1 - _WHOLE, np.nan, 0)
        return Adjustment(np.sqrt(ratio) + missing, den_df + missing)

    def joint(self, gradients: Floats) -> Adjustment:
        """Use Hotelling's T², which is (ηq / (η - q + 1)) F(q, η - q + 1).

        η is the harmonic mean of the df of independent contrasts; compare Tipton and Pustejovsky
        (2015). It is exact where the clusters are alike.
        """
        model = self.root @ self.root.T + self.rest
        if not len(contrasts := principal_contrasts(gradients, model, self.corrected)):
            return Adjustment(np.array(1.0), np.array(np.inf))
        q, eta = len(contrasts), 1 / np.mean(1 / self.each(contrasts).den_df)
        own, corrected = (contrasts @ v @ contrasts.T for v in (self.uncorrected, self.corrected))
        den_df = eta - q + 1 if eta - q + 1 > 0 else np.nan
        ratio = q / np.trace(np.linalg.pinv(corrected) @ own)
        return Adjustment(np.sqrt(ratio * eta / den_df), np.array(den_df))

    def _degrees_of_freedom(self, white: Floats) -> Floats:
        halves = white @ self.halves  # (c, k, r + 1)
        lines, counts = halves @ self.turns, self.counts
        own, lengths = np.square(halves).sum(axis=2), np.square(lines).sum(axis=2)
        by_contrast = (lines * np.sqrt(counts)[:, None, None]).transpose(1, 0, 2)
        products = by_contrast.transpose(0, 2, 1) @ by_contrast  # B′B
        squares = counts @ (own * (own - 2 * lengths)) + np.square(products).sum(axis=(1, 2))
        return (counts @ (own - lengths)) ** 2 / squares
