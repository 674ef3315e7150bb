"""Reading the statistics in the pickle that `VecNormalize.save` writes, without running it."""

import io
import math
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from corral.control.spaces.normalizers import CLIP
from corral.control.spaces.observations import ObservationCodec
from corral.core.errors import InputError
from corral.core.protocols import State

_MAX_BYTES = 2**26
_EPSILON = 1e-8


class Statistics(NamedTuple):
    """Each as the state of Corral's `Moments`, or None if VecNormalize left that alone."""

    observations: State | None = None
    returns: State | None = None

    def reward_unit(self) -> float:
        """What the saved critics call 1, in the env's rewards."""
        return math.sqrt(self.returns["variance"] + _EPSILON) if self.returns else 1.0


class _Record(dict):
    """Stands in for every class and function that a pickle names, and only keeps what it is given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RecordUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Record]:
        """Nothing is imported, so nothing that the file names can be called."""
        return _Record


def read_statistics(file: Path, codec: ObservationCodec) -> Statistics:
    with file.open("rb") as stream:
        content = stream.read(_MAX_BYTES)
    try:
        saved = _RecordUnpickler(io.BytesIO(content)).load().state
        if saved["epsilon"] != _EPSILON or (saved["norm_obs"] and saved["clip_obs"] != CLIP):
            raise InputError(
                f"{file} has clip_obs={saved['clip_obs']} and epsilon={saved['epsilon']}, and Corral "
                f"normalises only with {CLIP:g} and {_EPSILON}."
            )
        return Statistics(
            _observation_moments(file, saved["obs_rms"], codec) if saved["norm_obs"] else None,
            _moments(saved["ret_rms"]) if saved["norm_reward"] else None,
        )
    except InputError:
        raise
    except Exception as error:  # Unpickling other data may raise any kind.
        raise InputError(f"{file} is damaged, or is not the file that VecNormalize.save writes.") from error


def _observation_moments(file: Path, saved: Any, codec: ObservationCodec) -> State:
    is_dict = not isinstance(saved, _Record)
    by_path = {(key,): record for key, record in saved.items()} if is_dict else {(): saved}
    found = {path: _moments(record) for path, record in by_path.items()}
    shapes = {path: part.shape for path, part, _ in codec.leaves}
    if any(moments["mean"].shape != shapes.get(path) for path, moments in found.items()):
        raise InputError(f"{file} is not for the observations {codec.space}. Give the one of this model.")
    means, variances = [], []
    for path, part, _ in codec.leaves:
        if path in found:
            means.append(found[path]["mean"].ravel())
            variances.append(found[path]["variance"].ravel())
        elif isinstance(part, spaces.Box) and (np.any(part.low < -CLIP) or np.any(part.high > CLIP)):
            raise InputError(
                f"{file} leaves '{path[0]}' out of norm_obs_keys, and Corral would clip it to {CLIP:g}."
            )
        else:
            means.append(np.zeros(spaces.flatdim(part)))
            variances.append(np.ones(spaces.flatdim(part)))
    count = max(moments["count"] for moments in found.values())
    return {"count": count, "mean": np.concatenate(means), "variance": np.concatenate(variances)}


def _moments(record: _Record) -> State:
    """Of a RunningMeanStd."""
    mean, variance = _array(record.state["mean"]), _array(record.state["var"])
    if mean.shape != variance.shape or not np.isfinite([mean, variance]).all() or np.any(variance < 0):
        raise ValueError("these are no mean and variance")
    return {"count": round(record.state["count"]), "mean": mean, "variance": variance}


def _array(record: _Record) -> ndarray:
    """From the three forms in which NumPy pickles numbers."""
    if record.state:
        _, shape, dtype, is_fortran, content = record.state
        order: Any = "F" if is_fortran else "C"
    elif len(record.arguments) == 2:  # A scalar.
        (dtype, content), shape, order = record.arguments, (), "C"
    else:  # Protocol 5.
        content, dtype, shape, order = record.arguments
    floats = np.dtype({"f4": np.float32, "f8": np.float64}[dtype.arguments[0]]).newbyteorder(dtype.state[1])
    return np.frombuffer(content, floats).reshape(shape, order=order).astype(np.float64)
