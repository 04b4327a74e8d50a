"""Real and Gentle AdaBoost and AdaBoost.MH, compared with reference implementations of their papers."""

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import minimize_scalar
from scipy.special import expit, softmax
from sklearn.datasets import make_classification, make_hastie_10_2, make_multilabel_classification
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from stagewise import AdaBoostClassifier, Tree

N_ROUNDS = 6
STUMP = DecisionTreeClassifier(max_depth=1, min_samples_leaf=40)
parametrize_classes_and_rate = pytest.mark.parametrize(
    ("n_classes", "learning_rate"), [(2, 1.0), (2, 0.3), (4, 1.0), (4, 0.5)]
)


def fit_adaboost(X, y, weights, learner, algorithm, learning_rate=1.0):
    parameters = {"algorithm": algorithm, "learning_rate": learning_rate, "probability": "posterior"}
    return AdaBoostClassifier(learner, n_estimators=N_ROUNDS, **parameters).fit(X, y, weights)


def boost_exponential_loss(indicators, sample_weight, learning_rate, fit_learner):
    """Return F for each column of ``indicators``. ``fit_learner(signs, weights)`` returns a round's f."""
    signs, scores = np.where(indicators, 1.0, -1.0), np.zeros(indicators.shape)
    for _ in range(N_ROUNDS):
        for k in range(indicators.shape[1]):
            weights = sample_weight * np.exp(-signs[:, k] * scores[:, k])
            scores[:, k] += learning_rate * fit_learner(signs[:, k], weights / weights.sum())
    return scores


def assert_posterior(model, X, y, weights, learning_rate, fit_learner):
    is_binary = y.max() == 1
    scores = boost_exponential_loss(
        y[:, None] == (1 if is_binary else np.unique(y)), weights, learning_rate, fit_learner
    )
    fractions = expit(2 * np.hstack([-scores, scores] if is_binary else scores.T[:, :, None]))
    assert len(model) == N_ROUNDS
    np.testing.assert_allclose(
        model.predict_proba(X), fractions / fractions.sum(axis=1, keepdims=True), atol=1e-9
    )
    np.testing.assert_array_equal(model.predict(X), fractions.argmax(axis=1))


def create_smoothed_stump(X):
    def fit_learner(signs, weights):
        leaves = STUMP.fit(X, signs, weights).apply(X)
        positive, negative = (np.bincount(leaves, weights * (signs == sign)) + 1e-4 for sign in (1, -1))
        return np.log(positive / negative)[leaves] / 2

    return fit_learner


@parametrize_classes_and_rate
@pytest.mark.parametrize(
    "learner",
    [STUMP, GaussianNB(), LogisticRegression(solver="newton-cholesky", tol=1e-10)],
    ids=["stump", "bayes", "linear"],
)
def test_real_adaboost_matches_samme_r_reference(make_classification_data, learner, n_classes, learning_rate):
    X, y, sample_weight = make_classification_data(n_classes)
    k, weights, total = n_classes, sample_weight, 0
    coded = np.where(y[:, None] == np.arange(k), 1, -1 / (k - 1))
    for _ in range(N_ROUNDS):
        logs = np.log(learner.fit(X, y, weights).predict_proba(X).clip(np.finfo(float).eps))
        total += learning_rate * (k - 1) * (logs - logs.mean(axis=1, keepdims=True))
        weights = weights * np.exp(-learning_rate * (k - 1) / k * (coded * logs).sum(axis=1))
        weights *= sample_weight.sum() / weights.sum()
    model = fit_adaboost(X, y, sample_weight, learner, "SAMME.R", learning_rate)
    np.testing.assert_allclose(model.predict_proba(X), softmax(total / (k - 1), axis=1), atol=1e-7)
    mean = (total[:, 1] - total[:, 0] if k == 2 else total) / (learning_rate * N_ROUNDS)
    np.testing.assert_allclose(model.decision_function(X), mean, atol=1e-6)


