"""Taking stacks of frames apart, so that each is stored once, and putting them together again."""

import numpy as np
from numpy import ndarray

from corral.control.envs.base import AgentSpec
from corral.control.spaces.observations import ObservationCodec
from corral.core.errors import InputError


class Frames:
    """A stored row is an observation's floats, and one frame of each of its uint8 images."""

    def __init__(self, codec: ObservationCodec, depth: int) -> None:
        self.depth = depth
        self._float_bytes = 4 * codec.float_count
        self._shapes = [(i.height * i.width, depth, i.channels // depth) for i in codec.images if i.brightest]

    @classmethod
    def of(cls, spec: object, stated_depth: int | None) -> "Frames | None":
        """None unless one agent observes images that could all be stacks of that depth, or of the env's."""
        if isinstance(spec, AgentSpec):
            codec, depth = spec.observation_codec, stated_depth or spec.frame_stack
            fits = all(image.channels % depth == 0 for image in codec.images if image.brightest)
            if codec.has_pixels and depth > 1 and fits:
                return cls(codec, depth)
        if stated_depth and stated_depth > 1:
            raise InputError(
                f"replay.frame_stack={stated_depth} needs one agent, with a uint8 stack of that many frames."
            )
        return None

    def take(self, observations: ndarray, frame: int) -> ndarray:
        """Stored rows, with frame number `frame` of each stack. The last is the newest."""
        frames = (stack[:, :, frame].reshape(len(stack), -1) for stack in self._stacks(observations))
        return np.concatenate([observations[:, : self._float_bytes], *frames], axis=1)

    def are_shifted(self, before: ndarray, after: ndarray) -> ndarray:
        """Whether each row of `after` is that of `before` with one new frame."""
        pairs = zip(self._stacks(before), self._stacks(after), strict=True)
        frames = [(old[:, :, at + 1] == new[:, :, at]) for old, new in pairs for at in range(self.depth - 1)]
        return np.all([same.all(axis=(1, 2)) for same in frames], axis=0)

    def join(self, stored: ndarray) -> ndarray:
        """[depth, batch, width] of stored rows, oldest first, as observations."""
        batch, start = stored.shape[1], self._float_bytes
        observations = np.empty((batch, start + self.depth * (stored.shape[2] - start)), np.uint8)
        observations[:, :start] = stored[-1, :, :start]
        for stack in self._stacks(observations):
            stop = start + stack.shape[1] * stack.shape[3]
            for frame in range(self.depth):
                stack[:, :, frame] = stored[frame, :, start:stop].reshape(stack[:, :, frame].shape)
            start = stop
        return observations

    def _stacks(self, observations: ndarray) -> list[ndarray]:
        """Views of each image as [batch, pixels, depth, channels]."""
        edges = np.cumsum([self._float_bytes, *map(np.prod, self._shapes)])
        images = np.split(observations, edges[:-1], axis=1)[1:]
        return [image.reshape(len(image), *shape) for image, shape in zip(images, self._shapes, strict=True)]
