"""Suspected label errors."""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_digits

import stagewise as sw
from stagewise.analysis.diagnostics import Diagnostics


@pytest.mark.parametrize("load_dataset", [load_breast_cancer, load_digits])
def test_most_top_suspects_have_flipped_labels(load_dataset):
    (X, y_true), precisions = load_dataset(return_X_y=True), []
    n_flipped, n_classes = round(0.05 * len(y_true)), y_true.max() + 1
    for seed in range(10):
        random, y = np.random.default_rng(seed), y_true.copy()
        flipped = random.choice(len(y), n_flipped, replace=False)
        y[flipped] = (y[flipped] + random.integers(1, n_classes, n_flipped)) % n_classes
        model = sw.AdaBoostClassifier(sw.Tree(max_depth=3), n_estimators=100, probability="posterior").fit(
            X, y
        )
        precisions.append(np.isin(Diagnostics(model, X, y).suspects(n_flipped)["row"], flipped).mean())
    print(f"{load_dataset.__name__}: {np.mean(precisions):.1%} of the top suspects were flipped")
    assert np.mean(precisions) >= 0.7


@pytest.mark.parametrize("booster", [sw.AdaBoostClassifier, sw.GradientBoostingClassifier])
def test_suspects_keep_row_indices_and_skip_zero_weight_rows(booster):
    X, y, weights = np.arange(40.0)[:, None], np.repeat(["no", "yes"], 20), np.ones(40)
    y[[3, 9]], weights[3] = "yes", 0
    model = booster(n_estimators=2).fit(X, y, weights)
    suspects = Diagnostics(model, X, y, sample_weight=weights).suspects(100)
    assert (suspects["row"][0], suspects["label"][0], suspects["predicted"][0]) == (9, "yes", "no")
    assert sorted(suspects["row"]) == [row for row in range(40) if row != 3]
    assert (np.diff(suspects["suspicion"]) <= 0).all()
