"""Running statistics that keep observations and rewards near unit scale."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from corral.control.spaces.images import Image
from corral.core.log import warn_once
from corral.core.protocols import State
from corral.functional.arrays import Array, like, namespace, on_host

_EPSILON = 1e-8
CLIP = np.float32(10)
# A picture that has hardly moved so far must not be magnified without end. Pixels run from 0 to 1.
_LEAST_PIXEL_VARIANCE = 1e-4
_RECENT_STEPS = 2048
_STALLING_RATIO = 50


@cache
def _kernels() -> Any:
    """Imported late, since a saved policy must load and act without Numba."""
    from corral.control.spaces import kernels

    return kernels


class Moments:
    """The exact mean and variance of all rows seen, merged a batch at a time (Chan et al. 1979).

    They are kept as the latest rows came: in NumPy, or as tensors on those rows' device.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count = 0
        self.mean: Any = np.zeros(shape)
        self.variance: Any = np.ones(shape)

    def update(self, rows: ndarray | Tensor, valid: ndarray | Tensor | None = None) -> None:
        """Take in every row, or those that `valid` marks. It may have several axes, as in [time, envs]."""
        if isinstance(rows, Tensor):
            rows = rows if valid is None else rows[valid]
            if len(rows):
                self._add(len(rows), *torch.var_mean(rows.double(), 0, correction=0)[::-1])
            return
        flags = np.ones(len(rows), bool) if valid is None else on_host(valid).ravel()
        mean, variance = np.zeros(self.mean.shape), np.zeros(self.mean.shape)
        rows = np.ascontiguousarray(rows).reshape(len(flags), mean.size)
        if count := _kernels().find_moments(rows, flags, mean.ravel(), variance.ravel()):
            self._add(count, mean[()], variance[()])  # As scalars, if they have no axis: those add faster.

    def merge(self, other: "Moments") -> None:
        if other.count:
            self._add(other.count, other.mean, other.variance)

    def _add(self, count: int, mean: Any, variance: Any) -> None:
        self.count += count
        if self.count == count:
            self.mean, self.variance = mean, variance
            return
        self.mean, self.variance = like(mean, self.mean), like(mean, self.variance)
        share, shift = count / self.count, mean - self.mean
        self.variance = (1 - share) * self.variance + share * variance + share * (1 - share) * shift**2
        self.mean = self.mean + share * shift

    def state_dict(self) -> State:
        mean, variance = (np.array(on_host(values)) for values in (self.mean, self.variance))
        return {"count": self.count, "mean": mean, "variance": variance}

    def load_state_dict(self, state: State) -> None:
        self.count, self.mean, self.variance = state["count"], state["mean"], state["variance"]


class ObservationNormalizer(Moments):
    """Standardises to within 10 stds. Calling it changes no statistic.

    Each pixel loses its own mean, which removes a still background. But uint8 pixels share the scale of
    their image, so that a thing looks the same wherever it is. Floats may differ in their units, and do not.
    """

    shift: Any
    scale: Any

    def __init__(self, size: int, images: Sequence[Image] = (), categories: Sequence[slice] = ()) -> None:
        super().__init__((size,))
        self._images = [image for image in images if image.brightest]
        self._categories = categories
        self._refresh()

    def __call__(self, observations: Array) -> Array:
        if isinstance(observations, Tensor):
            return self.in_place(observations.clone())
        self._follow(observations)
        return np.minimum(np.maximum((observations - self.shift) * self.scale, -CLIP), CLIP)

    def of_rollout(self, observations: ndarray) -> ndarray:
        """The same as a call, through a kernel."""
        self._follow(observations)
        rows = observations.reshape(-1, len(self.shift))
        results = np.empty(rows.shape, np.float32)
        _kernels().normalize(rows, self.shift, self.scale, CLIP, results)
        return results.reshape(observations.shape)

    def in_place(self, numbers: Tensor) -> Tensor:
        self._follow(numbers)
        return numbers.sub_(self.shift).mul_(self.scale).clamp_(-float(CLIP), float(CLIP))

    def _follow(self, rows: ndarray | Tensor) -> None:
        if self.shift.device != rows.device:  # An array's is the text "cpu", which equals no torch device.
            self.shift, self.scale = like(rows, self.shift), like(rows, self.scale)

    def _add(self, count: int, mean: Any, variance: Any) -> None:
        super()._add(count, mean, variance)
        self._refresh()

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._refresh()

    def _refresh(self) -> None:
        variance = self.variance + _EPSILON
        for image in self._images:
            variance[image.span] = variance[image.span].mean() + _LEAST_PIXEL_VARIANCE
        xp = namespace(variance)
        # An entry that has never varied has no scale, so its size stands in, or a slight change would be
        # magnified 10,000 times. A category has no slight changes, and an unseen one counts as a rare one.
        is_constant = self.variance == 0
        for span in [*self._categories, *(image.span for image in self._images)]:
            is_constant[span] = False
        if xp.count_nonzero(is_constant):
            variance = xp.where(is_constant, (self.mean**2).clip(min=1), variance)
        self.shift = xp.asarray(self.mean, dtype=xp.float32)
        self.scale = xp.asarray(1 / xp.sqrt(variance), dtype=xp.float32)


class RewardScaler(Moments):
    """Divides rewards by the root mean square of their discounted sums, so that values are near unit scale.

    The usual standard deviation is 0 for a constant return, and needs a clip that can change the best policy.
    """

    def __init__(self, gamma: float) -> None:
        super().__init__(())
        self._gamma = gamma
        self.latest = Moments(())
        self._recent = Moments(())
        self.start_episodes()
        _kernels().load()

    def start_episodes(self) -> None:
        self.sums: Any = 0.0

    def update_and_scale(self, rewards: Array, ended: Array, valid: Array) -> Array:
        """Each argument is [time, envs]. What they add to the statistics is kept as `latest`."""
        self.latest = Moments(())
        self.latest.update(self._discounted_sums(rewards, ended), valid)
        self.merge(self.latest)
        return rewards / namespace(rewards).sqrt(self.variance + self.mean**2 + _EPSILON**2)

    def _discounted_sums(self, rewards: Array, ended: Array) -> Array:
        if isinstance(rewards, ndarray):
            sums, self.sums = np.empty(rewards.shape), np.full(rewards.shape[1], self.sums)
            _kernels().discounted_sums(rewards, ended, float(self._gamma), self.sums, sums)
            return sums
        sums, decays = torch.empty_like(rewards), self._gamma * (~ended).to(rewards.dtype)
        for t in range(len(rewards)):
            sums[t] = self.sums + rewards[t]
            self.sums = sums[t] * decays[t]
        return sums

    def _add(self, count: int, mean: Any, variance: Any) -> None:
        """One huge reward stays in the scale for good, and leaves all later ones too small to learn from."""
        super()._add(count, mean, variance)
        self._recent._add(count, mean, variance)
        if self._recent.count < _RECENT_STEPS:
            return
        recent, overall = (float(own.variance + own.mean**2) ** 0.5 for own in (self._recent, self))
        self._recent = Moments(())
        if 0 < recent < overall / _STALLING_RATIO:
            warn_once(
                f"Recent returns are over {_STALLING_RATIO} times smaller than the scale that earlier ones "
                "set, so learning may stall. If the env gives rare, huge rewards, bound them there, or set "
                "clip_rewards=true."
            )
