"""The built-in decision tree as a weak learner: its parameters, and the adapter to the tree builder."""

import math
import warnings
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from stagewise.boosting.learners.base import Learner, TrainingData
from stagewise.boosting.problem import InteractionConstraints, Penalty, Problem
from stagewise.data.binning import MAX_BINS
from stagewise.data.dataset import Dataset
from stagewise.data.dataset_builder import build_dataset
from stagewise.data.schema import Schema
from stagewise.distributed.communicator import ParallelContext
from stagewise.model.terms import OutputType, Readout
from stagewise.model.tree import FittedTree
from stagewise.runtime.span import Ints32
from stagewise.tree.builder import MultiOutputBuilder, TreeBuilder
from stagewise.tree.cpu.refinement import choose_bin_counts
from stagewise.tree.leaf_sums import LeafSums
from stagewise.tree.parameters import ENTROPY, ERROR, GINI, TreeParameters
from stagewise.tree.pruning import prune_tree, set_covers
from stagewise.validation import (
    IS_NONE,
    integer_range,
    one_of,
    real_range,
    resolve_max_features,
    validate_parameters,
)

CLASS_CRITERIA = {"gini": GINI, "entropy": ENTROPY, "log_loss": ENTROPY, "error": ERROR}
TREE_PARAMETERS = {
    "max_depth": integer_range(1) | IS_NONE,
    "criterion": one_of("auto", *CLASS_CRITERIA, "squared_error"),
    "max_leaf_nodes": integer_range(2) | IS_NONE,
    "min_samples_split": integer_range(2) | real_range(0, 1, "()"),
    "min_samples_leaf": integer_range(1) | real_range(0, 1, "()"),
    "min_weight_fraction_leaf": real_range(0, 0.5, "[]"),
    "min_impurity_decrease": real_range(0),
    "max_features": integer_range(1) | real_range(0, 1, "(]") | one_of("sqrt", "log2", None),
    "max_categories": integer_range(1) | IS_NONE,
    "splitter": one_of("best", "random"),
    "max_bins": integer_range(2, MAX_BINS + 1) | IS_NONE,
}


class Tree(BaseEstimator):
    """A decision tree as a weak learner, with exact splits, missing values and categories.

    Parameters that scikit-learn's trees also have keep their meaning.

    Parameters
    ----------
    max_depth : int or None, default=1
        The maximum depth, or None for no limit.
    criterion : {"auto", "gini", "entropy", "log_loss", "error", "squared_error"}, default="auto"
        The impurity measure. ``"auto"`` is Gini for classification and squared error for regression.
        ``"error"`` is the weighted misclassification rate of textbook AdaBoost.
    max_leaf_nodes : int or None, default=None
        Grow best-first, up to this many leaves. ``max_depth`` still applies.
    min_samples_split, min_samples_leaf : int or float, default=2 and 1
        The minimum number of rows in a node that is split, and in a leaf. A float below 1 is a fraction
        of the rows.
    min_weight_fraction_leaf : float, default=0.0
        The minimum fraction of the round's total weight in a leaf.
    min_impurity_decrease : float, default=0.0
        The minimum decrease in impurity, times the node's fraction of the weight, for a split.
    max_features : int, float, "sqrt", "log2" or None, default=None
        The number of randomly drawn features that each node considers.
    max_categories : int or None, default=None
        The maximum number of categories that a split separates from the rest. A small value limits
        overfitting on high-cardinality features. None finds the best partition.
    splitter : {"best", "random"}, default="best"
        ``"random"`` considers one random threshold per feature.
    max_bins : int or None, default=None
        Split only between histogram bins, at most this many per feature (up to 255; 256 means the same).
        None finds exact splits, except in distributed training, where it means 255.

    Examples
    --------
    >>> from stagewise import AdaBoostClassifier, Tree
    >>> model = AdaBoostClassifier(Tree(max_depth=2)).fit([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0])
    >>> model.predict([[0, 1], [1, 1]])
    array([1, 0])
    """

    def __init__(
        self,
        max_depth: int | None = 1,
        *,
        criterion: str = "auto",
        max_leaf_nodes: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        min_impurity_decrease: float = 0.0,
        max_features: float | str | None = None,
        max_categories: int | None = None,
        splitter: str = "best",
        max_bins: int | None = None,
    ) -> None:
        self.max_depth = max_depth
        self.criterion = criterion
        self.max_leaf_nodes = max_leaf_nodes
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.min_impurity_decrease = min_impurity_decrease
        self.max_features = max_features
        self.max_categories = max_categories
        self.splitter = splitter
        self.max_bins = max_bins

    def check(self) -> None:
        """Validate the parameters, and warn if ``max_depth=1`` overrides ``max_leaf_nodes``."""
        validate_parameters(self, TREE_PARAMETERS)
        if self.max_depth == 1 and (self.max_leaf_nodes or 2) > 2:
            warnings.warn(
                f"Tree(max_leaf_nodes={self.max_leaf_nodes}) grows stumps, since max_depth is 1. "
                "Pass max_depth=None to limit the leaves alone.",
                stacklevel=2,
            )


