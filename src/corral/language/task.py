"""What a model is set to do: its prompts, tools, environment and rewards, and groups of attempts at them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from types import SimpleNamespace
from typing import TYPE_CHECKING

from corral.core.errors import InputError
from corral.core.log import log, warn_once
from corral.core.protocols import Metrics
from corral.core.schedule import staged
from corral.language.config.base import LanguageConfig
from corral.language.config.data import DemonstrationsConfig
from corral.language.data.chat import Chat
from corral.language.data.prompt_set import (
    ENVIRONMENT,
    Group,
    Prompt,
    PromptSet,
    require_one_form,
    task_format,
)
from corral.language.generate.base import Generator
from corral.language.generate.server import Server
from corral.language.generate.vllm import VllmGenerator
from corral.language.model import loading
from corral.language.rewards.judge import Reward, score_groups
from corral.language.rewards.reward_model import RewardModel
from corral.language.turns.environment import Environment
from corral.language.turns.rollouts import Player, Start
from corral.language.turns.tools import Tools
from corral.runtime import ranks
from corral.runtime.concurrency import Caller
from corral.runtime.hardware import choose_device
from corral.runtime.parts import Part
from corral.runtime.seeds import derive_seed

if TYPE_CHECKING:
    from corral.language.policy import LanguagePolicy

Job = tuple[Prompt, tuple]
"""A prompt, and the key from which the seeds of its completions are derived."""


class Task(Part):
    def __init__(self, config: LanguageConfig) -> None:
        """Build it before the policy, so that bad data or rewards show before the model has to load."""
        self._config = config
        device = choose_device(config.device)
        ranks.require_own_gpu(device)
        self.prompts = PromptSet(config.data, config.seed, task_format(config))
        self._rewards = []
        for label, entry in zip(config.reward_labels(), config.rewards, strict=True):
            model = RewardModel(entry.model, device, entry.kwargs) if entry.model else None
            self._rewards.append(Reward(label, entry, self.prompts.column_names(), model))
        self.tools = Tools(config.tools)
        caller = Caller(config.max_concurrent_calls, config.call_timeout_seconds)
        environment = Environment(config.environment, caller) if config.environment.name else None
        self.chat = load_chat(config)
        tokenize_prompts(config, self.prompts, self.chat, self.tools)
        self._player = Player(
            self.chat, self.tools, caller, config.max_turns, environment, self.prompts.opened
        )
        settings = config.generation
        self._server = ranks.on_each(lambda: Server(settings)) if settings.backend == "vllm" else None
        if not self._server and (unused := settings.changed_keys(*type(settings).model_fields)):
            log.warning(f"generation.{unused[0]} is not used, since generation.backend is local.")
        self._remote: Generator | None = None
        self._current: Generator | None = None
        self.sync_metrics: Metrics = {}
        """Of the last time that the generator took new weights."""

    @contextmanager
    def generating(self, policy: "LanguagePolicy") -> Iterator[Generator]:
        """The weights do not change within this, so they are sent or gathered only once."""
        if self._current:
            yield self._current
            return
        if self._server and not self._remote:
            prompt = self.prompts.training[0].tokens or self.chat.prompt(
                [{"role": "user", "content": "Hello."}]
            )
            ends = self.chat.end_tokens
            self._remote = VllmGenerator(
                self._server,
                policy.language_model,
                self._config,
                ends,
                prompt,
                is_trained=policy._history.has_trained,
            )
        generator = self._remote or policy.generator
        with generator.with_current_weights() as self.sync_metrics:
            self._current = generator
            try:
                yield generator
            finally:
                self._current = None

    def attempt(
        self,
        policy: "LanguagePolicy",
        jobs: Sequence[Job],
        size: int,
        temperature: float,
        state: SimpleNamespace,
    ) -> list[Group]:
        """`size` scored completions for each job. `state` is what rewards get as `trainer_state`."""

        def work(own: Sequence[Job]) -> list[Group]:
            starts = [
                Start(prompt, derive_seed(*key, row), derive_seed(*key, "game"))
                for prompt, key in own
                for row in range(size)
            ]
            batch = self._player.play(generator, starts, state.max_new_tokens, temperature)
            groups = [batch[first : first + size] for first in range(0, len(batch), size)]
            score_groups(self._rewards, groups, state)
            return groups

        with self.generating(policy) as generator:
            groups = ranks.share(work, jobs)
        if self._config.environment.name:
            _warn_of_paid_stalling(groups)
        return groups

    def trainer_state(self, config: LanguageConfig, step: int, position: int) -> SimpleNamespace:
        """`position` is how many prompts training has taken."""
        return SimpleNamespace(
            global_step=step,
            max_steps=config.stop.steps,
            epoch=position / len(self.prompts.training),
            max_new_tokens=staged(config.max_new_tokens, step),
        )

    def close(self) -> None:
        if self._remote:
            self._remote.close()


def check_warm_start(config: LanguageConfig) -> None:
    first = config.warm_start_config()
    assert isinstance(first, LanguageConfig)
    demonstrations = Task(first).prompts
    require_one_form(demonstrations, Task(config).prompts)
    length = median(len(own.demonstration.tokens) for own in demonstrations.training if own.demonstration)
    if length > config.longest_completion():
        log.warning(
            f"A typical demonstration takes {length:,.0f} tokens, so completions like it will be cut off. "
            f"Raise max_new_tokens from {config.longest_completion():,}."
        )


def _warn_of_paid_stalling(groups: Sequence[Group]) -> None:
    """Truncated games can outscore finished ones where each move has a negative reward."""
    for group in groups:
        cut, whole = (
            [item.scores[ENVIRONMENT] or 0 for item in group if item.is_truncated == own]
            for own in (True, False)
        )
        if cut and whole and max(whole) < min(max(cut), 0):
            warn_once(
                "A game that was cut off scored above all that finished, which teaches the model to stall. "
                "Pay for finishing, or raise max_new_tokens and max_turns."
            )


def load_chat(config: LanguageConfig) -> Chat:
    tokenizer = loading.tokenizer_for(config.model)
    if config.model.tokenizer:
        size = loading.load_config(config.model.name).get_text_config().vocab_size
        if len(tokenizer) > size:
            raise InputError(
                f"model.tokenizer has {len(tokenizer):,} tokens, and the model only {size:,}. "
                "Call resize_token_embeddings on the model first."
            )
    end_tokens = loading.load_end_tokens(config.model.name, tokenizer)
    chat = Chat(tokenizer, config.data.chat_template_kwargs, end_tokens)
    if config.has_many_turns():
        if not tokenizer.chat_template:
            raise InputError("tools and an environment need a model that has a chat template.")
        chat.reply([{"role": "tool" if config.tools else "user", "name": "tool", "content": "reply"}])
    return chat


def prompt_limit(config: LanguageConfig) -> tuple[int, int]:
    """The most tokens that a prompt may have, and the model's context."""
    context = loading.context_length(loading.load_config(config.model.name))
    sampled = config.longest_completion() if config.is_rewarded() else 0
    if (room := context - sampled) < 1:
        raise InputError(f"max_new_tokens must leave room for a prompt in {context:,} tokens of context.")
    return min(config.data.max_prompt_tokens or room, room), context


def tokenize_prompts(config: LanguageConfig, prompts: PromptSet, chat: Chat, tools: Tools) -> None:
    prompts.tokenize(chat, *prompt_limit(config), tools.schemas)
    if config.eval.episodes and not prompts.held_out:
        raise InputError("No prompt is held out. Set data.holdout or data.eval_path, or eval.episodes=0.")


def describe_prompts(config: LanguageConfig, prompts: PromptSet) -> None:
    kind = "Demonstrations" if isinstance(config.data, DemonstrationsConfig) else "Prompts"
    log.info(f"{kind}: {len(prompts.training):,} to train on, {len(prompts.held_out):,} held out")
    if (selected := len(prompts.for_selection(config.eval.episodes))) < config.eval.episodes:
        log.info(f"Evaluations during training use {selected} prompts: half of those that are held out")
