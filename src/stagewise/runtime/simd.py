"""Short vectors with ordinary operators, which LLVM maps to the processor's SIMD instructions.

A scalar operand is broadcast to every lane, in the lane type of the other operand. The loops that matter
here are too short or too deeply nested for LLVM to vectorise by itself.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from stagewise.runtime.numba_internals import cgutils
from stagewise.runtime.span import element_pointer

WIDTH = 8
"""The number of lanes, unless a function takes a ``count``."""

Vector = Any
"""A vector, in the annotations of inline helpers."""

ROUNDING_BIAS = 1.5 * 2**52
"""Adding this to a float below 2**51 in magnitude leaves the nearest integer in its low bits."""


class VectorType(types.Type):
    """``count`` lanes of one numeric or boolean type."""

    def __init__(self, lane: types.Type, count: int = WIDTH) -> None:
        self.lane, self.count = lane, count
        super().__init__(f"Vector({lane}, {count})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.lane).get_value_type(), kind.count))


_FLOATS, _INTS, _MASK = (VectorType(lane) for lane in (types.float64, types.int64, types.boolean))
_DOUBLES, _LONGS = ir.VectorType(ir.DoubleType(), WIDTH), ir.VectorType(ir.IntType(64), WIDTH)
_INDEX = ir.IntType(32)


def _broadcast(builder: Any, value: Any, count: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, count)(ir.Undefined), value, _INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, count)(None))


def _call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    prototype = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, f"llvm.{name}"), args)


def _find_common_type(*operands: Any) -> VectorType:
    return next((kind for kind in operands if isinstance(kind, VectorType)), _FLOATS)


def _make_emitter(operation: Callable[..., Any], first_operand: int = 0) -> Callable[..., Any]:
    """Wrap ``operation(builder, lane_type, *vectors)`` so that scalar operands are broadcast."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lane = _find_common_type(*signature.args[first_operand:]).lane
        count = _find_common_type(*signature.args).count
        vectors = [
            arg
            if isinstance(kind, VectorType)
            else _broadcast(builder, context.cast(builder, arg, kind, lane), count)
            for kind, arg in zip(signature.args, args, strict=True)
        ]
        return operation(builder, lane, *vectors)

    return emit


def _define_operator(functions: list[Any], operation: Callable[..., Any], is_test: bool = False) -> None:
    def infer_type(a: Any, b: Any) -> Any:
        if not (isinstance(a, VectorType) or isinstance(b, VectorType)):
            return None
        kind = _find_common_type(a, b)
        return VectorType(types.boolean, kind.count) if is_test else kind

    for function in functions:
        type_callable(function)(lambda _: infer_type)
        for pair in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
            lower_builtin(function, *pair)(_make_emitter(operation))


def _apply(float_name: str, integer_name: str) -> Callable[..., Any]:
    return lambda builder, lane, a, b: getattr(
        builder, float_name if isinstance(lane, types.Float) else integer_name
    )(a, b)


def _compare(symbol: str) -> Callable[..., Any]:
    def operation(builder: Any, lane: Any, a: Any, b: Any) -> Any:
        if isinstance(lane, types.Float):
            return builder.fcmp_ordered(symbol, a, b)
        return (builder.icmp_signed if lane.signed else builder.icmp_unsigned)(symbol, a, b)

    return operation


_define_operator([operator.add, operator.iadd], _apply("fadd", "add"))
_define_operator([operator.sub, operator.isub], _apply("fsub", "sub"))
_define_operator([operator.mul, operator.imul], _apply("fmul", "mul"))
_define_operator([operator.truediv], _apply("fdiv", "sdiv"))
_define_operator([operator.and_, operator.iand], _apply("", "and_"))
_define_operator([operator.or_, operator.ior], _apply("", "or_"))
_define_operator([operator.lshift], _apply("", "shl"))
_define_operator([operator.rshift], _apply("", "lshr"))  # logical: AVX2 has no 64-bit arithmetic shift
for _function, _symbol in zip(
    (operator.lt, operator.le, operator.gt, operator.ge, operator.eq),
    ("<", "<=", ">", ">=", "=="),
    strict=True,
):
    _define_operator([_function], _compare(_symbol), is_test=True)


