"""Split search in a histogram: each group's best split at the edges of its bins, and the best of those.

Of splits whose gains tie, the first wins: the lowest feature, then missing values right before left, then
the lowest threshold. Nothing here reads rows, so every backend shares it.
"""

import math
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from stagewise.data.binning import MAX_BINS
from stagewise.runtime.kernel import Kernel, call, inline, kernel
from stagewise.runtime.simd import (
    WIDTH,
    count_trailing_zeros,
    from_bits,
    load,
    maximum,
    reduce_max,
    splat,
    store,
    to_bits,
    where,
)
from stagewise.runtime.sorting import SortBuffers, create_sort_buffers, sort_by_key
from stagewise.runtime.span import Float64Matrix, Floats, Int64Matrix, Ints, allocate_aligned, slice_span
from stagewise.runtime.struct import Struct
from stagewise.tree.criteria import (
    CLASS_CRITERION_NAMES,
    CRITERION_KERNELS,
    SEARCH_STATE,
    NodeContext,
    compute_impurity,
    solve_leaf,
)
from stagewise.tree.nodes import (
    GRADIENT,
    MAX_NEGATED_WEIGHT,
    SQUARES,
    WEIGHT,
    Node,
    NodeTable,
    get_squares_unit,
    get_weight_unit,
    sum_weight,
)
from stagewise.tree.parameters import GINI, TreeParameters

MISSING_LEFT = 4096
"""A candidate's ``rank`` is its bin, plus this if missing values go left."""

_EPSILON = 2.0**-52

CANDIDATE = np.dtype(
    [
        ("gain", np.float64),
        ("threshold", np.float64),  # NaN unless it is already known
        ("feature", np.int64),
        ("lane", np.int64),
        ("rank", np.int64),
        ("has_missing", np.int64),
    ],
    align=True,
)


class Candidates(Struct):
    """The best split in each group of one node."""

    records: Annotated[NDArray[Any], CANDIDATE]
    left_sums: Float64Matrix
    category_sets: Int64Matrix


class Searcher(Struct):
    """What one thread needs to search a node."""

    parameters: TreeParameters
    nodes: NodeTable
    context: NodeContext
    kernels: Ints  # `compute_gains` and `flag_bins`; then the same for nodes of more than two classes
    gains: Float64Matrix  # by the side of the missing values
    table: Float64Matrix  # cumulative sums over sorted categories, after a vector of zeros
    sort_buffers: SortBuffers


def select_criterion_kernels(
    parameters: TreeParameters, nodes: NodeTable, needs_bounds: bool
) -> list[Kernel[..., None] | None]:
    """Return the kernels of a `Searcher`, with None for those that it will not call."""
    if nodes.n_classes:
        name = CLASS_CRITERION_NAMES[parameters.criterion]
        names = [f"{name}_two", f"{name}_many"][: 1 + (nodes.n_classes > 2)]
    else:
        is_constrained = parameters.l1 or len(parameters.monotone) or parameters.max_value < math.inf
        names = ["constrained" if is_constrained else "gradient"]
    pairs = [CRITERION_KERNELS[name] for name in names]
    return [variant for gains, bounds in pairs for variant in (gains, bounds if needs_bounds else None)]


def create_searcher(
    parameters: TreeParameters, nodes: NodeTable, n_positions: int, kernels: Ints
) -> Searcher:
    """Return a thread's buffers, for groups of up to ``n_positions``. ``kernels`` holds addresses."""
    directions, levels, best_gains = allocate_aligned((3, WIDTH), np.float64)
    context = NodeContext(
        state=allocate_aligned(1, SEARCH_STATE),
        statistics=allocate_aligned(nodes.n_statistics, np.int64),
        totals=allocate_aligned(nodes.n_statistics, np.float64),
        directions=directions,
        levels=levels,
        best_gains=best_gains,
    )
    return Searcher(
        parameters=parameters,
        nodes=nodes,
        context=context,
        kernels=kernels,
        gains=allocate_aligned(
            (2, max(WIDTH * (n_positions + 1), MAX_BINS + 2 * WIDTH, nodes.n_classes)), np.float64
        ),
        table=allocate_aligned((nodes.n_statistics, MAX_BINS + 1 + 3 * WIDTH), np.float64),
        sort_buffers=create_sort_buffers(MAX_BINS + 1),
    )


def create_candidates(n_groups: int, n_statistics: int) -> Candidates:
    """Return storage for a candidate in each group."""
    return Candidates(
        records=allocate_aligned(n_groups, CANDIDATE),
        left_sums=allocate_aligned((n_groups, n_statistics), np.float64),
        category_sets=allocate_aligned((n_groups, 8), np.int64),
    )


