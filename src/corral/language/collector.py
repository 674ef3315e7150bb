"""Taking a run's prompts a batch at a time, with a group of scored completions for each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean, stdev
from typing import Any

from corral.core.log import warn_once
from corral.core.protocols import Metrics, State
from corral.core.schedule import staged
from corral.language import evaluation
from corral.language.data.prompt_set import Group, Prompt
from corral.language.rewards.judge import mean_of
from corral.language.task import Task, describe_prompts
from corral.runtime.parts import WeakAlgorithmPart

_STEPS_BEFORE_WARNING = 2


class PromptStream(WeakAlgorithmPart):
    """The training prompts in their endless, shuffled order."""

    def __init__(self, algorithm: Any, task: Task) -> None:
        super().__init__(algorithm)
        self._task, self.prompts = task, task.prompts
        self.position = 0
        """How many prompts earlier steps have taken."""
        describe_prompts(self.config, self.prompts)

    def next_batch(self, skip: int = 0) -> dict[int, Prompt]:
        """By their places, the prompts after those of earlier steps and `skip` more."""
        start = self.position + skip
        return {place: self.prompts.at(place) for place in range(start, start + self.config.prompts_per_step)}

    def move_past(self, prompts: Sequence[Prompt]) -> Metrics:
        self.position += len(prompts)
        self._algorithm.policy._history.add_trained(prompts, self.prompts.format)
        passes = self.position / len(self.prompts.training)
        return {"overlong_prompts": self.prompts.overlong, "data_passes": passes}

    def state_dict(self) -> State:
        return {"position": self.position}

    def load_state_dict(self, state: State) -> None:
        self.position = state["position"]


class GroupCollector(PromptStream):
    _steps_without_spread = 0
    """It equals the algorithm's steps only if there has been no spread since the run's very start."""

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Around all the batches of one step, which then share the cost of a sync."""
        with self._clock, self._algorithm.collecting(), self._task.generating(self._algorithm.policy):
            yield

    def collect(self, skip: int = 0) -> list[Group]:
        config, step = self.config, self._algorithm.steps
        jobs = [(prompt, (config.seed, "train", place)) for place, prompt in self.next_batch(skip).items()]
        state = self._task.trainer_state(config, step, self.position + skip)
        size = staged(config.group_size, step)
        return self._task.attempt(self._algorithm.policy, jobs, size, config.temperature, state)

    def finish_step(self, groups: Sequence[Group]) -> Metrics:
        """Move past the prompts of all the `groups` that this step sampled, and describe them."""
        batch = [item for group in groups for item in group]
        unscored = fmean(item.reward is None for item in batch)
        if unscored:
            warn_once("Some completions got only None or NaN, and teach nothing. See unscored_fraction.")
        spread = _spread(groups)
        self._steps_without_spread += spread["group_reward_std"] == 0
        if self._steps_without_spread == self._algorithm.steps + 1 == _STEPS_BEFORE_WARNING:
            warn_once(
                "So far, all completions of a prompt have had the same reward, which leaves little to learn "
                "from. If that lasts, check the reward against the samples in metrics.jsonl."
            )
        names = dict.fromkeys(name for item in batch for name in item.metrics)
        # The first completion of each group before any second one, so that samples show several prompts.
        shown = [item for column in zip(*groups, strict=True) for item in column][: self.config.log.samples]
        return {
            **{f"logged_{name}": mean_of([item.metrics.get(name) for item in batch]) for name in names},
            **evaluation.means(batch, self.config),
            **spread,
            "entropy": -fmean(log_prob for item in batch for log_prob in item.log_probs),
            "unscored_fraction": unscored,
            "samples": [
                {**evaluation.record_of(item, self.config), "advantage": item.advantage} for item in shown
            ],
            **self.move_past([group[0].prompt for group in groups]),
            "max_new_tokens": staged(self.config.max_new_tokens, self._algorithm.steps),
            "group_size": len(groups[0]),
            **self._task.sync_metrics,
            "rollout_seconds": self._clock.lap(),
        }


def _spread(groups: Sequence[Group]) -> Metrics:
    """Within groups, since only that teaches GRPO anything."""
    rewards = ([item.reward for item in group if item.reward is not None] for group in groups)
    spreads = [stdev(own) for own in rewards if len(own) > 1]
    return {
        "group_reward_std": mean_of(spreads),
        "equal_groups_fraction": mean_of([not own for own in spreads]),
    }
