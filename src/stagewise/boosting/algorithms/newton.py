"""Second-order boosting with a regularised objective (Chen and Guestrin 2016).

With G and H a leaf's sums of −∂L/∂F and ∂²L/∂F², and G shrunk towards 0 by the L1 penalty:

    value = G / (H + λ),   gain of a split = Σ over both children of G² / (H + λ), minus the parent's
    F ← F + learning_rate · value

Any other regressor is fitted to each row's G / H, with weight H.
"""

from dataclasses import replace

from stagewise.boosting.algorithms.gradient_base import GradientBoostingBase
from stagewise.boosting.problem import Penalty
from stagewise.boosting.rule import Task
from stagewise.objectives.losses import Loss


class NewtonBoosting(GradientBoostingBase):
    """Newton boosting, with the objective of XGBoost."""

    name = "Newton boosting"
    second_order = True

    def __init__(self, task: Task, loss: Loss, penalty: Penalty, subsample_fraction: float = 1.0) -> None:
        # Multiplying every hessian by c is the same as dividing λ, the minimum H and each value by it.
        c = loss.hessian_factor
        penalty = replace(
            penalty,
            l2=penalty.l2 / c,
            min_weight=penalty.min_weight / c,
            min_gain=penalty.min_gain * c,
            max_value=loss.max_step * c,
        )
        super().__init__(task, loss, penalty, subsample_fraction)
        self.learning_rate /= c
