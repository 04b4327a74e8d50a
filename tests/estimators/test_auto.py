"""AutoBoostClassifier and AutoBoostRegressor, through their public interface."""

import html
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.metrics import log_loss, r2_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import stagewise
from stagewise import AutoBoostClassifier, AutoBoostRegressor

ESTIMATOR_CLASSES = [AutoBoostClassifier, AutoBoostRegressor]
TINY_TIME_LIMIT = 1e-9  # expires before the first round, so the model does not depend on the machine
TRAIN, TEST = slice(200), slice(200, None)

_random = np.random.default_rng(0)
FRAME = pd.DataFrame(_random.normal(size=(600, 3)), columns=["signal", "noise", "incomplete"])
FRAME["town"] = _random.choice(list("abcd"), len(FRAME))
FRAME.loc[_random.random(len(FRAME)) < 0.2, "incomplete"] = np.nan
Y_CONTINUOUS = (
    2 * FRAME["signal"] + (FRAME["town"] == "a") + 0.3 * _random.normal(size=len(FRAME))
).to_numpy()
TARGETS = {
    "binary": np.where(Y_CONTINUOUS > 0, "yes", "no"),
    "multiclass": np.digitize(Y_CONTINUOUS, [-1, 1]),
    "regression": Y_CONTINUOUS + 100,
}
X_NUMERIC = FRAME[["signal", "noise"]].to_numpy()


@pytest.fixture(scope="module", params=TARGETS)
def y(request):
    return TARGETS[request.param]


@pytest.fixture(scope="module")
def model(y):
    estimator_class = AutoBoostRegressor if y.dtype.kind == "f" else AutoBoostClassifier
    return estimator_class(random_state=0, n_jobs=1).fit(FRAME[TRAIN], y[TRAIN])


def predict_outputs(model, X):
    return model.predict_proba(X) if is_classifier(model) else model.predict(X)


def predict_scores(model, X):
    return model.decision_function(X) if is_classifier(model) else model.predict(X)


def get_expected_failures(estimator):
    checks = [f"check_sample_weight_equivalence_on_{layout}_data" for layout in ("dense", "sparse")]
    return dict.fromkeys(checks, "the folds are drawn at random")


# These checks require an accurate model, which one round does not give.
_FULL_SEARCH_CHECKS = {"check_classifiers_train", "check_classifiers_classes", "check_regressors_train"}


@parametrize_with_checks(
    [estimator_class() for estimator_class in ESTIMATOR_CLASSES], expected_failed_checks=get_expected_failures
)
def test_sklearn_estimator_checks_pass(estimator, check):
    unwrapped = getattr(check, "__wrapped__", check)
    needs_full_search = getattr(unwrapped, "func", unwrapped).__name__ in _FULL_SEARCH_CHECKS
    if needs_full_search and getattr(unwrapped, "keywords", {}).get("readonly_memmap"):
        pytest.skip("a slow repeat of the same check")
    check(clone(estimator).set_params(time_limit=None if needs_full_search else TINY_TIME_LIMIT))


def test_model_outperforms_prior_and_ranks_informative_feature_first(model, y):
    if is_classifier(model):
        class_priors = np.unique(y[TRAIN], return_counts=True)[1] / 200
        prior_loss = log_loss(y[TEST], np.tile(class_priors, (400, 1)))
        assert log_loss(y[TEST], model.predict_proba(FRAME[TEST])) < prior_loss / 2
    else:
        assert r2_score(y[TEST], model.predict(FRAME[TEST])) > 0.9
    assert model.feature_importances_.argmax() == 0
    assert model.feature_importances_.min() >= 0
    assert model.feature_importances_.sum() == pytest.approx(1)
    assert model.summary_.startswith("Chose ")
    assert "time limit" not in model.stop_reason_


def test_model_does_not_depend_on_n_jobs(model, y):
    refitted = clone(model).set_params(n_jobs=2).fit(FRAME[TRAIN], y[TRAIN])
    assert_array_equal(predict_outputs(refitted, FRAME), predict_outputs(model, FRAME))
    assert refitted.summary_ == model.summary_


