"""One fitted tree, as flat arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

NODE = np.dtype(
    [
        ("feature", np.int32),  # -1 in a leaf
        ("left", np.int32),  # greater than the node's index; the right child is left + 1; 0 in a leaf
        ("category_set", np.int32),  # a row of `category_sets`, or -1 for a numeric split
        ("missing_left", np.int32),  # 1 if NaN goes left
        ("threshold", np.float64),  # float64(x) <= threshold goes left; +inf separates NaN from other values
        ("gain", np.float64),  # the decrease in weight * impurity, or in the regularised objective
        ("impurity", np.float64),  # NaN if the grower did not compute it
        ("weight", np.float64),  # the sum of the boosting weights of the tree's round
        ("cover", np.float64),  # the sum of sample_weight (not of hessians) over all training rows
        ("n_rows", np.int64),  # the node's count of the rows that the tree was grown on
    ]
)


@dataclass(slots=True)
class FittedTree:
    """A tree whose root is node 0.

    Attributes
    ----------
    nodes : array of NODE, shape (n_nodes,)
    values : array of shape (n_nodes, n_classes) or (n_nodes, 1)
        Each node's weighted class probabilities, or its regression value.
    category_sets : array of shape (n_sets, 4)
        Category code ``c`` goes left if bit ``c % 64`` of word ``c // 64`` is set.
    seed : int
        The random seed that the tree was grown with.
    """

    nodes: NDArray[Any]
    values: NDArray[np.float64]
    category_sets: NDArray[np.uint64]
    seed: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Return a constructor call, since skops cannot restore slots."""
        return FittedTree, (self.nodes, self.values, self.category_sets, self.seed)
