"""A suite file: what to train, and what counts as passing."""

import shutil
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from corral.core import recipes, registry
from corral.core.errors import InputError, check_format, expanded, suggest
from corral.core.fields import Arguments, Code, Count, at_least, between
from corral.core.section import Section

SUITE_FORMAT = 1
BUILT_IN_FOLDER = Path(__file__).with_name("suites")

Seeds = Annotated[
    tuple[Annotated[int, between(0, 2**32 - 1)], ...],
    BeforeValidator(lambda seeds: [seeds] if isinstance(seeds, int) else seeds),
    Field(min_length=1, max_length=100),
]
Share = Annotated[float, between(0.01, 0.9)]


class Bar(Section):
    reward: float | None = None
    """The median over seeds of the held-out eval.metric must reach this."""
    within_steps: Count | None = None
    """Train for at most this many steps."""


class Tolerance(Section):
    reward: Share = 0.1
    speed: Share = 0.15
    memory: Share = 0.1


class Variant(Section):
    overrides: Arguments = Field(default_factory=dict)
    python: str | None = None


class Case(Section):
    name: str
    """What the case is called in results and baselines."""
    recipe: str
    """A built-in recipe, a YAML file or an algorithm's name."""
    overrides: Arguments = Field(default_factory=dict)
    setup: Code | None = None
    seeds: Seeds = (0, 1, 2)
    repeats: Annotated[int, between(1, 100)] = 1
    episodes: Annotated[int, at_least(0)] = 100
    timeout_seconds: Annotated[float, between(1, 1e6)] = 3600.0
    bar: Bar = Field(default_factory=Bar, alias="pass")
    tolerance: Tolerance = Field(default_factory=Tolerance)
    variants: dict[str, Variant] = Field(default_factory=dict)

    @field_validator("bar", mode="before")
    @classmethod
    def _read_bare_bar(cls, bar: Any) -> Any:
        return bar if isinstance(bar, dict | Bar) else {"reward": bar}

    @field_validator("variants", mode="before")
    @classmethod
    def _fill_empty_variants(cls, variants: Any) -> Any:
        return {key: row or {} for key, row in variants.items()} if isinstance(variants, dict) else variants

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if len(self.variants) not in (0, 2):
            raise ValueError("variants must name exactly two, and the second is judged against the first.")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds names a seed twice. To run each again, set repeats.")
        if self.bar.reward is not None and not self.episodes:
            raise ValueError("pass.reward is judged on held-out episodes, so episodes must be at least 1.")
        if "seed" in self.overrides or any("seed" in variant.overrides for variant in self.variants.values()):
            raise ValueError("overrides cannot set seed. Give seeds: [0, 1, 2] instead.")
        return self

    @classmethod
    def of(cls, entry: dict[str, Any]) -> Self:
        # A variant's name may hold a dot, as in py3.12.
        dotted = {key: value for key, value in entry.items() if key != "variants"}
        try:
            return cls.model_validate({"variants": entry.get("variants") or {}, **cls.layered(dotted)})
        except ValidationError as error:
            raise cls.explain(error) from None

    @classmethod
    def explain(cls, error: ValidationError) -> InputError:
        for details in error.errors():
            if details["type"] == "extra_forbidden":
                *group, key = map(str, details["loc"])
                owners: dict[str, type[Section]] = {"pass": Bar, "tolerance": Tolerance, "variants": Variant}
                fields = (owners[group[0]] if group else cls).model_fields
                hint = suggest(key, [field.alias or name for name, field in fields.items()])
                return InputError(f"Unknown key '{'.'.join([*group, key])}'.{hint}")
        return super().explain(error)

    def layers(self, variant: Variant) -> list[dict[str, Any]]:
        budget = {"stop.steps": self.bar.within_steps} if self.bar.within_steps else {}
        return [budget, self.overrides, variant.overrides]


def load(name: str) -> list[Case]:
    """A built-in suite, or a file. Its paths are relative to its own folder."""
    built_in = {file.stem: file for file in sorted(BUILT_IN_FOLDER.glob("*.yaml"))}
    file = built_in.get(name, expanded(name))
    if not file.is_file():
        raise InputError(f"There is no suite '{name}'. Give a YAML file, or one of: {', '.join(built_in)}.")
    values = recipes.anchored(recipes.read_layer(file), file.parent)
    check_format(values.pop("format", SUITE_FORMAT), SUITE_FORMAT, file)
    entries = values.pop("cases", None)
    if values or not (isinstance(entries, list) and entries and all(isinstance(e, dict) for e in entries)):
        raise InputError(f"{file} must hold only `cases:`, a list in which each has a name and a recipe.")
    cases = []
    for number, entry in enumerate(entries, start=1):
        try:
            cases.append(_checked(entry, file.parent))
        except InputError as error:
            raise InputError(f"{file}, case {entry.get('name', number)}: {error}") from error
    commonest, count = Counter(case.name for case in cases).most_common(1)[0]
    if count > 1:
        raise InputError(f"{file} has two cases named '{commonest}'. Give each a name of its own.")
    return cases


def against(case: Case, python: str) -> Case:
    """The case in another Python environment first, and then in this one."""
    if case.variants:
        raise InputError(f"The case {case.name} has variants of its own, so it cannot take --against.")
    variants = {"base": Variant(python=_program(python, Path())), "this": Variant()}
    return case.model_copy(update={"variants": variants})


def _checked(entry: dict[str, Any], folder: Path) -> Case:
    case = Case.of(entry)
    variants = {
        name: given.model_copy(update={"python": given.python and _program(given.python, folder)})
        for name, given in case.variants.items()
    }
    # What needs the user's code or another environment is left for the case's own process to find.
    for variant in variants.values() or [Variant()]:
        if not (case.setup or variant.python):
            layers = [*recipes.recipe_layers(case.recipe, folder), *case.layers(variant)]
            if all(str(layer.get("algorithm", "ppo")) in registry.ALGORITHMS for layer in layers):
                recipes.config_from(*layers)
    return case.model_copy(update={"variants": variants})


def _program(python: str, folder: Path) -> str:
    found = shutil.which(folder.absolute() / expanded(python)) or shutil.which(python)
    if not found:
        raise InputError(f"There is no Python at {python}. Give one such as .venv/bin/python.")
    return str(found)
