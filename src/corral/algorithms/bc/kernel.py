"""`BC.loss` for the fused engine."""

from typing import Any

from numpy import ndarray

from corral.control.batches import Transitions
from corral.control.learn.actor_critic import actor_pass
from corral.control.learn.learner import Learner
from corral.control.learn.sharded import Shard, ShardedKernel
from corral.fused import distributions, mlp
from corral.fused.actor_critic import Actor
from corral.fused.mlp import Chunk
from corral.fused.tasks import Task, run, task


class BCKernel(ShardedKernel[Actor]):
    metric_names = ("policy_loss", "loss")

    def __init__(self, bc: Any, learner: Learner) -> None:
        super().__init__(bc, learner, bc.config.minibatch_size)
        self.gradient(bc.logs.replay.no_transitions())  # So that compiling is not counted as training time.

    def passes(self, shard: Shard) -> Actor:
        return actor_pass(shard, "actor", self.algorithm.policy.network)

    def settings(self) -> tuple[()]:
        return ()

    def chunk_task(self, term: int, passes: Actor, chunk: Chunk, batch: Any, errors: ndarray) -> Task:
        return _gradient.bind(passes, chunk, batch)


@task
def _gradient(count: int, actor: Actor, chunk: Chunk, batch: Transitions) -> int:
    start, loss = chunk.start[0], 0.0
    mlp.put(actor.network.inputs, batch.observations, start, count)
    run(actor.network.forward, count)
    distributions.refresh(actor.head)
    for lane in range(count):
        action = batch.actions[start + lane]
        distributions.normalize(actor.head, lane, batch.masks[start + lane])
        loss -= float(distributions.log_prob(actor.head, lane, action))
        distributions.backward(actor.head, lane, action, -chunk.share[0], 0.0)
    run(actor.network.backward, count)
    mlp.add_metrics(chunk, (loss, loss))
    return 0
