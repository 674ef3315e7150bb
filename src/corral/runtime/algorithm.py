"""All that the pipeline knows of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from typing import Any, ClassVar, Self

import numpy as np

from corral.core.config import RunConfig
from corral.core.errors import Diverged, InputError
from corral.core.log import log
from corral.core.protocols import Metrics, Outcomes, Policy, State
from corral.runtime import randomness, ranks
from corral.runtime.parts import parts_of
from corral.runtime.seeds import derive_seed
from corral.runtime.storage.checkpoints import Checkpoint, DamagedCheckpoint
from corral.runtime.storage.policies import find_init_from, load_weights, review_network
from corral.runtime.storage.state import load_state


class Algorithm(ABC):
    """A subclass builds its policy and its parts in `__init__`, and runs its own loop in `step`."""

    config_class: ClassVar[type[RunConfig]]
    is_data_parallel: ClassVar[bool] = False
    """Whether its ranks share the work under torchrun, and all hold the same state."""

    _built_in_loss: ClassVar[Callable[..., Any] | None] = None
    """The `loss` that the algorithm's kernel computes. Any other `loss` has to run on torch."""

    policy: Policy
    """What is being trained. It changes with every `step`."""
    inherited_keys: Mapping[str, Any] = {}
    """Those that `build` changed in the config, to fit the policy of `init_from`."""
    _is_sharded = False
    """Whether each rank holds only a share of the state, so that all must take part in saving it."""

    def __init__(self, config: Any) -> None:
        if ranks.world_size() > 1 and not self.is_data_parallel:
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
        start = find_init_from(config)
        inherited = config.keys_of_policy(start.held_policy()) if start else {}
        if inherited:
            changes = " ".join(f"{key}={value}" for key, value in inherited.items())
            log.info(f"To suit init_from, keys that were at their defaults become {changes}")
            config = config.replace(**inherited)
        if start:
            review_network(start, config)
        algorithm = cls.__new__(cls)
        algorithm.inherited_keys = inherited
        with ExitStack() as on_failure:
            # If `__init__` fails halfway, the parts that it has built must still be closed.
            on_failure.callback(Algorithm.close, algorithm)
            cls.__init__(algorithm, config)
            on_failure.callback(algorithm.close)
            algorithm._check_parts()
            if start:
                algorithm.start_from(start, cache(partial(_training_state, start)))
            on_failure.pop_all()
        return algorithm

    @classmethod
    def for_playing(cls, config: RunConfig, found: Checkpoint) -> "Algorithm":
        """With a stored policy, to evaluate and not to train."""
        with ExitStack() as on_failure:
            algorithm = on_failure.enter_context(closing(config.for_evaluation().build()))
            load_weights(algorithm.policy, found)
            on_failure.pop_all()
        return algorithm

    def start_from(self, start: Checkpoint, training: Callable[[], State]) -> None:
        """Take the policy of `init_from`. `training` reads the rest of that run's state."""
        load_weights(self.policy, start)
        self.take_from_init(training)

    def _check_parts(self) -> None:
        name, kinds = type(self).__name__, [type(part).__name__ for part in parts_of(self)]
        if repeated := [kind for kind in kinds if kinds.count(kind) > 1]:
            raise InputError(f"{name} holds more than one {repeated[0]}, and a checkpoint has room for one.")
        if type(self).evaluate is Algorithm.evaluate and not self._evaluators():
            raise InputError(f"{name} must define evaluate(), or hold an evaluator as an attribute.")

    def _evaluators(self) -> list[Any]:
        return [part for part in parts_of(self) if hasattr(part, "evaluate")]

    def has_built_in_loss(self) -> bool:
        function = getattr(getattr(self, "loss", None), "__func__", None)
        return function is not None and function is type(self)._built_in_loss

    @abstractmethod
    def step(self) -> Metrics:
        """Train a little, advance `steps` and `updates`, and return what to log."""

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Wraps work that changes no weights, so that the run is still saved if that work fails."""
        try:
            yield
        except BaseException as error:
            self.failed_intact = not isinstance(error, Diverged)
            raise

    def evaluate(self, episodes: int, seed: int) -> Outcomes:
        """Judge the policy, leaving it and its training as they were."""
        with randomness.preserved_globals():  # An env or a reward may draw from them.
            randomness.seed_globals(seed)
            return self._evaluators()[0].evaluate(episodes, seed)

    def take_from_init(self, training: Callable[[], State]) -> None:
        """After `init_from` has given the policy, take over what else suits it, such as its critics."""
        for part in parts_of(self):
            part.take_from_init(training)

    def state_dict(self) -> State:
        """All that training needs to go on: the entries of each part, the policy and the counters."""
        state: State = {}
        for part in parts_of(self):  # Before the policy, since a collector first updates its normaliser.
            state |= part.state_dict()
        counters = {"steps": self.steps, "updates": self.updates}
        generators = {"rng": self.rng.bit_generator.state, "global_rngs": randomness.global_state()}
        return {"policy": self.policy.state_dict(), **counters, **generators, **state}

    def load_state_dict(self, state: State) -> None:
        """Go on from what `state_dict` gave."""
        self.policy.load_state_dict(state["policy"])
        self.steps, self.updates = state["steps"], state["updates"]
        for part in parts_of(self):
            part.load_state_dict(state)
        # The generators come last, because an env may draw from the global ones as it resets.
        self.rng.bit_generator.state = state["rng"]
        randomness.restore_global_state(state["global_rngs"])

    def close(self) -> None:
        """Release envs and workers."""
        for part in reversed(parts_of(self)):
            part.close()


def _training_state(checkpoint: Checkpoint) -> State:
    """Without a replay buffer's shards. It is empty if only the policy's files were kept."""
    try:
        checkpoint.verify(["training"])
    except DamagedCheckpoint:
        return {}
    return load_state(checkpoint.path / "training", is_intact=lambda shard: False)
