"""What the networks of all control policies have in common, and the device and threads that suit one."""

from abc import abstractmethod

import torch
from torch import Tensor, nn

from corral.control.config.base import ControlConfig
from corral.control.config.model import ModelConfig
from corral.control.networks.lstm import OptionalLSTM
from corral.control.networks.vision import Vision
from corral.control.spaces.observations import ObservationCodec
from corral.functional.distributions import Distribution
from corral.runtime.hardware import choose_device

LOG_STD_RANGE = (-20.0, 2.0)
# Below this many multiplications in a minibatch's forward pass, a second thread saves little or nothing.
_WORK_FOR_THREADS = 30_000_000


class PolicyNetwork(nn.Module):
    """From a row of inputs to features, and from those to a distribution over actions."""

    _marker: Tensor

    def __init__(self, observations: ObservationCodec, model: ModelConfig, lstm: int | None = None) -> None:
        super().__init__()
        self.vision = Vision(observations, model)
        self.memory = OptionalLSTM(self.vision.outputs, lstm)
        # It moves with the network, and is far quicker to reach than a parameter.
        self.register_buffer("_marker", torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        return self._marker.device

    def features(
        self, observations: Tensor, recurrent_state: Tensor, follows: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """What the last layers read, and the next recurrent state. See `OptionalLSTM.forward`."""
        return self.memory(self.vision(observations), recurrent_state, follows)

    @abstractmethod
    def distribution(self, features: Tensor, masks: Tensor) -> Distribution:
        """`masks` is [batch, outputs], or [batch, 0] when every action is legal."""


def masks_or_none(masks: Tensor) -> Tensor | None:
    """An env without masks gives them with no columns."""
    return masks if masks.shape[1] else None


def control_device(config: ControlConfig, network: nn.Module) -> torch.device:
    """An MLP stays on the CPU unless asked: at its usual size, a GPU's launches cost more than its maths."""
    is_small = config.model.network is None and not _convolution_work(network)
    return choose_device("cpu" if config.device == "auto" and is_small else config.device)


def thread_count(config: ControlConfig, network: nn.Module, batch_size: int) -> int | None:
    """A fixed rule, because a timed choice could change the rounding, and so the result, of one seed."""
    work = sum(parameter.numel() for parameter in network.parameters()) + _convolution_work(network)
    is_small = batch_size * work < _WORK_FOR_THREADS and config.model.network is None
    return config.threads or (1 if is_small else None)


def _convolution_work(network: nn.Module) -> int:
    return sum(part.multiplications for part in network.modules() if isinstance(part, Vision))
