"""Proximal Policy Optimization (Schulman et al. 2017)."""

import math
import time
from collections.abc import Mapping
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy import ndarray
from torch import Tensor

from corral.algorithms.ppo import kernel
from corral.algorithms.ppo.config import PPOConfig
from corral.control.engines import (
    Engine,
    FusedEngine,
    TorchEngine,
    control_device,
    gradients_agree,
    thread_limit,
    why_not_fused,
)
from corral.control.envs import make_envs
from corral.control.evaluation import evaluate_policy
from corral.control.normalizers import RewardScaler
from corral.control.optimizer import FlatAdam
from corral.control.policy import ActorCriticPolicy
from corral.control.sampler import Rollout, Sampler
from corral.core.errors import InputError
from corral.core.log import log
from corral.core.protocols import Metrics, Outcomes, State
from corral.functional.losses import approximate_kl, clipped_surrogate_loss, value_loss
from corral.runtime.algorithm import Algorithm
from corral.runtime.seeds import derive_seed
from corral.runtime.updates import shuffled_minibatches, take_updates, total_loss

ADAM_EPSILON = 1e-5

Array = TypeVar("Array", ndarray, Tensor)


class Batch(NamedTuple, Generic[Array]):
    """A row for each transition. `log_probs` and `values` are those of the policy that acted."""

    observations: Array
    masks: Array
    actions: Array
    log_probs: Array
    values: Array
    advantages: Array
    returns: Array


class Prediction(NamedTuple):
    """What the network, as it is now, makes of each row."""

    log_probs: Tensor
    entropies: Tensor
    values: Tensor


