"""`clm` as a scikit-learn classifier (extra `sklearn`)."""

import math
import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import log_ndtr

from clmpy.api import clm
from clmpy.design.columns import Factor, as_factor, number, read_column, tidy
from clmpy.design.source import as_pandas_array
from clmpy.design.terms import Variable
from clmpy.errors import ClmError, ClmWarning, quote
from clmpy.fitting.control import Control
from clmpy.links import Link
from clmpy.numerics.arrays import Floats
from clmpy.results.results import CLMResult

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import (
        check_array,
        check_consistent_length,
        check_is_fitted,
        validate_data,
    )
except ImportError as error:
    raise ImportError(
        "The classifier needs scikit-learn 1.6 or later. "
        'In the clmpy folder: pip install ".[sklearn]"'
    ) from error

__all__ = ["CumulativeLinkClassifier"]

_MIN_LOGLIK_GAIN = 10  # in log-likelihood
_ORDER_ALPHA = 1e-4  # the level of the test of the codes' order


class CumulativeLinkClassifier(ClassifierMixin, BaseEstimator):
    """Ordinal regression on numeric features, by unpenalised maximum likelihood.

    The model follows the order of the ratings. `classes_` and the columns of `predict_proba` are
    sorted, as scikit-learn's scorers assume, so for text labels the two orders differ.

    Parameters
    ----------
    link, threshold, guessing, control
        As in `clmpy.clm`.
    levels : sequence, optional
        The classes, lowest first. Text needs it, even in an ordered categorical: ensembles and
        `cross_val_predict` pass the classifier only the labels' alphabetical ranks, and with
        `levels` it turns those back into the labels. Without it, the codes 0 to K - 1 are
        refused if the data clearly contradict their order.

    Attributes
    ----------
    result_ : CLMResult
        The fit, with its summary, tests, and predictions in the order of the ratings.
    classes_ : ndarray of shape (n_classes,)
        The labels that occur in `y`, sorted.
    coef_ : ndarray of shape (n_features,)
        A positive coefficient raises ratings. A feature that is constant, or a combination of
        earlier ones, is left out of `result_` and has zero here.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only if `X` has names. Otherwise `result_` calls the features x0, x1, and so on.

    Examples
    --------
    >>> from clmpy import datasets
    >>> wine = datasets.load_wine()
    >>> X = pd.get_dummies(wine[["temp", "contact"]], drop_first=True)
    >>> CumulativeLinkClassifier().fit(X, wine["rating"]).coef_.round(3)
    array([2.503, 1.528])
    """

    def __init__(
        self,
        *,
        link: str | Link = "logit",
        threshold: str = "flexible",
        levels: Sequence[Any] | None = None,
        guessing: bool | float | None = None,
        control: Control | None = None,
    ) -> None:
        self.link = link
        self.threshold = threshold
        self.levels = levels
        self.guessing = guessing
        self.control = control

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
        sample_weight : float or array-like of shape (n_samples,), optional
            How many times each row counts.

        Returns
        -------
        self
        """
        # Validation reduces y to a plain array, without its order or its name.
        declared, plain = _declared_order(y), type(y) is np.ndarray and y.dtype == np.intp
        name = y.name if isinstance(getattr(y, "name", None), str) else "y"
        X, y = validate_data(self, X, y, dtype=float, ensure_min_samples=2)
        check_classification_targets(y)
        if sample_weight is not None:
            if isinstance(sample_weight, Real):
                sample_weight = np.full(len(y), sample_weight)
            sample_weight = check_array(sample_weight, ensure_2d=False, input_name="sample_weight")
            check_consistent_length(y, sample_weight)
        _check_variation(y, sample_weight)
        classes, codes = np.unique(y, return_inverse=True)
        labels, levels = _read_classes(classes, self.levels, declared, plain)
        features = self._named(X)
        while name in features.columns.str.strip():
            name += "_"

        def fit_to(columns: pd.DataFrame, class_labels: np.ndarray) -> CLMResult:
            return clm(
                f"{Variable.column(name)} ~ .",
                pd.concat([columns, pd.Series(class_labels[codes], name=name)], axis=1),
                weights=sample_weight,
                weight_type="frequency",
                missing="raise",
                **self.get_params(deep=False) | {"levels": levels},
            )

        result = fit_to(features, labels)
        estimable = ~np.isnan(_slopes(result))
        if not estimable.all():  # or a category that one fold lacks would be predicted as NaN
            result = fit_to(features := features.loc[:, estimable], labels)
        if levels is None and np.array_equal(classes, np.arange(classes.size)):
            _check_order(features.to_numpy(), codes, sample_weight)
        # The caller's own codes look like ranks, and only the likelihood can distinguish them.
        if labels is not classes and levels != sorted(levels):
            as_codes = fit_to(features, np.array(levels)[classes])
            if as_codes.llf > result.llf + _MIN_LOGLIK_GAIN:
                raise ClmError(
                    "y holds numbers and levels= lists text, so the numbers were read as the "
                    "labels' alphabetical ranks. They fit far better as places in levels=. Give y "
                    "as the labels themselves, or leave levels= out."
                )
        self.result_, self.classes_ = result, classes
        self._level_index = as_factor(read_column(name, labels)).matched(result.levels)[0].codes
        self.coef_ = np.zeros(estimable.size)
        self.coef_[estimable] = _slopes(result)
        return self

    def predict_proba(self, X: Any) -> Floats:
        """Return each class's probability, in the order of `classes_`.

        Structured thresholds and guessing give some probability to a declared level that `y`
        lacked. It has no column here, so the others are conditional on its not being chosen.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
        """
        check_is_fitted(self, "result_")
        features = self._named(validate_data(self, X, dtype=float, reset=False))
        by_level = self.result_.predict(features).to_numpy()
        by_class = by_level[:, self._level_index]
        # At extreme features an absent level can have probability 1: use the nearest class.
        empty = ~by_class.any(axis=1)
        nearest = np.abs(by_level[empty].argmax(axis=1)[:, None] - self._level_index).argmin(axis=1)
        by_class[empty, nearest] = 1
        return by_class / by_class.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's most probable class.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        most_probable = self.predict_proba(X).argmax(axis=1)
        return self.classes_[most_probable]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # on scikit-learn's clusters, which have no order
        return tags

    def _named(self, X: Floats) -> pd.DataFrame:
        names = getattr(self, "feature_names_in_", [f"x{j}" for j in range(X.shape[1])])
        return pd.DataFrame(X, columns=names, copy=False)


def _declared_order(y: Any) -> list[Any] | None:
    y = y.iloc[:, 0] if isinstance(y, pd.DataFrame) and y.shape[1] else as_pandas_array(y)
    if not isinstance(getattr(y, "dtype", None), pd.CategoricalDtype | pd.ArrowDtype):
        return None
    column = read_column("y", y)
    return column.levels if isinstance(column, Factor) and column.ordered else None


def _check_order(X: Floats, codes: np.ndarray, weights: Floats | None) -> None:
    """Refuse codes if another order of the classes fits significantly better.

    The other order is that of the class means on Fisher's first discriminant. Vuong's (1989) test
    compares the two proportional-odds fits without assuming that either model is true.
    Bonferroni's correction over all K!/2 orders allows for choosing one from the data.
    """
    weights = np.ones(codes.size) if weights is None else weights
    X, codes, weights = X[weights > 0], codes[weights > 0], weights[weights > 0]
    classes, codes = np.unique(codes, return_inverse=True)
    if classes.size < 3 or not X.size:
        return
    weights = weights / weights.mean()
    order, score = _discriminant(X, codes, weights)
    if (np.abs(np.diff(order)) == 1).all():  # as given, or reversed
        return
    data = pd.DataFrame(X).add_prefix("x").assign(y=codes, score=score)

    def log_probabilities(levels: np.ndarray, scale: str | None = None) -> Floats:
        with warnings.catch_warnings():  # under separation the likelihood still holds
            warnings.simplefilter("ignore", ClmWarning)
            fit = clm(
                "y ~ . - score",
                data,
                scale=scale,
                weights=weights,
                weight_type="frequency",
                levels=[*levels],
            )
        return np.log(fit.fittedvalues.to_numpy().clip(1e-300))

    given, other = np.arange(classes.size), log_probabilities(order)
    gain = other - log_probabilities(given)
    error = np.linalg.norm(weights * (gain - weights @ gain / weights.size))
    total = weights @ gain - X.shape[1]  # minus Akaike's penalty
    log_level = math.log(2 * _ORDER_ALPHA) - math.lgamma(classes.size + 1)
    if total < _MIN_LOGLIK_GAIN or log_ndtr(-total / error) > log_level:
        return
    # A feature that widens the latent error brings the two end classes together. That does not
    # contradict their order, so the other order must also beat a scale effect.
    if weights @ (other - log_probabilities(given, scale="score")) < _MIN_LOGLIK_GAIN:
        return
    raise ClmError(
        f"y holds the codes 0 to {classes[-1]}, but the data contradict that order: "
        f"{quote(classes[order].tolist(), 12)} fits far better. Ensembles and cross_val_predict "
        "replace text labels by their alphabetical ranks. List the labels from lowest to highest "
        "in levels=[...], or the codes if their order is right."
    )


def _discriminant(X: Floats, codes: np.ndarray, weights: Floats) -> tuple[np.ndarray, Floats]:
    """Return the classes' order on Fisher's first discriminant, and each row's score on it."""
    root = np.sqrt(weights)[:, None]
    whitened = np.linalg.qr((X - np.average(X, axis=0, weights=weights)) * root)[0] / root
    sums = np.column_stack([np.bincount(codes, weights * column) for column in whitened.T])
    sizes = np.bincount(codes, weights)
    direction = np.linalg.svd(sums / np.sqrt(sizes)[:, None], full_matrices=False)[2][0]
    return np.argsort(sums @ direction / sizes), whitened @ direction


