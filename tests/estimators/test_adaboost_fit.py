"""AdaBoost's sample weights, stopping conditions, warm start and truncation."""

import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils import compute_sample_weight

from stagewise import AdaBoostClassifier, AdaBoostRegressor, Tree

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=["binary", "multiclass", "regression"])
def model_and_data(request, make_classification_data, make_regression_data):
    """Return an unfitted model whose trees sample features, and its X, y and weights."""
    tree = Tree(3, max_features=4)
    if request.param == "regression":
        return AdaBoostRegressor(tree, n_estimators=12, random_state=0), *make_regression_data()
    data = make_classification_data(2 if request.param == "binary" else 3)
    return AdaBoostClassifier(tree, n_estimators=12, random_state=0), *data


def predict_outputs(model, X):
    return model.predict_proba(X) if is_classifier(model) else model.predict(X)


def assert_same_model(actual, expected, X):
    assert actual.history_.keys() == expected.history_.keys()
    for name, values in actual.history_.items():
        assert_allclose(values, expected.history_[name], rtol=1e-9)
    assert_allclose(predict_outputs(actual, X), predict_outputs(expected, X), rtol=1e-6)
    assert actual.stop_reason_ == expected.stop_reason_


class TestWeights:
    @pytest.mark.parametrize("class_weight", ["balanced", {0: 3.0, 2: 0.5}])
    def test_class_weight_equals_sample_weight(self, make_classification_data, class_weight):
        X, y, _ = make_classification_data(3)
        y[:100] = 1
        model = AdaBoostClassifier(class_weight=class_weight).fit(X, y)
        assert_same_model(model, AdaBoostClassifier().fit(X, y, compute_sample_weight(class_weight, y)), X)

    def test_class_weight_multiplies_sample_weight(self, make_classification_data):
        X, y, weights = make_classification_data()
        model = AdaBoostClassifier(class_weight={"yes": 4}).fit(X, np.where(y, "yes", "no"), weights)
        assert_same_model(model, AdaBoostClassifier().fit(X, y, weights * np.where(y, 4, 1)), X)

    def test_class_weight_accepts_class_absent_from_validation_rows(self, make_classification_data):
        X, y, _ = make_classification_data(3)
        X_val, y_val = X[y < 2], y[y < 2]
        model = AdaBoostClassifier(n_estimators=3, class_weight={1: 2, 2: 3}).fit(X, y, None, X_val, y_val)
        error = np.average(model.predict(X_val) != y_val, weights=y_val + 1)
        assert model.history_["validation_error"][-1] == pytest.approx(error)

    def test_zero_class_weight_excludes_validation_rows(self, make_classification_data):
        X, y, _ = make_classification_data(3)
        model = AdaBoostClassifier(n_estimators=3, class_weight={2: 0}).fit(X, y, None, X, y)
        assert model.history_["validation_error"][-1] == pytest.approx(1 - model.score(X[y < 2], y[y < 2]))

    @pytest.mark.parametrize("tree", [None, Tree(3)])
    def test_min_weight_fraction_leaf_is_set_on_learner_clone(self, make_classification_data, tree):
        X, y, _ = make_classification_data()
        model = AdaBoostClassifier(tree, n_estimators=5, min_weight_fraction_leaf=0.3).fit(X, y)
        assert min(learner.tree_.weighted_n_node_samples.min() for learner in model) >= 0.3 - 1e-9
        assert tree is None or tree.min_weight_fraction_leaf == 0

    def test_class_weight_rejects_unknown_class(self, make_classification_data):
        with pytest.raises(ValueError, match="class_weight"):
            AdaBoostClassifier(class_weight={7: 2}).fit(*make_classification_data())

    def test_zero_weight_class_equals_dropped_class(self, make_classification_data):
        X, y, weights = make_classification_data(3)
        model = AdaBoostClassifier(random_state=0).fit(X, y, weights * (y != 1))
        assert model.classes_.tolist() == [0, 2]
        assert_same_model(model, clone(model).fit(X[y != 1], y[y != 1], weights[y != 1]), X)

    @pytest.mark.parametrize("scale", [2.0**-1000, 2.0**-20, 2.0**1000])
    def test_model_does_not_depend_on_weight_scale(self, model_and_data, scale):
        model, X, y, weights = model_and_data
        assert_same_model(clone(model).fit(X, y, weights * scale), model.fit(X, y, weights), X)

    def test_extreme_and_zero_weights_give_finite_results_without_warning(self, make_classification_data):
        X, y, _ = make_classification_data(3)
        weights = 10 ** np.random.default_rng(0).uniform(-300, 300, len(y)) * (np.arange(len(y)) % 4 > 0)
        assert np.isfinite(AdaBoostClassifier().fit(X, y, weights).predict_log_proba(X)).all()

    def test_fit_does_not_modify_arguments(self, model_and_data):
        model, *data = model_and_data
        copies = [array.copy() for array in data]
        model.fit(*data)
        for array, copy in zip(data, copies, strict=True):
            assert_array_equal(array, copy)

    @pytest.mark.parametrize("invalid_weight", [-1.0, np.nan, np.inf])
    def test_invalid_sample_weight_is_rejected(self, model_and_data, invalid_weight):
        model, X, y, weights = model_and_data
        weights[3] = invalid_weight
        with pytest.raises(ValueError, match="sample_weight"):
            model.fit(X, y, weights)


