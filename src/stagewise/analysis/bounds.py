"""AdaBoost's margins and error bounds. A bound is computed only where its theorem's assumptions hold."""

import math
from bisect import bisect_left
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from stagewise.analysis.replay import Columns, Replay, compute_clipped_exp
from stagewise.boosting.learners.factory import as_estimator_list
from stagewise.data.labeled_data import LabeledData
from stagewise.model.ensemble import Ensemble
from stagewise.model.terms import Term
from stagewise.model.tree import FittedTree
from stagewise.runtime.span import Floats


class Bound(NamedTuple):
    """An upper bound on the generalisation error, with a sentence that states it in ``text``.

    A ``value`` above 1 is valid but vacuous, and sets ``exceeds_one``.
    """

    name: str
    value: float
    exceeds_one: bool
    text: str


def compute_margins(scores: Floats, y: NDArray[Any]) -> Floats:
    """Return each row's true class's score minus the highest other score, shape (n_rows,).

    For multilabel ``y``, that is the minimum over the row's labels.
    """
    if y.ndim == 2 or scores.shape[1] == 1:
        return (scores * (2 * y.reshape(scores.shape) - 1)).min(axis=1)
    is_true_class = y[:, None] == np.arange(scores.shape[1])
    return scores[is_true_class] - scores.max(axis=1, where=~is_true_class, initial=-np.inf)


def compute_max_margins(ensemble: Ensemble, is_multilabel: bool) -> Floats | None:
    """Return the largest possible margin after each round, or None if a weak learner is unbounded."""
    increments = []
    for terms in ensemble.rounds:
        outputs = [values for term in terms if (values := _list_extreme_outputs(term)) is not None]
        if len(outputs) < len(terms):
            return None
        if is_multilabel or (len(terms) == 1 and outputs[0].shape[1] == 1):
            increments.append(max(np.abs(values).max() for values in outputs))
        elif len(terms) == 1:
            increments.append(np.ptp(outputs[0], axis=1).max())
        else:
            increments.append(np.ptp(np.concatenate(outputs)))
    return np.cumsum(increments)


def _list_extreme_outputs(term: Term) -> Floats | None:
    """Return rows of outputs that include the extremes of ``term``, or None if those are unknown."""
    if term.link != "vote" and isinstance(term.member, FittedTree):
        return term.outputs(term.member.values[term.member.nodes["feature"] < 0])[0]
    return np.array([[-term.step], [term.step]]) if term.link in ("vote", "balance") else None


def _is_discrete(ensemble: Ensemble) -> bool:
    """Return whether each round is one weak learner that votes for a class."""
    return all(len(terms) == 1 and terms[0].link == "vote" for terms in ensemble.rounds)


def compute_training_bounds(
    ensemble: Ensemble, replay: Replay, is_multilabel: bool
) -> tuple[Columns, Floats | None]:
    """Return the columns alpha, z, z_product and edge_bound that apply, and ln ∏Z if ∏Z bounds the error.

    Z is the sum of the row weights after a round, so ∏Z is the mean of exp(−yF) for any rows and any votes.
    """
    assert replay.log_exponential_loss is not None
    log_product, score_count, columns = replay.log_exponential_loss, len(ensemble.baseline), {}
    if is_discrete := _is_discrete(ensemble):
        columns["alpha"] = ensemble.steps / 2
        if score_count > 1:
            # SAMME's loss is relative to 1/K of the votes, but only half of them ensure a correct class.
            log_product = log_product + (0.5 - 1 / score_count) * np.cumsum(ensemble.steps)
    log_z = np.diff(log_product, prepend=0.0)
    columns["z"] = compute_clipped_exp(log_z)
    if not (is_discrete or is_multilabel or score_count == 1):
        return columns, None
    columns["z_product"] = compute_clipped_exp(log_product)
    exponents = -2 * replay.columns["edge"] ** 2
    # The theorem needs Z ≤ exp(−2γ²) in every round, which holds only for votes close enough to optimal.
    if score_count == 1 and (log_z <= exponents + 1e-12).all():
        columns["edge_bound"] = np.exp(np.cumsum(exponents))
    return columns, log_product


