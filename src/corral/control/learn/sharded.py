"""Kernels whose whole gradient is a task, worked out in parts that threads can share.

A loss is cut into terms, each of which trains parameters of its own: an actor's and a critic's, say. A thread
that keeps to one term keeps its weights in its own cache. A large minibatch is also cut into shards, by its
size alone, and their gradients are added in order. So the result is the same for any number of threads.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy import ndarray

from corral.control.batches import Minibatch, Transitions
from corral.control.learn.engine import Gradient, operation_table
from corral.control.learn.optimizer import Piece
from corral.control.networks.mlp import MLP
from corral.control.spaces.normalizers import CLIP
from corral.functional.arrays import on_host
from corral.fused import adam, mlp
from corral.fused.envs import EnvTable
from corral.fused.mlp import Chunk, Pass, Scaling
from corral.fused.native import aligned_zeros
from corral.fused.products import tiles
from corral.fused.tasks import Task, in_order, run, task
from corral.fused.threads import Threads

# Each shard costs a pass over the parameters, and another core has to fetch them.
_LEAST_HALF_ROWS, _LEAST_SHARD_ROWS, _MOST_SHARDS = 32, 256, 16
_LEAST_WORK = 250_000  # Rows times weights, for a thread.

Passes = TypeVar("Passes")
"""What an algorithm's kernel needs for one term of one shard: a named tuple of passes."""


class Term(NamedTuple):
    """What a term of the loss trains."""

    network: str
    piece: Piece


class Shard:
    def __init__(self, learner: Any, is_first: bool, lanes: int) -> None:
        self._learner, self.lanes = learner, lanes
        self.gradients: dict[str, ndarray] = {}
        """Of each network. The first shard's are the optimiser's own."""
        for name, optimizer in learner.optimizers.items():
            own = optimizer.gradients.numpy()
            self.gradients[name] = own if is_first else aligned_zeros(own.shape)

    def through(self, name: str, network: MLP) -> Pass:
        """A pass through an MLP that lies within the learner's network `name`."""
        flat = self._learner.flat(name, network)
        return mlp.new_pass(flat._replace(gradients=self.gradients[name]), self.lanes)

    def through_target(self, name: str, network: MLP) -> Pass:
        return mlp.target_pass(self._learner.flat(name, network), self.lanes)


class _Part(NamedTuple, Generic[Passes]):
    """The work on one term of one shard."""

    term: int
    shard: int
    passes: Passes
    chunk: Chunk
    clear: Task


