"""The buffer's loops over rows. Python calls them, and so do the tasks at the end, for compiled loops."""

from typing import NamedTuple

from numpy import ndarray

from corral.control.batches import Transitions
from corral.fused import draws, mlp
from corral.fused.envs import ENDED, REWARD, TERMINATED, EnvTable
from corral.fused.jit import kernel, subkernel
from corral.fused.mlp import Scaling, copy_row
from corral.fused.tasks import Task, run, task

BRANCHES = 32
_LEAST_ERROR = 1e-6
_SPARE_DRAWS = 16


class Tree(NamedTuple):
    """The priorities of the rows. Without them it has no levels."""

    sums: ndarray
    """Level after level, from the leaves up. Each entry above them is the sum of `BRANCHES` below."""
    starts: ndarray
    top_priority: ndarray
    """One number: the highest so far, which a new transition gets."""


class Ring(NamedTuple):
    """What each row observes."""

    observations: ndarray
    masks: ndarray
    is_transition: ndarray
    written: ndarray
    """The count of each env's rows so far."""
    tree: Tree


class Links(NamedTuple):
    """What came of acting in each row."""

    actions: ndarray
    rewards: ndarray
    terminated: ndarray
    is_last: ndarray
    successors: ndarray
    is_transition: ndarray
    tree: Tree


class Outcome(NamedTuple):
    """Of a step, with a row for each env. The first three have a column for each agent or action."""

    actions: ndarray
    rewards: ndarray
    terminated: ndarray
    is_last: ndarray
    ended: ndarray
    valid: ndarray


@kernel
def write(ring: Ring, depth: int, wanted: ndarray, stored: ndarray, masks: ndarray, rows: ndarray) -> None:
    """Put an observation in the next row of each `wanted` env, and note that row in `rows`."""
    size, envs = len(ring.is_transition), len(ring.written)
    for env in range(len(wanted)):
        if wanted[env]:
            rows[env] = row = (ring.written[env] * envs + env) % size
            ring.written[env] += 1
            copy_row(stored, env, ring.observations, row)
            copy_row(masks, env, ring.masks, row)
            for ahead in range(depth):  # The oldest rows go too, if their stacks reached back to this one.
                ring.is_transition[(row + ahead * envs) % size] = False
                _set_priority(ring.tree, (row + ahead * envs) % size, 0.0)


@kernel
def link(links: Links, step: Outcome, newest: ndarray, successors: ndarray) -> None:
    """Make each env's newest row a transition to its successor, which becomes the newest."""
    for env in range(len(step.valid)):
        if step.valid[env]:
            row = newest[env]
            copy_row(step.actions, env, links.actions, row)
            copy_row(step.rewards, env, links.rewards, row)
            copy_row(step.terminated, env, links.terminated, row)
            links.is_last[row], links.successors[row] = step.is_last[env], successors[env]
            links.is_transition[row] = True
            _set_priority(links.tree, row, links.tree.top_priority[0])
        newest[env] = successors[env] if step.valid[env] and not step.ended[env] else -1


class Followed(NamedTuple):
    """From each row: the sum of up to `n_step` rewards, the discount after them and the row reached."""

    rewards: ndarray
    discounts: ndarray
    reached: ndarray


@kernel
def follow(links: Links, rows: ndarray, n_step: int, gamma: float, followed: Followed) -> None:
    agents = links.rewards.shape[1]
    for index in range(len(rows)):
        row, discount = rows[index], 1.0
        for agent in range(agents):
            followed.rewards[index, agent] = 0
        for taken in range(1, n_step + 1):
            for agent in range(agents):
                followed.rewards[index, agent] += discount * links.rewards[row, agent]
            discount *= gamma
            if taken == n_step or links.is_last[row] or not links.is_transition[links.successors[row]]:
                break
            row = links.successors[row]
        for agent in range(agents):
            followed.discounts[index, agent] = 0 if links.terminated[row, agent] else discount
        followed.reached[index] = links.successors[row]


@kernel
def find_futures(links: Links, rows: ndarray, draws: ndarray, futures: ndarray) -> None:
    """For each row, one of the rows that its episode went on to. `draws` are uniform from 0 to 1."""
    for index in range(len(rows)):
        row, count = rows[index], 1
        while not links.is_last[row] and links.is_transition[links.successors[row]]:
            row, count = links.successors[row], count + 1
        row = rows[index]
        for _ in range(1 + int(draws[index] * count)):
            row = links.successors[row]
        futures[index] = row


