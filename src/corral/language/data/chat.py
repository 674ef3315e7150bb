"""A chat as tokens, a turn at a time, so that what the model sampled never has to be encoded again."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from os.path import commonprefix
from typing import Any

from corral.core.errors import InputError, describe
from corral.core.log import warn_once
from corral.language.data.calls import Call, Schemas, Turn, calls_of, in_plain_text, read_bare, read_tagged
from corral.language.data.prompts import Content, Messages, Tokens, encode

_QUESTION = {"role": "user", "content": "question"}
_ANSWER = {"role": "assistant", "content": "answer"}
_NO_END = (
    "the model's chat template ends no turn with an end token. "
    "Give a model.tokenizer whose eos_token is what ends a turn."
)
_CALL = Call("probe_tool", {"word": "value"})
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}}
_SCHEMA = {
    "type": "function",
    "function": {"name": _CALL.name, "description": "A probe.", "parameters": _PARAMETERS},
}


class Chat:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any], end_tokens: frozenset[int]) -> None:
        """`options` are variables for the chat template."""
        self.tokenizer, self.end_tokens = tokenizer, end_tokens
        self._options = options
        self.has_described_tools = False
        """Whether it has, in Corral's own words, for want of the template's."""

    def prompt(self, content: Content, schemas: Schemas = ()) -> Tokens:
        """Up to where the model is to write."""
        if isinstance(content, str):
            if schemas:
                raise InputError(
                    "tools are described in a chat. Give messages, or train with data.chat=true."
                )
            return encode(self.tokenizer, content)
        return encode(self.tokenizer, *self._for_template(content, schemas))

    def reply(self, messages: Messages) -> Tokens:
        """What follows the model's end token: these messages, and the start of its next turn.

        They are cut from a made-up chat, since a template may rewrite the turns before them.
        """
        is_answer = messages[0]["role"] == "tool"
        before = [_QUESTION, Turn("", [_CALL]).message() if is_answer else _ANSWER]
        count = len(self._ends_in(self._tokens(before)))
        if count <= len(self._ends_in(self.prompt([_QUESTION]))):
            raise InputError(_NO_END)
        # A reply that spells out a special token must not be able to speak for the model or the system.
        tokens = self._tokens([*before, *messages], add_generation_prompt=True, sanitize_control_tokens=True)
        return tokens[self._ends_in(tokens)[count - 1] + 1 :]

    def answer(self, before: Messages, message: Mapping[str, Any], schemas: Schemas = ()) -> Tokens:
        """What the model would have to sample to say `message`, through its end token."""
        start = self._render(before, schemas, add_generation_prompt=True)
        whole = self._render([*before, dict(message)], schemas)
        if not whole.startswith(start):
            raise InputError(
                "the model's chat template writes a stored reply otherwise than it prompts for a new one. "
                "See data.chat_template_kwargs, or give the prompt and the completion as plain text."
            )
        if "".join(message["content"].split()) not in "".join(whole.split()):
            warn_once(
                "The model's chat template leaves out part of a reply, such as its reasoning, so that is "
                "not trained on. To keep it, give the prompt and the completion as plain text."
            )
        tokens = self.continuation(start, whole[len(start) :])
        if not (ends := self._ends_in(tokens)):
            raise InputError(_NO_END)
        return tokens[: ends[-1] + 1]

    def continuation(self, start: str, rest: str) -> Tokens:
        """The tokens of `rest`. Alone, some tokenizers would put a space before it."""
        first, both = self._encode(start), self._encode(start + rest)
        return both[len(first) :] if both[: len(first)] == first else self._encode(rest)

    def decode(self, tokens: Tokens) -> str:
        """Other special tokens stay, since a reward may look for a tag such as </think>."""
        hidden = {*self.end_tokens, self.tokenizer.pad_token_id}
        text = [token for token in tokens if token not in hidden]
        return self.tokenizer.decode(text, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def read(self, tokens: Tokens, schemas: Schemas) -> Turn:
        """One turn of the model's. It is only ever parsed, and never run."""
        return (self._native_reader or self._read_tagged)(tokens, schemas)

    @cached_property
    def _native_reader(self) -> Callable[[Tokens, Schemas], Turn] | None:
        """What reads calls as the template writes them. None if it shows no tools, or none can read them."""
        chat = [
            _QUESTION,
            Turn("", [_CALL]).message(),
            {"role": "tool", "name": _CALL.name, "content": "7q7"},
        ]
        options = {**self._options, "tools": [_SCHEMA]}
        try:
            start = self._apply(chat[:1], options, add_generation_prompt=True)
            called, answered = self._apply(chat[:2], options), self._apply(chat, options)
        except InputError:
            return None
        if "A probe." not in start or "7q7" not in answered:
            return None
        shared = len(commonprefix([start, called]))  # noqa: RUF071 (of text, and not of paths)
        tokens = self._encode(called[shared:].rstrip())
        for reader in (self._read_by_response_template, self._read_tagged, self._read_bare):
            if reader(tokens, [_SCHEMA]).calls == [_CALL]:
                return reader
        return None

    def _read_by_response_template(self, tokens: Tokens, schemas: Schemas) -> Turn:
        with suppress(Exception):  # There is no such template, or what the model wrote does not fit it.
            prefix = self._apply([_QUESTION], self._options, add_generation_prompt=True)
            text = self.tokenizer.decode(tokens)
            message = self.tokenizer.parse_response(text, prefix=prefix, tools=list(schemas))
            if calls := calls_of(message):
                return Turn(message.get("content") or "", calls)
        return Turn(self.decode(tokens), [])

    def _read_tagged(self, tokens: Tokens, schemas: Schemas) -> Turn:
        return read_tagged(self.decode(tokens))

    def _read_bare(self, tokens: Tokens, schemas: Schemas) -> Turn:
        return read_bare(self.decode(tokens))

    def _for_template(self, messages: Messages, schemas: Schemas) -> tuple[Messages, Mapping[str, Any]]:
        if not schemas and not any(map(calls_of, messages)):
            return messages, self._options
        if not self._native_reader:
            self.has_described_tools = True
            return in_plain_text(messages, schemas), self._options
        tidy = []
        for message in messages:
            own = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
            entries = [call.entry() for call in calls_of(message)]
            tidy.append(own | {"tool_calls": entries} if entries else own)
        return tidy, {**self._options, "tools": list(schemas)} if schemas else self._options

    def _render(self, messages: Messages, schemas: Schemas, **flags: bool) -> Any:
        messages, options = self._for_template(messages, schemas)
        return self._apply(messages, options, **flags)

    def _tokens(self, messages: Messages, **flags: bool) -> Tokens:
        return self._render(messages, (), tokenize=True, return_dict=False, **flags)

    def _apply(self, messages: Messages, options: Mapping[str, Any], **flags: bool) -> Any:
        try:
            return self.tokenizer.apply_chat_template(messages, **{"tokenize": False, **options, **flags})
        except Exception as error:
            raise InputError(f"the model's chat template refuses this chat. {describe(error)}") from error

    def _encode(self, text: str) -> Tokens:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _ends_in(self, tokens: Tokens) -> list[int]:
        return [index for index, token in enumerate(tokens) if token in self.end_tokens]
