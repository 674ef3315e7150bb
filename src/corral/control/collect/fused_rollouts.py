"""Rollouts on the fused engine. Only the actor runs at each step, and the critic values them all at once."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from corral.control.batches import Rollout
from corral.control.collect.steppers import RolloutStatistics, Stepper, finish_rollout
from corral.control.envs.base import Episode
from corral.control.envs.single import Trace
from corral.control.learn.actor_critic import ActorCriticKernel
from corral.control.spaces.actions import checked_actions
from corral.fused.actor_critic import Acting
from corral.fused.native import aligned_zeros
from corral.fused.tasks import Task


class Room(NamedTuple):
    """The memory that a kernel's tasks are bound to. Row `t * envs + env` is that env's step `t`."""

    kernel: ActorCriticKernel
    steps: int
    rows: Acting
    """Its observations go on to the step after the last."""
    act: Task
    values: ndarray
    write_values: Callable[[], object]


class FusedStepper(Stepper):
    _room: Room | None = None

    def prepare(self, actor: Any, steps: int) -> Room | None:
        """Compile now, so that it is not counted as training time."""
        if not isinstance(actor, ActorCriticKernel):
            return None
        if not self._room or (self._room.kernel, self._room.steps) != (actor, steps):
            self._room = self._new_room(actor, steps)
        return self._room

    def roll_out(self, actor: Any, steps: int) -> tuple[Rollout, RolloutStatistics]:
        room = self.prepare(actor, steps)
        if not room:
            return super().roll_out(actor, steps)
        room.kernel.follow_normalizer()
        room.rows.noise[:] = self._envs.action_codec.noise(self._rng, len(room.rows.noise))
        trace, episodes = self._play(room)
        if not trace.valid.any():  # One step, in which every env only reset.
            return self.roll_out(actor, steps)

        room.write_values()
        values = self._by_step(room.values).copy()
        next_values = values[1:].copy()
        truncated = trace.ended & ~trace.terminated
        if truncated.any():  # A time limit is no ending: the value of the final state still counts.
            next_values[truncated] = room.kernel.values(trace.final_observations[truncated])
        states = np.zeros((*trace.valid.shape, 0), np.float32)
        choices = states, self._by_step(room.rows.actions).copy(), self._by_step(room.rows.log_probs).copy()
        outcomes = trace.rewards, trace.terminated, trace.ended, trace.valid
        columns = trace.observations[:-1], trace.masks, *choices, values[:-1], *outcomes
        return finish_rollout(Rollout(*columns, None), next_values, episodes, self._policy)

    def _new_room(self, kernel: ActorCriticKernel, steps: int) -> Room:
        envs, codec = self._envs, self._envs.action_codec
        size = steps * envs.count
        rows = Acting(
            observations=aligned_zeros((size + envs.count, envs.observation_codec.size)),
            masks=aligned_zeros((size, envs.masks.shape[1]), bool),
            noise=aligned_zeros((size, codec.outputs)),
            actions=aligned_zeros((size, codec.width)),
            log_probs=aligned_zeros((size,)),
        )
        values = aligned_zeros((len(rows.observations),))
        act, write_values = kernel.act_task(rows, envs.count), kernel.valuer(rows.observations, values)
        return Room(kernel, steps, rows, act, values, write_values)

    def _play(self, room: Room) -> tuple[Trace, list[Episode]]:
        """Fill the room's rows, given their noise."""
        trace, count, act_from = self._envs.new_trace(room.steps), self._envs.count, room.act
        observations, masks, _, actions, _ = map(self._by_step, room.rows)
        has_masks = masks.size > 0

        def act(t: int) -> ndarray:
            observations[t] = trace.observations[t]
            if has_masks:
                masks[t] = trace.masks[t]
            if act_from(t * count):
                checked_actions(np.array(math.nan))
            return actions[t]

        episodes = self._envs.fill(trace, act)
        observations[-1] = trace.observations[-1]
        return trace, episodes

    def _by_step(self, column: ndarray) -> ndarray:
        return column.reshape(len(column) // self._envs.count, self._envs.count, *column.shape[1:])
