"""Partial dependence, compared with predictions on modified tables."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.inspection import partial_dependence
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeRegressor

import stagewise as sw


@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("learner", [sw.Tree(max_depth=2), DecisionTreeRegressor(max_depth=2)])
def test_dependence_matches_scikit_learn(convert, learner):
    random = np.random.default_rng(0)
    X, weights = random.normal(size=(90, 3)), random.integers(0, 3, 90)
    y = X[:, 0] * X[:, 1]
    model = sw.AdaBoostRegressor(learner, n_estimators=4, random_state=0).fit(X, y)
    effect = sw.analyze(model, convert(X), y, sample_weight=weights).compute_partial_dependence(1)
    expected = partial_dependence(model, X, [1], sample_weight=weights, custom_values={1: effect.values})
    assert_allclose(effect.average.T, expected["average"], atol=1e-12)


def test_dependence_has_category_names_dates_and_missing_values():
    random = np.random.default_rng(0)
    X = pd.DataFrame(
        {"city": random.choice(["上海", "Oslo", None], 200), "day": pd.date_range("2024", periods=200)}
    )
    y = (X["city"] == "Oslo") + (np.arange(200) > 90) + X["city"].isna() * 2
    model = sw.GradientBoostingClassifier(n_estimators=5).fit(X, y)
    analysis = sw.analyze(model, X, y)
    city, day = map(analysis.compute_partial_dependence, X.columns)
    assert set(city.values) == {"上海", "Oslo"}
    for name, average in zip([*city.values, None], [*city.average, city.missing], strict=True):
        assert_allclose(average, model.predict_proba(X.assign(city=name)).mean(axis=0))
    assert (day.kind, day.missing) == ("date", None)
    expected = model.predict_proba(X.assign(day=pd.Timestamp(day.values[0], unit="s"))).mean(axis=0)
    assert_allclose(day.average[0], expected)
    labels = analysis.plot_effects("day", Figure().subplots()).get_xticklabels()
    assert {label.get_text()[:6] for label in labels} == {"2024-0"}


def test_sample_approximates_all_rows_for_rare_class():
    random = np.random.default_rng(0)
    X = random.normal(size=(5000, 2))
    y = X.sum(axis=1) + random.normal(size=5000) > 3.7
    model = sw.GradientBoostingClassifier(n_estimators=20, max_depth=2).fit(X, y)
    effect = sw.analyze(model, X, y).compute_partial_dependence(0)
    expected = partial_dependence(model, X, [0], custom_values={0: effect.values})["average"][0]
    assert_allclose(effect.average[:, 1], expected, atol=0.15 * expected.max())


def test_features_are_ranked_without_importances():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=list("abc"))
    model = sw.AdaBoostClassifier(GaussianNB(), n_estimators=2).fit(X, X["c"] > 0)
    assert sw.analyze(model, X, X["c"] > 0).select_effect_features(1) == [2]
