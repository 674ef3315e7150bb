"""The policy of BC and IQL: an actor-critic that knows its logs' columns, and which episodes it has seen."""

from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from gymnasium.spaces import Box
from numpy import ndarray

from corral.control.config.offline import OfflineModelConfig
from corral.control.envs.base import AgentSpec
from corral.control.export import names as onnx_names
from corral.control.offline import columns as table
from corral.control.offline import fitting
from corral.control.offline.seen import Fingerprints, SeenEpisodes
from corral.control.policies.actor_critic import ActorCriticPolicy
from corral.control.spaces import log_values
from corral.core.errors import InputError, check_format
from corral.core.protocols import State

if TYPE_CHECKING:  # It loads without the reader of logs.
    from corral.data.logs import Logs

FORMAT = 1


class OfflinePolicy(ActorCriticPolicy):
    kind = "offline"
    model_class = OfflineModelConfig

    def __init__(self, spec: AgentSpec, model: Any, normalize_observations: bool) -> None:
        super().__init__(spec, model, normalize_observations)
        self.columns: list[table.Column] = []
        """What an observation holds, if the spaces came from the logs."""
        self.action_names: list[Any] = []
        """What each action is called, if the logs do not just number them from 0."""
        self.roles: dict[str, list[str]] = {}
        """How its logs' columns were mapped."""
        self.seen: list[SeenEpisodes] = []

    def coded(self) -> Self:
        """The same network, taking and giving only the numbers of its spaces."""
        plain = copy(self)
        plain.columns, plain.action_names, plain.roles = [], [], {}
        return plain

    def act(self, observation: Any, **settings: Any) -> Any:
        """As any policy's. An observation may also be a dict, a row or a frame of the logs' columns."""
        action = super().act(self._observed(observation), **settings)
        if not self.action_names:
            return action
        return np.array(self.action_names)[action] if np.ndim(action) else self.action_names[action]

    def log_prob(self, observation: Any, action: Any, **settings: Any) -> Any:
        if self.action_names:
            action = self._action_codes(np.array(action, object).ravel())
        return super().log_prob(self._observed(observation), action, **settings)

    def _observed(self, observation: Any) -> Any:
        if isinstance(observation, list) and observation and isinstance(observation[0], Mapping):
            observation = {key: [row.get(key) for row in observation] for key in observation[0]}
        is_named = (
            isinstance(observation, Mapping) or hasattr(observation, "columns") or _is_named_row(observation)
        )
        names, space = self.roles.get("obs", []), self.observation_space
        if is_named and (self.columns or (isinstance(space, Box) and (len(names),) == space.shape)):
            columns = self.columns or [table.Column(name, 1, None) for name in names]
            values, is_many = table.from_record(columns, observation)
        elif not self.columns:
            return observation
        else:
            given, widths = np.array(observation, object), [column.width for column in self.columns]
            is_many = given.ndim > 1 or (sum(widths) == 1 and given.size > 1)
            if given.size != (len(given) if is_many else 1) * sum(widths):
                wanted = ", ".join(column.name for column in self.columns)
                raise InputError(f"An observation has {sum(widths)} values, or is a dict with: {wanted}.")
            values = table.from_logs(self.columns, [""] * sum(widths), given.reshape(-1, sum(widths)))
        batch = log_values.to_batch(self.observation_space, values)
        if is_many:
            return batch
        return {key: part[0] for key, part in batch.items()} if isinstance(batch, dict) else batch[0]

    def _action_codes(self, actions: ndarray) -> ndarray:
        """-1 for a name that it does not know."""
        places = {table.as_text(name): place for place, name in enumerate(self.action_names)}
        return np.array([places.get(table.as_text(action), -1) for action in actions])

    # Logs

    def values_in(self, logs: "Logs", owner: str) -> ndarray:
        """The logs' states, as the numbers of its space."""
        assert logs.states
        if self.columns:
            return table.from_logs(self.columns, logs.states.names, logs.states.values)
        own, given = list(self.roles.get("obs", ())), list(logs.roles["obs"])
        if own != given and sorted(own) == sorted(given) and isinstance(self.observation_space, Box):
            raise InputError(
                f"{owner} learned from obs={','.join(own)}, and here obs is {','.join(given)}. "
                "Give the columns in its order."
            )
        return fitting.observation_values(logs, self.observation_space, owner)

    def actions_in(self, logs: "Logs") -> ndarray:
        assert logs.actions is not None
        if not (self.action_names or logs.actions.dtype == object):
            return logs.actions
        names, codes = logs.action_names()
        return self._action_codes(np.array(names, object))[codes, None]

    def fingerprints_in(self, logs: "Logs", owner: str) -> Fingerprints:
        fitting.require_roles(logs, owner, "--column ")
        numbers, episodes = (self.values_in(logs, owner), self.actions_in(logs)), logs.episodes
        return Fingerprints.of(*numbers, episodes.t, episodes.sum(logs.rewards))

    def remember(self, episodes: SeenEpisodes) -> None:
        for at, earlier in enumerate(self.seen):
            if np.array_equal(earlier.wholes, episodes.wholes):
                self.seen[at] = earlier._replace(is_seen=earlier.is_seen | episodes.is_seen)
                return
        self.seen.append(episodes)

    # Saving

    def export(self, path: Path, *, merge_lora: bool) -> None:
        ActorCriticPolicy.export(self.coded(), path, merge_lora=merge_lora)
        texts = {column.name: column.texts for column in self.columns if column.texts is not None}
        onnx_names.add(path, texts, self._fills(), self.action_names)

    def _fills(self) -> dict[tuple[str, ...], list[float]]:
        """By the path of an input, what stands in for each of its numbers. NaN where nothing does."""
        fills: dict[tuple[str, ...], list[float]]
        fills = {(own.name,): [own.fill] for own in self.columns if own.fill is not None}
        if not fills or any(column.texts is not None for column in self.columns):
            return fills
        return {
            (): [np.nan if own.fill is None else own.fill for own in self.columns for _ in range(own.width)]
        }

    def state_dict(self) -> State:
        logs = {
            "format": FORMAT,
            "columns": [column._asdict() for column in self.columns],
            "action_names": self.action_names,
            "roles": self.roles,
            "seen": [episodes._asdict() for episodes in self.seen],
        }
        return super().state_dict() | {"logs": logs}

    def load_state_dict(self, state: State) -> None:
        logs = state["logs"]
        check_format(logs["format"], FORMAT, "The policy's record of its logs")
        columns = [table.Column(**column) for column in logs["columns"]]
        theirs, own = ([column[:3] for column in listed] for listed in (columns, self.columns))
        if self.seen and (theirs, logs["action_names"]) != (own, self.action_names):
            raise InputError(
                "The saved policy does not fit: it learned from other columns, texts or actions than these "
                "logs have, or only one of the two has an env. To go on with other logs, use init_from."
            )
        super().load_state_dict(state)
        self.columns, self.action_names = columns, logs["action_names"]
        self.roles = self.roles or logs["roles"]
        for episodes in logs["seen"]:
            self.remember(SeenEpisodes(**episodes))


def _is_named_row(observation: Any) -> bool:
    """Of a pandas frame."""
    return hasattr(observation, "iloc") and all(isinstance(key, str) for key in observation.index)