@inline
def get_penalties(parameters: TreeParameters, node: Node) -> tuple[float, float, float, float]:
    """Return the L1 and L2 penalties and the limits on a leaf's value, in a node's fixed-point units."""
    ratio = node.gradient_scale / node.weight_scale
    l1, l2 = parameters.l1 * node.gradient_scale, min(parameters.l2 * node.weight_scale, 1e120)
    return l1, l2, node.min_value * ratio, node.max_value * ratio


@kernel
def compute_leaf_value(parameters: TreeParameters, node: Node, sums: Floats) -> float:
    """Return what a node with the gradient statistics ``sums`` predicts."""
    value = solve_leaf(splat(sums[GRADIENT]), splat(sums[WEIGHT]), get_penalties(parameters, node))[0]
    return reduce_max(value) * (node.weight_scale / node.gradient_scale)


@kernel
def compute_squared_error(node: Node, sums: Floats) -> float:
    """Return a node's weighted sum of squared deviations, in fixed-point units, less its rounding error."""
    squares = (sums[SQUARES] * (1 - 16 * _EPSILON) - 2 * node.n_rows) * get_squares_unit(node)
    mean = abs(sums[GRADIENT]) / sums[WEIGHT]
    return max(squares - mean * abs(sums[GRADIENT]) - node.n_rows * mean * (1 + mean), 0.0)


@kernel
def compute_min_weight(parameters: TreeParameters, nodes: NodeTable, node: Node) -> float:
    """Return the least weight of a child of ``node``, in fixed-point units."""
    min_weight = parameters.min_weight
    if parameters.min_weight_fraction:
        root_weight = sum_weight(nodes, nodes.sums[0]) * get_weight_unit(nodes, nodes.records[0])
        min_weight = max(min_weight, parameters.min_weight_fraction * root_weight)
    return max(min_weight / get_weight_unit(nodes, node) * (1 - 1e-11), 0.125)


@kernel
def load_node_context(searcher: Searcher, index: int, histogram: Float64Matrix, total_cell: int) -> None:
    """Prepare a thread to search the ``histogram`` of a node, whose totals are in ``total_cell``."""
    nodes, parameters, context = searcher.nodes, searcher.parameters, searcher.context
    node, state, count = nodes.records[index], context.state[0], 0
    for statistic in range(nodes.n_statistics):  # a deep node holds few of the classes
        is_present = nodes.sums[index, statistic] > 0 or not nodes.n_classes
        context.statistics[count] = statistic
        context.totals[statistic] = histogram[statistic, total_cell] if is_present else 0.0
        count += is_present
    state.n_statistics, state.count_index = count, nodes.count_index
    state.n_classes = count - (nodes.count_index >= 0) if nodes.n_classes else 0
    first_kernel = 2 * (state.n_classes > 2)
    state.gain_kernel, state.bound_kernel = searcher.kernels[first_kernel], searcher.kernels[first_kernel + 1]
    state.weight = sum_weight(nodes, context.totals)
    state.min_weight = compute_min_weight(parameters, nodes, node)
    state.min_count = parameters.min_samples_leaf
    rounding = 2 * math.sqrt(node.n_rows)  # of the rows' statistics to integers
    if nodes.n_classes:
        weights = slice_span(searcher.gains[0], 0, state.n_classes)
        state.class_ratio = nodes.weight_factors[1]
        for k in range(len(weights)):
            weights[k] = context.totals[context.statistics[k]] * nodes.weight_factors[context.statistics[k]]
        state.parent_score = compute_impurity(parameters.criterion, weights, state.weight)
        state.rounding_error = rounding + (parameters.criterion != GINI) * 4e-15 * state.weight
        return
    penalties, gradient = get_penalties(parameters, node), context.totals[GRADIENT]
    state.l1, state.l2, state.min_value, state.max_value = penalties
    state.parent_score = reduce_max(solve_leaf(splat(gradient), splat(state.weight), penalties)[1])
    state.squares_unit, mean = get_squares_unit(node), abs(gradient) / state.weight
    # Errors in the weights cancel between the sides and the parent, unless a side can be very light. What
    # remains is 2 * mean * sqrt(gain / lightest), at most 1e-11 * gain + 1e11 * mean ** 2 / lightest.
    lightest = max(-nodes.magnitudes[0, MAX_NEGATED_WEIGHT] * node.weight_scale, 1.0)
    sums_error = mean * (rounding + mean * min(rounding, 4e11 / lightest))
    state.rounding_error = 16 * _EPSILON * abs(state.parent_score) + sums_error + 1e-6