@kernel
def draw(ring: Ring, source: int, beta: float, rows: ndarray, weights: ndarray) -> None:
    """Fill `rows` with transitions, and `weights` with what undoes the bias of any priorities."""
    if len(ring.tree.starts):
        descend(ring.tree, source, rows)
        lowest = ring.tree.top_priority[0]
        for row in rows:
            lowest = min(lowest, ring.tree.sums[row])
        for index in range(len(rows)):
            weights[index] = (lowest / ring.tree.sums[rows[index]]) ** beta
        return
    filled = found = 0
    for written in ring.written:
        filled = max(filled, min(written * len(ring.written), len(ring.is_transition)))
    while found < len(rows):
        for _ in range(len(rows) + _SPARE_DRAWS):  # A fixed number at a time keeps the draws of stored runs.
            row = draws.integer(source, filled)
            if found < len(rows) and ring.is_transition[row]:
                rows[found], weights[found] = row, 1
                found += 1


@kernel
def descend(tree: Tree, source: int, rows: ndarray) -> None:
    """A fresh draw at each level can never be rounded onto a row of priority 0."""
    for index in range(len(rows)):
        rows[index] = 0
    for level in range(len(tree.starts) - 1, -1, -1):
        for index in range(len(rows)):
            first = rows[index] * BRANCHES
            children = tree.sums[tree.starts[level] + first :]
            rest = (1 - draws.random(source)) * _total(children)
            for child in range(BRANCHES):
                if children[child] > 0:
                    rows[index] = first + child
                    rest -= children[child]
                    if rest <= 0:
                        break


@kernel
def prioritize(tree: Tree, rows: ndarray, errors: ndarray, alpha: float) -> None:
    for index in range(len(rows) if len(tree.starts) else 0):
        priority = (abs(errors[index]) + _LEAST_ERROR) ** alpha
        tree.top_priority[0] = max(tree.top_priority[0], priority)
        _set_priority(tree, rows[index], priority)


@kernel
def set_priorities(tree: Tree, rows: ndarray, priorities: ndarray) -> None:
    for index in range(len(rows)):
        _set_priority(tree, rows[index], priorities[index])


@subkernel
def _set_priority(tree: Tree, row: int, priority: float) -> None:
    for start in tree.starts:
        tree.sums[start + row] = priority
        row //= BRANCHES
        priority = _total(tree.sums[start + row * BRANCHES :])


@subkernel
def _total(children: ndarray) -> float:
    total = 0.0
    for child in range(BRANCHES):
        total += children[child]
    return total


# Tasks, for one agent whose observations are floats


class Sampling(NamedTuple):
    source: int
    beta: ndarray
    n_step: int
    gamma: float
    scaling: Scaling


@task
def sample(
    _: int, ring: Ring, links: Links, how: Sampling, rows: ndarray, followed: Followed, batch: Transitions
) -> int:
    """Fill `batch`, whose rewards and discounts are those of `followed`, and give its size."""
    draw(ring, how.source, how.beta[0], rows, batch.weights)
    follow(links, rows, how.n_step, how.gamma, followed)
    for index in range(len(rows)):
        row, reached = rows[index], followed.reached[index]
        for at in range(ring.observations.shape[1]):
            batch.observations[index, at] = mlp.scaled(ring.observations[row, at], at, how.scaling)
            batch.next_observations[index, at] = mlp.scaled(ring.observations[reached, at], at, how.scaling)
        copy_row(links.actions, row, batch.actions, index)
        copy_row(ring.masks, row, batch.masks, index)
        allows_any = False
        for option in range(ring.masks.shape[1]):
            allows_any |= ring.masks[reached, option]
        for option in range(ring.masks.shape[1]):  # As `AgentSpec.never_empty`.
            batch.next_masks[index, option] = ring.masks[reached, option] or not allows_any
    return len(rows)


@task
def reprioritize(_: int, tree: Tree, rows: ndarray, errors: ndarray, alpha: float) -> int:
    prioritize(tree, rows, errors, alpha)
    return 0


class Storing(NamedTuple):
    """Room for each env's numbers."""

    is_new: ndarray
    newest: ndarray
    successors: ndarray
    outcome: Outcome
    reward_limit: float


@task
def step_and_store(_: int, ring: Ring, links: Links, envs: EnvTable, step_envs: Task, room: Storing) -> int:
    """As `ReplayBuffer.add`, around a step of every env."""
    outcome = room.outcome
    for env in range(len(room.newest)):
        room.is_new[env] = room.newest[env] < 0
    write(ring, 1, room.is_new, envs.observations, envs.masks, room.newest)
    status = run(step_envs, 0)
    if status:
        return status
    for env in range(len(room.newest)):
        outcome.rewards[env, 0] = min(max(envs.outcomes[env, REWARD], -room.reward_limit), room.reward_limit)
        outcome.terminated[env, 0] = envs.outcomes[env, TERMINATED] != 0
        outcome.is_last[env] = outcome.ended[env] = envs.outcomes[env, ENDED] != 0
    write(ring, 1, outcome.valid, envs.next_observations, envs.next_masks, room.successors)
    link(links, outcome, room.newest, room.successors)
    return 0
