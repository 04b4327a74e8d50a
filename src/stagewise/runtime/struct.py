"""Structs of arrays and numbers, which are passed to a kernel as one pointer."""

import ctypes
import hashlib
import struct
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, dataclass_transform, get_args, get_origin

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_getattr_generic, models, register_model
from numpy.typing import NDArray

from stagewise.runtime.numba_internals import register_attribute_types
from stagewise.runtime.span import SpanType

_WORDS_PER_FIELD = 3  # the size of a span
_DATA_OFFSET = object.__basicsize__  # of the data pointer in NumPy's PyArrayObject
_read_pointer = ctypes.c_size_t.from_address


class StructType(types.Type):
    """A pointer to a `Struct`'s memory."""

    def __init__(self, name: str, fields: dict[str, types.Type]) -> None:
        self.fields = fields
        layout = hashlib.sha256(repr(fields).encode()).hexdigest()[:8]
        super().__init__(f"{name}_{layout}")


register_model(StructType)(models.OpaqueModel)


def get_numba_type(annotation: Any) -> types.Type:
    """Return the Numba type of a kernel's argument or a struct's field.

    An array has one dimension unless annotated with 2. An array of records, or one record
    (``Any``), is annotated with its dtype.
    """
    if annotation is None:
        return types.none
    if annotation in (int, bool, float):
        return types.float64 if annotation is float else types.int64
    if get_origin(annotation) is list:
        return SpanType(get_numba_type(get_args(annotation)[0]), 1)
    if get_origin(annotation) is Annotated:
        base, detail = get_args(annotation)
        if isinstance(detail, int):
            return SpanType(get_numba_type(base).dtype, detail)
        return numba.from_dtype(detail) if base is Any else SpanType(numba.from_dtype(detail), 1)
    if get_origin(annotation) is NDArray:
        return SpanType(numba.from_dtype(np.dtype(*get_args(annotation))), 1)
    return annotation.numba_type


@dataclass_transform(kw_only_default=True)
class Struct:
    """Subclass with annotated fields, as for a dataclass.

    Kernels read the fields and write into the arrays. Only Python sets a field, between calls.
    """

    numba_type: ClassVar[StructType]
    # By field: its name, number of dimensions (0 for a number, -1 for a struct) and dtype (None for structs).
    _fields: ClassVar[list[tuple[str, int, Any]]]
    # By field name: its byte offset, its format and its entry of `_fields`.
    _layout: ClassVar[dict[str, tuple[int, struct.Struct, list[tuple[str, int, Any]]]]]
    _format: ClassVar[struct.Struct]
    _memory_type: ClassVar[Any]
    _address: ClassVar[int]

    def __init_subclass__(cls) -> None:
        fields = {name: get_numba_type(annotation) for name, annotation in cls.__annotations__.items()}
        cls.numba_type, cls._fields, cls._layout = StructType(cls.__name__, fields), [], {}
        for index, (name, field_type) in enumerate(fields.items()):
            field: tuple[str, int, Any]
            if isinstance(field_type, SpanType):
                item = field_type.dtype
                dtype = (
                    np.dtype(str(item)) if isinstance(item, types.Number) else getattr(item, "dtype", None)
                )
                field, code = (name, field_type.ndim, dtype), "Qqq"
            else:
                field = name, -isinstance(field_type, StructType), None
                code = "d16x" if field_type == types.float64 else "q16x"
            cls._fields.append(field)
            cls._layout[name] = 8 * _WORDS_PER_FIELD * index, struct.Struct(code), [field]
        cls._format = struct.Struct("".join(packer.format for _, packer, _ in cls._layout.values()))
        cls._memory_type = ctypes.c_int64 * (_WORDS_PER_FIELD * len(fields))

    def __init__(self, **fields: Any) -> None:
        memory = fields["_memory"] = self._memory_type()
        self._format.pack_into(memory, 0, *_convert_to_words(self._fields, fields, fields))
        location = fields["_address"] = ctypes.addressof(memory)
        fields["_as_parameter_"] = ctypes.c_void_p(location)  # what ctypes passes for the struct
        object.__setattr__(self, "__dict__", fields)

    def __setattr__(self, name: str, value: Any) -> None:
        offset, packer, field = self._layout[name]
        state = self.__dict__
        packer.pack_into(state["_memory"], offset, *_convert_to_words(field, {name: value}, state))
        state[name] = value

    def __reduce__(self) -> Any:
        raise TypeError("A struct holds addresses, so it cannot be copied or pickled.")


def _convert_to_words(
    fields: Iterable[tuple[str, int, Any]], values: dict[str, Any], state: dict[str, Any]
) -> list[Any]:
    """Return the numbers that represent ``values`` in memory. ``state`` keeps new pointer arrays alive."""
    words: list[Any] = []
    for name, ndim, dtype in fields:
        value = values[name]
        if ndim <= 0:
            words.append(value._address if ndim else value)
            continue
        if dtype is None:
            value = state[f"_{name}_pointers"] = np.array([item._address for item in value], np.int64)
        elif (
            (value.dtype is not dtype and value.dtype != dtype)
            or value.ndim != ndim
            or not value.flags.c_contiguous
        ):
            raise TypeError(f"{name} must be a C-ordered {ndim}-D array of {dtype}.")
        shape = value.shape
        # This reads what PyArray_DATA does, several times as fast as `value.ctypes.data`.
        words += _read_pointer(id(value) + _DATA_OFFSET).value, shape[0], shape[-1]
    return words


def address(instance: Struct) -> int:
    """Return the address of the struct's memory."""
    return instance._address


register_attribute_types(StructType, lambda struct_type, name: struct_type.fields.get(name))


@lower_getattr_generic(StructType)
def _load_field(context: Any, builder: Any, struct_type: StructType, pointer: Any, name: str) -> Any:
    def load(word: int, target: Any) -> Any:
        offset = 8 * (_WORDS_PER_FIELD * list(struct_type.fields).index(name) + word)
        value = builder.load(
            builder.bitcast(builder.gep(pointer, [ir.IntType(64)(offset)]), target.as_pointer())
        )
        # No kernel sets a field, so LLVM may hoist the load out of any loop.
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    target = context.get_value_type(struct_type.fields[name])
    if not isinstance(struct_type.fields[name], SpanType):
        return load(0, target)
    span = target(ir.Undefined)
    for word, member in enumerate(target.elements):
        span = builder.insert_value(span, load(word, member), word)
    return span
