from collections.abc import Mapping
from typing import ClassVar, Self

from pydantic import model_validator

from corral.control.config.offline import OfflineConfig
from corral.core.fields import NameOrCode


class BCConfig(OfflineConfig):
    """Behavioural cloning."""

    search_space: ClassVar[Mapping[str, str]] = {"lr": "log:1e-4:1e-2", "minibatch_size": "64,128,256,512"}

    algorithm: NameOrCode = "bc"
    """bc, or your own subclass of BC as file.py:Class."""

    @model_validator(mode="after")
    def _check_no_values(self) -> Self:
        if keys := self.changed_keys("gamma", "clip_rewards") + self.model.changed_keys("critic_hidden"):
            raise ValueError(f"bc learns no values, so {keys[0]} would do nothing. Leave it out, or use iql.")
        return self
