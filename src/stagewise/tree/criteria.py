"""Split criteria: the gain of a split, and a bound on the gain of any split inside a bin.

The kernels read cumulative sums, `WIDTH` positions at a time, and never see rows. A criterion has 3 parts:

- ``prepare(context, sums, offset)`` gathers what the other two need;
- ``gain(table, at)`` returns the gain of splitting after the cells at ``at``, and both sides' weights;
- ``excess(table, before, after, level)`` is at least 0 if a split between two positions may reach ``level``.

Every gain is convex in the left-hand sums, so over a polygon it is greatest at a corner. And no split inside
a bin is better than removing the bin and fitting each of its rows perfectly.
"""

import math
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from stagewise.runtime.kernel import Kernel, inline, kernel
from stagewise.runtime.maths import log
from stagewise.runtime.simd import (
    WIDTH,
    Vector,
    absolute,
    count_trailing_zeros,
    load,
    maximum,
    minimum,
    splat,
    sqrt,
    store,
    to_bits,
    where,
)
from stagewise.runtime.span import Float64Matrix, Floats, Ints, Ints32
from stagewise.runtime.struct import Struct
from stagewise.tree.nodes import GRADIENT, SQUARES, WEIGHT
from stagewise.tree.parameters import ENTROPY, ERROR, GINI

type Table = Any  # what a criterion's `prepare` returns
type Sides = tuple[Vector, Vector]
type Gain = tuple[Vector, Vector, Vector]

_BITS_PER_NAT = 1 / math.log(2)

# Sums, penalties and gains are in the node's fixed-point units.
SEARCH_STATE = np.dtype(
    [
        ("n_statistics", np.int64),  # that are not all zero
        ("n_classes", np.int64),
        ("count_index", np.int64),
        ("gain_kernel", np.int64),
        ("bound_kernel", np.int64),
        ("n_flagged", np.int64),
        ("weight", np.float64),
        ("class_ratio", np.float64),  # multiplies the sums of the second of two classes
        ("parent_score", np.float64),  # weight times impurity for classes; G ** 2 / (H + l2) for gradients
        ("min_weight", np.float64),
        ("min_count", np.float64),
        ("rounding_error", np.float64),
        ("l1", np.float64),
        ("l2", np.float64),
        ("min_value", np.float64),
        ("max_value", np.float64),
        ("squares_unit", np.float64),
    ],
    align=True,
)


class NodeContext(Struct):
    """One thread's view of the node being searched."""

    state: Annotated[NDArray[Any], SEARCH_STATE]  # one element
    statistics: Ints  # the indices of those that are not all zero
    totals: Floats  # by statistic
    directions: Floats  # each lane's monotonic constraint
    levels: Floats  # each lane's gain to reach, for `flag_bins`
    best_gains: Floats  # of each lane, from `compute_gains`


@inline
def _prepare_statistic(context: NodeContext, sums: Float64Matrix, offset: int, statistic: int) -> Table:
    """Return a statistic's cumulative sums, the vector to subtract from them, and its node total."""
    return sums[statistic], load(sums[statistic], offset), context.totals[statistic]


@inline
def _load_sides(statistic: Table, at: int) -> Sides:
    """Return the left and right sums. Both are exact, however much lighter than the other one is."""
    left = load(statistic[0], at) - statistic[1]
    return left, statistic[2] - left


# Two classes. As a split crosses a bin its left sums stay in a box, two of whose corners are the bin's edges.


@inline
def _prepare_two(context: NodeContext, sums: Float64Matrix, offset: int) -> Table:
    """Return both classes' statistics, ``class_ratio``, half the node's weight, and its score."""
    state = context.state[0]
    first = _prepare_statistic(context, sums, offset, context.statistics[0])
    second = _prepare_statistic(context, sums, offset, context.statistics[1])
    return first, second, state.class_ratio, state.weight / 2, state.parent_score


@inline
def _load_two(table: Table, first_at: int, second_at: int) -> tuple[Vector, Vector, Vector, Vector]:
    """Return both classes' left sums, then their right sums, with each class read at its own cell."""
    (left0, right0), (left1, right1) = _load_sides(table[0], first_at), _load_sides(table[1], second_at)
    return left0, left1 * table[2], right0, right1 * table[2]