class ShardedKernel(ABC, Generic[Passes]):
    metric_names: ClassVar[tuple[str, ...]]

    def __init__(self, algorithm: Any, learner: Any, rows: int) -> None:
        """`rows` is the usual size of a minibatch. Any other works too."""
        self.algorithm, self._learner = algorithm, learner
        self.threads = Threads(algorithm.config.threads or torch.get_num_threads())
        modules = [part for network in learner.networks.values() for part in network.modules()]
        self._tables = [operation_table(part) for part in modules if isinstance(part, MLP)]
        self.is_tiled = all(map(mlp.is_tiled, self._tables))
        weights = sum(len(optimizer.parameters) for optimizer in learner.optimizers.values())
        self.terms = [Term(name, piece) for name, own in learner.optimizers.items() for piece in own.pieces]
        self.delays = np.array([learner.delays.get(term.network, 1) for term in self.terms])
        self.is_due = np.ones(len(self.terms), bool)
        """Whether each term has a part in the next update."""
        self.shard_count = _shard_count(rows, weights, len(self.terms))
        self.width = self.shard_count * len(self.terms) if rows * weights >= 2 * _LEAST_WORK else 1
        """The most threads that an update can use."""
        lanes = self.lanes_for(math.ceil(rows / self.shard_count))
        self._shards = [Shard(learner, index == 0, lanes) for index in range(self.shard_count)]
        self.task_metrics = aligned_zeros((len(self.terms) * self.shard_count, 16), np.float64)
        """Of the latest gradient. A row for each term of each shard, which add up to `metric_names`."""
        self._parts: list[_Part[Passes]] = []
        self._totals: list[Task] = []
        for term in range(len(self.terms)):
            self._add_parts(term)
        width = learner.policy.preprocessor.codec.size
        limit = CLIP if learner.policy.normalizer else np.float32(math.inf)
        self.scaling = Scaling(np.zeros(width, np.float32), np.ones(width, np.float32), limit)
        """The policy's normaliser, as of `follow_normalizer`."""
        self._followed_shift: Any = None

    @abstractmethod
    def passes(self, shard: Shard) -> Passes: ...

    @abstractmethod
    def settings(self) -> tuple[Any, ...]:
        """The values, as they are now, that the loss depends on."""

    @abstractmethod
    def chunk_task(self, term: int, passes: Passes, chunk: Chunk, batch: Any, errors: ndarray) -> Task:
        """Adds a chunk's part of the gradient and the metrics of one of the `terms`.

        Its number is the count of the chunk's rows. For transitions, one term also writes each one's error.
        """

    def _add_parts(self, term: int) -> None:
        name, piece = self.terms[term]
        total, *others = gradients = [shard.gradients[name][piece.span] for shard in self._shards]
        for index, (shard, own) in enumerate(zip(self._shards, gradients, strict=True)):
            metrics = self.task_metrics[len(self._parts)]
            chunk = Chunk(aligned_zeros((1,), np.int64), aligned_zeros((1,), np.float64), metrics)
            clear = adam.blend.bind(own, 0.0, own, 0.0)
            self._parts.append(_Part(term, index, self.passes(shard), chunk, clear))
        sums = (adam.blend.bind(total, 1.0, other, 1.0) for other in others)
        self._totals.append(self.when_due(term, in_order(*sums, piece.measure)))

    def gradient_task(self, batch: Any, errors: ndarray) -> Task:
        """Leaves the gradient in the parameters, measured. Its number is how many of the rows count."""
        tasks, lanes = [], self._shards[0].lanes
        for term, shard, passes, chunk, clear in self._parts:
            add = self.chunk_task(term, passes, chunk, batch, errors)
            whole = _shard_gradient.bind(shard, self.shard_count, lanes, chunk, clear, add)
            tasks.append(self.when_due(term, whole, chunk.metrics))
        if self.shard_count == 1:  # No term has to wait for another thread.
            return self.side_by_side(list(map(in_order, tasks, self._totals)))
        return in_order(self.side_by_side(tasks), self.side_by_side(self._totals))

    def when_due(self, term: int, work: Task, metrics: ndarray | None = None) -> Task:
        """In the other updates, it only clears `metrics`."""
        if self.delays[term] == 1:
            return work
        return _when_due.bind(self.is_due[term:], work, np.zeros(0) if metrics is None else metrics)

    def side_by_side(self, tasks: Sequence[Task]) -> Task:
        return self.threads.together(tasks) if self.width > 1 else in_order(*tasks)

    def gradient(self, batch: Minibatch | Transitions) -> Gradient:
        rows = len(batch.rows if isinstance(batch, Minibatch) else batch.weights)
        errors = np.zeros(rows, np.float32)
        self.is_due[:] = [self._learner.is_due(term.network) for term in self.terms]
        self.threads.repeat(self.gradient_task(batch, errors), range(rows, rows + 1), self.width)
        metrics = dict(zip(self.metric_names, self.task_metrics.sum(0).tolist(), strict=False))
        return Gradient(metrics, None if isinstance(batch, Minibatch) else errors)

    def lanes_for(self, rows: int) -> int:
        return max(mlp.lanes_for(rows, table) for table in self._tables)

    def acting_shard(self, rows: int) -> Shard:
        """For passes that act on that many rows. With tiles, a row's result is the same in any lane."""
        return Shard(self._learner, True, tiles.VECTOR if self.is_tiled else self.lanes_for(rows))

    def follow_normalizer(self) -> None:
        normalizer = self._learner.policy.normalizer
        if normalizer and normalizer.shift is not self._followed_shift:
            self._followed_shift = normalizer.shift
            self.scaling.shift[:], self.scaling.scale[:] = (
                on_host(normalizer.shift),
                on_host(normalizer.scale),
            )


class ReplayKernel(ShardedKernel[Passes]):
    """For an algorithm that learns from a replay buffer."""

    def __init__(self, algorithm: Any, learner: Any) -> None:
        super().__init__(algorithm, learner, algorithm.config.minibatch_size)
        zeros = np.zeros_like(self.scaling.shift)
        self.observations = np.zeros((algorithm.envs.count, len(zeros)), np.float32)
        """Room for those of envs that Python steps. They come normalised."""
        self.no_scaling = Scaling(zeros, zeros + 1, np.float32(math.inf))

    @abstractmethod
    def explore_task(self, envs: EnvTable, epsilon: ndarray) -> Task:
        """Writes the envs' actions, as the algorithm explores after its warm-up. `epsilon` is one number."""


def _shard_count(rows: int, weights: int, terms: int) -> int:
    count = 1
    while count < _MOST_SHARDS:
        each = rows // (2 * count)
        least_rows = _LEAST_SHARD_ROWS if count * terms > 1 else _LEAST_HALF_ROWS
        if each < least_rows or each * weights < _LEAST_WORK:
            break
        count *= 2
    return count


@task
def _when_due(number: int, is_due: ndarray, work: Task, metrics: ndarray) -> int:
    if is_due[0]:
        return run(work, number)
    for metric in range(len(metrics)):
        metrics[metric] = 0
    return 0


@task
def _shard_gradient(
    rows: int, index: int, count: int, lanes: int, chunk: Chunk, clear: Task, add: Task
) -> int:
    run(clear, 0)
    for metric in range(len(chunk.metrics)):
        chunk.metrics[metric] = 0
    chunk.share[0] = 1 / max(rows, 1)
    end = (index + 1) * rows // count
    for start in range(index * rows // count, end, lanes):
        chunk.start[0] = start
        run(add, min(lanes, end - start))
    return 0
