"""Playing whole episodes with a policy, on envs that training never sees."""

from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from corral.control.config.base import ControlConfig
from corral.control.config.env import EnvConfig
from corral.control.envs.base import Episode, LocalEnvs, Step
from corral.control.envs.make import Maker, as_python, training_maker_for
from corral.control.envs.serial import SerialEnvs
from corral.control.export import video, window
from corral.control.networks.base import thread_count
from corral.control.policies.base import ControlPolicy
from corral.control.spaces.observations import paths_of
from corral.control.spaces.storage import layout
from corral.core.errors import InputError
from corral.core.log import log, warn_once
from corral.core.protocols import Outcomes
from corral.runtime.hardware import limit_threads
from corral.runtime.parts import AlgorithmPart
from corral.runtime.seeds import derive_seed


class EvaluationStep(NamedTuple):
    """One step of all the envs."""

    observations: ndarray
    masks: ndarray
    actions: Any
    step: Step
    playing: list[int]
    """The envs whose episode counts. Each one's number is its own plus `first_episode`."""
    first_episode: int


class EnvEvaluator(AlgorithmPart):
    """Plays whole episodes on new envs, always through torch, as a loaded policy does."""

    def __init__(self, algorithm: Any, make: Maker | None = None) -> None:
        super().__init__(algorithm)
        self._maker = make or training_maker_for(self.config)
        if self.config.eval.env.changed_keys():
            self._check_spaces()
        metric = self.config.eval.metric
        if any(own.key == metric and own.reduce == "sum" for own in self.config.log.info):
            log.info(
                f"The score is the sum of info['{metric}'] over an episode's steps. If that is a running "
                f"total, set log.info=[{{key: {metric}, reduce: last}}]."
            )

    def _make(self, env: EnvConfig, count: int, seed: int) -> LocalEnvs:
        """The env itself, and never compiled code."""
        return self._maker(as_python(env), count, seed)

    def _check_spaces(self) -> None:
        found = []
        for config in self.config, self._on_evaluation_env():
            with closing(self._make(config.env, 1, 0)) as envs:
                found.append(_spaces(envs.spec))
        for part in found[0]:
            trained, judged = (spaces[part] for spaces in found)
            is_same = (
                layout(trained) == layout(judged) if part.startswith("observation") else trained == judged
            )
            if not is_same:
                raise InputError(f"eval.env does not fit the policy: its {part} is {judged}, not {trained}.")

    def _on_evaluation_env(self) -> Any:
        return self.config.model_copy(update={"env": self.config.eval.env.over(self.config.env)})

    def evaluate(self, episodes: int, seed: int) -> Outcomes:
        policy, config = self._algorithm.policy, self._on_evaluation_env()
        with limit_threads(thread_count(config, policy.network, min(episodes, config.eval.num_envs))):
            return tabulated(self.play(policy, config, episodes, seed), config.eval.metric)

    def record_video(self, path: Path, seed: int) -> None:
        with video.recording(path) as add_frame:
            outcomes = self._play_drawn(1, seed, add_frame)
        length, reward = outcomes["length"][0], outcomes["return"][0]
        log.info(f"Wrote {path}: one episode of {length:,.0f} steps, with a return of {reward:.4g}")

    def watch(self, episodes: int, seed: int) -> None:
        """Play in a window, until it is closed or the episodes are over."""
        with suppress(window.Closed), window.showing(self.config.label()) as show:
            self._play_drawn(episodes, seed, show)

    def _play_drawn(self, episodes: int, seed: int, draw: Callable[[LocalEnvs], None]) -> Outcomes:
        policy, config = self._algorithm.policy, self._on_evaluation_env().replace(eval={"num_envs": 1})
        if video.takes_render_mode(config.env):
            config = config.replace(env={"kwargs": {"render_mode": "rgb_array"}})
        with limit_threads(thread_count(config, policy.network, 1)):
            return tabulated(self.play(policy, config, episodes, seed, before_step=draw), config.eval.metric)

    def play(
        self,
        policy: Any,
        config: ControlConfig,
        episodes: int,
        seed: int,
        before_step: Callable[[LocalEnvs], None] | None = None,
        after_step: Callable[[EvaluationStep], None] | None = None,
    ) -> list[Episode]:
        """`policy` is one agent's or a team's. It needs only `initial_state` and `act_flat`."""
        rng = None if config.eval.deterministic else np.random.default_rng(derive_seed(seed, "actions"))
        if rng is None and isinstance(policy, ControlPolicy):
            policy = policy.greedy()
        played: list[Episode] = []
        limit = config.eval.max_episode_steps
        with closing(self._make(config.env, min(episodes, config.eval.num_envs), seed)) as envs:
            envs.prepare_to_evaluate()
            envs.track(config.log.info)
            # Only each env's first episode counts. Taking the first episodes to end would favour short ones.
            for first in range(0, episodes, envs.count):
                if first:
                    envs.reset(derive_seed(seed, first))
                waiting = set(range(min(episodes - first, envs.count)))
                _pause(envs, range(len(waiting), envs.count))
                state = policy.initial_state(envs.count)
                for _ in range(limit):
                    if before_step:
                        before_step(envs)
                    observations, masks = envs.observations, envs.masks
                    actions, state = policy.act_flat(observations, masks, state, rng)
                    step = envs.step(actions)
                    if after_step:
                        after_step(EvaluationStep(observations, masks, actions, step, sorted(waiting), first))
                    for episode in step.episodes:
                        if episode.env in waiting:
                            played.append(episode)
                            waiting.remove(episode.env)
                            _pause(envs, [episode.env])
                    if not waiting:
                        break
                if waiting:
                    warn_once(
                        f"An evaluation episode was cut off at eval.max_episode_steps={limit}. If the env "
                        "has no time limit, give it one: in Gymnasium, env.kwargs.max_episode_steps=N."
                    )
                    played += [envs.episode_so_far(env, None) for env in sorted(waiting)]
        return played