@inline
def _gini_two_fraction(table: Table, first_at: int, second_at: int) -> Gain:
    """Return the numerator of the two-class Gini gain, and both sides' weights."""
    left0, left1, right0, right1 = _load_two(table, first_at, second_at)
    cross = left0 * right1 - left1 * right0
    return cross * cross, left0 + left1, right0 + right1


@inline
def _gini_two_gain(table: Table, at: int) -> Gain:
    """Return the two-class split gain in Gini impurity, and both sides' weights."""
    numerator, left, right = _gini_two_fraction(table, at, at)
    return numerator / (left * right * table[3]), left, right


@inline
def _gini_two_excess(table: Table, before: int, after: int, level: Vector) -> Vector:
    """Compare the Gini gain at a bin's two corners with ``level``. Cross-multiplying saves two divisions."""
    first = _gini_two_fraction(table, before, after)
    second = _gini_two_fraction(table, after, before)
    scaled = level * table[3]
    return maximum(
        first[0] - scaled * maximum(first[1] * first[2], 1.0),
        second[0] - scaled * maximum(second[1] * second[2], 1.0),
    )


@inline
def _entropy_term(weight: Vector, side_weight: Vector) -> Vector:
    """Return one class's part of a side's weight times its entropy, in bits."""
    return weight * log(maximum(side_weight, 0.125) / maximum(weight, 0.125)) * _BITS_PER_NAT


@inline
def _entropy_two_corner(table: Table, first_at: int, second_at: int) -> Gain:
    """Return the two-class split gain in entropy, in bits, and both sides' weights."""
    left0, left1, right0, right1 = _load_two(table, first_at, second_at)
    left, right = left0 + left1, right0 + right1
    left_entropy = _entropy_term(left0, left) + _entropy_term(left1, left)
    entropy = left_entropy + _entropy_term(right0, right) + _entropy_term(right1, right)
    return table[4] - entropy, left, right


@inline
def _error_two_corner(table: Table, first_at: int, second_at: int) -> Gain:
    """Return the two-class split gain in misclassified weight, and both sides' weights."""
    left0, left1, right0, right1 = _load_two(table, first_at, second_at)
    return table[4] - (minimum(left0, left1) + minimum(right0, right1)), left0 + left1, right0 + right1


def _make_two_class_criterion(corner: Any) -> tuple[Any, Any, Any]:
    """Return ``prepare``, ``gain`` and ``excess``, given the gain at any ``corner`` of a bin's box."""

    def gain(table: Table, at: int) -> Gain:
        return corner(table, at, at)

    def excess(table: Table, before: int, after: int, level: Vector) -> Vector:
        return maximum(corner(table, before, after)[0], corner(table, after, before)[0]) - level

    return _prepare_two, inline(gain), inline(excess)


# Any number of classes


@inline
def _prepare_many(context: NodeContext, sums: Float64Matrix, offset: int) -> Table:
    """Return the arguments, followed by the node's class count, weight and score."""
    state = context.state[0]
    return context, sums, offset, state.n_classes, state.weight, state.parent_score


@inline
def _load_class(table: Table, k: int, at: int) -> Sides:
    """Return the left and right sums of the node's ``k``-th present class."""
    return _load_sides(_prepare_statistic(table[0], table[1], table[2], table[0].statistics[k]), at)


@inline
def _sum_classes(table: Table, at: int) -> Sides:
    """Return the left and right weights, over all classes."""
    left = splat(0.0)
    for k in range(table[3]):
        left += _load_class(table, k, at)[0]
    return left, table[4] - left


@inline
def _gini_many_gain(table: Table, at: int) -> Gain:
    """Return the multiclass split gain in Gini impurity, and both sides' weights."""
    (left, right), squares = _sum_classes(table, at), splat(0.0)
    for k in range(table[3]):
        class_left, class_right = _load_class(table, k, at)
        cross = class_left * right - class_right * left
        squares += cross * cross
    return squares / (left * right * table[4]), left, right


