"""L2Boosting (Bühlmann and Yu 2003): repeated least-squares fitting of the residuals.

fit the weak learner f to y − F by least squares
F ← F + learning_rate · f
"""

import numpy as np

from stagewise.boosting.algorithms.gradient_base import GradientBoostingBase
from stagewise.boosting.rule import Task
from stagewise.objectives.losses import SquaredError
from stagewise.runtime.span import Floats


class L2Boost(GradientBoostingBase):
    """L2Boosting, from the baseline that ``init`` selects: ``"mean"`` or ``"zero"``."""

    name = "L2Boosting"
    second_order = False

    def __init__(self, task: Task, init: str) -> None:
        self._init = init
        super().__init__(task, SquaredError())

    def compute_baseline(self) -> Floats:
        return super().compute_baseline() if self._init == "mean" else np.zeros(1)
