"""`A3C.loss` for the fused engine: its value, and its gradient at the network's outputs."""

from typing import Any

from numpy import ndarray

from corral.control.batches import Minibatch, RolloutBatch
from corral.control.learn.actor_critic import POLICY_TERM, ActorCriticKernel, Passes
from corral.control.learn.learner import Learner
from corral.fused import actor_critic, distributions
from corral.fused.actor_critic import Actor
from corral.fused.mlp import Chunk, Pass, add_metrics
from corral.fused.tasks import Task, run, task


class A3CKernel(ActorCriticKernel):
    metric_names = ("policy_loss", "value_loss", "entropy_loss", "loss", "entropy")

    def __init__(self, a3c: Any, learner: Learner) -> None:
        super().__init__(a3c, learner, a3c.config.rollout_steps * a3c.envs.count)

    def settings(self) -> tuple[float, ...]:
        return float(self.algorithm.config.value_coef), float(self.algorithm.entropy_coef)

    def chunk_task(self, term: int, passes: Passes, chunk: Chunk, batch: Minibatch, errors: ndarray) -> Task:
        value_coef, entropy_coef = self.settings()
        if term == POLICY_TERM:
            return _policy_gradient.bind(passes.actor, chunk, batch.batch, batch.rows, entropy_coef)
        return _value_gradient.bind(passes.critic, chunk, batch.batch, batch.rows, value_coef)


@task
def _policy_gradient(
    count: int, actor: Actor, chunk: Chunk, batch: RolloutBatch, minibatch: ndarray, entropy_coef: float
) -> int:
    head, rows, share = actor.head, minibatch[chunk.start[0] :][:count], chunk.share[0]
    actor_critic.distribute(actor, batch.observations, batch.masks, rows)
    loss = entropy = 0.0
    for lane in range(count):
        action, advantage = batch.actions[rows[lane]], batch.advantages[rows[lane]]
        loss -= distributions.log_prob(head, lane, action) * advantage
        entropy += distributions.backward(head, lane, action, -share * advantage, -share * entropy_coef)
    run(actor.network.backward, count)
    entropy_loss = -entropy_coef * entropy
    add_metrics(chunk, (loss, 0.0, entropy_loss, loss + entropy_loss, entropy))
    return 0


@task
def _value_gradient(
    count: int, critic: Pass, chunk: Chunk, batch: RolloutBatch, minibatch: ndarray, value_coef: float
) -> int:
    rows, share, loss = minibatch[chunk.start[0] :][:count], chunk.share[0], 0.0
    actor_critic.forward(critic, batch.observations, rows)
    for lane in range(count):
        error = critic.outputs[0, lane] - batch.returns[rows[lane]]
        loss += value_coef * error**2
        critic.by_outputs[0, lane] = share * value_coef * 2 * error
    run(critic.backward, count)
    add_metrics(chunk, (0.0, loss, 0.0, loss, 0.0))
    return 0
