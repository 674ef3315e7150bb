"""Acting with an actor and a critic, and passing a loss's gradient back through both."""

import math
from typing import NamedTuple

from numpy import ndarray

from corral.fused import distributions, mlp
from corral.fused.distributions import Head
from corral.fused.jit import subkernel
from corral.fused.mlp import Pass, Scaling
from corral.fused.tasks import run, task

NOT_FINITE = -2
"""What acting gives if the network's output is not finite."""


class Network(NamedTuple):
    actor: Pass
    critic: Pass
    head: Head


class Acting(NamedTuple):
    """A row for each observation. The last three are written."""

    observations: ndarray
    masks: ndarray
    noise: ndarray
    actions: ndarray
    log_probs: ndarray
    values: ndarray


@task
def act(start: int, count: int, network: Network, scaling: Scaling, rows: Acting) -> int:
    """Sample an action for each of `count` rows."""
    actor, critic, head = network
    lanes, status = actor.inputs.shape[1], 0
    distributions.refresh(head)
    for first in range(start, start + count, lanes):
        used = min(lanes, start + count - first)
        mlp.put_scaled(actor.inputs, rows.observations, first, used, scaling)
        _both_forward(network, used)
        for lane in range(used):
            row = first + lane
            distributions.normalize(head, lane, rows.masks[row])
            distributions.sample(head, lane, rows.noise[row], rows.actions[row])
            rows.log_probs[row] = distributions.log_prob(head, lane, rows.actions[row])
            rows.values[row] = critic.outputs[0, lane]
            if not math.isfinite(rows.log_probs[row]):
                status = NOT_FINITE
    return status


@task
def evaluate(_: int, critic: Pass, observations: ndarray, values: ndarray) -> int:
    """Write the value of each normalised observation."""
    lanes = critic.inputs.shape[1]
    for first in range(0, len(values), lanes):
        used = min(lanes, len(values) - first)
        mlp.put(critic.inputs, observations, first, used)
        run(critic.forward, used)
        for lane in range(used):
            values[first + lane] = critic.outputs[0, lane]
    return 0


@subkernel
def forward(network: Network, observations: ndarray, masks: ndarray, rows: ndarray) -> None:
    """Over those `rows` of a batch."""
    for lane in range(len(rows)):
        for feature in range(observations.shape[1]):
            network.actor.inputs[feature, lane] = observations[rows[lane], feature]
    _both_forward(network, len(rows))
    distributions.refresh(network.head)
    for lane in range(len(rows)):
        distributions.normalize(network.head, lane, masks[rows[lane]])


@subkernel
def _both_forward(network: Network, rows: int) -> None:
    """From the actor's inputs."""
    for feature in range(len(network.actor.inputs)):
        for lane in range(rows):
            network.critic.inputs[feature, lane] = network.actor.inputs[feature, lane]
    run(network.actor.forward, rows)
    run(network.critic.forward, rows)
