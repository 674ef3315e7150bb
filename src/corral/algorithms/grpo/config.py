from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import model_validator

from corral.core.fields import NameOrCode, NonNegative, at_least, between
from corral.core.schedule import stages
from corral.language.config.rl import LanguageRLConfig


class VariantSettings(NamedTuple):
    """The settings in which the variants differ. The defaults are plain GRPO's."""

    baseline: str = "mean"
    normalize_advantages: bool = True
    loss_average: str = "sequence"
    ratio: str = "token"
    clip: float = 0.2
    clip_high: float = 0.2
    sampling_rounds: int = 1
    overlong_tokens: int = 0


class GRPOConfig(LanguageRLConfig):
    """Group Relative Policy Optimization."""

    search_space: ClassVar[Mapping[str, str]] = {"lr": "log:1e-6:3e-4"}

    algorithm: NameOrCode = "grpo"
    """grpo, or your own subclass of GRPO as file.py:Class."""
    variant: Literal["grpo", "dr_grpo", "dapo", "gspo", "rloo"] = "grpo"
    """grpo, dr_grpo, dapo, gspo or rloo: the values of the keys below that are left at null."""
    baseline: Literal["mean", "leave_one_out"] | None = None
    """What a reward is compared with: its group's mean, or the others' (leave_one_out)."""
    normalize_advantages: bool | None = None
    """Divide advantages by their group's standard deviation."""
    loss_average: Literal["sequence", "token", "constant"] | None = None
    """Weigh each sequence alike, each token alike, or each token by 1 / max_new_tokens (constant)."""
    ratio: Literal["token", "sequence"] | None = None
    """Clip each token's probability ratio, or the geometric mean of a sequence's."""
    clip: NonNegative | None = None
    """How far a ratio may fall below 1 and still gain."""
    clip_high: NonNegative | None = None
    """How far a ratio may rise above 1 and still gain; null for the variant's own, or else clip."""
    sampling_rounds: Annotated[int, between(1, 100)] | None = None
    """Above 1, replace groups whose rewards are all equal, sampling at most this many batches a step."""
    overlong_tokens: Annotated[int, at_least(0)] | None = None
    """A penalty rises to overlong_penalty over this many last tokens before max_new_tokens."""
    overlong_penalty: NonNegative = 1.0
    """The penalty at max_new_tokens."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if min(size for _, size in stages(self.group_size)) < 2:
            raise ValueError("group_size must be at least 2: GRPO compares completions of one prompt.")
        if (self.overlong_tokens or 0) > min(length for _, length in stages(self.max_new_tokens)):
            raise ValueError("overlong_tokens must be at most max_new_tokens.")
        if self.overlong_penalty != 1 and not self.settings(self.longest_completion()).overlong_tokens:
            raise ValueError("overlong_penalty applies only with overlong_tokens.")
        return self

    def keys_for_later_updates(self) -> list[str]:
        keys = super().keys_for_later_updates()
        return ["variant=gspo", *keys] if self.variant == "gspo" else keys

    def settings(self, max_new_tokens: int) -> VariantSettings:
        variants: dict[str, dict[str, Any]] = {
            "grpo": {},
            "dr_grpo": {"normalize_advantages": False, "loss_average": "constant"},
            "dapo": {
                "loss_average": "token",
                "clip_high": 0.28,
                "sampling_rounds": 4,
                "overlong_tokens": max_new_tokens // 5,
            },
            "gspo": {"ratio": "sequence", "clip": 3e-4, "clip_high": 4e-4},
            "rloo": {"baseline": "leave_one_out", "normalize_advantages": False, "loss_average": "constant"},
        }
        values = {name: getattr(self, name) for name in VariantSettings._fields}
        own = {name: value for name, value in values.items() if value is not None}
        if "clip" in own and "clip_high" not in variants[self.variant]:
            own.setdefault("clip_high", own["clip"])
        return VariantSettings(**variants[self.variant] | own)
