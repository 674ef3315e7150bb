"""Tool calls as text: reading them, and writing them for a chat template that has no form of its own."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from corral.core.errors import InputError
from corral.language.data.prompts import Messages

Schemas = Sequence[Mapping[str, Any]]
"""Descriptions of tools, as chat templates take them."""

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_HOW_TO_CALL = 'To call one, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call>'
_PLAIN_TEXT_PRELUDE = r"""
{%- set plain = namespace(messages=[], lines=[], tools=tools) -%}
{%- for message in messages -%}
    {%- set plain.lines = [] -%}
    {%- if loop.first and plain.tools -%}
        {%- set plain.lines = ['You have these tools:'] -%}
        {%- for tool in plain.tools -%}
            {%- set plain.lines = plain.lines + [(tool.function or tool) | tojson] -%}
        {%- endfor -%}
        {%- set plain.lines = plain.lines + ['HOW_TO_CALL', ''] -%}
    {%- endif -%}
    {%- if message.role == 'tool' -%}
        {%- if not loop.first and loop.previtem.role == 'tool' -%}
            {%- set plain.lines = [plain.messages[-1].content] -%}
            {%- set plain.messages = plain.messages[:-1] -%}
        {%- endif -%}
        {%- set plain.lines = plain.lines + ['<tool_response>' ~ message.content ~ '</tool_response>'] -%}
    {%- elif message.content or not message.tool_calls -%}
        {%- set plain.lines = plain.lines + [message.content] -%}
    {%- endif -%}
    {%- for entry in message.tool_calls or [] -%}
        {%- set own = entry.function or entry -%}
        {%- set arguments = own.arguments if own.arguments is string else (own.arguments or {}) | tojson -%}
        {%- set json = '{"name": ' ~ (own.name | tojson) ~ ', "arguments": ' ~ arguments ~ '}' -%}
        {%- set plain.lines = plain.lines + ['<tool_call>' ~ json ~ '</tool_call>'] -%}
    {%- endfor -%}
    {%- set role = 'user' if message.role == 'tool' else message.role -%}
    {%- set plain.messages = plain.messages + [{'role': role, 'content': plain.lines | join('\n')}] -%}
{%- endfor -%}
{%- set messages = plain.messages -%}
{%- set tools = none %}
"""


class Call(NamedTuple):
    name: str | None
    """None if the model wrote a malformed call."""
    arguments: Any

    def entry(self) -> dict[str, Any]:
        """As it stands in a message's `tool_calls`."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class Turn(NamedTuple):
    """What the model said, and what it called."""

    text: str
    calls: list[Call]

    def message(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        return message | {"tool_calls": [call.entry() for call in self.calls]} if self.calls else message


def read_tagged(text: str) -> Turn:
    """JSON between <tool_call> tags, as Qwen and Hermes write it. Calls before </think> are ignored."""
    reasoning, end, said = text.rpartition("</think>")
    calls = [_call_in(found) for found in _TAGGED.findall(said)]
    return Turn((reasoning + end + _TAGGED.sub("", said)).strip() if calls else text, calls)


def read_bare(text: str) -> Turn:
    """A whole turn of JSON, as Llama writes it."""
    call = _call_in(text.removeprefix("<|python_tag|>"))
    return Turn("", [call]) if call.name else Turn(text, [])


def _call_in(text: str) -> Call:
    try:
        found = json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict) or not isinstance(found.get("name"), str):
        return Call(None, text.strip())
    arguments = found.get("arguments", found.get("parameters", {}))
    return Call(found["name"], arguments) if isinstance(arguments, dict) else Call(None, text.strip())


def calls_of(message: Mapping[str, Any]) -> list[Call]:
    """Those of a stored message, in OpenAI's form or transformers'."""
    entries = message.get("tool_calls")
    calls = []
    for entry in () if entries is None else entries:
        function = (entry.get("function") or entry) if isinstance(entry, Mapping) else {}
        arguments = without_nulls(function.get("arguments") or {})
        if isinstance(arguments, str):
            arguments = _call_in(f'{{"name": "", "arguments": {arguments}}}').arguments
        if not isinstance(function.get("name"), str) or not isinstance(arguments, Mapping):
            raise InputError('each of tool_calls must be like {"name": "search", "arguments": {"q": "..."}}.')
        calls.append(Call(function["name"], arguments))
    return calls


def without_nulls(value: Any) -> Any:
    """A table gives each struct the fields of all the others, as nulls, and holds lists as arrays."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(without_nulls, value)) if isinstance(value, list | tuple) else value


def in_plain_text(messages: Messages, schemas: Schemas) -> Messages:
    """The same chat with nothing but text from the system, the user and the assistant."""
    plain: Messages = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            reply = f"<tool_response>{message['content']}</tool_response>"
            if previous.get("role") == "tool":  # Many templates insist that speakers take turns.
                reply = f"{plain.pop()['content']}\n{reply}"
            plain.append({"role": "user", "content": reply})
        else:
            calls = [f"<tool_call>{_json(call._asdict())}</tool_call>" for call in calls_of(message)]
            content = "\n".join(filter(None, [message["content"], *calls]))
            plain.append({"role": message["role"], "content": content})
    if schemas:
        tools = [_json(schema.get("function", schema)) for schema in schemas]
        plain[0]["content"] = "\n".join(
            ["You have these tools:", *tools, _HOW_TO_CALL, "", plain[0]["content"]]
        )
    return plain


def template_for_plain_text(template: str) -> str:
    """A chat template that does `in_plain_text` and then what `template` does, for use outside Corral."""
    return _PLAIN_TEXT_PRELUDE.replace("HOW_TO_CALL", _HOW_TO_CALL) + template


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
