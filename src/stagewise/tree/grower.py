"""The loop that grows a tree, a batch of nodes at a time.

    partition the rows of the best or latest nodes      backend, then all-reduce the counts
    build the smaller children's histograms             backend, then all-reduce; the siblings' by subtraction
    find the children's splits                          backend

The root, and any node whose sums have too few digits left, first gets new scales from its own rows. Every
decision here depends only on all-reduced values, so all workers grow the same tree.
"""

import math

from stagewise.runtime.kernel import call, inline, kernel
from stagewise.runtime.random import splitmix64
from stagewise.runtime.span import Ints
from stagewise.runtime.struct import Struct
from stagewise.tree.backend import HISTOGRAMS, MAGNITUDES, ROW_COUNTS, TreeBackend
from stagewise.tree.export import TreeOutput, number_nodes, write_tree
from stagewise.tree.nodes import (
    GRADIENT,
    HAS_SPLIT,
    MAX_GRADIENT,
    MAX_NEGATED_WEIGHT,
    MAX_WEIGHT,
    NEEDS_RESCALING,
    NO_SPLIT,
    SQUARES,
    SUM_BITS,
    WEIGHT,
    Node,
    NodeTable,
    choose_scale,
    count_samples,
    sum_weight,
)
from stagewise.tree.parameters import TreeParameters
from stagewise.tree.search import compute_leaf_value, compute_min_weight, compute_squared_error

_MIN_NARROW_ROWS = 4096  # on a smaller table, narrow histograms would save little
_NARROW_MEAN_BITS, _NARROW_MAX_BITS = 17, 26  # a narrow statistic's mean and largest magnitude
_MIN_NARROW_MEAN = 2.0**8  # in steps: below this mean weight, a node gets wide histograms
_MIN_REUSED_SUM = 2.0**47  # the root keeps the last root's scale while its weight is above this


class Grower(Struct):
    """The state of the loop. The lists hold their length in element 0."""

    parameters: TreeParameters
    nodes: NodeTable
    backend: TreeBackend
    reducer: int  # the address of a `NodeReducer`, or 0 if all the rows are here
    output: TreeOutput
    unsearched: Ints  # list of the nodes to evaluate next
    splittable: Ints  # list of the nodes that have a split and no children yet
    free_histograms: Ints  # list of pool indices
    cancelled: Ints  # one element, which another thread may set


@inline
def _push(items: Ints, value: int) -> None:
    items[0] += 1
    items[items[0]] = value


@inline
def _pop(items: Ints) -> int:
    items[0] -= 1
    return items[items[0] + 1]


@inline
def _release_histogram(grower: Grower, node: Node) -> None:
    if node.histogram >= 0:
        _push(grower.free_histograms, node.histogram)
        node.histogram = -1


@kernel
def _run_step(grower: Grower, step: int, count: int, reduction: int) -> None:
    """Run a backend ``step`` on ``count`` nodes, then all-reduce its results if there are other workers."""
    if count:
        call(step, (grower.backend.state, count))
        if grower.reducer:
            call(grower.reducer, (reduction, count))


@kernel
def _choose_scales(grower: Grower, index: int) -> None:
    """Give a node the finest units in which its sums cannot overflow."""
    nodes = grower.nodes
    node, magnitudes = nodes.records[index], nodes.magnitudes[index]
    # An unchanged scale lets the backend update the last root's histogram instead of rebuilding it.
    if index or not (
        nodes.n_classes and _MIN_REUSED_SUM < magnitudes[WEIGHT] * node.weight_scale < 0.96 * 2.0**SUM_BITS
    ):
        node.weight_scale = choose_scale(magnitudes[WEIGHT], SUM_BITS - (index == 0 and nodes.n_classes > 0))
    node.gradient_scale = choose_scale(magnitudes[GRADIENT], SUM_BITS)
    node.squares_scale = choose_scale(magnitudes[SQUARES], SUM_BITS)
    may_be_narrow = index == 0 and not node.is_rescaled  # a root measured again has rejected narrow sums
    node.has_underflow, node.is_rescaled = -magnitudes[MAX_NEGATED_WEIGHT] * node.weight_scale < 1, True
    node.gradient_step = node.weight_step = 0.0
    if may_be_narrow and grower.backend.allows_narrow and node.n_rows >= _MIN_NARROW_ROWS:
        ratio = 2.0 ** (_NARROW_MEAN_BITS - _NARROW_MAX_BITS)
        typical = max(magnitudes[GRADIENT] / node.n_rows, magnitudes[MAX_GRADIENT] * ratio)
        node.gradient_step = max(node.gradient_scale / choose_scale(typical, _NARROW_MEAN_BITS), 1.0)
        typical = max(magnitudes[WEIGHT] / node.n_rows, magnitudes[MAX_WEIGHT] * ratio)
        node.weight_step = max(node.weight_scale / choose_scale(typical, _NARROW_MEAN_BITS), 1.0)


