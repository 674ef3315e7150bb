"""Rollouts of a team: one for each role, with a column for each of its agents in each env."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from corral.control.batches import Rollout
from corral.control.collect.self_play import Seats
from corral.control.collect.steppers import RolloutStatistics
from corral.control.collect.turns import link
from corral.control.envs.base import Envs, Step
from corral.control.policies.actor_critic_team import ActorCriticTeam


class _Moves(NamedTuple):
    """One role's side of some steps. Each array is [time, columns, ...], as in `Rollout`."""

    inputs: ndarray
    masks: ndarray
    states: ndarray
    actions: ndarray
    log_probs: ndarray


class _Waiting(NamedTuple):
    """The moves that the last rollout ended too soon to see answered, as one more step before this one."""

    moves: _Moves
    acts: ndarray
    rewards: ndarray


class _Played(NamedTuple):
    """The team's side. Rows are [time * envs, ...], and the first four go on to the step after the last."""

    raw: list[ndarray]
    normalized: list[ndarray]
    masks: ndarray
    learns: ndarray
    """[rows, agents]: who acts, and is no frozen opponent."""
    rewards: ndarray
    terminated: ndarray
    next_observations: ndarray
    next_masks: ndarray


class TeamStepper:
    def __init__(
        self, envs: Envs, policy: ActorCriticTeam, rng: np.random.Generator, seats: Seats | None
    ) -> None:
        self._envs, self._policy, self._spec, self.seats = envs, policy, policy.spec, seats
        self._roles = [_Role(policy, role, envs.count, rng) for role in range(len(policy.roles))]
        if seats:
            seats.deal(np.arange(envs.count))

    def reset(self, seed: int) -> None:
        self._envs.reset(seed)
        for role in self._roles:
            role.start()
        if self.seats:
            self.seats.deal(np.arange(self._envs.count))

    def roll_out(self, actors: Sequence[Any], steps: int) -> tuple[list[Rollout], RolloutStatistics]:
        """Each of `actors` is a role's policy, or anything with its `sample_actions` and `values_by_step`."""
        looks, results = [self._look()], []
        for _ in range(steps):
            results.append(self._step(actors))
            looks.append(self._look())
        observations, masks, learns = map(np.concatenate, zip(*looks, strict=True))
        outcomes = [(own.rewards, own.terminated, own.next_observations, own.next_masks) for own in results]
        raw, normalized = self._spec.split(observations), self._policy.preprocessor.normalize(observations)
        played = _Played._make(
            [raw, normalized, masks, learns, *map(np.concatenate, zip(*outcomes, strict=True))]
        )

        rollouts = [role.finish(actor, played) for role, actor in zip(self._roles, actors, strict=True)]
        taken = len(played.rewards)
        moments = [role.moments(played) for role in self._roles]
        if self._spec.state:
            moments.append(
                self._policy.preprocessor.parts[-1].moments_of(raw[-1][:taken], np.ones(taken, bool))
            )
        episodes = [episode for step in results for episode in step.episodes]
        return rollouts, RolloutStatistics(episodes, moments, taken)

    def _look(self) -> tuple[ndarray, ndarray, ndarray]:
        envs = self._envs
        present = self._spec.split_masks(envs.masks).present
        return envs.observations, envs.masks, present & ~self.seats.frozen if self.seats else present

    def _step(self, actors: Sequence[Any]) -> Step:
        envs, spec = self._envs, self._spec
        actions = np.zeros((envs.count, spec.action_spans[-1].stop), np.float32)
        parts, flags = spec.split(envs.observations), spec.split_masks(envs.masks)
        for role, actor in zip(self._roles, actors, strict=True):
            role.act(actor, parts, flags, actions)
        if self.seats:
            self.seats.overrule(actions, envs.observations, envs.masks)
        step = envs.step(actions)
        if self._policy.is_recurrent:
            for role in self._roles:
                role.forget(step.terminated | spec.split_masks(step.next_masks).truncated)
        if self.seats and step.episodes:
            self.seats.deal(step.ended.nonzero()[0])
        return step


