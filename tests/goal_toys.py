"""Goal envs whose relabelled transitions can be worked out by hand."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Corridor(gymnasium.Env):
    """Whatever it does, the agent moves one place on. Episode e starts at 100 e, and lasts 6 steps.

    `ending` says how reaching a goal ends one: never, "stated" by compute_terminated, or "silently".
    It is "overruled" if compute_terminated says that it does, and it does not.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, ending=None, goal=50, pit=None, bonus=0.0, is_continuous=False):
        place = spaces.Box(0, np.inf, (1,))
        self.observation_space = spaces.Dict(achieved_goal=place, desired_goal=place, observation=place)
        self.action_space = spaces.Box(-1, 1, (1,)) if is_continuous else self.action_space
        self._ending, self._goal, self._pit, self._bonus, self._start = ending, goal, pit, bonus, 0
        if ending in ("stated", "overruled"):  # As in many envs, it gives one wrong answer for a batch.
            self.compute_terminated = lambda achieved, desired, info: bool(np.all(achieved == desired))

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (achieved != desired).any(-1)

    def reset(self, *, seed=None, options=None):
        self._start, self._t = self._start + 100, 0
        return self._observe(), {}

    def step(self, action):
        self._t += 1
        is_there = self._t == self._goal
        terminated = (self._ending in ("stated", "silently") and is_there) or self._t == self._pit
        return (
            self._observe(),
            is_there - 1.0 + self._bonus,
            terminated,
            self._t == 6,
            {"is_success": is_there},
        )

    def _observe(self):
        place, goal = np.float32([self._start + self._t]), np.float32([self._start + self._goal])
        return {"achieved_goal": place, "desired_goal": goal, "observation": place}


class Distances(Corridor):
    """It ends near the goal, which its reward does not tell from other places."""

    def __init__(self, goal, reports=True):
        super().__init__(goal=goal)
        self._reports = reports

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)

    def step(self, action):
        observation, *_ = super().step(action)
        distance = abs(self._goal - self._t)
        return (
            observation,
            -distance,
            distance <= 1,
            False,
            {"is_success": distance <= 1} if self._reports else {},
        )


class Filmed(Corridor):
    """It also shows two frames, as bright as the last step's number and this one's."""

    def __init__(self):
        super().__init__()
        self.observation_space["video"] = spaces.Box(0, 255, (2, 8, 8), np.uint8)

    def _observe(self):
        return super()._observe() | {
            "video": np.uint8([np.full((8, 8), max(self._t - k, 0)) for k in (1, 0)])
        }
