from collections.abc import Mapping
from typing import Annotated, ClassVar

from corral.control.config.offline import OfflineConfig
from corral.core.fields import NameOrCode, NonNegative, Positive, between


class IQLConfig(OfflineConfig):
    """Implicit Q-Learning."""

    search_space: ClassVar[Mapping[str, str]] = {
        "lr": "log:1e-4:3e-3",
        "expectile": "0.5:0.95",
        "inverse_temperature": "log:0.3:10",
        "tau": "log:0.002:0.05",
    }

    algorithm: NameOrCode = "iql"
    """iql, or your own subclass of IQL as file.py:Class."""
    expectile: Annotated[float, between(0.5, 0.999)] = 0.7
    """A state's value lies between its logged actions' mean (0.5) and their best (near 1)."""
    inverse_temperature: NonNegative = 3.0
    """An action is cloned with the weight exp(this x advantage / usual advantage). 0 clones all alike."""
    max_weight: Annotated[float, between(1, 1e6)] = 100.0
    """The limit of that weight."""
    tau: Annotated[Positive, between(0, 1)] = 0.02
    """The share of the way that the target critics move towards the learned ones each time."""
