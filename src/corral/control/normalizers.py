"""Running statistics that keep observations and rewards near unit scale."""

from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from corral.control.images import Image
from corral.core.protocols import State

_EPSILON = 1e-8
CLIP = np.float32(10)
# A picture that has hardly moved so far must not be magnified without end. Pixels run from 0 to 1.
_LEAST_PIXEL_VARIANCE = 1e-4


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
    """Standardises to within 10 deviations. Calling it changes no statistic.

    Each pixel loses its own mean, which removes a still background. But uint8 pixels share the scale of
    their image, so that a thing looks the same wherever it is. Floats may differ in their units, and do not.
    """

    def __init__(self, size: int, images: Sequence[Image] = ()) -> None:
        super().__init__((size,))
        self._images = [image for image in images if image.brightest]
        self._refresh()

    def __call__(self, observations: ndarray) -> ndarray:
        return np.minimum(np.maximum((observations - self.shift) * self.scale, -CLIP), CLIP)

    def _add(self, count: int, mean: ndarray, variance: ndarray) -> None:
        super()._add(count, mean, variance)
        self._refresh()

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._refresh()

    def _refresh(self) -> None:
        variance = self.variance + _EPSILON
        for image in self._images:
            variance[image.span] = variance[image.span].mean() + _LEAST_PIXEL_VARIANCE
        self.shift = self.mean.astype(np.float32)
        self.scale = (1 / np.sqrt(variance)).astype(np.float32)


class RewardScaler(Moments):
    """Divides rewards by the root mean square of their discounted sums, so that values are near unit scale.

    The usual standard deviation is 0 for a constant return, and needs a clip that can change the best policy.
    """

    def __init__(self, gamma: float) -> None:
        super().__init__(())
        self._gamma = gamma
        self.latest = Moments(())
        self.start_episodes()

    def start_episodes(self) -> None:
        self._sums: ndarray | float = 0.0

    def update_and_scale(self, rewards: ndarray, ended: ndarray, valid: ndarray) -> ndarray:
        """Each argument is [time, envs]. What they add to the statistics is kept as `latest`."""
        sums, decays = np.empty(rewards.shape), self._gamma * ~ended
        for t in range(len(rewards)):
            sums[t] = self._sums + rewards[t]
            self._sums = sums[t] * decays[t]
        self.latest = Moments(())
        self.latest.update(sums[valid])
        self.merge(self.latest)
        return rewards / np.sqrt(self.variance + self.mean**2 + _EPSILON**2)
