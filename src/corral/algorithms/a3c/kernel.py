"""`A3C.loss` for the fused engine: its value, and its gradient at the network's outputs."""

import numpy as np
from numpy import float32, ndarray

from corral.control.batches import Minibatch, RolloutBatch
from corral.control.learn.actor_critic import ActorCriticKernel
from corral.control.learn.engine import Gradient
from corral.fused import actor_critic
from corral.fused.actor_critic import Network
from corral.fused.jit import kernel

METRICS = ("policy_loss", "value_loss", "entropy_loss", "loss", "entropy")


class A3CKernel(ActorCriticKernel):
    def gradient(self, minibatch: Minibatch) -> Gradient:
        settings = self.algorithm.config.value_coef, self.algorithm.entropy_coef
        values = _gradient(self.network, minibatch.batch, minibatch.rows, *settings)
        return Gradient(dict(zip(METRICS, values, strict=True)))


@kernel
def _gradient(
    network: Network, batch: RolloutBatch, rows: ndarray, value_coef: float, entropy_coef: float
) -> tuple[float, ...]:
    """Write the gradient of the mean loss over `rows` into the network, and return `METRICS`."""
    seen = actor_critic.forward(network, batch.observations, batch.masks, batch.actions, rows)
    by_log_prob, by_value = np.empty(len(rows), float32), np.empty(len(rows), float32)
    share = 1 / max(len(rows), 1)
    policy_loss = value_loss = entropy = 0.0
    for index in range(len(rows)):
        advantage = batch.advantages[rows[index]]
        error = seen.values[index] - batch.returns[rows[index]]
        policy_loss -= seen.log_probs[index] * advantage
        by_log_prob[index] = -share * advantage
        value_loss += value_coef * error**2
        by_value[index] = share * value_coef * 2 * error
        entropy += seen.entropies[index]

    actor_critic.backward(network, seen, by_log_prob, -share * entropy_coef, by_value)
    terms = share * policy_loss, share * value_loss, -share * entropy_coef * entropy
    return (*terms, terms[0] + terms[1] + terms[2], share * entropy)
