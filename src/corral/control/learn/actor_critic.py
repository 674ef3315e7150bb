"""What the kernels of PPO and A3C share."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy import ndarray

from corral.control.batches import Minibatch, RolloutBatch
from corral.control.learn.engine import Gradient
from corral.control.learn.learner import Learner
from corral.control.spaces.actions import checked_actions
from corral.control.spaces.normalizers import CLIP
from corral.functional.arrays import on_host
from corral.fused import actor_critic, mlp, returns
from corral.fused.actor_critic import Network

_NOTHING = np.zeros(0, np.float32)
_LIMIT = float(CLIP)


class ActorCriticKernel(ABC):
    """Acts as `ActorCriticPolicy` does, on the same memory. A subclass adds the gradient of its loss."""

    def __init__(self, algorithm: Any, learner: Learner) -> None:
        self.algorithm, network = algorithm, algorithm.policy.network
        actor, critic = learner.flat("policy", network.actor), learner.flat("policy", network.critic)
        log_std, log_std_gradient = network.log_std.detach().numpy(), network.log_std.grad.numpy()
        self.network = Network(actor, critic, np.array(network.sizes, np.int64), log_std, log_std_gradient)
        self._preprocessor, self._action_width = algorithm.policy.preprocessor, algorithm.policy.actions.width
        self._compile(self._preprocessor.codec.size)

    @abstractmethod
    def gradient(self, minibatch: Minibatch) -> Gradient: ...

    def sample_raw(self, raw: ndarray, masks: ndarray, noise: ndarray, state: ndarray) -> tuple[ndarray, ...]:
        normalizer = self._preprocessor.normalizer
        shift = scale = _NOTHING
        if normalizer:
            shift, scale = on_host(normalizer.shift), on_host(normalizer.scale)
        results = np.empty((len(raw), self._action_width + 2), np.float32)
        if not actor_critic.act(self.network, raw, shift, scale, _LIMIT, masks, noise, results):
            checked_actions(results[:, :-2])
        return results[:, :-2], results[:, -2], results[:, -1], state

    def values(self, observations: ndarray, state: ndarray) -> ndarray:
        return mlp.forward(self.network.critic, observations)[-1][:, 0]

    def _compile(self, observation_size: int) -> None:
        """Call each kernel on no rows, so that compiling is not counted as training time."""
        inputs = np.zeros((0, observation_size), np.float32)
        floats, flags, column = np.zeros((0, 0), np.float32), np.zeros((0, 0), bool), np.zeros(0, np.float32)
        self.sample_raw(inputs, flags, floats, floats)
        self.values(inputs, floats)
        returns.generalized_advantages(floats, floats, floats, flags, flags, 1.0, 1.0, False)
        batch = RolloutBatch[Any](inputs, flags, floats, column, column, column, column, floats, flags.any(1))
        self.gradient(Minibatch(batch, np.zeros(0, np.int64)))
