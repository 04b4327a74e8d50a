"""`from_sklearn`, compared with the scikit-learn model that it converts."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier

import stagewise

random = np.random.default_rng(0)
X = pd.DataFrame(random.normal(size=(200, 3)), columns=["a", "b", "c"])
TARGET = (X["a"] + X["b"] ** 2 + random.normal(size=200) / 2).to_numpy()
LABELS = {2: np.where(TARGET > 1, "yes", "no"), 3: np.array(["x", "y", "z"])[np.digitize(TARGET, [0, 1.5])]}


def make_boundary_rows(fitted):
    """Return rows with values at each threshold, and where rounding to float32 changes direction."""
    blocks = [X.to_numpy()]
    for tree in (estimator.tree_ for estimator in fitted.estimators_ if hasattr(estimator, "tree_")):
        nearest = np.float32(tree.threshold[0])
        midpoints = (np.nextafter(nearest, np.float32([-np.inf, np.inf])).astype(float) + nearest) / 2
        values = np.array([tree.threshold[0], *midpoints])
        blocks.append(blocks[0][:9].copy())
        blocks[-1][:, tree.feature[0]] = [
            *values,
            *np.nextafter(values, np.inf),
            *np.nextafter(values, -np.inf),
        ]
    return pd.DataFrame(np.vstack(blocks), columns=X.columns)


def reload_model(model):
    model.save(file := io.BytesIO())
    return stagewise.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "learner",
    [None, DecisionTreeClassifier(max_depth=3), ExtraTreeClassifier(max_depth=2), GaussianNB()],
    ids=repr,
)
def test_classifier_has_the_same_predictions(learner, class_count):
    fitted = ensemble.AdaBoostClassifier(learner, n_estimators=10, learning_rate=0.7, random_state=0)
    rows = make_boundary_rows(fitted.fit(X, LABELS[class_count]))
    converted = stagewise.from_sklearn(fitted)
    for model in (converted, reload_model(converted)):
        assert_array_equal(model.predict(rows), fitted.predict(rows))
        for method in ("decision_function", "predict_proba"):
            assert_allclose(getattr(model, method)(rows), getattr(fitted, method)(rows), atol=1e-13)
        assert_array_equal(model.estimator_weights_, fitted.estimator_weights_)
        assert_array_equal(model.feature_names_in_, fitted.feature_names_in_)


@pytest.mark.parametrize("learner", [None, Ridge()], ids=repr)
def test_regressor_has_the_same_predictions(learner):
    fitted = ensemble.AdaBoostRegressor(learner, n_estimators=10, loss="square", random_state=0).fit(
        X, TARGET
    )
    rows, model = make_boundary_rows(fitted), reload_model(stagewise.from_sklearn(fitted))
    assert_allclose(model.predict(rows), fitted.predict(rows), atol=1e-13)
    assert stagewise.analyze(model, X, TARGET).trained_on_rows


def test_early_termination_keeps_the_fitted_rounds():
    rows = sparse.csr_array([[0.0], [1.0], [2.0], [3.0]])
    for fitted in (
        ensemble.AdaBoostClassifier().fit(rows, [5, 5, 7, 7]),  # a perfect fit
        ensemble.AdaBoostClassifier().fit(rows, [5, 5, 5, 5]),
        ensemble.AdaBoostRegressor(Ridge(1e9), random_state=0).fit(rows, [0, 1, 0, 1]),  # a vote of 0
    ):
        model = stagewise.from_sklearn(fitted)
        assert len(model) == 1
        assert_array_equal(model.predict(rows), fitted.predict(rows))
        assert_array_equal(model.estimator_errors_, fitted.estimator_errors_)


def test_missing_values_follow_the_original_trees():
    fitted = ensemble.AdaBoostClassifier(n_estimators=10).fit(X.to_numpy(), LABELS[2])
    rows = X.mask(X > 0.5).to_numpy()
    for converted, tree in zip(stagewise.from_sklearn(fitted), fitted, strict=True):
        assert_array_equal(converted.predict(rows), tree.predict(rows))


def test_converted_model_has_explanations_report_and_export():
    fitted = ensemble.AdaBoostClassifier(DecisionTreeClassifier(max_depth=2), n_estimators=5).fit(
        X, LABELS[2]
    )
    model, scores = stagewise.from_sklearn(fitted), fitted.decision_function(X)
    explanation = stagewise.shap_values(model, X)
    assert_allclose(explanation.base_values, scores.mean(), atol=1e-12)
    assert_allclose(explanation.values.sum(axis=1) + explanation.base_values, scores, atol=1e-12)
    assert_allclose(model.feature_importances_, fitted.feature_importances_, atol=1e-12)
    analysis = stagewise.analyze(model, X, LABELS[2])
    assert analysis.trained_on_rows
    assert "AdaBoostClassifier" in analysis.to_html()
    session = pytest.importorskip("onnxruntime").InferenceSession(
        stagewise.to_onnx(model).SerializeToString()
    )
    rows = make_boundary_rows(fitted)
    (probabilities,) = session.run(["probabilities"], {"X": rows.to_numpy()})
    assert_allclose(probabilities, fitted.predict_proba(rows), atol=1e-12)


def test_unsupported_models_are_rejected_by_name():
    with pytest.raises(TypeError, match="RandomForestClassifier"):
        stagewise.from_sklearn(ensemble.RandomForestClassifier())
    with pytest.raises(NotFittedError):
        stagewise.from_sklearn(ensemble.AdaBoostClassifier())
    fitted = ensemble.AdaBoostClassifier(DecisionTreeClassifier(categorical_features=[0]))
    with pytest.raises(ValueError, match="categorical_features"):
        stagewise.from_sklearn(fitted.fit([[0], [1]], [0, 1]))
