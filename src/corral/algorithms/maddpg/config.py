from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from corral.control.config.base import LogsConfig
from corral.control.config.model import ModelWithCritics, ReluModelConfig
from corral.control.config.off_policy import OffPolicyConfig
from corral.control.config.team import Agents, TeamEvalConfig
from corral.core.fields import Count, Fraction, NameOrCode, NonNegative, Positive, at_least, between
from corral.core.schedule import Scheduled


class MADDPGEvalConfig(TeamEvalConfig):
    logs: ClassVar[LogsConfig] = LogsConfig()  # type: ignore[misc]  # No key: logs judge one agent.


class TeamModelConfig(ReluModelConfig, ModelWithCritics):
    pass


class MADDPGConfig(OffPolicyConfig):
    """Multi-Agent Deep Deterministic Policy Gradient."""

    fixed_keys: ClassVar[tuple[str, ...]] = (
        *OffPolicyConfig.fixed_keys,
        *("critic_input", "share_parameters", "local_critics", "twin_critics"),
    )

    search_space: ClassVar[Mapping[str, str]] = {
        "lr": "log:1e-4:1e-2",
        "critic_lr": "log:3e-4:1e-2",
        "gamma": "0.9,0.95,0.98,0.99",
        "minibatch_size": "128,256,512",
        "tau": "log:0.002:0.05",
        "noise": "0.05:0.5",
    }
    refused_keys: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("replay.hindsight", "replay.logs"), "is for envs of one agent, and maddpg trains several."
    )

    algorithm: NameOrCode = "maddpg"
    """maddpg, or your own subclass of MADDPG as file.py:Class."""
    model: TeamModelConfig = Field(default_factory=TeamModelConfig)
    eval: MADDPGEvalConfig = Field(default_factory=MADDPGEvalConfig)
    gamma: Fraction = 0.95
    normalize_observations: bool = True
    lr: Scheduled = 1e-3
    """The actors' learning rate: a number, or a schedule such as {start: 1e-3, end: 0}."""
    critic_lr: Scheduled = 3e-3
    """The critics' learning rate: a number or a schedule."""
    updates_per_step: Annotated[Positive, between(0, 1_000)] = 0.05
    """Updates for each step after the warm-up, on average. A step is one of the whole team."""
    warmup_steps: Annotated[int, at_least(0)] = 2_000
    tau: Annotated[Positive, between(0, 1)] = 0.01
    max_grad_norm: Positive | None = 0.5
    """Scale longer gradients, of all actors or of all critics, down to this norm; null for no limit."""
    critic_input: Literal["observations", "state"] = "observations"
    """What a centralised critic sees beside the actions: all observations, or the env's state()."""
    share_parameters: Agents = False
    """Groups whose agents share an actor and a critic, as in [adversary]; true for every group."""
    local_critics: Agents = False
    """Agents or groups whose critic sees only their own observation and action; true for all."""
    twin_critics: bool = False
    """Give each agent two critics, and take the lower as the target, as in MATD3."""
    actor_delay: Count = 1
    """Updates of the critics for each of the actors and the targets. MATD3 uses 2."""
    noise: Scheduled = 0.2
    """The std with which Box actions explore, where -1 to 1 spans the range: a number or a schedule."""
    target_noise: NonNegative = 0.0
    """The std of the noise added to Box actions in targets. MATD3 uses 0.2."""
    gumbel_temperature: Positive = 1.0
    """Of the softmax through which discrete actions get their gradient."""
    output_penalty: NonNegative = 1e-3
    """The weight of the actors' squared outputs, which keeps them from saturating."""
