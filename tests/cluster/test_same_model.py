"""Distributed training gives the same model as local training with the same bins."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.callback import FitCallback
from sklearn.datasets import make_classification
from sklearn.naive_bayes import GaussianNB

from stagewise import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    AutoBoostClassifier,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    L2BoostRegressor,
    Linear,
    LogitBoostClassifier,
    Tree,
)

pytestmark = [pytest.mark.usefixtures("client"), pytest.mark.xdist_group("cluster")]
UNEVEN_CHUNKS = (700, 0, 1, 1299, 0, 1000)


def create_tree(max_depth, **parameters):
    return Tree(max_depth, max_bins=255, **parameters)


def make_data(n_classes):
    """Return X, y and weights, with missing values, a sparse column and zero-weight rows.

    The rows are sorted by class, so that partitions lack some classes.
    """
    X, y = make_classification(
        3000, 6, n_informative=4, n_redundant=0, n_classes=n_classes, flip_y=0.1, random_state=0
    )
    random, order = np.random.default_rng(0), np.argsort(y, kind="stable")
    X[random.random(3000) < 0.1, 0], X[random.random(3000) < 0.8, 1] = np.nan, 0
    return X[order], y[order], random.random(3000) * (random.random(3000) < 0.9)


def to_dask_arrays(*arrays, row_chunks=UNEVEN_CHUNKS):
    return [da.from_array(array, chunks=(row_chunks, *array.shape[1:])) for array in arrays]


def assert_same_model(cluster_model, local_model, X):
    method = "predict_proba" if is_classifier(local_model) else "predict"
    assert len(cluster_model) == len(local_model)
    np.testing.assert_allclose(getattr(cluster_model, method)(X), getattr(local_model, method)(X), atol=1e-6)
    for name, values in local_model.history_.items():
        np.testing.assert_allclose(cluster_model.history_[name], values, rtol=1e-6)
    for first, second in zip(cluster_model.ensemble_.terms, local_model.ensemble_.terms, strict=True):
        np.testing.assert_allclose(first.member.nodes["cover"], second.member.nodes["cover"], rtol=1e-9)


@pytest.mark.parametrize(
    ("model", "n_classes"),
    [
        (AdaBoostClassifier(create_tree(1)), 2),
        (AdaBoostClassifier(create_tree(3), class_weight="balanced", target_accuracy=0.99), 3),
        (AdaBoostClassifier(create_tree(6, min_samples_leaf=0.01)), 2),
        (AdaBoostClassifier(create_tree(None, max_leaf_nodes=6, splitter="random", max_features=3)), 3),
        (AdaBoostClassifier(create_tree(3), algorithm="SAMME.R", learning_rate=0.3), 3),
        (AdaBoostClassifier(create_tree(2), algorithm="gentle"), 3),
        (AdaBoostClassifier(create_tree(2), algorithm="MH"), 2),
        (LogitBoostClassifier(create_tree(2)), 3),
        (L2BoostRegressor(create_tree(4)), 4),
        (GradientBoostingClassifier(max_depth=4, subsample=0.6, min_split_gain=0.5), 2),
        (GradientBoostingClassifier(method="gradient"), 3),
        (GradientBoostingRegressor(loss="poisson", monotonic_cst=[0, 0, 1, 0, 0, 0]), 4),
    ],
    ids=str,
)
def test_each_algorithm_matches_local_fit(model, n_classes):
    X, y, weights = make_data(n_classes)
    model.set_params(n_estimators=5, random_state=0)
    assert_same_model(
        clone(model).fit(*to_dask_arrays(X, y, weights)), model.fit(X, y, weights), X[weights > 0]
    )


def test_wide_weight_range_matches_local_fit():
    X, y, _ = make_data(2)
    weights = 10 ** np.random.default_rng(0).uniform(-30, 0, len(y))
    weights[X[:, 2] > 0] *= 1e-20
    model = L2BoostRegressor(create_tree(3), n_estimators=2)
    assert_same_model(
        clone(model).fit(*to_dask_arrays(X, y + X[:, 3], weights)), model.fit(X, y + X[:, 3], weights), X
    )


def test_data_frame_with_partition_specific_categories_matches_local_fit():
    X, y, _ = make_data(3)
    frame = pd.DataFrame(X).add_prefix("x").assign(y=np.array(["a", "b", "c"])[y])
    frame["kind"] = [None if i < 800 else f"k{i // 400 + i % 3}" for i in range(len(y))]
    dask_frame, model = (
        dd.from_pandas(frame, npartitions=4),
        AdaBoostClassifier(create_tree(3), n_estimators=4),
    )
    fitted = clone(model).fit(dask_frame.drop(columns="y"), dask_frame["y"])
    assert_same_model(fitted, model.fit(frame.drop(columns="y"), frame["y"]), frame.drop(columns="y"))
    labels = fitted.predict(dask_frame.drop(columns="y"))
    assert isinstance(labels, da.Array)
    assert labels.compute().tolist() == model.predict(frame.drop(columns="y")).tolist()
    assert_same_model(
        clone(model).fit(dask_frame.drop(columns="y"), frame["y"]), model, frame.drop(columns="y")
    )


def test_bins_do_not_depend_on_partitioning():
    random = np.random.default_rng(0)
    X = np.column_stack([random.normal(size=90_000), 1.7e9 + random.integers(0, 10**6, 90_000)])
    y, model = (
        np.sin(3 * X[:, 0]) + (X[:, 1] > 1.7003e9),
        L2BoostRegressor(Tree(6), n_estimators=1, learning_rate=1.0),
    )
    first, second = (
        clone(model).fit(*to_dask_arrays(X, y, row_chunks=row_chunks))
        for row_chunks in (90_000, (100, 50_000, 39_900))
    )
    assert_same_model(first, second, X)
    assert first.score(X, y) > 0.9


@pytest.mark.parametrize(
    "model", [AdaBoostClassifier(create_tree(4)), GradientBoostingClassifier(learning_rate=1.0)], ids=str
)
def test_early_stopping_matches_local_fit(model):
    X, y, _ = make_data(2)
    model.set_params(early_stopping=True, n_iter_no_change=2, n_estimators=40)
    validation_data = {"X_val": X[::5] + 0.5, "y_val": y[::5]}
    assert_same_model(
        clone(model).fit(*to_dask_arrays(X, y), **validation_data), model.fit(X, y, **validation_data), X
    )
    first, second = (
        clone(model).set_params(random_state=0).fit(*to_dask_arrays(X, y, row_chunks=row_chunks))
        for row_chunks in (UNEVEN_CHUNKS, 1500)
    )
    assert_same_model(first, second, X)
    assert len(first) < 40


def test_warm_start_equals_single_fit():
    X, y, _ = make_data(2)
    model = GradientBoostingClassifier(n_estimators=4, random_state=0, subsample=0.8)
    warm = clone(model).set_params(n_estimators=2, warm_start=True).fit(X, y)
    assert_same_model(warm.set_params(n_estimators=4).fit(*to_dask_arrays(X, y)), model.fit(X, y), X)


def test_prediction_is_lazy_and_preserves_partitions():
    X, y, _ = make_data(3)
    model, (X_dask,) = AdaBoostClassifier(n_estimators=3).fit(X, y), to_dask_arrays(X)
    for name in "predict", "predict_proba", "predict_log_proba", "decision_function":
        actual = getattr(model, name)(X_dask.rechunk({1: 2}))
        assert actual.shape == getattr(model, name)(X).shape
        np.testing.assert_array_equal(actual.compute(), getattr(model, name)(X))
    assert model.predict(X_dask).chunks == (tuple(filter(None, UNEVEN_CHUNKS)),)


def fail_on_compute(block):
    raise AssertionError("the data was computed")


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (AdaBoostRegressor(), "AdaBoost.R2"),
        (AdaBoostClassifier(GaussianNB()), "GaussianNB"),
        (AdaBoostClassifier([Tree(), Tree(2)]), "list"),
        (AdaBoostClassifier(resample=True), "resample"),
        (LogitBoostClassifier(weight_trimming=0.1), "weight_trimming"),
        (L2BoostRegressor(Linear()), "Linear"),
        (GradientBoostingRegressor(loss="huber"), "huber"),
        (AutoBoostClassifier(), "AutoBoostClassifier"),
    ],
)
def test_local_only_setting_is_rejected_before_computing_data(model, name):
    X = da.ones((10, 2)).map_blocks(fail_on_compute, meta=np.ones((0, 0)))
    with pytest.raises(ValueError, match=f"{name}.* cannot be distributed"):
        model.fit(X, X[:, 0])


def test_invalid_data_raises_same_errors_as_local_fit():
    X, y, _ = make_data(2)
    with pytest.raises(ValueError, match="poisson"):
        GradientBoostingRegressor(loss="poisson").fit(*to_dask_arrays(X, y - 1))
    with pytest.raises(ValueError, match="3000 rows and y has 5"):
        AdaBoostClassifier().fit(*to_dask_arrays(X), y[:5])
    X[-1, 2] = np.inf
    with pytest.raises(ValueError, match="infinity"):
        AdaBoostClassifier().fit(*to_dask_arrays(X, y))


def test_invalid_labels_are_rejected_with_location():
    X, y, _ = make_data(2)
    with pytest.raises(ValueError, match=r"missing value \(in row 2999"):
        AdaBoostClassifier().fit(*to_dask_arrays(X), [*np.array(["a", "b"])[y[:-1]].tolist(), np.nan])
    with pytest.raises(ValueError, match=r"partition 3: .*NaN"):
        L2BoostRegressor().fit(*to_dask_arrays(X, np.where(np.arange(3000) == 800, np.nan, y)))
    with pytest.raises(ValueError, match="an id"):
        AdaBoostClassifier().fit(*to_dask_arrays(X, np.arange(3000)))


def test_local_or_dask_validation_rows_accept_zero_weight_class():
    X, y, _ = make_data(3)
    model = AdaBoostClassifier(create_tree(2), n_estimators=3, class_weight={2: 0})
    local_model = clone(model).fit(X, y, X_val=X + 1, y_val=y)
    for X_val, y_val in (sparse.csr_array(X + 1), y), to_dask_arrays(X + 1, y):
        assert_same_model(model.fit(*to_dask_arrays(X, y), X_val=X_val, y_val=y_val), local_model, X)


def test_random_state_advances_as_in_local_fit():
    X, y, _ = make_data(2)
    states = [np.random.RandomState(0), np.random.RandomState(0)]
    for state, data in zip(states, [(X, y), to_dask_arrays(X, y)], strict=True):
        L2BoostRegressor(n_estimators=3, random_state=state).fit(*data)
    assert states[0].rand() == states[1].rand() != np.random.RandomState(0).rand()


def test_dask_frame_is_scored_but_rejected_by_staged_predict():
    X, y, _ = make_data(2)
    frame = pd.DataFrame(X).add_prefix("x")
    model, dask_frame = AdaBoostClassifier(n_estimators=3).fit(frame, y), dd.from_pandas(frame.assign(y=y), 3)
    assert model.score(dask_frame.drop(columns="y"), dask_frame["y"]) == model.score(frame, y)
    with pytest.raises(TypeError, match="compute"):
        model.staged_predict(dask_frame.drop(columns="y"))


def test_parquet_frame_keeps_rows_aligned_with_labels(tmp_path):
    X, y, _ = make_data(2)
    frame = pd.DataFrame(X).add_prefix("x")
    dd.from_pandas(frame.assign(y=y), 4).to_parquet(tmp_path)
    dask_frame, model = dd.read_parquet(tmp_path), AdaBoostClassifier(create_tree(2), n_estimators=3)
    assert_same_model(
        clone(model).fit(dask_frame.drop(columns="y"), dask_frame["y"]), model.fit(frame, y), frame
    )


def test_bins_resolve_narrow_range_within_wide_range():
    rng = np.random.default_rng(0)
    x = np.where(np.arange(120_000) % 2, 1.7e9 + rng.random(120_000) * 86400, rng.lognormal(0, 3, 120_000))
    X, y = x[:, None], x > 1.7e9 + 40_000
    model = GradientBoostingClassifier(n_estimators=15, learning_rate=0.5)
    assert model.fit(*to_dask_arrays(X, y, row_chunks=30_000)).score(X, y) > 0.99


def test_offsets_and_validation_weights_give_same_model():
    X, y, weights = make_data(3)
    offset = np.random.default_rng(0).normal(size=len(y))
    arrays = {"X": X, "y": y, "sample_weight": weights, "offset": offset}
    arrays |= {f"{name}_val": array[::-1] for name, array in arrays.items()}
    distributed = dict(zip(arrays, to_dask_arrays(*arrays.values()), strict=True))
    model = GradientBoostingRegressor(loss="tweedie", n_estimators=3)
    expected = clone(model).fit(**arrays)
    predictions = model.fit(**distributed).predict(distributed["X"], offset).compute()
    np.testing.assert_allclose(predictions, expected.predict(X, offset), rtol=1e-6)
    np.testing.assert_allclose(model.history_["validation_loss"], expected.history_["validation_loss"])
    with pytest.raises(ValueError, match="scoring='r2' cannot be distributed"):
        model.set_params(scoring="r2").fit(**distributed)


def test_callback_sees_each_round_and_stops_fit():
    class StopAtThirdRound(FitCallback):
        def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
            return len(list(fitted_estimator.staged_predict(X[:2]))) == 3

    X, y, _ = make_data(2)
    model = AdaBoostClassifier(create_tree(1), n_estimators=3, probability="posterior")
    stopped = clone(model).set_params(n_estimators=50).set_callbacks(StopAtThirdRound())
    assert_same_model(stopped.fit(*to_dask_arrays(X, y)), model.fit(X, y), X)
    assert stopped.stop_reason_ == "a callback stopped the fit"
