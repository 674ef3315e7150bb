"""Learn Nim by self-play, and judge the player against a perfect one. It needs the multiagent extra."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

import corral

HEAPS = (2, 3, 4)
MOVES = [(heap, stones) for heap, size in enumerate(HEAPS) for stones in range(1, size + 1)]


class Nim(AECEnv):
    """Each move takes stones from one heap. Whoever takes the last stone wins."""

    def __init__(self) -> None:
        self.metadata = {"name": "nim"}
        # Names that differ only in a number may share a network.
        self.possible_agents = ["player_0", "player_1"]

    def observation_space(self, agent: str) -> spaces.Space:
        heaps = spaces.MultiDiscrete(np.add(HEAPS, 1))
        return spaces.Dict(heaps=heaps, action_mask=spaces.MultiBinary(len(MOVES)))

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(len(MOVES))

    def reset(self, seed: int | None = None, options: dict | None = None) -> None:
        self.heaps, self.agents = np.array(HEAPS), list(self.possible_agents)
        self.agent_selection = self.agents[0]
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = (
            dict.fromkeys(self.agents, False),
            dict.fromkeys(self.agents, False),
        )
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent: str) -> dict:
        legal = [stones <= self.heaps[heap] for heap, stones in MOVES]
        return {"heaps": self.heaps.copy(), "action_mask": np.int8(legal)}

    def step(self, action: int | None) -> None:
        player = self.agent_selection
        if self.terminations[player]:
            self._was_dead_step(action)
            return
        heap, stones = MOVES[action]
        self.heaps[heap] -= stones
        self.agent_selection = "player_1" if player == "player_0" else "player_0"
        if not self.heaps.any():
            self.rewards = {player: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


def perfect(observation: dict, mask: np.ndarray, rng: np.random.Generator) -> int:
    """Leave heaps whose exclusive or is 0. Where no move does, the game is lost anyway."""
    heaps, legal = observation["heaps"], mask.nonzero()[0]
    total = np.bitwise_xor.reduce(heaps)
    winning = [at for at, (heap, stones) in enumerate(MOVES) if heaps[heap] - stones == heaps[heap] ^ total]
    return rng.choice(winning or legal)


if __name__ == "__main__":
    config = corral.load_config(
        "ppo-tic-tac-toe",
        name="nim",
        env=Nim,
        stop={"steps": 60_000},
        eval={"opponents": ["random", perfect], "every_steps": 20_000},
    )
    run = corral.train(config)
    wins = corral.evaluate(run).means["win_as_player_0_against_perfect"]
    print(f"Moving first, it beats a perfect player in {wins:.0%} of games.")

    # To play against it, read one side's moves with input().
    policy, game = corral.load_policy(run), Nim()
    game.reset()
    while game.heaps.any():
        player = game.agent_selection
        move = policy.agents[player].act(game.observe(player))
        game.step(move)
        print(f"{player} leaves {game.heaps}")