def _select_by(symbol: str) -> Callable[..., Any]:
    return _make_emitter(
        lambda builder, lane, a, b: builder.select(_compare(symbol)(builder, lane, a, b), a, b)
    )


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """Return the larger operand in each lane; ``b`` where ``a`` is NaN."""
    return _find_common_type(a, b)(a, b), _select_by(">")


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    """Return the smaller operand in each lane; ``b`` where ``a`` is NaN."""
    return _find_common_type(a, b)(a, b), _select_by("<")


@intrinsic
def where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    """Return ``a`` in the lanes where ``mask`` is set, and ``b`` in the others."""
    result = VectorType(_find_common_type(a, b).lane, mask.count)
    return result(mask, a, b), _make_emitter(lambda builder, lane, *args: builder.select(*args), 1)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Return ``value`` in every lane, as float64 or int64."""
    result = _FLOATS if isinstance(value, types.Float) else _INTS

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _broadcast(builder, args[0], WIDTH)

    return result(result.lane), emit


@intrinsic
def lane_indices(_: Any) -> Any:
    """Return the floats 0 to ``WIDTH - 1``."""
    return _FLOATS(), _make_emitter(lambda builder, lane: _DOUBLES([float(i) for i in range(WIDTH)]))


def _call_on_floats(name: str) -> Callable[..., Any]:
    return _make_emitter(
        lambda builder, lane, *args: _call_llvm(builder, f"{name}.v{WIDTH}f64", _DOUBLES, *args)
    )


@intrinsic
def absolute(_: Any, a: Any) -> Any:
    """Return each float lane's absolute value."""
    return _FLOATS(a), _call_on_floats("fabs")


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    """Return each float lane's square root."""
    return _FLOATS(a), _call_on_floats("sqrt")


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return ``a * b + c``, fused where the processor can."""
    return _FLOATS(a, b, c), _call_on_floats("fmuladd")


def _reduce_by_halves(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Return an emitter that combines the lanes in a fixed order, so that float results are reproducible."""

    def reduce(builder: Any, lane: Any, vector: Any) -> Any:
        while (half := vector.type.count // 2) >= 1:
            halves = (_pick_lanes(builder, vector, range(first, first + half)) for first in (0, half))
            vector = operation(builder, lane, *halves)
        return builder.extract_element(vector, _INDEX(0))

    return _make_emitter(reduce)


def _pick_lanes(builder: Any, vector: Any, lanes: range) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INDEX, len(lanes))(list(lanes)))


@intrinsic
def reduce_max(_: Any, a: Any) -> Any:
    """Return the largest lane of a vector that holds no NaN."""
    return a.lane(a), _reduce_by_halves(
        lambda builder, lane, x, y: builder.select(_compare(">")(builder, lane, x, y), x, y)
    )


@intrinsic
def reduce_sum(_: Any, a: Any) -> Any:
    """Return the sum of the lanes."""
    return a.lane(a), _reduce_by_halves(_apply("fadd", "add"))


@intrinsic(prefer_literal=True)
def take_strided(_: Any, a: Any, first: Any) -> Any:
    """Return ``WIDTH`` evenly spaced lanes of a longer vector, from the constant lane ``first`` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _pick_lanes(builder, args[0], range(first.literal_value, a.count, a.count // WIDTH))

    return VectorType(a.lane)(a, first), emit


@intrinsic
def concatenate(_: Any, a: Any, b: Any) -> Any:
    """Return the lanes of ``a`` followed by those of ``b``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.shuffle_vector(*args, ir.VectorType(_INDEX, 2 * a.count)(list(range(2 * a.count))))

    return VectorType(a.lane, 2 * a.count)(a, b), emit


