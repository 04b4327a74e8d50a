"""The hyperparameters of one tree, as kernels read them."""

from stagewise.runtime.span import Int64Matrix, Ints
from stagewise.runtime.struct import Struct

GINI, ENTROPY, ERROR = range(3)


class TreeParameters(Struct):
    """Limits and penalties. Fractions of the row count are already resolved to numbers of rows."""

    criterion: int  # for classes: GINI, ENTROPY or ERROR
    max_depth: int
    max_leaves: int  # 0 for depth-first growth with no limit; otherwise the best split is made first
    min_samples_split: int
    min_samples_leaf: int
    min_weight_fraction: float  # of the root's weight, in each leaf
    min_weight: float
    min_impurity_decrease: float
    min_gain: float  # -inf lets a split with no gain through
    max_features: int
    max_categories: int  # 0 for no limit
    is_random: bool  # whether each feature offers one random threshold
    l1: float
    l2: float
    max_value: float
    monotone: Ints  # 1, -1 or 0 for each feature; empty without constraints
    # Interaction constraints limit the user's columns on a path from the root.
    interaction_sources: (
        Ints  # each feature's column, which differs for a derived one; empty without constraints
    )
    interaction_groups: Int64Matrix  # by column, a bit set of its groups; or of no words
    max_interaction_order: int  # 1 or 2 columns, if there are no groups