@kernel
def _needs_rescaling(nodes: NodeTable, index: int) -> bool:
    """Return whether rounding could cost a node's sums more than about 1e-10 of its weight."""
    node, sums = nodes.records[index], nodes.sums[index]
    if node.is_rescaled:
        return False
    weight, min_sum = sum_weight(nodes, sums), max(2.0**33 * math.sqrt(node.n_rows), 2.0**38)
    if node.weight_step and node.is_searched and weight < _MIN_NARROW_MEAN * node.weight_step * node.n_rows:
        return True
    if nodes.has_squares and sums[SQUARES] < min_sum:
        return True
    # Rounding errors cancel, except that a row of less than one unit is rounded up.
    return weight < max(min(2.0**34 * node.n_rows, 2.0**46) * node.has_underflow, min_sum)


@kernel
def _may_split(grower: Grower, index: int) -> bool:
    """Return whether a node is large and impure enough to search."""
    nodes, parameters = grower.nodes, grower.parameters
    node, sums = nodes.records[index], nodes.sums[index]
    if node.depth >= parameters.max_depth or node.n_rows < 2 or grower.cancelled[0]:
        return False
    if count_samples(nodes, index) < parameters.min_samples_split:
        return False
    if sum_weight(nodes, sums) < 1.999 * compute_min_weight(parameters, nodes, node):
        return False
    n_classes = 0
    for k in range(nodes.n_classes):
        n_classes += sums[k] > 0
    if nodes.n_classes:
        return n_classes > 1
    return not nodes.has_squares or compute_squared_error(node, sums) > 0


@kernel
def _evaluate_nodes(grower: Grower) -> None:
    """Sum and search the unsearched nodes. Those that need new scales stay in the list."""
    nodes, backend, unsearched, batch = grower.nodes, grower.backend, grower.unsearched, grower.nodes.batch
    records, n_nodes, count = nodes.records, unsearched[0], 0
    for i in range(1, n_nodes + 1):
        batch[count] = unsearched[i]
        count += records[unsearched[i]].status == NEEDS_RESCALING
    _run_step(grower, backend.measure_rows, count, MAGNITUDES)
    for i in range(count):
        node = records[batch[i]]
        _choose_scales(grower, batch[i])
        node.is_summed, node.is_coarse, node.sibling_histogram = True, False, -1
        if node.is_searched and node.n_rows > backend.max_direct_rows:
            node.histogram = _pop(grower.free_histograms)

    count = 0
    for i in range(1, n_nodes + 1):
        batch[count] = unsearched[i]
        count += records[unsearched[i]].is_summed
    _run_step(grower, backend.build_histograms, count, HISTOGRAMS)
    for i in range(count):
        node = records[batch[i]]
        if node.weight_step and not node.is_rescaled:  # narrow sums chose the split; wide ones replace them
            sibling = 2 * records[node.parent].left_child + 1 - batch[i]
            for statistic in range(nodes.n_statistics):
                parent_sum = nodes.sums[node.parent, statistic]
                nodes.sums[sibling, statistic] = parent_sum - nodes.sums[batch[i], statistic]

    count = 0
    for i in range(1, n_nodes + 1):
        node, batch[count] = records[unsearched[i]], unsearched[i]
        is_coarse = node.is_coarse != 0 or (node.weight_step > 0 and _needs_rescaling(nodes, unsearched[i]))
        node.status = NEEDS_RESCALING if is_coarse else NO_SPLIT
        if node.is_searched and not is_coarse:
            node.is_searched = _may_split(grower, unsearched[i])
        count += node.status == NO_SPLIT and node.is_searched != 0 and not grower.cancelled[0]
    if count:
        call(backend.find_splits, (backend.state, count))

    unsearched[0] = n_held = 0
    for i in range(1, n_nodes + 1):
        n_held += records[unsearched[i]].histogram >= 0
    for i in range(1, n_nodes + 1):
        index, node = unsearched[i], records[unsearched[i]]
        # The next batch must find free histograms, so a waiting node may have to release its own.
        n_held -= node.histogram >= 0
        n_available = grower.free_histograms[0] + n_held
        is_kept = node.depth + 1 < grower.parameters.max_depth and n_available >= len(batch)
        if node.status != HAS_SPLIT or not is_kept:
            _release_histogram(grower, node)
        if node.status == HAS_SPLIT:
            _push(grower.splittable, index)
        elif node.status == NEEDS_RESCALING and not grower.cancelled[0]:
            _push(unsearched, index)


@kernel
def _add_children(grower: Grower, index: int, left: int) -> None:
    """Initialise nodes ``left`` and ``left + 1`` as the children of node ``index``, from its split."""
    nodes, monotone = grower.nodes, grower.parameters.monotone
    node, sums, left_sums = nodes.records[index], nodes.sums[index], nodes.left_sums[index]
    for statistic in range(len(sums)):
        nodes.sums[left, statistic] = left_sums[statistic]
        nodes.sums[left + 1, statistic] = sums[statistic] - left_sums[statistic]
    # Without missing values to learn from, a split sends them to its larger side. Rows of zero weight may
    # have some, and are routed before the sides are counted, so then the heavier side is used.
    if not node.has_missing:
        node.missing_left = 2 * sum_weight(nodes, left_sums) > sum_weight(nodes, sums)
    for side in range(2):
        nodes.records[left + side] = node
        child = nodes.records[left + side]
        child.parent, child.depth, child.seed = index, node.depth + 1, splitmix64(node.seed - 1 - side)
        child.histogram = child.sibling_histogram = -1
        child.is_rescaled, child.is_summed, child.status = False, False, NO_SPLIT
    node.left_child = left
    if len(monotone) and monotone[node.feature]:
        middle = compute_leaf_value(grower.parameters, node, nodes.sums[left]) / 2
        middle += compute_leaf_value(grower.parameters, node, nodes.sums[left + 1]) / 2
        nodes.records[left + (monotone[node.feature] < 0)].max_value = middle
        nodes.records[left + (monotone[node.feature] > 0)].min_value = middle


