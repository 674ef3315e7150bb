"""What the kernels of PPO and A3C share."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy import ndarray

from corral.control.batches import Minibatch, RolloutBatch
from corral.control.learn.engine import Gradient
from corral.control.learn.learner import Learner
from corral.fused import actor_critic, mlp, returns
from corral.fused.actor_critic import Network


class ActorCriticKernel(ABC):
    """Acts as `ActorCriticPolicy` does, on the same memory. A subclass adds the gradient of its loss."""

    def __init__(self, algorithm: Any, learner: Learner) -> None:
        self.algorithm, network = algorithm, algorithm.policy.network
        actor, critic = learner.flat("policy", network.actor), learner.flat("policy", network.critic)
        log_std, log_std_gradient = network.log_std.detach().numpy(), network.log_std.grad.numpy()
        self.network = Network(actor, critic, np.array(network.sizes, np.int64), log_std, log_std_gradient)
        self._compile(algorithm.policy.preprocessor.codec.size)

    @abstractmethod
    def gradient(self, minibatch: Minibatch) -> Gradient: ...

    def sample(
        self, observations: ndarray, masks: ndarray, noise: ndarray, state: ndarray
    ) -> tuple[ndarray, ...]:
        return *actor_critic.act(self.network, observations, masks, noise), state

    def values(self, observations: ndarray, state: ndarray) -> ndarray:
        return mlp.forward(self.network.critic, observations)[-1][:, 0]

    def _compile(self, observation_size: int) -> None:
        """Call each kernel on no rows, so that compiling is not counted as training time."""
        inputs = np.zeros((0, observation_size), np.float32)
        floats, flags, column = np.zeros((0, 0), np.float32), np.zeros((0, 0), bool), np.zeros(0, np.float32)
        self.sample(inputs, flags, floats, floats)
        self.values(inputs, floats)
        returns.generalized_advantages(floats, floats, floats, flags, flags, 1.0, 1.0, False)
        batch = RolloutBatch[Any](inputs, flags, floats, column, column, column, column, floats, flags.any(1))
        self.gradient(Minibatch(batch, np.zeros(0, np.int64)))
