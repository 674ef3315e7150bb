"""The replay buffer of every off-policy algorithm."""

from corral.control.replay.buffer import Replay, Transitions
from corral.control.replay.frames import Frames

__all__ = ["Frames", "Replay", "Transitions"]