@intrinsic
def get_lane(_: Any, a: Any, index: Any) -> Any:
    """Return one lane."""
    return a.lane(a, types.int64), lambda context, builder, signature, args: builder.extract_element(*args)


@intrinsic
def permute(_: Any, table: Any, indices: Any) -> Any:
    """Return ``table[indices]`` for two vectors. LLVM recognises this pattern as one instruction."""

    def operation(builder: Any, lane: Any, values: Any, positions: Any) -> Any:
        result = values.type(ir.Undefined)
        for i in map(_INDEX, range(table.count)):
            value = builder.extract_element(values, builder.extract_element(positions, i))
            result = builder.insert_element(result, value, i)
        return result

    return table(table, indices), _make_emitter(operation)


@intrinsic
def to_bits(_: Any, mask: Any) -> Any:
    """Return a mask of up to 64 lanes as an integer, lane 0 in the lowest bit."""

    def operation(builder: Any, lane: Any, lanes: Any) -> Any:
        return builder.zext(builder.bitcast(lanes, ir.IntType(mask.count)), ir.IntType(64))

    return types.int64(mask), _make_emitter(operation)


@intrinsic
def from_bits(_: Any, bits: Any) -> Any:
    """Return the lowest ``WIDTH`` bits of an integer as a mask."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Before AVX-512, LLVM would lower a plain bit cast one lane at a time.
        lanes = _broadcast(builder, builder.trunc(args[0], _INDEX), WIDTH)
        selectors = lanes.type([1 << lane for lane in range(WIDTH)])
        return builder.icmp_unsigned("==", builder.and_(lanes, selectors), selectors)

    return _MASK(types.int64), emit


@intrinsic
def popcount(_: Any, bits: Any) -> Any:
    """Return the number of set bits in a 64-bit integer."""
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of a 64-bit integer, or 64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit


def _convert(builder: Any, vector: Any, source: Any, target: Any, result: Any) -> Any:
    if isinstance(source, types.Float) and isinstance(target, types.Float):
        return (builder.fpext if source.bitwidth < target.bitwidth else builder.fptrunc)(vector, result)
    if isinstance(source, types.Float):
        return builder.fptosi(vector, result)
    if isinstance(target, types.Float):
        return (builder.sitofp if source.signed else builder.uitofp)(vector, result)
    if source.bitwidth >= target.bitwidth:
        return builder.trunc(vector, result)
    return (builder.sext if source.signed else builder.zext)(vector, result)


@intrinsic
def convert(_: Any, a: Any, dtype: Any) -> Any:
    """Convert each lane to ``dtype``, as C would. Between int64 and float64 this is slow before AVX-512."""
    result = VectorType(dtype.instance_type, a.count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _convert(builder, args[0], a.lane, result.lane, context.get_value_type(result))

    return result(a, dtype), emit


@intrinsic
def reinterpret(_: Any, a: Any, dtype: Any) -> Any:
    """Return the same bits as lanes of ``dtype``."""
    result = VectorType(dtype.instance_type, a.count * a.lane.bitwidth // dtype.instance_type.bitwidth)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(a, dtype), emit


@intrinsic
def round_to_ints(_: Any, a: Any) -> Any:
    """Round floats below 2**51 in magnitude to the nearest int64, in two instructions."""

    def operation(builder: Any, lane: Any, floats: Any) -> Any:
        bias = _DOUBLES(ROUNDING_BIAS)
        return builder.sub(builder.bitcast(builder.fadd(floats, bias), _LONGS), builder.bitcast(bias, _LONGS))

    return _INTS(a), _make_emitter(operation)


@intrinsic
def to_floats(_: Any, a: Any) -> Any:
    """Convert int64 lanes below 2**51 in magnitude to floats, exactly, in two instructions."""

    def operation(builder: Any, lane: Any, ints: Any) -> Any:
        bias = _DOUBLES(ROUNDING_BIAS)
        return builder.fsub(builder.bitcast(builder.add(ints, builder.bitcast(bias, _LONGS)), _DOUBLES), bias)

    return _FLOATS(a), _make_emitter(operation)


def _get_vector_pointer(
    context: Any, builder: Any, signature: Any, args: Any, count: int, n_checked: int
) -> Any:
    pointer = element_pointer(context, builder, args[0], signature.args[1], args[1], n_checked)
    return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, count).as_pointer())


def _make_loader(count: int) -> Callable[..., Any]:
    return lambda context, builder, signature, args: builder.load(
        _get_vector_pointer(context, builder, signature, args, count, count), align=1
    )


@intrinsic
def load(_: Any, span: Any, index: Any) -> Any:
    """Return ``span[index : index + WIDTH]``."""
    return VectorType(span.dtype)(span, index), _make_loader(WIDTH)


@intrinsic(prefer_literal=True)
def load_lanes(_: Any, span: Any, index: Any, count: Any) -> Any:
    """Return ``span[index : index + count]``, for a constant ``count``."""
    return VectorType(span.dtype, count.literal_value)(span, index, count), _make_loader(count.literal_value)


@intrinsic
def store(_: Any, span: Any, index: Any, vector: Any) -> Any:
    """Write a vector of the span's type from ``index`` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _get_vector_pointer(context, builder, signature, args, vector.count, vector.count)
        builder.store(args[2], pointer, align=1)
        return context.get_dummy_value()

    return types.none(span, index, vector), emit