def test_expired_time_limit_gives_valid_model_and_stop_reason(model, y, tmp_path):
    timed_out = clone(model).set_params(time_limit=TINY_TIME_LIMIT).fit(FRAME[TRAIN], y[TRAIN])
    assert "time limit" in timed_out.stop_reason_
    timed_out.save(tmp_path / "model")
    assert np.isfinite(predict_outputs(stagewise.load(tmp_path / "model"), FRAME)).all()


@pytest.mark.parametrize("limit", [0, -1, np.nan, "soon"])
def test_invalid_time_limit_is_rejected(limit):
    with pytest.raises((ValueError, TypeError), match="time_limit"):
        AutoBoostRegressor(time_limit=limit).fit(X_NUMERIC, Y_CONTINUOUS)


def test_save_and_pickle_round_trips_preserve_model(model, tmp_path):
    model.save(tmp_path / "model")
    for restored in (stagewise.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(predict_outputs(restored, FRAME), predict_outputs(model, FRAME))
        assert_array_equal(restored.feature_importances_, model.feature_importances_)
        assert (restored.summary_, restored.get_params()) == (model.summary_, model.get_params())
        assert len(restored.estimators_) == len(model)


def test_onnxruntime_predictions_match(model):
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(stagewise.to_onnx(model).SerializeToString())
    inputs = {"X": FRAME.iloc[:, :3].to_numpy(float), "categories": FRAME[["town"]].to_numpy(object)}
    (actual,) = session.run(["probabilities" if is_classifier(model) else "prediction"], inputs)
    assert_allclose(actual, predict_outputs(model, FRAME), atol=1e-9)


def test_shap_values_sum_to_scores(model):
    rows = FRAME[:20]
    explanation = stagewise.shap_values(model, rows)
    assert_allclose(
        explanation.base_values + explanation.values.sum(axis=1), predict_scores(model, rows), atol=1e-8
    )


def test_report_contains_summary(model, y, tmp_path):
    analysis = stagewise.analyze(model, FRAME[TRAIN], y[TRAIN], FRAME[TEST], y[TEST])
    analysis.to_html(tmp_path / "page.html")
    page = html.unescape((tmp_path / "page.html").read_text("utf-8"))
    assert model.summary_ in page
    assert "∏Z" not in page  # AdaBoost's bounds do not hold for a blend


def test_staged_predictions_match_truncated_models(model, tmp_path):
    rows, half = FRAME[:20], len(model) // 2
    stages = list((model.staged_predict_proba if is_classifier(model) else model.staged_predict)(rows))
    assert len(stages) == len(model) == len(model.history_["round"])
    assert_allclose(stages[-1], predict_outputs(model, rows), atol=1e-9)
    model.truncated(half).save(tmp_path / "model")
    assert_allclose(stages[half - 1], predict_outputs(stagewise.load(tmp_path / "model"), rows), atol=1e-9)


def test_exported_weak_learners_can_predict(model):
    assert len(model.estimators_) == len(model)
    for round_learners in (model.estimators_[0], model.estimators_[-1]):
        for learner in round_learners if isinstance(round_learners, list) else [round_learners]:
            assert learner.feature_importances_.shape == (4,)
            assert len(learner.predict(FRAME[:5])) == 5


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_fit_learns_from_twenty_rows(estimator_class):
    X = np.r_[0:10, 20:30][:, None]
    fitted = estimator_class(random_state=0).fit(X, np.repeat([0, 1], 10))
    assert_allclose(fitted.predict([[3], [26]]), [0, 1], atol=0.25)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_fit_succeeds_with_two_rows(estimator_class):
    actual = predict_outputs(estimator_class(random_state=0).fit([[0], [1]], [0, 1]), [[0], [1], [7]])
    assert ((actual >= 0) & (actual <= 1)).all()


@pytest.mark.parametrize(
    ("estimator_class", "value"), [(AutoBoostClassifier, "only"), (AutoBoostRegressor, 3.5)]
)
def test_constant_target_is_predicted(estimator_class, value, tmp_path):
    estimator_class(random_state=0).fit(X_NUMERIC[:30], [value] * 30).save(tmp_path / "model")
    assert stagewise.load(tmp_path / "model").predict(X_NUMERIC[-3:]).tolist() == pytest.approx([value] * 3)


def test_singleton_class_has_small_positive_probability():
    labels = TARGETS["binary"].astype(object)
    labels[0] = "odd"
    fitted = AutoBoostClassifier(random_state=0).fit(X_NUMERIC[:80], labels[:80])
    assert fitted.classes_.tolist() == ["no", "odd", "yes"]
    rare_probabilities = fitted.predict_proba(X_NUMERIC[TEST])[:, 1]
    assert rare_probabilities.min() > 0
    assert rare_probabilities.mean() < 0.1
    assert fitted.score(X_NUMERIC[TEST], labels[TEST]) > 0.8


def test_high_cardinality_feature_is_learned_and_unseen_category_is_handled():
    codes = np.arange(1500) % 300
    effects = np.random.default_rng(1).normal(size=300)
    shops = pd.DataFrame({"shop": [f"shop {code}" for code in codes]})
    fitted = AutoBoostRegressor(random_state=0).fit(shops, effects[codes])
    assert fitted.score(shops, effects[codes]) > 0.6
    assert effects.min() < fitted.predict(pd.DataFrame({"shop": ["new"]}))[0] < effects.max()


def test_missingness_is_learned():
    X, missing = FRAME[["incomplete"]], FRAME["incomplete"].isna()
    assert AutoBoostClassifier(random_state=0).fit(X[:100], missing[:100]).score(X[TEST], missing[TEST]) == 1


def test_sparse_input_matches_dense():
    X, labels = np.maximum(X_NUMERIC[:60], 0), TARGETS["binary"][:60]
    dense_model, sparse_model = (
        AutoBoostClassifier(random_state=0).fit(rows, labels) for rows in (X, sparse.csr_array(X))
    )
    assert_allclose(sparse_model.predict_proba(sparse.csr_array(X)), dense_model.predict_proba(X))


def test_weighted_fit_predicts_weighted_mean():
    X, target = np.zeros((60, 1)), np.arange(60) % 2
    weights = np.where(target, 9e6, 1e6)
    assert AutoBoostRegressor(random_state=0).fit(X, target, weights).predict(X[:1]) == pytest.approx(
        0.9, abs=0.03
    )
    sample_weighted = AutoBoostClassifier(random_state=0).fit(X, target, weights)
    class_weighted = AutoBoostClassifier(random_state=0, class_weight={0: 1, 1: 9}).fit(X, target)
    for fitted in (sample_weighted, class_weighted):
        assert_allclose(fitted.predict_proba(X[:1]), [[0.1, 0.9]], atol=0.03)


def test_zero_weights_equal_dropped_rows():
    weighted = AutoBoostRegressor(random_state=0).fit(X_NUMERIC[:60], Y_CONTINUOUS[:60], np.arange(60) < 40)
    subset_model = AutoBoostRegressor(random_state=0).fit(X_NUMERIC[:40], Y_CONTINUOUS[:40])
    assert_allclose(weighted.predict(X_NUMERIC), subset_model.predict(X_NUMERIC))


def test_candidates_are_evaluated_on_given_validation_rows():
    X_val, y_val = X_NUMERIC[200:277], Y_CONTINUOUS[200:277]
    consistent, negated = (
        AutoBoostRegressor(random_state=0).fit(
            X_NUMERIC[:100], Y_CONTINUOUS[:100], X_val=X_val, y_val=sign * y_val
        )
        for sign in (1, -1)
    )
    assert "77 validation rows" in consistent.summary_
    assert consistent.score(X_NUMERIC[300:], Y_CONTINUOUS[300:]) > 0.8
    assert negated.predict(X_NUMERIC).std() < consistent.predict(X_NUMERIC).std() / 2
    with pytest.raises(ValueError, match="go together"):
        AutoBoostRegressor().fit(X_NUMERIC, Y_CONTINUOUS, X_val=X_val)
