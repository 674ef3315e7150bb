"""Nested state on disk: its tensors in NAME.safetensors, and the rest in NAME.json. Nothing is pickled."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from corral.core.errors import CorralError
from corral.core.protocols import Shard, State
from corral.runtime import ranks
from corral.runtime.shards import Deferred, is_sharded

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def save_state(state: State, stem: Path) -> list[Shard]:
    """Save all but the state's shards, and return those for the caller to save or link at `shard_path`."""
    tensors: dict[str, Any] = {}
    shards: list[Shard] = []
    tree = _extract_tensors(state, "", tensors, shards)
    stem.with_suffix(".json").write_text(json.dumps(tree), encoding="utf-8")
    if any(isinstance(tensor, Deferred) for tensor in tensors.values()):
        stream_tensors(tensors, stem.with_suffix(".safetensors"))
    else:
        _save_tensors(tensors, stem.with_suffix(".safetensors"), stem)
    return shards


def shard_path(stem: Path, name: str) -> Path:
    return stem.with_name(f"{stem.name}.{name}.safetensors")


def save_shard(shard: Shard, stem: Path) -> None:
    tensors = {key: torch.from_numpy(array) for key, array in shard.items()}
    _save_tensors(tensors, shard_path(stem, shard.name), stem)


def _save_tensors(tensors: dict[str, torch.Tensor], path: Path, stem: Path) -> None:
    try:
        save_file(tensors, path)
    except SafetensorError as error:  # How it reports a full disk.
        raise OSError(str(error)) from error
    # safetensors makes its file private, which would keep a teammate from loading the run.
    path.chmod(stem.with_suffix(".json").stat().st_mode)


def stream_tensors(tensors: Mapping[str, Any], path: Path) -> None:
    """The same format, a tensor at a time. safetensors' own writer needs them all in memory at once."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # So that each is aligned.
    entries, start = {}, 0
    for name, tensor in ordered:
        end = start + math.prod(tensor.shape) * tensor.dtype.itemsize
        dtype = _DTYPE_NAMES[tensor.dtype]
        entries[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}
        start = end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _, tensor in ordered:
            values = tensor.fetch() if isinstance(tensor, Deferred) else tensor
            if values.numel():
                file.write(values.cpu().reshape(-1).view(torch.uint8).numpy().data)


def load_state(stem: Path, is_intact: Callable[[str], bool] = bool) -> State:
    """Load what `save_state` wrote. A shard comes back empty unless `is_intact` accepts its file's name.

    safetensors maps its file, which NFS then cannot delete, so tensors are copied. Shards are too large
    to hold twice: whoever takes one copies it. So is a rank's state, of which it may need only a share.
    """
    tensors = load_file(stem.with_suffix(".safetensors"))
    if ranks.world_size() == 1:
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}

    def restore(node: dict[str, Any]) -> Any:
        if "$tensor" in node:
            return tensors[node["$tensor"]]
        if "$array" in node:
            return tensors[node["$array"]].numpy()
        if "$shard" in node:
            file = shard_path(stem, node["$shard"])
            arrays = load_file(file) if is_intact(file.name) else {}
            return Shard(node["$shard"], {key: tensor.numpy() for key, tensor in arrays.items()})
        return dict(node["$items"]) if "$items" in node else node

    return json.loads(stem.with_suffix(".json").read_bytes(), object_hook=restore)


def _extract_tensors(value: Any, path: str, tensors: dict[str, Any], shards: list[Shard]) -> Any:
    """`value` as JSON, with each tensor moved to `tensors` under its path."""
    name = path if path not in tensors else f"{path}#{len(tensors)}"
    if isinstance(value, Deferred):
        tensors[name] = value
        return {"$tensor": name}
    if is_sharded(value):
        raise CorralError("One rank cannot save a sharded model by itself. Use the run's checkpoints.")
    if isinstance(value, torch.Tensor | np.ndarray):
        tensor = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value.detach().cpu()
        # safetensors refuses two names for the same memory. Copying all would double a large model's memory.
        memory = tensor.untyped_storage().data_ptr()
        others = (other for other in tensors.values() if isinstance(other, torch.Tensor))
        is_shared = any(memory == other.untyped_storage().data_ptr() for other in others)
        tensors[name] = (tensor.clone() if is_shared else tensor).contiguous()
        return {"$array" if isinstance(value, np.ndarray) else "$tensor": name}
    if isinstance(value, Shard):
        shards.append(value)
        return {"$shard": value.name}
    if isinstance(value, Mapping):
        items = {
            key: _extract_tensors(item, f"{path}/{key}".lstrip("/"), tensors, shards)
            for key, item in value.items()
        }
        if all(isinstance(key, str) and not key.startswith("$") for key in items):
            return items
        # A JSON object's keys must be text, and those that start with $ are this format's own.
        return {"$items": [(_extract_tensors(k, path, tensors, shards), v) for k, v in items.items()]}
    if isinstance(value, list | tuple):
        return [_extract_tensors(item, f"{path}/{i}", tensors, shards) for i, item in enumerate(value)]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise CorralError(
        f"Cannot save the state '{path}', a {type(value).__name__}. "
        "State may hold tensors, arrays, numbers, text, lists and dicts."
    )
