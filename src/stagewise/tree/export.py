"""Write a grown tree in the model's form: nodes in level order, and values in the targets' own units."""

import math
from typing import Annotated, Any

from numpy.typing import NDArray

from stagewise.data.binning import FeatureBins
from stagewise.model.tree import NODE as FITTED_NODE
from stagewise.runtime.kernel import kernel
from stagewise.runtime.span import Float64Matrix, Int64Matrix, Ints
from stagewise.runtime.struct import Struct
from stagewise.tree.criteria import compute_impurity
from stagewise.tree.nodes import (
    NodeTable,
    count_samples,
    get_gain_unit,
    get_weight_unit,
    is_category_left,
    sum_weight,
)
from stagewise.tree.parameters import TreeParameters
from stagewise.tree.search import compute_leaf_value, compute_squared_error

N_STORED_NODES, N_CATEGORY_SETS = range(2)


class TreeOutput(Struct):
    """Storage for fitted trees. Each is written after the last, so that the model can keep views of it."""

    bins: FeatureBins
    order: Ints  # the grower's index of each fitted node
    nodes: Annotated[NDArray[Any], FITTED_NODE]
    values: Float64Matrix
    category_sets: Int64Matrix  # of the latest tree
    counters: Ints


@kernel
def number_nodes(nodes: NodeTable, output: TreeOutput) -> None:
    """Number the nodes level by level, which does not depend on the order in which they were split."""
    order, n_nodes, position = output.order, 1, 0
    order[0] = 0
    while position < n_nodes:
        node = nodes.records[order[position]]
        node.output_index, position = position, position + 1
        if node.left_child:
            order[n_nodes], order[n_nodes + 1], n_nodes = node.left_child, node.left_child + 1, n_nodes + 2


@kernel
def _write_category_set(nodes: NodeTable, index: int, bins: FeatureBins, out: Ints) -> None:
    """Write the 256-bit set of the category codes that go left. Unseen codes follow missing values."""
    node = nodes.records[index]
    for word in range(4):
        out[word] = -node.missing_left
    for bin_index in range(1, bins.n_bins[node.feature] + 1):
        category = int(bins.low[bins.starts[node.feature] + bin_index])
        if is_category_left(nodes, index, bin_index) != node.missing_left:
            out[category >> 6] ^= 1 << (category & 63)


@kernel
def write_tree(parameters: TreeParameters, nodes: NodeTable, output: TreeOutput, n_nodes: int) -> None:
    """Append the numbered nodes to the output. A node's cover is its number of rows, of any weight."""
    first, n_sets = output.counters[N_STORED_NODES], 0
    for position in range(n_nodes):
        index = output.order[position]
        out = output.nodes[first + position]
        values = output.values[first + position]
        node, sums = nodes.records[index], nodes.sums[index]
        weight = sum_weight(nodes, sums)
        out.weight, out.impurity = weight * get_weight_unit(nodes, node), math.nan
        out.n_rows, out.cover = count_samples(nodes, index), node.n_routed_rows
        if nodes.n_classes:
            for k in range(nodes.n_classes):
                values[k] = sums[k] * nodes.weight_factors[k] / weight
            out.impurity = compute_impurity(parameters.criterion, values, 1.0)
        else:
            values[0] = compute_leaf_value(parameters, node, sums)
            if nodes.has_squares:
                out.impurity = compute_squared_error(node, sums) * get_gain_unit(nodes, node) / out.weight
        out.feature = out.category_set = -1
        out.left = out.missing_left = 0
        out.threshold = out.gain = 0.0
        if node.left_child:
            out.feature, out.left = node.feature, nodes.records[node.left_child].output_index
            out.missing_left, out.threshold, out.gain = node.missing_left, node.threshold, node.gain
            if math.isnan(node.threshold):
                out.threshold, out.category_set, n_sets = 0.0, n_sets, n_sets + 1
                _write_category_set(nodes, index, output.bins, output.category_sets[out.category_set])
    output.counters[N_STORED_NODES], output.counters[N_CATEGORY_SETS] = first + n_nodes, n_sets
