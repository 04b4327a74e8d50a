"""`trees_to_dataframe`: a traversal of the table alone reproduces the model's scores."""

import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import stagewise
from stagewise import AdaBoostClassifier, Tree

random = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "age": np.where(random.random(200) < 0.2, np.nan, random.normal(size=200)),
        "colour": random.choice(np.array(["red", "green", "blue", "grey", None]), 200),
        "day": pd.date_range("2024-03-01", periods=200),
    }
)
TARGET = X["age"].fillna(4) + 2 * X["colour"].isin(["red", "grey"]) + np.arange(200) / 50
ROWS = pd.concat([X[::10], X[:5].assign(colour="unseen")])


def find_leaves(table, row):
    """Return the index in ``table`` of the leaf that the mapping ``row`` reaches in each tree."""
    nodes, leaves = table.to_dict("records"), []
    for root in np.flatnonzero(table["node_index"] == 0):
        index = root
        while not pd.isna((node := nodes[index])["split_feature"]):
            value = row[node["split_feature"]]
            if pd.isna(value):
                goes_left = node["missing_direction"] == "left"
            elif node["decision_type"] in ("in", "not in"):
                goes_left = (value in node["categories"]) == (node["decision_type"] == "in")
            else:
                goes_left = node["decision_type"] == "not missing" or value <= node["threshold"]
            index = root + node["left_child" if goes_left else "right_child"]
            assert nodes[index]["parent_index"] == node["node_index"]
            assert nodes[index]["node_depth"] == node["node_depth"] + 1
        leaves.append(index)
    return leaves


def sum_leaves(table, rows):
    values = table.filter(regex="^value").to_numpy()
    return np.squeeze([values[find_leaves(table, row)].sum(axis=0) for row in rows.to_dict("records")])


@pytest.mark.parametrize("thresholds", [[4], [3, 5]])
@pytest.mark.parametrize(
    "model",
    [
        *(AdaBoostClassifier(Tree(3), algorithm=name) for name in ("SAMME", "SAMME.R", "gentle", "MH")),
        stagewise.LogitBoostClassifier(Tree(2)),
        stagewise.GradientBoostingClassifier(),
    ],
    ids=repr,
)
def test_leaf_values_sum_to_raw_score(model, thresholds):
    model.set_params(n_estimators=3).fit(X, np.digitize(TARGET, thresholds))
    assert_allclose(sum_leaves(model.trees_to_dataframe(), ROWS), model.predict_raw(ROWS), atol=1e-12)


def test_regression_table_has_every_decision_type():
    model = stagewise.L2BoostRegressor(Tree(5), n_estimators=10, learning_rate=0.5).fit(X, TARGET)
    table = model.trees_to_dataframe()
    assert set(table["decision_type"].dropna()) == {"<=", "in", "not in", "not missing"}
    assert_allclose(sum_leaves(table, ROWS), model.predict(ROWS), atol=1e-12)


def test_derived_features_and_rare_categories_are_named():
    rows = pd.DataFrame({"shop": ["a", "b", "c"] * 150 + [f"rare {index}" for index in range(300)]})
    model = stagewise.L2BoostRegressor(Tree(3), n_estimators=4, random_state=0)
    table = model.fit(rows, rows["shop"].isin(["a", "c"]) + random.normal(size=750) / 9).trees_to_dataframe()
    rows = pd.DataFrame({"shop": ["a", "b", "c", "rare 5", "unseen", None]})
    encoded = pd.DataFrame(model.schema_.encode(rows), columns=model.schema_.get_encoded_names(), dtype=float)
    assert table["split_feature"].nunique() > 1
    assert_allclose(sum_leaves(table, encoded.assign(shop=rows["shop"])), model.predict(rows), atol=1e-12)


def test_weighted_median_of_leaves_is_adaboost_prediction():
    model = stagewise.AdaBoostRegressor(n_estimators=5, random_state=0).fit(X, TARGET)
    table = model.trees_to_dataframe()
    for row, expected in zip(ROWS.to_dict("records"), model.predict(ROWS), strict=True):
        leaves = table.iloc[find_leaves(table, row)]
        assert (
            np.quantile(leaves["value"], 0.5, weights=leaves["tree_weight"], method="inverted_cdf")
            == expected
        )


def test_linear_learner_and_missing_pandas_are_named(monkeypatch):
    with pytest.raises(ValueError, match="has a Linear"):
        stagewise.L2BoostRegressor(stagewise.Linear()).fit([[0], [1]], [0, 1]).trees_to_dataframe()
    model = stagewise.L2BoostRegressor(n_estimators=1).fit([[0], [1]], [0, 1])
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        model.trees_to_dataframe()