def _spaces(spec: Any) -> dict[str, Any]:
    """What a policy depends on, by name. The list of a team's agents comes first."""
    agents = dict(zip(spec.agent_names, spec.agents, strict=True)) if spec.agent_names else {"": spec}
    found: dict[str, Any] = {"list of agents": spec.agent_names}
    for name, agent in agents.items():
        owner = name and f" for {name}"
        found[f"observation space{owner}"] = agent.observation_codec.space
        found[f"action space{owner}"] = agent.action_codec.space
        found[f"order of action parts{owner}"] = paths_of(agent.action_codec.space)
        found[f"source of action masks{owner}"] = agent.mask_source
    return found


def _pause(envs: LocalEnvs, indices: Iterable[int]) -> None:
    """Spare the steps that would not count. A vector env can only step all of its envs."""
    if isinstance(envs, SerialEnvs):
        for index in indices:
            envs.pause(index)


def tabulated(played: list[Episode], metric: str) -> dict[str, list[float]]:
    outcomes = {"return": [e.reward for e in played], "length": [float(e.length) for e in played]}
    for name in played[0].shares:
        outcomes[f"return_{name}"] = [episode.shares[name] for episode in played]
    for key in played[0].info:
        outcomes[key] = [episode.info[key] for episode in played]
    # Many envs mention success only when there was one.
    is_mentioned = any(episode.success is not None or episode.success_once for episode in played)
    if is_mentioned or metric.startswith("success_"):
        outcomes["success_at_end"] = [float(bool(episode.success)) for episode in played]
        if not played[0].shares:
            outcomes["success_once"] = [float(episode.success_once) for episode in played]
        if not is_mentioned:
            warn_once("No episode gave info['is_success'] or info['success'], so success counts as 0.")
    return outcomes
