"""Generating and judging groups of completions, shared out over the ranks."""

from collections.abc import Sequence
from itertools import islice
from statistics import fmean
from types import SimpleNamespace

from corral.core.errors import CorralError, InputError
from corral.core.log import warn_once
from corral.core.protocols import Metrics, Outcomes
from corral.core.schedule import staged
from corral.functional.tokens import pass_at_k
from corral.language.config import LanguageConfig
from corral.language.data.prompt_set import Completion, Group, Prompt, PromptSet
from corral.language.model.generation import Request
from corral.language.policy import LanguagePolicy
from corral.language.rewards.judge import Reward, judge, mean_of
from corral.runtime import ranks
from corral.runtime.seeds import derive_seed


class Sampler:
    def __init__(
        self, config: LanguageConfig, policy: LanguagePolicy, prompts: PromptSet, rewards: Sequence[Reward]
    ) -> None:
        self._config, self._policy, self.prompts, self._rewards = config, policy, prompts, rewards

    def training_groups(self, position: int, step: int) -> list[Group]:
        """A batch, from `position` on in the stream of prompts."""
        config = self._config
        places = range(position, position + config.prompts_per_step)
        jobs = [(self.prompts.at(place), (config.seed, "train", place)) for place in places]
        return self._groups(jobs, staged(config.group_size, step), config.temperature, step, position)

    def evaluate(self, prompts: Sequence[Prompt], seed: int, step: int, position: int) -> Outcomes:
        """A value for each prompt that any reward had something to say about."""
        settings = self._config.eval
        if not prompts:
            raise InputError("No prompt is held out. Set data.holdout or data.eval_path.")
        temperature = self._config.temperature if settings.temperature is None else settings.temperature
        jobs = [(prompt, (seed, prompt.digest.hex())) for prompt in prompts]
        outcomes: dict[str, list[float]] = {}
        for group in self._groups(jobs, settings.samples, temperature, step, position):
            rewards = [item.reward for item in group if item.reward is not None]
            # Weights that add up to the bar may miss it by rounding.
            passed = sum(reward >= settings.pass_reward - 1e-9 for reward in rewards)
            passes = {
                f"pass@{k}": pass_at_k(len(rewards), passed, min(k, len(rewards)))
                for k in settings.pass_sizes()
            }
            for name, value in {**_means(group), **passes}.items():
                if rewards and value is not None:
                    outcomes.setdefault(name, []).append(value)
        if not outcomes:
            raise CorralError("Every reward was None for every held-out prompt, so there is no score.")
        return outcomes

    def metrics(self, groups: Sequence[Group]) -> Metrics:
        batch = [item for group in groups for item in group]
        unscored = fmean(item.reward is None for item in batch)
        if unscored:
            warn_once("Some completions got only None or NaN, and teach nothing. See unscored_fraction.")
        names = dict.fromkeys(name for item in batch for name in item.metrics)
        # The first completion of each group before any second one, so that samples show several prompts.
        shown = [item for column in zip(*groups, strict=True) for item in column][: self._config.log.samples]
        return {
            **{f"logged_{name}": mean_of([item.metrics.get(name) for item in batch]) for name in names},
            **_means(batch),
            "unscored_fraction": unscored,
            "overlong_prompts": self.prompts.overlong,
            "samples": [
                {**item.extras, "prompt": item.prompt.content, "completion": item.text, "reward": item.reward}
                for item in shown
            ],
        }

    def _groups(
        self, jobs: Sequence[tuple[Prompt, tuple]], size: int, temperature: float, step: int, position: int
    ) -> list[Group]:
        policy, limit = self._policy, staged(self._config.max_new_tokens, step)
        state = SimpleNamespace(
            global_step=step, max_steps=self._config.stop.steps, epoch=position / len(self.prompts.training)
        )

        def work(own: Sequence[tuple[Prompt, tuple]]) -> list[Group]:
            requests = [
                Request(prompt.tokens, derive_seed(*key, row)) for prompt, key in own for row in range(size)
            ]
            generated = iter(policy.generator.generate(requests, limit, temperature))
            groups = [
                [
                    Completion(prompt, tokens, policy.decode(tokens), tokens[-1] not in policy.end_tokens)
                    for tokens in islice(generated, size)
                ]
                for prompt, _ in own
            ]
            judge(self._rewards, groups, state)
            return groups

        return ranks.share(work, jobs)


def _means(batch: Sequence[Completion]) -> dict[str, float | None]:
    return {
        "reward": mean_of([item.reward for item in batch]),
        **{f"reward_{label}": mean_of([item.scores[label] for item in batch]) for label in batch[0].scores},
        "completion_length": fmean(len(item.tokens) for item in batch),
        "truncated_fraction": fmean(item.is_truncated for item in batch),
    }
