"""User-defined boosting algorithms, written against the public interface."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.tree import DecisionTreeClassifier

from examples.madaboost import MadaBoost
from stagewise import AdaBoostClassifier, ModelFileError, Term, Tree, analyze, shap_values


def test_madaboost_example_matches_paper_in_under_forty_lines(make_classification_data):
    X, y, sample_weight = make_classification_data()
    margins, signs = np.zeros(len(y)), 2 * y - 1
    for _ in range(10):
        weights = sample_weight * np.minimum(1, np.exp(-margins))
        votes = DecisionTreeClassifier(max_depth=1).fit(X, signs, weights).predict(X)
        error = weights[votes != signs].sum() / weights.sum()
        margins += np.log((1 - error) / error) / 2 * votes * signs
    model = AdaBoostClassifier(algorithm=MadaBoost, n_estimators=10).fit(X, y, sample_weight)
    np.testing.assert_allclose(
        model.decision_function(X) * model.estimator_weights_.sum(), 2 * margins * signs
    )
    assert len((Path(__file__).parents[3] / "examples" / "madaboost.py").read_text("utf-8").splitlines()) < 40


def test_custom_rule_supports_warm_start_analysis_and_early_stopping(make_classification_data, tmp_path):
    X, y, _ = make_classification_data()
    model = AdaBoostClassifier(Tree(3), algorithm=MadaBoost, n_estimators=12, random_state=0)
    warm = pickle.loads(pickle.dumps(clone(model).set_params(n_estimators=5, warm_start=True).fit(X, y)))
    expected = model.fit(X, y).predict_proba(X)
    np.testing.assert_allclose(warm.set_params(n_estimators=12).fit(X, y).predict_proba(X), expected)
    explained = shap_values(model, X)
    np.testing.assert_allclose(
        explained.values.sum(axis=1) + explained.base_values, model.decision_function(X)
    )
    assert analyze(model, X, y).rounds["train_error"][-1] == pytest.approx(1 - model.score(X, y))
    assert len(clone(model).set_params(n_estimators=500, early_stopping=True).fit(X, y)) < 500
    with pytest.raises(ModelFileError, match="custom algorithm"):
        model.save(tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": np.ones(3)}, "each of 400 rows"),
        ({"weights": np.full(400, np.nan)}, "not finite"),
        ({"weights": np.zeros(400)}, "all zero"),
        ({"targets": np.full(400, 2)}, "not a class index"),
        ({"column": 3}, "must have column=0"),
        ({}, "column from 0 to 0"),
    ],
)
def test_invalid_problem_or_term_is_rejected(make_classification_data, changes, message):
    class InvalidRule(MadaBoost):
        def pose(self):
            return [replace(problem, **changes) for problem in super().pose()]

        def step(self, problem, member, readout):
            return Term(member, "vote", 1.0, column=1)

    with pytest.raises(ValueError, match=message):
        AdaBoostClassifier(algorithm=InvalidRule).fit(*make_classification_data())