def _access_until(context: Any, builder: Any, signature: Any, args: Any, access: Callable[..., Any]) -> Any:
    """Emit ``access(pointer, mask)`` for the vector at ``args[1]``, masked to lanes before ``args[2]``."""
    if context.enable_boundscheck:
        element_pointer(context, builder, args[0], types.int64, builder.sub(args[2], args[2].type(1)))
    pointer = _get_vector_pointer(context, builder, signature, args, WIDTH, 1)
    remaining, result = builder.sub(args[2], args[1]), cgutils.alloca_once(builder, _DOUBLES)
    # Masked instructions are slow before AVX-512, so only the last vector uses them.
    with builder.if_else(builder.icmp_signed(">=", remaining, remaining.type(WIDTH)), True) as (
        full,
        partial,
    ):
        with full:
            builder.store(access(pointer, ir.VectorType(ir.IntType(1), WIDTH)(1)), result)
        with partial:
            mask = builder.icmp_signed("<", _LONGS(list(range(WIDTH))), _broadcast(builder, remaining, WIDTH))
            builder.store(access(pointer, mask), result)
    return builder.load(result)


@intrinsic
def load_masked(_: Any, span: Any, index: Any, stop: Any) -> Any:
    """Return ``WIDTH`` numbers of any type from ``index`` on, as floats, with zeros from ``stop`` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def access(pointer: Any, mask: Any) -> Any:
            kind = pointer.type.pointee
            name = f"masked.load.v{WIDTH}{kind.element.intrinsic_name}.p0"
            lanes = _call_llvm(builder, name, kind, pointer, _INDEX(1), mask, kind(None))
            return _convert(builder, lanes, span.dtype, types.float64, _DOUBLES)

        return _access_until(context, builder, signature, args, access)

    return _FLOATS(span, types.int64, types.int64), emit


@intrinsic
def store_masked(_: Any, span: Any, index: Any, stop: Any, vector: Any) -> Any:
    """Write floats from ``index`` on, and none from ``stop`` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def access(pointer: Any, mask: Any) -> Any:
            _call_llvm(
                builder, f"masked.store.v{WIDTH}f64.p0", ir.VoidType(), args[3], pointer, _INDEX(8), mask
            )
            return args[3]

        _access_until(context, builder, signature, args, access)
        return context.get_dummy_value()

    return types.none(span, types.int64, types.int64, vector), emit
