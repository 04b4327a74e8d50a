"""Real AdaBoost (Friedman, Hastie and Tibshirani 2000), and SAMME.R for K classes (Zhu and others 2009).

    pₖ(x) = the weak learner's probability of class k under the weights, at least machine epsilon
    fₖ(x) = learning_rate · (ln pₖ(x) − the mean over the classes of ln p(x))
    wᵢ ← wᵢ · exp(−f of the row's true class)

For two classes that is the textbook's f = ½ ln(p / (1 − p)).
"""

from stagewise.boosting.algorithms.confidence_rated import ConfidenceRatedBoosting, set_probabilities
from stagewise.boosting.problem import Problem
from stagewise.boosting.rule import Task
from stagewise.model.terms import FittedEstimator, Readout, SklearnEstimator, Term
from stagewise.model.tree import FittedTree


class RealAdaBoost(ConfidenceRatedBoosting):
    """Real AdaBoost. ``smoothing`` is a fraction of the total weight to add to each class in each leaf.

    For a weak learner without leaves, it is a lower bound on the probabilities.
    """

    name = "Real AdaBoost"
    answers = ("probabilities",)

    def __init__(self, task: Task, smoothing: float = 0.0) -> None:
        super().__init__(task)
        self.smoothing = smoothing

    def step(self, problem: Problem, member: FittedEstimator, readout: Readout) -> Term:
        if isinstance(member, FittedTree):
            # Use all rows: a leaf that is pure only on a subsample would get almost unbounded log-odds.
            set_probabilities(member.values, self.weights.sum_by_leaf(readout), self.smoothing)
        elif isinstance(member, SklearnEstimator):
            member.min_probability = max(member.min_probability, self.smoothing)
        return Term(member, "log_odds", self.task.learning_rate)
