"""Python functions as tools: described to the model, and called with what it asks for."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, get_type_hints

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model

from corral.core import references
from corral.core.errors import InputError, describe
from corral.core.log import log
from corral.language.data.calls import Call
from corral.runtime.concurrency import Caller

_ARGUMENT = re.compile(r"^ +(\w+)(?: \(.*?\))?: (.*(?:\n {6,}.*)*)", re.MULTILINE)
_SECTION = re.compile(r"^(Args|Returns|Raises):\s*$", re.MULTILINE)


class Tool:
    def __init__(self, code: str | Callable[..., Any]) -> None:
        self.function = references.resolve(code, "tools")
        self.name = getattr(self.function, "__name__", "")
        if not self.name.isidentifier():
            raise InputError("tools: the model calls a tool by its name, so define each one with def.")
        try:
            self._arguments = _arguments_of(self.function)
            parameters = _without_titles(self._arguments.model_json_schema())
        except (PydanticUserError, NameError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"tools: the arguments of {self.name} must have types that JSON holds. {cause}"
            ) from error
        parameters.pop("additionalProperties")
        summary, *sections = _SECTION.split(inspect.getdoc(self.function) or "")
        described = dict(zip(sections[::2], sections[1::2], strict=True)).get("Args", "")
        for name, meaning in _ARGUMENT.findall(described):
            if name in parameters["properties"]:
                parameters["properties"][name]["description"] = " ".join(meaning.split())
        function = {"name": self.name, "description": summary.strip(), "parameters": parameters}
        self.schema = {"type": "function", "function": function}

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Those that were given, as the types that the function asks for."""
        values, fields = self._arguments.model_validate(arguments), self._arguments.model_fields
        return {fields[name].alias: getattr(values, name) for name in values.model_fields_set}


class Tools:
    def __init__(self, codes: Sequence[str | Callable[..., Any]]) -> None:
        tools = list(map(Tool, codes))
        self._tools = {tool.name: tool for tool in tools}
        if len(self._tools) < len(tools):
            raise InputError("tools: two have the same name, so the model could not tell them apart.")
        self.schemas = [tool.schema for tool in tools]
        self._have_failed: set[str] = set()

    async def answer(self, call: Call, caller: Caller) -> tuple[str, bool]:
        """The reply to a call, and whether that is an error. No fault of the call or the tool raises."""
        if call.name is None:
            return 'Error: a call must be JSON, as in {"name": NAME, "arguments": {...}}.', True
        if call.name not in self._tools:
            return f"Error: there is no such tool. There are: {', '.join(self._tools)}.", True
        tool = self._tools[call.name]
        try:
            arguments = tool.checked(call.arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, own['loc']))}: {own['msg']}" for own in error.errors())
            return f"Error: {'; '.join(problems)}.", True
        try:
            return _as_text(await caller.call(tool.function, **arguments)), False
        except Exception as error:
            if tool.name not in self._have_failed:  # A bug in a tool must not pass for the model's fault.
                self._have_failed.add(tool.name)
                log.warning(f"The tool {tool.name} failed, and the model is told so: {describe(error)}")
            return f"Error: {type(error).__name__}: {error}", True


def _arguments_of(function: Callable[..., Any]) -> Any:
    hints = get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise InputError(
                f"tools: the model names each argument, so {function.__name__} cannot take {parameter}."
            )
        default = ... if parameter.default is parameter.empty else parameter.default
        # Under an alias, since an argument may be called anything, such as `schema`.
        fields[f"field_{name}"] = hints.get(name, Any), Field(default, alias=name)
    return create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)


def _without_titles(schema: Any) -> Any:
    """They repeat the names, and cost tokens."""
    if isinstance(schema, list):
        return list(map(_without_titles, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if key != "title" or not isinstance(value, str)}
    return {key: _without_titles(value) for key, value in kept.items()}


def _as_text(result: Any) -> str:
    if isinstance(result, dict | list | tuple):
        with suppress(TypeError, ValueError):
            return json.dumps(result, ensure_ascii=False, default=str)
    return str(result)
