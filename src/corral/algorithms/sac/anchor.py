"""Keeping an actor near where it started, while new critics would still lead it astray."""

from copy import deepcopy
from typing import Any

import torch

from corral.control.replay.sampling import Replay
from corral.core.protocols import State
from corral.runtime.parts import AlgorithmPart

_ROWS = 64


class Anchor(AlgorithmPart):
    """The root mean square change in the actor's outputs may not pass (steps / anchor_steps)^2."""

    def __init__(self, algorithm: Any) -> None:
        super().__init__(algorithm)
        self._policy = algorithm.policy
        self._first: Any = None
        self.set_to_current()

    @property
    def holds(self) -> bool:
        return self._first is not None and self._algorithm.steps < (self.config.anchor_steps or 0)

    def set_to_current(self) -> None:
        self._first = deepcopy(self._policy.network.actor) if self.config.anchor_steps else None

    @torch.no_grad()
    def pull(self, replay: Replay) -> None:
        """Move the weights back in a straight line, until the actor is within the limit on a sample."""
        network, limit = self._policy.network, (self._algorithm.steps / self.config.anchor_steps) ** 2
        _, batch = replay.sample(self._algorithm.rng, _ROWS, 1.0)
        features = network.vision(self._policy.preprocessor.read(batch.observations))
        distance = float((network.actor(features) - self._first(features)).square().mean().sqrt())
        if distance > limit:
            for weights, first in zip(network.actor.parameters(), self._first.parameters(), strict=True):
                weights.lerp_(first, 1 - limit / distance)

    def state_dict(self) -> State:
        return {"anchor": dict(self._first.state_dict())} if self.holds else {}

    def load_state_dict(self, state: State) -> None:
        self.set_to_current()
        if self.holds and "anchor" in state:
            self._first.load_state_dict(state["anchor"])
