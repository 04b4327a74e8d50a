"""Atomic operations on an element of an int64 span, and hints to the processor and the compiler."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from stagewise.runtime.numba_internals import cgutils
from stagewise.runtime.span import element_pointer


def _get_pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return element_pointer(context, builder, args[0], signature.args[1], args[1])


@intrinsic
def atomic_load(_: Any, span: Any, index: Any) -> Any:
    """Return ``span[index]``, with acquire ordering."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_get_pointer(context, builder, signature, args), "acquire", 8)

    return types.int64(span, index), emit


@intrinsic
def atomic_add(_: Any, span: Any, index: Any, amount: Any) -> Any:
    """Add ``amount`` to ``span[index]``, and return the previous value."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", _get_pointer(context, builder, signature, args), args[2], "acq_rel")

    return types.int64(span, index, types.int64), emit


@intrinsic
def compare_and_swap(_: Any, span: Any, index: Any, old: Any, new: Any) -> Any:
    """Set an element to ``new`` if it holds ``old``, and return whether it did."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        outcome = builder.cmpxchg(
            _get_pointer(context, builder, signature, args), *args[2:], "acq_rel", "acquire"
        )
        return builder.extract_value(outcome, 1)

    return types.boolean(span, index, types.int64, types.int64), emit


@intrinsic
def prefetch(_: Any, span: Any, index: Any) -> Any:
    """Prefetch ``span[index]`` into the level 1 cache."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(32)
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        hint = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        pointer = builder.bitcast(_get_pointer(context, builder, signature, args), cgutils.voidptr_t)
        builder.call(hint, [pointer, word(0), word(3), word(1)])
        return context.get_dummy_value()

    return types.none(span, index), emit
