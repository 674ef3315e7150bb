"""A network under training, with its optimiser and its target network."""

from typing import Generic

from numpy import ndarray

from corral.control.learn.optimizer import FlatAdam, Module
from corral.core.protocols import State
from corral.fused import adam

ADAM_EPSILON = 1e-8


class Trainee(Generic[Module]):
    def __init__(self, network: Module, max_norm: float | None, is_fused: bool) -> None:
        """`is_fused` allows kernels for Adam and the target, if the network is on the CPU."""
        self.network = network
        self.optimizer = FlatAdam(network, ADAM_EPSILON, max_norm, is_fused)
        self.target_parameters = self.optimizer.parameters.clone()
        self.target = self.optimizer.mirror(network, self.target_parameters)
        self.frozen = self.optimizer.mirror(network, self.optimizer.parameters)
        """The network as it is now, for a gradient to pass through without changing it."""
        self.step = self.optimizer.step
        if self.optimizer.is_fused:  # So that compiling is not counted as training time.
            self.move_target(1)

    def arrays(self) -> tuple[ndarray, ndarray, ndarray]:
        """For kernels: views of the parameters, their gradients and the target's parameters."""
        return (
            self.optimizer.parameters.numpy(),
            self.optimizer.gradients.numpy(),
            self.target_parameters.numpy(),
        )

    def move_target(self, tau: float) -> None:
        if self.optimizer.is_fused:  # Torch's threads would compete with those of the kernels' BLAS.
            adam.move_towards(self.target_parameters.numpy(), self.optimizer.parameters.numpy(), float(tau))
        else:
            self.target_parameters.lerp_(self.optimizer.parameters, tau)

    def state_dict(self) -> State:
        return {
            "weights": {name: weight.clone() for name, weight in self.network.state_dict().items()},
            "target": self.target_parameters.clone(),
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self.network.load_state_dict(state["weights"])
        self.target_parameters.copy_(state["target"])
        self.optimizer.load_state_dict(state["optimizer"])