class PPO(Algorithm):
    config_class = PPOConfig
    config: PPOConfig
    policy: ActorCriticPolicy

    def __init__(self, config: PPOConfig) -> None:
        super().__init__(config)
        device = control_device(config)
        envs = make_envs(config.env, config.env.num_envs, derive_seed(config.seed, "envs"))
        if envs.count != config.env.num_envs:
            log.info(
                f"The factory's vector env has a size of its own, {envs.count}, in place of env.num_envs"
            )
        if envs.mask_source:
            log.info(f"Obeying the action masks from the env's {envs.mask_source}")
        self.policy = ActorCriticPolicy(
            envs.observation_codec.space,
            envs.action_codec.space,
            config.model,
            normalize_observations=config.normalize_observations,
            mask_source=envs.mask_source,
            log_std=config.model.log_std,
        )
        self._optimizer = FlatAdam(self.policy.network.to(device), ADAM_EPSILON, config.max_grad_norm)
        self._sampler = Sampler(envs, self.policy, self.rng)
        self._reward_scaler = RewardScaler(envs.count, config.gamma)
        self._follow_schedules()
        self._torch = TorchEngine(self.policy.network, self._optimizer)
        self._engine = self._choose_engine()
        self._is_kernel_checked = False

    def loss(self, batch: Batch[Tensor], prediction: Prediction) -> Mapping[str, Tensor] | Tensor:
        """Named terms, whose means are summed and logged. Override this to change what PPO optimises."""
        config = self.config
        log_ratios = prediction.log_probs - batch.log_probs
        value_errors = value_loss(prediction.values, batch.values, batch.returns, config.value_clip)
        return {
            "policy": clipped_surrogate_loss(log_ratios, batch.advantages, self.clip, self.clip),
            "value": config.value_coef * value_errors,
            "entropy": -self.entropy_coef * prediction.entropies,
        }

    _kernel_loss = loss
    """The one loss that kernel.py stands for."""

    def step(self) -> Metrics:
        """Collect a batch and learn from it."""
        self._follow_schedules()
        with thread_limit(self.config, self.policy.network, self.config.minibatch_size):
            started = time.perf_counter()
            with self.collecting():
                rollout = self._sampler.collect(self._engine, self.config.rollout_steps)
            collected = time.perf_counter()
            batch = self._to_batch(rollout)
            learning = self._update(batch)
        self.steps += len(batch.returns)
        return {
            "steps": self.steps,
            "updates": self.updates,
            **self._sampler.episodes.metrics(),
            **learning,
            "lr": self.lr,
            "clip": self.clip,
            "entropy_coef": self.entropy_coef,
            "engine": self._engine.name,
            "rollout_seconds": collected - started,
            "update_seconds": time.perf_counter() - collected,
        }

    def _follow_schedules(self) -> None:
        self.lr = self.config.scheduled(self.config.lr, self.steps)
        self.clip = self.config.scheduled(self.config.clip, self.steps)
        self.entropy_coef = self.config.scheduled(self.config.entropy_coef, self.steps)

    def _to_batch(self, rollout: Rollout) -> Batch[ndarray]:
        config, rewards, valid = self.config, rollout.rewards, rollout.valid
        if config.normalize_rewards:
            rewards = self._reward_scaler.update_and_scale(rewards, rollout.ended, valid)
        advantages = self._engine.advantages(
            rewards.astype(np.float32),
            rollout.values,
            rollout.next_values,
            rollout.terminated,
            rollout.ended,
            gamma=config.gamma,
            gae_lambda=config.gae_lambda,
        )[valid]
        returns = advantages + rollout.values[valid]
        if config.normalize_advantages and len(advantages) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        acted = rollout.observations, rollout.masks, rollout.actions, rollout.log_probs, rollout.values
        observations, masks, actions, log_probs, values = (array[valid] for array in acted)
        return Batch(observations, masks, actions, log_probs, values, advantages, returns)

    def _update(self, batch: Batch[ndarray]) -> Metrics:
        if not self._optimizer.covers(self.policy.network):
            raise InputError(
                "The network has gained parameters that would not train. Define them in model.network."
            )
        if isinstance(self._engine, FusedEngine) and (reason := self._edit() or self._kernel_mismatch(batch)):
            log.warning(f"Engine: torch from here on ({reason})")
            self._engine = self._torch
        is_fused = isinstance(self._engine, FusedEngine)
        gradient = self._fused_gradient if is_fused else self._torch_gradient
        config, step = self.config, partial(self._engine.step, self.lr)
        minibatches = shuffled_minibatches(self.rng, len(batch.returns), config.minibatch_size, config.epochs)
        learning = take_updates(self, minibatches, partial(gradient, batch), step, config.target_kl)
        spread = batch.returns.var(dtype=np.float64)
        unexplained = (batch.returns - batch.values).var(dtype=np.float64)
        return {**learning, "explained_variance": float(1 - unexplained / spread) if spread > 0 else None}

    def _torch_gradient(self, batch: Batch[ndarray], rows: ndarray) -> dict[str, float]:
        minibatch = Batch(*(self._torch.tensor(array[rows]) for array in batch))
        network = self.policy.network
        distribution = network.distribution(minibatch.observations, minibatch.masks)
        log_probs = distribution.log_prob(minibatch.actions)
        prediction = Prediction(log_probs, distribution.entropy(), network.values(minibatch.observations))
        loss, means = total_loss(self.loss(minibatch, prediction), Tensor.mean)
        self._optimizer.clear_gradients()
        loss.backward()

        log_ratios = log_probs.detach() - minibatch.log_probs
        means |= {
            "kl": approximate_kl(log_ratios).mean(),
            "clip_fraction": (log_ratios.expm1().abs() > self.clip).float().mean(),
            "entropy": prediction.entropies.detach().mean(),
        }
        return {name: mean.item() for name, mean in means.items()}

    def _fused_gradient(self, batch: Batch[ndarray], rows: ndarray) -> dict[str, float]:
        assert isinstance(self._engine, FusedEngine)
        settings = self.clip, self.config.value_clip or math.inf, self.config.value_coef, self.entropy_coef
        values = kernel.gradient(self._engine.network, tuple(batch), rows, *settings)
        return dict(zip(kernel.METRICS, values, strict=True))

    def _choose_engine(self) -> Engine:
        if reason := why_not_fused(self.config, self._torch.device) or self._edit():
            log.info(f"Engine: torch on {self._torch.device} ({reason})")
            return self._torch
        log.info("Engine: fused")
        engine = FusedEngine(self.policy.network, self._optimizer)
        kernel.compile_for(engine.network)
        return engine

    def _edit(self) -> str | None:
        """A change to the algorithm that the fused engine would ignore."""
        if getattr(self.loss, "__func__", None) is not PPO._kernel_loss:
            return f"{type(self).__name__} overrides the loss"
        is_all_trained = all(parameter.requires_grad for parameter in self.policy.network.parameters())
        return None if is_all_trained else "some parameters are frozen"

    def _kernel_mismatch(self, batch: Batch[ndarray]) -> str | None:
        """Once, compute a minibatch's gradient in both engines, to catch an edit to the loss's source."""
        if self._is_kernel_checked:
            return None
        self._is_kernel_checked = True
        rows = np.arange(min(len(batch.returns), self.config.minibatch_size))
        # At first every ratio is 1 and no value has moved. Jitter brings the clipped branches into play.
        jitter = np.random.default_rng(0).standard_normal((2, len(batch.returns)), np.float32) / 2
        probe = batch._replace(log_probs=batch.log_probs + jitter[0], values=batch.values + jitter[1])
        self._torch_gradient(probe, rows)
        reference = self._optimizer.gradients.clone()
        self._fused_gradient(probe, rows)
        agree = gradients_agree(self.policy.network, reference, self._optimizer.gradients)
        return None if agree else "the fused kernel's gradient is not that of the loss"

    def evaluate(self, episodes: int, seed: int) -> Outcomes:
        with thread_limit(self.config, self.policy.network, episodes):
            return evaluate_policy(self.policy, self.config, episodes, seed)

    def state_dict(self) -> State:
        return {
            **super().state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "reward_scaler": self._reward_scaler.state_dict(),
            "sampler": self._sampler.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self._sampler.envs.reset(derive_seed(self.config.seed, "envs", state["steps"]))
        super().load_state_dict(state)
        self._optimizer.load_state_dict(state["optimizer"])
        self._reward_scaler.load_state_dict(state["reward_scaler"])
        self._sampler.load_state_dict(state["sampler"])

    def close(self) -> None:
        self._sampler.envs.close()
