"""RLlib's batches, and its packed arrays: base64 of an LZ4 frame of a pickle, which is read and never run."""

import base64
import io
import pickle
import pickletools
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import lz4.frame
import numpy as np
from numpy import ndarray

from corral.core.errors import InputError
from corral.data.logs.roles import NAMES

PACKED_PREFIX = "BCJNG"  # The LZ4 frame's magic number.
MAX_UNPACKED_BYTES = 2**28
_NUMPY_CALLS = ("_frombuffer", "_reconstruct", "dtype", "ndarray", "scalar")


def is_batch(value: dict[str, Any]) -> bool:
    return value.get("type") in ("SampleBatch", "MultiAgentBatch")


def refuse_choice(policy_batch: str | None, source: object) -> None:
    if policy_batch is not None:
        raise InputError(f"--policy-batch is for RLlib's multi-agent batches, and {source} holds none.")


def rows(file: Path, lines: Iterable[tuple[int, Any]], chosen: str | None) -> Iterator[tuple[int, Any]]:
    """Each step of each batch, with its line's number."""
    policies: set[str] = set()
    for number, batch in lines:
        place = f"{file}, row {number}"
        if isinstance(batch, dict) and isinstance(by_policy := batch.get("policy_batches"), dict):
            policies |= by_policy.keys()
            if chosen is None and len(policies) > 1:
                raise InputError(f"{place}: choose one of {', '.join(sorted(policies))} with --policy-batch.")
            batch = next((steps for name, steps in by_policy.items() if chosen in (None, name)), {})
        if not isinstance(batch, dict):
            raise InputError(f"{place}: this is not a batch, as the first row is.")
        columns = {name: _column(f"{place}, column '{name}'", values) for name, values in batch.items()}
        columns = {name: values for name, values in columns.items() if isinstance(values, list)}
        count = len(columns.get("rewards", max(columns.values(), key=len, default=[])))
        for name in chain(*NAMES.values()):
            if name in columns and len(columns[name]) != count:
                raise InputError(f"{place}, column '{name}': {len(columns[name])} values for {count} steps.")
        whole = {name: values for name, values in columns.items() if len(values) == count}
        yield from ((number, dict(zip(whole, row, strict=True))) for row in zip(*whole.values(), strict=True))
    if chosen is not None and chosen not in policies:
        raise InputError(f"{file} has no policy '{chosen}'. It has: {', '.join(sorted(policies)) or 'none'}.")


def _column(place: str, values: Any) -> Any:
    try:
        is_packed = isinstance(values, str) and values.startswith(PACKED_PREFIX)
        return unpack(values).tolist() if is_packed else values
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


def unpack(text: str) -> ndarray:
    try:
        frame = lz4.frame.LZ4FrameDecompressor()
        data = frame.decompress(base64.b64decode(text), max_length=MAX_UNPACKED_BYTES)
        if not frame.eof:
            raise ValueError(f"it is cut short, or past the limit of {MAX_UNPACKED_BYTES >> 20} MB")
        # This walk checks every length, before the unpickler would allocate for it.
        if any("PUT" in code.name and index > len(data) for code, index, _ in pickletools.genops(data)):  # type: ignore[operator]
            raise ValueError("it is damaged")
        value = _Unpickler(io.BytesIO(data)).load()
        if not isinstance(value, list):
            return _array(value)
        if len(value) * _array(value[0]).nbytes > MAX_UNPACKED_BYTES:
            raise ValueError(f"it is past the limit of {MAX_UNPACKED_BYTES >> 20} MB")
        return np.stack([_array(item) for item in value])
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(f"this is not a packed array of numbers ({error}).") from error


class _Call:
    """Stands in for a call to NumPy, and only keeps what it was given."""

    def __init__(self, name: str, arguments: tuple[Any, ...]) -> None:
        self.name, self.arguments = name, arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] != "numpy" or name not in _NUMPY_CALLS:
            raise ValueError(f"it names the code {module}.{name}")
        return lambda *arguments: _Call(name, arguments)


def _array(value: Any) -> ndarray:
    match value:
        case int() | float():
            return np.array(value, np.float64)
        case _Call(name="_frombuffer"):
            data, dtype, shape, order = value.arguments
        case _Call(name="_reconstruct"):
            _, shape, dtype, is_fortran, data = value.state
            order = "F" if is_fortran else "C"
        case _Call(name="scalar"):
            dtype, data = value.arguments
            shape, order = (), "C"
        case _:
            raise ValueError(f"it holds a {type(value).__name__}")
    code = dtype.state[1] + dtype.arguments[0]
    if not re.fullmatch(r"[<>|][fiub][1248]", code):
        raise ValueError(f"its type is {code}")
    array = np.frombuffer(data, code).reshape(shape, order=order)
    if not array.size:
        raise ValueError("it is empty")
    return array
