"""The only module that uses Numba's private names. Review it before raising the cap on Numba's version.

It removes the compiler passes that kernels do not need, and connects Numba to `cache.DiskCache`.
"""

import ctypes
import operator
import pickle
from collections.abc import Callable
from functools import cache, partial
from types import BuiltinFunctionType
from typing import Any, Protocol

from llvmlite import binding, ir
from numba import _dynfunc, config, types
from numba.core import caching, cgutils, typed_passes, untyped_passes
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.llvm_bindings import create_pass_builder
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.core.typing.context import Context
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_builtin, models, register_model

from stagewise.runtime.compiler import exclude_from_working_time

__all__ = [
    "KernelSymbol",
    "cgutils",
    "create_dispatcher",
    "create_inline_dispatcher",
    "get_target_description",
    "global_compiler_lock",
    "list_cache_directories",
    "load_object_file",
    "register_attribute_types",
    "translate_kernel",
]

_KERNEL_OPTIONS = {"_nrt": False, "error_model": "numpy"}
# Kernels have no closures, array expressions, `with` blocks, exceptions or references to release.
_UNUSED_PASSES = (
    untyped_passes.WithLifting,
    untyped_passes.InlineClosureLikes,
    untyped_passes.RewriteDynamicRaises,
    untyped_passes.MakeFunctionToJitFunction,
    untyped_passes.InlineInlinables,
    untyped_passes.FindLiterallyCalls,
    typed_passes.NopythonRewrites,
    typed_passes.IRLegalization,
)


class Storage(Protocol):
    """Stores one function's compiled code, by signature."""

    def load(self, signature: Any) -> bytes | None:
        """Return the stored payload, or None if it is missing or outdated."""

    def save(self, signature: Any, payload: bytes) -> None:
        """Store ``payload``."""


class _MemoizedFunction(types.Function):
    """A built-in function or operator whose overloads are resolved once for each tuple of argument types."""

    def __init__(self, templates: Any) -> None:
        super().__init__(templates)
        self._signatures: dict[Any, Any] = {}

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        if kws:
            return super().get_call_type(context, args, kws)
        if (signature := self._signatures.get(args := tuple(args))) is None:
            signature = self._type_extremum(context, args) or super().get_call_type(context, args, {})
            # An overload that handles arrays is compiled differently with and without reference counting.
            if signature and not any(map(_has_reference_count, (*args, signature.return_type))):
                self._signatures[args] = signature
        return signature

    def _type_extremum(self, context: Any, args: Any) -> Any:
        """Numba would compile a separate function for `min` and `max` of each combination of types."""
        args = tuple(map(types.unliteral, args))
        if (
            self.typing_key not in (min, max)
            or len(args) < 2
            or not all(isinstance(arg, types.Integer | types.Float) for arg in args)
        ):
            return None
        self._impl_keys[args] = f"stagewise.{self.typing_key.__name__}"
        return context.unify_types(*args)(*args)


register_model(_MemoizedFunction)(models.OpaqueModel)


def _has_reference_count(value_type: types.Type) -> bool:
    return cpu_target.target_context.data_model_manager[value_type].contains_nrt_meminfo()


def _emit_extremum(comparison: Any, context: Any, builder: Any, signature: Any, args: Any) -> Any:
    from numba.cpython.builtins import do_minmax

    return do_minmax(context, builder, list(signature.args), args, comparison)


for _name, _comparison in ("min", operator.lt), ("max", operator.gt):
    lower_builtin(f"stagewise.{_name}", types.VarArg(types.Number))(partial(_emit_extremum, _comparison))


class _TypingContext(Context):
    """A view of Numba's typing context, with `_MemoizedFunction` for the built-in functions."""

    def __init__(self, context: Context) -> None:
        self.__dict__ = vars(context)

    def resolve_value_type(self, value: Any) -> Any:
        return self._memoize(super().resolve_value_type(value))

    def _lookup_global(self, value: Any) -> Any:
        return self._memoize(super()._lookup_global(value))

    def _memoize(self, value_type: Any) -> Any:
        if type(value_type) is not types.Function or not isinstance(
            value_type.typing_key, BuiltinFunctionType
        ):
            return value_type
        return _get_memoized_function(value_type.templates)


_get_memoized_function = cache(_MemoizedFunction)


