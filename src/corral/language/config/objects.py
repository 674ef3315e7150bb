"""From the objects that a TRL script holds to config values. They are known by what they can do."""

import dataclasses
import hashlib
import json
import math
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from corral.core.log import log, warn_once

COPIES = Path("runs", "models")

_LORA_FIELDS = {"r", "lora_alpha", "target_modules", "use_rslora", "lora_dropout"}
_WITHOUT_EFFECT = {"task_type", "base_model_name_or_path", "inference_mode", "peft_version", "fan_in_fan_out"}


class Table:
    """A Dataset, a data frame or a list of rows, as a function that returns them."""

    def __init__(self, rows: Any) -> None:
        self.__qualname__ = type(rows).__name__
        self._rows = rows

    def __call__(self) -> Any:
        if hasattr(self._rows, "iloc"):
            return self._rows.to_dict("records")
        return self._rows.to_dicts() if hasattr(self._rows, "to_dicts") else self._rows

    def __repr__(self) -> str:
        """A run knows its data by this."""
        digest = hashlib.sha256()
        for row in self():
            digest.update(json.dumps(row, default=str).encode())
        return f"<{self.__qualname__} {digest.hexdigest()[:12]}>"


def as_table(value: Any) -> Any:
    return Table(value) if hasattr(value, "__len__") and not isinstance(value, str | Table) else value


def is_loaded(value: Any) -> bool:
    return hasattr(value, "save_pretrained")


def as_folder(value: Any) -> Any:
    """A loaded model or tokenizer is copied to a folder, from which a run can load it again at any time."""
    if not is_loaded(value):
        return value
    if hasattr(value, "peft_config"):
        raise ValueError(
            "has adapters already. Give the base model, with its LoraConfig as model.lora, "
            "or give model.merge_and_unload()"
        )
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError("must be a hub name or a folder under torchrun")
    name = Path(value.name_or_path).name or type(value).__name__
    COPIES.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".tmp-", dir=COPIES) as draft:
        value.save_pretrained(Path(draft, "copy", name))
        folder = COPIES / _digest(Path(draft, "copy", name))
        if not folder.exists():
            Path(draft, "copy").rename(folder)
    log.info(f"Using a copy of the loaded {type(value).__name__}, in {folder}. Keep that with the run.")
    return folder / name


def _digest(folder: Path) -> str:
    digest = hashlib.sha256(folder.name.encode())
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:12]


def lora_keys(settings: Any) -> dict[str, Any]:
    """Those of `model.lora` that say the same as peft's LoraConfig."""
    if type(settings).__name__ != "LoraConfig":
        raise ValueError(f"takes peft's LoraConfig, and not a {type(settings).__name__}")
    defaults = type(settings)()
    for name in sorted({own.name for own in dataclasses.fields(settings)} - _LORA_FIELDS - _WITHOUT_EFFECT):
        if getattr(settings, name) != getattr(defaults, name):
            raise ValueError(f"has no counterpart of the LoraConfig's {name}. Leave that at its default")
    if settings.lora_dropout:
        warn_once("lora_dropout is not used: dropout stays off, so that what is trained is what was sampled.")
    modules = settings.target_modules
    if isinstance(modules, str) and modules != "all-linear":
        raise ValueError("needs the LoraConfig's target_modules as a list of names, and not as a pattern")
    return {
        "rank": settings.r,
        # rsLoRA scales by alpha / sqrt(rank).
        "alpha": settings.lora_alpha * (math.sqrt(settings.r) if settings.use_rslora else 1),
        "modules": None if modules == "all-linear" else sorted(modules or ["default"]),
    }
