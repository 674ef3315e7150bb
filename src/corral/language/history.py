"""Which prompts shaped a policy. It is saved with the weights, so that a final score can avoid them."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np

from corral.core.errors import InputError
from corral.core.log import log, warn_once
from corral.core.protocols import State
from corral.language.data.prompt_set import Prompt
from corral.language.data.prompts import PromptFormat


class PromptHistory:
    def __init__(self) -> None:
        self.is_whole = True
        """False if the weights come from a checkpoint that kept no history."""
        self._trained: set[int] = set()
        self._selecting: set[int] = set()
        self._former_templates: list[str | None] = []

    @property
    def has_trained(self) -> bool:
        return bool(self._trained) or not self.is_whole

    @property
    def has_selected(self) -> bool:
        return bool(self._selecting)

    def add_trained(self, prompts: Iterable[Prompt], prompt_format: PromptFormat) -> None:
        self._trained.update(_key(prompt, prompt_format) for prompt in prompts)

    def add_selecting(self, prompts: Iterable[Prompt], prompt_format: PromptFormat) -> None:
        """Prompts that have a say in which checkpoint is the best."""
        self._selecting.update(_key(prompt, prompt_format) for prompt in prompts)
        self.is_whole = True

    def add_former_template(self, template: str | None) -> None:
        """A row is known by the cells that its template uses, so another template may hide it."""
        self._former_templates.append(template)

    def for_scoring(
        self, held_out: Sequence[Prompt], prompt_format: PromptFormat, count: int, seed: int
    ) -> list[Prompt]:
        """Up to `count` of the prompts that played no part in choosing the best checkpoint."""
        pool = [prompt for prompt in held_out if not self._keys(prompt, prompt_format) & self._selecting]
        if not pool and len(held_out) > 1:
            raise InputError(
                f"All {len(held_out):,} held-out prompts helped to choose the best checkpoint, so its score "
                "on them would be too high. Give others with data.eval_path."
            )
        if not pool:
            warn_once("The only held-out prompt also chose the best checkpoint. Raise data.holdout.")
            pool = list(held_out)
        elif len(pool) < min(count, len(held_out)):
            log.info(
                f"Only {len(pool):,} of the {len(held_out):,} held-out prompts are scored, since the others "
                "helped to choose the best checkpoint."
            )
        drawn = [pool[index] for index in np.random.default_rng(seed).permutation(len(pool))[:count]]
        self.warn_of_trained(drawn, prompt_format)
        return drawn

    def warn_of_trained(self, prompts: Sequence[Prompt], prompt_format: PromptFormat) -> None:
        if trained := sum(bool(self._keys(prompt, prompt_format) & self._trained) for prompt in prompts):
            warn_once(
                f"{trained:,} of these {len(prompts):,} prompts were trained on, which flatters the score."
            )

    def _keys(self, prompt: Prompt, prompt_format: PromptFormat) -> set[int]:
        keys = {_key(prompt, prompt_format)}
        for template in self._former_templates:
            with suppress(InputError):  # New problems need not have the columns of the old template.
                keys.add(_key(prompt, replace(prompt_format, template=template)))
        return keys

    def state_dict(self) -> State | None:
        if not self.is_whole:
            return None
        sets = {"trained": self._trained, "selecting": self._selecting}
        return {name: np.array(sorted(keys), np.int64) for name, keys in sets.items()}

    @classmethod
    def from_state(cls, state: State | None) -> Self:
        history = cls()
        history.is_whole = state is not None
        if state is not None:
            history._trained = set(state["trained"].tolist())
            history._selecting = set(state["selecting"].tolist())
        return history


def _key(prompt: Prompt, prompt_format: PromptFormat) -> int:
    cells = json.dumps(_as_text(prompt_format.source(prompt.columns)), default=str)
    return int.from_bytes(hashlib.sha256(cells.encode()).digest()[:8], signed=True)


def _as_text(source: Any) -> Any:
    """A chat of one message from the user is the same problem as its text."""
    match source:
        case [{"role": "user", "content": text}]:
            return text
        case [list() as prompt, *others]:
            return [_as_text(prompt), *others]
    return source
