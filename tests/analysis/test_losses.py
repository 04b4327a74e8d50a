"""Per-row losses, compared with their textbook formulas."""

import numpy as np
import pytest

import stagewise as sw
from stagewise.analysis.losses import LossEvaluator, get_reported_loss


@pytest.mark.parametrize(
    ("loss", "formula"),
    [
        ("squared_error", np.square),
        ("absolute_error", np.abs),
        ("quantile", lambda residuals: np.maximum(0.8 * residuals, -0.2 * residuals)),
    ],
)
def test_regression_row_losses_match_formula(make_regression_data, loss, formula):
    X, y, _ = make_regression_data()
    model = sw.GradientBoostingRegressor(loss=loss, alpha=0.8, n_estimators=3).fit(X, y)
    evaluator, predicted = (
        LossEvaluator(model, get_reported_loss(model), y, np.ones(len(y))),
        model.predict(X),
    )
    assert evaluator.compute_row_losses(predicted[:, None], 3) == pytest.approx(formula(y - predicted))
