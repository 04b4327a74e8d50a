"""The one-versus-rest reduction of a multiclass or multilabel target to binary problems."""

from abc import abstractmethod
from dataclasses import replace

import numpy as np

from stagewise.boosting.problem import Problem
from stagewise.boosting.rule import PERFECT_FIT_REASON, Degenerate, Rule, Task
from stagewise.model.terms import FittedEstimator, Readout, Term


class OneVsRest(Rule):
    """Runs a binary algorithm for each class or label. The history holds the means over those algorithms."""

    uses_random = False

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        tasks = [task]
        if task.n_scores > 1:
            indicators = task.y.T if task.y.ndim == 2 else (task.y == k for k in range(task.n_scores))
            tasks = [replace(task, y=y.astype(np.int32), classes=np.arange(2)) for y in indicators]
        self._rules = [self.create_binary_rule(binary_task) for binary_task in tasks]
        self._n_failures = 0

    @abstractmethod
    def create_binary_rule(self, task: Task) -> Rule:
        """Return the algorithm for ``task``, which has two classes."""

    def pose(self) -> list[Problem]:
        self._n_failures = 0
        problems = [problem for rule in self._rules for problem in rule.pose()]
        for column, problem in enumerate(problems if len(problems) > 1 else ()):
            problem.column = column
        return problems

    def step(self, problem: Problem, member: FittedEstimator, readout: Readout) -> Term:
        term = self._rules[problem.column].step(problem, member, readout)
        term.column = problem.column
        return term

    def give_up(self, problem: Problem, member: FittedEstimator, refusal: Degenerate) -> Term:
        """Return a term of weight 0, unless every class has failed in this round."""
        self._n_failures += 1
        if self._n_failures == len(self._rules):
            raise refusal
        self._rules[problem.column].record = {"error": 0.5, "vote": 0.0}
        return Term(member, "vote", 0.0, problem.column)

    def update(self, problem: Problem, term: Term, readout: Readout) -> None:
        rules = self._rules
        rules[term.column].update(problem, term, readout)
        if term.column == len(rules) - 1:
            records = [rule.record for rule in rules]
            self.record = {key: sum(record[key] for record in records) / len(rules) for key in records[0]}
            self.finished = PERFECT_FIT_REASON if all(rule.finished for rule in rules) else None
