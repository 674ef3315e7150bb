"""The verbs that describe what Corral offers."""

import shutil
import textwrap
from pathlib import Path


def recipes() -> None:
    """List the built-in recipes."""
    from corral.core.recipes import built_in_recipes, summary

    found = built_in_recipes()
    for name, file in found.items():
        print(f"{name:{max(map(len, found))}}  {summary(file)}")


def config(algorithm: str, /) -> None:
    """List every config key of an algorithm, with its default and meaning.

    Args:
        algorithm: A name such as ppo, or file.py:Class.
    """
    from corral.core import references, registry, yaml
    from corral.core.errors import InputError
    from corral.core.recipes import built_in_recipes

    if algorithm in built_in_recipes():
        raise InputError(
            f"{algorithm} is a recipe. `corral train {algorithm} --dry-run` prints its settings."
        )
    rows = []
    for key, field in registry.config_class(references.anchor(algorithm, Path.cwd())).offered_fields():
        default = field.get_default(call_default_factory=True)
        shown = "(required)" if field.is_required() else yaml.dump(default, inline=True).strip()
        rows.append((key, shown, " ".join((field.description or "").split())))
    key_width, default_width = (max(len(row[column]) for row in rows) + 2 for column in (0, 1))
    width = max(shutil.get_terminal_size(fallback=(200, 0)).columns, key_width + default_width + 30)
    for key, shown, meaning in rows:
        start = f"{key:{key_width}}{shown:{default_width}}"
        print(textwrap.fill(start + meaning, width, subsequent_indent=" " * len(start)))
