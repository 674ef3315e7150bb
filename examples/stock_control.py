"""An env that Corral compiles: order stock for a shop, with a delay, a fee an order and busy weekends."""

from typing import Any

import gymnasium as gym
import numpy as np

import corral

ON_HAND, WEEKDAY, ON_ORDER = range(3)  # The state ends with the orders on their way, soonest first.
DEMAND = (3, 3, 3, 4, 6, 10, 8)  # Its mean on each day of the week.
CASE = 10


class Shop(corral.CompiledEnv):
    """Each day, order 0 to 4 cases. Customers who find the shelf empty are lost."""

    action_space = gym.spaces.Discrete(5)
    max_episode_steps = 91

    def __init__(self, delay: int = 2, margin: float = 2.0, fee: float = 12.0, shelf: int = 60) -> None:
        self.margin, self.fee, self.shelf = margin, fee, shelf
        self.state_size = ON_ORDER + delay
        self.observation_space = gym.spaces.Box(0, shelf, (self.state_size,))

    def start(self, state: np.ndarray, rng: Any) -> None:
        state[ON_HAND], state[WEEKDAY] = rng.integers(self.shelf // 2), rng.integers(7)

    def advance(self, state: np.ndarray, action: int, rng: Any) -> tuple[float, bool]:
        stock = min(state[ON_HAND] + state[ON_ORDER], self.shelf)
        for day in range(ON_ORDER, len(state) - 1):
            state[day] = state[day + 1]
        state[-1] = CASE * action
        sold = min(stock, rng.poisson(DEMAND[int(state[WEEKDAY])]))
        state[ON_HAND], state[WEEKDAY] = stock - sold, (state[WEEKDAY] + 1) % 7
        return self.margin * sold - 0.1 * state[ON_HAND] - self.fee * (action > 0), False

    def mask(self, state: np.ndarray) -> tuple[bool, ...]:
        """An order must fit on the shelf, with all that is on its way."""
        room = self.shelf - state[ON_HAND] - state[ON_ORDER:].sum()
        return True, room >= CASE, room >= 2 * CASE, room >= 3 * CASE, room >= 4 * CASE


if __name__ == "__main__":
    run = corral.train(corral.PPOConfig(env=Shop, gamma=0.95, stop={"steps": 100_000}), "runs/shop")
    print(f"Profit a day: {corral.evaluate(run).mean / 91:.2f}")
