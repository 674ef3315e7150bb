"""Collecting on-policy experience."""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from corral.control.engines import Engine
from corral.control.envs import Envs
from corral.control.normalizers import Moments
from corral.control.policy import ActorCriticPolicy, checked_actions
from corral.core.protocols import Metrics, State

RECENT_EPISODES = 100


@dataclass(frozen=True)
class Rollout:
    """Each array is [time, envs, ...]."""

    observations: ndarray
    """As the network saw them."""
    masks: ndarray
    actions: ndarray
    """As sampled, before any scaling or clipping."""
    log_probs: ndarray
    values: ndarray
    next_values: ndarray
    """Of the state that each step led to, before any reset."""
    rewards: ndarray
    terminated: ndarray
    ended: ndarray
    valid: ndarray


class EpisodeStatistics:
    """The latest episodes of training, in the env's own units."""

    def __init__(self) -> None:
        self.count = 0
        self._recent: deque[tuple[float, int]] = deque(maxlen=RECENT_EPISODES)

    def add(self, reward: float, length: int) -> None:
        self.count += 1
        self._recent.append((reward, length))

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
        self.episodes = EpisodeStatistics()
        self._policy = policy
        self._rng = rng
        self._last_seen = Moments((envs.observation_codec.size,))

    def collect(self, engine: Engine, steps: int) -> Rollout:
        """Step every env `steps` times.

        The normaliser takes in a rollout only when the next begins. So a rollout has one scale, and
        whatever is evaluated or saved in between sees observations as its last update did.
        """
        if self._policy.normalizer:
            self._policy.normalizer.merge(self._last_seen)
            self._last_seen = Moments(self._last_seen.mean.shape)
        envs, codec, normalize = self.envs, self.envs.action_codec, self._policy.normalize
        rows, cut_off = [], []
        for t in range(steps):
            raw, masks = envs.observations, envs.masks
            observations = normalize(raw)
            actions, log_probs, values = engine.act(observations, masks, codec.noise(self._rng, envs.count))
            step = envs.step(codec.to_env(checked_actions(actions)))
            outcome = step.rewards, step.terminated, step.ended, step.valid
            rows.append((raw, observations, masks, actions, log_probs, values, *outcome))
            for episode in step.episodes:
                self.episodes.add(episode.reward, episode.length)
                if not step.terminated[episode.env]:
                    cut_off.append((t, episode.env, step.next_observations[episode.env]))

        raw, observations, masks, actions, log_probs, values, *outcomes = map(
            np.array, zip(*rows, strict=True)
        )
        if not outcomes[-1].any():  # One step, in which every env only reset.
            return self.collect(engine, steps)
        if self._policy.normalizer:
            self._last_seen.update(raw[outcomes[-1]])
        next_values = np.concatenate([values[1:], engine.values(normalize(envs.observations))[None]])
        if cut_off:  # A time limit is no ending: the value of the state it cut off still counts.
            times, indices, finals = map(np.array, zip(*cut_off, strict=True))
            next_values[times, indices] = engine.values(normalize(finals))
        return Rollout(observations, masks, actions, log_probs, values, next_values, *outcomes)

    def state_dict(self) -> State:
        return {"episodes": self.episodes.state_dict(), "last_seen": self._last_seen.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self.episodes.load_state_dict(state["episodes"])
        self._last_seen.load_state_dict(state["last_seen"])