@inline
def _bound_by_box(table: Table, before: int, after: int, is_chi_squared: bool) -> Vector:
    """Bound the Gini gain, or the chi-squared statistic that exceeds entropy's, by each class's extremes."""
    (left, right), (next_left, next_right) = _sum_classes(table, before), _sum_classes(table, after)
    squares = splat(0.0)
    for k in range(table[3]):
        class_left, class_right = _load_class(table, k, before)
        total = table[0].totals[table[0].statistics[k]]
        class_step = _load_class(table, k, after)[0] - class_left
        cross = class_left * right - class_right * left
        extreme = maximum(
            absolute(cross + class_step * (table[4] - total)),
            absolute(cross - (next_left - left - class_step) * total),
        )
        squares += extreme * extreme * (table[4] / total if is_chi_squared else 1.0)
    smallest = minimum(left * right, next_left * next_right)
    return where(smallest > 0.0, squares / (smallest * table[4]), math.inf)


@inline
def _gini_many_excess(table: Table, before: int, after: int, level: Vector) -> Vector:
    """Return the lesser of the box bound and the Gini gain without the bin's rows, minus ``level``."""
    left, right, left_squares, right_squares = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
    for k in range(table[3]):
        class_left, class_right = _load_class(table, k, before)[0], _load_class(table, k, after)[1]
        left, left_squares = left + class_left, left_squares + class_left * class_left
        right, right_squares = right + class_right, right_squares + class_right * class_right
    impurity = left - left_squares / maximum(left, 1.0) + right - right_squares / maximum(right, 1.0)
    return minimum(_bound_by_box(table, before, after, False), table[5] - impurity + 1e-14 * table[4]) - level


@inline
def _entropy_many_outside(table: Table, before: int, after: int) -> Gain:
    """Return the gain if the rows between two positions were removed."""
    left, right, entropy = _sum_classes(table, before)[0], _sum_classes(table, after)[1], splat(0.0)
    for k in range(table[3]):
        entropy += _entropy_term(_load_class(table, k, before)[0], left)
        entropy += _entropy_term(_load_class(table, k, after)[1], right)
    return table[5] - entropy, left, right


@inline
def _entropy_many_gain(table: Table, at: int) -> Gain:
    """Return the multiclass split gain in entropy, in bits, and both sides' weights."""
    return _entropy_many_outside(table, at, at)


@inline
def _entropy_many_excess(table: Table, before: int, after: int, level: Vector) -> Vector:
    """Return the lesser of the box bound and the entropy gain without the bin's rows, minus ``level``."""
    box_bound = _bound_by_box(table, before, after, True) * _BITS_PER_NAT
    return minimum(box_bound, _entropy_many_outside(table, before, after)[0]) - level


@inline
def _error_many_gain(table: Table, at: int) -> Gain:
    """Return the multiclass split gain in misclassified weight, and both sides' weights."""
    (left, right), max_left, max_right = _sum_classes(table, at), splat(0.0), splat(0.0)
    for k in range(table[3]):
        class_left, class_right = _load_class(table, k, at)
        max_left, max_right = maximum(max_left, class_left), maximum(max_right, class_right)
    return table[5] - (left - max_left + right - max_right), left, right


@inline
def _error_many_excess(table: Table, before: int, after: int, level: Vector) -> Vector:
    """Return a bound on the gain in misclassified weight inside a bin, minus ``level``.

    At most two classes are correct in the bin, and a split gains only if its sides predict differently.
    """
    best, max_left, max_right = splat(0.0), splat(0.0), splat(0.0)
    for k in range(table[3]):
        class_left, class_right = _load_class(table, k, after)[0], _load_class(table, k, before)[1]
        best = maximum(best, maximum(class_left + max_right, class_right + max_left))
        max_left, max_right = maximum(max_left, class_left), maximum(max_right, class_right)
    return maximum(best - (table[4] - table[5]), 0.0) - level


# Gradients. Squared error and Newton's gain are one formula: G ** 2 / (H + l2) for each side.


