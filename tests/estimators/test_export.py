"""Exported models, run by onnxruntime, predict as the original estimators do."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.naive_bayes import GaussianNB

from stagewise import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    AutoBoostRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    L2BoostRegressor,
    Linear,
    LogitBoostClassifier,
    Tree,
)
from stagewise.data.derived import TextScore
from stagewise.estimators.export import to_onnx
from stagewise.estimators.tasks import Classifier
from stagewise.model.ensemble import Ensemble

LEARNERS = {"tree": Tree(max_depth=3), "linear": Linear(), "both": [Tree(), Linear()]}


def run_onnx(model, X):
    """Run the exported model on X, building its inputs from its metadata alone."""
    exported = to_onnx(model)
    onnx.checker.check_model(exported, full_check=True)
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    frame, feed = pd.DataFrame(X), {}
    if metadata["numeric_columns"]:
        feed["X"] = frame[metadata["numeric_columns"]].to_numpy(np.float64)
    if metadata["categorical_columns"]:
        feed["categories"] = frame[metadata["categorical_columns"]].astype(object).fillna("").to_numpy()
    return session.run(None, feed)


def assert_same_outputs(model, X):
    outputs = run_onnx(model, X)
    expected = [model.predict(X)]
    if is_classifier(model):
        assert_array_equal(outputs.pop(0), expected[0])
        expected = [model.predict_proba(X), model.decision_function(X)]
    for actual, reference in zip(outputs, expected, strict=True):
        assert actual.shape == reference.shape
        assert_allclose(actual, reference, rtol=0, atol=1e-9, equal_nan=False)


def make_dataset(n_rows=300, seed=0, n_towns=12):
    """Return numeric, timestamp and categorical features with missing values, and a target that uses all."""
    rng = np.random.default_rng(seed)
    size, seconds = rng.normal(size=(2, n_rows))
    town, colour = rng.integers(n_towns, size=n_rows), rng.integers(3, size=n_rows)
    is_missing = rng.random((4, n_rows)) < 0.1
    X = pd.DataFrame(
        {
            "town": np.where(is_missing[0], None, [f"镇{number}" for number in town]),
            "size": np.where(is_missing[1], np.nan, size),
            "colour": np.where(is_missing[2], None, np.array(["red", "green", "blue"])[colour]),
            "time": np.where(is_missing[3], np.nan, 1.7e9 + 10 * seconds),
        }
    )
    return X, size + seconds + 2 * np.sin(town) + colour + 3 * is_missing[1] + rng.normal(size=n_rows)


def make_labels(y, n_classes):
    return np.digitize(y, np.quantile(y, np.arange(1, n_classes) / n_classes))


X_TEST = make_dataset(seed=1, n_towns=15)[0]  # three of its towns are unseen


@pytest.mark.parametrize("n_classes", [1, 2, 4])
@pytest.mark.parametrize("probability", ["calibrated", "posterior", "sklearn"])
@pytest.mark.parametrize("algorithm", ["SAMME", "SAMME.R", "gentle", "MH"])
def test_adaboost_outputs_match(algorithm, probability, n_classes):
    X, y = make_dataset()
    model = AdaBoostClassifier(Tree(max_depth=2), n_estimators=12, algorithm=algorithm, random_state=0)
    assert_same_outputs(model.set_params(probability=probability).fit(X, make_labels(y, n_classes)), X_TEST)


@pytest.mark.parametrize("n_labels", [2, 3])
@pytest.mark.parametrize("probability", ["calibrated", "posterior", "sklearn"])
def test_multilabel_outputs_match(probability, n_labels):
    X, y = make_dataset()
    labels = np.column_stack([y > 1, X["size"] > 0, y < 0])[:, :n_labels].astype(int)
    assert_same_outputs(AdaBoostClassifier(algorithm="MH", probability=probability).fit(X, labels), X_TEST)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize(
    "model",
    [LogitBoostClassifier(), GradientBoostingClassifier(), AdaBoostClassifier(algorithm="gentle")],
    ids=repr,
)
def test_classifier_outputs_match_for_tree_and_linear_learners(model, learner, n_classes):
    X, y = make_dataset()
    model.set_params(estimator=LEARNERS[learner], n_estimators=20)
    assert_same_outputs(model.fit(X, make_labels(y, n_classes)), X_TEST)


def test_exponential_loss_outputs_match():
    X, y = make_dataset()
    assert_same_outputs(GradientBoostingClassifier(loss="exponential").fit(X, y > 1), X_TEST)


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize(
    "model",
    [
        AdaBoostRegressor(),
        L2BoostRegressor(),
        L2BoostRegressor(init="zero"),
        GradientBoostingRegressor(loss="huber"),
        GradientBoostingRegressor(loss="poisson"),
    ],
    ids=repr,
)
def test_regressor_outputs_match_for_tree_and_linear_learners(model, learner):
    X, y = make_dataset()
    model.set_params(estimator=LEARNERS[learner], n_estimators=30, random_state=0)
    assert_same_outputs(model.fit(X, y - y.min()), X_TEST)


@pytest.mark.parametrize("n_rounds", [1, 7])
@pytest.mark.parametrize("model", [AdaBoostClassifier(), AdaBoostRegressor(random_state=0)], ids=repr)
def test_truncated_model_outputs_match(model, n_rounds):
    X, y = make_dataset()
    assert_same_outputs(model.fit(X, make_labels(y, 3)).truncated(n_rounds), X_TEST)


def test_values_at_and_adjacent_to_thresholds_match():
    X, y = make_dataset()
    X = X[["size", "time"]].to_numpy()
    model = GradientBoostingRegressor(n_estimators=30, max_bins=None).fit(X, y + 20 * np.isnan(X[:, 1]))
    nodes = np.concatenate([term.member.nodes for term in model.ensemble_.terms])
    splits = nodes[nodes["feature"] >= 0]
    assert np.isinf(splits["threshold"]).any()
    rows = []
    for feature, threshold in splits[np.isfinite(splits["threshold"])][["feature", "threshold"]]:
        for value in np.nextafter(threshold, [-np.inf, threshold, np.inf]):
            rows.append(np.where(np.arange(2) == feature, value, X[:20]))
    assert_same_outputs(model, np.concatenate(rows))


def test_timestamps_equal_in_float32_are_distinguished():
    X = 1.7e9 + np.arange(20.0)[:, None]
    y = np.arange(20) >= 9
    assert np.ptp(X.astype(np.float32)) == 0
    assert_array_equal(run_onnx(AdaBoostClassifier().fit(X, y), X)[0], y)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["是", "no", "maybe"]),
        np.array(["b", "a"], object),
        np.array([7, -1, 2**40]),
        np.array([3, 1], np.uint8),
        np.array([True, False]),
        np.array([2.0, -1.0, 5.0]),
    ],
    ids=str,
)
def test_labels_keep_their_type_and_need_not_be_sorted(labels):
    X, y = make_dataset()
    model = AdaBoostClassifier(n_estimators=10).fit(X, labels[make_labels(y, len(labels))])
    model.classes_ = model.classes_[::-1]
    assert_same_outputs(model, X_TEST)
    assert run_onnx(model, X)[0].dtype == (object if labels.dtype.kind == "U" else labels.dtype)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_single_leaves_tie_as_in_predict(n_classes):
    X, y = np.zeros((4 * n_classes, 1)), np.arange(4 * n_classes) % n_classes
    model = GradientBoostingClassifier(n_estimators=3).fit(X, y)
    assert all(len(term.member.nodes) == 1 for term in model.ensemble_.terms)
    assert np.ptp(model.predict_proba(X)) == 0
    assert_same_outputs(model, X)


def test_single_leaf_trees_with_class_values_match():
    X, y = np.zeros((10, 2)), [0] * 5 + [1] * 3 + [2] * 2
    assert_same_outputs(AdaBoostClassifier(algorithm="SAMME.R", n_estimators=3).fit(X, y), X)


def test_deep_trees_match_with_more_categories_than_codes():
    X, y = make_dataset(4000, n_towns=400)
    model = GradientBoostingRegressor(n_estimators=5, max_depth=10).fit(X, y)
    assert_same_outputs(model, make_dataset(2000, seed=1, n_towns=450)[0])


@pytest.mark.parametrize("learner", LEARNERS)
def test_high_cardinality_column_matches_for_frequent_rare_unseen_and_missing_values(learner):
    X, y = make_dataset(3000, n_towns=400)
    X.loc[:299, "town"], y[:300] = "frequent", y[:300] + 5
    y += 4 * X["town"].isna().to_numpy()
    model = L2BoostRegressor(LEARNERS[learner], n_estimators=20).fit(X, y)
    assert model.schema_.derived
    rows = make_dataset(500, seed=1, n_towns=450)[0]
    rows.loc[:4, "town"] = ["frequent", " frequent ", " 镇399", "   ", "never seen before"]
    assert_same_outputs(model, rows)


def test_autoboost_with_derived_features_matches():
    random = np.random.default_rng(0)
    (shop, day), (a, b) = random.integers(300, size=(2, 1500)), random.normal(size=(2, 1500))
    X = pd.DataFrame({"shop": shop.astype(str), "a": a, "b": b, "date": pd.to_datetime(day - 150, unit="D")})
    X["shop"] = X["shop"].astype("category")
    y = np.sin(shop) + (day % 7 < 2) + a * b
    model = AutoBoostRegressor(cv=2, random_state=0).fit(X[:1200], y[:1200]).truncated(30)
    assert len({feature.kind for feature in model.schema_.derived}) > 1
    (actual,) = run_onnx(model, X.assign(date=86_400 * (day - 150)))
    assert_allclose(actual, model.predict(X), rtol=0, atol=1e-9)


def test_word_score_is_rejected_by_column_name():
    model = L2BoostRegressor(n_estimators=1).fit(*make_dataset())
    model.schema_ = replace(model.schema_, derived=(TextScore(2, ("red",), np.ones((1, 1))),))
    with pytest.raises(ValueError, match='Column "colour" cannot be exported') as error:
        to_onnx(model)
    assert 'derive=["categories", "calendar", "arithmetic"]' in str(error.value)
    assert "--derive categories,calendar,arithmetic" in str(error.value)


@pytest.mark.parametrize("learner", LEARNERS)
def test_categorical_only_model_with_empty_column_matches(learner):
    X, y = make_dataset()
    X = X[["town", "colour"]].assign(notes=pd.Categorical([None] * len(X), categories=["unused"]))
    model = L2BoostRegressor(LEARNERS[learner], n_estimators=10).fit(X, y)
    assert [node.name for node in to_onnx(model).graph.input] == ["categories"]
    assert_same_outputs(model, X)


def test_rounds_of_mixed_sizes_and_links_match():
    X, y = make_dataset()
    votes = AdaBoostClassifier(n_estimators=4).fit(X, make_labels(y, 3))
    odds = AdaBoostClassifier(n_estimators=4, algorithm="SAMME.R").fit(X, make_labels(y, 3))
    linear = LogitBoostClassifier(Linear(), n_estimators=4).fit(X, make_labels(y, 3))
    rounds = [terms for part in (votes, odds, linear) for terms in part.ensemble_.rounds]
    model = Classifier()
    vars(model).update(
        ensemble_=Ensemble(np.array([0.5, 0.0, -1.0]), rounds),
        schema_=votes.schema_,
        classes_=votes.classes_,
        n_jobs=1,
        passes_raw_input_=False,
    )
    assert_same_outputs(model, X_TEST)


def test_numeric_model_has_one_input(make_classification_data):
    X, y, _ = make_classification_data(3)
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(to_onnx(AdaBoostClassifier().fit(X, y)).SerializeToString())
    assert [(node.name, node.type, node.shape) for node in session.get_inputs()] == [
        ("X", "tensor(double)", ["N", 6])
    ]
    assert [node.name for node in session.get_outputs()] == ["label", "probabilities", "scores"]
    assert [len(output) for output in session.run(None, {"X": X[:1]})] == [1, 1, 1]


def test_metadata_names_the_columns_categories_and_classes():
    X, y = make_dataset()
    exported = to_onnx(AdaBoostClassifier().fit(X, np.where(y > 1, "yes", "no")))
    metadata = {entry.key: json.loads(entry.value) for entry in exported.metadata_props}
    assert metadata["columns"] == ["town", "size", "colour", "time"]
    assert metadata["numeric_columns"] == ["size", "time"]
    assert metadata["categorical_columns"] == ["town", "colour"]
    assert metadata["categories"][1] == ["blue", "green", "red"]
    assert metadata["classes"] == ["no", "yes"]


def test_sklearn_learner_is_rejected_by_name(make_classification_data):
    X, y, _ = make_classification_data()
    with pytest.raises(ValueError, match="GaussianNB cannot be exported"):
        to_onnx(AdaBoostClassifier(GaussianNB(), n_estimators=2).fit(X, y))


def test_unfitted_and_third_party_estimators_are_rejected():
    with pytest.raises(NotFittedError):
        to_onnx(AdaBoostClassifier())
    with pytest.raises(TypeError, match="not GaussianNB"):
        to_onnx(GaussianNB())


def test_missing_onnx_error_names_the_extra(monkeypatch):
    model = L2BoostRegressor(n_estimators=1).fit(*make_dataset())
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"stagewise\[onnx\]"):
        to_onnx(model)


@pytest.mark.parametrize("n_rows", [1, 47, 48, 49, 96])
def test_block_loop_handles_any_row_count(n_rows):
    assert_same_outputs(
        AdaBoostRegressor(n_estimators=5, random_state=0).fit(*make_dataset()), X_TEST[:n_rows]
    )


@pytest.mark.parametrize("model", [AdaBoostRegressor(random_state=0), L2BoostRegressor()], ids=repr)
def test_empty_input_gives_empty_output(model, make_regression_data):
    X, y, _ = make_regression_data()
    assert run_onnx(model.fit(X, y), X[:0])[0].shape == (0,)


def test_documentation_examples_run(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert_allclose(names["prediction"], [600, 800, 1000, 1200], rtol=0.05)