@inline
def get_tolerance(context: NodeContext, gain: float) -> float:
    """Return how far apart rounding alone can put two gains that equal ``gain``."""
    return context.state[0].rounding_error + 1e-11 * max(gain, 0.0)


@kernel
def sum_cell_weight(context: NodeContext, sums: Float64Matrix, cell: int) -> float:
    """Return a number that grows with every row in a cell of cumulative sums."""
    weight = 0.0 if context.state[0].n_classes else sums[WEIGHT, cell]
    for k in range(context.state[0].n_classes):
        weight += sums[context.statistics[k], cell]
    return weight


@kernel
def offer_split(
    context: NodeContext, candidates: Candidates, group: int, gain: float, feature: int, rank: int
) -> bool:
    """Make a split its group's candidate if it is better, or equal and earlier. Return whether it was."""
    candidate = candidates.records[group]
    tolerance = get_tolerance(context, candidate.gain)
    is_earlier = feature < candidate.feature or (feature == candidate.feature and rank <= candidate.rank)
    if gain == -math.inf or not (
        gain >= candidate.gain - tolerance if is_earlier else gain > candidate.gain + tolerance
    ):
        return False
    candidate.gain, candidate.feature, candidate.rank, candidate.threshold = gain, feature, rank, math.nan
    return True


@kernel
def copy_left_sums(
    context: NodeContext, sums: Float64Matrix, cell: int, offset_cell: int, out: Floats
) -> None:
    """Write the sums in ``cell`` less those in ``offset_cell``, by statistic."""
    for statistic in range(len(out)):
        out[statistic] = 0.0
    for i in range(context.state[0].n_statistics):
        statistic = context.statistics[i]
        out[statistic] = sums[statistic, cell] - sums[statistic, offset_cell]


@inline
def find_missing_lanes(context: NodeContext, sums: Float64Matrix, offset: int) -> int:
    """Return the bit set of a group's lanes that have missing values in this node."""
    lanes = 0 if context.state[0].n_classes else to_bits(load(sums[WEIGHT], offset) > 0.0)
    for k in range(context.state[0].n_classes):
        lanes |= to_bits(load(sums[context.statistics[k]], offset) > 0.0)
    return lanes


@inline
def set_directions(searcher: Searcher, features: Ints, only_lane: int) -> None:
    """Load a group's monotonic constraints or, unless ``only_lane`` is -1, that lane's into every lane."""
    monotone = searcher.parameters.monotone
    for lane in range(WIDTH if len(monotone) else 0):
        searcher.context.directions[lane] = monotone[max(features[lane if only_lane < 0 else only_lane], 0)]


@kernel
def search_edges(
    searcher: Searcher,
    candidates: Candidates,
    index: int,
    first_cell: int,
    n_positions: int,
    features: Ints,
    sums: Float64Matrix,
    lanes: int,
    min_gain: float,
) -> None:
    """Offer the best split between bins in the numeric ``lanes`` of a group, if it reaches ``min_gain``."""
    context, gains = searcher.context, searcher.gains
    start, stop = first_cell + WIDTH, first_cell + WIDTH * n_positions
    missing_lanes, best_gains = find_missing_lanes(context, sums, first_cell) & lanes, splat(-math.inf)
    set_directions(searcher, features, -1)
    for missing_left in range(1 + (missing_lanes != 0)):
        offset = 0 if missing_left else first_cell
        call(context.state[0].gain_kernel, (context, sums, offset, start, stop, gains[missing_left]))
        best_gains = maximum(best_gains, load(context.best_gains, 0))
    best_gains = where(from_bits(lanes), best_gains, -math.inf)
    gain = reduce_max(best_gains)
    if gain == -math.inf or gain < min_gain:
        return
    level, lane = gain - get_tolerance(context, gain), -1
    tied_lanes = to_bits(best_gains >= level)
    while tied_lanes:
        other, tied_lanes = count_trailing_zeros(tied_lanes), tied_lanes & (tied_lanes - 1)
        lane = other if lane < 0 or features[other] < features[lane] else lane
    for missing_left in range(2):
        side_gains = gains[missing_left]
        for at in range(lane, stop - start, WIDTH):
            if side_gains[at] >= level:
                rank = missing_left * MISSING_LEFT + at // WIDTH + 1
                if offer_split(context, candidates, index, gain, features[lane], rank):
                    candidates.records[index].lane = lane
                    candidates.records[index].has_missing = missing_lanes >> lane & 1
                    offset = 0 if missing_left else first_cell + lane
                    copy_left_sums(context, sums, start + at, offset, candidates.left_sums[index])
                return