@inline
def solve_leaf(gradient: Vector, weight: Vector, penalties: tuple[float, float, float, float]) -> Sides:
    """Return a leaf's best value, and twice the amount by which it lowers the objective."""
    l1, l2, min_value, max_value = penalties
    shrunk, curvature = gradient - minimum(maximum(gradient, -l1), l1), maximum(weight + l2, 0.5)
    value = minimum(maximum(shrunk / curvature, min_value), max_value)
    return value, 2.0 * (gradient * value - l1 * absolute(value)) - curvature * value * value


@inline
def _prepare_gradients(context: NodeContext, sums: Float64Matrix, offset: int) -> Table:
    """Return the table of the gradient criteria.

    In order: the gradient and weight statistics, the penalties, the node's score, the monotonic constraints,
    the cumulative `SQUARES` and their unit.
    """
    state = context.state[0]
    return (
        _prepare_statistic(context, sums, offset, GRADIENT),
        _prepare_statistic(context, sums, offset, WEIGHT),
        (state.l1, state.l2, state.min_value, state.max_value),
        state.parent_score,
        load(context.directions, 0),
        sums[min(SQUARES, len(sums) - 1)],
        state.squares_unit,
    )


@inline
def _unconstrained_gain(table: Table, at: int) -> Gain:
    """Return the split gain, both sides' G ** 2 / (H + l2) less the node's, and the sides' weights."""
    (left_gradient, right_gradient), (left, right) = _load_sides(table[0], at), _load_sides(table[1], at)
    left_curvature, right_curvature = left + table[2][1], right + table[2][1]
    numerator = (
        left_gradient * left_gradient * right_curvature + right_gradient * right_gradient * left_curvature
    )
    return numerator / (left_curvature * right_curvature) - table[3], left, right


@inline
def _constrained_gain(table: Table, at: int) -> Gain:
    """Return the split gain under L1 and value limits; -inf if a monotonic constraint is violated."""
    (left_gradient, right_gradient), (left, right) = _load_sides(table[0], at), _load_sides(table[1], at)
    left_value, left_score = solve_leaf(left_gradient, left, table[2])
    right_value, right_score = solve_leaf(right_gradient, right, table[2])
    is_violated = (right_value - left_value) * table[4] < 0.0
    return where(is_violated, -math.inf, left_score + right_score - table[3]), left, right


@inline
def _score_excess(
    left_gradient: Vector, right_gradient: Vector, left: Vector, right: Vector, level: Vector
) -> Vector:
    """Return both sides' G ** 2 / H less ``level``, times both weights, which avoids the divisions."""
    return left_gradient * left_gradient * right + (right_gradient * right_gradient - level * right) * left


@inline
def _gradient_excess(table: Table, before: int, after: int, level: Vector) -> Vector:
    """Return a value that is at least 0 if a split inside the bin may reach a gain of ``level``.

    By Cauchy-Schwarz, the sums of part of a bin are within ``deviation`` of the line between its edges. An L1
    penalty and limits on the values only lower a score, so the bound ignores them.
    """
    (gradient0, remaining0), (left0, right0) = _load_sides(table[0], before), _load_sides(table[1], before)
    (gradient1, remaining1), (left1, right1) = _load_sides(table[0], after), _load_sides(table[1], after)
    squares, step = (load(table[5], after) - load(table[5], before)) * table[6], gradient1 - gradient0
    deviation = 0.5 * sqrt(maximum(squares * (left1 - left0) * (1 + 1e-14) - step * step, 0.0))
    l2, score = table[2][1], level + table[3]
    left0, right0 = maximum(left0 + l2, 0.5), maximum(right0 + l2, 0.5)
    left1, right1 = maximum(left1 + l2, 0.5), maximum(right1 + l2, 0.5)
    # Of the two corners at each edge, the better moves the sides' means apart.
    shift0 = where(gradient0 * right0 < remaining0 * left0, 0.0 - deviation, deviation)
    shift1 = where(gradient1 * right1 < remaining1 * left1, 0.0 - deviation, deviation)
    corners = maximum(
        _score_excess(gradient0 + shift0, remaining0 - shift0, left0, right0, score),
        _score_excess(gradient1 + shift1, remaining1 - shift1, left1, right1, score),
    )
    return minimum(corners, _score_excess(gradient0, remaining1, left0, right1, score - squares))


