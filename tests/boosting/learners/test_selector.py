"""Each algorithm with each type of weak learner, and selection from a list of weak learners."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeClassifier

from stagewise import AdaBoostClassifier, Linear, LogitBoostClassifier, Tree

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

ALGORITHMS = ["SAMME", "SAMME.R", "gentle", "MH"]
MLP_PARAMETERS = {"hidden_layer_sizes": 6, "solver": "lbfgs", "max_iter": 10}
CLASSIFIERS = [LogisticRegression(), GaussianNB(), MLPClassifier(**MLP_PARAMETERS)]
REGRESSORS = [Linear(), LinearRegression(), MLPRegressor(**MLP_PARAMETERS)]


def create_booster(algorithm, learner, n_estimators=3, **parameters):
    parameters |= {"n_estimators": n_estimators, "random_state": 0}
    if algorithm == "logit":
        return LogitBoostClassifier(learner, **parameters)
    return AdaBoostClassifier(learner, algorithm=algorithm, **parameters)


@pytest.mark.parametrize(
    ("algorithm", "learner"),
    [(algorithm, learner) for algorithm in ALGORITHMS for learner in CLASSIFIERS]
    + [(algorithm, learner) for algorithm in ("gentle", "logit") for learner in REGRESSORS],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_compatible_learner_is_boosted(algorithm, learner):
    X, y = make_classification(
        400, 4, n_redundant=0, n_classes=3, n_clusters_per_class=1, class_sep=2, random_state=0
    )
    y = np.array(["a", "b", "c"])[y]
    # At full rate, SAMME.R overshoots with learners this strong.
    model = create_booster(algorithm, learner, learning_rate=0.5).fit(X[:200], y[:200])
    assert model.score(X[200:], y[200:]) > 0.85
    np.testing.assert_array_equal(model.classes_[model.predict_proba(X).argmax(axis=1)], model.predict(X))


@pytest.mark.parametrize(
    ("algorithm", "learner", "message"),
    [
        ("SAMME", Linear(), "needs a classifier"),
        ("SAMME.R", RidgeClassifier(), "needs a classifier with predict_proba"),
        ("SAMME.R", [Tree(), LinearRegression()], "LinearRegression is incompatible"),
        ("gentle", RidgeClassifier(), "predict_proba or a regressor"),
        ("gentle", [GaussianNB(), Linear()], "must share an output type"),
        ("MH", Tree(criterion="squared_error"), "needs a classifier"),
        ("MH", [], "empty list"),
        ("logit", GaussianNB(), "needs a regressor"),
    ],
)
def test_incompatible_learner_is_rejected_before_data_validation(algorithm, learner, message):
    with pytest.raises(ValueError, match=message):
        create_booster(algorithm, learner).fit(None, None)


def test_each_round_selects_lowest_weighted_error(make_classification_data):
    X, y, sample_weight = make_classification_data()
    learners, weights, selected, errors = (
        [DecisionTreeClassifier(max_depth=1), GaussianNB()],
        sample_weight,
        [],
        [],
    )
    for _ in range(8):
        wrong = np.array([learner.fit(X, y, weights).predict(X) != y for learner in learners])
        selected.append(best := np.argmin(wrong @ weights))
        errors.append(error := np.average(wrong[best], weights=weights))
        weights = weights * ((1 - error) / error) ** wrong[best]
    model = create_booster("SAMME", learners, 8).fit(X, y, sample_weight)
    assert set(selected) == {0, 1}
    np.testing.assert_array_equal(model.history_["learner"], selected)
    np.testing.assert_allclose(model.history_["error"], errors)


@pytest.mark.parametrize("kind", ["numbers", "probabilities"])
def test_each_round_selects_lowest_squared_error(make_classification_data, kind):
    X, y, sample_weight = make_classification_data()
    learners = [DecisionTreeClassifier(max_depth=1), GaussianNB()]
    if kind == "numbers":
        learners = [DecisionTreeRegressor(max_depth=1), LinearRegression()]
    signs, scores, selected = 2 * y - 1, 0, []
    for _ in range(8):
        weights = sample_weight * np.exp(-signs * scores)
        estimators = [learner.fit(X, signs, weights) for learner in learners]
        predictions = [
            learner.predict(X) if kind == "numbers" else learner.predict_proba(X) @ [-1, 1]
            for learner in estimators
        ]
        selected.append(best := np.argmin((predictions - signs) ** 2 @ weights))
        scores += predictions[best]
    model = create_booster("gentle", learners, 8).fit(X, y, sample_weight)
    assert set(selected) == {0, 1}
    np.testing.assert_array_equal(model.history_["learner"], selected)
    np.testing.assert_allclose(model.decision_function(X), 2 * scores / 8, atol=1e-7)


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "logit"])
def test_warm_start_preserves_selected_learners(make_classification_data, algorithm):
    X, y, _ = make_classification_data(3)
    other = LinearRegression() if algorithm == "logit" else GaussianNB()
    expected = create_booster(algorithm, [other, Tree(2)], 6, weight_trimming=0.05).fit(X, y)
    warm = create_booster(algorithm, [other, Tree(2)], 3, weight_trimming=0.05, warm_start=True).fit(X, y)
    warm.set_params(n_estimators=6).fit(X, y)
    np.testing.assert_equal(warm.history_, expected.history_)
    np.testing.assert_array_equal(warm.predict_proba(X), expected.predict_proba(X))
    is_tree = np.vectorize(lambda estimator: hasattr(estimator, "tree_"))(np.array(warm.estimators_, object))
    np.testing.assert_array_equal(is_tree, warm.history_["learner"] == 1)


def test_warm_start_keeps_estimators_when_learner_list_changes(make_classification_data):
    X, y, _ = make_classification_data()
    model = create_booster("SAMME", [Tree(), Tree(3)], warm_start=True).fit(X, y)
    model.set_params(estimator=Tree(), n_estimators=4).fit(X, y)
    assert [estimator.get_depth() for estimator in model] == [3, 3, 3, 1]


def test_feature_importances_average_over_estimator_types(make_classification_data):
    X, y, _ = make_classification_data()
    model = create_booster("SAMME", [Tree(), ExtraTreeClassifier(max_depth=3)], 12).fit(X, y)
    assert set(model.history_["learner"]) == {0, 1}
    mean = np.average(
        [learner.feature_importances_ for learner in model], axis=0, weights=model.estimator_weights_
    )
    np.testing.assert_allclose(model.feature_importances_, mean, atol=1e-12)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("resample", [False, True])
def test_tree_and_pipeline_share_data_frame(frame, resample):
    random = np.random.default_rng(0)
    a, b, colour = *random.normal(size=(2, 300)), random.choice(["red", "green", "blue"], 300)
    X, y = frame({"a": a, "b": b, "colour": colour}), a + b + 2 * (colour == "green") > 0.5
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["a", "b"])), LogisticRegression())
    model = create_booster("gentle", [Tree(), pipeline], 6, resample=resample).fit(X, y)
    assert set(model.history_["learner"]) == {0, 1}
    assert model.score(X, y) > 0.9
