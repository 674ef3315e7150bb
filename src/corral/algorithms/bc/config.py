from collections.abc import Mapping
from typing import ClassVar

from corral.control.config.offline import OfflineConfig
from corral.core.fields import NameOrCode

_NO_VALUES = "would do nothing, as bc learns no values. Leave it out, or use iql."


class BCConfig(OfflineConfig):
    """Behavioural cloning."""

    search_space: ClassVar[Mapping[str, str]] = {"lr": "log:1e-4:1e-2", "minibatch_size": "64,128,256,512"}
    refused_keys: ClassVar[Mapping[str, str]] = {
        **OfflineConfig.refused_keys,
        **dict.fromkeys(("gamma", "clip_rewards", "model.critic_hidden"), _NO_VALUES),
    }

    algorithm: NameOrCode = "bc"
    """bc, or your own subclass of BC as file.py:Class."""
