"""What GRPO and PPO for language models have in common: everything but their advantages and their loss."""

import copy
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from corral.core.errors import InputError
from corral.core.log import log
from corral.core.protocols import Metrics, Outcomes, State
from corral.core.schedule import Schedule, staged
from corral.functional.losses import approximate_kl
from corral.language.config import LanguageConfig, RewardConfig
from corral.language.data.prompt_set import Group, PromptSet, prompt_format
from corral.language.model import loading
from corral.language.model.causal import LanguageModel
from corral.language.model.rows import Batch, Prediction, Row, padded
from corral.language.policy import LanguagePolicy, build_model, context_length
from corral.language.rewards.judge import Reward
from corral.language.rewards.reward_model import RewardModel
from corral.language.sampler import Sampler
from corral.runtime import ranks
from corral.runtime.algorithm import Algorithm
from corral.runtime.hardware import choose_device, limit_threads
from corral.runtime.updates import shuffled_minibatches, take_updates, total_loss


class LanguageAlgorithm(Algorithm):
    """Every rank holds the whole batch and the same weights, and computes a share of each pass."""

    is_data_parallel: ClassVar[bool] = True
    config: LanguageConfig
    policy: LanguagePolicy

    def __init__(self, config: LanguageConfig) -> None:
        super().__init__(config)
        self._device = choose_device(config.device)
        # What can be wrong with the data and the rewards shows before the model takes its time to load.
        prompts = PromptSet(config.data, config.seed)
        rewards = list(
            map(partial(self._reward, prompts.column_names()), config.reward_labels(), config.rewards)
        )
        tokenizer = loading.load_tokenizer(config.model.name)
        self._fit_prompts(prompts, tokenizer)
        self._model = build_model(config.model, self._device)
        if not self._model.shares_prompts:
            log.info(
                f"{type(self._model.inner).__name__} cannot share a prompt between rows, so it runs slower"
            )
        self.policy = LanguagePolicy(
            self._model,
            tokenizer,
            config.model,
            prompt_format(config.data),
            max_new_tokens=config.longest_completion(),
            temperature=config.temperature,
            generation_tokens=config.generation_tokens,
        )
        self._sampler = Sampler(config, self.policy, prompts, rewards)
        self._position = 0
        """Prompts taken so far."""
        self._optimizer = torch.optim.AdamW(
            trainable(self._model.module), weight_decay=config.weight_decay, fused=True
        )
        self._reference = self._load_reference()
        is_whole = (config.minibatch_prompts or config.prompts_per_step) >= config.prompts_per_step
        if config.epochs == 1 and is_whole and (keys := config.keys_for_later_updates()):
            log.warning(
                "With one update a batch, every probability ratio is 1, so nothing comes of "
                f"{', '.join(keys)}. Set minibatch_prompts or epochs."
            )
        self._follow_schedules()

    def _reward(self, columns: list[str], label: str, entry: RewardConfig) -> Reward:
        model = RewardModel(entry.model, self._device, **entry.kwargs) if entry.model else None
        return Reward(label, entry, columns, model)

    def _fit_prompts(self, prompts: PromptSet, tokenizer: Any) -> None:
        config = self.config
        context = context_length(loading.load_config(config.model.name))
        if (room := context - config.longest_completion()) < 1:
            raise InputError(f"max_new_tokens must leave room for a prompt in {context:,} tokens of context.")
        prompts.tokenize(tokenizer, min(config.data.max_prompt_tokens or room, room))
        if config.eval.episodes and not prompts.held_out:
            raise InputError("No prompt is held out. Set data.holdout or data.eval_path, or eval.episodes=0.")
        if (selected := len(prompts.for_selection(config.eval.episodes))) < config.eval.episodes:
            log.info(f"Evaluations during training use {selected} prompts: half of those that are held out")

    @abstractmethod
    def loss(self, batch: Batch, prediction: Prediction) -> Mapping[str, Tensor] | Tensor:
        """Named terms, each [rows, tokens], averaged by `batch.token_weights`, summed and logged."""

    @abstractmethod
    def _learn(self, groups: list[Group]) -> Metrics:
        """Turn judged completions into rows with advantages, and `_update` on them."""

    @abstractmethod
    def _is_clipped(self, batch: Batch, prediction: Prediction) -> Tensor:
        """Where a probability ratio lies outside its bounds, for the metrics."""

    def _collect(self) -> tuple[list[Group], list[Group]]:
        """All the groups that this step sampled, and those of them to learn from."""
        groups = self._sampler.training_groups(self._position, self.steps)
        return groups, groups

    def _predict(self, rows: Sequence[Row]) -> Prediction:
        log_probs = padded(self._model.read(rows, self.config.temperature).log_probs, rows)
        return Prediction(log_probs, torch.zeros_like(log_probs))

    def step(self) -> Metrics:
        """Generate a batch and learn from it."""
        self._follow_schedules()
        with limit_threads(self.config.threads):
            started = time.perf_counter()
            with self.collecting():
                sampled, kept = self._collect()
            collected = time.perf_counter()
            learning = self._learn(kept)
        self._position += len(sampled)
        self.steps += 1
        return {
            "steps": self.steps,
            "updates": self.updates,
            **self._sampler.metrics(sampled),
            **learning,
            "data_passes": self._position / len(self._sampler.prompts.training),
            **self._scheduled(),
            "rollout_seconds": collected - started,
            "update_seconds": time.perf_counter() - collected,
        }

    def _follow_schedules(self) -> None:
        config = self.config
        self.lr = self._optimizer.param_groups[0]["lr"] = config.scheduled(config.lr, self.steps)
        self.kl_coef = config.scheduled(config.kl_coef, self.steps)
        self.max_new_tokens = staged(config.max_new_tokens, self.steps)

    def _scheduled(self) -> Metrics:
        sizes = {
            "max_new_tokens": self.max_new_tokens,
            "group_size": staged(self.config.group_size, self.steps - 1),
        }
        return {"lr": self.lr, "kl_coef": self.kl_coef, **sizes}

    def _minibatches(self, groups: Sequence[list[Row]]) -> list[list[Row]]:
        """The rows of each update of every epoch. A group is never split between updates."""
        limit = self.config.minibatch_prompts or self.config.prompts_per_step
        parts = shuffled_minibatches(self.rng, len(groups), limit, self.config.epochs)
        return [[row for index in sorted(part) for row in groups[index]] for part in parts]

    def _update(self, minibatches: Iterator[list[Row]], target_kl: float | None = None) -> Metrics:
        metrics = take_updates(self, minibatches, self._gradient, self._apply_gradient, target_kl)
        self._optimizer.zero_grad()  # Generation can use the memory.
        return metrics

    def _gradient(self, rows: Sequence[Row]) -> dict[str, float]:
        """Leave the gradient of the rows' weighted loss in the parameters. No split can change a sum."""
        self._optimizer.zero_grad()
        sums: dict[str, float] = defaultdict(float, loss=0.0, kl=0.0, clip_fraction=0.0)
        total_tokens = sum(len(row.tokens) for row in rows)
        for own in ranks.gather(lambda: self._backward(ranks.own_share(rows), total_tokens)):
            for name, value in own.items():
                sums[name] += value
        parameters = self._parameters()
        for parameter in parameters:
            if parameter.grad is None:  # No row here reached it. Adam must still see its gradient of 0.
                parameter.grad = torch.zeros_like(parameter)
        ranks.add_up(parameter.grad for parameter in parameters if parameter.grad is not None)
        return dict(sums)

    def _backward(self, rows: Sequence[Row], total_tokens: int) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        for micro_batch in self._model.micro_batches(rows, self.config.micro_batch_tokens):
            prediction = self._predict(micro_batch)
            batch = Batch.of(micro_batch, prediction)
            loss, metrics = total_loss(self.loss(batch, prediction), batch.average)
            loss.backward()
            log_ratios = prediction.log_probs.detach() - batch.log_probs
            metrics["kl"] = approximate_kl(log_ratios).sum() / total_tokens
            metrics["clip_fraction"] = (
                self._is_clipped(batch, prediction) & batch.token_mask
            ).sum() / total_tokens
            for name, value in metrics.items():
                sums[name] += value.item()
        return dict(sums)

    def _apply_gradient(self) -> float:
        parameters = self._parameters()
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        if norm.isfinite():
            if self.config.max_grad_norm and norm > self.config.max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(parameters, self.config.max_grad_norm, norm)
            self._optimizer.step()
        return norm.item()

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def _record_predictions(self, rows: Sequence[Row]) -> None:
        """Keep each row's log-probabilities and values, before any update moves them."""
        for row, (log_probs, values) in zip(rows, self._each_row(rows, self._predict), strict=True):
            row.log_probs, row.values = log_probs, values

    def _record_reference(self, rows: Sequence[Row]) -> None:
        def predict(micro_batch: Sequence[Row]) -> tuple[Tensor]:
            with nullcontext() if self._reference else self._model.module.disable_adapter():
                reading = (self._reference or self._model).read(micro_batch, self.config.temperature)
            return (padded(reading.log_probs, micro_batch),)

        for row, (log_probs,) in zip(rows, self._each_row(rows, predict), strict=True):
            row.reference_log_probs = log_probs

    @torch.no_grad()
    def _each_row(self, rows: Sequence[Row], predict: Callable[[Sequence[Row]], Any]) -> list[list[Tensor]]:
        def work(own: Sequence[Row]) -> list[list[Tensor]]:
            return [
                [values[: len(row.tokens)].to("cpu", copy=True) for values in predicted]
                for micro_batch in self._model.micro_batches(own, self.config.micro_batch_tokens)
                for row, *predicted in zip(micro_batch, *predict(micro_batch), strict=True)
            ]

        return ranks.share(work, rows)

    def _load_reference(self) -> LanguageModel | None:
        """None when there is no KL, or when switching LoRA off gives the reference."""
        config = self.config
        if config.model.lora.rank or not (isinstance(config.kl_coef, Schedule) or config.kl_coef):
            return None
        return LanguageModel(loading.load_model(config.model.name).to(self._device), bf16=config.model.bf16)

    def evaluate(self, episodes: int, seed: int) -> Outcomes:
        prompts = self._sampler.prompts
        if seed == self.selection_seed:
            chosen = prompts.for_selection(episodes)
        else:
            chosen = prompts.for_scoring(episodes, self.config.eval.episodes, seed)
        with limit_threads(self.config.threads):
            return self._sampler.evaluate(chosen, seed, self.steps, self._position)

    def state_dict(self) -> State:
        return {
            **super().state_dict(),
            "position": self._position,
            "optimizer": self._optimizer.state_dict()["state"],
        }

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._position = state["position"]
        # Only the moments are restored. The settings are the config's, which a resume may have changed.
        self._optimizer.load_state_dict(
            {**self._optimizer.state_dict(), "state": copy.deepcopy(state["optimizer"])}
        )


def trainable(module: torch.nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
