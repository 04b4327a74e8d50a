"""The nodes of the tree being grown, their sums and their histograms.

Each row contributes a few *statistics*. For classes there is one for each class, to which the row adds its
weight. For gradients they are `GRADIENT`, `WEIGHT` (the hessian) and, for exact splits, `SQUARES`. A last
statistic counts rows, if ``min_samples_leaf`` needs it.

Statistics are rounded to integers, in units that a node's power-of-two *scales* set, so that no sum reaches
2**51. Such sums are exact in float64. They depend on neither the order of the rows nor the threads, a
subtracted histogram has no noise, and a side of a split is empty exactly when its weight is 0.
"""

import math
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from stagewise.runtime.kernel import inline, kernel
from stagewise.runtime.simd import WIDTH
from stagewise.runtime.span import Float64Matrix, Floats, Int64Matrix, Ints, slice_span
from stagewise.runtime.struct import Struct

GRADIENT, WEIGHT, SQUARES = range(3)  # SQUARES sums gradient ** 2 / weight
SUM_BITS = 51
TOTAL_CELL = WIDTH  # of a histogram

# The columns of `NodeTable.magnitudes`: sums of absolute values, then maxima.
MAX_GRADIENT, MAX_WEIGHT, MAX_NEGATED_WEIGHT, N_MAGNITUDES = range(3, 7)

# What became of a node's split search
NO_SPLIT, HAS_SPLIT, NEEDS_RESCALING = range(3)

NODE = np.dtype(
    [
        ("parent", np.int64),
        ("left_child", np.int64),  # 0 in a leaf; the right child follows it
        ("depth", np.int64),
        ("seed", np.int64),
        ("n_rows", np.int64),  # of positive weight, on all workers
        ("n_routed_rows", np.int64),  # including those of zero weight
        ("output_index", np.int64),  # in the fitted tree
        # Fixed-point units
        ("gradient_scale", np.float64),
        ("weight_scale", np.float64),
        ("squares_scale", np.float64),
        ("gradient_step", np.float64),  # what a narrow histogram rounds to, in those units; 0 if it is wide
        ("weight_step", np.float64),
        ("has_underflow", np.int64),  # whether some row weighs less than one unit
        ("is_rescaled", np.int64),  # whether the scales were chosen for this node, and not inherited
        # The grower's plan
        ("is_coarse", np.int64),  # whether the inherited scales leave its sums too few digits
        ("is_summed", np.int64),  # whether the backend is to sum the node's rows
        ("is_searched", np.int64),
        ("histogram", np.int64),  # an index into the pool, or -1
        ("sibling_histogram", np.int64),  # the parent's, from which this node's is to be subtracted, or -1
        # Constraints on the leaf values
        ("min_value", np.float64),
        ("max_value", np.float64),
        # The best split
        ("status", np.int64),
        ("feature", np.int64),
        ("threshold", np.float64),  # NaN for a split on categories
        ("missing_left", np.int64),
        ("has_missing", np.int64),
        ("gain", np.float64),
    ],
    align=True,
)
Node = Annotated[Any, NODE]


class NodeTable(Struct):
    """What all workers know of each node. Node 0 is the root."""

    records: Annotated[NDArray[Any], NODE]
    sums: Float64Matrix  # by node and statistic
    left_sums: Float64Matrix
    magnitudes: Float64Matrix
    category_sets: Int64Matrix  # four words of the bins that go left, then four of those that go right
    batch: Ints  # the nodes that the current step applies to
    histograms: Float64Matrix  # by (pool index, statistic) and cell: each feature's cumulative sums
    n_classes: int  # 0 for gradients
    n_statistics: int
    count_index: int  # the statistic that counts rows, or -1
    has_squares: bool
    is_bootstrap: bool  # whether a weight is a number of copies of its row
    # Sums stand for weights of sum * weight_factors[statistic] * weight_factors[-1] / weight_scale.
    weight_factors: Floats


@inline
def get_histogram(nodes: NodeTable, pool_index: int) -> Float64Matrix:
    """Return one histogram of the pool, by statistic and cell."""
    return slice_span(
        nodes.histograms, pool_index * nodes.n_statistics, (pool_index + 1) * nodes.n_statistics
    )


@kernel
def sum_weight(nodes: NodeTable, sums: Floats) -> float:
    """Return the weight in ``sums``, in fixed-point units."""
    weight = 0.0 if nodes.n_classes else sums[WEIGHT]
    for k in range(nodes.n_classes):
        weight += sums[k] * nodes.weight_factors[k]
    return weight


@inline
def get_weight_unit(nodes: NodeTable, node: Node) -> float:
    """Return the weight that one of a node's fixed-point units stands for."""
    return nodes.weight_factors[nodes.n_statistics] / node.weight_scale


@inline
def get_gain_unit(nodes: NodeTable, node: Node) -> float:
    """Return the gain that 1 in a node's fixed-point units stands for."""
    if nodes.n_classes:
        return get_weight_unit(nodes, node)
    return node.weight_scale / node.gradient_scale / node.gradient_scale


@inline
def get_squares_unit(node: Node) -> float:
    """Return one unit of `SQUARES` as a gain in fixed-point units."""
    return (node.gradient_scale / node.weight_scale) * (node.gradient_scale / node.squares_scale)


@inline
def count_samples(nodes: NodeTable, index: int) -> int:
    """Return a node's number of rows, counting each copy in a bootstrap sample."""
    node = nodes.records[index]
    return (
        int(sum_weight(nodes, nodes.sums[index]) / node.weight_scale + 0.5)
        if nodes.is_bootstrap
        else node.n_rows
    )


@kernel
def choose_scale(total: float, n_bits: int) -> float:
    """Return the largest power of two that keeps ``total`` a little under ``2 ** n_bits``.

    The margin leaves room for rounding. It also moves the steps away from round totals such as 1, where
    the order of a float sum would decide the scale.
    """
    return math.ldexp(1.0, min(n_bits - math.frexp(total * 1.0371)[1], 1023))


@inline
def is_category_left(nodes: NodeTable, index: int, bin_index: int) -> int:
    """Return whether a split on categories sends a bin left. Bins that it never saw follow missing values."""
    sets, word, bit = nodes.category_sets[index], bin_index >> 6, bin_index & 63
    return (~sets[4 + word] if nodes.records[index].missing_left else sets[word]) >> bit & 1
