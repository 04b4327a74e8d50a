"""Each path that bypasses a learner's own ``fit`` or ``predict`` gives the learner's own result."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeClassifier

import stagewise
from stagewise import AdaBoostClassifier, AdaBoostRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def make_columns(first_category=10):
    random = np.random.default_rng(0)
    index, size = random.integers(0, 6, 400), random.normal(size=400).astype(np.float32)
    y = (np.isin(index, [0, 3, 4]) ^ (size > 1) ^ (random.random(400) < 0.1)).astype(int)
    return {"code": first_category + 3 * index, "size": size.astype(float)}, y


@pytest.mark.parametrize("first_category", [-7, 10, 2**40])
@pytest.mark.parametrize("tree_class", [DecisionTreeClassifier, ExtraTreeClassifier])
def test_categorical_tree_matches_sklearn_adaboost(tree_class, first_category):
    columns, y = make_columns(first_category)
    X, tree = np.column_stack(list(columns.values())), tree_class(max_depth=2, categorical_features=[0])
    actual, expected = (
        booster(tree, n_estimators=6, random_state=0).fit(X, y)
        for booster in (AdaBoostClassifier, ensemble.AdaBoostClassifier)
    )
    X[::9, 0] += 1  # unseen categories
    assert_allclose(actual.decision_function(X), expected.decision_function(X), atol=1e-9)


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    "learner",
    [
        DecisionTreeClassifier(max_depth=2, categorical_features=["code"]),
        ensemble.HistGradientBoostingClassifier(max_iter=3, categorical_features=["code"]),
        ensemble.HistGradientBoostingClassifier(max_iter=3, monotonic_cst={"size": 1}),
    ],
    ids=["tree", "categories", "constraints"],
)
def test_parameters_may_name_columns_of_numeric_frame(learner, frame_class):
    columns, y = make_columns()
    X = frame_class(columns)
    model = AdaBoostClassifier(learner, n_estimators=1).fit(X, y)
    assert_allclose(model[0].predict_proba(X), clone(learner).fit(X, y).predict_proba(X))
    assert_array_equal(model.predict(X), model[0].predict(X))


def test_nested_pipeline_selects_columns_by_name():
    X = pd.DataFrame(make_columns()[0])
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["size"])), Ridge())
    model = AdaBoostRegressor(GridSearchCV(pipeline, {"ridge__alpha": [1e-9]}, cv=2), n_estimators=1)
    assert_allclose(model.fit(X, 2 * X["size"]).predict(X), 2 * X["size"], atol=1e-6)


@pytest.mark.parametrize(
    "tree",
    [
        DecisionTreeClassifier(max_depth=3, monotonic_cst=[0, 1]),
        DecisionTreeClassifier(max_depth=3, class_weight={0: 1, 1: 2}),
        DecisionTreeClassifier(max_depth=4, ccp_alpha=0.01),
        DecisionTreeClassifier(criterion="entropy", min_impurity_decrease=0.015),
        DecisionTreeClassifier(max_depth=2, max_leaf_nodes=7),
        DecisionTreeClassifier(max_depth=1, max_leaf_nodes=7),
        DecisionTreeClassifier(min_samples_leaf=0.07, min_samples_split=0.3),
        DecisionTreeClassifier(min_weight_fraction_leaf=0.113),
        DecisionTreeRegressor(min_impurity_decrease=0.005),
        DecisionTreeRegressor(max_leaf_nodes=5, min_samples_leaf=0.05),
        DecisionTreeRegressor(max_depth=3, monotonic_cst=[0, -1]),
    ],
    ids=str,
)
def test_tree_parameters_keep_their_meaning(tree):
    columns, y = make_columns()
    X = np.column_stack(list(columns.values()))
    weights = np.random.default_rng(1).uniform(0.5, 2, len(y))
    name = "AdaBoostClassifier"
    if isinstance(tree, DecisionTreeRegressor):
        name, y = "AdaBoostRegressor", y + X[:, 1] / 10
    actual, expected = (
        booster(tree, n_estimators=3, random_state=0).fit(X, y, weights)
        for booster in (getattr(stagewise, name), getattr(ensemble, name))
    )
    assert_allclose(actual.estimator_weights_, expected.estimator_weights_)
    assert_allclose(actual.predict(X), expected.predict(X))


def test_tree_subclass_uses_its_own_methods():
    class NegatingTree(DecisionTreeClassifier):
        def fit(self, X, y, sample_weight=None):
            return super().fit(-X, y, sample_weight)

        def predict(self, X):
            return super().predict(-X)

    columns, y = make_columns()
    X, tree = np.column_stack(list(columns.values())), NegatingTree(max_depth=3)
    assert_array_equal(
        AdaBoostClassifier(tree, n_estimators=1).fit(X, y).predict(X), tree.fit(X, y).predict(X)
    )


def test_predicted_label_between_classes_is_rejected():
    class ConstantClassifier(GaussianNB):
        def predict(self, X):
            return np.ones(len(X), int)

    with pytest.raises(ValueError, match="not a class"):
        AdaBoostClassifier(ConstantClassifier()).fit([[0], [1], [2], [3]], [0, 2, 2, 2])
