"""Fixed opponents for a game, and a match between one of them and a team's policy."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from corral.control.config.team import RANDOM
from corral.control.envs.teams.spec import TeamSpec, traits_of
from corral.control.policies.team import TeamPolicy
from corral.control.spaces.log_values import action_values, box_columns
from corral.core import references, registry
from corral.core.errors import InputError, describe, expanded
from corral.runtime.seeds import derive_seed
from corral.runtime.storage.policies import find_policy


class _Scripted:
    """Has the methods of a `TeamPolicy` that a match needs."""

    def __init__(self, spec: TeamSpec, function: Callable[..., Any] | None) -> None:
        """Without a function it plays at random."""
        self._spec, self._function = spec, function
        self.envs: Any = None

    def initial_state(self, count: int) -> ndarray:
        return np.zeros(0)

    def act_flat(
        self, observations: ndarray, masks: ndarray, state: ndarray, rng: np.random.Generator
    ) -> tuple[ndarray, ndarray]:
        flags = self._spec.split_masks(masks)
        actions = np.zeros((len(masks), self._spec.action_spans[-1].stop), np.float32)
        for env, agent in zip(*flags.present.nonzero(), strict=True):
            codec, legal = self._spec.agents[agent].action_codec, flags.legal[agent][env : env + 1]
            row = self._ask(env, agent, legal[0], rng) if self._function else codec.uniform(rng, legal)
            actions[env, self._spec.action_spans[agent]] = row
        return actions, state

    def _ask(self, env: int, agent: int, legal: ndarray, rng: np.random.Generator) -> ndarray:
        assert self._function
        name, codec = self._spec.names[agent], self._spec.agents[agent].action_codec
        source = f"eval.opponents: {references.name_of(self._function)}(observation, mask, rng)"
        try:
            action = self._function(self.envs.latest[env][name], legal.copy() if legal.size else None, rng)
            values, is_box = action_values(codec.space, action, 1), box_columns(codec.space)
        except Exception as error:
            raise InputError(f"{source} must return an action for {name}. {describe(error)}") from error
        rows = [(values[:, is_box] - codec.box.center) / codec.box.scale] if codec.box else []
        if choices := codec.choices:
            rows.append(choices.from_env(values[:, ~is_box]))
            is_inside = choices.holds(values[:, ~is_box])[0]
            if not is_inside or (legal.size and np.any(choices.one_hot(rows[-1]) > legal)):
                raise InputError(f"{source} gave {action!r}, which {name} may not take there.")
        return np.hstack(rows)


Opponent = TeamPolicy | _Scripted


def opponent_for(name: Any, policy: TeamPolicy, network: Any) -> Opponent:
    """From an entry of `eval.opponents`. A run may have the user's own network only if that is `network`."""
    if name == RANDOM:
        return _Scripted(policy.spec, None)
    if references.is_code(name):
        return _Scripted(policy.spec, references.resolve(name, "eval.opponents"))
    try:
        state = (saved := find_policy(expanded(name))).held_policy()
    except InputError as error:
        raise InputError(f"eval.opponents takes random, file.py:function or a run. {error}") from error
    if "agents" in state and (kind := registry.POLICIES.get(saved.manifest.policy)):
        has_own_network = state["policies"][0]["model"]["network"]
        load = references.resolve(kind, "policy").from_state
        opponent = load(state, trust_code=False, network=network if has_own_network else None)
        if opponent.spec.names != policy.spec.names:
            raise InputError(
                f"eval.opponents: {name} was not trained on a game with these agents. Its are "
                f"{opponent.spec.names}, and here they are {policy.spec.names}."
            )
        if traits_of(opponent.spec) == traits_of(policy.spec):
            return opponent
    raise InputError(f"eval.opponents: {name} was not trained on a game with these agents and spaces.")


def labels_of(entries: Sequence[Any]) -> list[str]:
    """A short name for each entry of `eval.opponents`. Where two are alike, all are numbered."""
    names = [references.name_of(own) if references.is_code(own) else Path(own).name for own in entries]
    if len(set(names)) == len(names):
        return names
    return [f"{name}_{number}" for number, name in enumerate(names, start=1)]


class Match:
    """Plays as a policy does. The opponent always samples, or two greedy players would repeat one game."""

    def __init__(self, policy: TeamPolicy, seats: Sequence[int], opponent: Opponent, seed: int) -> None:
        self._players: list[Any] = [policy, opponent]
        self._spec, self._rng = policy.spec, np.random.default_rng(derive_seed(seed, "opponent"))
        self._is_own = np.isin(range(len(policy.agents)), seats)

    def watch(self, envs: Any) -> None:
        """A function is given the env's own observations."""
        if isinstance(self._players[1], _Scripted):
            self._players[1].envs = envs

    def initial_state(self, count: int) -> list[ndarray]:
        return [player.initial_state(count) for player in self._players]

    def act_flat(
        self, observations: ndarray, masks: ndarray, states: list[ndarray], rng: np.random.Generator | None
    ) -> tuple[ndarray, list[ndarray]]:
        sides = zip(self._players, (self._is_own, ~self._is_own), states, (rng, self._rng), strict=True)
        results = [
            player.act_flat(observations, self._spec.only(seats, masks), state, own_rng)
            for player, seats, state, own_rng in sides
        ]
        (own, own_state), (other, other_state) = results
        return own + other, [own_state, other_state]  # Each leaves zeros in the other's seats.
