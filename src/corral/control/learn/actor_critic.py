"""What the kernels of PPO and A3C share."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from corral.control.batches import Minibatch, RolloutBatch
from corral.control.learn.learner import Learner
from corral.control.learn.sharded import Shard, ShardedKernel
from corral.control.spaces.actions import checked_actions
from corral.fused import actor_critic, returns
from corral.fused.actor_critic import ROWS_AT_ONCE, Acting, Actor
from corral.fused.distributions import Head
from corral.fused.mlp import Pass, Scaling
from corral.fused.native import aligned_zeros
from corral.fused.tasks import Task

POLICY_TERM = 0
"""The other term of the loss is the critic's."""


class Passes(NamedTuple):
    actor: Actor
    critic: Pass


def actor_pass(shard: Shard, name: str, network: Any) -> Actor:
    """Through the actor of an `ActorCritic`, which lies within the learner's network `name`."""
    actor = shard.through(name, network.actor)
    log_std, sizes = network.log_std.detach().numpy(), np.array(network.sizes, np.int64)
    by_log_std = shard.gradients[name][network.log_std.storage_offset() :][: len(log_std)]
    head = Head(actor.outputs, actor.by_outputs, sizes, log_std, by_log_std, aligned_zeros(log_std.shape))
    return Actor(actor, head)


class ActorCriticKernel(ShardedKernel[Passes]):
    """Acts as `ActorCriticPolicy` does, on the same memory. A subclass adds the gradient of its loss."""

    def __init__(self, algorithm: Any, learner: Learner, rows: int) -> None:
        critic = learner.policy.network.critic  # Its parameters come last.
        learner.optimizers["policy"].cut_at(next(critic.parameters()).storage_offset())
        super().__init__(algorithm, learner, rows)
        self._critic = self.passes(self.acting_shard(algorithm.envs.count)).critic
        self._sampling: tuple[Acting, Task] | None = None
        self._compile(learner.policy.preprocessor.codec.size)

    def passes(self, shard: Shard) -> Passes:
        network = self._learner.policy.network
        return Passes(actor_pass(shard, "policy", network), shard.through("policy", network.critic))

    def spans(self, rows: int) -> list[range]:
        """For each thread that acts on a share of them. BLAS may round a row differently in a smaller one."""
        return self.threads.spans(rows) if self.is_tiled else [range(rows)]

    def act_task(self, rows: Acting, count: int) -> Task:
        """Acts on `count` of the rows, from that of its number. Each such task can have a thread."""
        return actor_critic.act.bind(count, self.passes(self.acting_shard(count)).actor, self.scaling, rows)

    def valuer(self, raw: ndarray, values: ndarray, scaling: Scaling | None = None) -> Callable[[], object]:
        """Each call writes the values of the observations that `raw` then holds."""
        spans = self.spans(len(raw)) if len(raw) > ROWS_AT_ONCE else [range(len(raw))]
        longest, tasks = max(map(len, spans)), []
        for span in spans:
            shard = Shard(self._learner, True, self.lanes_for(min(longest, ROWS_AT_ONCE)))
            own = (array[span.start : span.stop] for array in (raw, values))
            tasks.append(actor_critic.evaluate.bind(self.passes(shard).critic, scaling or self.scaling, *own))
        stretches = range(math.ceil(longest / ROWS_AT_ONCE))
        return partial(self.threads.repeat, self.threads.together(tasks), stretches, len(tasks))

    def values(self, raw: ndarray) -> ndarray:
        """Of a few observations."""
        values = np.empty(len(raw), np.float32)
        evaluate = actor_critic.evaluate.bind(self._critic, self.scaling, raw, values)
        self.threads.repeat(evaluate, range(math.ceil(len(raw) / ROWS_AT_ONCE)), 1)
        return values

    def sample_actions(
        self, raw: ndarray, masks: ndarray, noise: ndarray, state: ndarray
    ) -> tuple[ndarray, ...]:
        """As the policy's. Every call must bring as many rows."""
        if not self._sampling:
            actions = aligned_zeros((len(raw), self._learner.policy.actions.width))
            inputs = (aligned_zeros(own.shape, own.dtype) for own in (raw, masks, noise))
            rows = Acting._make([*inputs, actions, aligned_zeros((len(raw),))])
            self._sampling = rows, self.act_task(rows, len(raw))
        self.follow_normalizer()
        rows, act = self._sampling
        rows.observations[:], rows.masks[:], rows.noise[:] = raw, masks, noise
        if act(0):
            checked_actions(np.array(math.nan))
        return rows.actions.copy(), rows.log_probs.copy(), state

    def values_by_step(self, inputs: ndarray, states: ndarray) -> ndarray:
        """As the policy's."""
        rows, width = np.ascontiguousarray(inputs).reshape(-1, inputs.shape[2]), inputs.shape[2]
        values = np.empty(len(rows), np.float32)
        unscaled = Scaling(np.zeros(width, np.float32), np.ones(width, np.float32), np.float32(math.inf))
        self.valuer(rows, values, unscaled)()
        return values.reshape(inputs.shape[:2])

    def _compile(self, observation_size: int) -> None:
        """Call each kernel on no rows, so that compiling is not counted as training time."""
        inputs = np.zeros((0, observation_size), np.float32)
        floats, flags, column = np.zeros((0, 0), np.float32), np.zeros((0, 0), bool), np.zeros(0, np.float32)
        returns.generalized_advantages(floats, floats, floats, flags, flags, 1.0, 1.0, False)
        batch = RolloutBatch[Any](inputs, flags, floats, column, column, column, column, floats, flags.any(1))
        self.gradient(Minibatch(batch, np.zeros(0, np.int64)))
