"""What the kernels of PPO and A3C share."""

from typing import Any

import numpy as np
from numpy import ndarray

from corral.control.batches import Minibatch, RolloutBatch
from corral.control.learn.learner import Learner
from corral.control.learn.sharded import Shard, ShardedKernel
from corral.control.spaces.actions import checked_actions
from corral.fused import actor_critic, returns
from corral.fused.actor_critic import Acting, Network
from corral.fused.distributions import Head
from corral.fused.native import aligned_zeros
from corral.fused.tasks import Task


class ActorCriticKernel(ShardedKernel[Network]):
    """Acts as `ActorCriticPolicy` does, on the same memory. A subclass adds the gradient of its loss."""

    def __init__(self, algorithm: Any, learner: Learner, rows: int) -> None:
        super().__init__(algorithm, learner, rows)
        self._actions = algorithm.policy.actions
        self._acting = self.passes(self.acting_shard(algorithm.envs.count))
        self._bind_acting(algorithm.envs.masks)
        self._compile(algorithm.policy.preprocessor.codec.size)

    def passes(self, shard: Shard) -> Network:
        network = self.algorithm.policy.network
        actor, critic = shard.through("policy", network.actor), shard.through("policy", network.critic)
        log_std, sizes = network.log_std.detach().numpy(), np.array(network.sizes, np.int64)
        log_std_gradient = shard.gradients["policy"][network.log_std.storage_offset() :][: len(log_std)]
        head = Head(
            actor.outputs, actor.by_outputs, sizes, log_std, log_std_gradient, aligned_zeros(log_std.shape)
        )
        return Network(actor, critic, head)

    def sample_raw(self, raw: ndarray, masks: ndarray, noise: ndarray, state: ndarray) -> tuple[ndarray, ...]:
        self.follow_normalizer()
        if masks.shape != self._rows.masks.shape:
            self._bind_acting(masks)
        rows = self._rows
        rows.observations[:], rows.masks[:], rows.noise[:] = raw, masks, noise
        if self._act(0):
            checked_actions(rows.log_probs)
        return rows.actions.copy(), rows.log_probs.copy(), rows.values.copy(), state

    def new_rows(self, count: int, mask_width: int) -> Acting:
        widths = len(self.scaling.shift), self._actions.outputs, self._actions.width
        observations, noise, actions = (aligned_zeros((count, width)) for width in widths)
        log_probs, values = aligned_zeros((count,)), aligned_zeros((count,))
        return Acting(
            observations, aligned_zeros((count, mask_width), bool), noise, actions, log_probs, values
        )

    def act_task(self, rows: Acting, count: int) -> Task:
        """Acts on `count` of the rows, from that of its number. Each such task can have a thread."""
        return actor_critic.act.bind(count, self.passes(self.acting_shard(count)), self.scaling, rows)

    def _bind_acting(self, masks: ndarray) -> None:
        self._rows = self.new_rows(*masks.shape)
        self._act = self.act_task(self._rows, len(masks))

    def values(self, observations: ndarray, state: ndarray) -> ndarray:
        values = np.empty(len(observations), np.float32)
        actor_critic.evaluate.bind(self._acting.critic, observations, values)()
        return values

    def _compile(self, observation_size: int) -> None:
        """Call each kernel on no rows, so that compiling is not counted as training time."""
        inputs = np.zeros((0, observation_size), np.float32)
        floats, flags, column = np.zeros((0, 0), np.float32), np.zeros((0, 0), bool), np.zeros(0, np.float32)
        self.values(inputs, floats)
        returns.generalized_advantages(floats, floats, floats, flags, flags, 1.0, 1.0, False)
        batch = RolloutBatch[Any](inputs, flags, floats, column, column, column, column, floats, flags.any(1))
        self.gradient(Minibatch(batch, np.zeros(0, np.int64)))