class _Role:
    """Column `member * envs + env` is that member in that env."""

    def __init__(self, team: ActorCriticTeam, role: int, count: int, rng: np.random.Generator) -> None:
        self._team, self._policy, self._members = team, team.roles[role], team.members(role)
        self._count, self._rng = count, rng
        self.start()

    def start(self) -> None:
        self._state = self._policy.initial_state(len(self._members) * self._count)
        self._acted: list[tuple[ndarray, ...]] = []
        self._waiting: _Waiting | None = None

    def act(self, actor: Any, parts: Sequence[ndarray], flags: Any, actions: ndarray) -> None:
        """Write the members' `actions`. It is quicker to act for the absent too than to leave them out."""
        raw, masks = (np.concatenate([own[agent] for agent in self._members]) for own in (parts, flags.legal))
        noise, state = self._policy.actions.noise(self._rng, len(raw)), self._state
        rows, log_probs, next_state = actor.sample_actions(raw, masks, noise, state)
        if self._policy.is_recurrent:
            self._state = np.where(self._columns(flags.present.T)[0, :, None], next_state, state)
        self._acted.append((masks, state, rows, log_probs, self._state))
        for agent, own in zip(self._members, rows.reshape(len(self._members), self._count, -1), strict=True):
            actions[:, self._team.spec.action_spans[agent]] = own

    def forget(self, leaves: ndarray) -> None:
        self._state = self._state * ~self._columns(leaves.T)[0, :, None]

    def moments(self, played: _Played) -> Any:
        raw, learns = self._columns(played.raw)[:-1], self._columns(played.learns.T)[:-1]
        return self._policy.preprocessor.moments_of(raw, learns)

    def finish(self, actor: Any, played: _Played) -> Rollout:
        masks, states, actions, log_probs, next_states = map(np.array, zip(*self._acted, strict=True))
        self._acted = []
        inputs = self._inputs(played.normalized, self._team.spec.split_masks(played.masks).present)
        moves = _Moves(inputs[:-1], masks, states, actions, log_probs)
        acts, rewards, terminated = (
            self._columns(own.T) for own in (played.learns, played.rewards, played.terminated)
        )
        truncated, final_values = self._time_limits(actor, played, next_states)
        values = actor.values_by_step(inputs, np.concatenate([states, self._state[None]]))
        events = [acts, values, rewards, terminated, truncated, final_values]
        if self._team.spec.takes_turns:
            moves, events = self._after_waiting(actor, moves, events)
        linked = link(*events)
        if self._team.spec.takes_turns:
            self._keep_waiting(moves, events[0][:-1] & ~linked.is_whole, linked.rewards)
        outcomes = linked.rewards, linked.terminated, linked.ended, linked.is_whole, linked.next_values
        return _without_gaps(Rollout._make([*moves, events[1][:-1], *outcomes]))

    def _time_limits(self, actor: Any, played: _Played, next_states: ndarray) -> tuple[ndarray, ndarray]:
        """Where members met one, and the value of the final state there, which still counts."""
        flags = self._team.spec.split_masks(played.next_masks)
        truncated = self._columns(flags.truncated.T)
        values = np.zeros(truncated.shape, np.float32)
        if len(times := np.flatnonzero(truncated.any(axis=1))):
            rows = (times[:, None] * self._count + np.arange(self._count)).ravel()
            finals = self._team.preprocessor.normalize(played.next_observations[rows])
            inputs = self._inputs(finals, (flags.present | flags.truncated)[rows])
            values[times] = actor.values_by_step(inputs, next_states[times])
        return truncated, values

    def _after_waiting(
        self, actor: Any, moves: _Moves, events: list[ndarray]
    ) -> tuple[_Moves, list[ndarray]]:
        blanks = [np.zeros_like(own[:1]) for own in events]
        first = _Moves._make(own[:1] for own in moves)
        if waiting := self._waiting:
            first = waiting.moves
            blanks[:3] = waiting.acts, actor.values_by_step(first.inputs, first.states), waiting.rewards
        joined = [np.concatenate(pair) for pair in zip([*first, *blanks], [*moves, *events], strict=True)]
        return _Moves._make(joined[: len(moves)]), joined[len(moves) :]

    def _keep_waiting(self, moves: _Moves, is_waiting: ndarray, rewards: ndarray) -> None:
        place = is_waiting.argmax(axis=0)[None], np.arange(is_waiting.shape[1])
        kept = _Moves._make(own[place] for own in moves)
        self._waiting = _Waiting(kept, is_waiting[place], rewards[place] * is_waiting[place])

    def _inputs(self, parts: Sequence[ndarray], seen: ndarray) -> ndarray:
        return self._columns({agent: self._team.inputs(agent, parts, seen) for agent in self._members})

    def _columns(self, by_agent: Any) -> ndarray:
        """From each agent's [time * envs, ...] to the role's [time, columns, ...]."""
        parts = [by_agent[agent] for agent in self._members]
        shape = len(parts[0]) // self._count, self._count, *parts[0].shape[1:]
        return np.concatenate([part.reshape(shape) for part in parts], axis=1)


def _without_gaps(rollout: Rollout) -> Rollout:
    """Gather each column's transitions at its end, since an advantage passes to the row before it."""
    if rollout.valid.all():
        return rollout
    order = np.argsort(rollout.valid, axis=0, kind="stable"), np.arange(rollout.valid.shape[1])
    moved: Rollout = Rollout._make(column[order] for column in rollout)
    return moved._replace(rewards=moved.rewards * moved.valid)
