"""Acting with an actor, valuing with a critic, and taking rows of a batch through either."""

import math
from typing import NamedTuple

from numpy import ndarray

from corral.fused import distributions, mlp
from corral.fused.distributions import Head
from corral.fused.jit import subkernel
from corral.fused.mlp import Pass, Scaling
from corral.fused.native import prefetch
from corral.fused.tasks import run, task

NOT_FINITE = -2
"""What acting gives if the network's output is not finite."""

ROWS_AT_ONCE = 1024
"""Between two chances to see a Ctrl-C."""

_ROWS_AHEAD = 8


class Actor(NamedTuple):
    network: Pass
    head: Head


class Acting(NamedTuple):
    """A row for each observation. The last two are written."""

    observations: ndarray
    masks: ndarray
    noise: ndarray
    actions: ndarray
    log_probs: ndarray


@task
def act(start: int, count: int, actor: Actor, scaling: Scaling, rows: Acting) -> int:
    """Sample an action for each of `count` rows."""
    network, head = actor
    lanes, status = network.inputs.shape[1], 0
    distributions.refresh(head)
    for first in range(start, start + count, lanes):
        used = min(lanes, start + count - first)
        mlp.put_scaled(network.inputs, rows.observations, first, used, scaling)
        run(network.forward, used)
        for lane in range(used):
            row = first + lane
            distributions.normalize(head, lane, rows.masks[row])
            distributions.sample(head, lane, rows.noise[row], rows.actions[row])
            rows.log_probs[row] = distributions.log_prob(head, lane, rows.actions[row])
            if not math.isfinite(rows.log_probs[row]):
                status = NOT_FINITE
    return status


@task
def evaluate(stretch: int, critic: Pass, scaling: Scaling, observations: ndarray, values: ndarray) -> int:
    """Write the values of one stretch of `ROWS_AT_ONCE` observations."""
    lanes, end = critic.inputs.shape[1], min((stretch + 1) * ROWS_AT_ONCE, len(values))
    for first in range(stretch * ROWS_AT_ONCE, end, lanes):
        used = min(lanes, end - first)
        mlp.put_scaled(critic.inputs, observations, first, used, scaling)
        run(critic.forward, used)
        for lane in range(used):
            values[first + lane] = critic.outputs[0, lane]
    return 0


@subkernel
def forward(network: Pass, observations: ndarray, rows: ndarray) -> None:
    """Over those `rows` of a batch. An actor leaves out the last columns, which are a central critic's."""
    for lane in range(len(rows)):
        if lane + _ROWS_AHEAD < len(rows):  # Shuffled rows of a large batch are not in the cache.
            prefetch(observations[rows[lane + _ROWS_AHEAD]])
        for feature in range(len(network.inputs)):
            network.inputs[feature, lane] = observations[rows[lane], feature]
    run(network.forward, len(rows))


@subkernel
def distribute(actor: Actor, observations: ndarray, masks: ndarray, rows: ndarray) -> None:
    """Leave the distribution over the actions of each of those `rows` in the actor's head."""
    forward(actor.network, observations, rows)
    distributions.refresh(actor.head)
    for lane in range(len(rows)):
        distributions.normalize(actor.head, lane, masks[rows[lane]])
