"""TD7's older copy of the encoders, and the range that clips target values. Both move with the targets."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from numpy import ndarray

from corral.algorithms.td7.policy import Encoders
from corral.control.learn.optimizer import FlatAdam
from corral.core.protocols import State
from corral.runtime.parts import AlgorithmPart


class Periods(AlgorithmPart):
    """The actor and the critics read the encoders' target network. Their own targets read the one before."""

    def __init__(self, td7: Any, encoders: Encoders) -> None:
        super().__init__(td7)
        self.older_encoders = deepcopy(encoders)
        self.older_weights = FlatAdam(self.older_encoders, 0, None).parameters
        """Laid out as the learner's are."""
        self.value_range = np.zeros(2, np.float32)
        """Of the targets before this period. Next values are clipped to it, since embeddings extrapolate."""
        self._seen_range = self.value_range.copy()
        self._target_ranges: list[ndarray] = []

    def new_target_range(self) -> ndarray:
        """In which one thread notes the lowest and the highest of its targets."""
        self._target_ranges.append(np.zeros(2, np.float32))
        return self._target_ranges[-1]

    def fit(self, updates: int, lr: float) -> None:
        """As `Learner.fit_replay`, with a stop at the end of each period."""
        td7, period = self._algorithm, self.config.target_every_updates
        if not updates or td7.replay.is_empty():
            return
        td7.learner.compiles_for(td7.replay)  # Its check of the kernel must not count in those ranges.
        if not td7.updates:
            self.older_encoders.load_state_dict(td7.learner.networks["encoders"].state_dict())
        while count := min(updates, period - td7.updates % period):
            is_last = (td7.updates + count) % period == 0
            ending = deepcopy(td7.learner.targets["encoders"].state_dict()) if is_last else None
            for target_range in self._target_ranges:
                target_range[:] = self._seen_range
            td7.learner.fit_replay(td7.replay, count, lr)
            self._seen_range[:] = np.min(self._target_ranges), np.max(self._target_ranges)
            if ending:
                self.older_encoders.load_state_dict(ending)
                self.value_range[:] = self._seen_range
            updates -= count

    def state_dict(self) -> State:
        ranges = np.stack([self.value_range, self._seen_range])
        return {"older_encoders": self.older_weights.clone(), "value_ranges": ranges}

    def load_state_dict(self, state: State) -> None:
        self.older_weights.copy_(state["older_encoders"])
        self.value_range[:], self._seen_range[:] = state["value_ranges"]

    def take_from_init(self, training: Callable[[], State]) -> None:
        """Critics that come with the policy would have their values clipped away."""
        if "value_ranges" in training():
            self.value_range[:], self._seen_range[:] = training()["value_ranges"]
