"""Offsets, the gamma and Tweedie losses, and `predict_raw`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.metrics import mean_tweedie_deviance

import stagewise
from stagewise import AdaBoostClassifier, GradientBoostingClassifier, GradientBoostingRegressor

POWERS = {"poisson": 1.0, "tweedie": 1.3, "gamma": 2.0}
UNPENALIZED = {"l2_regularization": 0, "min_child_weight": 0}


def make_claims(loss="poisson", row_count=600):
    """Return X with few distinct values, y, weights with zeros, and the logarithm of an exposure."""
    random = np.random.default_rng(0)
    X, offset = random.integers(0, 8, (row_count, 3)).astype(float), random.normal(1, 0.7, row_count)
    mean = np.exp(0.2 * X[:, 0] - 0.5 * (X[:, 1] > 3) + offset)
    y = random.gamma(3, mean / 3) if loss == "gamma" else random.poisson(mean).astype(float)
    return X, y, random.integers(0, 4, row_count).astype(float), offset


@pytest.mark.parametrize("method", ["newton", "gradient"])
@pytest.mark.parametrize(("loss", "power"), POWERS.items())
def test_first_round_matches_closed_form(loss, power, method):
    X, y, weights, offset = make_claims(loss)
    X = X[:, :1] > 3
    model = GradientBoostingRegressor(loss=loss, power=1.3, method=method, n_estimators=1, **UNPENALIZED)
    model.fit(X, y, weights, offset=offset)

    def sum_moments(scores, rows):
        return (weights * y * np.exp((1 - power) * scores))[rows].sum(), (
            weights * np.exp((2 - power) * scores)
        )[rows].sum()

    scores = offset + np.log(np.divide(*sum_moments(offset, slice(None))))
    for rows in X[:, 0], ~X[:, 0]:
        observed, expected = sum_moments(scores, rows)
        newton_step = (observed - expected) / ((power - 1) * observed + (2 - power) * expected)
        scores[rows] += 0.1 * (newton_step if method == "newton" else np.log(observed / expected))
    assert_allclose(model.predict_raw(X, offset), scores, atol=1e-8)
    deviance = mean_tweedie_deviance(y, np.exp(scores), sample_weight=weights, power=power)
    assert model.history_["loss"][0] == pytest.approx(deviance / 2)


@pytest.mark.parametrize("loss", [*POWERS, "log_loss"])
def test_offset_matches_lightgbm_init_score(loss):
    lightgbm = pytest.importorskip("lightgbm")
    X, y, weights, offset = make_claims(loss)
    options = {"n_estimators": 10, "max_depth": 2, **UNPENALIZED}
    if loss == "log_loss":
        model, y = GradientBoostingClassifier(**options), y > 4
    else:
        model = GradientBoostingRegressor(loss=loss, power=1.3, **options)
    model.fit(X, y, weights + 1, offset=offset)
    start = offset + model.ensemble_.baseline  # given an init_score, LightGBM fits no intercept
    parameters = {"objective": loss.replace("log_loss", "binary"), "max_depth": 2, "min_data_in_leaf": 1}
    parameters |= {
        "tweedie_variance_power": 1.3,
        "poisson_max_delta_step": 1e-9,
        "verbose": -1,
        "num_threads": 1,
    }
    reference = lightgbm.train(parameters, lightgbm.Dataset(X, y, weight=weights + 1, init_score=start), 10)
    assert_allclose(model.predict_raw(X, offset), reference.predict(X, raw_score=True) + start, atol=1e-5)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "huber", "quantile"])
def test_offset_of_residual_loss_equals_shifted_target(loss):
    X, y, weights, offset = make_claims()
    model = GradientBoostingRegressor(loss=loss, n_estimators=5)
    expected = clone(model).fit(X, y - offset, weights).predict(X) + offset
    assert_allclose(model.fit(X, y, weights, offset=offset).predict(X, offset), expected)


@pytest.mark.parametrize("class_count", [2, 3])
def test_classifier_baseline_reproduces_class_frequencies(class_count):
    X, y, weights, offset = make_claims()
    y = np.minimum(y // 4, class_count - 1)
    offset = offset if class_count == 2 else np.outer(offset, [0, 1, 2])
    model = GradientBoostingClassifier(n_estimators=2, learning_rate=1e-12).fit(X, y, weights, offset=offset)
    probabilities = model.predict_proba(X, offset)
    assert_allclose(weights @ probabilities, np.bincount(y.astype(int), weights), rtol=1e-7)
    assert_allclose(np.exp(model.predict_log_proba(X, offset)), probabilities)
    assert_allclose(model.predict_proba(X[:1], offset[:1]), probabilities[:1])
    for name in "predict", "predict_proba", "decision_function", "predict_raw":
        assert_allclose(
            list(getattr(model, f"staged_{name}")(X, offset))[-1], getattr(model, name)(X, offset)
        )
    assert model.score(X, y, offset=offset) == np.mean(model.classes_[probabilities.argmax(axis=1)] == y)


def test_validation_loss_and_warm_start_use_offsets():
    X, y, weights, offset = make_claims()
    validation = {
        "X_val": X[:99],
        "y_val": y[:99],
        "sample_weight_val": weights[:99],
        "offset_val": offset[:99],
    }
    model = GradientBoostingRegressor(loss="poisson", n_estimators=6).fit(X, y, offset=offset, **validation)
    expected = [
        mean_tweedie_deviance(y[:99], predicted, sample_weight=weights[:99], power=1) / 2
        for predicted in model.staged_predict(X[:99], offset[:99])
    ]
    assert_allclose(model.history_["validation_loss"], expected)

    model.set_params(early_stopping=True, random_state=0).fit(X, y, weights, offset=offset)
    assert model.history_["validation_loss"][-1] < 1.2
    warm = clone(model).set_params(n_estimators=3, warm_start=True).fit(X, y, weights, offset=offset)
    warm.set_params(n_estimators=6).fit(X, y, weights, offset=offset)
    assert_allclose(warm.predict(X, offset), model.predict(X, offset))
    with pytest.raises(ValueError, match="warm start needs an offset"):
        warm.fit(X, y)


def test_category_statistics_measure_rate_and_not_exposure():
    random = np.random.default_rng(0)
    codes, (log_exposures, log_rates) = (
        random.integers(0, 400, 6000),
        random.normal(0, [[1.5], [0.5]], (2, 400)),
    )
    X, offset = pd.DataFrame({"region": [f"r{code}" for code in codes]}), log_exposures[codes] + 1
    y = random.poisson(np.exp(offset + log_rates[codes]))
    model = GradientBoostingRegressor(loss="poisson", n_estimators=40).fit(X, y, offset=offset)
    assert np.corrcoef(model.predict_raw(X, 0), log_rates[codes])[0, 1] > 0.85


def test_saved_model_requires_offset(tmp_path):
    X, y, _, offset = make_claims()
    model = GradientBoostingRegressor(loss="tweedie", n_estimators=3).fit(X, y, offset=offset)
    model.save(tmp_path / "model")
    loaded = stagewise.load(tmp_path / "model")
    assert_allclose(loaded.predict(X, offset), model.predict(X, offset=0) * np.exp(offset))
    explanation = stagewise.shap_values(loaded, X, offset=offset)
    assert_allclose(explanation.values.sum(axis=1) + explanation.base_values, model.predict_raw(X, offset))
    for call in (
        lambda: loaded.predict(X),
        lambda: loaded.predict(X[:1]),
        lambda: loaded.staged_predict(X),
        lambda: loaded.score(X, y),
        lambda: stagewise.shap_values(loaded, X),
        lambda: stagewise.analyze(loaded, X, y),
    ):
        with pytest.raises(ValueError, match="fitted with an offset"):
            call()


def test_onnx_model_has_offset_input():
    onnxruntime = pytest.importorskip("onnxruntime")
    X, y, _, offset = make_claims()
    model = GradientBoostingRegressor(loss="tweedie", n_estimators=3).fit(X, y, offset=offset)
    session = onnxruntime.InferenceSession(stagewise.to_onnx(model).SerializeToString())
    predictions = session.run(None, {"X": X, "offset": offset[:, None]})[0]
    assert_allclose(predictions.ravel(), model.predict(X, offset), rtol=1e-6)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (GradientBoostingRegressor(), {"offset": [0, 1]}, r"offset must have shape \(3,\)"),
        (GradientBoostingRegressor(), {"offset": [0, -np.inf, 1]}, "row 1 holds -inf"),
        (GradientBoostingClassifier(), {"offset": [0, 1, 2]}, "one column per class"),
        (GradientBoostingRegressor(), {"offset": 0, "X_val": [[1]], "y_val": [1]}, "offset_val go together"),
        (
            GradientBoostingRegressor(),
            {"sample_weight_val": [1]},
            "sample_weight_val was given without X_val",
        ),
        (GradientBoostingRegressor(loss="gamma"), {}, "needs y above 0"),
        (
            GradientBoostingRegressor(loss="tweedie"),
            {"X_val": [[1]], "y_val": [-1]},
            "needs y_val of 0 or more",
        ),
        (GradientBoostingRegressor(loss="tweedie", power=2), {}, "'power' parameter"),
        (AdaBoostClassifier(), {"offset": [0, 1, 2]}, "AdaBoostClassifier does not support offset"),
        (stagewise.L2BoostRegressor(), {"y": np.eye(3)}, r"MultiOutputRegressor\(L2BoostRegressor"),
    ],
)
def test_invalid_arguments_are_rejected(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": [[0], [1], [2]], "y": [0, 1, 2]} | arguments)


def test_predict_raw_matches_li_hang_example():
    X, y = np.arange(10.0)[:, None], [1, 1, 1, -1, -1, -1, 1, 1, 1, -1]
    model = AdaBoostClassifier(n_estimators=3).fit(X, y)
    assert model.predict_raw([[0]]) == pytest.approx([0.423649 + 0.649641 - 0.752039], abs=1e-5)
    assert next(model.staged_predict_raw([[0]])) == pytest.approx([0.423649], abs=1e-5)


@pytest.mark.parametrize("algorithm", ["SAMME", "SAMME.R", "gentle", "MH"])
def test_posterior_formula_applies_to_predict_raw(algorithm):
    X, y = load_iris(return_X_y=True)
    model = AdaBoostClassifier(algorithm=algorithm, n_estimators=5, probability="posterior").fit(X, y == 1)
    assert_allclose(expit(2 * model.predict_raw(X)), model.predict_proba(X)[:, 1])
    if algorithm in ("gentle", "MH"):
        assert_allclose(clone(model).fit(X, y).predict_raw(X)[:, 1], model.predict_raw(X))


def test_predict_raw_rejects_adaboost_r2():
    X, y, *_ = make_claims()
    with pytest.raises(ValueError, match=r"AdaBoost\.R2"):
        stagewise.AdaBoostRegressor(n_estimators=2).fit(X, y).predict_raw(X)
