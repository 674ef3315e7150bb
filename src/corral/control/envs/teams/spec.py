"""The agents of a team, and where each one lies in the team's rows."""

import re
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from corral.control.spaces.actions import ActionCodec
from corral.control.spaces.observations import ObservationCodec
from corral.core.errors import InputError, suggest


class Agent(NamedTuple):
    name: Hashable
    observation_codec: ObservationCodec
    action_codec: ActionCodec
    mask_source: str | None


class Flags(NamedTuple):
    """What a team's row of masks holds."""

    present: ndarray
    """[rows, agents]: who acts on this observation."""
    cut_off: ndarray
    """[rows, agents]: who has just met a time limit, and sees its final observation here."""
    legal: list[ndarray]
    """Each agent's action mask: [rows, outputs], or [rows, 0]."""


class TeamLayout:
    """A team's row of observations is the bytes of each agent's row, and of the state's if that is wanted."""

    def __init__(self, agents: Sequence[Agent], state: ObservationCodec | None) -> None:
        self.agents = agents
        self.state = state
        self.codecs = [*(agent.observation_codec for agent in agents), *([state] if state else [])]
        self._blanks = [codec.zeros(1) for codec in self.codecs]
        self._edges = list(accumulate((blank.nbytes for blank in self._blanks), initial=0))
        options = [agent.action_codec.outputs if agent.mask_source else 0 for agent in agents]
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

    def flags(self, masks: ndarray) -> Flags:
        present, cut_off, *legal = (masks[:, start:stop] for start, stop in pairwise(self._mask_edges))
        return Flags(present, cut_off, legal)

    def to_envs(self, actions: Sequence[ndarray], masks: ndarray) -> list[dict[Hashable, Any]]:
        """From a batch of actions for each agent, to a dict for each env of those who are present."""
        own = [agent.action_codec.split(batch) for agent, batch in zip(self.agents, actions, strict=True)]
        return [
            {agent.name: own[place][env] for place, agent in enumerate(self.agents) if present[place]}
            for env, present in enumerate(self.flags(masks).present.tolist())
        ]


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
