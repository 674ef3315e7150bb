"""From a row of data to the text or chat that the model sees, and on to its tokens."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from corral.core.errors import InputError, describe
from corral.data.records import find_column

Tokens = list[int]
Messages = list[dict[str, Any]]
Content = str | Messages

# The first branch swallows LaTeX, so that \boxed{answer} never gives the answer away.
_PLACEHOLDER = re.compile(r"\\[A-Za-z]+(?:\{[^{}]*\})+|\{([^\W\d][\w -]*)\}")


@dataclass(frozen=True)
class PromptFormat:
    """A run keeps its format with its policy, so that `act` asks as training did."""

    column: str
    template: str | None
    system_prompt: str | None
    chat: bool

    def __post_init__(self) -> None:
        if self.template and re.search(r"\\n(?![a-z])", self.template):
            raise InputError(
                "data.template holds a backslash and an n. For a line break, put it in double quotes."
            )
        if self.template is not None and not any(_PLACEHOLDER.findall(self.template)):
            raise InputError("data.template has no place for the prompt. Put {prompt} in it.")

    def source(self, columns: Mapping[str, Any]) -> Any:
        """The cells of a row that go into its prompt."""
        prompt = _value(columns, self.column, "data.prompt_column")
        names = sorted(set(_PLACEHOLDER.findall(self.template or "")) - {"", "prompt", self.column})
        return [prompt, *(_value(columns, name, "data.template") for name in names)] if names else prompt

    def content(self, columns: Mapping[str, Any]) -> Content:
        prompt = _value(columns, self.column, "data.prompt_column")
        if isinstance(prompt, list):
            messages = _checked_messages(prompt)
            if user_turns := [message for message in messages if message["role"] == "user"]:
                user_turns[-1]["content"] = self._fill(user_turns[-1]["content"], columns)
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

    def _fill(self, prompt: str, columns: Mapping[str, Any]) -> str:
        def replacement(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0]
            if match[1] in ("prompt", self.column):
                return prompt
            return str(_value(columns, match[1], "data.template"))

        if self.template is None:
            return prompt
        return _PLACEHOLDER.sub(replacement, self.template)


def encode(tokenizer: Any, content: Content) -> Tokens:
    """The tokens of a text or a chat, with the model's start token exactly once if it has one."""
    raw = content if isinstance(content, str) else "".join(message["content"] for message in content)
    if re.search("[\ud800-\udfff]", raw):
        raise InputError("the prompt holds half of a character, such as a cut emoji. Remove it.")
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
        text = tokenizer.apply_chat_template(
            content, tokenize=False, add_generation_prompt=not is_prefill, continue_final_message=is_prefill
        )
    except Exception as error:
        raise InputError(f"the model's chat template refuses this chat. {describe(error)}") from error
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)  # The template writes its own.


def _value(columns: Mapping[str, Any], name: str, key: str) -> Any:
    found = find_column(name, columns)
    if found is None:
        raise InputError(f"there is no column '{name}' ({key}). The columns are: {', '.join(columns)}.")
    if columns[found] is None or columns[found] != columns[found]:  # NaN is how a table says empty.
        raise InputError(f"the column '{found}' is empty. Fill it in, or remove the row.")
    return columns[found]


def _checked_messages(messages: list[Any]) -> Messages:
    def is_message(item: Any) -> bool:
        keys = ("role", "content")
        return isinstance(item, Mapping) and all(isinstance(item.get(key), str) for key in keys)

    if not messages or not all(map(is_message, messages)):
        raise InputError('a chat must be a list of messages, each like {"role": "user", "content": "..."}.')
    return [dict(message) for message in messages]
