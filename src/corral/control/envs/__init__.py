"""Gymnasium envs and vector envs behind one interface."""

from corral.control.envs.base import Envs, Episode, Step
from corral.control.envs.make import make_envs

__all__ = ["Envs", "Episode", "Step", "make_envs"]