@parametrize_classes_and_rate
@pytest.mark.parametrize("kind", ["gini", "squared_error", "linear"])
def test_gentle_fits_signs_by_least_squares(make_classification_data, kind, n_classes, learning_rate):
    X, y, weights = make_classification_data(n_classes)
    regressor = LinearRegression() if kind == "linear" else DecisionTreeRegressor(max_depth=1)
    model = fit_adaboost(
        X, y, weights, regressor if kind == "linear" else Tree(criterion=kind), "gentle", learning_rate
    )
    assert_posterior(
        model, X, y, weights, learning_rate, lambda signs, w: regressor.fit(X, signs, w).predict(X)
    )


@parametrize_classes_and_rate
def test_mh_gives_leaves_smoothed_log_odds(make_classification_data, n_classes, learning_rate):
    X, y, weights = make_classification_data(n_classes)
    assert_posterior(
        fit_adaboost(X, y, weights, STUMP, "MH", learning_rate),
        X,
        y,
        weights,
        learning_rate,
        create_smoothed_stump(X),
    )


def test_mh_uses_discrete_votes_without_probabilities(make_classification_data):
    X, y, weights = make_classification_data(3)

    def fit_learner(signs, fractions):
        predictions = RidgeClassifier().fit(X, signs, fractions * weights.sum()).predict(X)
        error = min(fractions @ (predictions != signs), 0.5)
        return predictions * np.log((1 - error) / error) / 2

    assert_posterior(
        fit_adaboost(X, y, weights, RidgeClassifier(), "MH", 0.5), X, y, weights, 0.5, fit_learner
    )


def test_mh_bounds_log_odds_of_extreme_probabilities():
    X, y = np.array([[0.0], [0.1], [9.0], [9.1]]), [0, 0, 1, 1]
    model = fit_adaboost(X, y, None, GaussianNB(), "MH")
    np.testing.assert_allclose(model.decision_function(X), np.log(1e4) * np.array([-1, -1, 1, 1]))


@pytest.mark.parametrize("algorithm", ["SAMME.R", "gentle", "MH"])
def test_normalisers_multiply_to_the_exponential_loss(make_classification_data, algorithm):
    X, y, weights = make_classification_data(n_rows=9000)
    model = fit_adaboost(X, y, weights, None, algorithm)
    fractions = model.predict_proba(X)[np.arange(len(y)), y]
    loss = np.average(np.sqrt((1 - fractions) / fractions), weights=weights)
    assert model.history_["z"].prod() == pytest.approx(loss)


@pytest.mark.parametrize("algorithm", ["SAMME.R", "gentle"])
def test_stumps_reach_the_published_error_on_hastie(algorithm):
    X, y = make_hastie_10_2(12_000, random_state=1)
    model = AdaBoostClassifier(n_estimators=400, algorithm=algorithm).fit(X[:2000], y[:2000])
    assert 1 - model.score(X[2000:], y[2000:]) <= 0.065


def make_multilabel_data(n_labels=4, n_rows=400):
    X, y = make_multilabel_classification(
        n_rows, n_classes=n_labels, n_labels=max(n_labels // 3, 1), random_state=0
    )
    return X, y, np.random.default_rng(0).uniform(0.5, 2, n_rows)


@pytest.mark.parametrize("n_labels", [2, 4])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, np.ndarray.tolist, lambda y: y > 0])
def test_multilabel_boosts_each_label_independently(convert, n_labels):
    X, y, weights = make_multilabel_data(n_labels)
    scores = boost_exponential_loss(y, weights, 1.0, create_smoothed_stump(X))
    model = fit_adaboost(X, convert(y), weights, STUMP, "MH")
    np.testing.assert_allclose(model.predict_proba(X), expit(2 * scores))
    np.testing.assert_allclose(model.predict_log_proba(X), np.log(expit(2 * scores)))
    np.testing.assert_array_equal(model.predict(X), scores > 0)
    np.testing.assert_array_equal(model.decision_function(X) > 0, scores > 0)
    assert model.score(X, convert(y)) == pytest.approx(((scores > 0) == y).all(axis=1).mean())
    assert [stage.shape for stage in model.staged_predict_proba(X[:1])] == [(1, n_labels)] * N_ROUNDS
    assert np.shape(np.array(model.estimators_, object)) == (N_ROUNDS, n_labels)


