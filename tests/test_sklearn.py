"""The classifier against scikit-learn's own checks, its logistic regression, and `clm`."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import BaggingClassifier, StackingClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import estimator_checks

from clmpy import ClmError, clm, datasets
from clmpy.sklearn import CumulativeLinkClassifier

WORDS = ["poor", "fair", "good", "excellent"]  # not in alphabetical order
EXEMPT = {"check_classifiers_classes": "it fits words with no declared order, which is refused"}


def ratings(n=400, error="logistic"):
    rng = np.random.default_rng(3)
    X = pd.DataFrame(rng.normal(size=(n, 2)), columns=["price", "shelf life"])
    latent = X.to_numpy() @ [1.5, -0.7] + getattr(rng, error)(size=n)
    return X, np.digitize(latent, [-1.2, 0.2, 1.5])


def as_words(codes):
    return np.array(WORDS, dtype=object)[codes]


def as_ordered(words):
    return pd.Series(pd.Categorical(words, WORDS, ordered=True))


# Many checks fit a few separable points.
@pytest.mark.filterwarnings("ignore:Separation:clmpy.ConvergenceWarning")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_checks():
    model = CumulativeLinkClassifier()
    results = estimator_checks.check_estimator(model, expected_failed_checks=EXEMPT)
    (exempt,) = (result for result in results if result["status"] == "xfail")
    assert "needs the order of y" in str(exempt["exception"])
    estimator_checks.check_dataframe_column_names_consistency(type(model).__name__, model)


def test_two_classes_give_logistic_regression():
    X, y = ratings()
    weights = np.random.default_rng(0).uniform(0, 3, len(y))
    ours = CumulativeLinkClassifier().fit(X, y > 1, weights)
    theirs = LogisticRegression(solver="newton-cholesky", tol=1e-12)
    theirs.fit(X, y > 1, 1e12 * weights)  # which drown its penalty
    assert_allclose(ours.coef_, theirs.coef_[0], rtol=1e-7)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-7)
    assert np.array_equal(ours.predict(X), theirs.predict(X))


@pytest.mark.parametrize("container", [np.asarray, pd.Series, as_ordered])
def test_words_keep_their_order_and_scorers_read_the_right_columns(container):
    X, codes = ratings()
    y, model = container(as_words(codes)), CumulativeLinkClassifier(levels=WORDS)
    expected = clm("y ~ .", X.assign(y=codes))
    model.fit(X, y)
    assert model.result_.levels == WORDS
    assert model.classes_.tolist() == sorted(WORDS)
    assert_allclose(get_scorer("neg_log_loss")(model, X, y), expected.llf / len(X))
    assert np.array_equal(model.predict(X), as_words(expected.predict(which="class").to_numpy(int)))
    for scoring in ("neg_log_loss", "roc_auc_ovr", "accuracy"):
        assert_allclose(
            cross_val_score(model, X, y, scoring=scoring, cv=KFold(3)),
            cross_val_score(CumulativeLinkClassifier(), X, codes, scoring=scoring, cv=KFold(3)),
        )


def test_numbers_as_text_follow_their_levels():
    X, codes = ratings()
    model = CumulativeLinkClassifier(levels=["8", "9", "10", "11"])
    model.fit(X, (codes + 8).astype(str))
    assert model.classes_.tolist() == ["10", "11", "8", "9"]
    by_number = CumulativeLinkClassifier().fit(X, codes).predict_proba(X)
    assert_allclose(model.predict_proba(X), by_number[:, [2, 3, 0, 1]])


def test_an_order_that_an_ensemble_would_lose_is_refused_without_one_too():
    X, codes = ratings()
    words = as_words(codes)
    downward = pd.Categorical(codes, [3, 2, 1, 0], ordered=True)
    for y in (words, list(words), pd.Categorical(words), (codes + 8).astype(str), downward):
        with pytest.raises(ClmError, match="needs the order of y as levels="):
            CumulativeLinkClassifier().fit(X, y)
    with pytest.raises(ClmError, match=r"levels=\['poor', 'fair', 'good', 'excellent'\]\. "):
        CumulativeLinkClassifier().fit(X, as_ordered(words))
    with pytest.raises(ClmError, match="as text too"):
        CumulativeLinkClassifier(levels=range(4)).fit(X, codes.astype(str))


@pytest.mark.parametrize("levels", [WORDS, ["8", "9", "10", "11"]])
@pytest.mark.parametrize(
    "probabilities",
    [
        lambda m, X, y: cross_val_predict(m, X, y, cv=KFold(3), method="predict_proba"),
        lambda m, X, y: VotingClassifier([("m", m)], voting="soft").fit(X, y).predict_proba(X),
        lambda m, X, y: StackingClassifier([("m", m)], DummyClassifier()).fit(X, y).transform(X),
        lambda m, X, y: BaggingClassifier(m, 3, random_state=0).fit(X, y).predict_proba(X),
    ],
    ids=["cross_val_predict", "voting", "stacking", "bagging"],
)
def test_labels_replaced_by_alphabetical_ranks_keep_their_order(probabilities, levels):
    X, codes = ratings()
    y = pd.Series(pd.Categorical.from_codes(codes, levels, ordered=True))
    ours = probabilities(CumulativeLinkClassifier(levels=levels), X, y)
    by_number = probabilities(CumulativeLinkClassifier(), X, codes)
    assert_allclose(ours, by_number[:, np.argsort(levels)], atol=1e-8)


def test_a_blank_label_is_refused_with_advice_that_the_classifier_can_follow():
    X, codes = ratings()
    levels = [" ", *WORDS[1:]]
    with pytest.raises(ClmError, match=r"blank text.* Drop those rows"):
        CumulativeLinkClassifier(levels=levels).fit(X, np.array(levels)[codes])


def test_numbers_that_may_not_be_ranks_are_refused():
    X, codes = ratings()
    for levels, y, message in [
        (WORDS, codes, "fit far better as places"),
        (WORDS, pd.Series(codes), "Give y as those labels"),
        (WORDS, codes + 1, "Give y as those labels"),
        ([*WORDS, "divine"], codes, "list only the levels that occur"),
        ([4, 0, 1, 2, 3], codes, "Number the classes in order"),
        ([1, 2, 3, 4], codes, "y holds 0, which .* replaced y by its ranks"),
    ]:
        with pytest.raises(ClmError, match=message):
            CumulativeLinkClassifier(levels=levels).fit(X, y)


@pytest.mark.parametrize("threshold", ["flexible", "equidistant"])
def test_a_level_that_nobody_used_has_no_column(threshold):
    X, y = ratings()
    model = CumulativeLinkClassifier(threshold=threshold, levels=range(5)).fit(X, y)
    used = clm("y ~ .", X.assign(y=y), threshold=threshold, levels=range(5)).predict().iloc[:, :4]
    assert_allclose(model.predict_proba(X), used.div(used.sum(axis=1), axis=0))
    assert model.predict_proba(X[:1].assign(price=1e4)).tolist() == [[0, 0, 0, 1]]


def test_features_keep_their_names_whatever_they_are():
    X, y = ratings()
    X.columns = ["y", "a `b` + c"]
    model = CumulativeLinkClassifier().fit(X, y)
    assert_allclose(model.result_.params[list(X)], model.coef_)
    unnamed = CumulativeLinkClassifier().fit(X.to_numpy(), y)
    assert_allclose(unnamed.result_.params[["x0", "x1"]], model.coef_)


def test_a_pipeline_with_redundant_indicators_gives_the_formulas_fit():
    wine = datasets.load_wine()
    encoder = make_column_transformer((OneHotEncoder(sparse_output=False), ["temp", "contact"]))
    weights = 1 + np.arange(len(wine)) % 3
    pipeline = make_pipeline(encoder, CumulativeLinkClassifier())
    pipeline.fit(wine, wine["rating"], cumulativelinkclassifier__sample_weight=weights)
    expected = clm("rating ~ temp + contact", wine.loc[wine.index.repeat(weights)])
    assert_allclose(pipeline.predict_proba(wine), expected.predict(wine), atol=1e-8)


def test_a_feature_that_was_constant_in_training_has_no_effect():
    X, y = ratings()
    model = CumulativeLinkClassifier().fit(X.assign(rare=0), y)
    assert model.coef_[2] == 0
    expected = clm("y ~ .", X.assign(y=y)).predict()
    assert_allclose(model.predict_proba(X.assign(rare=1)), expected)
    constant = CumulativeLinkClassifier().fit(np.ones((len(y), 1)), y)
    assert_allclose(constant.predict_proba([[2]])[0], np.bincount(y) / len(y))


def test_grid_search_finds_the_true_link():
    X, codes = ratings(2000, "gumbel")
    grid = {"link": ["logit", "loglog", "cloglog"]}
    search = GridSearchCV(CumulativeLinkClassifier(levels=WORDS), grid, scoring="neg_log_loss")
    assert search.fit(X, as_words(codes)).best_params_ == {"link": "loglog"}


def test_without_scikit_learn_the_import_says_what_to_install():
    code = "import sys; sys.modules['sklearn'] = None; import clmpy; print('ok'); clmpy.sklearn"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.stdout == "ok\n"
    assert 'pip install ".[sklearn]"' in run.stderr.splitlines()[-1]


def test_alphabetical_ranks_that_the_data_contradict_are_refused():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 2))
    codes = np.digitize(X @ [1.5, -1] + rng.logistic(size=400), [-1, 1])
    words = np.array(["low", "medium", "high"])[codes]
    with pytest.raises(ClmError, match=r"contradict.*levels="):
        VotingClassifier([("m", CumulativeLinkClassifier())]).fit(X, words)
    ranks = np.unique(words, return_inverse=True)[1]
    assert CumulativeLinkClassifier(levels=[0, 1, 2]).fit(X, ranks).result_.levels == [0, 1, 2]
    for y in (codes, 2 - codes, rng.permutation(codes)):
        assert CumulativeLinkClassifier().fit(X, y).result_.levels == [0, 1, 2]


def test_one_number_weights_every_row():
    X, y = np.sin(np.arange(60.0))[:, None], np.arange(60) % 3
    once, twice = (CumulativeLinkClassifier().fit(X, y, sample_weight=w) for w in (None, 2))
    assert twice.result_.llf == pytest.approx(2 * once.result_.llf)
