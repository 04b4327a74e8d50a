"""Arrays as kernels see them: a pointer and a shape.

A span is indexed like an array, but has no negative indices and no reference count, so its loops
are tight and compile quickly. ``NUMBA_BOUNDSCHECK=1`` checks every access.
"""

import ctypes
import math
import operator
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray

from stagewise.runtime.numba_internals import cgutils

Floats = NDArray[np.float64]
Floats32 = NDArray[np.float32]
Ints = NDArray[np.int64]
Ints32 = NDArray[np.int32]
RowIndices = NDArray[np.uint32]
Bytes = NDArray[np.uint8]
Float64Matrix = Annotated[Floats, 2]
Int64Matrix = Annotated[Ints, 2]
UInt8Matrix = Annotated[Bytes, 2]


class SpanType(types.Type):
    """A C-ordered array of one or two dimensions."""

    def __init__(self, dtype: types.Type, ndim: int) -> None:
        self.dtype, self.ndim = dtype, ndim
        super().__init__(f"Span({dtype}, {ndim})")


@register_model(SpanType)
class _SpanModel(models.StructModel):
    def __init__(self, manager: Any, span: SpanType) -> None:
        members = [("data", types.CPointer(span.dtype)), ("size", types.int64), ("width", types.int64)]
        super().__init__(manager, span, members)

    # Numba would pass each member apart, which its calls to C functions cannot do.
    def get_argument_type(self) -> Any:
        return self.get_value_type()

    def as_argument(self, builder: Any, value: Any) -> Any:
        return value

    from_argument = as_argument


def _as_index(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    return context.cast(builder, value, kind, types.int64)


def element_pointer(context: Any, builder: Any, span: Any, kind: Any, index: Any, count: int = 1) -> Any:
    """Emit the address of ``count`` neighbouring elements, at an index or a (row, column) pair."""
    data, size, width = cgutils.unpack_tuple(builder, span, 3)
    if isinstance(kind, types.BaseTuple):
        pair = zip(kind, cgutils.unpack_tuple(builder, index), strict=True)
        row, column = (_as_index(context, builder, *part) for part in pair)
        limits, offset = (
            [(row, size, 1), (column, width, count)],
            builder.add(builder.mul(row, width), column),
        )
    else:
        offset = _as_index(context, builder, kind, index)
        limits = [(offset, size, count)]
    if context.enable_boundscheck:
        for position, limit, length in limits:
            for reach in {0, length - 1}:
                cgutils.do_boundscheck(context, builder, builder.add(position, position.type(reach)), limit)
    return builder.gep(data, [offset], inbounds=True)


def _item_type(span: Any, index: Any) -> Any:
    if not isinstance(span, SpanType):
        return None
    whole_row = span.ndim == 2 and isinstance(index, types.Integer)
    return SpanType(span.dtype, 1) if whole_row else span.dtype


type_callable(operator.getitem)(lambda _: lambda span, index: _item_type(span, index))
type_callable(operator.setitem)(lambda _: lambda span, index, value: _item_type(span, index) and types.none)
type_callable(len)(lambda _: lambda span: types.int64 if isinstance(span, SpanType) else None)


def _pack(builder: Any, like: Any, *members: Any) -> Any:
    for position, member in enumerate(members):
        like = builder.insert_value(like, member, position)
    return like


@lower_builtin(operator.getitem, SpanType, types.Integer)
@lower_builtin(operator.getitem, SpanType, types.BaseTuple)
def _get(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    span, kind = signature.args
    if not isinstance(signature.return_type, SpanType):
        return context.unpack_value(
            builder, span.dtype, element_pointer(context, builder, args[0], kind, args[1])
        )
    data, size, width = cgutils.unpack_tuple(builder, args[0], 3)
    row = _as_index(context, builder, kind, args[1])
    if context.enable_boundscheck:
        cgutils.do_boundscheck(context, builder, row, size)
    return _pack(builder, args[0], builder.gep(data, [builder.mul(row, width)]), width)


@lower_builtin(operator.setitem, SpanType, types.Integer, types.Any)
@lower_builtin(operator.setitem, SpanType, types.BaseTuple, types.Any)
def _set(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    span, kind, given = signature.args
    value = context.cast(builder, args[2], given, span.dtype)
    context.pack_value(builder, span.dtype, value, element_pointer(context, builder, args[0], kind, args[1]))
    return context.get_dummy_value()


@lower_builtin(len, SpanType)
def _length(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.extract_value(args[0], 1)


@intrinsic
def slice_span(_: Any, span: Any, start: Any, stop: Any) -> Any:
    """Return ``span[start:stop]``, along the first dimension."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data, size, width = cgutils.unpack_tuple(builder, args[0], 3)
        if context.enable_boundscheck:
            for end in args[1:]:
                cgutils.do_boundscheck(context, builder, end, builder.add(size, size.type(1)))
        offset = args[1] if span.ndim == 1 else builder.mul(args[1], width)
        return _pack(builder, args[0], builder.gep(data, [offset]), builder.sub(args[2], args[1]))

    return span(span, types.int64, types.int64), emit


def allocate_aligned(shape: int | tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Return zeros that start on a cache line and share none with another array.

    A vector that straddles two lines is slow to store, and two threads must not write to one line.
    """
    size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 128, np.uint8)
    return np.ndarray(shape, dtype, memory, -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % 64)


to_int64: Callable[[Any], int] = np.int64  # type: ignore[assignment]
"""Widen an integer in a kernel, where ``int`` would keep it unsigned and narrow."""
