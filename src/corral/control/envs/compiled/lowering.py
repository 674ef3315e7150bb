"""What `self` and `rng` are in compiled code: pointers, to an env's attributes and to its generator."""

import inspect
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils, errors
from numba.core.imputils import lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, models, overload_attribute, overload_method, register_model
from numpy import ndarray

from corral.control.envs.compiled.generator import INCREMENT, ROUNDS, Generator
from corral.fused.jit import IS_COMPILING

AS_IN_PYTHON = {"boundscheck": True, "error_model": "python", "fastmath": False, "_nrt": True}
"""Numba's options for an env's own code."""

_WORD = ir.IntType(64)


class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


def _pointer_to(kind: Any) -> Any:
    """An intrinsic that takes the start of an array as a value of that type."""

    def point(typing: Any, array: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.bitcast(
                context.make_array(array)(context, builder, values[0]).data, _WORD.as_pointer()
            )

        return kind(array), generate

    return intrinsic(point)


def _offer(overload: Any, owner: type, name: str, function: Callable[..., Any]) -> None:
    def choose(*args: Any, **kwargs: Any) -> Any:
        return function

    choose.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    overload(owner, name, strict=False, jit_options=AS_IN_PYTHON)(choose)


# Attributes


def as_stored(value: Any) -> Any:
    """A list or an array as an array in C order, if it holds numbers."""
    if isinstance(value, list | ndarray):
        try:
            array = np.asarray(value, order="C")
        except ValueError:
            return value
        if array.dtype.kind in "biuf" and array.dtype != np.float16 and array.dtype.isnative:
            return array if array.ndim else array.item()
    return value


def type_of(value: Any) -> Any:
    """Numba's type for an attribute that `as_stored` has given, or None if compiled code cannot read it."""
    match value:
        case None:
            return types.none
        case str():
            return types.literal(str.__str__(value))
        case bool() | np.bool_():
            return types.boolean
        case int() | np.integer():
            return types.int64 if -(2**63) <= int(value) < 2**63 else None
        case float() | np.floating():
            return types.float64
        case ndarray() if (
            value.dtype.kind in "biuf" and value.dtype != np.float16 and value.flags.c_contiguous
        ):
            return types.Array(from_dtype(value.dtype), value.ndim, "C", readonly=True)
        case tuple():
            parts = [type_of(item) for item in value]
            if not any(part is None for part in parts):
                return types.BaseTuple.from_types(parts, type(value))
    return None


def words_of(value: Any) -> Iterator[int]:
    """An attribute as `_load` reads it. An array is its address and shape, so it must be kept alive."""
    if isinstance(value, tuple):
        for item in value:
            yield from words_of(item)
    elif isinstance(value, ndarray):
        yield from (value.ctypes.data, *value.shape)
    elif isinstance(value, float | np.floating):
        yield from struct.unpack("q", struct.pack("d", value))
    elif not isinstance(value, str | None):
        yield int(value)


def _size_of(kind: Any) -> int:
    if isinstance(kind, types.BaseTuple):
        return sum(map(_size_of, kind))
    if isinstance(kind, types.Array):
        return 1 + kind.ndim
    return int(isinstance(kind, types.Number | types.Boolean))


def _load(context: Any, builder: Any, kind: Any, words: Iterator[Any]) -> Any:
    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(builder, kind, [_load(context, builder, part, words) for part in kind])
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder)
        data, shape = builder.inttoptr(next(words), array.data.type), [next(words) for _ in range(kind.ndim)]
        strides = [_WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))]
        for length in reversed(shape[1:]):
            strides.insert(0, builder.mul(strides[0], length))
        context.populate_array(
            array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None
        )
        return array._getvalue()
    if kind == types.float64:
        return builder.bitcast(next(words), ir.DoubleType())
    if _size_of(kind):
        return context.cast(builder, next(words), types.int64, kind)
    return context.get_dummy_value()  # Text, None and functions are wholly in their types.


class _EnvType(types.Type):  # type: ignore[misc]
    def __init__(self, name: str, attributes: Mapping[str, Any], refusals: Mapping[str, str]) -> None:
        super().__init__(name)
        self.attributes, self.refusals = attributes, refusals


@infer_getattr
class _EnvAttributes(AttributeTemplate):  # type: ignore[misc]
    key = _EnvType

    def generic_resolve(self, env: _EnvType, name: str) -> Any:
        if name in env.refusals:
            raise errors.TypingError(env.refusals[name])
        return env.attributes.get(name)


