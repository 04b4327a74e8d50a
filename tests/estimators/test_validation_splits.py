"""The rows on which AutoBoost and early stopping validate, and AutoBoost's thresholds in a column's tail."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

import stagewise as sw
from stagewise.estimators import auto

_random = np.random.default_rng(0)
X, Y = _random.normal(size=(100, 3)), _random.normal(size=100)
GROUPS = np.arange(100) % 20


@pytest.fixture
def fit_splits(monkeypatch):
    """Return a function that fits AutoBoost for one round, and returns its folds' row indices."""
    recorded, make_folds = [], auto.make_folds

    def record_splits(task, inputs, splits):
        recorded[:] = [[np.flatnonzero(subset).tolist() for subset in split] for split in splits]
        return make_folds(task, inputs, splits)

    def fit(cv, rows=slice(None), **arguments):
        sw.AutoBoostRegressor(cv=cv, time_limit=1e-9).fit(X[rows], Y[rows], **arguments)
        return recorded

    monkeypatch.setattr(auto, "make_folds", record_splits)
    return fit


@pytest.mark.parametrize(
    ("cv", "groups"), [(KFold(3), None), (TimeSeriesSplit(4), None), (GroupKFold(2), GROUPS)]
)
def test_splitter_and_iterable_define_the_folds(fit_splits, cv, groups):
    expected = [[subset.tolist() for subset in pair] for pair in cv.split(X, Y, groups)]
    assert fit_splits(cv, groups=groups) == expected
    assert fit_splits(cv.split(X, Y, groups)) == expected


def test_cv_indices_count_zero_weight_rows(fit_splits):
    splits = fit_splits([(np.arange(50), np.arange(50, 100))], sample_weight=np.arange(100) >= 10)
    assert splits == [[list(range(40)), list(range(40, 90))]]


@pytest.mark.parametrize(("cv", "fold_count"), [(None, 5), (3, 3), ("ordered", 5)])
def test_groups_stay_in_one_fold(fit_splits, cv, fold_count):
    splits = fit_splits(cv, groups=[f"patient {group}" for group in GROUPS])
    assert len(splits) == fold_count
    assert all(set(GROUPS[train]).isdisjoint(GROUPS[validation]) for train, validation in splits)


@pytest.mark.parametrize("cv", [None, 3, "ordered", KFold(4, shuffle=True, random_state=0)])
def test_duplicates_stay_in_one_fold(fit_splits, cv):
    source = np.tile(np.arange(100), 2)
    splits = fit_splits(cv, source)
    assert len(splits) >= 3
    assert all(set(source[train]).isdisjoint(source[validation]) for train, validation in splits)


@pytest.mark.parametrize(
    ("cv", "arguments", "message"),
    [
        (1, {}, "cv"),
        ("random", {}, "cv"),
        (101, {}, "more than the 100"),
        ([], {}, "no fold"),
        ([([0, 1], [1, 2])], {}, "row 1"),
        ([([0], [100])], {}, "Fold 0"),
        (None, {"groups": GROUPS[1:]}, "one label per row"),
        (None, {"groups": np.where(GROUPS, GROUPS, np.nan)}, "missing"),
        (None, {"groups": np.zeros(100)}, "two or more groups"),
        (3, {"X_val": X, "y_val": Y}, "only one"),
    ],
)
def test_invalid_cv_or_groups_is_rejected(cv, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sw.AutoBoostRegressor(cv=cv).fit(X, Y, **arguments)


def test_model_with_splitter_is_saved(tmp_path):
    model = sw.AutoBoostRegressor(cv=KFold(2), time_limit=1e-9).fit(X, Y)
    model.save(tmp_path / "model")
    assert_array_equal(sw.load(tmp_path / "model").predict(X), model.predict(X))
    assert isinstance(model.cv, KFold)


def test_early_stopping_does_not_memorise_duplicates():
    random = np.random.default_rng(0)
    features, labels = random.normal(size=(1400, 5)), random.integers(2, size=1400)
    source = np.tile(np.arange(400), 3)
    model = sw.GradientBoostingClassifier(max_depth=6, early_stopping=True, random_state=0)
    model.fit(features[source], labels[source])
    assert log_loss(labels[400:], model.predict_proba(features[400:])) < np.log(2) + 0.05


@pytest.mark.parametrize(("estimator", "sign"), [(sw.AutoBoostClassifier, 1), (sw.AutoBoostRegressor, -1)])
def test_threshold_in_tail_is_found(estimator, sign):
    random = np.random.default_rng(0)
    train, test = random.normal(size=(1200, 3)), random.normal(size=(50_000, 3))
    model = estimator(random_state=0).fit(train, (sign * train[:, 0] > 2.3) * 1)
    assert model.predict(test[sign * test[:, 0] > 2.3]).mean() > 0.85
