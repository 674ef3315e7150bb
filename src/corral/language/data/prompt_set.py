"""The prompts of a run: which are held out, which are too long, and in what order the rest come."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, overload

import numpy as np
from numpy import ndarray

from corral.core.errors import InputError
from corral.core.log import log
from corral.data.records import Records, is_dataset, read_records
from corral.language.config.base import LanguageConfig
from corral.language.config.data import DataConfig, DemonstrationsConfig
from corral.language.data import demonstrations
from corral.language.data.calls import Schemas
from corral.language.data.chat import Chat
from corral.language.data.demonstrations import Demonstration
from corral.language.data.prompts import Content, Messages, PromptFormat, Tokens
from corral.runtime.seeds import derive_seed

ENVIRONMENT = "environment"
"""The label of the score that an environment pays."""


@dataclass(frozen=True)
class Prompt:
    place: str
    columns: dict[str, Any]
    content: Content
    digest: bytes
    """A hash of the cells that the prompt uses, so that a reworded template holds out the same rows."""
    tokens: Tokens = field(default_factory=list)
    demonstration: Demonstration | None = None


@dataclass
class Completion:
    prompt: Prompt
    tokens: Tokens
    """As sampled, with each end token, and with the replies between the turns."""
    text: str
    """Of the last turn."""
    is_truncated: bool
    is_sampled: list[bool] = field(default_factory=list)
    """For each token, whether it is the model's."""
    log_probs: list[float] = field(default_factory=list)
    """Of the model's tokens, from whatever sampled them."""
    messages: Messages = field(default_factory=list)
    """The model's turns and the replies between them. The last is the model's."""
    tool_calls: int = 0
    tool_errors: int = 0
    advantage: float | None = None
    scores: dict[str, float | None] = field(default_factory=dict)
    """From each reward."""
    reward: float | None = None
    """The weighted sum, or None if no reward had anything to say."""
    metrics: dict[str, float] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    """What the reward functions logged, for the batch and for this completion."""

    def content(self) -> Content:
        """In its prompt's form: text for text, and messages for a chat."""
        if isinstance(self.prompt.content, str):
            return self.text
        return self.messages or [{"role": "assistant", "content": self.text}]


Group = list[Completion]
"""The completions of one prompt."""


def prompt_format(config: DataConfig) -> PromptFormat:
    options = config.chat_template_kwargs
    chat = bool(config.system_prompt or options) if config.chat is None else config.chat
    return PromptFormat(config.prompt_column, config.template, config.system_prompt, chat, options)


def task_format(config: LanguageConfig) -> PromptFormat:
    own = prompt_format(config.data)
    return replace(own, chat=own.chat or config.has_many_turns(), is_game=bool(config.environment.name))


@dataclass(frozen=True)
class Prompts(Sequence[Prompt]):
    """Some of a table's rows. Each is formatted and tokenised when it is asked for, to save memory."""

    rows: ndarray
    make: Callable[[int], Prompt]

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> "Prompts": ...
    def __getitem__(self, index: int | slice) -> "Prompt | Prompts":
        if isinstance(index, slice):
            return Prompts(self.rows[index], self.make)
        return self.make(int(self.rows[index]))

    def __iter__(self) -> Iterator[Prompt]:
        return (self.make(int(row)) for row in self.rows)

    def __add__(self, other: "Prompts") -> "Prompts":
        return Prompts(np.append(self.rows, other.rows), self.make)


class _Rows:
    """The rows of the training data, and then any of the evaluation data."""

    def __init__(self, config: DataConfig, prompt_format: PromptFormat) -> None:
        self._config, self.format = config, prompt_format
        self._tables: list[Records] = []
        self.chat: Chat | None = None
        self.schemas: Schemas = ()
        self.digests = np.zeros(0, "V32")
        self.example: dict[str, Any] = {}
        """A value of each column and field that any row has."""
        self.has_chats = False

    def read(self, source: Any, split: str) -> ndarray:
        """Check each row of one more source, and give their numbers."""
        records = read_records(source, self._config.subset, split, self._config.prompt_column)
        digests = bytearray()
        for place, stored in records:
            with _errors_at(place):
                columns = self._columns(stored)
                self.has_chats |= self.format.is_game or not isinstance(self.format.content(columns), str)
            raw = json.dumps(self.format.source(columns), default=str)
            digests += hashlib.sha256(raw.encode()).digest()
            _merge(self.example, columns)
        self._tables.append(records)
        self.digests = np.append(self.digests, np.frombuffer(digests, "V32"))
        return np.arange(len(self.digests) - len(records), len(self.digests))

    def distinct(self, rows: ndarray) -> ndarray:
        """In the order of their digests, which neither the seed nor the order of rows can change."""
        return rows[np.unique(self.digests[rows], return_index=True)[1]]

    def prompt(self, row: int) -> Prompt:
        first = self._tables[0]
        place, stored = first[row] if row < len(first) else self._tables[1][row - len(first)]
        columns, digest = self._columns(stored), self.digests[row].tobytes()
        if self.format.is_game:
            return Prompt(place, columns, "", digest)
        with _errors_at(place):
            return self.with_tokens(Prompt(place, columns, self.format.content(columns), digest))

    def with_tokens(self, prompt: Prompt) -> Prompt:
        if self.chat is None:
            return prompt
        schemas, shown = self.schemas, None
        if isinstance(self._config, DemonstrationsConfig):
            schemas = schemas or demonstrations.schemas_in(prompt.columns)
            completion = prompt.columns[self._config.completion_column]
            shown = demonstrations.tokens_of(self.chat, prompt.content, completion, schemas)
        if not (tokens := self.chat.prompt(prompt.content, schemas)):
            raise InputError("the prompt has no tokens.")
        return replace(prompt, tokens=tokens, demonstration=shown)

    def _columns(self, stored: dict[str, Any]) -> dict[str, Any]:
        if isinstance(self._config, DemonstrationsConfig):
            return demonstrations.split(self._config, stored)
        return stored