class TestStopping:
    def test_complete_fit_records_stop_reason_and_history(self, model_and_data):
        model, X, y, _ = model_and_data
        model.fit(X, y)
        assert model.stop_reason_ == "all 12 rounds were run"
        assert model.history_["round"].tolist() == list(range(1, 13))
        assert_array_equal(model.history_["error"], model.estimator_errors_)
        assert_array_equal(model.history_["vote"], model.estimator_weights_)

    @pytest.mark.parametrize(
        ("estimator_class", "target_values"),
        [
            (AdaBoostClassifier, [0, 1]),
            (AdaBoostRegressor, [0, 5]),
            (AdaBoostRegressor, [0.1, 0.7]),
            (AdaBoostRegressor, [0.3, 0.3]),
        ],
    )
    def test_perfect_learner_gets_weight_one_and_stops_fit(self, estimator_class, target_values):
        X, y = np.repeat([[0.0], [1.0]], 50, axis=0), np.repeat(target_values, 50)
        model = estimator_class(n_estimators=3, random_state=0).fit(X, y)
        assert model.estimator_weights_.tolist() == [1, 0, 0]
        assert model.estimator_errors_.tolist() == [0, 1, 1]
        assert "perfectly" in model.stop_reason_
        assert_allclose(model.predict(X), y)

    @pytest.mark.parametrize("n_copies", [50, 333, 20_000])
    def test_perfect_regressor_is_detected_despite_rounding(self, n_copies):
        X = np.repeat(np.arange(4), n_copies)[:, None]
        model = AdaBoostRegressor(random_state=0).fit(X, np.repeat([0.1, 0.7, 1 / 3, 123.456], n_copies))
        assert model.history_["error"].tolist() == [0]

    def test_first_learner_at_chance_level_raises(self):
        with pytest.raises(ValueError, match="worse than random"):
            AdaBoostClassifier().fit(np.zeros((6, 1)), [0, 1, 2] * 2)

    def test_later_learner_at_chance_level_is_dropped_with_warning(self):
        model = AdaBoostClassifier(DummyClassifier(strategy="constant", constant=0))
        with pytest.warns(ConvergenceWarning, match="after 1 of 50 rounds.*random"):
            model.fit(np.zeros((4, 1)), [0, 0, 0, 1])
        assert len(model.estimators_) == 1
        assert "random" in model.stop_reason_

    def test_r2_keeps_failed_first_learner_and_warns(self):
        X, y = np.zeros((200, 1)), np.tile([-1.0, 1.0], 100)
        with pytest.warns(ConvergenceWarning, match="less than 0.5"):
            model = AdaBoostRegressor(random_state=0).fit(X, y)
        assert_array_equal(model.predict(X), model[0].predict(X))
        assert model.feature_importances_.tolist() == [0]

    @pytest.mark.parametrize("learning_rate", [1e-300, 5.0, 30.0, 1e4, 1e50])
    def test_extreme_learning_rate_gives_finite_results(self, model_and_data, learning_rate):
        warnings.simplefilter("ignore", ConvergenceWarning)
        model, X, y, _ = model_and_data
        model.set_params(learning_rate=learning_rate, n_estimators=40).fit(X, y)
        for array in (predict_outputs(model, X), model.estimator_weights_, model.feature_importances_):
            assert np.isfinite(array).all()

    def test_staged_methods_support_single_class(self):
        X = np.arange(8.0)[:, None]
        model = AdaBoostClassifier().fit(X, ["only"] * 8)
        assert [labels.tolist() for labels in model.staged_predict(X)] == [["only"] * 8]
        assert_array_equal(list(model.staged_predict_proba(X)), np.ones((1, 8, 1)))
        assert_array_equal(list(model.staged_decision_function(X)), np.zeros((1, 8, 1)))

    def test_progress_is_shown_only_if_verbose(self, model_and_data, capsys):
        model, X, y, _ = model_and_data
        model.fit(X, y)
        assert tuple(capsys.readouterr()) == ("", "")
        model.set_params(verbose=1).fit(X, y)
        stdout, stderr = capsys.readouterr()
        assert not stdout
        assert "12/12" in stderr


