"""SIMD intrinsics that evaluate a tree on a block of rows.

They emit LLVM vectors as wide as the processor's registers. Each processes whole registers, so it may read
and write past `row_count`, up to the next multiple of `ROW_ALIGNMENT`. Bin indices are signed bytes, offset
by `MIN_BIN`, because not every processor compares unsigned ones.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from itertools import batched
from typing import Any

from llvmlite import ir
from numba import extending, types

from stagewise.runtime.numba_internals import cgutils, get_target_description

ROW_ALIGNMENT = 64
BLOCK_ROWS = 512
BIN_STRIDE = BLOCK_ROWS + 64
"""The bytes between rows of bin indices. The padding spreads the rows over the cache sets."""

MAX_SEARCH_DEPTH = 8
MAX_COMPLETE_DEPTH = 6
MIN_BIN, MAX_BIN = -128, 127

_BUCKET_DEPTH = 3  # the last levels of a binary search, which one comparison with 8 thresholds replaces

_INT8, _INT32, _INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_WORD_PERMUTES = {64: "llvm.x86.avx512.permvar.si.512", 32: "llvm.x86.avx2.permd"}
_BYTE_SHUFFLES = {64: "llvm.x86.avx512.pshuf.b.512", 32: "llvm.x86.avx2.pshuf.b"}


def intrinsic(function: Callable[..., Any]) -> Any:
    """Define a Numba intrinsic. Its `py_func` makes the disk cache of its callers depend on this file."""
    result: Any = extending.intrinsic(function)
    result.py_func = function
    return result


class _VectorBuilder:
    """Emits vector operations for an intrinsic. In `arguments`, each array is its data pointer."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.builder = builder
        self.arguments = [
            context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, arguments, strict=True)
        ]
        features = get_target_description()[2].split(",")
        self.register_bytes = 64 if "+avx512bw" in features else 32 if "+avx2" in features else 16
        self.lane_count = self.register_bytes // 4  # of 32-bit indices
        # A longer table is faster to load lane by lane than to permute.
        self.max_permute_size = {64: 128, 32: 16, 16: 0}[self.register_bytes]

    @contextmanager
    def iterate_rows(self, row_count: Any, step: int) -> Iterator[Any]:
        with cgutils.for_range_slice(self.builder, _INT64(0), row_count, _INT64(step)) as (row, _):
            yield row

    def offset_pointer(self, pointer: Any, *offsets: Any) -> Any:
        for offset in offsets:
            pointer = self.builder.gep(pointer, [_INT64(offset) if isinstance(offset, int) else offset])
        return pointer

    def call_intrinsic(self, name: str, *vectors: Any) -> Any:
        """Call the LLVM intrinsic `name`, whose result has the type of its arguments."""
        function_type = ir.FunctionType(vectors[0].type, [vector.type for vector in vectors])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, function_type, name), vectors
        )

    def pin_pointer(self, pointer: Any) -> Any:
        """Return `pointer` from an empty assembly statement, so that LLVM keeps it whole in a register.

        Otherwise LLVM spends an addition on each load from it, or hoists the loads and then spills them.
        """
        function_type = ir.FunctionType(pointer.type, [pointer.type])
        return self.builder.asm(function_type, "", "=r,0", [pointer], side_effect=True)

    def load_scalar(self, pointer: Any, *offsets: Any) -> Any:
        return self.builder.load(self.offset_pointer(pointer, *offsets))

    def load_index(self, pointer: Any, *offsets: Any) -> Any:
        return self.builder.zext(self.load_scalar(pointer, *offsets), _INT64)

    def load_vector(self, element: Any, size: int, pointer: Any, *offsets: Any) -> Any:
        pointer_type = ir.VectorType(element, size).as_pointer()
        pointer = self.builder.bitcast(self.offset_pointer(pointer, *offsets), pointer_type)
        return self.builder.load(pointer, align=1)

    def store_vector(self, vector: Any, pointer: Any, *offsets: Any) -> None:
        pointer = self.builder.bitcast(self.offset_pointer(pointer, *offsets), vector.type.as_pointer())
        self.builder.store(vector, pointer, align=1)

    def splat(self, value: Any, size: int) -> Any:
        vector = self.build_vector([value])
        return self.shuffle_lanes(vector, vector, [0] * size)

    def shuffle_lanes(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(list(lanes)))

    def concatenate_vectors(self, vectors: list[Any]) -> Any:
        while len(vectors) > 1:
            lanes = range(2 * vectors[0].type.count)
            vectors = [self.shuffle_lanes(low, high, lanes) for low, high in batched(vectors, 2, strict=True)]
        return vectors[0]

    def select_by_path(self, masks: list[Any], get_value: Callable[[int], Any], index: int = 0) -> Any:
        """Return ``get_value(i)`` in each lane, where `masks` are the bits of ``i``, highest first.

        Each mask and value may also be a list of registers, which are then processed in step.
        """
        if not masks:
            return get_value(index)
        left, right = (self.select_by_path(masks[1:], get_value, 2 * index + side) for side in range(2))
        if isinstance(left, list):
            selected = list(map(self.builder.select, masks[0], right, left, strict=True))
            return self._synchronize_registers(selected) if len(masks) > 1 else selected
        return self.builder.select(masks[0], right, left)

    def _synchronize_registers(self, registers: list[Any]) -> list[Any]:
        """Stop LLVM from finishing one AVX2 register before the other, which spills their shared operands."""
        if self.register_bytes != 32:
            return registers
        kinds = [register.type for register in registers]
        function_type = ir.FunctionType(ir.LiteralStructType(kinds), kinds)
        pair = self.builder.asm(function_type, "", "=x,=x,0,1", registers, side_effect=True)
        return [self.builder.extract_value(pair, i) for i in range(2)]

    def look_up_bytes(self, table: Any, index: Any, masks: list[Any]) -> Any:
        """Return ``table[index]`` for a register of bytes. `masks` are the bits of `index`, highest first."""
        size = self.register_bytes
        if len(masks) < 2 or size not in _BYTE_SHUFFLES:
            return self.select_by_path(masks, lambda i: self.splat(self.load_scalar(table, i), size))

        def look_up_chunk(i: int) -> Any:  # the instruction reads the lowest four bits of each index
            chunk = self.concatenate_vectors([self.load_vector(_INT8, 16, table, 16 * i)] * (size // 16))
            return self.call_intrinsic(_BYTE_SHUFFLES[size], chunk, index)

        return self.select_by_path(masks[:-4], look_up_chunk)

    def make_lookup(self, table: Any, size: int) -> Callable[[Any], Any]:
        """Return a function that looks up `lane_count` indices in the `size` entries of `table`.

        At least `lane_count` entries are read. Call this before a loop: LLVM would split a load inside
        the loop into one load per lane.
        """
        builder, lane_count, first = self.builder, self.lane_count, self.builder.load(table)
        if size == 1:
            return lambda _: self.splat(first, lane_count)
        if size > self.max_permute_size:
            return lambda index: self._gather_lanes(table, index)
        # The 32-bit words of a float64 are looked up separately, which takes half as many permutations.
        width = 2 if first.type == ir.DoubleType() else 1
        chunks = [self.load_vector(_INT32, width * lane_count, table, i) for i in range(0, size, lane_count)]
        registers_by_word = [
            [self.shuffle_lanes(chunk, chunk, range(word, width * lane_count, width)) for chunk in chunks]
            for word in range(width)
        ]

        def permute_registers(registers: list[Any], index: Any) -> Any:
            bits = [size >> shift for shift in range(1, len(registers).bit_length())]
            masks = [
                builder.icmp_unsigned("!=", builder.and_(index, _full_like(index, bit)), index.type(None))
                for bit in bits
            ]
            name = _WORD_PERMUTES[self.register_bytes]  # the instruction reads only an index's lowest bits
            return self.select_by_path(masks, lambda i: self.call_intrinsic(name, registers[i], index))

        def look_up(index: Any) -> Any:
            # On AVX2, this order of the lanes lets the words be interleaved within 128-bit halves.
            lanes = [0, 1, 4, 5, 2, 3, 6, 7] if (width, lane_count) == (2, 8) else range(lane_count)
            index = self.shuffle_lanes(index, index, lanes)
            words = [permute_registers(registers, index) for registers in registers_by_word]
            order = [word * lane_count + lane for lane in lanes for word in range(width)]
            interleaved = self.shuffle_lanes(words[0], words[-1], order)
            return builder.bitcast(interleaved, ir.VectorType(first.type, lane_count))

        return look_up

    def _gather_lanes(self, table: Any, index: Any) -> Any:
        lanes = range(index.type.count)
        return self.build_vector(
            [self.load_scalar(table, self.builder.extract_element(index, _INT32(i))) for i in lanes]
        )

    def build_vector(self, values: list[Any]) -> Any:
        vector = ir.VectorType(values[0].type, len(values))(ir.Undefined)
        for lane, value in enumerate(values):
            vector = self.builder.insert_element(vector, value, _INT32(lane))
        return vector


def _full_like(vector: Any, value: int) -> Any:
    return vector.type([value] * vector.type.count)


@intrinsic
def search_thresholds(typing: Any, values: Any, table: Any, depth: Any, bins: Any, row_count: Any) -> Any:
    """Write the number of thresholds below each of `values` to `bins`.

    `table` holds a binary search tree of `depth` levels, with level ``l`` at index ``2**l``, and then the
    same thresholds sorted, at ``2**depth``. Up to ``2**MAX_SEARCH_DEPTH`` entries are read at any depth.
    NaN gets `MIN_BIN`, and `MAX_BIN` in a second copy of the result at ``bins[BIN_STRIDE:]``.
    Return whether any value is NaN, and whether any equals a threshold.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        simd = _VectorBuilder(context, builder, signature, arguments)
        values, table, depth, bins, row_count = simd.arguments
        lane_count, step = simd.lane_count, simd.register_bytes
        element = context.get_data_type(signature.args[0].dtype)
        max_levels = max(simd.max_permute_size.bit_length(), MAX_SEARCH_DEPTH - _BUCKET_DEPTH)
        has_buckets = builder.icmp_unsigned(">", depth, _INT64(max_levels))
        level_count = builder.select(has_buckets, builder.sub(depth, _INT64(_BUCKET_DEPTH)), depth)
        lookups = [simd.make_lookup(simd.offset_pointer(table, 1 << i), 1 << i) for i in range(max_levels)]
        index_type, bin_type = ir.VectorType(_INT32, lane_count), ir.VectorType(_INT8, step)
        results = [cgutils.alloca_once(builder, index_type) for _ in range(4)]  # four hide the latency
        ties = {
            size: cgutils.alloca_once_value(builder, ir.VectorType(_INT32, size)(None))
            for size in {lane_count, 1 << _BUCKET_DEPTH}
        }

        def compare_vectors(vector: Any, thresholds: Any) -> Any:
            flags = ties[vector.type.count]
            is_tie = builder.sext(builder.fcmp_ordered("==", vector, thresholds), flags.allocated_type)
            builder.store(builder.or_(builder.load(flags), is_tie), flags)
            return builder.fcmp_ordered(">", vector, thresholds)

        def is_any_set(flags: Any) -> Any:
            mask = builder.icmp_signed("<", builder.load(flags), flags.allocated_type(None))
            return cgutils.is_not_null(builder, builder.bitcast(mask, ir.IntType(mask.type.count)))

        with simd.iterate_rows(row_count, step) as row:
            vectors = [simd.load_vector(element, lane_count, values, row, i * lane_count) for i in range(4)]
            indices, end_block = [index_type(None)] * 4, builder.append_basic_block()
            for level, look_up in enumerate(lookups):
                for i, index in enumerate(indices):
                    is_above = builder.sext(compare_vectors(vectors[i], look_up(index)), index_type)
                    indices[i] = builder.sub(builder.add(index, index), is_above)
                    builder.store(indices[i], results[i])
                next_block = builder.append_basic_block()
                builder.cbranch(
                    builder.icmp_unsigned(">", level_count, _INT64(level + 1)), next_block, end_block
                )
                builder.position_at_end(next_block)
            builder.branch(end_block)
            builder.position_at_end(end_block)
            index = simd.concatenate_vectors([builder.load(result) for result in results])
            index = builder.trunc(index, bin_type)
            bucket_start = builder.shl(index, _full_like(index, _BUCKET_DEPTH))
            simd.store_vector(builder.select(has_buckets, bucket_start, index), bins, row)

        with builder.if_then(has_buckets):
            size = 1 << _BUCKET_DEPTH
            sorted_table = simd.pin_pointer(simd.offset_pointer(table, builder.shl(_INT64(1), depth)))
            with simd.iterate_rows(row_count, 8) as row:
                row_values, row_bins = (simd.pin_pointer(simd.offset_pointer(p, row)) for p in (values, bins))
                for i in range(8):
                    bucket = simd.load_vector(element, size, sorted_table, simd.load_index(row_bins, i))
                    is_above = compare_vectors(simd.splat(simd.load_scalar(row_values, i), size), bucket)
                    builder.store(
                        builder.bitcast(is_above, _INT8), simd.offset_pointer(row_bins, BIN_STRIDE + i)
                    )
            with simd.iterate_rows(row_count, step) as row:
                start, mask = (simd.load_vector(_INT8, step, bins, row, offset) for offset in (0, BIN_STRIDE))
                simd.store_vector(
                    builder.add(start, simd.call_intrinsic(f"llvm.ctpop.v{step}i8", mask)), bins, row
                )

        any_missing = cgutils.alloca_once_value(builder, bin_type(None))
        with simd.iterate_rows(row_count, step) as row:
            vector = simd.load_vector(element, step, values, row)
            index = simd.load_vector(_INT8, step, bins, row)
            is_missing = builder.sext(builder.fcmp_unordered("uno", vector, vector), bin_type)
            builder.store(builder.or_(builder.load(any_missing), is_missing), any_missing)
            for offset, unsigned in ((0, index), (BIN_STRIDE, builder.or_(index, is_missing))):
                simd.store_vector(builder.xor(unsigned, _full_like(index, MIN_BIN)), bins, row, offset)
        flags = is_any_set(any_missing), reduce(builder.or_, map(is_any_set, ties.values()))
        return context.make_tuple(builder, signature.return_type, flags)

    return types.UniTuple(types.boolean, 2)(values, table, types.uintp, bins, types.uintp), generate


@intrinsic
def encode_category_membership(
    typing: Any, values: Any, bitset: Any, missing_right: Any, bins: Any, row_count: Any
) -> Any:
    """Write `MIN_BIN` to `bins` for each category code of `values` that is in `bitset`, or else `MAX_BIN`.

    `bitset` is the first eight of 16 or more 32-bit words. `missing_right` is -1 or 0.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        simd = _VectorBuilder(context, builder, signature, arguments)
        values, bitset, missing_right, bins, row_count = simd.arguments
        lane_count, look_up = simd.lane_count, simd.make_lookup(bitset, 8)
        index_type = ir.VectorType(_INT32, lane_count)
        with simd.iterate_rows(row_count, lane_count) as row:
            vector = simd.load_vector(context.get_data_type(signature.args[0].dtype), lane_count, values, row)
            is_present = builder.fcmp_ordered("ord", vector, vector)
            code = builder.fptosi(builder.select(is_present, vector, vector.type(None)), index_type)
            word = look_up(builder.and_(builder.lshr(code, _full_like(code, 5)), _full_like(code, 7)))
            word = builder.lshr(word, builder.and_(code, _full_like(code, 31)))
            is_right = builder.sub(builder.and_(word, _full_like(word, 1)), _full_like(word, 1))
            is_right = builder.select(is_present, is_right, simd.splat(missing_right, lane_count))
            unsigned = builder.trunc(is_right, ir.VectorType(_INT8, lane_count))
            simd.store_vector(builder.xor(unsigned, _full_like(unsigned, MIN_BIN)), bins, row)

    return types.none(values, bitset, types.int32, bins, types.uintp), generate


@intrinsic
def traverse_complete_levels(
    typing: Any,
    offsets: Any,
    split_bins: Any,
    first: Any,
    depth: Any,
    bins: Any,
    leaf_ids: Any,
    row_count: Any,
) -> Any:
    """Write each row's path through a complete tree of `depth` levels to `leaf_ids`, one bit per level.

    The splits start at index `first`, in breadth-first order. A row goes right at split ``i`` if
    ``bins[offsets[i] + row] > split_bins[i]``. The path so far selects each row's operands, so a split
    costs one blend, and only a level costs a comparison.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        simd = _VectorBuilder(context, builder, signature, arguments)
        offsets, split_bins, first, depth, bins, leaf_ids, row_count = simd.arguments
        offsets, split_bins = simd.offset_pointer(offsets, first), simd.offset_pointer(split_bins, first)
        size = simd.register_bytes
        step = min(2 * size, ROW_ALIGNMENT)  # two registers share each load of an offset
        starts = range(0, step, size)

        def traverse_rows(level_count: int, row: Any) -> None:
            paths, masks = [ir.VectorType(_INT8, size)(None) for _ in starts], list[Any]()
            row_bins = simd.pin_pointer(simd.offset_pointer(bins, row))
            tree_offsets = simd.pin_pointer(offsets)

            def load_bins(level_start: int, i: int) -> list[Any]:
                offset = simd.load_index(tree_offsets, level_start + i)
                return [simd.load_vector(_INT8, size, row_bins, offset, start) for start in starts]

            for level_start in (2**level - 1 for level in range(level_count)):
                selected = simd.select_by_path(masks, partial(load_bins, level_start))
                table, level_masks = simd.offset_pointer(split_bins, level_start), []
                for i, path in enumerate(paths):
                    split_bin = simd.look_up_bytes(table, path, [mask[i] for mask in masks])
                    level_masks.append(builder.icmp_signed(">", selected[i], split_bin))
                    paths[i] = builder.sub(builder.add(path, path), builder.sext(level_masks[i], path.type))
                masks.append(level_masks)
            for start, path in zip(starts, paths, strict=True):
                simd.store_vector(path, leaf_ids, row, start)

        for level_count in range(1, MAX_COMPLETE_DEPTH + 1):
            is_match = builder.icmp_unsigned("==", depth, _INT64(level_count))
            with builder.if_then(is_match), simd.iterate_rows(row_count, step) as row:
                traverse_rows(level_count, row)

    size = types.uintp
    return types.none(offsets, split_bins, size, size, bins, leaf_ids, size), generate


@intrinsic
def apply_splits(
    typing: Any, offsets: Any, splits: Any, first: Any, last: Any, bins: Any, leaf_ids: Any, row_count: Any
) -> Any:
    """Update `leaf_ids` with each of ``splits[first:last]``, which must list parents before children.

    Split ``i`` is three 32-bit words, each one byte repeated: a bin index, a source and a target. A row
    moves from the source to the target if ``bins[offsets[i] + row]`` exceeds the bin index.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        simd = _VectorBuilder(context, builder, signature, arguments)
        offsets, splits, first, last, bins, leaf_ids, row_count = simd.arguments
        size, vector_type = simd.register_bytes, ir.VectorType(_INT8, simd.register_bytes)
        # Each split depends on the previous one, so it takes eight registers to keep a core busy.
        registers = {start: cgutils.alloca_once(builder, vector_type) for start in range(0, 8 * size, size)}
        with simd.iterate_rows(row_count, 8 * size) as row:
            for start, register in registers.items():
                builder.store(simd.load_vector(_INT8, size, leaf_ids, row, start), register)
            with cgutils.for_range_slice(builder, first, last, _INT64(1)) as (i, _):
                words = (simd.load_scalar(splits, builder.mul(i, _INT64(3)), k) for k in range(3))
                split_bin, source, target = (
                    builder.bitcast(simd.splat(word, size // 4), vector_type) for word in words
                )
                row_bins = simd.offset_pointer(bins, simd.load_index(offsets, i), row)
                for start, register in registers.items():
                    leaf_id = builder.load(register)
                    is_above = builder.icmp_signed(
                        ">", simd.load_vector(_INT8, size, row_bins, start), split_bin
                    )
                    is_moved = builder.and_(builder.icmp_signed("==", leaf_id, source), is_above)
                    builder.store(builder.select(is_moved, target, leaf_id), register)
            for start, register in registers.items():
                simd.store_vector(builder.load(register), leaf_ids, row, start)

    size = types.uintp
    return types.none(offsets, splits, size, size, bins, leaf_ids, size), generate


@intrinsic
def add_leaf_values(
    typing: Any,
    values: Any,
    first: Any,
    leaf_count: Any,
    leaf_ids: Any,
    sums: Any,
    offset: Any,
    row_count: Any,
) -> Any:
    """Do ``sums[offset + row] += values[first + leaf_ids[row]]``.

    The ids are below `leaf_count`. Up to `ROW_ALIGNMENT` values past the last leaf's are read.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        simd = _VectorBuilder(context, builder, signature, arguments)
        values, first, leaf_count, leaf_ids, sums, offset, row_count = simd.arguments
        values, sums = simd.pin_pointer(simd.offset_pointer(values, first)), simd.offset_pointer(sums, offset)
        double, lane_count, end_block = ir.DoubleType(), simd.lane_count, builder.append_basic_block()

        def add_vectors(size: int, get_values: Callable[[Any], Any]) -> None:
            with simd.iterate_rows(row_count, 16) as row:
                for start in range(0, 16, size):
                    addend = get_values(simd.offset_pointer(leaf_ids, row, start))
                    total = builder.fadd(simd.load_vector(double, size, sums, row, start), addend)
                    simd.store_vector(total, sums, row, start)
            builder.branch(end_block)

        def select_values(left: Any, right: Any, ids: Any) -> Any:
            size = left.type.count
            index = builder.zext(simd.load_vector(_INT8, size, ids), ir.VectorType(_INT64, size))
            return builder.select(builder.icmp_unsigned("==", index, index.type(None)), left, right)

        def permute_values(look_up: Any, ids: Any) -> Any:
            return look_up(
                builder.zext(simd.load_vector(_INT8, lane_count, ids), ir.VectorType(_INT32, lane_count))
            )

        def gather_values(ids: Any) -> Any:
            word = builder.load(builder.bitcast(ids, _INT32.as_pointer()), align=1)  # one load for four ids
            lanes = (
                builder.and_(builder.lshr(word, _INT32(shift)), _INT32(255)) for shift in range(0, 32, 8)
            )
            return simd.build_vector([simd.load_scalar(values, builder.zext(lane, _INT64)) for lane in lanes])

        with builder.if_then(builder.icmp_unsigned("<=", leaf_count, _INT64(2))):
            left, right = (simd.splat(simd.load_scalar(values, i), lane_count // 2) for i in range(2))
            add_vectors(lane_count // 2, partial(select_values, left, right))
        for size in (size for size in (8, 16, 32, 64, 128) if lane_count <= size <= simd.max_permute_size):
            with builder.if_then(builder.icmp_unsigned("<=", leaf_count, _INT64(size))):
                add_vectors(lane_count, partial(permute_values, simd.make_lookup(values, size)))
        add_vectors(4, gather_values)
        builder.position_at_end(end_block)

    size = types.uintp
    return types.none(values, size, size, leaf_ids, sums, size, size), generate
