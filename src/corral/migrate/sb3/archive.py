"""Reading the zip that `model.save` writes, without its pickled fields."""

import io
import json
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corral.core.errors import InputError

MAX_BYTES = 2**28


class SavedModel(NamedTuple):
    data: dict[str, Any]
    """The model's attributes. A pickled one is a dict of its `:type:`, and of its own attributes as text."""
    weights: dict[str, Tensor]
    """The policy's state dict."""
    variables: dict[str, Tensor]
    """SAC's temperature."""


def read_model(file: Path) -> SavedModel:
    try:
        with zipfile.ZipFile(file) as archive:
            data = json.loads(_unpack(archive, "data"), object_hook=_without_pickle)
            if not isinstance(data, dict) or not isinstance(data.get("policy_class"), dict):
                raise InputError("Its data names no policy_class, so Stable-Baselines3 did not write it.")
            return SavedModel(
                data, _tensors(archive, "policy.pth"), _tensors(archive, "pytorch_variables.pth")
            )
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise InputError(
            f"It is damaged, or is not the zip that Stable-Baselines3's model.save writes ({error})."
        ) from error


def _without_pickle(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != ":serialized:"}


def _unpack(archive: zipfile.ZipFile, name: str) -> bytes:
    if name not in archive.namelist():
        raise InputError(f"It holds no '{name}'. Give the zip that Stable-Baselines3's model.save wrote.")
    member = archive.getinfo(name)
    _check_size(name, member.file_size)
    # zipfile cannot bound what the other methods unpack to.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"Its {name} was compressed anew. Give the zip as model.save wrote it.")
    with archive.open(member) as stream:
        return stream.read(member.file_size)


def _tensors(archive: zipfile.ZipFile, name: str) -> dict[str, Tensor]:
    content = _unpack(archive, name)
    with zipfile.ZipFile(io.BytesIO(content)) as inner:  # Torch's file is a zip too.
        _check_size(name, sum(member.file_size for member in inner.infolist()))
    try:
        tensors = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(f"Its {name} holds more than weights, and loading that could run code.") from error
    except Exception as error:  # Torch raises many kinds for a damaged file.
        raise InputError(f"Its {name} is damaged. Save the model again.") from error
    if not isinstance(tensors, dict) or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise InputError(f"Its {name} is not a state dict of tensors.")
    _check_size(name, sum(tensor.nbytes for tensor in tensors.values()))  # A view may repeat its storage.
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError(f"Its {name} holds NaN or infinity: training diverged. Give an earlier checkpoint.")
    return {str(key): tensor.detach() for key, tensor in tensors.items()}


def _check_size(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"Its {name} unpacks to {size >> 20:,} MiB, over the limit of {MAX_BYTES >> 20} MiB for an MLP."
        )
