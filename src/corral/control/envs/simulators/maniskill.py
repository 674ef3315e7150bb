"""ManiSkill's robots: a simulator for each env on a CPU, or one for all of them with CUDA."""

import importlib.util
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from corral.core.errors import InputError, require_extra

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


def register_if_needed(name: str) -> None:
    if _WELL_KNOWN.fullmatch(name):
        require_extra("robot", name)
    if name.endswith("-v1") and importlib.util.find_spec("mani_skill"):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Failed to find system libvulkan")  # It brings its own.
            importlib.import_module("mani_skill.envs")


def is_task(spec: EnvSpec) -> bool:
    factory = getattr(spec.entry_point, "func", None)
    return str(getattr(factory, "__module__", "")).startswith("mani_skill.")


def is_simulator(env: Any) -> bool:
    kinds = type(env.unwrapped).__mro__ if isinstance(env, gymnasium.Env) else ()
    is_robot = any(kind.__module__.startswith("mani_skill.") for kind in kinds)
    return is_robot and "<CPUGymWrapper<" not in str(env)  # That makes it an ordinary env.


def maker(spec: EnvSpec, count: int, kwargs: Mapping[str, Any], device: str) -> Callable[[], gymnasium.Env]:
    import torch

    from corral.runtime.hardware import choose_device

    if "num_envs" in kwargs:
        raise InputError("Set env.num_envs in place of env.kwargs.num_envs.")
    if (kwargs.get("max_episode_steps") or 1) < 1:
        raise InputError("ManiSkill needs a time limit: env.kwargs.max_episode_steps must be at least 1.")
    chosen = choose_device(device)
    backend = kwargs.get("sim_backend", f"physx_{chosen}" if chosen.type == "cuda" else "physx_cpu")
    is_batched = not backend.endswith("cpu")
    obs_mode = kwargs.get("obs_mode", "state")
    renders = "render_mode" in kwargs or obs_mode not in ("state", "state_dict", "none")
    renderer = "gpu" if torch.cuda.is_available() else "cpu"
    settings = {
        "num_envs": count if is_batched else 1,
        "obs_mode": "state",
        "sim_backend": backend,
        "render_backend": renderer if renders else "none",
        # Each episode then comes from the env's own seed. In a partial reset it would repeat start states.
        "enhanced_determinism": not is_batched,
        **kwargs,
    }

    def make() -> gymnasium.Env:
        try:
            return gymnasium.make(spec.id, **settings)
        except AttributeError:  # A task that colours its parts, such as PushT, always needs a renderer.
            if "render_backend" in kwargs or settings["render_backend"] == renderer:
                raise
            settings["render_backend"] = renderer
            return make()
        except (EOFError, SystemExit) as error:  # It asks whether to download, and exits on a no.
            fix = f"python -m mani_skill.utils.download_asset {spec.id}"
            raise InputError(f"{spec.id} needs assets. Download them with: {fix}") from error
        except RuntimeError as error:
            if re.search("rendering device|vk::|find device", str(error)):
                raise InputError(_NO_VULKAN) from error
            raise

    return make
