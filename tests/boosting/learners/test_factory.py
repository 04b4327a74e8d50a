"""Conversion of scikit-learn trees to the built-in tree, and validation of the ``estimator`` parameter."""

import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeClassifier

from stagewise import AdaBoostClassifier, AdaBoostRegressor, Tree
from stagewise.boosting.learners.factory import as_tree


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        (DecisionTreeClassifier(), Tree(None, criterion="gini")),
        (
            DecisionTreeClassifier(criterion="entropy", max_depth=4, max_features="sqrt", random_state=1),
            Tree(4, criterion="entropy", max_features="sqrt"),
        ),
        (
            DecisionTreeRegressor(splitter="random", max_leaf_nodes=9, min_samples_leaf=0.1),
            Tree(None, criterion="squared_error", splitter="random", max_leaf_nodes=9, min_samples_leaf=0.1),
        ),
    ],
)
def test_sklearn_tree_is_converted_to_equivalent_tree(estimator, expected):
    assert as_tree(estimator).get_params() == expected.get_params()


@pytest.mark.parametrize(
    "estimator",
    [
        ExtraTreeClassifier(),
        DecisionTreeClassifier(ccp_alpha=0.1),
        DecisionTreeClassifier(categorical_features=[0]),
        DecisionTreeClassifier(class_weight="balanced"),
        DecisionTreeRegressor(criterion="absolute_error"),
        DecisionTreeRegressor(monotonic_cst=[1, 0]),
    ],
    ids=str,
)
def test_subclass_or_unsupported_parameter_prevents_conversion(estimator):
    assert as_tree(estimator) is None


@pytest.mark.parametrize(
    ("model", "requirement"),
    [
        (AdaBoostClassifier(Ridge()), "a classifier"),
        (AdaBoostClassifier(DecisionTreeRegressor()), "a classifier"),
        (AdaBoostRegressor(LogisticRegression()), "a regressor"),
        (AdaBoostRegressor(Tree(criterion="gini")), "a regressor"),
    ],
    ids=str,
)
def test_learner_for_other_task_is_rejected(make_classification_data, model, requirement):
    with pytest.raises(ValueError, match=f"needs {requirement}"):
        model.fit(*make_classification_data())


@pytest.mark.parametrize("estimator", ["tree", Tree, LogisticRegression, 3])
def test_non_estimator_is_rejected(make_classification_data, estimator):
    with pytest.raises(TypeError, match="estimator must be"):
        AdaBoostClassifier(estimator).fit(*make_classification_data())


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_depth", 0), ("criterion", "mse"), ("max_bins", 1), ("max_features", 1.5), ("min_samples_leaf", 0)],
)
def test_invalid_tree_parameter_error_gives_name_and_value(make_classification_data, name, value):
    with pytest.raises(ValueError, match=f"'{name}' parameter of Tree must be .* Got {value!r}"):
        AdaBoostClassifier(Tree(**{name: value})).fit(*make_classification_data())


def test_max_leaf_nodes_warns_with_default_depth(make_classification_data):
    with pytest.warns(UserWarning, match="max_depth=None"):
        AdaBoostClassifier(Tree(max_leaf_nodes=8), n_estimators=1).fit(*make_classification_data())
