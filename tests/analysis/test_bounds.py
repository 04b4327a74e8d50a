"""Normalised margins, and bounds: each reported bound holds, and those that do not apply are omitted."""

import math

import numpy as np
import pytest
from sklearn.datasets import make_classification
from sklearn.naive_bayes import GaussianNB

import stagewise as sw
from stagewise.analysis.bounds import compute_tree_vc_dimension
from stagewise.analysis.diagnostics import Diagnostics

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("algorithm", ["SAMME", "SAMME.R", "gentle", "MH"])
@pytest.mark.parametrize("learning_rate", [0.2, 1.0, 2.5])
def test_bounds_hold_in_every_round_on_training_and_other_rows(learning_rate, algorithm, n_classes):
    for seed in range(2):
        X, y = make_classification(240, 6, n_informative=4, n_classes=n_classes, random_state=seed)
        weights = np.random.default_rng(seed).exponential(size=120) if seed else None
        model = sw.AdaBoostClassifier(
            sw.Tree(max_depth=2 + seed),
            n_estimators=10,
            learning_rate=learning_rate,
            algorithm=algorithm,
            probability="posterior",
        ).fit(X[:120], y[:120], weights)
        for rows in slice(120), slice(120, None):
            diagnostics = Diagnostics(model, X[rows], y[rows], sample_weight=weights)
            columns = diagnostics.rounds
            assert all(np.isfinite(values).all() for values in columns.values())
            assert ("z_product" in columns) == (n_classes == 2 or algorithm == "SAMME")
            if "z_product" not in columns:
                assert "edge_bound" not in columns
                assert diagnostics.margin_bound(0.1) is None
                continue
            assert (columns["train_error"] <= columns["z_product"] + 1e-12).all()
            assert (columns["z_product"] <= columns.get("edge_bound", np.inf) + 1e-12).all()
            for k in columns["round"]:
                for rho in 0.0, 0.1, 0.5:
                    assert diagnostics.margin_share(rho, k) <= diagnostics.margin_bound(rho, k) + 1e-12


def test_z_product_and_margin_bound_match_textbook_formulas():
    X, y = make_classification(300, random_state=0)
    model = sw.AdaBoostClassifier(n_estimators=15).fit(X, y)
    diagnostics, errors = Diagnostics(model, X, y), model.estimator_errors_
    scores = sum(
        vote / 2 * (2 * learner.predict(X) - 1)
        for vote, learner in zip(model.estimator_weights_, model, strict=True)
    )
    losses = np.exp(-(2 * y - 1) * scores)
    assert diagnostics.rounds["z_product"][-1] == pytest.approx(losses.mean())
    assert diagnostics.weights() == pytest.approx(losses / losses.sum())
    assert diagnostics.margin_bound(0.2) == pytest.approx(
        np.prod(2 * np.sqrt(errors**0.8 * (1 - errors) ** 1.2))
    )


def test_multiclass_z_matches_closed_form():
    X, y = make_classification(300, n_informative=6, n_classes=5, random_state=0)
    model = sw.AdaBoostClassifier(sw.Tree(max_depth=4), n_estimators=10).fit(X, y)
    errors = model.estimator_errors_
    assert Diagnostics(model, X, y).rounds["z"] == pytest.approx(5 * np.sqrt(errors * (1 - errors) / 4))


def test_edge_bound_requires_near_optimal_votes():
    X, y = make_classification(200, random_state=0)
    assert "edge_bound" not in Diagnostics(sw.AdaBoostClassifier(learning_rate=0.1).fit(X, y), X, y).rounds
    X, y = [[0], [1]], [0, 1]
    perfect = Diagnostics(sw.AdaBoostClassifier().fit(X, y), X, y).rounds
    assert [perfect["z_product"][0], perfect["edge_bound"][0]] == pytest.approx([math.exp(-0.5)] * 2)


@pytest.mark.parametrize(("leaves", "p"), [(2, 1), (2, 50), (8, 5), (16, 30)])
def test_tree_vc_dimension_matches_integer_arithmetic(leaves, p):
    assert compute_tree_vc_dimension(leaves, p) == max(
        d for d in range(1, 999) if 2**d <= (4 * p * d) ** (leaves - 1) * 2**leaves
    )


