"""What DQN, SAC and MADDPG share: act, store, and learn from what was stored."""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from corral.control.algorithm import Control
from corral.control.config import OffPolicyConfig
from corral.control.engines import thread_count
from corral.control.envs import EnvBatch, Envs, Step
from corral.control.envs.remote import RemoteEnvs
from corral.control.episodes import EpisodeStatistics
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
    config: OffPolicyConfig
    engine = "torch"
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
        """Set `policy`, `_trainees` and `_action_width`."""

    @abstractmethod
    def _explore(self, observations: ndarray, masks: ndarray, is_warm_up: bool) -> tuple[ndarray, Any]:
        """Actions as the buffer stores them, and as the envs take them."""

    @abstractmethod
    def _gradient(self, batch: Transitions[ndarray]) -> Gradient:
        """Leave the loss's gradient in the parameters."""

    @abstractmethod
    def _apply(self) -> float:
        """Step the optimisers and move the targets. Gives the gradient's norm."""

    def step(self) -> Metrics:
        """Act and learn in turns, for `report_steps` steps."""
        config, seen = self.config, defaultdict(list)
        end, acting, started = config.next_report(self.steps, config.report_steps), 0.0, time.perf_counter()
        self._review()
        with limit_threads(thread_count(config, self._networks, config.batch_size)):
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
            "engine": self.engine,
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
        rows, batch = self._replay.sample(self.rng, config.batch_size, beta)
        metrics, errors = self._gradient(batch)
        check_finite(metrics["loss"], "loss", self, metrics)
        metrics["grad_norm"] = self._apply()
        check_finite(metrics["grad_norm"], "loss's gradient", self, metrics)
        self.updates += 1
        self._replay.prioritize(rows, errors)
        return metrics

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

    def _update_normalizers(self) -> None:
        if self._unseen:
            self._learn_statistics(*map(np.concatenate, zip(*self._unseen, strict=True)))
            self._unseen = []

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

    def _is_last(self, step: Step) -> ndarray:
        return step.ended

    def _learn_statistics(self, observations: ndarray, masks: ndarray, valid: ndarray) -> None:
        self.policy.reader.learn_from(observations, valid)

    def _follow_schedules(self) -> None:
        self.lr = self.config.scheduled(self.config.lr, self.steps)

    def _settings(self) -> Metrics:
        return {"lr": self.lr}

    def _review(self) -> None:
        """Notice what the user has changed since the last step."""
        for trainee in self._trainees.values():
            trainee.optimizer.check_covers(trainee.network)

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