class TestEarlyStopping:
    def test_validation_rows_are_scored_without_changing_model(self, model_and_data):
        model, X, y, _ = model_and_data
        reference = clone(model).fit(X[:300], y[:300])
        model.fit(X[:300], y[:300], X_val=X[300:], y_val=y[300:])
        assert_array_equal(model.estimator_weights_, reference.estimator_weights_)
        stages = np.array(list(reference.staged_predict(X[300:])))
        if is_classifier(model):
            assert_allclose(model.history_["validation_error"], (stages != y[300:]).mean(axis=1))
        else:
            assert_allclose(model.history_["validation_loss"], ((stages - y[300:]) ** 2).mean(axis=1))

    @pytest.mark.parametrize("n_iter_no_change", [1, 4])
    def test_best_round_is_kept_after_n_iter_no_change(self, model_and_data, n_iter_no_change):
        model, X, y, _ = model_and_data
        data = X[:300], y[:300], None, X[300:], y[300:]
        full = clone(model).set_params(n_estimators=80).fit(*data)
        losses = full.history_["validation_loss"]
        best = next(k for k in range(1, 80) if losses[: k + n_iter_no_change].argmin() == k - 1)
        model.set_params(n_estimators=80, early_stopping=True, n_iter_no_change=n_iter_no_change).fit(*data)
        assert len(model) == best
        assert model.stop_reason_.startswith("early stopping")
        assert_array_equal(model.history_["validation_loss"], losses[:best])
        assert_array_equal(model.predict(X), list(full.staged_predict(X))[best - 1])

    def test_validation_fraction_is_held_out(self, model_and_data):
        model, X, y, weights = model_and_data
        model.set_params(early_stopping=True, validation_fraction=0.25).fit(X, y, weights)
        assert model[0].tree_.n_node_samples[0] == 300

    def test_too_few_rows_for_holdout_are_rejected(self):
        with pytest.raises(ValueError, match="X_val and y_val"):
            AdaBoostClassifier(early_stopping=True).fit([[0], [1]], [0, 1])

    def test_x_val_without_y_val_is_rejected(self, model_and_data):
        model, X, y, _ = model_and_data
        with pytest.raises(ValueError, match="go together"):
            model.fit(X, y, X_val=X)

    def test_unknown_validation_label_is_rejected(self, make_classification_data):
        X, y, _ = make_classification_data()
        with pytest.raises(ValueError, match="y_val holds the label 2,"):
            AdaBoostClassifier().fit(X, y, X_val=X, y_val=y + 1)


class TestWarmStart:
    @pytest.mark.parametrize("early_stopping", [False, True])
    def test_warm_start_after_pickle_equals_single_fit(self, model_and_data, early_stopping):
        model, X, y, weights = model_and_data
        model.set_params(early_stopping=early_stopping)
        warm = clone(model).set_params(n_estimators=5, warm_start=True).fit(X, y, weights)
        assert len(warm.estimators_) <= 5
        warm = pickle.loads(pickle.dumps(warm)).set_params(n_estimators=12).fit(X, y, weights)
        assert_same_model(warm, model.fit(X, y, weights), X)
        assert len(warm.estimators_) == len(model)

    @pytest.mark.parametrize(
        "model",
        [
            AdaBoostClassifier(),
            AdaBoostClassifier(LogisticRegression()),
            AdaBoostRegressor(),
            AdaBoostRegressor(DummyRegressor()),
            AdaBoostRegressor(Ridge()),
        ],
        ids=str,
    )
    def test_terminated_fit_adds_no_rounds(self, model):
        warnings.simplefilter("ignore", ConvergenceWarning)
        X, y = np.repeat([[0.0], [1.0]], 20, axis=0), np.repeat([0, 1], 20)
        cold = clone(model).set_params(random_state=0).fit(X, y)
        warm = clone(cold).set_params(warm_start=True).fit(X, y).fit(X, y)
        assert len(cold) < 50
        assert_same_model(warm, cold, X)

    def test_perfect_fit_continues_on_misclassified_rows(self, make_classification_data):
        X, y, _ = make_classification_data()
        model = AdaBoostClassifier(n_estimators=5, warm_start=True).fit(X, (X[:, 0] > 0).astype(int))
        assert len(model) == 1
        assert len(model.fit(X, y)) == 5

    def test_existing_rounds_are_kept_on_new_rows(self, model_and_data):
        model, X, y, _ = model_and_data
        before = model.set_params(warm_start=True).fit(X[:200], y[:200]).predict(X)
        model.set_params(n_estimators=15).fit(X[200:], y[200:])
        assert len(model) > 12
        assert_array_equal(model.truncated(12).predict(X), before)

    def test_early_stopping_keeps_warm_start_rounds(self, model_and_data):
        model, X, y, _ = model_and_data
        votes = model.set_params(warm_start=True).fit(X[:300], y[:300]).estimator_weights_
        model.set_params(n_estimators=20, early_stopping=True, n_iter_no_change=2)
        model.fit(X[:300], y[:300], X_val=X[300:], y_val=y[:299:-1])
        assert_array_equal(model.estimator_weights_[:12], votes)

    def test_rejected_warm_start_leaves_model_unchanged(self, make_classification_data):
        X, y, _ = make_classification_data()
        model = AdaBoostClassifier(n_estimators=5, warm_start=True).fit(X, y)
        before = model.predict_proba(X)
        with pytest.raises(ValueError, match="same classes"):
            model.fit(X, y + 1)
        with pytest.raises(ValueError, match="features"):
            model.fit(X[:, 1:], y)
        with pytest.raises(ValueError, match=r"truncated\(3\)"):
            model.set_params(n_estimators=3).fit(X, y)
        assert_array_equal(model.predict_proba(X), before)


