"""From a recipe and its overrides to a config."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from corral.core import references, registry, yaml
from corral.core.config import RunConfig
from corral.core.errors import InputError, expanded, suggest
from corral.core.log import log
from corral.core.section import leaves

BUILT_IN_FOLDER = Path(__file__).parents[1] / "recipes"
MAX_EXTENDS = 16
CONFIG, RECORD = "config.yaml", "run.json"
"""A folder that holds both is a run."""

_PATH = re.compile(r"\.\.?/.*|.*\.[A-Za-z]\w*")

Layer = Mapping[str, Any]


def load_config(recipe: str | os.PathLike[str], /, *, trust_code: bool = True, **overrides: Any) -> RunConfig:
    """The config of a built-in recipe, a YAML file or an algorithm's defaults, with overrides on top."""
    layers = recipe_layers(os.fspath(recipe), Path())
    if trust_code and not _is_of_a_run(expanded(recipe)):
        return config_from(*layers, overrides)
    return reviewed_config(recipe, layers, overrides, trust_code=trust_code)


def reviewed_config(
    source: object, layers: Sequence[Layer], overrides: Layer, *, trust_code: bool, will_build: bool = True
) -> RunConfig:
    """Say what code `source` names before any is imported, or refuse it. Overrides are the caller's own."""
    given = {
        references.anchor(references.to_text(value).strip(), Path.cwd())
        for _, value in leaves(overrides)
        if isinstance(value, str) or callable(value)
    }

    def review(values: Iterable[tuple[str, Any]]) -> None:
        named = ", ".join(
            f"{key}={value}" for key, value in values if _is_imported(key, value) and value not in given
        )
        if named and not trust_code:
            raise InputError(
                f"{source} names code, and importing it would run it: {named}. If you trust it, "
                "leave out --no-trust-code or trust_code=False."
            )
        if named:
            log.info(f"Importing the code that {source} names: {named}")

    # The algorithm comes first, since its class is imported to learn which keys there are.
    if "algorithm" not in overrides:
        review([("algorithm", layer["algorithm"]) for layer in layers if "algorithm" in layer][-1:])
    config = config_from(*layers, overrides)
    if will_build or not trust_code:
        review((key, value) for key, value in config.code_values() if key != "algorithm")
    return config


def _is_imported(key: str, value: Any) -> bool:
    if not isinstance(value, str) or value in registry.BUILT_IN_CODE:
        return False
    return references.is_reference(value) or (key.endswith(".id") and ":" in value)  # As in module:Name-v0.


def _is_of_a_run(file: Path) -> bool:
    return file.name == CONFIG and file.with_name(RECORD).is_file()


def config_from(*layers: Layer) -> RunConfig:
    """Merge layers of keys, and validate the result as the config of the algorithm that they name."""
    named = [layer["algorithm"] for layer in layers if "algorithm" in layer]
    if not named:
        raise InputError(
            "The recipe names no algorithm. Add a line such as `algorithm: ppo` or `extends: ppo`."
        )
    config_class: type[RunConfig] = registry.config_class(named[-1])
    return config_class.from_dict(config_class.layered(*layers))


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    """`key=value` words as a layer of dotted keys. The values are YAML."""
    overrides: dict[str, Any] = {}
    for word in words:
        key, equals, text = (part.strip() for part in word.partition("="))
        if not (key and equals):
            raise InputError(f"'{word}' is not an override. Write key=value without spaces, as in seed=1.")
        if not text:
            raise InputError(f"'{word}' has no value. Write {key}=null to unset it.")
        overrides.pop(key, None)  # A repeated key takes its later place in the order.
        overrides[key] = yaml.parse(text, f"The value of {key}")
    return overrides


def built_in_recipes() -> dict[str, Path]:
    return {file.stem: file for file in sorted(BUILT_IN_FOLDER.glob("*.yaml"))}


def summary(recipe: Path) -> str:
    """The comment on a recipe's first line."""
    return recipe.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def read_layer(file: Path) -> dict[str, Any]:
    values = yaml.read(file, None if _is_of_a_run(file) else yaml.MAX_BYTES)
    if not isinstance(values, dict):
        raise InputError(f"{file} must hold `key: value` lines.")
    return values


def recipe_layers(recipe: str, folder: Path, children: tuple[Path, ...] = ()) -> list[Layer]:
    """The layers of a recipe, its oldest ancestor first. `children` are the files that extend it."""
    built_in = built_in_recipes()
    file = built_in.get(recipe, folder / expanded(recipe))
    if recipe in registry.ALGORITHMS or references.is_reference(recipe):
        return [{"algorithm": references.anchor(recipe, folder)}]
    if not os.path.exists(file):  # noqa: PTH110 (unlike Path.exists, it takes a name that is too long)
        if recipe in registry.algorithm_names():
            return [{"algorithm": recipe}]
        nearby = [str(Path(recipe).with_name(other.name)) for other in file.parent.glob("*.y*ml")]
        hint = suggest(recipe, [*built_in, *registry.algorithm_names(), *nearby])
        raise InputError(f"Unknown recipe, algorithm or file '{recipe}'.{hint or ' See `corral recipes`.'}")
    if file.resolve() in children:
        raise InputError(f"{file} extends itself, through {children[-1]}. Remove one `extends`.")
    if len(children) > MAX_EXTENDS:
        raise InputError(f"{children[0]} extends more than the limit of {MAX_EXTENDS} recipes.")

    layer = {"name": file.stem, **anchored(read_layer(file), file.parent)}
    parent = layer.pop("extends", None)
    if parent is None:
        return [layer]
    if not isinstance(parent, str):
        raise InputError(f"{file}: extends must name one recipe (got {parent!r}).")
    return [*recipe_layers(parent, file.parent, (*children, file.resolve())), layer]


def anchored(value: Any, folder: Path) -> Any:
    """Make each `file.py:name`, `file.ending` and `./folder` absolute, if it exists relative to `folder`."""
    if isinstance(value, dict):
        return {key: anchored(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [anchored(item, folder) for item in value]
    if isinstance(value, str) and (file := references.file_of(value)) and (folder / file).is_file():
        return references.anchor(value, folder)
    if isinstance(value, str) and _PATH.fullmatch(value) and os.path.exists(folder / value):  # noqa: PTH110
        return os.path.abspath(folder / value)  # noqa: PTH100 (resolve() would follow a venv's python link)
    return value
