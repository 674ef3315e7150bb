"""Atari games, through ale-py's own vector env and its preprocessing."""

import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from numpy import ndarray

from corral.control.envs.base import Step
from corral.control.envs.vector import VectorEnvs
from corral.core.errors import InputError, require_extra
from corral.core.log import warn_once

_REFUSED = {
    "reward_clipping": "would hide the game's score. Set clip_rewards=true instead",
    "life_loss_info": "would report each life as a game. Set env.kwargs.episodic_life=true instead",
    "max_episode_steps": "is not known to ale-py. Set env.kwargs.max_num_frames_per_episode instead",
    "batch_size": "would step only some of the envs. Use workers.count instead",
}
_WHOLE_SCREEN = {"grayscale": False, "img_height": 210, "img_width": 160, "stack_num": 1}


def register_if_needed(name: str) -> None:
    if name.startswith("ALE/") or "NoFrameskip-" in name:
        require_extra("atari", name)
    if importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")


def is_game(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("ale_py.")


def is_ale(env: VectorEnv) -> bool:
    return type(env.unwrapped).__module__.startswith("ale_py.")


def maker(spec: EnvSpec, count: int, kwargs: Mapping[str, Any]) -> Callable[[], VectorEnv]:
    import ale_py

    game = spec.kwargs["game"].title().replace("_", "")
    if not isinstance(spec.kwargs.get("frameskip", 4), int):
        raise InputError(f"{spec.id} skips frames at random, which is not supported. Use ALE/{game}-v5.")
    for key, reason in _REFUSED.items():
        if kwargs.get(key):
            raise InputError(f"env.kwargs.{key} {reason}.")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    # An id without frame skipping leaves that to the preprocessing.
    defaults = {key: value for key, value in spec.kwargs.items() if (key, value) != ("frameskip", 1)}
    settings = {**defaults, **kwargs, "reward_clipping": False}
    episodic_life = settings.pop("episodic_life", False)
    renders = settings.pop("render_mode", None) is not None

    def make() -> VectorEnv:
        env = gymnasium.make_vec(f"ALE/{game}-v5", count, **settings)
        if renders:
            twin = gymnasium.make_vec(f"ALE/{game}-v5", count, **{**settings, **_WHOLE_SCREEN})
            env = _RenderScreen(env, twin)
        return _LifeLoss(env) if episodic_life else env

    return make


class _RenderScreen(gymnasium.vector.VectorWrapper):
    """ale-py's vector env does not render. A twin plays the same game, and observes the screen in colour."""

    def __init__(self, env: VectorEnv, twin: VectorEnv) -> None:
        super().__init__(env)
        self._twin = twin
        self.metadata = {**env.metadata, "render_fps": 15}

    def reset(self, **arguments: Any) -> Any:
        self._screens = self._twin.reset(**arguments)[0]
        return self.env.reset(**arguments)

    def step(self, actions: ndarray) -> Any:
        self._screens = self._twin.step(actions)[0]
        return self.env.step(actions)

    def render(self) -> Any:
        return self._screens[:, 0]


class _LifeLoss(gymnasium.vector.VectorWrapper):
    """Flags each lost life in `lost`. ale-py's own `episodic_life` would also report each life as a game."""

    def reset(self, **arguments: Any) -> Any:
        observations, info = self.env.reset(**arguments)
        self._lives = info["lives"].copy()
        return observations, info

    def step(self, actions: ndarray) -> Any:
        *results, info = self.env.step(actions)
        self.lost = info["lives"] < self._lives
        self._lives = info["lives"].copy()
        return *results, info


class AtariEnvs(VectorEnvs):
    def __init__(self, env: VectorEnv, obey_masks: bool) -> None:
        super().__init__(env, obey_masks)
        # ale-py writes its mode into the metadata that every vector env without its own would inherit.
        env.unwrapped.metadata = dict(env.unwrapped.metadata)
        VectorEnv.metadata.pop("autoreset_mode", None)
        self.frame_stack = (env.unwrapped.single_observation_space.shape or (1,))[0]
        settings = env.unwrapped.spec.kwargs if env.unwrapped.spec else {}
        if settings.get("reward_clipping", True):
            warn_once(
                "ale-py's vector env clips rewards unless it is given reward_clipping=False, and returns "
                "are then not the game's score. To learn from clipped rewards, set clip_rewards=true."
            )

    def _step(self, actions: ndarray) -> tuple[Step, dict[int, bool | None]]:
        step, successes = super()._step(actions)
        if isinstance(self._env, _LifeLoss):
            lost = np.logical_and(self._env.lost, step.valid)
            step = step._replace(terminated=step.terminated | lost, ended=step.ended | lost)
        return step, successes