@kernel
def _plan_children(grower: Grower, index: int, is_last: bool) -> None:
    """Decide which of a partitioned node's children are searched, and where their histograms come from."""
    nodes, records, max_direct_rows = grower.nodes, grower.nodes.records, grower.backend.max_direct_rows
    node, left = records[index], records[index].left_child
    if not (node.has_missing or nodes.is_bootstrap or records[0].n_rows < records[0].n_routed_rows):
        node.missing_left = records[left].n_rows > records[left + 1].n_rows
    small_index = left + (records[left].n_rows > records[left + 1].n_rows)
    large_index = 2 * left + 1 - small_index
    small, large = records[small_index], records[large_index]
    for child_index in (large_index, small_index):  # the smaller is split first, so few histograms wait
        child = records[child_index]
        child.is_searched = not is_last and child.depth < grower.parameters.max_depth and child.n_rows > 1
        child.is_coarse = _needs_rescaling(nodes, child_index)
        if child.is_searched and not child.is_coarse:
            child.is_searched = _may_split(grower, child_index)
        _push(grower.unsearched, child_index)
    needs_small = small.is_searched and small.n_rows > max_direct_rows and not small.is_coarse
    needs_large = large.is_searched and large.n_rows > max_direct_rows and not large.is_coarse
    if needs_large and node.histogram >= 0:
        small.sibling_histogram, large.histogram, node.histogram = node.histogram, node.histogram, -1
        needs_small, needs_large = True, False
    _release_histogram(grower, node)
    small.histogram = _pop(grower.free_histograms) if needs_small else -1
    large.histogram = _pop(grower.free_histograms) if needs_large else large.histogram
    small.is_summed, large.is_summed = needs_small or small.weight_step > 0, needs_large


@kernel
def _select_batch(grower: Grower) -> int:
    """Move the nodes to split next into the batch: the latest ones or, with a limit on leaves, the best."""
    splittable, records, count = grower.splittable, grower.nodes.records, 0
    if grower.parameters.max_leaves:
        if grower.unsearched[0] or not splittable[0]:
            return 0
        best = 1
        for i in range(2, splittable[0] + 1):
            best = i if records[splittable[i]].gain > records[splittable[best]].gain * (1 + 1e-10) else best
        grower.nodes.batch[0] = splittable[best]
        for i in range(best, splittable[0]):
            splittable[i] = splittable[i + 1]
        splittable[0] -= 1
        return 1
    while splittable[0] and grower.unsearched[0] + 2 * count + 2 <= 2 * grower.backend.batch_size:
        grower.nodes.batch[count] = _pop(splittable)
        count += 1
    return count


@kernel
def grow_tree(grower: Grower, seed: int) -> int:
    """Grow a tree for the backend's current targets, write it to the output, and return its node count."""
    nodes, parameters, batch = grower.nodes, grower.parameters, grower.nodes.batch
    grower.free_histograms[0] = grower.splittable[0] = grower.unsearched[0] = 0
    for pool_index in range(len(grower.free_histograms) - 2, -1, -1):
        _push(grower.free_histograms, pool_index)
    root, n_nodes = nodes.records[0], 1
    root.seed, root.left_child, root.histogram, root.is_searched = splitmix64(seed), 0, -1, True
    root.min_value, root.max_value, root.status = -parameters.max_value, parameters.max_value, NEEDS_RESCALING
    root.is_rescaled = False
    for statistic in range(nodes.n_statistics):
        nodes.sums[0, statistic] = 1.0  # any class may be present
    _push(grower.unsearched, 0)

    while grower.unsearched[0]:
        _evaluate_nodes(grower)
        is_full = n_nodes == 2 * parameters.max_leaves - 1 or grower.cancelled[0]
        count = 0 if is_full else _select_batch(grower)
        for i in range(count):
            _add_children(grower, batch[i], n_nodes)
            n_nodes += 2
        _run_step(grower, grower.backend.partition_rows, count, ROW_COUNTS)
        for i in range(0 if grower.cancelled[0] else count):
            _plan_children(grower, batch[i], n_nodes == 2 * parameters.max_leaves - 1)

    number_nodes(nodes, grower.output)
    call(grower.backend.assign_leaves, (grower.backend.state, n_nodes))
    write_tree(parameters, nodes, grower.output, n_nodes)
    return n_nodes
