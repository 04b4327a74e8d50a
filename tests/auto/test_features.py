"""AutoBoost's derived features: each kind is found where it helps, and no target leaks."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GroupKFold, TimeSeriesSplit

from stagewise import AutoBoostClassifier, AutoBoostRegressor
from stagewise.auto.folds import make_encoding_splits
from stagewise.data.splits import RowSplitter, Split

N_ROWS, N_TRAIN = 1500, 1000


def make_table(kind):
    """Return a table whose target, of variance about 1, only one kind of derived feature reveals."""
    rng = np.random.default_rng(0)
    if kind == "calendar":
        times = pd.Series(pd.to_datetime(rng.integers(0, 10**9, N_ROWS), unit="s"))
        return times.to_frame("time"), 2.0 * (times.dt.day_of_week > 4).to_numpy()
    if kind == "categories":
        shops = rng.integers(0, 280, N_ROWS)
        return pd.DataFrame({"shop": pd.Categorical(shops)}), rng.normal(size=280)[shops]
    if kind == "arithmetic":
        cost, margin = rng.uniform(0, 100, N_ROWS), rng.normal(size=N_ROWS)
        return pd.DataFrame({"cost": cost, "price": cost + margin / 10}), margin
    is_chinese, word_indices = kind == "chinese", rng.integers(0, 26, (N_ROWS, 6))
    words = [chr(0x4E00 + index) if is_chinese else chr(97 + index) * 3 for index in range(26)]
    texts = [("" if is_chinese else " ").join(words[index] for index in row) for row in word_indices]
    return pd.DataFrame({"review": texts}), 2.0 * (word_indices < 3).any(axis=1)


def read_validation_loss(model):
    return float(re.search(r"(?:RMSE|log-loss) of ([\d.e+-]+)", model.summary_)[1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["calendar", "categories", "arithmetic", "text", "chinese"])
def test_informative_features_are_derived_and_described(kind):
    X, y = make_table(kind)
    model = AutoBoostRegressor(cv=2, random_state=0).fit(X[:N_TRAIN], y[:N_TRAIN])
    assert model.score(X[N_TRAIN:], y[N_TRAIN:]) > 0.8
    assert kind.replace("chinese", "text") in {feature.kind for feature in model.schema_.derived}
    assert re.search(f'Derived .*"{X.columns[0]}"', model.summary_)
    assert model.feature_importances_.shape == (X.shape[1],)
    if "review" in X:  # the model does not store the training texts
        assert len(model.schema_.categories[0]) < 10


def test_derive_limits_the_kinds():
    X, y = make_table("calendar")
    assert not AutoBoostRegressor(cv=2, derive=["text"]).fit(X[:300], y[:300]).schema_.derived
    with pytest.raises(ValueError, match=r"'derive' parameter .* 'calendar'"):
        AutoBoostRegressor(derive=["dates"]).fit(X, y)


def test_shuffled_labels_give_no_better_validation_loss_than_the_prior():
    X = pd.concat([make_table(kind)[0] for kind in ("calendar", "categories", "arithmetic", "text")], axis=1)
    y = np.random.default_rng(1).permutation(N_ROWS) % 2
    assert read_validation_loss(AutoBoostClassifier(random_state=0).fit(X, y)) > 0.995 * np.log(2)


@pytest.mark.parametrize("uses_groups", [True, False])
def test_statistics_of_the_group_column_cannot_predict_other_groups(uses_groups):
    X, y = make_table("categories")
    groups = X.shop.to_numpy()
    cv = 3 if uses_groups else list(GroupKFold(3).split(X, y, groups))
    model = AutoBoostRegressor(cv=cv, random_state=0).fit(X, y, groups=groups if uses_groups else None)
    assert read_validation_loss(model) > 0.97 * y.std()


@pytest.mark.parametrize("is_custom", [True, False])
def test_statistics_of_ordered_rows_use_only_earlier_rows(is_custom):
    rows = np.arange(200)
    custom = [Split(*(np.isin(rows, side) for side in pair)) for pair in TimeSeriesSplit(3).split(rows)]
    splits = make_encoding_splits(RowSplitter(None, rows, False), custom * is_custom, not is_custom)
    assert all(rows[train].max() < rows[validation].min() for train, validation in splits)
    assert sum(validation.sum() for _, validation in splits) == 190
