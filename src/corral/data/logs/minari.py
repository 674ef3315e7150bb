"""Minari's data sets, read from their files. The env that they name is never imported."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy import ndarray

from corral.core.errors import InputError, expanded, require_extra
from corral.data import files

_METADATA, _HDF5 = "metadata.json", "main_data.hdf5"
_OUTCOMES = {"reward": "rewards", "terminated": "terminations", "truncated": "truncations"}
_OF_NUMBERS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")


class _Episode(NamedTuple):
    observations: ndarray
    """One more than there are steps."""
    actions: ndarray
    outcomes: list[ndarray]


def find_folder(path: Path) -> Path | None:
    """The data of the set that `path` names: by its folder, its file or its id."""
    own = expanded(path)
    places = [own.parent if own.name == _HDF5 else own]
    if not own.exists():  # A config makes an id absolute, so it is the end of the path.
        root = expanded(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets"))
        places = [root.joinpath(*own.parts[start:]) for start in range(len(own.parts))]
    for folder in (place / inner for place in places for inner in ("", "data")):
        has_steps = (folder / _HDF5).is_file() or (folder / "0" / _METADATA).is_file()
        if has_steps and (folder / _METADATA).is_file():
            return folder
    return None


def folder_of_object(logs: Any) -> Path | None:
    """Of what `minari.load_dataset` returns."""
    return Path(logs.spec.data_path) if type(logs).__name__ == "MinariDataset" else None


def read(folder: Path, chosen: Sequence[int] | None = None) -> dict[str, ndarray]:
    """Columns under their roles' names. The parts of a Dict or Tuple stand side by side, in its order."""
    try:
        with files.reading(folder, pl.exceptions.PolarsError):
            metadata = json.loads((folder / _METADATA).read_bytes())
            spaces = [json.loads(metadata[f"{name}_space"]) for name in ("observation", "action")]
            numbers = range(metadata["total_episodes"]) if chosen is None else chosen
            reader = _from_hdf5 if (folder / _HDF5).is_file() else _from_tables
            episodes = list(reader(folder, numbers, *spaces))
        if not episodes:
            raise InputError(f"{folder} has no episodes.")
        lengths = [len(episode.outcomes[0]) for episode in episodes]
        if [len(episode.observations) - 1 for episode in episodes] != lengths:
            raise ValueError("an episode lacks its last observation")
    except InputError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{folder} is not a whole Minari data set: {error!r}") from error
    outcomes = map(np.concatenate, zip(*(episode.outcomes for episode in episodes), strict=True))
    return {
        "episode": np.repeat(numbers, lengths),
        "obs": np.concatenate([episode.observations[:-1] for episode in episodes]),
        "next_obs": np.concatenate([episode.observations[1:] for episode in episodes]),
        "action": np.concatenate([episode.actions for episode in episodes]),
        **dict(zip(_OUTCOMES, outcomes, strict=True)),
    }


def _from_hdf5(folder: Path, numbers: Sequence[int], observed: Any, acted: Any) -> Iterator[_Episode]:
    require_extra("minari", str(folder / _HDF5))
    import h5py

    def flat(space: Any, stored: Any) -> ndarray:
        if parts := _parts(space, "_index_"):
            return np.hstack([flat(part, stored[key]) for key, part in parts.items()])
        return _rows(folder, space, stored[()])

    with h5py.File(folder / _HDF5, "r") as file:
        for number in numbers:
            group = file[f"episode_{number}"]
            outcomes = [group[name][()].ravel() for name in _OUTCOMES.values()]
            yield _Episode(flat(observed, group["observations"]), flat(acted, group["actions"]), outcomes)


def _from_tables(folder: Path, numbers: Sequence[int], observed: Any, acted: Any) -> Iterator[_Episode]:
    """An episode is a folder of Arrow or Parquet, whose last row holds only an observation."""

    def flat(space: Any, stored: pl.Series) -> ndarray:
        if parts := _parts(space, ""):
            return np.hstack([flat(part, stored.struct.field(key)) for key, part in parts.items()])
        return _rows(folder, space, stored.to_numpy())

    for number in numbers:
        parts = sorted((folder / str(number)).glob("part-*"))
        table = pl.concat(
            (pl.read_parquet if own.suffix == ".parquet" else pl.read_ipc)(own) for own in parts
        )
        steps = table[:-1]
        outcomes = [steps[name].to_numpy() for name in _OUTCOMES.values()]
        yield _Episode(flat(observed, table["observations"]), flat(acted, steps["actions"]), outcomes)


def _parts(space: Any, index_prefix: str) -> dict[str, Any]:
    if space["type"] == "Tuple":
        return {f"{index_prefix}{index}": part for index, part in enumerate(space["subspaces"])}
    return space["subspaces"] if space["type"] == "Dict" else {}


def _rows(folder: Path, space: Any, values: ndarray) -> ndarray:
    size = int(np.prod(space["shape"])) if space["type"] == "Box" else np.size(values[0])
    if space["type"] not in _OF_NUMBERS or values.dtype == object or values.size != len(values) * size:
        raise InputError(f"{folder} holds text or JPEG images, and Corral reads only Minari's numbers.")
    return values.reshape(len(values), size)
