"""Generating and judging groups of completions, shared out over the ranks."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from corral.core import references
from corral.core.errors import CorralError, InputError
from corral.core.log import log, warn_once
from corral.core.protocols import Metrics, Outcomes, State
from corral.core.schedule import staged
from corral.functional.tokens import pass_at_k
from corral.language.config import DataConfig, LanguageConfig, LanguageEvalConfig
from corral.language.data.prompt_set import Completion, Group, Prompt, PromptSet, prompt_format
from corral.language.data.prompts import Tokens
from corral.language.history import PromptHistory
from corral.language.model import loading
from corral.language.model.generation import Request
from corral.language.policy import context_length
from corral.language.rewards.judge import Reward, mean_of, score_groups
from corral.language.rewards.reward_model import RewardModel
from corral.runtime import ranks
from corral.runtime.hardware import choose_device, limit_threads
from corral.runtime.parts import AlgorithmPart
from corral.runtime.seeds import derive_seed


class GroupCollector(AlgorithmPart):
    """Samples a group of completions for each prompt and scores them, in training and in evaluation."""

    def __init__(self, algorithm: Any) -> None:
        """Build it before the policy, so that bad data or rewards show before the model has to load."""
        super().__init__(weakref.proxy(algorithm))  # A cycle would keep a finished run's model in memory.
        config: LanguageConfig = self.config
        device = choose_device(config.device)
        ranks.require_own_gpu(device)
        self.prompts = PromptSet(config.data, config.seed)
        self._rewards = []
        for label, entry in zip(config.reward_labels(), config.rewards, strict=True):
            model = RewardModel(entry.model, device, entry.kwargs) if entry.model else None
            self._rewards.append(Reward(label, entry, self.prompts.column_names(), model))
        self.tokenizer = loading.load_tokenizer(config.model.name)
        tokenize_prompts(config, self.prompts, self.tokenizer)
        self._format = prompt_format(config.data)
        self.position = 0
        """How many prompts earlier steps have taken."""

    @property
    def _history(self) -> PromptHistory:
        return self._algorithm.policy._history

    def collect(self, skip: int = 0) -> list[Group]:
        """A batch, from the prompts after those of earlier steps and `skip` more."""
        config, start = self.config, self.position + skip
        places = range(start, start + config.prompts_per_step)
        jobs = [(self.prompts.at(place), (config.seed, "train", place)) for place in places]
        size = staged(config.group_size, self._algorithm.steps)
        with self._clock, self._algorithm.collecting():
            return self._groups(jobs, size, config.temperature, start)

    def finish_step(self, groups: Sequence[Group]) -> Metrics:
        """Move past the prompts of all the `groups` that this step sampled, and describe them."""
        self.position += len(groups)
        self._history.add_trained([group[0].prompt for group in groups], self._format)
        batch = [item for group in groups for item in group]
        unscored = fmean(item.reward is None for item in batch)
        if unscored:
            warn_once("Some completions got only None or NaN, and teach nothing. See unscored_fraction.")
        names = dict.fromkeys(name for item in batch for name in item.metrics)
        # The first completion of each group before any second one, so that samples show several prompts.
        shown = [item for column in zip(*groups, strict=True) for item in column][: self.config.log.samples]
        return {
            **{f"logged_{name}": mean_of([item.metrics.get(name) for item in batch]) for name in names},
            **_means(batch),
            "unscored_fraction": unscored,
            "overlong_prompts": self.prompts.overlong,
            "samples": [
                {**item.extras, "prompt": item.prompt.content, "completion": item.text, "reward": item.reward}
                for item in shown
            ],
            "data_passes": self.position / len(self.prompts.training),
            "max_new_tokens": staged(self.config.max_new_tokens, self._algorithm.steps),
            "group_size": len(groups[0]),
            "rollout_seconds": self._clock.lap(),
        }

    def evaluate(self, episodes: int, seed: int) -> Outcomes:
        """A value for each held-out prompt that got a reward."""
        settings = self.config.eval
        if not self.prompts.held_out:
            raise InputError("No prompt is held out. Set data.holdout or data.eval_path.")
        if seed == self._algorithm.selection_seed:
            prompts = self.prompts.for_selection(episodes)
            self._history.add_selecting(prompts, self._format)
        else:
            prompts = self._history.for_scoring(self.prompts.held_out, self._format, episodes, seed)
        temperature = self.config.temperature if settings.temperature is None else settings.temperature
        jobs = [(prompt, (seed, prompt.digest.hex())) for prompt in prompts]
        outcomes: dict[str, list[float]] = {}
        with limit_threads(self.config.threads):
            groups = self._groups(jobs, settings.samples, temperature, self.position)
        for group in groups:
            if any(item.reward is not None for item in group):
                for name, value in {**_means(group), **_passes(group, settings)}.items():
                    if value is not None:
                        outcomes.setdefault(name, []).append(value)
        if settings.metric not in outcomes:
            raise CorralError(
                f"The reward was None for every held-out prompt, so there is no {settings.metric}."
            )
        unscored = [fmean(not _is_scored(item, group, settings) for item in group) for group in groups]
        if any(unscored):
            outcomes["unscored_fraction"] = unscored
            warn_once(
                "Some held-out completions got None or NaN (see unscored_fraction). They do not pass in "
                "pass@K, and a prompt that has no other completions is left out."
            )
        if settings.pass_metric is None and [entry.weight for entry in self.config.rewards] != [1]:
            names = " or ".join(f"reward_{reward.label}" for reward in self._rewards)
            warn_once(
                f"pass@K counts the completions whose weighted total reaches {settings.pass_reward:g}, right "
                f"or not. Set eval.pass_metric to the one that means right ({names}), or to reward."
            )
        return outcomes

    def recall_run(self, stored: Mapping[str, Any]) -> None:
        """Before a final score: learn from the run's own config, which overrides may differ from."""
        data = DataConfig(**stored["data"])
        if not self._history.is_whole:
            self._history.add_selecting(self._selected_under(stored, data), prompt_format(data))
        self._history.add_former_template(data.template)

    def _selected_under(self, stored: Mapping[str, Any], data: DataConfig) -> Sequence[Prompt]:
        """For a checkpoint that kept no history: the prompts that the run's config selects on."""
        episodes = stored["eval"]["episodes"]
        keys = "max_new_tokens", "data"
        config = self.config.replace(**{key: stored[key] for key in keys}, eval={"episodes": episodes})
        if not episodes or config == self.config.replace(eval={"episodes": episodes}):
            return self.prompts.for_selection(episodes)
        code = {source for source in (data.path, data.eval_path) if references.is_code(source)}
        if code <= {self.config.data.path, self.config.data.eval_path}:  # Overridden code stays unimported.
            with suppress(InputError):
                prompts = PromptSet(data, config.seed)
                tokenize_prompts(config, prompts, self.tokenizer)
                return prompts.for_selection(episodes)
        warn_once("The run's own prompts are not at hand, so any that may have chosen its best are left out.")
        return self.prompts.for_selection(episodes)

    def state_dict(self) -> State:
        return {"position": self.position}

    def load_state_dict(self, state: State) -> None:
        self.position = state["position"]

    def _groups(
        self, jobs: Sequence[tuple[Prompt, tuple]], size: int, temperature: float, position: int
    ) -> list[Group]:
        """Each job is a prompt, and the key from which the seeds of its completions are derived."""
        policy, step = self._algorithm.policy, self._algorithm.steps
        limit = staged(self.config.max_new_tokens, step)
        epoch = position / len(self.prompts.training)
        state = SimpleNamespace(global_step=step, max_steps=self.config.stop.steps, epoch=epoch)

        def completion(prompt: Prompt, tokens: Tokens) -> Completion:
            return Completion(prompt, tokens, policy.decode(tokens), tokens[-1] not in policy.end_tokens)

        def work(own: Sequence[tuple[Prompt, tuple]]) -> list[Group]:
            requests = [Request(p.tokens, derive_seed(*key, row)) for p, key in own for row in range(size)]
            generated = iter(policy.generator.generate(requests, limit, temperature))
            groups = [[completion(prompt, next(generated)) for _ in range(size)] for prompt, _ in own]
            score_groups(self._rewards, groups, state)
            return groups

        return ranks.share(work, jobs)


