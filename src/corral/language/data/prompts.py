"""From a row of data to the text or chat that the model sees, and on to its tokens."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from corral.core.errors import InputError, describe
from corral.core.log import warn_once
from corral.data.names import cell, fields_of, find_column, listed

Tokens = list[int]
Messages = list[dict[str, Any]]
Content = str | Messages

FOLLOW_UPS = "follow-up messages"
"""A demonstration's column for what the user says later, which tells apart chats that open alike."""

# The first branch swallows LaTeX, so that \boxed{answer} never gives the answer away.
_PLACEHOLDER = re.compile(r"\\[A-Za-z]+(?:\{[^{}]*\})+|\{([^\W\d][\w -]*(?:\.[^\W\d][\w -]*)*)\}")
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
    "system": "system",
}


@dataclass(frozen=True)
class PromptFormat:
    """A run keeps its format with its policy, so that `act` asks as training did."""

    column: str
    template: str | None
    system_prompt: str | None
    chat: bool
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    is_game: bool = False
    """Whether an environment makes the prompt, from any of the row's cells."""

    def __post_init__(self) -> None:
        if self.template and re.search(r"\\n(?![a-z])", self.template):
            raise InputError(
                "data.template holds a backslash and an n. For a line break, put it in double quotes."
            )
        if self.template is not None and not any(_PLACEHOLDER.findall(self.template)):
            raise InputError("data.template has no place for the prompt. Put {prompt} in it.")

    def source(self, columns: Mapping[str, Any]) -> Any:
        """The cells of a row that go into its prompt."""
        if self.is_game:
            return sorted(columns.items())
        prompt = self._prompt(columns)
        prompt = [prompt, columns[FOLLOW_UPS]] if FOLLOW_UPS in columns else prompt
        found = set(_PLACEHOLDER.findall(self.template or "")) - {"", "prompt", self.column}
        names = sorted(name for name in found if _is_placeholder(name, columns))
        return [prompt, *(value_in(columns, name, "data.template") for name in names)] if names else prompt

    def content(self, columns: Mapping[str, Any]) -> Content:
        prompt = self._prompt(columns)
        if isinstance(prompt, list):
            messages = prompt
            if user_turns := [message for message in messages if message["role"] == "user"]:
                turn = user_turns[0 if self.is_game else -1]  # A game's later messages are its replies.
                turn["content"] = self._fill(turn["content"], columns)
        elif isinstance(prompt, str | int | float) and str(prompt).strip():
            text = self._fill(str(prompt), columns)
            if not self.chat:
                return text
            messages = [{"role": "user", "content": text}]
        else:
            raise InputError(f"the prompt must be text or a list of messages (got {prompt!r}).")
        if self.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        return messages

    def _prompt(self, columns: Mapping[str, Any]) -> Any:
        prompt = value_in(columns, self.column, "data.prompt_column")
        if not isinstance(prompt, list | tuple):
            return prompt
        messages = as_messages(prompt)
        # ShareGPT holds whole conversations, so a last reply is the answer, and not the start of one.
        if "role" not in prompt[0] and len(messages) > 1 and messages[-1]["role"] == "assistant":
            warn_once(
                "A ShareGPT chat that ends with the model's reply is used up to that reply, "
                "which is left out."
            )
            return messages[:-1]
        return messages

    def _fill(self, prompt: str, columns: Mapping[str, Any]) -> str:
        def replacement(match: re.Match[str]) -> str:
            if match[1] in ("prompt", self.column):
                return prompt
            if match[1] is None or not _is_placeholder(match[1], columns):
                return match[0]
            return str(value_in(columns, match[1], "data.template"))

        if self.template is None:
            return prompt
        return _PLACEHOLDER.sub(replacement, self.template)


def encode(tokenizer: Any, content: Content, chat_template_kwargs: Mapping[str, Any] | None = None) -> Tokens:
    """The tokens of a text or a chat, with the model's start token exactly once if it has one."""
    check_characters(content)
    if isinstance(content, str):
        has_start = bool(tokenizer.bos_token) and content.startswith(tokenizer.bos_token)
        tokens = tokenizer.encode(content, add_special_tokens=not has_start, verbose=False)
        has_added_end = len(tokens) > 1 and tokens[-1] == tokenizer.eos_token_id
        return tokens[:-1] if has_added_end and not content.endswith(tokenizer.eos_token) else tokens
    if not tokenizer.chat_template:
        raise InputError(
            "the model has no chat template. Use text prompts without a system prompt, or a chat model."
        )
    is_prefill = content[-1]["role"] == "assistant"
    try:
        ending = {"add_generation_prompt": not is_prefill, "continue_final_message": is_prefill}
        text = tokenizer.apply_chat_template(content, tokenize=False, **ending, **chat_template_kwargs or {})
    except Exception as error:
        raise InputError(f"the model's chat template refuses this chat. {describe(error)}") from error
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)  # The template writes its own.


def check_characters(content: Content) -> None:
    raw = content if isinstance(content, str) else "".join(message["content"] for message in content)
    if re.search("[\ud800-\udfff]", raw):
        raise InputError("the text holds half of a character, such as a cut emoji. Remove it.")


def _is_placeholder(name: str, columns: Mapping[str, Any]) -> bool:
    """With a dot it must name a column or lead into a struct, so that {os.path} stays as it is."""
    if "." not in name or find_column(name, columns):
        return True
    outer = find_column(name.partition(".")[0], columns)
    return outer is not None and bool(fields_of(columns[outer]))


def value_in(columns: Mapping[str, Any], name: str, key: str) -> Any:
    found = find_column(name, columns)
    if found is None:
        raise InputError(f"there is no column '{name}' ({key}). The columns are: {listed(columns)}.")
    value = cell(columns, found)
    if isinstance(value, np.ndarray):  # As pandas holds a list.
        return value.tolist()
    if value is None or value != value:  # NaN is how a table says empty.
        raise InputError(f"the column '{found}' is empty. Fill it in, or remove the row.")
    return value


def as_messages(items: Sequence[Any]) -> Messages:
    # A message that only calls tools is often stored without content.
    items = [{**item, "content": ""} if _only_calls(item) else item for item in items]

    def all_have(*keys: str) -> bool:
        return all(
            isinstance(item, Mapping) and isinstance(item.get(key), str) for item in items for key in keys
        )

    if items and all_have("role", "content"):
        return [dict(message) for message in items]
    if not items or not all_have("from", "value"):
        raise InputError('a chat must be a list of messages, each like {"role": "user", "content": "..."}.')
    if unknown := {item["from"].lower() for item in items} - _SHAREGPT_ROLES.keys():
        raise InputError(f"a message is from '{min(unknown)}'. Call its speaker human, gpt, system or tool.")
    return [{"role": _SHAREGPT_ROLES[item["from"].lower()], "content": item["value"]} for item in items]


def _only_calls(item: Any) -> bool:
    return isinstance(item, Mapping) and item.get("content") is None and item.get("tool_calls") is not None
