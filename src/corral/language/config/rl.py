"""The keys of the algorithms that learn from their own completions."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from corral.core.config import LogConfig, RunConfig
from corral.core.fields import Count, Positive, at_least, between
from corral.core.log import log
from corral.core.recipes import config_from
from corral.core.schedule import Scheduled, Staged, stages
from corral.core.section import Section
from corral.language.config.base import MAX_SIZE, LanguageConfig
from corral.language.config.data import Source


class RLLogConfig(LogConfig):
    samples: Annotated[int, at_least(0)] = 2
    """Completions to keep in each metrics row."""
    reference_kl: bool = False
    """Log the KL to the reference even while kl_coef is 0, at the cost of one more forward pass."""


class WarmStartConfig(Section):
    shorthand: ClassVar[str] = "path"
    is_optional: ClassVar[bool] = True

    path: Source | None = None
    """Demonstrations, on which sft trains first, in RUN/warm_start."""
    steps: Count = 20
    """Its number of batches."""
    prompts_per_step: Annotated[int, between(1, 65_536)] = 8
    """Demonstrations in each."""
    lr: Positive = 2e-5
    """Its learning rate, which falls to 0."""

    @model_validator(mode="after")
    def _check_path(self) -> Self:
        if self.path is None and self.changed_keys():
            raise ValueError(
                "needs a path to demonstrations for its settings to apply. To turn it off, set it to null"
            )
        return self


class LanguageRLConfig(LanguageConfig):
    headline: ClassVar[str] = "reward"
    fixed_keys: ClassVar[tuple[str, ...]] = (
        *LanguageConfig.fixed_keys,
        *(f"warm_start.{key}" for key in WarmStartConfig.model_fields),
    )

    log: RLLogConfig = Field(default_factory=RLLogConfig)
    warm_start: WarmStartConfig = Field(default_factory=WarmStartConfig)
    group_size: Staged = 8
    """Completions of each prompt: a number, or [step, value] pairs."""
    epochs: Annotated[int, between(1, 65_536)] = 1
    """Passes over each batch."""
    minibatch_prompts: Count | None = None
    """Prompts in an update, with all their completions; null for the whole batch."""
    kl_coef: Scheduled = 0.0
    """The weight of the KL to the model as it was at first: a number or a schedule."""

    @model_validator(mode="after")
    def _check_batch(self) -> Self:
        if not self.is_rewarded():
            raise ValueError(
                "rewards must name at least one reward, such as math_answer or file.py:function."
            )
        group_size = max(size for _, size in stages(self.group_size))
        if group_size > 65_536 or group_size * self.prompts_per_step > MAX_SIZE:
            raise ValueError(
                f"group_size must be at most 65,536, and times prompts_per_step at most {MAX_SIZE:,} "
                f"(got {group_size:,} and {self.prompts_per_step:,}): a step is held in memory."
            )
        return self

    def keys_for_later_updates(self) -> list[str]:
        """Those that are set, and matter only once the policy is no longer the one that sampled."""
        keys = ("ratio", "clip", "clip_high", "value_clip", "target_kl")
        return self.changed_keys(*(key for key in keys if key in type(self).model_fields))

    def warm_start_config(self) -> RunConfig | None:
        if (start := self.warm_start).path is None:
            return None
        shared = "seed device threads init_from model tools weight_decay max_grad_norm micro_batch_tokens"
        wording = "prompt_column", "template", "system_prompt", "chat", "chat_template_kwargs"
        data = {key: getattr(self.data, key) for key in wording} | {"path": start.path, "holdout": 0}
        if self.has_many_turns():
            data["chat"] = True
        own = {
            "algorithm": "sft",
            "name": f"{self.label()}-warm-start",
            "data": data,
            "prompts_per_step": start.prompts_per_step,
            "lr": {"start": start.lr, "end": 0},
            "stop": {"steps": start.steps},
            "eval": {"episodes": 0},
            "log": {"progress": self.log.progress},
        }
        return config_from({key: getattr(self, key) for key in shared.split()}, own)

    def starting_from(self, init_from: str | None) -> Self:
        return self.replace(init_from=init_from, warm_start=WarmStartConfig())

    def for_evaluation(self) -> Self:
        return super().for_evaluation().replace(kl_coef=0, log={"reference_kl": False})

    def build(self) -> Any:
        if self.warm_start.path is not None:
            log.warning("Only `train` runs the warm start, so this algorithm begins without it.")
        return super().build()
