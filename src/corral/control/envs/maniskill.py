"""ManiSkill's robots: a simulator for each env on a CPU, or one for all of them with CUDA."""

import importlib.util
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from corral.core.errors import InputError, require_extra
from corral.runtime.hardware import choose_device

ADVICE = (
    "Success ends a ManiSkill episode, and with it the reward, so hovering beside the goal pays more than "
    "finishing. Set env.bootstrap_on_success=true, or start from a recipe that is made for these tasks: "
    "corral train ppo-pushcube env.id=TASK"
)
_NO_VULKAN = (
    "ManiSkill needs a Vulkan device, even where it draws nothing, and finds none. With a GPU, install its "
    "Vulkan driver. Without one, install a software driver and point to it:\n"
    "  micromamba create -p ~/lavapipe -c conda-forge mesa-lavapipe\n"
    "  export VK_ICD_FILENAMES=~/lavapipe/share/vulkan/icd.d/lvp_icd.x86_64.json"
)
_WELL_KNOWN = re.compile(r"(\w+Cube\w*|Peg\w+|PushT|Pick\w+|PlugCharger|MS-\w+)-v1")


def register_if_meant(name: str) -> None:
    if _WELL_KNOWN.fullmatch(name):
        require_extra("robot", name)
    if name.endswith("-v1") and importlib.util.find_spec("mani_skill"):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Failed to find system libvulkan")  # It brings its own.
            importlib.import_module("mani_skill.envs")


def is_task(spec: EnvSpec) -> bool:
    return str(getattr(getattr(spec.entry_point, "func", None), "__module__", "")).startswith("mani_skill.")


def is_simulator(env: Any) -> bool:
    kinds = type(env.unwrapped).__mro__ if isinstance(env, gymnasium.Env) else ()
    is_robot = any(kind.__module__.startswith("mani_skill.") for kind in kinds)
    return is_robot and "<CPUGymWrapper<" not in str(env)  # That makes it an ordinary env.


def maker(spec: EnvSpec, count: int, kwargs: Mapping[str, Any], device: str) -> Callable[[], gymnasium.Env]:
    if "num_envs" in kwargs:
        raise InputError("Set env.num_envs in place of env.kwargs.num_envs.")
    if (kwargs.get("max_episode_steps") or 1) < 1:
        raise InputError("ManiSkill needs a time limit: env.kwargs.max_episode_steps must be at least 1.")
    chosen = choose_device(device)
    backend = kwargs.get("sim_backend", f"physx_{chosen}" if chosen.type == "cuda" else "physx_cpu")
    is_batched = not backend.endswith("cpu")
    draws = "render_mode" in kwargs or kwargs.get("obs_mode", "state") not in ("state", "state_dict", "none")
    settings = {
        "num_envs": count if is_batched else 1,
        "obs_mode": "state",
        "sim_backend": backend,
        "render_backend": ("gpu" if torch.cuda.is_available() else "cpu") if draws else "none",
        # Each episode then comes from the env's own seed. In a partial reset it would repeat start states.
        "enhanced_determinism": not is_batched,
        **kwargs,
    }

    def make() -> gymnasium.Env:
        try:
            return gymnasium.make(spec.id, **settings)
        except (EOFError, SystemExit) as error:  # It asks whether to download, and exits on a no.
            fix = f"python -m mani_skill.utils.download_asset {spec.id}"
            raise InputError(f"{spec.id} needs assets. Download them with: {fix}") from error
        except RuntimeError as error:
            if re.search("rendering device|vk::|find device", str(error)):
                raise InputError(_NO_VULKAN) from error
            raise

    return make


class Robots(VectorEnv):
    """Simulators of one size as one env, which resets each finished episode in the same step."""

    def __init__(self, simulators: Sequence[Any], partial_resets: bool) -> None:
        first = simulators[0].unwrapped
        self._simulators, self._size = simulators, first.num_envs
        self.num_envs = len(simulators) * self._size
        self.single_observation_space = simulators[0].get_wrapper_attr("single_observation_space")
        self.single_action_space = simulators[0].get_wrapper_attr("single_action_space")
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "render_fps": first.control_freq}
        self.ignore_terminations = not partial_resets

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        seeds = [(seed or 0) + index for index in range(len(self._simulators))]
        # A batched simulator would otherwise keep the objects of a fixed seed, for evaluation too.
        options = {"reconfigure": True} if self._size > 1 else None
        pairs = zip(self._simulators, seeds, strict=True)
        return _joined([own.reset(seed=s, options=options)[0] for own, s in pairs]), {}

    def step(self, actions: Any) -> Any:
        shares = zip(self._simulators, actions.split(self._size), strict=True)
        parts, *results, infos = map(list, zip(*(own.step(share) for own, share in shares), strict=True))
        observations, rewards, terminated, truncated = map(_joined, (parts, *results))
        info = {"success": _joined([own["success"] for own in infos])} if "success" in infos[0] else {}
        if self.ignore_terminations:
            terminated = torch.zeros_like(terminated)
        # ManiSkill resets by index, so with partial resets the host must learn which envs have ended.
        for index, ended in enumerate((terminated | truncated).split(self._size)):
            if len(finished := ended.nonzero()[:, 0]):
                parts[index] = self._simulators[index].reset(options={"env_idx": finished})[0]
                info["final_obs"] = observations
        return _joined(parts) if "final_obs" in info else observations, rewards, terminated, truncated, info

    def render(self) -> Any:
        return self._simulators[0].render()

    def close_extras(self, **_: Any) -> None:
        for simulator in self._simulators:
            simulator.close()


def _joined(parts: Sequence[Any]) -> Any:
    """In new memory, because a simulator may write to its buffers again."""
    if isinstance(parts[0], Tensor):
        return torch.cat(list(parts))
    return {key: _joined([part[key] for part in parts]) for key in parts[0]}
