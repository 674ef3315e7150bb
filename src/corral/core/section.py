"""A group of config keys: how its values are layered, and how its errors are worded."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from corral.core.errors import InputError, suggest
from corral.core.log import warn_once
from corral.core.yaml import MAX_DEPTH

_REQUIREMENTS = {
    "bool_parsing": "must be true or false",
    "bool_type": "must be true or false",
    "dict_type": "must be a mapping, such as {size: 3}",
    "finite_number": "must be a finite number",
    "float_parsing": "must be a number, such as 0.5 or 3e-4",
    "float_type": "must be a number",
    "int_from_float": "must be a whole number",
    "int_parsing": "must be a whole number, such as 100000 or 1e5",
    "int_type": "must be a whole number",
    "string_type": "must be text",
    "tuple_type": "must be a list in brackets, such as [64, 64]",
}


class Section(BaseModel):
    """Frozen, typed keys. The docstring under each key is its help."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        validate_default=True,
    )

    shorthand: ClassVar[str | None] = None
    """The key that a bare value sets, as `env=X` sets `env.id`."""
    is_optional: ClassVar[bool] = False
    """Whether the group is a feature that is off by default. Then `null` turns it off again."""
    foreign_keys: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """For other libraries' names, hints that each start with a key. The first whose key exists is given."""

    @classmethod
    def __pydantic_init_subclass__(cls, **settings: Any) -> None:
        """A key that is declared again, only to change its default, keeps its help."""
        inherited = getattr(cls.__base__, "model_fields", {})
        for name in cls.model_fields.keys() & inherited.keys():
            field = cls.model_fields[name]
            field.description = field.description or inherited[name].description

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_bool_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        items = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(item, bool) for item in items) and not _subclass_in(annotation, bool):
            raise ValueError("is not a switch, so it cannot be true or false")
        return value

    def changed_keys(self, *keys: str) -> list[str]:
        """Those of `keys`, or of all keys, that are not at their defaults."""
        fields = type(self).model_fields
        defaults = {key: fields[key].get_default(call_default_factory=True) for key in keys or fields}
        return [key for key, default in defaults.items() if getattr(self, key) != default]

    def code_values(self, prefix: str = "") -> Iterator[tuple[str, Any]]:
        """By dotted key, the values of the keys that can name code."""
        for name, value in self:
            if _allows_code(type(self).model_fields[name].annotation):
                yield from leaves(value, prefix + name)
            elif isinstance(value, Section):
                yield from value.code_values(f"{prefix}{name}.")
            elif isinstance(value, tuple):
                groups = {index: item for index, item in enumerate(value) if isinstance(item, Section)}
                for index, group in groups.items():
                    yield from group.code_values(f"{prefix}{name}.{index}.")

    @classmethod
    def subsection(cls, name: str) -> "type[Section] | None":
        field = cls.model_fields.get(name)
        return _subclass_in(field.annotation, Section) if field else None

    @classmethod
    def dotted_fields(cls) -> Iterator[tuple[str, FieldInfo]]:
        """Every key under its dotted name."""
        for name, field in cls.model_fields.items():
            if (section := cls.subsection(name)) and isinstance(field.annotation, type):
                yield from ((f"{name}.{key}", inner) for key, inner in section.dotted_fields())
            else:
                yield name, field

    @classmethod
    def layered(cls, *layers: Mapping[str, Any]) -> dict[str, Any]:
        """Merge layers of nested or dotted keys into one nested dict. Later values win."""
        merged: dict[str, Any] = {}
        for layer in layers:
            for key, value in layer.items():
                name, *inner = str(key).split(".")
                if len(inner) > MAX_DEPTH:
                    raise InputError(
                        f"A key under '{name}' nests deeper than the limit of {MAX_DEPTH} levels."
                    )
                for part in reversed(inner):
                    value = {part: value}
                section, earlier = cls.subsection(name), merged.get(name)
                if section and value is None and cls.model_fields[name].default is None:
                    merged[name] = None  # Not an empty heading, since null is a value of this key.
                else:
                    merged[name] = (
                        section._overlay(earlier, value) if section else _overlay_dicts(earlier, value)
                    )
        return merged

    @classmethod
    def _overlay(cls, earlier: Any, value: Any) -> Any:
        if isinstance(value, Section):
            value = dict(value)
        if cls.is_optional and value is None:
            return {}
        if value is None:  # A heading whose keys are all commented out.
            value = {}
            if (key := cls.shorthand) and cls.model_fields[key].default is None and (earlier or {}).get(key):
                warn_once(
                    f"An empty group keeps its {key}, {earlier[key]}. To unset that, set its {key} to null."
                )
        if cls.shorthand and not isinstance(value, Mapping):
            value = {cls.shorthand: value}
        if not isinstance(value, Mapping):
            return value
        return cls.layered(earlier if isinstance(earlier, Mapping) else {}, value)

    @classmethod
    def explain(cls, error: ValidationError) -> InputError:
        return InputError("\n".join(cls._explain_one(details) for details in error.errors()))

    @classmethod
    def _explain_one(cls, details: ErrorDetails) -> str:
        # Parts in angle brackets are not keys: they tag the branch of a union.
        path = [str(part) for part in details["loc"] if not str(part).startswith("<")]
        key, kind, value = ".".join(path), details["type"], details["input"]
        owner: type[Section] = cls
        for part in path[:-1]:
            owner = owner.subsection(part) or owner
        cause = details.get("ctx", {}).get("error")
        if isinstance(cause, InputError):
            return str(cause)
        if kind == "extra_forbidden":
            return f"Unknown key '{key}'.{cls._suggest_key(path, value, owner)}"
        if kind == "missing":
            return f"{key} is required: {owner.model_fields[path[-1]].description}"
        if kind == "model_type" and (section := owner.subsection(path[-1])):
            keys = ", ".join(f"{key}.{name}" for name in section.model_fields)
            return f"{key} is a group of keys. Set one of: {keys}."
        requirement = _REQUIREMENTS.get(kind) or details["msg"].replace("Input should", "must")
        requirement = requirement.removeprefix("Value error, ")
        return f"{key} {requirement} (got {reprlib.repr(value)})." if key else requirement

    @classmethod
    def _suggest_key(cls, path: list[str], value: Any, owner: "type[Section]") -> str:
        leaf_names = {key: key.rpartition(".")[2] for key, _ in cls.dotted_fields()}
        if (lowered := ".".join(path).lower()) in leaf_names:
            return f" Did you mean '{lowered}'?"
        for hint in cls.foreign_keys.get(path[-1].lower(), ()):
            if any(f"{key}.".startswith(f"{hint.split()[0].rstrip(',')}.") for key in leaf_names):
                return f" In Corral that is {hint}."
        if misplaced := [key for key, name in leaf_names.items() if name == path[-1].lower()]:
            return f" Did you mean {' or '.join(map(repr, misplaced))}?"
        if len(path) > 1:
            return suggest(".".join(path), [".".join([*path[:-1], name]) for name in owner.model_fields])
        choices = cls.model_fields if isinstance(value, Mapping) else leaf_names
        return suggest(path[0], choices) or " `corral config ALGORITHM` lists the keys."


