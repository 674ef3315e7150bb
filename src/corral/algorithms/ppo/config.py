from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from corral.control.config.base import ControlEvalConfig
from corral.control.config.on_policy import ActorCriticConfig, LogStd, OnPolicyConfig
from corral.control.config.team import RANDOM, Agents, SelfPlayConfig, TeamEvalConfig
from corral.core.fields import Count, Fraction, NameOrCode, Positive
from corral.core.schedule import Scheduled

MAX_EPOCHS = 100_000
_DEFAULT_SEQUENCE_STEPS = 32


class PPOModelConfig(ActorCriticConfig):
    log_std: LogStd = 0.0


class PPOConfig(OnPolicyConfig):
    """Proximal Policy Optimization."""

    search_space: ClassVar[Mapping[str, str]] = {
        "lr": "log:1e-4:3e-3",
        "gamma": "0.95,0.98,0.99,0.995,0.999",
        "gae_lambda": "0.8:0.99",
        "rollout_steps": "32,64,128,256,512",
        "minibatch_size": "64,128,256",
        "epochs": "3:10",
        "clip": "0.1:0.4",
        "entropy_coef": "log:1e-4:0.05",
        "model.log_std": "-1.5:1",
    }
    fixed_keys: ClassVar[tuple[str, ...]] = (
        *OnPolicyConfig.fixed_keys,
        *("critic", "critic_input", "share_parameters", "self_play.enabled"),
    )

    algorithm: NameOrCode = "ppo"
    """ppo, or your own subclass of PPO as file.py:Class."""
    model: PPOModelConfig = Field(default_factory=PPOModelConfig)
    lr: Scheduled = 6e-4
    gae_lambda: Fraction = 0.97
    minibatch_size: Count = 128
    """Rows in an update. A batch that does not divide evenly makes slightly smaller ones."""
    epochs: Count = 5
    """Passes over each batch."""
    sequence_steps: Count = _DEFAULT_SEQUENCE_STEPS
    """The most steps that a gradient goes back through model.lstm."""
    clip: Scheduled = 0.28
    """How far a probability ratio may move from 1 and still gain: a number or a schedule."""
    target_kl: Positive | None = None
    """End a batch's updates, before the step, at the first minibatch whose KL is above this."""
    value_clip: Positive | None = None
    """How far a value may move in a batch and still gain; null for no limit."""
    eval: TeamEvalConfig = Field(default_factory=TeamEvalConfig)
    critic: Literal["local", "central"] = "local"
    """For a team: a critic sees only its agent's observation (IPPO), or the whole team's (MAPPO)."""
    critic_input: Literal["observations", "state"] = "observations"
    """What a central critic sees beside its agent's observation: the others', or the env's state()."""
    share_parameters: Agents = False
    """Groups whose agents share an actor and a critic, as in [adversary]; true for every group."""
    self_play: SelfPlayConfig = Field(default_factory=SelfPlayConfig)

    @model_validator(mode="after")
    def _check_critic(self) -> Self:
        if self.critic_input == "state" and self.critic != "central":
            raise ValueError("critic_input=state needs critic=central.")
        return self

    @model_validator(mode="after")
    def _fill_in_opponents(self) -> Self:
        """Against itself, a policy scores the same however well it plays."""
        if self.self_play.enabled and not self.eval.opponents:
            vars(self)["eval"] = self.eval.model_copy(update={"opponents": (RANDOM,)})
        return self

    def team_keys_set(self) -> list[str]:
        keys = self.changed_keys("critic", "share_parameters", "self_play")
        if self.eval.opponents and not self.self_play.enabled:
            keys.append("eval.opponents")
        if self.eval.metric not in [
            *ControlEvalConfig().known_metrics(),
            *(own.key for own in self.log.info),
        ]:
            keys.append(f"eval.metric={self.eval.metric}")
        return keys

    @model_validator(mode="after")
    def _check_passes(self) -> Self:
        if self.sequence_steps != _DEFAULT_SEQUENCE_STEPS and not self.model.lstm:
            raise ValueError(
                "sequence_steps needs a policy with memory. Set model.lstm, as in model.lstm=64."
            )
        if self.epochs > MAX_EPOCHS and self.target_kl is None:
            raise ValueError(f"epochs must be at most {MAX_EPOCHS:,}, unless target_kl ends them.")
        return self
