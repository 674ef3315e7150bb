"""Judging a model on prompts that it is not trained on."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from corral.core import references
from corral.core.errors import CorralError, InputError
from corral.core.log import log, warn_once
from corral.core.protocols import Outcomes
from corral.functional.tokens import pass_at_k
from corral.language.config.base import LanguageConfig, LanguageEvalConfig
from corral.language.data.prompt_set import Completion, Group, Prompt, PromptSet, task_format
from corral.language.history import PromptHistory
from corral.language.policy import LanguagePolicy
from corral.language.rewards.judge import mean_of
from corral.language.task import Job, Task, load_chat, tokenize_prompts
from corral.runtime import ranks
from corral.runtime.hardware import limit_threads
from corral.runtime.parts import WeakAlgorithmPart
from corral.runtime.storage import files

COMPLETIONS_FORMAT = 1
_PROMPTS_AT_ONCE = 256


class PromptEvaluator(WeakAlgorithmPart):
    def __init__(self, algorithm: Any, task: Task) -> None:
        super().__init__(algorithm)
        self._task = task
        self.completions_file: Path | None = None

    @property
    def _history(self) -> PromptHistory:
        return self._algorithm.policy._history

    def evaluate(self, episodes: int, seed: int) -> Outcomes:
        return self.outcomes(self._choose(episodes, seed), seed)

    def _choose(self, episodes: int, seed: int) -> Sequence[Prompt]:
        prompts = self._task.prompts
        if not prompts.held_out:
            raise InputError("No prompt is held out. Set data.holdout or data.eval_path.")
        if seed != self._algorithm.selection_seed:
            return self._history.for_scoring(prompts.held_out, prompts.format, episodes, seed)
        self._history.add_selecting(chosen := prompts.for_selection(episodes), prompts.format)
        return chosen

    def outcomes(self, prompts: Sequence[Prompt], seed: int) -> Outcomes:
        algorithm = self._algorithm
        state = self._task.trainer_state(self.config, algorithm.steps, algorithm.collector.position)
        jobs = [(prompt, (seed, prompt.digest.hex())) for prompt in prompts]
        return judge(self.config, self._task, algorithm.policy, jobs, state, self.completions_file)

    def recall_run(self, stored: Mapping[str, Any]) -> None:
        """Mark the prompts that chose the best checkpoint, by the stored config, for a score to avoid."""
        data = type(self.config.data)(**stored["data"])
        # A warm start chose no checkpoint, yet must be scored on the same prompts as what followed it.
        is_warm_start = stored.get("warm_start", {}).get("path") and not self._history.has_selected
        if is_warm_start or not self._history.is_whole:
            own_format = task_format(self.config.model_copy(update={"data": data}))
            self._history.add_selecting(self._selected_under(stored), own_format)
        self._history.add_former_template(data.template)

    def _selected_under(self, stored: Mapping[str, Any]) -> Sequence[Prompt]:
        """For a checkpoint that kept no history: the prompts that the run's config selects on."""
        task, episodes = self._task, stored["eval"]["episodes"]
        keys = "max_new_tokens", "data"
        config = self.config.replace(**{key: stored[key] for key in keys}, eval={"episodes": episodes})
        if not episodes or config == self.config.replace(eval={"episodes": episodes}):
            return task.prompts.for_selection(episodes)
        code = {source for source in (config.data.path, config.data.eval_path) if references.is_code(source)}
        if code <= {self.config.data.path, self.config.data.eval_path}:  # Overridden code stays unimported.
            with suppress(InputError):
                prompts = PromptSet(config.data, config.seed, task_format(config))
                tokenize_prompts(config, prompts, load_chat(config), task.tools)
                return prompts.for_selection(episodes)
        warn_once("The run's own prompts are not at hand, so any that may have chosen its best are left out.")
        return task.prompts.for_selection(episodes)


def judge(
    config: LanguageConfig,
    task: Task,
    policy: LanguagePolicy,
    jobs: Sequence[Job],
    state: SimpleNamespace,
    completions_file: Path | None,
) -> Outcomes:
    """A value of each metric for each prompt that got a reward."""
    settings = config.eval
    temperature = config.temperature if settings.temperature is None else settings.temperature

    def groups() -> Iterator[Group]:
        for first in range(0, len(jobs), _PROMPTS_AT_ONCE):
            if first:
                log.info(f"Scored {first:,} of {len(jobs):,} prompts")
            own = task.attempt(
                policy, jobs[first : first + _PROMPTS_AT_ONCE], settings.samples, temperature, state
            )
            if completions_file:
                ranks.on_leader(partial(_append, completions_file, own, config))
            yield from own

    with limit_threads(config.threads), task.generating(policy):
        return _outcomes(groups(), config)


def means(batch: Sequence[Completion], config: LanguageConfig) -> dict[str, float | None]:
    values = {
        "reward": mean_of([item.reward for item in batch]),
        **{f"reward_{label}": mean_of([item.scores[label] for item in batch]) for label in batch[0].scores},
        "completion_length": fmean(len(item.tokens) for item in batch),
        "truncated_fraction": fmean(item.is_truncated for item in batch),
    }
    if config.has_many_turns():
        roles = [message["role"] for item in batch for message in item.messages]
        values["turns"] = roles.count("assistant") / len(batch)
        if config.tools:
            values["tool_calls"] = fmean(item.tool_calls for item in batch)
            values["tool_errors"] = fmean(item.tool_errors for item in batch)
    return values


def record_of(item: Completion, config: LanguageConfig) -> dict[str, Any]:
    """A completion as it is logged: its text or, with tools or a game, its messages."""
    return {
        **item.extras,
        "prompt": item.prompt.content,
        "completion": item.messages if config.has_many_turns() else item.text,
        "reward": item.reward,
        "rewards": item.scores,
    }


def _append(file: Path, groups: Sequence[Group], config: LanguageConfig) -> None:
    with files.writing(file), file.open("a", encoding="utf-8") as lines:
        for group in groups:
            for index, item in enumerate(group):
                about = {"format": COMPLETIONS_FORMAT, "row": item.prompt.place, "sample": index}
                size = {"tokens": len(item.tokens), "is_truncated": item.is_truncated}
                print(
                    json.dumps({**about, **record_of(item, config), **about, **size}, default=str), file=lines
                )


def _outcomes(groups: Iterable[Group], config: LanguageConfig) -> Outcomes:
    settings = config.eval
    outcomes: dict[str, list[float]] = {}
    unscored = []
    for group in groups:
        unscored.append(fmean(not _is_scored(item, group, settings) for item in group))
        if any(item.reward is not None for item in group):
            for name, value in {**means(group, config), **_passes(group, settings)}.items():
                if value is not None:
                    outcomes.setdefault(name, []).append(value)
    if settings.metric not in outcomes and settings.metric in config.sampled_metrics():
        raise CorralError(f"The reward was None for every held-out prompt, so there is no {settings.metric}.")
    if any(unscored):
        outcomes["unscored_fraction"] = unscored
        warn_once(
            "Some held-out completions got None or NaN (see unscored_fraction). They do not pass in "
            "pass@K, and a prompt that has no other completions is left out."
        )
    weights = [entry.weight for entry in config.rewards] + [1] * bool(config.environment.name)
    if settings.pass_metric is None and weights != [1]:
        names = " or ".join(config.reward_metrics()[1:])
        warn_once(
            f"pass@K counts the completions whose weighted total reaches {settings.pass_reward:g}, right "
            f"or not. Set eval.pass_metric to the one that means right ({names}), or to reward."
        )
    return outcomes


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