class PromptSet:
    def __init__(self, config: DataConfig, seed: int, own_format: PromptFormat | None = None) -> None:
        self.format = own_format or prompt_format(config)
        self._seed = seed
        self._orders: dict[int, ndarray] = {}
        self.overlong = 0
        needs_hub = config.subset or config.split != "train" or (config.eval_split and not config.eval_path)
        if not is_dataset(config.path) and needs_hub:
            raise InputError("data.subset, data.split and data.eval_split apply only to a hub dataset.")
        self._rows = rows = _Rows(config, self.format)
        prompts = rows.read(config.path, config.split)
        has_eval_data = config.eval_path or config.eval_split
        if has_eval_data:
            held_out = rows.distinct(rows.read(config.eval_path or config.path, config.eval_split or "train"))
        else:
            distinct = rows.distinct(prompts)
            count = round(config.holdout * len(distinct)) if config.holdout < 1 else int(config.holdout)
            held_out = distinct[: max(count, 1) if config.holdout > 0 else 0]
        self.held_out = Prompts(held_out, rows.prompt)
        self.training = Prompts(prompts[~np.isin(rows.digests[prompts], rows.digests[held_out])], rows.prompt)
        self.has_chats = rows.has_chats
        if config.chat_template_kwargs and not rows.has_chats:
            raise InputError("data.chat_template_kwargs needs the chat template: leave data.chat at null.")
        if not self.training:
            raise InputError(
                f"All {len(prompts):,} prompts are held out. Lower data.holdout, or add prompts."
            )
        overlap = len(prompts) - len(self.training)
        if has_eval_data and overlap:
            log.warning(f"{overlap:,} rows are also held out, so they are not trained on.")

    def column_names(self) -> Mapping[str, Any]:
        """With a value for each, in which the fields of a struct can be found."""
        return self._rows.example

    def tokenize(self, chat: Chat, limit: int, context: int = 2**31, schemas: Schemas = ()) -> None:
        """Prompts past `limit` tokens, and demonstrations past `context`, are left out and never cut."""

        def is_overlong(prompt: Prompt) -> bool:
            shown = len(prompt.demonstration.tokens) if prompt.demonstration else 0
            return len(prompt.tokens) > limit or len(prompt.tokens) + shown > context

        tokenizer, self._limit = chat.tokenizer, limit
        for name in self._rows.format.chat_template_kwargs:
            if tokenizer.chat_template and not re.search(
                rf"\b{re.escape(name)}\b", str(tokenizer.chat_template)
            ):
                raise InputError(
                    f"data.chat_template_kwargs: the model's chat template never reads '{name}'."
                )
        self._rows.chat, self._rows.schemas = chat, schemas
        every = self.training + self.held_out
        overlong = every.rows[np.fromiter(map(is_overlong, every), bool)]
        self.overlong = len(overlong)
        self.training, self.held_out = (
            Prompts(own.rows[~np.isin(own.rows, overlong)], own.make)
            for own in (self.training, self.held_out)
        )
        if self.overlong:
            first = self._rows.prompt(int(overlong[0]))
            too = (
                f"or with their completions more than the model's {context:,}, "
                if first.demonstration
                else ""
            )
            message = (
                f"{len(overlong):,} of {len(every):,} prompts have more than {limit:,} tokens, {too}"
                f"and are left out (the first: {first.place}). The limit is data.max_prompt_tokens, "
                "or else the model's context less max_new_tokens."
            )
            if not self.training:
                raise InputError(message)
            log.warning(message)

    def opened(self, row: Prompt, first: Content | None) -> Prompt:
        """A game's prompt: what the environment said first, or else the row's own."""
        columns = row.columns if first is None else {**row.columns, self.format.column: first}
        with _errors_at(f"The environment's start, on {row.place}"):
            prompt = self._rows.with_tokens(replace(row, content=self.format.content(columns)))
            if len(prompt.tokens) > self._limit:
                raise InputError(
                    f"it has {len(prompt.tokens):,} tokens, and the limit is {self._limit:,}: "
                    "data.max_prompt_tokens, or else the model's context less max_new_tokens."
                )
        return prompt

    def at(self, position: int) -> Prompt:
        """The prompt at a place in the endless stream of shuffled epochs. Resuming needs only the place."""
        epoch, index = divmod(position, len(self.training))
        if epoch not in self._orders:
            rng = np.random.default_rng(derive_seed(self._seed, "order", epoch))
            self._orders = {epoch: rng.permutation(len(self.training))}
        return self.training[self._orders[epoch][index]]

    def for_selection(self, count: int) -> Sequence[Prompt]:
        """The held-out prompts that choose the best checkpoint: never more than half of them."""
        return self.held_out[: min(count, (len(self.held_out) + 1) // 2)]


def _merge(example: dict[str, Any], row: Mapping[str, Any]) -> None:
    for name, value in row.items():
        if isinstance(value, Mapping):
            if not isinstance(example.get(name), dict):
                example[name] = {}
            _merge(example[name], value)
        elif example.get(name) is None:
            example[name] = value


@contextmanager
def _errors_at(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


def require_one_form(demonstrations: PromptSet, prompts: PromptSet) -> None:
    if demonstrations.has_chats != prompts.has_chats:
        raise InputError(
            "Of the prompts and the warm start's demonstrations, one kind is plain text and the other chats, "
            "so the model would learn one form and be asked in the other. Set data.chat=true."
        )