class _Pipeline(Compiler):
    """Compiles a function that Python calls."""

    library_class: type[JITCodeLibrary] = JITCodeLibrary

    def compile_extra(self, function: Any) -> Any:
        state = self.state
        state.targetctx = context = state.targetctx.subtarget()
        state.typingctx = context.typing_context = _TypingContext(state.typingctx)
        context.get_abi_sizeof = _get_abi_size
        state.library = self.library_class(context.codegen(), function.__qualname__)
        state.library.enable_object_caching()
        with exclude_from_working_time():
            result = super().compile_extra(function)
            result.library._ensure_finalized()
        return result


@cache
def _get_abi_size(llvm_type: Any) -> int:
    """Numba asks for the size of every variable, and llvmlite parses a module for each answer."""
    return cpu_target.target_context.get_abi_sizeof(llvm_type)


class _IRLibrary(JITCodeLibrary):
    """Remains unoptimised LLVM IR, for `translate_kernel` or for inlining into each caller."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _KernelPipeline(_Pipeline):
    """Translates a function without reference counting into unoptimised LLVM IR."""

    library_class = _IRLibrary

    def define_pipelines(self) -> Any:
        (manager,) = super().define_pipelines()
        manager.passes = [entry for entry in manager.passes if entry[0] not in _UNUSED_PASSES]
        manager.finalize()
        self.state.flags.no_compile = True
        if not config.BOUNDSCHECK:
            self.state.targetctx.create_cfunc_wrapper = partial(_create_c_wrapper, self.state.targetctx)
        return [manager]


def _create_c_wrapper(context: Any, library: Any, descriptor: Any, *_: Any) -> None:
    """Emit Numba's C entry point without its exception reporting, which is longer than most kernels."""
    module, result, arguments = context.create_module("wrapper"), descriptor.restype, descriptor.argtypes
    body = ir.Function(
        module, context.call_conv.get_function_type(result, arguments), descriptor.llvm_func_name
    )
    prototype = ir.FunctionType(context.get_value_type(result), map(context.get_value_type, arguments))
    entry = ir.Function(module, prototype, descriptor.llvm_cfunc_wrapper_name)
    builder = ir.IRBuilder(entry.append_basic_block())
    builder.ret(context.call_conv.call_function(builder, body, result, arguments, entry.args)[1])
    library.add_ir_module(module)


class _InlinePipeline(_KernelPipeline):
    """Compiles a function that only other compiled functions call."""

    def compile_extra(self, function: Any) -> Any:
        result = super().compile_extra(function)
        # Numba finds a callee by its entry point, which must be a built-in function even if it has no code.
        entry = _dynfunc.make_function(
            result.fndesc.lookup_module(), function.__name__, "", 0, result.environment, ()
        )
        result.target_context.insert_user_function(entry, result.fndesc, [result.library])
        return result._replace(entry_point=entry)


class _Dispatcher(CPUDispatcher):
    def _compile_for_args(self, *args: Any, **kws: Any) -> Any:
        """Share one compilation between read-only and writable arrays, whose machine code is the same."""
        given = tuple(map(self.typeof_pyval, args))
        if (writable := tuple(map(_make_writable, given))) == given:
            return super()._compile_for_args(*args, **kws)
        entry_point = self.compile(writable)
        self._insert([argument._code for argument in given], entry_point, False)
        return entry_point


def _make_writable(value_type: Any) -> Any:
    if isinstance(value_type, types.BaseTuple) and len(value_type):
        items = [_make_writable(item) for item in value_type]
        return types.BaseTuple.from_types(items, getattr(value_type, "instance_class", None))
    return value_type.copy(readonly=False) if type(value_type) is types.Array else value_type


class _InlineDispatcher(CPUDispatcher):
    def get_call_template(self, args: Any, kws: Any) -> Any:
        # Numba would compile the function again for each literal argument. LLVM folds constants anyway.
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)


