"""Discrete AdaBoost on published worked examples, to six digits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from stagewise import AdaBoostClassifier, Tree

LI_HANG = np.arange(10.0)[:, None], np.array([1, 1, 1, -1, -1, -1, 1, 1, 1, -1])
TOY = (
    np.array([(1, 5), (2, 2), (6, 8), (7, 9), (8, 7), (3, 1), (4, 6), (6, 5), (9, 8), (10, 2)]),
    np.repeat([1, -1], 5),
)


def fit_textbook_adaboost(X, y):
    return AdaBoostClassifier(Tree(criterion="error"), n_estimators=3, probability="posterior").fit(X, y)


@pytest.mark.parametrize(
    ("data", "errors", "alphas", "z_products"),
    [
        (LI_HANG, [3 / 10, 3 / 14, 2 / 11], [0.423649, 0.649641, 0.752039], [0.916515, 0.752140, 0.580193]),
        (TOY, [3 / 10, 3 / 14, 3 / 22], [0.423649, 0.649641, 0.922913], [0.916515, 0.752140, 0.516230]),
    ],
    ids=["Li Hang 8.1", "Freund and Schapire's toy"],
)
def test_each_round_matches_published_values(data, errors, alphas, z_products):
    X, y = data
    model = fit_textbook_adaboost(X, y)
    assert_allclose(model.estimator_errors_, errors, rtol=1e-12)
    assert_allclose(model.estimator_weights_ / 2, alphas, rtol=0, atol=5e-7)
    sums = np.cumsum(
        [vote / 2 * tree.predict(X) for vote, tree in zip(model.estimator_weights_, model, strict=True)],
        axis=0,
    )
    assert_allclose(np.exp(-y * sums).mean(axis=1), z_products, rtol=0, atol=5e-7)
    assert [np.sum(labels != y) for labels in model.staged_predict(X)] == [3, 3, 0]
    assert_allclose(model.predict_proba(X)[:, 1], 1 / (1 + np.exp(-2 * sums[-1])))


def test_stump_thresholds_match_li_hang_example():
    assert [tree.tree_.threshold[0] for tree in fit_textbook_adaboost(*LI_HANG)] == [2.5, 8.5, 5.5]