def test_generalization_bounds_match_formulas():
    m, d, rounds = 20_000, compute_tree_vc_dimension(2, 4), 5
    X, y = make_classification(m, 4, random_state=0)
    diagnostics = Diagnostics(model := sw.AdaBoostClassifier(n_estimators=200).fit(X, y), X, y)
    margin_bound, vc_bound = diagnostics.test_bounds(0.05, 0.1, rounds)
    model = model.truncated(rounds)
    fraction = np.mean((2 * y - 1) * model.decision_function(X) / 2 <= 0.05)
    capacity = 40 * math.sqrt(2 * d * math.log(math.e * m / d) / m)
    assert margin_bound.value == pytest.approx(fraction + capacity + math.sqrt(math.log(10) / (2 * m)))
    vc = 2 * (d + 1) * 6 * math.log2(6 * math.e)
    assert vc_bound.value == pytest.approx(
        1 - model.score(X, y) + math.sqrt((vc * (math.log(2 * m / vc) + 1) + math.log(40)) / m)
    )
    assert (margin_bound.exceeds_one, vc_bound.exceeds_one) == (True, False)
    assert "exceeds 1" in margin_bound.text
    assert [bound.name for bound in diagnostics.test_bounds()] == ["Margin bound"]


def test_generalization_bounds_are_omitted_when_assumptions_fail():
    X, y = make_classification(100, flip_y=0.2, random_state=0)
    X_categorical = [[row[0], "ab"[int(row[1] > 0)]] for row in X]
    for parameters, features in [
        ({"algorithm": "SAMME.R"}, X),
        ({"estimator": GaussianNB()}, X),
        ({"estimator": sw.Tree(max_depth=None)}, X),
        ({"class_weight": {0: 2}}, X),
        ({}, X_categorical),
    ]:
        model = sw.AdaBoostClassifier(n_estimators=3, **parameters).fit(features, y)
        assert Diagnostics(model, features, y).test_bounds() == []


def make_classes(n_classes):
    return make_classification(200, 6, n_informative=4, n_classes=n_classes, flip_y=0.1, random_state=1)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_discrete_margin_equals_normalized_vote_difference(n_classes):
    X, y = make_classes(n_classes)
    model = sw.AdaBoostClassifier(sw.Tree(max_depth=2), n_estimators=10).fit(X[:150], y[:150])
    votes, rows = np.zeros((200, n_classes)), np.arange(200)
    for learner, vote in zip(model[:6], model.estimator_weights_[:6], strict=True):
        votes[rows, learner.predict(X)] += vote / model.estimator_weights_[:6].sum()
    true_class_votes = votes[rows, y]
    votes[rows, y] = -1
    diagnostics = Diagnostics(model, X[:150], y[:150], X[150:], y[150:])
    assert np.r_[diagnostics.margins(6), diagnostics.margins(6, test=True)] == pytest.approx(
        true_class_votes - votes.max(axis=1)
    )


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("algorithm", ["SAMME.R", "gentle", "MH"])
def test_real_valued_margins_are_normalized_and_agree_with_predictions(algorithm, n_classes):
    X, y = make_classes(n_classes)
    model = sw.AdaBoostClassifier(sw.Tree(max_depth=2), algorithm=algorithm, n_estimators=10).fit(X, y)
    margins = Diagnostics(model, X, y).margins()
    assert np.abs(margins).max() < 1
    assert np.array_equal(margins > 0, model.predict(X) == y)


def test_gradient_boosting_has_no_margins():
    diagnostics = Diagnostics(
        sw.GradientBoostingClassifier(n_estimators=2).fit(*make_classes(2)), *make_classes(2)
    )
    assert (diagnostics.has_margins, diagnostics.margin_bound(0.1), diagnostics.test_bounds()) == (
        False,
        None,
        [],
    )
    with pytest.raises(ValueError, match="AdaBoostClassifier"):
        diagnostics.margins()
