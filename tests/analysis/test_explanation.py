"""Indexing an `Explanation`, shap's plots of it, and each row's top reasons."""

import copy
import dataclasses
import pickle
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import stagewise
from stagewise.analysis import shap as shap_module
from stagewise.analysis.shap import compute_top_reasons

random = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "age": random.normal(40, 10, 300),
        "colour": ["red", None, *random.choice(["red", "green", "blue"], 298)],
        "day": pd.date_range("2024-03-01", periods=300),
    }
)
SCORE = (X["age"] - 40) / 10 + 2 * (X["colour"] == "red") + np.arange(300) / 100


@pytest.fixture(scope="module")
def explanation():
    return stagewise.shap_values(stagewise.GradientBoostingRegressor(n_estimators=10).fit(X, SCORE), X)


@pytest.mark.parametrize("index", [1, -1, np.int64(2), slice(3, 9, 2), [4, 0], np.arange(300) % 7 == 0])
def test_row_index_selects_from_every_field(explanation, index, monkeypatch):
    monkeypatch.setitem(sys.modules, "shap", None)
    selected = explanation[index]
    for name in ("values", "base_values", "data", "display_data"):
        assert_array_equal(getattr(selected, name), getattr(explanation, name)[index])
    assert selected.feature_names == ["age", "colour", "day"]


def test_display_data_has_category_names_and_dates(explanation):
    assert explanation.display_data[:2, 1:].tolist() == [["red", "2024-03-01"], ["missing", "2024-03-02"]]
    assert len(list(explanation)) == len(explanation) == 300


def test_sparse_row_is_dense():
    matrix = sparse.random(50, 4, density=0.5, format="csr", random_state=0)
    model = stagewise.L2BoostRegressor(n_estimators=3).fit(matrix, np.arange(50))
    explanation = stagewise.shap_values(model, matrix)
    assert_array_equal(explanation[7].data, matrix.toarray()[7])
    assert_array_equal(explanation[2:5].data.toarray(), matrix.toarray()[2:5])


def test_column_index_without_shap_names_the_package(explanation, monkeypatch):
    monkeypatch.setitem(sys.modules, "shap", None)
    with pytest.raises(ImportError, match="pip install shap"):
        explanation[:, 0]


def test_shap_plots_accept_the_explanation(explanation):
    shap = pytest.importorskip("shap")
    matplotlib.use("Agg")
    from matplotlib import pyplot as plt

    shap.plots.waterfall(explanation[0], show=False)
    labels = {label.get_text() for label in plt.gcf().axes[0].get_yticklabels()}
    assert {"red = colour", "2024-03-01 = day"} <= labels
    for plot in (shap.plots.beeswarm, shap.plots.bar):
        plt.close("all")
        assert set(X) <= {label.get_text() for label in plot(explanation, show=False).get_yticklabels()}
    plt.close("all")
    assert_array_equal(explanation[:, "age"].values, explanation.values[:, 0])
    assert_array_equal(shap.Explanation(**vars(explanation)).values, explanation.values)
    assert type(dataclasses.replace(explanation, feature_names=list("abc"))) is stagewise.Explanation
    for restored in (pickle.loads(pickle.dumps(explanation)), copy.deepcopy(explanation)):
        assert type(restored) is stagewise.Explanation
        assert_array_equal(restored.display_data, explanation.display_data)


@pytest.mark.parametrize("thresholds", [[2], [1, 2, 3]])
@pytest.mark.parametrize("learner", [stagewise.Tree(3), [stagewise.Tree(), stagewise.Linear()]], ids=repr)
def test_top_reasons_are_largest_values_of_predicted_class(thresholds, learner, monkeypatch):
    monkeypatch.setattr(shap_module, "_MAX_CHUNK_VALUES", 100)
    model = stagewise.LogitBoostClassifier(learner, n_estimators=8).fit(X, np.digitize(SCORE, thresholds))
    values = stagewise.shap_values(model, X).values
    values = values if values.ndim == 2 else values[np.arange(300), :, model.predict(X)]
    indices, contributions = compute_top_reasons(model, X, 2)
    assert_allclose(contributions, np.take_along_axis(values, indices, axis=1), atol=1e-12)
    assert_allclose(np.abs(contributions), np.sort(np.abs(values))[:, :0:-1], atol=1e-12)
    assert compute_top_reasons(model, X[:1], 9)[0].shape == (1, 3)
    with pytest.raises(ValueError, match="n_reasons"):
        compute_top_reasons(model, X, 0)


def test_top_reasons_explain_the_class_predicted_with_the_offset():
    offset = np.random.default_rng(0).normal(scale=3, size=(300, 3))
    model = stagewise.GradientBoostingClassifier(n_estimators=8)
    model.fit(X, np.digitize(SCORE, [1, 2]), offset=offset)
    predicted = model.predict(X, offset=offset)
    assert (predicted != model.predict(X, offset=0)).any()
    values = stagewise.shap_values(model, X, offset=offset).values[np.arange(300), :, predicted]
    indices, contributions = compute_top_reasons(model, X, 3, offset=offset)
    assert_allclose(contributions, np.take_along_axis(values, indices, axis=1), atol=1e-12)
    with pytest.raises(ValueError, match="fitted with an offset"):
        compute_top_reasons(model, X, 3)
