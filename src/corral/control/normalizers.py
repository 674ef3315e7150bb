"""Running statistics that keep observations and rewards near unit scale."""

import numpy as np
from numpy import ndarray

from corral.core.protocols import State

_EPSILON = 1e-8
_CLIP = np.float32(10)


class Moments:
    """The exact mean and variance of all rows seen, merged a batch at a time (Chan et al. 1979)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count = 0
        self.mean = np.zeros(shape)
        self.variance = np.ones(shape)

    def update(self, rows: ndarray) -> None:
        if len(rows):
            self._add(len(rows), rows.mean(axis=0, dtype=np.float64), rows.var(axis=0, dtype=np.float64))

    def merge(self, other: "Moments") -> None:
        if other.count:
            self._add(other.count, other.mean, other.variance)

    def _add(self, count: int, mean: ndarray, variance: ndarray) -> None:
        self.count += count
        share, shift = count / self.count, mean - self.mean
        self.variance = (1 - share) * self.variance + share * variance + share * (1 - share) * shift**2
        self.mean = self.mean + share * shift

    def state_dict(self) -> State:
        return {"count": self.count, "mean": np.array(self.mean), "variance": np.array(self.variance)}

    def load_state_dict(self, state: State) -> None:
        self.count, self.mean, self.variance = state["count"], state["mean"], state["variance"]


class ObservationNormalizer(Moments):
    """Standardises to within 10 deviations. Calling it changes no statistic."""

    def __init__(self, size: int) -> None:
        super().__init__((size,))
        self._refresh()

    def __call__(self, observations: ndarray) -> ndarray:
        return np.minimum(np.maximum((observations - self._shift) * self._scale, -_CLIP), _CLIP)

    def _add(self, count: int, mean: ndarray, variance: ndarray) -> None:
        super()._add(count, mean, variance)
        self._refresh()

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._refresh()

    def _refresh(self) -> None:
        self._shift = self.mean.astype(np.float32)
        self._scale = (1 / np.sqrt(self.variance + _EPSILON)).astype(np.float32)


class RewardScaler(Moments):
    """Divides rewards by the root mean square of their discounted sums, so that values are near unit scale.

    The usual standard deviation is 0 for a constant return, and needs a clip that can change the best policy.
    """

    def __init__(self, env_count: int, gamma: float) -> None:
        super().__init__(())
        self._gamma = gamma
        self._sums = np.zeros(env_count)

    def update_and_scale(self, rewards: ndarray, ended: ndarray, valid: ndarray) -> ndarray:
        """Each argument is [time, envs]."""
        sums, decays = np.empty(rewards.shape), self._gamma * ~ended
        for t in range(len(rewards)):
            sums[t] = self._sums + rewards[t]
            self._sums = sums[t] * decays[t]
        self.update(sums[valid])
        return rewards / np.sqrt(self.variance + self.mean**2 + _EPSILON**2)

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._sums = np.zeros_like(self._sums)  # The envs start new episodes.