def test_multilabel_validation_error_is_subset_error():
    X, y, _ = make_multilabel_data()
    model = AdaBoostClassifier(algorithm="MH", n_estimators=8)
    model.fit(X[:300], y[:300], X_val=X[300:], y_val=sparse.csr_array(y[300:]))
    errors = [(labels != y[300:]).any(axis=1).mean() for labels in model.staged_predict(X[300:])]
    np.testing.assert_allclose(model.history_["validation_error"], errors)
    model.set_params(early_stopping=True, n_estimators=500, random_state=0).fit(X, y)
    assert model.stop_reason_.startswith("early stopping")


@pytest.mark.parametrize("learner", [None, GaussianNB(), RidgeClassifier()])
def test_constant_labels_are_predicted(learner):
    X, y, _ = make_multilabel_data()
    y[:, 0], y[:, 1] = 0, 1
    model = AdaBoostClassifier(learner, algorithm="MH", n_estimators=3).fit(X, y)
    assert len(model) == 3
    np.testing.assert_array_equal(model.predict(X)[:, :2], y[:, :2])


def test_invalid_multilabel_input_is_rejected():
    X, y, _ = make_multilabel_data(3)
    model = AdaBoostClassifier(algorithm="MH", n_estimators=2, warm_start=True).fit(X, y)
    for call, message in [
        (lambda: AdaBoostClassifier().fit(X, y), 'algorithm="MH"'),
        (
            lambda: AdaBoostClassifier(algorithm="MH", class_weight="balanced").fit(X, y),
            "one class a row",
        ),
        (lambda: model.fit(X, 2 * y), "only 0 and 1"),
        (lambda: model.fit(X, y, X_val=X, y_val=y[:, :2]), "y_val has shape"),
        (lambda: model.fit(X, y.argmax(axis=1)), "same number of columns"),
        (lambda: model.set_params(estimator=RidgeClassifier()).fit(X, y), "same kind of weak learner"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def assert_calibrated(loss, prior_loss):
    """Assert that ``loss``, a function of a factor on the logits, is nearly minimal at 1."""
    best = minimize_scalar(lambda power: loss(np.exp(power)), bounds=(-6, 6), method="bounded").fun
    assert loss(1.0) < prior_loss
    assert loss(1.0) <= 1.1 * best


@pytest.mark.parametrize("algorithm", ["SAMME.R", "gentle", "MH"])
@pytest.mark.parametrize(("n_classes", "depth"), [(2, 1), (2, 5), (4, 1), (4, 5)])
def test_probabilities_are_near_the_best_temperature(algorithm, n_classes, depth):
    X, y = make_classification(5000, 10, n_informative=6, n_classes=n_classes, flip_y=0.1, random_state=0)
    model = AdaBoostClassifier(Tree(depth), algorithm=algorithm, random_state=0).fit(X[:2000], y[:2000])
    logs, true_class = model.predict_log_proba(X[2000:]), (np.arange(3000), y[2000:])
    assert_calibrated(
        lambda factor: -np.log(softmax(factor * logs, axis=1)[true_class]).mean(), np.log(n_classes)
    )


@pytest.mark.parametrize(("n_labels", "depth"), [(4, 1), (4, 5), (30, 5)])
def test_multilabel_probabilities_are_near_the_best_temperature(n_labels, depth):
    random = np.random.default_rng(0)
    X = random.normal(size=(2000, 30))
    y = X[:, :n_labels] + random.normal(size=(2000, n_labels)) > 0
    model = AdaBoostClassifier(Tree(depth), algorithm="MH", n_estimators=16).fit(X[:600], y[:600])
    logs = model.predict_log_proba(X[600:])
    margins = (logs - np.log(-np.expm1(logs))) * np.where(y[600:], 1, -1)
    assert_calibrated(lambda factor: np.logaddexp(0, -factor * margins).mean(), np.log(2))
