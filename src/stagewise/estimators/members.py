"""An ensemble's weak learners as scikit-learn estimators, and their feature importances."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stagewise.boosting.learners.factory import as_estimator_list, as_tree
from stagewise.data.schema import Schema
from stagewise.model.ensemble import Ensemble
from stagewise.model.linear import LinearTerm
from stagewise.model.terms import Term
from stagewise.model.tree import FittedTree
from stagewise.runtime.span import Floats


def export_weak_learners(ensemble: Ensemble, schema: Schema, weak_learner: Any, classes: Any) -> list[Any]:
    """Return each round's weak learner, or a list of them if the round has several."""
    from stagewise.model.sklearn_tree import as_sklearn_tree  # sklearn.tree is slow to import

    trees = enumerate(map(as_tree, as_estimator_list(weak_learner)))
    tree_parameters = {index: tree.get_params() for index, tree in trees if tree is not None}
    encode = _InputEncoder(schema)

    def export_term(term: Term) -> Any:
        member = term.member
        if isinstance(member, LinearTerm):
            return LinearEstimator(member, schema.n_features, encode)
        if not isinstance(member, FittedTree):
            return member.estimator
        tree_classes, n_outputs = None, member.values.shape[1]
        if term.link != "value":
            member = _normalize_weights(member)
            tree_classes = classes if n_outputs == len(classes) else np.arange(n_outputs)
        # A warm start may have changed the list of learners.
        parameters = tree_parameters.get(term.learner, {}) | {"random_state": member.seed}
        for name in ("max_bins", "max_categories"):
            parameters.pop(name, None)
        if parameters.get("criterion", "auto") == "auto":
            parameters["criterion"] = "squared_error" if tree_classes is None else "gini"
        return as_sklearn_tree(member, schema.n_features, tree_classes, parameters, encode, schema)

    rounds = [[export_term(term) for term in terms] for terms in ensemble.rounds]
    return [learners[0] if len(learners) == 1 else learners for learners in rounds]


def _normalize_weights(tree: FittedTree) -> FittedTree:
    """Return a copy of ``tree`` whose root has weight 1, as in scikit-learn's AdaBoost."""
    nodes = tree.nodes.copy()
    for name in ("weight", "gain"):
        nodes[name] /= tree.nodes["weight"][0]
    return replace(tree, nodes=nodes)


class _InputEncoder:
    """Encodes X for an exported weak learner. As in scikit-learn, X may lack the column names."""

    def __init__(self, schema: Schema) -> None:
        self._named_schema, self._unnamed_schema = schema, replace(schema, names=None)

    def __call__(self, X: Any) -> Any:
        return (self._named_schema if hasattr(X, "columns") else self._unnamed_schema).encode(
            X, "The weak learner"
        )


@dataclass
class LinearEstimator:
    """A fitted `Linear` weak learner."""

    line: LinearTerm
    n_features_in_: int
    _encode: _InputEncoder = field(repr=False)

    def predict(self, X: Any) -> Floats:
        """Return the predictions before the learning rate is applied, shape (n_rows,)."""
        return self.line.predict(self._encode(X))


def compute_importances(ensemble: Ensemble, n_features: int, by_vote: bool) -> Floats:
    """Return each feature's fraction of the total gain or, ``by_vote``, the weighted mean of each term's."""
    gains = np.zeros(n_features)
    votes = ensemble.steps if ensemble.steps.any() else np.ones(len(ensemble.terms))
    for term, vote in zip(ensemble.terms, votes / votes.sum(), strict=True):
        if isinstance(term.member, FittedTree):
            splits = term.member.nodes[term.member.nodes["feature"] >= 0]
            features, term_gains = splits["feature"], splits["gain"]
        elif isinstance(term.member, LinearTerm):
            features, term_gains = np.array([term.member.feature]), np.array([term.member.gain])
        elif len(getattr(term.member.estimator, "classes_", ())) == 1:
            continue
        elif hasattr(term.member.estimator, "feature_importances_"):
            term_gains = np.nan_to_num(term.member.estimator.feature_importances_)
            features = np.arange(len(term_gains))  # it reads X itself, without the derived features
        else:
            raise AttributeError(
                "Unable to compute feature importances since the weak learner, "
                f"{type(term.member.estimator).__name__}, does not have a feature_importances_ attribute."
            )
        np.add.at(gains, features, term_gains / (term_gains.sum() or 1.0) * vote if by_vote else term_gains)
    return gains if by_vote else gains / (gains.sum() or 1.0)
