"""Tasks: compiled functions with their arguments bound, which any kernel or thread can run by address.

So one compiled loop serves every network, env and algorithm, and each of those is compiled only once.
"""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import ndarray

from corral.fused.jit import IS_COMPILING, cached, digest_of, kernel, subkernel

RAISED = -1
"""What a task gives if its function raised an exception."""

_WORDS = 1024  # Of a task's memory: the address of its entry, and then its arguments.
_INTEGER = ir.IntType(64)
_ENTRY = ir.FunctionType(_INTEGER, [_INTEGER.as_pointer(), _INTEGER])


class _Address(NamedTuple):
    address: int


class Task(_Address):
    """A kernel sees only its `address`. In Python it also keeps its arguments alive."""

    bound: "_Bound"

    def __call__(self, number: int = 0) -> int:
        return _run_from_python(self.address, number)


class _Bound:
    def __init__(self, function: Callable[..., int], arguments: tuple[Any, ...]) -> None:
        self.function, self.arguments = function, arguments
        self.memory = np.empty(_WORDS, np.int64)


_interpreted: WeakValueDictionary[int, _Bound] = WeakValueDictionary()


class TaskFunction:
    def __init__(self, function: Callable[..., int], digest: str, **options: Any) -> None:
        """`options` are Numba's. Code that was cached under another `digest` is never used."""
        self._function = function
        # A copy with its own globals, since Numba never finds a closure in its cache.
        namespace = {"__name__": __name__, "_store": _storer(subkernel(function, **options))}
        pack = FunctionType(_pack.__code__, namespace)
        pack.__qualname__ = f"{function.__module__}.{function.__name__}".replace(".", "_")
        self._pack = cached(pack, digest, _nrt=False)

    def bind(self, *arguments: Any) -> Task:
        """Give all the arguments but the first. Arrays are shared, and numbers are copied."""
        bound = _Bound(self._function, arguments)
        task = Task(id(bound) if not IS_COMPILING else self._pack(bound.memory, arguments))
        task.bound = bound
        if not IS_COMPILING:
            _interpreted[task.address] = bound
        return task


def task(function: Callable[..., int]) -> TaskFunction:
    """The function's first argument is an integer that each run gives, and it returns an integer."""
    return TaskFunction(function, digest_of(function))


def _pack(memory: ndarray, arguments: tuple[Any, ...]) -> int:
    return _store(memory, arguments)  # type: ignore[name-defined]  # noqa: F821


def _storer(compiled: Any) -> Any:
    """An intrinsic that fills a task's memory, and gives its address."""

    def store(typing: Any, memory: Any, arguments: Any) -> Any:
        callee = types.Dispatcher(compiled)
        call = callee.get_call_type(typing, (types.int64, *arguments), {})

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            assert context.get_abi_sizeof(values[1].type) < 8 * _WORDS
            result = callee.dispatcher.get_compile_result(call)
            context.add_linking_libs([result.library])
            entry = ir.Function(builder.module, _ENTRY, f"{builder.function.name}_entry")
            entry.linkage = "internal"
            inside = ir.IRBuilder(entry.append_basic_block())
            stored = inside.load(_arguments_in(inside, entry.args[0], values[1].type), align=8)
            unpacked = [inside.extract_value(stored, index) for index in range(len(arguments))]
            status, returned = context.call_internal_no_propagate(
                inside, result.fndesc, call, [entry.args[1], *unpacked]
            )
            returned = context.cast(inside, returned, call.return_type, types.int64)
            inside.ret(inside.select(status.is_error, _INTEGER(RAISED), returned))

            words = context.make_array(memory)(context, builder, values[0]).data
            builder.store(builder.ptrtoint(entry, _INTEGER), words)
            borrowed = _borrowed(context, builder, arguments, values[1])
            builder.store(borrowed, _arguments_in(builder, words, values[1].type), align=8)
            return builder.ptrtoint(words, _INTEGER)

        return types.int64(memory, arguments), generate

    return intrinsic(store)


def _borrowed(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """`value` with arrays whose references are not counted. Numba frees its counters once `bind` returns."""
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, value)
        array.meminfo = array.meminfo.type(None)
        return array._getvalue()
    if isinstance(kind, types.BaseTuple):
        for index, part in enumerate(kind):
            item = _borrowed(context, builder, part, builder.extract_value(value, index))
            value = builder.insert_value(value, item, index)
    return value


def _arguments_in(builder: Any, words: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(words, [_INTEGER(1)]), kind.as_pointer())


def _run_compiled(typing: Any, task: Any, number: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = values[0] if task == types.int64 else builder.extract_value(values[0], 0)
        words = builder.inttoptr(address, _INTEGER.as_pointer())
        return builder.call(builder.inttoptr(builder.load(words), _ENTRY.as_pointer()), [words, values[1]])

    return types.int64(task, types.int64), generate


def _run_interpreted(task: Task | int, number: int) -> int:
    bound = _interpreted[task.address if isinstance(task, Task) else task]
    return bound.function(number, *bound.arguments)


run: Callable[[Task | int, int], int] = intrinsic(_run_compiled) if IS_COMPILING else _run_interpreted
"""How compiled code runs a task, or the task at an address."""


@kernel
def _run_from_python(address: int, number: int) -> int:
    return run(address, number)


def addresses(tasks: Sequence[Task]) -> ndarray:
    """For a kernel that takes any number of tasks. It keeps them alive."""
    table = _Addresses(len(tasks), np.int64)
    table[:], table.tasks = [task.address for task in tasks], tuple(tasks)
    return table.view(ndarray)


class _Addresses(ndarray):
    tasks: Sequence[Task]


def in_order(*tasks: Task) -> Task:
    """Runs each with the number that it is given, until one gives something other than 0."""
    return tasks[0] if len(tasks) == 1 else _in_order.bind(addresses(tasks))


@task
def _in_order(number: int, tasks: ndarray) -> int:
    for index in range(len(tasks)):
        status = run(tasks[index], number)
        if status:
            return status
    return 0