def entries(value: Any, key: str, example: str) -> list[Any]:
    """A list of groups as a user may write it: with one entry bare, or an entry as the value of its `key`."""
    if isinstance(value, Mapping) and any(str(name).isdecimal() for name in value):
        raise ValueError(f"must be given as a whole list, such as {example}")
    listed = value if isinstance(value, list | tuple) else [value] if value else []
    return [entry if isinstance(entry, Mapping | Section) else {key: entry} for entry in listed]


def flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Like `flattened`, but into sections and lists too."""
    if isinstance(value, Section | Mapping | list | tuple):
        for name, item in enumerate(value) if isinstance(value, list | tuple) else dict(value).items():
            yield from leaves(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def _allows_code(annotation: Any) -> bool:
    return get_origin(annotation) is Callable or any(map(_allows_code, get_args(annotation)))


def _overlay_dicts(earlier: Any, value: Any) -> Any:
    """Free-form mappings merge key by key, and an empty one clears what was there."""
    if not (isinstance(earlier, Mapping) and isinstance(value, Mapping) and value):
        return value
    return {**earlier, **{key: _overlay_dicts(earlier.get(key), item) for key, item in value.items()}}


def _subclass_in(annotation: Any, base: type) -> Any:
    """The subclass of `base` that a type annotation mentions, if any."""
    if isinstance(annotation, type) and issubclass(annotation, base):
        return annotation
    return next(filter(None, (_subclass_in(part, base) for part in get_args(annotation))), None)
