"""The agents of a team, and where each one lies in the team's rows."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from corral.control.envs.base import AgentSpec, Step
from corral.control.spaces.actions import DiscreteActions
from corral.control.spaces.observations import ObservationCodec
from corral.core.errors import InputError, suggest


class TeamMasks(NamedTuple):
    """What a team's row of masks holds."""

    present: ndarray
    """[rows, agents]: who acts on this observation."""
    truncated: ndarray
    """[rows, agents]: who has just met a time limit, and sees its final observation here."""
    legal: list[ndarray]
    """Each agent's action mask: [rows, outputs], or [rows, 0]."""


class TeamSpec:
    """As `AgentSpec`, for a team, whose row holds the rows of all its agents, side by side.

    A row of observations is bytes, and ends with the state's if that is wanted. A row of actions has each
    choice as one-hot, and each Box action between -1 and 1.
    """

    def __init__(self, agents: Mapping[Hashable, AgentSpec], state: ObservationCodec | None) -> None:
        self.names, self.agents = list(agents), list(agents.values())
        self.agent_names = [str(name) for name in agents]
        self.state = state
        self.codecs = [agent.observation_codec for agent in self.agents] + ([state] if state else [])
        self.action_widths = [agent.action_codec.outputs for agent in self.agents]
        self.action_width = sum(self.action_widths)
        self._blanks = [codec.zeros(1) for codec in self.codecs]
        self._edges = list(accumulate((blank.nbytes for blank in self._blanks), initial=0))
        options = [agent.action_codec.outputs if agent.mask_source else 0 for agent in self.agents]
        self._mask_edges = list(accumulate([0, len(agents), len(agents), *options]))

    def blank_rows(self, count: int) -> tuple[ndarray, ndarray]:
        """Observations and masks, in which nobody is present."""
        masks = np.ones((count, self._mask_edges[-1]), bool)
        masks[:, : 2 * len(self.agents)] = False
        return np.zeros((count, self._edges[-1]), np.uint8), masks

    def split(self, observations: ndarray) -> list[ndarray]:
        """Views of each part, as its own codec lays it out."""
        parts = zip(pairwise(self._edges), self._blanks, strict=True)
        return [observations[:, start:stop].view(blank.dtype) for (start, stop), blank in parts]

    def split_masks(self, masks: ndarray) -> TeamMasks:
        present, truncated, *legal = (masks[:, start:stop] for start, stop in pairwise(self._mask_edges))
        return TeamMasks(present, truncated, legal)

    def to_env(self, rows: ndarray, masks: ndarray) -> list[dict[Hashable, Any]]:
        actions, start = [], 0
        for agent in self.agents:
            codec = agent.action_codec
            own = rows[:, start : start + codec.outputs]
            actions.append(codec.to_env(codec.best(own) if isinstance(codec, DiscreteActions) else own))
            start += codec.outputs
        return self.by_env(actions, masks)

    def by_env(self, actions: Sequence[ndarray], masks: ndarray) -> list[dict[Hashable, Any]]:
        """From a batch of actions for each agent, to a dict for each env of those who are present."""
        own = [agent.action_codec.split(batch) for agent, batch in zip(self.agents, actions, strict=True)]
        return [
            {name: own[place][env] for place, name in enumerate(self.names) if present[place]}
            for env, present in enumerate(self.split_masks(masks).present.tolist())
        ]

    def has_departure(self, step: Step) -> ndarray:
        return (step.terminated | self.split_masks(step.next_masks).truncated).any(axis=1)

    def never_empty(self, masks: ndarray) -> ndarray:
        return masks  # A team's envs never write an empty mask.


def group_of(name: Hashable) -> str:
    """agent_0 and agent_1 are of the group agent."""
    return re.sub(r"[_-]?\d+$", "", str(name)) or "agent"


def choose(names: Sequence[Hashable], wanted: Iterable[str], key: str) -> list[int]:
    """The indices of the agents that `wanted` names, each by itself or by its group."""
    chosen: set[int] = set()
    for word in wanted:
        found = {index for index, name in enumerate(names) if word in (str(name), group_of(name))}
        if not found:
            known = [*map(str, names), *map(group_of, names)]
            raise InputError(f"{key} names '{word}', which is no agent or group.{suggest(word, known)}")
        chosen |= found
    return sorted(chosen)
