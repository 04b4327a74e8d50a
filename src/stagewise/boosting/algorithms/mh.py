"""AdaBoost.MH (Schapire and Singer 1999): one binary problem for each class, or for each label.

As in Friedman, Hastie and Tibshirani (2000), each problem has its own weak learners. With W₊ and W₋ the
fractions of that problem's weight in a leaf's positive and negative rows:

    f = learning_rate · ½ ln((W₊ + ε) / (W₋ + ε)),   wᵢ ← wᵢ · exp(−yᵢ f(xᵢ))

A weak learner that gives no probabilities is boosted by discrete AdaBoost instead.
"""

from stagewise.boosting.algorithms.one_vs_rest import OneVsRest
from stagewise.boosting.algorithms.real import RealAdaBoost
from stagewise.boosting.algorithms.samme import DiscreteAdaBoost
from stagewise.boosting.rule import Rule, Task

# The paper's 1 / n_rows would make a row of weight 2 differ from two duplicates of it.
_SMOOTHING = 1e-4


class AdaBoostMH(OneVsRest):
    """AdaBoost.MH, which minimises a bound on the Hamming loss."""

    name = "AdaBoost.MH"
    answers = ("probabilities", "class")

    def create_binary_rule(self, task: Task) -> Rule:
        return RealAdaBoost(task, _SMOOTHING) if task.answer == "probabilities" else DiscreteAdaBoost(task)
