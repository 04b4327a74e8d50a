"""Kernels that are compiled and cached one by one, and linked when first called.

Numba compiles a callee again inside every caller above it, which makes a deep call tree take
minutes. A `kernel` is instead a C function that other kernels call by name. Kernels allocate
nothing, raise nothing, count no references and run without the interpreter lock.
"""

import ctypes
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from types import FunctionType
from typing import Any, cast

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from stagewise.runtime.cache import DiskCache, iterate_globals
from stagewise.runtime.compiler import exclude_from_working_time
from stagewise.runtime.numba_internals import (
    KernelSymbol,
    cgutils,
    create_inline_dispatcher,
    global_compiler_lock,
    load_object_file,
    translate_kernel,
)
from stagewise.runtime.struct import StructType, get_numba_type

_LLVM_THREAD_COUNT = 2  # Numba produces work no faster than these finish it
_kernels: dict[str, Kernel[..., Any]] = {}


def inline[F: Callable[..., Any]](function: F) -> F:
    """Mark a small function that is inlined into each kernel that calls it."""
    return cast(F, create_inline_dispatcher(function))


class Kernel[**P, R](KernelSymbol):
    """A function compiled for the types in its annotations. Python may pass structs and numbers."""

    def __init__(self, function: Callable[P, R], variant: str = "", **replacements: Any) -> None:
        self.py_func = cast(FunctionType, function)
        self._replacements = replacements
        self._address = 0
        self.__name__ = function.__name__ + variant
        self.__doc__ = function.__doc__
        *arguments, result = map(get_numba_type, function.__annotations__.values())
        super().__init__(f"{function.__module__}.{self.__name__}", result(*arguments))
        self._is_template = False
        _kernels[self.symbol] = self

    def using(self, variant: str, **replacements: Any) -> Kernel[P, R]:
        """Return a named variant of the kernel, with other values for some of its global names.

        If one of those names is None or undefined, only the kernel's variants can be compiled.
        """
        self._is_template |= any(self.py_func.__globals__.get(name) is None for name in replacements)
        return Kernel(self.py_func, f"_{variant}", **replacements)

    @property
    def is_linked(self) -> bool:
        """Whether the machine code is already in this process."""
        return bool(self._address)

    @property
    def address(self) -> int:
        """The address of the machine code. The first access compiles it, or loads it from the cache."""
        if not self._address:
            link_kernels([self])
        return self._address

    @cached_property
    def entry_point(self) -> Any:
        """The kernel as a `ctypes` function, which is faster to call than the kernel itself."""
        c_types: Any = {types.none: None, types.int64: ctypes.c_int64, types.float64: ctypes.c_double}
        numba_types = [self.signature.return_type, *self.signature.args]
        prototype = ctypes.CFUNCTYPE(
            *(ctypes.c_void_p if isinstance(item, StructType) else c_types[item] for item in numba_types)
        )
        return prototype(self.address)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.entry_point(*args)


kernel = Kernel


def list_kernels() -> list[Kernel[..., Any]]:
    """Return every kernel and variant created so far that can be compiled."""
    return [target for target in _kernels.values() if not target._is_template]


def link_kernels(kernels: Iterable[Kernel[..., Any]]) -> None:
    """Load or compile ``kernels`` and all that they call.

    Numba translates one kernel on this thread while LLVM optimises earlier ones on others.
    """
    object_files: dict[Kernel[..., Any], tuple[DiskCache, bytes | Future[bytes]]] = {}

    def visit(target: Kernel[..., Any]) -> None:
        if target._address or target in object_files:
            return
        source = target.py_func
        function = FunctionType(source.__code__, source.__globals__ | target._replacements)
        function.__qualname__ = target.__name__
        for callee in iterate_globals(function):
            if isinstance(callee, Kernel):
                visit(callee)
        storage = DiskCache(function, has_one_signature=True)
        object_files[target] = (
            storage,
            storage.load(target.signature)
            or executor.submit(translate_kernel(function, target.signature, f"{target.symbol}.entry")),
        )

    with (
        global_compiler_lock,
        exclude_from_working_time(),
        ThreadPoolExecutor(_LLVM_THREAD_COUNT) as executor,
    ):
        for root in kernels:
            visit(root)
        for target, (storage, object_file) in object_files.items():  # callees come first
            if isinstance(object_file, Future):
                storage.save(target.signature, object_file := object_file.result())
            location = load_object_file(object_file, f"{target.symbol}.entry")
            binding.add_symbol(target.symbol, location)
            target._address = location


@intrinsic
def address_of(_: Any, target: Any) -> Any:
    """Inside a kernel, return the address of another kernel or of a struct."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = args[0]
        if isinstance(target, types.ExternalFunction):
            prototype = ir.FunctionType(
                cgutils.voidptr_t, [context.get_value_type(k) for k in target.sig.args]
            )
            pointer = cgutils.get_or_insert_function(builder.module, prototype, target.symbol)
        return builder.ptrtoint(pointer, ir.IntType(64))

    return types.int64(target), emit


@intrinsic
def call(_: Any, target: Any, arguments: Any) -> Any:
    """Inside a kernel, call the kernel at address ``target``, which must return None, with a tuple."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[1])
        prototype = ir.FunctionType(cgutils.voidptr_t, [value.type for value in values])
        builder.call(builder.inttoptr(args[0], prototype.as_pointer()), values)
        return context.get_dummy_value()

    return types.none(types.int64, arguments), emit
