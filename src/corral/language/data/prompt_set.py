"""The prompts of a run: which are held out, which are too long, and in what order the rest come."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from corral.core.errors import InputError
from corral.core.log import log
from corral.data.records import is_dataset, read_records
from corral.language.config import DataConfig
from corral.language.data.prompts import Content, PromptFormat, Tokens, encode
from corral.runtime.seeds import derive_seed


@dataclass(frozen=True)
class Prompt:
    place: str
    columns: dict[str, Any]
    content: Content
    digest: bytes
    """A hash of the cells that the prompt uses, so that a reworded template holds out the same rows."""
    tokens: Tokens = field(default_factory=list)


@dataclass
class Completion:
    prompt: Prompt
    tokens: Tokens
    """As sampled, with the end token if there was one."""
    text: str
    is_truncated: bool
    scores: dict[str, float | None] = field(default_factory=dict)
    """From each reward."""
    reward: float | None = None
    """The weighted sum, or None if no reward had anything to say."""
    metrics: dict[str, float] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    """What the reward functions logged, for the batch and for this completion."""


Group = list[Completion]
"""The completions of one prompt."""


def prompt_format(config: DataConfig) -> PromptFormat:
    chat = bool(config.system_prompt) if config.chat is None else config.chat
    return PromptFormat(config.prompt_column, config.template, config.system_prompt, chat)


class PromptSet:
    def __init__(self, config: DataConfig, seed: int) -> None:
        self._seed = seed
        self._orders: dict[int, list[int]] = {}
        self.overlong = 0
        needs_hub = config.subset or config.split != "train" or (config.eval_split and not config.eval_path)
        if not is_dataset(config.path) and needs_hub:
            raise InputError("data.subset, data.split and data.eval_split apply only to a hub dataset.")
        prompts = _read(config, config.path, config.split)
        has_eval_data = config.eval_path or config.eval_split
        if has_eval_data:
            held_out = _read(config, config.eval_path or config.path, config.eval_split or "train")
        else:
            distinct = _distinct(prompts)
            count = round(config.holdout * len(distinct)) if config.holdout < 1 else int(config.holdout)
            held_out = distinct[: max(count, 1)] if config.holdout > 0 else []
        self.held_out = _distinct(held_out)
        unseen = {prompt.digest for prompt in self.held_out}
        self.training = [prompt for prompt in prompts if prompt.digest not in unseen]
        if not self.training:
            raise InputError(
                f"All {len(prompts):,} prompts are held out. Lower data.holdout, or add prompts."
            )
        overlap = len(prompts) - len(self.training)
        if has_eval_data and overlap:
            log.warning(f"{overlap:,} rows are also held out, so they are not trained on.")

    def column_names(self) -> list[str]:
        names = (name for prompt in self.training + self.held_out for name in prompt.columns)
        return list(dict.fromkeys(names))

    def tokenize(self, tokenizer: Any, limit: int) -> None:
        """Prompts of more than `limit` tokens are left out, and never cut."""
        training = [_tokenized(prompt, tokenizer) for prompt in self.training]
        held_out = [_tokenized(prompt, tokenizer) for prompt in self.held_out]
        overlong = [prompt for prompt in training + held_out if len(prompt.tokens) > limit]
        self.overlong = len(overlong)
        self.training = [prompt for prompt in training if len(prompt.tokens) <= limit]
        self.held_out = [prompt for prompt in held_out if len(prompt.tokens) <= limit]
        if overlong:
            message = (
                f"{len(overlong):,} of {len(training + held_out):,} prompts have more than {limit:,} tokens, "
                f"and are left out (the first: {overlong[0].place}). The limit is data.max_prompt_tokens, "
                "or else the model's context less max_new_tokens."
            )
            if not self.training:
                raise InputError(message)
            log.warning(message)
        log.info(f"Prompts: {len(self.training):,} to train on, {len(self.held_out):,} held out")

    def at(self, position: int) -> Prompt:
        """The prompt at a place in the endless stream of shuffled epochs. Resuming needs only the place."""
        epoch, index = divmod(position, len(self.training))
        if epoch not in self._orders:
            rng = np.random.default_rng(derive_seed(self._seed, "order", epoch))
            self._orders = {epoch: rng.permutation(len(self.training)).tolist()}
        return self.training[self._orders[epoch][index]]

    def for_selection(self, count: int) -> Sequence[Prompt]:
        """The held-out prompts that choose the best checkpoint: never more than half of them."""
        return self.held_out[: min(count, (len(self.held_out) + 1) // 2)]


def _read(config: DataConfig, source: Any, split: str) -> list[Prompt]:
    formatter = prompt_format(config)
    prompts = []
    for place, columns in read_records(source, config.subset, split, config.prompt_column):
        with _errors_at(place):
            content = formatter.content(columns)
        raw = json.dumps(formatter.source(columns), default=str)
        prompts.append(Prompt(place, columns, content, hashlib.sha256(raw.encode()).digest()))
    return prompts


def _tokenized(prompt: Prompt, tokenizer: Any) -> Prompt:
    with _errors_at(prompt.place):
        tokens = encode(tokenizer, prompt.content)
        if not tokens:
            raise InputError("the prompt has no tokens.")
    return replace(prompt, tokens=tokens)


def _distinct(prompts: list[Prompt]) -> list[Prompt]:
    """In the order of their digests, which neither the seed nor the order of rows can change."""
    by_digest = {prompt.digest: prompt for prompt in reversed(prompts)}
    return [by_digest[digest] for digest in sorted(by_digest)]


@contextmanager
def _errors_at(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
