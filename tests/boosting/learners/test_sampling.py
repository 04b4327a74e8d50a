"""Weight trimming, resampling and stopping at a target accuracy."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.datasets import make_classification, make_hastie_10_2
from sklearn.linear_model import LinearRegression
from sklearn.metrics import recall_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from stagewise import AdaBoostClassifier, LogitBoostClassifier
from stagewise.boosting.learners.trimming import WeightTrimmer
from stagewise.distributed.communicator import ParallelContext

ALGORITHMS = ["SAMME", "SAMME.R", "gentle", "MH"]
parametrize_trim_by = pytest.mark.parametrize("trim_by", ["weight", "rows"])


def create_booster(algorithm, learner=None, **parameters):
    if algorithm == "logit":
        return LogitBoostClassifier(learner, random_state=0, **parameters)
    return AdaBoostClassifier(learner, algorithm=algorithm, random_state=0, **parameters)


def find_kept_rows(weights, fraction, trim_by):
    """Return which rows are kept: those whose weight, with all lower and equal ones, exceeds ``fraction``."""
    sizes = weights if trim_by == "weight" else 1.0 * (weights > 0)
    return (weights <= weights[:, None]) @ sizes > fraction * sizes.sum() * (1 + 1e-12)


@parametrize_trim_by
@pytest.mark.parametrize("fraction", [0.01, 0.1, 0.5, 0.999])
def test_trimming_drops_lowest_weights_and_keeps_ties_together(trim_by, fraction):
    random = np.random.default_rng(0)
    weight_arrays = [np.ones(10), np.ones(1), np.arange(11.0), np.exp(random.normal(0, 8, 200))]
    for weights in weight_arrays + [1.0 * random.integers(0, 5, 40) for _ in range(20)]:
        trimmer = WeightTrimmer(len(weights), fraction, trim_by == "rows", ParallelContext())
        np.testing.assert_array_equal(
            trimmer.trim(weights), weights * find_kept_rows(weights, fraction, trim_by)
        )


@parametrize_trim_by
def test_trimmed_rows_count_in_error_and_can_be_restored(make_classification_data, trim_by):
    X, y, sample_weight = make_classification_data()
    weights, errors, sampled = sample_weight, [], []
    for _ in range(8):
        sampled.append(rows := find_kept_rows(weights, 0.1, trim_by))
        wrong = DecisionTreeClassifier(max_depth=1).fit(X, y, weights * rows).predict(X) != y
        errors.append(error := np.average(wrong, weights=weights))
        weights = weights * ((1 - error) / error) ** wrong
    assert (~np.array(sampled[:-1]) & sampled[1:]).any()
    model = create_booster("SAMME", n_estimators=8, weight_trimming=0.1, trim_by=trim_by).fit(
        X, y, sample_weight
    )
    np.testing.assert_allclose(model.history_["error"], errors)


@parametrize_trim_by
@pytest.mark.parametrize("learner", [DecisionTreeRegressor(max_depth=1), LinearRegression()])
@pytest.mark.parametrize("algorithm", ["gentle", "logit"])
def test_trimmed_regressors_fit_only_high_weight_rows(make_classification_data, algorithm, learner, trim_by):
    X, y, sample_weight = make_classification_data()
    odds = np.zeros(len(y))
    for _ in range(5):
        signs, p = 2 * y - 1, expit(odds)
        if algorithm == "gentle":
            z, weights = 2 * signs, sample_weight * np.exp(-signs * odds / 2)
        else:
            z, weights = np.clip((y - p) / (p * (1 - p)), -4, 4), sample_weight * p * (1 - p)
        step = learner.fit(X, z, weights * find_kept_rows(weights, 0.2, trim_by)).predict(X)
        increases_error = weights @ (z - step) ** 2 >= weights @ z**2
        odds += learner.fit(X, z, weights).predict(X) if increases_error else step
    model = create_booster(algorithm, learner, n_estimators=5, weight_trimming=0.2, trim_by=trim_by).fit(
        X, y, sample_weight
    )
    np.testing.assert_allclose(model.decision_function(X) * (5 if algorithm == "gentle" else 1), odds)


@parametrize_trim_by
@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "logit"])
def test_strong_trimming_does_not_stop_training(make_classification_data, algorithm, trim_by):
    X, y, _ = make_classification_data(3)
    model = create_booster(algorithm, n_estimators=60, weight_trimming=0.8, trim_by=trim_by).fit(X, y)
    assert len(model) == 60
    assert np.isfinite(model.predict_log_proba(X)).all()


def test_rejected_trimmed_estimator_is_refitted_without_trimming(make_classification_data):
    class TreeWithoutProbabilities(DecisionTreeClassifier):
        predict_proba = property()

    X, y, _ = make_classification_data(3)
    model = create_booster(
        "MH",
        TreeWithoutProbabilities(max_depth=1),
        n_estimators=10,
        weight_trimming=0.6,
        probability="posterior",
    )
    assert (model.fit(X, y).ensemble_.steps > 0).all()


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "logit"])
def test_resampling_supports_learner_without_sample_weight(algorithm):
    X, y = make_classification(600, 4, n_redundant=0, class_sep=1.5, random_state=0)
    learner = KNeighborsRegressor(15) if algorithm == "logit" else KNeighborsClassifier(15)
    with pytest.raises(ValueError, match="resample=True"):
        create_booster(algorithm, learner).fit(X, y)
    model = create_booster(algorithm, learner, n_estimators=3, resample=True).fit(X[:300], y[:300])
    assert [estimator.n_samples_fit_ for estimator in model] == [300] * 3
    assert model.score(X[300:], y[300:]) > 0.85


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_balanced_resampling_improves_minority_recall(algorithm):
    X, y = make_classification(8000, 8, n_informative=4, weights=[0.97], class_sep=0.7, random_state=0)
    baseline, balanced = (
        recall_score(
            y[3000:],
            create_booster(algorithm, resample=resample).fit(X[:3000], y[:3000]).predict(X[3000:]),
            average=None,
        )
        for resample in (False, "balanced")
    )
    assert balanced[1] > baseline[1] + 0.2
    assert balanced.mean() > baseline.mean() + 0.05


def test_balanced_resampling_draws_equal_class_counts(make_classification_data):
    class RecordingClassifier(GaussianNB):
        def fit(self, X, y, sample_weight=None):
            self.counts_, self.rows_ = np.bincount(y).tolist(), frozenset(map(bytes, X))
            return super().fit(X, y, sample_weight)

    X, y, _ = make_classification_data(3)
    rows = (y > 0) | (np.cumsum(y == 0) <= 20)
    model = create_booster("SAMME", RecordingClassifier(), n_estimators=4, resample="balanced").fit(
        X[rows], y[rows]
    )
    assert [estimator.counts_ for estimator in model] == [[20, 20, 20]] * 4
    assert [len(sampled) for sampled in {estimator.rows_ for estimator in model}] == [60] * 4


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "logit"])
def test_training_stops_when_target_accuracy_is_reached(algorithm, weighted):
    X, y = make_hastie_10_2(400, random_state=0)
    weights = np.random.default_rng(0).uniform(0.5, 2, 400) if weighted else None
    scores = np.array(
        list(create_booster(algorithm, n_estimators=100).fit(X, y, weights).staged_score(X, y, weights))
    )
    for target in (0.9, scores[:10].max()):
        model = create_booster(algorithm, n_estimators=100, target_accuracy=target).fit(X, y, weights)
        np.testing.assert_allclose(
            model.history_["train_accuracy"], scores[: np.argmax(scores >= target) + 1]
        )
        assert "target_accuracy" in model.stop_reason_


def test_trimming_preserves_test_accuracy():
    X = np.random.default_rng(0).normal(size=(12_000, 12))
    y = (X[:, :10] ** 2).sum(axis=1) > 9.34
    model = AdaBoostClassifier(algorithm="gentle", n_estimators=400, probability="posterior")
    untrimmed, trimmed = (
        model.set_params(weight_trimming=fraction).fit(X[:8000], y[:8000]).score(X[8000:], y[8000:])
        for fraction in (0.0, 0.2)
    )
    assert trimmed > untrimmed - 0.01
