"""`PPO.loss` for the fused engine: its value, and its gradient at the network's outputs."""

import math
from typing import Any

from numpy import float64, ndarray

from corral.control.batches import Minibatch, RolloutBatch
from corral.control.learn.actor_critic import POLICY_TERM, ActorCriticKernel, Passes
from corral.control.learn.learner import Learner
from corral.fused import actor_critic, distributions
from corral.fused.actor_critic import Actor
from corral.fused.mlp import Chunk, Pass, add_metrics
from corral.fused.tasks import Task, run, task


class PPOKernel(ActorCriticKernel):
    metric_names = ("policy_loss", "value_loss", "entropy_loss", "loss", "kl", "clip_fraction", "entropy")

    def __init__(self, ppo: Any, learner: Learner) -> None:
        config = ppo.config
        batch_size = config.rollout_steps * ppo.envs.count
        if config.workers.count:
            batch_size = config.rollout_steps * config.env.num_envs * config.workers.count
        batch_size *= len(ppo.envs.spec.agent_names) or 1
        super().__init__(ppo, learner, min(config.minibatch_size, batch_size))

    def settings(self) -> tuple[float, ...]:
        ppo, config = self.algorithm, self.algorithm.config
        return tuple(
            map(float, (ppo.clip, config.value_clip or math.inf, config.value_coef, ppo.entropy_coef))
        )

    def chunk_task(self, term: int, passes: Passes, chunk: Chunk, batch: Minibatch, errors: ndarray) -> Task:
        clip, value_clip, value_coef, entropy_coef = self.settings()
        if term == POLICY_TERM:
            return _policy_gradient.bind(passes.actor, chunk, batch.batch, batch.rows, clip, entropy_coef)
        return _value_gradient.bind(passes.critic, chunk, batch.batch, batch.rows, value_clip, value_coef)


@task
def _policy_gradient(
    count: int,
    actor: Actor,
    chunk: Chunk,
    batch: RolloutBatch,
    minibatch: ndarray,
    clip: float,
    entropy_coef: float,
) -> int:
    head, rows, share = actor.head, minibatch[chunk.start[0] :][:count], chunk.share[0]
    actor_critic.distribute(actor, batch.observations, batch.masks, rows)
    loss = kl = clipped_rows = entropy = 0.0
    for lane in range(count):
        row = rows[lane]
        action, advantage = batch.actions[row], batch.advantages[row]
        log_ratio = float64(distributions.log_prob(head, lane, action) - batch.log_probs[row])
        change = math.expm1(log_ratio)
        gain, clipped_gain = (1 + change) * advantage, (1 + min(max(change, -clip), clip)) * advantage
        loss -= clipped_gain if clipped_gain < gain else gain
        by_log_prob = 0.0 if abs(change) > clip and clipped_gain < gain else -share * gain
        entropy += distributions.backward(head, lane, action, by_log_prob, -share * entropy_coef)
        kl += change - log_ratio
        clipped_rows += abs(change) > clip
    run(actor.network.backward, count)
    entropy_loss = -entropy_coef * entropy
    add_metrics(chunk, (loss, 0.0, entropy_loss, loss + entropy_loss, kl, clipped_rows, entropy))
    return 0


@task
def _value_gradient(
    count: int,
    critic: Pass,
    chunk: Chunk,
    batch: RolloutBatch,
    minibatch: ndarray,
    value_clip: float,
    value_coef: float,
) -> int:
    rows, share, loss = minibatch[chunk.start[0] :][:count], chunk.share[0], 0.0
    actor_critic.forward(critic, batch.observations, rows)
    for lane in range(count):
        row = rows[lane]
        value, old_value, target = critic.outputs[0, lane], batch.values[row], batch.returns[row]
        error = value - target
        clipped_error = min(max(value, old_value - value_clip), old_value + value_clip) - target
        is_capped = abs(value - old_value) > value_clip and abs(clipped_error) > abs(error)
        loss += value_coef * (clipped_error if is_capped else error) ** 2
        critic.by_outputs[0, lane] = 0.0 if is_capped else share * value_coef * 2 * error
    run(critic.backward, count)
    add_metrics(chunk, (0.0, loss, 0.0, loss, 0.0, 0.0, 0.0))
    return 0