# The kernels, which have a variant for each criterion

prepare, gain, excess = _prepare_gradients, _unconstrained_gain, _gradient_excess


@kernel
def compute_gains(
    context: NodeContext, sums: Float64Matrix, offset: int, start: int, stop: int, gains: Floats
) -> None:
    """Write the gain of a split after each cell from ``start`` to ``stop``; -inf if a limit forbids it.

    The vector at cell ``offset`` is subtracted from the cumulative ``sums`` to give the left side. Each
    lane's greatest gain goes to ``context.best_gains``.
    """
    state, table, best = context.state[0], prepare(context, sums, offset), splat(-math.inf)
    min_weight, min_count, is_counted = state.min_weight, state.min_count, state.count_index >= 0
    counts = _prepare_statistic(context, sums, offset, max(state.count_index, 0))
    for at in range(start, stop, WIDTH):
        value, left, right = gain(table, at)
        is_allowed = minimum(left, right) >= min_weight
        if is_counted:
            left, right = _load_sides(counts, at)
            is_allowed &= minimum(left, right) >= min_count
        value = where(is_allowed, value, -math.inf)
        store(gains, at - start, value)
        best = maximum(value, best)
    store(context.best_gains, 0, best)


@kernel
def flag_bins(
    context: NodeContext, sums: Float64Matrix, offset: int, start: int, stop: int, step: int, flagged: Ints32
) -> None:
    """List the cells whose bins may hold a split that reaches ``context.levels``.

    A bin lies between its cell and the one ``step`` before. The count goes to the state's ``n_flagged``.
    """
    table, levels, count = prepare(context, sums, offset), load(context.levels, 0), 0
    for at in range(start, stop, WIDTH):
        lanes = to_bits(excess(table, at - step, at, levels) >= 0.0)
        while lanes:
            flagged[count] = at + count_trailing_zeros(lanes)
            count, lanes = count + 1, lanes & (lanes - 1)
    context.state[0].n_flagged = count


_CRITERIA = {
    "gradient": (_prepare_gradients, _unconstrained_gain, _gradient_excess),
    "constrained": (_prepare_gradients, _constrained_gain, _gradient_excess),
    "gini_two": (_prepare_two, _gini_two_gain, _gini_two_excess),
    "entropy_two": _make_two_class_criterion(_entropy_two_corner),
    "error_two": _make_two_class_criterion(_error_two_corner),
    "gini_many": (_prepare_many, _gini_many_gain, _gini_many_excess),
    "entropy_many": (_prepare_many, _entropy_many_gain, _entropy_many_excess),
    "error_many": (_prepare_many, _error_many_gain, _error_many_excess),
}
CLASS_CRITERION_NAMES = {GINI: "gini", ENTROPY: "entropy", ERROR: "error"}


def _create_kernels(name: str) -> tuple[Kernel[..., None], Kernel[..., None]]:
    """Return the variants of `compute_gains` and `flag_bins` for the criterion ``name``."""
    parts = dict(zip(("prepare", "gain", "excess"), _CRITERIA[name], strict=True))
    return compute_gains.using(name, **parts), flag_bins.using(name, **parts)


CRITERION_KERNELS = {name: _create_kernels(name) for name in _CRITERIA}
"""`compute_gains` and `flag_bins` for each criterion."""


@kernel
def compute_impurity(criterion: int, weights: Floats, total: float) -> float:
    """Return a node's weight times its impurity, from the ``weights`` of its classes."""
    result = total if criterion == ERROR else 0.0
    for k in range(len(weights)):
        if criterion == GINI:
            result += weights[k] * (total - weights[k])
        elif criterion == ERROR:
            result = min(result, total - weights[k])
        elif weights[k]:
            result += weights[k] * math.log2(total / weights[k])
    return result / total if criterion == GINI else result
