from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from corral.core.fields import Fraction, NameOrCode, NonNegative, Positive
from corral.core.schedule import Scheduled, Staged
from corral.language.config.rl import LanguageRLConfig


class LMPPOConfig(LanguageRLConfig):
    """Proximal Policy Optimization for language models."""

    fixed_keys: ClassVar[tuple[str, ...]] = (*LanguageRLConfig.fixed_keys, "critic")

    search_space: ClassVar[Mapping[str, str]] = {
        "lr": "log:1e-6:3e-4",
        "value_head_lr": "log:1e-5:1e-3",
        "kl_coef": "log:1e-3:0.1",
    }

    algorithm: NameOrCode = "lm_ppo"
    """lm_ppo, or your own subclass of LMPPO as file.py:Class."""
    group_size: Staged = 4
    kl_coef: Scheduled = 0.02
    """What each token pays for its KL to the model as it was at first: a number or a schedule."""
    critic: Literal["head", "separate"] = "head"
    """head puts a value head on the policy; separate trains a second copy of the model under one."""
    value_head_lr: NonNegative = 1e-4
    """The learning rate of the value head, which starts from nothing."""
    gamma: Fraction = 1.0
    """The discount of each later token's reward."""
    gae_lambda: Fraction = 0.95
    """Advantages from one token (0) to whole returns (1)."""
    normalize_advantages: bool = True
    """Standardise each batch's advantages."""
    clip: Scheduled = 0.2
    """How far a probability ratio may move from 1 and still gain: a number or a schedule."""
    target_kl: Positive | None = None
    """End a batch's updates, before the step, at the first minibatch whose KL is above this."""
    value_coef: NonNegative = 0.1
    """The weight of the squared error of values."""
    value_clip: Positive | None = 0.2
    """How far a value may move in a batch and still gain; null for no limit."""

    def for_evaluation(self) -> Self:
        return super().for_evaluation().replace(critic="head")
