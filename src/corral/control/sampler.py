"""Collecting on-policy experience."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from corral.control.engines import Engine
from corral.control.envs import Envs, Episode
from corral.control.normalizers import Moments
from corral.control.policy import ActorCriticPolicy, checked_actions
from corral.control.vision import unpack_pixels
from corral.core.protocols import Metrics, State

RECENT_EPISODES = 100
_FRAMES_AT_ONCE = 64


class Rollout(NamedTuple):
    """Each array is [time, envs, ...]."""

    observations: ndarray
    """As `policy.normalize` gave them."""
    next_values: ndarray
    """Of the state that each step led to, before any reset."""
    masks: ndarray
    memory: ndarray
    """Before the step."""
    actions: ndarray
    """As sampled, before any scaling or clipping."""
    log_probs: ndarray
    values: ndarray
    rewards: ndarray
    terminated: ndarray
    ended: ndarray
    valid: ndarray

    @classmethod
    def side_by_side(cls, rollouts: Sequence["Rollout"]) -> "Rollout":
        return cls(*(np.concatenate(arrays, axis=1) for arrays in zip(*rollouts, strict=True)))


class Sightings(NamedTuple):
    """What a rollout adds to a run's statistics."""

    episodes: list[Episode]
    observations: Moments


class EpisodeStatistics:
    """The latest episodes of training, in the env's own units."""

    def __init__(self) -> None:
        self.count = 0
        self._recent: deque[tuple[float, int]] = deque(maxlen=RECENT_EPISODES)

    def add(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            self.count += 1
            self._recent.append((episode.reward, episode.length))

    def metrics(self) -> Metrics:
        reward, length = np.mean(self._recent, axis=0).tolist() if self._recent else (None, None)
        return {"episode_return": reward, "episode_length": length, "episodes": self.count}

    def state_dict(self) -> State:
        return {"count": self.count, "recent": list(self._recent)}

    def load_state_dict(self, state: State) -> None:
        self.count = state["count"]
        self._recent = deque(map(tuple, state["recent"]), maxlen=RECENT_EPISODES)


class Sampler:
    def __init__(self, envs: Envs, policy: ActorCriticPolicy, rng: np.random.Generator) -> None:
        self.envs = envs
        self._policy = policy
        self._rng = rng
        self._memory = policy.blank_memory(envs.count)

    def reset(self, seed: int) -> None:
        self.envs.reset(seed)
        self._memory = self._policy.blank_memory(self.envs.count)

    def collect(self, engine: Engine, steps: int) -> tuple[Rollout, Sightings]:
        """Step every env `steps` times."""
        envs, codec, normalize = self.envs, self.envs.action_codec, self._policy.normalize
        is_recurrent = self._policy.is_recurrent
        rows, episodes, cut_off = [], [], []
        for t in range(steps):
            raw, masks, memory = envs.observations, envs.masks, self._memory
            observations, noise = normalize(raw), codec.noise(self._rng, envs.count)
            actions, log_probs, values, self._memory = engine.act(observations, masks, noise, memory)
            step = envs.step(codec.to_env(checked_actions(actions)))
            outcome = step.rewards, step.terminated, step.ended, step.valid
            rows.append((raw, masks, memory, actions, log_probs, values, *outcome))
            for episode in step.episodes:
                episodes.append(episode)
                if not step.terminated[env := episode.env]:
                    cut_off.append((t, env, step.next_observations[env], self._memory[env].copy()))
            if is_recurrent:
                self._memory[[episode.env for episode in step.episodes]] = 0
                self._memory[~step.valid] = 0

        raw, masks, memory, actions, log_probs, values, *outcomes = map(np.array, zip(*rows, strict=True))
        if not (valid := outcomes[-1]).any():  # One step, in which every env only reset.
            return self.collect(engine, steps)
        last_values = engine.values(normalize(envs.observations), self._memory)
        next_values = np.concatenate([values[1:], last_values[None]])
        if cut_off:  # A time limit is no ending: the value of the state it cut off still counts.
            times, indices, finals, final_memory = map(np.array, zip(*cut_off, strict=True))
            next_values[times, indices] = engine.values(normalize(finals), final_memory)
        rollout = Rollout(normalize(raw), next_values, masks, memory, actions, log_probs, values, *outcomes)
        return rollout, Sightings(episodes, self._moments_of(raw, valid))

    def _moments_of(self, observations: ndarray, valid: ndarray) -> Moments:
        codec = self.envs.observation_codec
        moments = Moments((codec.size if self._policy.normalizer else 0,))
        if self._policy.normalizer and codec.has_pixels:
            for frames in torch.from_numpy(observations[valid]).split(_FRAMES_AT_ONCE):
                moments.update(unpack_pixels(frames, codec).numpy())
        elif self._policy.normalizer:
            moments.update(observations[valid])
        return moments
