"""Gymnasium and PettingZoo envs, here or in workers, behind one interface."""

from corral.control.envs.base import EnvBatch, Envs, Episode, LocalEnvs, Step
from corral.control.envs.make import Maker, make_envs, maker_for

__all__ = ["EnvBatch", "Envs", "Episode", "LocalEnvs", "Maker", "Step", "make_envs", "maker_for"]