def prompt_limit(config: LanguageConfig) -> int:
    """The most tokens that a prompt may have."""
    context = context_length(loading.load_config(config.model.name))
    if (room := context - config.longest_completion()) < 1:
        raise InputError(f"max_new_tokens must leave room for a prompt in {context:,} tokens of context.")
    return min(config.data.max_prompt_tokens or room, room)


def tokenize_prompts(config: LanguageConfig, prompts: PromptSet, tokenizer: Any) -> None:
    prompts.tokenize(tokenizer, prompt_limit(config))
    if config.eval.episodes and not prompts.held_out:
        raise InputError("No prompt is held out. Set data.holdout or data.eval_path, or eval.episodes=0.")
    if (selected := len(prompts.for_selection(config.eval.episodes))) < config.eval.episodes:
        log.info(f"Evaluations during training use {selected} prompts: half of those that are held out")


def _passes(group: Group, settings: LanguageEvalConfig) -> dict[str, float]:
    """pass@K over all the completions, or nothing if the reward does not apply to this prompt."""
    if all(_deciding_score(item, settings) is None for item in group):
        return {}
    scores = [_deciding_score(item, settings) for item in group if _is_scored(item, group, settings)]
    # Weights that add up to the bar may miss it by rounding.
    passed = sum(score is not None and score >= settings.pass_reward - 1e-9 for score in scores)
    return {f"pass@{k}": pass_at_k(len(group), passed, k) for k in settings.pass_sizes()}


def _deciding_score(item: Completion, settings: LanguageEvalConfig) -> float | None:
    if settings.pass_metric is None or settings.pass_metric == "reward":
        return item.reward
    return item.scores[settings.pass_metric.removeprefix("reward_")]


def _is_scored(item: Completion, group: Group, settings: LanguageEvalConfig) -> bool:
    """A total in which the group's mean stands in for a missing score is not the completion's own."""
    if settings.pass_metric in (None, "reward"):
        missing = [label for label, score in item.scores.items() if score is None]
        if any(other.scores[label] is not None for other in group for label in missing):
            return False
    return _deciding_score(item, settings) is not None


def _means(batch: Sequence[Completion]) -> dict[str, float | None]:
    return {
        "reward": mean_of([item.reward for item in batch]),
        **{f"reward_{label}": mean_of([item.scores[label] for item in batch]) for label in batch[0].scores},
        "completion_length": fmean(len(item.tokens) for item in batch),
        "truncated_fraction": fmean(item.is_truncated for item in batch),
    }