class TestFittedModel:
    def test_truncated_equals_shorter_fit(self, model_and_data):
        model, X, y, _ = model_and_data
        assert len(model.fit(X, y).estimators_) == 12
        truncated, refitted = model.truncated(5), clone(model).set_params(n_estimators=5).fit(X, y)
        stages = model.staged_predict_proba(X) if is_classifier(model) else model.staged_predict(X)
        assert_allclose(predict_outputs(truncated, X), list(stages)[4])
        assert_array_equal(truncated.predict(X), refitted.predict(X))
        assert_array_equal(truncated.estimator_weights_, refitted.estimator_weights_)
        assert_array_equal(truncated.feature_importances_, refitted.feature_importances_)
        assert (len(truncated.estimators_), len(model.estimators_), model.n_estimators) == (5, 12, 12)

    @pytest.mark.parametrize("n_rounds", [0, 13, 2.0, True])
    def test_truncated_rejects_invalid_round_count(self, make_classification_data, n_rounds):
        with pytest.raises(ValueError, match="from 1 to 12"):
            AdaBoostClassifier(n_estimators=12).fit(*make_classification_data()).truncated(n_rounds)

    def test_pickle_preserves_predictions_and_size_is_stable(self, model_and_data):
        model, X, y, _ = model_and_data
        saved = pickle.dumps(model.fit(X, y))
        assert_array_equal(predict_outputs(pickle.loads(saved), X), predict_outputs(model, X))
        assert_array_equal(pickle.loads(pickle.dumps(model[0])).predict(X), model[0].predict(X))
        assert len(pickle.dumps(model)) < 1.05 * len(saved)

    def test_refit_replaces_exported_learners(self, model_and_data):
        model, X, y, _ = model_and_data
        assert model.fit(X, y)[0].n_features_in_ == 6
        assert model.fit(X[:, :5], y)[0].n_features_in_ == 5

    def test_probability_does_not_affect_decision_function_or_labels(self, make_classification_data):
        X, y, _ = make_classification_data(3)
        models = [
            AdaBoostClassifier(
                Tree(6, max_features=3), n_estimators=8, probability=probability, random_state=0
            ).fit(X, y)
            for probability in ("calibrated", "posterior", "sklearn")
        ]
        for model in models:
            assert_array_equal(model.decision_function(X), models[0].decision_function(X))
            assert_array_equal(model.predict_proba(X).argmax(axis=1), models[0].predict(X))


@pytest.mark.parametrize(
    ("estimator_class", "name", "value"),
    [
        (AdaBoostClassifier, "n_estimators", 0),
        (AdaBoostClassifier, "learning_rate", np.nan),
        (AdaBoostClassifier, "algorithm", "M1"),
        (AdaBoostClassifier, "probability", True),
        (AdaBoostClassifier, "class_weight", "even"),
        (AdaBoostRegressor, "loss", "huber"),
        (AdaBoostRegressor, "n_jobs", 0),
        (AdaBoostRegressor, "validation_fraction", 1.0),
        (AdaBoostRegressor, "random_state", "seed"),
    ],
)
def test_invalid_parameter_error_includes_name_and_value(
    make_classification_data, estimator_class, name, value
):
    with pytest.raises(
        ValueError, match=f"'{name}' parameter of {estimator_class.__name__} must be .* Got {value!r}"
    ):
        estimator_class(**{name: value}).fit(*make_classification_data())


@pytest.mark.parametrize("labels", [[3, 5, 4], ["a", "ccc", "b"], [0.0, 2.0, -1.0]])
def test_singleton_class_is_found_in_large_target(labels):
    class_indices = np.arange(120_000) // 60_000
    class_indices[1] = 2
    X, y = class_indices[:, None], np.array(labels)[class_indices]
    model = AdaBoostClassifier(Tree(2), n_estimators=1).fit(X, y)
    assert model.classes_.tolist() == sorted(labels)
    np.testing.assert_array_equal(model.predict(X), y)
