"""What DQN, SAC and MADDPG share: act, store, and learn from what was stored."""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from corral.control.algorithm import Control
from corral.control.collect.episodes import EpisodeStatistics
from corral.control.config import OffPolicyConfig
from corral.control.envs import EnvBatch, Envs, Step
from corral.control.envs.remote import RemoteEnvs
from corral.control.learn.engine import EngineChoice, kernel_mismatch, thread_count
from corral.control.replay import Frames, Replay, Transitions
from corral.control.trainee import Trainee
from corral.core.errors import InputError
from corral.core.log import log
from corral.core.protocols import Metrics, State
from corral.runtime.hardware import limit_threads
from corral.runtime.seeds import derive_seed
from corral.runtime.updates import check_finite, total_loss

_MOST_UNSEEN_BYTES = 2**24

Gradient = tuple[dict[str, float], ndarray]
"""What computing one gives back: metrics, and each transition's error."""


class OffPolicy(Control):
    """`step` alternates between two of an algorithm's jobs, after its `_build`:

    act:    `_explore`, then the envs step and the buffer stores
    learn:  `_torch_gradient` (through `loss`) or `_fused_gradient`, then `_apply`
    """

    config: OffPolicyConfig
    _is_probing = False
    """Whether a gradient is computed only to compile or check the kernel, and so should have every term."""
    _trainees: dict[str, Trainee[Any]]
    _action_width: int

    def __init__(self, config: OffPolicyConfig) -> None:
        super().__init__(config)
        seed, has_workers = derive_seed(config.seed, "envs"), config.workers.count > 0
        self._episodes = EpisodeStatistics()
        with ExitStack() as unless_ready:
            # With workers, the envs here only show their spaces.
            local = self._maker()(config.env, count := 1 if has_workers else config.env.num_envs, seed)
            self._envs: EnvBatch = local
            unless_ready.callback(lambda: self._envs.close())
            if isinstance(local, Envs):
                local.describe(count)
            self._build(local)
            if has_workers:
                self._envs = RemoteEnvs(self._maker(), config, seed)
                local.close()
            shapes = self._envs.count, local.no_step(), self._action_width, self._frames(local)
            self._replay = Replay(config.replay, config.gamma, *shapes)
            unless_ready.pop_all()
        self._networks = nn.ModuleList(trainee.network for trainee in self._trainees.values())
        self._owed_updates, self._starts_at_random = 0.0, config.init_from is None
        if config.stop.steps and config.warmup_steps >= config.stop.steps:
            log.warning("The run will stop before warmup_steps are over, and so will learn nothing.")
        self._unseen: list[tuple[ndarray, ndarray, ndarray]] = []
        """Observations, masks and validity that the normalisers have yet to take in."""
        self._follow_schedules()

    @abstractmethod
    def _build(self, envs: Any) -> None:
        """Set `policy`, `_trainees` and `_action_width`, and call `_choose_engine`."""

    @abstractmethod
    def _explore(self, observations: ndarray, masks: ndarray, is_warm_up: bool) -> tuple[ndarray, Any]:
        """Actions as the buffer stores them, and as the envs take them."""

    @abstractmethod
    def _torch_gradient(self, arrays: Transitions[ndarray]) -> Gradient:
        """Leave the loss's gradient in the parameters."""

    @abstractmethod
    def _fused_gradient(self, batch: Transitions[ndarray]) -> Gradient:
        """The same, through the algorithm's kernel."""

    @abstractmethod
    def _prepare_kernels(self) -> None:
        """Find where the layers lie."""

    @abstractmethod
    def _apply(self) -> float:
        """Step the optimisers and move the targets. Gives the gradient's norm."""

    def step(self) -> Metrics:
        """Act and learn in turns, for `report_steps` steps."""
        config, seen = self.config, defaultdict(list)
        end, acting, started = config.next_report(self.steps, config.report_steps), 0.0, time.perf_counter()
        for trainee in self._trainees.values():
            trainee.optimizer.check_covers(trainee.network)
        self._choice.review()
        with limit_threads(thread_count(config, self._networks, config.minibatch_size)):
            while self.steps < end:
                self._follow_schedules()
                acting -= time.perf_counter()
                with self.collecting():
                    for _ in range(config.rollout_steps):
                        self._interact()
                acting += time.perf_counter()
                while self._owed_updates >= 1:
                    self._owed_updates -= 1
                    for name, value in self._learn().items():
                        seen[name].append(value)
            self._update_normalizers()
        return {
            "steps": self.steps,
            "updates": self.updates,
            **self._episodes.metrics(),
            **{name: fmean(values) for name, values in seen.items()},
            **self._settings(),
            "replay_transitions": len(self._replay),
            "engine": self._choice.name,
            "rollout_seconds": acting,
            "update_seconds": time.perf_counter() - started - acting,
            **(self._envs.workers.metrics() if isinstance(self._envs, RemoteEnvs) else {}),
        }

    def _interact(self) -> None:
        config, observations, masks = self.config, self._envs.observations, self._envs.masks
        is_warm_up = self.steps < config.warmup_steps and self._starts_at_random
        stored, actions = self._explore(observations, masks, is_warm_up)
        step = self._envs.step(actions)
        self._episodes.add(step.episodes)
        if config.clip_rewards:
            step = step._replace(rewards=step.rewards.clip(-1, 1))
        self._replay.add(observations, masks, stored, step, self._is_last(step))
        if config.normalize_observations:
            self._unseen.append((observations, masks, step.valid))
            if len(self._unseen) * observations.nbytes > _MOST_UNSEEN_BYTES:
                self._update_normalizers()
        self.steps += (count := int(np.count_nonzero(step.valid)))
        self._owed_updates += min(max(self.steps - config.warmup_steps, 0), count) * config.updates_per_step

    def _learn(self) -> dict[str, float]:
        config = self.config
        if not self.updates:
            self._update_normalizers()
            for trainee in self._trainees.values():
                trainee.move_target(1)  # The policy may have come from another run.
        beta = config.scheduled(config.replay.beta, self.steps)
        rows, batch = self._replay.sample(self.rng, config.minibatch_size, beta)
        metrics, errors = self._gradient(batch)
        check_finite(metrics["loss"], "loss", self, metrics)
        metrics["grad_norm"] = self._apply()
        check_finite(metrics["grad_norm"], "loss's gradient", self, metrics)
        self.updates += 1
        self._replay.prioritize(rows, errors)
        return metrics

    def _gradient(self, batch: Transitions[ndarray]) -> Gradient:
        batch = self._prepared(batch)
        self._choice.check_once(lambda: self._kernel_mismatch(batch))
        return self._fused_gradient(batch) if self._choice.is_fused else self._torch_gradient(batch)

    def _backward(self, terms: Mapping[str, Tensor] | Tensor, **diagnostics: Tensor) -> dict[str, float]:
        loss, means = total_loss(terms, Tensor.mean)
        for trainee in self._trainees.values():
            trainee.optimizer.clear_gradients()
        loss.backward()
        means |= {name: values.detach().mean() for name, values in diagnostics.items()}
        return {name: mean.item() for name, mean in means.items()}

    @cached_property
    def _device(self) -> torch.device:
        return next(self.policy.network.parameters()).device

    def _tensor(self, array: ndarray) -> Tensor:
        return torch.as_tensor(array, device=self._device)

    def _tensors(self, batch: Transitions[ndarray]) -> Transitions[Tensor]:
        inputs = self.policy.reader.inputs
        return Transitions._make(
            (inputs if "observations" in name else self._tensor)(array)
            for name, array in batch._asdict().items()
        )

    def _update_normalizers(self) -> None:
        if self._unseen:
            self._learn_statistics(*map(np.concatenate, zip(*self._unseen, strict=True)))
            self._unseen = []

    # The fused engine

    def _choose_engine(self, envs: EnvBatch, *others: nn.Module) -> None:
        """`others` are the networks that the kernel trains beside the policy's."""
        self._choice = EngineChoice(self, nn.ModuleList([self.policy.network, *others]))
        if not self._choice.is_fused:
            return
        self._prepare_kernels()
        self._follow_schedules()
        # Calls on no rows, so that compiling is not counted as training time.
        observations, masks, weights = envs.observations[:0], envs.masks[:0], np.zeros(0, np.float32)
        actions, rewards = (
            weights.reshape(0, self._action_width),
            envs.no_step().rewards[:0].astype(np.float32),
        )
        self._explore(observations, masks, is_warm_up=False)
        self._probe(
            self._fused_gradient,
            Transitions(observations, masks, actions, rewards, rewards, observations, masks, weights),
        )

    def _kernel_mismatch(self, batch: Transitions[ndarray]) -> str | None:
        """Jitter brings in uneven weights and large errors."""
        rng = np.random.default_rng(0)
        rewards, weights = (rng.random(own.shape, np.float32) for own in (batch.rewards, batch.weights))
        probe = batch._replace(rewards=4 * rewards - 2, weights=weights)
        reference, fused = (
            partial(self._probe, way, probe) for way in (self._torch_gradient, self._fused_gradient)
        )
        found = (
            kernel_mismatch(own.optimizer, own.network, reference, fused) for own in self._trainees.values()
        )
        return next(filter(None, found), None)

    def _probe(
        self, gradient: Callable[[Transitions[ndarray]], Gradient], batch: Transitions[ndarray]
    ) -> None:
        """Leaves the random stream where it was, so that each probe sees the same draws."""
        draws, self._is_probing = self.rng.bit_generator.state, True
        gradient(batch)
        self.rng.bit_generator.state, self._is_probing = draws, False

    # What an algorithm may add to, or a team must change

    def _frames(self, envs: EnvBatch) -> Frames | None:
        stated = self.config.replay.frame_stack
        frames = (
            Frames.of(envs.observation_codec, stated or envs.frame_stack) if isinstance(envs, Envs) else None
        )
        if stated and stated > 1 and not frames:
            raise InputError(
                f"replay.frame_stack={stated} needs one agent, with a uint8 stack of that many frames."
            )
        return frames

    def _prepared(self, batch: Transitions[ndarray]) -> Transitions[ndarray]:
        normalize, masks = self.policy.reader.normalize, batch.next_masks
        return batch._replace(
            observations=normalize(batch.observations),
            next_observations=normalize(batch.next_observations),
            # A final state may allow nothing, and still count after a time limit.
            next_masks=masks | ~masks.any(axis=1, keepdims=True) if masks.size else masks,
        )

    def _is_last(self, step: Step) -> ndarray:
        return step.ended

    def _learn_statistics(self, observations: ndarray, masks: ndarray, valid: ndarray) -> None:
        self.policy.reader.learn_from(observations, valid)

    def _follow_schedules(self) -> None:
        self.lr = self.config.scheduled(self.config.lr, self.steps)

    def _settings(self) -> Metrics:
        return {"lr": self.lr}

    # The lifecycle

    def state_dict(self) -> State:
        self._update_normalizers()
        return {
            **super().state_dict(),
            "trainees": {name: trainee.state_dict() for name, trainee in self._trainees.items()},
            "replay": self._replay.state_dict(),
            "episodes": self._episodes.state_dict(),
            "owed_updates": self._owed_updates,
            "starts_at_random": self._starts_at_random,
            "env": self.config.env.identity(),
        }

    def load_state_dict(self, state: State) -> None:
        self._envs.reset(derive_seed(self.config.seed, "envs", state["steps"]))
        super().load_state_dict(state)
        for name, trainee in self._trainees.items():
            trainee.load_state_dict(state["trainees"][name])
        self._replay.load_state_dict(state["replay"])
        self._episodes.load_state_dict(state["episodes"])
        self._owed_updates, self._unseen = state["owed_updates"], []
        self._starts_at_random = state["starts_at_random"]
        if state["env"] != self.config.env.identity():
            log.warning(
                "The env has changed, and the replay buffer still holds the old one's transitions. "
                "To go on without them, train a new run with init_from."
            )

    def close(self) -> None:
        self._envs.close()
