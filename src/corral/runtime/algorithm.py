"""All that the pipeline knows of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from corral.core.config import RunConfig
from corral.core.errors import Diverged, InputError
from corral.core.protocols import Metrics, Outcomes, Policy, State
from corral.runtime import randomness, ranks
from corral.runtime.seeds import derive_seed
from corral.runtime.storage.policies import find_policy, load_weights


class Algorithm(ABC):
    config_class: ClassVar[type[RunConfig]]
    is_data_parallel: ClassVar[bool] = False
    """Whether its ranks share the work under torchrun, and all hold the same state."""

    _built_in_loss: ClassVar[Callable[..., Any]]
    """The one `loss` that an algorithm's shortcuts, such as its kernel, stand for."""

    policy: Policy
    """What is being trained. It changes with every `step`."""

    def __init__(self, config: Any) -> None:
        if ranks.count() > 1 and not self.is_data_parallel:
            raise InputError(f"{type(self).__name__} trains in one process. Run it without torchrun.")
        ranks.join()
        self.config = config
        self.selection_seed = derive_seed(config.seed, "selection")
        """The seed of evaluations during training. Any other gives other episodes."""
        self.steps = 0
        self.updates = 0
        """Optimiser steps really taken."""
        self.failed_intact = False
        """Whether `step` raised inside `collecting`, so that the state is still worth saving."""
        self.rng = np.random.default_rng(config.seed)
        randomness.seed_globals(config.seed)

    @classmethod
    def build(cls, config: RunConfig) -> Self:
        """A new algorithm, with the policy of `config.init_from` if there is one."""
        if config.init_from is None:
            return cls(config)
        try:
            start = find_policy(Path(config.init_from))
        except InputError as error:
            raise InputError(f"init_from: {error}") from error
        algorithm = cls(config)
        try:
            load_weights(algorithm.policy, start)
        except BaseException:
            algorithm.close()
            raise
        return algorithm

    def _has_built_in_loss(self) -> bool:
        return getattr(getattr(self, "loss", None), "__func__", None) is type(self)._built_in_loss

    @abstractmethod
    def step(self) -> Metrics:
        """Train a little, advance `steps` and `updates`, and return what to log."""

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Marks the part of `step` that has not yet changed the learner."""
        try:
            yield
        except BaseException as error:
            self.failed_intact = not isinstance(error, Diverged)
            raise

    @abstractmethod
    def evaluate(self, episodes: int, seed: int) -> Outcomes:
        """Judge the policy, leaving it and its training as they were."""

    def film(self, path: Path, seed: int) -> None:
        """Write a video of one episode."""
        raise InputError(f"{type(self).__name__} has no env to make a video of.")

    def state_dict(self) -> State:
        """All that training needs to go on. Subclasses add their own."""
        return {
            "policy": self.policy.state_dict(),
            "steps": self.steps,
            "updates": self.updates,
            "rng": self.rng.bit_generator.state,
            "global_rngs": randomness.global_state(),
        }

    def load_state_dict(self, state: State) -> None:
        self.policy.load_state_dict(state["policy"])
        self.steps, self.updates = state["steps"], state["updates"]
        self.rng.bit_generator.state = state["rng"]
        randomness.restore_global_state(state["global_rngs"])

    def close(self) -> None:  # noqa: B027 (not every algorithm holds anything)
        """Release envs and workers."""
