"""The models that AutoBoost compares. They depend only on the table's size and its number of classes."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stagewise.boosting.algorithms.newton import NewtonBoosting
from stagewise.boosting.algorithms.samme import DiscreteAdaBoost
from stagewise.boosting.learners.tree import Tree
from stagewise.boosting.problem import Penalty
from stagewise.boosting.rule import Task
from stagewise.boosting.trainer import FitConfig
from stagewise.objectives.losses import LogLoss, SquaredError
from stagewise.runtime.span import Ints

_BASE_ROUNDS = 700  # at a learning rate of 0.1
_MIN_BEST_FIRST_PROBE_ROWS = 3000


class Candidate(NamedTuple):
    """A configuration whose ``n_estimators`` is an upper limit, and its description for ``summary_``."""

    description: str
    config: FitConfig


def list_candidates(n_rows: int, n_features: int, classes: Any) -> list[Candidate]:
    """Return the candidates, the most often successful first. ``classes`` is None for regression."""
    n_classes = 0 if classes is None else len(classes)
    # More rows support larger trees and steps. They also make a round more expensive, as more classes do.
    size = min(max(n_rows / 10_000, 0.25), 100.0)
    rate_factor = min(max(size, 1.0) ** 0.25, 2.5) * (2.0 if n_classes > 2 else 1.0 if n_classes else 0.5)
    rate_factor *= 2.0 if n_rows < 200 else 1.0
    learning_rate, n_rounds = 0.1 * rate_factor, round(_BASE_ROUNDS / rate_factor)
    max_categories = int(np.clip(math.sqrt(n_rows / 1000), 1, 32))

    def create_tree(depth: int | None, feature_fraction: float = math.inf, **options: Any) -> Tree:
        """A wide table needs a smaller fraction of its features, and a narrow one at least a few."""
        n_tried = max(feature_fraction * min(n_features, 10 * math.sqrt(n_features)), 3)
        defaults: Any = {"max_features": round(min(n_tried, n_features)), "max_categories": max_categories}
        return Tree(depth, max_bins=int(np.clip(n_rows / 40, 32, 255)), **defaults | options)

    def create_penalty(l2: float) -> Penalty:
        """A row's hessian is 1 under squared error, and about a tenth under log-loss."""
        return (
            Penalty(l2=l2, min_weight=0.1)
            if n_classes
            else Penalty(l2=5 * l2, min_weight=min(n_rows / 100, 10))
        )

    def create_newton(
        name: str,
        tree: Tree,
        penalty: Penalty,
        max_rounds: int = n_rounds,
        rate: float = learning_rate,
        subsample: float = 1.0,
    ) -> Candidate:
        loss = LogLoss(n_classes) if n_classes else SquaredError()
        options = {"loss": loss, "penalty": penalty, "subsample_fraction": subsample}
        config = FitConfig(NewtonBoosting, tree, "number", classes, max_rounds, rate, options)
        return Candidate(f"Newton boosting of {name}", config)

    best_first = create_tree(None, 0.35 if n_classes else 0.55, max_leaf_nodes=round(32 * size**0.4))
    shallow = create_tree(3, max_categories=-(-max_categories // 2))
    randomized = create_tree(round(8 + math.log(size, 4)), 0.5 if n_classes else 1.0, splitter="random")
    # The other candidates' bins are too coarse for a threshold among a column's few most extreme rows.
    stump, stump_penalty = Tree(1, max_categories=max_categories), Penalty(l2=0.3 if n_classes else 1.0)
    candidates = [
        create_newton("small trees", best_first, create_penalty(3.0), subsample=0.8),
        create_newton(
            "shallow trees", shallow, create_penalty(3.0), 2 * n_rounds, subsample=1.0 if n_classes else 0.6
        ),
        create_newton("trees with random splits", randomized, create_penalty(2.0)),
        create_newton("exact stumps", stump, stump_penalty, n_rounds // 2, 2 * learning_rate),
    ]
    if n_classes < 2:
        # Small categories reach a leaf's minimum weight only in groups, so one candidate may form any group.
        tree = create_tree(4, splitter="random", max_categories=None)
        large = create_tree(None, 0.7, max_leaf_nodes=round(100 * size**0.4))
        return [
            *candidates,
            create_newton("shallow trees with random splits", tree, create_penalty(2.0)),
            create_newton(
                "large trees", large, Penalty(l2=1.0, min_weight=2.0), n_rounds // 3, subsample=0.7
            ),
        ]
    min_split, n_tried = max(6, n_rows // 3000), max(round(math.sqrt(n_features)), min(n_features, 2))
    deep = create_tree(40, max_features=n_tried, min_samples_split=2 * min_split)
    deep_randomized = create_tree(
        40, splitter="random", max_features=2 * n_tried, min_samples_split=min_split
    )
    return [
        *candidates,
        Candidate("AdaBoost of deep trees", FitConfig(DiscreteAdaBoost, deep, "class", classes, 300, 0.5)),
        Candidate(
            "AdaBoost of deep trees with random splits",
            FitConfig(DiscreteAdaBoost, deep_randomized, "class", classes, 300, 1.0),
        ),
    ]


def create_probe_config(task: Task, n_features: int) -> FitConfig:
    """Return a quick model for comparing sets of features: a candidate with longer steps.

    On few rows it has shallow trees, since the loss of larger ones varies by more than features change it.
    """
    best_first, shallow = list_candidates(len(task.y), n_features, task.classes)[:2]
    config = (shallow if len(task.y) < _MIN_BEST_FIRST_PROBE_ROWS else best_first).config
    return replace(config, learning_rate=min(2 * config.learning_rate, 0.4) if task.n_classes else 0.2)


def constrain_candidates(candidates: list[Candidate], monotone: Ints | None) -> list[Candidate]:
    """Return the candidates under monotonic constraints, without those that support none."""
    if monotone is None:
        return candidates
    constrained = []
    for description, config in candidates:
        if "penalty" in (options := config.rule_options):
            options = options | {"penalty": replace(options["penalty"], monotone=monotone)}
            constrained.append(Candidate(description, replace(config, rule_options=options)))
    return constrained