def _check_variation(y: np.ndarray, weights: Floats | None) -> None:
    classes = np.unique(y if weights is None or weights.ndim > 1 else y[weights != 0])
    if classes.size == 1:
        raise ClmError(f"Only the class {quote(classes.tolist())} counts in y: nothing varies.")


def _read_classes(
    classes: np.ndarray, levels: Any, declared: list[Any] | None, plain: bool
) -> tuple[np.ndarray, Any]:
    """Return the labels that the sorted classes stand for, and the levels in order.

    An ensemble replaces labels by their sorted ranks, in a `plain` array. Input that would lose
    its order is refused here too, so that a classifier that works alone is right in an ensemble.
    """
    text = isinstance(classes[0], str)
    if text and not all(map(tidy, classes)):
        raise ClmError("y holds blank text, which is missing. Drop those rows, or label them.")
    if levels is None:
        if text or (declared and declared != sorted(declared)):
            listed = quote(declared or classes.tolist(), 12)
            raise ClmError(
                f"The classifier needs the order of y as levels=[{listed}]"
                f"{'' if declared else ', rearranged from lowest to highest'}. scikit-learn's "
                "ensembles and cross_val_predict lose any order that y itself declares."
            )
        return classes, declared
    if isinstance(levels, str | set | frozenset) or not np.iterable(levels):
        return classes, levels  # which clm refuses
    levels = list(levels)
    if not all(isinstance(level, str) for level in levels):
        if text:
            raise ClmError("y holds text, so levels= must list its labels as text too.")
        values = [number(level) or bool(level) for level in levels]
        if plain and classes[0] == 0 and (unlisted := np.setdiff1d(classes, values)).size:
            raise ClmError(
                f"y holds {quote(unlisted.tolist())}, which levels= does not list. If an ensemble "
                "or cross_val_predict has replaced y by its ranks, number the classes upward and "
                "leave levels= out. Otherwise list every level."
            )
        steps = np.sign(np.diff(values))
        if plain and classes.size < len(levels) and {-1, 1} <= set(steps):
            raise ClmError(
                "levels= lists numbers out of order, and y lacks some of them, so y cannot be told "
                "from the ranks that ensembles put in its place. Number the classes in order."
            )
        return classes, levels
    if classes.dtype.kind not in "iuf":
        return classes, levels
    # Ranks count only the labels that occur, so the highest must show that all of them do.
    if not (plain and classes[0] >= 0 and classes[-1] == len(levels) - 1):
        raise ClmError(
            f"y holds the numbers {quote(classes.tolist())}, but levels= lists {len(levels)} "
            "texts. Give y as those labels. If an ensemble or cross_val_predict has replaced them "
            "by ranks, list only the levels that occur, and have each in every training set."
        )
    return np.array(sorted(levels))[classes], levels


def _slopes(result: CLMResult) -> Floats:
    table = result.tidy()
    return table["estimate"][table["role"] == "location"].to_numpy()