def compute_tree_vc_dimension(leaf_count: int, feature_count: int, has_missing: bool = False) -> int:
    """Bound the VC dimension of trees of L leaves on p features: the largest d with 2^d ≤ (4pd)^(L−1) · 2^L.

    Missing values can go to either child, which turns 4pd into 8pd.

    >>> compute_tree_vc_dimension(2, 10)
    10
    """

    def is_too_large(d: int) -> bool:
        return d > (leaf_count - 1) * math.log2((8 if has_missing else 4) * feature_count * d) + leaf_count

    low, high = 1, 2
    while not is_too_large(high):
        low, high = high, 2 * high
    return low + bisect_left(range(low + 1, high), True, key=is_too_large)


def compute_learner_vc_dimension(model: Any, rows: LabeledData) -> int | None:
    """Bound the weak learners' VC dimension, or return None if the generalisation bounds do not apply."""
    trees = [term.member for term in model.ensemble_.terms]
    if not (
        len(model.classes_) == 2
        and _is_discrete(model.ensemble_)
        and all(isinstance(tree, FittedTree) for tree in trees)
        and not model.schema_.categories
        and not model.schema_.derived  # those enlarge the hypothesis class, and are selected on the rows
        and np.ptp(rows.all_weights) == 0
    ):
        return None
    # The hypothesis class must be fixed before the rows are seen, so its size comes from the parameters.
    max_leaves = max(map(_get_max_leaves, as_estimator_list(model.estimator_)))
    if max_leaves > 2**53:
        return None
    # A warm start may have lowered the limit below the size of earlier trees.
    max_leaves = max(max_leaves, *((len(tree.nodes) + 1) // 2 for tree in trees))
    values = rows.inputs.matrix.data if sparse.issparse(rows.inputs.matrix) else rows.inputs.matrix
    has_missing = bool(np.isnan(np.min(values, initial=0)))
    return compute_tree_vc_dimension(int(max_leaves), model.schema_.n_features, has_missing)


def _get_max_leaves(learner: Any) -> float:
    depth, leaves = getattr(learner, "max_depth", None), getattr(learner, "max_leaf_nodes", None)
    return float(min(math.inf if depth is None else 2 ** min(int(depth), 64), leaves or math.inf))


def compute_margin_bound(fraction: float, rho: float, d: int, m: int, delta: float) -> Bound:
    """Return the bound of Mohri, Rostamizadeh and Talwalkar, which does not grow with the round count.

    ``fraction`` of the ``m`` rows have a margin of at most ``rho``, and the weak learners have VC dimension
    ``d``. The bound holds with probability 1 − ``delta``.
    """
    dimension = min(d, m)  # m rows have at most 2^m labellings
    value = fraction + 2 / rho * math.sqrt(2 * dimension * math.log(math.e * m / dimension) / m)
    value += math.sqrt(math.log(1 / delta) / (2 * m))
    conditions = f"margin {rho:g}, chosen beforehand; d ≤ {d:,}; {m:,} rows"
    return _create_bound("Margin bound", value, delta, conditions)


def compute_vc_bound(error: float, round_count: int, d: int, m: int, delta: float) -> Bound | None:
    """Return Vapnik's bound with Freund and Schapire's VC dimension D of the ensemble, or None if D ≥ m.

    ``error`` is the training error. The other parameters are those of `compute_margin_bound`.
    """
    dimension = 2 * (d + 1) * (round_count + 1) * math.log2(math.e * (round_count + 1))
    if dimension >= m:
        return None
    value = error + math.sqrt((dimension * (math.log(2 * m / dimension) + 1) + math.log(4 / delta)) / m)
    conditions = f"the ensemble's VC dimension ≤ {dimension:,.0f}; {m:,} rows"
    return _create_bound("VC bound", value, delta, conditions)


def _create_bound(name: str, value: float, delta: float, conditions: str) -> Bound:
    text = f"With probability {1 - delta:g}, the generalisation error is at most {value:.3g} ({conditions})."
    return Bound(name, value, value > 1, text + " That exceeds 1, so the bound is vacuous." * (value > 1))
