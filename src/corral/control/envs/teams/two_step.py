"""The two-step game of Rashid et al. (2018), a test of whether agents can coordinate."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces
from pettingzoo import ParallelEnv

_START, _SAFE, _RISKY, _OVER = range(4)
_SAFE_PAYOFF, _RISKY_PAYOFFS = 7, ((0, 1), (1, 8))


class TwoStep(ParallelEnv):  # type: ignore[misc]
    """agent_0's first action picks a branch. One pays 7, and the other 8 only if both then take action 1.

    Both agents see where the game stands, and each gets half of the payoff.
    """

    def __init__(self) -> None:
        self.metadata = {"name": "two_step"}
        self.possible_agents = ["agent_0", "agent_1"]
        self.observation_spaces = {agent: spaces.Discrete(4) for agent in self.possible_agents}
        self.action_spaces = {agent: spaces.Discrete(2) for agent in self.possible_agents}

    def observation_space(self, agent: str) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], ...]:
        self.agents, self._stage = list(self.possible_agents), _START
        return self._for_both(_START), self._for_both({})

    def step(self, actions: Mapping[str, int]) -> tuple[dict[str, Any], ...]:
        first, second = (int(actions[agent]) for agent in self.possible_agents)
        if self._stage == _START:
            payoff, self._stage = 0, _RISKY if first else _SAFE
        else:
            payoff = _SAFE_PAYOFF if self._stage == _SAFE else _RISKY_PAYOFFS[first][second]
            self.agents, self._stage = [], _OVER
        return tuple(map(self._for_both, (self._stage, payoff / 2, self._stage == _OVER, False, {})))

    def _for_both(self, value: Any) -> dict[str, Any]:
        return dict.fromkeys(self.possible_agents, value)