@lower_getattr_generic(_EnvType)  # type: ignore[untyped-decorator]
def _read_attribute(context: Any, builder: Any, env: _EnvType, pointer: Any, name: str) -> Any:
    kinds, place = list(env.attributes.values()), list(env.attributes).index(name)
    first = sum(map(_size_of, kinds[:place]))
    offsets = range(first, first + _size_of(kinds[place]))
    words = (builder.load(builder.gep(pointer, [_WORD(offset)])) for offset in offsets)
    return _load(context, builder, kinds[place], words)


def env_maker(
    name: str,
    attributes: Mapping[str, Any],
    methods: Mapping[str, Callable[..., Any]],
    properties: Mapping[str, Callable[..., Any]],
    refusals: Mapping[str, str],
) -> Any:
    """An intrinsic that gives `self`, from the words of `attributes`. No two envs may share a `name`."""
    own_type: Any = type("Env", (_EnvType,), {})  # Numba keeps methods by the class of a type.
    register_model(own_type)(_PointerModel)
    for key, function in methods.items():
        _offer(overload_method, own_type, key, function)
    for key, function in properties.items():
        _offer(overload_attribute, own_type, key, function)
    return _pointer_to(own_type(name, attributes, refusals))


# The generator


class _GeneratorType(types.Type):  # type: ignore[misc]
    pass


def _next_float(typing: Any, generator: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.add(builder.load(values[0]), _WORD(INCREMENT))
        builder.store(bits, values[0])
        for shift, multiplier in ROUNDS:
            bits = builder.mul(builder.xor(bits, builder.lshr(bits, _WORD(shift))), _WORD(multiplier))
        whole = builder.sitofp(builder.lshr(bits, _WORD(11)), ir.DoubleType())
        return builder.fmul(whole, ir.DoubleType()(2.0**-53))

    return types.float64(generator), generate


_random = intrinsic(_next_float)
register_model(_GeneratorType)(_PointerModel)
_offer(overload_method, _GeneratorType, "random", lambda self: _random(self))
for _name, _method in vars(Generator).items():
    if not _name.startswith("_") and _name != "random":
        _offer(overload_method, _GeneratorType, _name, _method)


# What the step of a row needs


def _plain(typing: Any, field: Any) -> Any:
    kind = types.Array(field.dtype, field.ndim, "C") if isinstance(field, types.Array) else field
    return kind(field), lambda context, builder, signature, values: values[0]


def _store_array(out: ndarray, values: ndarray) -> int:
    if values.size <= len(out):
        for index, value in enumerate(values.flat):
            out[index] = value
    return values.size


def _store_list(out: ndarray, values: list[float]) -> int:
    for index in range(min(len(out), len(values))):
        out[index] = values[index]
    return len(values)


def _store_compiled(typing: Any, out: Any, given: Any) -> Any:
    def from_sequence(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = _store_array if isinstance(given, types.Array) else _store_list
        return context.compile_internal(builder, function, signature, values)

    def from_numbers(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(out)(context, builder, values[0])
        numbers = list(leaves(builder, given, values[1]))
        with builder.if_then(builder.icmp_signed("<=", _WORD(len(numbers)), array.nitems)):
            for index, (kind, value) in enumerate(numbers):
                number = context.cast(builder, value, kind, out.dtype)
                context.pack_value(builder, out.dtype, number, builder.gep(array.data, [_WORD(index)]))
        return _WORD(len(numbers))

    def leaves(builder: Any, kind: Any, value: Any) -> Iterator[tuple[Any, Any]]:
        if not isinstance(kind, types.BaseTuple):
            yield kind, value
            return
        for part, item in zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True):
            yield from leaves(builder, part, item)

    is_sequence = isinstance(given, types.Array | types.List)
    return types.int64(out, given), from_sequence if is_sequence else from_numbers


def _store_interpreted(out: ndarray, given: Any) -> int:
    return _store_array(out, np.array(given))


generator_at: Callable[[ndarray], Any] = _pointer_to(_GeneratorType("rng")) if IS_COMPILING else Generator
plain: Callable[[Any], Any] = intrinsic(_plain) if IS_COMPILING else lambda field: field
"""A record's array as an ordinary one, since not all of Numba takes the kind that records hold."""
store: Callable[[ndarray, Any], int] = intrinsic(_store_compiled) if IS_COMPILING else _store_interpreted
"""Puts a number, a tuple, a list or an array into a flat array, if it fits. Gives how many numbers it has."""
