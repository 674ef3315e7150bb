"""A new algorithm in a package of its own: pip install ./examples/plugin, then corral train cem.

The cross-entropy method tries random linear policies, and moves towards the best of them.
"""

from typing import Any, Self

import gymnasium as gym
import numpy as np

import corral


class CEMConfig(corral.RunConfig):
    algorithm: str = "cem"
    env: str = "CartPole-v1"
    """A Gymnasium id, with a vector of observations and discrete actions."""
    lr: float = 0.7
    """The share of the way that the weights move towards the best candidates'."""
    candidates: int = 20
    """Policies that each step tries, for an episode each."""


class LinearPolicy:
    kind = "corral_cem:LinearPolicy"

    def __init__(self, weights: np.ndarray) -> None:
        self.weights = weights

    def act(self, observation: np.ndarray, *, deterministic: bool = True) -> int:
        return int(np.argmax(observation @ self.weights))

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights = state["weights"]

    @classmethod
    def from_state(cls, state: dict[str, Any], *, trust_code: bool) -> Self:
        return cls(state["weights"])


class CEM(corral.Algorithm):
    config_class = CEMConfig

    def __init__(self, config: CEMConfig) -> None:
        super().__init__(config)
        self.env = gym.make(config.env)
        self.policy = LinearPolicy(np.zeros((*self.env.observation_space.shape, self.env.action_space.n)))

    def step(self) -> dict[str, Any]:
        weights, count = self.policy.weights, self.config.candidates
        candidates = self.rng.normal(weights, 0.5, (count, *weights.shape))
        seed = int(self.rng.integers(2**31))
        returns, lengths = np.transpose([self.play(LinearPolicy(own), seed) for own in candidates])
        best = candidates[np.argsort(-returns)[: max(count // 5, 1)]]
        self.policy.weights = weights + self.config.lr * (best.mean(0) - weights)
        self.steps, self.updates = self.steps + int(lengths.sum()), self.updates + 1
        return {"episode_return": float(returns.mean())}

    def evaluate(self, episodes: int, seed: int) -> dict[str, list[float]]:
        return {"return": [self.play(self.policy, seed + episode)[0] for episode in range(episodes)]}

    def play(self, policy: LinearPolicy, seed: int) -> tuple[float, int]:
        observation, rewards, is_over = self.env.reset(seed=seed)[0], [], False
        while not is_over:
            observation, reward, terminated, truncated, _ = self.env.step(policy.act(observation))
            rewards.append(reward)
            is_over = terminated or truncated
        return float(sum(rewards)), len(rewards)

    def close(self) -> None:
        self.env.close()
