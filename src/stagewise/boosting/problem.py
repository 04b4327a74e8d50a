"""What a boosting algorithm asks a weak learner to fit."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from stagewise.runtime.span import Floats, Ints, Ints32


class InteractionConstraints(NamedTuple):
    """The columns that one path of a tree may use: any ``max_order`` (1 or 2), or those of one group."""

    max_order: int = 0
    groups: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True, eq=False)
class Penalty:
    """The regularisation and constraints that an algorithm imposes on a tree.

    Attributes
    ----------
    l1, l2 : float
        The L1 and L2 penalties on leaf values.
    min_weight, max_value : float
        The minimum sum of weights (hessians) in a leaf, and the maximum absolute value of a leaf.
    min_gain : float
        Splits with a lower gain are pruned.
    monotone : array of shape (n_features,) or None
        1 or -1 where the output must increase or decrease with a feature, and otherwise 0.
    interactions : InteractionConstraints or None
    relative : tuple of str
        The names of the fields that are multiples of the data's hessian scale, and not absolute.
    """

    l1: float = 0.0
    l2: float = 0.0
    min_weight: float = 0.0
    max_value: float = math.inf
    min_gain: float = 0.0
    monotone: Ints | None = None
    relative: tuple[str, ...] = ()
    interactions: InteractionConstraints | None = None

    def rescale(self, weight_scale: float, hessian_scale: float) -> Penalty:
        """Return absolute penalties for weights that have been divided by ``weight_scale``."""
        scaled: dict[str, Any] = {
            name: getattr(self, name) * hessian_scale
            if name in self.relative
            else min(getattr(self, name) / weight_scale, 1e280)
            for name in ("l1", "l2", "min_weight", "min_gain")
        }
        return replace(self, relative=(), **scaled)


NO_PENALTY = Penalty()


@dataclass(slots=True)
class Problem:
    """The targets and weights that one weak learner is fitted to. Rows of zero weight are excluded.

    Attributes
    ----------
    targets : array of shape (n_rows,)
        Class indices (int32) if ``classes`` is given. Otherwise weighted regression targets,
        ``weights * (target - offset)``, which in Newton boosting are the negative gradients.
    weights : array of shape (n_rows,)
        The non-negative row weights, which in Newton boosting are the hessians.
    classes : array or None
        The class labels that ``targets`` indexes, or None for regression.
    draws : array or None
        The row indices of a bootstrap sample, in which case ``weights`` holds each row's count.
    offset : float
        A constant that was subtracted from the regression target, and is added to the predictions.
    column : int
        The index of the raw score that the fitted estimator will add to.
    penalty : Penalty
        The regularisation and monotonic constraints for a built-in tree.
    steady : bool
        Whether most weights equal the previous round's times ``weight_factors``, which lets a tree update
        its root histogram incrementally.
    weight_factors : pair of floats
        Those multipliers, for class 0 and for the other classes. They may differ only with two classes.
    """

    targets: Any
    weights: Floats
    classes: Any = None
    draws: Ints32 | None = None
    offset: float = 0.0
    column: int = 0
    penalty: Penalty = NO_PENALTY
    steady: bool = False
    weight_factors: tuple[float, float] = (1.0, 1.0)
