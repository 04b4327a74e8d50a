"""Transformations of the input that must not change a model. Odd seeds have three classes.

AdaBoost.R2 and the automatic models sample rows by index, so most invariances do not hold for them.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier

from stagewise import AdaBoostClassifier, Tree

pytestmark = pytest.mark.parametrize("seed", range(4))
REGRESSORS = "r2", "l2", "linear", "squared", "poisson", "quantile", "huber", "auto regressor"


@pytest.mark.exclude_models("r2", "auto")
def test_integer_weights_equal_repeated_rows(model, make_data, predict_outputs, seed):
    X, y, weights = make_data(seed)
    counts = (2 * weights).astype(int)
    repeated = clone(model).fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert_allclose(predict_outputs(model.fit(X, y, counts), X), predict_outputs(repeated, X), atol=1e-7)


@pytest.mark.exclude_models("r2", "auto")
def test_zero_weight_equals_removed_row(model, make_data, predict_outputs, seed):
    X, y, weights = make_data(seed)
    kept = weights > 1
    removed = clone(model).fit(X[kept], y[kept], weights[kept])
    assert_allclose(
        predict_outputs(model.fit(X, y, weights * kept), X), predict_outputs(removed, X), atol=1e-9
    )


@pytest.mark.exclude_models(*REGRESSORS, "auto")
def test_model_is_invariant_to_class_labels(model, make_data, seed):
    X, y, weights = make_data(seed)
    renamed = clone(model).fit(X, np.array(["z", "m", "a"])[y], weights)
    assert_allclose(model.fit(X, y, weights).predict_proba(X), renamed.predict_proba(X)[:, ::-1], atol=1e-7)


@pytest.mark.exclude_models("r2", "auto")
def test_model_is_invariant_to_row_order(model, make_data, predict_outputs, seed):
    X, y, weights = make_data(seed)
    order = np.random.default_rng(seed).permutation(len(y))
    shuffled = clone(model).fit(X[order], y[order], weights[order])
    assert_allclose(predict_outputs(model.fit(X, y, weights), X), predict_outputs(shuffled, X), atol=1e-7)


@pytest.mark.exclude_models("r2", "linear", "auto")
@pytest.mark.parametrize(
    "transform", [np.exp, lambda X: 1e9 + 1e3 * X**3, np.negative], ids=["exp", "cube", "minus"]
)
def test_model_is_invariant_to_monotonic_feature_transforms(model, make_data, seed, transform):
    X, y, weights = make_data(seed)
    method = "decision_function" if is_classifier(model) else "predict"
    transformed = getattr(clone(model).fit(transform(X), y, weights), method)(transform(X))
    assert_allclose(getattr(model.fit(X, y, weights), method)(X), transformed, atol=1e-7)


@pytest.mark.exclude_models("logit", "newton", "gradient", *REGRESSORS[1:], "auto")
@pytest.mark.parametrize("scale", [1e-300, 7.0, 1e300])
def test_adaboost_is_invariant_to_weight_scale(model, make_data, predict_outputs, seed, scale):
    X, y, weights = make_data(seed)
    scaled = clone(model).fit(X, y, weights * scale)
    assert_allclose(predict_outputs(model.fit(X, y, weights), X), predict_outputs(scaled, X), atol=1e-7)


@pytest.mark.exclude_models("auto")
def test_warm_start_equals_single_fit(model, make_data, predict_outputs, seed):
    X, y, weights = make_data(seed)
    warm = clone(model).set_params(n_estimators=1 + seed, warm_start=True).fit(X, y, weights)
    warm.set_params(n_estimators=8).fit(X, y, weights)
    assert_allclose(predict_outputs(model.fit(X, y, weights), X), predict_outputs(warm, X), atol=1e-9)


@pytest.mark.parametrize("tree", [Tree(1), Tree(1, criterion="error"), Tree(3, splitter="random")], ids=str)
def test_training_error_satisfies_theoretical_bounds(make_classification_data, tree, seed):
    X, y, weights = make_classification_data(seed=seed)
    model = AdaBoostClassifier(tree, n_estimators=150, random_state=seed).fit(X, y, weights)
    errors, training_error = model.history_["error"], 1 - np.array(list(model.staged_score(X, y, weights)))
    product = np.cumprod(2 * np.sqrt(errors * (1 - errors)))
    assert (training_error <= product + 1e-12).all()
    assert (product <= np.exp(-2 * np.cumsum((0.5 - errors) ** 2)) + 1e-12).all()
