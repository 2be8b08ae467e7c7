"""`clm` as a scikit-learn classifier (extra `sklearn`)."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from clmpy.design.columns import as_factor, number, read_column, tidy
from clmpy.design.terms import Variable
from clmpy.errors import ClmError, quote
from clmpy.fitting.control import Control
from clmpy.links import Link
from clmpy.models.fitting import clm
from clmpy.models.results import CLMResult
from clmpy.numerics.arrays import Floats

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

_CLEARLY_BETTER = 10  # in log-likelihood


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
        `cross_val_predict` hand the classifier only the labels' alphabetical ranks, and with
        `levels` it turns those back into the labels.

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
        sample_weight : array-like of shape (n_samples,), optional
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
            sample_weight = check_array(sample_weight, ensure_2d=False, input_name="sample_weight")
            check_consistent_length(y, sample_weight)
        _check_variation(y, sample_weight)
        classes, codes = np.unique(y, return_inverse=True)
        labels, levels = _read_classes(classes, self.levels, declared, plain)
        features = self._named(X)
        while name in features.columns.str.strip():
            name += "_"

        def fit_to(columns: pd.DataFrame, meanings: np.ndarray) -> CLMResult:
            return clm(
                f"{Variable.column(name)} ~ .",
                pd.concat([columns, pd.Series(meanings[codes], name=name)], axis=1),
                weights=sample_weight,
                missing="raise",
                **self.get_params(deep=False) | {"levels": levels},
            )

        result = fit_to(features, labels)
        estimable = ~np.isnan(_slopes(result))
        if not estimable.all():  # or a category that one fold lacks would be predicted as NaN
            result = fit_to(features := features.loc[:, estimable], labels)
        # The caller's own codes look just like ranks, and only the data can tell them apart.
        if labels is not classes and levels != sorted(levels):
            as_codes = fit_to(features, np.array(levels)[classes])
            if as_codes.llf > result.llf + _CLEARLY_BETTER:
                raise ClmError(
                    "y holds numbers and levels= lists text, so the numbers were read as the "
                    "labels' alphabetical ranks. They fit far better as places in levels=. Give y "
                    "as the labels themselves, or leave levels= out."
                )
        self.result_, self.classes_ = result, classes
        self._places = as_factor(read_column(name, labels)).matched(result.levels)[0].codes
        self.coef_ = np.zeros(estimable.size)
        self.coef_[estimable] = _slopes(result)
        return self

    def predict_proba(self, X: Any) -> Floats:
        """Give each class's probability, in the order of `classes_`.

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
        by_class = by_level[:, self._places]
        # Far out, an absent level can take everything. In the limit, its nearest class does.
        empty = ~by_class.any(axis=1)
        nearest = np.abs(by_level[empty].argmax(axis=1)[:, None] - self._places).argmin(axis=1)
        by_class[empty, nearest] = 1
        return by_class / by_class.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Give each row's likeliest class.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # on scikit-learn's clusters, which have no order
        return tags

    def _named(self, X: Floats) -> pd.DataFrame:
        names = getattr(self, "feature_names_in_", [f"x{j}" for j in range(X.shape[1])])
        return pd.DataFrame(X, columns=names, copy=False)


def _declared_order(y: Any) -> list[Any] | None:
    dtypes: Any = y.dtypes if isinstance(y, pd.DataFrame) else [getattr(y, "dtype", None)]
    ordered = [dtype for dtype in dtypes if getattr(dtype, "ordered", False)]
    return ordered[0].categories.tolist() if ordered else None


def _check_variation(y: np.ndarray, weights: Floats | None) -> None:
    classes = np.unique(y if weights is None or weights.ndim > 1 else y[weights != 0])
    if classes.size == 1:
        raise ClmError(f"Only the class {quote(classes.tolist())} counts in y: nothing varies.")


def _read_classes(
    classes: np.ndarray, levels: Any, declared: list[Any] | None, plain: bool
) -> tuple[np.ndarray, Any]:
    """Give the labels that the sorted classes stand for, and the levels in order.

    An ensemble replaces labels by their sorted ranks, in a `plain` array. Whatever would then lose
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
