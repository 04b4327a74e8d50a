"""Confusion matrices, curves, thresholds and residuals, compared with scikit-learn's metrics."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn import metrics

import stagewise as sw

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(900, 3))
SCORE = X[:, 0] + X[:, 1] + RANDOM.normal(size=900)
WEIGHTS = RANDOM.integers(0, 4, 300).astype(float)
TARGETS = {
    "rare": np.where(SCORE > 3, "fraud", "ok"),
    "multiclass": np.digitize(SCORE, [-1, 0, 1]),
    "multilabel": np.column_stack([SCORE > 0, X[:, 2] + SCORE > 1]).astype(int),
}


def fit_and_analyze(model, y):
    model.fit(X[:600], y[:600])
    return sw.analyze(model, X[:600], y[:600], X[600:], y[600:], sample_weight_test=WEIGHTS)


def analyze_classifier(name, **parameters):
    model = sw.AdaBoostClassifier(n_estimators=10, algorithm="MH", **parameters)
    return fit_and_analyze(model, TARGETS[name]), TARGETS[name][600:]


@pytest.mark.parametrize(
    ("name", "class_weight"), [("rare", "balanced"), ("multiclass", None), ("multilabel", None)]
)
def test_class_metrics_use_test_rows_and_sample_weights(name, class_weight):
    analysis, y = analyze_classifier(name, class_weight=class_weight)
    model, result = analysis.model, analysis.compute_class_metrics()
    compute_matrix = metrics.multilabel_confusion_matrix if y.ndim == 2 else metrics.confusion_matrix
    predicted = model.predict(X[600:])
    assert_allclose(analysis.compute_confusion_matrix(), compute_matrix(y, predicted, sample_weight=WEIGHTS))
    expected = metrics.precision_recall_fscore_support(
        y, predicted, average=None, sample_weight=WEIGHTS, zero_division=np.nan
    )
    assert_allclose([result[key] for key in ("precision", "recall", "f1", "support")], expected)
    indicators = y if y.ndim == 2 else y[:, None] == model.classes_
    for i, pair in enumerate(zip(indicators.T, model.predict_proba(X[600:]).T, strict=True)):
        assert_allclose(result["roc_auc"][i], metrics.roc_auc_score(*pair, sample_weight=WEIGHTS))
        assert_allclose(
            result["average_precision"][i], metrics.average_precision_score(*pair, sample_weight=WEIGHTS)
        )


def test_thresholds_and_curves_follow_rare_first_class():
    analysis, y = analyze_classifier("rare")
    assert analysis.positive_class == "fraud"
    is_fraud, probabilities = y == "fraud", analysis.model.predict_proba(X[600:])[:, 0]
    table = analysis.compute_threshold_metrics()
    for i, threshold in enumerate(table["threshold"]):
        expected = metrics.confusion_matrix(is_fraud, probabilities >= threshold, sample_weight=WEIGHTS)
        counts = [table[key][i] for key in ("false_positives", "false_negatives", "true_positives")]
        assert_allclose(counts, expected.ravel()[1:])
        assert_allclose(analysis.compute_confusion_matrix(threshold), expected[::-1, ::-1])
    precision, recall, _ = metrics.precision_recall_curve(is_fraud, probabilities, sample_weight=WEIGHTS)
    assert table["f1"].max() == pytest.approx(np.max(2 * precision * recall / (precision + recall + 1e-300)))
    assert table["recall"][-1] >= 0.99

    x, heights = analysis.plot_roc(ax=Figure().subplots()).lines[0].get_data()
    expected = metrics.roc_auc_score(is_fraud, probabilities, sample_weight=WEIGHTS)
    assert np.trapezoid(heights, x) == pytest.approx(expected, abs=2e-3)
    x, heights = analysis.plot_precision_recall(ax=Figure().subplots()).lines[0].get_data()
    expected = metrics.average_precision_score(is_fraud, probabilities, sample_weight=WEIGHTS)
    assert np.diff(x) @ heights[1:] == pytest.approx(expected, abs=2e-3)


def test_multiclass_thresholds_give_accuracy_of_accepted_rows():
    analysis, y = analyze_classifier("multiclass")
    is_accepted = analysis.model.predict_proba(X[600:]).max(axis=1) >= 0.4
    table = analysis.compute_threshold_metrics(0.4)
    assert_allclose(table["selected"], np.average(is_accepted, weights=WEIGHTS))
    assert_allclose(table["precision"], analysis.model.score(X[600:], y, WEIGHTS * is_accepted))


def test_residual_metrics_match_scikit_learn():
    analysis = fit_and_analyze(sw.GradientBoostingRegressor(n_estimators=10), SCORE)
    result, y, predicted = analysis.compute_residual_metrics(), SCORE[600:], analysis.model.predict(X[600:])
    scorers = {
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
    }
    for key, scorer in scorers.items():
        assert_allclose(result[key], scorer(y, predicted, sample_weight=WEIGHTS))
    repeated = np.repeat(y - predicted, WEIGHTS.astype(int))
    assert_allclose(result["quantile_95"], np.quantile(repeated, 0.95, method="inverted_cdf"))


def test_offsets_enter_metrics_and_partial_dependence():
    rows, offset = X[:200].round(), X[200:400, 0]
    y = np.random.default_rng(0).poisson(np.exp(offset + rows[:, 0]))
    model = sw.GradientBoostingRegressor(loss="poisson", n_estimators=5).fit(rows, y, offset=offset)
    analysis = sw.analyze(model, rows, y, rows[:50], y[:50], offset=offset, offset_test=offset[:50])
    assert analysis.trained_on_rows
    expected = metrics.root_mean_squared_error(y[:50], model.predict(rows[:50], offset[:50]))
    assert_allclose(
        [analysis.compute_residual_metrics()["rmse"], analysis.rounds["test_error"][-1]], expected
    )
    effect = analysis.compute_partial_dependence(0)
    rows[:, 0] = effect.values[0]
    assert_allclose(effect.average[0], model.predict(rows, offset).mean())


def test_report_omits_curves_if_test_rows_have_one_class():
    y = TARGETS["rare"]
    model = sw.GradientBoostingClassifier(n_estimators=2).fit(X, y)
    page = sw.analyze(model, X, y, X[y == "ok"], y[y == "ok"]).to_html()
    assert "Confusion matrix" in page
    assert "ROC curve" not in page
    assert ">nan" not in page


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a.compute_confusion_matrix(0.5), "needs a model of two classes, but this has 4"),
        (lambda a: a.compute_threshold_metrics([2]), "Each of thresholds must be"),
        (lambda a: a.plot_roc("absent"), "label must be one of model.classes_"),
        (lambda a: a.compute_residual_metrics(), "need a regressor"),
        (lambda a: sw.analyze(a.model, X, a.model.predict(X), sample_weight_test=WEIGHTS), "need X_test"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(analyze_classifier("multiclass")[0])
