"""A sort that kernels can call."""

import numpy as np

from stagewise.runtime.kernel import kernel
from stagewise.runtime.span import Floats, Ints32, RowIndices, allocate_aligned, slice_span
from stagewise.runtime.struct import Struct

_MAX_INSERTION_SIZE = 12


class SortBuffers(Struct):
    """The ``keys`` and ``items`` to sort, and temporary storage."""

    keys: Floats
    items: RowIndices
    spare_keys: Floats
    spare_items: RowIndices
    buckets: Ints32
    bucket_starts: Ints32
    stack: Ints32


def create_sort_buffers(size: int) -> SortBuffers:
    """Return buffers for sorting up to ``size`` items."""
    keys, items = allocate_aligned((2, size + 64), np.float64), allocate_aligned((2, size + 128), np.uint32)
    buckets, starts, stack = allocate_aligned((3, size + 2), np.int32)
    return SortBuffers(
        keys=keys[0],
        items=items[0],
        spare_keys=keys[1],
        spare_items=items[1],
        buckets=buckets,
        bucket_starts=starts,
        stack=stack,
    )


@kernel
def sort_by_key(buffers: SortBuffers, count: int) -> None:
    """Sort the first ``count`` keys, which must be finite, together with their items.

    Keys are scattered into as many equal-width buckets as there are keys, large buckets likewise, and one
    insertion sort finishes. On locally uniform keys that takes linear time and few branch mispredictions.
    """
    stack, buckets, starts = buffers.stack, buffers.buckets, buffers.bucket_starts
    spare_keys, spare_items = buffers.spare_keys, buffers.spare_items
    stack[0], stack[1], top = 0, count, 2 * (count > _MAX_INSERTION_SIZE)
    while top:
        top -= 2
        first, size = np.int64(stack[top]), np.int64(stack[top + 1])
        keys, items = (
            slice_span(buffers.keys, first, first + size),
            slice_span(buffers.items, first, first + size),
        )
        low = high = keys[0]
        for i in range(size):
            low, high = keys[i] if keys[i] < low else low, keys[i] if keys[i] > high else high
            spare_keys[i], spare_items[i], starts[i + 1] = keys[i], items[i], 0
        if low == high:
            continue
        factor = 0.5 if high - low == np.inf else 1.0
        for i in range(size):
            buckets[i] = (keys[i] * factor - low * factor) / (high * factor - low * factor) * (size - 0.5)
        for i in range(size):
            starts[buckets[i] + 1] += 1
        position = 0
        for bucket in range(1, size + 1):
            if starts[bucket] > _MAX_INSERTION_SIZE:
                stack[top], stack[top + 1], top = first + position, starts[bucket], top + 2
            starts[bucket], position = position, position + starts[bucket]
        for i in range(size):
            position = starts[buckets[i] + 1]
            keys[position], items[position], starts[buckets[i] + 1] = (
                spare_keys[i],
                spare_items[i],
                position + 1,
            )
    keys, items = buffers.keys, buffers.items
    for i in range(1, count):
        key, item, position = keys[i], items[i], i
        while position > 0 and keys[position - 1] > key:
            keys[position], items[position] = keys[position - 1], items[position - 1]
            position -= 1
        keys[position], items[position] = key, item
