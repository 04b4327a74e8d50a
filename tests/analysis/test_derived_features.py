"""Models with derived features explain themselves by the columns of X."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.tree import ExtraTreeRegressor, export_text

import stagewise as sw
from stagewise.data.categories import UNSEEN_CODE
from stagewise.data.derived import KINDS, Arithmetic, CalendarPart, TextScore

ROW_COUNT = 4000


def create_shop_table():
    """Return a table with 1,000 shops, two of them frequent, and a target."""
    random = np.random.default_rng(0)
    shops = np.r_[np.arange(1000), [7] * 200, [900] * 150, random.integers(1000, size=ROW_COUNT - 1350)]
    X = pd.DataFrame({"shop": [f"s{shop}" for shop in shops], "price": random.normal(size=ROW_COUNT)})
    X.loc[2000:2009, "shop"] = None
    return X, 2 * random.normal(size=1000)[shops] + X["price"].to_numpy() + random.normal(0, 0.3, ROW_COUNT)


X_SHOPS, Y_SHOPS = create_shop_table()
SHOP_CLASSES = np.digitize(Y_SHOPS, [-1, 1])


@pytest.fixture(scope="module")
def auto_fit():
    """Return an AutoBoost model with every kind of derived feature, and its X and y."""
    random, row_count = np.random.default_rng(0), 1500
    shops, days = random.integers(300, size=row_count), random.integers(700, size=row_count)
    words = random.choice(
        ["good", "bad", "red", "blue", "big", "small", "old", "new", "fast", "slow"], (row_count, 4)
    )
    a, b = random.normal(size=(2, row_count))
    X = pd.DataFrame(
        {
            "shop": [f"s{shop}" for shop in shops],
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"),
            "note": list(map(" ".join, words)),
            "<a>": a,
            "b": b,
        }
    )
    y = (
        2 * random.normal(size=300)[shops]
        + 4 * (days % 7 > 4)
        + 3 * (words == "good").sum(axis=1)
        + 2 * a * b
    )
    model = sw.AutoBoostRegressor(cv=2, random_state=0, n_jobs=1).fit(X, y)
    assert {feature.kind for feature in model.schema_.derived} == set(KINDS)
    return model.truncated(40), X, y


@pytest.fixture(scope="module")
def shop_fit():
    return sw.GradientBoostingRegressor(n_estimators=20).fit(X_SHOPS, Y_SHOPS), X_SHOPS, Y_SHOPS


@pytest.fixture(params=["shop_fit", "auto_fit"])
def fit(request):
    return request.getfixturevalue(request.param)


def fit_with_features(model, X, y, features):
    """Fit ``model`` to the columns of X followed by the derived ``features``, and make it accept X."""
    schema = replace(sw.L2BoostRegressor(n_estimators=1).fit(X, y).schema_, derived=tuple(features))
    model.fit(schema.encode(X), y).schema_ = schema
    return model


def get_markers(ax):
    """Return the plotted effect of each category label."""
    labels = [label.get_text() for label in ax.get_xticklabels()]
    return dict(zip(labels, ax.lines[-1].get_ydata(), strict=True))


def test_shap_values_are_by_original_column_and_sum_to_the_prediction(fit):
    model, X, _ = fit
    explanation = sw.shap_values(model, X)
    assert explanation.values.shape == explanation.data.shape == X.shape
    assert explanation.feature_names == list(X.columns)
    assert_allclose(explanation.values.sum(axis=1) + explanation.base_values, model.predict(X), atol=1e-9)
    assert_array_equal(explanation.data[:, 0], X["shop"].map(model.schema_.categories[0]))


@pytest.mark.parametrize("learner", [sw.Tree(max_depth=1), sw.Linear()])
def test_shap_differences_of_additive_model_equal_score_differences(learner):
    model = sw.LogitBoostClassifier(learner, n_estimators=10).fit(X_SHOPS, SHOP_CLASSES)
    X = pd.DataFrame({"shop": ["s1", "s7", "s999", "unseen", None], "price": 0.5})
    explanation, scores = sw.shap_values(model, X), model.decision_function(X)
    assert_allclose(explanation.values[:, 0] - explanation.values[0, 0], scores - scores[0], atol=1e-9)
    assert_allclose(explanation.values.sum(axis=1) + explanation.base_values, scores, atol=1e-9)
    assert explanation.data[3, 0] == UNSEEN_CODE


def test_exported_trees_read_the_original_columns(fit):
    model, X, _ = fit
    model = model.truncated(3)
    trees = pickle.loads(pickle.dumps(list(np.hstack([np.array(item, object, ndmin=1) for item in model]))))
    scores = model.ensemble_.baseline + model.ensemble_.steps @ [tree.predict(X) for tree in trees]
    assert_allclose(scores, model.predict(X), atol=1e-9)
    for estimator in (model, *trees):
        assert estimator.n_features_in_ == len(estimator.feature_importances_) == X.shape[1]
        assert estimator.feature_importances_.sum() == pytest.approx(1)
    assert trees[0].get_depth() == trees[0].decision_path(X).sum(axis=1).max() - 1


def test_only_trees_without_derived_splits_have_a_sklearn_structure():
    model = sw.L2BoostRegressor(sw.Tree(max_depth=1), n_estimators=40).fit(X_SHOPS, Y_SHOPS)
    assert_array_equal(model[0].feature_importances_, [1, 0])
    with pytest.raises(AttributeError, match="splits on derived features"):
        _ = model[0].tree_
    price_tree = next(tree for tree in model if tree.feature_importances_[1])
    assert "price <=" in export_text(price_tree, feature_names=["shop", "price"])


def test_importances_of_sklearn_learner_exclude_derived_columns():
    X = np.random.default_rng(0).normal(size=(50, 2))
    model = sw.L2BoostRegressor(ExtraTreeRegressor(max_depth=2), n_estimators=3).fit(X, X[:, 0])
    expected = model.feature_importances_
    model.schema_ = replace(model.schema_, derived=(Arithmetic(0, "*", 1),))
    assert_allclose(model.feature_importances_, expected)


@pytest.mark.parametrize(
    ("model_class", "y"), [(sw.L2BoostRegressor, Y_SHOPS), (sw.LogitBoostClassifier, SHOP_CLASSES)]
)
def test_coefficients_reproduce_the_scores(model_class, y):
    model = model_class(sw.Linear(), n_estimators=40, learning_rate=0.5).fit(X_SHOPS, y)
    assert model.schema_.derived
    entries = model.category_coef_["shop"]
    assert len(entries) == 1000
    effects = np.array([entries.get(shop, 0 * model.intercept_) for shop in X_SHOPS["shop"]])
    scores = X_SHOPS.assign(shop=0).to_numpy() @ model.coef_.T + model.intercept_ + effects
    assert_allclose(scores, model.compute_raw_scores(X_SHOPS).squeeze(), atol=1e-9)
    assert_array_equal(model.coef_[..., 0], 0)
    assert_allclose(model.coef_path_[4], model.truncated(5).coef_)


def test_model_that_is_nonlinear_in_its_columns_has_no_coefficients_or_shapes():
    X = np.random.default_rng(0).normal(size=(50, 2))
    model = fit_with_features(sw.L2BoostRegressor(sw.Linear()), X, X.prod(axis=1), [Arithmetic(0, "*", 1)])
    with pytest.raises(AttributeError, match=r'derived feature "x0 \* x1"'):
        _ = model.coef_
    assert "plot_shapes" not in sw.analyze(model, X, X.prod(axis=1)).pictures()


@pytest.mark.parametrize("learner", [sw.Tree(max_depth=1), sw.Linear()])
def test_shape_shows_the_most_frequent_categories_with_their_statistics(learner):
    model = sw.L2BoostRegressor(learner, n_estimators=30).fit(X_SHOPS, Y_SHOPS)
    X = X_SHOPS.assign(shop=X_SHOPS["shop"].mask(X_SHOPS.index == 3000, "unseen"))
    ax = sw.analyze(model, X, Y_SHOPS).plot_shapes("shop", Figure().subplots())
    markers, counts = get_markers(ax), X["shop"].value_counts()
    assert sorted(counts[list(markers)[:10]], reverse=True) == counts.iloc[:10].tolist()
    assert list(markers)[10:] == ["(other)", "missing"]
    assert "10 most frequent of 1,000" in ax.get_xlabel()
    rows = pd.DataFrame({"shop": [*list(markers)[:10], "unseen", None], "price": 0.0})
    expected = model.predict(rows) - model.predict(X.assign(price=0.0)).mean()
    assert_allclose(list(markers.values()), expected, atol=1e-9)


def test_shape_of_date_includes_its_calendar_parts():
    X = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=70)})
    y = 5.0 * (X["day"].dt.day_of_week > 4) + np.arange(70) / 20
    model = fit_with_features(sw.L2BoostRegressor(sw.Tree(max_depth=1)), X, y, [CalendarPart(0, "weekday")])
    ax = sw.analyze(model, X, y).plot_shapes("day", Figure().subplots())
    seconds, predictions = X["day"].to_numpy("datetime64[s]").astype(float), model.predict(X)
    assert_allclose(np.interp(seconds, *ax.lines[1].get_data()), predictions - predictions.mean(), atol=1e-9)
    dates = pd.to_datetime([label.get_text() for label in ax.get_xticklabels()])
    assert len(dates) > 1
    assert_allclose(dates.to_numpy("datetime64[s]").astype(float), ax.get_xticks(), rtol=0, atol=1)


def test_shape_of_text_includes_its_word_scores():
    X = pd.DataFrame({"note": ["good food", "bad food", "very good", None] * 10})
    y, feature = np.tile([1.0, -1.0, 2.0, 0.0], 10), TextScore(0, ("good", "bad"), np.array([[1.0], [-1.0]]))
    model = fit_with_features(sw.L2BoostRegressor(sw.Tree(max_depth=1)), X, y, [feature])
    markers = get_markers(sw.analyze(model, X, y).plot_shapes("note", Figure().subplots()))
    effects = [markers[label] for label in ("good food", "bad food", "very good", "missing")]
    assert_allclose(effects, model.predict(X)[:4] - model.predict(X).mean(), atol=1e-9)


def test_round_plot_and_bounds_account_for_derived_features():
    X = np.random.default_rng(0).normal(size=(200, 2))
    y = (X.prod(axis=1) > 0) ^ (np.arange(200) < 5)
    model = fit_with_features(sw.AdaBoostClassifier(n_estimators=2), X, y, [Arithmetic(0, "*", 1)])
    analysis = sw.analyze(model, X, y)
    assert analysis.test_bounds() == []
    negative_region = analysis.plot_round(1, Figure().subplots()).collections[0].get_paths()[0]
    assert negative_region.contains_points([(1, -1), (-1, 1), (1, 1), (-1, -1)]).tolist() == [1, 1, 0, 0]


def test_training_bounds_hold_for_the_final_statistics():
    y = Y_SHOPS > 0
    model = sw.AdaBoostClassifier(n_estimators=10).fit(X_SHOPS, y)
    analysis = sw.analyze(model, X_SHOPS, y)
    errors = [np.mean(predicted != y) for predicted in model.staged_predict(X_SHOPS)]
    assert_allclose(analysis.rounds["train_error"], errors)
    assert (errors <= analysis.rounds["z_product"]).all()
    assert analysis.margin_share(0.1) <= analysis.margin_bound(0.1)
    assert analysis.test_bounds() == []
    assert analysis.trained_on_rows is None


def test_report_lists_the_derived_features(fit):
    model, X, y = fit
    page = sw.analyze(model, X, y, X[:100], y[:100]).to_html()
    section = page.split('<section id="derived">')[1].split("</section>")[0]
    assert "mean target by shop" in section
    assert "not trained on exactly these rows" not in page
    if "day" in X:
        assert all(name in section for name in ("weekday of day", "words of note", "&lt;a&gt;"))


def test_partial_dependence_lists_weekday_after_its_date():
    X = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=70)})
    y = 5.0 * (X["day"].dt.day_of_week > 4)
    model = fit_with_features(sw.L2BoostRegressor(sw.Tree(max_depth=1)), X, y, [CalendarPart(0, "weekday")])
    analysis = sw.analyze(model, X, y)
    assert analysis.select_effect_features() == [0, "weekday of day"]
    effect = analysis.compute_partial_dependence("weekday of day")
    assert list(effect.values) == list(X["day"][:7].dt.day_name())
    assert_allclose(effect.average[:, 0], model.predict(X[:7]))


def test_partial_dependence_recomputes_word_scores():
    X = pd.DataFrame({"note": ["good food", "bad food", "very good", None] * 10})
    y, feature = np.tile([1.0, -1.0, 2.0, 0.0], 10), TextScore(0, ("good", "bad"), np.array([[1.0], [-1.0]]))
    model = fit_with_features(sw.L2BoostRegressor(sw.Tree(max_depth=1)), X, y, [feature])
    effect = sw.analyze(model, X, y).compute_partial_dependence("note")
    expected = model.predict(pd.DataFrame({"note": [*effect.values, None]}))
    assert_allclose([*effect.average[:, 0], *effect.missing], expected)
