"""``estimators_``, and its compatibility with scikit-learn's tree utilities."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.tree import DecisionTreeClassifier, export_text, plot_tree

from stagewise import AdaBoostClassifier, AdaBoostRegressor, Tree


def test_export_text_matches_sklearn_tree(make_classification_data):
    X, y, weights = make_classification_data(3)
    y, tree = np.array(["ash", "elm", "oak"])[y], DecisionTreeClassifier(max_depth=3, min_samples_leaf=15)
    learner = AdaBoostClassifier(tree).fit(X, y, weights)[0]
    assert export_text(learner) == export_text(tree.fit(X, y, weights))


@pytest.mark.parametrize(
    "model",
    [
        AdaBoostClassifier(Tree(2)),
        AdaBoostClassifier(Tree(2, criterion="error")),
        AdaBoostRegressor(Tree(2), random_state=0),
        AdaBoostRegressor(Tree(2, max_bins=16), random_state=0),
    ],
    ids=str,
)
def test_plot_tree_draws_every_node(make_classification_data, model):
    X, y, _ = make_classification_data(3)
    learner = clone(model).set_params(n_estimators=2).fit(X, y)[1]
    node_labels = [
        annotation.get_text()
        for annotation in plot_tree(learner, filled=True, ax=FigureCanvasAgg(Figure()).figure.subplots())
    ]
    assert sum("samples" in text for text in node_labels) == learner.tree_.node_count
    assert export_text(learner).count("<=") == learner.get_n_leaves() - 1


def test_weighted_learners_reproduce_predictions_and_importances(make_classification_data):
    X, y, _ = make_classification_data(4)
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(a=np.round(X[:, 0]).astype(str))
    model = AdaBoostClassifier(Tree(3), n_estimators=9).fit(frame, y + 10)
    votes = np.eye(4)[[learner.predict(frame) - 10 for learner in model]].T @ model.estimator_weights_
    assert_array_equal(model.predict(frame), votes.argmax(axis=0) + 10)
    importances = [learner.feature_importances_ for learner in model]
    assert_allclose(
        model.feature_importances_, np.average(importances, axis=0, weights=model.estimator_weights_)
    )


def test_learners_are_exported_lazily_and_cached(make_classification_data):
    model = AdaBoostClassifier(n_estimators=3).fit(*make_classification_data())
    assert "_exported_learners" not in vars(model)
    assert model.estimators_[1] is model[1]


def test_learner_of_single_class_model_predicts_that_class():
    assert AdaBoostClassifier().fit([[0], [1]], ["a", "a"])[0].predict([[2]]).tolist() == ["a"]
