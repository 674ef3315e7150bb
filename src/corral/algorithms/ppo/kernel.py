"""`PPO.loss` for the fused engine: its value, and its gradient at the network's outputs."""

import math

import numpy as np
from numpy import float32, float64, ndarray

from corral.control.batches import Minibatch, RolloutBatch
from corral.control.learn.actor_critic import ActorCriticKernel
from corral.control.learn.engine import Gradient
from corral.fused import actor_critic
from corral.fused.actor_critic import Network
from corral.fused.jit import kernel

METRICS = ("policy_loss", "value_loss", "entropy_loss", "loss", "kl", "clip_fraction", "entropy")


class PPOKernel(ActorCriticKernel):
    def gradient(self, minibatch: Minibatch) -> Gradient:
        ppo, config = self.algorithm, self.algorithm.config
        settings = ppo.clip, config.value_clip or math.inf, config.value_coef, ppo.entropy_coef
        values = _gradient(self.network, minibatch.batch, minibatch.rows, *settings)
        return Gradient(dict(zip(METRICS, values, strict=True)))


@kernel
def _gradient(
    network: Network,
    batch: RolloutBatch,
    rows: ndarray,
    clip: float,
    value_clip: float,
    value_coef: float,
    entropy_coef: float,
) -> tuple[float, ...]:
    """Write the gradient of the mean loss over `rows` into the network, and return `METRICS`."""
    old_log_probs, old_values = batch.log_probs, batch.values
    advantages, returns = batch.advantages, batch.returns
    seen = actor_critic.forward(network, batch.observations, batch.masks, batch.actions, rows)
    by_log_prob, by_value = np.empty(len(rows), float32), np.empty(len(rows), float32)
    share = 1 / max(len(rows), 1)
    policy_loss = value_loss = kl = clipped_rows = entropy = 0.0
    for index in range(len(rows)):
        row = rows[index]
        log_ratio = float64(seen.log_probs[index] - old_log_probs[row])
        change = math.expm1(log_ratio)
        gain = (1 + change) * advantages[row]
        clipped_gain = (1 + min(max(change, -clip), clip)) * advantages[row]
        policy_loss -= clipped_gain if clipped_gain < gain else gain
        by_log_prob[index] = 0.0 if abs(change) > clip and clipped_gain < gain else -share * gain

        value, old_value = seen.values[index], old_values[row]
        error = value - returns[row]
        clipped_error = min(max(value, old_value - value_clip), old_value + value_clip) - returns[row]
        is_capped = abs(value - old_value) > value_clip and abs(clipped_error) > abs(error)
        value_loss += value_coef * (clipped_error if is_capped else error) ** 2
        by_value[index] = 0.0 if is_capped else share * value_coef * 2 * error

        kl += change - log_ratio
        clipped_rows += abs(change) > clip
        entropy += seen.entropies[index]

    actor_critic.backward(network, seen, by_log_prob, -share * entropy_coef, by_value)
    terms = share * policy_loss, share * value_loss, -share * entropy_coef * entropy
    return (*terms, terms[0] + terms[1] + terms[2], share * kl, share * clipped_rows, share * entropy)
