"""Corral: reinforcement learning through one pipeline. Only the names exported here are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from corral.core.errors import has_extra, require_extra
from corral.core.registry import ALGORITHMS, EXTRA_OF

if TYPE_CHECKING:
    from corral.algorithms.a3c.algorithm import A3C as A3C
    from corral.algorithms.a3c.config import A3CConfig as A3CConfig
    from corral.algorithms.bc.algorithm import BC as BC
    from corral.algorithms.bc.config import BCConfig as BCConfig
    from corral.algorithms.dqn.algorithm import DQN as DQN
    from corral.algorithms.dqn.config import DQNConfig as DQNConfig
    from corral.algorithms.grpo.algorithm import GRPO as GRPO
    from corral.algorithms.grpo.config import GRPOConfig as GRPOConfig
    from corral.algorithms.iql.algorithm import IQL as IQL
    from corral.algorithms.iql.config import IQLConfig as IQLConfig
    from corral.algorithms.lm_ppo.algorithm import LMPPO as LMPPO
    from corral.algorithms.lm_ppo.config import LMPPOConfig as LMPPOConfig
    from corral.algorithms.maddpg.algorithm import MADDPG as MADDPG
    from corral.algorithms.maddpg.config import MADDPGConfig as MADDPGConfig
    from corral.algorithms.ppo.algorithm import PPO as PPO
    from corral.algorithms.ppo.config import PPOConfig as PPOConfig
    from corral.algorithms.sac.algorithm import SAC as SAC
    from corral.algorithms.sac.config import SACConfig as SACConfig
    from corral.algorithms.sft.algorithm import SFT as SFT
    from corral.algorithms.sft.config import SFTConfig as SFTConfig
    from corral.algorithms.td7.algorithm import TD7 as TD7
    from corral.algorithms.td7.config import TD7Config as TD7Config
    from corral.control.envs.compiled.env import CompiledEnv as CompiledEnv
    from corral.core.config import RunConfig as RunConfig
    from corral.core.errors import CorralError as CorralError
    from corral.core.errors import InputError as InputError
    from corral.core.recipes import load_config as load_config
    from corral.ope.api import assess as assess
    from corral.ope.api import rank as rank
    from corral.ope.recording import record as record
    from corral.pipeline import resume as resume
    from corral.pipeline import train as train
    from corral.runtime.algorithm import Algorithm as Algorithm
    from corral.runtime.monitoring.callbacks import Callback as Callback
    from corral.runtime.storage.policies import export as export
    from corral.runtime.storage.policies import load_policy as load_policy
    from corral.runtime.storage.run import Run as Run
    from corral.scoring import evaluate as evaluate

# Names load on first use, so that configs and `--help` never wait for torch.
_MODULES = {
    **{name: f"algorithms.{folder}.algorithm" for folder, name in ALGORITHMS.items()},
    **{f"{name}Config": f"algorithms.{folder}.config" for folder, name in ALGORITHMS.items()},
    "Algorithm": "runtime.algorithm",
    "RunConfig": "core.config",
    "Callback": "runtime.monitoring.callbacks",
    "CompiledEnv": "control.envs.compiled.env",
    "CorralError": "core.errors",
    "InputError": "core.errors",
    "Run": "runtime.storage.run",
    "assess": "ope.api",
    "evaluate": "scoring",
    "export": "runtime.storage.policies",
    "load_config": "core.recipes",
    "load_policy": "runtime.storage.policies",
    "rank": "ope.api",
    "record": "ope.recording",
    "resume": "pipeline",
    "train": "pipeline",
}


def _extra_of(name: str) -> str | None:
    module = _MODULES[name]
    package = module.removeprefix("algorithms.").split(".")[0]
    return None if module.endswith(".config") else EXTRA_OF.get(package)


_MISSING = {extra for extra in set(EXTRA_OF.values()) if not has_extra(extra)}
# Without those whose extra is missing, so that help(corral) works on any install.
__all__ = [name for name in _MODULES if _extra_of(name) not in _MISSING]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'corral' has no attribute {name!r}")
    if extra := _extra_of(name):
        require_extra(extra, name)
    return getattr(import_module(f"corral.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
