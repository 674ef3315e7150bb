"""Playing whole episodes with a policy, on envs that training never sees."""

from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy import ndarray

from corral.control.config import ControlConfig
from corral.control.envs import Episode, LocalEnvs, Maker, Step
from corral.core.log import warn_once
from corral.runtime.seeds import derive_seed


class Player(Protocol):
    def blank_memory(self, count: int) -> ndarray: ...

    def act_flat(
        self, observations: ndarray, masks: ndarray, memory: ndarray, rng: np.random.Generator | None
    ) -> tuple[Any, ndarray]: ...


class Turn(NamedTuple):
    """One step of all the envs."""

    observations: ndarray
    masks: ndarray
    actions: Any
    step: Step
    playing: list[int]
    """The envs whose episode counts. Each one's number is its own plus `first_episode`."""
    first_episode: int


def evaluate_policy(
    policy: Player,
    make_envs: Maker,
    config: ControlConfig,
    episodes: int,
    seed: int,
    watch: Callable[[Turn], None] = lambda turn: None,
    look: Callable[[LocalEnvs], None] = lambda envs: None,
) -> dict[str, list[float]]:
    """`look` is called before each step, and `watch` after it."""
    rng = None if config.eval.deterministic else np.random.default_rng(derive_seed(seed, "actions"))
    played: list[Episode] = []
    with closing(make_envs(config.env, min(episodes, config.eval.num_envs), seed)) as envs:
        envs.prepare_to_evaluate()
        while True:
            played += _one_episode_each(
                policy, envs, range(len(played), episodes), config.eval.max_episode_steps, rng, watch, look
            )
            if len(played) == episodes:
                break
            envs.reset(derive_seed(seed, len(played)))

    outcomes = {"return": [e.reward for e in played], "length": [float(e.length) for e in played]}
    for name in played[0].shares:
        outcomes[f"return_{name}"] = [episode.shares[name] for episode in played]
    # Many envs mention success only when there was one.
    is_mentioned = any(episode.success is not None or episode.success_once for episode in played)
    if is_mentioned or config.eval.metric.startswith("success"):
        outcomes["success_at_end"] = [float(bool(episode.success)) for episode in played]
        if not played[0].shares:
            outcomes["success_once"] = [float(episode.success_once) for episode in played]
        if not is_mentioned:
            warn_once("No episode gave info['is_success'] or info['success'], so success counts as 0.")
    return outcomes


def _one_episode_each(
    policy: Player,
    envs: LocalEnvs,
    wanted: range,
    max_steps: int,
    rng: np.random.Generator | None,
    watch: Callable[[Turn], None],
    look: Callable[[LocalEnvs], None],
) -> list[Episode]:
    """Each env's first episode. Taking the first episodes to end instead would favour short ones."""
    waiting = set(range(min(len(wanted), envs.count)))
    played, memory = [], policy.blank_memory(envs.count)
    for _ in range(max_steps):
        look(envs)
        observations, masks = envs.observations, envs.masks
        actions, memory = policy.act_flat(observations, masks, memory, rng)
        step = envs.step(actions)
        watch(Turn(observations, masks, actions, step, sorted(waiting), wanted.start))
        for episode in step.episodes:
            if episode.env in waiting:
                waiting.remove(episode.env)
                played.append(episode)
        if not waiting:
            return played
    warn_once(
        f"An evaluation episode was cut off at eval.max_episode_steps={max_steps}. "
        "If the env has no time limit, give it one: in Gymnasium, env.kwargs.max_episode_steps=N."
    )
    return played + [envs.episode_so_far(env, None) for env in sorted(waiting)]
