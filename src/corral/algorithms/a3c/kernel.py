"""`A3C.loss` for the fused engine: its value, and its gradient at the network's outputs."""

from typing import Any

from numpy import ndarray

from corral.control.batches import Minibatch, RolloutBatch
from corral.control.learn.actor_critic import ActorCriticKernel
from corral.control.learn.learner import Learner
from corral.fused import actor_critic, distributions
from corral.fused.actor_critic import Network
from corral.fused.mlp import Chunk, add_metrics
from corral.fused.tasks import Task, run, task


class A3CKernel(ActorCriticKernel):
    metric_names = ("policy_loss", "value_loss", "entropy_loss", "loss", "entropy")

    def __init__(self, a3c: Any, learner: Learner) -> None:
        super().__init__(a3c, learner, a3c.config.rollout_steps * a3c.envs.count)

    def settings(self) -> tuple[float, ...]:
        return float(self.algorithm.config.value_coef), float(self.algorithm.entropy_coef)

    def chunk_task(self, passes: Network, chunk: Chunk, batch: Minibatch, errors: ndarray) -> Task:
        return _gradient.bind(passes, chunk, batch.batch, batch.rows, *self.settings())


@task
def _gradient(
    count: int,
    network: Network,
    chunk: Chunk,
    batch: RolloutBatch,
    minibatch: ndarray,
    value_coef: float,
    entropy_coef: float,
) -> int:
    actor, critic, head = network
    rows, share = minibatch[chunk.start[0] :][:count], chunk.share[0]
    actor_critic.forward(network, batch.observations, batch.masks, rows)
    policy_loss = value_loss = entropy = 0.0
    for lane in range(count):
        action, advantage = batch.actions[rows[lane]], batch.advantages[rows[lane]]
        policy_loss -= distributions.log_prob(head, lane, action) * advantage
        entropy += distributions.backward(head, lane, action, -share * advantage, -share * entropy_coef)
        error = critic.outputs[0, lane] - batch.returns[rows[lane]]
        value_loss += value_coef * error**2
        critic.by_outputs[0, lane] = share * value_coef * 2 * error

    run(actor.backward, count)
    run(critic.backward, count)
    entropy_loss = -entropy_coef * entropy
    add_metrics(
        chunk, (policy_loss, value_loss, entropy_loss, policy_loss + value_loss + entropy_loss, entropy)
    )
    return 0