@kernel
def search_table(searcher: Searcher, table: Float64Matrix, count: int, gains: Floats) -> float:
    """Write the gains of the ``count`` cumulative sums that follow a vector of zeros. Return the greatest."""
    context = searcher.context
    for i in range(context.state[0].n_statistics):  # the rest of the last vector leaves the left side empty
        store(table[context.statistics[i]], WIDTH + count, splat(0.0))
    call(context.state[0].gain_kernel, (context, table, 0, WIDTH, WIDTH + count, gains))
    return reduce_max(load(context.best_gains, 0))


@kernel
def search_categories(
    searcher: Searcher,
    candidates: Candidates,
    index: int,
    feature: int,
    sums: Float64Matrix,
    first_cell: int,
    n_bins: int,
) -> None:
    """Sort the categories, "missing" among them, by mean target, and offer the best split of that order.

    That is exact for regression and two classes. More classes take the best of one order for each class.
    Under ``max_categories``, at most that many are separated: those that differ most significantly.
    """
    context, table, buffers = searcher.context, searcher.table, searcher.sort_buffers
    state, max_categories = context.state[0], searcher.parameters.max_categories
    keys, bins = buffers.keys, buffers.items
    gains, weights = searcher.gains[0], searcher.gains[1]
    for bin_index in range(n_bins + 1):
        weights[bin_index] = 0.0
    for k in range(max(state.n_classes, 1)):
        statistic = context.statistics[k] if state.n_classes else WEIGHT
        cells, previous, factor = sums[statistic], 0.0, searcher.nodes.weight_factors[statistic]
        for bin_index in range(n_bins + 1):
            weights[bin_index] += (cells[first_cell + WIDTH * bin_index] - previous) * factor
            previous = cells[first_cell + WIDTH * bin_index]
    store(context.directions, 0, splat(0.0))
    for order in range(state.n_classes if state.n_classes > 2 else 1):
        target, count, previous = context.statistics[order] if state.n_classes else GRADIENT, 0, 0.0
        mean = context.totals[target] / state.weight
        for bin_index in range(n_bins + 1):
            cumulative, weight = sums[target, first_cell + WIDTH * bin_index], weights[bin_index]
            key, previous = (cumulative - previous) / weight, cumulative
            keys[count], bins[count] = (key - mean) * math.sqrt(weight) if max_categories else key, bin_index
            count += weight > 0
        sort_by_key(buffers, count)
        for i in range(state.n_statistics):
            cells, out, running = sums[context.statistics[i]], table[context.statistics[i]], 0.0
            for position in range(count):
                cell = first_cell + WIDTH * np.int64(bins[position])
                running += cells[cell] - (cells[cell - WIDTH] if bins[position] else 0.0)
                out[WIDTH + position] = running
        search_table(searcher, table, count, gains)
        gain = -math.inf
        for position in range(count - 1):
            is_limited = max_categories > 0 and max_categories <= position < count - 1 - max_categories
            gains[position] = (
                -math.inf if is_limited or keys[position] == keys[position + 1] else gains[position]
            )
            gain = max(gain, gains[position])
        if not offer_split(context, candidates, index, gain, feature, 2 * MISSING_LEFT):
            continue
        last_left, sets, candidate = 0, candidates.category_sets[index], candidates.records[index]
        while gains[last_left] < gain - get_tolerance(context, gain):
            last_left += 1
        store(sets, 0, splat(0))
        for position in range(count):
            sets[4 * (position > last_left) + (bins[position] >> 6)] |= 1 << np.int64(bins[position] & 63)
        candidate.rank, candidate.has_missing = MISSING_LEFT * (sets[0] & 1), weights[0] > 0
        copy_left_sums(context, table, WIDTH + last_left, 0, candidates.left_sums[index])


@kernel
def find_best_group(context: NodeContext, candidates: Candidates, n_groups: int) -> int:
    """Return the group whose candidate has the lowest feature among those that tie for the greatest gain."""
    records, gain, best = candidates.records, -math.inf, -1
    for group in range(n_groups):
        gain = max(gain, records[group].gain)
    for group in range(n_groups):
        if records[group].gain >= gain - get_tolerance(context, gain):
            best = group if best < 0 or records[group].feature < records[best].feature else best
    return best
