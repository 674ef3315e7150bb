"""Rows that say what to answer: a prompt and a completion, or a whole chat."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from corral.core.errors import InputError, suggest
from corral.core.log import warn_once
from corral.data.names import cell, find_column, listed
from corral.language.config.data import DemonstrationsConfig
from corral.language.data.calls import Schemas, calls_of, without_nulls
from corral.language.data.chat import Chat
from corral.language.data.prompts import (
    FOLLOW_UPS,
    Content,
    Messages,
    Tokens,
    as_messages,
    check_characters,
    value_in,
)

_CHAT_COLUMNS = ("messages", "conversations")


class Demonstration(NamedTuple):
    tokens: Tokens
    """All that follows the prompt."""
    is_sampled: list[bool]
    """For each, whether it is the assistant's."""


def split(config: DemonstrationsConfig, columns: Mapping[str, Any]) -> dict[str, Any]:
    """The row with its prompt and its completion in their columns. A chat is cut before its first reply."""
    prompt: Any
    later = []
    if find_column(config.completion_column, columns) or config.changed_keys("completion_column"):
        prompt = value_in(columns, config.prompt_column, "data.prompt_column")
        completion = value_in(columns, config.completion_column, "data.completion_column")
        completion = _messages(completion) if isinstance(completion, list | tuple) else completion
    else:
        prompt, completion = _cut_chat(config, columns)
    if isinstance(completion, list):
        if completion[0]["role"] != "assistant":
            raise InputError("a completion's first message must be the assistant's.")
        later = [message["content"] for message in completion if message["role"] == "user"]
        prompt = prompt if isinstance(prompt, list | tuple) else [{"role": "user", "content": str(prompt)}]
    elif isinstance(completion, Mapping) or not str(completion).strip():
        raise InputError(f"the completion must be text or a list of messages (got {completion!r}).")
    else:
        completion = str(completion)
    row = {**columns, config.prompt_column: prompt, config.completion_column: completion}
    return row | {FOLLOW_UPS: later} if later else row


def _messages(items: Sequence[Any]) -> Messages:
    """In ShareGPT's form too, a message keeps its calls and its weight."""
    return [
        message | {key: item[key] for key in ("tool_calls", "weight") if item.get(key) is not None}
        for message, item in zip(as_messages(items), items, strict=True)
    ]


def _cut_chat(config: DemonstrationsConfig, columns: Mapping[str, Any]) -> tuple[Messages, Messages]:
    found = (find_column(name, columns) for name in (*_CHAT_COLUMNS, config.prompt_column))
    for column in filter(None, found):
        if isinstance(chat := value_in(columns, column, "data.prompt_column"), list | tuple):
            messages = _messages(chat)
            roles = [message["role"] for message in messages]
            if "assistant" not in roles[1:]:
                raise InputError("the chat has no reply from the assistant to learn from.")
            first = roles.index("assistant", 1)
            return messages[:first], messages[first:]
    raise InputError(
        f"there is no column '{config.completion_column}' (data.completion_column), and none with a whole "
        f"chat, such as messages. The columns are: {listed(columns)}."
    )


def schemas_in(columns: Mapping[str, Any]) -> Schemas:
    """A row's own tools, which TRL's datasets keep in the column `tools`, as a list or as JSON."""
    tools = cell(columns, column) if (column := find_column("tools", columns)) else None
    if tools is None or isinstance(tools, float):  # NaN is how a table says empty.
        return []
    try:
        schemas = json.loads(tools or "[]") if isinstance(tools, str) else without_nulls(tools)
    except ValueError:
        schemas = None
    if not isinstance(schemas, list) or not all(isinstance(schema, Mapping) for schema in schemas):
        raise InputError(
            "the column 'tools' must hold a list of JSON schemas. Rename it, if it is not for that."
        )
    return schemas


def tokens_of(chat: Chat, prompt: Content, completion: Content, schemas: Schemas) -> Demonstration:
    """The very tokens that a rollout would hold, had the model said this."""
    check_characters(completion)
    if isinstance(prompt, str):
        assert isinstance(completion, str)
        tokens = chat.continuation(prompt, completion)
        if not tokens or tokens[-1] not in chat.end_tokens:
            if chat.tokenizer.eos_token_id is None:
                raise InputError("the tokenizer has no end token, with which to end a completion.")
            tokens.append(chat.tokenizer.eos_token_id)
        return Demonstration(tokens, [True] * len(tokens))
    if prompt[-1]["role"] == "assistant":
        raise InputError("the prompt ends with a message of the assistant's. Move that to the completion.")
    later = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    tokens, is_sampled, before = [], [], list(prompt)
    for is_own, members in groupby(later, lambda message: message["role"] == "assistant"):
        messages = list(members)
        if is_own and len(messages) > 1:
            raise InputError("two messages of the assistant's follow each other. Join them.")
        _warn_of_unknown_tools(messages[0], schemas)
        part = chat.answer(before, messages[0], schemas) if is_own else chat.reply(messages)
        tokens += part
        is_sampled += [is_own and messages[0].get("weight") != 0] * len(part)
        before += messages
    if not any(is_sampled):
        raise InputError("every reply has the weight 0, so there is nothing to learn from. Remove the row.")
    # Nothing is learned from what follows the last reply.
    length = len(tokens) - is_sampled[::-1].index(True)
    return Demonstration(tokens[:length], is_sampled[:length])


def _warn_of_unknown_tools(message: Mapping[str, Any], schemas: Schemas) -> None:
    names = [str(schema.get("function", schema).get("name")) for schema in schemas]
    for call in calls_of(message):
        if names and call.name not in names and message.get("weight") != 0:
            warn_once(
                f"A demonstration calls '{call.name}', which is not among its tools, so the model learns a "
                f"call that fails.{suggest(str(call.name), names)}"
            )
