"""Whole updates as tasks: draw a minibatch, take its gradient, check it, step, and move the targets.

They do what `Learner.fit` and `Learner.fit_replay` do in Python, in the same order and with the same draws.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from corral.control.batches import Minibatch, Minibatches
from corral.control.learn.optimizer import FlatAdam, TargetNetwork
from corral.control.learn.sharded import ShardedKernel
from corral.control.replay.sampling import Replay
from corral.fused import adam
from corral.fused.tasks import Task, in_order, run, task
from corral.runtime.updates import Totals, UpdateLog

STOPPED = -3
"""What an update gives at a KL above its target, or at a number that is not finite."""

LR, BETA, EPSILON = range(3)
_GRADIENTS, _STEPS, _NORMS, _UPDATES = range(4)


class _Tally(NamedTuple):
    task_metrics: ndarray
    latest: ndarray
    sums: ndarray
    counts: ndarray
    """The gradients and the steps since the last report, the sum of their norms, and the run's updates."""


class _Rules(NamedTuple):
    loss_column: int
    kl_column: int
    target_kl: float
    target_every: int
    delays: ndarray
    is_due: ndarray


class _Stages(NamedTuple):
    draw: Task
    """Gives the size of the minibatch."""
    gradient: Task
    plan: Task
    step: Task
    """Its number is 1 if the targets move too."""
    finish: Task


class CompiledUpdates:
    def __init__(
        self,
        algorithm: Any,
        kernel: ShardedKernel[Any],
        log: UpdateLog,
        optimizers: Mapping[str, FlatAdam],
        targets: Mapping[str, TargetNetwork],
        target_every: int,
    ) -> None:
        self._algorithm, self.kernel, self._log = algorithm, kernel, log
        self._targets, self._target_every = targets, target_every
        self.settings = np.zeros(3)
        """The `LR` and the `BETA` of the next update, and the `EPSILON` of a step beside it."""
        width = len(kernel.metric_names)
        self._tally = _Tally(kernel.task_metrics, np.zeros(width), np.zeros(width), np.zeros(4))
        squares = np.zeros(1)
        terms = {term.network: at for at, term in enumerate(kernel.terms)}
        plans = [
            kernel.when_due(terms[name], _plan.bind(own.plan, own.numbers, self.settings, squares))
            for name, own in optimizers.items()
        ]
        self._plan, self._squares = in_order(*plans), squares
        self._replay_task: tuple[tuple[Any, ...], Task] | None = None
        # So that compiling is not counted as training time.
        nothing, no_rows = in_order(), np.zeros(0, np.int64)
        self._update(_take_rows.bind(no_rows, 1, no_rows), nothing, nothing, None)

    def fit(self, minibatches: Minibatches, lr: float, target_kl: float | None) -> None:
        batch, count = minibatches.batch, minibatches.count
        order = np.zeros(len(batch.returns), np.int64)
        rows = np.zeros(math.ceil(len(order) / count), np.int64)
        gradient = self.kernel.gradient_task(Minibatch(batch, rows), np.zeros(0, np.float32))
        update = self._update(_take_rows.bind(order, count, rows), gradient, in_order(), target_kl)
        self.settings[LR] = lr
        for shuffled in minibatches.orders:
            order[:] = shuffled  # The task is bound to this array.
            if self.repeat(update, count):
                break

    def fit_replay(self, replay: Replay, updates: int, lr: float, beta: float) -> None:
        self.settings[LR], self.settings[BETA] = lr, beta
        self.repeat(self.replay_task(replay), updates)

    def replay_task(self, replay: Replay) -> Task:
        """An update on a sample of `replay`."""
        algorithm, kernel = self._algorithm, self.kernel
        bound_to = replay, algorithm.rng, algorithm.config, kernel.settings()
        if not self._replay_task or self._replay_task[0] != bound_to:
            errors, beta = np.zeros(algorithm.config.minibatch_size, np.float32), self.settings[BETA:]
            draw, batch, prioritize = replay.sampler(algorithm.rng, kernel.scaling, beta, errors)
            self._replay_task = (
                bound_to,
                self._update(draw, kernel.gradient_task(batch, errors), prioritize, None),
            )
        kernel.follow_normalizer()
        return self._replay_task[1]

    def repeat(self, job: Task, count: int, width: int = 1) -> int:
        """As `Threads.repeat`, for a job that holds such updates. They go into the log."""
        tally, names = self._tally, self.kernel.metric_names
        tally.sums[:] = 0
        tally.counts[:] = 0, 0, 0, self._algorithm.updates
        try:
            return self.kernel.threads.repeat(job, range(count), max(width, self.kernel.width))
        finally:
            gradients, steps, norms, _ = tally.counts.tolist()
            sums, latest = (dict(zip(names, row.tolist(), strict=True)) for row in (tally.sums, tally.latest))
            self._log.add_totals(Totals(int(gradients), sums, latest, int(steps), norms))

    def _update(self, draw: Task, gradient: Task, finish: Task, target_kl: float | None) -> Task:
        names = self.kernel.metric_names
        kl = (0, math.inf) if target_kl is None else (names.index("kl"), float(target_kl))
        steps = []
        for term, (name, piece) in enumerate(self.kernel.terms):
            target = self._targets.get(name)
            move = target.move_task(self._algorithm.config.tau, piece.span) if target else in_order()
            steps.append(_step.bind(self.kernel.when_due(term, piece.step), move))
        stages = _Stages(draw, gradient, self._plan, self.kernel.side_by_side(steps), finish)
        rules = _Rules(names.index("loss"), *kl, self._target_every, self.kernel.delays, self.kernel.is_due)
        return _update.bind(stages, rules, self._tally, self._squares)


@task
def _update(number: int, stages: _Stages, rules: _Rules, tally: _Tally, squares: ndarray) -> int:
    latest, counts = tally.latest, tally.counts
    for term in range(len(rules.delays)):
        rules.is_due[term] = (int(counts[_UPDATES]) + 1) % rules.delays[term] == 0
    run(stages.gradient, run(stages.draw, number))
    for metric in range(len(latest)):
        latest[metric] = 0
        for row in range(len(tally.task_metrics)):
            latest[metric] += tally.task_metrics[row, metric]
        tally.sums[metric] += latest[metric]
    counts[_GRADIENTS] += 1
    if not math.isfinite(latest[rules.loss_column]) or latest[rules.kl_column] > rules.target_kl:
        return STOPPED

    squares[0] = 0
    run(stages.plan, 0)
    counts[_NORMS] += math.sqrt(squares[0])
    if not math.isfinite(squares[0]):
        run(stages.step, 0)  # Of any optimiser that has counted the step.
        return STOPPED
    counts[_STEPS] += 1
    counts[_UPDATES] += 1
    run(stages.step, int(int(counts[_UPDATES]) % rules.target_every == 0))
    return run(stages.finish, 0)


@task
def _plan(_: int, plan: Task, numbers: ndarray, settings: ndarray, squares: ndarray) -> int:
    """Plan one optimiser's step, and add the square of its gradient's norm."""
    numbers[adam.LR] = settings[LR]
    run(plan, 0)
    squares[0] += numbers[adam.NORM] ** 2
    return 0


@task
def _step(moves_target: int, step: Task, move: Task) -> int:
    run(step, 0)
    return run(move, 0) if moves_target else 0


@task
def _take_rows(index: int, order: ndarray, count: int, rows: ndarray) -> int:
    """As `even_parts` cuts them."""
    start, end = index * len(order) // count, (index + 1) * len(order) // count
    for row in range(end - start):
        rows[row] = order[start + row]
    return end - start