class TreeLearner(Learner):
    """Fits `Tree`. It bins the features on the first call, and reuses its builders' buffers afterwards."""

    n_seeds = 1

    def __init__(self, tree: Tree, training: TrainingData, output_type: OutputType) -> None:
        self.output_type, self._tree = output_type, tree
        self._training, self._parallel = training, training.parallel
        self._max_bins = tree.max_bins and min(tree.max_bins, MAX_BINS)
        if self._parallel.communicator is not None:  # exact splits would need the other workers' rows
            self._max_bins = self._max_bins or MAX_BINS
        self._builders: dict[Any, TreeBuilder] = {}
        self._multi_output_builders: dict[Any, MultiOutputBuilder] = {}
        # With fewer outputs left, or with other workers, all threads share each tree.
        n_threads, is_local = self._parallel.pool.size, self._parallel.communicator is None
        self._min_batch_size = n_threads // 2 + 1 if n_threads > 1 and is_local else math.inf
        self._problems: Sequence[Problem] = ()
        self._pending_trees: dict[int, tuple[FittedTree, Ints32]] = {}
        self._cover_sums: LeafSums | None = None  # of the sample weights, which boosting has not changed
        if training.weights is not None:
            self._cover_sums = LeafSums(self._parallel, np.ascontiguousarray(training.weights))

    def begin_round(self, problems: Sequence[Problem]) -> None:
        self._problems, self._pending_trees = problems, {}

    def fit(self, problem: Problem, seeds: Sequence[int]) -> tuple[FittedTree, Readout]:
        """Return a tree, and each training row's leaf."""
        pending = self._pending_trees.pop(problem.column, None)
        tree, leaves = pending or self._grow_tree(problem, seeds[0])
        tree.seed = seeds[0]
        if self._cover_sums:
            set_covers(tree.nodes, self._cover_sums.compute(leaves, len(tree.nodes)))
        if problem.penalty.min_gain:
            tree, new_indices = prune_tree(tree, problem.penalty.min_gain)
            leaves = new_indices.take(leaves)
        if problem.offset:
            tree.values += problem.offset
        return tree, Readout(leaves, tree.values)

    def get_dataset(self, n_classes: int) -> Dataset:
        """Return the cached binned features. For exact splits, the first caller determines the bin counts."""
        training, matrix = self._training, self._training.inputs.matrix
        if self._max_bins not in training.datasets:
            n_leaves = self._tree.max_leaf_nodes or 2 ** min(self._tree.max_depth or 30, 30)
            if self._max_bins:
                max_bins = np.full(matrix.shape[1], self._max_bins)
            else:
                max_bins = choose_bin_counts(matrix, n_classes, n_leaves)
            training.datasets[self._max_bins] = build_dataset(
                matrix,
                training.is_categorical,
                max_bins,
                not self._max_bins,
                self._parallel,
                training.global_row_indices,
            )
        return training.datasets[self._max_bins]

    def _grow_tree(self, problem: Problem, seed: int) -> tuple[FittedTree, Ints32]:
        """Return a tree and each row's leaf. With several outputs, grow a batch, one per thread."""
        n_classes = 0 if problem.classes is None else len(problem.classes)
        key = n_classes, problem.draws is not None, problem.penalty
        if len(self._problems) - problem.column < self._min_batch_size:
            if (builder := self._builders.get(key)) is None:
                builder = self._builders[key] = self._create_builder(*key, self._parallel)
            _load_problem(builder, problem)
            return builder.grow(seed + (problem.column << 32)), builder.backend.leaves
        pool = self._parallel.pool
        if key not in self._multi_output_builders:
            builders = [self._create_builder(*key, ParallelContext()) for _ in range(pool.size)]
            self._multi_output_builders[key] = MultiOutputBuilder(builders, pool)
        multi_output = self._multi_output_builders[key]
        batch = self._problems[problem.column : problem.column + pool.size]
        for builder, item in zip(multi_output.builders, batch, strict=False):
            _load_problem(builder, item)
        trees = multi_output.grow([seed + (item.column << 32) for item in batch])
        for tree, builder, item in zip(trees, multi_output.builders, batch, strict=False):
            self._pending_trees[item.column] = tree, builder.backend.leaves
        return self._pending_trees.pop(problem.column)

    def _create_builder(
        self, n_classes: int, is_bootstrap: bool, penalty: Penalty, parallel: ParallelContext
    ) -> TreeBuilder:
        """Return a builder with the `Tree` parameters and ``penalty`` resolved against the data."""
        tree, dataset = self._tree, self.get_dataset(n_classes)
        n_rows, n_features = parallel.total(dataset.n_rows), self._training.schema.n_encoded_features

        def count_rows(size: float) -> int:
            return min(int(size) if isinstance(size, Integral) else math.ceil(size * n_rows), 2**61)

        # A split that gains nothing may lead to one that does, but only in a node that is known to be impure.
        allows_no_gain = (n_classes or dataset.bins.is_exact) and not (penalty.l1 or penalty.l2)
        parameters = TreeParameters(
            criterion=CLASS_CRITERIA.get(tree.criterion, GINI),
            max_depth=min(tree.max_depth or n_rows, n_rows),
            max_leaves=min(tree.max_leaf_nodes or 0, n_rows),
            min_samples_split=max(count_rows(tree.min_samples_split), 2 * count_rows(tree.min_samples_leaf)),
            min_samples_leaf=count_rows(tree.min_samples_leaf),
            min_weight_fraction=tree.min_weight_fraction_leaf,
            min_weight=penalty.min_weight,
            min_impurity_decrease=tree.min_impurity_decrease,
            min_gain=-math.inf if allows_no_gain else 0.0,
            max_features=min(resolve_max_features(tree.max_features, n_features) or n_features, n_features),
            max_categories=min(tree.max_categories or 0, MAX_BINS),
            is_random=tree.splitter == "random",
            l1=penalty.l1,
            l2=penalty.l2,
            max_value=penalty.max_value,
            monotone=np.empty(0, np.int64)
            if penalty.monotone is None
            else np.pad(penalty.monotone, (0, n_features - len(penalty.monotone))),
            **_encode_interactions(penalty.interactions, self._training.schema),
        )
        return TreeBuilder(dataset, parameters, parallel, n_classes, is_bootstrap)


def _encode_interactions(constraints: InteractionConstraints | None, schema: Schema) -> dict[str, Any]:
    """Return the fields of `TreeParameters` for ``constraints``. A derived feature counts as its source."""
    max_order, groups = constraints or InteractionConstraints()
    sources = (
        [*range(schema.n_features), *(feature.source for feature in schema.get_derived_columns().values())]
        if constraints
        else []
    )
    masks = np.zeros((schema.n_features, -(-len(groups) // 64)), np.uint64)
    for index, group in enumerate(groups):
        masks[list(group), index // 64] |= np.uint64(1 << index % 64)
    return {
        "interaction_sources": np.array(sources, np.int64),
        "interaction_groups": masks.view(np.int64),
        "max_interaction_order": max_order,
    }


def _load_problem(builder: TreeBuilder, problem: Problem) -> None:
    if problem.classes is None:
        builder.backend.set_gradients(problem.targets, problem.weights)
    else:
        factors = problem.weight_factors if problem.steady and problem.draws is None else None
        builder.backend.set_labels(problem.targets, problem.weights, problem.column, factors)
