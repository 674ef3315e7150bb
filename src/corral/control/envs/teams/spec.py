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
from corral.control.spaces.storage import layout
from corral.core.errors import InputError, suggest
from corral.core.log import log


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

    A row of observations is bytes, and ends with the state's if that is wanted. The envs take rows of
    actions as policies sample them. Replay keeps wider ones, in which each choice is one-hot.
    """

    def __init__(
        self, agents: Mapping[Any, AgentSpec], state: ObservationCodec | None, takes_turns: bool = False
    ) -> None:
        self.takes_turns = takes_turns
        """Whether one agent acts at a time. Then one that is not present may only be waiting."""
        self.names, self.agents = list(agents), list(agents.values())
        self.agent_names = [str(name) for name in agents]
        self.state = state
        self.codecs = [agent.observation_codec for agent in self.agents] + ([state] if state else [])
        self.action_widths = [agent.action_codec.outputs for agent in self.agents]
        self.action_width = sum(self.action_widths)
        edges = list(accumulate((agent.action_codec.width for agent in self.agents), initial=0))
        self.action_spans = [slice(start, stop) for start, stop in pairwise(edges)]
        """Where each agent's action lies in a row that the envs take."""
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

    def only(self, agents: ndarray, masks: ndarray) -> ndarray:
        """A copy, in which nobody is present but those whom `agents` marks."""
        masks = masks.copy()
        self.split_masks(masks).present[:] &= agents
        return masks

    def to_env(self, rows: ndarray, masks: ndarray) -> ndarray:
        """From replay's rows."""
        actions, start = [], 0
        for agent in self.agents:
            codec = agent.action_codec
            own = rows[:, start : start + codec.outputs]
            actions.append(codec.best(own) if isinstance(codec, DiscreteActions) else own)
            start += codec.outputs
        return np.concatenate(actions, axis=1)

    def by_env(self, actions: ndarray, masks: ndarray) -> list[dict[Hashable, Any]]:
        """For each env, the action of each agent who is present, in its own space."""
        codecs = zip((agent.action_codec for agent in self.agents), self.action_spans, strict=True)
        own = [codec.split(codec.to_env(actions[:, span])) for codec, span in codecs]
        return [
            {name: own[place][env] for place, name in enumerate(self.names) if present[place]}
            for env, present in enumerate(self.split_masks(masks).present.tolist())
        ]

    def describe(self) -> None:
        log.info(f"Agents{', who take turns' if self.takes_turns else ''}: {', '.join(self.agent_names)}")
        if sources := sorted({agent.mask_source for agent in self.agents if agent.mask_source}):
            log.info(f"Obeying the action masks from the env's {' and '.join(sources)}")
        elif self.takes_turns:
            log.info("No action masks are in use, so every move counts as legal.")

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


def chosen_by(names: Sequence[Hashable], setting: bool | Iterable[str], key: str) -> list[int]:
    """As `choose`, where true is everybody."""
    if isinstance(setting, bool):
        return list(range(len(names))) if setting else []
    return choose(names, setting, key)


def traits_of(team: TeamSpec) -> list[tuple]:
    """For each agent, what must be equal for one policy to play another's part."""
    return [
        (layout(own.observation_codec.space), own.action_codec.space, own.mask_source) for own in team.agents
    ]


def leaders_of(team: TeamSpec, share_parameters: bool | Iterable[str]) -> list[int]:
    """For each agent, the first of those that it shares parameters with."""
    names, sharing = team.names, chosen_by(team.names, share_parameters, "share_parameters")
    first: dict[str, int] = {}
    leaders = [first.setdefault(group_of(name), i) if i in sharing else i for i, name in enumerate(names)]
    traits = traits_of(team)
    for agent, leader in enumerate(leaders):
        if traits[agent] != traits[leader]:
            raise InputError(
                f"{names[agent]} and {names[leader]} cannot share parameters: they differ in their spaces or "
                "their masks. Name only agents that are alike in share_parameters."
            )
    if sharing and len(set(leaders)) == len(names):
        raise InputError(
            f"share_parameters finds no two agents of one group among {', '.join(map(str, names))}. "
            "A group is the agents whose names differ only in a final number. Name them so, as in "
            "player_0 and player_1, or set share_parameters=false."
        )
    return leaders


def sides_of(names: Sequence[Hashable]) -> dict[str, list[int]]:
    """Who plays together in a game: each group or, if there is only one, each agent alone."""
    sides: dict[str, list[int]] = {}
    is_one_group = len(set(map(group_of, names))) == 1
    for index, name in enumerate(names):
        sides.setdefault(str(name) if is_one_group else group_of(name), []).append(index)
    return sides
