"""MadaBoost (Domingo and Watanabe 2000): AdaBoost with each row's weight capped at its initial value."""

import numpy as np
from sklearn.datasets import make_classification

from stagewise import AdaBoostClassifier, Degenerate, Problem, Rule, Term, Tree


class MadaBoost(Rule):
    """For two classes: wᵢ = wᵢ⁰ · min(1, exp(−marginᵢ)), so mislabelled rows cannot dominate."""

    name, answers = "MadaBoost", ("class",)
    margins = 0.0

    def pose(self):
        weights = self.task.weights * np.exp(-np.maximum(self.margins, 0))
        return [Problem(self.task.y, weights, self.task.classes)]

    def step(self, problem, member, readout):
        is_incorrect = readout.table.argmax(axis=1)[readout.cells] != self.task.y
        error = np.average(is_incorrect, weights=problem.weights)
        if error >= 0.5:
            raise Degenerate("the weak learner was no better than chance")
        self.record = {"error": error}
        return Term(member, "vote", self.task.learning_rate * np.log((1 - error) / max(error, 1e-10)))

    def update(self, problem, term, readout):
        is_correct = readout.table.argmax(axis=1)[readout.cells] == self.task.y
        self.margins = self.margins + np.where(is_correct, term.step, -term.step) / 2
        self.finished = "a weak learner had zero training error" if is_correct.all() else None


if __name__ == "__main__":
    X, y = make_classification(6000, 10, flip_y=0, random_state=0)
    y_noisy = y ^ (np.random.default_rng(0).random(len(y)) < 0.2)
    for name, rule in {"AdaBoost": "SAMME", "MadaBoost": MadaBoost}.items():
        model = AdaBoostClassifier(Tree(2), n_estimators=300, algorithm=rule).fit(X[:1000], y_noisy[:1000])
        print(f"{name}: accuracy {model.score(X[1000:], y[1000:]):.1%} on noise-free test labels")
