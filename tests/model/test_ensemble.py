"""Every prediction path of an ensemble gives the same scores and the same input errors."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_wine

from stagewise import AdaBoostClassifier, GradientBoostingClassifier, GradientBoostingRegressor
from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.data.schema import Schema
from stagewise.model.ensemble import Ensemble
from stagewise.model.linear import LinearTerm
from stagewise.model.terms import Term


def test_merged_linear_terms_equal_their_sum_in_any_layout():
    rng = np.random.default_rng(0)
    X = rng.choice([0, 0, 1, 2, np.nan], (3000, 6)).astype(np.float32)
    terms, stages = [], [np.tile([0.5, -1.0], (len(X), 1))]
    for _ in range(80):
        feature, column = int(rng.integers(1, 6)), int(rng.integers(2))
        slope, intercept, step = rng.normal(size=3)
        category = int(rng.integers(3)) if feature == 1 else -1
        linear = LinearTerm(feature, category, feature / 7, slope, intercept, 0.0)
        terms.append([Term(linear, "value", step, column)])
        stages.append(stages[-1].copy())
        stages[-1][:, column] += step * linear.predict(X)
    ensemble = Ensemble(np.array([0.5, -1.0]), terms)
    scores = ensemble.compute_scores(FeatureMatrix(X, X))
    np.testing.assert_allclose(scores, stages[-1], atol=1e-12)
    for staged, expected in zip(ensemble.iterate_staged_scores(FeatureMatrix(X, X)), stages[1:], strict=True):
        np.testing.assert_allclose(staged, expected, atol=1e-12)
    for other in (np.asfortranarray(X), sparse.csr_array(X), X[:1]):
        np.testing.assert_array_equal(
            ensemble.compute_scores(FeatureMatrix(other, other)), scores[: other.shape[0]]
        )


@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
def test_single_row_is_predicted_and_validated_like_a_batch(load):
    X, y = load(return_X_y=True)
    model = AdaBoostClassifier(n_estimators=40).fit(X, np.array(["a", "bb", "c"])[y])
    X = np.asfortranarray(X[::7])
    X[::3, ::2] = np.nan
    for method in (model.predict, model.predict_proba, model.decision_function):
        np.testing.assert_array_equal(np.concatenate([method(row[None]) for row in X]), method(X))
    model.predict(X[:1])[0] = "z"
    assert "z" not in model.classes_
    X[0, 4] = -np.inf
    with pytest.raises(ValueError, match="Column 4 holds infinity"):
        model.predict(X[:1])
    with pytest.raises(ValueError, match="X has 3 features"):
        model.predict(X[:1, :3])


@pytest.mark.parametrize("dtypes", [(pl.Float32, pl.Float32), (pl.Int64, pl.Float64), (pl.UInt8, pl.Float32)])
def test_chunked_polars_frame_is_encoded_completely(dtypes):
    chunk = pl.DataFrame({"a": [1, None], "b": [0.5, None]}, schema=dict(zip("ab", dtypes, strict=True)))
    schema, matrix = Schema.infer_and_encode(pl.concat([chunk, chunk], rechunk=False))
    np.testing.assert_array_equal(matrix, [[1, 0.5], [np.nan, np.nan]] * 2)
    assert schema.names == ("a", "b")
    assert matrix.dtype == (np.float64 if pl.Float64 in dtypes else np.float32)


@pytest.mark.parametrize(
    "model",
    [
        AdaBoostClassifier(probability="sklearn"),
        AdaBoostClassifier(probability="posterior"),
        GradientBoostingClassifier(),
        GradientBoostingClassifier(loss="exponential"),
        GradientBoostingRegressor(),
        GradientBoostingRegressor(loss="poisson"),
    ],
    ids=repr,
)
def test_single_rows_equal_the_batch_bit_for_bit(model):
    X, y = load_breast_cancer(return_X_y=True)
    model.set_params(n_estimators=20).fit(X, y)
    for name in {"predict", "predict_proba", "decision_function"}.intersection(dir(model)):
        method = getattr(model, name)
        rows = np.concatenate([method(row[None]) for row in X])
        np.testing.assert_array_equal(rows, method(X), strict=True)


@pytest.mark.parametrize("convert", [np.ascontiguousarray, np.asfortranarray, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("row_count", [2, 15, 16, 1300])
def test_infinity_in_an_unused_column_of_the_last_row_is_reported(convert, row_count):
    X = np.random.default_rng(0).normal(size=(1300, 3)) * [1, 1, 0]
    model = GradientBoostingRegressor(n_estimators=3).fit(convert(X), X[:, 0])
    X[row_count - 1, 2] = np.inf
    with pytest.raises(ValueError, match=rf"2.? holds infinity \(in row {row_count - 1}\)"):
        model.predict(convert(X[:row_count]))


def test_pandas_frame_of_mixed_dtypes_predicts_like_its_array():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"a": rng.normal(size=99), "b": 2**40 + rng.integers(9, size=99), "c": rng.random(99) > 0.5}
    )
    X = np.column_stack([frame[name].to_numpy().astype(np.float64) for name in frame])
    y = X[:, 0] + X[:, 1] % 3 + X[:, 2]
    expected = GradientBoostingRegressor(n_estimators=9).fit(X, y).predict(X)
    model = GradientBoostingRegressor(n_estimators=9).fit(frame, y)
    np.testing.assert_array_equal(model.predict(frame), expected)
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[["b", "a", "c"]])
