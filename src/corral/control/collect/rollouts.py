"""Collecting on-policy experience."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

import numpy as np

from corral.control.envs import Envs, Episode
from corral.control.learn.engine import Engine
from corral.control.policies.base import ActorCriticPolicy, checked_actions
from corral.control.policies.normalizers import Moments
from corral.functional.arrays import Array


class Rollout(NamedTuple, Generic[Array]):
    """Each array is [time, envs, ...]."""

    observations: Array
    """As `Reader.normalize` gave them."""
    next_values: Array
    """Of the state that each step led to, before any reset."""
    masks: Array
    memory: Array
    """Before the step."""
    actions: Array
    """As sampled, before any scaling or clipping."""
    log_probs: Array
    values: Array
    rewards: Array
    terminated: Array
    ended: Array
    valid: Array


def side_by_side(rollouts: Sequence[Rollout]) -> Rollout:
    if len(rollouts) == 1:  # Joining would copy every frame.
        return rollouts[0]
    return Rollout._make(np.concatenate(arrays, axis=1) for arrays in zip(*rollouts, strict=True))


class Sightings(NamedTuple):
    """What a rollout adds to a run's statistics."""

    episodes: list[Episode]
    observations: Moments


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
        envs, codec, reader = self.envs, self.envs.action_codec, self._policy.reader
        normalize = reader.normalize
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
        return rollout, Sightings(episodes, reader.moments_of(raw, valid))
