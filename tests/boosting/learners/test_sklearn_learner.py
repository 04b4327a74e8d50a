"""scikit-learn estimators and pipelines as weak learners."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context, ensemble
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier

from stagewise import AdaBoostClassifier, AdaBoostRegressor


@pytest.mark.parametrize(
    "learner",
    [GaussianNB(), ExtraTreeClassifier(max_depth=3), DecisionTreeClassifier(max_depth=3, ccp_alpha=0.002)],
)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_boosted_classifier_matches_sklearn(make_classification_data, learner, n_classes):
    X, y, weights = make_classification_data(n_classes)
    actual, expected = (
        booster_class(learner, n_estimators=4, random_state=0).fit(X, y, weights)
        for booster_class in (AdaBoostClassifier, ensemble.AdaBoostClassifier)
    )
    assert_allclose(actual.estimator_weights_, expected.estimator_weights_)
    assert_allclose(actual.decision_function(X), expected.decision_function(X), atol=1e-9)
    assert type(actual[0]) is type(learner)
    assert not hasattr(learner, "classes_")


@pytest.mark.parametrize(
    "learner", [Ridge(), KNeighborsRegressor(), make_pipeline(StandardScaler(), Ridge())]
)
def test_boosted_regressor_matches_sklearn(make_regression_data, learner):
    X, y, weights = make_regression_data()
    actual, expected = (
        booster_class(learner, n_estimators=4, random_state=0).fit(X, y, weights)
        for booster_class in (AdaBoostRegressor, ensemble.AdaBoostRegressor)
    )
    assert_allclose(actual.estimator_weights_, expected.estimator_weights_)
    assert_allclose(list(actual.staged_predict(X)), list(expected.staged_predict(X)))


@pytest.mark.parametrize("weighted", [False, True])
def test_learner_weights_sum_to_total_sample_weight(make_classification_data, weighted):
    X, y, weights = make_classification_data()
    weights = weights * 3 if weighted else None
    estimator = AdaBoostClassifier(LogisticRegression(alpha=100), n_estimators=1).fit(X, y, weights)[0]
    assert_allclose(estimator.coef_, LogisticRegression(alpha=100).fit(X, y, weights).coef_, rtol=1e-6)


@pytest.mark.parametrize("routing", [False, True])
def test_weights_reach_the_last_step_of_nested_pipelines(make_classification_data, routing):
    X, y, weights = make_classification_data(3)
    pipeline = make_pipeline(FunctionTransformer(), make_pipeline(FunctionTransformer(), GaussianNB()))
    with config_context(enable_metadata_routing=routing):
        model = AdaBoostClassifier(pipeline, n_estimators=4).fit(X, y, weights)
    expected = ensemble.AdaBoostClassifier(GaussianNB(), n_estimators=4).fit(X, y, weights)
    assert_allclose(model.estimator_weights_, expected.estimator_weights_)


@pytest.mark.parametrize("booster_class", [AdaBoostClassifier, AdaBoostRegressor])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_pipeline_selects_and_encodes_columns_by_name(booster_class):
    frame = pd.DataFrame(
        {"size": np.arange(90.0), "colour": ["red", "green", "blue"] * 30}, index=range(90, 0, -1)
    )
    y = (frame["colour"] == "green").astype(int)
    last = LogisticRegression() if booster_class is AdaBoostClassifier else Ridge(1e-6)
    pipeline = make_pipeline(make_column_transformer((OneHotEncoder(), ["colour"])), last)
    model = booster_class(pipeline, n_estimators=2, early_stopping=True, random_state=0).fit(
        frame, y, np.arange(90) % 7
    )
    assert_allclose(model.predict(frame), y, atol=1e-5)


def test_pipeline_accepts_three_dimensional_input(make_classification_data):
    X, y, _ = make_classification_data()
    flatten = FunctionTransformer(lambda cube: cube.reshape(len(cube), -1))
    model = AdaBoostClassifier(make_pipeline(flatten, GaussianNB()), n_estimators=3).fit(
        X.reshape(-1, 2, 3), y
    )
    expected = ensemble.AdaBoostClassifier(GaussianNB(), n_estimators=3).fit(X, y).predict(X)
    assert_array_equal(model.predict(X.reshape(-1, 2, 3)), expected)


def test_sparse_input_stays_sparse(make_classification_data):
    X, y, _ = make_classification_data()
    seen = []
    spy = FunctionTransformer(lambda features: seen.append(sparse.issparse(features)) or features)
    X = sparse.coo_array(X)
    AdaBoostClassifier(make_pipeline(spy, ExtraTreeClassifier(max_depth=3)), n_estimators=2).fit(
        X, y
    ).predict(X)
    assert set(seen) == {True}


@pytest.mark.parametrize(
    "learner", [KNeighborsClassifier(), make_pipeline(StandardScaler(), KNeighborsClassifier())]
)
def test_learner_without_sample_weight_error_suggests_resampling(make_classification_data, learner):
    with pytest.raises(ValueError, match=r"sample_weight.*resample=True"):
        AdaBoostClassifier(learner).fit(*make_classification_data())


@pytest.mark.parametrize("layout", ["missing", "fortran", "integers"])
def test_tree_without_input_check_matches_checked_tree(make_classification_data, layout):
    X, y, weights = make_classification_data(3)
    X = {
        "missing": np.where(X > 1, np.nan, X),
        "fortran": np.asfortranarray(X),
        "integers": (X * 9).astype(int),
    }[layout]
    learner = DecisionTreeClassifier(max_depth=2, ccp_alpha=1e-4)
    model = AdaBoostClassifier(learner, n_estimators=1).fit(X, y, weights)
    assert_allclose(model[0].predict_proba(X), learner.fit(X, y, weights).predict_proba(X))
    assert_array_equal(model.predict(X), learner.predict(X))


def test_learner_still_rejects_invalid_parameters_and_missing_values(make_classification_data):
    X, y, _ = make_classification_data()
    with pytest.raises(ValueError, match="var_smoothing"):
        AdaBoostClassifier(GaussianNB(var_smoothing=-1)).fit(X, y)
    with pytest.raises(ValueError, match="NaN"):
        AdaBoostClassifier(GaussianNB()).fit(np.where(X > 1, np.nan, X), y)
