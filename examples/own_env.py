"""Train on an env of your own, and export the policy. Kill it at any moment: run again, it resumes."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import corral

RUN, EXPORT = Path("runs/thermostat"), Path("thermostat.onnx")


class Thermostat(gym.Env):
    """Hold a room at 21 degrees with a heater of 0 to 3 kW, whatever the weather."""

    observation_space = gym.spaces.Box(-50, 80, (2,))  # Inside and outside.
    action_space = gym.spaces.Box(0, 3, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.inside, self.outside, self.hours = *self.np_random.uniform([10, -5], [25, 15]), 0
        return np.float32([self.inside, self.outside]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.inside += action[0] - 0.1 * (self.inside - self.outside)
        self.hours += 1
        return np.float32([self.inside, self.outside]), -abs(self.inside - 21), False, self.hours == 48, {}


if __name__ == "__main__":
    if RUN.exists():
        corral.resume(RUN)
    else:
        corral.train(corral.PPOConfig(env=Thermostat, gamma=0.9, stop={"steps": 50_000}), RUN)
    print(f"Degrees off, on average: {-corral.evaluate(RUN).mean / 48:.2f}")
    EXPORT.unlink(missing_ok=True)
    corral.export(RUN, EXPORT)