class _CacheAdapter(caching.NullCache):
    """Presents a `Storage` as Numba's cache interface."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def load_overload(self, signature: Any, context: Any) -> Any:
        payload = self._storage.load(signature)
        if payload is None:
            return None
        if b"NRT_" in payload:
            rtsys.initialize(context)  # Numba's allocator, which only some functions link to
        return CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:
            # The last item holds the callees' environments. They are empty, but loading them imports modules.
            self._storage.save(signature, dumps((*result._reduce()[:-1], ())))


def create_dispatcher(function: Callable[..., Any], storage: Storage) -> Any:
    """Return a dispatcher that Python can call, and that releases the interpreter lock."""
    options = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    dispatcher = _Dispatcher(function, targetoptions=options, pipeline_class=_Pipeline)
    dispatcher._cache = _CacheAdapter(storage)
    return dispatcher


def create_inline_dispatcher(function: Callable[..., Any]) -> Any:
    """Return a dispatcher that only compiled functions can call, and that LLVM always inlines."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    options = {"nopython": True, "forceinline": True, **wrappers, **_KERNEL_OPTIONS}
    return _InlineDispatcher(function, targetoptions=options, pipeline_class=_InlinePipeline)


def translate_kernel(function: Callable[..., Any], signature: Any, entry_name: str) -> Callable[[], bytes]:
    """Translate ``function`` into LLVM IR that exports it as ``entry_name``, with C's calling convention.

    Returns a job that optimises the IR and returns an object file. Jobs can run on any threads at once.
    """
    options = {"forceinline": True, **_KERNEL_OPTIONS}
    compiler = CFunc(function, (signature.args, signature.return_type), {}, options, _KernelPipeline)
    result = compiler._compile_uncached()
    module, codegen = result.library._final_module, result.library.codegen
    for value in (*module.functions, *module.global_variables):
        if value.name == result.fndesc.llvm_cfunc_wrapper_name:
            value.name = entry_name
        elif not value.is_declaration:
            value.linkage = "internal"
    # LLVM is thread-safe between jobs that share no context and no target machine.
    module = binding.parse_bitcode(module.as_bitcode(), binding.create_context())
    machine_options = {"opt": config.OPT}
    codegen._customize_tm_options(machine_options)
    machine = binding.Target.from_triple(module.triple).create_target_machine(**machine_options)
    # Numba runs a second pipeline first, and a pass that prunes reference counts. Kernels need neither.
    pass_builder = create_pass_builder(machine, config.OPT, config.LOOP_VECTORIZE, config.SLP_VECTORIZE)
    return partial(_emit_object_file, module, machine, pass_builder, pass_builder.getModulePassManager())


def _emit_object_file(module: Any, machine: Any, pass_builder: Any, pass_manager: Any) -> bytes:
    """Call the library directly: llvmlite's wrappers hold one lock, which would block translation."""
    library, error = binding.ffi.lib._lib, ctypes.c_char_p()
    library.LLVMPY_RunNewModulePassManager(pass_manager, module, pass_builder)
    if not (buffer := library.LLVMPY_TargetMachineEmitToMemory(machine, module, 1, ctypes.byref(error))):
        raise RuntimeError(f"LLVM cannot emit an object file: {error.value!r}")
    content = ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    library.LLVMPY_DisposeMemoryBuffer(buffer)
    return content


def load_object_file(content: bytes, entry_name: str) -> int:
    """Link an object file into the process, and return the address of its function ``entry_name``."""
    engine = cpu_target.target_context.codegen()._engine._ee
    engine.add_object_file(binding.ObjectFileRef.from_data(content))
    engine.finalize_object()
    return engine.get_function_address(entry_name)


class KernelSymbol:
    """An object that compiled code calls as the external C function ``symbol``."""

    def __init__(self, symbol: str, signature: Any) -> None:
        self.symbol, self.signature = symbol, signature
        self._numba_type_ = types.ExternalFunction(symbol, signature)


def register_attribute_types(owner: type, get_type: Callable[[Any, str], Any]) -> None:
    """Type the attributes of the Numba type class ``owner`` with ``get_type(instance, name)``."""

    @infer_getattr
    class Template(AttributeTemplate):
        key = owner
        generic_resolve = staticmethod(get_type)


def get_target_description() -> tuple[str, ...]:
    """Return the target triple, processor name and processor features that code is compiled for."""
    return cpu_target.target_context.codegen().magic_tuple()


def list_cache_directories(function: Any) -> list[str]:
    """Return Numba's cache directories for ``function`` in order of preference. They need not exist."""
    locators = [caching.InTreeCacheLocator, caching.UserWideCacheLocator]
    if config.CACHE_DIR:
        locators.insert(0, caching.UserProvidedCacheLocator)
    paths = (locator(function, function.__code__.co_filename).get_cache_path() for locator in locators)
    return [path for path in paths if not path.startswith("~")]  # unexpanded for a user without a home
