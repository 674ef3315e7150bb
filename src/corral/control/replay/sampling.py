"""Drawing transitions from rows that link to their successors, in a buffer or in logs."""

from typing import Any

import numpy as np
from numpy import ndarray

from corral.control.batches import Transitions
from corral.control.config.off_policy import ReplayConfig
from corral.control.replay import kernels
from corral.control.replay.hindsight import Hindsight
from corral.core.errors import InputError
from corral.fused.draws import source_of
from corral.fused.mlp import Scaling
from corral.fused.tasks import Task, in_order


class Replay:
    def __init__(
        self,
        ring: kernels.Ring,
        links: kernels.Links,
        spec: Any,
        gamma: float,
        config: ReplayConfig,
        reward_shape: tuple[int, ...] = (),
    ) -> None:
        self._ring, self._links, self._spec, self._config = ring, links, spec, config
        self._gamma, self._reward_shape = float(gamma), reward_shape
        self.is_prioritized = config.prioritized
        self.hindsight: Hindsight | None = None

    def __len__(self) -> int:
        return int(np.count_nonzero(self._ring.is_transition))

    def is_empty(self) -> bool:
        return not self._ring.is_transition.any()

    def sample(self, rng: np.random.Generator, count: int, beta: float) -> tuple[ndarray, Transitions]:
        """The rows drawn, and their transitions."""
        rows, weights = np.zeros(count, np.int64), np.zeros(count, np.float32)
        if count and self.is_empty():  # The kernel would look for a transition for ever.
            raise InputError("The replay buffer is empty. Collect some steps before sampling it.")
        kernels.draw(self._ring, source_of(rng), float(beta), rows, weights)
        batch = self.transitions(rows, weights)
        if self.hindsight:
            self.hindsight.relabel(rng, rows, batch)
        return rows, batch

    def transitions(self, rows: ndarray, weights: ndarray) -> Transitions[ndarray]:
        *sums, reached = followed = self._room_to_follow(len(rows))
        kernels.follow(self._links, rows, self._config.n_step, self._gamma, followed)
        rewards, discounts = (table.reshape(len(rows), *self._reward_shape) for table in sums)
        actions = self._links.actions.take(rows, axis=0)
        following, next_masks = self._observed(reached)
        next_masks = self._spec.never_empty(next_masks)
        return Transitions(*self._observed(rows), actions, rewards, discounts, following, next_masks, weights)

    def no_transitions(self) -> Transitions[ndarray]:
        """A batch without rows, to compile a kernel on."""
        return self.transitions(np.zeros(0, np.int64), np.zeros(0, np.float32))

    def prioritize(self, rows: ndarray, errors: ndarray | None) -> None:
        if self.is_prioritized:
            if errors is None:
                raise InputError("replay.prioritized needs an objective that gives each transition's error.")
            if np.shape(errors) != rows.shape:
                raise InputError(
                    f"errors must have the shape {list(rows.shape)}, not {list(np.shape(errors))}."
                )
            kernels.prioritize(self._ring.tree, rows, np.asarray(errors), float(self._config.alpha))

    def sampler(
        self, rng: np.random.Generator, scaling: Scaling, beta: ndarray, errors: ndarray
    ) -> tuple[Task, Transitions[ndarray], Task]:
        """A task that samples as many rows as `errors`, the batch that it fills, and one to prioritise.

        They are for compiled loops, which have one agent and observations of floats.
        """
        rows, followed = np.zeros(len(errors), np.int64), self._room_to_follow(len(errors))
        batch = self.transitions(rows, np.zeros(len(rows), np.float32))
        batch = batch._replace(rewards=followed.rewards.ravel(), discounts=followed.discounts.ravel())
        how = kernels.Sampling(source_of(rng), beta, self._config.n_step, self._gamma, scaling)
        sample = kernels.sample.bind(self._ring, self._links, how, rows, followed, batch)
        if not self.is_prioritized:
            return sample, batch, in_order()
        alpha = float(self._config.alpha)
        return sample, batch, kernels.reprioritize.bind(self._ring.tree, rows, errors, alpha)

    def _observed(self, rows: ndarray) -> tuple[ndarray, ndarray]:
        return self._ring.observations.take(rows, axis=0), self._ring.masks.take(rows, axis=0)

    def _room_to_follow(self, count: int) -> kernels.Followed:
        rewards, discounts = np.zeros((2, count, self._links.rewards.shape[1]), np.float32)
        return kernels.Followed(rewards, discounts, np.zeros(count, np.int64))
