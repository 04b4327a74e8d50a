"""The fitted additive model, and the computation of its raw scores."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.model.linear import LinearPredictor, LinearTerm
from stagewise.model.predictor.forest import Forest
from stagewise.model.predictor.kernels import predict_row
from stagewise.model.terms import Term, compute_term_outputs, predict_leaves
from stagewise.model.tree import FittedTree
from stagewise.runtime.span import Floats
from stagewise.runtime.threads import resolve_thread_count


@dataclass
class Ensemble:
    """A sequence of boosting rounds, each a list of terms.

    The raw scores are ``baseline``, shape (n_scores,), plus the output of every term. A classifier's are
    log-odds or logits. If ``median`` is true, as in AdaBoost.R2, the single score is instead the median of
    the weak learners' predictions, weighted by `Term.step`.
    """

    baseline: Floats
    rounds: list[list[Term]]
    median: bool = False

    def __len__(self) -> int:
        return len(self.rounds)

    def __getstate__(self) -> dict[str, Any]:
        return {"baseline": self.baseline, "rounds": self.rounds, "median": self.median}

    @cached_property
    def terms(self) -> list[Term]:
        """The terms of all rounds, in order."""
        return [term for terms in self.rounds for term in terms]

    @cached_property
    def steps(self) -> Floats:
        """The weight of each term, shape (n_terms,)."""
        return np.array([term.step for term in self.terms])

    def truncated(self, n_rounds: int) -> Ensemble:
        """Return the ensemble of the first `n_rounds` rounds, which shares their terms."""
        return Ensemble(self.baseline, self.rounds[:n_rounds], self.median)

    def compute_scores(self, inputs: FeatureMatrix, n_threads: int = 1) -> Floats:
        """Return the raw scores, shape (n_rows, n_scores)."""
        if self._sum_predictor is None:
            return next(self.iterate_staged_scores(inputs, n_threads, [len(self)]))
        scores = self._baseline_row.repeat(inputs.matrix.shape[0], 0)
        self._sum_predictor.add_scores(inputs.matrix, scores, 0, None, n_threads)
        return scores

    def try_row_scores(self, X: Any) -> Floats | float | None:
        """Return the scores of one row of floats, shape (1, n_scores), or a float if n_scores is 1.

        Return None if `compute_scores` is needed: X has an infinity, or the trees have no packed layout.
        """
        packed, feature_count, baseline = self._row_arguments
        if packed is None or X.size < feature_count:
            return None
        if baseline is not None:
            score = predict_row(X, packed, baseline, None)
            return score if score == score else None
        scores = self._baseline_row.copy()
        return scores if predict_row(X, packed, 0.0, scores) == 0 else None

    def try_scores(self, X: Any, n_jobs: int | None) -> Floats | None:
        """Return the raw scores of a dense X, or None if it has an infinity or `is_tree_sum` is false.

        Each thread checks the rows that it predicts, which saves a serial pass over X.
        """
        if type(forest := self._sum_predictor) is not Forest:
            return None
        scores = self._baseline_row.repeat(len(X), 0)
        n_threads = resolve_thread_count(n_jobs) if len(X) > 64 else 1
        return scores if forest.add_checked_scores(X, scores, n_threads) else None

    @property
    def is_tree_sum(self) -> bool:
        """Whether the scores are a sum of built-in trees."""
        return type(self._sum_predictor) is Forest

    @cached_property
    def _row_arguments(self) -> tuple[Any, int, float | None]:
        """The packed trees, the number of features that they read, and the baseline if it is one value."""
        if type(forest := self._sum_predictor) is not Forest or forest.n_outputs > len(self.baseline):
            return None, 0, None
        baseline = float(self.baseline[0]) if len(self.baseline) == 1 else None
        return forest.predictor.row_layout, forest.predictor.n_features, baseline

    def iterate_staged_scores(
        self, inputs: FeatureMatrix, n_threads: int = 1, stages: Any = None
    ) -> Iterator[Floats]:
        """Yield the raw scores after each of the increasing round counts `stages`, by default every round.

        Each has shape (n_rows, n_scores). The next stage overwrites the array.
        """
        stages = range(1, len(self) + 1) if stages is None else stages
        if self.median:
            yield from self._iterate_staged_medians(inputs, n_threads, stages)
            return
        scores, first = self._baseline_row.repeat(len(inputs), 0), 0
        ends = [self._term_ends[stage] for stage in stages]
        if self.forest is not None:
            yield from self.forest.add_staged_scores(inputs.matrix, scores, ends, n_threads)
            return
        for last in ends:
            if self._sum_predictor is not None:
                self._sum_predictor.add_scores(inputs.matrix, scores, first, last, n_threads)
            else:
                for term in self.terms[first:last]:
                    term.add_to(scores, predict_leaves(term.member, inputs))
            yield scores
            first = last

    def _iterate_staged_medians(self, inputs: FeatureMatrix, n_threads: int, stages: Any) -> Iterator[Floats]:
        predictions: list[Floats] = []
        for stage in stages:
            if self.forest is not None:
                medians = self.forest.compute_weighted_median(inputs.matrix, self.steps, stage, n_threads)
                yield medians[:, None]
                continue
            for term in self.terms[len(predictions) : stage]:
                leaf_indices, leaf_values = predict_leaves(term.member, inputs)
                predictions.append(leaf_values[leaf_indices, 0])
            yield compute_weighted_median(np.column_stack(predictions), self.steps[:stage])[:, None]

    @cached_property
    def _term_ends(self) -> list[int]:
        """The number of terms in the first 0, 1, 2, ... rounds."""
        return np.cumsum([0, *map(len, self.rounds)]).tolist()

    @cached_property
    def _baseline_row(self) -> Floats:
        return np.array(self.baseline, np.float64, ndmin=2)

    @cached_property
    def _sum_predictor(self) -> Forest | LinearPredictor | None:
        """A predictor that sums all terms in one pass over the rows, or None if there is none."""
        if self.median:
            return None
        linear = [
            (term.member, term.step, term.column)
            for term in self.terms
            if isinstance(term.member, LinearTerm) and term.link == "value"
        ]
        return LinearPredictor(linear) if 0 < len(linear) == len(self.terms) else self.forest

    @cached_property
    def forest(self) -> Forest | None:
        """The result of `build_forest` for all terms."""
        return build_forest(self.terms, self.median)


def build_forest(terms: list[Term], median: bool = False) -> Forest | None:
    """Return a `Forest` of `terms`, or None unless all are trees whose outputs have the same width."""
    trees = [term.member for term in terms if isinstance(term.member, FittedTree)]
    if len(trees) < len(terms) or not trees:
        return None
    # Consecutive trees with the same link and width are transformed in one NumPy call.
    keys = [(term.link, tree.values.shape[1]) for term, tree in zip(terms, trees, strict=True)]
    results, first = [], 0
    for (link, _), run in groupby(keys):
        group = slice(first, first := first + len(list(run)))
        tree_values = [tree.values for tree in trees[group]]
        values, node_counts = np.concatenate(tree_values), np.array(list(map(len, tree_values)))
        steps = np.array([term.step for term in terms[group]]).repeat(node_counts)[:, None]
        starts = np.array([term.column for term in terms[group]], np.int32).repeat(node_counts)
        results.append((values, starts) if median else compute_term_outputs(link, values, steps, starts))
    outputs, columns = zip(*results, strict=True)
    if len({output.shape[1] for output in outputs}) > 1:
        return None
    return Forest(trees, np.concatenate(outputs), np.concatenate(columns))


def compute_weighted_median(predictions: Floats, weights: Floats) -> Floats:
    """Return the weighted median of each row of `predictions`, which has shape (n_rows, len(weights)).

    That is the lowest prediction at which the cumulative weight reaches half of the total.
    """
    order = np.argsort(predictions, axis=1)
    cumulative = np.cumsum(weights[order], axis=1)
    rows = np.arange(len(predictions))
    return predictions[rows, order[rows, (cumulative >= 0.5 * cumulative[:, -1:]).argmax(axis=1)]]
